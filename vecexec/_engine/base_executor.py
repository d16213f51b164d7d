"""What all executors share, which is blocks of envs with a task each, and checks of user calls."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from vecexec._data.flat_space import Unusable, first_nan
from vecexec._engine.engine import Engine
from vecexec._engine.envs import warn
from vecexec._engine.factory import EnvFactory, count_listed
from vecexec._engine.fixed_settings import FixedSettings
from vecexec._engine.messages import NEXT_STEP, SAME_STEP, Autoreset
from vecexec._engine.settings import Settings
from vecexec._engine.step import Step
from vecexec._random import seeding
from vecexec._util import checks, pickling
from vecexec._util.closing import Closeable, raise_failure
from vecexec._util.trees import Array
from vecexec.errors import NotReady, StateError


def _count_envs(env: Any, num_tasks: int | None, envs_per_task: int) -> int:
    if num_tasks is not None:
        return checks.integer("num_tasks", num_tasks) * envs_per_task
    size = count_listed(env) or envs_per_task
    if size % envs_per_task:
        raise ValueError(
            f"env must have a multiple of envs_per_task={envs_per_task} entries, got {size}."
        )
    return size


class BaseExecutor(FixedSettings, Closeable):
    """The base class of executors, which owns the engine and the tasks.

    A subclass writes `reset` and `step` with the private methods here, and chooses the form of
    their results. The argument `native` is passed on to the `EnvFactory`.
    """

    def __init__(
        self,
        env: Any,
        num_tasks: int | None,
        envs_per_task: int,
        settings: Settings,
        autoreset: Autoreset = SAME_STEP,
        native: bool = False,
    ) -> None:
        self.envs_per_task = checks.integer("envs_per_task", envs_per_task)
        self._num_envs = _count_envs(env, num_tasks, self.envs_per_task)
        self.num_tasks = self._num_envs // self.envs_per_task
        self.max_path_length = settings.max_path_length
        self._autoreset = autoreset
        factory = EnvFactory(env, self.num_envs, settings, native=native)
        if not factory.capabilities.resets_rows and autoreset is not NEXT_STEP:
            raise ValueError(
                "This batched env resets its rows by itself, one step after they end, so it needs "
                f"an Executor with autoreset_mode=NEXT_STEP, got {autoreset.name}."
            )
        self._settings = settings
        self._engine = Engine(factory, settings)
        self._status = self._engine.status
        self._tasks: list[Any] = [None] * self.num_tasks
        self._task_draws = 0
        # For each env, the key from which `set_task` gets its random numbers. The key advances with
        # each task, and starts again from the seed of a seeded reset.
        self._task_keys: dict[int, int] = {}
        self._fix_settings()
        warn(self._engine.description)

    @property
    def num_envs(self) -> int:
        """The number of envs, which is `num_tasks` times `envs_per_task`."""
        return self._num_envs

    @property
    def tasks(self) -> list[Any]:
        """The current task of each block, or None for a block that has not been given one."""
        return list(self._tasks)

    @property
    def timesteps(self) -> Array:
        """The number of steps that each env has taken in its episode, as a new array."""
        self._engine.supervisor.check_open()
        return self._status.step_counts()

    @property
    def worker_pids(self) -> list[int]:
        """The process ids of the workers that are running."""
        return self._engine.supervisor.worker_pids

    def set_tasks(self, tasks: Sequence[Any] | Array, mask: Any = None) -> None:
        """Give each block of envs a task, without resetting the envs.

        Args:
            tasks: One picklable task for each block.
            mask: One boolean for each block. A block whose entry is false keeps its task.
        """
        tasks = checks.sequence("tasks", tasks)
        if len(tasks) != self.num_tasks:
            raise ValueError(
                f"set_tasks got {len(tasks)} tasks, but this executor has num_tasks="
                f"{self.num_tasks}. Pass one task per block of {self.envs_per_task} envs."
            )
        chosen = [True] * len(tasks) if mask is None else checks.mask("mask", mask, len(tasks))
        self._fan_out({k: tasks[k] for k in np.flatnonzero(chosen).tolist()}, self.envs_per_task)

    def sample_tasks(self, n: int) -> Any:
        """Return `n` tasks from the first env's `sample_tasks` method. No env's task is set."""
        key = seeding.branch(self._settings.root(), seeding.TASKS, 0, self._task_draws)
        tasks = self._engine.sample_tasks(key, checks.integer("n", n))
        self._task_draws += 1
        return tasks

    def close(self) -> None:
        """Close the envs, and end the workers unless they belong to a pool that you passed in."""
        raise_failure(self._engine.close())

    def _fan_out(self, tasks: dict[int, Any], width: int) -> None:
        """Give `tasks[k]` to the `k`-th block of `width` envs."""
        engine = self._engine
        engine.description.check_tasks(tasks.values())
        frozen = pickling.freeze_each(map(tasks.get, range(engine.size // width)), "tasks[{}]")
        rows = [row for k in tasks for row in range(k * width, (k + 1) * width)]
        with engine.serving():
            engine.begin_on(rows, list(tasks.values()))
            keys = {k: self._next_task_key(k * width) for k in tasks}
            blocks = [row // width for row in rows]
            engine.edit(rows, None, [frozen[k] for k in blocks], [keys[k] for k in blocks])
            for k, key in keys.items():
                self._task_keys[k * width] = key
            firsts = range(0, engine.size, self.envs_per_task)
            self._tasks = [tasks.get(row // width, old) for row, old in zip(firsts, self._tasks)]

    def _next_task_key(self, row: int) -> int:
        if row not in self._task_keys:
            first = seeding.branch(self._settings.root(), seeding.TASKS)
            self._task_keys[row] = seeding.child(first, row)
        return seeding.child(self._task_keys[row], seeding.NEXT_TASK)

    def _set_attribute(self, rows: list[int], name: str, values: Sequence[Any]) -> None:
        engine = self._engine
        if engine.factory.batched:
            raise TypeError("set_attr is for single envs, but env is Batched. Use set_tasks.")
        frozen = pickling.freeze_each(values, "values")
        with engine.serving():
            engine.begin_on(rows, values)
            engine.edit(rows, name, frozen, [None] * len(rows))

    # The methods below must be called inside the engine's `serving()`.

    def _prepare_reset(
        self, rows: Array, seeds: Sequence[Any], options: Sequence[Any], abandon: bool = True
    ) -> tuple[Array, list[Any], list[bytes | None]]:
        """Get ready to reset `rows`, and return the arguments for `Engine.reset`.

        Args:
            rows: The envs to reset.
            seeds: A seed or None for every env, including those that are not reset.
            options: The reset options or None for every env.
            abandon: Whether to drop the steps that are under way.
        """
        engine = self._engine
        given = {id(each): each for each in options if each is not None}
        frozen = {key: pickling.freeze(each, "options") for key, each in given.items()}
        if abandon and self._status.is_busy:
            self._status.expire()
        engine.begin_on(rows, list(given.values()))
        chosen = rows.tolist()
        self._task_keys |= {row: seeds[row] for row in chosen if seeds[row] is not None}
        return rows, [seeds[row] for row in chosen], [frozen.get(id(options[r])) for r in chosen]

    def _join_actions(self, actions: Any) -> Any:
        """Turn a sequence with one action per env into a batch."""
        space, count = self._engine.actions, self.num_envs
        try:
            return (
                actions if space.simple else space.join(checks.sequence("actions", actions, count))
            )
        except Unusable as error:
            raise ValueError(f"{error}. Pass one action for each of {count} envs.") from None

    def _send(self, actions: Any, ids: Array | None = None, raw_infos: bool = False) -> None:
        """Check a user's actions for the envs `ids`, in any order, and start their step."""
        engine = self._engine
        rows = None if ids is None else np.sort(ids)
        engine.begin()
        self._status.check_ready(self._autoreset, rows)
        count = engine.size if ids is None else len(ids)
        try:
            arrays = engine.actions.split_actions(actions, count)
        except Unusable as error:
            raise ValueError(f"{error}. Pass one action for each of {count} envs.") from None
        if (row := first_nan(arrays)) is not None:
            env = row if ids is None else ids[row]
            raise ValueError(f"actions must be numbers, got NaN for env {env}.")
        if ids is not None:
            order = ids.argsort()
            arrays = [array.take(order, 0) for array in arrays]
        self._start_step(arrays, None if count == engine.size else rows, raw_infos)

    def _start_step(self, arrays: list[Array], rows: Array | None, raw_infos: bool) -> None:
        self._engine.send(arrays, self._autoreset, rows, raw_infos)

    def _receive(self, min_rows: int | None = None) -> Step:
        return self._engine.receive(min_rows)

    def _finish_step(self, timeout: float | None = None) -> Step:
        """Wait for a step that was started in all envs, and return its results."""
        engine = self._engine
        count = len(self._status.stepping())
        if not count:
            raise StateError("No step is under way. Call step_async(actions) first.")
        if count < engine.size:
            raise StateError(f"Only {count} of {engine.size} envs are stepping. Call recv().")
        if timeout is not None and not engine.wait(timeout):
            raise NotReady(f"The step has not ended within {timeout:g} s. Call step_wait() again.")
        return self._receive()

    def _final_observations(self, step: Step) -> Array:
        """Return an object array with the last observation of each ended episode, and else None."""
        finals = np.empty(len(step.rows), object)
        if step.finals:
            each = self._engine.observations.rows(step.finals)
            for position, observation in zip(step.ended.tolist(), each):
                finals[position] = observation
        return finals
