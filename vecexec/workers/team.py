"""One user's objects, spread over the calling process and a pool, and replaced when lost."""

from __future__ import annotations

import abc
import copy
import itertools
import logging
import math
import os
import pickle
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal

from vecexec import checks, machine, wire
from vecexec.errors import StateError, WorkerLost
from vecexec.workers.host import HOST
from vecexec.workers.launcher import search_path
from vecexec.workers.memory import Region
from vecexec.workers.pool import TICK, Pool, Reply, Worker
from vecexec.workers.process import ProcessPool

Workers = int | Literal["auto"] | Pool

log = logging.getLogger("vecexec")

# How long work that nobody awaits any more may stay silent before it counts as hung.
_GRACE = 3.0

_keys = itertools.count(HOST + 1)


def count(workers: object) -> int:
    """The number of processes that `workers` asks for."""
    if isinstance(workers, Pool):
        return workers._size
    if isinstance(workers, str):
        if workers != "auto":
            raise ValueError(f'workers must be a number, "auto" or a pool, got {workers!r}.')
        return machine.cores()
    return checks.integer("workers", workers, 0)


class Call:
    """A method call on one member. Without a reply, it runs here when its result is asked for."""

    __slots__ = ("args", "member", "method", "reply")

    def __init__(self, member: int, method: str, args: tuple[Any, ...]) -> None:
        self.member = member
        self.method = method
        self.args = args
        self.reply: Reply | None = None


class _Holdings:
    """What a team must give back, apart from the team so that a finalizer can do it."""

    def __init__(self) -> None:
        self.pid = os.getpid()
        self.key = next(_keys)
        self.pool: Pool | None = None
        self.owns_pool = False
        self.local: Any = None
        self.workers: dict[int, Worker] = {}
        self.region: Region | None = None

    def release(self) -> None:
        if os.getpid() != self.pid:  # a forked child must leave its parent's things alone
            return
        try:
            if self.local is not None:
                self.local.close()
        finally:
            if self.pool is not None and self.owns_pool:
                self.pool.close()
            elif self.pool is not None:
                replies = self.pool._drop(list(self.workers.values()), self.key)
                deadline = time.monotonic() + _GRACE
                while replies and time.monotonic() < deadline and not self.pool._closed:
                    self.pool._wait(replies, None)
                    replies = [reply for reply in replies if not reply.over]
            if self.region is not None:
                self.region.release()
            self.local = self.region = None


