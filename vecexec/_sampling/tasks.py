"""The table of the user's tasks, which gives them ids and draws them for trials.

The table stays in the caller. An env gets only a pickle of its own task.
"""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from vecexec._engine.messages import thaw
from vecexec._random import seeding
from vecexec._random.sources import Seeded
from vecexec._util import checks, pickling, trees
from vecexec._util.digest import digest, task_checksum
from vecexec._util.trees import Array
from vecexec.errors import USER_ERRORS, EnvError

NO_TASK = -1  # the id where there are no tasks
UNLISTED = -1  # the index of a task that a function drew, or that has left the list

# No id is ever used for two tasks. The ids of listed tasks count up from 0. The other two kinds are
# computed from the draw alone, so they do not depend on the order in which envs draw. A function's
# task has the id `function * _PER_FUNCTION + trial * num_envs + env`. A task that was edited in
# place has the id `EDITED + (checksum << _INDEX_BITS) + index`.
_PER_FUNCTION = 1 << 44
EDITED = 1 << 62
_INDEX_BITS = 30


class Task:
    """A task as it was when it was drawn.

    `data` is its `Frozen` value, or None to leave the env as it is. `for_env` is the same, or the
    task itself if that is immutable, since JAX arrays are slow to unpickle. `seed` seeds what
    `set_task` draws, and None means that it must not draw.
    """

    __slots__ = ("_value", "checksum", "data", "for_env", "id", "index", "seed")

    def __init__(
        self, index: int, id: int, data: Any = None, checksum: int = 0, seed: int | None = 0
    ):
        self.index = index
        self.id = id
        self.data = self.for_env = data
        self.checksum = checksum
        self.seed = seed

    @property
    def value(self) -> Any:
        if not hasattr(self, "_value"):
            self._value = None if self.data is None else thaw(self.for_env)
        return self._value

    def __reduce__(self) -> tuple[Any, ...]:
        return Task, (self.index, self.id, self.data, self.checksum, self.seed)


class PerEnv:
    """What `vecexec.tasks.per_env` returns."""

    def __init__(self, entries: list[Any]) -> None:
        self.entries = entries

    def __repr__(self) -> str:
        return "per_env(...)"


