"""What each process sets up for itself, and a worker therefore does not take from the caller.

An env in the caller may have run `if not ready: set_up(); ready = True` before anything was
watched, so nobody there knows who has set `ready`. A worker finds out: it leaves such a flag or
handle to its envs. If those have not set it in their first step, it was the user, who is told.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from vecexec._globals import values
from vecexec._util import pickling
from vecexec._util.digest import digest

# By watch and name: a test of whether the envs have done their part.
AWAITED: dict[int, dict[str, Callable[[], bool]]] = {}
COPIED_LISTS: dict[int, dict[str, tuple[list[Any], int]]] = {}  # likewise, with their lengths


def is_flag(owner: Any, key: Any, callers: Any, updated: dict[str, bool]) -> bool:
    """Whether the code tests and sets this variable, and the caller has set it and we have not."""
    if key not in updated or (values.is_container(owner) and "__name__" not in owner):
        return False
    ours = values.get(owner, key)
    if ours is callers is True and updated[key] and pickling.is_resident(owner):
        values.put(owner, key, ours := False)  # our copy of the script has come with it set
    is_handle = ours is None and type(callers) is int
    return is_handle or (type(callers) is bool and ours is (not callers))


def leave_to_envs(watch: int, name: str, owner: Any, key: Any, callers: Any = None) -> None:
    """If the `callers` value is known, they must come to the same one."""
    before, is_empty = values.get(owner, key), values.is_container(owner) and not owner

    def is_done() -> bool:
        ours = values.get(owner, key)
        if callers is not None:
            return type(ours) is type(callers) and ours == callers
        return bool(owner) if is_empty else not values.is_same(key, before, ours)

    AWAITED.setdefault(watch, {})[name] = is_done


def check(watch: int) -> None:
    """After a step of the envs of this watch."""
    awaited = AWAITED.get(watch, {})
    if names := [name for name, is_written in awaited.items() if not is_written()]:
        raise ValueError(
            f"{names[0]} has a value in this process that a worker must make for itself, as it "
            "cannot be copied, or as the envs' code both reads and assigns it. The envs in workers "
            "have not made that value. If you have set it, do that in the env's factory instead."
        )
    for name, (members, size) in COPIED_LISTS.get(watch, {}).items() if awaited else ():
        if digest(members[:size]) == digest(members[size : 2 * size]):
            raise ValueError(
                f"{name} was filled by a set-up in this process and copied to workers, where the "
                "set-up has filled it once more. Have the set-up assign a new list."
            )
    AWAITED.pop(watch, None)
