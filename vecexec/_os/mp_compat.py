"""Standing in for the caller, as a child of `multiprocessing` does."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import socket
import subprocess
import sys
import sysconfig
from collections.abc import Mapping
from multiprocessing import context, reduction, resource_tracker, shared_memory, spawn
from typing import Any, NamedTuple

# It imports nothing before it has its search path, as `-c` would look in the working folder first.
_BOOT = (
    "import sys; given, sys.path[:] = sys.argv[1:3], sys.argv[3:]; {first}; "
    "from vecexec._workers.child import main; main([*map(int, given[0].split())], given[1])"
)


# What Gymnasium's waits raise. It is not Python's own TimeoutError.
WaitTimeout = multiprocessing.TimeoutError


class Command(NamedTuple):
    interpreter: list[str]  # with our own flags, such as `-O`
    path: list[str]

    def line(self, inherited: list[int], note: str, first: str) -> list[str]:
        """A worker runs the statement `first`, and then `main(inherited, note)`."""
        boot, numbers = _BOOT.format(first=first), " ".join(map(str, inherited))
        return [*self.interpreter, "-c", boot, numbers, note, *self.path]


def search_path() -> list[str]:
    return [os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)]


def launch_command() -> Command:
    """The standard library comes first in the path.

    The caller may have imported its parts before it moved to a folder with a `types.py`.
    """
    flags: list[str] = vars(subprocess)["_args_from_interpreter_flags"]()
    executable = os.fsdecode(spawn.get_executable())
    return Command([executable, *flags], [sysconfig.get_path("stdlib"), *search_path()])


def read_report(lifeline: socket.socket) -> str:
    """What a worker that was asked for its stack writes in the next moment."""
    report = b""
    with contextlib.suppress(OSError):
        lifeline.settimeout(0.5)
        while data := lifeline.recv(1 << 16):
            report += data
            lifeline.settimeout(0.02)
    return report.decode(errors="replace")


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


def pose_as_child(index: int, sentinel: int) -> None:
    """Envs ask `multiprocessing` who they are, to choose a port or to keep quiet."""
    process: Any = multiprocessing.process
    me = process.current_process()
    me.name = f"VecexecWorker-{index + 1}"
    vars(me)["_identity"] = (index + 1,)
    parent = vars(process)["_ParentProcess"]("MainProcess", os.getppid(), sentinel)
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


class _Spawn:
    """Stands for the child that `multiprocessing` is spawning. Only Windows asks anything of it."""

    def duplicate_for_child(self, handle: int) -> _Handle:
        return _Handle(handle)


class _Handle(int):
    """One of the caller's handles, which becomes one of the worker's when it is unpickled."""

    def __reduce__(self) -> Any:
        return _take_handle, (os.getpid(), int(self))


def _take_handle(pid: int, handle: int) -> int:
    windows: Any = reduction
    api = vars(windows)["_winapi"]
    owner = api.OpenProcess(api.PROCESS_DUP_HANDLE, False, pid)
    try:
        return int(windows.duplicate(handle, source_process=owner))
    finally:
        api.CloseHandle(owner)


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
    if "_semlock" in fields and fields["_semlock"].name is None and sys.platform != "win32":
        raise TypeError(f'a {kind.__name__} must come from multiprocessing.get_context("spawn")')
    spawning: Any = context
    spawning.set_spawning_popen(_Spawn())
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
