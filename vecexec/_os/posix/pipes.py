"""The ends of a `Channel` are pipes."""

from __future__ import annotations

import io
import itertools
import os
import select
import sys
from collections.abc import Callable, Iterator

assert sys.platform != "win32"

End = io.FileIO
ATOMIC = select.PIPE_BUF  # so many bytes are written whole or not at all
READABLE, WRITABLE = select.POLLIN, select.POLLOUT

Poll = select.poll
give_way = os.sched_yield


def chunks(end: End, size: int) -> Iterator[bytes]:
    """Each `next` reads, and runs no bytecode. It never reads from a number that was closed."""
    return map(os.read, map(End.fileno, itertools.repeat(end)), itertools.repeat(size))


def writer(end: End) -> Callable[[bytes | memoryview], int | None]:
    return end.write


def is_closed(end: End) -> bool:
    return end.closed


def reserve_standard_streams() -> None:
    """Give the null device to those that are closed.

    Otherwise our next pipe or shared memory would take that number, and `print` would write to it.
    """
    for descriptor in range(3):
        try:
            os.fstat(descriptor)
        except OSError:
            os.set_inheritable(os.open(os.devnull, os.O_RDWR), True)  # it takes the lowest number
