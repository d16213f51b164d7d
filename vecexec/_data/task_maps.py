"""`Paths.tasks`: a dict from task ids to tasks, or None where that would be empty or ambiguous."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from vecexec._data.storage import plain_value
from vecexec._util import pickling, trees
from vecexec._util.digest import digest
from vecexec._util.trees import Array

TaskMap = dict[Any, Any] | None

_UNKNOWN = object()


def _alike(first: Any, second: Any) -> bool:
    if first is _UNKNOWN or second is _UNKNOWN or first is second:
        return first is second
    return _identity(first) == _identity(second)


def _identity(task: Any) -> str:
    """The same for a task and for what a file gives back of it."""

    def plain(value: Any) -> Any:
        value = plain_value(value)
        if isinstance(value, dict):
            return {key: plain(part) for key, part in value.items()}
        return type(value)(map(plain, value)) if type(value) in (list, tuple) else value

    try:
        return digest(plain(task))
    except RecursionError:
        return digest(task)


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
    """Copies, by their indices."""
    return _each_that_works(trees.snapshot, dict(enumerate(tasks))) or None


def relabelled(tasks: TaskMap, labels: Sequence[Any]) -> TaskMap:
    """`tasks` are `numbered`."""
    return tasks and _of_pairs((label, tasks.get(i, _UNKNOWN)) for i, label in enumerate(labels))


def narrowed(tasks: TaskMap, task_ids: Array) -> TaskMap:
    """Only those of `task_ids`."""
    return merged([(tasks, task_ids)])


def merged(parts: Sequence[tuple[TaskMap, Array]]) -> TaskMap:
    """From the tasks and the task ids of some `Paths`. An id without a task differs from any."""
    if not any(tasks for tasks, _ in parts):
        return None
    return _of_pairs(
        (task_id, (tasks or {}).get(task_id, _UNKNOWN))
        for tasks, task_ids in parts
        for task_id in dict.fromkeys(task_ids.tolist())
    )


def kept_apart(parts: Sequence[tuple[TaskMap, Array, bool]]) -> list[tuple[TaskMap, Array]]:
    """Renumber a task whose id an earlier part has used for another one.

    Each part says whether its ids are labels of the user's, which stay as they are.
    """
    ids = (each for _, task_ids, _ in parts for each in set(task_ids.tolist()))
    unused = itertools.count(1 + max((each for each in ids if type(each) is int), default=0))
    identities: dict[Any, str] = {}
    for tasks, _, are_labels in parts:
        if are_labels:
            identities |= {task_id: digest(task) for task_id, task in (tasks or {}).items()}
    renumbered: dict[tuple[int, str], int] = {}
    result = []
    for tasks, task_ids, are_labels in parts:
        if not are_labels and task_ids.dtype.kind == "i":
            known, new = tasks or {}, {}
            for task_id in dict.fromkeys(task_ids.tolist()):
                identity = digest(known[task_id]) if task_id in known else ""
                if identities.setdefault(task_id, identity) != identity:
                    if (task_id, identity) not in renumbered:
                        renumbered[task_id, identity] = next(unused)
                    new[task_id] = renumbered[task_id, identity]
            task_ids = np.array([new.get(each, each) for each in task_ids.tolist()], task_ids.dtype)
            tasks = {new.get(task_id, task_id): task for task_id, task in known.items()}
        result.append((tasks, task_ids))
    return result


def freeze(tasks: TaskMap) -> dict[Any, bytes]:
    """For a pickle of `Paths`, which a lambda among the tasks must not prevent."""
    return _each_that_works(pickling.dumps, tasks)


def thaw(pickles: dict[Any, bytes] | None) -> TaskMap:
    """Nor may a task whose class is gone keep that pickle from loading."""
    return _each_that_works(pickling.load_stored, pickles) or None


def _each_that_works(function: Any, values: TaskMap) -> dict[Any, Any]:
    results = {}
    for task_id, value in (values or {}).items():
        try:
            results[task_id] = function(value)
        except Exception:
            continue
    return results
