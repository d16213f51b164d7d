"""How many episodes a call needs, and rounds of lanes that meet that need."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from vecexec._sampling.plan import Lane, Plan, freeze_options
from vecexec._sampling.recording import Index, Recording
from vecexec._util import checks, trees
from vecexec._util.trees import Array

# A round runs at most this many times the episodes seen so far, which bounds a wrong estimate.
_GROWTH = 4


@dataclasses.dataclass
class Demand:
    """At least `units` units, and the shortest run of units that has `min_steps`.

    A unit is one trial of one task. With `pooled`, it is that many episodes of every task.
    """

    units: int | list[int] = 1  # for all tasks, or for each
    min_steps: int = 0
    pooled: int = 0
    options: Callable[[int, int], Any] | bytes | None = None  # pickled, or by task and episode

    def _units(self, group: int) -> int:
        return self.units[group] if isinstance(self.units, list) else self.units

    def _episodes_per_unit(self, plan: Plan) -> int:
        return self.pooled * plan.num_tasks or plan.trial_length

    def total(self, plan: Plan) -> tuple[int, int]:
        """The least episodes and steps that the call will return."""
        groups = 1 if self.pooled else plan.num_tasks
        units = sum(self.units) if isinstance(self.units, list) else self.units * groups
        episodes = units * self._episodes_per_unit(plan)
        return episodes, max(episodes, self.min_steps * groups)

    def check_size(self, plan: Plan, step_size: int) -> None:
        episodes, steps = self.total(plan)
        size = episodes * (step_size + 64) + steps * (step_size + 8)
        checks.fits(f"{episodes:,} episodes with at least {steps:,} steps", size)

    def _unit_steps(self, plan: Plan, index: Index) -> list[tuple[Any, Array, Array]]:
        """For each task, or for the pool: its paths, their units, and the steps in each unit."""
        cuts = [0, len(index.tasks)]
        if not self.pooled:
            cuts = np.searchsorted(index.tasks, np.arange(plan.num_tasks + 1)).tolist()
        units = index.episodes // (self.pooled or plan.trial_length)
        spans = map(slice, cuts, cuts[1:])
        return [(s, units[s], np.bincount(units[s], index.lengths[s])) for s in spans]

    def rounds(
        self, plan: Plan, recording: Recording, slots: int, limit: int | None
    ) -> Iterator[list[Lane]]:
        """The lanes to run next, until `recording` has enough."""
        longest = math.inf if limit is None else limit * self._episodes_per_unit(plan)
        least = math.ceil(self.min_steps / longest)
        needs = {
            group: (range(max(self._units(group), least)), self.min_steps)
            for group in range(1 if self.pooled else plan.num_tasks)
        }
        while needs:
            yield self._lanes(plan, needs, slots)
            needs = {}
            found = self._unit_steps(plan, recording.index()) if self.min_steps else []
            for group, (_, _, steps) in enumerate(found):
                if (missing := self.min_steps - int(steps.sum())) > 0:
                    estimate = min(math.ceil(missing / steps.mean()), _GROWTH * len(steps))
                    needs[group] = range(len(steps), len(steps) + estimate), missing

    def _lanes(self, plan: Plan, needs: dict[int, tuple[range, int]], slots: int) -> list[Lane]:
        if self.pooled:
            units = needs[0][0]
            episodes = range(units.start * self.pooled, units.stop * self.pooled)
            needs = dict.fromkeys(range(plan.num_tasks), (episodes, 0))
        width = max(1, slots // len(needs))
        # A task's only lane can tell by itself when it has enough.
        open_ended = width == 1 and not callable(self.options)
        return [
            Lane(task, some, missing if open_ended else 0, self._options(plan, task, some))
            for task, (trials, missing) in needs.items()
            for some in (trials[i::width] for i in range(min(width, len(trials))))
        ]

    def _options(self, plan: Plan, task: int, trials: range) -> Any:
        if not callable(self.options):
            return self.options
        length = plan.trial_length
        episodes = [trial * length + position for trial in trials for position in range(length)]
        return {j: freeze_options(self.options(task, j), "reset_options(...)") for j in episodes}

    def select(self, plan: Plan, index: Index) -> Index:
        """Drop what ran beyond the need, so that short episodes are never favoured."""
        if not self.min_steps:
            return index
        keep = np.zeros(len(index.ids), bool)
        for group, (span, units, steps) in enumerate(self._unit_steps(plan, index)):
            enough = int(np.searchsorted(steps.cumsum(), self.min_steps)) + 1
            keep[span] = units < max(enough, self._units(group))
        selected: Index = trees.take(index, keep)
        return selected
