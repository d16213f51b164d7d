"""What a supervisor must give back. It is kept apart, so that a finalizer can do that."""

from __future__ import annotations

import itertools
import os
import pickle
import time

from vecexec import _os
from vecexec._workers import records
from vecexec._workers.host import HOST
from vecexec._workers.limits import Limits
from vecexec._workers.member import LocalMember, RemoteCall, RemoteMember
from vecexec._workers.transport import Transport, is_held_here
from vecexec._workers.worker import Interest, Request, Worker

_keys = itertools.count(HOST + 1)


class Holdings:
    """Each way of giving back may be repeated, and goes on where an earlier one was interrupted."""

    def __init__(self, limits: Limits) -> None:
        self.key = next(_keys)
        self.transport: Transport | None = None
        self.owns_transport = False
        self.local: LocalMember | None = None
        self.remote: list[RemoteMember] = []
        self.region: _os.Region | None = None
        self.open_calls: dict[RemoteCall, None] = {}  # those of all members, oldest first
        self._limits = limits
        self._pid = os.getpid()
        self._drops: list[Request] | None = None

    @property
    def are_inherited(self) -> bool:
        """In a forked child, which must leave its parent's things alone."""
        return os.getpid() != self._pid

    def workers(self) -> list[Worker]:
        return [member.worker for member in self.remote if hasattr(member, "worker")]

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
        if self.local is not None:
            _os.before_exit(self.local.close)

    def release_workers(self) -> None:
        transport = self.transport
        if transport is not None and self.owns_transport:
            transport.close()
        elif transport is not None:
            try:
                _os.before_exit(lambda: self._leave(transport))
            except Exception as error:
                if not transport.closed or _os.raised_by_handler(error):
                    raise

    def release_memory(self) -> None:
        region, self.region = self.region, None
        if region is not None:
            region.release()
        self.open_calls.clear()

    def _leave(self, transport: Transport) -> None:
        """Have the workers of a shared pool close our objects.

        We wait while they do that, but only briefly for other users' work that lies ahead. The
        requests stay in their queues, so the envs are closed in any case.
        """
        if self._drops is None:
            self.cancel(Interest.CLOSURE)
            message = pickle.dumps((HOST, "drop", (self.key,)))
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
        self._drops = []
        transport.move_out(self.key)
        records.hand_on()
