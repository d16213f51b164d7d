"""Collecting slices of episodes in the background, named as in rlstructures."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from vecexec._internal import (
    ENDLESS,
    BaseSampler,
    Chunk,
    Job,
    PathBuffer,
    Plan,
    Policy,
    Runner,
    Settings,
    Task,
    TaskTable,
    Workers,
    count_processes,
    freeze_options,
    policies,
    task_maps,
)
from vecexec._util import checks, trees
from vecexec._util.pickling import LazyPickle, public
from vecexec.errors import StateError
from vecexec.paths import Paths
from vecexec.protocols import GetState, TaskHook


@public
class Batcher(BaseSampler):
    """Runs `policy` in subprocesses, a slice at a time, while the caller does other work.

    A slice is `Paths` whose `task_ids` are env indices. A path that is neither terminated nor
    truncated goes on in the next slice, as does the policy's state. If its worker is lost and
    replaced, a new episode with another `episode_id` begins in its place.

    Args:
        n_timesteps: the steps of each env in a slice.
        num_envs: a list of factories says it too.
        workers: as for `Sampler`, but not 0. "auto" leaves one core to the caller.
        autoreset: whether new episodes follow finished ones.
        params: `ctx.params`, until `update`.
        policy_in: only "workers".
        env, max_path_length, seed, set_task, timeout, restarts, start_timeout, close_timeout,
        get_state: as for `Sampler`.
    """

    def __init__(
        self,
        env: Any,
        policy: Policy,
        n_timesteps: int,
        *,
        num_envs: int | None = None,
        workers: Workers = "auto",
        autoreset: bool = False,
        max_path_length: int | None = None,
        params: Any = None,
        seed: int | None = None,
        set_task: TaskHook | None = None,
        timeout: float | None = None,
        restarts: int = 0,
        start_timeout: float | None = None,
        close_timeout: float | None = None,
        policy_in: str = "workers",
        get_state: GetState | None = None,
    ) -> None:
        self.n_timesteps = checks.integer("n_timesteps", n_timesteps)
        if count_processes(workers) == 0 or policy_in != "workers":
            raise ValueError(
                "A Batcher collects in subprocesses, so it needs workers of at least 1 and "
                f'policy_in="workers", got {workers!r} and {policy_in!r}.'
            )
        workers = max(1, count_processes("auto") - 1) if workers == "auto" else workers
        settings = Settings.of(locals())
        self.policy = policy
        policies((policy, params)).sealed()  # which fails before any worker is started
        self._autoreset = autoreset
        self._due = "reset"  # the method to call next
        super().__init__(runner := Runner.of(env, num_envs, settings))
        self._release()
        runner.supervisor.on_close(self._release)
        steps = min(self.n_timesteps, (not autoreset and self.max_path_length) or sys.maxsize)
        size = steps * self.num_envs * (sum(space.row_size for space in runner.spaces) + 12)
        try:
            if autoreset and not runner.factory.capabilities.resets_rows:
                raise ValueError(
                    "autoreset must be False, as this batched env resets only as a whole."
                )
            checks.fits(f"n_timesteps={steps:,} of {self.num_envs:,} envs", size)
            self.update(params)
        except ValueError:
            self.close()
            raise

    def _release(self) -> None:
        self._tasks: list[Task] = []
        self._jobs: list[Job] = []  # those of the last `reset`, until a slice has started them
        self._plan = Plan(policies())

    def n_elems(self) -> int:
        """The number of envs."""
        return self.num_envs

    def update(self, params: Any) -> None:
        """From the next `execute` on, run `self.policy` as it is now, with these `ctx.params`."""
        sealed = policies((self.policy, params)).sealed()
        with self._runner.serving():
            self._runner.sync.follow_policy((self.policy, params), for_later=True)
            self._plan = self._plan._replace(policies=sealed)

    def _batch(self, name: str, entries: Any) -> Any:
        """One row per env, from a list of entries or a dict of such lists."""
        if isinstance(entries, Mapping):
            return {key: self._batch(f"{name}[{key!r}]", value) for key, value in entries.items()}
        return trees.stack(trees.snapshot(checks.sequence(name, entries, self.n_elems())))

    def _expect(self, method: str) -> None:
        if self._due != method:
            raise StateError(f"Call {self._due}() before {method}().")

    def reset(
        self, agent_info: Any = None, env_info: Any = None, *, tasks: Sequence[Any] | None = None
    ) -> None:
        """Start an episode in every env. Each argument has one entry per env.

        `agent_info` becomes `ctx.agent_info`. `env_info` holds reset options. Envs keep their
        tasks until others are given.
        """
        size = self.n_elems()
        batch = None if agent_info is None else self._batch("agent_info", agent_info)
        if isinstance(env_info, Mapping):
            columns = self._batch("env_info", env_info)
            env_info = [trees.take(columns, i) for i in range(size)]
        entries = [None] * size if env_info is None else checks.sequence("env_info", env_info, size)
        options = [freeze_options(entry, "each entry of env_info") for entry in entries]
        table = None if tasks is None else TaskTable(checks.sequence("tasks", tasks, size))
        given = [] if table is None else table.each(self._seeds.root)
        self._runner.description.check_tasks(task.value for task in given)
        runner, trials = self._runner, range(ENDLESS if self._autoreset else 1)
        with self._seeds.attempt(), runner.serving():
            self._due = "reset"
            self._tasks = given or self._tasks
            objects = [task.value for task in self._tasks]
            runner.restore(runner.before_trials(1, np.zeros(size, np.int64)), [objects, entries])
            self._plan = Plan(
                self._plan.policies,
                self._seeds.key(),
                num_tasks=size,
                tasks=LazyPickle(objects, "tasks") if objects else None,
                agent_info=batch,
            )
            each = self._tasks or [Task(i, i) for i in range(size)]
            self._jobs = [Job(each[i], trials, i, options=options[i]) for i in range(size)]
            self._running, self._slices = size, 0
            self._seeds.count_call()
            self._due = "execute"

    def execute(self, agent_info: Any = None) -> None:
        """Start the next slice and return. A new `agent_info` holds from here on."""
        batch = None if agent_info is None else self._batch("agent_info", agent_info)
        runner = self._runner
        with runner.serving():
            self._expect("execute")
            if not self._running:
                raise StateError("All episodes have ended. Call reset() before execute().")
            self._due = "reset"
            self._plan = self._plan if batch is None else self._plan._replace(agent_info=batch)
            self._slices += 1
            chunks = []
            for share in runner.shares:
                jobs = self._jobs[share.start : share.stop]
                jobs = [job._replace(env=env) for env, job in enumerate(jobs)]
                chunks.append(Chunk(jobs, (self._slices, share.start, 0), self.n_timesteps))
            runner.submit(self._plan, chunks)
            self._jobs, self._due = [], "get"

    def get(self, blocking: bool = True) -> tuple[Paths, int] | tuple[None, None]:
        """The slice and the number of envs still running. If not `blocking`, maybe two `None`."""
        runner = self._runner
        with runner.serving():
            self._expect("get")
            self._due = "reset"
            if not blocking and not runner.is_done():
                self._due = "get"
                return None, None
            buffer, pauses = PathBuffer(*runner.spaces, is_slice=True), []
            for result in runner.wait():
                buffer.extend(result.buffer)
                assert result.pause is not None
                pauses.append(result.pause)
            paths = buffer.paths(buffer.index(), 1)
            runner.pauses = pauses
            self._running = sum(int(pause.episodes.has_job.sum()) for pause in pauses)
            if not runner.factory.capabilities.seeds_rows:
                paths.seeds.fill(-1)
            tasks = task_maps.thaw({task.id: task.data or b"" for task in self._tasks})
            paths.tasks = task_maps.narrowed(tasks, paths.task_ids)
            self._due = "execute"
            return paths, self._running
