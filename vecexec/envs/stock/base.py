"""The base class for the batched twins of Gymnasium's own envs."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from vecexec._engine.hooks import Hooks
from vecexec._engine.stand_in import CannotServe
from vecexec._util.trees import Array
from vecexec.envs.twins import Results, reset_with_states, stack_states

_DOUBLES = {float, np.float64, int, np.int64, bool}  # with which NumPy computes as with a float64
_FLOATS = {np.dtype(np.float32), np.dtype(np.float64)}


class StockTwin:
    """A batch of `size` copies of the Gymnasium env `env`, from which it reads all settings.

    The results must equal the env's bit for bit. So a subclass does the env's floating-point
    operations in the same order and precision. Where it cannot do what the env would, it raises
    `CannotServe`, and single envs take over.
    """

    packages: ClassVar[tuple[str, ...]] = ("gymnasium",)  # whose releases decide the bits
    hooks: ClassVar[dict[str, Sequence[Any]]]  # those whose work it can do, by argument
    attributes: ClassVar[Sequence[str]] = ()  # that `set_attributes` may change in each row
    fewest_rows = 1  # with which it is faster than single envs

    def __init__(self, env: Any, size: int, threads: int, hooks: Hooks) -> None:
        self.env = env
        self.size = size
        self._hooks = hooks
        self._rngs: dict[int, np.random.Generator] = {}
        self._no_rows = np.zeros(size, bool)
        self._constants = np.repeat(np.array([self._read_constants()]).T, size, 1)
        self._all_constants = tuple(self._constants)

    # For a subclass

    def constants(self, env: Any) -> Sequence[Any]:
        """Return the numbers that a step needs of `env`. A step gets each as an array."""
        raise NotImplementedError

    def step(self, rows: Array, actions: Array) -> Results:
        raise NotImplementedError

    def get_states(self, rows: Array) -> Array:
        raise NotImplementedError

    def hand_over(self, row: int, env: Any) -> None:
        raise NotImplementedError

    def _start(self, rows: Array, seeds: Sequence[int | None], options: Sequence[Any]) -> Any:
        """Start an episode in each of `rows`, and return the observations and infos."""
        raise NotImplementedError

    def _set_states(self, rows: Array, states: Array) -> Array:
        """Put `rows` into `states`, and return the observations."""
        raise NotImplementedError

    def _constants_of(self, rows: Array) -> Any:
        return self._all_constants if len(rows) == self.size else self._constants.take(rows, 1)

    def _never(self, rows: Array) -> Array:
        return self._no_rows if len(rows) == self.size else self._no_rows[: len(rows)]

    # For the shard

    def set_tasks(self, rows: Array, tasks: Sequence[Any]) -> None:
        """Give each task to `self.env`, and copy the resulting constants into the task's row."""
        check_dicts(tasks)
        give, previous, constants = self._hooks.set_task, object(), []
        for task in tasks:
            if task is not previous:
                if give is None:
                    self.env.set_task(task)
                elif others := task.keys() - self.attributes:
                    raise CannotServe(f"a task sets {min(others)}")
                else:
                    give(self.env, task)
                previous, found = task, self._read_constants()
            constants.append(found)
        self._constants[:, rows] = np.array(constants).T

    def _read_constants(self) -> list[float]:
        constants = self.constants(self.env)
        if not _DOUBLES.issuperset(map(type, constants)):
            raise CannotServe("an attribute is neither a float64 nor an integer")
        return list(map(float, constants))

    def reset(self, rows: Array, seeds: Sequence[int | None], options: Sequence[Any]) -> Any:
        if not callable(self._hooks.init_state):
            return self._start(rows, seeds, options)
        start = functools.partial(self._start, rows, seeds)
        return reset_with_states(rows, options, start, self._start_from)

    def _start_from(self, rows: Array, states: Sequence[Any]) -> Array:
        """Unlike our own envs, Gymnasium's take a state that is not finite, so this does too."""
        return self._set_states(rows, stack_states(rows, states, like=self.get_states(rows[:1])[0]))


def check_dicts(tasks: Sequence[Any]) -> None:
    if not all(isinstance(task, Mapping) for task in tasks):
        raise CannotServe("a task is no dict")


def check_floats(actions: Array) -> None:
    if actions.dtype not in _FLOATS:
        raise CannotServe(f"the actions are of {actions.dtype}")


def squared(values: Array) -> Array:
    """Square each value as the env's `x ** 2` does.

    For a scalar, that calls the C library's `pow`, whose result is not always that of `x * x`.
    """
    squares: Array = np.float_power(values, 2.0)
    return squares


def clipped(values: Any, low: Any, high: Any) -> Array:
    """Clip as `np.clip` does, in half the time."""
    within: Array = np.minimum(np.maximum(values, low), high)
    return within
