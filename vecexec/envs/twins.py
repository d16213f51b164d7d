"""Envs that are written once, and run both as a Gymnasium env and as its batched twin.

A subclass of `Twin`, called a definition, keeps its arrays with one row per env. A new instance has
one row, and is the ordinary single env. `BatchedTwin` widens an instance to many rows and calls the
same methods on it, so the two give the same results.
"""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np

from vecexec._engine.batched import RowAnswers
from vecexec._engine.factory import Batched
from vecexec._engine.hooks import INIT_STATE
from vecexec._util import checks, machine
from vecexec._util.trees import Array
from vecexec.envs.family import TaskFamily, about_row
from vecexec.protocols import BatchedEnv

# Observations, rewards, terminated, truncated and infos
Results = tuple[Any, Any, Any, Any, dict[str, Any]]

FIRST = np.array([0])  # the rows of the single env
_WHOLE = ""  # the name of a task that is an array, and no dict


class Twin(TaskFamily, gymnasium.Env[Any, Any]):
    """The base class of definitions.

    A task is an array of numbers, or a dict of numbers and arrays. All tasks have the same shapes.
    `self._tasks` has the form of a task, with a row for each env in every array.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 4}
    fewest_rows = 2  # with which the batched twin is faster than single envs

    def __init__(self, render_mode: str | None) -> None:
        modes = self.metadata["render_modes"]
        if render_mode is not None and render_mode not in modes:
            raise ValueError(f"render_mode must be None or one of {modes}, got {render_mode!r}.")
        self.render_mode = render_mode
        example = _parts(self.draw_task(np.random.default_rng(0)))
        self._shapes = {name: np.shape(value) for name, value in example.items()}
        self._widen(1, threads=None)
        self.set_task(self.default_task())

    # For a definition

    def default_task(self) -> Any:
        """Return the task that a new env starts with."""
        return self.draw_task(np.random.default_rng(0))

    def check_task(self, task: Any) -> None:
        """Raise a `ValueError` for a task whose form is right, but whose values are not."""

    def _are_all_right(self, tasks: Any) -> bool:
        """Return True if a quick look at stacked tasks shows that `check_task` accepts them all."""
        return False

    def every_task(self) -> list[Any] | None:
        """Return all tasks that `draw_task` can give, or None if they cannot be listed."""
        return None

    @classmethod
    def check_batchable(cls) -> None:
        """Raise if this installation cannot run the batched twin."""

    def _widen(self, size: int, threads: int | None) -> None:
        """Make room for `size` rows. `threads` is None for the single env."""
        self._columns = {name: np.zeros((size, *shape)) for name, shape in self._shapes.items()}
        self._tasks: Any = self._columns.get(_WHOLE, self._columns)

    def _reset_rows(self, rows: Array, seeds: Sequence[int | None]) -> Any:
        """Start an episode in each of `rows`, and return the observations."""
        raise NotImplementedError

    def _step_rows(self, rows: Array, actions: Array) -> Results:
        raise NotImplementedError

    def _get_states(self, rows: Array) -> Array:
        raise NotImplementedError

    def _set_states(self, rows: Array, states: Array) -> Any:
        """Put `rows` into `states`, and return the observations."""
        raise NotImplementedError

    def _hand_over(self, row: int, single: Any) -> None:
        """Put a single env, which has had the row's task and last seed, into the row's state."""
        raise NotImplementedError

    # Tasks and states

    def set_task(self, task: Any) -> None:
        """Give the env a task, which must have the same keys and shapes as those of `draw_task`.

        The env keeps a copy, so later changes of `task` do not reach it.
        """
        task = copy.deepcopy(task)
        self._set_tasks(FIRST, [task])
        self._task = task

    def _set_tasks(self, rows: Array, tasks: Sequence[Any]) -> None:
        """Give a task to each of `rows`. All tasks are checked before any is set."""
        columns = self._stacked(tasks)
        if columns is None or not self._are_all_right(_whole(columns)):
            arrays = map(self._arrays_of, tasks) if columns is None else _rows(columns)
            for row in rows.tolist():
                try:
                    self.check_task(_whole(next(arrays)))
                except ValueError as error:
                    raise about_row(row, error) from None
        assert columns is not None
        for name, column in self._columns.items():
            column[rows] = columns[name]

    def _stacked(self, tasks: Sequence[Any]) -> dict[str, Array] | None:
        """Stack the entries of `tasks` by name. Return None if a task has the wrong form."""
        parts = list(map(_parts, tasks))
        if any(each.keys() != self._shapes.keys() for each in parts):
            return None
        try:
            columns = {name: np.array([each[name] for each in parts]) for name in self._shapes}
        except ValueError:  # ragged
            return None
        for name, column in columns.items():
            is_numeric = column.dtype.kind in "biuf" and np.isfinite(column).all()
            if not is_numeric or column.shape[1:] != self._shapes[name]:
                return None
        return columns

    def _arrays_of(self, task: Any) -> dict[str, Array]:
        if (columns := self._stacked([task])) is None:
            raise ValueError(
                f"task must be {_in_words(self._shapes)}, all finite, got {checks.shown(task)}."
            )
        return {name: column[0] for name, column in columns.items()}

    def _start_from(self, rows: Array, states: Sequence[Any]) -> Any:
        """Check a user's states, put `rows` into them, and return the observations."""
        stacked = stack_states(rows, states, like=self._get_states(rows[:1])[0])
        for index in np.flatnonzero(~np.isfinite(stacked).all(1)).tolist():
            error = ValueError(f"the state must be finite, got {checks.shown(states[index])}.")
            raise about_row(rows[index], error)
        return self._set_states(rows, stacked)


