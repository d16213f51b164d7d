"""Everything that a shard needs to build its envs, from any form of the `env` argument."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import gymnasium

from vecexec import checks
from vecexec.engine import registry
from vecexec.engine.cloning import Cloner
from vecexec.protocols import BatchedEnv, GetState, InitState, TaskHook
from vecexec.wire import Parcel


class Batched:
    """Pass as `env` to step natively batched envs: `make(n)` returns a `BatchedEnv` of `n` rows."""

    # Adapters of other libraries clear what their envs cannot do.
    _seeds_rows = True
    _resets_rows = True

    def __init__(self, make: Callable[[int], BatchedEnv]) -> None:
        checks.function("make", make, "make(n)")
        self._make = make

    def _build(self, size: int, limit: int | None) -> BatchedEnv:
        return self._make(size)


class Hooks(NamedTuple):
    set_task: TaskHook | None = None
    init_state: InitState | None = None
    get_state: GetState | None = None

    def check(self, batched: bool) -> None:
        forms = ("set_task(env, task)", 'init_state(env, state), or "options"', "get_state(env)")
        for name, hook, form in zip(self._fields, self, forms):
            if hook is None or (name == "init_state" and hook == "options"):
                continue
            checks.function(name, hook, form)
            if batched:
                raise ValueError(
                    f"{name} is a hook for single envs, but env is Batched. A batched env takes "
                    "tasks in its set_tasks(rows, tasks), and states in its reset options."
                )


def _factory(env: Any, name: str) -> Callable[[], Any]:
    if isinstance(env, str):
        env = registry.find(env)
    if isinstance(env, gymnasium.envs.registration.EnvSpec):
        return functools.partial(gymnasium.make, env)
    if isinstance(env, gymnasium.vector.VectorEnv):
        raise TypeError(f"{name} must make single envs, got {env}. See vecexec.Batched.")
    if not isinstance(env, type) and hasattr(env, "step") and hasattr(env, "reset"):
        return Cloner(env)
    if not callable(env):
        raise TypeError(
            f"{name} must be a Gymnasium id, a factory or an env, got {checks.shown(env)}."
        )
    factory: Callable[[], Any] = env
    return factory


class Recipe:
    """`size` is the number of envs in all shards together.

    With `native`, observations keep the dtype that the env gives them.
    """

    def __init__(
        self,
        env: Any,
        size: int,
        max_path_length: int | None,
        hooks: Hooks,
        *,
        native: bool = False,
    ) -> None:
        self.batched = isinstance(env, Batched)
        # Each single env has a random stream of 2.5 kB, and some objects of ours.
        checks.fits(f"{size:,} envs", size * (1024 if self.batched else 4096))
        hooks.check(self.batched)
        self.size = size
        self.limit = checks.optional_integer("max_path_length", max_path_length)
        self.native = native and not self.batched
        self.seeds_rows = not self.batched or env._seeds_rows
        self.resets_rows = not self.batched or env._resets_rows
        self.hooks = Parcel(hooks, "each hook")
        self.registrations = registry.Registrations()
        makers: Sequence[Any]
        if isinstance(env, list | tuple):
            entries = checks.sequence("env", env, size)
            makers = [_factory(entry, f"env[{i}]") for i, entry in enumerate(entries)]
        else:
            makers = [env if self.batched else _factory(env, "env")]
        self._makers = Parcel(makers, "env")

    def maker(self, index: int) -> Any:
        makers = self._makers.open()
        return makers[index % len(makers)]
