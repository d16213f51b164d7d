"""Bernoulli bandits."""

from __future__ import annotations

from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete

from vecexec._base import checks
from vecexec._base.trees import Array
from vecexec.envs.family import TaskFamily, vector


class BernoulliBandit(TaskFamily, gymnasium.Env[Array, Any]):
    """An episode is one pull of one of `arms`. A task is each arm's chance to pay 1."""

    def __init__(self, arms: int = 5) -> None:
        self.arms = checks.integer("arms", arms)
        self.observation_space = Box(0.0, 1.0, (1,), np.float32)
        self.action_space = Discrete(arms)
        self._task = np.full(arms, 0.5)

    def draw_task(self, rng: np.random.Generator) -> Array:
        """(arms,) uniform chances from `rng`."""
        return rng.uniform(size=self.arms)

    def set_task(self, task: Any) -> None:
        """`task` is the chances, (arms,)."""
        chances = vector(task, self.arms)
        if not ((chances >= 0) & (chances <= 1)).all():
            raise ValueError(f"task must hold chances between 0 and 1, got {chances}.")
        self._task = chances

    def reset(
        self, *, seed: int | None = None, options: Any = None
    ) -> tuple[Array, dict[str, Any]]:
        """Return the constant observation, (1,), and no infos. `seed` decides the payouts."""
        super().reset(seed=seed)
        return np.zeros(1, np.float32), {}

    def step(self, action: Any) -> tuple[Array, float, bool, bool, dict[str, Any]]:
        """Pull the arm `action`, which ends the episode. Return Gymnasium's five results."""
        if not 0 <= action < self.arms:
            raise ValueError(f"action must be an arm from 0 to {self.arms - 1}, got {action}.")
        reward = float(self.np_random.random() < self._task[action])
        return np.zeros(1, np.float32), reward, True, False, {}
