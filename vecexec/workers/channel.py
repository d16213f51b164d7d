"""Numbered messages over a pair of pipes, and waiting for them.

Ctrl-C can strike between any two bytecodes. So each system call and the update of its buffer are
chained with `map` into a single C call, and no byte is ever lost or sent twice.
"""

from __future__ import annotations

import os
import struct
import time
from collections.abc import Callable

_HEADER = struct.Struct("=QQ")  # number, length
_READ_SIZE = (1 << 16,)


class Channel:
    def __init__(self, reader: int, writer: int) -> None:
        self.reader = reader
        self.writer = writer
        self.inbox = bytearray()
        self.outbox = bytearray()

    def post(self, number: int, message: bytes) -> None:
        self.outbox += _HEADER.pack(number, len(message)) + message

    def write(self) -> None:
        """Write as much as the pipe takes."""
        outbox = self.outbox
        try:
            while outbox:
                any(map(outbox.__delitem__, map(slice, map(os.write, (self.writer,), (outbox,)))))
        except BlockingIOError:
            pass

    def read(self, receive: Callable[[int, bytearray], None]) -> bool:
        """Read once and hand on whole messages. False at the end of the file."""
        inbox = self.inbox
        before = len(inbox)
        any(map(inbox.extend, map(os.read, (self.reader,), _READ_SIZE)))
        alive = len(inbox) > before
        self.parse(receive)
        return alive

    def parse(self, receive: Callable[[int, bytearray], None]) -> None:
        """After Ctrl-C, `receive` may see a message a second time."""
        inbox = self.inbox
        while len(inbox) >= _HEADER.size:
            number, length = _HEADER.unpack_from(inbox)
            end = _HEADER.size + length
            if len(inbox) < end:
                break
            receive(number, inbox[_HEADER.size : end])
            del inbox[:end]


Events = list[tuple[int, int]]


class Waiter:
    """Polls briefly before it sleeps, as waking a core costs more than a batch of cheap steps.

    It sleeps at once when the last wait was long. It does so too for many waits after another
    program has taken the core during a poll, which costs as much as some sixty polls gain.
    """

    SPIN = 2e-3
    PREEMPTED = 1.2e-3

    def __init__(self, poll: Callable[[float | None], Events]) -> None:
        self._poll = poll
        self._expect_soon = True
        self._wins = 0  # polls that paid off since the last preemption
        self._rest = 1
        self._resting = 0

    def wait(self, seconds: float | None) -> Events:
        poll, clock = self._poll, time.perf_counter
        events = poll(0)
        if events or seconds == 0:
            return events
        start = now = clock()
        if self._resting:
            self._resting -= 1
        elif self._expect_soon:
            while not events and now - start < self.SPIN:
                os.sched_yield()
                events = poll(0)
                before, now = now, clock()
                if now - before > self.PREEMPTED:
                    self._rest = min(8 * self._rest, 1024) if self._wins < 60 else 1
                    self._resting, self._wins = self._rest, 0
                    break
            self._wins += 1
        if not events:
            events = poll(None if seconds is None else seconds * 1000)
            self._expect_soon = clock() - start < self.SPIN
        return events
