"""Which of the ready envs the policy gets next, and which steps the loop waits for."""

from __future__ import annotations

from vecexec._engine.engine import Engine
from vecexec._engine.step import Step
from vecexec._util.trees import Array


class Lockstep:
    """The policy gets all envs, and then waits for all."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.largest_batch = engine.size

    def choose(self, ready: Array) -> Array:
        return ready

    def wait(self) -> Step | None:
        """Called after each choice, if some step is in flight."""
        return self._engine.receive()


class FirstReady(Lockstep):
    def wait(self) -> Step | None:
        return self._engine.receive(min_rows=1)


class Alternate(Lockstep):
    """The even and the odd slots take turns, so that each worker has envs of both."""

    def __init__(self, engine: Engine) -> None:
        super().__init__(engine)
        self.largest_batch = (engine.size + 1) // 2
        self._turn = 0

    def choose(self, ready: Array) -> Array:
        chosen: Array = ready[ready % 2 == self._turn]
        self._turn = 1 - self._turn
        return chosen

    def wait(self) -> Step | None:
        is_next = self._engine.stepping(oldest=True)[0] % 2 == self._turn
        return self._engine.receive(oldest=True) if is_next else None


SCHEDULES: dict[str, type[Lockstep]] = {
    "lockstep": Lockstep,
    "alternate": Alternate,
    "first_ready": FirstReady,
}
