"""The generators that a policy with `policy_in="workers"` draws from, other than its context.

Each worker has a copy of those that the policy holds, which would give the same noise in every
worker and every call. So they and the process-wide ones are seeded for each chunk of episodes.
Their states are put back afterwards, since with "auto" this also happens in the caller.
"""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import Any

from vecexec._random import generators, seeding
from vecexec._sync.usage import generators_of


class PolicyStreams:
    def __init__(self) -> None:
        self._policy: Any = None
        self._own: list[Any] = []  # those that it holds, or names in globals
        self._has_run = False
        self._seeded = generators.Seeded()

    def follow(self, policy: Any) -> None:
        """`policy` is all that the next chunks' calls of it can reach."""
        self._policy, self._own = policy, generators_of(policy)

    def run(self, key: int, function: Callable[[], None]) -> None:
        """Call `function` with generators that follow from `key`."""
        keys = [(each, seeding.child(key, i)) for i, each in enumerate(generators.shared())]
        for index, each in enumerate(self._own, start=-len(self._own) - 1):
            keys.append((each, generators.branch(each, seeding.child(key, index))))
        self._seeded.run(function, seeding.child(key, -1), keys)
        if not self._has_run:
            self._has_run = True
            self._look_for_latecomers()

    def _look_for_latecomers(self) -> None:
        if len(generators_of(self._policy)) > len(self._own):
            logging.getLogger("vecexec").warning(
                "The policy has made a random generator while it ran. If that has a fixed seed, "
                "its noise repeats in each worker and call. Make it beforehand, or use ctx.normal."
            )
