"""The low-level parts of `Channel` and `Poller` on POSIX, where a channel's ends are pipes."""

from __future__ import annotations

import io
import itertools
import os
import select
import sys
from collections.abc import Callable, Iterator

assert sys.platform != "win32"

End = io.FileIO
ATOMIC = select.PIPE_BUF  # a write of up to this many bytes is never split
READABLE, WRITABLE = select.POLLIN, select.POLLOUT

Poll = select.poll
give_way = os.sched_yield


def chunks(end: End, size: int) -> Iterator[bytes]:
    """Return an iterator whose `next` reads from the pipe without running any bytecode.

    Each read asks `end` for its descriptor, so it never uses one that was closed and reused.
    """
    return map(os.read, map(End.fileno, itertools.repeat(end)), itertools.repeat(size))


def writer(end: End) -> Callable[[bytes | memoryview], int | None]:
    return end.write


def is_closed(end: End) -> bool:
    return end.closed


def reserve_standard_streams() -> None:
    """Open the null device in place of stdin, stdout or stderr if one of them is closed.

    Otherwise our next pipe or shared memory would get that descriptor, and `print` would write to
    it.
    """
    for descriptor in range(3):
        try:
            os.fstat(descriptor)
        except OSError:
            os.set_inheritable(os.open(os.devnull, os.O_RDWR), True)  # gets the lowest free number