class TaskTable(Sequence[Any]):
    """Wraps the user's `tasks`, which is a sequence, a function or a `PerEnv` of those.

    Its items are the *listed* tasks, meaning those in sequences. A task is read and pickled only
    when it is drawn. So a long list costs nothing, and a draw sees whatever the user has edited in
    place. `before` is the table that this one replaces.
    """

    def __init__(self, tasks: Any, name: str = "tasks", before: TaskTable | None = None) -> None:
        self.given = tasks
        self._name = name
        self._sources = tasks.entries if isinstance(tasks, PerEnv) else [tasks]
        lists = [[] if callable(each) else checks.sequence(name, each) for each in self._sources]
        self._starts = [0, *itertools.accumulate(map(len, lists))]
        # The listed tasks, as they were when the table was made.
        self.listed = list(itertools.chain.from_iterable(lists))
        self._functions = [each for each in self._sources if callable(each)]
        self._seeded: dict[int, Seeded] = {}  # by source, the functions that passed `_call`'s check
        self._ids = np.arange(len(self), dtype=np.int64)
        self._checksums: dict[int, int] = {}  # by index, for the tasks that have run
        self._next_id = len(self)
        self._function_count = int(bool(self._functions))
        self.edition = 0  # this changes whenever an id does
        if before is not None:
            self._inherit(before)

    @staticmethod
    def of_list(tasks: Any, name: str = "tasks") -> TaskTable:
        """Make a table from the argument `name`, which must be a sequence."""
        return TaskTable(checks.sequence(name, tasks), name)

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: Any) -> Any:
        source = bisect.bisect_right(self._starts, index) - 1
        given, place = self._sources[source], index - self._starts[source]
        return given.iloc[place] if hasattr(given, "iloc") else given[place]

    # Ids

    def _inherit(self, before: TaskTable) -> None:
        """Take over the ids of `before`. A task keeps its id as long as it keeps its place."""
        is_new_function = bool(self._functions) and self._functions != before._functions
        self._function_count = before._function_count + is_new_function
        self.edition = before.edition + 1
        shared = min(len(self), len(before))
        is_kept = np.zeros(len(self), bool)
        is_kept[:shared] = list(map(self._is_kept, range(shared), itertools.repeat(before)))
        self._ids = before._next_id + np.cumsum(~is_kept, dtype=np.int64) - 1
        self._ids[is_kept] = before._ids[is_kept.nonzero()]
        self._next_id = before._next_id + int(np.count_nonzero(~is_kept))
        known = before._checksums.items()
        self._checksums = {i: checksum for i, checksum in known if i < shared and is_kept[i]}

    def _is_kept(self, index: int, before: TaskTable) -> bool:
        old, new = before.listed[index], self.listed[index]
        if index in before._checksums and old is not new:
            return self._frozen(index).checksum == before._checksums[index]
        return old is new or (self.given is before.given and not isinstance(self.given, list))

    def current(self, running: Array) -> TaskTable:
        """Return this table, or a new one if a list's length or a `running` task has changed."""
        for source, start, stop in zip(self._sources, self._starts, self._starts[1:]):
            if not callable(source) and len(source) != stop - start:
                return TaskTable(self.given, self._name, self)
            if type(source) is list:
                for index in running.tolist():
                    if start <= index < stop and source[index - start] is not self.listed[index]:
                        return TaskTable(self.given, self._name, self)
        return self

    def indices(self, old_indices: Array, ids: Array) -> Array:
        """Return the present indices of tasks that were drawn earlier, or UNLISTED if gone."""
        is_there = (old_indices >= 0) & (old_indices < len(self))
        is_there[is_there] = self._ids[old_indices[is_there]] == ids[is_there]
        return np.where(is_there, old_indices, UNLISTED)

    def remember(self, ran: Iterable[Task]) -> None:
        """Record that these tasks have run, so that their ids never stand for anything else."""
        for task in ran:
            if task.index != UNLISTED:
                self.edition += int(self._ids[task.index] != task.id)
                self._ids[task.index], self._checksums[task.index] = task.id, task.checksum

    # Taking tasks out

    def _frozen(self, index: int) -> Task:
        value = self[index]
        data = pickling.freeze(value, f"{self._name}[{index}]")
        checksum = task_checksum(value)
        is_edited = self._checksums.get(index, checksum) != checksum
        edited_id = EDITED + (checksum << _INDEX_BITS) + index
        task = Task(index, edited_id if is_edited else int(self._ids[index]), data, checksum)
        if trees.is_frozen(value):
            task.for_env = value
        return task

    def each(self, root: int, for_batched: bool = False) -> list[Task]:
        """Return all listed tasks for a sampler, with their indices as their ids.

        A task's seed is derived from `root` and its value, so it means one thing throughout a run.
        A batched env takes no seeds for its tasks, so its arrays are not pickled. With thousands of
        tasks, pickling would take a fifth of a call for bandits, and half of it for JAX's arrays.
        """
        if for_batched and all(type(v) is np.ndarray and trees.is_numeric(v) for v in self.listed):
            return [Task(i, i, value.copy()) for i, value in enumerate(self.listed)]
        if for_batched and all(map(trees.is_frozen, self.listed)):
            return [Task(i, i, value) for i, value in enumerate(self.listed)]
        pickles = pickling.freeze_each(self.listed, f"each of {self._name}")
        unique = {} if for_batched else dict(zip(pickles, self.listed))
        key = seeding.branch(root, seeding.TASK_VALUES)
        seeds = {data: task_seed(key, value) for data, value in unique.items()}
        return [Task(i, i, data, seed=seeds.get(data)) for i, data in enumerate(pickles)]

    def with_code(self) -> list[Any]:
        """Return the listed tasks that may use globals."""
        others = itertools.filterfalse(trees.is_numeric, self.listed)
        return list({type(v) if trees.is_frozen(v) else id(v): v for v in others}.values())

    def draw(
        self, keys: Array, envs: Array, trials: Array, num_envs: int, weights: Weights | None = None
    ) -> list[Task]:
        """Draw a task for each of `envs`, given its key and the number of its trial."""
        if len(self._sources) > num_envs:
            raise ValueError(
                f"per_env must have at most one entry for each of the {num_envs} envs, got "
                f"{len(self._sources)}. The others would never run."
            )
        draws = _trial_keys(keys, seeding.TASK_DRAWS, envs, trials)
        seeds = _trial_keys(keys, seeding.TASK_HOOKS, envs, trials)
        tasks = []
        for env, trial, key in zip(envs.tolist(), trials.tolist(), draws.tolist()):
            source = env % len(self._sources)
            start, stop = self._starts[source : source + 2]
            if start == stop:
                task_id = self._function_count * _PER_FUNCTION + trial * num_envs + env
                tasks.append(Task(UNLISTED, task_id, self._call(source, key, env, trial)))
            elif weights is None:
                tasks.append(self._frozen(start + key % (stop - start)))
            else:
                tasks.append(self._frozen(weights.pick(start, stop, key)))
        for task, seed in zip(tasks, seeding.env_seeds(seeds).tolist()):
            task.seed = seed
        return tasks

    def _call(self, source: int, key: int, env: int, trial: int) -> bytes:
        """Call a task function and pickle its task. The first call checks that it is repeatable.

        It must be, because draws are repeated after a failure, and made in advance for workers.
        """
        try:
            seeded = self._seeded.get(source) or Seeded(self._sources[source])
            task = seeded(key, np.random.default_rng(key))
            if source not in self._seeded:
                again = seeded(key, np.random.default_rng(key))
                if digest(task) != digest(again):
                    raise ValueError(
                        f"It must give the same task for the same rng, got {checks.shown(task)} "
                        f"and then {checks.shown(again)}. Draw from rng. For a curriculum, assign "
                        "new tasks between calls."
                    )
                self._seeded[source] = seeded
            return pickling.freeze(task, "what tasks(rng) returns")
        except USER_ERRORS as error:
            failure = EnvError(f"got no task for its trial {trial}, as tasks(rng) failed", env)
            raise failure.caused_by(error) from error

    def weights(self, given: Any) -> Weights:
        if self._functions:
            raise ValueError("task_weights needs tasks that are a sequence, got a function.")
        return Weights(given, self._starts)

    # Checkpoints

    def contents(self) -> list[list[int] | None]:
        """Return the length and a checksum of each list as it is now, and None for a function."""
        return [None if callable(each) else _summary(each) for each in self._sources]

    def state(self) -> dict[str, Any]:
        checksums = [list(pair) for pair in sorted(self._checksums.items())]
        counts = {"next_id": self._next_id, "functions": self._function_count}
        return {"ids": self._ids.tolist(), "checksums": checksums, **counts}

    def load(self, state: dict[str, Any]) -> None:
        """Load a `checked_state`. Our tasks get the ids that their places had in the checkpoint."""
        ids, self._next_id = state["ids"][: len(self)], state["next_id"]
        added = range(self._next_id, self._next_id + len(self) - len(ids))
        self._ids, self._next_id = np.array([*ids, *added], np.int64), added.stop
        self._function_count = max(state["functions"], self._function_count)
        self._checksums = {i: checksum for i, checksum in state["checksums"] if i < len(self)}
        # Old versions took checksums of pickles, which can differ for equal tasks.
        if state.get("has_old_checksums"):
            self._checksums = {index: task_checksum(self[index]) for index in self._checksums}


