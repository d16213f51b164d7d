"""Sharing out this machine's cores, so that workers and their threads do not compete."""

from __future__ import annotations

from collections.abc import Mapping
from contextvars import ContextVar

from vecexec import _os

# True while an env is built that will run beside other shards.
CROWDED = ContextVar("crowded", default=False)

_THREAD_LIMITS = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
)


def threads() -> int:
    """The threads that a batched env should use, asked while it is built."""
    return 1 if CROWDED.get() else _os.cores()


def thread_limits(environment: Mapping[str, str]) -> dict[str, str]:
    """Variables that give a worker one compute thread, unless the user has said otherwise."""
    default = environment.get("OMP_NUM_THREADS", "1")
    return {name: environment.get(name, default) for name in _THREAD_LIMITS}
