"""`Context` and `Act`, which are what a policy gets and what it may return."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from vecexec._engine.engine import Engine
from vecexec._engine.hooks import STATE
from vecexec._globals import mirror
from vecexec._random import seeding
from vecexec._sampling.episodes import Episodes
from vecexec._sampling.plan import Plan
from vecexec._sampling.policy_state import State
from vecexec._sampling.tasks import UNLISTED
from vecexec._util import trees
from vecexec._util.pickling import public
from vecexec._util.trees import Array

MOST_SENT_TASKS = 1000  # The longest list of tasks that a collector sends to a policy in workers.
_AHEAD = 8192  # `Batch.noise` draws ahead only up to this many random numbers.


@public
@dataclasses.dataclass(slots=True)
class Act:
    """What a policy returns when it has more to return than its actions.

    Example:
        >>> def policy(obs, ctx):
        ...     means = -0.1 * obs
        ...     return vecexec.Act(means + 0.01 * ctx.normal(2), extras={"mean": means})

    Args:
        actions: One action for each row, nested in dicts and tuples as the action space is.
        extras: A dict of arrays with one entry for each row, such as log-probabilities. They are
            recorded as `agent_infos`.
        state: The policy's memory, as arrays, tensors or a list of objects, with one entry for each
            row. It comes back as `ctx.state` at the trial's next step. It is not copied from step
            to step, so the policy may edit it in place.
    """

    actions: Any
    extras: dict[str, Any] | None = None
    state: Any = None


class Batch:
    """The rows of a call of the policy. It is reused while those rows serve the same trials.

    Attributes:
        count: The number of real rows.
        envs: The env of each row. With a `fixed_size`, the last env is repeated to fill the batch.
        positions: The place of each of `envs` in `acting`, or None if the two are equal.
        where: An index that selects `envs`. It may be a slice, so its results may be views.
    """

    def __init__(
        self,
        engine: Engine,
        episodes: Episodes,
        plan: Plan,
        acting: Array,
        state: State,
        policy: int,
        fixed_size: int | None,
    ) -> None:
        self.engine = engine
        self.episodes = episodes
        self.plan = plan
        self.state = state
        self.policy = policy
        self.count = len(state.envs)
        self.envs = state.envs
        if fixed_size is not None:
            self.envs = self.envs[np.minimum(np.arange(fixed_size), self.count - 1)]
        is_all = self.envs.tobytes() == acting.tobytes()
        self.positions = None if is_all else acting.searchsorted(self.envs)
        self.where = trees.index_of(acting) if is_all else self.envs
        # For each draw of a step, its kind, the first step that was drawn ahead, and the values.
        self._noise: dict[int, tuple[Any, int, Any]] = {}

    def noise(self, draw: Callable[..., Array], number: int, shape: tuple[int, ...]) -> Array:
        """Return the values of this step's `number`-th draw.

        For a batch of the usual size, calling NumPy costs more than computing the numbers, about a
        twentieth of a robot's step. So this method draws for later steps too. As long as no episode
        begins, it draws twice as many steps each time.
        """
        episodes, what = self.episodes, (draw, shape, self.episodes.beginnings)
        t = episodes.t.item(self.envs.item(0))
        old, first, ahead = self._noise.get(number, (None, 0, ()))
        if old != what or not 0 <= t - first < len(ahead):
            most = max(1, _AHEAD // max(1, len(self.envs) * math.prod(shape)))
            count = min(2 * len(ahead), most) if old == what else 1
            keys, steps = episodes.key[self.where], episodes.t[self.where]
            if count > 1:
                keys, steps = np.tile(keys, count), (np.arange(count)[:, None] + steps).ravel()
            first = t
            ahead = draw(keys, steps, number, shape).reshape(count, len(self.envs), *shape)
            self._noise[number] = what, first, ahead
        values: Array = ahead[t - first]
        return values

    def follow(self, plan: Plan) -> None:
        """Switch to the plan of a later call, and forget what was cached about the tasks."""
        self.plan = plan
        for name in ("tasks", "indices", "groups", "blocks"):
            vars(self).pop(name, None)

    @functools.cached_property
    def tasks(self) -> Sequence[Any]:
        if self.plan.is_rollout:
            return RunningTasks(self.plan, self.episodes)
        listed = self.plan.tasks
        return [None] * self.plan.num_tasks if listed is None else listed.open(mirror.load)

    @functools.cached_property
    def indices(self) -> Array:
        """The index of each row's task in `tasks`."""
        tasks = self.tasks if self.plan.is_rollout else None
        return (tasks.indices if isinstance(tasks, RunningTasks) else self.episodes.task)[self.envs]

    @functools.cached_property
    def groups(self) -> tuple[tuple[int, slice], ...]:
        indices = self.indices
        cuts = [0, *((indices[1:] != indices[:-1]).nonzero()[0] + 1).tolist(), len(indices)]
        spans = itertools.starmap(slice, itertools.pairwise(cuts))
        return tuple(zip(indices[cuts[:-1]].tolist(), spans))

    @functools.cached_property
    def blocks(self) -> Blocks:
        return Blocks(self.indices, self.count)


