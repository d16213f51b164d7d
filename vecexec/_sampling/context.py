"""What a policy sees and returns."""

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

MOST_SENT_TASKS = 1000  # a collector sends no longer list to a policy in workers
_AHEAD = 8192  # so many random numbers are drawn at once at most


@public
@dataclasses.dataclass(slots=True)
class Act:
    """What a policy returns when it has more than actions.

    Args:
        actions: (rows, ...), nested as the action space is.
        extras: a dict of (rows, ...) arrays, which become `agent_infos`.
        state: (rows, ...) arrays or tensors, which come back as `ctx.state` at the next step.
            They are not copied, so the policy may edit them in place.
    """

    actions: Any
    extras: dict[str, Any] | None = None
    state: Any = None


class Batch:
    """The rows of one policy's call, for as long as they serve the same trials.

    Attributes:
        envs: of each row. With a `fixed_size`, the last is repeated after `count` real rows.
        positions: of `envs` among all that are `acting`, or None if those are just the same.
        where: `envs` as an index, which may give views.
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
        self._noise: dict[int, tuple[Any, int, Any]] = {}  # what was drawn, from which step on

    def noise(self, draw: Callable[..., Array], number: int, shape: tuple[int, ...]) -> Array:
        """The `number`-th `draw` of this step.

        For a usual batch, NumPy's calls cost more than the numbers do: a twentieth of a robot's
        step. So while no episode begins, each time draws for twice as many steps as the last.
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
        """Go on under a later call's plan, whose tasks may be others."""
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
        """Of each row's task in `tasks`."""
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
    """A collector's `ctx.tasks`: its list, and then the other tasks that are running.

    `indices` says where each env's task is. A task that is running reads as it was drawn.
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
    """The rows of a call as one block for each of `tasks`, all of the same width.

    A task with fewer rows repeats its last. Arrays may be NumPy's, torch's or JAX's.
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
        """From (rows, ...) to (tasks, width, ...), also within dicts and tuples."""
        return trees.take(rows, self._index)

    def unstack(self, blocks: Any) -> Any:
        """The reverse."""
        return trees.take(blocks, self._places)


def _shape(shape: tuple[Any, ...]) -> tuple[int, ...]:
    is_nested = shape and type(shape[0]) is not int and np.iterable(shape[0])
    return tuple(map(operator.index, shape[0] if is_nested else shape))


@public
class Context:
    """The second argument of a policy. Arrays have one row per observation.

    Everything is computed when it is read, so read it during the call.

    Attributes:
        params: what `sample` or `collect` was given.
        state: the `Act.state` of these rows' last step, or the policy's `initial_state(rows)`.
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
        """(rows,) each row's env, which stays the same through a trial."""
        return self._envs.astype(np.int64) + self._batch.engine.indices.start

    @property
    def task(self) -> Array:
        """(rows,) indices into `tasks`. In a sampler, they ascend."""
        return self._batch.indices.copy()

    @property
    def task_id(self) -> Array:
        """(rows,) each row's id, as the paths or the rollout will have it."""
        labels, ids = self._batch.plan.labels, self._episodes.task_id[self._envs]
        return ids if labels is None else labels[ids]

    @property
    def active(self) -> Array:
        """False in the rows that only fill a fixed batch."""
        return np.arange(len(self._envs)) < self._batch.count

    @property
    def blocks(self) -> Blocks:
        """For running weights per task in one call."""
        return self._batch.blocks

    @property
    def tasks(self) -> Sequence[Any]:
        """The task objects. In a collector, any others that are running follow its list."""
        return self._batch.tasks

    @property
    def groups(self) -> list[tuple[int, slice]]:
        """`(task index, slice of rows)` for each run of rows that have one task."""
        return list(self._batch.groups)

    @property
    def episode(self) -> Array:
        """(rows,) the episode's number within its task, or in a collector within its env."""
        return self._episodes.episode[self._envs]

    @property
    def trial(self) -> Array:
        """(rows,) likewise, the trial's number."""
        return self.episode // self._episodes.trial_length

    @property
    def position(self) -> Array:
        """The episode's place in its trial."""
        positions, first_test = (
            self.episode % self._episodes.trial_length,
            self._batch.plan.first_test,
        )
        return positions if first_test is None else np.minimum(positions, first_test)

    @property
    def t(self) -> Array:
        """(rows,) the steps taken in this episode."""
        steps: Array = self._episodes.t[self._envs]
        return steps

    @property
    def eval(self) -> bool:
        """What `sample` was given."""
        return self._batch.plan.eval

    @property
    def agent_info(self) -> Any:
        """What a `Batcher` was given."""
        return trees.take(self._batch.plan.agent_info, self._batch.indices)

    @property
    def action_space(self) -> Any:
        """Rows whose tasks have given them different ones come in calls of their own."""
        return self._batch.engine.spaces_of(int(self._envs[0])).action

    @property
    def info(self) -> dict[str, Any]:
        """Of the last reset or step."""
        info = self._episodes.infos(self._envs).build()
        info = trees.apply(lambda column: trees.unshared([column])[0], info)
        return {key: value for key, value in info.items() if key not in (STATE, f"_{STATE}")}

    def _previous(self, values: Array) -> Array:
        episodes, where = self._episodes, self._batch.where
        found = values.take(self._envs, 0)
        steps = episodes.t[where] + episodes.earlier_steps[where]
        if np.count_nonzero(steps) < len(steps):
            found[steps == 0] = None if values.dtype.hasobject else 0
        return found

    @property
    def prev_action(self) -> Any:
        """In the action space's dtype. Zeros at the start of a trial, as are the next three."""
        space = self._batch.engine.actions
        if not space.declared:
            raise AttributeError("ctx.prev_action needs an env that declares its action_space.")
        return space.batch(trees.unshared(map(self._previous, self._episodes.prev_actions)))

    @property
    def prev_reward(self) -> Array:
        """(rows,) the reward of the trial's last step."""
        return self._previous(self._episodes.prev_rewards)

    @property
    def prev_done(self) -> Array:
        """True on the first step of a trial's later episodes."""
        done: Array = (self.t == 0) & (self.position > 0)
        return done

    @property
    def final_observation(self) -> Any:
        """Of the trial's previous episode."""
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
        """`(rows, *shape)` standard normal noise, from each episode's own stream."""
        return self._noise(seeding.normal, shape)

    def uniform(self, *shape: int) -> Array:
        """`(rows, *shape)` noise in [0, 1), from each episode's own stream."""
        return self._noise(seeding.uniform, shape)


Policy = Callable[[Any, Context], Any]
