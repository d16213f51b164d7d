"""Looking after the handles of one executor, sampler or collector.

The `Supervisor` sends calls to the handles, waits for the results, and replaces lost workers.
`Resources` holds what must be released at the end. A *user's call* is one call of a public method,
such as `step` or `sample`, which may make many calls of handles.
"""

from __future__ import annotations

import contextlib
import itertools
import logging
import os
import threading
import time
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

from vecexec import _os
from vecexec._util.heartbeat import CLOSING, HEARTBEAT
from vecexec._workers import logs
from vecexec._workers.handles import Call, Handle, LocalCall, LocalHandle, RemoteCall, RemoteHandle
from vecexec._workers.interpreter import InterpreterState
from vecexec._workers.process import ProcessTransport
from vecexec._workers.server import SERVER, outcome_of
from vecexec._workers.transport import (
    TICK,
    Pool,
    Transport,
    Workers,
    count_processes,
    is_held_here,
    transport_of,
)
from vecexec._workers.worker import GRACE, Interest, Limits, Request, Worker
from vecexec.errors import StateError, VecExecError, WorkerLost

log = logging.getLogger("vecexec")


def caller_takes_part(workers: Workers, limits: Limits) -> bool:
    """Return whether the caller runs a share of the envs itself, beside its workers."""
    return workers == "auto" and not limits.need_subprocesses


