"""`Batcher`, which collects slices of episodes in the background. Its name is rlstructures'."""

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
    """Runs a policy in workers, one slice of steps at a time, while your process does other work.

    Call `reset` to start the episodes. Then call `execute` to start a slice, and `get` to fetch it.

    A slice is `Paths` whose `task_ids` are the indices of the envs. A path that is neither
    terminated nor truncated goes on in the next slice, and so does the policy's state. If its
    worker is lost and replaced, a new episode with another number in `episode_ids` begins instead.

    Example:
        >>> with vecexec.Batcher(
        ...     "CartPole-v1", vecexec.random_policy, 16, num_envs=4, workers=1, autoreset=True
        ... ) as batcher:
        ...     batcher.reset()
        ...     batcher.execute()  # returns at once, so you can train meanwhile
        ...     paths, running = batcher.get()
        >>> len(paths.rewards), running
        (64, 4)

    Args:
        env, policy: As for `Sampler`.
        n_timesteps: The number of steps that each env takes in a slice. Without `autoreset`, an env
            takes fewer if its episode ends.
        num_envs: The number of envs. You may leave it out if `env` is a list of factories.
        workers: Where the envs run, as for `Sampler`, except that 0 is refused. "auto" leaves one
            core to your process if there are several.
        autoreset: Whether an env begins a new episode when its last one has ended.
        params: What the policy reads as `ctx.params`, until you call `update`.
        policy_in: It must be "workers".
        restarts: As for `Collector`.
        max_path_length, seed, set_task, get_state: As for `Sampler`.
        timeout, start_timeout, close_timeout: As for `Sampler`.

    Attributes:
        policy: The policy. If you change it, call `update` to send it to the workers.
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
        policies((policy, params)).sealed()  # If they cannot be pickled, fail before workers start.
        self._autoreset = autoreset
        self._due = "reset"  # The method that the user must call next.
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
        """Drop the tasks, the jobs and the copy of the policy."""
        self._tasks: list[Task] = []
        self._jobs: list[Job] = []  # Made by `reset`, and kept until a slice has started them.
        self._plan = Plan(policies())

    def n_elems(self) -> int:
        """Return the number of envs."""
        return self.num_envs

    def update(self, params: Any) -> None:
        """Take a copy of `policy` as it is now, which runs from the next `execute` on.

        Args:
            params: What the policy reads as `ctx.params` from then on.
        """
        sealed = policies((self.policy, params)).sealed()
        with self._runner.serving():
            self._runner.sync.follow_policy((self.policy, params), for_later=True)
            self._plan = self._plan._replace(policies=sealed)

    def _batch(self, name: str, entries: Any) -> Any:
        """Stack a list with one entry per env into arrays, or do so for each list in a dict."""
        if isinstance(entries, Mapping):
            return {key: self._batch(f"{name}[{key!r}]", value) for key, value in entries.items()}
        return trees.stack(trees.snapshot(checks.sequence(name, entries, self.n_elems())))

    def _expect(self, method: str) -> None:
        if self._due != method:
            raise StateError(f"Call {self._due}() before {method}().")

    def reset(
        self, agent_info: Any = None, env_info: Any = None, *, tasks: Sequence[Any] | None = None
    ) -> None:
        """Give every env a new episode, which begins in the next slice.

        Args:
            agent_info: What the policy reads as `ctx.agent_info`. Pass a list with one entry per
                env, or a dict of such lists.
            env_info: The `options` for each env's `reset`, in the same form.
            tasks: One task for each env. With None, the envs keep their tasks.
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
        """Start collecting the next slice, and return without waiting for it.

        Args:
            agent_info: A new `agent_info`, as for `reset`, which holds from this slice on. With
                None, the last one stays.
        """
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
        """Fetch the slice that `execute` has started.

        Args:
            blocking: Whether to wait until the slice is complete.

        Returns:
            The slice as `Paths`, and the number of envs whose episodes go on. If `blocking` is
            false and the slice is not complete, the result is `(None, None)`.
        """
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
