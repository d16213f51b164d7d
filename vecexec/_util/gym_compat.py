"""One way to find and call Gymnasium envs, old-gym envs and whatever wraps them."""

from __future__ import annotations

import dataclasses
import functools
import importlib
import inspect
from collections.abc import Iterator
from typing import Any

import gymnasium
from gymnasium import spaces
from gymnasium.envs import registration

_MISSING = object()
# Packages that register their ids when they are imported.
_REGISTRARS = {"ALE/": "ale_py", "MiniGrid-": "minigrid", "BabyAI-": "minigrid"}
_STEPS_THAT_PASS_ENDS_ON = {
    f"{name}.step"
    for name in (
        *("Wrapper", "ObservationWrapper", "ActionWrapper", "RewardWrapper"),
        *("OrderEnforcing", "PassiveEnvChecker", "RecordEpisodeStatistics", "Monitor"),
    )
}


def portable_spec(spec: registration.EnvSpec) -> registration.EnvSpec:
    """Return a spec that works in a worker, which cannot import from the caller's `__main__`."""
    if isinstance(spec.entry_point, str) and spec.entry_point.startswith("__main__:"):
        creator: Any = registration.load_env_creator(spec.entry_point)
        return dataclasses.replace(spec, entry_point=creator)
    return spec


def find_spec(env_id: str) -> registration.EnvSpec:
    module, _, name = env_id.rpartition(":")
    try:
        if not module and name not in gymnasium.registry:
            module = next((m for start, m in _REGISTRARS.items() if name.startswith(start)), "")
        if module:
            importlib.import_module(module)
        namespace, stem, version = registration.parse_env_id(name)
        if version is None:
            version = registration.find_highest_version(namespace, stem)
        return portable_spec(gymnasium.spec(registration.get_env_id(namespace, stem, version)))
    except (gymnasium.error.Error, ImportError) as error:
        raise ValueError(f"env must be a registered id, got {env_id!r}: {error}") from error


def _own(env: Any, name: str, default: Any = None) -> Any:
    """Return an attribute of this layer itself, and not one forwarded from an inner env.

    This avoids `__dict__`, because once that is touched, CPython reads attributes more slowly.
    """
    try:
        return object.__getattribute__(env, name)
    except AttributeError:
        return default


def is_env(value: Any) -> bool:
    return hasattr(value, "step") and hasattr(value, "reset")


def is_space(value: Any) -> bool:
    """Return whether `value` is a space of Gymnasium or of old gym."""
    return "Space" in _class_names(value) and hasattr(value, "sample")


def layers(env: Any) -> Iterator[Any]:
    """Yield the env's *layers*: the env itself and each env that it wraps, outermost first."""
    while hasattr(env, "step"):
        yield env
        env = _own(env, "env", _own(env, "_wrapped_env"))


def attribute_values(env: Any) -> list[Any]:
    """Return the attribute values of all layers, each layer's in the order of their names."""
    each = (getattr(layer, "__dict__", {}) for layer in layers(env))
    return [attributes[name] for attributes in each for name in sorted(attributes)]


def find(env: Any, *names: str) -> tuple[Any, str]:
    """Return the outermost layer that has one of `names`, and that name, or else `(None, "")`.

    A layer that has the attribute itself is preferred to one that forwards it.
    """
    for layer in layers(env):
        for name in names:
            if hasattr(type(layer), name) or _own(layer, name, _MISSING) is not _MISSING:
                return layer, name
    forwarded = ((layer, name) for layer in layers(env) for name in names if hasattr(layer, name))
    return next(forwarded, (None, ""))


def owner(env: Any, name: str) -> Any:
    return find(env, name)[0]


def attribute(env: Any, name: str) -> Any:
    return getattr(_owner_or_env(env, name), name)


def call(env: Any, name: str, args: Any, kwargs: Any) -> Any:
    """Call the env's method `name`, or return the attribute if it is not callable."""
    found = attribute(env, name)
    return found(*args, **kwargs) if callable(found) else found


def accepts(method: Any, *args: Any) -> bool:
    """Return whether the signature of `method` allows a call with `args`."""
    try:
        signature = inspect.signature(method)
    except (TypeError, ValueError):  # it has none
        return True
    try:
        signature.bind(*args)
    except TypeError:
        return False
    return True


def default_of(function: Any, parameter: str) -> Any:
    """Return a parameter's default (`Parameter.empty` if none), or False if it does not exist."""
    try:
        return inspect.signature(function).parameters[parameter].default
    except (KeyError, TypeError, ValueError):  # a built-in may have no signature
        return False


