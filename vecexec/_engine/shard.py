"""The step counters, the path length limit and the auto-reset rule, for every back end."""

from __future__ import annotations

from collections.abc import Sequence
from time import perf_counter
from typing import Any

import numpy as np

from vecexec._base import machine, pickling, seeding
from vecexec._base.heartbeat import in_worker
from vecexec._base.trees import Array
from vecexec._data.infos import Infos
from vecexec._data.layout import Layout
from vecexec._engine import global_rng, messages
from vecexec._engine.batched_env import BatchedRows
from vecexec._engine.buffers import Buffers, Results
from vecexec._engine.envs import Envs
from vecexec._engine.messages import (
    BOUND,
    ENDED,
    NEXT_STEP,
    PLANNED,
    QUIET,
    SAME_STEP,
    SEED,
    Description,
    Edit,
    Place,
    Report,
    Rule,
    Signal,
    Snapshot,
)
from vecexec._engine.single_envs import SingleEnvs
from vecexec._engine.source import Source

_FEW = 4  # up to so many rows are copied quicker one by one


class Shard:
    """The envs `share`, all in one process. Rows count from the first of them."""

    def __init__(self, source: Source, share: range, root: int, generation: int) -> None:
        self._streams = global_rng.Streams()
        self.envs: Envs = (BatchedRows if source.batched else SingleEnvs)(
            source, share, self._streams
        )
        self._limit = source.limit
        self._size = len(share)
        self._ones = np.ones(self._size, np.int64)
        self._safe_steps = 0  # no env reaches the limit within so many steps
        self._flags_set = False  # whether some row may be marked as terminated or truncated
        self._lost: set[int] = set()  # rows whose episode went with the shard before this one
        self._signals: dict[bytes, tuple[Rule, bool, list[Array]]] = {}
        self._process_key = seeding.branch(root, seeding.PROCESSES, share.start, generation)
        self.seed_process()
        crowded = machine.CROWDED.set(in_worker() or len(share) < source.size)
        try:
            key = seeding.branch(root, seeding.CONSTRUCTORS)
            self._description = self._streams.lend(self.envs.build, key)
        except BaseException:
            self.close()
            raise
        finally:
            machine.CROWDED.reset(crowded)
        self.seed_process()

    # Stepping

    def answer(self, signal: bytes) -> bytes | Report:
        """Step as an encoded `Signal` says, with the inputs that are in shared memory."""
        head, _, tail = signal.partition(b";")
        rule, raw_infos, shared = self._signals.get(head) or self._decode(head)
        if tail:
            alone = tail[0]
            rows = np.frombuffer(tail, np.intp, offset=1).copy()
            inputs = [array.take(rows, 0) for array in shared]
        else:
            alone = True
            rows = None
            inputs = [*map(np.ndarray.copy, shared)]  # as an env may keep or change its action
        report = self._streams.lend(self._step, rule, raw_infos, rows, inputs)
        if alone and type(report) is Report:
            return messages.write_infos(report, self._info_area)
        return report

    def _decode(self, head: bytes) -> tuple[Rule, bool, list[Array]]:
        signal = Signal.decode(head)
        mine = [array[self._rows] for array in self._inputs.arrays(signal.dtypes)]
        self._signals[head] = signal.rule, signal.raw_infos, mine
        return self._signals[head]

    def step(
        self, rule: Rule, raw_infos: bool, rows: Array | None, inputs: list[Array]
    ) -> bytes | Report:
        """Step the ascending `rows`, or all for None, and reset those that `rule` says to.

        `inputs` are ours to keep: the leaves of the actions, and for PLANNED the next episodes.
        """
        return self._streams.lend(self._step, rule, raw_infos, rows, inputs)

    def _step(
        self, rule: Rule, raw_infos: bool, rows: Array | None, inputs: list[Array]
    ) -> bytes | Report:
        start = perf_counter()
        results = self._results
        actions = inputs[:-1] if rule is PLANNED else inputs

        # Some envs sit this step out: those that are reset in its place, and those that were lost.
        resting: list[int] = []
        if self._flags_set:
            if rule is NEXT_STEP:
                resting = self._done(rows)
            self._clear_flags(rows)
        lost = self._lost_among(rows, resting) if self._lost else []
        if resting or lost:
            infos, ended = self._step_around(resting, lost, rows, actions, raw_infos)
        else:
            infos, ended = self.envs.step(rows, actions, raw_infos)

        if rows is None:
            results.steps += self._ones
        else:
            results.steps[rows] += 1
        if self._limit is not None:
            self._safe_steps -= 1
            if self._safe_steps < 0:
                ended = self._truncate(self._limit, rows)
        if ended:
            self._flags_set = True
            self._keep_finals(ended)

        reset_infos = None
        if rule is SAME_STEP and ended:
            reset_infos = self._reset(ended)
        elif rule is NEXT_STEP and resting:
            reset_infos = self._reset(resting)
        elif rule is PLANNED and ended:
            reset_infos = self._reset_as_planned(ended, lost, rows, inputs[-1])

        self._seconds[0] = perf_counter() - start
        eventful = bool(ended or resting)
        if self._carries:
            return Report(eventful, infos, reset_infos, lost, results.export(rows, bool(ended)))
        if infos is None and reset_infos is None and not lost:
            return ENDED if eventful else QUIET
        return Report(eventful, infos, reset_infos, lost)

    def _done(self, rows: Array | None) -> list[int]:
        """Those of `rows` whose flags say that their episode has ended."""
        done = self._results.done()
        found: list[int] = (done.nonzero()[0] if rows is None else rows[done[rows]]).tolist()
        return found

    def _clear_flags(self, rows: Array | None) -> None:
        results = self._results
        if rows is None:
            results.terminated.fill(False)
            results.truncated.fill(False)
            self._flags_set = False
        else:
            results.terminated[rows] = False
            results.truncated[rows] = False

    def _lost_among(self, rows: Array | None, resting: list[int]) -> list[int]:
        """Those of `rows` whose episode is to be reported as lost in this step."""
        lost = self._lost if rows is None else self._lost.intersection(rows.tolist())
        return sorted(lost.difference(resting))

    def _step_around(
        self,
        resting: list[int],
        lost: list[int],
        rows: Array | None,
        actions: list[Array],
        raw_infos: bool,
    ) -> tuple[Infos | None, list[int]]:
        """Step the others. These get no reward and no info, and the lost ones are truncated."""
        results = self._results
        still = np.array(resting + lost)
        results.rewards[still] = 0.0
        results.steps[still[: len(resting)]] = -1  # so that the limit cannot strike them
        moves = np.ones(self._size, bool)
        moves[still] = False
        positions = (moves if rows is None else moves[rows]).nonzero()[0]
        moving = positions if rows is None else rows[positions]
        some_actions = [array.take(positions, 0) for array in actions]
        infos, ended = self.envs.step(moving, some_actions, raw_infos)
        if lost:
            results.truncated[lost] = True
            ended = sorted(ended + lost)
        return infos, ended

    def _truncate(self, limit: int, rows: Array | None) -> list[int]:
        """Truncate those of `rows` that are at the limit. Return all of them that have ended."""
        results = self._results
        which = slice(None) if rows is None else rows
        results.truncated[which] |= results.steps[which] >= limit
        self._safe_steps = limit - 1 - int(results.steps.max())
        return self._done(rows)

    def _keep_finals(self, ended: list[int]) -> None:
        results = self._results
        for finals, observations in zip(results.finals, results.observations):
            if len(ended) <= _FEW:
                for row in ended:
                    finals[row] = observations[row]
            else:
                index = np.array(ended)
                finals[index] = observations.take(index, 0)

    def _reset_as_planned(
        self, ended: list[int], lost: list[int], rows: Array | None, next_episodes: Array
    ) -> Infos | None:
        over = np.setdiff1d(ended, lost).astype(np.intp) if lost else np.array(ended)
        plans = next_episodes.take(over if rows is None else rows.searchsorted(over), 0)
        goes_on = self._results.steps[over] < plans[:, BOUND]
        due = over[goes_on].tolist()
        return self._reset(due, plans[goes_on, SEED].tolist()) if due else None

    # Resetting

    def reset(
        self, rows: list[int], seeds: list[int | None], options: list[bytes | None]
    ) -> tuple[Infos | None, list[Any]]:
        """Return the infos, and what must be carried of the results."""
        given = [data and pickling.loads(data) for data in options]
        infos = self._streams.lend(self._reset, rows, seeds, given)
        index = np.array(rows)
        self._clear_flags(index)
        return infos, self._results.export(index, False) if self._carries else []

    def _reset(
        self,
        rows: list[int],
        seeds: Sequence[int | None] | None = None,
        options: Sequence[Any] | None = None,
    ) -> Infos | None:
        seeds = seeds or [None] * len(rows)
        first_seeds = self.envs.first_seeds
        if first_seeds:
            seeds = [first_seeds.get(r) if seed is None else seed for r, seed in zip(rows, seeds)]
        infos = self.envs.reset(rows, seeds, options or [None] * len(rows))
        steps = self._steps
        for row in rows:
            steps[row] = 0
        if first_seeds or self._lost:
            self._lost.difference_update(rows)
            for row in rows:
                first_seeds.pop(row, None)
        return infos

    # Everything else

    def seed_process(self) -> None:
        """Called again after anything that may have imported torch."""
        if in_worker():
            global_rng.seed_process(self._process_key)

    def describe(self) -> Description:
        return self._description

    def attach(
        self, place: Results | Place, observations: Layout, actions: Layout, key: int | None
    ) -> None:
        """Take a place in the buffers. With `key`, each env's first reset is seeded from it."""
        if isinstance(place, Results):  # in the engine's own process
            self._results = place
        elif place.region is None:
            self._results = Results(observations, self._size)
        else:
            buffers = Buffers(observations, actions, place.total_rows, place.region.buffer)
            self._results = buffers.results.part(place.share)
            self._inputs = buffers.inputs
            self._rows = slice(place.share.start, place.share.stop)
            self._info_area = buffers.info_area(place.shard, place.share)
        self._carries = isinstance(place, Place) and bool(self._results.carried)
        self._steps: Any = self._results.steps.data
        self._seconds: Any = self._results.seconds.data
        self.envs.attach(self._results, observations, actions)
        if key is not None:
            seeds = (seeding.env_seed(seeding.child(key, index)) for index in self.envs.share)
            self.envs.first_seeds = dict(enumerate(seeds))

    def take_over(self, last: Snapshot) -> None:
        """Stand in for a lost shard. Its running episodes end as truncated at their next step."""
        results = self._results
        for array, observations in zip(results.observations, last.observations):
            array[...] = observations
        results.terminated[...] = False
        results.truncated[...] = last.done
        results.steps[...] = last.steps
        self._flags_set = True
        self._lost = set(range(self._size))

    def edit(self, edits: Sequence[Edit], reseed: bool = False) -> list[int]:
        return self._streams.lend(self.envs.edit, edits, reseed) if edits else []

    def apply(self, rows: Sequence[int], doing: str, request: bytes) -> list[Any]:
        return self._streams.lend(self.envs.apply, rows, doing, request)

    def close(self) -> None:
        self._streams.lend(self.envs.close)
