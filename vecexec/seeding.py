"""Where every seed and every random number of the library comes from.

A *key* is a 64-bit hash that names a stream. Saved samplers resume through these functions, so
their results must never change.
"""

from __future__ import annotations

import math
import random
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vecexec import checks

# Branches of a root seed.
ENVS, CALLS, FIXED_CALLS, PROCESSES, CONSTRUCTORS, DOMAINS = range(6)

_MASK = 2**64 - 1
_GAMMA, _MIX1, _MIX2 = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB  # SplitMix64
_U = np.uint64

_random: Any = np.random
install: Callable[[Any], None] = _random.set_bit_generator
installed: Callable[[], Any] = _random.get_bit_generator

_seeded_modules: set[str] = set()


def root(seed: object) -> int:
    """Check a constructor's `seed`. None stands for fresh entropy."""
    if seed is None:
        return random.SystemRandom().getrandbits(128)
    return checks.integer("seed", seed, 0)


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


def reseed_global(seed: int) -> None:
    """Seed the installed `np.random` stream, apart from any that the env makes from `seed`."""
    np.random.seed(env_seed(child(seed, 0)))


def drop_cached_gaussian() -> None:
    """Swapping streams for envs in the caller does this, so every other back end must too."""
    install(installed())


def seed_process(key: int) -> None:
    """Seed a worker's `random`, `np.random` and, once it is imported, torch. Once each."""
    for name, seeder in (("random", "seed"), ("numpy.random", "seed"), ("torch", "manual_seed")):
        if name in sys.modules and name not in _seeded_modules:
            _seeded_modules.add(name)
            getattr(sys.modules[name], seeder)(env_seed(child(key, len(name))))


def _bits(keys: NDArray[Any], steps: NDArray[Any], draw: int, size: int) -> NDArray[np.uint64]:
    """`(rows, size)` hashes of (key, step, draw, column): no row depends on another."""
    columns = np.arange(child(draw, 0) >> 1, (child(draw, 0) >> 1) + size, dtype=_U)
    x: NDArray[np.uint64] = ((steps.astype(_U) << _U(32))[:, None] + columns) * _U(_GAMMA)
    x += keys[:, None]
    for shift, factor in ((30, _MIX1), (27, _MIX2)):
        x ^= x >> _U(shift)
        x *= _U(factor)
    x ^= x >> _U(31)
    return x


def uniform(
    keys: NDArray[Any], steps: NDArray[Any], draw: int, shape: tuple[int, ...]
) -> NDArray[np.float64]:
    bits = _bits(keys, steps, draw, math.prod(shape))
    return ((bits >> _U(11)) * 2.0**-53).reshape(len(keys), *shape)


def normal(
    keys: NDArray[Any], steps: NDArray[Any], draw: int, shape: tuple[int, ...]
) -> NDArray[np.float64]:
    """Box-Muller on the two halves of each hash."""
    bits = _bits(keys, steps, draw, math.prod(shape))
    radius = np.sqrt(-2.0 * np.log(((bits >> _U(32)) + 0.5) * 2.0**-32))
    angle = bits.astype(np.uint32) * (2.0 * math.pi * 2.0**-32)
    values: NDArray[np.float64] = radius * np.cos(angle)
    return values.reshape(len(keys), *shape)
