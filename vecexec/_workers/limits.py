"""How long a user's work in a worker may take, and how often a worker may be lost."""

from __future__ import annotations

import threading
from typing import NamedTuple

from vecexec._util import checks

# Seconds that work which nobody awaits any more may stay silent.
GRACE = 3.0
_CLOSE_TIMEOUT = 10.0


class Limits(NamedTuple):
    """The settings of the same names. Each holds for its user's requests, whoever waits."""

    timeout: float | None = None
    restarts: int = 0
    start_timeout: float | None = None
    close_timeout: float | None = None

    def checked(self) -> Limits:
        seconds = {
            name: min(checks.number(name, value, 1e-3), threading.TIMEOUT_MAX)
            for name, value in self._asdict().items()
            if name != "restarts" and value is not None
        }
        return Limits(restarts=checks.integer("restarts", self.restarts, 0), **seconds)

    @property
    def need_subprocesses(self) -> bool:
        return self.timeout is not None or self.start_timeout is not None or self.restarts > 0

    @property
    def to_stop(self) -> float:
        """For a call that is still under way when its user closes."""
        return self.close_timeout or GRACE

    @property
    def to_close(self) -> float:
        """For one env's `close`."""
        return self.close_timeout or _CLOSE_TIMEOUT


NO_LIMITS = Limits()
