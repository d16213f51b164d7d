"""Meta-World's envs and benchmarks, with the stock numbers in a fraction of the time."""

from __future__ import annotations

import importlib.metadata
from collections.abc import Iterable, Mapping
from typing import Any

import gymnasium
import metaworld
import numpy as np
from metaworld.env_dict import ALL_V3_ENVIRONMENTS

from vecexec._util import checks, rendering, trees
from vecexec._util.digest import digest
from vecexec.adapters.metaworld import fast, models

__all__ = ["benchmark", "make", "set_task"]

_COVERED = ("3.1.1", "3.1.2")  # the releases whose private members `fast` is written for
_IS_COVERED = importlib.metadata.version("metaworld") in _COVERED
_BENCHMARKS = ("ML1", "ML10", "ML25", "ML45", "MT1", "MT10", "MT25", "MT50")


def _check_class(argument: str, name: Any) -> None:
    if not isinstance(name, str) or name not in ALL_V3_ENVIRONMENTS:
        raise ValueError(f"{argument} must be in {list(ALL_V3_ENVIRONMENTS)}, got {name!r}.")


def _has_step_of(env: Any, kind: Any) -> bool:
    """False if a subclass or the instance has another `step`."""
    return getattr(env.step, "__func__", None) is kind.step


class _Adapter(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Stays in its place while the env under it changes its class."""

    def __init__(self, name: str, one_hot: list[str], kwargs: dict[str, Any]) -> None:
        self.one_hot, self._kwargs = one_hot, kwargs
        super().__init__(self._build(name))
        self._is_reset = self._is_edited = False
        self._as_built: str | None = self._fingerprint()  # None once the env has been used
        shape = (self.env.observation_space.shape[0] + len(one_hot),)  # type: ignore[index]
        if one_hot:
            self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, shape, np.float64)

    def _build(self, name: str) -> Any:
        env = (fast.env_class(name) if _IS_COVERED else ALL_V3_ENVIRONMENTS[name])(**self._kwargs)
        self.env_name = name
        self._suffix = np.array([name == each for each in self.one_hot], np.float64)
        # Meta-World raises on the step after its horizon, so its own limit has to show.
        return gymnasium.wrappers.TimeLimit(env, env.max_path_length)

    def _fingerprint(self) -> str:
        """Return a checksum of the model and of the env's public numbers and strings."""
        inner: Any = self.env.unwrapped
        settings = {
            name: value
            for name, value in vars(inner).items()
            if not name.startswith("_") and (trees.is_numeric(value) or isinstance(value, str))
        }
        return digest([models.editable(inner.model), settings])

    def _note_edits(self) -> None:
        """Look for the factory's edits at the first use. From then on, the env changes itself."""
        if self._as_built is not None:
            self._is_edited = self._fingerprint() != self._as_built
            self._as_built = None

    def set_task(self, task: Any) -> None:
        """One of a benchmark's, or the dict that a file of paths has made of it."""
        if isinstance(task, Mapping) and task.keys() == {"env_name", "data"}:
            task = metaworld.Task(task["env_name"], bytes(bytearray(task["data"])))
        if not hasattr(task, "env_name"):
            raise TypeError(f"task must be from a Meta-World benchmark, got {checks.shown(task)}.")
        if self.one_hot and task.env_name not in self.one_hot:
            raise ValueError(
                f"task must be of a class in one_hot={self.one_hot}, got {task.env_name!r}."
            )
        self._note_edits()
        if task.env_name != self.env_name:
            if self._is_edited:
                raise ValueError(
                    f"A task of {task.env_name} needs a new env, which would lack your edits of "
                    f"this {self.env_name}. Pass them as arguments of make, or make them in a "
                    "hook, after it has called set_task."
                )
            _check_class("task.env_name", task.env_name)
            new = self._build(task.env_name)
            self.close()
            self.env, self._is_reset = new, False
        self.env.get_wrapper_attr("set_task")(task)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        # The inner env is asked, since Meta-World's own wrappers give their tasks directly to it.
        if not getattr(self.unwrapped, "_set_task_called", True):
            raise RuntimeError(f"{self.env_name} has no task. Call set_tasks, or sample(tasks=).")
        self._note_edits()
        if seed is not None:  # Meta-World ignores the argument
            self.env.get_wrapper_attr("seed")(seed)
        observation, info = self.env.reset(options=options)
        self._is_reset = True
        return np.concatenate([observation, self._suffix]), info

    def step(self, action: Any) -> Any:
        if not self._is_reset:
            raise RuntimeError(f"{self.env_name} is a new env. Call reset() before its first step.")
        result = self.env.step(action)
        return (np.concatenate([result[0], self._suffix]), *result[1:]) if self.one_hot else result

    def render(self) -> Any:
        rendering.make_current(self.get_wrapper_attr("mujoco_renderer"))
        return self.env.render()

    def close(self) -> None:
        inner: Any = self.unwrapped
        renderer, inner.mujoco_renderer = inner.mujoco_renderer, None
        if renderer is not None:
            rendering.free(renderer)
        self.env.close()

    def vecexec_step_phases(self, action: Any) -> fast.Phases:
        """For `_engine/phases.py`. Code that a user has put into the step must see all of it."""
        limited: Any = self.env
        is_untouched = (
            _has_step_of(self, _Adapter)
            and _has_step_of(limited, gymnasium.wrappers.TimeLimit)
            and _has_step_of(limited.env, fast.Base)
        )
        return limited.env.step_phases(action) if is_untouched and self._is_reset else ()

    def __reduce__(self) -> Any:
        raise TypeError("a Meta-World env loses its physics in a pickle, so pass make itself")


def make(
    name: str = "reach-v3", *, one_hot: Iterable[str] = (), **kwargs: Any
) -> gymnasium.Env[Any, Any]:
    """A factory for an env that takes the tasks of all of Meta-World's classes.

    Args:
        name: the class to start with.
        one_hot: names of classes, such as a benchmark's `train_classes`. Observations then end with
            a number for each: 1 for the task's class, and 0 for the others.
        kwargs: for the classes, such as `render_mode` or `reward_function_version`.
    """
    if isinstance(one_hot, str | bool):
        raise TypeError(f"one_hot must be a list of names, got {checks.shown(one_hot)}.")
    names = list(one_hot)
    _check_class("name", name)
    for each in names:
        _check_class("each of one_hot", each)
    return _Adapter(name, names, kwargs)


def set_task(env: Any, task: Any) -> None:
    """Give `task` to an `env` from `make`, under any wrappers. A hook of yours may call it."""
    env.get_wrapper_attr("set_task")(task)


def benchmark(name: str, *, seed: int | None = None, env_name: str | None = None) -> Any:
    """What `metaworld.ML10(seed=seed)` and its like give: `train_tasks`, `test_classes` and so on.

    Args:
        name: "ML1", "ML10", "ML25", "ML45", "MT1", "MT10", "MT25" or "MT50".
        env_name: the one class of ML1 or MT1, such as "reach-v3".
    """
    if name not in _BENCHMARKS:
        raise ValueError(f"name must be one of {list(_BENCHMARKS)}, got {name!r}.")
    arguments: dict[str, Any] = {"seed": checks.optional_integer("seed", seed, 0)}
    if name in ("ML1", "MT1"):
        _check_class("env_name", env_name)
        arguments["env_name"] = env_name
    elif env_name is not None:
        raise ValueError(f"env_name must be None for {name}, got {env_name!r}.")
    kind = getattr(metaworld, name)
    return fast.benchmark(kind, **arguments) if _IS_COVERED else kind(**arguments)
