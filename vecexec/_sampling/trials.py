"""Envs that run one trial after another without end, for a `Collector`.

All that must outlast a worker is in a `Progress`, which the caller keeps. Whenever a loop cannot be
trusted to stand where that says, it is brought there by replaying the recorded actions.
"""

from __future__ import annotations

import logging
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from vecexec._engine.engine import Engine
from vecexec._engine.factory import EnvFactory
from vecexec._engine.settings import Settings
from vecexec._random import seeding
from vecexec._sampling.drawing import Drawing
from vecexec._sampling.grid import Grid, NoSink
from vecexec._sampling.loop import Loop, Run
from vecexec._sampling.plan import Lane, Plan
from vecexec._sampling.policies import States
from vecexec._sync import mirror
from vecexec._util.digest import digest
from vecexec._util.pickling import LazyPickle
from vecexec._util.trees import Array
from vecexec.errors import USER_ERRORS, EnvError

NO_TASK = -1  # the id where there are no tasks
_TASK, _HOOK = -3, -4  # children of the plan's key. Those from 0 on are the envs' streams.


class Supply(NamedTuple):
    """Where new trials get their tasks: from `ids` and their `pickles`, from `draw`, or nowhere."""

    ids: Sequence[int] = ()
    pickles: Sequence[bytes] = ()
    draw: LazyPickle[Callable[[np.random.Generator], Any]] | None = None
    first_drawn_id: int = 0


class Progress(NamedTuple):
    """Where some envs stand between two calls. Arrays have one row or column for each."""

    trials: Array  # the number of the running trial, or else of the next
    steps: Array  # taken in it
    task_ids: Array  # of that trial, if it has taken any
    pickles: dict[int, bytes]  # of those tasks
    actions: list[Array]  # for each leaf, the last steps.max() of them or more
    observations: list[Array]  # for each leaf, what the policy will see next
    states: States


class Piece(NamedTuple):
    """What some envs have done in one run."""

    grid: Grid
    pickles: dict[int, bytes]  # of the tasks that it has drawn from a function
    states: States


class TaskBook(Mapping[int, Any]):
    """Tasks by id, unpickled when they are first asked for. It serves as a plan's `tasks`."""

    def __init__(self, pickles: dict[int, bytes]) -> None:
        self.pickles = pickles
        self._opened: dict[int, Any] = {NO_TASK: None}

    @property
    def objects(self) -> TaskBook:
        return self

    def __getitem__(self, task_id: int) -> Any:
        data = self.pickles[task_id]
        if task_id not in self._opened:
            self._opened[task_id] = mirror.load(data)
        return self._opened[task_id]

    def __array__(self, *args: Any, **kwargs: Any) -> Any:
        raise TypeError(
            "In a collector, ctx.tasks maps ids to tasks. Use [ctx.tasks[k] for k in ctx.task]."
        )

    def __iter__(self) -> Any:
        return iter(self.pickles)

    def __len__(self) -> int:
        return len(self.pickles)


