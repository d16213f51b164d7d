"""Shared memory in the paging file. Windows frees it when the last process closes it."""

from __future__ import annotations

import mmap
import os
import sys

assert sys.platform == "win32"


class Region:
    """A block of shared memory. It is pickled as its name, by which a worker opens it."""

    def __init__(self, name: str, size: int) -> None:
        self._place = name, size
        self.buffer = mmap.mmap(-1, size, tagname=name)

    def __reduce__(self) -> tuple[type[Region], tuple[str, int]]:
        return Region, self._place

    def release(self) -> None:
        """Do nothing. The pages are freed with the last array that uses them."""


class Arena:
    def allocate(self, size: int) -> Region:
        return Region(f"vecexec-{os.urandom(16).hex()}", size)

    def close(self) -> None:
        """Do nothing. On Windows, regions share no file that would need closing."""
