"""The code that runs inside a Ray actor. `ray.py` is the caller's side.

Envs run in the actor's main thread, because some envs set signal handlers. Ray allows that only if
the actor does one thing at a time, so the caller cannot ask a busy actor how it is doing. Instead,
a background thread exchanges *notes* with the caller through Ray's key-value store: it reads
`Orders` and writes a `Pulse`.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import threading
import time
from typing import Any, NamedTuple

from vecexec import _os
from vecexec._util import machine
from vecexec._util.heartbeat import CANCELLED, CLOSING, EVERYTHING, EXITING, HEARTBEAT
from vecexec._workers.server import WorkerServer

PERIOD = 0.1  # seconds between notes


class Orders(NamedTuple):
    """A note from the caller, with the request to cancel and what else the actor should do."""

    cancelled: int = 0
    interrupts: int = 0  # how many interrupts the caller has asked for so far
    wants_stack: bool = False


class Pulse(NamedTuple):
    """A note from the actor, with its heartbeat cells and, if the caller asked, its stack."""

    cells: bytes
    stack: str


class Mailbox:
    """Holds the latest `Orders` and the latest `Pulse` of one actor, in Ray's key-value store."""

    def __init__(self) -> None:
        self._name = f"vecexec/{os.urandom(16).hex()}/"

    def put(self, note: Orders | Pulse) -> None:
        self._store("put", self._name + type(note).__name__, pickle.dumps(note))

    def get(self, kind: type) -> Any:
        data = self._store("get", self._name + kind.__name__)
        return data and pickle.loads(data)

    def remove(self) -> None:
        self._store("del", self._name, del_by_prefix=True)

    @staticmethod
    def _store(verb: str, *args: Any, **kwargs: Any) -> Any:
        from ray.experimental import internal_kv

        return getattr(internal_kv, f"_internal_kv_{verb}")(*args, **kwargs)


class Actor:
    def __init__(self, mailbox: Mailbox, cores: int) -> None:
        _os.leave_to_trainer()
        machine.own_cores(cores)
        self._records: list[bytes] = []
        self._server = WorkerServer(self._records.append)
        self._is_busy = False
        threading.Thread(target=self._swap_notes, args=(mailbox,), daemon=True).start()

    def pid(self) -> int:
        return os.getpid()

    def serve(self, number: int, message: bytes) -> bytes | list[bytes]:
        """Answer a request. Return the reply, or a list of log records that ends with the reply.

        A reply without records is not put into a list, because Ray sends plain bytes more quickly.
        """
        if HEARTBEAT.cells[CANCELLED] == EVERYTHING:
            return b""
        self._is_busy = True
        reply: bytes = self._server.serve(number, message)
        self._is_busy = False
        return [*self._logged(), reply] if self._records else reply

    def close(self) -> list[bytes]:
        """Close the hosted objects, and return the last log records."""
        self._is_busy = True
        self._server.close()
        HEARTBEAT.cells[CLOSING] = EXITING
        self._is_busy = False
        return self._logged()

    def _logged(self) -> list[bytes]:
        return [self._records.pop(0) for _ in range(len(self._records))]

    def _swap_notes(self, mailbox: Mailbox) -> None:
        last = Orders()
        while True:
            time.sleep(PERIOD)
            if self._is_busy:
                with contextlib.suppress(Exception):  # Ray's store may be unreachable for a moment
                    last = _obey(mailbox, last)


def _obey(mailbox: Mailbox, last: Orders) -> Orders:
    orders: Orders = mailbox.get(Orders) or last
    HEARTBEAT.cells[CANCELLED] = orders.cancelled
    stack = _os.main_stack() if orders.wants_stack else ""
    mailbox.put(Pulse(HEARTBEAT.cells.tobytes(), stack))
    if orders.interrupts > last.interrupts:
        _os.interrupt_main()
    return orders
