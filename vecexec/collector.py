"""`Collector`, which collects a fixed number of steps from envs that run trial after trial."""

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

# With the policy in workers, the steps are held in memory three times on their way to the caller.
# So a large rollout travels in up to `_RUNS` parts, one for every `_LEAST_RUN` bytes.
_RUNS, _LEAST_RUN = 16, 1 << 18


class _Memory(NamedTuple):
    """Where the last successful call left off. The collector replaces it, and never edits it.

    Attributes:
        pauses: The running trials of each loop.
        table: The tasks that the call drew from.
        edition: The edition of `table` to which the indices of the running tasks refer.
        loaded: What a checkpoint says about the tasks. It waits here until there is a table.
        failed_steps: The `steps` of a later call that has begun to move the envs and has not
            finished. It is 0 if there is no such call.
    """

    pauses: list[Pause]
    table: TaskTable | None = None
    edition: int | None = None
    loaded: dict[str, Any] | None = None
    failed_steps: int = 0


def _check_same_tasks(ours: list[Any], saved: Any) -> None:
    """Raise unless two results of `TaskTable.contents` are equal.

    With other tasks, the task ids of a checkpoint would stand for other things.
    """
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
    """Runs a policy for a fixed number of steps in each env, and returns them as a `Rollout`.

    Each env runs one trial after another. A trial is a run of episodes with one task, through which
    the policy keeps its state. Each call of `collect` goes on where the last one stopped.

    Trial `j` of env `i` follows from `seed`, `i` and `j`. So under the conditions that `Sampler`
    names, and while the policy's weights stay the same, the data does not depend on `workers`,
    `policy_in` or `schedule`. Nor does it depend on how you divide the steps into calls, with one
    exception. If a trial is skipped after a failure, and an earlier call has returned its last good
    step, that step is not marked as truncated.

    Example:
        >>> with vecexec.Collector(
        ...     "vecexec/PointNavigation-v0",
        ...     vecexec.random_policy,
        ...     num_envs=8,
        ...     max_path_length=20,
        ...     trial_length=2,
        ...     tasks=[[0.3, 0.1], [-0.2, 0.4]],
        ... ) as collector:
        ...     rollout = collector.collect(64)
        >>> rollout.rewards.shape
        (64, 8)

    Args:
        env: The env to run, in any form that `Executor` takes. A batched env must accept a seed for
            each episode.
        policy: A function `policy(obs, ctx)`, as for `Sampler`.
        num_envs: The number of envs, which is the size of a rollout's second axis. You may leave it
            out if `env` is a list of factories.
        max_path_length: The number of steps after which an episode is truncated, or None.
        trial_length: The number of episodes in a trial.
        tasks: Where each trial's task comes from. Pass a sequence to draw from, a function
            `tasks(rng)` that returns one task, or the result of `vecexec.tasks.per_env`. A task is
            drawn in the call that takes the trial's first step. With None, the envs run as they
            were built.
        seed_per: With "episode", each episode has its own seed of the env. With "trial", the
            episodes of a trial share one.
        on_error: What happens when an env raises an exception. "raise" ends the call with an
            `EnvError`. "skip" ends that trial as truncated at its last good step, and lists its
            error in `failures`.
        restarts: The number of lost workers to replace before raising, as for `Executor`. The envs
            of a lost worker begin new trials.
        workers, seed, set_task, get_state: As for `Sampler`.
        policy_in, schedule, fixed_batch: As for `Sampler`.
        timeout, start_timeout, close_timeout: As for `Sampler`.

    Attributes:
        policy: The policy. You may assign another one between calls.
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
        """Make env `i` begin trial number `trials[i]` at the next call."""
        self._key = seeding.branch(self._seeds.root, seeding.TRIALS)
        self._memory = _Memory(self._runner.before_trials(self._trial_length, trials), **memory)

    @property
    def trial_length(self) -> int:
        """The number of episodes in a trial."""
        return self._trial_length

    @property
    def failures(self) -> list[EnvError]:
        """The `EnvError` of each trial that the last call ended early under `on_error="skip"`."""
        return list(self._runner.failures)

    @property
    def tasks(self) -> Any:
        """The tasks that new trials draw from, in any form that the constructor takes.

        You may assign other tasks or edit the list between calls. Running trials keep their tasks.
        """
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
        """The weights in proportion to which tasks are drawn, or None to draw them uniformly.

        Assign a number of at least 0 for each listed task. A task function takes no weights.
        """
        return self._weights

    @task_weights.setter
    def task_weights(self, weights: Any) -> None:
        if weights is not None and self._table is None:
            raise ValueError("task_weights needs tasks that are a sequence, got None.")
        if weights is not None and self._table is not None:
            self._table.current(np.empty(0, np.intp)).weights(weights)
        self._weights = weights

    def collect(self, steps: int, *, params: Any = None) -> Rollout:
        """Take the next steps in every env.

        If a call fails, every env begins a new trial in the next call, and no trial of the failed
        call runs again. A call that is refused because of its arguments changes nothing.

        Args:
            steps: The number of steps that each env takes.
            params: Any object, such as the current weights. The policy reads it as `ctx.params`.

        Returns:
            A `Rollout` whose arrays have the shape `(steps, num_envs, ...)`.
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
        if runner.pauses is not memory.pauses:  # This is the first call, or one after a failure.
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
        """Return the number of each env's next new trial.

        After a failed call, this skips every trial that the call may have begun, because the seed
        of one of them may have caused the failure. How far each env really got depends on the
        workers, so this assumes that it got as far as it could.
        """
        memory = self._memory
        trials: Array = np.concatenate([pause.episodes.next_trials() for pause in memory.pauses])
        if self._runner.factory.skips:
            return trials + memory.failed_steps * (MOST_FAILURES + 1)
        return trials + math.ceil(memory.failed_steps / self._trial_length)

    def state_dict(self) -> dict[str, Any]:
        """Return a checkpoint as a dict of plain JSON data.

        A collector that loads it begins a new trial in each env. The checkpoint holds
        `task_weights`, but only a checksum of `tasks`. If you change the tasks during a run, save
        them yourself.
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
        """Resume from a checkpoint, with a new trial in each env, and restore `task_weights`.

        Args:
            state: The result of a collector's `state_dict`. That collector may have had other
                workers.

        Raises:
            ValueError: The checkpoint's collector had another `num_envs`, `trial_length` or
                `tasks`. To go on with other tasks on purpose, make the collector without `tasks`,
                load the checkpoint, and then assign `tasks` and `task_weights`.
        """
        checks.checkpoint(state, STATE_FORMAT, STATE_VERSION)
        trials = self._checked_trials(state)
        loaded = checked_state(state.get("tasks", ()), state["version"])
        weights = state.get("task_weights", self._weights)  # Earlier versions saved none.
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
            # Version 1 saved the running trials, but not which had taken steps, so skip them all.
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
        """Close the envs, and end the workers unless they belong to a pool that you passed in.

        You can still call `state_dict` afterwards.
        """
        super().close()
        only_numbers = self._runner.before_trials(1, self._next_trials())
        self._memory = _Memory(only_numbers, self._memory.table, loaded=self._memory.loaded)
