"""A pool of subprocesses behind pipes."""

from __future__ import annotations

import contextlib
import os
import select
import signal
import threading
import time
import weakref
from collections.abc import Mapping
from typing import Any

from vecexec import checks
from vecexec.errors import WorkerDied
from vecexec.workers.channel import Channel, Waiter
from vecexec.workers.host import BEATS, CANCELLED, PULSE_SIZE
from vecexec.workers.launcher import Process
from vecexec.workers.memory import Arena, Region
from vecexec.workers.pool import Pool, Worker

_INTERPRETER_SIZE = 40 << 20

# Workers by the descriptors that their pool polls.
Routes = dict[int, "ProcessWorker"]


def _death(code: int) -> WorkerDied:
    if code >= 0:
        fault = WorkerDied(f"exited with code {code}.")
    else:
        name = next((s.name for s in signal.Signals if s == -code), f"signal {-code}")
        hint = " The system may have run out of memory." if name == "SIGKILL" else ""
        fault = WorkerDied(f"was killed by {name}.{hint}")
        fault.signal = name
    fault.exit_code = code
    return fault


class ProcessWorker(Worker):
    def __init__(self, process: Process, pulse: memoryview, poller: Any, routes: Routes) -> None:
        super().__init__()
        self.process = process
        self.pid = process.pid
        self.channel = Channel(process.reader, process.writer)
        self.pulse = pulse
        self._poller = poller
        self._routes = routes
        self._listen(process.reader, select.POLLIN)

    def _listen(self, descriptor: int, events: int) -> None:
        self._routes[descriptor] = self
        self._poller.register(descriptor, events)

    def _ignore(self, descriptor: int) -> None:
        if self._routes.get(descriptor) is self:
            with contextlib.suppress(KeyError):
                self._poller.unregister(descriptor)
            del self._routes[descriptor]

    def transmit(self, number: int, message: Any) -> None:
        self.channel.post(number, message)
        self.write()

    def write(self) -> None:
        channel = self.channel
        try:
            channel.write()
        except BrokenPipeError:
            self._hung_up()
        if channel.outbox and self.fault is None:
            self._listen(channel.writer, select.POLLOUT)
        elif channel.writer in self._routes:
            self._ignore(channel.writer)

    def read(self) -> None:
        if not self.channel.read(self.deliver):
            self._hung_up()

    def _hung_up(self) -> None:
        code = self.process.exit_code(0.5)
        self.lose(WorkerDied("closed its pipe and was killed.") if code is None else _death(code))

    def sending(self) -> bool:
        return bool(self.channel.outbox) and self.fault is None

    def cancel(self, number: int) -> None:
        if self.fault is None:
            self.pulse[CANCELLED] = number

    def beats(self) -> int:
        # The pipe alone proves nothing: a child of the worker may hold it open.
        code = self.process.exit_code()
        if code is not None:
            self.lose(_death(code))
        else:  # finish what Ctrl-C may have cut short
            self.channel.parse(self.deliver)
            self.write()
        return self.pulse[BEATS]

    def stopped(self) -> bool:
        return self.process.stopped()

    def stack(self) -> str:
        return self.process.stack()

    def kill(self) -> None:
        if self._routes.get(self.channel.reader) is self:
            self.process.signal(signal.SIGKILL)
        self._ignore(self.channel.writer)
        self._ignore(self.channel.reader)
        self.process.exit_code(1.0)
        self.process.release()


def _end(workers: dict[int, Any], arena: Arena) -> None:
    """Ask, terminate, kill: all within 5 s."""
    running: list[ProcessWorker] = [w for w in workers.values() if w.fault is None]
    try:
        for worker in running:
            worker.cancel(next(iter(worker.pending), 0))
            worker.process.hang_up()
        for seconds, then in ((2.5, signal.SIGTERM), (0.5, signal.SIGKILL), (0.5, None)):
            deadline = time.monotonic() + seconds
            for worker in running:
                if worker.process.exit_code(deadline - time.monotonic()) is None and then:
                    worker.process.signal(then)
    finally:
        for worker in workers.values():
            worker.process.release()
            worker.pulse.release()
            worker.fault = worker.fault or WorkerDied("was closed with its pool.")
        workers.clear()
        arena.close()


class ProcessPool(Pool):
    """`n` subprocesses. `env` adds to their environment variables."""

    def __init__(self, n: int, env: Mapping[str, str] | None = None) -> None:
        super().__init__(n)
        checks.fits(f"{n:,} workers", n * _INTERPRETER_SIZE)
        checks.options("env", env)
        self._env = dict(env or {})
        if not all(isinstance(text, str) for item in self._env.items() for text in item):
            raise TypeError(f"env must map strings to strings, got {env}.")
        self._arena = Arena()
        self._pulses = memoryview(self._arena.allocate(n * PULSE_SIZE).buffer)
        self._poller = select.poll()
        self._waiter = Waiter(self._poller.poll)
        self._routes: Routes = {}
        self._finalizer = weakref.finalize(self, _end, self._workers, self._arena)
        _POOLS.add(self)
        try:
            for index in range(n):
                self._worker(index)
        except BaseException:
            self.close()
            raise

    def _launch(self, index: int) -> Worker:
        if index in self._workers:
            self._workers[index].kill()  # Ctrl-C may have cut that short
        pulse = self._pulses[index * PULSE_SIZE : (index + 1) * PULSE_SIZE].cast("q")
        pulse[CANCELLED] = 0
        process = Process(self._arena.descriptor, index, self._env)
        return ProcessWorker(process, pulse, self._poller, self._routes)

    def _pump(self, seconds: float) -> None:
        events = self._waiter.wait(seconds)
        while events:
            midway = False
            for descriptor, _ in events:
                worker = self._routes.get(descriptor)
                if worker is None:
                    continue
                if worker.fault is not None:
                    worker.kill()
                elif descriptor == worker.channel.reader:
                    worker.read()
                    midway = midway or bool(worker.channel.inbox)
                else:
                    worker.write()
            events = self._waiter.wait(0.002) if midway else []

    def _share(self, size: int) -> Region | None:
        with self._lock, contextlib.suppress(OSError):  # the pipes work alone too
            return self._arena.allocate(size)
        return None

    def _shut_down(self) -> None:
        self._finalizer()
        self._routes.clear()
        self._pulses.release()

    def _disown(self) -> None:
        self._finalizer.detach()
        self._closed = "belongs to the process that this one was forked from"
        self._lock = threading.Lock()
        for worker in self._workers.values():
            if isinstance(worker, ProcessWorker):
                worker.process.disown()


_POOLS: weakref.WeakSet[ProcessPool] = weakref.WeakSet()


def _after_fork() -> None:
    """A fork that kept the lifelines would keep the workers alive after the caller's death."""
    for pool in _POOLS:
        pool._disown()


os.register_at_fork(after_in_child=_after_fork)
