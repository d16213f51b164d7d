"""One block of envs in one process, as the engine sees it.

A `Shard` counts steps, applies `max_path_length` and resets envs automatically, in the same way for
every back end. It leaves the calls of the envs themselves to an `Envs` (see `envs.py`).
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from vecexec import _os
from vecexec._data.flat_space import FlatSpace
from vecexec._data.infos import Infos
from vecexec._data.records import InfoSchema, Records
from vecexec._engine.buffers import Buffers
from vecexec._engine.envs import Rows, Seeds
from vecexec._engine.factory import EnvFactory
from vecexec._engine.messages import (
    ANSWERS,
    BOUND,
    EVENTFUL,
    INFOS,
    NEXT_STEP,
    PLANNED,
    RESET_INFOS,
    SAME_STEP,
    SEED,
    Answer,
    Autoreset,
    Description,
    Edit,
    LastSeen,
    Report,
    StepCommand,
    StepReply,
)
from vecexec._engine.stand_in import envs_for
from vecexec._globals import mirror, set_up
from vecexec._random import seeding
from vecexec._random.sources import seed_worker
from vecexec._util import machine, trees
from vecexec._util.heartbeat import HEARTBEAT, STARTING, in_worker
from vecexec._util.trees import Array
from vecexec.errors import EnvError

_FEW = 12  # up to this many rows are copied faster one by one
_NOBODY: list[int] = []  # never changed
_copy = np.ndarray.copy


def _bytes_of(array: Array) -> Any:
    return array.reshape(-1).view(np.uint8).data


class _Order:
    """The arguments of one `Shard._step`."""

    def __init__(
        self, autoreset: Autoreset, raw_infos: bool, rows: Array | None, inputs: list[Array]
    ) -> None:
        self.autoreset = autoreset
        self.raw_infos = raw_infos
        self.rows = rows
        self.inputs = inputs
        self.where = ... if rows is None else trees.index_of(rows)
        self.picks: Array | None = None  # the rows of `inputs` to use, or None for all
        # Infos with these schemas go into the shared tables. `records` is the part of the table of
        # step infos that belongs to this step's rows, as bytes.
        self.schema: InfoSchema | None = None
        self.reset_schema: InfoSchema | None = None
        self.records: Any = None


class Shard:
    """Runs the envs whose indices are `share`, all in one process. Row 0 is the first of them.

    `key` seeds what their constructors draw. In a worker, `worker_key` seeds the global generators
    of the process.
    """

    def __init__(self, factory: EnvFactory, share: range, key: int, worker_key: int) -> None:
        self._size = len(share)
        self._ones = np.ones(self._size, np.int64)
        self._everyone = np.ones(self._size, bool)
        self._safe_steps = 0  # no env can reach the limit within this many steps
        self._flags_set = False  # whether some row may be marked as terminated or truncated
        # Rows whose episode was lost with the shard that this replaces.
        self._lost: set[int] = set()
        seed_worker(worker_key)
        self.envs = envs_for(factory, share)
        crowded = machine.CROWDED.set(in_worker() or len(share) < factory.size)
        try:
            with HEARTBEAT.marked(STARTING):
                description = self.envs.build(key)
        except BaseException:
            self.close()
            raise
        finally:
            machine.CROWDED.reset(crowded)
        classes = [f"{cls.__module__}:{cls.__qualname__}" for cls in self.envs.classes()]
        self._description = description._replace(
            back_end=self.envs.back_end,
            classes=classes,
            sources=self.envs.borrower.sources,
            constructors_draw=self.envs.constructors_draw,
            draws=frozenset(self.envs.draws),
        )
        seed_worker(worker_key)  # again, since a module may have seeded them on import

    # Stepping

    def step(
        self, autoreset: Autoreset, raw_infos: bool, rows: Array | None, inputs: list[Array]
    ) -> Answer:
        """Step `rows` (ascending, or None for all), and reset those that `autoreset` says to.

        `inputs` are the same as for `Engine.send`.
        """
        return self._run(_Order(autoreset, raw_infos, rows, inputs))

    def prepare(self, command: StepCommand) -> Callable[[], Answer]:
        """Return a function that runs `command` on the inputs that are in the buffers by then."""
        return functools.partial(self._run, self._order(command))

    def handler(self, command: bytes) -> Callable[[], Answer]:
        """Do as `prepare` does, for a command that has come through a pipe."""
        return self.prepare(StepCommand.decode(command))

    def _run(self, order: _Order) -> Answer:
        answer = self.envs.borrower.call(self._step, order)
        if set_up.AWAITED:
            set_up.check(self.envs.factory.watch_number)
        return answer

    def _order(self, command: StepCommand) -> _Order:
        buffers, share = self._buffers, self._share
        span, picks = slice(share.start, share.stop), command.rows
        if picks is not None and type(where := trees.index_of(picks)) is slice:
            span, picks = slice(share.start + where.start, share.start + where.stop), None
        inputs = [array[span] for array in buffers.inputs.arrays(command.dtypes)]
        order = _Order(command.autoreset, command.raw_infos, command.rows, inputs)
        order.picks = picks
        _, order.schema, records = buffers.infos.look_up(command.schemas[0])
        order.reset_schema = buffers.reset_infos.look_up(command.schemas[1]).schema
        order.records = _bytes_of(records[span])
        return order

    def _step(self, order: _Order) -> Answer:
        results, autoreset, rows = self._results, order.autoreset, order.rows
        if order.picks is None:  # both branches copy, as an env may keep or change its action
            actions = [*map(_copy, order.inputs)]
        else:
            actions = [array.take(order.picks, 0) for array in order.inputs]
        next_episodes = actions.pop() if autoreset is PLANNED else None

        # Two kinds of envs do not move in this step: the `resting` ones, which the mode NEXT_STEP
        # resets instead, and those whose episode was `lost` with a worker.
        resting = lost = _NOBODY
        if self._flags_set:
            if autoreset is NEXT_STEP:
                resting = self._done_among(rows).tolist()
            self._clear_flags(rows)
        if self._lost:
            lost = self._lost_among(rows, resting)
        moved: Array | None
        seeds: Array | None
        if resting or lost:
            moved, infos, ended = self._step_around(resting, lost, order, actions)
        else:
            moved = rows
            infos, ended = self.envs.step(rows, actions, order.raw_infos)
        failures = self.envs.failures
        if failures:
            ended = self._end_failed(ended)

        if rows is None:
            results.steps += self._ones
        else:
            results.steps[order.where] += 1
        self._safe_steps -= 1
        if self._safe_steps < 0:
            ended = self._truncate(rows)

        bits, reset_infos = 0, None
        if len(ended) or resting:
            bits = EVENTFUL
            self._flags_set = True
            self._keep_finals(ended)
            if autoreset is SAME_STEP:
                due, seeds = ended, None
            elif autoreset is NEXT_STEP:
                due, seeds = resting, None
            elif next_episodes is not None:
                due, seeds = self._planned_resets(ended, lost, rows, next_episodes)
            else:
                due, seeds = _NOBODY, None
            reset_infos = self._reset(due, seeds) if len(due) else None
            if self.envs.new_spaces:
                self._refuse_new_spaces()
            if type(reset_infos) is Records and reset_infos.schema is order.reset_schema:
                start = self._share.start
                self._buffers.reset_infos.write(np.add(due, start) if start else due, reset_infos)
                bits, reset_infos = bits | RESET_INFOS, None

        if type(infos) is Records and infos.schema is order.schema:
            if moved is None or (moved is rows and order.picks is None):
                order.records[:] = infos.data
            else:
                self._buffers.infos.write(moved + self._share.start, infos)
            bits, infos = bits | INFOS, None
        if infos is None and reset_infos is None and not (lost or failures or self._carries):
            return ANSWERS[bits]
        carried = results.export(rows, len(ended) > 0) if self._carries else ()
        return StepReply(bits, infos, reset_infos, lost, carried, self._take_failures())

    def _end_failed(self, ended: Rows) -> list[int]:
        """Truncate the rows whose step failed, and return them along with those in `ended`.

        A failed row keeps its last observation, and gets no reward.
        """
        failed = list(self.envs.failures)
        self._results.rewards[failed] = 0.0
        self._results.truncated[failed] = self._results.done[failed] = True
        return sorted({*map(int, ended), *failed})

    def _take_failures(self) -> dict[int, EnvError]:
        found, self.envs.failures = self.envs.failures, {}
        return found

    def _refuse_new_spaces(self) -> None:
        raise EnvError(
            "has changed its spaces for a new task in an auto-reset, where the caller cannot "
            "follow. Call reset() after set_tasks().",
            self.envs.share[min(self.envs.new_spaces)],
        )

    def _done_among(self, rows: Array | None) -> Array:
        """Return those of `rows` whose flags say that their episode has ended."""
        done = self._results.done
        found: Array = done.nonzero()[0] if rows is None else rows[done[rows]]
        return found

    def _clear_flags(self, rows: Array | None) -> None:
        if rows is None:
            for flags in self._flags:
                flags[:] = self._no_flags
            self._flags_set = False
        else:
            results = self._results
            results.terminated[rows] = results.truncated[rows] = results.done[rows] = False
            self._flags_set = bool(np.count_nonzero(results.done))

    def _lost_among(self, rows: Array | None, resting: list[int]) -> list[int]:
        """Return those of `rows` whose episode must be reported as lost in this step."""
        lost = self._lost if rows is None else self._lost.intersection(rows.tolist())
        return sorted(lost.difference(resting))

    def _step_around(
        self, resting: list[int], lost: list[int], order: _Order, actions: list[Array]
    ) -> tuple[Array, Infos | None, Rows]:
        """Step all rows but `resting` and `lost`. Return the moved rows, infos and ended rows.

        The rows that are left out get no reward, and the lost ones are truncated.
        """
        results, rows = self._results, order.rows
        still = np.array(resting + lost)
        results.rewards[still] = 0.0
        results.steps[still[: len(resting)]] = -1  # so that the limit does not truncate them
        moves = self._everyone.copy()
        moves[still] = False
        positions = (moves if rows is None else moves[rows]).nonzero()[0]
        moving = positions if rows is None else rows[positions]
        some_actions = [array.take(positions, 0) for array in actions]
        infos, ended = self.envs.step(moving, some_actions, order.raw_infos)
        if lost:
            results.truncated[lost] = results.done[lost] = True
            ended = sorted([*map(int, ended), *lost])
        return moving, infos, ended

    def _truncate(self, rows: Array | None) -> Array:
        """Truncate those of `rows` that are at the limit. Return all of `rows` that have ended."""
        results = self._results
        which = slice(None) if rows is None else rows
        at_limit = results.steps[which] >= self.envs.limit
        results.truncated[which] |= at_limit
        results.done[which] |= at_limit
        self._safe_steps = self.envs.limit - 1 - int(results.steps.max())
        return self._done_among(rows)

    def _keep_finals(self, ended: Rows) -> None:
        if len(ended) <= _FEW and self._final_bytes:
            for finals, observations, width in self._final_bytes:
                for row in ended if isinstance(ended, list) else ended.tolist():
                    span = slice(row * width, (row + 1) * width)
                    finals[span] = observations[span]
        elif len(ended):
            index = trees.index_of(np.asarray(ended))
            for array, seen in zip(self._results.finals, self._results.observations):
                array[index] = seen[index]

    def _planned_resets(
        self, ended: Rows, lost: list[int], rows: Array | None, next_episodes: Array
    ) -> tuple[Array, Array]:
        """Return the ended rows that have a next episode, and the seeds of those episodes."""
        over = np.setdiff1d(ended, lost).astype(np.intp) if lost else np.asarray(ended)
        plans = next_episodes
        if len(over) < len(plans):
            plans = plans.take(over if rows is None else rows.searchsorted(over), 0)
        goes_on = self._results.steps.take(over) < plans[:, BOUND]
        if 0 not in goes_on.tobytes():
            return over, plans[:, SEED].copy()
        return over[goes_on], plans[:, SEED][goes_on]

    # Resetting

    def reset(
        self, rows: list[int], seeds: list[int | None], options: list[bytes | None]
    ) -> tuple[Infos | None, list[Any], Report]:
        """Reset `rows`. Return their infos, the carried results, and a report of changes."""
        self.envs.failures = {}  # a call that was cut short may have left some
        given = [data and mirror.load(data) for data in options]
        infos = self.envs.borrower.call(self._reset, rows, seeds, given)
        index = np.array(rows)
        self._clear_flags(index)
        carried = self._results.export(index, False) if self._carries else []
        return infos, carried, self._report([])

    def _reset(self, rows: Rows, seeds: Seeds | None, options: Sequence[Any] = ()) -> Infos | None:
        seeds = [None] * len(rows) if seeds is None else seeds
        first_seeds = self.envs.first_seeds
        if first_seeds:
            given = zip(rows, seeds.tolist() if isinstance(seeds, np.ndarray) else seeds)
            seeds = [self._first_seed(row) if seed is None else seed for row, seed in given]
        infos = self.envs.reset(rows, seeds, options or [None] * len(rows))
        if isinstance(rows, list):
            for row in rows:
                self._steps[row] = 0
        else:
            self._results.steps[trees.index_of(rows)] = 0
        if first_seeds or self._lost:
            self._lost.difference_update(rows)
            for row in rows:
                if row not in self.envs.failures:
                    first_seeds.pop(row, None)
        return infos

    def _first_seed(self, row: int) -> int | None:
        """Return the row's first seed, and store another for a retry in case this one fails."""
        seed = self.envs.first_seeds.get(row)
        if seed is not None:
            self.envs.first_seeds[row] = seeding.env_seed(seeding.child(seed, 0))
        return seed

    def offer_seeds(self, key: int) -> bool:
        """Offer seeds to the envs that have none for their first reset. Return if any took one."""
        unseeded = [row for row, seed in self.envs.first_seeds.items() if seed is None]
        taken = [self.envs.offer_seed(row, self._seed_of(row, key)) for row in unseeded]
        return any(taken)

    def _seed_of(self, row: int, key: int) -> int:
        return seeding.env_seed(seeding.child(key, self.envs.share[row]))

    # Everything else

    def env_objects(self) -> list[Any]:
        return self.envs.objects()

    def describe(self) -> Description:
        return self._description

    def attach(
        self,
        memory: Buffers | _os.Region | None,
        rows: int,
        share: range,
        observations: FlatSpace,
        actions: FlatSpace,
        key: int | None,
    ) -> None:
        """Start to use the rows `share` of buffers that have `rows` rows.

        `memory` is the engine's own `Buffers`, a shared region, or None if the shard must allocate
        its own. If there is a `key`, each env's first reset is seeded from it.
        """
        self._share = share
        is_engines = isinstance(memory, Buffers)
        self._buffers = (
            memory if isinstance(memory, Buffers) else Buffers(observations, actions, rows, memory)
        )
        self._results = results = self._buffers.results.part(share)
        self._carries = not is_engines and bool(results.carried)

        # Writing numbers and bytes is several times faster through a memoryview than an array.
        self._steps: Any = results.steps.data
        flags = results.terminated, results.truncated, results.done
        self._flags: list[Any] = [array.data for array in flags]
        self._no_flags = np.zeros(self._size, bool).data
        self._final_bytes = [
            (_bytes_of(finals), _bytes_of(seen), seen.nbytes // self._size)
            for finals, seen in zip(results.finals, results.observations)
            if observations.numeric
        ]
        self.envs.attach(self._results, observations, actions)
        if key is not None:
            self.envs.first_seeds = {row: self._seed_of(row, key) for row in range(self._size)}

    def take_over(self, last: LastSeen) -> None:
        """Replace a lost shard. Its running episodes are truncated at their next step."""
        results = self._results
        for array, observations in zip(results.observations, last.observations):
            array[...] = observations
        results.terminated[...] = False
        results.truncated[...] = results.done[...] = last.done
        results.steps[...] = last.steps
        self._flags_set = True
        self._lost = set(range(self._size))

    def edit(self, edits: Sequence[Edit]) -> Report:
        self.envs.failures = {}
        return self._report(self.envs.edit(edits))

    def record_ends(self, rows: list[int]) -> None:
        self.envs.record_ends(rows)

    def _report(self, swapped: list[int]) -> Report:
        spaces, self.envs.new_spaces = self.envs.new_spaces, {}
        return Report(swapped, spaces, self._take_failures())

    def apply(self, rows: Sequence[int], doing: str, request: bytes) -> list[Any]:
        return self.envs.apply(rows, doing, request)

    def close(self) -> EnvError | None:
        return self.envs.close()
