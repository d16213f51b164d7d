"""Where every seed and every random number of the library comes from.

A *key* is a 64-bit hash that names a stream. Saved samplers resume through these functions, so
their results must never change.
"""

from __future__ import annotations

import copy
import functools
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

# Branches of a root seed.
ENVS, CALLS, FIXED_CALLS, PROCESSES, CONSTRUCTORS, DOMAINS = range(6)
TRIALS, TASKS, TASK_VALUES = 7, 8, 9
# Children of a key that are not those of envs or episodes, which count up from 0.
NEXT_TASK, TASK_DRAWS, TASK_HOOKS, POLICIES, SPACES, OPTIONS = -1, -3, -4, -5, -6, -7

_MASK = 2**64 - 1
_GAMMA, _MIX1, _MIX2 = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB  # SplitMix64
_U = np.uint64
# The same as arrays without dimensions, which NumPy need not convert at each use.
_GAMMA_U, _11, _31, _32 = (np.array(number, _U) for number in (_GAMMA, 11, 31, 32))
_PER_STEP = np.array((_GAMMA << 32) & _MASK, _U)
_27, _30, _MIX1_U, _MIX2_U = (np.array(number, _U) for number in (27, 30, _MIX1, _MIX2))


def take_root(generator: Any = np.random) -> int:
    """What `seed=None` stands for: the next numbers of `np.random`."""
    return int.from_bytes(generator.bytes(16), "little")


def peek_root() -> int:
    """What `take_root` would give now. `np.random` stays where it is."""
    twin = copy.copy(np.random.get_bit_generator())  # type: ignore[attr-defined]
    return take_root(np.random.RandomState(twin))


def branch(root: int, *path: int) -> int:
    return int(np.random.SeedSequence(root, spawn_key=path).generate_state(1, _U)[0])


def child(key: int, index: int) -> int:
    """The key of `key`'s `index`-th substream."""
    x = (key + (index + 1) * _GAMMA) & _MASK
    x = ((x ^ x >> 30) * _MIX1) & _MASK
    x = ((x ^ x >> 27) * _MIX2) & _MASK
    return x ^ x >> 31


def env_seed(key: int) -> int:
    """32 bits, because many envs hand their seed to `RandomState`."""
    return key >> 32


def children(keys: NDArray[np.uint64], indices: NDArray[np.int64]) -> NDArray[np.uint64]:
    """`child` for arrays, which may broadcast."""
    x: NDArray[np.uint64] = indices.astype(np.int64, copy=False).view(_U) * _GAMMA_U
    x += _GAMMA_U
    return _mix(x + keys)


def env_seeds(keys: NDArray[np.uint64]) -> NDArray[np.int64]:
    """`env_seed` for arrays."""
    return (keys >> _32).view(np.int64)


def _mix(x: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """In place."""
    shifted = x >> _30
    x ^= shifted
    x *= _MIX1_U
    x ^= np.right_shift(x, _27, shifted)
    x *= _MIX2_U
    x ^= np.right_shift(x, _31, shifted)
    return x


@functools.lru_cache(16)
def _columns(draw: int, size: int, rows: int) -> NDArray[np.uint64]:
    """Written out for so many rows, as NumPy is slow to broadcast short ones."""
    first = child(draw, 0) >> 1
    return np.tile(np.arange(first, first + size, dtype=_U) * _GAMMA_U, rows)


def _bits(keys: NDArray[Any], steps: NDArray[Any], draw: int, size: int) -> NDArray[np.uint64]:
    """`rows * size` hashes of (key, step, draw, column): no row depends on another."""
    rows = steps.astype(_U) * _PER_STEP
    rows += keys
    bits = rows.repeat(size)
    bits += _columns(draw, size, 1 << (len(rows) - 1).bit_length())[: len(bits)]
    return _mix(bits)


def uniform(
    keys: NDArray[Any], steps: NDArray[Any], draw: int, shape: tuple[int, ...]
) -> NDArray[np.float64]:
    bits = _bits(keys, steps, draw, math.prod(shape))
    bits >>= _11
    values = bits.view(np.int64).astype(np.float64)  # several times quicker than from unsigned ones
    values *= 2.0**-53
    return values.reshape(len(keys), *shape)


def normal(
    keys: NDArray[Any], steps: NDArray[Any], draw: int, shape: tuple[int, ...]
) -> NDArray[np.float64]:
    """Box-Muller on the two halves of each hash."""
    bits = _bits(keys, steps, draw, math.prod(shape))
    radius = np.sqrt(-2.0 * np.log(((bits >> _32).view(np.int64) + 0.5) * 2.0**-32))
    angle = bits.astype(np.uint32) * (2.0 * math.pi * 2.0**-32)
    values: NDArray[np.float64] = radius * np.cos(angle)
    return values.reshape(len(keys), *shape)
