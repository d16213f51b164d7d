"""gymnax's envs as batched envs, whose tasks are fields of their params."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from gymnasium import Space, spaces
from gymnax.environments.environment import Environment
from gymnax.environments.spaces import gymnax_space_to_gym_space

from vecexec._internal import Batched
from vecexec._util import checks
from vecexec.adapters.jax_rows import JaxEnv

__all__ = ["batched"]


class _Gymnax(JaxEnv):
    """A state is gymnax's, the episode's key, and the number of its steps."""

    def __init__(self, env: Any, params: Any) -> None:
        super().__init__(env, params)
        self.action_space = gymnax_space_to_gym_space(env.action_space(params))
        self._actions = repr(env.action_space(params))
        fields = dataclasses.fields(params)
        self._fields = [each.name for each in fields if each.metadata.get("pytree_node", True)]

    def observation_space(self) -> Space[Any]:
        """Some envs declare other shapes than they give, and then only those are known."""
        found = super().observation_space()
        declared = gymnax_space_to_gym_space(self.env.observation_space(self.params))
        is_right = isinstance(declared, spaces.Box) and declared.shape == found.shape
        return declared if is_right and declared.dtype == found.dtype else found

    def with_task(self, task: Any) -> Any:
        if not isinstance(task, Mapping) or not task.keys() <= set(self._fields):
            raise TypeError(
                f"task must be a dict with some of {self._fields}, got {checks.shown(task)}."
            )
        values = {name: np.asarray(value) for name, value in task.items()}
        for name, value in values.items():
            like = np.asarray(getattr(self.params, name))
            is_numeric = value.dtype.kind in "biuf" and value.shape == like.shape
            if not is_numeric or (
                like.dtype.kind != "f" and (value.astype(like.dtype) != value).any()
            ):
                raise ValueError(
                    f"task[{name!r}] must be {like.dtype} of shape {like.shape}, as in params, got "
                    f"{checks.shown(task[name])}."
                )
        params = self.params.replace(
            **{k: v.item() if not v.ndim else v for k, v in values.items()}
        )
        if (actions := repr(self.env.action_space(params))) != self._actions:
            raise ValueError(f"task must keep the actions {self._actions}, got {actions}.")
        return params

    def reset(self, params: Any, key: Any) -> tuple[Any, Any]:
        observation, state = self.env.reset_env(key, params)
        return (state, key, 0), observation

    def step(self, params: Any, state: Any, action: Any) -> tuple[Any, tuple[Any, ...]]:
        """As `env.step`, without the reset that it computes at every step."""
        state, key, count = state
        step_key, _ = jax.random.split(jax.random.fold_in(key, count))
        observation, state, reward, terminated, info = self.env.step_env(
            step_key, state, action, params
        )
        if hasattr(self.env, "is_truncated"):
            truncated = self.env.is_truncated(state, params)
        else:  # before gymnax 1.0, the time limit counts as termination
            truncated = state.time >= params.max_steps_in_episode
            endless = params.replace(max_steps_in_episode=np.iinfo(np.int32).max)
            terminated &= ~truncated | self.env.is_terminal(state, endless)
        return (state, key, count + 1), (observation, reward, terminated, truncated, info)


def batched(env: Any, params: Any) -> Batched:
    """The `env` and `params` of `gymnax.make`, for a sampler, a collector or an executor.

    A task is a dict of fields of `params`. An episode with the seed `s` starts from `env.reset`
    with `key = jax.random.key(s)`, and its step `t` is `env.step` with `fold_in(key, t)`.
    """
    if not isinstance(env, Environment) or type(env).step is not Environment.step:
        raise TypeError(
            f"env must come from gymnax.make, without wrappers, got {checks.shown(env)}."
        )
    return _Gymnax(env, params)
