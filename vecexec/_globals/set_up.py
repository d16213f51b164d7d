"""Variables that each process must set up for itself, so that a worker does not copy them.

Say that an env runs `if not ready: set_up(); ready = True`, and did so in the caller before any
watch existed. Copying `ready = True` to a worker would make the envs there skip their set-up. But
the caller cannot tell whether an env or the user has set `ready`. So the worker leaves such a flag,
or a handle such as a connection's id, to its own envs. If they have not set it by the end of their
first step, the user must have set it, and `check` raises an error that says so.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from vecexec._globals import values
from vecexec._util import pickling
from vecexec._util.digest import digest

# By watch and variable name: a function that returns whether the envs have set the variable.
AWAITED: dict[int, dict[str, Callable[[], bool]]] = {}
# By watch and variable name: each list that came filled from the caller, and its length then.
COPIED_LISTS: dict[int, dict[str, tuple[list[Any], int]]] = {}


def is_flag(owner: Any, key: Any, callers: Any, updated: dict[str, bool]) -> bool:
    """Return whether the part `key` of `owner` is a flag or handle that our envs should set.

    It is one if the code both reads and assigns it, and the caller has set it while this worker has
    not. `callers` is the caller's value.
    """
    if key not in updated or (values.is_container(owner) and "__name__" not in owner):
        return False
    ours = values.get(owner, key)
    if ours is callers is True and updated[key] and pickling.is_resident(owner):
        # The script's globals arrived in a pickle with the flag already set, so clear it.
        values.put(owner, key, ours := False)
    is_handle = ours is None and type(callers) is int
    return is_handle or (type(callers) is bool and ours is (not callers))


def leave_to_envs(watch: int, name: str, owner: Any, key: Any, callers: Any = None) -> None:
    """Leave a variable for the envs to set. If `callers` is given, they must set that value."""
    before, is_empty = values.get(owner, key), values.is_container(owner) and not owner

    def is_done() -> bool:
        ours = values.get(owner, key)
        if callers is not None:
            return type(ours) is type(callers) and ours == callers
        return bool(owner) if is_empty else not values.is_same(key, before, ours)

    AWAITED.setdefault(watch, {})[name] = is_done


def check(watch: int) -> None:
    """After a step, raise if the envs have not set what was left to them, or refilled a list."""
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
