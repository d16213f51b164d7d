"""The parts of kernel32 that the standard library does not wrap."""

from __future__ import annotations

import _winapi
import ctypes
import sys
from ctypes import c_int64, c_size_t, c_uint32, c_uint64, c_void_p
from typing import Any

assert sys.platform == "win32"

_kernel = ctypes.WinDLL("kernel32", use_last_error=True)
_kernel.CreateJobObjectW.restype = c_void_p

_ACCOUNTING, _EXTENDED_LIMITS = 1, 9  # values of JOBOBJECTINFOCLASS
_KILL_ON_CLOSE, _BREAKAWAY_OK = 0x2000, 0x800


class _JobLimits(ctypes.Structure):
    _fields_ = [
        ("times", c_int64 * 2),
        ("flags", c_uint32),
        ("working_set", c_size_t * 2),
        ("processes", c_uint32),
        ("affinity", c_size_t),
        ("classes", c_uint32 * 2),
        ("io", c_uint64 * 6),
        ("memory", c_size_t * 4),
    ]


class _JobAccounting(ctypes.Structure):
    _fields_ = [
        ("times", c_int64 * 4),
        ("page_faults", c_uint32),
        ("started", c_uint32),
        ("active", c_uint32),
        ("terminated", c_uint32),
    ]


def _checked(result: Any) -> Any:
    if not result:
        raise ctypes.WinError(ctypes.get_last_error())
    return result


class Job:
    """A Windows job object. Its processes and their children end when it closes or we die."""

    def __init__(self) -> None:
        self._handle = c_void_p(_checked(_kernel.CreateJobObjectW(None, None)))
        limits = _JobLimits(flags=_KILL_ON_CLOSE | _BREAKAWAY_OK)
        place = ctypes.byref(limits), ctypes.sizeof(limits)
        _checked(_kernel.SetInformationJobObject(self._handle, _EXTENDED_LIMITS, *place))

    def add(self, pid: int) -> None:
        process = _winapi.OpenProcess(_winapi.PROCESS_ALL_ACCESS, False, pid)
        try:
            _checked(_kernel.AssignProcessToJobObject(self._handle, c_void_p(process)))
        finally:
            _winapi.CloseHandle(process)

    def count(self) -> int:
        """Return how many of the job's processes are still running."""
        found = _JobAccounting()
        if self._handle:
            place = ctypes.byref(found), ctypes.sizeof(found)
            _kernel.QueryInformationJobObject(self._handle, _ACCOUNTING, *place, None)
        return int(found.active)

    def terminate(self) -> None:
        _kernel.TerminateJobObject(self._handle, 1)

    def close(self) -> None:
        handle, self._handle = self._handle, c_void_p()
        if handle:
            _kernel.CloseHandle(handle)


def affinity() -> int:
    """Return a bit mask of this process's cores, or 0 if they span several groups of 64."""
    ours, systems = c_size_t(), c_size_t()
    me = c_void_p(_winapi.GetCurrentProcess())
    _checked(_kernel.GetProcessAffinityMask(me, ctypes.byref(ours), ctypes.byref(systems)))
    return ours.value


def physical_memory() -> int:
    status = (c_uint64 * 8)()  # a MEMORYSTATUSEX, which starts with its own size
    status[0] = ctypes.sizeof(status)
    _checked(_kernel.GlobalMemoryStatusEx(status))
    return int(status[1])
