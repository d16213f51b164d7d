"""Drop-in replacements for ProMP's executors and `MetaSampler`."""

from __future__ import annotations

import logging
import time
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import numpy as np

from vecexec._internal import (
    Act,
    BaseExecutor,
    BaseSampler,
    Context,
    InfoPacker,
    Job,
    Limits,
    PathBuffer,
    Plan,
    Runner,
    Settings,
    Task,
    Unusable,
    Workers,
    as_table,
    policies,
    run_jobs,
    sample_tasks,
    seeding,
)
from vecexec._util import checks, trees
from vecexec._util.pickling import public
from vecexec._util.trees import Array

_log = logging.getLogger("vecexec")

_PATH_KEYS = ("observations", "actions", "rewards", "env_infos", "agent_infos")


def _seed(seed: int | None) -> int:
    """Return `seed`, or draw one right away, so that even an old-gym env is seeded."""
    return seeding.take_root() if seed is None else seed


class _MetaExecutor(BaseExecutor):
    """The base of ProMP's two executors, whose results have one entry per env.

    An env whose episode ends is reset in the same step.
    """

    def __init__(
        self,
        env: Any,
        meta_batch_size: int,
        envs_per_task: int,
        settings: Settings,
    ) -> None:
        self.meta_batch_size = checks.integer("meta_batch_size", meta_batch_size)
        # ProMP's envs often declare float32 and return float64, which ProMP passes on.
        super().__init__(env, meta_batch_size, envs_per_task, settings, native=True)
        self.final_observations: list[Any] = [None] * self.num_envs
        self.truncated = np.zeros(self.num_envs, bool)
        self.restarted = np.zeros(self.num_envs, bool)

    def _make_runner(self) -> Runner:
        return Runner(self._engine.factory, Settings(seed=self._settings.root()), self._engine)

    def _expire(self) -> None:
        self._status.expire()

    def reset(self) -> list[Any]:
        """Start a new episode in every env, and return a list of their first observations."""
        engine = self._engine
        nothing = [None] * self.num_envs
        with engine.serving():
            engine.reset(*self._prepare_reset(engine.all_rows, nothing, nothing))
            observations = engine.observe(engine.all_rows)
        return list(engine.observations.rows(observations))

    def step(self, actions: Sequence[Any] | Array) -> tuple[list[Any], list[float], Any, list[Any]]:
        """Step every env, and reset those whose episodes end.

        Args:
            actions: One action for each env.

        Returns:
            A list of observations, a list of rewards, an array of dones and a list of info dicts.
            An env that is done gives the first observation of its next episode.
        """
        engine = self._engine
        actions = self._join_actions(actions)
        with engine.serving():
            self._send(actions, raw_infos=True)
            step = engine.receive()
            self.final_observations = self._final_observations(step).tolist()
            self.truncated = step.truncated
            self.restarted = np.zeros(self.num_envs, bool)
            self.restarted[step.lost] = True
        observations = list(engine.observations.rows(step.observations))
        infos = as_table(step.infos, self.num_envs).rows()
        return observations, step.rewards.tolist(), step.terminated | step.truncated, infos


@public
class MetaIterativeEnvExecutor(_MetaExecutor):
    """ProMP's executor that runs every env in your own process.

    Args:
        env, max_path_length, set_task: As for `Executor`.
        meta_batch_size: The number of tasks.
        envs_per_task: The number of envs that get each task.
        seed: The seed from which the envs' seeds are derived. With None, the constructor draws it
            from `np.random`.

    Attributes:
        max_path_length: The number of steps after which an episode is truncated.
        final_observations: After a step, a list with the last observation of each episode that
            ended, and None for the other envs.
        truncated: After a step, whether each env's episode was cut short and did not terminate.
        restarted: After a step, whether each env's episode was lost with its worker. It is always
            false in this class.
    """

    def __init__(
        self,
        env: Any,
        meta_batch_size: int,
        envs_per_task: int,
        max_path_length: int,
        *,
        seed: int | None = None,
        set_task: Any = None,
    ) -> None:
        settings = Settings(max_path_length=max_path_length, seed=_seed(seed), set_task=set_task)
        super().__init__(env, meta_batch_size, envs_per_task, settings)

    @property
    def envs(self) -> list[Any]:
        """A list of the envs themselves."""
        return self._engine.local_envs()

    @property
    def ts(self) -> Array:
        """ProMP's name for `timesteps`."""
        return self.timesteps

    def set_tasks(self, tasks: Sequence[Any] | Array, mask: Any = None) -> None:
        """Divide the envs into equal blocks, and give each block a task. No env is reset.

        Args:
            tasks: The tasks. Their number must divide `num_envs`. With a `mask`, it must be
                `meta_batch_size`.
            mask: One boolean for each block. A block whose entry is false keeps its task.
        """
        tasks = checks.sequence("tasks", tasks)
        if len(tasks) == self.num_tasks or mask is not None:
            return super().set_tasks(tasks, mask)
        width, rest = divmod(self.num_envs, len(tasks))
        if rest:
            raise ValueError(
                f"set_tasks got {len(tasks)} tasks, but their number must divide "
                f"num_envs={self.num_envs}."
            )
        self._fan_out(dict(enumerate(tasks)), width)


