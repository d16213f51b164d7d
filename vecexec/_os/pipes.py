"""Numbered messages over a pair of pipes, and waiting for them."""

from __future__ import annotations

import collections
import contextlib
import functools
import struct
import sys
import time
from collections.abc import Callable
from typing import TypeVar

if sys.platform == "win32":
    from vecexec._os.windows import pipes as system
else:
    from vecexec._os.posix import pipes as system

_HEADER = struct.Struct("=QQ")  # number, length
_HEADER_SIZE, _pack_header, _unpack_header = _HEADER.size, _HEADER.pack, _HEADER.unpack_from
_READ_SIZE = 1 << 16
_ATOMIC = system.ATOMIC - _HEADER_SIZE  # a message up to this is written whole or not at all

T = TypeVar("T")
Deliver = Callable[[int, bytearray], None]


class Channel:
    """One end of a connection. Whenever Ctrl-C strikes, no byte is lost or sent twice.

    Python raises KeyboardInterrupt between bytecodes. Between a read and the append to the inbox,
    that would lose bytes, and between a write and the note of it, it would send them again. So each
    of those pairs is a chain of `map`s, which is one C call and runs no bytecode.

    Attributes:
        ended: no more will come, as the other side or a signal handler here has closed the pipe.
    """

    def __init__(
        self, reader: system.End, writer: system.End, stuck: Callable[[], None] | None = None
    ) -> None:
        """`stuck` takes the place of `flush` for a message that cannot be written at once."""
        self.reader = reader.fileno()
        self.writer = writer.fileno()
        self.ended = False
        self.inbox = bytearray()  # what has come of the next messages
        # Pieces that the pipe has not taken whole, each with the counts of bytes that it has.
        self.outbox: collections.deque[tuple[bytes, list[int]]] = collections.deque()
        self._stuck = stuck or self.flush
        self._reads = map(self.inbox.extend, system.chunks(reader, _READ_SIZE))
        self._write = system.writer(writer)
        self._ends = reader, writer

    def send(self, number: int, message: bytes | tuple[bytes, ...]) -> None:
        """A long message is not copied, so it may wait in any number of outboxes."""
        if type(message) is bytes and len(message) <= _ATOMIC and not self.outbox:
            try:
                if self._write(_pack_header(number, len(message)) + message):
                    return
            except ConnectionError:
                pass
        pieces = message if isinstance(message, tuple) else (message,)
        header = _pack_header(number, sum(map(len, pieces)))
        if len(pieces) == 1 and len(pieces[0]) <= _READ_SIZE:
            self.outbox.append((header + pieces[0], []))
        else:
            self.outbox.extend([(piece, []) for piece in (header, *pieces)])
        self._stuck()

    def flush(self) -> None:
        """Write as much as the pipe takes."""
        with contextlib.suppress(BlockingIOError):
            while self.outbox:
                piece, counts = self.outbox[0]
                counts[:] = [sum(counts)]
                if counts[0] == len(piece):
                    self.outbox.popleft()
                    continue
                counts.extend(filter(None, map(self._write, [memoryview(piece)[counts[0] :]])))
                if len(counts) == 1:  # the pipe is full
                    return

    def hang_up(self) -> None:
        """Send no more. The other side's channel ends."""
        self.outbox.clear()
        self._ends[1].close()

    def read(self) -> bool:
        """Return whether any bytes came."""
        before = len(self.inbox)
        try:
            next(self._reads)
        except BlockingIOError:
            return False
        except ConnectionError:
            pass
        except (OSError, ValueError):
            if not system.is_closed(self._ends[0]):
                raise
        self.ended = len(self.inbox) == before
        return not self.ended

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

    _SPIN = 2e-3  # seconds
    _PREEMPTED = 1.2e-3  # a gap between two polls that only another program explains

    def __init__(self) -> None:
        self._poller = system.Poll()
        self._expect_soon = True
        self._spun_in_vain = False  # in the wait that is under way
        self._wins = 0  # spins that paid off since the last preemption
        self._rest = 1
        self._resting = 0  # waits that are still to sleep at once

    def watch_reader(self, descriptor: int) -> None:
        self._poller.register(descriptor, system.READABLE)

    def watch_writer(self, descriptor: int) -> None:
        self._poller.register(descriptor, system.WRITABLE)

    def forget(self, descriptor: int) -> None:
        with contextlib.suppress(KeyError):
            self._poller.unregister(descriptor)

    def spin(self, attempt: Callable[[], T]) -> T | None:
        """Repeat `attempt` until it returns something, or for as long as spinning seems wise."""
        if self._resting or not self._expect_soon:
            return None
        clock, give_way = time.perf_counter, system.give_way
        start = now = clock()
        while now - start < self._SPIN:
            give_way()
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
