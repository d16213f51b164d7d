"""A collection loop in each worker, and handing chunks of lanes to whichever is free."""

from __future__ import annotations

import collections
import math
from collections.abc import Callable
from typing import Any

from vecexec._engine.engine import Engine
from vecexec._engine.envs import agree
from vecexec._engine.messages import Description
from vecexec._engine.source import Source
from vecexec._engine.upkeep import Upkeep
from vecexec._random import global_rng
from vecexec._sampling.loop import Loop
from vecexec._sampling.plan import Lane, Plan
from vecexec._sampling.recording import Recording
from vecexec._workers.limits import Limits
from vecexec._workers.member import Call, Member
from vecexec._workers.pool import Workers
from vecexec._workers.supervisor import Supervisor

Chunk = list[Lane]


def _make_loop(source: Source, root: int, part: range, generation: int) -> Loop:
    return Loop(Engine(source, root, part=part, generation=generation))


def cut(lanes: list[Lane], workers: int, slots: int, batched: bool) -> list[list[Chunk]]:
    """Cut lanes into groups that fit one worker's envs, and each group into chunks of its trials.

    The cut never depends on timing, so a policy sees the same batches in every run.
    """
    trials = sum(len(lane.trials) for lane in lanes)
    tasks = len({lane.task for lane in lanes})
    striped = tasks < 8 * workers <= 8 * len(lanes) // tasks
    # Small groups balance the load, and large ones spread the cost of a policy call.
    wanted = slots if batched else max(math.ceil(trials / (4 * workers)), 8 if striped else 1)
    width = min(slots, wanted, math.ceil(len(lanes) / workers))
    # With few tasks, one slow task would keep one worker busy alone. So deal its lanes around.
    span = width * (workers if striped else 1)
    blocks = [lanes[start : start + span] for start in range(0, len(lanes), span)]
    groups = [block[i :: span // width] for block in blocks for i in range(span // width)]
    depth = math.ceil(trials / (8 * workers * width))
    return [_waves(group, depth) for group in groups if group]


def _waves(group: list[Lane], depth: int) -> list[Chunk]:
    if any(lane.min_steps for lane in group):
        return [group]
    longest = max(len(lane.trials) for lane in group)
    return [
        [lane._replace(trials=some) for lane in group if (some := lane.trials[i : i + depth])]
        for i in range(0, longest, depth)
    ]


class _Dealer:
    """A worker stays with its group, whose tasks its envs hold, and then helps with the largest."""

    def __init__(self, groups: list[list[Chunk]]) -> None:
        self._untouched = collections.deque(groups)
        self._current: dict[Member, list[Chunk]] = {}

    def next(self, member: Member) -> Chunk | None:
        if not self._current.get(member):
            others = max(self._current.values(), key=len, default=[])
            self._current[member] = self._untouched.popleft() if self._untouched else others
        return self._current[member].pop(0) if self._current[member] else None


class DistributedLoop:
    """Like a `Loop`, but whole episodes run where the envs are: each member is a `Loop`."""

    description: Description
    keeps_calls = False  # whether calls stay open between the user's
    make_member: Callable[..., Any] = staticmethod(_make_loop)

    def __init__(self, source: Source, root: int, workers: Workers, limits: Limits) -> None:
        self.source = source
        self.plan: Plan | None = None  # once every member has it
        self._root = root
        self._generation = 0
        self.supervisor = Supervisor(source.size, workers, limits, self.set_up)
        self.upkeep = Upkeep(source, self.supervisor)
        self.supervisor.drop_at_close(self, "plan", "upkeep")
        self.supervisor.start()

    def set_up(self, members: list[Member]) -> None:
        supervisor, common = self.supervisor, (self.source, self._root)
        self.upkeep.prepare(members)
        supervisor.gather(
            [m.create(self.make_member, (*common, m.share, self._generation)) for m in members]
        )
        self._generation += 1
        if not hasattr(self, "description"):
            found = supervisor.call_each("describe", dict.fromkeys(members, ()), start_up=True)
            self.description = agree(found, (member.share.start for member in members))
        self.upkeep.catch_up(members)
        if self.plan is not None:
            supervisor.broadcast(members, "start", self.plan)

    def sample_tasks(self, *args: Any) -> Any:
        with self.supervisor.serving():
            self.supervisor.begin(keep_calls=self.keeps_calls)
            first = self.supervisor.members[0]
            return self.supervisor.call_each("sample_tasks", {first: args})[0]

    def start(self, plan: Plan) -> None:
        self.plan = None
        self.supervisor.begin()
        global_rng.drop_cached_gaussian()
        self.upkeep.deliver(self.upkeep.latest)
        self.supervisor.broadcast(self.supervisor.members, "start", plan)
        self.plan = plan

    def run(self, lanes: list[Lane], recording: Recording, between: Callable[[], None]) -> None:
        supervisor, local = self.supervisor, self.supervisor.local
        dealers = self._dealers(lanes)
        busy: dict[Call, Member] = {}

        def feed(member: Member) -> None:
            if chunk := dealers[member].next(member):
                busy[member.call("run", (chunk,))] = member

        def take(call: Call) -> Recording:
            finished: Recording = supervisor.gather([call])[0]
            feed(busy.pop(call))
            return finished

        def serve(block: bool = False) -> None:
            done = supervisor.poll(list(busy), block)
            while done:  # no name may keep a call, as that holds a second copy of its recording
                recording.extend(take(done.pop(0)))
            between()

        try:
            chunk = local and dealers[local].next(local)
            for member in supervisor.remote:
                feed(member)
            while local and chunk:
                local.hosted.run(chunk, recording, serve)
                chunk = dealers[local].next(local)
            while busy:
                serve(block=True)
        finally:
            supervisor.abandon()

    def _dealers(self, lanes: list[Lane]) -> dict[Member, _Dealer]:
        members = self.supervisor.members
        groups = cut(lanes, len(members), len(members[0].share), self.source.batched)
        if self.source.abilities.seeds_rows:
            return dict.fromkeys(members, _Dealer(groups))
        # The episodes of such an env depend on where they run, so fix that.
        return {member: _Dealer(groups[i :: len(members)]) for i, member in enumerate(members)}
