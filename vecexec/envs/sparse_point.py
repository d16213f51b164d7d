"""PEARL's point robot with a sparse reward."""

from __future__ import annotations

from typing import Any

import numpy as np
from gymnasium import spaces

from vecexec._util import checks
from vecexec._util.trees import Array
from vecexec.envs import pictures
from vecexec.envs.family import from_normalized
from vecexec.envs.small import Small

_REACH = 0.1  # per step and axis
_VIEW = 2.8  # the side of the picture


class SparsePoint(Small):
    """From the origin to the task's `goal`, one of 100 on the upper unit half circle.

    The reward is 1 minus the distance within `goal_radius` of it, and 0 elsewhere. With
    `dense=True` it is minus the distance. The info has both. With `normalized_actions`, actions
    are in ±1, and are scaled to a step of up to 0.1.
    """

    _STATE_SIZE = 2
    _STATE_DTYPE = np.float64

    def __init__(
        self,
        goal_radius: float = 0.2,
        dense: bool = False,
        render_mode: str | None = None,
        *,
        normalized_actions: bool = False,
    ) -> None:
        self.goal_radius = checks.number("goal_radius", goal_radius)
        self.dense = dense
        angles = np.linspace(0, np.pi, 100)
        self.goals = np.stack([np.cos(angles), np.sin(angles)], 1)
        self.observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float64)
        self._normalizes = checks.flag("normalized_actions", normalized_actions)
        bound = 1 if self._normalizes else _REACH
        self.action_space = spaces.Box(-bound, bound, (2,), np.float32)
        super().__init__(render_mode)

    def draw_task(self, rng: np.random.Generator) -> dict[str, Array]:
        return {"goal": self.goals[rng.choice(len(self.goals))].copy()}

    def every_task(self) -> list[Any]:
        return [{"goal": goal.copy()} for goal in self.goals]

    def _move(self, rows: Any, actions: Any) -> tuple[Any, Any, dict[str, Any]]:
        if np.isnan(actions).any():  # or the reward would be 0, as if the point were far away
            raise self._refuse(actions)
        if self._normalizes:
            actions = from_normalized(actions, -_REACH, _REACH)
        self._states[rows] += np.minimum(np.maximum(actions, -_REACH), _REACH)
        x, y = (self._states[rows] - self._tasks["goal"][rows]).T
        distance = np.sqrt(x * x + y * y)
        sparse = np.where(distance <= self.goal_radius, 1 - distance, 0.0)[()]
        infos = {"dense_reward": -distance, "sparse_reward": sparse}
        return -distance if self.dense else sparse, False, infos

    def _observe(self, rows: Any) -> Any:
        return self._states.take(rows, 0)

    def _picture(self) -> Array:
        picture = pictures.blank()
        discs = [(goal, 0.015, pictures.LINE) for goal in self.goals[::3]]
        discs += [(self._tasks["goal"][0], self.goal_radius, pictures.GOAL)]
        discs += [(self._states[0], 0.07, pictures.AGENT)]
        for (x, y), radius, color in discs:
            pictures.disc(picture, 0.5 + x / _VIEW, 0.65 - y / _VIEW, radius / _VIEW, color)
        return picture
