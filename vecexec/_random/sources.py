"""Finding out which generators some code draws from, and calling it with those seeded.

A `Walk` (`_code/walk.py`) lists the objects that the code names, and `sources_of` reads the
generators off that list. `streams.py` does the swapping.
"""

from __future__ import annotations

import importlib.util
import random
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from vecexec._code.packages import package_of
from vecexec._code.walk import Walk
from vecexec._random import seeding
from vecexec._random.streams import Source, Streams, process_wide
from vecexec._util import generators, gym_compat
from vecexec._util.heartbeat import in_worker

# Code counts as drawing from a process-wide generator if it names one of these objects, or a method
# of one. Naming `np.random.default_rng` or the class `random.Random` does not count.
_OF_NUMPY = [vars(np.random)[name] for name in ("seed", "sample", "ranf", "set_bit_generator")]
_SIGNS = {id(each): Source.NUMPY for each in (np.random, *_OF_NUMPY, *process_wide(Source.NUMPY))}
_SIGNS |= {id(each): Source.RANDOM for each in (random, *process_wide(Source.RANDOM))}


def counts_as_all(cls: type) -> None:
    """Register a class, so that code which names it counts as drawing from every source."""
    _SIGNS[id(cls)] = Source.ALL


def sources_of(walk: Walk) -> Source:
    sources = Source.SPACES if "sample" in walk.words else Source.NOTHING
    for key in _SIGNS.keys() & walk.reached.keys():
        sources |= _SIGNS[key]
    if any(f"{module}.".startswith("scipy.stats.") for module in walk.modules):
        sources |= Source.NUMPY
    if "torch" in map(package_of, walk.modules) and importlib.util.find_spec("torch"):
        importlib.import_module("torch")  # seeding it in the call that imports it is too late
        sources |= Source.TORCH
    return sources


def space_generators(values: Iterable[Any]) -> Iterator[Any]:
    """Yield the generators of the spaces among `values`, and of the spaces nested in those."""
    for space in filter(gym_compat.is_space, values):
        if generators.is_private(generator := getattr(space, "np_random", None)):
            yield generator
        for part in list(vars(space).values()):
            parts = part.values() if isinstance(part, dict) else part
            yield from space_generators(parts if isinstance(part, dict | tuple | list) else [part])


def _env_generators(env: Any) -> Iterator[Any]:
    first = getattr(env, "np_random", None)  # Gymnasium creates it on first access
    return filter(generators.is_private, [first, *gym_compat.attribute_values(env)])


class Seeded:
    """Wraps a function that draws tasks or reset options. Call it as `seeded(key, *args)`.

    The function may draw from the process-wide generators, from spaces, or from an env's
    generators. All those draws follow from `key`, and the generators are restored afterwards.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        walk = Walk(function)
        self._function = function
        self._streams = Streams(sources_of(walk))
        self._envs = [value for value in walk.values() if gym_compat.is_env(type(value))]
        samples = Source.SPACES in self._streams.sources
        self._spaces = list(filter(gym_compat.is_space, walk.values())) if samples else []
        # If this is False, the function can only draw from generators that `key` does not seed.
        self.has_generators = bool(self._streams.sources) or "np_random" in walk.words

    def __call__(self, key: int, *args: Any) -> Any:
        own = [generator for env in self._envs for generator in _env_generators(env)]
        own += space_generators(self._spaces)
        return self._streams.call_seeded(key, distinct(own), self._function, *args)


def distinct(values: Iterable[Any]) -> list[Any]:
    return list({id(value): value for value in values}.values())


# Every worker starts with the same copies of the user's generators. The functions below reseed
# those, so that workers do not all draw the same numbers.

_worker_key = 0


def seed_worker(key: int) -> None:
    """Seed a worker's process-wide generators, for draws that `sources_of` has not detected."""
    global _worker_key
    if in_worker():
        _worker_key = key
        for index, generator in enumerate(process_wide(Source.ALL)):
            generators.seed(generator, seeding.child(key, index))


def diverge(values: Iterable[Any]) -> None:
    """In a worker, reseed the generators among `values`, so that they differ between workers."""
    for generator in filter(generators.is_private, values) if _worker_key else ():
        generators.seed(generator, seeding.child(_worker_key, generators.checksum(generator)))
