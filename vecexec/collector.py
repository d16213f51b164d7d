"""`Collector`: a fixed number of steps per call, from envs that run one trial after another."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from vecexec._engine.settings import Schedule, Settings
from vecexec._random import seeding
from vecexec._sampling.base_sampler import BaseSampler
from vecexec._sampling.context import NeedsAllTasks, Policy
from vecexec._sampling.plan import Plan, policies
from vecexec._sampling.rollouts import SavedState, TrialDraws, collect_steps, make_rollout
from vecexec._sampling.runner import Runner
from vecexec._sampling.tasks import PerEnv, TaskTable, checked_state
from vecexec._sampling.trials import Progress
from vecexec._util import checks
from vecexec._util.pickling import LazyPickle, public
from vecexec._util.trees import Array
from vecexec._workers.transport import Workers
from vecexec.protocols import GetState, TaskHook
from vecexec.rollout import Rollout

STATE_FORMAT = "vecexec.collector"
STATE_VERSION = 2

Tasks = Sequence[Any] | Array | Callable[[np.random.Generator], Any] | PerEnv

# With the policy in workers, a large rollout comes in several runs, as each is held thrice.
_RUNS, _LEAST_RUN = 16, 1 << 18  # at most so many, each of at least so many bytes


class _Memory(NamedTuple):
    """Where the last call that succeeded has left off. A call replaces it in one assignment."""

    progress: list[Progress]
    table: TaskTable | None = None
    edition: int | None = None  # the table's, for which the running tasks' indices hold
    saved: SavedState | None = None  # once a call may have changed the states in `progress`
    loaded: dict[str, Any] | None = None  # a checkpoint's tasks, until we have a table


@public
class Collector(BaseSampler):
    """Runs `policy(obs, ctx)` in `num_envs` envs, each of which goes from trial to trial.

    Trial `j` of env `i` follows from `(seed, i, j)`. So for unchanged weights, the data depends
    neither on `workers`, `policy_in` and `schedule`, nor on how the steps are cut into calls.

    Args:
        num_envs: the width of a rollout. A list of factories says it too.
        trial_length: the episodes of a trial, across which the policy keeps its state.
        tasks: a sequence to draw each trial's task from, a function `tasks(rng)`, or a
            `vecexec.tasks.per_env`. It is drawn in the call that holds the trial's first step.
        env, policy, max_path_length, workers, seed, set_task, timeout, restarts, start_timeout,
        close_timeout, policy_in, get_state, schedule, fixed_batch: as for `Sampler`.
    """

    def __init__(
        self,
        env: Any,
        policy: Policy,
        *,
        num_envs: int | None = None,
        max_path_length: int | None = None,
        trial_length: int = 1,
        tasks: Tasks | None = None,
        workers: Workers = 0,
        seed: int | None = None,
        set_task: TaskHook | None = None,
        timeout: float | None = None,
        restarts: int = 0,
        start_timeout: float | None = None,
        close_timeout: float | None = None,
        policy_in: Literal["caller", "workers"] = "caller",
        get_state: GetState | None = None,
        schedule: Schedule = "lockstep",
        fixed_batch: bool = False,
    ) -> None:
        checks.function("policy", policy, "policy(obs, ctx)")
        self.policy = policy
        self._trial_length = checks.integer("trial_length", trial_length)
        settings = Settings.of(locals())
        self._table = None if tasks is None else TaskTable(tasks)
        self._weights: Any = None
        self._sends_all_tasks = False  # to a policy in workers, once it has asked for them
        super().__init__(Runner.of(env, num_envs, settings))
        if not self._runner.factory.capabilities.seeds_rows:
            self._runner.supervisor.close()
            raise ValueError(
                "env must take a seed for each episode, which this batched env does not. "
                "Step it with an Executor."
            )
        self._go_to(np.zeros(self.num_envs, np.int64))

    def _go_to(self, trials: Array, **memory: Any) -> None:
        self._key = seeding.branch(self._seeds.root, seeding.TRIALS)
        self._memory = _Memory(self._runner.no_progress(self._trial_length, trials), **memory)
        self._runner.progress = None

    @property
    def trial_length(self) -> int:
        """The episodes in a trial."""
        return self._trial_length

    @property
    def tasks(self) -> Any:
        """As in the constructor. Assign to it, or edit it, for the trials that are yet to start."""
        return None if self._table is None else self._table.given

    @tasks.setter
    def tasks(self, tasks: Tasks | None) -> None:
        if tasks is None and self._runner.has_tasks:
            raise ValueError(
                "tasks must be a sequence or a function once envs have had some, got None."
            )
        with self._seeds.lock:
            table = None if tasks is None else TaskTable(tasks, before=self._memory.table)
            if table is not None and self._memory.loaded is not None:
                table.load(self._memory.loaded)
            self._table = table

    @property
    def task_weights(self) -> Any:
        """A number of at least 0 for each listed task, or None. Tasks are drawn in proportion."""
        return self._weights

    @task_weights.setter
    def task_weights(self, weights: Any) -> None:
        if weights is not None and self._table is None:
            raise ValueError("task_weights needs tasks that are a sequence, got None.")
        if weights is not None and self._table is not None:
            self._table.current(np.empty(0, np.intp)).weights(weights)
        self._weights = weights

    def collect(self, steps: int, *, params: Any = None) -> Rollout:
        """Return the next (steps, num_envs) steps. `params` become `ctx.params`.

        A call that fails has had no effect, and the next one starts from the same place.
        """
        steps = checks.integer("steps", steps)
        with self._seeds.lock:
            try:
                with self._runner.serving():
                    rollout, memory = self._collect(steps, params)
            except NeedsAllTasks:
                self._sends_all_tasks = True
                return self.collect(steps, params=params)
            self._memory, self._table = memory, memory.table
            self._seeds.count_call()
            return rollout

    def _collect(self, steps: int, params: Any) -> tuple[Rollout, _Memory]:
        runner, memory = self._runner, self._memory
        size = steps * self.num_envs * (runner.spaces[0].row_size + runner.spaces[1].row_size + 20)
        checks.fits(f"{steps:,} steps of {self.num_envs:,} envs", size)
        table = self._current_table()
        draws = TrialDraws(runner, self._key, table, self._weights)
        plan = runner.prepare(self._plan(table, params))
        saved = memory.saved or SavedState(memory.progress, runner.shares, runner.memory)
        self._memory = memory._replace(saved=saved)
        try:
            if runner.progress is not memory.progress:  # the first call, or one after a failure
                runner.restore(saved.put_back(memory.progress, runner.shares))
            runner.progress = progress = list(runner.progress or ())
            runner.start(plan)
            runs = min(_RUNS, math.ceil(size / _LEAST_RUN)) if runner.is_spread else 1
            is_relisted = table is not None and (
                table is not memory.table or table.edition != memory.edition
            )
            buffer = collect_steps(runner, draws, steps, math.ceil(steps / runs), is_relisted)
            rollout = make_rollout(runner, buffer, memory.progress, saved, self.policy)
        except BaseException:
            runner.progress = None
            raise
        if table is None:
            return rollout, _Memory(progress)
        edition = table.edition
        drawn = set(rollout.task_ids[rollout.trial_starts].tolist())
        table.remember(buffer.tasks[task_id] for task_id in drawn)
        return rollout, _Memory(progress, table, edition)

    def _current_table(self) -> TaskTable | None:
        if self._table is not None:
            indices = [each.pause.episodes.task for each in self._memory.progress]
            return self._table.current(np.concatenate(indices))
        if self._memory.loaded is not None:
            raise ValueError("tasks must be set, as the checkpoint's collector had some, got None.")
        return None

    def _plan(self, table: TaskTable | None, params: Any) -> Plan:
        listed: Sequence[Any] | None = [None] if table is None else table
        if table is not None and self._runner.is_spread:
            listed = list(table) if self._sends_all_tasks else None
        return Plan(
            policies((self.policy, params)),
            self._key,
            num_tasks=1 if table is None else len(table),
            tasks=None if listed is None else LazyPickle(listed, "tasks"),
            trial_length=self._trial_length,
            is_rollout=True,
        )

    def _next_trials(self) -> Array:
        return np.concatenate([p.pause.episodes.next_trials() for p in self._memory.progress])

    def state_dict(self) -> dict[str, Any]:
        """JSON-able data, from which a collector on any layout goes on with new trials."""
        with self._seeds.lock:
            table, loaded = self._memory.table, self._memory.loaded
            return {
                **super().state_dict(),
                "format": STATE_FORMAT,
                "version": STATE_VERSION,
                "trials": self._next_trials().tolist(),
                "tasks": loaded if table is None else table.state(),
            }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from `state`, which `state_dict` has given for the same `num_envs` and `tasks`."""
        checks.checkpoint(state, STATE_FORMAT, STATE_VERSION)
        given = checks.sequence("state['trials']", state.get("trials"), self.num_envs)
        trials = np.array([checks.integer("each of state['trials']", each, 0) for each in given])
        loaded = checked_state(state.get("tasks", ()), state["version"])
        with self._seeds.lock:
            table = None if self.tasks is None else TaskTable(self.tasks)
            if table is not None and loaded is not None:
                table.load(loaded)
            self._load_seeds(state)
            # Version 1 has the trials that were running, and does not say which had taken steps.
            trials += state["version"] == 1 and self._seeds.calls > 0
            self._table = table
            if table is None or loaded is None:
                self._go_to(trials, loaded=loaded)
            else:
                self._go_to(trials, table=table)

    def close(self) -> None:
        """Close the envs and the collector's own workers. `state_dict` still works."""
        super().close()
        only_numbers = self._runner.no_progress(1, self._next_trials())
        self._memory = _Memory(only_numbers, self._memory.table, loaded=self._memory.loaded)
