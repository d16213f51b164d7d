"""The random generators of NumPy, Python and torch, treated alike."""

from __future__ import annotations

import collections
import gc
import pickle
import random
import sys
import types
import zlib
from typing import Any

import numpy as np

from vecexec import _os
from vecexec._random import seeding

_KINDS = (np.random.Generator, np.random.RandomState, np.random.BitGenerator, random.Random)
_CODE = (type, types.ModuleType, types.FunctionType)
_MOST_HELD = 10_000  # objects that `held_by` looks at

# Every step saves, replaces and restores the state of `random`. Its methods take 13 µs for that,
# and a copy of its memory, which holds nothing but numbers, takes 0.3.
RANDOM: Any = random.random.__self__  # type: ignore[attr-defined]
RANDOM_FIELDS = _os.fields_of(RANDOM, type(RANDOM).__mro__[1])

_worker_key = 0


class Stateless:
    """Marks a generator that only passes draws on to another."""


def is_torch_generator(value: Any) -> bool:
    kind = type(value)
    return kind.__name__ == "Generator" and kind.__module__.startswith("torch")


def is_generator(value: Any) -> bool:
    """Of those that have a state."""
    if issubclass(type(value), _KINDS):
        return not issubclass(type(value), random.SystemRandom | Stateless)
    return is_torch_generator(value)


def process_wide(name: str) -> Any:
    """The generator behind a library's functions, such as `np.random.uniform`."""
    if name == "random":
        return RANDOM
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
    """The reverse of `process_wide`. None for any other generator."""
    names = ["np.random", "random", "bit generator"]
    if is_torch_generator(generator):
        devices = sys.modules["torch"].cuda.default_generators
        names = ["torch", *map(str, range(len(devices)))]
    return next((name for name in names if process_wide(name) is generator), None)


def get_state(generator: Any) -> Any:
    if generator is RANDOM:
        return RANDOM_FIELDS.tobytes(), generator.gauss_next
    if not isinstance(generator, _KINDS):  # torch's
        return generator.get_state()
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.BitGenerator):
        return generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.getstate()


def set_state(generator: Any, state: Any) -> None:
    if generator is RANDOM:
        RANDOM_FIELDS[:], generator.gauss_next = state
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, np.random.BitGenerator):
        generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


def seed(generator: Any, key: int) -> None:
    """In place, so that it holds for everything that refers to the generator."""
    if isinstance(generator, np.random.Generator):
        generator = generator.bit_generator
    if isinstance(generator, np.random.BitGenerator):
        generator.state = type(generator)(key).state
    elif isinstance(generator, np.random.RandomState):
        kind = getattr(np.random, generator.get_state(legacy=False)["bit_generator"])
        generator.set_state(np.random.RandomState(kind(key)).get_state(legacy=False))
    elif isinstance(generator, random.Random):
        generator.seed(key)
    else:
        generator.manual_seed(key)


def checksum(generator: Any) -> int:
    """Of its state."""
    return zlib.crc32(b"".join(_flatten(get_state(generator))))


def is_same(state: Any, other: Any) -> bool:
    return _flatten(state) == _flatten(other)


def _flatten(state: Any) -> list[bytes]:
    if isinstance(state, dict):
        return [piece for value in state.values() for piece in _flatten(value)]
    return [np.asarray(state).tobytes() if hasattr(state, "shape") else pickle.dumps(state, 5)]


def seed_worker(key: int) -> None:
    """For the draws that we do not catch, and for `diverge`."""
    global _worker_key
    _worker_key = key
    for index, generator in enumerate(shared()):
        seed(generator, seeding.child(key, index))


def diverge(generator: Any) -> None:
    """Keep a worker's copy of a generator from repeating those of other workers."""
    if _worker_key:
        seed(generator, seeding.child(_worker_key, checksum(generator)))


def shared() -> list[Any]:
    """Those of the whole process, but for NumPy's."""
    found = [RANDOM]
    if torch := sys.modules.get("torch"):
        found += [torch.default_generator, *torch.cuda.default_generators]
    return found


def held_by(env: Any) -> list[Any]:
    """Those among an object's attributes, theirs and so on, but for the process-wide ones."""
    queue, seen, found = collections.deque([env]), {id(env)}, []
    while queue:
        value = queue.popleft()
        if is_generator(value):
            found += [] if process_wide_name(value) else [value]
        elif len(seen) < _MOST_HELD and not issubclass(type(value), _CODE):
            parts = {id(part): part for part in gc.get_referents(value)[:_MOST_HELD]}
            queue += [part for key, part in parts.items() if key not in seen]
            seen.update(parts)
    return found
