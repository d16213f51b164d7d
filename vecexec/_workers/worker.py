"""One worker as the caller sees it: its requests, their time limits, and whether it is lost.

Time limits apply to *silence*: the time since the worker's heartbeat (`_util/heartbeat.py`) last
advanced, or since it began a new request. A long request is thus fine while its envs keep stepping.
"""

from __future__ import annotations

import abc
import copy
import enum
import logging
import math
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from vecexec import _os
from vecexec._util import checks
from vecexec._util.heartbeat import (
    BEATS,
    CANCELLED,
    CLOSING,
    EVERYTHING,
    EXITING,
    STARTING,
    private_cells,
)
from vecexec._workers import logs
from vecexec.errors import WorkerDied, WorkerLost, WorkerTimeout

# Seconds for which a worker may stay silent in a request whose result nobody wants any more.
GRACE = 3.0
_CLOSE_TIMEOUT = 60.0


class Limits(NamedTuple):
    """The user's arguments of the same names.

    Each request carries the limits of the client that sent it. On a shared pool, they apply even
    while another client is the one that waits.
    """

    timeout: float | None = None
    restarts: int = 0
    start_timeout: float | None = None
    close_timeout: float | None = None

    def checked(self) -> Limits:
        seconds = {
            name: min(checks.number(name, value, 1e-3), threading.TIMEOUT_MAX)
            for name, value in self._asdict().items()
            if name != "restarts" and value is not None
        }
        return Limits(restarts=checks.integer("restarts", self.restarts, 0), **seconds)

    @property
    def need_subprocesses(self) -> bool:
        return self.timeout is not None or self.start_timeout is not None or self.restarts > 0

    @property
    def to_stop(self) -> float:
        """Seconds of silence allowed to a call that is still running when its client closes."""
        return self.close_timeout or GRACE

    @property
    def to_close(self) -> float:
        """Seconds that one env's `close` may take."""
        return self.close_timeout or _CLOSE_TIMEOUT


NO_LIMITS = Limits()


log = logging.getLogger("vecexec")

_LAST_CHANCE = 1.0  # seconds between interrupting a worker that should end, and killing it


class Interest(enum.Enum):
    """What the sender of a request still wants from it."""

    RESULT = enum.auto()
    NOTHING = enum.auto()  # the sender has abandoned the request
    CLOSURE = enum.auto()  # the sender is closing, and only waits for the request to end


class Request:
    """A message for one worker. It has been answered once `reply` is not None.

    With `start_up`, `limits.start_timeout` applies to the whole request in place of `timeout`.
    """

    __slots__ = ("interest", "limits", "message", "number", "reply", "start_up", "worker")

    def __init__(
        self, worker: Worker, message: Any, limits: Limits, start_up: bool = False
    ) -> None:
        self.worker = worker
        self.message = message
        self.limits = limits
        self.start_up = start_up
        self.interest = Interest.RESULT
        self.number = 0  # the transport assigns the number when it sends the request
        self.reply: Any = None

    @property
    def over(self) -> bool:
        return self.reply is not None or self.worker.fault is not None


class Client(NamedTuple):
    """The envs that one executor, sampler or collector keeps in a worker, and its limits."""

    share: range
    limits: Limits


