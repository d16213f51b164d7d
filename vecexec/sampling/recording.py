"""Steps as they happen, and their sorting into `Paths`."""

from __future__ import annotations

import array
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from vecexec import trees
from vecexec.engine.singles import STATE
from vecexec.layout import Layout
from vecexec.paths import Paths
from vecexec.table import Table
from vecexec.trees import Array


class Index(NamedTuple):
    """The finished paths, by task and then by episode."""

    ids: Array
    endings: Array  # rows of the table of endings
    tasks: Array
    episodes: Array
    seeds: Array
    lengths: Array


def _named(prefix: str, arrays: Iterable[Array]) -> list[tuple[Any, Array]]:
    return [((prefix, i), leaf) for i, leaf in enumerate(arrays)]


class Recording:
    """It grows with the data, and is sorted in place, so it never holds much more than that."""

    def __init__(self) -> None:
        self._beginnings = array.array("q")  # task, episode and seed of each path
        self._ended = array.array("q")  # path ids
        self._owners = bytearray()  # the int32 path id of each step
        self._tables = {name: Table() for name in ("reset", "steps", "env", "agent", "endings")}

    @property
    def counts(self) -> tuple[int, int]:
        """Finished episodes, and steps."""
        return len(self._ended), self._tables["steps"].size

    def begin(self, paths: Iterable[tuple[int, int, int]], infos: Table) -> range:
        """Open paths, and return their ids."""
        first = len(self._beginnings) // 3
        for path in paths:
            self._beginnings.extend(path)
        self._tables["reset"].extend(infos)
        return range(first, first + infos.size)

    def step(
        self,
        ids: Array,
        observations: list[Array],
        actions: list[Array],
        rewards: Array,
        env_infos: Table,
        agent_infos: Table,
    ) -> None:
        self._owners += ids.data
        columns = [*_named("observations", observations), *_named("actions", actions)]
        self._tables["steps"].append(len(ids), [*columns, ("rewards", rewards)])
        self._tables["env"].extend(env_infos)
        self._tables["agent"].extend(agent_infos)

    def end(self, ids: Array, finals: list[Array], terminated: Array, truncated: Array) -> None:
        self._ended.extend(ids.tolist())
        flags = [("terminated", terminated), ("truncated", truncated)]
        self._tables["endings"].append(len(ids), [*_named("finals", finals), *flags])

    def extend(self, other: Recording) -> None:
        offset = len(self._beginnings) // 3
        self._beginnings += other._beginnings
        self._ended.extend([offset + path for path in other._ended])
        self._owners += (np.frombuffer(other._owners, np.int32) + np.int32(offset)).data
        for name, table in self._tables.items():
            table.extend(other._tables.pop(name))

    def index(self) -> Index:
        """Of an episode that ran twice, because a later one of its trial was lost, the last."""
        beginnings = np.array(self._beginnings).reshape(-1, 3)
        ended = np.array(self._ended)
        endings = np.lexsort((ended, beginnings[ended, 1], beginnings[ended, 0]))
        latest = np.ones(len(ended), bool)
        latest[:-1] = np.diff(beginnings[ended[endings], :2], axis=0).any(axis=1)
        ids = ended[endings[latest]]
        lengths = np.bincount(np.frombuffer(self._owners, np.int32), minlength=len(beginnings))
        tasks, episodes, seeds = beginnings[ids].T.copy()
        return Index(ids, endings[latest], tasks, episodes, seeds, lengths[ids])

    def paths(
        self, index: Index, observations: Layout, actions: Layout, trial_length: int
    ) -> Paths:
        """The paths in `index`. This uses the recording up."""
        rank = np.full(len(self._beginnings) // 3, len(index.ids), np.int32)
        rank[index.ids] = np.arange(len(index.ids))
        ranks, self._owners = rank[np.frombuffer(self._owners, np.int32)], bytearray()
        order = ranks.argsort(kind="stable")[: index.lengths.sum()]
        del ranks
        orders = {"reset": index.ids, "endings": index.endings}
        built = {
            name: table.take(orders.get(name, order), consume=True).build()
            for name, table in self._tables.items()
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
