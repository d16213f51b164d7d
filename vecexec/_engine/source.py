"""Everything that a shard needs to build its envs, from any form of the `env` argument."""

from __future__ import annotations

import abc
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import gymnasium
from gymnasium.envs.registration import EnvSpec

from vecexec._engine import gym_compat, registry
from vecexec._engine.cloning import Cloner
from vecexec._engine.hooks import Hooks
from vecexec._mirror import residence
from vecexec._util import checks
from vecexec._util.pickling import LazyPickle, public
from vecexec.protocols import BatchedEnv


class Abilities(NamedTuple):
    """What envs can do for some rows alone. Only other libraries' batched envs lack any."""

    seeds_rows: bool = True  # or else it takes seeds only for all rows at once
    resets_rows: bool = True  # or else it steps all rows, and resets each one step after its end


@public
class Batched:
    """Pass as `env` to step natively batched envs: `make(n)` returns a `BatchedEnv` of `n` rows."""

    def __init__(self, make: Callable[[int], BatchedEnv]) -> None:
        checks.function("make", make, "make(n)")
        self._make = make


class ForeignBatched(Batched, abc.ABC):
    """Base of the adapters for other libraries, and of our twins."""

    abilities: Abilities
    has_states = False  # its envs have `get_states(rows)`, and take states in their reset options

    @abc.abstractmethod
    def build(self, size: int, limit: int | None) -> BatchedEnv:
        """An env of `size` rows, whose episodes the engine will truncate at `limit`."""


def build_batched(env: Batched, size: int, limit: int | None) -> BatchedEnv:
    return env.build(size, limit) if isinstance(env, ForeignBatched) else env._make(size)


def _factory(env: Any, name: str, specs: list[EnvSpec]) -> Callable[[], Any]:
    """An id's spec is added to `specs`."""
    if isinstance(env, str):
        env = registry.find(env)
    if isinstance(env, EnvSpec):
        specs.append(env)
        return functools.partial(gymnasium.make, env)
    if isinstance(env, gymnasium.vector.VectorEnv):
        raise TypeError(f"{name} must make single envs, got {env}. See vecexec.Batched.")
    if not isinstance(env, type) and gym_compat.is_env(env):
        return Cloner(env)
    if not callable(env):
        lists = ", or a list of those" if name == "env" else ""
        raise TypeError(
            f"{name} must be a Gymnasium id, a factory or an env{lists}, got {checks.shown(env)}."
        )
    factory: Callable[[], Any] = env
    return factory


def count_listed(env: Any) -> int | None:
    """The number of envs, if the `env` argument is a list with an entry for each."""
    return len(checks.sequence("env", env)) if isinstance(env, list | tuple) else None


class Source:
    """`size` is the number of envs in all shards together.

    With `native`, observations keep the dtype that the env gives them. With `alike`, all envs must
    have the same spaces but for bounds, and not just the same shapes.

    Attributes, in the caller only:
        given: all that the user has handed in.
        specs: those of the ids among it.
    """

    def __init__(
        self,
        env: Any,
        size: int,
        max_path_length: int | None,
        hooks: Hooks,
        *,
        native: bool = False,
        alike: bool = False,
    ) -> None:
        self.batched = isinstance(env, Batched)
        # Each single env has a random stream of 2.5 kB, and some objects of ours.
        checks.fits(f"{size:,} envs", size * (1024 if self.batched else 4096))
        hooks.check(self.batched, isinstance(env, ForeignBatched) and env.has_states)
        self.size = size
        self.limit = checks.optional_integer("max_path_length", max_path_length)
        self.native = native and not self.batched
        self.abilities = env.abilities if isinstance(env, ForeignBatched) else Abilities()
        self.alike = alike
        self._hooks = LazyPickle(hooks, "each hook")
        self.specs: list[EnvSpec] = []
        makers: Sequence[Any]
        if isinstance(env, list | tuple):
            entries = checks.sequence("env", env, size)
            makers = [_factory(entry, f"env[{i}]", self.specs) for i, entry in enumerate(entries)]
        else:
            makers = [env if self.batched else _factory(env, "env", self.specs)]
        self._makers = LazyPickle(makers, "env")
        self.given = env, hooks, self.specs

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("given", "specs")}

    def hooks(self) -> Hooks:
        return self._hooks.open(residence.load_factory)

    def maker(self, index: int) -> Any:
        """The factory of env `index`, or the `Batched`."""
        makers = self._makers.open(residence.load_factory)
        return makers[index % len(makers)]
