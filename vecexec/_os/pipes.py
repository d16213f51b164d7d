"""Sending numbered messages between the caller and a worker, and waiting for them."""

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

_HEADER = struct.Struct("=QQ")  # a message's number and its length
_HEADER_SIZE, _pack_header, _unpack_header = _HEADER.size, _HEADER.pack, _HEADER.unpack_from
_READ_SIZE = 1 << 16
_ATOMIC = system.ATOMIC - _HEADER_SIZE  # a message up to this size is never written in part

T = TypeVar("T")
Deliver = Callable[[int, bytearray], None]


class Channel:
    """One end of a connection over two pipes. Ctrl-C never makes it lose or repeat a byte.

    Python raises `KeyboardInterrupt` between bytecodes. If that happened between a read and the
    append to the inbox, bytes would be lost. Between a write and the record of how much was
    written, bytes would be sent twice. So each of those pairs is a chain of `map` objects, which
    runs as one C call without any bytecode.

    Attributes:
        ended: whether the pipe was closed, by the other side or by a signal handler here.
    """

    def __init__(
        self, reader: system.End, writer: system.End, stuck: Callable[[], None] | None = None
    ) -> None:
        """If `stuck` is given, `send` calls it in place of `flush` after it queues a message."""
        self.reader = reader.fileno()
        self.writer = writer.fileno()
        self.ended = False
        self.inbox = bytearray()  # bytes that have been read but not parsed yet
        # Pieces that are not fully written. Each has a list whose sum is the bytes written so far.
        self.outbox: collections.deque[tuple[bytes, list[int]]] = collections.deque()
        self._stuck = stuck or self.flush
        self._reads = map(self.inbox.extend, system.chunks(reader, _READ_SIZE))
        self._write = system.writer(writer)
        self._ends = reader, writer

    def send(self, number: int, message: bytes | tuple[bytes, ...]) -> None:
        """Send or queue a message. A long one is not copied, so many outboxes can share it."""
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
        """Write as much of the outbox as the pipe accepts."""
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
        """Close the writing end, so that the other side's channel ends."""
        self.outbox.clear()
        self._ends[1].close()

    def read(self) -> bool:
        """Read from the pipe into the inbox without blocking. Return whether any bytes came."""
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
        """Pass each complete message to `deliver`. After Ctrl-C, it may get one a second time."""
        inbox = self.inbox
        while len(inbox) >= _HEADER_SIZE:
            number, length = _unpack_header(inbox)
            end = _HEADER_SIZE + length
            if len(inbox) < end:
                break
            deliver(number, inbox[_HEADER_SIZE:end])
            del inbox[:end]


class Poller:
    """Waits for pipes. It *spins*, or polls in a busy loop, for a moment before it sleeps.

    Waking a sleeping core takes longer than a batch of cheap steps, so a short spin saves time. Two
    rules keep it from doing harm:

    - Spinning wastes a core when the wait is long, so the wait after a long one does not spin.
    - If another program takes the core during a spin, that costs about as much as sixty spins gain.
      The next waits then sleep at once. If it happens again within sixty successful spins, eight
      times as many waits do.
    """

    _SPIN = 2e-3  # the seconds that one spin may last
    _PREEMPTED = 1.2e-3  # a longer gap between two polls means that another program had the core

    def __init__(self) -> None:
        self._poller = system.Poll()
        self._expect_soon = True
        self._spun_in_vain = False  # whether the current wait has already had a spin that failed
        self._wins = 0  # successful spins since another program last took the core
        self._rest = 1
        self._resting = 0  # how many more waits will sleep without spinning

    def watch_reader(self, descriptor: int) -> None:
        self._poller.register(descriptor, system.READABLE)

    def watch_writer(self, descriptor: int) -> None:
        self._poller.register(descriptor, system.WRITABLE)

    def forget(self, descriptor: int) -> None:
        with contextlib.suppress(KeyError):
            self._poller.unregister(descriptor)

    def spin(self, attempt: Callable[[], T]) -> T | None:
        """Repeat `attempt` until its result is true, and return that. Give up as the rules say."""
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
        """Return the ready descriptors with their flags, or an empty list after `seconds`."""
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
