"""Modules that are gone, but that users' pickles name as the home of a public class or function."""

from __future__ import annotations

import functools
import importlib
import sys
import types
from collections.abc import Callable
from typing import Any

_FORMER_MODULES = (
    "adapters.promp",
    "engine",
    "engine.recipe",
    "sampling",
    "sampling.batcher",
    "sampling.context",
    "sampling.domains",
    "sampling.evaluation",
    "sampling.meta_evaluator",
    "sampling.random_policy",
    "sampling.sampler",
    "workers",
    "workers.process",
    "workers.ray",
)
# What public functions return, although `vecexec` does not export it.
_RESULTS = {"ParameterSample": "vecexec.ports.pyrado", "ParameterSamples": "vecexec.ports.pyrado"}


def _find(load: Callable[[str], Any], name: str) -> Any:
    if name in _RESULTS:
        return getattr(importlib.import_module(_RESULTS[name]), name)
    return load(name)


def keep_importable(load: Callable[[str], Any]) -> None:
    """Register an empty module under each former name, which gets public names from `load`."""
    for name in _FORMER_MODULES:
        module = sys.modules[f"vecexec.{name}"] = types.ModuleType(f"vecexec.{name}")
        vars(module)["__getattr__"] = functools.partial(_find, load)
