"""The generators that a policy with `policy_in="workers"` draws from, other than its context.

Each worker has a copy of those that the policy holds, which would give the same noise in every
worker and every call. So they and the process-wide ones are seeded for each chunk of episodes.
Their states are put back afterwards, since with "auto" this also happens in the caller.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, TypeVar

from vecexec._base import generators, seeding
from vecexec._engine.global_rng import Streams

T = TypeVar("T")


class PolicyStreams:
    def __init__(self) -> None:
        self.own: list[Any] = []  # those of the policy, its params and the globals that it names
        self._np_random = Streams()
        self._np_random.add(0)

    def run(self, key: int, function: Callable[..., T], *args: Any) -> T:
        """Call `function` with generators that follow from `key`."""
        shared = [generators.process_wide("random")]
        if torch := sys.modules.get("torch"):
            shared += [torch.default_generator, *torch.cuda.default_generators]
        states = [(each, generators.get_state(each)) for each in (*shared, *self.own)]
        try:
            for index, generator in enumerate(shared):
                generators.seed(generator, seeding.child(key, index))
            for index, generator in enumerate(self.own, start=-len(self.own) - 1):
                generators.branch_off(generator, seeding.child(key, index))
            result: T = self._np_random.lend(self._with_np_random, key, function, args)
            return result
        finally:
            for generator, state in states:
                generators.set_state(generator, state)

    def _with_np_random(self, key: int, function: Callable[..., T], args: tuple[Any, ...]) -> T:
        self._np_random.reseed(0, seeding.child(key, -1))
        self._np_random.install(0)
        return function(*args)
