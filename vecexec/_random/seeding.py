"""The functions from which every seed and every random number of the library is derived.

A *key* is a 64-bit hash that identifies a stream of random numbers. The user's seed is the *root*.
`branch` derives a key from it for each purpose, and `child` derives further keys from a key, for
example one for each episode. Checkpoints resume through these functions, so their results must
never change.
"""

from __future__ import annotations

import copy
import functools
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

# The purposes for which `branch` derives a key from the root.
ENVS, CALLS, FIXED_CALLS, PROCESSES, CONSTRUCTORS, DOMAINS = range(6)
TRIALS, TASKS, TASK_VALUES = 7, 8, 9
# Indices for `child`. They are negative, because envs and episodes use the indices from 0 up.
NEXT_TASK, TASK_DRAWS, TASK_HOOKS, POLICIES, SPACES, OPTIONS = -1, -3, -4, -5, -6, -7

_MASK = 2**64 - 1
_GAMMA, _MIX1, _MIX2 = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB  # SplitMix64
_U = np.uint64
# Constants as zero-dimensional arrays, which NumPy need not convert each time they are used.
_GAMMA_U, _11, _31, _32 = (np.array(number, _U) for number in (_GAMMA, 11, 31, 32))
_PER_STEP = np.array((_GAMMA << 32) & _MASK, _U)
_27, _30, _MIX1_U, _MIX2_U = (np.array(number, _U) for number in (27, 30, _MIX1, _MIX2))


def take_root(generator: Any = np.random) -> int:
    """Draw a root seed from `np.random`. This is what `seed=None` stands for."""
    return int.from_bytes(generator.bytes(16), "little")


def peek_root() -> int:
    """Return what `take_root` would return now, without advancing `np.random`."""
    twin = copy.copy(np.random.get_bit_generator())  # type: ignore[attr-defined]
    return take_root(np.random.RandomState(twin))


def branch(root: int, *path: int) -> int:
    return int(np.random.SeedSequence(root, spawn_key=path).generate_state(1, _U)[0])


def child(key: int, index: int) -> int:
    """Return the key of the substream number `index` of `key`."""
    x = (key + (index + 1) * _GAMMA) & _MASK
    x = ((x ^ x >> 30) * _MIX1) & _MASK
    x = ((x ^ x >> 27) * _MIX2) & _MASK
    return x ^ x >> 31


def env_seed(key: int) -> int:
    """Turn a key into a seed for `reset`. It has 32 bits, the most that `RandomState` accepts."""
    return key >> 32


def children(keys: NDArray[np.uint64], indices: NDArray[np.int64]) -> NDArray[np.uint64]:
    """Return `child` for arrays of keys and indices, which may broadcast."""
    x: NDArray[np.uint64] = indices.astype(np.int64, copy=False).view(_U) * _GAMMA_U
    x += _GAMMA_U
    return _mix(x + keys)


def env_seeds(keys: NDArray[np.uint64]) -> NDArray[np.int64]:
    """Return `env_seed` for an array of keys."""
    return (keys >> _32).view(np.int64)


def _mix(x: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Apply SplitMix64's mixing function to `x` in place, and return `x`."""
    shifted = x >> _30
    x ^= shifted
    x *= _MIX1_U
    x ^= np.right_shift(x, _27, shifted)
    x *= _MIX2_U
    x ^= np.right_shift(x, _31, shifted)
    return x


@functools.lru_cache(16)
def _columns(draw: int, size: int, rows: int) -> NDArray[np.uint64]:
    """Return each column's offset, repeated `rows` times. NumPy broadcasts short rows slowly."""
    first = child(draw, 0) >> 1
    return np.tile(np.arange(first, first + size, dtype=_U) * _GAMMA_U, rows)


def _bits(keys: NDArray[Any], steps: NDArray[Any], draw: int, size: int) -> NDArray[np.uint64]:
    """Return `size` hashes for each row, as one flat array.

    Each hash depends only on its row's key and step, on `draw` and on its column. So a row's
    numbers do not depend on the other rows of the batch.
    """
    rows = steps.astype(_U) * _PER_STEP
    rows += keys
    bits = rows.repeat(size)
    bits += _columns(draw, size, 1 << (len(rows) - 1).bit_length())[: len(bits)]
    return _mix(bits)


def uniform(
    keys: NDArray[Any], steps: NDArray[Any], draw: int, shape: tuple[int, ...]
) -> NDArray[np.float64]:
    """Return numbers in [0, 1) of the given shape for each row. See `_bits` for the arguments."""
    bits = _bits(keys, steps, draw, math.prod(shape))
    bits >>= _11
    # Converting from uint64 is several times slower.
    values = bits.view(np.int64).astype(np.float64)
    values *= 2.0**-53
    return values.reshape(len(keys), *shape)


def normal(
    keys: NDArray[Any], steps: NDArray[Any], draw: int, shape: tuple[int, ...]
) -> NDArray[np.float64]:
    """Return standard normal numbers for each row, by Box-Muller on the halves of each hash."""
    bits = _bits(keys, steps, draw, math.prod(shape))
    radius = np.sqrt(-2.0 * np.log(((bits >> _32).view(np.int64) + 0.5) * 2.0**-32))
    angle = bits.astype(np.uint32) * (2.0 * math.pi * 2.0**-32)
    values: NDArray[np.float64] = radius * np.cos(angle)
    return values.reshape(len(keys), *shape)
