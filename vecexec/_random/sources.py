"""Finding what code draws from, and calling it so that its draws follow from a key."""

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

# Code draws from a process-wide generator if it names one of these, or a method of one. To name
# `np.random.default_rng` or the class `random.Random` is not enough.
_OF_NUMPY = [vars(np.random)[name] for name in ("seed", "sample", "ranf", "set_bit_generator")]
_SIGNS = {id(each): Source.NUMPY for each in (np.random, *_OF_NUMPY, *process_wide(Source.NUMPY))}
_SIGNS |= {id(each): Source.RANDOM for each in (random, *process_wide(Source.RANDOM))}


def counts_as_all(cls: type) -> None:
    """Code that names this class gets every stream."""
    _SIGNS[id(cls)] = Source.ALL


def sources_of(walk: Walk) -> Source:
    sources = Source.SPACES if "sample" in walk.words else Source.NOTHING
    for key in _SIGNS.keys() & walk.reached.keys():
        sources |= _SIGNS[key]
    if any(f"{module}.".startswith("scipy.stats.") for module in walk.modules):
        sources |= Source.NUMPY
    if "torch" in map(package_of, walk.modules) and importlib.util.find_spec("torch"):
        importlib.import_module("torch")  # in the call that draws, it would be too late to seed it
        sources |= Source.TORCH
    return sources


def space_generators(values: Iterable[Any]) -> Iterator[Any]:
    """Those of the spaces among `values`, and of their parts."""
    for space in filter(gym_compat.is_space, values):
        if generators.is_private(generator := getattr(space, "np_random", None)):
            yield generator
        for part in list(vars(space).values()):
            parts = part.values() if isinstance(part, dict) else part
            yield from space_generators(parts if isinstance(part, dict | tuple | list) else [part])


def _env_generators(env: Any) -> Iterator[Any]:
    first = getattr(env, "np_random", None)  # Gymnasium makes it on first use
    return filter(generators.is_private, [first, *gym_compat.attribute_values(env)])


class Seeded:
    """A function that draws tasks or reset options. `seeded(key, *args)` calls it.

    Its draws from the process-wide generators, from spaces and from the generators of an env follow
    from `key`. Afterwards, all of those are as they were.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        walk = Walk(function)
        self._function = function
        self._streams = Streams(sources_of(walk))
        self._envs = [value for value in walk.values() if gym_compat.is_env(type(value))]
        samples = Source.SPACES in self._streams.sources
        self._spaces = list(filter(gym_compat.is_space, walk.values())) if samples else []
        # Otherwise it can only draw from generators that it makes.
        self.has_generators = bool(self._streams.sources) or "np_random" in walk.words

    def __call__(self, key: int, *args: Any) -> Any:
        own = [generator for env in self._envs for generator in _env_generators(env)]
        own += space_generators(self._spaces)
        return self._streams.call_seeded(key, distinct(own), self._function, *args)


def distinct(values: Iterable[Any]) -> list[Any]:
    return list({id(value): value for value in values}.values())


# A worker's copies of the user's generators start alike in every worker.

_worker_key = 0


def seed_worker(key: int) -> None:
    """In a worker, seed the process-wide generators, for draws that we know nothing of."""
    global _worker_key
    if in_worker():
        _worker_key = key
        for index, generator in enumerate(process_wide(Source.ALL)):
            generators.seed(generator, seeding.child(key, index))


def diverge(values: Iterable[Any]) -> None:
    """In a worker, keep the generators among `values` from repeating those of other workers."""
    for generator in filter(generators.is_private, values) if _worker_key else ():
        generators.seed(generator, seeding.child(_worker_key, generators.checksum(generator)))
