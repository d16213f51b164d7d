"""How many cores and how much memory this process may use."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import itertools
import math
import os
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path

assert sys.platform != "win32"

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")
_MAPS = Path("/proc/self/maps")
_BINDING = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")


def _limits(controller: str, *files: str) -> Iterator[list[int]]:
    """Yield the numbers in `files` for this process's cgroup and each one above it."""
    lines = _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else []
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        group = Path(path.lstrip("/"))
        # With cgroups v1, controllers may share a folder that lists their names in any order.
        mounts = {controllers, ",".join(sorted(controllers.split(","))), controllers and controller}
        for mount, folder in itertools.product(mounts, (group, *group.parents)):
            with contextlib.suppress(OSError, ValueError):  # the file is absent, or says "max"
                texts = [(_CGROUPS / mount / folder / name).read_text() for name in files]
                values = [int(word) for word in " ".join(texts).split()]
                if min(values) > 0:
                    yield values


def _openmp_cores() -> set[int]:
    """Return the cores that this process had before OpenMP bound its main thread to one of them.

    With `OMP_PROC_BIND` or a similar variable, GNU's OpenMP runtime binds the thread as soon as it
    is loaded, for example by torch. It remembers the other cores, so we ask it for them.
    """
    found: set[int] = set()
    if not any(map(os.environ.get, _BINDING)):
        return found
    files = {line.split(maxsplit=5)[-1] for line in _MAPS.read_text().splitlines()}
    for file in files:
        name = os.path.basename(file)
        if name.startswith("libgomp") and os.path.exists(file):
            runtime = ctypes.CDLL(file)
            for place in range(runtime.omp_get_num_places()):
                ids = (ctypes.c_int * runtime.omp_get_place_num_procs(place))()
                runtime.omp_get_place_proc_ids(place, ids)
                found.update(ids)
        elif name.startswith(("libomp", "libiomp")) and len(os.sched_getaffinity(0)) == 1:
            warnings.warn(
                f"{name} seems to have bound this process to one core, which all workers would "
                f"share. Unset {', '.join(filter(os.environ.get, _BINDING))}.",
                stacklevel=1,
            )
    return found


def unbind_thread() -> None:
    """Give this thread, and the processes that it starts, the cores that OpenMP has taken."""
    if hasattr(os, "sched_setaffinity") and (taken := _openmp_cores()):
        with contextlib.suppress(OSError):
            os.sched_setaffinity(0, taken | os.sched_getaffinity(0))


def cores() -> int:
    """Return how many cores the affinity, cgroup quotas and SLURM leave to our workers."""
    if not hasattr(os, "sched_getaffinity"):
        return _within_quotas(os.cpu_count() or 1)
    return _within_quotas(len(os.sched_getaffinity(0) | _openmp_cores()))


def cores_of_thread() -> int:
    """Return how many cores this thread and the threads that it starts may use."""
    if not hasattr(os, "sched_getaffinity"):
        return cores()
    return _within_quotas(len(os.sched_getaffinity(0)))


def _within_quotas(count: int) -> int:
    quotas = [*_limits("cpu", "cpu.max"), *_limits("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")]
    allowed = [count, *(math.floor(quota / period) for quota, period in quotas)]
    if (slurm := os.environ.get("SLURM_CPUS_PER_TASK", "")).isdecimal():
        allowed.append(int(slurm))
    return max(1, min(allowed))


@functools.cache
def memory() -> int:
    """Return the bytes of physical memory, or the cgroup's limit if that is lower."""
    limits = [*_limits("memory", "memory.max"), *_limits("memory", "memory.limit_in_bytes")]
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *(x for (x,) in limits)])
