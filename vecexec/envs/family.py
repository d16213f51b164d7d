"""What our meta envs share."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np

from vecexec._util import checks, trees

E = TypeVar("E", bound=BaseException)


class TaskFamily:
    """A subclass gives `draw_task(rng)`, and keeps its task in `_task`."""

    _task: Any

    def draw_task(self, rng: np.random.Generator) -> Any:
        """One task, from `rng`."""
        raise NotImplementedError

    def sample_tasks(self, n: int, seed: int | np.random.Generator | None = None) -> list[Any]:
        """`n` tasks, from `seed` or else from `np.random`. The env's own stream is not touched."""
        rng = np.random.default_rng(np.random.randint(2**31, size=4) if seed is None else seed)
        return self._draw_tasks(rng, checks.integer("n", n))

    def _draw_tasks(self, rng: np.random.Generator, n: int) -> list[Any]:
        return [self.draw_task(rng) for _ in range(n)]

    def get_task(self) -> Any:
        """The task that the env holds."""
        return trees.snapshot(self._task)


def about_row(row: int, error: E) -> E:
    """Mark a batched env's error, so that a sampler can say which episode it is about."""
    vars(error)["vecexec_row"] = int(row)
    return error


def vector(task: Any, size: int) -> Any:
    array = np.array(task, np.float64)
    if array.shape != (size,) or not math.isfinite(sum(array.tolist())):
        raise ValueError(f"task must be {size} numbers, all finite, got {checks.shown(task)}.")
    return array


def fields(task: Any, known: Mapping[str, float]) -> dict[str, float]:
    """A dict task, with the defaults `known` for what it leaves out."""
    if not isinstance(task, Mapping) or not task.keys() <= known.keys():
        raise ValueError(
            f"task must be a dict with keys of {list(known)}, got {checks.shown(task)}."
        )
    return {name: float(task.get(name, default)) for name, default in known.items()}


def from_normalized(actions: Any, low: Any, high: Any) -> Any:
    """From ±1 to these bounds, as PEARL and VariBAD scale them."""
    return (high + low) / 2 + (high - low) / 2 * np.asarray(actions, np.float64)
