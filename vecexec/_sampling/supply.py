"""The ids of a `Collector`'s tasks. None is ever used for two tasks."""

from __future__ import annotations

from typing import Any, NamedTuple

from vecexec._sampling.trials import Supply
from vecexec._util import checks, pickling
from vecexec._util.digest import pickles_alike, task_checksum
from vecexec._util.pickling import LazyPickle

_DRAWN = 1 << 44  # ids for the tasks of each function, beyond those of sequences


class TaskNumbers(NamedTuple):
    """A task keeps its id for as long as it keeps its place in the sequence.

    Attributes:
        listed: the checksum and the id of each task of the last sequence.
        next_id: for the next new task of a sequence.
        functions: how many task functions there have been. A trial's number is part of the id.
        function: the last one, if it is known.
        is_of_version_1: `listed` is from such a checkpoint, which had other checksums for the tasks
            whose pickles vary. Those are taken to be the same, as `load_state_dict` demands.
    """

    listed: tuple[tuple[int, int], ...] = ()
    next_id: int = 0
    functions: int = 0
    function: Any = None
    has_had_tasks: bool = False
    is_of_version_1: bool = False

    def next(self, tasks: Any) -> tuple[TaskNumbers, Supply]:
        """For a call with the user's `tasks`: the numbers after it, and its supply."""
        if tasks is None and self.has_had_tasks:
            raise ValueError("tasks must be set, as the checkpoint's collector had some, got None.")
        if tasks is None:
            return self, Supply()
        if callable(tasks):
            goes_on = self.functions and self.function in (None, tasks)
            count = self.functions if goes_on else self.functions + 1
            supply = Supply(draw=LazyPickle(tasks, "tasks"), first_drawn_id=count * _DRAWN)
            return self._replace(functions=count, function=tasks, has_had_tasks=True), supply
        tasks = checks.sequence("tasks", tasks)
        pickles = pickling.freeze_each(tasks, "tasks[{}]")
        listed, next_id = [], self.next_id
        for index, (task, data) in enumerate(zip(tasks, pickles)):
            checksum = task_checksum(task, data)
            is_trusted = self.is_of_version_1 and not pickles_alike(task, data)
            if index < len(self.listed) and (is_trusted or self.listed[index][0] == checksum):
                listed.append((checksum, self.listed[index][1]))
            else:
                listed.append((checksum, next_id))
                next_id += 1
        supply = Supply([task_id for _, task_id in listed], pickles)
        return TaskNumbers(tuple(listed), next_id, self.functions, self.function, True), supply

    def state(self) -> dict[str, Any]:
        listed = [list(pair) for pair in self.listed]
        counts = {"next_id": self.next_id, "functions": self.functions}
        return {"listed": listed, **counts, "checksums": 1 if self.is_of_version_1 else 2}

    def loaded(self, state: Any, version: int, tasks: Any) -> TaskNumbers:
        """`tasks` are the user's, which stand for those that the checkpoint's collector had."""
        try:
            listed = tuple((int(checksum), int(task_id)) for checksum, task_id in state["listed"])
            counts = int(state["next_id"]), int(state["functions"])
            is_old = version == 1 or state["checksums"] == 1
        except (LookupError, TypeError, ValueError):
            raise ValueError(
                f"state['tasks'] must come from state_dict(), got {checks.shown(state)}."
            ) from None
        function = tasks if callable(tasks) else None
        return TaskNumbers(listed, *counts, function, self.has_had_tasks or any(counts), is_old)
