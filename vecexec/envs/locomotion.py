"""MuJoCo walkers with a target velocity or direction. `kwargs` go to the Gymnasium v5 env."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from gymnasium.envs.mujoco.ant_v5 import AntEnv
from gymnasium.envs.mujoco.half_cheetah_v5 import HalfCheetahEnv
from gymnasium.utils import EzPickle

from vecexec.envs import batched_cheetah
from vecexec.envs.family import TaskFamily, fields, quiet_mujoco


class _Walker(TaskFamily):
    """A stock env whose reward has another forward term."""

    _DEFAULT: dict[str, float]

    def __init__(self, **kwargs: Any) -> None:
        with quiet_mujoco():
            super().__init__(**kwargs)
        EzPickle.__init__(self, **kwargs)  # type: ignore[arg-type]
        self.set_task({})

    def set_task(self, task: Any) -> None:
        self._task = fields(task, self._DEFAULT)


class _Cheetah(_Walker, HalfCheetahEnv):
    """The stock env's results, in fewer calls of NumPy."""

    _GOAL: str

    def draw_task(self, rng: np.random.Generator) -> dict[str, float]:
        return batched_cheetah.draw(self._GOAL, rng)

    def _get_rew(self, x_velocity: float, action: Any) -> tuple[Any, dict[str, Any]]:
        forward = batched_cheetah.progress(self._GOAL, x_velocity, self._task[self._GOAL])
        control = -self.control_cost(action)
        return forward + control, {"reward_forward": forward, "reward_ctrl": control}

    def control_cost(self, action: Any) -> Any:
        return self._ctrl_cost_weight * np.add.reduce(np.square(action))

    def _get_obs(self) -> Any:
        skipped = 1 if self._exclude_current_positions_from_observation else 0
        return np.concatenate((self.data.qpos[skipped:], self.data.qvel))


class HalfCheetahVel(_Cheetah):
    """Run at the task's `velocity`, drawn from [0, 3]."""

    _GOAL = "velocity"
    _DEFAULT = {"velocity": 0.0}


class HalfCheetahDir(_Cheetah):
    """Run in the task's `direction`, 1 or -1."""

    _GOAL = "direction"
    _DEFAULT = {"direction": 1.0}


class AntDir(_Walker, AntEnv):
    """Walk in the task's `direction`, an angle drawn from [0, 2π)."""

    _DEFAULT = {"direction": 0.0}

    def draw_task(self, rng: np.random.Generator) -> dict[str, float]:
        return {"direction": rng.uniform(0, 2 * math.pi)}

    def step(self, action: Any) -> Any:
        stock: Any = super().step
        observation, _, terminated, truncated, info = stock(action)
        angle = self._task["direction"]
        forward = info["x_velocity"] * math.cos(angle) + info["y_velocity"] * math.sin(angle)
        info["reward_forward"] = forward
        reward = sum(value for key, value in info.items() if key.startswith("reward_"))
        return observation, reward, terminated, truncated, info
