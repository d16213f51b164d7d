"""Building and merging `Paths.tasks`, the dict from task ids to tasks.

It is None where it would be empty, or where one id would stand for different tasks.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from vecexec._data.storage import plain_value
from vecexec._util import generators, pickling, trees
from vecexec._util.digest import Scan, digest, task_checksum
from vecexec._util.trees import Array

TaskMap = dict[Any, Any] | None

_UNKNOWN = object()


def _alike(first: Any, second: Any) -> bool:
    if first is _UNKNOWN or second is _UNKNOWN or first is second:
        return first is second
    try:
        return _equal(first, second)
    except RecursionError:  # a task that holds itself
        return digest(first) == digest(second)


def _equal(first: Any, second: Any) -> bool:
    """Compare by value, so that a task also equals what a file gives back of it.

    A file turns a record into a dict, and an enum member into its value. So those equal their plain
    forms, but never a record or a member of another class.
    """
    one, other = plain_value(first), plain_value(second)
    if one is not first and other is not second and _class(first) != _class(second):
        return False
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(_equal(one[key], other[key]) for key in one)
    if trees.is_numeric(one) and trees.is_numeric(other):
        return np.array_equal(one, other) or digest(one) == digest(other)  # which holds for NaN
    if _is_sequence(one) and _is_sequence(other):
        return len(one) == len(other) and all(map(_equal, one, other))
    return _contents(one) == _contents(other)


def _contents(value: Any) -> tuple[str, int]:
    """Two levels that differ only in the state of a generator that they hold are two tasks."""
    scan = Scan(value)
    return scan.digest, generators.checksum(*scan.generators)


def _class(value: Any) -> str:
    return type(value).__qualname__  # a pickle may have brought a second copy of the class itself


def _is_sequence(value: Any) -> bool:
    return type(value) in (list, tuple) or (isinstance(value, np.ndarray) and value.ndim > 0)


def _checksum(task: Any) -> int:
    """Return a number that is the same for tasks that are `_alike`."""

    def plain(value: Any) -> Any:
        value = plain_value(value)
        if isinstance(value, dict):
            return {key: plain(part) for key, part in value.items()}
        return list(map(plain, value)) if type(value) in (list, tuple) else value

    try:
        return task_checksum(plain(task))
    except RecursionError:
        return 0


def _of_pairs(pairs: Iterable[tuple[Any, Any]]) -> TaskMap:
    tasks: dict[Any, Any] = {}
    try:
        for task_id, task in pairs:
            if not _alike(tasks.setdefault(task_id, task), task):
                return None
    except TypeError:  # an id that cannot be a key
        return None
    return {task_id: task for task_id, task in tasks.items() if task is not _UNKNOWN} or None


def numbered(tasks: Sequence[Any]) -> TaskMap:
    """Return copies of the tasks by their indices, without those that cannot be copied."""
    return _each_that_works(trees.snapshot, dict(enumerate(tasks))) or None


def relabelled(tasks: TaskMap, labels: Sequence[Any]) -> TaskMap:
    """Replace the indices of `numbered` tasks with the user's `labels`."""
    return tasks and _of_pairs((label, tasks.get(i, _UNKNOWN)) for i, label in enumerate(labels))


def narrowed(tasks: TaskMap, task_ids: Array) -> TaskMap:
    """Return only the tasks of `task_ids`."""
    return merged([(tasks, task_ids)])


def merged(parts: Sequence[tuple[TaskMap, Array]]) -> TaskMap:
    """Merge the (tasks, task ids) of some `Paths`. An unknown task conflicts with a known one."""
    if not any(tasks for tasks, _ in parts):
        return None
    return _of_pairs(
        (task_id, (tasks or {}).get(task_id, _UNKNOWN))
        for tasks, task_ids in parts
        for task_id in dict.fromkeys(task_ids.tolist())
    )


class _Numbering:
    """The ids of the tasks in the parts that `renumbered` has gone through so far."""

    def __init__(self, first_unused: int) -> None:
        self._unused = itertools.count(first_unused)
        self._tasks: dict[Any, Any] = {}
        self._ids: dict[int, list[int]] = {}  # by checksum
        self._checksums: dict[int, int] = {}  # by `id(task)`, as each is needed twice
        self._of_unknown: dict[int, int] = {}  # the new ids of tasks that a part does not have

    def _checksum_of(self, task: Any) -> int:
        if id(task) not in self._checksums:
            self._checksums[id(task)] = _checksum(task)
        return self._checksums[id(task)]

    def add(self, task_id: Any, task: Any) -> None:
        if task_id not in self._tasks:
            self._tasks[task_id] = task
            if type(task_id) is int and task is not _UNKNOWN:
                self._ids.setdefault(self._checksum_of(task), []).append(task_id)

    def id_for(self, task_id: int, task: Any) -> int:
        """Return the id of an equal task, or else the task's own id if that is still free."""
        is_taken = task_id in self._tasks
        if is_taken and _alike(self._tasks[task_id], task):
            return task_id
        if task is _UNKNOWN:
            return self._of_unknown.setdefault(task_id, next(self._unused)) if is_taken else task_id
        for other in self._ids.get(self._checksum_of(task), ()):
            if _alike(self._tasks[other], task):
                return other
        if not is_taken:
            return task_id
        self.add(new := next(self._unused), task)
        return new


def renumbered(parts: Sequence[tuple[TaskMap, Array, bool]]) -> list[tuple[TaskMap, Array]]:
    """Give equal tasks of different parts one id, and different tasks different ids.

    Each part has its tasks, its ids, and whether those are the user's labels, which stay as they
    are. So do the ids of the first part, even if it lists a task twice, as a meta-batch may.
    """
    ids = (each for _, task_ids, _ in parts for each in set(task_ids.tolist()))
    numbering = _Numbering(1 + max((each for each in ids if type(each) is int), default=0))
    for tasks, _, are_labels in parts:
        for task_id, task in (tasks or {}).items() if are_labels else ():
            numbering.add(task_id, task)
    result = []
    for tasks, task_ids, are_labels in parts:
        if not are_labels and task_ids.dtype.kind == "i":
            found = {old: (tasks or {}).get(old, _UNKNOWN) for old in task_ids.tolist()}
            new = {old: numbering.id_for(old, task) for old, task in found.items()}
            for old, task in found.items():
                numbering.add(new[old], task)
            task_ids = np.array([new[old] for old in task_ids.tolist()], task_ids.dtype)
            tasks = {new[old]: task for old, task in found.items() if task is not _UNKNOWN}
        result.append((tasks, task_ids))
    return result


def freeze(tasks: TaskMap) -> dict[Any, bytes]:
    """Pickle each task for a pickle of `Paths`, and leave out those that cannot be pickled."""
    return _each_that_works(pickling.dumps, tasks)


def thaw(pickles: dict[Any, bytes] | None) -> TaskMap:
    """Load what `freeze` returned, and leave out tasks that fail, as when a class is gone."""
    return _each_that_works(pickling.load_stored, pickles) or None


def _each_that_works(function: Any, values: TaskMap) -> dict[Any, Any]:
    results = {}
    for task_id, value in (values or {}).items():
        try:
            results[task_id] = function(value)
        except Exception:
            continue
    return results
