"""What a policy sees and returns."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from vecexec._engine.hooks import STATE
from vecexec._random import seeding
from vecexec._sampling.episodes import Episodes
from vecexec._util import trees
from vecexec._util.pickling import public
from vecexec._util.trees import Array


@public
@dataclasses.dataclass(slots=True)
class Act:
    """What a policy returns when it has more than actions.

    Args:
        actions: (rows, ...), nested as the action space is.
        extras: a dict of (rows, ...) arrays, which become `agent_infos`.
        state: (rows, ...) arrays or tensors, which come back as `ctx.state` at the next step.
    """

    actions: Any
    extras: dict[str, Any] | None = None
    state: Any = None


class Rows:
    """The episodes that one policy call serves, for as long as none of them ends.

    Attributes:
        positions: of `slots` among all that act in this step.
        count: of the real rows. With a fixed batch, the last of them is repeated after that.
    """

    def __init__(
        self, slots: Array, positions: Array, tasks: Array, actor: int, state: Any
    ) -> None:
        self.slots = slots
        self.positions = positions
        self.tasks = tasks
        self.actor = actor
        self.state = state
        self.count = len(slots)

    def padded(self, size: int) -> Rows:
        index = np.minimum(np.arange(size), self.count - 1)
        facts = trees.take((self.slots, self.positions, self.tasks), index)
        rows = Rows(facts[0], facts[1], facts[2], self.actor, trees.take(self.state, index))
        rows.count = self.count
        return rows

    @functools.cached_property
    def groups(self) -> tuple[tuple[int, slice], ...]:
        tasks = self.tasks
        cuts = [0, *((tasks[1:] != tasks[:-1]).nonzero()[0] + 1).tolist(), len(tasks)]
        spans = itertools.starmap(slice, itertools.pairwise(cuts))
        return tuple(zip(tasks[cuts[:-1]].tolist(), spans))

    @functools.cached_property
    def blocks(self) -> Blocks:
        return Blocks(self.tasks, self.count)


class Blocks:
    """The rows of a call as one block for each of `tasks`, all of the same width.

    A task with fewer rows repeats its last. Arrays may be NumPy's, torch's or JAX's.
    """

    def __init__(self, row_tasks: Array, count: int) -> None:
        self.tasks, starts, sizes = np.unique(
            row_tasks[:count], return_index=True, return_counts=True
        )
        self._index = starts[:, None] + np.minimum(np.arange(sizes.max()), sizes[:, None] - 1)
        rows = np.minimum(np.arange(len(row_tasks)), count - 1)
        blocks = self.tasks.searchsorted(row_tasks)
        self._places = blocks, rows - starts[blocks]

    def stack(self, rows: Any) -> Any:
        """From (rows, ...) to (tasks, width, ...), also within dicts and tuples."""
        return trees.take(rows, self._index)

    def unstack(self, blocks: Any) -> Any:
        """The reverse."""
        return trees.take(blocks, self._places)


def _shape(shape: tuple[Any, ...]) -> tuple[int, ...]:
    return tuple(map(operator.index, shape[0] if shape and np.iterable(shape[0]) else shape))


@public
class Context:
    """The second argument of a policy. Arrays have one row per observation.

    Everything is computed when it is read, so read it during the call.

    Attributes:
        params: what `sample` or `collect` was given.
        state: the `Act.state` of these rows' last step, or the policy's `initial_state(rows)`.
    """

    __slots__ = ("_draws", "_episodes", "_rows", "_seen", "params", "state")

    def __init__(self, episodes: Episodes, rows: Rows, seen: list[Array], params: Any) -> None:
        self._seen = seen  # the observations of all that act in this step
        self._episodes = episodes
        self._rows = rows
        self._draws = 0
        self.params = params
        self.state = rows.state

    @property
    def task(self) -> Array:
        """(rows,) indices into `tasks`, ascending."""
        return self._rows.tasks.copy()

    @property
    def task_id(self) -> Array:
        """Each row's label from `task_ids`, or else its `task`."""
        labels = self._episodes.plan.labels
        return self.task if labels is None else labels[self._rows.tasks]

    @property
    def active(self) -> Array:
        """False in the rows that only fill a fixed batch."""
        return np.arange(len(self._rows.slots)) < self._rows.count

    @property
    def blocks(self) -> Blocks:
        """For running weights per task in one call."""
        return self._rows.blocks

    @property
    def tasks(self) -> Any:
        """The task objects."""
        plan = self._episodes.plan
        return [None] * plan.num_tasks if plan.tasks is None else plan.tasks.objects

    @property
    def groups(self) -> list[tuple[int, slice]]:
        """`(task index, slice of rows)` pairs."""
        return list(self._rows.groups)

    @property
    def episode(self) -> Array:
        """(rows,) the episode's number within its task, or in a collector within its env."""
        return self._episodes.episode[self._rows.slots]

    @property
    def trial(self) -> Array:
        """(rows,) likewise, the trial's number."""
        return self.episode // self._episodes.plan.trial_length

    @property
    def position(self) -> Array:
        """The episode's place in its trial."""
        return self.episode % self._episodes.plan.trial_length

    @property
    def t(self) -> Array:
        """(rows,) the steps taken in this episode."""
        steps: Array = self._episodes.t[self._rows.slots]
        return steps

    @property
    def eval(self) -> bool:
        """What `sample` was given."""
        return self._episodes.plan.eval

    @property
    def agent_info(self) -> Any:
        """What a `Batcher` was given."""
        return trees.take(self._episodes.plan.agent_info, self._rows.tasks)

    @property
    def action_space(self) -> Any:
        """Rows whose tasks have given them different ones come in calls of their own."""
        return self._episodes.engine.spaces_of(int(self._rows.slots[0])).action

    @property
    def info(self) -> dict[str, Any]:
        """Of the last reset or step."""
        info = self._episodes.infos_of(self._rows.slots).build()
        info = trees.apply(lambda column: trees.unshared([column])[0], info)
        return {key: value for key, value in info.items() if key not in (STATE, f"_{STATE}")}

    def _previous(self, values: Array) -> Array:
        slots = self._rows.slots
        found = values.take(slots, 0)
        found[self._episodes.fresh(slots)] = None if values.dtype.hasobject else 0
        return found

    @property
    def prev_action(self) -> Any:
        """In the action space's dtype. Zeros at the start of a trial, as are the next three."""
        space = self._episodes.engine.actions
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
        engine, slots = self._episodes.engine, self._rows.slots
        later = self.position > 0
        arrays = engine.observations.zeros(len(slots))
        for i, (leaf, array) in enumerate(zip(engine.observations.leaves, arrays)):
            if leaf.stacks:
                seen = self._seen[i][self._rows.positions]
                array[...] = trees.objects(trees.apply(np.zeros_like, value) for value in seen)
            if later.any():
                array[later] = self._episodes.finals[i][slots[later]]
        return engine.observations.batch(trees.unshared(arrays))

    def _noise(self, draw: Any, shape: tuple[Any, ...]) -> Array:
        self._draws += 1
        values: Array = draw(
            self._episodes.key[self._rows.slots], self.t, self._draws, _shape(shape)
        )
        return values

    def normal(self, *shape: int) -> Array:
        """`(rows, *shape)` standard normal noise, from each episode's own stream."""
        return self._noise(seeding.normal, shape)

    def uniform(self, *shape: int) -> Array:
        """`(rows, *shape)` noise in [0, 1), from each episode's own stream."""
        return self._noise(seeding.uniform, shape)


Policy = Callable[[Any, Context], Any]
