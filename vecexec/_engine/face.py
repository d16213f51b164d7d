"""What the faces that step envs share: blocks of envs with a task each, and checks of arguments."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np

from vecexec._data.infos import Infos
from vecexec._data.layout import Unusable
from vecexec._engine.engine import Engine, Resetting
from vecexec._engine.envs import warn
from vecexec._engine.hooks import Adapter, Hooks
from vecexec._engine.messages import NEXT_STEP, SAME_STEP, Rule
from vecexec._engine.source import Source, count_listed
from vecexec._engine.step import Step
from vecexec._util import checks, pickling, trees
from vecexec._util.trees import Array
from vecexec._workers.limits import Limits
from vecexec._workers.pool import Workers
from vecexec.errors import NotReady, StateError
from vecexec.protocols import TaskHook

_B = TypeVar("_B", bound="BaseExecutor")


@dataclasses.dataclass(frozen=True)
class Adapted:
    """A user's `env` argument, with the adapter of a face that stands on another face."""

    env: Any
    adapter: Adapter


def _count_envs(env: Any, num_tasks: int | None, envs_per_task: int) -> int:
    if num_tasks is not None:
        return checks.integer("num_tasks", num_tasks) * envs_per_task
    size = count_listed(env) or envs_per_task
    if size % envs_per_task:
        raise ValueError(
            f"env must have a multiple of envs_per_task={envs_per_task} entries, got {size}."
        )
    return size


def make_engine(
    env: Any,
    num_tasks: int | None,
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
    hooks = Hooks(set_task)
    if isinstance(env, Adapted):
        env, hooks = env.env, Hooks(set_task, adapter=env.adapter)
    size = _count_envs(env, num_tasks, checks.integer("envs_per_task", envs_per_task))
    source = Source(env, size, max_path_length, hooks, native=native)
    if not source.abilities.resets_rows and rule is not NEXT_STEP:
        raise ValueError(
            "This batched env resets its rows by itself, one step after they end, so it needs "
            f"an Executor with autoreset_mode=NEXT_STEP, got {rule.name}."
        )
    root = checks.root_seed(seed)
    limits = Limits(timeout, restarts, start_timeout, close_timeout)
    return Engine(source, root, workers, limits, seeded=seed is not None)


class BaseExecutor:
    """Blocks of envs that share a task. Subclasses choose the form in which results come."""

    def __init__(self, engine: Engine, envs_per_task: int) -> None:
        self._engine = engine
        self.num_envs = engine.size
        self.envs_per_task = int(envs_per_task)
        self.num_tasks = self.num_envs // self.envs_per_task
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
        """The process ids of the workers that are up."""
        return self._engine.supervisor.worker_pids

    def set_tasks(self, tasks: Sequence[Any] | Array, mask: Any = None) -> None:
        """Give `tasks[k]` to the `k`-th block of envs, where `mask` is true. Nothing is reset."""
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


def reset_all(engine: Engine, seeds: Sequence[Any], options: Sequence[Any]) -> Infos | None:
    return engine.finish_reset(start_reset(engine, np.arange(engine.size), seeds, options))


def start_reset(
    engine: Engine, rows: Array, seeds: Sequence[Any], options: Sequence[Any], abandon: bool = True
) -> Resetting:
    """`seeds` and `options` have an entry for every env. `abandon` drops the steps in flight."""
    unique = {id(each): each for each in options}
    frozen = {i: None if o is None else pickling.freeze(o, "options") for i, o in unique.items()}
    if abandon and (engine.resetting or len(engine.roster.in_flight())):
        engine.expire()
    engine.begin()
    engine.roster.check_idle(rows)
    if len(rows) == engine.size:
        engine.send_along(tasks=list(unique.values()))
    elif any(unique.values()):
        engine.send_along(argument=list(unique.values()))
    chosen = rows.tolist()
    given = [frozen[id(options[row])] for row in chosen]
    return engine.start_reset(rows, [seeds[row] for row in chosen], given)


def finish_reset(engine: Engine, timeout: float | None) -> tuple[Array, Infos | None]:
    """The second half of `engine.resetting`. Return its rows and their infos."""
    resetting, engine.resetting = engine.resetting, None
    if resetting is None:
        raise StateError("No reset is under way. Call reset_async() first.")
    if timeout is not None and not engine.supervisor.wait(resetting.calls, timeout):
        engine.resetting = resetting
        raise NotReady(f"The reset has not ended within {timeout:g} s. Call reset_wait() again.")
    return resetting.rows, engine.finish_reset(resetting)


def join_actions(engine: Engine, actions: Any) -> Any:
    """A batch, from a sequence with each env's action."""
    if engine.actions.simple:
        return actions
    try:
        return engine.actions.join(checks.sequence("actions", actions, engine.size))
    except Unusable as error:
        raise ValueError(f"{error}. Pass one action for each of {engine.size} envs.") from None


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


def finish_step(engine: Engine, timeout: float | None = None) -> Step:
    """The second half of a step of all envs."""
    count = len(engine.roster.in_flight())
    if not count:
        raise StateError("No step is under way. Call step_async(actions) first.")
    if count < engine.size:
        raise StateError(f"Only {count} of {engine.size} envs are stepping. Call recv().")
    if timeout is not None and not engine.has_landed(timeout):
        raise NotReady(f"The step has not ended within {timeout:g} s. Call step_wait() again.")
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
