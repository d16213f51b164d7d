"""Hooks that read and set the states of Gymnasium's MuJoCo and classic-control envs.

Pass `get_state=get_mujoco` to record the state before each step, and `init_state=set_mujoco` to
start episodes from states of your choice. The env may be wrapped, but not in a wrapper that changes
observations, since these hooks return the observations of the unwrapped env.
"""

from __future__ import annotations

from typing import Any

import gymnasium
import numpy as np

from vecexec._util.trees import Array

__all__ = ["get_classic", "get_mujoco", "set_classic", "set_mujoco"]


def _bare(env: Any) -> Any:
    """Return the unwrapped env, or raise if a wrapper around it changes the observations."""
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
    """Return a copy of the `state` of a classic-control env, as an array of float64."""
    return np.array(_bare(env).state, np.float64)


def set_classic(env: Any, state: Any) -> Any:
    """Put a classic-control env, such as CartPole, into a state.

    Args:
        env: An env that has been reset.
        state: An array such as `get_classic` returns.

    Returns:
        The env's observation in that state.
    """
    env = _bare(env)
    env.state = _checked(state, get_classic(env))
    observe = getattr(env, "_get_obs", None) or getattr(env, "_get_ob", None)
    return observe() if observe else env.state.astype(np.float32)


def get_mujoco(env: Any) -> Array:
    """Return the state of a MuJoCo env: its `qpos`, `qvel` and `act`, joined into one array."""
    data = _bare(env).data
    return np.concatenate([data.qpos, data.qvel, data.act])


def set_mujoco(env: Any, state: Any) -> Any:
    """Put a MuJoCo env into a state.

    Args:
        env: One of Gymnasium's MuJoCo envs, or a `vecexec.envs.Robot`.
        state: An array of shape `(nq + nv + na,)`, such as `get_mujoco` returns.

    Returns:
        The env's observation in that state. Any contact forces in it are computed with the current
        controls, which are 0 after a reset.
    """
    import mujoco

    env = _bare(env)
    sizes = np.cumsum([env.model.nq, env.model.nv])
    qpos, qvel, env.data.act[:] = np.split(_checked(state, get_mujoco(env)), sizes)
    env.set_state(qpos, qvel)
    mujoco.mj_rnePostConstraint(env.model, env.data)
    return env._get_obs()


# The mark tells the engine that a batched twin can do the work of these hooks by itself.
for _hook in (get_classic, get_mujoco, set_classic, set_mujoco):
    vars(_hook)["fits_twins"] = True
