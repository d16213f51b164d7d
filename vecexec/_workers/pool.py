"""Pools as users see them, and the `workers` argument."""

from __future__ import annotations

from typing import Literal, TypeVar

from vecexec import _os
from vecexec._util import checks
from vecexec._workers.transport import Transport

_P = TypeVar("_P", bound="Pool")


class Pool:
    """Workers that several executors and samplers may share. Whoever made it closes it."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport

    @property
    def worker_pids(self) -> list[int]:
        """The ids of the workers that are up."""
        workers = sorted(self._transport.workers.items())
        return [worker.pid for _, worker in workers if worker.pid and worker.fault is None]

    def close(self) -> None:
        """Close the envs that the workers still hold, and end the workers."""
        self._transport.close()

    def __enter__(self: _P) -> _P:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()


Workers = int | Literal["auto"] | Pool


def transport_of(pool: Pool) -> Transport:
    return pool._transport


def count_processes(workers: object) -> int:
    """The number of processes that a `workers` argument asks for."""
    if isinstance(workers, Pool):
        return transport_of(workers).size
    if isinstance(workers, str):
        if workers != "auto":
            raise ValueError(f'workers must be a number, "auto" or a pool, got {workers!r}.')
        return _os.cores()
    return checks.integer("workers", workers, 0)
