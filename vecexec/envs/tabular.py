"""The bandits and the tabular MDPs of RL²."""

from __future__ import annotations

from typing import Any

import numpy as np
from gymnasium import spaces

from vecexec._util import checks
from vecexec._util.trees import Array
from vecexec.envs import pictures
from vecexec.envs.small import Small


class Bandit(Small):
    """An episode is one pull. A task is the arms' means, each drawn from [0, 1].

    With `rewards="gaussian"`, a reward is its mean plus noise of deviation `std`, and not 0 or 1.
    """

    fewest_rows = 10

    def __init__(
        self,
        arms: int = 5,
        rewards: str = "bernoulli",
        std: float = 1.0,
        render_mode: str | None = None,
    ) -> None:
        if rewards not in ("bernoulli", "gaussian"):
            raise ValueError(f'rewards must be "bernoulli" or "gaussian", got {rewards!r}.')
        self.arms = checks.integer("arms", arms)
        self.std = checks.number("std", std) if rewards == "gaussian" else None
        self.observation_space = spaces.Box(0.0, 1.0, (1,), np.float32)
        self.action_space = spaces.Discrete(arms)
        super().__init__(render_mode)

    def draw_task(self, rng: np.random.Generator) -> Array:
        return rng.random(self.arms)

    def _draw_tasks(self, rng: np.random.Generator, n: int) -> list[Any]:
        is_ours = type(self).draw_task is Bandit.draw_task
        return list(rng.random((n, self.arms))) if is_ours else super()._draw_tasks(rng, n)

    def check_task(self, task: Any) -> None:
        if not self._are_all_right(task):
            raise ValueError(f"task must hold chances between 0 and 1, got {task.tolist()}.")

    def _are_all_right(self, tasks: Any) -> bool:
        return self.std is not None or bool(0 <= tasks.min() <= tasks.max() <= 1)

    def _move(self, rows: Any, actions: Any) -> tuple[Any, Any, dict[str, Any]]:
        means = self._tasks.take(rows * self.arms + actions)
        if self.std is None:
            return self._noise.uniform(rows) < means, True, {}
        return means + self.std * self._noise.normal(rows), True, {}

    def _observe(self, rows: Any) -> Any:
        return np.zeros(1 if type(rows) is int else (len(rows), 1), np.float32)

    def _is_state(self, states: Array) -> Any:
        return states == 0

    def _picture(self) -> Array:
        return pictures.bars(self._tasks[0])


class TabularMDP(Small):
    """From state 0, seen as a one-hot vector. A reward is its mean plus standard normal noise.

    A task has `transitions`, of shape (states, actions, states) and drawn from a flat Dirichlet
    distribution, and `rewards_mean`, of shape (states, actions) and drawn from N(1, 1).
    """

    def __init__(self, states: int = 10, actions: int = 5, render_mode: str | None = None) -> None:
        self._shape = checks.integer("states", states), checks.integer("actions", actions)
        self._one_hot = np.eye(states, dtype=np.float32)
        self.observation_space = spaces.Box(0.0, 1.0, (states,), np.float32)
        self.action_space = spaces.Discrete(actions)
        super().__init__(render_mode)

    def draw_task(self, rng: np.random.Generator) -> dict[str, Array]:
        transitions = rng.dirichlet(np.ones(self._shape[0]), self._shape)
        return {"transitions": transitions, "rewards_mean": rng.normal(1.0, 1.0, self._shape)}

    def check_task(self, task: Any) -> None:
        chances = task["transitions"]
        if chances.min() < 0 or abs(chances.sum(-1) - 1).max() > 1e-5:
            raise ValueError(
                "task must have transitions that are chances and sum to 1 along their last axis, "
                f"got a least one of {chances.min():g} and sums from {chances.sum(-1).min():g} to "
                f"{chances.sum(-1).max():g}."
            )

    def _move(self, rows: Any, actions: Any) -> tuple[Any, Any, dict[str, Any]]:
        choice = rows, self._states[rows, 0], actions
        rewards = self._tasks["rewards_mean"][choice] + self._noise.normal(rows)
        thresholds = self._tasks["transitions"][choice][..., :-1].cumsum(-1)
        self._states[rows, 0] = (self._noise.uniform(rows) >= thresholds.T).sum(0)
        return rewards, False, {}

    def _observe(self, rows: Any) -> Any:
        return self._one_hot.take(self._states[rows, 0], 0)

    def _is_state(self, states: Array) -> Any:
        return (states >= 0) & (states < self._shape[0])

    def _picture(self) -> Array:
        """The best mean reward of each state."""
        return pictures.bars(self._tasks["rewards_mean"][0].max(1) / 4, int(self._states[0, 0]))
