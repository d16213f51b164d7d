"""Recording whole episodes in the order of time, and sorting them into `Paths` afterwards."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from vecexec import _os
from vecexec._data.flat_space import FlatSpace
from vecexec._data.infos import Infos
from vecexec._data.logs import ArrayLog, InfoLog
from vecexec._engine.hooks import STATE
from vecexec._engine.step import Step
from vecexec._sampling.episodes import RETURN, SUCCESS, Episodes
from vecexec._util import trees
from vecexec._util.trees import Array
from vecexec.errors import EnvError
from vecexec.paths import Paths


class Index(NamedTuple):
    """Lists the finished paths, by task and then by episode. Ids count paths as they began."""

    ids: Array
    endings: Array  # each path's row in the log of endings
    tasks: Array
    episodes: Array
    lengths: Array

    def where(self, mask: Array) -> Index:
        return Index(*(array[mask] for array in self))


def trial_of(failure: EnvError, trial_length: int) -> tuple[int, int]:
    """Return the task of a failure, and the number of its trial."""
    return failure.task or 0, (failure.episode or 0) // trial_length


class PathBuffer:
    """Records paths. It grows with the data and is sorted in place, so it wastes little memory.

    Its logs have a row for each path that has begun, each action, each step and each ending. A step
    of some envs may come back in parts, so actions and steps can be in different orders. With
    `is_slice`, a path may continue an episode that began in an earlier run.
    """

    def __init__(self, observations: FlatSpace, actions: FlatSpace, is_slice: bool = False) -> None:
        self._spaces = observations, actions
        self._is_slice = is_slice
        self._open = np.empty(0, np.int32)  # the id of each env's path
        self._latest: tuple[Array | None, bytes] = None, b""  # caches the last result of `_ids_of`
        self._paths = 0
        self.failures: list[EnvError] = []  # one for each trial that was skipped
        # For each log, the id of the path that each row belongs to, as the bytes of int32 values.
        self._ids = {name: bytearray() for name in ("actions", "steps", "endings")}
        seen = len(observations.leaves)
        # The task, the episode and the seed. For a slice, also the episode's totals so far.
        self._begun = ArrayLog(4 if is_slice else 3)
        self._observations, self._actions = ArrayLog(seen), ArrayLog(len(actions.leaves))
        self._rewards, self._endings = ArrayLog(1), ArrayLog(seen + 2)
        self._reset_infos, self._extras, self._infos = InfoLog(), InfoLog(), InfoLog()

    def _logs(self) -> list[Any]:
        arrays = self._begun, self._observations, self._actions, self._rewards, self._endings
        return [*arrays, self._reset_infos, self._extras, self._infos]

    @property
    def episodes(self) -> int:
        """The number of episodes that have ended."""
        return len(self._ids["endings"]) // 4

    @property
    def steps(self) -> int:
        return len(self._ids["steps"]) // 4

    # The loop reports these events. `episodes` is always as it was before the event.

    def begin(self, episodes: Episodes, envs: Array, infos: Infos | None) -> None:
        """Open a path for envs that were reset, or that continue an episode of an earlier run."""
        if len(self._open) != len(episodes.t):
            self._open = np.zeros(len(episodes.t), np.int32)
        where = trees.index_of(envs)
        facts = [
            episodes.task[where].astype(np.int32),
            episodes.episode[where].astype(np.int64 if self._is_slice else np.int32),
            episodes.seeds(where).astype(np.uint32),
        ]
        if self._is_slice:
            totals = episodes.totals[envs]
            facts.append(np.stack([episodes.t[envs], totals[:, RETURN], totals[:, SUCCESS]], 1))
        self._begun.append(facts)
        self._reset_infos.append(infos, len(envs))
        self._open[where] = np.arange(self._paths, self._paths + len(envs))
        self._paths += len(envs)
        self._latest = None, b""

    def _ids_of(self, envs: Array) -> bytes:
        if envs is not self._latest[0]:
            self._latest = envs, self._open[trees.index_of(envs)].tobytes()
        return self._latest[1]

    def observed(self, episodes: Episodes, envs: Array, observations: list[Array]) -> None:
        self._observations.append(observations)

    def acted(self, envs: Array, actions: list[Array], extras: Infos | None) -> None:
        self._ids["actions"] += self._ids_of(envs)
        self._actions.append(actions)
        self._extras.append(extras, len(envs))

    def stepped(self, step: Step) -> None:
        self._ids["steps"] += self._ids_of(step.rows)
        self._rewards.append([step.rewards])
        self._infos.append(step.infos, len(step.rows))

    def end(
        self,
        episodes: Episodes,
        envs: Array,
        finals: Sequence[Array],
        terminated: Array,
        truncated: Array,
    ) -> None:
        self._ids["endings"] += self._ids_of(envs)
        self._endings.append([terminated, truncated, *finals])

    def abandon(self, episodes: Episodes, envs: Array, observations: list[Array]) -> None:
        """Do nothing: the paths of lost trials never end, and so are left out."""

    def pause(self, episodes: Episodes, observations: list[Array]) -> None:
        """End the open paths, since the run is over. `observations` has a row for every env."""
        envs = episodes.running.nonzero()[0]
        unfinished = np.zeros(len(envs), bool)
        self.end(episodes, envs, [array[envs] for array in observations], unfinished, unfinished)

    def check_memory(self, episodes: Episodes, loops: float) -> None:
        """Raise if the unfinished episodes of all `loops` take a quarter of the memory."""
        lengths = episodes.t[episodes.running]
        if lengths.max(initial=0) < 16:
            return
        step_size = sum(log.size() for log in self._logs()) / self.steps
        if min(int(lengths.sum()), self.steps) * step_size * loops > _os.memory() / 4:
            raise ValueError(
                "max_path_length must be set for this env, got None: its episodes have not "
                f"ended after {lengths.max():,} steps, and would fill the memory."
            )

    # Afterwards

    def extend(self, other: PathBuffer) -> None:
        """Move the data of `other` into this buffer. `other` is unusable afterwards."""
        for name, ids in self._ids.items():
            added = other._ids.pop(name)
            np.frombuffer(added, np.int32)[:] += self._paths
            if ids:
                ids += added
            else:
                self._ids[name] = added
        for log, more in zip(self._logs(), other._logs()):
            log.extend(more)
        self._paths += other._paths
        self.failures += other.failures

    def index(self, trial_length: int = 1) -> Index:
        """Return the finished paths, without those of trials that have failed."""
        if not self.failures:
            return self._finished(missing={})
        if not self.episodes:
            return Index(*np.empty((5, 0), np.int64))
        failed = {trial_of(failure, trial_length) for failure in self.failures}
        missing: Counter[int] = Counter()
        for task, _ in failed:
            missing[task] += trial_length
        index = self._finished(missing)
        trials = zip(index.tasks.tolist(), (index.episodes // trial_length).tolist())
        return index.where(np.array([trial not in failed for trial in trials], bool))

    def _finished(self, missing: Mapping[int, int]) -> Index:
        """Return the finished paths. Of an episode that ran twice, the last run counts.

        An episode runs twice if a later one of its trial was lost. `missing` says, by task, how
        many episodes may never have begun.
        """
        ended = np.frombuffer(self._ids["endings"], np.int32)
        tasks, episodes = self._begun.column(0), self._begun.column(1)
        # Sort by counting: each task gets a block, in which an episode's number is its place.
        counts = np.bincount(tasks, minlength=max(missing, default=0) + 1)
        for task, count in missing.items():
            counts[task] += count
        size = int(counts.sum())
        starts = counts.cumsum() - counts
        if self._is_slice:
            firsts = np.zeros(len(counts), np.int64)
            firsts[tasks[::-1]] = episodes[::-1]
            starts -= firsts
        places = starts.take(tasks)
        places += episodes
        ids = endings = np.full(size, -1)
        in_order = np.arange(len(ended), dtype=np.int32)
        if np.array_equal(ended, in_order):  # then `ids` and `endings` stay the same array
            ids[places[: len(ended)]] = in_order
        else:
            endings[places.take(ended)] = in_order
            ids = ended.take(endings).astype(np.intp)
        del places, in_order
        lengths = np.bincount(np.frombuffer(self._ids["steps"], np.int32), minlength=self._paths)
        numbers = np.arange(size, dtype=np.int64)
        numbers -= starts.repeat(counts)
        tasks = np.arange(len(counts), dtype=np.int64).repeat(counts)
        index = Index(ids, endings, tasks, numbers, lengths.take(ids).astype(np.int64, copy=False))
        have_all_ended = len(ended) == self._paths and endings.min(initial=0) >= 0
        return index if have_all_ended else index.where(endings >= 0)

    def _order(self, name: str, index: Index) -> Array:
        """Return the rows of a log that belong to the paths in `index`, path by path."""
        ranks = np.full(self._paths, len(index.ids), np.int32)
        ranks[index.ids] = np.arange(len(index.ids), dtype=np.int32)
        ranks = ranks.take(np.frombuffer(self._ids.pop(name), np.int32))
        return ranks.argsort(kind="stable")[: index.lengths.sum()]

    def paths(self, index: Index, trial_length: int) -> Paths:
        """Return the paths in `index`. The buffer is unusable afterwards."""
        observation_space, action_space = self._spaces
        is_in_step = self._ids["actions"] == self._ids["steps"]
        steps = self._order("steps", index)
        acts = steps if is_in_step else self._order("actions", index)
        self._ids.clear()
        # One block for all three lets NumPy use huge pages if there are very many paths.
        seeds, trial_ids, positions = np.empty((3, len(index.ids)), np.int64)
        seeds[:] = self._begun.column(2).take(index.ids)
        np.floor_divide(index.episodes, trial_length, trial_ids)
        np.subtract(index.episodes, trial_ids * trial_length, positions)
        terminated, truncated, *finals = self._endings.take(index.endings)
        observations, finals = observation_space.stack_together(
            self._observations.take(acts), finals
        )
        env_infos = self._infos.take(steps)
        return Paths(
            observations=observations,
            actions=action_space.batch(self._actions.take(acts), tuples=False),
            rewards=self._rewards.take(steps)[0],
            states=env_infos.pop(STATE, None),
            env_infos=env_infos,
            agent_infos=self._extras.take(acts),
            lengths=index.lengths,
            task_ids=index.tasks,
            episode_ids=index.episodes,
            trial_ids=trial_ids,
            positions=positions,
            seeds=seeds,
            terminated=terminated,
            truncated=truncated,
            final_observations=finals,
            reset_infos=self._reset_infos.take(index.ids),
            _earlier=self._begun.column(3)[index.ids] if self._is_slice else None,
        )
