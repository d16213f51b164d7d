"""Copying an env that the user has passed as an instance, so that each row gets its own."""

from __future__ import annotations

import copy
import random
from typing import Any

import gymnasium
import numpy as np

from vecexec._engine.spaces import Refusal
from vecexec._globals import mirror
from vecexec._util import generators, gym_compat, pickling, trees
from vecexec._util.digest import Scan

ADVICE = "Pass a factory instead, as in `lambda: MyEnv(...)`."

Place = tuple[int, str]  # locates an attribute by the depth of its wrapper and its name


def _fresh(kind: Any, bit_generator: Any = None) -> Any:
    """Return a new generator for a clone, seeded from the clone's own `np.random` stream."""
    seed = int.from_bytes(np.random.bytes(16), "little")
    return kind(bit_generator(seed) if bit_generator else seed)


def _reseeded(data: bytes) -> Any:
    """Unpickle and reseed a generator whose constructor we do not know how to call."""
    generator = mirror.load(data)
    generators.seed(generator, int.from_bytes(np.random.bytes(8), "little"))
    return generator


class _Pickler(pickling.Pickler):
    """Pickles an env so that each copy gets freshly seeded generators."""

    def reducer_override(self, value: Any) -> Any:
        if issubclass(type(value), gymnasium.Space) and vars(value).get("_np_random"):
            unseeded = copy.copy(value)
            vars(unseeded)["_np_random"] = None
            return unseeded.__reduce_ex__(4)
        if not generators.is_private(value):
            return super().reducer_override(value)
        if isinstance(value, np.random.Generator):
            return _fresh, (type(value), type(value.bit_generator))
        if isinstance(value, np.random.RandomState):
            return _fresh, (type(value), np.random.MT19937)
        if type(value) is random.Random:
            return _fresh, (random.Random,)
        return _reseeded, (pickling.dumps(value),)


def attributes(env: Any) -> dict[Place, Any]:
    return {
        (depth, name): value
        for depth, layer in enumerate(gym_compat.layers(env))
        for name, value in getattr(layer, "__dict__", {}).items()
        # Random streams are meant to differ, and `gymnasium.make` adds the spec afterwards.
        if not name.startswith("_np_random") and name not in ("np_random", "spec", "_cached_spec")
    }


def fingerprint(value: Any) -> str:
    return Scan(value, objects=False).digest


def _is_data(value: Any) -> bool:
    """Return whether `value` is safe to copy. Bare integers and strings may be handles or paths."""
    leaves = trees.leaves(value)
    is_plain = all(trees.is_numeric(leaf) or type(leaf) is str for leaf in leaves)
    return (
        is_plain and value is not None and not (leaves and {int, str}.issuperset(map(type, leaves)))
    )


def _may_lose(layer: Any) -> bool:
    """Return whether the layer's class customizes pickling, and so may drop attributes."""
    ways = ("__getstate__", "__setstate__", "__reduce__", "__reduce_ex__")
    return any(way in vars(base) for base in type(layer).__mro__[:-1] for way in ways)


class Cloner:
    """A factory that returns copies of `env` as it is now, each with its own random streams.

    Many envs, such as MuJoCo's, pickle only their constructor's arguments. We then copy the
    instance's plain data into the clone, and refuse the clone if it still differs.
    """

    def __init__(self, env: Any) -> None:
        try:
            self._data = _Pickler.dumps(env)
        except Exception as error:
            raise TypeError(
                f"env is an instance, which must be picklable to be cloned, but pickling it "
                f"raised {type(error).__name__}: {error}. {ADVICE}"
            ) from error
        layers = list(gym_compat.layers(env))
        found = {at: value for at, value in attributes(env).items() if _may_lose(layers[at[0]])}
        self._fingerprints = {place: fingerprint(value) for place, value in found.items()}
        self._attributes = pickling.dumps({at: found[at] for at in found if _is_data(found[at])})
        scan = Scan(env, contents=False)
        self.code = scan.code  # the pickle hides the env's code from a `Walk`, so it is listed here
        self.has_generators = bool(scan.generators)

    def __call__(self) -> Any:
        clone = mirror.load(self._data)
        if self._fingerprints:
            self._put_back(clone)
        return clone

    def _put_back(self, clone: Any) -> None:
        found, layers = attributes(clone), list(gym_compat.layers(clone))
        lost = [
            place
            for place, original in self._fingerprints.items()
            if place not in found or fingerprint(found[place]) != original
        ]
        data = mirror.load(self._attributes) if lost else {}
        if names := [name for depth, name in lost if (depth, name) not in data]:
            getattr(clone, "close", int)()
            raise Refusal(
                f"is a clone of your instance, but differs from it in {', '.join(names)}, as its "
                f"class does not pickle all of its state. {ADVICE}"
            )
        for depth, name in lost:
            old, new = found.get((depth, name), np.empty(0)), data[depth, name]
            is_view = type(old) is np.ndarray and old.base is not None and old.flags.writeable
            if is_view and old.shape == np.shape(new):  # it may be a view of the simulator's memory
                old[...] = new
            else:
                setattr(layers[depth], name, new)
