"""Loops that pause between slices, and that catch up again when their worker is replaced."""

from __future__ import annotations

import collections
import math
from typing import Any, NamedTuple

import numpy as np

from vecexec._sampling.distributed import DistributedLoop
from vecexec._sampling.plan import Lane, Plan
from vecexec._sampling.recording import Recording
from vecexec._sync.sync import CallerState
from vecexec._workers.handles import Call, Handle
from vecexec.paths import Paths


class Changes(NamedTuple):
    """What is special about one slice."""

    plan: dict[str, Any]
    states: tuple[CallerState | None, ...]  # of what the envs use, and then the policy


class Background(DistributedLoop):
    """Env `i` runs the episodes of task `i`. A new worker replays those under way."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.supervisor.on_close(self._forget_slices)

    def _forget_slices(self) -> None:
        self._history: collections.deque[Changes] = collections.deque()
        self._changes = Changes({}, ())
        self._calls: list[Call] = []

    @property
    def keeps_calls(self) -> bool:  # type: ignore[override]
        return bool(getattr(self, "_calls", ()))

    def open(self, plan: Plan, options: list[bytes | None], steps: int, episodes: int) -> None:
        """Start `episodes` episodes in each env, to be collected in slices of `steps`."""
        self.plan = None
        self.supervisor.begin()
        self.sync.deliver()
        self._options, self._slice_steps, self._last = options, steps, episodes
        self._episodes = np.zeros(self.factory.size, np.int64)
        self._steps = np.zeros(self.factory.size, np.int64)  # delivered, of the current episode
        self._slices = 0
        self._forget_slices()
        handles = self.supervisor.handles
        arguments = {handle: (plan, self._lanes(handle, 0)) for handle in handles}
        self.supervisor.call_each("start", arguments, start_up=True)
        self.plan = plan

    @property
    def running(self) -> int:
        return int((self._episodes < self._last).sum())

    def _lanes(self, handle: Handle, steps: int) -> list[Lane]:
        """For the handle's envs whose episode has had `steps` steps."""
        share = handle.share
        return [
            Lane(i, trials, options=self._options[i], slot=i - share.start)
            for i in share
            if self._steps[i] == steps and (trials := range(self._episodes[i], self._last))
        ]

    def set_up(self, handles: list[Handle]) -> None:
        super().set_up(handles)
        for handle in handles if self.plan is not None else ():
            steps = self._steps[handle.share]
            # Steps before now at which an episode began, or a slice with other params.
            marks = sorted({*steps.tolist(), *range(0, steps.max(), self._slice_steps)})[::-1]
            for back, then in zip(marks, [*marks[1:], 0]):
                changes = self._history[-math.ceil(back / self._slice_steps)] if back else None
                self._restore(changes, [handle])
                args = changes.plan if changes else {}, self._lanes(handle, back), back - then
                self.supervisor.gather([handle.call("resume", args)])
            self._restore(self._changes, [handle])

    def _restore(self, changes: Changes | None, handles: list[Handle]) -> None:
        for state in changes.states if changes else ():
            self.sync.restore(state, handles)

    def execute(self, fields: dict[str, Any]) -> None:
        """Start a slice, with these fields of the plan changed."""
        self.supervisor.begin()
        self._slices += 1
        self.sync.look()
        self._changes = Changes(
            {**fields, "slice": self._slices}, (self.sync.latest, self.sync.of_policy)
        )
        self._restore(self._changes, self.supervisor.handles)
        arguments: tuple[Any, ...] = self._changes.plan, [], self._slice_steps
        self._calls = [handle.call("resume", arguments) for handle in self.supervisor.handles]
        self.supervisor.flush()

    def ready(self) -> bool:
        return len(self.supervisor.poll(self._calls, block=False)) == len(self._calls)

    def collect(self) -> Recording:
        recording = Recording(*self.description.flat_spaces())
        for part in self.supervisor.gather(self._calls):
            recording.extend(part)
        self._calls = []
        self.sync.check_set_up()
        return recording

    def delivered(self, paths: Paths) -> None:
        ended = paths.terminated | paths.truncated
        for env, length, over in zip(paths.task_ids, paths.lengths, ended):
            self._episodes[env] += over
            self._steps[env] = 0 if over else self._steps[env] + length
        self._history.append(self._changes)
        replays = self.supervisor.limits.restarts > 0
        needed = math.ceil(self._steps.max() / self._slice_steps) if replays else 0
        while len(self._history) > needed:
            self._history.popleft()