def _summary(tasks: Any) -> list[int]:
    checksums = list(map(task_checksum, checks.sequence("tasks", tasks)))
    return [len(checksums), task_checksum(checksums)]


def task_seed(key: int, task: Any) -> int | None:
    """Return the seed for a sampler's `set_task`, or None for the task None.

    An env must not draw a task of its own for None, since its paths could not say which one ran.
    """
    return None if task is None else seeding.child(key, task_checksum(task))


def checked_state(state: Any, version: int) -> dict[str, Any] | None:
    """Check the entry "tasks" of a collector's checkpoint, and return it in the latest format.

    The result is None if the collector had no tasks.
    """
    try:
        if state is None or (version == 1 and not state["next_id"] and not state["functions"]):
            return None
        if version == 1:
            checksums, ids = zip(*state["listed"]) if state["listed"] else ((), ())
            state = {**state, "ids": ids, "checksums": enumerate(checksums)}
        return {
            "ids": [_checked_id(each) for each in state["ids"]],
            "checksums": [[int(index), int(checksum)] for index, checksum in state["checksums"]],
            "next_id": _checked_id(state["next_id"], EDITED),
            "functions": _checked_id(state["functions"], EDITED // _PER_FUNCTION),
            "has_old_checksums": version < 3 or bool(state.get("has_old_checksums")),
        }
    except (LookupError, TypeError, ValueError, OverflowError):
        raise ValueError(
            f"state['tasks'] must come from state_dict(), got {checks.shown(state)}."
        ) from None


def _checked_id(value: Any, stop: int = 1 << 63) -> int:
    if not 0 <= int(value) < stop:
        raise ValueError(value)
    return int(value)


def _trial_keys(keys: Array, branch: int, envs: Array, trials: Array) -> Array:
    of_branch = seeding.children(keys, np.full(len(keys), branch, np.int64))
    return seeding.children(seeding.children(of_branch, envs), trials)


class Weights:
    """The checked `task_weights`. `starts` are the indices at which each list's tasks start."""

    def __init__(self, given: Any, starts: list[int]) -> None:
        weights = checks.numbers("task_weights", given, starts[-1], "task")
        wrong = ~(np.isfinite(weights) & (weights >= 0))
        if wrong.any():
            raise ValueError(
                f"task_weights must be finite and at least 0, got {weights[wrong][0]} for task "
                f"{wrong.argmax()}."
            )
        self._sums = np.empty(len(weights))
        for start, stop in itertools.pairwise(starts):
            if not weights[start:stop].any():
                raise ValueError(
                    f"task_weights must be above 0 for one of the tasks {start} to {stop - 1}, "
                    "got only zeros."
                )
            self._sums[start:stop] = np.cumsum(weights[start:stop] / weights[start:stop].max())

    def pick(self, start: int, stop: int, key: int) -> int:
        sums = self._sums[start:stop]
        share = ((key >> 11) + 1) * 2.0**-53  # above 0 and at most 1
        return start + int(sums.searchsorted(share * sums[-1]))
