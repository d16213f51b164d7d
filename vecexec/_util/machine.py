"""Dividing this machine's cores, so that workers and their threads do not compete for them."""

from __future__ import annotations

from collections.abc import Mapping
from contextvars import ContextVar

from vecexec import _os

# True while an env is being built that must share the machine with envs in other workers.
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
    """Return how many threads a batched env should use. Call this while the env is being built."""
    return _own_cores if CROWDED.get() else _os.cores_of_thread()


def own_cores(count: int) -> None:
    """Record that this worker has `count` cores to itself."""
    global _own_cores
    _own_cores = count


def thread_limits(environment: Mapping[str, str], cores: int = 1) -> dict[str, str]:
    """Return the environment variables that limit a worker to `cores` compute threads.

    A variable that the user has set is kept. If `OMP_NUM_THREADS` is set, it replaces `cores`.
    """
    default = environment.get("OMP_NUM_THREADS", str(cores))
    return {name: environment.get(name, default) for name in _THREAD_LIMITS}


def unbound(environment: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that keep OpenMP from binding all workers to the same core."""
    if any(name in environment for name in ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY")):
        return {"OMP_PROC_BIND": "false"}
    return {"KMP_AFFINITY": "none"} if "KMP_AFFINITY" in environment else {}