class Worker(abc.ABC):
    """One process or thread, which answers numbered requests in order. Once lost, it stays lost.

    Attributes:
        transmit: the function that sends a request, given its number and message. It never blocks.
        fault: why the worker is lost, or None while it works.
        pending: the requests that it has not answered yet, by number, oldest first.
        cells: its heartbeat cells, as of the last `listen`.
        clients: the clients that have an object in it, by key.
    """

    transmit: Callable[[int, Any], None]
    lag = 0.0  # seconds by which `cells` may be out of date
    grace = GRACE  # seconds for a call that is still running when its client closes
    can_be_interrupted = True
    giving_up = "killed"  # what `kill` does to this kind of worker, in messages

    def __init__(self) -> None:
        self.pid: int | None = None
        self.fault: WorkerLost | None = None
        self.pending: dict[int, Request] = {}
        self.cells = private_cells()
        self.clients: dict[int, Client] = {}
        self._last_sign: object = None
        self._quiet_since = 0.0
        self._overdue = False
        self._interrupted = False

    @abc.abstractmethod
    def check(self) -> None:
        """Check that the worker is alive, and set `fault` if it is not."""

    def listen(self) -> None:  # noqa: B027
        """Bring `cells` up to date. Cells in shared memory always are."""

    def cancel(self, number: int) -> None:
        """Ask the worker to end the request with this number early."""
        if self.fault is None and self.cells[CANCELLED] != EVERYTHING:
            self.cells[CANCELLED] = number

    @abc.abstractmethod
    def interrupt(self) -> None:
        """Raise an exception in the worker's current work. This only reaches Python code."""

    @abc.abstractmethod
    def stack(self) -> str:
        """Return the worker's current stack trace."""

    @abc.abstractmethod
    def dismiss(self) -> None:
        """Ask the worker to close its objects and end. This is safe to repeat."""

    @abc.abstractmethod
    def has_left(self) -> bool:
        """Return whether the worker has ended after `dismiss`. Set `fault` if it died instead."""

    @abc.abstractmethod
    def kill(self) -> None:
        """End the worker by force, and free its resources."""

    def stopped(self) -> bool:
        """Return whether the process is suspended, as by SIGSTOP."""
        return False

    def current(self) -> Request | None:
        """Return the request that the worker is working on, which is the oldest pending one."""
        return next(iter(self.pending.values()), None)

    def deliver(self, number: int, reply: Any) -> None:
        """Store a reply in its request, or queue a log record. This is safe to repeat.

        Workers answer in order. So an earlier request that is still pending was never sent, because
        Ctrl-C struck, and it is dropped.
        """
        pending = self.pending
        if number in pending:
            pending[number].reply = reply
            while len(pending) > 1 and (first := next(iter(pending))) != number:
                del pending[first]
            del pending[number]
        elif number == logs.NUMBER:
            logs.ARRIVED.append(reply)

    def fault_for(self, share: range) -> WorkerLost:
        assert self.fault is not None
        fault = copy.copy(self.fault)
        fault.env_indices = tuple(share)
        return fault

    def lose(self, fault: WorkerLost) -> None:
        """Mark the worker as lost, and kill it. If it was lost already, the first fault stays."""
        self.fault = self.fault or fault
        self.pending.clear()
        self.kill()

    def cut_short(self) -> None:
        """Give up on a closing worker, because the user has interrupted `close`."""
        if self.fault is None and self.clients:
            message = "close() was cut short. The worker with %s is %s."
            log.warning(message, self.envs(), self.giving_up)
            self.lose(WorkerDied(f"was {self.giving_up}, as close() was cut short."))

    # Time limits

    def watch(self) -> None:
        """Mark the worker as lost if it is dead, or silent for longer than its request allows."""
        self.check()
        request = self.current()
        if request is None:
            return
        limits = request.limits
        if request.interest is not Interest.RESULT:
            self.cancel(request.number)  # another client may have overwritten the cell
        if request.interest is Interest.CLOSURE:
            self.hurry(limits, limits.to_close if len(self.clients) > 1 else _LAST_CHANCE)
        elif limits.timeout is not None or limits.start_timeout is not None:
            self._time(request)

    def _time(self, request: Request) -> None:
        """Kill the worker if it has exceeded `timeout` or `start_timeout`.

        A suspended process makes no progress at all, so whichever of the two is set applies to it.
        """
        quiet = self._silence()
        name = "start_timeout" if request.start_up or self.cells[STARTING] else "timeout"
        if getattr(request.limits, name) is None and self.stopped():
            name = "start_timeout" if name == "timeout" else "timeout"
        limit = getattr(request.limits, name) or math.inf
        if self._is_overdue(quiet > limit):
            stack = self.stack()
            what = "no call" if name == "timeout" else "no part of its start-up"
            fault = WorkerTimeout(f"finished {what} for {limit:g} s and was killed.\n{stack}")
            fault.stack = stack
            self.lose(fault)

    def hurry(self, limits: Limits, last_chance: float) -> None:
        """Enforce the time limits of a worker that is closing envs.

        A call that takes too long is interrupted. If the worker then stays silent for `last_chance`
        seconds, it is killed.
        """
        quiet = self._silence()
        closing = self.cells[CLOSING]
        limit = limits.to_close if closing else limits.close_timeout or self.grace
        if not self._is_overdue(quiet > (last_chance if self._interrupted else limit)):
            return
        if closing == EXITING:
            what = "A worker has closed its envs, but did not exit"
        elif closing:
            what = f"The close() of env {closing - 1} did not end"
        else:
            what = f"A call in the worker with {self.envs()} did not end"
        what += f" within {limit:g} s"
        if self._interrupted or closing == EXITING or not self.can_be_interrupted:
            log.warning("%s. The worker with %s is %s.", what, self.envs(), self.giving_up)
            self.lose(WorkerDied(f"was {self.giving_up}, as one of its envs kept it from closing."))
        else:
            log.warning("%s, and is interrupted. Pass close_timeout= to wait longer.", what)
            self._interrupted = True
            self._quiet_since = time.monotonic()
            self.interrupt()

    def _silence(self) -> float:
        """Return the seconds since the worker's heartbeat or current request last changed."""
        self.listen()
        now = time.monotonic()
        sign = self.cells[BEATS], next(iter(self.pending), None)
        if sign != self._last_sign:
            self._last_sign = sign
            self._quiet_since = now
            self._interrupted = False
        return now - self._quiet_since - self.lag

    def _is_overdue(self, is_late: bool) -> bool:
        """Return whether the worker is late at this check and was late at the previous one.

        One check is not enough, since the caller and its workers may just have been suspended
        together.
        """
        was_late, self._overdue = self._overdue, is_late
        return is_late and was_late

    def envs(self) -> str:
        """Describe the worker's envs for a message, as in "envs 0 to 3"."""
        shares = [client.share for client in list(self.clients.values())]
        spans = [f"envs {share[0]} to {share[-1]}" for share in shares]
        return " and another user's ".join(spans) or "no envs"


def shut_down_all(workers: Iterable[Worker]) -> None:
    """Ask the workers to close their objects and end. Wait for as long as they make progress."""
    staying = [worker for worker in workers if worker.fault is None]
    try:
        _os.before_exit(lambda: _wait_until_gone(staying))
    except BaseException:
        for worker in staying:
            worker.cut_short()
        raise


def _wait_until_gone(staying: list[Worker]) -> None:
    """Dismiss the workers and wait for them. Each is removed from `staying` when it has ended."""
    for worker in staying:
        if worker.fault is None:
            worker.cancel(EVERYTHING)
            worker.dismiss()
    while True:
        staying[:] = [worker for worker in staying if not _is_through(worker)]
        if not staying:
            return
        for worker in staying:
            limits = [client.limits for client in list(worker.clients.values())]
            longest = max(limits, key=lambda each: each.to_close, default=NO_LIMITS)
            worker.hurry(longest, _LAST_CHANCE)
        time.sleep(0.002)


def _is_through(worker: Worker) -> bool:
    if worker.fault is not None:
        return True
    has_left = worker.has_left()
    if worker.fault is not None and worker.clients and worker.cells[CLOSING] != EXITING:
        log.warning("Not all of %s were closed. %s", worker.envs(), worker.fault)
    return has_left or worker.fault is not None
