"""What each process sets up for itself, and a worker therefore does not take from the caller.

An env that was built by hand may have run `if not ready: set_up(); ready = True` before anything
was watched. So the time of that change cannot tell who has made it. A worker leaves such a flag or
handle to its envs, and if those do not set it, it was the user's, who gets an error.
"""

from __future__ import annotations

import types
from collections.abc import Container
from typing import Any, NamedTuple

from vecexec._sync import values
from vecexec._sync.values import ABSENT, MEMBERS
from vecexec._sync.watch import Blueprint, Group
from vecexec._util import pickling
from vecexec._util.digest import digest

_NOT_SET = (
    "{} has a value in this process that a worker must make for itself, as it cannot be copied or "
    "marks a set-up as done. The envs in workers have not made it. If you have set it, do that in "
    "the env's factory instead."
)
_DOUBLED = (
    "{} was filled by a set-up in this process and copied to workers, where the set-up has filled "
    "it once more. Have the set-up assign a new list."
)


class Part(NamedTuple):
    """One part of a worker's object, and the caller's item for it."""

    name: str
    owner: Any
    key: Any
    ours: Any
    callers: Any
    is_first: bool  # they are compared for the first time

    def is_set(self) -> bool:
        """Whether envs have made what the caller has."""
        now = values.reader(self.owner, self.key)()
        if type(self.callers) in (bool, int):
            return type(now) is type(self.callers) and bool(now == self.callers)
        return bool(self.owner) if self.key is MEMBERS else now is not None and now is not ABSENT

    def is_doubled(self) -> bool:
        """Whether a list holds the caller's members, and then the same once more."""
        size = len(self.callers) - (type(self.callers) is Group)
        first, second = self.owner[:size], self.owner[size : 2 * size]
        return len(second) == size > 0 and digest(first) == digest(second)


_awaited: dict[tuple[int, Any], Part] = {}  # by the number of a node, and a key
_lists: dict[tuple[int, Any], Part] = {}  # a set-up may have filled them, and now runs again


def claim(number: int, part: Part, blueprint: Blueprint) -> bool:
    """Return whether the worker keeps its own version of this part, and note what it awaits."""
    _, owner, key, ours, callers, is_first = part
    _awaited.pop((number, key), None)
    if is_first and type(owner) is list:
        _lists[number, key] = part
    if is_first and key in blueprint.nodes[number].of_process and values.is_of_this_process(ours):
        return True  # or processes would write to each other's files
    if callers is ABSENT and isinstance(ours, types.ModuleType):
        return True  # a package's part that the caller has not imported
    if type(callers) is bool and (key, callers) in blueprint.set_up:
        is_set_once = is_first and ours is callers is True and (key, False) not in blueprint.set_up
        if is_set_once and pickling.is_resident(owner):  # a copy of the script came with it set
            values.put(owner, key, ours := False)
        return ours is (not callers) and leave_to_envs(number, part)
    is_handle = type(callers) is int and ours is None and key in dict(blueprint.set_up)
    return is_handle and leave_to_envs(number, part)


def leave_to_envs(number: int, part: Part) -> bool:
    _awaited[number, part.key] = part
    return True


def forget(numbers: set[int]) -> None:
    for parts in (_awaited, _lists):
        for key in [key for key in parts if key[0] in numbers]:
            del parts[key]


def complaints(numbers: Container[int]) -> list[str]:
    """About these nodes, if envs that have taken a step have not set this process up."""
    awaited = [part for (number, _), part in _awaited.items() if number in numbers]
    lists = [part for (number, _), part in _lists.items() if awaited and number in numbers]
    return [
        *(_NOT_SET.format(part.name) for part in awaited if not part.is_set()),
        *(_DOUBLED.format(part.name) for part in lists if part.is_doubled()),
    ]
