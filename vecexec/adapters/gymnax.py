"""Run gymnax's envs as batched envs. A task is a dict of new values for the env's params."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from gymnasium import Space, spaces
from gymnax.environments.environment import Environment
from gymnax.environments.spaces import gymnax_space_to_gym_space
from jax.interpreters.partial_eval import dce_jaxpr

from vecexec._internal import Batched
from vecexec._util import checks
from vecexec.adapters.jax_rows import JaxEnv, key_of

__all__ = ["batched"]

_CARTPOLE_FIELDS = {"masscart", "masspole", "length", "total_mass", "polemass_length"}


class _Gymnax(JaxEnv):
    """A row's state is a tuple of gymnax's state, the episode's key and the count of its steps."""

    def __init__(self, env: Any, params: Any) -> None:
        super().__init__(env, params)
        self.action_space = gymnax_space_to_gym_space(env.action_space(params))
        self._actions = repr(env.action_space(params))
        fields = dataclasses.fields(params)
        self._fields = [each.name for each in fields if each.metadata.get("pytree_node", True)]
        self._is_cartpole = _CARTPOLE_FIELDS.issubset(self._fields)

    def observation_space(self) -> Space[Any]:
        """Return the space that the env declares, unless its observations have another form."""
        found = super().observation_space()
        declared = gymnax_space_to_gym_space(self.env.observation_space(self.params))
        is_right = isinstance(declared, spaces.Box) and declared.shape == found.shape
        return declared if is_right and declared.dtype == found.dtype else found

    def with_task(self, task: Any) -> Any:
        if not isinstance(task, Mapping) or not task.keys() <= set(self._fields):
            raise TypeError(
                f"task must be a dict with some of {self._fields}, got {checks.shown(task)}."
            )
        params = self.params.replace(**{name: self._checked(name, task[name]) for name in task})
        if self._is_cartpole:
            params = _with_derived_fields(params, task)
        if (actions := repr(self.env.action_space(params))) != self._actions:
            raise ValueError(f"task must keep the actions {self._actions}, got {actions}.")
        return params

    def _checked(self, name: str, given: Any) -> Any:
        """Return a task's value for one field, or raise if the env could not follow it."""
        value, old = np.asarray(given), np.asarray(getattr(self.params, name))
        is_numeric = value.dtype.kind in "biuf" and value.shape == old.shape
        if not is_numeric or (old.dtype.kind != "f" and (value.astype(old.dtype) != value).any()):
            raise ValueError(
                f"task[{name!r}] must be {old.dtype} of shape {old.shape}, as in params, got "
                f"{checks.shown(given)}."
            )
        if name not in self._used_fields and (value != old).any():
            raise ValueError(
                f"task[{name!r}] would have no effect, since {self.env.name} never uses that "
                f"field. It uses {sorted(self._used_fields)}."
            )
        return value if value.ndim else value.item()

    @functools.cached_property
    def _used_fields(self) -> set[str]:
        """The fields of the params on which the results of a reset or a step depend.

        JAX traces both functions without running them, and its elimination of dead code then
        tells which of their inputs are needed.
        """

        def reset_and_step(values: dict[str, Any], key: Any) -> Any:
            params = self.params.replace(**values)
            state, observation = self.reset(params, key)
            action = self.env.action_space(self.params).sample(key)
            return state, observation, self.step(params, state, action)

        inputs = {name: getattr(self.params, name) for name in self._fields}, key_of(0)
        traced = jax.make_jaxpr(reset_and_step)(*inputs).jaxpr
        _, is_needed = dce_jaxpr(traced, [True] * len(traced.outvars))
        by_field, _ = jax.tree.unflatten(jax.tree.structure(inputs), is_needed)
        used = {name for name, flags in by_field.items() if any(jax.tree.leaves(flags))}
        return used | {"masscart"} if self._is_cartpole else used  # it acts through `total_mass`

    def reset(self, params: Any, key: Any) -> tuple[Any, Any]:
        observation, state = self.env.reset(key, params)
        return (state, key, 0), observation

    def step(self, params: Any, state: Any, action: Any) -> tuple[Any, tuple[Any, ...]]:
        state, key, count = state
        step_key = jax.random.fold_in(key, count)
        if type(self.env).step is Environment.step:
            # The inherited `step` computes a reset at every step. These lines are the rest of it.
            observation, state, reward, terminated, info = self.env.step_env(
                jax.random.split(step_key)[0], state, action, params
            )
            truncated = self.env.is_truncated(state, params)
        else:
            _, state, reward, terminated, truncated, info = self.env.step(
                step_key, state, action, params
            )
            observation = info["final_observation"]  # the one from before any reset
            repeated = "terminated", "truncated", "final_observation"
            info = {name: value for name, value in info.items() if name not in repeated}
        return (state, key, count + 1), (observation, reward, terminated, truncated, info)


def _with_derived_fields(params: Any, task: Mapping[str, Any]) -> Any:
    """Update the two fields of CartPole that follow from others, unless the task sets them.

    gymnax stores them as plain numbers, so no trace can reveal how they depend on the others.
    """
    if task.keys() & {"masscart", "masspole"} and "total_mass" not in task:
        params = params.replace(total_mass=params.masscart + params.masspole)
    if task.keys() & {"masspole", "length"} and "polemass_length" not in task:
        params = params.replace(polemass_length=params.masspole * params.length)
    return params


def batched(env: Any, params: Any) -> Batched:
    """Turn a gymnax env into a batched env for a sampler, a collector or an executor.

    For example, `batched(*gymnax.make("CartPole-v1"))` takes tasks such as `{"gravity": 5.0}`.
    A task is a dict of new values for fields of `params`. It must not change the action space,
    nor a field that the env never uses. CartPole's `total_mass` and `polemass_length` follow from
    a task's masses and length, unless the task sets them too.

    An episode with the seed `s` starts from `env.reset` with `key = jax.random.key(s)`. Its step
    number `t` is `env.step` with the key `jax.random.fold_in(key, t)`.

    Args:
        env: The env that `gymnax.make` returns, without wrappers.
        params: The params that `gymnax.make` returns, or a changed copy of them.

    Returns:
        An object to pass as `env` to `Sampler`, `Collector` or `Executor`.

    Raises:
        TypeError: If `env` is wrapped, or is not a gymnax env.
        ValueError: If JAX is set to use another kind of random key than its default.
    """
    if not hasattr(Environment, "is_truncated"):
        raise ImportError('This adapter needs gymnax 1.0 or later: pip install "gymnax>=1".')
    if not isinstance(env, Environment):
        raise TypeError(
            f"env must come from gymnax.make, without wrappers, got {checks.shown(env)}."
        )
    return _Gymnax(env, params)
