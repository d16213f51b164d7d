"""How a busy worker shows that it advances, and learns that its work is no longer wanted."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator

BEATS, CANCELLED, STARTING, CLOSING = range(4)
EVERYTHING = -2  # in place of the number of a request
EXITING = -1  # in place of the number of an env
SIZE = 64  # bytes per worker: a cache line


def private_cells() -> memoryview:
    return memoryview(bytearray(SIZE)).cast("q")


class Heartbeat:
    """Cells that the caller can reach while this process is busy.

    None of them guards data, so they need no memory ordering.

    - `BEATS` changes with each env or policy call.
    - `CANCELLED` is the number of a request whose result nobody wants. The caller writes it.
    - `STARTING` is 1 while envs are built or something is unpickled, which may import.
    - `CLOSING` is 1 more than the index of the env that is closing.
    """

    def __init__(self) -> None:
        self.cells = private_cells()
        self.ticks = itertools.count(1)
        self.request = -1  # the number of the one that is being served

    def beat(self) -> None:
        self.cells[BEATS] = next(self.ticks)

    def cancelled(self) -> bool:
        cancelled = self.cells[CANCELLED]
        return cancelled == self.request or cancelled == EVERYTHING

    @contextlib.contextmanager
    def marked(self, cell: int, value: int = 1) -> Iterator[None]:
        """Around work that has a time limit of its own: STARTING or CLOSING."""
        outer, self.cells[cell] = self.cells[cell], value
        try:
            self.beat()
            yield
        finally:
            self.beat()
            self.cells[cell] = outer


HEARTBEAT = Heartbeat()


def in_worker() -> bool:
    return HEARTBEAT.request >= 0