def stack_states(rows: Array, states: Sequence[Any], like: Array) -> Array:
    """Return a user's `states` for `rows` as one array. Each must have the shape of `like`."""
    stacked = np.empty((len(rows), *like.shape))
    for index, state in enumerate(states):
        try:
            if np.shape(state) != like.shape:
                raise ValueError(f"the state must have shape {like.shape}, got {np.shape(state)}.")
            stacked[index] = state
        except (TypeError, ValueError) as error:
            raise about_row(rows[index], error) from None
    return stacked


def reset_with_states(
    rows: Array,
    options: Sequence[Any],
    reset: Callable[[Sequence[Any]], tuple[Any, dict[str, Any]]],
    start_from: Callable[[Array, Sequence[Any]], Any],
) -> tuple[Any, dict[str, Any]]:
    """Reset `rows`, and then put each row whose options have an `init_state` into that state.

    Args:
        rows: The rows to reset.
        options: The reset options of each row, or None.
        reset: Takes the options without their states, and returns the observations and infos.
        start_from: Takes some rows and their states, and returns their observations.
    """
    if not any(options):
        return reset(options)
    others = [each and dict(each) for each in options]
    given = [index for index, each in enumerate(others) if each and INIT_STATE in each]
    states = [others[index].pop(INIT_STATE) for index in given]
    observations, infos = reset(others)
    if given:
        infos = {name: values.copy() for name, values in infos.items()}  # they may view the state
        observations[given] = start_from(rows[given], states)
    return observations, infos


def plain(value: Any) -> Any:
    """Make a NumPy boolean a `bool`, since Gymnasium's vector envs store the former as objects."""
    return bool(value) if type(value) is np.bool_ else value


def _parts(task: Any) -> Mapping[str, Any]:
    is_dict = type(task) is not np.ndarray and isinstance(task, Mapping)
    return task if is_dict else {_WHOLE: task}


def _rows(columns: dict[str, Array]) -> Iterator[dict[str, Array]]:
    return ({name: each[row] for name, each in columns.items()} for row in itertools.count())


def _whole(parts: dict[str, Any]) -> Any:
    return parts.get(_WHOLE, parts)


def _in_words(shapes: dict[str, tuple[int, ...]]) -> str:
    words = {
        name: f"numbers of shape {shape}" if shape else "a number" for name, shape in shapes.items()
    }
    if _WHOLE in words:
        return words[_WHOLE]
    return "a dict with " + " and ".join(f"{name!r}: {text}" for name, text in words.items())


class BatchedTwin:
    """A batched env with `size` rows of `definition`, which can no longer serve as a single env."""

    takes_array_of_seeds = True

    def __init__(self, definition: Twin, size: int, threads: int) -> None:
        self.definition = definition
        self.single_observation_space = definition.observation_space
        self.single_action_space = definition.action_space
        self.threads = min(threads, size)
        self._task = [definition.get_task()] * size
        definition._widen(size, self.threads)
        definition._set_tasks(np.arange(size), self._task)

    def sample_tasks(self, n: int, seed: int | np.random.Generator | None = None) -> list[Any]:
        return self.definition.sample_tasks(n, seed)

    def set_tasks(self, rows: Array, tasks: Sequence[Any]) -> None:
        self.definition._set_tasks(rows, tasks)
        for row, task in zip(rows.tolist(), tasks):
            self._task[row] = task

    def get_task(self) -> list[Any]:
        return RowAnswers(copy.deepcopy(self._task))

    def get_states(self, rows: Array) -> Array:
        return self.definition._get_states(rows)

    def reset(
        self, rows: Array, seeds: Sequence[int | None], options: Sequence[Any]
    ) -> tuple[Any, dict[str, Any]]:
        def reset(options: Sequence[Any]) -> tuple[Any, dict[str, Any]]:
            return self.definition._reset_rows(rows, seeds), {}

        return reset_with_states(rows, options, reset, self.definition._start_from)

    def step(self, rows: Array, actions: Array) -> Results:
        return self.definition._step_rows(rows, actions)

    def hand_over(self, row: int, env: Any) -> None:
        self.definition._hand_over(row, env)

    def close(self) -> None:
        self.definition.close()


class TwinMaker(Batched):
    """The factory of a batched twin, which `vecexec.envs.batched` returns."""

    has_states = True
    usual_size = 1024

    def __init__(
        self, cls: type[Twin], kwargs: dict[str, Any], limit: int | None, threads: int | None
    ) -> None:
        self._cls = cls
        self._kwargs = kwargs
        self.time_limit = limit
        self._threads = threads

    def build(self, size: int, limit: int | None) -> BatchedEnv:
        threads = self._threads or machine.threads()
        return BatchedTwin(self._cls(**self._kwargs), size, threads)
