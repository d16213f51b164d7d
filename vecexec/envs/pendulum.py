"""A pendulum with random physics."""

from __future__ import annotations

from typing import Any

import numpy as np
from gymnasium.envs.classic_control.pendulum import PendulumEnv

from vecexec.envs.family import TaskFamily, fields


class RandomPendulum(TaskFamily, PendulumEnv):
    """Pendulum-v1, whose task is a dict of `mass` and `length`, each drawn from [0.5, 1.5]."""

    def __init__(self, render_mode: str | None = None) -> None:
        PendulumEnv.__init__(self, render_mode)
        self.set_task({})

    def draw_task(self, rng: np.random.Generator) -> dict[str, float]:
        return {"mass": rng.uniform(0.5, 1.5), "length": rng.uniform(0.5, 1.5)}

    def set_task(self, task: Any) -> None:
        task = fields(task, {"mass": 1.0, "length": 1.0})
        if not all(0 < value < np.inf for value in task.values()):
            raise ValueError(f"task must have a positive mass and length, got {task}.")
        self._task, self.m, self.l = task, task["mass"], task["length"]