class Team(abc.ABC):
    """Splits `size` items into `shares`, each served by one *member*: an object in some process.

    A subclass says in `_set_up` how members come to be, at first and after a loss.
    """

    def __init__(self, size: int, workers: Workers, timeout: float | None, restarts: int) -> None:
        processes = min(count(workers), size)
        self.timeout = None if timeout is None else checks.number("timeout", timeout, 1e-3)
        self.restarts = checks.integer("restarts", restarts, 0)
        guarded = timeout is not None or restarts > 0
        if guarded and processes == 0:
            raise ValueError(
                "timeout and restarts need subprocesses, got workers=0: an env in the calling "
                'process can be neither interrupted nor replaced. Pass workers=1 or "auto".'
            )
        # Member 0 lives in this process if `here`.
        self.here = processes == 0 or (workers == "auto" and not guarded)
        members = max(processes, 1)
        cuts = [size * i // members for i in range(members + 1)]
        self.shares = [range(start, stop) for start, stop in itertools.pairwise(cuts)]
        self.lock = threading.RLock()
        self.closed = False
        self._missing = set(range(members))
        self._open_calls: set[Call] = set()
        self._spent = 0
        self._disturbed = False
        self._held = held = _Holdings()
        self._finalizer = weakref.finalize(self, held.release)
        if isinstance(workers, Pool):
            held.pool = workers
        elif members > self.here:
            held.pool, held.owns_pool = ProcessPool(members - self.here), True

    @abc.abstractmethod
    def _set_up(self, members: list[int]) -> None:
        """Create `members` with `_create`, and bring them up to date with `_prepare`."""

    def _create(self, make: Callable[..., Any], args: Mapping[int, tuple[Any, ...]]) -> None:
        held, calls = self._held, []
        for member in args:
            if not self.is_local(member):
                held.workers[member] = self._pool._worker(member - self.here)
                request = (HOST, "create", (held.key, search_path(), make, *args[member]))
                calls.append(self._post(Call(member, "", ()), wire.dumps(request), math.inf))
        if self.here and 0 in args:
            old, held.local = held.local, None
            if old is not None:
                old.close()
            held.local = make(*args[0])
        self._gather(calls, replace=False)

    def _prepare(self, method: str, args: Mapping[int, tuple[Any, ...]]) -> list[Any]:
        """Call members as part of their start-up, which `timeout` does not cover."""
        calls = [self.send(m, method, a, patience=math.inf) for m, a in args.items()]
        return self._gather(calls, replace=False)

    def _start(self) -> None:
        try:
            self.begin()
        except BaseException:
            self.close()
            raise

    @property
    def _pool(self) -> Pool:
        assert self._held.pool is not None
        return self._held.pool

    @property
    def local(self) -> Any:
        return self._held.local

    def is_local(self, member: int) -> bool:
        return self.here and member == 0

    @property
    def worker_pids(self) -> list[int]:
        workers = [] if self.closed else sorted(self._held.workers.items())
        return [worker.pid for _, worker in workers if worker.pid and worker.fault is None]

    def check_open(self) -> None:
        if self.closed:
            raise StateError("This object is closed. Make a new one.")

    def begin(self) -> None:
        """Start one of the user's calls: renew the budget, and mend what the last one broke."""
        if self.closed:
            self.check_open()
        if not self._disturbed:
            self._spent = 0
        self._disturbed = False
        if self._open_calls:
            self._settle()
        if self._missing:
            self._revive()

    def _settle(self) -> None:
        """Wait out calls that an error or Ctrl-C left running. Kill our workers if they hang."""
        self.abandon()
        pool, ping = self._pool, pickle.dumps((HOST, "ping", ()))
        timeout = self.timeout or (_GRACE if self._held.owns_pool else None)
        busy = {c.member for c in self._open_calls if c.reply is None or c.reply.data is None}
        replies = {member: pool._send(self._held.workers[member], ping, 0.0) for member in busy}
        while waiting := [reply for reply in replies.values() if not reply.over]:
            pool._wait(waiting, timeout)
        for member, reply in replies.items():
            if reply.data is None and member not in self._missing:
                log.warning("Replacing a worker. %s", self._loss(member, reply.worker))
        self._open_calls.clear()

    def abandon(self) -> None:
        """Tell the workers that the calls under way are no longer wanted."""
        for call in tuple(self._open_calls):
            if call.reply is not None and not call.reply.over and not self._pool._closed:
                call.reply.patience = 0.0
                call.reply.worker.cancel(call.reply.number)

    def _revive(self) -> None:
        while self._missing:
            members = sorted(self._missing)
            try:
                self._set_up(members)
            except WorkerLost as fault:
                self._spend(fault)
            else:
                self._missing.difference_update(members)

    def _loss(self, member: int, worker: Worker) -> WorkerLost:
        assert worker.fault is not None
        self._missing.add(member)
        fault = copy.copy(worker.fault)
        fault.env_indices = tuple(self.shares[member])
        return fault

    def _spend(self, fault: WorkerLost) -> None:
        self._disturbed = self._spent < self.restarts
        if not self._disturbed:
            raise fault
        self._spent += 1
        log.warning("Restart %d of %d. %s", self._spent, self.restarts, fault)

    def _post(self, call: Call, message: Any, patience: float | None = None) -> Call:
        self._open_calls.add(call)
        worker = self._held.workers[call.member]
        call.reply = self._pool._send(worker, message, patience or self.timeout or 0.0)
        return call

    def send(
        self,
        member: int,
        method: str,
        args: tuple[Any, ...],
        plain: bool = False,
        patience: float | None = None,
    ) -> Call:
        """`plain`: the arguments are built-in types only, for which pickle is quicker."""
        call = Call(member, method, args)
        if self.here and member == 0:
            return call
        request = self._held.key, method, args
        return self._post(call, pickle.dumps(request) if plain else wire.dumps(request), patience)

    def broadcast(self, members: Iterable[int], method: str, *args: Any) -> list[Call]:
        """The same start-up call on several members, pickled once."""
        calls = [Call(member, method, args) for member in members]
        remote = [call for call in calls if not self.is_local(call.member)]
        if remote:
            message = self._pool._publish(wire.dumps((self._held.key, method, args)))
            for call in remote:
                self._post(call, message, math.inf)
        return calls

    def flush(self) -> None:
        """Return when the workers have our requests whole, and can go on without us."""
        for call in self._open_calls:
            while call.reply is not None and call.reply.worker.sending():
                self._pool._wait([call.reply], self.timeout)

    def poll(self, calls: Iterable[Call], block: bool, replace: bool = True) -> list[Call]:
        """Wait briefly, or not at all, and return the remote calls whose results have come.

        A lost worker is replaced if `restarts` allows, and its call is made again.
        """
        waiting = [(call, call.reply) for call in calls if call.reply is not None]
        if waiting:
            self._pool._wait([reply for _, reply in waiting], self.timeout, TICK if block else 0.0)
        for call, reply in waiting:
            if reply.data is None and reply.worker.fault is not None:
                fault = self._loss(call.member, reply.worker)
                self._open_calls.discard(call)
                if not replace:
                    raise fault
                self._spend(fault)
                self._revive()
                request = wire.dumps((self._held.key, call.method, call.args))
                self._post(call, request, reply.patience)
        return [call for call, reply in waiting if reply.data is not None]

    def result(self, call: Call) -> Any:
        """Open a reply that has come."""
        assert call.reply is not None and call.reply.data is not None
        self._open_calls.discard(call)
        error, result = wire.loads(call.reply.data)
        if error is not None:
            raise error
        return result

    def _gather(self, calls: Sequence[Call], replace: bool = True) -> list[Any]:
        """Results in order, so that of several errors the same is raised on every layout."""
        results = []
        for call in calls:
            if call.reply is None:
                if self._open_calls:
                    self.flush()
                results.append(getattr(self._held.local, call.method)(*call.args))
                continue
            if call.reply.data is None:
                self._pool._wait((call.reply,), self.timeout)  # mostly that is all it takes
            while call.reply.data is None:
                self.poll([c for c in calls if c.reply and c.reply.data is None], True, replace)
            results.append(self.result(call))
        return results

    def call_members(self, method: str, args: Mapping[int, tuple[Any, ...]]) -> list[Any]:
        return self._gather([self.send(member, method, a) for member, a in args.items()])

    def close(self) -> None:
        """Does not take the lock, so another thread can end a call that hangs."""
        self.closed = True
        self.abandon()
        self._finalizer()
