"""Shared memory without a name, so that nothing is left behind, however a process ends."""

from __future__ import annotations

import contextlib
import io
import mmap
import os
import sys
import tempfile

from vecexec._os.handlers import undisturbed
from vecexec._os.posix.pipes import reserve_standard_streams

assert sys.platform != "win32"


class Region:
    """A part of an `Arena`, mapped as `buffer`.

    It can be pickled for a worker, because the worker inherits the arena under the same descriptor.
    """

    def __init__(self, descriptor: int, offset: int, size: int) -> None:
        self._place = descriptor, offset, size
        reserve_standard_streams()  # `mmap` opens a descriptor of its own
        self.buffer = mmap.mmap(descriptor, size, offset=offset)

    def __reduce__(self) -> tuple[type[Region], tuple[int, int, int]]:
        return Region, self._place

    def release(self) -> None:
        """Return this region's pages to the system, while the arena stays open."""
        with contextlib.suppress(AttributeError, OSError):
            self.buffer.madvise(mmap.MADV_REMOVE)


def _nameless_file() -> io.FileIO:
    reserve_standard_streams()
    try:
        return io.FileIO(os.memfd_create("vecexec"), "r+")
    except (AttributeError, OSError):
        return tempfile.TemporaryFile(buffering=0)


class Arena:
    """A sparse file that workers inherit, and from which regions are allocated.

    No offset is used twice, so a worker that still writes to a released region harms no other.
    """

    def __init__(self) -> None:
        self._file = undisturbed(_nameless_file)  # Ctrl-C could otherwise leak the descriptor
        self.size = 0

    @property
    def descriptor(self) -> int:
        return self._file.fileno()

    def allocate(self, size: int) -> Region:
        offset = self.size
        self.size += size + -size % mmap.ALLOCATIONGRANULARITY
        os.ftruncate(self.descriptor, self.size)
        return Region(self.descriptor, offset, size)

    def close(self) -> None:
        self._file.close()
