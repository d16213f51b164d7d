"""Keeping each worker's registry of Gymnasium ids equal to the caller's."""

from __future__ import annotations

import contextlib
import copy
import sys
import warnings
from collections.abc import Callable
from typing import Any

import gymnasium
from gymnasium.envs import registration

from vecexec._globals import mirror
from vecexec._globals.tracked import is_equal
from vecexec._util import pickling
from vecexec._util.digest import Scan, digest
from vecexec._util.gym_compat import portable_spec

# In the caller

Specs = dict[str, tuple[str, bytes]]  # by id: the digest and the pickle of its spec


class _Registry:
    """Reads the caller's registry. A spec can be edited in place, so its fields are compared."""

    def __init__(self) -> None:
        self._fields: dict[str, dict[str, Any]] = {}
        self._last: Specs = {}

    def read(self) -> Specs:
        """Return the specs that can be pickled. If nothing has changed, return the same dict."""
        specs = dict(gymnasium.registry)
        fields = dict(zip(specs, map(vars, specs.values())))
        if not is_equal(fields, self._fields):
            new = {name: self._last[name] for name in specs if name in self._last}
            for name, spec in specs.items():
                if not is_equal(fields[name], self._fields.get(name)):
                    new.pop(name, None)
                    with contextlib.suppress(Exception):
                        new[name] = _frozen(portable_spec(spec))
                fields[name] = {**vars(spec), "kwargs": copy.copy(spec.kwargs)}
            self._fields, self._last = fields, new
        return self._last


def _frozen(spec: registration.EnvSpec) -> tuple[str, bytes]:
    """Return a spec's digest and pickle.

    The digest is empty if the spec's code travels by value, since no spec that a worker has
    registered by itself can then be the same.
    """
    scan = Scan(spec)
    is_by_name = all(pickling.is_importable(each) for each in filter(callable, scan.code))
    return scan.digest if is_by_name else "", pickling.dumps(spec)


specs = _Registry().read


# In a worker. Unpickling a spec can import a large package, so that is put off until it is needed.

_callers: Specs = {}
_taken: dict[str, bytes] = {}  # by id: the caller's pickle that we last applied


def follow(callers: Specs) -> None:
    _callers.clear()
    _callers.update(callers)
    _take_changes()


def _stem(name: str) -> str:
    return name.rpartition("-v")[0] or name


def _take_changes() -> list[str]:
    """Apply the caller's specs for ids that we have in some version. Return the changed ids."""
    stems = set(map(_stem, gymnasium.registry))
    changed = []
    for name, (its_digest, data) in _callers.items():
        if _taken.get(name) != data and _stem(name) in stems:
            ours = gymnasium.registry.get(name)
            if ours is None or digest(ours) != its_digest:
                _take(name)
            if ours is not None and repr(ours) != repr(gymnasium.registry[name]):
                changed.append(name)
            _taken[name] = data
    return changed


def _take(name: str) -> None:
    _, data = _callers[name]
    with contextlib.suppress(Exception):
        gymnasium.registry[name] = mirror.load(data)
        _taken[name] = data


def is_id(text: str) -> bool:
    if text in _callers and text not in gymnasium.registry:
        _take(text)
    return text in gymnasium.registry


def call(function: Callable[..., Any], *args: Any) -> Any:
    """Call a factory or a hook. If it misses an id, take all the caller's ids and call it again."""
    try:
        return function(*args)
    except gymnasium.error.UnregisteredEnv:
        missing = _callers.keys() - gymnasium.registry.keys()
        if not missing:
            raise
    with warnings.catch_warnings():
        # Importing an entry point may register its ids again, with other specs than the caller's.
        warnings.filterwarnings("ignore", ".*Overriding environment")
        for name in missing:
            _take(name)
        taken = {name: gymnasium.registry[name] for name in missing & gymnasium.registry.keys()}
        try:
            return function(*args)
        finally:
            gymnasium.registry.update(taken)


def build(factory: Callable[[], Any]) -> Any:
    """Call a factory, and call it again if it used a spec that differs from the caller's.

    That happens if the factory imports a package that registers an id, and the user has changed
    that id's spec in the caller.
    """
    before = len(gymnasium.registry), len(sys.modules)
    env = call(factory)
    has_imported_ids = len(gymnasium.registry) > before[0] and len(sys.modules) > before[1]
    if _callers and has_imported_ids:
        made = getattr(getattr(env, "unwrapped", None), "spec", None)
        if getattr(made, "id", None) in _take_changes():
            env.close()
            return call(factory)
    return env