def lacks_generator(env: Any) -> bool:
    """Return whether this is a Gymnasium env that has neither been seeded nor drawn anything."""
    *_, inner = layers(env)
    return getattr(inner, "_np_random", False) is None


def is_wrapped(env: Any, kind: type) -> bool:
    return any(isinstance(layer, kind) for layer in layers(env))


def has_attribute(env: Any, name: str) -> bool:
    return owner(env, name) is not None


def set_attribute(env: Any, name: str, value: Any) -> None:
    setattr(_owner_or_env(env, name), name, value)


def _owner_or_env(env: Any, name: str) -> Any:
    found = owner(env, name)
    return env if found is None else found


def _class_names(value: Any) -> set[str]:
    return {cls.__name__ for cls in type(value).__mro__}


def time_limit(env: Any) -> int | None:
    """Return the steps after which a `TimeLimit` of any gym is sure to end the env's episodes.

    A wrapper with a `step` of its own may join several episodes into one, so what lies under such a
    wrapper does not count.
    """
    limits = []
    for layer in layers(env):
        if "TimeLimit" in _class_names(layer):
            limits.append(_own(layer, "_max_episode_steps"))
        elif getattr(layer.step, "__qualname__", "") not in _STEPS_THAT_PASS_ENDS_ON:
            break
    return min(filter(None, limits), default=None)


def space(old: Any) -> gymnasium.Space[Any] | None:
    """Convert an old-gym space to Gymnasium's. Return None if it is of no kind that we know."""
    if old is None or isinstance(old, gymnasium.Space):
        return old
    names = _class_names(old)
    if "Box" in names:
        return spaces.Box(old.low, old.high, dtype=getattr(old, "dtype", old.low.dtype))
    if "Discrete" in names:
        return spaces.Discrete(old.n, start=getattr(old, "start", 0))
    if "MultiDiscrete" in names:
        return spaces.MultiDiscrete(old.nvec)
    if "MultiBinary" in names:
        return spaces.MultiBinary(old.n)
    if "Tuple" in names:
        items: Any = [space(item) for item in old.spaces]
        return None if None in items else spaces.Tuple(items)
    if "Dict" in names:
        items = [(key, space(item)) for key, item in old.spaces.items()]
        return None if any(item is None for _, item in items) else spaces.Dict(items)
    return None


@functools.lru_cache(256)
def _keywords(reset: Any) -> frozenset[str] | None:
    """Return the names of the parameters of `reset`, or None if it accepts any keyword."""
    try:
        parameters = inspect.signature(reset).parameters
    except (TypeError, ValueError):
        return None
    anything = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    return None if anything and "seed" not in parameters else frozenset(parameters)


def adapt(env: Any) -> Any:
    """Return the env, or an adapter that gives it Gymnasium's `reset` and `step`."""
    known = (_keywords(getattr(x.reset, "__func__", x.reset)) for x in layers(env))
    takes = next((names for names in known if names is not None), None)
    if isinstance(env, gymnasium.Env) and (takes is None or takes >= {"seed", "options"}):
        return env
    return _OldEnv(env, takes)


class _OldEnv:
    """Adapts an old-gym env. `takes` are the parameters of its `reset`, or None for any."""

    def __init__(self, env: Any, takes: frozenset[str] | None) -> None:
        self._env = env
        seeder = owner(env, "seed")
        self._seeder = seeder if seeder is not None and callable(seeder.seed) else None
        self._takes_seed = self._seeder is None if takes is None else "seed" in takes

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        arguments = {"options": options} if options else {}
        if seed is not None and self._takes_seed:
            arguments["seed"] = seed
        elif seed is not None and self._seeder is not None:
            self._seeder.seed(seed)
        result = self._env.reset(**arguments)
        if hasattr(result, "step_type"):  # its steps would pass for old gym's four values
            raise TypeError(
                "expected a Gymnasium or old-gym env, got one whose reset returns a TimeStep, as "
                "in dm_env. Wrap it in an adapter from the package Shimmy, such as "
                "DmControlCompatibilityV0."
            )
        return result if self._has_info(result) else (result, {})

    def _has_info(self, result: Any) -> bool:
        if type(result) is not tuple or len(result) != 2 or not isinstance(result[1], dict):
            return False
        if self._takes_seed or isinstance(self._env, gymnasium.Env):
            return True
        declared = space(getattr(self._env, "observation_space", None))
        return not isinstance(declared, spaces.Tuple)  # a Tuple's value could look like such a pair

    def step(self, action: Any) -> Any:
        result = self._env.step(action)
        if len(result) != 4:
            return result
        observation, reward, done, info = result
        if done and info and info.get("TimeLimit.truncated"):
            return observation, reward, False, True, info
        return observation, reward, done, False, info
