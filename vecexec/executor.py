"""`Executor`: the engine as a Gymnasium vector env with tasks."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from vecexec import checks, seeding, wire
from vecexec.engine.fleet import Fleet, Outcome, warn
from vecexec.engine.recipe import Hooks, Recipe
from vecexec.engine.shard import DISABLED, NEXT_STEP, SAME_STEP
from vecexec.errors import EnvError
from vecexec.layout import Unusable
from vecexec.protocols import TaskHook
from vecexec.table import Table
from vecexec.trees import Array
from vecexec.workers.team import Workers

_B = TypeVar("_B", bound="BaseExecutor")


class BaseExecutor:
    """Blocks of envs that share a task. Subclasses choose the form in which results come."""

    def __init__(
        self,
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
        mode: str = SAME_STEP,
        native: bool = False,
    ) -> None:
        self.num_tasks = checks.integer("num_tasks", num_tasks)
        self.envs_per_task = checks.integer("envs_per_task", envs_per_task)
        self.num_envs = self.num_tasks * self.envs_per_task
        recipe = Recipe(env, self.num_envs, max_path_length, Hooks(set_task), native=native)
        if not recipe.resets_rows and mode != NEXT_STEP:
            raise ValueError(
                "This batched env resets its rows by itself, one step after they end, so it needs "
                f"an Executor with autoreset_mode=NEXT_STEP, got {AutoresetMode(mode).name}."
            )
        self.max_path_length = recipe.limit
        self._mode = mode
        self._tasks: list[Any] = [None] * self.num_tasks
        root = seeding.root(seed)
        self._fleet = Fleet(recipe, root, workers, timeout, restarts, seeded=seed is not None)
        warn(self._fleet.description)

    @property
    def tasks(self) -> list[Any]:
        """The current tasks, None where none has been set."""
        return list(self._tasks)

    @property
    def timesteps(self) -> Array:
        """A copy of the envs' step counters."""
        self._fleet.check_open()
        return self._fleet.board.steps.copy()

    @property
    def worker_pids(self) -> list[int]:
        return self._fleet.worker_pids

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
        with self._fleet.lock:
            self._fan_out(changes, self.envs_per_task)
            self._tasks = [changes.get(k, old) for k, old in enumerate(self._tasks)]

    def _fan_out(self, tasks: dict[int, Any], width: int) -> None:
        frozen = {k: wire.freeze(task, f"tasks[{k}]") for k, task in tasks.items()}
        rows = [row for k in frozen for row in range(k * width, (k + 1) * width)]
        self._fleet.begin()
        self._fleet.edit(rows, None, [frozen[row // width] for row in rows])

    def sample_tasks(self, n: int) -> Any:
        """Ask the first env for `n` tasks."""
        return self._fleet.call([0], "sample_tasks", checks.integer("n", n))[0]

    def _set_attr(self, rows: list[int], name: str, values: Sequence[Any]) -> None:
        if self._fleet.recipe.batched:
            raise TypeError("set_attr is for single envs, but env is Batched. Use set_tasks.")
        frozen = [wire.freeze(value, "values") for value in values]
        with self._fleet.lock:
            self._fleet.begin()
            self._fleet.edit(rows, name, frozen)

    def _reset(self, rows: list[int], seeds: Sequence[Any], options: Sequence[Any]) -> Table:
        """`seeds` and `options` have an entry for every env."""
        frozen = {id(o): None if o is None else wire.freeze(o, "options") for o in options}
        self._fleet.begin(resetting=True)
        return self._fleet.reset(
            rows, [seeds[row] for row in rows], [frozen[id(options[row])] for row in rows]
        )

    def _observe(self) -> list[Array]:
        return [array.copy() for array in self._fleet.board.observations]

    def _step_async(self, actions: Any, raw_infos: bool = False) -> None:
        fleet = self._fleet
        fleet.begin()
        if fleet.due is not None or self._mode == DISABLED:
            fleet.check_ready(self._mode)
        try:
            arrays = fleet.actions.split_actions(actions, self.num_envs)
        except Unusable as error:
            raise ValueError(
                f"{error}. Pass one action for each of {self.num_envs} envs."
            ) from None
        fleet.step_async(arrays, self._mode, None, raw_infos)

    def _final_observations(self, rows: list[int]) -> Array:
        """An object array with the last observation of the episodes that ended in `rows`."""
        finals = np.empty(self.num_envs, object)
        layout, arrays = self._fleet.observations, self._fleet.board.finals
        if layout.simple and layout.numeric:
            for row in rows:
                finals[row] = arrays[0][row].copy()
        elif rows:
            for row, observation in zip(rows, layout.rows([a.take(rows, 0) for a in arrays])):
                finals[row] = observation
        return finals

    def close(self) -> None:
        """Close the envs, and the workers unless they belong to a pool that was passed in."""
        self._fleet.close()

    def __enter__(self: _B) -> _B:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()


class Executor(BaseExecutor, VectorEnv[Any, Any, Any]):
    """Steps `num_tasks * envs_per_task` envs, like `SyncVectorEnv` over `TimeLimit`.

    Args:
        env: a Gymnasium id, a factory, a list of factories, an instance to clone, or `Batched`.
        max_path_length: episodes are truncated there. With None, only the env ends them.
        workers: 0 for the calling process, a number of subprocesses, "auto", or a pool.
        seed: the root of all the envs' seeds. Results do not depend on `workers`.
        set_task: `hook(env, task)` in place of the env's `set_task`. It may return another env.
        timeout: seconds that one env call may take in a worker.
        restarts: lost workers to replace without raising. An undisturbed call renews them.
    """

    def __init__(
        self,
        env: Any,
        num_tasks: int = 1,
        envs_per_task: int = 1,
        max_path_length: int | None = None,
        *,
        workers: Workers = 0,
        seed: int | None = None,
        set_task: TaskHook | None = None,
        autoreset_mode: AutoresetMode | str = AutoresetMode.SAME_STEP,
        timeout: float | None = None,
        restarts: int = 0,
    ) -> None:
        try:
            self.autoreset_mode = AutoresetMode(autoreset_mode)
        except ValueError:
            raise ValueError(
                f"autoreset_mode must be an AutoresetMode or one of "
                f"{[mode.value for mode in AutoresetMode]}, got {autoreset_mode!r}."
            ) from None
        super().__init__(
            env,
            num_tasks,
            envs_per_task,
            max_path_length,
            workers=workers,
            seed=seed,
            set_task=set_task,
            timeout=timeout,
            restarts=restarts,
            mode=self.autoreset_mode.value,
        )
        observations, actions, metadata, self.render_mode, *_ = self._fleet.description
        if observations is None or actions is None:
            self.close()
            raise EnvError("must declare observation_space and action_space for an Executor.")
        self.single_observation_space, self.single_action_space = observations, actions
        self.observation_space = batch_space(observations, self.num_envs)
        self.action_space = batch_space(actions, self.num_envs)
        self.metadata = {**metadata, "autoreset_mode": self.autoreset_mode}

    def reset(
        self,
        *,
        seed: int | Sequence[int | None] | None = None,
        options: Mapping[str, Any] | Sequence[Mapping[str, Any] | None] | None = None,
    ) -> tuple[Any, dict[str, Any]]:
        """Reset all envs, or those in `options["reset_mask"]`. Env `i` gets `seed + i`."""
        size = self.num_envs
        seeds: Sequence[int | None] = [None] * size
        if seed is not None and np.ndim(seed) == 0:  # type: ignore[arg-type]
            first = checks.integer("seed", seed, 0)
            seeds = range(first, first + size)
        elif seed is not None:
            given = checks.sequence("seed", seed, size)
            seeds = [checks.optional_integer("each seed", each, 0) for each in given]
        rows = list(range(size))
        if isinstance(options, Mapping) and "reset_mask" in options:
            rows = np.flatnonzero(checks.mask("reset_mask", options["reset_mask"], size)).tolist()
            options = {key: value for key, value in options.items() if key != "reset_mask"}
        if options is None or isinstance(options, Mapping):
            options = [options] * size
        for entry in checks.sequence("options", options, size):
            checks.options("each entry of options", entry)
        fleet = self._fleet
        if len(rows) < size and not (
            fleet.recipe.resets_rows and (seed is None or fleet.recipe.seeds_rows)
        ):
            raise ValueError("This batched env can be reset this way only as a whole, got a mask.")
        with fleet.lock:
            infos = self._reset(rows, seeds, options)
            order = np.full(size, -1)
            order[rows] = np.arange(len(rows))
            return fleet.observations.batch(self._observe()), infos.take(order).build(True)

    def step(self, actions: Any) -> tuple[Any, Array, Array, Array, dict[str, Any]]:
        with self._fleet.lock:
            self._step_async(actions)
            return self._results(self._fleet.step_wait())

    def step_async(self, actions: Any) -> None:
        """Start a step in the workers, and return."""
        with self._fleet.lock:
            self._step_async(actions)
            self._fleet.flush()

    def step_wait(self) -> tuple[Any, Array, Array, Array, dict[str, Any]]:
        """Finish the step that `step_async` started."""
        with self._fleet.lock:
            return self._results(self._fleet.step_wait())

    def _results(self, outcome: Outcome) -> tuple[Any, Array, Array, Array, dict[str, Any]]:
        fleet = self._fleet
        board = fleet.board
        terminated, truncated = board.terminated.copy(), board.truncated.copy()
        table, rows, reset_infos, lost = outcome
        infos: dict[str, Any] = {}
        if rows and self._mode == SAME_STEP:
            ended = terminated | truncated
            infos["final_obs"], infos["_final_obs"] = self._final_observations(rows), ended
            infos["final_info"], infos["_final_info"] = {}, ended.copy()
            if table.columns:
                order = np.where(ended, np.arange(self.num_envs), -1)
                infos["final_info"] = table.take(order).build(True)
        if rows and (table.columns or reset_infos.columns):  # a reset's info replaces the step's
            order = np.arange(self.num_envs)
            order[rows] = self.num_envs + np.arange(len(rows))
            table = table.extend(reset_infos).take(order)
        if table.columns:
            infos.update(table.build(True))
        if lost:
            restarted = np.isin(np.arange(self.num_envs), lost)
            infos["restarted"], infos["_restarted"] = restarted, restarted.copy()
        observations = fleet.observations.batch(self._observe())
        return observations, board.rewards.copy(), terminated, truncated, infos

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Call a method of each env, or read an attribute. Arguments and results are copies."""
        return tuple(self._fleet.call(range(self.num_envs), name, *args, **kwargs))

    def get_attr(self, name: str) -> tuple[Any, ...]:
        return self.call(name)

    def set_attr(self, name: str, values: Any) -> None:
        """A list or tuple has one value per env. Anything else goes to every env."""
        if not isinstance(values, list | tuple):
            values = [values] * self.num_envs
        values = checks.sequence("values", values, self.num_envs)
        self._set_attr(list(range(self.num_envs)), name, values)

    def render(self) -> tuple[Any, ...]:
        return self.call("render")

    @property  # type: ignore[misc]
    def np_random(self) -> Any:
        return self.get_attr("np_random")

    @property
    def np_random_seed(self) -> Any:
        return self.get_attr("np_random_seed")

    def close_extras(self, **kwargs: Any) -> None:
        self.close()

    def close(self, **kwargs: Any) -> None:
        self.closed = True
        if hasattr(self, "_fleet"):
            super().close()

    def __del__(self) -> None:
        """Older Gymnasium closes here. Our finalizer does that, and knows about forks."""
