"""The generators that a policy with `policy_in="workers"` draws from, other than its context.

Each worker has a copy of those that the policy holds, which would give the same noise in every
worker and every call. So they and the process-wide ones are seeded for each chunk of episodes.
Their states are put back afterwards, since with "auto" this also happens in the caller.
"""

from __future__ import annotations

import logging
import sys
from collections.abc import Callable
from typing import Any, TypeVar

from vecexec._base import generators, seeding
from vecexec._engine.global_rng import Streams
from vecexec._mirror.survey import generators_of

T = TypeVar("T")


def shared_generators() -> list[Any]:
    """Those of the whole process, but for NumPy's."""
    shared = [generators.process_wide("random")]
    if torch := sys.modules.get("torch"):
        shared += [torch.default_generator, *torch.cuda.default_generators]
    return shared


class PolicyStreams:
    def __init__(self) -> None:
        self._policy: Any = None
        self._own: list[Any] = []  # those that it holds, or names in globals
        self._has_run = False
        self._np_random = Streams()
        self._np_random.add(0)

    def follow(self, policy: Any) -> None:
        """`policy` is all that the next chunks' calls of it can reach."""
        self._policy, self._own = policy, generators_of(policy)

    def run(self, key: int, function: Callable[..., T], *args: Any) -> T:
        """Call `function` with generators that follow from `key`."""
        shared = shared_generators()
        states = [(each, generators.get_state(each)) for each in (*shared, *self._own)]
        try:
            for index, generator in enumerate(shared):
                generators.seed(generator, seeding.child(key, index))
            for index, generator in enumerate(self._own, start=-len(self._own) - 1):
                generators.branch_off(generator, seeding.child(key, index))
            result: T = self._np_random.lend(self._with_np_random, key, function, args)
            if not self._has_run:
                self._has_run = True
                self._look_for_latecomers()
            return result
        finally:
            for generator, state in states:
                generators.set_state(generator, state)

    def _look_for_latecomers(self) -> None:
        if len(generators_of(self._policy)) > len(self._own):
            logging.getLogger("vecexec").warning(
                "The policy has made a random generator while it ran. If that has a fixed seed, "
                "its noise repeats in each worker and call. Make it beforehand, or use ctx.normal."
            )

    def _with_np_random(self, key: int, function: Callable[..., T], args: tuple[Any, ...]) -> T:
        self._np_random.reseed(0, seeding.child(key, -1))
        self._np_random.install(0)
        return function(*args)
