"""Giving a loop's jobs to its free envs, setting their tasks, and resetting them."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from vecexec._data.infos import Infos
from vecexec._engine.engine import Engine
from vecexec._random import seeding
from vecexec._sampling.episodes import Episodes
from vecexec._sampling.plan import Job, Plan
from vecexec._sampling.tasks import Task
from vecexec._util.trees import Array


class Scheduler:
    """Assigns jobs to envs. `queue` holds the jobs that wait for one."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        # Taking turns between shards spreads a few episodes over all workers.
        turns = itertools.chain.from_iterable(itertools.zip_longest(*engine.shares))
        self._turns = np.array([env for env in turns if env is not None], np.intp)
        self._have_tasks: set[int] = set()  # the envs that have been given a task in this call
        self.begin_run(())

    def begin_call(self) -> None:
        """Have all tasks set again, since what one refers to, such as a file, may have changed."""
        self._have_tasks.clear()

    def begin_run(self, jobs: Sequence[Job]) -> None:
        self.queue = collections.deque(jobs)
        self._is_seeded = False  # for a batched env that takes seeds only for all rows at once

    def admit(self, episodes: Episodes, plan: Plan) -> None:
        """Give waiting jobs to the free envs, and set their tasks where the envs lack them."""
        free = self._turns[~episodes.has_job[self._turns]].tolist()
        jobs = [self.queue.popleft() for _ in range(min(len(self.queue), len(free)))]
        if not jobs:
            return
        envs = self._choose_envs(jobs, free)
        episodes.admit(np.array(envs, np.intp), jobs, plan.key)
        lacking = [env for env, job in zip(envs, jobs) if not self._holds(env, job.task)]
        self.set_tasks(episodes, sorted(lacking))
        # A collector sets the task for every trial.
        self._have_tasks.update(() if plan.is_rollout else envs)

    def _holds(self, env: int, task: Task) -> bool:
        is_set = env in self._have_tasks and type(task.data) is bytes
        return is_set and self._engine.journal.task(env) == (task.data, task.seed)

    def set_tasks(self, episodes: Episodes, envs: list[int]) -> None:
        """Give the ascending `envs` the tasks of their jobs."""
        envs = [env for env in envs if episodes.tasks[env].data is not None]
        if envs:
            tasks = [episodes.tasks[env] for env in envs]
            self._engine.edit(envs, None, [t.for_env for t in tasks], [t.seed for t in tasks])

    def set_failed_tasks(self, episodes: Episodes) -> None:
        """Try again to set the tasks that failed. Each trial of a job gets one try."""
        doubtful = sorted(self._engine.journal.doubtful)
        self.set_tasks(episodes, [env for env in doubtful if episodes.has_job[env]])

    def _choose_envs(self, jobs: list[Job], free: list[int]) -> list[int]:
        """Return an env for each job, if possible a single env that already holds its task."""
        envs = [job.env for job in jobs]
        if None in envs and not self._engine.factory.batched and jobs[0].task.data:
            holders: dict[Any, list[int]] = {}
            for env in reversed(free):
                holders.setdefault(self._engine.journal.task(env), []).append(env)
            for i, job in enumerate(jobs):
                if envs[i] is None and (found := holders.get((job.task.data, job.task.seed))):
                    envs[i] = found.pop()
        taken = set(envs)
        others = (env for env in free if env not in taken)
        return [next(others) if env is None else env for env in envs]

    def reset(self, episodes: Episodes, envs: Array) -> Infos | None:
        engine, options = self._engine, episodes.options(envs)
        seeds_rows, resets_rows = engine.factory.capabilities
        if seeds_rows:
            return engine.reset(envs, episodes.seeds(envs).tolist(), options)
        if episodes.running.any() or (self._is_seeded and resets_rows):
            return engine.reset(envs, [None] * len(envs), options)
        self._is_seeded = True
        key, given = int(episodes.key[envs[0]]), dict(zip(envs.tolist(), options))
        seeds = [seeding.env_seed(seeding.child(key, row)) for row in range(engine.size)]
        options = [given.get(row, options[0]) for row in range(engine.size)]
        infos = engine.reset(np.arange(engine.size), seeds, options)
        return infos and infos.table().take(envs)

    def can_reset_in_step(self, episodes: Episodes, plan: Plan) -> bool:
        """Return whether a job's next reset can happen in the step that ends its episode.

        The shard must then know of the end, and the reset must need only a seed. A failure of such
        a reset cannot be skipped. A batched env must also get all resets of a step in one call,
        because what it draws from `np.random` depends on that. So its resets stay outside the step
        while new jobs are waiting, whose resets may coincide with them.
        """
        factory = self._engine.factory
        if plan.ends_episodes or episodes.have_options or factory.skips:
            return False
        return factory.capabilities.seeds_rows and not (factory.batched and self.queue)
