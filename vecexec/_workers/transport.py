"""Pools of workers: getting requests to them and replies back, and the `workers` argument.

A back end subclasses `Worker` and `Transport`. Neither knows what the messages mean.
"""

from __future__ import annotations

import abc
import collections
import itertools
import pickle
import threading
import time
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, Literal

from vecexec import _os
from vecexec._util import checks, pickling
from vecexec._util.closing import Closeable
from vecexec._workers import logs
from vecexec._workers.worker import Client, Limits, Request, Worker
from vecexec.errors import StateError

TICK = 0.05  # seconds between looks at a worker's health


def is_held_here(lock: Any) -> bool:
    """Whether this thread has the `RLock`, as when a signal handler has interrupted its holder."""
    return bool(lock._is_owned())


class Transport(abc.ABC):
    """`size` workers, which several users and threads may share. `name` is for messages.

    A signal handler or the garbage collector may run while its own thread has `lock`, and is midway
    through a message. It can then `close` the whole transport, or `post` requests for later.
    """

    is_in_caller = False  # its workers are threads, which share the caller's objects

    def __init__(self, name: str, size: int) -> None:
        self.size = checks.integer("the number of workers", size)
        self.workers: dict[int, Worker] = {}  # by their places
        self.backlog: set[Worker] = set()  # those for which part of a request still waits here
        self.closed = ""  # why, once it is
        self.lock = threading.RLock()
        self._name = name
        self._numbers = itertools.count(1)
        self._next_watch = 0.0
        self._posted: collections.deque[Request] = collections.deque()
        self._clients: dict[int, dict[int, Client]] = collections.defaultdict(dict)  # by place
        _TRANSPORTS.add(self)

    @abc.abstractmethod
    def launch(self, place: int) -> Worker:
        """Start a worker, without waiting for it."""

    @abc.abstractmethod
    def pump(self, seconds: float) -> bool:
        """Move requests and replies along. Return False if nothing happened within `seconds`."""

    def fetch(self, request: Request) -> None:  # noqa: B027
        """Try for the reply in a quicker way than `wait`, which looks at one worker alone."""

    @abc.abstractmethod
    def shut_down(self) -> None:
        """End all workers. Safe to repeat, also from a handler that has interrupted it."""

    def share(self, size: int) -> _os.Region | None:
        """Memory that all workers can map, if there is such a thing."""
        return None

    def publish(self, request: tuple[Any, ...], is_plain: bool = False) -> Any:
        """The message for a request that may be large, and may go to every worker.

        One that `is_plain` has only built-in types and arrays, for which pickle is quicker.
        """
        return pickle.dumps(request, 5) if is_plain else pickling.pieces(request)

    def environment(self) -> dict[str, str] | None:
        """The variables that workers should have now, if they are on this machine."""
        return None

    def check_open(self) -> None:
        if self.closed:
            raise StateError(f"This {self._name} {self.closed}. Make a new one.")

    def check_free(self) -> None:
        if is_held_here(self.lock):
            raise StateError(
                f"This {self._name} is in the middle of the call that a signal has interrupted. "
                "In a handler, only call close(), or set a flag and act on it after that call."
            )

    def add_client(self, key: int, shares: list[range], limits: Limits) -> list[int]:
        """Choose a place for each share, among those that hold the fewest envs."""

        def load(place: int) -> int:
            return sum(len(client.share) for client in list(self._clients[place].values()))

        with self.lock:
            places = sorted(sorted(range(self.size), key=load)[: len(shares)])
            for place, share in zip(places, shares):
                self._clients[place][key] = Client(share, limits)
        return places

    def remove_client(self, key: int) -> None:
        for clients in list(self._clients.values()):
            clients.pop(key, None)

    def worker(self, place: int) -> Worker:
        """A living worker for this place, which is started if need be."""
        with self.lock:
            self.check_open()
            worker = self.workers.get(place)
            if worker is not None and worker.fault is None:
                worker.check()
            if worker is None or worker.fault is not None:
                worker = self.workers[place] = self.launch(place)
                worker.clients = self._clients[place]
            return worker

    def post(self, requests: Iterable[Request]) -> None:
        """Have the next `send` or `wait`, in any thread, send these. It takes no lock."""
        self._posted.extend(requests)

    def send(self, requests: Iterable[Request]) -> None:
        with self.lock:
            if self.closed or self._posted:
                self.check_open()
                posted = [self._posted.popleft() for _ in range(len(self._posted))]
                requests = [*posted, *requests]
            for request in requests:
                request.reply = None
                number = request.number = next(self._numbers)
                worker = request.worker
                if worker.fault is None:
                    worker.pending[number] = request
                    worker.transmit(number, request.message)

    def wait(self, requests: Sequence[Request], seconds: float = TICK) -> bool:
        """Wait for news of any kind, unless one of `requests` is over, and look after the workers.

        Return False if there was none within `seconds`.
        """
        with self.lock:
            if self.closed or self._posted:
                self.send(())
            for request in requests:
                if request.reply is not None or request.worker.fault is not None:
                    seconds = 0.0  # another thread has had the news meanwhile
            news = self.pump(seconds)
            now = time.monotonic()
            if now >= self._next_watch:
                self._next_watch = now + TICK / 2
                for worker in list(self.workers.values()):
                    if worker.pending:
                        worker.watch()
            return news

    def close(self) -> None:
        self.closed = self.closed or "is closed"
        with self.lock:
            self.shut_down()
        logs.hand_on()

    def disown(self) -> None:
        """In a forked child, which must leave its parent's workers alone."""
        self.closed = "belongs to the process that this one was forked from"
        self.lock = threading.RLock()


_TRANSPORTS: weakref.WeakSet[Transport] = weakref.WeakSet()


def _disown_all() -> None:
    for transport in _TRANSPORTS:
        transport.disown()


_os.after_fork(_disown_all)


class Pool(Closeable):
    """Workers that several executors and samplers may share. Whoever made it closes it."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport

    @property
    def worker_pids(self) -> list[int]:
        """The ids of the workers that are up."""
        workers = sorted(self._transport.workers.items())
        return [worker.pid for _, worker in workers if worker.pid and worker.fault is None]

    def close(self) -> None:
        """Close the envs that the workers still hold, and end the workers."""
        self._transport.close()


Workers = int | Literal["auto"] | Pool


def transport_of(pool: Pool) -> Transport:
    return pool._transport


def are_threads(workers: object) -> bool:
    """Whether a `workers` argument is a pool of threads."""
    return isinstance(workers, Pool) and transport_of(workers).is_in_caller


def count_processes(workers: object) -> int:
    """The number of processes or threads that a `workers` argument asks for."""
    if isinstance(workers, Pool):
        return transport_of(workers).size
    if isinstance(workers, str):
        if workers != "auto":
            raise ValueError(f'workers must be a number, "auto" or a pool, got {workers!r}.')
        return _os.cores()
    return checks.integer("workers", workers, 0)
