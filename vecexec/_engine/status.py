"""What an engine's envs are doing, and which calls that allows."""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from vecexec._engine.buffers import Results
from vecexec._engine.messages import DISABLED, Autoreset, LastSeen
from vecexec._engine.step import Part, PendingStep
from vecexec._util import trees
from vecexec._util.trees import Array
from vecexec._workers.handles import Call
from vecexec.errors import StateError


class Phase(enum.Enum):
    """What the whole batch is doing. A call that moves envs always passes through UNKNOWN.

    `Status` makes most changes of phase. `Engine` makes those to and from STEADY.
    """

    IDLE = enum.auto()  # nothing is under way
    STEADY = enum.auto()  # as IDLE, and nothing has happened since `last_step`
    STEPPING = enum.auto()  # `steps` have been sent and not received
    RESETTING = enum.auto()  # `reset` has been started and not finished
    UNKNOWN = enum.auto()  # a call is moving envs, or was cut short. Nobody knows which have moved.


IDLE, STEADY, STEPPING, RESETTING, UNKNOWN = Phase


class PendingReset(NamedTuple):
    rows: Array
    parts: list[Part]
    calls: list[Call]


class Status:
    """Tracks the `phase` of the whole batch, and which of these states each env is in:

        needs a reset --reset--> idle --send--> stepping --receive--> idle

    Attributes:
        steps: the steps that are under way, oldest first.
        reset: the reset that is under way.
        last_step: the last step that was received, if its plan can be used again.
        results: the engine's buffers, once it has them.
    """

    results: Results

    def __init__(self, size: int) -> None:
        self._size = size
        self._before_step: LastSeen | None = None  # kept only after `remember_stepping_envs`
        self.forget()

    def forget(self) -> None:
        """Drop what is under way. Every env needs a reset."""
        self.steps: list[PendingStep] = []
        self.reset: PendingReset | None = None
        self.last_step: PendingStep | None = None
        self._needs_reset: Array | None = np.ones(self._size, bool)  # None when no env does
        self.phase = IDLE

    def release(self) -> None:
        """Let go of the shared memory."""
        self.forget()
        self._before_step = None
        vars(self).pop("results", None)

    # From one phase to the next

    def begin(self) -> None:
        """Start one of the user's calls."""
        if self.phase is RESETTING:
            raise StateError("A reset is under way. Call reset_wait(), or reset() to drop it.")
        if self.phase is UNKNOWN:
            self.forget()
        self._settle()

    def expire(self) -> None:
        """Abandon what is under way. From the next `begin` on, every env needs a reset."""
        self.phase = UNKNOWN

    @contextlib.contextmanager
    def moving(self, may_move: bool = True) -> Iterator[None]:
        """If an error or Ctrl-C cuts this short, nobody knows which envs moved, so all expire."""
        self.phase = UNKNOWN if may_move or self.steps else IDLE
        yield
        self._settle()

    def _settle(self) -> None:
        self.phase = RESETTING if self.reset else STEPPING if self.steps else IDLE

    @property
    def is_busy(self) -> bool:
        return self.phase in (STEPPING, RESETTING)

    # Each env

    def mark(self, rows: Sequence[int] | Array | slice, needs_reset: bool) -> None:
        marks = self._needs_reset
        if marks is not None or needs_reset:
            marks = np.zeros(self._size, bool) if marks is None else marks
            marks[rows] = needs_reset
            self._needs_reset = marks if marks.any() else None

    def needing_reset(self, rows: Array) -> Array:
        return rows[:0] if self._needs_reset is None else rows[self._needs_reset[rows]]

    def stepping(self, oldest: bool = False) -> Array:
        """Return the rows whose step is under way. With `oldest`, only the earliest `send`'s."""
        if self.phase is not STEPPING:
            return np.empty(0, np.intp)
        if oldest or len(self.steps) == 1:
            return self.steps[0].rows
        return np.sort(np.concatenate([pending.rows for pending in self.steps]))

    def check_idle(self, rows: Sequence[int] | Array | None = None) -> None:
        """Raise if one of `rows` (None means all) is stepping."""
        if self.phase is STEPPING:
            busy = self.stepping() if rows is None else np.intersect1d(self.stepping(), rows)
            if len(busy):
                raise StateError(
                    f"A step is under way in {self._name(busy).lower()}. Call recv() or "
                    "step_wait(), or reset() all envs to drop it."
                )

    def check_ready(self, autoreset: Autoreset, rows: Array | None = None) -> None:
        """Raise unless `rows` (None means all) can step."""
        self.check_idle(rows)
        due = self._needs_reset
        if autoreset is DISABLED:
            due = self.results.done if due is None else due | self.results.done
        if due is not None:
            waiting = due.nonzero()[0] if rows is None else rows[due[rows]]
            if len(waiting):
                raise StateError(
                    f"{self._name(waiting)} must be reset before the next step. Call reset()."
                )

    def _name(self, rows: Array) -> str:
        return "The envs" if len(rows) == self._size else f"Envs {rows.tolist()}"

    # What the caller last saw. Workers overwrite that in the buffers while they step.

    @property
    def remembers(self) -> bool:
        return self._before_step is not None

    def remember_stepping_envs(self) -> None:
        """Copy the envs' results before each step from now on, so that `last_seen` has them."""
        if self._before_step is None:
            self.phase = IDLE if self.phase is STEADY else self.phase
            self._before_step = self.last_seen()

    def before_step(self, rows: Any) -> None:
        if self._before_step is not None:
            _copy_rows(self._before_step, self._in_buffers(), rows)

    def last_seen(self) -> LastSeen:
        """Return a copy of what the caller last saw of every env."""
        seen: LastSeen = trees.apply(np.ndarray.copy, self._in_buffers())
        if self._before_step is not None:
            for pending in self.steps:
                _copy_rows(seen, self._before_step, pending.rows)
        return seen

    def step_counts(self) -> Array:
        return self.last_seen().steps if self.steps else self.results.steps.copy()

    def _in_buffers(self) -> LastSeen:
        return LastSeen(self.results.observations, self.results.done, self.results.steps)


def _copy_rows(target: LastSeen, source: LastSeen, rows: Any) -> None:
    for to, array in zip(target.observations, source.observations):
        to[rows] = array[rows]
    target.done[rows] = source.done[rows]
    target.steps[rows] = source.steps[rows]
