"""A `Collector`'s memory between calls, in the caller: where each env stands in its trials."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

from vecexec._sampling.grid import Grid
from vecexec._sampling.policies import States
from vecexec._sampling.trials import NO_TASK, Progress
from vecexec._util import trees
from vecexec._util.trees import Array


@dataclasses.dataclass(frozen=True)
class Ledger:
    """It is replaced and never changed, so a call that fails leaves the last one as it was.

    Attributes:
        trials, steps, task_ids, pickles, observations, states: as in `Progress`.
        history: the actions of recent runs, each as a list of leaves of (steps, envs, ...).
        rewards, done: of each env's last step.
    """

    trials: Array
    steps: Array
    task_ids: Array
    rewards: Array
    done: Array
    pickles: dict[int, bytes] = dataclasses.field(default_factory=dict)
    history: tuple[list[Array], ...] = ()
    observations: list[Array] = dataclasses.field(default_factory=list)
    states: States = dataclasses.field(default_factory=list)

    @staticmethod
    def before(trials: Array) -> Ledger:
        """Each env is about to start the trial of this number."""
        size = len(trials)
        steps, task_ids = np.zeros(size, np.int64), np.full(size, NO_TASK, np.int64)
        return Ledger(trials, steps, task_ids, np.zeros(size), np.zeros(size, bool))

    def after(self, grid: Grid, pickles: dict[int, bytes], states: States) -> Ledger:
        """`grid` is the next steps of all envs, and `pickles` has their tasks."""
        length = grid.shape[0]
        has_start = grid.trial_starts.any(0)
        since_start = grid.trial_starts[::-1].argmax(0) + 1
        steps = np.where(has_start, since_start, self.steps + length) * ~grid.trial_ends[-1]
        task_ids = grid.task_ids[-1].copy()

        missing = int(steps.max())
        history: list[list[Array]] = []
        for leaves in (grid.actions, *reversed(self.history)):
            if missing > 0:
                is_new = leaves is grid.actions  # and about to be the user's
                recent = [array[-missing:] for array in leaves]
                history.insert(0, trees.unshared(a.copy() for a in recent) if is_new else recent)
                missing -= len(recent[0])
        return Ledger(
            trials=self.trials + grid.trial_ends.sum(0),
            steps=steps,
            task_ids=task_ids,
            rewards=grid.rewards[-1].copy(),
            done=grid.terminated[-1] | grid.truncated[-1],
            pickles={task_id: pickles[task_id] for task_id in set(task_ids.tolist())},
            history=tuple(history),
            observations=trees.unshared(array.copy() for array in grid.last),
            states=states,
        )

    def progress(self, share: range) -> Progress:
        span = slice(share.start, share.stop)
        actions = [np.concatenate([a[:, span] for a in parts]) for parts in zip(*self.history)]
        states = []
        for slots, state in self.states:
            mine = ((slots >= share.start) & (slots < share.stop)).nonzero()[0]
            if len(mine):
                states.append((slots[mine] - share.start, trees.take(state, mine)))
        observations = [array[span] for array in self.observations]
        facts = self.trials[span], self.steps[span], self.task_ids[span]
        return Progress(*facts, self.pickles, actions, observations, states)

    def initial_state(self, fresh: Any, like: States) -> Any:
        """The recurrent state of all envs. `fresh` is that of new trials, or None for zeros."""
        examples = [state for _, state in (*self.states, *like) if state is not None]
        size = len(self.steps)
        if fresh is None and not examples:
            return None
        if fresh is None:
            fresh = trees.take(examples[0], np.zeros(size, np.intp))
            trees.apply(lambda leaf: leaf.__setitem__(..., 0), fresh)
        result = trees.take(fresh, np.arange(size))
        for slots, state in self.states:
            carried = self.steps[slots].nonzero()[0]
            if state is not None and len(carried):
                values = trees.take(state, carried)
                trees.apply(
                    lambda to, rows, at=slots[carried]: to.__setitem__(at, rows), result, values
                )
        return result
