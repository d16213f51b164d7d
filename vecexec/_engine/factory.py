"""Making envs from any form of the `env` argument: an id, a factory, an instance or `Batched`."""

from __future__ import annotations

import dataclasses
import functools
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import gymnasium
from gymnasium.envs.registration import EnvSpec

from vecexec._data.flat_space import FlatSpace
from vecexec._engine.builder import Builder
from vecexec._engine.cloning import Cloner
from vecexec._engine.hooks import Hooks
from vecexec._engine.messages import Description
from vecexec._engine.settings import Settings
from vecexec._globals import mirror
from vecexec._globals.watch import Watch
from vecexec._util import checks, gym_compat
from vecexec._util.pickling import LazyPickle, public
from vecexec.protocols import BatchedEnv

_making_builders = threading.RLock()


class Capabilities(NamedTuple):
    """What envs can do to single rows. Only other libraries' batched envs lack an ability."""

    seeds_rows: bool = True  # if false, the env takes seeds only for all rows at once
    resets_rows: bool = True  # if false, it steps all rows, and resets each one step after its end


@public
class Batched:
    """Runs a natively batched env, which steps many envs in one call. Pass it as `env`.

    For example, if the class `Slides` follows the `BatchedEnv` protocol and its constructor takes
    the number of envs, pass `vecexec.Batched(Slides)` to an executor, sampler or collector.

    Args:
        make: a class or function for which `make(n)` returns a `BatchedEnv` of `n` rows. With
            workers, it is called once for each worker's share of the envs.
    """

    capabilities = Capabilities()
    has_states = False  # whether its envs have `get_states(rows)`, and take states in reset options
    time_limit: int | None = None  # the length at which the engine must truncate its episodes
    usual_size = 0  # the number of rows that a sampler should have, if more than its default

    def __init__(self, make: Callable[[int], BatchedEnv]) -> None:
        checks.function("make", make, "make(n)")
        self._make = make

    def build(self, size: int, limit: int | None) -> BatchedEnv:
        """Return an env of `size` rows. The engine calls this, and will truncate at `limit`."""
        return self._make(size)


@dataclasses.dataclass(frozen=True, eq=False)
class Twinned:
    """An env spec whose single envs may be replaced by their batched twin (see `stand_in.py`).

    With `is_asked_for`, the twin is used even for so few envs that it is no faster.
    """

    spec: EnvSpec
    threads: int | None = None
    is_asked_for: bool = False


def _maker(env: Any, name: str) -> Callable[[], Any]:
    if isinstance(env, str):
        env = gym_compat.find_spec(env)
    if isinstance(env, Twinned):
        env = env.spec
    if isinstance(env, EnvSpec):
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
    """Return the number of envs if the `env` argument is a list of them, and otherwise None."""
    return len(checks.sequence("env", env)) if isinstance(env, list | tuple) else None


class EnvFactory:
    """Makes the envs of all shards. `size` is the total number of envs.

    With `native`, observations keep the dtype that the env gives them. With `alike`, all envs must
    have the same action space.
    """

    def __init__(
        self,
        env: Any,
        size: int,
        settings: Settings,
        *,
        native: bool = False,
        alike: bool = False,
    ) -> None:
        self.batched = isinstance(env, Batched)
        # Each single env costs some objects of ours, and perhaps a random stream of 2.5 kB.
        checks.fits(f"{size:,} envs", size * (1024 if self.batched else 4096))
        hooks = Hooks(settings.set_task, settings.init_state, settings.get_state)
        hooks.check(self.batched, self.batched and env.has_states)
        self.size = size
        self._is_of_id = isinstance(env, str | Twinned)
        self._twin_settings = (env.threads, env.is_asked_for) if isinstance(env, Twinned) else ()
        self.limit = settings.max_path_length
        self.native = native and not self.batched
        self.capabilities = env.capabilities if self.batched else Capabilities()
        self.alike = alike
        if isinstance(env, list | tuple):
            entries = enumerate(checks.sequence("env", env, size))
            makers = [_maker(entry, f"env[{index}]") for index, entry in entries]
        else:
            makers = [env if self.batched else _maker(env, "env")]
        name = "env and each hook" if any(hooks) else "env"
        self._parts = LazyPickle([hooks, *makers], name)
        self.watch_number = -1
        self.skips = settings.on_error == "skip"
        self.offers_skipping = settings.on_error == "raise" and not self.batched
        if self.skips and self.batched:
            raise ValueError(
                'on_error must be "raise" for a batched env, got "skip": its rows fail together. '
                "Pass an id or a factory."
            )
        self._builders: dict[int, Builder] = {}  # by the id of their maker

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_builders": {}}

    def flat_spaces(self, description: Description) -> tuple[FlatSpace, FlatSpace]:
        """Return the flat forms of the observation space and the action space."""
        observations, actions = description.spaces
        return FlatSpace(observations, cast=not self.native), FlatSpace(actions)

    def watch(self) -> Watch:
        """Start to watch the globals that the envs will use, so that workers can follow edits."""
        watch = Watch(self._parts.open())
        self.watch_number = watch.number
        return watch

    def _open(self) -> list[Any]:
        return self._parts.open(functools.partial(mirror.load, watch=self.watch_number))

    def hooks(self) -> Hooks:
        hooks: Hooks = self._open()[0]
        return hooks

    def twinned(self) -> Twinned | None:
        """Return the envs' spec if `env` was one id, and otherwise None."""
        if not self._is_of_id:
            return None
        (spec,) = self.maker(0).args
        return Twinned(spec, *self._twin_settings)

    def builder(self, index: int) -> Builder:
        """Return the builder of env `index`. All shards in one process share it."""
        maker = self.maker(index)
        with _making_builders:
            if id(maker) not in self._builders:
                self._builders[id(maker)] = Builder(maker, self.hooks())
        return self._builders[id(maker)]

    def maker(self, index: int) -> Any:
        """Return the factory of env `index`, or the `Batched`."""
        parts = self._open()
        return parts[1 + index % (len(parts) - 1)]