class Supervisor:
    """Splits `size` envs among `handles`, and replaces the workers that are lost.

    Args:
        set_up: a method of the supervisor's owner. `set_up(handles)` creates the objects of these
            handles and brings them up to date. It runs once in `start`, and again after each loss.
        around_local: the function through which all calls of the `LocalHandle` go.
    """

    def __init__(
        self,
        size: int,
        workers: Workers,
        limits: Limits,
        set_up: Callable[[list[Handle]], None],
        around_local: Callable[..., Any] | None = None,
    ) -> None:
        processes = min(count_processes(workers), size)
        self.limits = limits
        self.lock = threading.RLock()  # held during each of the user's calls
        self.closed = False
        # Whether a worker was restarted during the user's current call, which then continued.
        self.restarted = False
        self.restarts_spent = 0
        self._setting_up = False
        self._set_up = weakref.WeakMethod(set_up)  # weak, so that a dropped owner is closed at once
        self._on_close: list[weakref.WeakMethod[Callable[[], None]]] = []
        self._resources = resources = Resources(limits)
        self._open_calls = resources.open_calls
        self._finalizer = weakref.finalize(self, resources.release)
        # A worker thread closes the objects that it made, if it can. The exit hook must not.
        self._finalizer.atexit = not HEARTBEAT.is_of_thread

        parts = max(processes, 1)
        cuts = [size * i // parts for i in range(parts + 1)]
        shares = [range(start, stop) for start, stop in itertools.pairwise(cuts)]
        if processes == 0 or caller_takes_part(workers, limits):
            resources.local = LocalHandle(shares.pop(0), None, around_local)
        if shares:
            resources.owns_transport = not isinstance(workers, Pool)
            self._transport = resources.transport = (
                transport_of(workers)
                if isinstance(workers, Pool)
                else ProcessTransport(len(shares))
            )
            places = self._transport.add_client(resources.key, shares, limits)
            resources.remote = [
                RemoteHandle(share, self._transport, place, resources.key, limits, self._open_calls)
                for place, share in zip(places, shares)
            ]
        self.local = resources.local
        self.remote = resources.remote
        self.handles: list[Handle] = [self.local, *self.remote] if self.local else [*self.remote]
        self._missing = set(self.handles)

    @property
    def worker_pids(self) -> list[int]:
        workers = [] if self.closed else self._resources.workers()
        return [worker.pid for worker in workers if worker.pid and worker.fault is None]

    def start(self) -> None:
        try:
            with self.serving():
                for handle in self.remote:  # the workers start up while the owner prepares
                    handle.connect()
                self.begin()
        except BaseException:
            self.close()
            raise

    def share(self, size: int) -> _os.Region | None:
        """Return memory that all handles can use until `close`, or None if no worker can map it."""
        self._resources.region = self._transport.share(size) if self.remote else None
        return self._resources.region

    # The user's calls, and closing

    def check_open(self) -> None:
        if self.closed:
            raise StateError("This object is closed. Make a new one.")

    @contextlib.contextmanager
    def serving(self) -> Iterator[None]:
        """Wrap one of the user's calls: hold the lock, and check that the call is allowed now."""
        try:
            with self.lock:
                self.check_open()
                if self.remote:
                    self._transport.check_free()
                yield
        except BaseException as error:
            self.end_call(error)
            raise
        self.end_call()

    def end_call(self, error: BaseException | None = None) -> None:
        """End one of the user's calls, which raised `error` or nothing.

        If this object or its pool was closed during the call, finish closing and raise `StateError`
        in place of the call's outcome. Ctrl-C, an exit and a signal handler's exception pass
        unchanged.
        """
        pool_is_closed = bool(error is not None and self.remote and self._transport.closed)
        if not self.closed and not pool_is_closed:
            return
        if self.closed:
            self.close()
        if error is None or (isinstance(error, Exception) and not _os.raised_by_handler(error)):
            try:
                self.check_open()
                self._transport.check_open()
            except StateError as closed:
                raise closed from None

    def on_close(self, method: Callable[[], None]) -> None:
        """Register a method that frees memory or descriptors once no call needs them any more."""
        self._on_close.append(weakref.WeakMethod(method))

    def close(self) -> VecExecError | None:
        """Close the envs, and return the first error in closing one. All errors are logged.

        Any thread or signal handler may call this at any moment. A user's call that is under way
        then raises `StateError`.

        The workers' envs are closed first, which ends a call that is waiting for them. The envs in
        this process are closed once another thread's call has ended. A signal handler cannot wait
        for the call that it has interrupted, so it closes them at once, and `end_call` does the
        rest.
        """
        self.closed = True
        resources = self._resources
        if resources.are_inherited or not self._finalizer.alive:
            return None
        is_in_call = is_held_here(self.lock)
        try:
            resources.release_workers()
        finally:
            if has_lock := self.lock.acquire(timeout=self.limits.to_stop):
                try:
                    resources.release_local()
                finally:
                    self.lock.release()
        if has_lock and not is_in_call:
            resources.release_memory()
            for method in filter(None, [reference() for reference in self._on_close]):
                method()
            if not self.remote or not is_held_here(self._transport.lock):
                self._finalizer.detach()
        failures, resources.failures = list(filter(None, resources.failures)), []
        return failures[0] if failures else None

    # Calling handles

    def call_each(
        self, method: str, args: Mapping[Handle, tuple[Any, ...]], start_up: bool = False
    ) -> list[Any]:
        """Call a method on the handles in `args` in parallel, and return their results."""
        return self.gather([handle.call(method, args[handle], False, start_up) for handle in args])

    def create_each(self, make: Callable[..., Any], args: Mapping[Handle, Any]) -> list[Any]:
        """Make each handle in `args` host `make(*its_args)`. Return each object's `describe()`."""
        self.gather([handle.create(make, args[handle]) for handle in args])
        return self.call_each("describe", dict.fromkeys(args, ()), start_up=True)

    def broadcast(self, handles: Iterable[Handle], method: str, *args: Any) -> list[Any]:
        """Make the same call on several handles, and return their results.

        The arguments are pickled only once. `start_timeout` applies in place of `timeout`.
        """
        calls: list[Call] = []
        message = None
        for handle in handles:
            if isinstance(handle, LocalHandle):
                calls.append(handle.call(method, args))
                continue
            if message is None:
                message = self._transport.publish((self._resources.key, method, args))
            calls.append(handle.send(message, start_up=True))
        return self.gather(calls)

    def interpreter_state(self) -> InterpreterState:
        return InterpreterState.here(self._transport.environment())

    def run(
        self,
        handles: list[RemoteHandle],
        interpreter_state: InterpreterState,
        function: Callable[..., Any],
        *args: Any,
    ) -> list[Any]:
        """Call a function in these handles' workers, under the caller's interpreter settings.

        The function may import modules, so `start_timeout` applies in place of `timeout`.
        """
        request = SERVER, "run", (interpreter_state, function, *args)
        message = self._transport.publish(request)
        return self.gather([handle.send(message, start_up=True) for handle in handles])

    def send(self, calls: dict[RemoteCall, None]) -> None:
        """Send the calls that `RemoteHandle.command` and `RemoteHandle.request` have prepared."""
        self._open_calls.update(calls)
        self._transport.send(calls)

    def flush(self) -> None:
        """Wait until our requests are fully written, so that the workers can go on without us."""
        if self._open_calls and self._transport.backlog:
            for call in self._open_calls:
                while call.worker in self._transport.backlog and not call.over:
                    self.check_open()
                    self._transport.wait((call,))

    def gather(self, calls: Collection[Call]) -> list[Any]:
        """Wait for the calls, and return their results in order.

        If several calls fail, the first in order raises, and not the first in time. The user thus
        sees the same error for any number of workers.
        """
        results = []
        for call in calls:
            if call.reply is None:
                self._transport.fetch(call)
                if call.reply is None and self._await(call, calls):
                    return self.gather(calls)  # a new worker answers its handle's calls again
            elif type(call) is LocalCall:
                self.flush()
            if logs.ARRIVED:
                logs.hand_on()
            results.append(call.result())
        for call in calls:
            self._open_calls.pop(call, None)  # type: ignore[arg-type]
        return results

    def _await(self, call: RemoteCall, others: Collection[Call]) -> bool:
        """Wait until `call` is answered. Return whether a worker was replaced meanwhile."""
        replaced = False
        while call.reply is None:
            self.check_open()
            news = self._transport.wait((call,))
            logs.hand_on()
            if call.reply is None and (not news or call.worker.fault is not None):
                replaced |= self._look_after(others, TICK)
        return replaced

    def poll(self, calls: Collection[Call], block: bool) -> list[Call]:
        """Return the calls that `gather` need not wait for. With `block`, wait briefly first."""
        self._look_after(calls, TICK if block else 0.0)
        return [call for call in calls if call.reply is not None]

    def wait(self, calls: Collection[Call], seconds: float) -> bool:
        """Run the local calls. Return whether the others are answered within `seconds` from now."""
        deadline = time.monotonic() + seconds
        for call in calls:
            if type(call) is LocalCall:
                self.flush()
                call.result()
        while len(self.poll(calls, block=False)) < len(calls):
            left = deadline - time.monotonic()
            if left <= 0:
                return False
            self._look_after(calls, min(left, TICK))
        return True

    def abandon(self) -> None:
        """Tell the workers that the open calls are no longer wanted."""
        self._resources.cancel(Interest.NOTHING)

    # Lost workers

    def begin(self, keep_calls: bool = False) -> None:
        """Start one of the user's calls, and repair what the previous one left broken.

        The budget of restarts is renewed if the previous call needed none. Calls of handles that
        are still open are waited for and dropped, unless the owner still wants them (`keep_calls`).
        """
        self.check_open()
        if not self.restarted:  # the previous call lost no worker
            self.restarts_spent = 0
        self.restarted = False
        if self._open_calls and not keep_calls:
            self._settle()
        if self._missing:
            self._revive()

    def rebuild(self) -> None:
        """Create the objects of all handles again."""
        self._missing.update(self.handles)
        self._revive()

    def _settle(self) -> None:
        """Wait for the calls that an error or Ctrl-C left running, and drop their results.

        A worker of our own that stays silent for `timeout`, or else for `GRACE`, is killed. A
        worker of the user's pool keeps the limits that the user gave.
        """
        self.abandon()
        limits = self.limits
        if self._resources.owns_transport:
            patience = limits.timeout or GRACE
            limits = limits._replace(timeout=patience, start_timeout=patience)
        for call in self._open_calls:
            call.limits = limits
        ping = self._transport.publish((SERVER, "ping", ()), is_plain=True)
        busy = {call.handle for call in self._open_calls if call.reply is None}
        pings = {handle: Request(handle.worker, ping, limits) for handle in busy}
        self._transport.send(list(pings.values()))
        while waiting := [request for request in pings.values() if not request.over]:
            self.check_open()
            self._transport.wait(waiting)
        for handle, request in pings.items():
            if request.reply is None and handle not in self._missing:
                log.warning("Replacing a worker. %s", self._note_loss(handle))
        self._open_calls.clear()

    def _look_after(self, calls: Collection[Call], seconds: float) -> bool:
        """Wait up to `seconds` for `calls`. Restart lost workers, and return whether any were."""
        self.check_open()
        waiting = [call for call in calls if isinstance(call, RemoteCall) and call.reply is None]
        if waiting:
            self._transport.wait(waiting, seconds)
            logs.hand_on()
        replaced = False
        for call in waiting:
            if call.reply is None and call.worker.fault is not None:
                self._restart(call.handle)
                replaced = True
        return replaced

    def _restart(self, handle: RemoteHandle) -> None:
        """Replace a lost worker and resend its open calls. Raise if no restart is left."""
        self.check_open()
        fault = self._note_loss(handle)
        if self._setting_up:
            raise fault  # `_revive` catches this, and starts the set-up again
        self._spend_restart(fault)
        wanted = dict(self._open_calls)
        self._revive()
        for call in self._open_calls.keys() - wanted.keys():  # calls of set-ups that failed
            del self._open_calls[call]
        again = [call for call in wanted if call.handle is handle]
        for call in again:
            call.worker = handle.worker
        self._transport.send(again)

    def _revive(self) -> None:
        """Run the owner's `set_up` for the handles that lack their object, until it succeeds."""
        set_up = self._set_up()
        assert set_up is not None
        while self._missing:
            handles = [handle for handle in self.handles if handle in self._missing]
            self._setting_up = True
            try:
                set_up(handles)
            except WorkerLost as fault:
                self._spend_restart(fault)
            else:
                self._missing.difference_update(handles)
            finally:
                self._setting_up = False

    def _note_loss(self, handle: RemoteHandle) -> WorkerLost:
        self._missing.add(handle)
        return handle.worker.fault_for(handle.share)

    def _spend_restart(self, fault: WorkerLost) -> None:
        self.restarted = self.restarts_spent < self.limits.restarts
        if not self.restarted:
            raise fault
        self.restarts_spent += 1
        log.warning("Restart %d of %d. %s", self.restarts_spent, self.limits.restarts, fault)


_keys = itertools.count(SERVER + 1)


class Resources:
    """What a supervisor must release when it is closed or garbage collected.

    Ctrl-C or a signal handler may interrupt any `release` method. Each can therefore be called
    again, and continues where the earlier call stopped.
    """

    def __init__(self, limits: Limits) -> None:
        self.key = next(_keys)
        self.transport: Transport | None = None
        self.owns_transport = False
        self.local: LocalHandle | None = None
        self.remote: list[RemoteHandle] = []
        self.region: _os.Region | None = None
        self.open_calls: dict[RemoteCall, None] = {}  # of all handles, oldest first
        self.failures: list[VecExecError | None] = []  # one per closed object; None if it worked
        self._limits = limits
        self._pid = os.getpid()
        self._drops: list[Request] | None = None

    @property
    def are_inherited(self) -> bool:
        """Whether this process is a forked child, which must not release its parent's resources."""
        return os.getpid() != self._pid

    def workers(self) -> list[Worker]:
        return [handle.worker for handle in self.remote if hasattr(handle, "worker")]

    def cancel(self, interest: Interest) -> None:
        """Tell the workers that the results of the open calls are no longer wanted."""
        for call in tuple(self.open_calls):
            if call.over or call.interest is Interest.CLOSURE:
                continue
            call.interest = interest
            if self.transport is not None and not self.transport.closed:
                call.worker.cancel(call.number)

    def release(self) -> None:
        if not self.are_inherited:
            try:
                self.release_workers()
            finally:
                self.release_local()

    def release_local(self) -> None:
        if (local := self.local) is not None:
            _os.before_exit(lambda: self.failures.insert(0, local.close()))

    def release_workers(self) -> None:
        if (transport := self.transport) is None:
            return
        try:
            _os.before_exit(lambda: self._leave(transport))
        except BaseException as error:
            is_exit = isinstance(error, SystemExit)  # `before_exit` has already waited in that case
            for worker in self.workers() if self.owns_transport and not is_exit else ():
                worker.cut_short()
            is_late = isinstance(error, Exception) and transport.closed  # the pool closed first
            if not is_late or _os.raised_by_handler(error):
                raise
        finally:
            if self.owns_transport:
                transport.close()

    def release_memory(self) -> None:
        region, self.region = self.region, None
        if region is not None:
            region.release()
        self.open_calls.clear()

    def _leave(self, transport: Transport) -> None:
        """Ask the workers to close our objects, and wait for that.

        On a shared pool, other clients' requests may be ahead of ours, and we wait only briefly for
        those. Our requests stay in the workers' queues, so the envs are closed in any case.
        """
        if self._drops is None:
            self.cancel(Interest.CLOSURE)
            message = transport.publish((SERVER, "drop", (self.key,)), is_plain=True)
            drops = [Request(worker, message, self._limits) for worker in self.workers()]
            for drop in drops:
                drop.interest = Interest.CLOSURE
            transport.post(drops)
            self._drops = drops
        if is_held_here(transport.lock):
            return
        deadline = time.monotonic() + self._limits.to_stop
        while waiting := [drop for drop in self._drops if not drop.over]:
            transport.wait(waiting)
            ahead = [drop.worker.current() for drop in waiting]
            if any(request and request.interest is Interest.CLOSURE for request in ahead):
                deadline = time.monotonic() + self._limits.to_stop
            elif time.monotonic() > deadline:
                break
        drops, self._drops = self._drops, []
        self.failures += map(_failure_of, drops, (handle.share for handle in self.remote))
        transport.remove_client(self.key)
        logs.hand_on()


def _failure_of(drop: Request, share: range) -> VecExecError | None:
    if drop.reply is not None:
        _, failure = outcome_of(drop.reply)
        return failure if isinstance(failure, VecExecError) else None
    is_lost_in_close = drop.worker.fault is not None and drop.worker.cells[CLOSING] > 0
    return drop.worker.fault_for(share) if is_lost_in_close else None
