"""2-D point navigation, one by one and batched. The two agree bit for bit."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box

from vecexec._util import trees
from vecexec._util.trees import Array
from vecexec.envs.family import TaskFamily, about_row, vector

_REACH = 0.1  # per step and axis


def _clipped(actions: Array) -> Any:
    return np.minimum(np.maximum(actions, -_REACH), _REACH)  # in half the time of np.clip


class _Plane(TaskFamily):
    def __init__(self, start_noise: float) -> None:
        self.start_noise = start_noise
        self.single_observation_space = Box(-np.inf, np.inf, (2,), np.float64)
        self.single_action_space = Box(-_REACH, _REACH, (2,), np.float64)

    def draw_task(self, rng: np.random.Generator) -> Array:
        """Draw a goal, which is an array of two numbers, from the generator `rng`."""
        return rng.uniform(-0.5, 0.5, 2)

    def _start(self, rng: np.random.Generator) -> Array:
        return rng.uniform(-self.start_noise, self.start_noise, 2)


class PointNavigation(_Plane, gymnasium.Env[Array, Array]):
    """A point in the plane that must find a goal which it cannot see.

    The observation is the point's position. An action moves it by up to 0.1 along each axis, and
    the reward is minus its distance to the goal. A task is the goal: two numbers, each drawn from
    between -0.5 and 0.5. Episodes never end by themselves.

    Args:
        start_noise: How far from the origin an episode may start, along each axis.
    """

    def __init__(self, start_noise: float = 0.0) -> None:
        super().__init__(start_noise)
        self.observation_space = self.single_observation_space
        self.action_space = self.single_action_space
        self._task = np.zeros(2)
        self._position = np.zeros(2)

    def set_task(self, task: Any) -> None:
        """Set the goal to `task`, which is two numbers."""
        self._task = vector(task, 2)

    def reset(
        self, *, seed: int | None = None, options: Any = None
    ) -> tuple[Array, dict[str, Any]]:
        """Start an episode, and return the position and an empty dict of infos."""
        super().reset(seed=seed)
        self._position = self._start(self.np_random) if self.start_noise else np.zeros(2)
        return self._position.copy(), {}

    def step(self, action: Array) -> tuple[Array, float, bool, bool, dict[str, Any]]:
        """Move the point by `action`, which is two numbers, and return Gymnasium's five results."""
        self._position += _clipped(action)
        x, y = (self._position - self._task).tolist()
        return self._position.copy(), -math.sqrt(x * x + y * y), False, False, {}


class BatchedPointNavigation(_Plane):
    """Many copies of `PointNavigation` as one batched env, for `vecexec.Batched`.

    Args:
        n: The number of copies, which are called rows.
        start_noise: How far from the origin an episode may start, along each axis.
    """

    def __init__(self, n: int, start_noise: float = 0.0) -> None:
        super().__init__(start_noise)
        self._task = np.zeros((n, 2))
        self._positions = np.zeros((n, 2))
        self._rngs: dict[int, np.random.Generator] = {}

    def set_tasks(self, rows: Array, tasks: Sequence[Any]) -> None:
        """Give each of `rows` its goal from `tasks`."""
        goals: dict[int, Array] = {}  # many rows share one task
        tasks = list(tasks)
        for row, task in zip(rows.tolist(), tasks):
            try:
                if id(task) not in goals:
                    goals[id(task)] = vector(task, 2)
            except ValueError as error:
                raise about_row(row, error) from None
        self._task[rows] = [goals[id(task)] for task in tasks]

    def reset(self, rows: Array, seeds: Sequence[int | None], options: Any) -> tuple[Array, Any]:
        """Start an episode in each of `rows`, and return their positions and an empty dict."""
        self._positions[rows] = 0.0
        for row, seed in zip(rows.tolist(), seeds) if self.start_noise else ():
            if seed is not None or row not in self._rngs:
                self._rngs[row] = np.random.default_rng(seed)
            self._positions[row] = self._start(self._rngs[row])
        return self._positions[rows], {}

    def step(self, rows: Array, actions: Array) -> tuple[Array, Array, Array, Array, Any]:
        """Move each of `rows` by its action, and return the five results of a vector env."""
        which = trees.index_of(rows)
        self._positions[which] += _clipped(actions)
        positions = self._positions[which]
        squares = np.square(positions - self._task[which])
        never = np.zeros(len(rows), bool)
        return positions, -np.sqrt(squares[:, 0] + squares[:, 1]), never, never, {}

    def hand_over(self, row: int, env: Any) -> None:
        """Put the single `env` into the state of `row`. Only the engine calls this."""
        env._position = self._positions[row].copy()
        if row in self._rngs:
            env.np_random.bit_generator.state = self._rngs[row].bit_generator.state
