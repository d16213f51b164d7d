"""A collection loop in each worker, and handing chunks of lanes to whichever is free."""

from __future__ import annotations

import collections
import math
from collections.abc import Callable
from typing import Any

from vecexec._engine.engine import Engine
from vecexec._engine.envs import agree
from vecexec._engine.factory import EnvFactory
from vecexec._engine.messages import Description
from vecexec._engine.settings import Settings
from vecexec._random import global_rng
from vecexec._sampling.loop import Loop
from vecexec._sampling.plan import Lane, Plan
from vecexec._sampling.recording import Recording
from vecexec._sync.sync import supervise
from vecexec._workers.handles import Call, Handle

Chunk = list[Lane]


def _make_loop(factory: EnvFactory, root: int, part: range, generation: int) -> Loop:
    return Loop(Engine(factory, Settings(seed=root), part=part, generation=generation))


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
        self._current: dict[Handle, list[Chunk]] = {}

    def next(self, handle: Handle) -> Chunk | None:
        if not self._current.get(handle):
            others = max(self._current.values(), key=len, default=[])
            self._current[handle] = self._untouched.popleft() if self._untouched else others
        return self._current[handle].pop(0) if self._current[handle] else None


class DistributedLoop:
    """Like a `Loop`, but whole episodes run where the envs are: each handle is a `Loop`."""

    description: Description
    keeps_calls = False  # whether calls stay open between the user's
    make_loop: Callable[..., Any] = staticmethod(_make_loop)

    def __init__(self, factory: EnvFactory, settings: Settings) -> None:
        self.factory = factory
        self.plan: Plan | None = None  # once every handle has it
        self._root = settings.root
        self._generation = 0
        self.supervisor, self.sync = supervise(
            factory.watch, factory.size, settings.workers, settings.limits, self.set_up
        )
        self.supervisor.on_close(self._release)
        self.supervisor.start()

    def _release(self) -> None:
        self.plan = None

    def set_up(self, handles: list[Handle]) -> None:
        descriptions = self.sync.build(handles, lambda: self._create(handles))
        self._generation += 1
        if not hasattr(self, "description"):
            self.description = agree(descriptions, (handle.share.start for handle in handles))
        self.sync.restore(self.sync.latest, handles)
        self.sync.restore(self.sync.of_policy, handles)
        if self.plan is not None:
            self.supervisor.broadcast(handles, "start", self.plan)

    def _create(self, handles: list[Handle]) -> list[Description]:
        supervisor, common = self.supervisor, (self.factory, self._root)
        supervisor.gather(
            [m.create(self.make_loop, (*common, m.share, self._generation)) for m in handles]
        )
        return supervisor.call_each("describe", dict.fromkeys(handles, ()), start_up=True)

    def sample_tasks(self, *args: Any) -> Any:
        with self.supervisor.serving():
            self.supervisor.begin(keep_calls=self.keeps_calls)
            self.sync.look(globals_only=True)
            self.sync.deliver()
            first = self.supervisor.handles[0]
            (tasks,) = self.supervisor.call_each("sample_tasks", {first: args})
            self.sync.after_call()
            return tasks

    def begin(self) -> None:
        """Start one of the user's calls."""
        self.supervisor.begin()
        global_rng.drop_cached_gaussian()
        self.sync.deliver()
        self.sync.restore(self.sync.of_policy, self.supervisor.remote)

    def start(self, plan: Plan) -> None:
        self.plan = None
        self.begin()
        self.supervisor.broadcast(self.supervisor.handles, "start", plan)
        self.plan = plan

    def run(self, lanes: list[Lane], recording: Recording, between: Callable[[], None]) -> None:
        supervisor, local = self.supervisor, self.supervisor.local
        dealers = self._dealers(lanes)
        busy: dict[Call, Handle] = {}

        def feed(handle: Handle) -> None:
            if chunk := dealers[handle].next(handle):
                busy[handle.call("run", (chunk,))] = handle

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
            for handle in supervisor.remote:
                feed(handle)
            has_used_workers = bool(busy)
            while local and chunk:
                local.target.run(chunk, recording, serve)
                chunk = dealers[local].next(local)
            while busy:
                serve(block=True)
        finally:
            supervisor.abandon()
        if has_used_workers:
            self.sync.check_set_up()

    def _dealers(self, lanes: list[Lane]) -> dict[Handle, _Dealer]:
        handles = self.supervisor.handles
        groups = cut(lanes, len(handles), len(handles[0].share), self.factory.batched)
        if self.factory.capabilities.seeds_rows:
            return dict.fromkeys(handles, _Dealer(groups))
        # The episodes of such an env depend on where they run, so fix that.
        return {handle: _Dealer(groups[i :: len(handles)]) for i, handle in enumerate(handles)}
