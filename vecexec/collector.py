"""`Collector`: a fixed number of steps per call, from envs that run one trial after another."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from vecexec._code.walk import Walk
from vecexec._engine.settings import OnError, Schedule, Settings
from vecexec._random import seeding
from vecexec._sampling.base_sampler import BaseSampler
from vecexec._sampling.context import MOST_SENT_TASKS, Policy
from vecexec._sampling.loop import Pause
from vecexec._sampling.plan import ENDLESS, MOST_FAILURES, Plan, policies, seed_span
from vecexec._sampling.rollouts import TrialDraws, collect_steps, copy_state, make_rollout
from vecexec._sampling.runner import Runner
from vecexec._sampling.tasks import PerEnv, TaskTable, checked_state
from vecexec._util import checks, trees
from vecexec._util.pickling import LazyPickle, public
from vecexec._util.trees import Array
from vecexec._workers.transport import Workers
from vecexec.errors import EnvError
from vecexec.protocols import GetState, TaskHook
from vecexec.rollout import Rollout

STATE_FORMAT = "vecexec.collector"
STATE_VERSION = 3

Tasks = Sequence[Any] | Array | Callable[[np.random.Generator], Any] | PerEnv

# With the policy in workers, a large rollout comes in several runs, as each is held thrice.
_RUNS, _LEAST_RUN = 16, 1 << 18  # at most so many, each of at least so many bytes


class _Memory(NamedTuple):
    """Where the last call that succeeded has left off. It is replaced and never edited.

    Attributes:
        failed_steps: those that a later call was to take, which has moved the envs and not ended.
    """

    pauses: list[Pause]
    table: TaskTable | None = None
    edition: int | None = None  # the table's, for which the running tasks' indices hold
    loaded: dict[str, Any] | None = None  # a checkpoint's tasks, until we have a table
    failed_steps: int = 0


def _check_same_tasks(ours: list[Any], saved: Any) -> None:
    """Both are `TaskTable.contents`. Beside other tasks, ids would mean other things."""
    if ours == saved:
        return

    def described(contents: Any) -> str:
        entries = checks.sequence("state['task_contents']", contents)
        return ", ".join(
            f"a list of {e[0]}" if e and type(e) is list else "a function" for e in entries
        )

    expected, found = described(saved), described(ours)
    raise ValueError(
        f"tasks must be those that the checkpoint's collector had, {expected}, got {found}"
        f"{' with other values' if found == expected else ''}. To go on with other tasks, make the "
        "collector without tasks, load the checkpoint, and then assign tasks and task_weights."
    )


@public
class Collector(BaseSampler):
    """Runs `policy(obs, ctx)` in `num_envs` envs, each of which goes from trial to trial.

    Trial `j` of env `i` follows from `(seed, i, j)`. So for unchanged weights, the data depends
    neither on `workers`, `policy_in` and `schedule`, nor on how the steps are cut into calls.
    Only a skipped failure cannot mark a step as truncated that an earlier call has handed out.

    Args:
        num_envs: the width of a rollout. A list of factories says it too.
        trial_length: the episodes of a trial, across which the policy keeps its state.
        tasks: a sequence to draw each trial's task from, a function `tasks(rng)`, or a
            `vecexec.tasks.per_env`. It is drawn in the call that holds the trial's first step.
        seed_per: with "trial", the episodes of a trial share the seed of their env.
        on_error: with "skip", a trial in which the env raises ends as truncated at its last good
            step, and is listed in `failures`.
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
        seed_per: Literal["episode", "trial"] = "episode",
        on_error: OnError = "raise",
    ) -> None:
        checks.function("policy", policy, "policy(obs, ctx)")
        self.policy = policy
        self._trial_length = checks.integer("trial_length", trial_length)
        self._seed_span = seed_span(seed_per, self._trial_length, ("episode", "trial"))
        settings = Settings.of(locals())
        self._table = None if tasks is None else TaskTable(tasks)
        self._weights: Any = None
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
        self._memory = _Memory(self._runner.before_trials(self._trial_length, trials), **memory)

    @property
    def trial_length(self) -> int:
        """The episodes in a trial."""
        return self._trial_length

    @property
    def failures(self) -> list[EnvError]:
        """With on_error="skip", the error of each trial that the last call has ended early."""
        return list(self._runner.failures)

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

        After a call that has failed, every env begins a new trial, and no trial of that call runs
        again. A call that is refused for its arguments changes nothing.
        """
        steps = checks.integer("steps", steps)
        with self._seeds.lock:
            with self._runner.serving():
                rollout, memory = self._collect(steps, params)
            self._memory, self._table = memory, memory.table
            self._seeds.count_call()
            return rollout

    def _collect(self, steps: int, params: Any) -> tuple[Rollout, _Memory]:
        if self._memory.failed_steps:
            self._go_to(self._next_trials(), table=self._memory.table, loaded=self._memory.loaded)
        runner, memory = self._runner, self._memory
        runner.failures = []
        size = steps * self.num_envs * (runner.spaces[0].row_size + runner.spaces[1].row_size + 20)
        checks.fits(f"{steps:,} steps of {self.num_envs:,} envs", size)
        table = self._current_table()
        draws = TrialDraws(runner, self._key, table, self._weights)
        plan = runner.prepare(self._plan(table, params))
        state = copy_state(memory.pauses, runner.shares, runner.memory)
        if runner.pauses is not memory.pauses:  # the first call, or one after a failure
            runner.restore(memory.pauses)
        runner.start(plan)
        self._memory = memory._replace(failed_steps=steps)
        runner.pauses = pauses = list(memory.pauses)
        runs = min(_RUNS, math.ceil(size / _LEAST_RUN)) if runner.is_spread else 1
        is_relisted = table is not None and (
            table is not memory.table or table.edition != memory.edition
        )
        buffer = collect_steps(runner, draws, steps, math.ceil(steps / runs), is_relisted)
        rollout = make_rollout(runner, buffer, memory.pauses, state, self.policy)
        runner.report(sorted(buffer.failures, key=lambda each: (each.env_index, each.episode)))
        if table is None:
            return rollout, _Memory(pauses)
        edition = table.edition
        drawn = set(rollout.task_ids[rollout.trial_starts].tolist())
        table.remember(buffer.tasks[task_id] for task_id in drawn)
        return rollout, _Memory(pauses, table, edition)

    def _current_table(self) -> TaskTable | None:
        if self._table is not None:
            indices = [pause.episodes.task for pause in self._memory.pauses]
            return self._table.current(np.concatenate(indices))
        if self._memory.loaded is not None or self._weights is not None:
            raise ValueError("tasks must be set, as the checkpoint's collector had some, got None.")
        return None

    def _plan(self, table: TaskTable | None, params: Any) -> Plan:
        listed: Sequence[Any] | None = [None] if table is None else table
        if table is not None and self._runner.is_spread and not self._runner.settings.shares_policy:
            is_wanted = len(table) <= MOST_SENT_TASKS and "tasks" in Walk(self.policy, params).words
            listed = list(table) if is_wanted else None
        return Plan(
            policies((self.policy, params)),
            self._key,
            num_tasks=1 if table is None else len(table),
            tasks=None if listed is None else LazyPickle(listed, "tasks"),
            trial_length=self._trial_length,
            seed_span=self._seed_span,
            is_rollout=True,
        )

    def _next_trials(self) -> Array:
        """Past all that a failed call may have begun, as the seed of one may be to blame.

        How far each env really came depends on the workers, so this takes the most that it can be.
        """
        memory = self._memory
        trials: Array = np.concatenate([pause.episodes.next_trials() for pause in memory.pauses])
        if self._runner.factory.skips:
            return trials + memory.failed_steps * (MOST_FAILURES + 1)
        return trials + math.ceil(memory.failed_steps / self._trial_length)

    def state_dict(self) -> dict[str, Any]:
        """Return a checkpoint as plain JSON data, from which a collector goes on with new trials.

        It has `task_weights`, but only a checksum of `tasks`. Save those yourself if they change.
        """
        with self._seeds.lock:
            table, loaded, weights = self._memory.table, self._memory.loaded, self._weights
            return {
                **super().state_dict(),
                "format": STATE_FORMAT,
                "version": STATE_VERSION,
                "trials": self._next_trials().tolist(),
                "tasks": loaded if table is None else table.state(),
                "task_contents": None if self._table is None else self._table.contents(),
                "task_weights": None if weights is None else trees.to_numpy(weights).tolist(),
                "trial_length": self._trial_length,
            }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a checkpoint, on any workers. It also restores `task_weights`.

        Raises:
            ValueError: The checkpoint's collector had another `num_envs`, `trial_length` or
                `tasks`. To go on with other tasks on purpose, make the collector without `tasks`,
                load the checkpoint, and then assign `tasks` and `task_weights`.
        """
        checks.checkpoint(state, STATE_FORMAT, STATE_VERSION)
        trials = self._checked_trials(state)
        loaded = checked_state(state.get("tasks", ()), state["version"])
        weights = state.get("task_weights", self._weights)  # earlier versions have none
        if weights is not None and "task_weights" in state:
            count = len(checks.sequence("state['task_weights']", weights))
            weights = checks.numbers("state['task_weights']", weights, count, "task")
        with self._seeds.lock:
            table = None if self.tasks is None else TaskTable(self.tasks)
            if table is not None and state.get("task_contents") is not None:
                _check_same_tasks(table.contents(), state["task_contents"])
            if table is not None and loaded is not None:
                table.load(loaded)
            self._load_seeds(state)
            # Version 1 has the trials that were running, and does not say which had taken steps.
            if state["version"] == 1 and self._seeds.calls > 0:
                trials += 1
            self._table, self._weights = table, weights
            if table is None or loaded is None:
                self._go_to(trials, loaded=loaded)
            else:
                self._go_to(trials, table=table)

    def _checked_trials(self, state: Mapping[str, Any]) -> Array:
        """Return the number of each env's next trial, which holds only for one `trial_length`."""
        length = self._trial_length
        if state.get("trial_length", length) != length:
            raise ValueError(
                f"trial_length must be {state['trial_length']!r}, as in the checkpoint, got "
                f"{length}."
            )
        given = checks.sequence("state['trials']", state.get("trials"), self.num_envs)
        trials = [checks.integer("each of state['trials']", each, 0) for each in given]
        if max(trials) >= (stop := ENDLESS // length):
            raise ValueError(f"each of state['trials'] must be below {stop}, got {max(trials)}.")
        return np.array(trials, np.int64)

    def close(self) -> None:
        """Close the envs and the collector's own workers. `state_dict` still works."""
        super().close()
        only_numbers = self._runner.before_trials(1, self._next_trials())
        self._memory = _Memory(only_numbers, self._memory.table, loaded=self._memory.loaded)
