"""Workers that are Ray actors."""

from __future__ import annotations

import contextlib
import math
import os
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Iterable
from typing import Any

from vecexec._base import checks, pickling
from vecexec._base.heartbeat import BEATS, CANCELLED, HEARTBEAT
from vecexec._base.machine import thread_limits
from vecexec._workers import records
from vecexec._workers.host import Host
from vecexec._workers.local_ray import confined
from vecexec._workers.pool import Pool
from vecexec._workers.transport import Request, Transport, Worker
from vecexec.errors import WorkerDied


class _Actor:
    """`probe` runs in a concurrency group of its own, so it answers while `serve` is busy."""

    def __init__(self) -> None:
        self._records: list[bytes] = []
        self._host = Host(self._records.append)
        self._thread = 0

    def serve(self, number: int, message: bytes) -> bytes | list[bytes]:
        """The reply, after any log records. Ray has a quicker way for plain bytes."""
        self._thread = threading.get_ident()
        reply = self._host.serve(number, message)
        logged = [self._records.pop(0) for _ in range(len(self._records))]
        return [*logged, reply] if logged else reply

    def probe(self, cancel: int = 0, stack: bool = False) -> tuple[int, int, str]:
        HEARTBEAT.cells[CANCELLED] = cancel or HEARTBEAT.cells[CANCELLED]
        frame = sys._current_frames().get(self._thread) if stack else None
        return (
            os.getpid(),
            HEARTBEAT.cells[BEATS],
            "".join(traceback.format_stack(frame) if frame else ""),
        )

    def close(self) -> None:
        self._host.close()


class RayWorker(Worker):
    def __init__(self, ray: Any, options: dict[str, Any], start_timeout: float) -> None:
        super().__init__()
        self._ray = ray
        self.actor = ray.remote(concurrency_groups={"probe": 1})(_Actor).options(**options).remote()
        self.replies: dict[Any, int] = {}
        self.transmit = self._transmit
        self.probe = self._ask()
        self._beats = 0
        self._deadline = time.monotonic() + start_timeout
        wanted = {key: value for key, value in options.items() if key != "runtime_env"}
        self._unplaced = f"was not started within {start_timeout:g} s. It asks Ray for {wanted}"

    def _ask(self, **kwargs: Any) -> Any:
        return self.actor.probe.options(concurrency_group="probe").remote(**kwargs)

    def fetch(self, ref: Any) -> Any:
        try:
            return self._ray.get(ref)
        except self._ray.exceptions.RayError as error:
            self.lose(WorkerDied(f"was lost by Ray: {error}"))

    def _transmit(self, number: int, message: Any) -> None:
        self.replies[self.actor.serve.remote(number, message)] = number

    def cancel(self, number: int) -> None:
        if self._ray.is_initialized():
            self._ask(cancel=number)

    def beats(self) -> int:
        if self._ray.wait([self.probe], timeout=0)[0] and (answer := self.fetch(self.probe)):
            self.pid, self._beats, _ = answer
            self.probe = self._ask()
        elif self.pid is None and time.monotonic() > self._deadline:
            free = self._ray.available_resources()
            self.lose(WorkerDied(f"{self._unplaced}, and the cluster has {free} free."))
        return self._beats

    def stack(self) -> str:
        with contextlib.suppress(self._ray.exceptions.RayError):
            return str(self._ray.get(self._ask(stack=True), timeout=1)[2])
        return "The actor did not report its stack."

    def kill(self) -> None:
        self.replies.clear()
        self._ray.kill(self.actor)


# The ids of the pools that use a Ray connection of our making. The last one to close ends it.
_users: set[int] = set()


