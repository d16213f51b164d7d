"""How a busy worker shows that it advances, and learns that its work is no longer wanted."""

from __future__ import annotations

import itertools

BEATS, CANCELLED = 0, 1
SIZE = 64  # bytes per worker: a cache line


class Heartbeat:
    """Two cells that the caller can reach while this process is busy.

    `cells[BEATS]` changes with each env or policy call. `cells[CANCELLED]` is the number of a
    request whose result nobody wants. Neither guards data, so they need no memory ordering.
    """

    def __init__(self) -> None:
        self.cells = memoryview(bytearray(SIZE)).cast("q")
        self.ticks = itertools.count(1)
        self.request = -1  # the number of the one that is being served

    def beat(self) -> None:
        self.cells[BEATS] = next(self.ticks)

    def cancelled(self) -> bool:
        return self.cells[CANCELLED] == self.request


HEARTBEAT = Heartbeat()


def in_worker() -> bool:
    return HEARTBEAT.request >= 0
