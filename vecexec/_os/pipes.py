"""Numbered messages over a pair of pipes, and waiting for them."""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import os
import select
import struct
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

_HEADER = struct.Struct("=QQ")  # number, length
_HEADER_SIZE, _pack_header, _unpack_header = _HEADER.size, _HEADER.pack, _HEADER.unpack_from
_READ_SIZE = 1 << 16
_ATOMIC = select.PIPE_BUF - _HEADER_SIZE  # a message up to this is written whole or not at all

T = TypeVar("T")
Deliver = Callable[[int, bytearray], None]


def _reads(descriptor: int, inbox: bytearray) -> Iterator[None]:
    """Each `next` is `inbox += os.read(descriptor, ...)`, with no gap for Ctrl-C.

    Python raises KeyboardInterrupt between bytecodes. Between the read and the append, that would
    lose the bytes. Chained `map`s do both in one C call, which runs no bytecode.
    """
    chunks = map(os.read, itertools.repeat(descriptor), itertools.repeat(_READ_SIZE))
    return map(inbox.extend, chunks)


def _write(descriptor: int, data: memoryview, counts: list[int]) -> None:
    """`counts.append(os.write(descriptor, data))`, with no gap either."""
    next(map(counts.append, map(os.write, [descriptor], [data])))


class Channel:
    """One end of a connection. Whenever Ctrl-C strikes, no byte is lost or sent twice."""

    def __init__(self, reader: int, writer: int, stuck: Callable[[], None] | None = None) -> None:
        """`stuck` takes the place of `flush` for a message that cannot be written at once."""
        self.reader = reader
        self.writer = writer
        self.inbox = bytearray()  # what has come of the next messages
        # Pieces that the pipe has not taken whole, each with the counts of bytes that it has.
        self.outbox: collections.deque[tuple[bytes, list[int]]] = collections.deque()
        self._stuck = stuck or self.flush
        self._reads = _reads(reader, self.inbox)

    def send(self, number: int, message: bytes | tuple[bytes, ...]) -> None:
        """A long message is not copied, so it may wait in any number of outboxes."""
        if type(message) is bytes and len(message) <= _ATOMIC and not self.outbox:
            try:
                os.write(self.writer, _pack_header(number, len(message)) + message)
                return
            except (BlockingIOError, BrokenPipeError):
                pass
        pieces = message if isinstance(message, tuple) else (message,)
        header = _pack_header(number, sum(map(len, pieces)))
        self.outbox.extend([(piece, []) for piece in (header, *pieces)])
        self._stuck()

    def flush(self) -> None:
        """Write as much as the pipe takes."""
        with contextlib.suppress(BlockingIOError):
            while self.outbox:
                piece, counts = self.outbox[0]
                counts[:] = [sum(counts)]
                if counts[0] < len(piece):
                    _write(self.writer, memoryview(piece)[counts[0] :], counts)
                else:
                    self.outbox.popleft()

    def read(self) -> bool:
        """Return whether any bytes came. If none did after `Poller.wait`, the pipe has ended."""
        before = len(self.inbox)
        try:
            next(self._reads)
        except BlockingIOError:
            return False
        return len(self.inbox) > before

    def parse(self, deliver: Deliver) -> None:
        """Hand on the whole messages. After Ctrl-C, `deliver` may see one a second time."""
        inbox = self.inbox
        while len(inbox) >= _HEADER_SIZE:
            number, length = _unpack_header(inbox)
            end = _HEADER_SIZE + length
            if len(inbox) < end:
                break
            deliver(number, inbox[_HEADER_SIZE:end])
            del inbox[:end]


class Poller:
    """Waits for pipes. It spins briefly before it sleeps.

    Waking a core costs more than a batch of cheap steps, so a short spin pays. But it wastes a
    core when the wait is long, so there is none after a long wait. And when another program takes
    the core during a spin, that costs as much as some sixty spins gain, so the next waits sleep at
    once: the more of them, the sooner it happened again.
    """

    HUNG_UP = select.POLLHUP

    _SPIN = 2e-3  # seconds
    _PREEMPTED = 1.2e-3  # a gap between two polls that only another program explains

    def __init__(self) -> None:
        self._poller = select.poll()
        self._expect_soon = True
        self._spun_in_vain = False  # in the wait that is under way
        self._wins = 0  # spins that paid off since the last preemption
        self._rest = 1
        self._resting = 0  # waits that are still to sleep at once

    def watch_reader(self, descriptor: int) -> None:
        self._poller.register(descriptor, select.POLLIN)

    def watch_writer(self, descriptor: int) -> None:
        self._poller.register(descriptor, select.POLLOUT)

    def forget(self, descriptor: int) -> None:
        with contextlib.suppress(KeyError):
            self._poller.unregister(descriptor)

    def spin(self, attempt: Callable[[], T]) -> T | None:
        """Repeat `attempt` until it returns something, or for as long as spinning seems wise."""
        if self._resting or not self._expect_soon:
            return None
        clock = time.perf_counter
        start = now = clock()
        while now - start < self._SPIN:
            os.sched_yield()
            found = attempt()
            before, now = now, clock()
            if now - before > self._PREEMPTED:
                self._back_off()
                return found
            if found:
                self._wins += 1
                return found
        self._expect_soon = False
        self._spun_in_vain = True
        return None

    def wait(self, seconds: float | None) -> list[tuple[int, int]]:
        """The descriptors that are ready, each with its flags. None of them after `seconds`."""
        poll = self._poller.poll
        events = poll(0)
        if events or seconds == 0:
            return events
        if spun := self.spin(functools.partial(poll, 0)):
            return spun
        start = time.perf_counter()
        events = poll(None if seconds is None else seconds * 1000)
        self._expect_soon = not self._spun_in_vain and time.perf_counter() - start < self._SPIN
        self._spun_in_vain = False
        self._resting = max(self._resting - 1, 0)
        return events

    def _back_off(self) -> None:
        self._rest = min(8 * self._rest, 1024) if self._wins < 60 else 1
        self._resting = self._rest
        self._wins = 0
