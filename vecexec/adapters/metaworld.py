"""Meta-World's envs and tasks: `Sampler(metaworld.make, ..., set_task=metaworld.set_task)`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import gymnasium
import numpy as np
from metaworld.env_dict import ALL_V3_ENVIRONMENTS

from vecexec._util import checks

__all__ = ["make", "set_task"]


class _Adapter(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Meta-World ignores `reset(seed=)`, and only asserts when it has no task."""

    def __init__(self, name: str, one_hot: list[str], kwargs: dict[str, Any]) -> None:
        env = ALL_V3_ENVIRONMENTS[name](**kwargs)
        # Meta-World raises on the step after its horizon, so its own limit has to show.
        super().__init__(gymnasium.wrappers.TimeLimit(env, env.max_path_length))
        self.env_name, self.one_hot, self.env_kwargs = name, one_hot, kwargs
        self._suffix = np.array([name == each for each in one_hot], np.float64)
        if one_hot:
            shape = (env.observation_space.shape[0] + len(one_hot),)
            self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, shape, np.float64)

    def _with_suffix(self, observation: Any, *rest: Any) -> Any:
        return np.concatenate([observation, self._suffix]), *rest

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        return self._with_suffix(*result) if self.one_hot else result

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        env: Any = self.unwrapped
        if not env._set_task_called:
            raise RuntimeError(f"{self.env_name} has no task. Call set_tasks, or sample(tasks=).")
        if seed is not None:
            env.seed(seed)
        return self._with_suffix(*self.env.reset(options=options))


def make(
    name: str = "reach-v3", *, one_hot: Iterable[str] = (), **kwargs: Any
) -> gymnasium.Env[Any, Any]:
    """A factory for one env class. Never pass an instance: pickling breaks its physics.

    Args:
        name: the class to start with. `set_task` changes it as the tasks need.
        one_hot: names of classes, such as `MT10().train_classes`. Observations then end with a
            number for each: 1 for the task's class, and 0 for the others.
        kwargs: for the class.
    """
    if isinstance(one_hot, str):
        raise TypeError(f"one_hot must be a list of names, got {checks.shown(one_hot)}.")
    names = list(one_hot)
    for argument, given in [("name", name), *(("each of one_hot", each) for each in names)]:
        if given not in ALL_V3_ENVIRONMENTS:
            raise ValueError(f"{argument} must be in {list(ALL_V3_ENVIRONMENTS)}, got {given!r}.")
    return _Adapter(name, names, kwargs)


def set_task(env: Any, task: Any) -> gymnasium.Env[Any, Any] | None:
    """The hook for a benchmark's tasks. It builds another env when the task needs another class."""
    if not hasattr(task, "env_name"):
        raise TypeError(f"a task must be from a Meta-World benchmark, got {checks.shown(task)}.")
    names = env.get_wrapper_attr("one_hot") if env.has_wrapper_attr("one_hot") else []
    if names and task.env_name not in names:
        raise ValueError(f"a task must be of a class in one_hot={names}, got {task.env_name!r}.")
    if env.get_wrapper_attr("env_name") == task.env_name:
        env.unwrapped.set_task(task)
        return None
    if not isinstance(env, _Adapter):
        raise TypeError(
            f"this hook cannot put {env} around a {task.env_name} env. Write one that calls "
            "make(task.env_name) and applies your wrappers."
        )
    other: Any = make(task.env_name, one_hot=env.one_hot, **env.env_kwargs)
    other.unwrapped.set_task(task)
    env.close()
    return other  # type: ignore[no-any-return]
