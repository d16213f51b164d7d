"""Making envs from an instance."""

from __future__ import annotations

import pickle
import random
import zlib
from typing import Any

import numpy as np

from vecexec._engine import gym_compat
from vecexec._mirror import residence
from vecexec._random import generators
from vecexec._util import pickling
from vecexec._util.trees import IMMUTABLE


def _fresh(kind: Any, bit_generator: Any = None) -> Any:
    """A generator for a clone, seeded from the clone's own `np.random` stream."""
    seed = int.from_bytes(np.random.bytes(16), "little")
    return kind(bit_generator(seed) if bit_generator else seed)


def _reseeded(data: bytes) -> Any:
    """The same for kinds whose constructor takes no seed, or unknown arguments."""
    generator = residence.load(data)
    generators.seed(generator, int.from_bytes(np.random.bytes(8), "little"))
    return generator


class _Pickler(pickling.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if not generators.is_generator(value) or generators.process_wide_name(value):
            return super().reducer_override(value)
        if isinstance(value, np.random.Generator):
            return _fresh, (type(value), type(value.bit_generator))
        if isinstance(value, np.random.RandomState):
            return _fresh, (type(value), np.random.MT19937)
        if type(value) is random.Random:
            return _fresh, (random.Random,)
        return _reseeded, (pickling.dumps(value),)


def _digest(value: Any, depth: int = 0) -> Any:
    """Equal for equal plain data and MuJoCo models. Other objects count by their type."""
    if type(value) in IMMUTABLE:
        return repr(value)
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return zlib.crc32(value.tobytes())
    if isinstance(value, dict | list | tuple) and depth < 4:
        items = value.items() if isinstance(value, dict) else value
        return [_digest(item, depth + 1) for item in items]
    if type(value).__name__ == "MjModel":
        return zlib.crc32(pickle.dumps(value))
    return type(value).__name__


def fingerprint(env: Any) -> dict[str, Any]:
    """A digest of each attribute of each layer, by names such as "PointEnv.goal"."""
    return {
        f"{type(layer).__name__}.{name}": _digest(value)
        for layer in gym_compat.layers(env)
        for name, value in getattr(layer, "__dict__", {}).items()
        # Random streams are meant to differ, and `gymnasium.make` adds the spec afterwards.
        if not name.startswith("_np_random") and name != "spec"
    }


class Cloner:
    """A factory that gives copies of `env` as it is now, each with its own random streams."""

    ADVICE = "Pass a factory instead, as in `lambda: MyEnv(...)`."

    def __init__(self, env: Any) -> None:
        try:
            self._data = _Pickler.dumps(env)
        except Exception as error:
            raise TypeError(
                f"env is an instance, which must be picklable to be cloned, but pickling it "
                f"raised {type(error).__name__}: {error}. {self.ADVICE}"
            ) from error
        self._original = fingerprint(env)

    def __call__(self) -> Any:
        return residence.load(self._data)

    def complaints(self, clone: Any) -> list[str]:
        found = fingerprint(clone)
        lost = [name for name, digest in self._original.items() if found.get(name) != digest]
        if not lost:
            return []
        return [
            f"Clones of the env instance differ from it in {', '.join(lost)}, because its class "
            f"does not pickle all of its state. {self.ADVICE}"
        ]
