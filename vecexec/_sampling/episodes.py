"""Which episode runs in which slot, and which comes after it, as arrays with a row per slot."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from vecexec._data.infos import Infos, arrange, as_table
from vecexec._data.table import Table
from vecexec._engine.engine import Engine
from vecexec._engine.messages import BOUND, SEED
from vecexec._engine.step import Step
from vecexec._random import seeding
from vecexec._sampling.plan import Lane, Plan
from vecexec._util.trees import Array

_MAX_PIECES = 32
_ALWAYS = np.iinfo(np.int64).max  # a bound that every episode's length is below


class Episodes:
    """The books of one call. Rows of slots that are not `running` mean nothing.

    Attributes:
        running: a mask of the slots whose episode has begun and not ended.
        task, episode, key, t: the indices of the task and of the episode, the key of the episode's
            seed and noise, and the steps that it has taken.
        following: the input "next episodes" of the engine: the seed of the lane's next episode,
            and the length below which this one must stay for the lane to go on.
        prev_actions, prev_rewards: of each slot's last step. The actions have the space's dtype.
        infos: some slots and their infos. Later ones count.
        finals: for each leaf, the last observation of the trial's previous episode.
    """

    def __init__(self, engine: Engine, plan: Plan) -> None:
        self.engine = engine
        self.plan = plan
        size = engine.size
        self.running = np.zeros(size, bool)
        self.task = np.zeros(size, np.int64)
        self.episode = np.zeros(size, np.int64)
        self.key = np.zeros(size, np.uint64)
        self.t = np.zeros(size, np.int64)
        self.following = np.zeros((size, 2), np.int64)
        self.prev_actions = engine.actions.zeros(size) if engine.actions.declared else []
        self.prev_rewards = np.zeros(size)
        self.infos: list[tuple[Array, Infos | None]] = []
        self.finals = engine.observations.zeros(size) if plan.trial_length > 1 else []

        self._next_episode = np.zeros(size, np.int64)
        self._next_key = np.zeros(size, np.uint64)
        # Of each slot's lane:
        self._task_key = np.zeros(size, np.uint64)
        self._jump = np.zeros(size, np.int64)  # from the last episode of a trial to the next first
        self._stop = np.zeros(size, np.int64)  # the first episode that is beyond its trials
        self._missing_steps = np.zeros(size, np.int64)  # of its `min_steps`
        self._missing_at_trial_start = np.zeros(size, np.int64)
        self._options: dict[int, Any] = {}
        self._counts_steps = False

    @property
    def have_options(self) -> bool:
        return bool(self._options)

    def admit(self, slots: Array, lanes: Sequence[Lane]) -> None:
        """Put each lane into its slot, with its first episode."""
        plan, length = self.plan, self.plan.trial_length
        facts = [(lane.task, lane.trials.start, lane.trials.step, lane.min_steps) for lane in lanes]
        tasks, first_trials, strides, min_steps = np.array(facts, np.int64).T
        noise_ids: Any = tasks
        if lanes[0].stream is not None:
            noise_ids = [lane.stream for lane in lanes]
        elif plan.noise_ids is not None:
            noise_ids = [plan.noise_ids[k] for k in tasks.tolist()]
        call_key = np.full(len(slots), plan.key, np.uint64)
        self.task[slots] = tasks
        self._task_key[slots] = seeding.children(call_key, np.array(noise_ids, np.int64))
        self._jump[slots] = (strides - 1) * length + 1
        self._stop[slots] = [lane.trials.stop * length for lane in lanes]
        self._missing_at_trial_start[slots] = min_steps
        self._counts_steps = self._counts_steps or bool(min_steps.any())
        for slot, lane in zip(slots.tolist(), lanes):
            if lane.options is not None or slot in self._options:
                self._options[slot] = lane.options
        self._start_trial(slots, first_trials * length)

    def stepped(self, actions: list[Array], step: Step) -> None:
        where = ... if len(step.rows) == len(self.t) else step.rows
        self.t[where] += 1
        self.prev_rewards[where] = step.rewards
        for previous, values in zip(self.prev_actions, actions):
            previous[where] = values
        if where is ... or len(step.rows) == np.count_nonzero(self.running):
            self.infos = [(step.rows, step.infos)]
        else:
            self.note_infos(step.rows, step.infos)

    def note_infos(self, slots: Array, infos: Infos | None) -> None:
        self.infos.append((slots, infos))
        if len(self.infos) > _MAX_PIECES:
            everyone = np.arange(len(self.t))
            self.infos = [(everyone, self.infos_of(everyone))]

    def infos_of(self, slots: Array) -> Table:
        """Of their last resets or steps."""
        return arrange([(some, as_table(infos, len(some))) for some, infos in self.infos], slots)

    def repeat_trial(self, slots: Array) -> None:
        """Go back to the first episode of these slots' trials."""
        episodes = self.episode[slots]
        self._start_trial(slots, episodes - episodes % self.plan.trial_length)

    def _start_trial(self, slots: Array, episodes: Array) -> None:
        self.episode[slots] = episodes
        self.key[slots] = seeding.children(self._task_key[slots], episodes)
        self.t[slots] = 0
        self._missing_steps[slots] = self._missing_at_trial_start[slots]
        self._look_ahead()

    def goes_on(self, slots: Array) -> Array:
        """For slots whose episode has just ended: whether their lane has another."""
        more: Array = self.t[slots] < self.following[slots, BOUND]
        return more

    def advance(self, slots: Array) -> None:
        """Move these slots on to their lanes' next episodes."""
        self.episode[slots] = self._next_episode[slots]
        self.key[slots] = self._next_key[slots]
        if self._counts_steps:
            self._missing_steps[slots] -= self.t[slots]
            new_trial = slots[self.episode[slots] % self.plan.trial_length == 0]
            self._missing_at_trial_start[new_trial] = self._missing_steps[new_trial]
        self.t[slots] = 0
        self._look_ahead()

    def _look_ahead(self) -> None:
        """For all slots, as that takes fewer calls of NumPy than picking out those that changed."""
        length = self.plan.trial_length
        if length == 1:
            self._next_episode = self.episode + self._jump
            certain = self._next_episode < self._stop
        else:
            within_trial = self.episode % length < length - 1
            self._next_episode = self.episode + np.where(within_trial, 1, self._jump)
            certain = within_trial | (self._next_episode < self._stop)
        self._next_key = seeding.children(self._task_key, self._next_episode)
        self.following[:, SEED] = seeding.env_seeds(self._next_key)
        self.following[:, BOUND] = np.where(certain, _ALWAYS, self._missing_steps)

    def options(self, slots: Array) -> list[bytes | None]:
        """The pickled reset options of these slots' episodes."""
        if not self._options:
            return [None] * len(slots)
        given = map(self._options.get, slots.tolist())
        episodes = self.episode[slots].tolist()
        return [each[j] if isinstance(each, dict) else each for each, j in zip(given, episodes)]

    def in_trial(self) -> Array:
        """A mask of the slots that are running, or between two episodes of a trial."""
        between: Array = (self.t == 0) & (self.episode % self.plan.trial_length > 0)
        return self.running | between

    def fresh(self, slots: Array) -> Array:
        """Where a trial is about to take its first step."""
        result: Array = self.t[slots] == 0
        if self.plan.trial_length > 1:
            result &= self.episode[slots] % self.plan.trial_length == 0
        return result
