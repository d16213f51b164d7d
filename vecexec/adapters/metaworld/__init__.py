"""Meta-World's envs and benchmarks, with the same results in less time and memory.

Pass `make` as the env of a sampler, collector or executor, and take the tasks from `benchmark`.
With Meta-World 3.1.1 and 3.1.2, the envs are faster subclasses whose observations, rewards and
infos equal the stock ones bit for bit. With any other release, the stock classes run.
"""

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
    """Return whether `env.step` is that of the class `kind`, and nobody has replaced it."""
    return getattr(env.step, "__func__", None) is kind.step


class _Adapter(gymnasium.Wrapper[Any, Any, Any, Any]):
    """A wrapper that replaces the env under it when a task belongs to another class.

    The adapter itself stays, so the wrappers that a user has put around it stay too.
    """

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
        """Set a benchmark's task, or the dict that such a task becomes in a saved `Paths`."""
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
        """Return the parts of a step, which the engine runs for all envs, one part at a time.

        If a user has replaced a `step` or added a wrapper in between, return no parts, so that
        their code sees the whole step. See `_engine/phases.py`.
        """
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
    """Make a Meta-World env that takes the tasks of every class.

    Pass this function itself to a sampler, or a function that wraps its result. The env needs a
    task before its first reset, and truncates an episode after 500 steps.

    A task of another class builds a new inner env, which needs a reset. Your wrappers stay, and so
    do `kwargs`. Edits of the model or of attributes do not carry over, so make them in a hook,
    after it has called `set_task`. If you edit the env before its first task, a change of class
    raises a `ValueError`.

    Args:
        name: The class to start with.
        one_hot: Names of classes, such as a benchmark's `train_classes`. Each observation then ends
            with one number per name: 1 for the class of the task, and 0 for the others.
        **kwargs: Arguments for Meta-World's classes, such as `render_mode` or
            `reward_function_version`.

    Returns:
        A Gymnasium env with a `set_task` method.
    """
    if isinstance(one_hot, str | bool):
        raise TypeError(f"one_hot must be a list of names, got {checks.shown(one_hot)}.")
    names = list(one_hot)
    _check_class("name", name)
    for each in names:
        _check_class("each of one_hot", each)
    return _Adapter(name, names, kwargs)


def set_task(env: Any, task: Any) -> None:
    """Give a task to an env from `make`. Call this in a `set_task` hook of your own.

    Args:
        env: An env from `make`, inside any wrappers.
        task: One of the `train_tasks` or `test_tasks` of a benchmark.
    """
    env.get_wrapper_attr("set_task")(task)


def benchmark(name: str, *, seed: int | None = None, env_name: str | None = None) -> Any:
    """Return one of Meta-World's benchmarks, as `metaworld.ML10(seed=seed)` does, but sooner.

    Args:
        name: "ML1", "ML10", "ML25", "ML45", "MT1", "MT10", "MT25" or "MT50".
        seed: The seed from which the goals are drawn. With None, they come from `np.random`.
        env_name: The one class of ML1 or MT1, such as "reach-v3".

    Returns:
        Meta-World's own benchmark object, with `train_tasks`, `test_tasks`, `train_classes` and
        `test_classes`.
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
