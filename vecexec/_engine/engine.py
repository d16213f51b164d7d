"""Stepping and resetting all shards as one batch of envs. `shards.py` has the other calls."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from vecexec._data.infos import Infos
from vecexec._engine.messages import DISABLED, PLANNED, Autoreset
from vecexec._engine.shards import Shards
from vecexec._engine.status import IDLE, RESETTING, STEADY, UNKNOWN, PendingReset
from vecexec._engine.step import PendingStep, Step, StepKind, join_infos, wait_for_some
from vecexec._util import trees
from vecexec._util.trees import Array
from vecexec.errors import NotReady, StateError

_dtype_of = operator.attrgetter("dtype")


class Engine(Shards):
    """Splits each step or reset among the shards, and joins their results."""

    def observe(self, rows: Array) -> list[Array]:
        """Return a copy of the observations of `rows`, which must be idle."""
        return [array.take(rows, 0) for array in self._partition.results.observations]

    # Stepping

    def send(
        self,
        inputs: list[Array],
        autoreset: Autoreset,
        rows: Array | None = None,
        raw_infos: bool = False,
    ) -> None:
        """Start a step of `rows`, which must be ascending and idle. None means all envs.

        `inputs` has an array for each leaf of the actions. In the mode PLANNED, a last array holds
        the next episodes. With `raw_infos`, `Step.infos.table().rows()` will return the info dicts
        just as the envs gave them.
        """
        status = self.status
        # Another thread may have begun to close it, and be waiting for this call.
        self.supervisor.check_open()
        if not self.sync.is_current():
            self.update_workers(is_step=True)
        rows = self.all_rows if rows is None else rows
        kind = StepKind._make((autoreset, raw_infos, tuple(map(_dtype_of, inputs))))
        pending = status.last_step
        if pending is None or pending.rows is not rows or pending.kind != kind:
            pending = self._partition.plan_step(kind, rows, inputs)
        for array, values in zip(pending.inputs, inputs):
            array[pending.where] = values
        status.before_step(pending.where)
        with status.moving():
            if pending.remote:
                self.supervisor.send(pending.remote)
                self.supervisor.flush()
            status.steps.append(pending)

    def receive(self, min_rows: int | None = None, oldest: bool = False) -> Step:
        """Wait until `min_rows` envs have stepped (None means all), and return all that have.

        With `oldest`, wait only for the envs of the earliest `send`. The envs in the caller take
        their step during this call.
        """
        status = self.status
        with status.moving():
            if oldest or (min_rows is None and len(status.steps) == 1):
                done = status.steps[0]
                step = done.wait(self.supervisor)
                del status.steps[0]
            else:
                done, answers, status.steps = wait_for_some(status.steps, self.supervisor, min_rows)
                step = done.read(answers)
            is_steady = self._keep_for_reuse(done, step)
        if is_steady:
            status.phase = STEADY
        return step

    def wait(self, seconds: float) -> bool:
        """Step the envs in the caller. Return whether the others are done within `seconds`."""
        status = self.status
        with status.moving():
            status.steps = [pending.with_local_done() for pending in status.steps]
            calls = [call for pending in status.steps for call in pending.remote]
            return self.supervisor.wait(calls, seconds)

    def step_again(
        self, inputs: list[Any], autoreset: Autoreset, rows: Array, is_unchecked: bool = False
    ) -> Step | None:
        """Take a whole step by a fast path if it is just like the last one, or else return None.

        It is like the last if nothing has happened in between, `rows` is the same object, and the
        actions are one array of the same shape and dtype. The checks and the planning of `begin`,
        `check_ready`, `send` and `receive` can then be skipped, which gains 2 to 13%. With
        `is_unchecked`, actions that contain NaN also return None.
        """
        status = self.status
        pending = status.last_step if status.phase is STEADY else None
        if pending is None or pending.rows is not rows or pending.autoreset is not autoreset:
            return None
        actions, array = inputs[0], pending.inputs[0]
        if type(actions) is not np.ndarray or actions.shape != pending.shape:
            return None
        if actions.dtype != array.dtype or (is_unchecked and trees.has_nan(actions)):
            return None
        if self.supervisor.closed or (pending.remote and not self.sync.is_current()):
            return None
        status.phase = UNKNOWN  # as `moving` does, without the cost of a generator
        array[pending.where] = actions
        if autoreset is PLANNED:
            pending.inputs[1][pending.where] = inputs[1]
        if pending.remote:
            self.supervisor.send(pending.remote)
        step = pending.wait(self.supervisor)
        is_usual = not pending.reported and autoreset is not DISABLED
        status.phase = STEADY if is_usual or self._keep_for_reuse(pending, step) else IDLE
        return step

    def _keep_for_reuse(self, done: PendingStep, step: Step) -> bool:
        """Keep the step's plan if it is reusable. Return whether `step_again` may repeat it."""
        status = self.status
        has_new_schema = done.reported and self._partition.learn_schemas(step, not status.steps)
        status.last_step = done if done.reusable and not has_new_schema else None
        waits_for_reset = done.autoreset is DISABLED and step.done is not None
        skips_workers = bool(self.supervisor.remote) and not done.remote
        has_more_to_do = status.steps or status.remembers or waits_for_reset or skips_workers
        return bool(status.last_step and done.shape and not has_more_to_do)

    # Resetting

    def reset(self, rows: Array, seeds: list[Any], options: list[bytes | None]) -> Infos | None:
        """Reset `rows`, which must be ascending and idle, and return their infos."""
        self._undo_failed_tasks(rows)
        with self.status.moving():
            return self._finish_reset(self._start_reset(rows, seeds, options))

    def reset_async(self, rows: Array, seeds: list[Any], options: list[bytes | None]) -> None:
        self._undo_failed_tasks(rows)
        with self.status.moving():
            self.status.reset = self._start_reset(rows, seeds, options)
            self.supervisor.flush()

    def reset_wait(self, timeout: float | None) -> tuple[Array, Infos | None]:
        """Finish the reset that `reset_async` started, and return its rows and their infos."""
        pending = self.status.reset
        if pending is None or self.status.phase is not RESETTING:
            raise StateError("No reset is under way. Call reset_async() first.")
        with self.status.moving():
            if timeout is None or self.supervisor.wait(pending.calls, timeout):
                self.status.reset = None
                return pending.rows, self._finish_reset(pending)
        raise NotReady(f"The reset has not ended within {timeout:g} s. Call reset_wait() again.")

    def _start_reset(self, rows: Array, seeds: list[Any], options: list[Any]) -> PendingReset:
        if None in seeds:
            self._seed_first_resets()
        parts = self._partition.split(rows)
        calls = []
        for part in parts:
            args = part.own_list(), seeds[part.span], options[part.span]
            calls.append(part.handle.call("reset", args, plain=True))
        return PendingReset(rows, parts, calls)

    def _finish_reset(self, pending: PendingReset) -> Infos | None:
        """Wait for the shards, store their observations and spaces, and return their infos."""
        pieces, answers = [], self.supervisor.gather(pending.calls)
        for part, (infos, carried, report) in zip(pending.parts, answers):
            self._note(part.handle, report)
            part.results.accept(part.own_rows, carried)
            if infos is not None:
                pieces.append((part.rows, infos))
        self.status.mark(pending.rows, needs_reset=False)
        return join_infos(pieces, pending.rows) if pieces else None
