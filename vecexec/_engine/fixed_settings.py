"""Refusing an assignment to a setting, such as `executor.max_path_length = 4`."""

from __future__ import annotations

import dataclasses
from typing import Any

from vecexec._engine.settings import Settings

# One list serves all classes, so a setting of one class is also refused on a class that lacks it.
SETTINGS = frozenset(field.name for field in dataclasses.fields(Settings)) | {
    "autoreset",
    "autoreset_mode",
    "bernoulli_reset",
    "env",
    "envs_per_task",
    "meta_batch_size",
    "num_envs",
    "num_tasks",
    "num_workers",
    "parallel",
    "params",
    "randomizer",
    "rollouts_per_meta_task",
    "seed_per",
    "task_weights",
    "tasks",
    "trial_length",
}


class FixedSettings:
    """A base class for executors and samplers, which read their settings once, when they are built.

    Python would accept a later assignment to a setting, and the envs would go on as before. So once
    the constructor has called `_fix_settings`, such an assignment raises. A class that can follow a
    change says so with a property that has a setter. All other names stay free, because wrappers
    and users keep attributes of their own on a vector env. Assigning the number that a setting has
    already, as CleanRL's scripts do with `num_envs`, does nothing.
    """

    _fixed: frozenset[str] = frozenset()

    def _fix_settings(self, *more_names: str) -> None:
        names = SETTINGS.union(more_names)
        if not type(self).__module__.startswith("vecexec"):  # a subclass may keep its own `tasks`
            names = names.intersection(dir(self))
        self._fixed |= names

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in self._fixed or self._has_setter(name):
            super().__setattr__(name, value)
        elif type(value) is not int or getattr(self, name, None) != value:
            raise AttributeError(self._refusal(name))

    def _has_setter(self, name: str) -> bool:
        attribute = getattr(type(self), name, None)
        return isinstance(attribute, property) and attribute.fset is not None

    def _refusal(self, name: str) -> str:
        owner = type(self).__name__
        if name == "task_weights":
            advice = "Only a Collector draws its tasks by weight."
        elif name == "tasks" and hasattr(self, "set_tasks"):
            advice = "Call set_tasks(tasks), or edit the list that you gave as tasks=."
        else:
            advice = "Pass the value to the constructor or the method that takes it."
        return f"{name} cannot be assigned, because this {owner} would not follow it. {advice}"
