"""Drop-in replacements for ProMP's executors and `MetaSampler`."""

from __future__ import annotations

import logging
import time
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import numpy as np

from vecexec._data.infos import as_table
from vecexec._data.layout import Unusable
from vecexec._data.packing import InfoPacker
from vecexec._engine import face
from vecexec._engine.messages import SAME_STEP
from vecexec._sampling.context import Act, Context
from vecexec._sampling.face import BaseSampler, Seeds
from vecexec._sampling.loop import Loop
from vecexec._sampling.plan import Lane, Plan, actors
from vecexec._util import checks, trees
from vecexec._util.pickling import public
from vecexec._util.trees import Array
from vecexec._workers.limits import Limits
from vecexec._workers.pool import Workers

_log = logging.getLogger("vecexec")

_PATH_KEYS = ("observations", "actions", "rewards", "env_infos", "agent_infos")


class _MetaExecutor(face.BaseExecutor):
    """Lists with one entry per env. An env that is done is reset in the same step.

    After a step, `final_observations` has the last observation of each episode that ended (None
    for the other envs), `truncated` says which of those did not terminate by themselves, and
    `restarted` which were lost with a worker.
    """

    def __init__(
        self,
        env: Any,
        meta_batch_size: int,
        envs_per_task: int,
        max_path_length: int,
        seed: int | None,
        **settings: Any,
    ) -> None:
        self.meta_batch_size = checks.integer("meta_batch_size", meta_batch_size)
        if seed is None:  # so that np.random.seed reproduces a run
            seed = int.from_bytes(np.random.bytes(16), "little")
        # ProMP's envs often declare float32 and return float64, which ProMP passes on.
        self._engine = face.make_engine(
            env, meta_batch_size, envs_per_task, max_path_length, seed=seed, native=True, **settings
        )
        super().__init__(self._engine, envs_per_task)
        self.final_observations: list[Any] = [None] * self.num_envs
        self.truncated = np.zeros(self.num_envs, bool)
        self.restarted = np.zeros(self.num_envs, bool)

    def reset(self) -> list[Any]:
        """A list with each env's first observation."""
        nothing = [None] * self.num_envs
        engine, everyone = self._engine, np.arange(self.num_envs)
        with engine.serving():
            face.reset_all(engine, nothing, nothing)
            return list(engine.observations.rows(engine.observe(everyone)))

    def step(self, actions: Sequence[Any] | Array) -> tuple[list[Any], list[float], Any, list[Any]]:
        """Take one of `actions` for each env. Return observations, rewards, dones and infos."""
        engine = self._engine
        actions = face.join_actions(engine, actions)
        with engine.serving():
            face.send(engine, actions, SAME_STEP, raw_infos=True)
            step = engine.receive()
            self.final_observations = face.final_observations(engine, step).tolist()
            self.truncated = step.truncated
            self.restarted = np.zeros(self.num_envs, bool)
            self.restarted[step.lost] = True
        observations = list(engine.observations.rows(step.observations))
        infos = as_table(step.infos, self.num_envs).rows()
        return observations, step.rewards.tolist(), step.terminated | step.truncated, infos


@public
class MetaIterativeEnvExecutor(_MetaExecutor):
    """ProMP's executor with every env in the calling process.

    Args:
        meta_batch_size: the number of tasks, each with a block of `envs_per_task` envs.
        seed: by default it is drawn from `np.random`.
        env, max_path_length, set_task: as for `Executor`.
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
        super().__init__(
            env, meta_batch_size, envs_per_task, max_path_length, seed, set_task=set_task
        )

    @property
    def envs(self) -> list[Any]:
        """The envs themselves."""
        return list(self._engine.local_shard.envs.envs)

    @property
    def ts(self) -> Array:
        """(num_envs,) ProMP's name for `timesteps`."""
        return self.timesteps

    def set_tasks(self, tasks: Sequence[Any] | Array, mask: Any = None) -> None:
        """Any number of `tasks` that divides `num_envs`, or `meta_batch_size` with a `mask`."""
        tasks = checks.sequence("tasks", tasks)
        if len(tasks) == self.num_tasks or mask is not None:
            return super().set_tasks(tasks, mask)
        width, rest = divmod(self.num_envs, len(tasks))
        if rest:
            raise ValueError(
                f"set_tasks got {len(tasks)} tasks, but their number must divide "
                f"num_envs={self.num_envs}."
            )
        face.fan_out(self, dict(enumerate(tasks)), width)


