"""The sink for whole episodes: steps as they happen, and their sorting into `Paths`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from vecexec import _os
from vecexec._data.flat_space import FlatSpace
from vecexec._data.infos import Infos
from vecexec._data.logs import ArrayLog, InfoLog
from vecexec._engine.hooks import STATE
from vecexec._engine.step import Step
from vecexec._random import seeding
from vecexec._sampling.episodes import Episodes
from vecexec._sampling.sink import Decision
from vecexec._util import trees
from vecexec._util.trees import Array
from vecexec.paths import Paths


class Index(NamedTuple):
    """The finished paths, by task and then by episode."""

    ids: Array
    endings: Array  # rows of the table of endings
    tasks: Array
    episodes: Array
    seeds: Array
    lengths: Array


def _leaves(prefix: str, space: FlatSpace) -> list[tuple[str, int]]:
    return [(prefix, i) for i in range(len(space.leaves))]


class Recording:
    """It grows with the data, and is sorted in place, so it never holds much more than that."""

    def __init__(self, observations: FlatSpace, actions: FlatSpace) -> None:
        self._observations = observations
        self._actions = actions
        # Bytes of int64: for each path, by its id, these three.
        self._tasks, self._episodes, self._seeds = bytearray(), bytearray(), bytearray()
        # Bytes of int32: the path id of each ending, and of each step.
        self._ended, self._owners = bytearray(), bytearray()
        self._open = np.empty(0, np.int32)  # the id of each slot's path
        self._next_look = 0
        inputs = _leaves("observations", observations) + _leaves("actions", actions)
        self._logs: dict[str, Any] = {
            "steps": ArrayLog([*inputs, "rewards"]),
            "endings": ArrayLog([*_leaves("finals", observations), "terminated", "truncated"]),
            "reset": InfoLog(),
            "env": InfoLog(),
            "agent": InfoLog(),
        }

    @property
    def counts(self) -> tuple[int, int]:
        """Finished episodes, and steps."""
        return len(self._ended) // 4, len(self._owners) // 4

    def _count_paths(self) -> int:
        return len(self._tasks) // 8

    def begin(self, episodes: Episodes, slots: Array, infos: Infos | None) -> None:
        engine, first = episodes.engine, self._count_paths()
        if len(self._open) != engine.size:
            self._open = np.zeros(engine.size, np.int32)
        seeds = seeding.env_seeds(episodes.key[slots])
        if not engine.factory.capabilities.seeds_rows:
            seeds.fill(-1)
        self._tasks += episodes.task[slots].tobytes()
        self._episodes += episodes.episode[slots].tobytes()
        self._seeds += seeds.tobytes()
        self._logs["reset"].append(infos, len(slots))
        self._open[slots] = np.arange(first, first + len(slots))

    def step(self, episodes: Episodes, decision: Decision, step: Step) -> None:
        slots = decision.slots
        self._owners += self._open[slots].tobytes()
        self._logs["steps"].append([*decision.observations, *decision.actions, step.rewards])
        self._logs["env"].append(step.infos, len(slots))
        self._logs["agent"].append(decision.extras, len(slots))
        if len(self._owners) > self._next_look:
            self._look_at_memory(episodes)

    def _look_at_memory(self, episodes: Episodes) -> None:
        """Refuse to go on when episodes that nothing limits have taken a quarter of the memory."""
        engine, steps = episodes.engine, self.counts[1]
        self._next_look = len(self._owners) * 9 // 8
        if engine.factory.limit is None:
            step_size = sum(log.size() for log in self._logs.values()) / steps
            unfinished = min(int(episodes.t[episodes.running].sum()), steps) * step_size
            if unfinished * engine.factory.size / engine.size > _os.memory() / 4:
                longest = episodes.t[episodes.running].max()
                raise ValueError(
                    "max_path_length must be set for this env, got None: its episodes have not "
                    f"ended after {longest:,} steps, and would fill the memory."
                )

    def end(
        self, slots: Array, finals: Sequence[Array], terminated: Array, truncated: Array
    ) -> None:
        self._ended += self._open[slots].tobytes()
        self._logs["endings"].append([*finals, terminated, truncated])

    def pause(self, slots: Array, observations: list[Array]) -> None:
        unfinished = np.zeros(len(slots), bool)
        self.end(slots, observations, unfinished, unfinished)

    def extend(self, other: Recording) -> None:
        offset = np.int32(self._count_paths())
        self._tasks += other._tasks
        self._episodes += other._episodes
        self._seeds += other._seeds
        self._ended += (np.frombuffer(other._ended, np.int32) + offset).data
        self._owners += (np.frombuffer(other._owners, np.int32) + offset).data
        for name, log in self._logs.items():
            log.extend(other._logs.pop(name))

    def __getstate__(self) -> dict[str, Any]:
        for log in self._logs.values():  # so that the workers do this, not the caller
            log.table()
        return vars(self)

    def index(self) -> Index:
        """Of an episode that ran twice, because a later one of its trial was lost, the last."""
        ended = np.frombuffer(self._ended, np.int32)
        tasks = np.frombuffer(self._tasks, np.int64)[ended]
        episodes = np.frombuffer(self._episodes, np.int64)[ended]
        endings = np.lexsort((ended, episodes, tasks))
        latest = np.ones(len(ended), bool)
        latest[:-1] = (np.diff(tasks[endings]) != 0) | (np.diff(episodes[endings]) != 0)
        endings = endings[latest]
        ids = ended[endings]
        seeds = np.frombuffer(self._seeds, np.int64)[ids]
        lengths = np.bincount(np.frombuffer(self._owners, np.int32), minlength=self._count_paths())
        return Index(ids, endings, tasks[endings], episodes[endings], seeds, lengths[ids])

    def paths(self, index: Index, trial_length: int) -> Paths:
        """The paths in `index`. This uses the recording up."""
        observations, actions = self._observations, self._actions
        rank = np.full(self._count_paths(), len(index.ids), np.int32)
        rank[index.ids] = np.arange(len(index.ids))
        ranks, self._owners = rank[np.frombuffer(self._owners, np.int32)], bytearray()
        order = ranks.argsort(kind="stable")[: index.lengths.sum()]
        del ranks
        orders = {"reset": index.ids, "endings": index.endings}
        built = {
            name: log.table().take(orders.get(name, order), consume=True).build()
            for name, log in self._logs.items()
        }
        steps, endings = built["steps"], built["endings"]
        seen, finals = [], []
        for i, leaf in enumerate(observations.leaves):
            pair = steps["observations", i], endings["finals", i]
            if leaf.stacks:  # together, so that they get the same form and dtype
                both = trees.stack(np.concatenate(pair))
                pair = (
                    trees.take(both, slice(len(order))),
                    trees.take(both, slice(len(order), None)),
                )
            seen.append(pair[0])
            finals.append(pair[1])
        return Paths(
            observations=observations.tree(seen),
            actions=actions.batch([steps["actions", i] for i in range(len(actions.leaves))], False),
            rewards=steps["rewards"],
            states=built["env"].pop(STATE, None),
            env_infos=built["env"],
            agent_infos=built["agent"],
            lengths=index.lengths,
            task_ids=index.tasks,
            episode_ids=index.episodes,
            trial_ids=index.episodes // trial_length,
            positions=index.episodes % trial_length,
            seeds=index.seeds,
            terminated=endings["terminated"],
            truncated=endings["truncated"],
            final_observations=observations.tree(finals),
            reset_infos=built["reset"],
        )
