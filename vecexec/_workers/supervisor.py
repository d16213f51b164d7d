"""Looking after one user's members: waiting for them, and replacing those that are lost."""

from __future__ import annotations

import contextlib
import copy
import itertools
import logging
import pickle
import threading
import time
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

from vecexec import _os
from vecexec._workers import records
from vecexec._workers.holdings import Holdings
from vecexec._workers.host import HOST
from vecexec._workers.limits import GRACE, Limits
from vecexec._workers.member import Call, LocalCall, LocalMember, Member, RemoteCall, RemoteMember
from vecexec._workers.pool import Pool, Workers, count_processes, transport_of
from vecexec._workers.process import ProcessTransport
from vecexec._workers.surroundings import Surroundings
from vecexec._workers.transport import TICK, is_held_here
from vecexec._workers.worker import Interest, Request
from vecexec.errors import StateError, WorkerLost

log = logging.getLogger("vecexec")


class Supervisor:
    """Splits `size` items among `members`, and keeps those alive.

    `set_up(members)` is a method of the supervisor's owner. It creates these members' objects and
    brings them up to date: once from `start`, and again after each loss.
    """

    def __init__(
        self, size: int, workers: Workers, limits: Limits, set_up: Callable[[list[Member]], None]
    ) -> None:
        processes = min(count_processes(workers), size)
        self.limits = limits = limits.checked()
        if limits.need_subprocesses and processes == 0:
            raise ValueError(
                "timeout and restarts need subprocesses, as does start_timeout, got workers=0: an "
                "env in the calling process can be neither interrupted nor replaced. Pass "
                'workers=1 or "auto".'
            )
        self.lock = threading.RLock()  # held during each of the user's calls
        self.closed = False
        # Whether the user's current call has had a restart, after which it goes on.
        self.restarted = False
        self.restarts_spent = 0
        self._setting_up = False
        self._set_up = weakref.WeakMethod(set_up)  # so that a dropped owner is closed at once
        self._ballast: list[tuple[weakref.ref[Any], tuple[str, ...]]] = []
        self._held = held = Holdings(limits)
        self._open_calls = held.open_calls
        self._finalizer = weakref.finalize(self, held.release)

        parts = max(processes, 1)
        cuts = [size * i // parts for i in range(parts + 1)]
        shares = [range(start, stop) for start, stop in itertools.pairwise(cuts)]
        if processes == 0 or (workers == "auto" and not limits.need_subprocesses):
            held.local = LocalMember(shares.pop(0))
        if shares:
            held.owns_transport = not isinstance(workers, Pool)
            self._transport = held.transport = (
                transport_of(workers)
                if isinstance(workers, Pool)
                else ProcessTransport(len(shares))
            )
            places = self._transport.move_in(held.key, shares, limits)
            held.remote = [
                RemoteMember(share, self._transport, place, held.key, limits, self._open_calls)
                for place, share in zip(places, shares)
            ]
        self.local = held.local
        self.remote = held.remote
        self.members: list[Member] = [self.local, *self.remote] if self.local else [*self.remote]
        self._missing = set(self.members)

    @property
    def worker_pids(self) -> list[int]:
        workers = [] if self.closed else self._held.workers()
        return [worker.pid for worker in workers if worker.pid and worker.fault is None]

    def start(self) -> None:
        try:
            with self.serving():
                for member in self.remote:  # they start up while the owner gets ready
                    member.connect()
                self.begin()
        except BaseException:
            self.close()
            raise

    def share(self, size: int) -> _os.Region | None:
        """Memory that all members can map until `close`, if there are workers that can."""
        self._held.region = self._transport.share(size) if self.remote else None
        return self._held.region

    # The user's calls, and closing

    def check_open(self) -> None:
        if self.closed:
            raise StateError("This object is closed. Make a new one.")

    @contextlib.contextmanager
    def serving(self) -> Iterator[None]:
        """Around each of the user's calls."""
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
        """If `close` has cut a call short, finish that, and raise in place of what came of it."""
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

    def drop_at_close(self, owner: object, *names: str) -> None:
        """These attributes hold memory or descriptors, and are deleted once no call needs them."""
        self._ballast.append((weakref.ref(owner), names))

    def close(self) -> None:
        """From any thread or signal handler, at any moment. A call under way raises.

        The workers come first, which ends a call that waits for them. The envs in this process are
        closed when another thread's call has ended. A handler cannot wait for the call that it has
        interrupted, so it closes them at once. What is left over, `end_call` does.
        """
        self.closed = True
        held = self._held
        if held.are_inherited or not self._finalizer.alive:
            return
        is_in_call = is_held_here(self.lock)
        try:
            held.release_workers()
        finally:
            if has_lock := self.lock.acquire(timeout=self.limits.to_stop):
                try:
                    held.release_local()
                finally:
                    self.lock.release()
        if has_lock and not is_in_call:
            held.release_memory()
            for owner, names in self._ballast:
                for name in names:
                    getattr(owner(), "__dict__", {}).pop(name, None)
            if not self.remote or not is_held_here(self._transport.lock):
                self._finalizer.detach()

    # Calling members

    def call_each(
        self, method: str, args: Mapping[Member, tuple[Any, ...]], start_up: bool = False
    ) -> list[Any]:
        """Call some members side by side, each with its own arguments."""
        return self.gather([member.call(method, args[member], False, start_up) for member in args])

    def broadcast(
        self, members: Iterable[Member], method: str, *args: Any, start_up: bool = True
    ) -> list[Any]:
        """The same call on several members, pickled once."""
        calls: list[Call] = []
        message = None
        for member in members:
            if isinstance(member, LocalMember):
                calls.append(member.call(method, args))
                continue
            if message is None:
                message = self._transport.publish((self._held.key, method, args))
            calls.append(member.send(message, start_up))
        return self.gather(calls)

    def surroundings(self) -> Surroundings:
        return Surroundings.here(self._transport.environment())

    def run(
        self,
        members: list[RemoteMember],
        surroundings: Surroundings,
        function: Callable[..., Any],
        *args: Any,
        if_vacant: bool = False,
    ) -> list[Any]:
        """`Host.run` in these members' workers. It may import, so it is start-up."""
        request = HOST, "run", (surroundings, if_vacant, function, *args)
        message = self._transport.publish(request) if members else None
        return self.gather([member.send(message, start_up=True) for member in members])

    def send(self, calls: dict[RemoteCall, None]) -> None:
        """Send signals and requests that the members have made ready."""
        self._open_calls.update(calls)
        self._transport.send(calls)

    def flush(self) -> None:
        """Return when the workers have our requests whole, and can go on without us."""
        if self._open_calls and self._transport.backlog:
            for call in self._open_calls:
                while call.worker in self._transport.backlog and not call.over:
                    self.check_open()
                    self._transport.wait((call,))

    def gather(self, calls: Collection[Call]) -> list[Any]:
        """Results in order, so that of several errors the same is raised on every layout."""
        results = []
        for call in calls:
            if call.reply is None:
                self._transport.fetch(call)
                if call.reply is None and self._await(call, calls):
                    return self.gather(calls)  # a new member answers all of its calls anew
            elif type(call) is LocalCall:
                self.flush()
            if records.ARRIVED:
                records.hand_on()
            results.append(call.result())
        for call in calls:
            self._open_calls.pop(call, None)  # type: ignore[arg-type]
        return results

    def _await(self, call: RemoteCall, others: Collection[Call]) -> bool:
        """Wait until `call` is answered. Return whether a member was replaced meanwhile."""
        replaced = False
        while call.reply is None:
            self.check_open()
            news = self._transport.wait((call,))
            records.hand_on()
            if call.reply is None and (not news or call.worker.fault is not None):
                replaced |= self._look_after(others, TICK)
        return replaced

    def poll(self, calls: Collection[Call], block: bool) -> list[Call]:
        """Wait briefly, or not at all, and return the calls that `gather` need not wait for."""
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
        self._held.cancel(Interest.NOTHING)

    # Faults

    def begin(self, keep_calls: bool = False) -> None:
        """Start one of the user's calls: renew the restarts, and mend what the last one broke.

        Open calls are waited out and dropped, unless the owner says that it still wants them.
        """
        if self.closed:
            self.check_open()
        if not self.restarted:
            self.restarts_spent = 0
        self.restarted = False
        if self._open_calls and not keep_calls:
            self._settle()
        if self._missing:
            self._revive()

    def rebuild(self) -> None:
        """Set all members up anew."""
        self._missing.update(self.members)
        self._revive()

    def _settle(self) -> None:
        """Wait out calls that an error or Ctrl-C left running. Kill our workers if they hang."""
        self.abandon()
        limits = self.limits
        if self._held.owns_transport:
            patience = limits.timeout or GRACE
            limits = limits._replace(timeout=patience, start_timeout=patience)
        for call in self._open_calls:
            call.limits = limits
        ping = pickle.dumps((HOST, "ping", ()))
        busy = {call.member for call in self._open_calls if call.reply is None}
        pings = {member: Request(member.worker, ping, limits) for member in busy}
        self._transport.send(list(pings.values()))
        while waiting := [request for request in pings.values() if not request.over]:
            self.check_open()
            self._transport.wait(waiting)
        for member, request in pings.items():
            if request.reply is None and member not in self._missing:
                log.warning("Replacing a worker. %s", self._note_loss(member))
        self._open_calls.clear()

    def _look_after(self, calls: Collection[Call], seconds: float) -> bool:
        """Wait for news of `calls`, and deal with lost workers. Return whether there were any."""
        self.check_open()
        waiting = [call for call in calls if isinstance(call, RemoteCall) and call.reply is None]
        if waiting:
            self._transport.wait(waiting, seconds)
            records.hand_on()
        replaced = False
        for call in waiting:
            if call.reply is None and call.worker.fault is not None:
                self._restart(call.member)
                replaced = True
        return replaced

    def _restart(self, member: RemoteMember) -> None:
        """Replace a lost member and make its open calls again, or raise the loss."""
        self.check_open()
        fault = self._note_loss(member)
        if self._setting_up:
            raise fault  # for `_revive`, which starts over
        self._spend_restart(fault)
        wanted = dict(self._open_calls)
        self._revive()
        for call in self._open_calls.keys() - wanted.keys():  # from set-ups that failed
            del self._open_calls[call]
        again = [call for call in wanted if call.member is member]
        for call in again:
            call.worker = member.worker
        self._transport.send(again)

    def _revive(self) -> None:
        set_up = self._set_up()
        assert set_up is not None
        while self._missing:
            members = [member for member in self.members if member in self._missing]
            self._setting_up = True
            try:
                set_up(members)
            except WorkerLost as fault:
                self._spend_restart(fault)
            else:
                self._missing.difference_update(members)
            finally:
                self._setting_up = False

    def _note_loss(self, member: RemoteMember) -> WorkerLost:
        assert member.worker.fault is not None
        self._missing.add(member)
        fault = copy.copy(member.worker.fault)
        fault.env_indices = tuple(member.share)
        return fault

    def _spend_restart(self, fault: WorkerLost) -> None:
        self.restarted = self.restarts_spent < self.limits.restarts
        if not self.restarted:
            raise fault
        self.restarts_spent += 1
        log.warning("Restart %d of %d. %s", self.restarts_spent, self.limits.restarts, fault)