@public
class MetaParallelEnvExecutor(_MetaExecutor):
    """ProMP's executor over workers.

    Args:
        meta_batch_size: the number of tasks, each with a block of `envs_per_task` envs.
        seed: by default it is drawn from `np.random`.
        env, max_path_length, workers: as for `Executor`.
        settings: its `set_task`, `restarts` and three timeouts.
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
        **settings: Any,
    ) -> None:
        super().__init__(
            env, meta_batch_size, envs_per_task, max_path_length, seed, workers=workers, **settings
        )

    def step(self, actions: Sequence[Any] | Array) -> tuple[list[Any], list[float], Any, list[Any]]:
        """Take one of `actions` for each env. Return lists: observations, rewards, dones, infos."""
        observations, rewards, dones, infos = super().step(actions)
        return observations, rewards, dones.tolist(), infos


class _EveryRow:
    """Shows a ProMP policy all rows at every step, with a row always meaning the same env."""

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
    """ProMP's sampler.

    Args:
        policy: `policy.get_actions(obs)` gets a list of `meta_batch_size` arrays of
            (envs_per_task, ...), and returns such a list of actions, and one of lists of infos.
        rollouts_per_meta_task: the episodes for each task, and the default of `envs_per_task`.
        parallel: whether `vec_env` is a `MetaParallelEnvExecutor`, or the iterative one.
        env, max_path_length, settings: for that executor.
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
        self.meta_batch_size, self.max_path_length = meta_batch_size, max_path_length
        self.total_timesteps_sampled = 0
        if not parallel and (found := sorted(settings.keys() & {"workers", *Limits._fields})):
            raise ValueError(f"{found[0]} needs subprocesses, got parallel=False.")
        executor = MetaParallelEnvExecutor if parallel else MetaIterativeEnvExecutor
        self.vec_env = executor(
            env, meta_batch_size, self.envs_per_task, max_path_length, **settings
        )
        engine = face.engine_of(self.vec_env)
        self._loop = Loop(engine)
        self._seeds = Seeds(engine.root)
        super().__init__(self._seeds, engine)

    def update_tasks(self) -> None:
        """Give the envs new tasks from `env.sample_tasks`."""
        instance = hasattr(self.env, "sample_tasks") and not isinstance(self.env, type)
        tasks = (self.env if instance else self.vec_env).sample_tasks(self.meta_batch_size)
        self.vec_env.set_tasks(
            checks.sequence("sample_tasks(n)", tasks, self.meta_batch_size, "task")
        )

    def obtain_samples(
        self, log: bool = False, log_prefix: str = ""
    ) -> OrderedDict[int, list[dict[str, Any]]]:
        """Return `rollouts_per_meta_task` paths for each task index, as dicts of (steps, ...).

        With `log`, the times go to the `vecexec` logger, under names that start with `log_prefix`.
        """
        tasks, width, start = self.meta_batch_size, self.envs_per_task, time.perf_counter()
        policy = _EveryRow(self.policy, tasks, width)
        lanes = [
            Lane(task, range(row, self.batch_size, width), slot=task * width + row)
            for task in range(tasks)
            for row in range(min(width, self.batch_size))
        ]
        engine = self._loop.engine
        with self._seeds.attempt(), engine.serving():
            plan = Plan(actors=actors((policy, None)), num_tasks=tasks, key=self._seeds.key())
            if engine.supervisor.remote:
                engine.upkeep.look()
            self._loop.start(plan)
            try:
                recording = self._loop.run(lanes)
            finally:
                engine.expire()
            paths = recording.paths(recording.index(), 1)
            result: OrderedDict[int, list[Any]] = OrderedDict((task, []) for task in range(tasks))
            for path in paths:
                result[path["task_id"]].append({key: path[key] for key in _PATH_KEYS})
            if log:
                _log.info("%sPolicyExecTime %.6f", log_prefix, policy.seconds)
                _log.info(
                    "%sEnvExecTime %.6f", log_prefix, time.perf_counter() - start - policy.seconds
                )
            self._seeds.calls += 1
            self.total_timesteps_sampled += len(paths.rewards)
            return result
