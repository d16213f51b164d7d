"""Getting requests to workers and replies back, and noticing dead and silent workers.

A back end subclasses `Worker` and `Transport`. Neither knows what the messages mean.
"""

from __future__ import annotations

import abc
import collections
import contextlib
import itertools
import pickle
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from vecexec import _os
from vecexec._base import checks, pickling
from vecexec._workers import records
from vecexec._workers.host import HOST
from vecexec.errors import StateError, WorkerLost, WorkerTimeout

TICK = 0.05  # seconds between looks at a worker's health


class Request:
    """A message for one worker. It is answered when `reply` is set.

    `patience` is the seconds of silence that it may take, whoever waits behind it.
    """

    __slots__ = ("message", "number", "patience", "reply", "worker")

    def __init__(self, worker: Worker, message: Any, patience: float = 0.0) -> None:
        self.worker = worker
        self.message = message
        self.patience = patience
        self.number = 0  # given when it is sent
        self.reply: bytes | bytearray | None = None

    @property
    def over(self) -> bool:
        return self.reply is not None or self.worker.fault is not None


class Worker(abc.ABC):
    """One process, which answers numbered requests in order. Once lost, it stays lost."""

    # Starts a request on its way, given its number and message. It does not block.
    transmit: Callable[[int, Any], None]

    def __init__(self) -> None:
        self.pid: int | None = None
        self.fault: WorkerLost | None = None
        self.pending: dict[int, Request] = {}
        self._last_sign: object = None
        self._quiet_since = 0.0
        self._overdue = False

    @abc.abstractmethod
    def cancel(self, number: int) -> None:
        """Ask that a request end early."""

    @abc.abstractmethod
    def beats(self) -> int:
        """The worker's latest heartbeat. Sets `fault` if it turns out to be dead."""

    @abc.abstractmethod
    def stack(self) -> str:
        """Where the worker is now."""

    @abc.abstractmethod
    def kill(self) -> None:
        """End the process and free what belongs to it."""

    def stopped(self) -> bool:
        """Whether the process is suspended, which no slow start-up explains."""
        return False

    def deliver(self, number: int, reply: bytes | bytearray) -> None:
        """Safe to repeat. Also forgets earlier requests, which Ctrl-C kept from being sent."""
        pending = self.pending
        if number in pending:
            pending[number].reply = reply
            while len(pending) > 1 and (first := next(iter(pending))) != number:
                del pending[first]
            del pending[number]
        elif number == records.NUMBER:
            records.ARRIVED.append(reply)

    def lose(self, fault: WorkerLost) -> None:
        self.fault = self.fault or fault
        self.pending.clear()
        self.kill()

    def watch(self, timeout: float | None, now: float) -> None:
        """Lose the worker if it is dead, or has shown no sign of progress for `timeout`."""
        beats = self.beats()
        if timeout is None or not self.pending:
            return
        current = next(iter(self.pending.values()))
        if self._last_sign != (beats, current.number):
            self._last_sign = beats, current.number
            self._quiet_since = now
        quiet = now - self._quiet_since
        overdue = quiet > timeout and (quiet > current.patience or self.stopped())
        # Twice in a row, since the whole job may just have woken from a suspension.
        if overdue and self._overdue:
            stack = self.stack()
            fault = WorkerTimeout(f"finished no call for {timeout:g} s and was killed.\n{stack}")
            fault.stack = stack
            self.lose(fault)
        self._overdue = overdue


class Transport(abc.ABC):
    """`size` workers, which several users and threads may share. `name` is for messages."""

    def __init__(self, name: str, size: int) -> None:
        self.size = checks.integer("the number of workers", size)
        self.workers: dict[int, Worker] = {}
        self.backlog: set[Worker] = set()  # those for which part of a request still waits here
        self.closed = ""  # why, once it is
        self.lock = threading.Lock()
        self._name = name
        self._numbers = itertools.count(1)
        self._next_watch = 0.0
        self._orphans: collections.deque[tuple[Worker, int]] = collections.deque()

    @abc.abstractmethod
    def launch(self, index: int) -> Worker:
        """Start a worker, without waiting for it."""

    @abc.abstractmethod
    def pump(self, seconds: float) -> bool:
        """Move requests and replies along. Return False if nothing happened within `seconds`."""

    @abc.abstractmethod
    def shut_down(self) -> None:
        """End all workers. Safe to repeat."""

    def share(self, size: int) -> _os.Region | None:
        """Memory that all workers can map, if there is such a thing."""
        return None

    def publish(self, request: tuple[Any, ...]) -> Any:
        """The message for a request that may be large, and may go to every worker."""
        return pickling.pieces(request)

    def environment(self) -> dict[str, str] | None:
        """The variables that workers should have now, if they are on this machine."""
        return None

    def check_open(self) -> None:
        if self.closed:
            raise StateError(f"This {self._name} {self.closed}. Make a new one.")

    def worker(self, index: int) -> Worker:
        """A living worker for this place, which is started if need be."""
        with self.lock:
            self.check_open()
            worker = self.workers.get(index)
            if worker is not None and worker.fault is None:
                worker.beats()
            if worker is None or worker.fault is not None:
                worker = self.workers[index] = self.launch(index)
            return worker

    def send(self, requests: Iterable[Request]) -> None:
        with self.lock:
            if self.closed or self._orphans:
                self.check_open()
                requests = [*self._orphan_requests(), *requests]
            for request in requests:
                request.reply = None
                number = request.number = next(self._numbers)
                worker = request.worker
                if worker.fault is None:
                    worker.pending[number] = request
                    worker.transmit(number, request.message)

    @abc.abstractmethod
    def fetch(self, request: Request) -> None:
        """Try for the reply in a quicker way than `wait`, which looks at one worker alone."""

    def wait(
        self, requests: Sequence[Request], timeout: float | None, seconds: float = TICK
    ) -> bool:
        """Wait for news of any kind, and look after the workers that `requests` went to.

        Return False if there was none within `seconds`.
        """
        with self.lock:
            if self.closed:
                self.check_open()
            for request in requests:
                if request.reply is not None or request.worker.fault is not None:
                    seconds = 0.0  # another thread has had the news meanwhile
            news = self.pump(seconds)
            now = time.monotonic()
            if now >= self._next_watch:
                self._next_watch = now + TICK / 2
                for request in requests:
                    if not request.over:
                        request.worker.watch(timeout, now)
            return news

    def drop(self, workers: Sequence[Worker], key: int) -> list[Request]:
        """Close a hosted object. The garbage collector may call this while the lock is held."""
        self._orphans.extend((worker, key) for worker in workers)
        if self.closed or not self.lock.acquire(timeout=2 * TICK):
            return []  # the next `send` does it
        try:
            requests = self._orphan_requests()
        finally:
            self.lock.release()
        with contextlib.suppress(StateError):  # it was closed meanwhile, with all that it held
            self.send(requests)
        return requests

    def _orphan_requests(self) -> list[Request]:
        requests = []
        while self._orphans:
            worker, key = self._orphans.popleft()
            requests.append(Request(worker, pickle.dumps((HOST, "drop", (key,)))))
        return requests

    def close(self) -> None:
        self.closed = self.closed or "is closed"
        with self.lock:
            self.shut_down()
        records.hand_on()
