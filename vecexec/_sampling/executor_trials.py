"""Trials in an executor, where the user steps the envs. Each trial begins with a new task."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from vecexec._engine.engine import Engine
from vecexec._engine.messages import NEXT_STEP, SAME_STEP, Autoreset
from vecexec._engine.step import Step
from vecexec._random import seeding
from vecexec._sampling.tasks import NO_TASK, UNLISTED, Task, TaskTable
from vecexec._util.trees import Array

# A task that a function drew gets a hash above this as its id. Trial numbers would not be unique,
# because a seeded reset restarts them.
_DRAWN = 1 << 61


class ExecutorTrials:
    """Counts each env's episodes, and sets a new task when a trial begins.

    The executor calls it around resets and steps. In the mode SAME_STEP, this class does the resets
    itself, since the task must be set between an episode's end and its reset.

    Attributes:
        tasks: each env's current task.
    """

    def __init__(self, engine: Engine, table: TaskTable, length: int, autoreset: Autoreset) -> None:
        self._engine = engine
        self._table = table
        self._length = length
        self._autoreset = autoreset
        size = engine.size
        self.tasks = [Task(UNLISTED, NO_TASK)] * size
        self._ids = np.full(size, NO_TASK, np.int64)
        self._root = engine.settings.root
        self._keys = np.zeros(size, np.uint64)  # 0 until an env's first reset
        self._next_trials = np.zeros(size, np.int64)
        self._episodes = np.zeros(size, np.int64)  # how many episodes of the trial have ended
        self._has_ended = np.zeros(size, bool)  # an episode has ended, and no reset has followed

    def before_reset(self, envs: Array, seeds: Sequence[int | None]) -> None:
        """Start new trials, except in envs that have just ended an episode and get no seed."""
        for env, seed in zip(envs.tolist(), seeds):
            if seed is not None:
                self._keys[env] = seeding.branch(seed, seeding.TRIALS)
                self._next_trials[env], self._has_ended[env] = 0, False
            elif not self._keys[env]:
                self._keys[env] = seeding.branch(self._root(), seeding.TRIALS)
        self._begin_episodes(envs)

    def before_step(self, envs: Array) -> None:
        if self._autoreset is NEXT_STEP and len(due := envs[self._has_ended[envs]]):
            self._begin_episodes(due)
            self._engine.status.mark(due, needs_reset=False)  # their next step resets them

    def after_step(self, step: Step) -> None:
        """Add the infos `task_id` and `trial_end`. For SAME_STEP, reset the envs that ended."""
        ended, trial_ends = step.rows[step.ended], np.zeros(len(step.rows), bool)
        step.trial_infos = {"task_id": self._ids[step.rows], "trial_end": trial_ends}
        if not len(ended):
            return
        self._episodes[ended] += 1
        self._has_ended[ended] = True
        trial_ends[step.ended] = self._episodes[ended] == self._length
        if self._autoreset is SAME_STEP:
            self._begin_episodes(ended)
            nothing: list[Any] = [None] * len(ended)
            step.reset, step.reset_infos = step.ended, self._engine.reset(ended, nothing, nothing)
            for array, first in zip(step.observations, self._engine.observe(ended)):
                array[step.ended] = first

    def _begin_episodes(self, envs: Array) -> None:
        starting = envs[~self._has_ended[envs] | (self._episodes[envs] >= self._length)]
        if len(starting):
            self._begin_trials(starting)
        self._has_ended[envs] = False

    def _begin_trials(self, envs: Array) -> None:
        engine, keys, trials = self._engine, self._keys[envs], self._next_trials[envs]
        table = self._table = self._table.current(envs[:0])
        tasks = table.draw(keys, envs, trials, engine.size)
        engine.description.check_tasks(task.value for task in tasks)
        if engine.sync.is_new_code(task.value for task in tasks):
            engine.update_workers()
        engine.edit(envs.tolist(), None, [t.for_env for t in tasks], [t.seed for t in tasks])
        table.remember(tasks)
        hashes = seeding.children(seeding.children(keys, envs), trials).tolist()
        for env, task, its_hash in zip(envs.tolist(), tasks, hashes):
            self.tasks[env] = task
            self._ids[env] = _DRAWN + (its_hash >> 3) if task.index == UNLISTED else task.id
        self._next_trials[envs] += 1
        self._episodes[envs] = 0
