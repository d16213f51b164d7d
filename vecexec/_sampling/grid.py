"""The sink for fixed-length rollouts: arrays of (steps, envs)."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np

from vecexec._data.flat_space import FlatSpace
from vecexec._data.infos import Infos
from vecexec._data.logs import ArrayLog, InfoLog
from vecexec._data.table import Table
from vecexec._engine.step import Step
from vecexec._sampling.episodes import Episodes
from vecexec._sampling.sink import Decision
from vecexec._util.trees import Array

ARRAYS = ("rewards", "task_ids", "terminated", "truncated", "trial_starts", "trial_ends")


class LostEpisode(Exception):
    """A worker was replaced, so the run must start again."""


class NoSink:
    """For a replay."""

    def begin(self, episodes: Episodes, slots: Array, infos: Infos | None) -> None:
        pass

    def step(self, episodes: Episodes, decision: Decision, step: Step) -> None:
        if len(step.lost):
            raise LostEpisode

    def end(
        self, slots: Array, finals: Sequence[Array], terminated: Array, truncated: Array
    ) -> None:
        pass

    def pause(self, slots: Array, observations: list[Array]) -> None:
        pass


class Grid:
    """A *cell* is one step of one env. Its number is `step * envs + env`.

    Attributes:
        observations, actions: for each leaf.
        last: for each leaf, (envs, ...): what the policy will see next, or where a trial has just
            ended, its final observation.
    """

    def __init__(self, steps: int, envs: int, space: FlatSpace) -> None:
        self.shape = shape = steps, envs
        self.observations = [
            np.empty((*shape, *leaf.row_shape), leaf.dtype) for leaf in space.leaves
        ]
        self.actions: list[Array] = []  # in the policy's dtypes
        self.rewards = np.empty(shape)
        self.task_ids = np.empty(shape, np.int64)
        self.terminated, self.truncated = np.zeros(shape, bool), np.zeros(shape, bool)
        self.trial_starts, self.trial_ends = np.zeros(shape, bool), np.zeros(shape, bool)
        self.last = space.zeros(envs)
        self._taken = np.zeros(envs, np.intp)
        self._in_lockstep = 0  # how many steps all envs have taken together, or -1 if not all
        self._cells = bytearray()  # of the rows in the logs, unless they are in order
        self._infos = {"env": InfoLog(), "agent": InfoLog()}
        self._finals = ArrayLog(["cell", *range(len(space.leaves))])

    def begin(self, episodes: Episodes, slots: Array, infos: Infos | None) -> None:
        self._episodes = episodes
        starts = slots[episodes.fresh(slots) & (self._taken[slots] < self.shape[0])]
        self.trial_starts[self._taken[starts], starts] = True

    def step(self, episodes: Episodes, decision: Decision, step: Step) -> None:
        if len(step.lost):
            raise LostEpisode
        slots, envs = decision.slots, self.shape[1]
        where: Any
        if self._in_lockstep >= 0 and len(slots) == envs:
            where = self._in_lockstep
            self._in_lockstep += 1
            self._taken += 1
            self.task_ids[where] = episodes.task
        else:
            if self._in_lockstep >= 0:
                self._cells += np.arange(self._in_lockstep * envs, dtype=np.intp).tobytes()
                self._in_lockstep = -1
            where = self._taken[slots], slots
            self._cells += (where[0] * envs + slots).tobytes()
            self._taken[slots] += 1
            self.task_ids[where] = episodes.task[slots]
        for array, values in zip(self.observations, decision.observations):
            array[where] = values
        self.put_actions(where, decision.actions)
        self.rewards[where] = step.rewards
        self._infos["env"].append(step.infos, len(slots))
        self._infos["agent"].append(decision.extras, len(slots))

    def put_actions(self, where: Any, actions: list[Array], leading: int = 1) -> None:
        """The first `leading` axes of `actions` count cells."""
        if not self.actions:
            self.actions = [np.empty((*self.shape, *a.shape[leading:]), a.dtype) for a in actions]
        for i, values in enumerate(actions):
            if values.dtype != self.actions[i].dtype:
                wider = np.result_type(self.actions[i], values)
                self.actions[i] = self.actions[i].astype(wider, copy=False)
            self.actions[i][where] = values

    def end(
        self, slots: Array, finals: Sequence[Array], terminated: Array, truncated: Array
    ) -> None:
        length = self._episodes.plan.trial_length
        where = self._taken[slots] - 1, slots
        self.terminated[where], self.truncated[where] = terminated, truncated
        self.trial_ends[where] = self._episodes.episode[slots] % length == length - 1
        self._finals.append([where[0] * self.shape[1] + slots, *finals])
        for array, values in zip(self.last, finals):
            array[slots] = values

    def pause(self, slots: Array, observations: list[Array]) -> None:
        goes_on = ~self.trial_ends[-1, slots]
        for array, values in zip(self.last, observations):
            array[slots[goes_on]] = values[goes_on]

    def finals(self) -> tuple[Array, list[Array]]:
        """The cells at which episodes ended, and their final observations. It can be read once."""
        columns = self._finals.table().build()
        if not columns:
            return np.empty(0, np.intp), [array[:0] for array in self.last]
        return columns.pop("cell"), list(columns.values())

    def infos(self, name: str) -> Table:
        """Those of the "env" or the "agent", by cell. They can be read once."""
        table = self._infos.pop(name).table()
        if self._in_lockstep >= 0 or not table.columns:
            return table
        return table.take(np.frombuffer(self._cells, np.intp).argsort(), consume=True)

    def __getstate__(self) -> dict[str, Any]:
        self._finals.table()
        for log in self._infos.values():
            log.table()
        return {name: value for name, value in vars(self).items() if name != "_episodes"}

    def view(self, steps: slice) -> Grid:
        """Of the arrays of some steps."""
        part = copy.copy(self)
        for name in ARRAYS:
            setattr(part, name, getattr(self, name)[steps])
        part.actions = [array[steps] for array in self.actions]
        part.shape = part.rewards.shape
        return part
