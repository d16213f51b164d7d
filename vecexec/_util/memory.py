"""Allocating large arrays from memory that earlier arrays no longer need.

The operating system must clear each page of a new array. That makes a rollout of stacked frames
take a third longer, and the copy of a transformer's cache three times as long. A training loop
drops one rollout as it gets the next, so the same memory can be used again.
"""

from __future__ import annotations

import collections
import math
import weakref
from typing import Any

import numpy as np

from vecexec._util.trees import Array

LARGE = 1 << 22  # bytes. The C library reuses smaller blocks by itself.


class Recycler:
    """Replaces `np.empty`, and reuses a large array's memory once nothing refers to the array.

    It keeps a few such blocks, and drops them all when none has the size that is asked for.
    """

    def __init__(self) -> None:
        self._spare: collections.deque[Array] = collections.deque(maxlen=16)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        size = math.prod(shape) * dtype.itemsize
        if size < LARGE or dtype.hasobject:
            return np.empty(shape, dtype)
        block = self._take(size)
        # Every view or tensor of the result keeps `lent` alive, and its end frees the block.
        lent = np.frombuffer(block.data, np.uint8)
        weakref.finalize(lent, self._spare.append, block).atexit = False
        return lent.view(dtype).reshape(shape)

    def _take(self, size: int) -> Array:
        for _ in range(len(self._spare)):
            block = self._spare.popleft()
            if len(block) == size:
                return block
            self._spare.append(block)
        self._spare.clear()
        return np.empty(size, np.uint8)
