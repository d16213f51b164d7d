"""How a busy worker shows that it advances, and learns that its work is no longer wanted."""

from __future__ import annotations

import contextlib
import itertools
import threading
from collections.abc import Iterator

BEATS, CANCELLED, STARTING, CLOSING = range(4)
EVERYTHING = -2  # in place of the number of a request
EXITING = -1  # in place of the number of an env
SIZE = 64  # bytes per worker: a cache line


def private_cells() -> memoryview:
    return memoryview(bytearray(SIZE)).cast("q")


class Heartbeat(threading.local):
    """Cells that the caller can reach while this process is busy.

    All threads share the cells of the class, but for those of a thread pool, which have their own.
    None of them guards data, so they need no memory ordering.

    - `BEATS` changes with each env or policy call.
    - `CANCELLED` is the number of a request whose result nobody wants. The caller writes it.
    - `STARTING` is 1 while envs are built or something is unpickled, which may import.
    - `CLOSING` is 1 more than the index of the env that is closing.
    """

    cells = private_cells()
    ticks = itertools.count(1)
    request = -1  # the number of the one that this thread is serving
    is_of_process = False  # this is a worker process
    is_of_thread = False  # this thread is a worker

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
    """Whether this whole process is a worker."""
    return Heartbeat.is_of_process
