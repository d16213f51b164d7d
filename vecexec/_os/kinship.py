"""Standing in for the caller, as a child of `multiprocessing` does."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import sys
from collections.abc import Mapping
from multiprocessing import context, resource_tracker, shared_memory
from typing import Any


def working_folder() -> str | None:
    """None if it has been deleted."""
    with contextlib.suppress(OSError):
        return os.getcwd()
    return None


def change_folder(folder: str) -> None:
    with contextlib.suppress(OSError):
        os.chdir(folder)


def authentication_key() -> bytes:
    """What the proxies of a `multiprocessing.Manager` identify themselves with."""
    return bytes(multiprocessing.current_process().authkey)


def use_authentication_key(key: bytes) -> None:
    multiprocessing.current_process().authkey = key


def pose_as_child(index: int, lifeline: int) -> None:
    """Envs ask `multiprocessing` who they are, to choose a port or to keep quiet."""
    process: Any = multiprocessing.process
    me = process.current_process()
    me.name = f"VecexecWorker-{index + 1}"
    vars(me)["_identity"] = (index + 1,)
    parent = vars(process)["_ParentProcess"]("MainProcess", os.getppid(), lifeline)
    vars(process)["_parent_process"] = parent


class _TrackerOfOwnSegments:
    """`SharedMemory` has every segment that a process opens deleted when that process ends.

    The children of `multiprocessing` escape that by sharing their parent's tracker, a further
    process that would outlive `close`. A worker instead tracks only the segments that it creates.
    `register` is not told which those are, so it looks at the argument of the constructor.
    """

    def __init__(self) -> None:
        self._created: set[str] = set()

    def register(self, name: str, kind: str) -> None:
        if sys._getframe(1).f_locals.get("create"):
            self._created.add(name)
            resource_tracker.register(name, kind)

    def unregister(self, name: str, kind: str) -> None:
        if name in self._created:
            self._created.remove(name)
            resource_tracker.unregister(name, kind)


def spare_others_shared_memory() -> None:
    vars(shared_memory)["resource_tracker"] = _TrackerOfOwnSegments()


def reduce_for_worker(value: Any) -> Any:
    """`reducer_override` for the objects of `multiprocessing`.

    Its named locks, events and semaphores may be pickled only while it spawns a child, which is
    what we do. A connection would be pickled as a descriptor that means something else there.
    """
    kind, fields = type(value), getattr(value, "__dict__", {})
    if kind.__module__ == "multiprocessing.connection":
        raise TypeError(f"a {kind.__name__} of multiprocessing cannot go to a worker")
    if kind.__module__ != "multiprocessing.synchronize":
        return NotImplemented
    if "_semlock" in fields and fields["_semlock"].name is None:
        raise TypeError(f'a {kind.__name__} must come from multiprocessing.get_context("spawn")')
    spawning: Any = context
    spawning.set_spawning_popen(object())
    try:
        return value.__reduce_ex__(5)
    finally:
        spawning.set_spawning_popen(None)


_environment: list[Any] = [None, {}]  # as the system has it, and decoded


def environment() -> dict[str, str]:
    """A copy of `os.environ`, not to be changed. Decoding it anew would take 0.1 ms."""
    raw = dict(vars(os.environ)["_data"])
    if raw != _environment[0]:
        _environment[:] = raw, dict(os.environ)
    found: dict[str, str] = _environment[1]
    return found


def change_environment(old: Mapping[str, str], new: Mapping[str, str]) -> None:
    """Variables that are the same in both keep the value that this process has given them."""
    for name in old.keys() - new.keys():
        os.environ.pop(name, None)
    os.environ.update(new.items() - old.items())
