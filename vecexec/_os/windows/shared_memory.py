"""Shared memory in the paging file, which goes with the last process that has it open."""

from __future__ import annotations

import mmap
import os
import sys

assert sys.platform == "win32"


class Region:
    """Pickled for a worker, which opens it by its name."""

    def __init__(self, name: str, size: int) -> None:
        self._place = name, size
        self.buffer = mmap.mmap(-1, size, tagname=name)

    def __reduce__(self) -> tuple[type[Region], tuple[str, int]]:
        return Region, self._place

    def release(self) -> None:
        """Its pages go when the last array over them does."""


class Arena:
    def allocate(self, size: int) -> Region:
        return Region(f"vecexec-{os.urandom(16).hex()}", size)

    def close(self) -> None:
        """Each region stands alone."""
