"""What the loop hands its steps to, and the halves of a step that it holds in between."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from vecexec._data.infos import Infos
from vecexec._data.table import Table
from vecexec._engine.step import Step
from vecexec._sampling.episodes import Episodes
from vecexec._util.trees import Array


class Decision(NamedTuple):
    """The first half of a step of the ascending `slots`: what the policy saw and returned."""

    slots: Array
    observations: list[Array]
    actions: list[Array]
    extras: Table


class Sink(Protocol):
    """`episodes` says which episode each slot is in, and is as it was before the step."""

    def begin(self, episodes: Episodes, slots: Array, infos: Infos | None) -> None:
        """These envs have been reset, or go on with an episode from an earlier run."""

    def step(self, episodes: Episodes, decision: Decision, step: Step) -> None: ...

    def end(
        self, slots: Array, finals: Sequence[Array], terminated: Array, truncated: Array
    ) -> None:
        """These episodes have ended."""

    def pause(self, slots: Array, observations: list[Array]) -> None:
        """The run is over, and these episodes are not."""


class Pending:
    """The decisions whose steps are in flight. Those may come back in any grouping."""

    def __init__(self) -> None:
        self._decisions: list[Decision] = []

    def __bool__(self) -> bool:
        return bool(self._decisions)

    def add(self, decision: Decision) -> None:
        self._decisions.append(decision)

    def take(self, slots: Array) -> Decision:
        first = self._decisions[0].slots
        if first is slots or first.tobytes() == slots.tobytes():
            return self._decisions.pop(0)
        taken, left = [], []
        for decision in self._decisions:
            has_come = slots.take(slots.searchsorted(decision.slots), mode="clip") == decision.slots
            count = np.count_nonzero(has_come)
            if count == len(has_come):
                taken.append(decision)
            elif count == 0:
                left.append(decision)
            else:
                taken.append(_rows_of(decision, has_come.nonzero()[0]))
                left.append(_rows_of(decision, (~has_come).nonzero()[0]))
        self._decisions = left
        return taken[0] if len(taken) == 1 else _joined(taken)


def _rows_of(decision: Decision, rows: Array) -> Decision:
    observations = [array.take(rows, 0) for array in decision.observations]
    actions = [array.take(rows, 0) for array in decision.actions]
    return Decision(decision.slots[rows], observations, actions, decision.extras.take(rows))


def _joined(decisions: list[Decision]) -> Decision:
    slots, observations, actions, tables = zip(*decisions)
    extras = Table()
    for table in tables:
        extras.extend(table)
    joined = Decision(
        np.concatenate(slots),
        [np.concatenate(parts) for parts in zip(*observations)],
        [np.concatenate(parts) for parts in zip(*actions)],
        extras,
    )
    return _rows_of(joined, joined.slots.argsort())
