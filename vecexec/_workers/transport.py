"""What all pools have in common, and the meaning of the `workers` argument.

A `Transport` carries requests to a pool's workers and replies back, and a `Pool` is its public
face. Each back end subclasses `Transport` and `Worker`. Neither knows what the messages mean.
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

TICK = 0.05  # seconds that one wait lasts at most, before the workers' health is checked


def is_held_here(lock: Any) -> bool:
    """Return whether this thread holds an `RLock`, as in a handler that interrupted its holder."""
    return bool(lock._is_owned())


class Transport(abc.ABC):
    """Carries messages to and from `size` workers, for any number of clients and threads.

    A signal handler or the garbage collector may run while its own thread holds `lock` and is in
    the middle of a message. Such code may only `close` the whole transport, or `post` requests for
    later. `name` is the pool's name in error messages.
    """

    is_in_caller = False  # whether the workers are threads, which share the caller's objects

    def __init__(self, name: str, size: int) -> None:
        self.size = checks.integer("the number of workers", size)
        self.workers: dict[int, Worker] = {}  # by place
        self.backlog: set[Worker] = set()  # workers whose requests are not fully written yet
        self.closed = ""  # empty while open, and then the reason, for the error message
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
        """Try to get a reply more quickly than `wait` does, by reading only from its worker."""

    @abc.abstractmethod
    def shut_down(self) -> None:
        """End all workers. This is safe to repeat, even in a handler that has interrupted it."""

    def share(self, size: int) -> _os.Region | None:
        """Return memory that all workers can map, or None if this back end has none."""
        return None

    def publish(self, request: tuple[Any, ...], is_plain: bool = False) -> Any:
        """Turn a request into a message that can be sent to any number of workers.

        `is_plain` says that it holds only built-in types and arrays, which pickle more quickly.
        """
        return pickle.dumps(request, 5) if is_plain else pickling.pieces(request)

    def environment(self) -> dict[str, str] | None:
        """Return the environment variables that workers should have, or None to leave theirs."""
        return None

    def check_open(self) -> None:
        if self.closed:
            raise StateError(f"This {self._name} {self.closed}. Make a new one.")

    def check_free(self) -> None:
        """Raise if a signal handler calls this while its own thread is using the transport."""
        if is_held_here(self.lock):
            raise StateError(
                f"This {self._name} is in the middle of the call that a signal has interrupted. "
                "In a handler, only call close(), or set a flag and act on it after that call."
            )

    def add_client(self, key: int, shares: list[range], limits: Limits) -> list[int]:
        """Register a client, and return a place for each share: those with the fewest envs."""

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
        """Return the living worker at this place. Start one if there is none."""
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
        """Queue requests for the next `send` or `wait` of any thread. This takes no lock."""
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
        """Wait up to `seconds` for any message, and check the health of the busy workers.

        It does not block if one of `requests` is over already. Return False if nothing happened.
        """
        with self.lock:
            if self.closed or self._posted:
                self.send(())
            for request in requests:
                if request.reply is not None or request.worker.fault is not None:
                    seconds = 0.0  # another thread may have received the reply for us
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
        """Give up the transport in a forked child, which must leave its parent's workers alone."""
        self.closed = "belongs to the process that this one was forked from"
        self.lock = threading.RLock()


_TRANSPORTS: weakref.WeakSet[Transport] = weakref.WeakSet()


def _disown_all() -> None:
    for transport in _TRANSPORTS:
        transport.disown()


_os.after_fork(_disown_all)


class Pool(Closeable):
    """Workers that several executors and samplers may share. Whoever makes a pool closes it."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport

    @property
    def worker_pids(self) -> list[int]:
        """The process ids of the workers that are running. A `ThreadPool` has none."""
        workers = sorted(self._transport.workers.items())
        return [worker.pid for _, worker in workers if worker.pid and worker.fault is None]

    def close(self) -> None:
        """Close the envs that the workers still hold, and end the workers.

        It is safe to call this again. A `with` block calls it for you.
        """
        self._transport.close()


Workers = int | Literal["auto"] | Pool


def transport_of(pool: Pool) -> Transport:
    return pool._transport


def are_threads(workers: object) -> bool:
    """Return whether a `workers` argument is a pool of threads."""
    return isinstance(workers, Pool) and transport_of(workers).is_in_caller


def count_processes(workers: object) -> int:
    """Return the number of processes or threads that a `workers` argument asks for."""
    if isinstance(workers, Pool):
        return transport_of(workers).size
    if isinstance(workers, str):
        if workers != "auto":
            raise ValueError(f'workers must be a number, "auto" or a pool, got {workers!r}.')
        return _os.cores()
    return checks.integer("workers", workers, 0)
