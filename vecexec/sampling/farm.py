"""A collection loop in each worker, and handing chunks of lanes to whichever is free."""

from __future__ import annotations

import collections
import math
from collections.abc import Callable

from vecexec import seeding
from vecexec.engine.block import Description
from vecexec.engine.fleet import Fleet, agree
from vecexec.engine.recipe import Recipe
from vecexec.sampling.loop import Loop
from vecexec.sampling.plan import Lane, Plan
from vecexec.sampling.recording import Recording
from vecexec.workers.team import Call, Team, Workers

Chunk = list[Lane]


def _make_loop(recipe: Recipe, root: int, part: range, generation: int) -> Loop:
    return Loop(Fleet(recipe, root, part=part, generation=generation))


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
        self._current: dict[int, list[Chunk]] = {}

    def next(self, member: int) -> Chunk | None:
        if not self._current.get(member):
            others = max(self._current.values(), key=len, default=[])
            self._current[member] = self._untouched.popleft() if self._untouched else others
        return self._current[member].pop(0) if self._current[member] else None


class Farm(Team):
    """Like a `Loop`, but whole episodes run where the envs are."""

    description: Description

    def __init__(
        self, recipe: Recipe, root: int, workers: Workers, timeout: float | None, restarts: int
    ) -> None:
        super().__init__(recipe.size, workers, timeout, restarts)
        self.recipe = recipe
        self.root = root
        self.plan: Plan | None = None
        self._generation = 0
        self._start()

    def _set_up(self, members: list[int]) -> None:
        common = self.recipe, self.root
        self._create(_make_loop, {m: (*common, self.shares[m], self._generation) for m in members})
        self._generation += 1
        if not hasattr(self, "description"):
            found = self._prepare("describe", dict.fromkeys(members, ()))
            self.description = agree(found, (self.shares[m].start for m in members))
        if self.plan is not None:
            self._gather(self.broadcast(members, "start", self.plan), replace=False)

    def start(self, plan: Plan) -> None:
        self.plan = None
        self.begin()
        seeding.drop_cached_gaussian()
        self._gather(self.broadcast(range(len(self.shares)), "start", plan))
        self.plan = plan

    def run(self, lanes: list[Lane], recording: Recording, between: Callable[[], None]) -> None:
        members = range(len(self.shares))
        groups = cut(lanes, len(members), len(self.shares[0]), self.recipe.batched)
        dealers = [_Dealer(groups)] * len(members)
        if not self.recipe.seeds_rows:  # its episodes depend on where they run, so fix that
            dealers = [_Dealer(groups[member :: len(members)]) for member in members]
        busy: dict[int, Call] = {}

        def feed(member: int) -> None:
            busy.pop(member, None)
            if chunk := dealers[member].next(member):
                busy[member] = self.send(member, "run", (chunk,))

        def serve(block: bool = False) -> None:
            for call in self.poll(busy.values(), block):
                finished = self.result(call)
                feed(call.member)
                call.reply = None  # frees its bytes
                recording.extend(finished)
            between()

        try:
            chunk = dealers[0].next(0) if self.here else None
            for member in members[self.here :]:
                feed(member)
            while chunk or busy:
                if chunk:
                    self.local.run(chunk, recording, serve)
                    chunk = dealers[0].next(0)
                else:
                    serve(block=True)
        finally:
            self.abandon()