class RunningTasks(Sequence[Any]):
    """A collector's `ctx.tasks`, which is its list followed by the other tasks that are running.

    A running task has the value that it had when it was drawn, even if the user has edited the list
    since.

    Attributes:
        indices: The place of each env's task in this sequence.
    """

    def __init__(self, plan: Plan, episodes: Episodes) -> None:
        self._plan = plan
        self._tasks = episodes.tasks
        self._envs = episodes.has_job.nonzero()[0]
        self.indices = episodes.task.copy()
        unlisted = self._envs[self.indices[self._envs] == UNLISTED]
        others, numbers = np.unique(episodes.task_id[unlisted], return_inverse=True)
        self.indices[unlisted] = plan.num_tasks + numbers
        self._size = plan.num_tasks + len(others)

    @functools.cached_property
    def _env_by_index(self) -> dict[int, int]:
        return dict(zip(self.indices[self._envs].tolist(), self._envs.tolist()))

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[each] for each in range(self._size)[index]]
        index = range(self._size)[index]
        if index in self._env_by_index:
            return self._tasks[self._env_by_index[index]].value
        if self._plan.tasks is None:
            raise ValueError(
                f"ctx.tasks[{index}] is not running here. A collector's policy in workers gets the "
                "other tasks only if its own code names ctx.tasks, and if there are at most "
                f"{MOST_SENT_TASKS:,} of them. Pass what you need of them in params."
            )
        return self._plan.tasks.open(mirror.load)[index]


class Blocks:
    """Arranges the rows of a policy's call as one block per task, all of the same width.

    A task with fewer rows repeats its last row. The arrays may be NumPy's, torch's or JAX's.

    Attributes:
        tasks: The index of each block's task in `ctx.tasks`.
    """

    def __init__(self, row_tasks: Array, count: int) -> None:
        by_task = row_tasks[:count].argsort(kind="stable")
        self.tasks, starts, sizes = np.unique(
            row_tasks[by_task], return_index=True, return_counts=True
        )
        columns = np.minimum(np.arange(sizes.max()), sizes[:, None] - 1)
        self._index = by_task[starts[:, None] + columns]
        ranks = by_task.argsort()[np.minimum(np.arange(len(row_tasks)), count - 1)]
        blocks = self.tasks.searchsorted(row_tasks)
        self._places = blocks, ranks - starts[blocks]

    def stack(self, rows: Any) -> Any:
        """Turn arrays of `(rows, ...)` into `(tasks, width, ...)`, also within dicts and tuples."""
        return trees.take(rows, self._index)

    def unstack(self, blocks: Any) -> Any:
        """Turn arrays of `(tasks, width, ...)` back into `(rows, ...)`, and drop the padding."""
        return trees.take(blocks, self._places)


def _shape(shape: tuple[Any, ...]) -> tuple[int, ...]:
    is_nested = shape and type(shape[0]) is not int and np.iterable(shape[0])
    return tuple(map(operator.index, shape[0] if is_nested else shape))


