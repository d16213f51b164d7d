"""A loop's record of which episode runs in which env, and which one comes after it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from vecexec._data import success
from vecexec._data.flat_space import FlatSpace
from vecexec._data.infos import Infos, arrange, as_table
from vecexec._data.table import Table
from vecexec._engine.messages import BOUND, SEED
from vecexec._engine.step import Step
from vecexec._random import seeding
from vecexec._sampling.plan import ENDLESS, Job
from vecexec._sampling.tasks import EDITED, NO_TASK, UNLISTED, Task
from vecexec._util import trees
from vecexec._util.trees import Array

RETURN, TRIAL_RETURN, SUCCESS = range(3)  # the columns of `totals`

_MAX_PIECES = 32


class Episodes:
    """Holds arrays with a row per env. It is plain data, so a copy can restore a loop.

    An env is *free* if it has no job, and its rows then mean little. An env with a job is *due*
    until it has been reset for the job's current episode, and *running* until that episode ends.

    Attributes:
        beginnings: a counter that grows whenever some env gets another episode.
        tasks, task, task_id: each env's `Task`, its index in the list, and its id.
        rank: sorts the jobs by task and first trial, whichever envs they are in.
        episode, key, t: the episode's number, the key of its noise, and its steps so far.
        earlier_steps: the steps of the trial's earlier episodes.
        following: the engine's input "next episodes". It has the seed of the job's next episode,
            and the length that this episode must stay below for the job to go on.
        prev_actions, prev_rewards: those of the last step. The actions have the space's dtype.
        finals: for each leaf, the last observation of the trial's previous episode.
        totals: three columns: the episode's return so far, the return of the trial's earlier
            episodes, and whether the episode has had a success (NaN until the env reports on it).
    """

    def __init__(
        self, size: int, trial_length: int, observations: FlatSpace, actions: FlatSpace
    ) -> None:
        self.trial_length = trial_length
        self.seed_span = 1  # a copy of `Plan.seed_span`
        self.beginnings = 0
        self.has_job = np.zeros(size, bool)
        self.running = np.zeros(size, bool)
        self.tasks = [Task(0, NO_TASK)] * size
        self.task = np.zeros(size, np.int64)
        self.task_id = np.full(size, NO_TASK, np.int64)
        self.rank = np.zeros(size, np.int64)
        self.episode = np.full(size, -1, np.int64)
        self.key = np.zeros(size, np.uint64)
        self.t = np.zeros(size, np.int64)
        self.earlier_steps = np.zeros(size, np.int64)
        self.following = np.zeros((size, 2), np.int64)
        self.prev_actions = actions.zeros(size) if actions.declared else []
        self.prev_rewards = np.zeros(size)
        self.finals = observations.zeros(size) if trial_length > 1 else []
        self.totals = np.zeros((size, 3))
        # Pairs of some envs and their latest infos. A later pair overrides an earlier one.
        self._infos: list[tuple[Array, Infos | None]] = []
        self._trial_stop = np.zeros(size, np.int64)  # the first episode past the trial
        self._next_episode = np.zeros(size, np.int64)
        self._next_key = np.zeros(size, np.uint64)
        # These describe each env's job.
        self._job_key = np.zeros(size, np.uint64)
        # What to add to a trial's last episode to get the next trial's first.
        self._jump = np.zeros(size, np.int64)
        self._stop = np.zeros(size, np.int64)  # the first trial that is not the job's
        # The steps that the job still lacked of its `min_steps` when this trial began.
        self._missing_steps = np.zeros(size, np.int64)
        self._options: dict[int, Any] = {}

    def copy(self) -> Episodes:
        twin = object.__new__(Episodes)
        twin.__dict__ = {k: v if type(v) is int else v.copy() for k, v in vars(self).items()}
        twin.prev_actions = [array.copy() for array in self.prev_actions]
        twin.finals = [array.copy() for array in self.finals]
        return twin

    # Queries

    @property
    def have_options(self) -> bool:
        return bool(self._options)

    def trial_steps(self) -> Array:
        """Return the steps that each env's trial has taken, or 0 for a free env."""
        steps: Array = (self.earlier_steps + self.t) * self.has_job
        return steps

    def next_trials(self) -> Array:
        """Return each env's first trial that has taken no step. Trials must be consecutive."""
        is_unstarted = self.has_job & (self.trial_steps() == 0)
        trials: Array = self.episode // self.trial_length + ~is_unstarted
        return trials

    def seeds(self, envs: Any) -> Array:
        """Return the reset seeds of these envs' episodes."""
        return self._seeds_of(self.key[envs], self.episode[envs], envs)

    def _seeds_of(self, keys: Array, episodes: Array, envs: Any) -> Array:
        if self.seed_span > 1:  # the episodes of a span share the seed of its first
            keys = seeding.children(self._job_key[envs], episodes - episodes % self.seed_span)
        return seeding.env_seeds(keys)

    def options(self, envs: Array) -> list[bytes | None]:
        """Return the pickled reset options of these envs' episodes."""
        if not self._options:
            return [None] * len(envs)
        given = map(self._options.get, envs.tolist())
        episodes = self.episode[envs].tolist()
        return [each[j] if isinstance(each, dict) else each for each, j in zip(given, episodes)]

    def infos(self, envs: Array) -> Table:
        """Return the infos of these envs' last resets or steps."""
        return arrange([(some, as_table(infos, len(some))) for some, infos in self._infos], envs)

    # Steps

    def acted(self, where: Any, actions: list[Array]) -> None:
        for previous, values in zip(self.prev_actions, actions):
            previous[where] = values

    def stepped(self, where: Any, step: Step) -> None:
        self.t[where] += 1
        self.prev_rewards[where] = step.rewards
        self.note_infos(step.rows, step.infos)

    def add_to_totals(self, where: Any, step: Step) -> None:
        self.totals[where, RETURN] += step.rewards
        if step.infos is not None and (flags := success.successes_in(step.infos)) is not None:
            self.totals[where, SUCCESS] = np.fmax(self.totals[where, SUCCESS], flags)

    def note_infos(self, envs: Array, infos: Infos | None) -> None:
        pieces = self._infos
        if len(envs) == len(self.t):
            self._infos = [(envs, infos)]
        elif pieces and pieces[-1][0] is envs:
            pieces[-1] = envs, infos
        elif infos is not None or pieces:
            pieces.append((envs, infos))
            if len(pieces) > _MAX_PIECES:
                everyone = np.arange(len(self.t))
                merged = self.infos(everyone)
                self._infos = [(everyone, merged)] if merged.columns else []

    # From one episode to the next

    def admit(self, envs: Array, jobs: Sequence[Job], key: int) -> None:
        """Give each env its job, which starts with its first episode. `key` is the plan's key."""
        facts = [
            (task.index, task.id, trials.start, trials.step, trials.stop, stream, min_steps)
            for task, trials, stream, min_steps, _, _ in jobs
        ]
        indices, ids, firsts, strides, stops, streams, min_steps = np.array(facts, np.int64).T
        for env, job in zip(envs.tolist(), jobs):
            self.tasks[env] = job.task
            if job.options is not None or env in self._options:
                self._options[env] = job.options
            if job.task.id >= EDITED:  # other envs may still run the task as it was before the edit
                self.task[(self.task == job.task.index) & (self.task_id != job.task.id)] = UNLISTED
        self.has_job[envs] = True
        self.task[envs], self.task_id[envs] = indices, ids
        self.rank[envs] = (indices << 32) + firsts
        self._job_key[envs] = seeding.children(np.full(len(envs), key, np.uint64), streams)
        self._jump[envs] = (strides - 1) * self.trial_length + 1
        self._stop[envs] = stops
        self._missing_steps[envs] = min_steps
        self._start_trials(envs, firsts)

    def _start_trials(self, envs: Array, trials: Array) -> None:
        self.running[envs] = False
        self.episode[envs] = episodes = trials * self.trial_length
        self._trial_stop[envs] = episodes + self.trial_length
        self.key[envs] = seeding.children(self._job_key[envs], episodes)
        self.t[envs] = self.earlier_steps[envs] = 0
        self.totals[envs] = 0.0, 0.0, np.nan
        self._look_ahead()

    def repeat_trials(self, envs: Array) -> None:
        self._start_trials(envs, self.episode[envs] // self.trial_length)

    def skip_trials(self, envs: Array, replace: bool) -> None:
        """Go on to the next trial of each of these envs' jobs, if there is one.

        With `replace`, each of these jobs gets one more trial.
        """
        self._stop[envs] += replace
        strides = (self._jump[envs] - 1) // self.trial_length + 1
        following = self.episode[envs] // self.trial_length + strides
        goes_on = following < self._stop[envs]
        self.has_job[envs], self.running[envs] = goes_on, False
        self._start_trials(envs[goes_on], following[goes_on])

    def stop_after_trials(self) -> None:
        """Remove from each job the trials that have not taken a step."""
        self._stop = self.next_trials()
        unstarted = self.has_job & (self.trial_steps() == 0)
        self.has_job[unstarted] = self.running[unstarted] = False
        self.episode[unstarted] -= 1
        self._look_ahead()

    def goes_on(self, envs: Array) -> Array:
        """Return, for envs whose episode has just ended, whether their job has another."""
        more: Array = self.t[envs] < self.following[envs, BOUND]
        return more

    def advance(self, envs: Array, keeps_totals: bool) -> Array:
        """Move these envs on to their jobs' next episodes. Return those that start a trial."""
        where = trees.index_of(envs)
        self.episode[where] = self._next_episode[where]
        self.key[where] = self._next_key[where]
        self.earlier_steps[where] += self.t[where]
        self.t[where] = 0
        starting = envs
        if self.trial_length > 1:
            starting = envs[self.episode[where] >= self._trial_stop[where]]
        if len(starting):
            self._missing_steps[starting] -= self.earlier_steps[starting]
            self.earlier_steps[starting] = 0
            self._trial_stop[starting] = self.episode[starting] + self.trial_length
        if keeps_totals:
            self.totals[where, TRIAL_RETURN] += self.totals[where, RETURN]
            self.totals[where, RETURN], self.totals[where, SUCCESS] = 0.0, np.nan
            self.totals[starting, TRIAL_RETURN] = 0.0
        self._look_ahead()
        return starting

    def _look_ahead(self) -> None:
        """Work out each env's next episode. Doing all envs takes the fewest NumPy calls."""
        self.beginnings += 1
        length, missing = self.trial_length, self._missing_steps
        if length == 1:
            self._next_episode = self.episode + self._jump
            self.following[:, BOUND] = np.where(self._next_episode < self._stop, ENDLESS, missing)
        else:
            self._next_episode = self.episode + 1
            self.following[:, BOUND] = ENDLESS
            if len(last := (self._next_episode == self._trial_stop).nonzero()[0]):
                following = self._next_episode[last] = self.episode[last] + self._jump[last]
                missing = missing[last] - self.earlier_steps[last]
                is_certain = following // length < self._stop[last]
                self.following[last, BOUND] = np.where(is_certain, ENDLESS, missing)
        self._next_key = seeding.children(self._job_key, self._next_episode)
        self.following[:, SEED] = self._seeds_of(self._next_key, self._next_episode, ...)