@public
class MetaParallelEnvExecutor(_MetaExecutor):
    """ProMP's executor that runs the envs in workers.

    It has the arguments and the attributes of `MetaIterativeEnvExecutor`, and these arguments too:

    Args:
        workers: As for `Executor`.
        **limits: `timeout`, `restarts`, `start_timeout` and `close_timeout`, as for `Executor`.
            After a step, the attribute `restarted` marks the episodes that were lost with a worker.
    """

    def __init__(
        self,
        env: Any,
        meta_batch_size: int,
        envs_per_task: int,
        max_path_length: int,
        *,
        workers: Workers = "auto",
        seed: int | None = None,
        set_task: Any = None,
        **limits: Any,
    ) -> None:
        settings = Settings(
            max_path_length=max_path_length,
            workers=workers,
            seed=_seed(seed),
            set_task=set_task,
            **Limits(**limits)._asdict(),
        )
        super().__init__(env, meta_batch_size, envs_per_task, settings)

    def step(self, actions: Sequence[Any] | Array) -> tuple[list[Any], list[float], Any, list[Any]]:
        """Step every env, and reset those whose episodes end.

        Args:
            actions: One action for each env.

        Returns:
            Four lists, with the observations, rewards, dones and info dicts. An env that is done
            gives the first observation of its next episode.
        """
        observations, rewards, dones, infos = super().step(actions)
        return observations, rewards, dones.tolist(), infos


class _EveryRow:
    """Wraps a ProMP policy, which expects every row at every step, with one env for each row.

    A row whose env is idle repeats its last observation, and its action is dropped.
    """

    def __init__(self, policy: Any, tasks: int, width: int) -> None:
        self._policy, self._tasks, self._width = policy, tasks, width
        self._seen: Array | None = None
        self._packer = InfoPacker()
        self.seconds = 0.0

    def __call__(self, obs: Array, ctx: Context) -> Act:
        tasks, width = self._tasks, self._width
        rows = ctx.task * width + ctx.episode % width
        start = time.perf_counter()
        if self._seen is None:
            if hasattr(self._policy, "reset"):
                self._policy.reset(dones=[True] * tasks)
            # Rows that never run show their task's first observation.
            self._seen = obs[np.searchsorted(ctx.task, np.arange(tasks))].repeat(width, 0)
        self._seen = self._seen.astype(np.result_type(self._seen, obs))
        self._seen[rows] = obs
        actions, infos = self._policy.get_actions(
            list(self._seen.reshape(tasks, width, *obs.shape[1:]).copy())
        )
        self.seconds += time.perf_counter() - start
        for name, nested in (("actions", actions), ("agent infos", infos or actions)):
            if (sizes := [len(each) for each in nested]) != [width] * tasks:
                raise Unusable(
                    f"{name} must have {width} rows for each of {tasks} tasks, got {sizes}"
                )
        flat = [info for each in infos or () for info in each]
        packed = {row: self._packer.pack(flat[row]) for row in rows.tolist() if flat and flat[row]}
        extras = self._packer.finish(packed, rows.tolist()).build() if packed else None
        return Act(np.concatenate([trees.to_numpy(each) for each in actions])[rows], extras)


