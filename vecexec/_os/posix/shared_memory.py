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
    """Part of an arena. Pickled for a worker, which has the arena under the same descriptor."""

    def __init__(self, descriptor: int, offset: int, size: int) -> None:
        self._place = descriptor, offset, size
        reserve_standard_streams()  # as `mmap` takes a descriptor of its own
        self.buffer = mmap.mmap(descriptor, size, offset=offset)

    def __reduce__(self) -> tuple[type[Region], tuple[int, int, int]]:
        return Region, self._place

    def release(self) -> None:
        """Give the pages back while the arena lives on."""
        with contextlib.suppress(AttributeError, OSError):
            self.buffer.madvise(mmap.MADV_REMOVE)


def _nameless_file() -> io.FileIO:
    reserve_standard_streams()
    try:
        return io.FileIO(os.memfd_create("vecexec"), "r+")
    except (AttributeError, OSError):
        return tempfile.TemporaryFile(buffering=0)


class Arena:
    """A sparse file that workers inherit. No offset is used twice, so late writes harm nobody."""

    def __init__(self) -> None:
        self._file = undisturbed(_nameless_file)  # or Ctrl-C could strand a bare descriptor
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