def _end(ray: Any, workers: dict[int, Any], pool_id: int, pid: int) -> None:
    last = _users == {pool_id}
    _users.discard(pool_id)
    if os.getpid() != pid or not ray.is_initialized():
        return
    running = [worker for worker in workers.values() if worker.fault is None and worker.pid]
    for worker in running:
        worker.cancel(next(iter(worker.pending), 0))
    if running:
        closing = [worker.actor.close.remote() for worker in running]
        ray.wait(closing, num_returns=len(closing), timeout=2.5)
    for worker in workers.values():
        worker.lose(WorkerDied("was closed with its pool."))
    if last:
        ray.shutdown()


class RayTransport(Transport):
    def __init__(
        self, n: int, address: str | None, start_timeout: float, options: dict[str, Any]
    ) -> None:
        super().__init__("RayPool", n)
        self._start_timeout = checks.number("start_timeout", start_timeout)
        try:
            import ray
        except ImportError as error:
            raise ImportError("RayPool needs Ray: install vecexec's `ray` extra.") from error
        self._ray = ray
        connecting = not ray.is_initialized()
        if connecting and address is not None:
            ray.init(address)
        elif connecting:
            with confined():
                cpus = n * math.ceil(options.get("num_cpus", 1) or 1)
                ray.init("local", num_cpus=cpus, include_dashboard=False, logging_level="warning")
        if connecting or _users:
            _users.add(id(self))
        runtime_env = dict(options.get("runtime_env") or {})
        given = dict(runtime_env.get("env_vars") or {})
        runtime_env["env_vars"] = {**thread_limits({**os.environ, **given}), **given}
        self._options = {"num_cpus": 1, **options, "runtime_env": runtime_env}
        self._finalizer = weakref.finalize(self, _end, ray, self.workers, id(self), os.getpid())
        try:
            workers = [self.worker(index) for index in range(n)]
            for worker in workers:
                while worker.pid is None and worker.fault is None:
                    time.sleep(0.01)
                    worker.beats()
                if worker.fault is not None:
                    raise ValueError(f"RayPool({n}) cannot be placed. {worker.fault}")
        except BaseException:
            self.close()
            raise

    def check_open(self) -> None:
        if not self.closed and not self._ray.is_initialized():  # or Ray would start itself anew
            self.closed = "has lost its Ray, which was shut down"
        super().check_open()

    def send(self, requests: Iterable[Request]) -> None:
        self.check_open()
        super().send(requests)

    def fetch(self, request: Request) -> None:
        """Ray has nothing quicker than `wait`."""

    def launch(self, index: int) -> Worker:
        return RayWorker(self._ray, self._options, self._start_timeout)

    def publish(self, request: tuple[Any, ...]) -> Any:
        self.check_open()
        return self._ray.put(pickling.dumps(request))

    def pump(self, seconds: float) -> bool:
        self.check_open()
        workers: Any = self.workers.values()
        owners = {ref: worker for worker in workers for ref in worker.replies}
        ready = self._ray.wait(list(owners), timeout=seconds)[0] if owners else []
        for ref in ready:
            worker = owners[ref]
            # An actor answers in order, but Ray may hand us a small reply before a large one.
            while ref in worker.replies:
                first, number = next(iter(worker.replies.items()))
                if (answer := worker.fetch(first)) is not None:
                    *logged, reply = answer if type(answer) is list else [answer]
                    records.ARRIVED.extend(logged)
                    worker.deliver(number, reply)
                    worker.pid = worker.pid or (worker.fetch(worker.probe) or [None])[0]
                worker.replies.pop(first, None)
        return bool(ready)

    def shut_down(self) -> None:
        self._finalizer()


class RayPool(Pool):
    """`n` Ray actors, on the Ray that is initialized, or at `address`, or on a private local one.

    `options` are Ray's own for actors: `num_cpus` (1 by default), `resources`, `runtime_env`,
    `scheduling_strategy` and so on. An actor that is not up after `start_timeout` seconds is lost.
    """

    def __init__(
        self, n: int, address: str | None = None, *, start_timeout: float = 60.0, **options: Any
    ) -> None:
        super().__init__(RayTransport(n, address, start_timeout, options))
