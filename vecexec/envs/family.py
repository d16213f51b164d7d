"""The methods for tasks that all of vecexec's own envs share."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np

from vecexec._util import checks, trees

E = TypeVar("E", bound=BaseException)


class TaskFamily:
    """A mixin for an env with tasks. A subclass defines `draw_task`, and keeps its `_task`."""

    _task: Any

    def draw_task(self, rng: np.random.Generator) -> Any:
        """Draw one task from the generator `rng`."""
        raise NotImplementedError

    def sample_tasks(self, n: int, seed: int | np.random.Generator | None = None) -> list[Any]:
        """Draw tasks, without using the generator of the env's episodes.

        Args:
            n: The number of tasks.
            seed: A seed or a NumPy generator. With None, a seed is drawn from `np.random`.

        Returns:
            A list of `n` tasks.
        """
        rng = np.random.default_rng(np.random.randint(2**31, size=4) if seed is None else seed)
        return self._draw_tasks(rng, checks.integer("n", n))

    def _draw_tasks(self, rng: np.random.Generator, n: int) -> list[Any]:
        return [self.draw_task(rng) for _ in range(n)]

    def get_task(self) -> Any:
        """Return a copy of the task that the env holds."""
        return trees.snapshot(self._task)


def about_row(row: int, error: E) -> E:
    """Mark a batched env's error, so that a sampler can say which episode it is about."""
    vars(error)["vecexec_row"] = int(row)
    return error


def vector(task: Any, size: int) -> Any:
    """Return `task` as an array of `size` finite floats, or raise a `ValueError`."""
    array = np.array(task, np.float64)
    if array.shape != (size,) or not math.isfinite(sum(array.tolist())):
        raise ValueError(f"task must be {size} numbers, all finite, got {checks.shown(task)}.")
    return array


def fields(task: Any, known: Mapping[str, float]) -> dict[str, float]:
    """Check a task that is a dict, and fill in what it leaves out from the defaults `known`."""
    if not isinstance(task, Mapping) or not task.keys() <= known.keys():
        raise ValueError(
            f"task must be a dict with keys of {list(known)}, got {checks.shown(task)}."
        )
    return {name: float(task.get(name, default)) for name, default in known.items()}


def from_normalized(actions: Any, low: Any, high: Any) -> Any:
    """Scale actions from between -1 and 1 to between `low` and `high`, as PEARL and VariBAD do."""
    return (high + low) / 2 + (high - low) / 2 * np.asarray(actions, np.float64)
