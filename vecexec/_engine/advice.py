"""Telling users, once, that their workers cost more than they gain."""

from __future__ import annotations

import logging
import statistics
from time import perf_counter

from vecexec._engine.buffers import Results

TIMED_STEPS = 200


class Stopwatch:
    """Compares the time that the caller spends on each step with the time that the shards do."""

    def __init__(self, results: Results) -> None:
        self._results = results
        self._steps = 0
        self._speedups: list[float] = []
        self._start = self._spent = 0.0

    def start(self) -> None:
        self._start = perf_counter()

    def pause(self) -> None:
        self._spent = perf_counter() - self._start

    def stop(self, whole: bool) -> Stopwatch | None:
        """Call after each step, which is `whole` if it was of all envs. None: that is enough."""
        spent = self._spent + perf_counter() - self._start
        self._spent = 0.0
        self._steps += 1
        if whole:
            self._speedups.append(sum(self._results.seconds.tolist()) / spent)
        if self._steps < TIMED_STEPS:
            return self
        if len(self._speedups) > TIMED_STEPS / 2 and statistics.median(self._speedups) < 1:
            logging.getLogger("vecexec").warning(
                "These %d envs step in less time than it takes to reach a worker: "
                "workers=0 would be faster.",
                len(self._results.seconds),
            )
        return None
