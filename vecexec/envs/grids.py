"""Grids with goals that the agent cannot see. The cell (a, b) has the number a * size + b."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np
from gymnasium import spaces

from vecexec._util import checks
from vecexec._util.trees import Array
from vecexec.envs import pictures
from vecexec.envs.small import Small

Cell = tuple[int, int]


class _Grid(Small):
    _MOVES: list[Cell]  # what each action adds to a cell

    def __init__(self, size: int, render_mode: str | None) -> None:
        self.size = size
        self._cells = list(itertools.product(range(size), range(size)))
        targets = np.clip(np.array(self._cells)[:, None] + self._MOVES, 0, size - 1)
        self._next = targets[..., 0] * size + targets[..., 1]  # by cell and action
        self.action_space = spaces.Discrete(5)
        super().__init__(render_mode)

    def check_task(self, task: Any) -> None:
        for name, cell in task.items():
            if not all(0 <= part < self.size and part % 1 == 0 for part in cell.tolist()):
                raise ValueError(
                    f"task must have a {name} of two whole numbers from 0 to {self.size - 1}, "
                    f"got {cell.tolist()}."
                )

    def _widen(self, size: int, threads: int | None) -> None:
        super()._widen(size, threads)
        self._numbers = {name: np.zeros(size, np.int64) for name in self._tasks}

    def _set_tasks(self, rows: Array, tasks: Any) -> None:
        super()._set_tasks(rows, tasks)
        for name, cells in self._tasks.items():
            self._numbers[name][rows] = cells[rows, 0] * self.size + cells[rows, 1]

    def _walk(self, rows: Any, actions: Any) -> Any:
        """Return the new cells' numbers."""
        cells = self._states[rows, 0] = self._next[self._states[rows, 0], actions]
        return cells

    def _observe(self, rows: Any) -> Any:
        return self._states[rows, 0]

    def _is_state(self, states: Array) -> Any:
        return (states >= 0) & (states < [self.size**2, 2][: self._STATE_SIZE])

    def _draw(self, **colors: pictures.Color) -> Array:
        marks: Any = [
            (*self._cells[self._numbers[name][0]], color) for name, color in colors.items()
        ]
        return pictures.grid(self.size, marks, self._cells[self._states[0, 0]])


class Gridworld(_Grid):
    """VariBAD's grid. From (0, 0), the reward is 1 on the task's `goal` and -0.1 elsewhere.

    The observation is (x, y). The actions are stay, up, right, down and left.
    """

    _MOVES = [(0, 0), (0, 1), (1, 0), (0, -1), (-1, 0)]

    def __init__(self, size: int = 5, render_mode: str | None = None) -> None:
        size = checks.integer("size", size, 3)
        self.observation_space = spaces.Box(0, size - 1, (2,), np.float32)
        self.goals = [cell for cell in itertools.product(range(size), range(size)) if max(cell) > 1]
        super().__init__(size, render_mode)
        self._coordinates = np.array(self._cells, np.float32)

    def draw_task(self, rng: np.random.Generator) -> dict[str, Cell]:
        return {"goal": self.goals[rng.choice(len(self.goals))]}

    def every_task(self) -> list[Any]:
        return [{"goal": goal} for goal in self.goals]

    def _move(self, rows: Any, actions: Any) -> tuple[Any, Any, dict[str, Any]]:
        on_goal = self._walk(rows, actions) == self._numbers["goal"][rows]
        return np.where(on_goal, 1.0, -0.1), False, {}

    def _observe(self, rows: Any) -> Any:
        return self._coordinates.take(self._states[rows, 0], 0)

    def _picture(self) -> Array:
        return np.rot90(self._draw(goal=pictures.GOAL)).copy()  # x to the right, and y upwards


class _Room(_Grid):
    """Cells are (row, column), and the observation is the cell's number."""

    _MOVES = [(0, 0), (-1, 0), (0, 1), (1, 0), (0, -1)]  # stay, up, right, down, left

    def __init__(self, size: int = 9, render_mode: str | None = None) -> None:
        size = checks.integer("size", size, 2)
        self.observation_space = spaces.Discrete(size**2)
        super().__init__(size, render_mode)


class DarkRoom(_Room):
    """From the centre, the reward is 1 for each step that ends on the task's `goal`."""

    def draw_task(self, rng: np.random.Generator) -> dict[str, Cell]:
        return {"goal": self._cells[rng.choice(len(self._cells))]}

    def every_task(self) -> list[Any]:
        return [{"goal": goal} for goal in self._cells]

    def _start(self, rows: Any) -> None:
        self._states[rows] = self.size // 2 * (self.size + 1)

    def _move(self, rows: Any, actions: Any) -> tuple[Any, Any, dict[str, Any]]:
        return self._walk(rows, actions) == self._numbers["goal"][rows], False, {}

    def _picture(self) -> Array:
        return self._draw(goal=pictures.GOAL)


class KeyToDoor(_Room):
    """From a random cell: 1 for the task's `key`, and then 1 for its `door`, which ends it."""

    _STATE_SIZE = 2  # the cell, and whether the agent has the key

    def draw_task(self, rng: np.random.Generator) -> dict[str, Cell]:
        key, door = rng.choice(len(self._cells), 2, replace=False)
        return {"key": self._cells[key], "door": self._cells[door]}

    def every_task(self) -> list[Any]:
        return [{"key": key, "door": door} for key, door in itertools.permutations(self._cells, 2)]

    def _start(self, rows: Any) -> None:
        self._states[rows, 0] = np.floor(self._noise.uniform(rows) * self.size**2)
        self._states[rows, 1] = 0

    def _move(self, rows: Any, actions: Any) -> tuple[Any, Any, dict[str, Any]]:
        cells = self._walk(rows, actions)
        had_key = self._states[rows, 1] == 1
        finds_key = (cells == self._numbers["key"][rows]) & ~had_key
        has_key = self._states[rows, 1] = had_key | finds_key
        opens_door = (cells == self._numbers["door"][rows]) & has_key
        return 1.0 * finds_key + opens_door, opens_door, {"has_key": has_key}

    def _picture(self) -> Array:
        key = pictures.PAPER if self._states[0, 1] else pictures.KEY
        return self._draw(key=key, door=pictures.GOAL)
