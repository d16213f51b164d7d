"""Sharing out this machine's cores, so that workers and their threads do not compete."""

from __future__ import annotations

from collections.abc import Mapping
from contextvars import ContextVar

from vecexec import _os

# True while an env is built that will run beside other shards.
CROWDED = ContextVar("crowded", default=False)

_own_cores = 1

_THREAD_LIMITS = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
)


def threads() -> int:
    """The threads that a batched env should use, asked while it is built."""
    return _own_cores if CROWDED.get() else _os.cores_of_thread()


def own_cores(count: int) -> None:
    """Say that this worker has so many cores to itself."""
    global _own_cores
    _own_cores = count


def thread_limits(environment: Mapping[str, str], cores: int = 1) -> dict[str, str]:
    """Variables that give a worker a compute thread per core, unless the user has set them."""
    default = environment.get("OMP_NUM_THREADS", str(cores))
    return {name: environment.get(name, default) for name in _THREAD_LIMITS}


def unbound(environment: Mapping[str, str]) -> dict[str, str]:
    """Variables that keep OpenMP from binding every worker to the same, first core."""
    if any(name in environment for name in ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY")):
        return {"OMP_PROC_BIND": "false"}
    return {"KMP_AFFINITY": "none"} if "KMP_AFFINITY" in environment else {}
