"""The random generators of NumPy, Python and torch, treated alike."""

from __future__ import annotations

import contextlib
import pickle
import random
import sys
import zlib
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import numpy as np

from vecexec._random import seeding
from vecexec._random.global_rng import Streams

T = TypeVar("T")

_KINDS = (np.random.Generator, np.random.RandomState, np.random.BitGenerator, random.Random)


def is_torch_generator(value: Any) -> bool:
    kind = type(value)
    return kind.__name__ == "Generator" and kind.__module__.startswith("torch")


def is_generator(value: Any) -> bool:
    """Of those that have a state."""
    if issubclass(type(value), _KINDS):
        return not isinstance(value, random.SystemRandom)
    return is_torch_generator(value)


def process_wide(name: str) -> Any:
    """The generator behind a library's functions, such as `np.random.uniform`."""
    functions: dict[str, Any] = {"np.random": np.random.random, "random": random.random}
    if name in functions:
        return functions[name].__self__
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
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.BitGenerator):
        return generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    if isinstance(generator, random.Random):
        return generator.getstate()
    return generator.get_state().numpy()


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, np.random.BitGenerator):
        generator.state = state
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(sys.modules["torch"].from_numpy(state))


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


def _flatten(state: Any) -> list[bytes]:
    if isinstance(state, dict):
        return [piece for value in state.values() for piece in _flatten(value)]
    return [state.tobytes() if isinstance(state, np.ndarray) else pickle.dumps(state, 5)]


def branch(generator: Any, key: int) -> int:
    """A key for a copy of a generator, which follows from its state and `key`."""
    return seeding.child(key, checksum(generator))


def shared() -> list[Any]:
    """Those of the whole process, but for NumPy's."""
    found = [process_wide("random")]
    if torch := sys.modules.get("torch"):
        found += [torch.default_generator, *torch.cuda.default_generators]
    return found


class Seeded:
    """Runs users' code with seeded generators, and afterwards restores those."""

    def __init__(self) -> None:
        self._streams = Streams()
        self._streams.add(0)

    def run(self, function: Callable[[], T], key: int, others: Iterable[tuple[Any, int]]) -> T:
        """`key` is for `np.random`. `others` are more generators, each with its key."""

        def call() -> T:
            self._streams.reseed(0, key)
            self._streams.install(0)
            return function()

        with contextlib.ExitStack() as stack:
            for generator, its_key in others:
                stack.callback(set_state, generator, get_state(generator))
                seed(generator, its_key)
            return self._streams.lend(call)
