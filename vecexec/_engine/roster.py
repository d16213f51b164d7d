"""Which state each env is in, and what the caller has last been told of it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from vecexec._engine.buffers import Results
from vecexec._engine.flight import Flight
from vecexec._engine.messages import DISABLED, Rule, Snapshot
from vecexec._util.trees import Array
from vecexec.errors import StateError


class Roster:
    """An env *needs a reset*, is *idle*, or is *in flight* from `send` to `receive`.

    Attributes:
        flights: those that have been sent and not received.
        interrupted: true while the engine moves envs. If an error or Ctrl-C leaves it so, nobody
            knows which envs moved, and `recover` makes all of them need a reset.
        before: the envs in flight as they were, if anyone may ask for that.
    """

    results: Results  # once the envs' spaces are known

    def __init__(self, size: int) -> None:
        self.flights: list[Flight] = []
        self.interrupted = False
        self.before: Snapshot | None = None
        self._size = size
        self._needs_reset: Array | None = np.ones(size, bool)  # None when no env does

    def recover(self) -> None:
        self.flights = []
        self.mark(slice(None), needs_reset=True)
        self.interrupted = False

    def mark(self, rows: Sequence[int] | Array | slice, needs_reset: bool) -> None:
        marks = self._needs_reset
        if marks is not None or needs_reset:
            marks = np.zeros(self._size, bool) if marks is None else marks
            marks[rows] = needs_reset
            self._needs_reset = marks if marks.any() else None

    def in_flight(self) -> Array:
        """The rows that have been sent a step and not received, ascending."""
        if self.interrupted or not self.flights:
            return np.empty(0, np.intp)
        if len(self.flights) == 1:
            return self.flights[0].rows
        return np.sort(np.concatenate([flight.rows for flight in self.flights]))

    def check_idle(self, rows: Sequence[int] | Array | None = None) -> None:
        """Raise if one of `rows`, or any env for None, is in flight."""
        if self.flights:
            busy = self.in_flight()
            busy = busy if rows is None else np.intersect1d(busy, rows)
            if len(busy):
                raise StateError(
                    f"A step is under way in {self._name(busy).lower()}. Call recv() or "
                    "step_wait(), or reset() all envs to drop it."
                )

    def check_ready(self, rule: Rule, rows: Array | None = None) -> None:
        """Raise unless `rows`, or all envs for None, can step."""
        self.check_idle(rows)
        due = self._needs_reset
        if rule is DISABLED:
            due = self.results.done if due is None else due | self.results.done
        if due is not None:
            waiting = due.nonzero()[0] if rows is None else rows[due[rows]]
            if len(waiting):
                raise StateError(
                    f"{self._name(waiting)} must be reset before the next step. Call reset()."
                )

    def _name(self, rows: Array) -> str:
        return "The envs" if len(rows) == self._size else f"Envs {rows.tolist()}"

    def step_counts(self) -> Array:
        """What `snapshot().steps` gives."""
        return self.snapshot().steps if self.flights else self.results.steps.copy()

    def snapshot(self) -> Snapshot:
        """A copy of what the caller has last been told of every env."""
        copies = [array.copy() for array in _arrays(self.results)]
        if self.before is not None:
            for flight in self.flights:
                for array, old in zip(copies, _arrays(self.before)):
                    array[flight.rows] = old[flight.rows]
        *observations, done, steps = copies
        return Snapshot(observations, done, steps)

    def remember(self, rows: Any) -> None:
        """Bring `before` up to date for `rows`, which are about to step."""
        assert self.before is not None
        for old, array in zip(_arrays(self.before), _arrays(self.results)):
            old[rows] = array[rows]


def _arrays(envs: Snapshot | Results) -> list[Array]:
    return [*envs.observations, envs.done, envs.steps]