class Trials:
    """A loop, and the numbers of its envs' trials."""

    def __init__(self, loop: Loop) -> None:
        self.loop = loop
        self._indices = np.array(loop.engine.indices, np.int64)
        self.describe, self.close, self.sample_tasks = loop.describe, loop.close, loop.sample_tasks

    def catch_up(self, plan: Plan, progress: Progress, endless: bool) -> None:
        """Bring the envs to where `progress` says. `endless`: later trials will have no tasks."""
        loop = self.loop
        self._book = TaskBook({**progress.pickles, NO_TASK: b""})
        self._next_trials = progress.trials.copy()
        loop.start(plan.but(tasks=self._book))
        slots = progress.steps.nonzero()[0]
        if not len(slots):
            return
        budget = progress.steps.copy()

        def recorded(some: Array) -> list[Array]:
            return [actions[len(actions) - budget[some], some] for actions in progress.actions]

        lanes = self._lanes(slots, progress.task_ids[slots].tolist(), endless)
        loop.go(lanes, Run(NoSink(), budget=budget, resets_at_end=True, act=recorded))
        expected = [array[slots] for array in progress.observations]
        if budget.any() or digest(loop.engine.observe(slots)) != digest(expected):
            logging.getLogger("vecexec").warning(
                "Envs %d to %d gave other episodes when their actions were replayed, so their "
                "trials start again. `vecexec check` can tell why.",
                *self._indices[[0, -1]],
            )
            self.catch_up(plan, progress._replace(steps=np.zeros_like(budget)), endless)
        else:
            loop.policies.restore(progress.states)

    def collect(self, plan: Plan, supply: Supply, steps: int) -> Piece:
        loop, engine = self.loop, self.loop.engine
        carried = set(loop.episodes.task[loop.episodes.running].tolist())
        pickles = {task_id: self._book.pickles[task_id] for task_id in carried}
        self._book = TaskBook({**dict(zip(supply.ids, supply.pickles)), **pickles})
        if not supply.ids and supply.draw is None:
            self._book.pickles[NO_TASK] = b""
        self._supply = supply
        self._drawing: Drawing | None = None
        self._drawn: dict[int, bytes] = {}
        loop.change(plan.but(tasks=self._book))
        grid = Grid(steps, engine.size, engine.observations)
        budget = np.full(engine.size, steps)
        loop.go((), Run(grid, budget=budget, resets_at_end=True, more_lanes=self._new_lanes))
        return Piece(grid, self._drawn, loop.policies.states())

    def _keys(self, slots: Array, branch: int) -> Array:
        """For the slots' next trials."""
        root = np.full(len(slots), seeding.child(self.loop.episodes.plan.key, branch), np.uint64)
        return seeding.children(
            seeding.children(root, self._indices[slots]), self._next_trials[slots]
        )

    def _new_lanes(self, free: list[int]) -> list[Lane]:
        slots, supply = np.array(sorted(free), np.intp), self._supply
        if supply.draw is not None:
            keys = self._keys(slots, _TASK).tolist()
            task_ids = [self._draw(slot, key) for slot, key in zip(slots.tolist(), keys)]
        elif supply.ids:
            picks = self._keys(slots, _TASK) % np.uint64(len(supply.ids))
            task_ids = [supply.ids[pick] for pick in picks.tolist()]
        else:
            return self._lanes(slots, [NO_TASK] * len(slots), endless=True)
        return self._lanes(slots, task_ids, endless=False)

    def _draw(self, slot: int, key: int) -> int:
        """Call the user's function, and return its task's id."""
        supply, engine = self._supply, self.loop.engine
        assert supply.draw is not None
        index, trial = int(self._indices[slot]), int(self._next_trials[slot])
        try:
            self._drawing = self._drawing or Drawing(supply.draw.open())
            data = self._drawing.draw(key)
        except USER_ERRORS as error:
            failure = EnvError(f"got no task for its trial {trial}, as tasks(rng) failed", index)
            raise failure.caused_by(error) from error
        task_id = supply.first_drawn_id + trial * engine.factory.size + index
        self._book.pickles[task_id] = self._drawn[task_id] = data
        return task_id

    def _lanes(self, slots: Array, task_ids: list[int], endless: bool) -> list[Lane]:
        """Without tasks to set, one lane serves for good, and all resets can ride with steps."""
        seeds = seeding.env_seeds(self._keys(slots, _HOOK)).tolist()
        trials = self._next_trials[slots].tolist()
        self._next_trials[slots] += 1
        last = sys.maxsize // (2 * self.loop.episodes.plan.trial_length)
        return [
            Lane(
                task_id,
                range(trial, last if endless else trial + 1),
                slot=slot,
                stream=int(self._indices[slot]),
                task_seed=None if task_id == NO_TASK else seed,
            )
            for slot, task_id, trial, seed in zip(slots.tolist(), task_ids, trials, seeds)
        ]


def make_trials(factory: EnvFactory, root: int, part: range, generation: int) -> Trials:
    return Trials(Loop(Engine(factory, Settings(seed=root), part=part, generation=generation)))
