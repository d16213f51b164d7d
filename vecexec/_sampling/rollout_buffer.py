"""Recording a collector's steps in arrays of shape (steps, envs), which become a `Rollout`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from vecexec._data import results, success
from vecexec._data.flat_space import FlatSpace
from vecexec._data.infos import Infos
from vecexec._data.logs import InfoLog
from vecexec._engine.hooks import STATE
from vecexec._engine.step import Step
from vecexec._sampling.episodes import RETURN, SUCCESS, Episodes
from vecexec._sampling.tasks import Task
from vecexec._util import trees
from vecexec._util.memory import Recycler
from vecexec._util.trees import Array
from vecexec.errors import EnvError


class Endings(NamedTuple):
    """A row for each episode that has ended, and for each trial that was abandoned."""

    steps: Array  # the last step, or -1 for a trial that was abandoned before the first
    envs: Array
    terminated: Array
    truncated: Array
    ends_trial: Array
    task_ids: Array
    positions: Array
    lengths: Array  # 0 for a trial that was abandoned between two episodes
    totals: Array
    finals: list[Array]


class _Infos:
    """A log of infos, with the *cell* of each row, which is `step * envs + env`."""

    def __init__(self) -> None:
        self.log = InfoLog()
        self._count = 0
        self._cells = bytearray()  # empty as long as the rows have come in order

    def cells(self) -> Array:
        if self._cells:
            return np.frombuffer(self._cells, np.intp)
        return np.arange(self._count, dtype=np.intp)

    def note(self, count: int, cells: Array | None) -> None:
        if cells is not None:
            self._cells += b"" if self._cells else self.cells().tobytes()
            self._cells += cells.astype(np.intp, copy=False).tobytes()
        self._count += count

    def build(self, shape: tuple[int, int]) -> dict[Any, Any]:
        """Return the infos by step and env. If a lost step was repeated, the repeat counts."""
        order = None
        if self._cells:
            order = np.empty(shape[0] * shape[1], np.intp)
            order[self.cells()] = np.arange(self._count)
        built: dict[Any, Any] = _by_step(self.log.take(order), shape)
        return built


def _by_step(tree: Any, shape: tuple[int, int]) -> Any:
    return trees.apply(lambda flat: flat.reshape(shape + flat.shape[1:]), tree)


class RolloutBuffer:
    """Records a fixed number of steps. The loop reports the same events as to a `PathBuffer`.

    Attributes:
        observations, actions: an array for each leaf. The actions have the policy's dtypes.
        last: for each leaf, (envs, ...): each env's observation after its last step.
        tasks: the tasks that have run, by id.
    """

    def __init__(self, steps: int, envs: int, space: FlatSpace, memory: Recycler) -> None:
        self.shape = shape = steps, envs
        self.observations = [
            memory.empty(shape + leaf.row_shape, leaf.dtype) for leaf in space.leaves
        ]
        self.actions: list[Array] = []
        self.rewards = np.empty(shape)
        self.task_ids = np.empty(shape, np.int64)
        self.last: list[Array] = []
        self.tasks: dict[int, Task] = {}
        self.failures: list[EnvError] = []  # one for each trial that was skipped
        # The steps that all envs have taken together. Once they may differ, `_taken` counts them.
        self._together = 0
        self._taken: Array | None = None
        self._infos, self._extras = _Infos(), _Infos()
        self._endings: list[Endings] = []

    def taken(self) -> Array:
        """Return the number of steps that each env has taken."""
        return np.full(self.shape[1], self._together) if self._taken is None else self._taken

    def _where(self, envs: Array) -> Any:
        """Return the index of these envs' next cells."""
        if self._taken is None and len(envs) == self.shape[1]:
            return self._together
        self._taken = self.taken()
        return self._taken[envs], envs

    def _log(self, log: _Infos, where: Any, infos: Infos | None, count: int) -> None:
        log.log.append(infos, count)
        log.note(count, None if type(where) is int else where[0] * self.shape[1] + where[1])

    def begin(self, episodes: Episodes, envs: Array, infos: Infos | None) -> None:
        for task in map(episodes.tasks.__getitem__, envs.tolist()):
            self.tasks[task.id] = task

    def observed(self, episodes: Episodes, envs: Array, observations: list[Array]) -> None:
        where = self._where(envs)
        self.task_ids[where] = episodes.task_id if type(where) is int else episodes.task_id[envs]
        for array, values in zip(self.observations, observations):
            array[where] = values

    def acted(self, envs: Array, actions: list[Array], extras: Infos | None) -> None:
        where = self._where(envs)
        self._put_actions(where, actions, leading=1)
        self._log(self._extras, where, extras, len(envs))

    def _put_actions(self, where: Any, actions: list[Array], leading: int) -> None:
        """Store `actions`, whose first `leading` axes are over steps or envs."""
        if not self.actions:
            self.actions = [np.zeros(self.shape + a.shape[leading:], a.dtype) for a in actions]
        for i, values in enumerate(actions):
            if values.dtype != self.actions[i].dtype:
                wider = np.result_type(self.actions[i], values)
                self.actions[i] = self.actions[i].astype(wider, copy=False)
            self.actions[i][where] = values

    def stepped(self, step: Step) -> None:
        if len(step.lost):
            self._taken = self.taken()
        where = self._where(step.rows)
        self.rewards[where] = step.rewards
        self._log(self._infos, where, step.infos, len(step.rows))
        if self._taken is None:
            self._together += 1
        else:
            self._taken[np.delete(step.rows, step.lost) if len(step.lost) else step.rows] += 1

    def end(
        self,
        episodes: Episodes,
        envs: Array,
        finals: Sequence[Array],
        terminated: Array,
        truncated: Array,
    ) -> None:
        positions = episodes.episode[envs] % episodes.trial_length
        ends_trial = positions == episodes.trial_length - 1
        facts = episodes.task_id[envs], positions, episodes.t[envs], episodes.totals.take(envs, 0)
        steps = self.taken()[envs] - 1
        self._endings.append(
            Endings(steps, envs, terminated, truncated, ends_trial, *facts, list(finals))
        )

    def abandon(self, episodes: Episodes, envs: Array, observations: list[Array]) -> None:
        """End these envs' lost trials, which count as truncated at their last step."""
        has_begun = episodes.trial_steps()[envs] > 0
        envs, finals = envs[has_begun], [array[has_begun] for array in observations]
        self.end(episodes, envs, finals, np.zeros(len(envs), bool), np.ones(len(envs), bool))
        self._endings[-1].ends_trial.fill(True)

    def pause(self, episodes: Episodes, observations: list[Array]) -> None:
        self.last = observations

    # Afterwards

    def _joined_endings(self) -> Endings | None:
        if len(self._endings) > 1:
            self._endings = [trees.concatenate(*self._endings)]
        return self._endings[0] if self._endings else None

    def __getstate__(self) -> dict[str, Any]:
        self._joined_endings()
        return vars(self)

    def put(self, piece: RolloutBuffer, first: int, envs: range) -> None:
        """Copy in one loop's buffer, which holds these `envs` from the step `first` on."""
        span = slice(envs.start, envs.stop)
        where = slice(first, first + piece.shape[0]), span
        for array, values in zip(
            [self.rewards, self.task_ids, *self.observations],
            [piece.rewards, piece.task_ids, *piece.observations],
        ):
            array[where] = values
        if piece.actions:
            self._put_actions(where, piece.actions, leading=2)
        self.last = self.last or [np.empty(a.shape[1:], a.dtype) for a in self.observations]
        for array, values in zip(self.last, piece.last):
            array[span] = values
        self.tasks |= piece.tasks
        self.failures += piece.failures
        for ours, theirs in ((self._infos, piece._infos), (self._extras, piece._extras)):
            steps, columns = np.divmod(theirs.cells(), len(envs))
            ours.log.extend(theirs.log)
            ours.note(len(steps), (steps + first) * self.shape[1] + columns + envs.start)
        if endings := piece._joined_endings():
            moved = endings._replace(steps=endings.steps + first, envs=endings.envs + envs.start)
            self._endings.append(moved)

    def fields(
        self, observation_space: FlatSpace, action_space: FlatSpace, is_starting: Array
    ) -> dict[str, Any]:
        """Return most of a `Rollout`'s fields. `is_starting` marks who began with a new trial."""
        shape, last = self.shape, trees.unshared([array.copy() for array in self.last])
        terminated, truncated, starts, ends = (np.zeros(shape, bool) for _ in range(4))
        starts[0] = is_starting
        endings = self._joined_endings()
        if endings is None:
            cells, finals = np.empty(0, np.intp), [array[:0] for array in last]
            episodes, summary = _no_episodes(), {"episodes": 0.0, "trials": 0.0}
        else:
            starts[0, endings.envs[endings.steps < 0]] = True
            order = (endings.steps * shape[1] + endings.envs).argsort(kind="stable")
            endings = trees.take(endings, order[endings.steps[order] >= 0])
            trial_returns = endings.totals[endings.ends_trial, :SUCCESS].sum(1)
            ends[endings.steps[endings.ends_trial], endings.envs[endings.ends_trial]] = True
            starts[1:] = ends[:-1]
            if not endings.lengths.all():
                endings = trees.take(endings, endings.lengths > 0)
            where = endings.steps, endings.envs
            terminated[where], truncated[where] = endings.terminated, endings.truncated
            cells, finals = endings.steps * shape[1] + endings.envs, endings.finals
            is_last = (endings.steps == shape[0] - 1) & ends[where]
            for array, values in zip(last, finals):
                array[endings.envs[is_last]] = values[is_last]
            episodes = _episodes(endings)
            summary = _summary(episodes, endings.terminated, trial_returns)
        seen = [array.reshape(-1, *array.shape[2:]) for array in self.observations]
        observations, last_observations, final_observations = observation_space.stack_together(
            seen, last, finals
        )
        actions = [array.reshape(-1, *array.shape[2:]) for array in self.actions]
        env_infos = self._infos.build(shape)
        if not env_infos.keys().isdisjoint(success.KEYS):
            episodes.setdefault("success", np.zeros(len(episodes["env"]), bool))
        return {
            "observations": _by_step(observations, shape),
            "actions": _by_step(action_space.batch(actions, tuples=False), shape),
            "rewards": self.rewards,
            "terminated": terminated,
            "truncated": truncated,
            "trial_starts": starts,
            "trial_ends": ends,
            "task_ids": self.task_ids,
            "states": env_infos.pop(STATE, None),
            "env_infos": env_infos,
            "agent_infos": self._extras.build(shape),
            "last_observations": last_observations,
            "episodes": episodes,
            "_finals": (cells, final_observations),
            "_tasks": {task_id: task.data for task_id, task in self.tasks.items()},
            "_summary": {"steps": float(self.rewards.size), **summary},
        }


def _no_episodes() -> dict[str, Array]:
    names = "env", "task_id", "position", "return", "length"
    return {name: np.empty(0, np.float64 if name == "return" else np.int64) for name in names}


def _episodes(endings: Endings) -> dict[str, Array]:
    episodes = {
        "env": endings.envs.astype(np.int64),
        "task_id": endings.task_ids,
        "position": endings.positions,
        "return": endings.totals[:, RETURN].copy(),
        "length": endings.lengths,
    }
    if not np.isnan(successes := endings.totals[:, SUCCESS]).all():
        episodes["success"] = successes > 0
    return episodes


def _summary(episodes: dict[str, Array], terminated: Array, trials: Array) -> dict[str, float]:
    """Return a rollout's statistics. `trials` has the returns of the finished trials."""
    summary = {"episodes": float(len(terminated)), "trials": float(len(trials))}
    returns, lengths = episodes["return"], episodes["length"]
    summary |= results.of_episodes(returns, lengths, terminated, episodes.get("success"))
    return summary | ({"trial_return_mean": float(trials.mean())} if len(trials) else {})
