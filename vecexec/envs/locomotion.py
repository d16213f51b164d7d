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
    """Replaces the forward term of the stock reward by `_progress(info)`."""

    _DEFAULT: dict[str, float]

    def __init__(self, **kwargs: Any) -> None:
        with quiet_mujoco():
            super().__init__(**kwargs)
        EzPickle.__init__(self, **kwargs)  # type: ignore[arg-type]
        self.set_task({})

    def set_task(self, task: Any) -> None:
        self._task = fields(task, self._DEFAULT)

    def _progress(self, info: dict[str, Any]) -> Any:
        raise NotImplementedError

    def step(self, action: Any) -> Any:
        observation, _, terminated, truncated, info = super().step(action)  # type: ignore[misc]
        info["reward_forward"] = self._progress(info)
        reward = sum(value for key, value in info.items() if key.startswith("reward_"))
        return observation, reward, terminated, truncated, info


class HalfCheetahVel(_Walker, HalfCheetahEnv):
    """Run at the task's `velocity`, drawn from [0, 3]."""

    _DEFAULT = {"velocity": 0.0}

    def _draw(self, rng: np.random.Generator) -> dict[str, float]:
        return batched_cheetah.draw("velocity", rng)

    def _progress(self, info: dict[str, Any]) -> Any:
        return batched_cheetah.progress("velocity", info["x_velocity"], self._task["velocity"])


class HalfCheetahDir(_Walker, HalfCheetahEnv):
    """Run in the task's `direction`, 1 or -1."""

    _DEFAULT = {"direction": 1.0}

    def _draw(self, rng: np.random.Generator) -> dict[str, float]:
        return batched_cheetah.draw("direction", rng)

    def _progress(self, info: dict[str, Any]) -> Any:
        return batched_cheetah.progress("direction", info["x_velocity"], self._task["direction"])


class AntDir(_Walker, AntEnv):
    """Walk in the task's `direction`, an angle drawn from [0, 2π)."""

    _DEFAULT = {"direction": 0.0}

    def _draw(self, rng: np.random.Generator) -> dict[str, float]:
        return {"direction": rng.uniform(0, 2 * math.pi)}

    def _progress(self, info: dict[str, Any]) -> Any:
        angle = self._task["direction"]
        return info["x_velocity"] * math.cos(angle) + info["y_velocity"] * math.sin(angle)
