"""One interface to the random generators of NumPy, Python and torch.

A *process-wide* generator is the one behind a library's functions, such as `np.random.uniform`. Any
other generator is *private*.
"""

from __future__ import annotations

import pickle
import random
import sys
import zlib
from typing import Any

import numpy as np

_KINDS = (np.random.Generator, np.random.RandomState, np.random.BitGenerator, random.Random)


def is_generator(value: Any) -> bool:
    """Return whether `value` is a random generator with a state, which `SystemRandom` lacks."""
    kind = type(value)
    is_torchs = kind.__name__ == "Generator" and kind.__module__.startswith("torch")
    return is_torchs or (issubclass(kind, _KINDS) and not issubclass(kind, random.SystemRandom))


def process_wide(name: str) -> Any:
    """Return the process-wide generator with this name.

    The name is "random", "np.random", "bit generator" (of `np.random`), "torch", or a GPU's index.
    """
    if name == "random":
        return random.random.__self__  # type: ignore[attr-defined]
    if name == "np.random":
        return np.random.random.__self__  # type: ignore[attr-defined]
    if name == "bit generator":
        return np.random.get_bit_generator()  # type: ignore[attr-defined]
    import torch

    if name == "torch":
        return torch.default_generator
    torch.cuda.init()
    return torch.cuda.default_generators[int(name)]


def process_wide_name(generator: Any) -> str | None:
    """Return the name of a process-wide generator, or None for a private one."""
    names = ["np.random", "random", "bit generator"]
    if not isinstance(generator, _KINDS):  # it is a generator of torch
        devices = sys.modules["torch"].cuda.default_generators
        names = ["torch", *map(str, range(len(devices)))]
    return next((name for name in names if process_wide(name) is generator), None)


def is_private(value: Any) -> bool:
    """Return whether `value` is a generator, but not a process-wide one."""
    return is_generator(value) and process_wide_name(value) is None


def _inner(generator: Any) -> Any:
    return generator.bit_generator if isinstance(generator, np.random.Generator) else generator


def get_state(generator: Any) -> Any:
    if isinstance(generator := _inner(generator), np.random.BitGenerator):
        return generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator := _inner(generator), np.random.BitGenerator):
        generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


def seed(generator: Any, key: int) -> None:
    """Seed a generator in place, so that everything that refers to it sees the new state."""
    if isinstance(generator := _inner(generator), np.random.BitGenerator):
        generator.state = type(generator)(key).state
    elif isinstance(generator, np.random.RandomState):
        kind = getattr(np.random, generator.get_state(legacy=False)["bit_generator"])
        generator.set_state(np.random.RandomState(kind(key)).get_state(legacy=False))
    elif isinstance(generator, random.Random):
        generator.seed(key)
    else:
        generator.manual_seed(key)


def checksum(*generators: Any) -> int:
    """Return a checksum of the generators' states, which changes when one of them is drawn from."""
    pieces = (piece for each in generators for piece in _flatten(get_state(each)))
    return zlib.crc32(b"".join(pieces))


def _flatten(state: Any) -> list[bytes]:
    if isinstance(state, dict):
        return [piece for value in state.values() for piece in _flatten(value)]
    return [np.asarray(state).tobytes() if hasattr(state, "shape") else pickle.dumps(state, 5)]
