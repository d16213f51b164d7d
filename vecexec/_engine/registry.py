"""Gymnasium ids, also those that only the calling process has registered."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib
import warnings
from collections.abc import Callable
from typing import Any

import gymnasium
from gymnasium.envs import registration

from vecexec._base import pickling

# Packages that register their ids when they are imported.
_REGISTRARS = {"ALE/": "ale_py", "MiniGrid-": "minigrid", "BabyAI-": "minigrid"}


def _portable(spec: registration.EnvSpec) -> registration.EnvSpec:
    """A worker cannot import the caller's `__main__`, so such a class travels by value."""
    if isinstance(spec.entry_point, str) and spec.entry_point.startswith("__main__:"):
        creator: Any = registration.load_env_creator(spec.entry_point)
        return dataclasses.replace(spec, entry_point=creator)
    return spec


def find(env_id: str) -> registration.EnvSpec:
    module, _, name = env_id.rpartition(":")
    try:
        if not module and name not in gymnasium.registry:
            module = next((m for start, m in _REGISTRARS.items() if name.startswith(start)), "")
        if module:
            importlib.import_module(module)
        namespace, stem, version = registration.parse_env_id(name)
        if version is None:
            version = registration.find_highest_version(namespace, stem)
        return _portable(gymnasium.spec(registration.get_env_id(namespace, stem, version)))
    except (gymnasium.error.Error, ImportError) as error:
        raise ValueError(f"env must be a registered id, got {env_id!r}: {error}") from error


class Registrations:
    """When pickled, the caller's registry. A worker opens it only if a factory misses an id."""

    def __init__(self) -> None:
        self._specs: dict[str, bytes] = {}

    def __getstate__(self) -> dict[str, Any]:
        for name, spec in gymnasium.registry.items():
            if name not in self._specs:
                with contextlib.suppress(Exception):
                    self._specs[name] = pickling.dumps(_portable(spec))
        return vars(self)

    def build(self, factory: Callable[[], Any]) -> Any:
        try:
            return factory()
        except gymnasium.error.UnregisteredEnv:
            missing = self._specs.keys() - gymnasium.registry.keys()
            if not missing:
                raise
        with warnings.catch_warnings():
            # Importing an entry point may register its ids once more.
            warnings.filterwarnings("ignore", ".*Overriding environment")
            for name in missing:
                with contextlib.suppress(Exception):
                    gymnasium.registry[name] = pickling.loads(self._specs[name])
            return factory()
