"""Whether a twin can stand in for the single envs of an id, and which."""

from __future__ import annotations

import contextlib
import pkgutil
import sys
import types
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker, TimeLimit

from vecexec._engine.factory import Twinned
from vecexec._engine.hooks import Hooks
from vecexec._engine.stand_in import CannotServe, Offer
from vecexec._util import machine
from vecexec.envs import catalog, releases
from vecexec.envs.point import BatchedPointNavigation, PointNavigation
from vecexec.envs.twins import BatchedTwin

_WRAPPERS = (TimeLimit, OrderEnforcing, PassiveEnvChecker)
_OWNERS = ("gymnasium.", "vecexec.")


def find(twinned: Twinned, hooks: Hooks, size: int) -> Offer:
    """Raise `CannotServe` where single envs must run, or are faster."""
    spec = twinned.spec
    is_stock = spec.entry_point in catalog.STOCK
    if not is_stock and not str(spec.entry_point).startswith("vecexec.envs."):
        raise CannotServe(f"{spec.id} has no twin")
    if spec.kwargs.get("render_mode") is not None:
        raise CannotServe("they have a render_mode")
    if spec.additional_wrappers:
        raise CannotServe("the id has wrappers")
    try:
        cls = catalog.class_of(spec)
    except (ImportError, gymnasium.error.DependencyNotInstalled) as error:
        raise CannotServe(error) from None
    choose = _stock if is_stock else _ours
    build, fewest = choose(spec, cls, hooks, size)
    if size < fewest and not twinned.is_asked_for:
        raise CannotServe(f"the twin is faster only from {fewest} envs in a process")
    originals = (_OfRobots if hasattr(cls, "set_state") else _Originals)(cls)
    originals.check()

    def build_with_threads(env: Any) -> Any:
        return build(env, min(size, twinned.threads or machine.threads()))

    return Offer(build_with_threads, originals.check, originals.as_before, spec.max_episode_steps)


Choice = tuple[Callable[[Any, int], Any], int]  # `build(env, threads)`, and the fewest rows


def _stock(spec: Any, cls: Any, hooks: Hooks, size: int) -> Choice:
    twin = pkgutil.resolve_name(f"vecexec.envs.stock.{catalog.STOCK[spec.entry_point]}")
    if np.lib.NumpyVersion(np.__version__) < "2.0.0":
        raise CannotServe("NumPy 1 computes with scalars in another precision than with arrays")
    for package in twin.packages:
        if not releases.is_established(package):
            version = releases.version(package)
            raise CannotServe(f"the twin is not known to equal them under {package} {version}")
    for name, hook in zip(hooks._fields, hooks):
        if callable(hook) and hook not in twin.hooks[name]:
            raise CannotServe(f"the twin does not know this {name} hook")
    if any(np.ndim(value) and not name.endswith("_range") for name, value in spec.kwargs.items()):
        raise CannotServe("a keyword is an array")
    return lambda env, threads: twin(env, size, threads, hooks), twin.fewest_rows


def _ours(spec: Any, cls: Any, hooks: Hooks, size: int) -> Choice:
    if any(map(callable, hooks)):
        raise CannotServe("they have a hook")
    if cls is PointNavigation:
        return lambda env, threads: BatchedPointNavigation(size, **spec.kwargs), 3
    try:
        cls.check_batchable()
    except ImportError:
        raise CannotServe("this MuJoCo has no batches") from None
    return lambda env, threads: BatchedTwin(cls(**spec.kwargs), size, threads), cls.fewest_rows


class _Originals:
    """Notices that the user has replaced code of the envs."""

    def __init__(self, cls: type) -> None:
        classes = {base for each in (cls, *_WRAPPERS) for base in each.__mro__}
        for base in classes:
            if base.__module__.startswith(_OWNERS) and not _is_original(base):
                raise CannotServe(f"{base.__name__} has been patched")
        self._name = cls.__name__
        self._members = vars(cls)
        self._as_found = dict(self._members)

    def check(self) -> None:
        """This runs before each step, so it looks only at the env's own class again."""
        if self._members != self._as_found:
            if _named(self._members) != _named(self._as_found):
                raise CannotServe(f"{self._name} has been patched")
            self._as_found = dict(self._members)

    def as_before(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()


class _OfRobots(_Originals):
    """Also notices what MuJoCo's threads cannot bear."""

    def __init__(self, cls: type) -> None:
        from vecexec._util import libmujoco

        super().__init__(cls)
        self._library, self._forks = libmujoco, libmujoco.forks

    def check(self) -> None:
        if any(self._library.CALLBACKS):
            raise CannotServe("MuJoCo has a callback")
        if self._library.forks != self._forks:
            raise CannotServe("this process is a fork")
        super().check()

    def as_before(self) -> contextlib.AbstractContextManager[None]:
        """Under a Python callback, MuJoCo would not even compile a model."""
        return self._library.without_callbacks()


def _named(members: Any) -> dict[str, Any]:
    """Without what Python itself caches in a class, as when an instance is pickled."""
    return {name: value for name, value in members.items() if not name.startswith("__")}


def _is_original(cls: type) -> bool:
    """Whether its methods, and the functions in its module, were all written in its library."""
    members = [
        getattr(each, "fget", getattr(each, "__func__", each)) for each in vars(cls).values()
    ]
    code = [each for each in members if callable(each) and not isinstance(each, type)]
    if cls.__module__.startswith("gymnasium.envs."):
        helpers = vars(sys.modules[cls.__module__]).values()
        code += [each for each in helpers if isinstance(each, types.FunctionType)]
    homes = (getattr(each, "__globals__", {}).get("__name__", "") for each in code)
    return all(home.startswith(_OWNERS) or home in sys.stdlib_module_names for home in homes)
