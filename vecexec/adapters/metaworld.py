"""Meta-World's envs and tasks: `Sampler(metaworld.make, ..., set_task=metaworld.set_task)`."""

from __future__ import annotations

from typing import Any

import gymnasium
from metaworld.env_dict import ALL_V3_ENVIRONMENTS

from vecexec._base import checks

__all__ = ["make", "set_task"]


class _Seeded(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Meta-World ignores `reset(seed=)`, and only asserts when it has no task."""

    def __init__(self, env: Any, name: str, kwargs: dict[str, Any]) -> None:
        # Meta-World raises on the step after its horizon, so its own limit has to show.
        super().__init__(gymnasium.wrappers.TimeLimit(env, env.max_path_length))
        self.env_name, self.env_kwargs = name, kwargs

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        env: Any = self.unwrapped
        if not env._set_task_called:
            raise RuntimeError(f"{self.env_name} has no task. Call set_tasks, or sample(tasks=).")
        if seed is not None:
            env.seed(seed)
        return super().reset(options=options)


def make(name: str = "reach-v3", **kwargs: Any) -> gymnasium.Env[Any, Any]:
    """A factory for one env class. Never pass an instance: pickling breaks its physics."""
    if name not in ALL_V3_ENVIRONMENTS:
        raise ValueError(f"name must be one of {list(ALL_V3_ENVIRONMENTS)}, got {name!r}.")
    return _Seeded(ALL_V3_ENVIRONMENTS[name](**kwargs), name, kwargs)


def set_task(env: Any, task: Any) -> gymnasium.Env[Any, Any] | None:
    """The hook for a benchmark's tasks. It builds another env when the task needs another class."""
    if not hasattr(task, "env_name"):
        raise TypeError(f"a task must be from a Meta-World benchmark, got {checks.shown(task)}.")
    if env.get_wrapper_attr("env_name") == task.env_name:
        env.unwrapped.set_task(task)
        return None
    if not isinstance(env, _Seeded):
        raise TypeError(
            f"this hook cannot put {env} around a {task.env_name} env. Write one that calls "
            "make(task.env_name) and applies your wrappers."
        )
    other: Any = make(task.env_name, **env.env_kwargs)
    other.unwrapped.set_task(task)
    env.close()
    return other  # type: ignore[no-any-return]