@public
class MetaSampler(BaseSampler):
    """ProMP's sampler, which collects the same number of episodes for each task.

    Call `update_tasks` to draw a meta-batch, and then `obtain_samples` to run it.

    Args:
        env, max_path_length: As for `Executor`.
        policy: An object with a method `get_actions(obs)`. It gets a list of `meta_batch_size`
            arrays of shape `(envs_per_task, ...)`. It returns such a list of actions, and a list
            with each task's list of info dicts.
        rollouts_per_meta_task: The number of episodes for each task.
        meta_batch_size: The number of tasks.
        envs_per_task: The number of envs for each task. The default is `rollouts_per_meta_task`.
        parallel: Whether the envs run in a `MetaParallelEnvExecutor`. Otherwise they run in a
            `MetaIterativeEnvExecutor`.
        **settings: Further arguments for that executor, such as `seed`.

    Attributes:
        vec_env: The executor.
        total_timesteps_sampled: The number of steps that `obtain_samples` has returned so far.
    """

    def __init__(
        self,
        env: Any,
        policy: Any,
        rollouts_per_meta_task: int,
        meta_batch_size: int,
        max_path_length: int,
        envs_per_task: int | None = None,
        parallel: bool = False,
        **settings: Any,
    ) -> None:
        checks.function(
            "policy.get_actions", getattr(policy, "get_actions", None), "get_actions(obs)"
        )
        self.env, self.policy, self.parallel = env, policy, parallel
        self.batch_size = checks.integer("rollouts_per_meta_task", rollouts_per_meta_task)
        self.envs_per_task = self.batch_size if envs_per_task is None else envs_per_task
        self.meta_batch_size = meta_batch_size
        self.total_timesteps_sampled = 0
        if not parallel and (found := sorted(settings.keys() & {"workers", *Limits._fields})):
            raise ValueError(f"{found[0]} needs subprocesses, got parallel=False.")
        executor = MetaParallelEnvExecutor if parallel else MetaIterativeEnvExecutor
        self.vec_env = executor(
            env, meta_batch_size, self.envs_per_task, max_path_length, **settings
        )
        super().__init__(self.vec_env._make_runner())
        self._fix_settings("vec_env")

    def update_tasks(self) -> None:
        """Draw `meta_batch_size` tasks with the env's `sample_tasks`, and give them to the envs."""
        instance = hasattr(self.env, "sample_tasks") and not isinstance(self.env, type)
        if instance:
            tasks = sample_tasks(self.env, self._seeds.task_key(), self.meta_batch_size)
            self._seeds.task_draws += 1
        else:
            tasks = self.sample_tasks(self.meta_batch_size)
        self.vec_env.set_tasks(
            checks.sequence("sample_tasks(n)", tasks, self.meta_batch_size, "task")
        )

    def obtain_samples(
        self, log: bool = False, log_prefix: str = ""
    ) -> OrderedDict[int, list[dict[str, Any]]]:
        """Run `rollouts_per_meta_task` episodes of each task.

        Args:
            log: Whether to log the seconds spent in the policy and in the envs. They go to the
                `vecexec` logger, at the level INFO.
            log_prefix: The start of the names under which they are logged.

        Returns:
            An ordered dict from each task's index to a list of its paths. A path is a dict of
            `observations`, `actions`, `rewards`, `env_infos` and `agent_infos`, with one row per
            step.
        """
        tasks, width, start = self.meta_batch_size, self.envs_per_task, time.perf_counter()
        policy = _EveryRow(self.policy, tasks, width)
        jobs = [
            Job(Task(task, task), range(row, self.batch_size, width), task, env=task * width + row)
            for task in range(tasks)
            for row in range(min(width, self.batch_size))
        ]
        runner = self._runner
        with self._seeds.attempt(), runner.serving():
            buffer = PathBuffer(*runner.spaces)
            try:
                runner.start(
                    runner.prepare(Plan(policies((policy, None)), self._seeds.key(), tasks))
                )
                run_jobs(runner, jobs, buffer)
            finally:
                self.vec_env._expire()
            paths = buffer.paths(buffer.index(), 1)
            result: OrderedDict[int, list[Any]] = OrderedDict((task, []) for task in range(tasks))
            for path in paths:
                result[path["task_id"]].append({key: path[key] for key in _PATH_KEYS})
            if log:
                _log.info("%sPolicyExecTime %.6f", log_prefix, policy.seconds)
                _log.info(
                    "%sEnvExecTime %.6f", log_prefix, time.perf_counter() - start - policy.seconds
                )
            self._seeds.count_call()
            self.total_timesteps_sampled += len(paths.rewards)
            return result
