"""What every pool offers, and the bookkeeping of requests and timeouts that they share."""

from __future__ import annotations

import abc
import collections
import itertools
import pickle
import threading
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from vecexec import checks
from vecexec.errors import StateError, WorkerLost, WorkerTimeout
from vecexec.workers.host import HOST

if TYPE_CHECKING:
    from vecexec.workers.memory import Region

TICK = 0.05  # seconds between looks at a worker's health

_P = TypeVar("_P", bound="Pool")


class Reply:
    """The answer to one request. It has come when `data` is set."""

    __slots__ = ("data", "number", "patience", "worker")

    def __init__(self, worker: Worker, number: int, patience: float) -> None:
        self.worker = worker
        self.number = number
        self.patience = patience
        self.data: bytes | bytearray | None = None

    @property
    def over(self) -> bool:
        return self.data is not None or self.worker.fault is not None


class Worker(abc.ABC):
    """One process, which answers numbered requests in order. Once lost, it stays lost."""

    def __init__(self) -> None:
        self.pid: int | None = None
        self.fault: WorkerLost | None = None
        self.pending: dict[int, Reply] = {}
        self._numbers = itertools.count(1)
        self._last_sign: object = None
        self._quiet_since = 0.0
        self._overdue = False

    @abc.abstractmethod
    def transmit(self, number: int, message: Any) -> None:
        """Start a request on its way, without blocking."""

    @abc.abstractmethod
    def cancel(self, number: int) -> None:
        """Ask that a request end early."""

    @abc.abstractmethod
    def beats(self) -> int:
        """The worker's latest pulse. Sets `fault` if it turns out to be dead."""

    @abc.abstractmethod
    def stack(self) -> str:
        """Where the worker is now."""

    @abc.abstractmethod
    def kill(self) -> None:
        """End the process and free what belongs to it."""

    def sending(self) -> bool:
        """Whether part of a request still waits on our side."""
        return False

    def stopped(self) -> bool:
        """Whether the process is suspended, which no slow start-up explains."""
        return False

    def send(self, message: Any, patience: float = 0.0) -> Reply:
        """`patience`: seconds of silence that this request may take, whoever waits behind it."""
        reply = Reply(self, next(self._numbers), patience)
        if self.fault is None:
            self.pending[reply.number] = reply
            self.transmit(reply.number, message)
        return reply

    def deliver(self, number: int, data: bytes | bytearray) -> None:
        """Safe to repeat. Also forgets requests that Ctrl-C kept from being sent."""
        while number in self.pending:
            first = next(iter(self.pending))
            if first == number:
                self.pending[number].data = data
            del self.pending[first]

    def lose(self, fault: WorkerLost) -> None:
        self.fault = self.fault or fault
        self.pending.clear()
        self.kill()

    def watch(self, timeout: float | None, now: float) -> None:
        beats = self.beats()
        if timeout is None or not self.pending:
            return
        current = next(iter(self.pending.values()))
        if self._last_sign != (beats, current.number):
            self._last_sign, self._quiet_since = (beats, current.number), now
        quiet = now - self._quiet_since
        overdue = quiet > timeout and (quiet > current.patience or self.stopped())
        # Twice in a row, since the whole job may just have woken from a suspension.
        if overdue and self._overdue:
            stack = self.stack()
            fault = WorkerTimeout(f"finished no call for {timeout:g} s and was killed.\n{stack}")
            fault.stack = stack
            self.lose(fault)
        self._overdue = overdue


class Pool(abc.ABC):
    """Workers that several executors and samplers may share. Whoever made it closes it."""

    def __init__(self, size: int) -> None:
        self._size = checks.integer("the number of workers", size)
        self._workers: dict[int, Worker] = {}
        self._lock = threading.Lock()
        self._closed = ""
        self._next_watch = 0.0
        self._orphans: collections.deque[tuple[Worker, int]] = collections.deque()

    @abc.abstractmethod
    def _launch(self, index: int) -> Worker:
        """Start a worker, without waiting for it."""

    @abc.abstractmethod
    def _pump(self, seconds: float) -> None:
        """Move requests and replies along, waiting at most `seconds` for something to happen."""

    @abc.abstractmethod
    def _shut_down(self) -> None:
        """End all workers. Safe to repeat."""

    def _share(self, size: int) -> Region | None:
        """Memory that all workers can map, if there is such a thing."""
        return None

    def _publish(self, message: bytes) -> Any:
        """Prepare a message that goes to every worker."""
        return message

    def _check_open(self) -> None:
        if self._closed:
            raise StateError(f"This {type(self).__name__} {self._closed}. Make a new one.")

    def _worker(self, index: int) -> Worker:
        with self._lock:
            self._check_open()
            worker = self._workers.get(index)
            if worker is not None and worker.fault is None:
                worker.beats()
            if worker is None or worker.fault is not None:
                worker = self._workers[index] = self._launch(index)
            return worker

    def _send(self, worker: Worker, message: Any, patience: float) -> Reply:
        with self._lock:
            self._check_open()
            if self._orphans:
                self._drop_orphans()
            return worker.send(message, patience)

    def _wait(self, replies: Sequence[Reply], timeout: float | None, seconds: float = TICK) -> None:
        """Wait briefly for news of `replies`, and notice dead and silent workers."""
        with self._lock:
            self._check_open()
            for reply in replies:
                if reply.over:  # another thread received it meanwhile
                    seconds = 0.0
            self._pump(seconds)
            now = time.monotonic()
            if now >= self._next_watch:
                self._next_watch = now + TICK / 2
                for reply in replies:
                    if not reply.over:
                        reply.worker.watch(timeout, now)

    def _drop(self, workers: Sequence[Worker], key: int) -> list[Reply]:
        """Close a hosted object. The garbage collector may call this while the lock is held."""
        self._orphans.extend((worker, key) for worker in workers)
        if self._closed or not self._lock.acquire(timeout=2 * TICK):
            return []
        try:
            return self._drop_orphans()
        finally:
            self._lock.release()

    def _drop_orphans(self) -> list[Reply]:
        replies = []
        while self._orphans:
            worker, key = self._orphans.popleft()
            replies.append(worker.send(pickle.dumps((HOST, "drop", (key,)))))
        return replies

    @property
    def worker_pids(self) -> list[int]:
        """The ids of the workers that are up."""
        return [w.pid for _, w in sorted(self._workers.items()) if w.pid and w.fault is None]

    def close(self) -> None:
        """Close the envs that the workers still hold, and end the workers."""
        self._closed = self._closed or "is closed"
        with self._lock:
            self._shut_down()

    def __enter__(self: _P) -> _P:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()