@public
class Context:
    """The second argument of a policy, which describes the episodes that it acts in.

    Each array has one row for each observation, and has the shape `(rows,)` unless its description
    says otherwise. A value is computed when you read it, so read it during the policy's call, and
    do not keep the context for later.

    Example:
        >>> def policy(obs, ctx):
        ...     goals = ctx.params[ctx.task]  # params has one goal per task
        ...     return goals - obs + 0.1 * ctx.normal(2)

    Attributes:
        params: The `params` that you passed to `sample` or `collect`.
        state: The `Act.state` that the policy returned for these rows at their last step. At the
            start of a trial, it comes from the policy's method `initial_state(rows)`, and is None
            if the policy has no such method.
    """

    __slots__ = ("_batch", "_draws", "_envs", "_episodes", "_seen", "params", "state")

    def __init__(self, batch: Batch, seen: list[Array], params: Any) -> None:
        self._batch = batch
        self._envs = batch.envs
        self._episodes = batch.episodes
        self._seen = seen
        self._draws = 0
        self.params = params
        self.state = batch.state.tree

    @property
    def env(self) -> Array:
        """The index of each row's env, which stays the same through a trial."""
        return self._envs.astype(np.int64) + self._batch.engine.indices.start

    @property
    def task(self) -> Array:
        """The index of each row's task in `tasks`. In a sampler, the rows are sorted by it."""
        return self._batch.indices.copy()

    @property
    def task_id(self) -> Array:
        """The id of each row's task, as it will appear in `task_ids` of the result."""
        labels, ids = self._batch.plan.labels, self._episodes.task_id[self._envs]
        return ids if labels is None else labels[ids]

    @property
    def active(self) -> Array:
        """True for the real rows, and false for those that only pad a `fixed_batch`."""
        return np.arange(len(self._envs)) < self._batch.count

    @property
    def blocks(self) -> Blocks:
        """A helper that arranges the rows by task, to apply each task's weights in one product.

        `blocks.stack(obs)` has the shape `(tasks, width, ...)`, `blocks.tasks` holds the index of
        each block's task, and `blocks.unstack(actions)` restores the rows.
        """
        return self._batch.blocks

    @property
    def tasks(self) -> Sequence[Any]:
        """The sequence of tasks that `task` indexes.

        In a collector, it is your list, followed by any running tasks that are not in that list.
        """
        return self._batch.tasks

    @property
    def groups(self) -> list[tuple[int, slice]]:
        """A pair of a task's index and a slice of rows, for each run of rows with the same task."""
        return list(self._batch.groups)

    @property
    def episode(self) -> Array:
        """The number of each row's episode, within its task or, in a collector, within its env."""
        return self._episodes.episode[self._envs]

    @property
    def trial(self) -> Array:
        """The number of each row's trial, within its task or, in a collector, within its env."""
        return self.episode // self._episodes.trial_length

    @property
    def position(self) -> Array:
        """The place of each row's episode in its trial, counted from 0."""
        positions = self.episode % self._episodes.trial_length
        first_test = self._batch.plan.first_test
        return positions if first_test is None else np.minimum(positions, first_test)

    @property
    def t(self) -> Array:
        """The number of steps that each row's episode has taken so far."""
        steps: Array = self._episodes.t[self._envs]
        return steps

    @property
    def eval(self) -> bool:
        """The `eval` flag that you passed to `sample`. It is one bool for all rows."""
        return self._batch.plan.eval

    @property
    def agent_info(self) -> Any:
        """Each row's entry of the `agent_info` that you gave to a `Batcher`."""
        return trees.take(self._batch.plan.agent_info, self._batch.indices)

    @property
    def action_space(self) -> Any:
        """The action space of a single env, under the tasks of these rows.

        If tasks change the action space, the policy is called once for each space.
        """
        return self._batch.engine.spaces_of(int(self._envs[0])).action

    @property
    def info(self) -> dict[str, Any]:
        """The infos of each row's last reset or step, as a dict of arrays of `(rows, ...)`."""
        info = self._episodes.infos(self._envs).build()
        info = trees.apply(lambda column: trees.unshared([column])[0], info)
        return {key: value for key, value in info.items() if key not in (STATE, f"_{STATE}")}

    def _previous(self, values: Array) -> Array:
        """Return these rows of `values`, with zeros where a trial has taken no step yet."""
        episodes, where = self._episodes, self._batch.where
        found = values.take(self._envs, 0)
        steps = episodes.t[where] + episodes.earlier_steps[where]
        if np.count_nonzero(steps) < len(steps):
            found[steps == 0] = None if values.dtype.hasobject else 0
        return found

    @property
    def prev_action(self) -> Any:
        """The action of the trial's previous step, or zeros at the start of a trial.

        It has the shape `(rows, ...)` and the dtype of the action space, which the env must
        declare.
        """
        space = self._batch.engine.actions
        if not space.declared:
            raise AttributeError("ctx.prev_action needs an env that declares its action_space.")
        return space.batch(trees.unshared(map(self._previous, self._episodes.prev_actions)))

    @property
    def prev_reward(self) -> Array:
        """The reward of the trial's previous step, or 0 at the start of a trial."""
        return self._previous(self._episodes.prev_rewards)

    @property
    def prev_done(self) -> Array:
        """True where the trial's previous step ended an episode. A trial starts with false."""
        done: Array = (self.t == 0) & (self.position > 0)
        return done

    @property
    def final_observation(self) -> Any:
        """The last observation of the trial's previous episode, of shape `(rows, ...)`.

        It is zeros during a trial's first episode.
        """
        engine, envs = self._batch.engine, self._envs
        later = self.position > 0
        arrays = engine.observations.zeros(len(envs))
        for i, (leaf, array) in enumerate(zip(engine.observations.leaves, arrays)):
            if leaf.stacks:
                seen = self._seen[i]
                array[...] = trees.objects(trees.apply(np.zeros_like, value) for value in seen)
            if later.any():
                array[later] = self._episodes.finals[i][envs[later]]
        return engine.observations.batch(trees.unshared(arrays))

    def _noise(self, draw: Any, shape: tuple[Any, ...]) -> Array:
        self._draws += 1
        return self._batch.noise(draw, self._draws, _shape(shape))

    def normal(self, *shape: int) -> Array:
        """Draw standard normal noise of shape `(rows, *shape)`.

        Each episode has its own stream, so its noise does not depend on the other rows. Each call
        gives new numbers. Draw for the whole batch at once, and not in a loop over tasks, where a
        task's noise would depend on the draws before it.
        """
        return self._noise(seeding.normal, shape)

    def uniform(self, *shape: int) -> Array:
        """Draw uniform noise in [0, 1) of shape `(rows, *shape)`, in the same way as `normal`."""
        return self._noise(seeding.uniform, shape)


Policy = Callable[[Any, Context], Any]
