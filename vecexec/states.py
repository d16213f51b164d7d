"""`get_state` and `init_state` hooks for Gymnasium's MuJoCo and classic-control envs."""

from __future__ import annotations

from typing import Any

import gymnasium
import numpy as np

from vecexec._util.trees import Array

__all__ = ["get_classic", "get_mujoco", "set_classic", "set_mujoco"]


def _bare(env: Any) -> Any:
    while isinstance(env, gymnasium.Wrapper):
        if isinstance(env, gymnasium.ObservationWrapper) or (
            env.observation_space is not env.env.observation_space
        ):
            raise TypeError(
                f"this hook knows only the bare env's observations, but {type(env).__name__} "
                "changes them. Remove that wrapper, or write a hook that applies it."
            )
        env = env.env
    return env


def _checked(state: Any, like: Array) -> Array:
    array = np.array(state, np.float64)
    if array.shape != like.shape:
        raise ValueError(f"the state must have shape {like.shape}, got {array.shape}.")
    return array


def get_classic(env: Any) -> Array:
    """The env's `state`."""
    return np.array(_bare(env).state, np.float64)


def set_classic(env: Any, state: Any) -> Any:
    """Put the env into `state` and return its observation."""
    env = _bare(env)
    env.state = _checked(state, get_classic(env))
    observe = getattr(env, "_get_obs", None) or getattr(env, "_get_ob", None)
    return observe() if observe else env.state.astype(np.float32)


def get_mujoco(env: Any) -> Array:
    """(nq + nv + na,) the `qpos`, `qvel` and `act` of `env`, end to end."""
    data = _bare(env).data
    return np.concatenate([data.qpos, data.qvel, data.act])


def set_mujoco(env: Any, state: Any) -> Any:
    """Put the env into `state` and return its observation.

    Its contact forces are those of that state under the current controls, which a reset zeroes.
    """
    import mujoco

    env = _bare(env)
    sizes = np.cumsum([env.model.nq, env.model.nv])
    qpos, qvel, env.data.act[:] = np.split(_checked(state, get_mujoco(env)), sizes)
    env.set_state(qpos, qvel)
    mujoco.mj_rnePostConstraint(env.model, env.data)
    return env._get_obs()


# The batched twins do what these four do, for all their rows at once.
for _hook in (get_classic, get_mujoco, set_classic, set_mujoco):
    vars(_hook)["fits_twins"] = True
