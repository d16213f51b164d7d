"""How a busy worker shows that it makes progress, and learns that its work is no longer wanted.

Each worker has a few integers, its *cells*, which the caller can read and write at any time.
`_workers/worker.py` watches them to enforce the time limits.
"""

from __future__ import annotations

import contextlib
import itertools
import threading
from collections.abc import Iterator

BEATS, CANCELLED, STARTING, CLOSING = range(4)
EVERYTHING = -2  # in the cell CANCELLED: all requests are cancelled
EXITING = -1  # in the cell CLOSING: all envs are closed, and the process is exiting
SIZE = 64  # bytes per worker: a cache line


def private_cells() -> memoryview:
    return memoryview(bytearray(SIZE)).cast("q")


class Heartbeat(threading.local):
    """This worker's view of its cells.

    All threads of a process share the class's `cells`, except that each thread of a `ThreadPool`
    has its own. No cell guards other data, so the cells need no memory ordering.

    - `BEATS` changes with each call of an env or a policy.
    - `CANCELLED` is the number of a request whose result nobody wants. The caller writes it.
    - `STARTING` is 1 while envs are being built or something is being unpickled, which may import.
    - `CLOSING` is 1 more than the index of the env that is closing, and 0 if none is.
    """

    cells = private_cells()
    ticks = itertools.count(1)
    request = -1  # the number of the request that this thread is serving
    is_of_process = False  # whether this process is a worker
    is_of_thread = False  # whether this thread is a worker of a `ThreadPool`

    def beat(self) -> None:
        self.cells[BEATS] = next(self.ticks)

    def cancelled(self) -> bool:
        cancelled = self.cells[CANCELLED]
        return cancelled == self.request or cancelled == EVERYTHING

    @contextlib.contextmanager
    def marked(self, cell: int, value: int = 1) -> Iterator[None]:
        """Set the cell STARTING or CLOSING during work that has its own time limit."""
        outer, self.cells[cell] = self.cells[cell], value
        try:
            self.beat()
            yield
        finally:
            self.beat()
            self.cells[cell] = outer


HEARTBEAT = Heartbeat()


def in_worker() -> bool:
    """Return whether this is a worker process. A thread of a `ThreadPool` does not count."""
    return Heartbeat.is_of_process
