"""Loops that pause between slices, and that catch up again when their worker is replaced."""

from __future__ import annotations

import collections
import math
from typing import Any, NamedTuple

import numpy as np

from vecexec._engine.upkeep import Briefing
from vecexec._sampling.distributed import DistributedLoop
from vecexec._sampling.plan import Lane, Plan
from vecexec._sampling.recording import Recording
from vecexec._workers.member import Call, Member
from vecexec.paths import Paths


class Changes(NamedTuple):
    """What is special about one slice."""

    plan: dict[str, Any]
    briefing: Briefing | None


class Background(DistributedLoop):
    """Env `i` runs the episodes of task `i`. A new worker replays those under way."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.supervisor.drop_at_close(self, "_calls", "_changes", "_history", "_options")

    @property
    def keeps_calls(self) -> bool:  # type: ignore[override]
        return bool(getattr(self, "_calls", ()))

    def open(self, plan: Plan, options: list[bytes | None], steps: int, episodes: int) -> None:
        """Start `episodes` episodes in each env, to be collected in slices of `steps`."""
        self.plan = None
        self.supervisor.begin()
        self.upkeep.deliver(self.upkeep.latest)
        self._options, self._slice_steps, self._last = options, steps, episodes
        self._episodes = np.zeros(self.source.size, np.int64)
        self._steps = np.zeros(self.source.size, np.int64)  # delivered, of the current episode
        self._history: collections.deque[Changes] = collections.deque()
        self._slices = 0
        self._changes = Changes({}, None)
        self._calls: list[Call] = []
        members = self.supervisor.members
        arguments = {member: (plan, self._lanes(member, 0)) for member in members}
        self.supervisor.call_each("start", arguments, start_up=True)
        self.plan = plan

    @property
    def running(self) -> int:
        return int((self._episodes < self._last).sum())

    def _lanes(self, member: Member, steps: int) -> list[Lane]:
        """For the member's envs whose episode has had `steps` steps."""
        share = member.share
        return [
            Lane(i, trials, options=self._options[i], slot=i - share.start)
            for i in share
            if self._steps[i] == steps and (trials := range(self._episodes[i], self._last))
        ]

    def set_up(self, members: list[Member]) -> None:
        super().set_up(members)
        for member in members if self.plan is not None else ():
            steps = self._steps[member.share]
            # Steps before now at which an episode began, or a slice with other params.
            marks = sorted({*steps.tolist(), *range(0, steps.max(), self._slice_steps)})[::-1]
            for back, then in zip(marks, [*marks[1:], 0]):
                changes = self._history[-math.ceil(back / self._slice_steps)] if back else None
                self.upkeep.deliver(changes and changes.briefing, [member])
                args = changes.plan if changes else {}, self._lanes(member, back), back - then
                self.supervisor.gather([member.call("resume", args)])
            self.upkeep.deliver(self._changes.briefing, [member])

    def execute(self, fields: dict[str, Any], briefing: Briefing) -> None:
        """Start a slice, with these fields of the plan changed."""
        self.supervisor.begin()
        self._slices += 1
        self._changes = Changes({**fields, "slice": self._slices}, briefing)
        self.upkeep.deliver(briefing)
        arguments: tuple[Any, ...] = self._changes.plan, [], self._slice_steps
        self._calls = [member.call("resume", arguments) for member in self.supervisor.members]
        self.supervisor.flush()

    def ready(self) -> bool:
        return len(self.supervisor.poll(self._calls, block=False)) == len(self._calls)

    def collect(self) -> Recording:
        recording = Recording(*self.description.layouts())
        for part in self.supervisor.gather(self._calls):
            recording.extend(part)
        self._calls = []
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
