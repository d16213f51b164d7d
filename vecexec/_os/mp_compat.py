"""Making a worker resemble a child process of `multiprocessing`, although it is not one.

A worker gets the caller's interpreter flags, search path, folder and environment variables. Envs in
it can use the caller's locks, shared memory and manager proxies.
"""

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

# The program that a worker starts with. It sets `sys.path` before it imports anything, because
# `python -c` would otherwise look for modules in the working folder first.
_BOOT = (
    "import sys; given, sys.path[:] = sys.argv[1:3], sys.argv[3:]; {first}; "
    "from vecexec._workers.child import main; main([*map(int, given[0].split())], given[1])"
)


# The error that Gymnasium's vector envs raise when a wait times out. It is not the built-in one.
WaitTimeout = multiprocessing.TimeoutError


class Command(NamedTuple):
    interpreter: list[str]  # the executable and the caller's flags, such as `-O`
    path: list[str]

    def line(self, inherited: list[int], note: str, first: str) -> list[str]:
        """Return the command line that runs the statement `first`, then `main(inherited, note)`."""
        boot, numbers = _BOOT.format(first=first), " ".join(map(str, inherited))
        return [*self.interpreter, "-c", boot, numbers, note, *self.path]


def search_path() -> list[str]:
    return [os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)]


def launch_command() -> Command:
    """Return the interpreter and the search path with which a worker starts.

    The standard library comes first in the path. The caller may have imported a standard module
    before it moved to a folder that hides that module, for example with a `types.py`.
    """
    flags: list[str] = vars(subprocess)["_args_from_interpreter_flags"]()
    executable = os.fsdecode(spawn.get_executable())
    return Command([executable, *flags], [sysconfig.get_path("stdlib"), *search_path()])


def read_report(lifeline: socket.socket) -> str:
    """Read the stack trace that a worker writes to its lifeline socket when asked for it."""
    report = b""
    with contextlib.suppress(OSError):
        lifeline.settimeout(0.5)
        while data := lifeline.recv(1 << 16):
            report += data
            lifeline.settimeout(0.02)
    return report.decode(errors="replace")


def working_folder() -> str | None:
    """Return the working folder, or None if it has been deleted."""
    with contextlib.suppress(OSError):
        return os.getcwd()
    return None


def change_folder(folder: str) -> None:
    with contextlib.suppress(OSError):
        os.chdir(folder)


def authentication_key() -> bytes:
    """Return the key with which the proxies of a `multiprocessing.Manager` authenticate."""
    return bytes(multiprocessing.current_process().authkey)


def use_authentication_key(key: bytes) -> None:
    multiprocessing.current_process().authkey = key


def pose_as_child(index: int, sentinel: int) -> None:
    """Give this worker the name, identity and parent that a `multiprocessing` child would have.

    Some envs look at those to choose a port, or to print only in the main process.
    """
    process: Any = multiprocessing.process
    me = process.current_process()
    me.name = f"VecexecWorker-{index + 1}"
    vars(me)["_identity"] = (index + 1,)
    parent = vars(process)["_ParentProcess"]("MainProcess", os.getppid(), sentinel)
    vars(process)["_parent_process"] = parent


class _TrackerOfOwnSegments:
    """Replaces the resource tracker of `SharedMemory` in a worker.

    `SharedMemory` registers every segment that a process opens, to be deleted when that process
    ends. A worker would thus delete the caller's segments. Children of `multiprocessing` avoid that
    by sharing their parent's tracker, but that is one more process, and it would outlive `close`.
    So a worker tracks only the segments that it creates. `register` is not told which those are,
    and reads the `create` argument from the frame of `SharedMemory`'s constructor.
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
    """Poses as the child that `multiprocessing` is spawning. Only Windows calls its method."""

    def duplicate_for_child(self, handle: int) -> _Handle:
        return _Handle(handle)


class _Handle(int):
    """A Windows handle of the caller. Unpickling it duplicates the handle into the worker."""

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
    """Tell a pickler how to send an object of `multiprocessing`, as `reducer_override` does.

    Named locks, events and semaphores may be pickled only while `multiprocessing` spawns a child,
    so this function poses as such a spawn. A connection is refused, because it would be pickled as
    a descriptor that means something else in the worker.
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


_environment: list[Any] = [None, {}]  # a cache: the raw variables, and their decoded form


def environment() -> dict[str, str]:
    """Return a cached copy of `os.environ`, which takes 0.1 ms to decode. Do not change it."""
    raw = dict(vars(os.environ)["_data"])
    if raw != _environment[0]:
        _environment[:] = raw, dict(os.environ)
    found: dict[str, str] = _environment[1]
    return found


def change_environment(old: Mapping[str, str], new: Mapping[str, str]) -> None:
    """Apply the difference between `old` and `new` to `os.environ`, and leave the rest alone."""
    for name in old.keys() - new.keys():
        os.environ.pop(name, None)
    os.environ.update(new.items() - old.items())
