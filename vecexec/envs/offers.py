"""Whether a twin can stand in for the single envs of an id, and which."""

from __future__ import annotations

import numbers
import pkgutil
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np

from vecexec._engine.factory import Twinned
from vecexec._engine.hooks import Hooks
from vecexec._engine.stand_in import CannotServe, Offer
from vecexec._util import checks, machine
from vecexec.envs import catalog, patches, releases
from vecexec.envs.point import BatchedPointNavigation, PointNavigation
from vecexec.envs.twins import BatchedTwin


def find(twinned: Twinned, hooks: Hooks, size: int) -> Offer:
    """Raise `CannotServe` where single envs must run, or are faster."""
    spec = twinned.spec
    is_stock = catalog.stock_twin(spec) is not None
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
    originals = (patches.OfRobots if hasattr(cls, "set_state") else patches.Originals)(cls)
    originals.check()

    def build_with_threads(env: Any) -> Any:
        return build(env, min(size, twinned.threads or machine.threads()))

    limit, reads_file = spec.max_episode_steps, "xml_file" in spec.kwargs
    return Offer(build_with_threads, originals.check, originals.as_before, limit, reads_file)


Choice = tuple[Callable[[Any, int], Any], int]  # `build(env, threads)`, and the fewest rows


def _stock(spec: Any, cls: Any, hooks: Hooks, size: int) -> Choice:
    twin = pkgutil.resolve_name(f"vecexec.envs.stock.{catalog.stock_twin(spec)}")
    if np.lib.NumpyVersion(np.__version__) < "2.0.0":
        raise CannotServe("NumPy 1 computes with scalars in another precision than with arrays")
    for package in twin.packages:
        if not releases.is_established(package):
            version = releases.version(package)
            raise CannotServe(f"the twin is not known to equal them under {package} {version}")
    for name, hook in zip(hooks._fields, hooks):
        if callable(hook) and hook not in twin.hooks[name]:
            raise CannotServe(f"the twin does not know this {name} hook")
    for name, value in spec.kwargs.items():
        if not _is_plain_keyword(name, value):
            raise CannotServe(f"the twin does not take {checks.shown(value)} for {name}")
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


def _is_plain_keyword(name: str, value: Any) -> bool:
    """Whether it has the type that Gymnasium documents, with which arrays compute as scalars do."""
    if name.endswith("_range"):
        return np.shape(value) == (2,) and all(isinstance(each, numbers.Real) for each in value)
    if name.startswith("include_"):
        return type(value) is bool
    return value is None or isinstance(value, numbers.Real | str | dict)
