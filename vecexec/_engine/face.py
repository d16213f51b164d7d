"""What the faces that step envs share: blocks of envs with a task each, and checks of arguments."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np

from vecexec._base import checks, pickling, seeding, trees
from vecexec._base.trees import Array
from vecexec._data.infos import Infos
from vecexec._data.layout import Unusable
from vecexec._engine.engine import Engine
from vecexec._engine.envs import warn
from vecexec._engine.hooks import Hooks
from vecexec._engine.messages import NEXT_STEP, SAME_STEP, Rule
from vecexec._engine.source import Source
from vecexec._engine.step import Step
from vecexec._workers.limits import Limits
from vecexec._workers.pool import Workers
from vecexec.errors import StateError
from vecexec.protocols import TaskHook

_B = TypeVar("_B", bound="BaseExecutor")


def make_engine(
    env: Any,
    num_tasks: int,
    envs_per_task: int,
    max_path_length: int | None,
    *,
    workers: Workers = 0,
    seed: int | None = None,
    set_task: TaskHook | None = None,
    timeout: float | None = None,
    restarts: int = 0,
    start_timeout: float | None = None,
    close_timeout: float | None = None,
    rule: Rule = SAME_STEP,
    native: bool = False,
) -> Engine:
    size = checks.integer("num_tasks", num_tasks) * checks.integer("envs_per_task", envs_per_task)
    source = Source(env, size, max_path_length, Hooks(set_task), native=native)
    if not source.abilities.resets_rows and rule is not NEXT_STEP:
        raise ValueError(
            "This batched env resets its rows by itself, one step after they end, so it needs "
            f"an Executor with autoreset_mode=NEXT_STEP, got {rule.name}."
        )
    root = seeding.root(seed)
    limits = Limits(timeout, restarts, start_timeout, close_timeout)
    return Engine(source, root, workers, limits, seeded=seed is not None)


class BaseExecutor:
    """Blocks of envs that share a task. Subclasses choose the form in which results come."""

    def __init__(self, engine: Engine, num_tasks: int) -> None:
        self._engine = engine
        self.num_envs = engine.size
        self.num_tasks = int(num_tasks)
        self.envs_per_task = self.num_envs // self.num_tasks
        self.max_path_length = engine.source.limit
        self._tasks: list[Any] = [None] * self.num_tasks
        warn(engine.description)

    @property
    def tasks(self) -> list[Any]:
        """The current tasks, None where none has been set."""
        return list(self._tasks)

    @property
    def timesteps(self) -> Array:
        """A copy of the envs' step counters."""
        self._engine.supervisor.check_open()
        return self._engine.roster.step_counts()

    @property
    def worker_pids(self) -> list[int]:
        return self._engine.supervisor.worker_pids

    def set_tasks(self, tasks: Sequence[Any] | Array, mask: Any = None) -> None:
        """Give task `k` to the `k`-th block of envs, where `mask` is true. Nothing is reset."""
        tasks = checks.sequence("tasks", tasks)
        if len(tasks) != self.num_tasks:
            raise ValueError(
                f"set_tasks got {len(tasks)} tasks, but this executor has num_tasks="
                f"{self.num_tasks}. Pass one task per block of {self.envs_per_task} envs."
            )
        chosen = [True] * len(tasks) if mask is None else checks.mask("mask", mask, len(tasks))
        changes = {k: tasks[k] for k in np.flatnonzero(chosen).tolist()}
        fan_out(self, changes, self.envs_per_task)

    def sample_tasks(self, n: int) -> Any:
        """Ask the first env for `n` tasks."""
        return self._engine.sample_tasks(checks.integer("n", n))

    def close(self) -> None:
        """Close the envs, and the workers unless they belong to a pool that was passed in."""
        self._engine.close()

    def __enter__(self: _B) -> _B:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()


def engine_of(executor: BaseExecutor) -> Engine:
    return executor._engine


def fan_out(executor: BaseExecutor, tasks: dict[int, Any], width: int) -> None:
    """Give `tasks[k]` to the `k`-th block of `width` envs."""
    engine = executor._engine
    every_task = map(tasks.get, range(engine.size // width))
    frozen = pickling.freeze_each(every_task, "tasks[{}]")
    rows = [row for k in tasks for row in range(k * width, (k + 1) * width)]
    with engine.serving():
        engine.begin()
        engine.roster.check_idle(rows)
        engine.send_along(tasks=list(tasks.values()))
        engine.edit(rows, None, [frozen[row // width] for row in rows])
        firsts = range(0, engine.size, executor.envs_per_task)
        executor._tasks = [
            tasks.get(row // width, old) for row, old in zip(firsts, executor._tasks)
        ]


def set_attribute(engine: Engine, rows: list[int], name: str, values: Sequence[Any]) -> None:
    if engine.source.batched:
        raise TypeError("set_attr is for single envs, but env is Batched. Use set_tasks.")
    frozen = pickling.freeze_each(values, "values")
    with engine.serving():
        engine.begin()
        engine.roster.check_idle(rows)
        engine.send_along(argument=values)
        engine.edit(rows, name, frozen)


def reset(
    engine: Engine, rows: Array, seeds: Sequence[Any], options: Sequence[Any], abandon: bool = True
) -> Infos | None:
    """`seeds` and `options` have an entry for every env. `abandon` drops the steps in flight."""
    unique = {id(each): each for each in options}
    frozen = {i: None if o is None else pickling.freeze(o, "options") for i, o in unique.items()}
    if abandon and len(engine.roster.in_flight()):
        engine.expire()
    engine.begin()
    engine.roster.check_idle(rows)
    if len(rows) == engine.size:
        engine.send_along(tasks=list(unique.values()))
    elif any(unique.values()):
        engine.send_along(argument=list(unique.values()))
    chosen = rows.tolist()
    given = [frozen[id(options[row])] for row in chosen]
    return engine.reset(rows, [seeds[row] for row in chosen], given)


def send(
    engine: Engine, actions: Any, rule: Rule, ids: Array | None = None, raw_infos: bool = False
) -> None:
    """Check a user's actions for the envs `ids`, in any order, and start their step."""
    rows = None if ids is None else np.sort(ids)
    engine.begin()
    engine.roster.check_ready(rule, rows)
    count = engine.size if ids is None else len(ids)
    try:
        arrays = engine.actions.split_actions(actions, count)
    except Unusable as error:
        raise ValueError(f"{error}. Pass one action for each of {count} envs.") from None
    if ids is not None:
        order = ids.argsort()
        arrays = [array.take(order, 0) for array in arrays]
    engine.send(arrays, rule, None if count == engine.size else rows, raw_infos)


def check_no_actions(actions: Any) -> None:
    """For a step of no envs, whose actions may be empty in any shape."""
    sizes: list[int] = []
    trees.apply(lambda leaf: sizes.append(operator.length_hint(leaf, 1)), actions)
    if any(sizes):
        raise ValueError(f"actions must be empty, as env_ids is, got {checks.shown(actions)}.")


def finish_step(engine: Engine) -> Step:
    """The second half of a step of all envs."""
    count = len(engine.roster.in_flight())
    if not count:
        raise StateError("No step is under way. Call step_async(actions) first.")
    if count < engine.size:
        raise StateError(f"Only {count} of {engine.size} envs are stepping. Call recv().")
    return engine.receive()


def final_observations(engine: Engine, step: Step) -> Array:
    """An object array with the last observation of each episode that ended, and None elsewhere."""
    finals = np.empty(len(step.rows), object)
    if step.finals:
        for position, observation in zip(
            step.ended.tolist(), engine.observations.rows(step.finals)
        ):
            finals[position] = observation
    return finals
