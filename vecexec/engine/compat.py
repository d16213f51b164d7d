"""One way to call Gymnasium envs, old-gym envs and whatever wraps them."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium
from gymnasium import spaces

Reset = Callable[..., tuple[Any, Any]]
Step = Callable[[Any], tuple[Any, Any, Any, Any, Any]]


_MISSING = object()


def _own(env: Any, name: str, default: Any = None) -> Any:
    """An attribute that is not forwarded from an inner env.

    Not through `__dict__`: once that is touched, CPython reads the env's attributes more slowly.
    """
    try:
        return object.__getattribute__(env, name)
    except AttributeError:
        return default


def layers(env: Any) -> Iterator[Any]:
    """The env and those that it wraps, outermost first."""
    while hasattr(env, "step"):
        yield env
        env = _own(env, "env", _own(env, "_wrapped_env"))


def owner(env: Any, name: str) -> Any:
    """The outermost layer that itself has the attribute `name`, or None."""
    for layer in layers(env):
        if hasattr(type(layer), name) or _own(layer, name, _MISSING) is not _MISSING:
            return layer
    return next((layer for layer in layers(env) if hasattr(layer, name)), None)


def attribute(env: Any, name: str) -> Any:
    return getattr(_owner_or_env(env, name), name)


def call(env: Any, name: str, args: Any, kwargs: Any) -> Any:
    """Call a method, or read what is not callable."""
    found = attribute(env, name)
    return found(*args, **kwargs) if callable(found) else found


def is_wrapped(env: Any, kind: type) -> bool:
    return any(isinstance(layer, kind) for layer in layers(env))


def has_attribute(env: Any, name: str) -> bool:
    return owner(env, name) is not None


def set_attribute(env: Any, name: str, value: Any) -> None:
    setattr(_owner_or_env(env, name), name, value)


def _owner_or_env(env: Any, name: str) -> Any:
    found = owner(env, name)
    return env if found is None else found


def time_limit(env: Any) -> int | None:
    limits = (_own(layer, "_max_episode_steps") for layer in layers(env))
    return min(filter(None, limits), default=None)


def space(old: Any) -> gymnasium.Space[Any] | None:
    """The Gymnasium twin of an old-gym space. None if there is no space that we know."""
    if old is None or isinstance(old, gymnasium.Space):
        return old
    names = {cls.__name__ for cls in type(old).__mro__}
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
    """What `reset` takes by name, or None if it takes anything."""
    try:
        parameters = inspect.signature(reset).parameters
    except (TypeError, ValueError):
        return None
    anything = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    return None if anything and "seed" not in parameters else frozenset(parameters)


def bypass_checks(env: Any) -> None:
    """Let steps skip the two checking wrappers of `gymnasium.make`, whose job the engine does."""
    for layer in reversed(list(layers(env))):
        if type(layer) in (gymnasium.wrappers.OrderEnforcing, gymnasium.wrappers.PassiveEnvChecker):
            layer.step = layer.env.step


def bind(env: Any) -> tuple[Reset, Step]:
    """`reset(seed=, options=)` and `step(action)`, returning what Gymnasium's do."""
    known = (_keywords(getattr(x.reset, "__func__", x.reset)) for x in layers(env))
    takes = next((names for names in known if names is not None), None)
    modern = isinstance(env, gymnasium.Env)
    if modern and (takes is None or takes >= {"seed", "options"}):
        return env.reset, env.step
    seeder = owner(env, "seed")
    seeds_itself = seeder is not None and callable(seeder.seed)
    takes_seed = not seeds_itself if takes is None else "seed" in takes

    def reset(seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        arguments = {"options": options} if options else {}
        if seed is not None and takes_seed:
            arguments["seed"] = seed
        elif seed is not None and seeds_itself:
            seeder.seed(seed)
        result = env.reset(**arguments)
        paired = type(result) is tuple and len(result) == 2 and isinstance(result[1], dict)
        declared = space(getattr(env, "observation_space", None)) if paired else None
        ambiguous = isinstance(declared, spaces.Tuple) and not (takes_seed or modern)
        return result if paired and not ambiguous else (result, {})

    def step(action: Any) -> Any:
        result = env.step(action)
        if len(result) != 4:
            return result
        observation, reward, done, info = result
        if done and info and info.get("TimeLimit.truncated"):
            return observation, reward, False, True, info
        return observation, reward, done, False, info

    return reset, step
