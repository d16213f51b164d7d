"""All shards as one batch of envs: splitting calls, joining results, restoring lost shards."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from vecexec._base import pickling, seeding, trees
from vecexec._base.trees import Array
from vecexec._data.infos import Infos
from vecexec._data.layout import Layout
from vecexec._engine import global_rng, gym_compat
from vecexec._engine.advice import Stopwatch
from vecexec._engine.buffers import ACTION_DTYPES, Buffers, Inputs, Results
from vecexec._engine.envs import agree
from vecexec._engine.journal import Journal
from vecexec._engine.messages import (
    DISABLED,
    Description,
    Place,
    Rule,
    Signal,
    Snapshot,
    encode_rows,
)
from vecexec._engine.shard import Shard
from vecexec._engine.source import Source
from vecexec._engine.step import Part, Seat, Step, join_infos, read_step
from vecexec._workers.member import Call, LocalCall, Member, RemoteMember
from vecexec._workers.pool import Workers
from vecexec._workers.supervisor import Supervisor
from vecexec.errors import StateError

_dtype_of = operator.attrgetter("dtype")


class _Route(NamedTuple):
    """How steps with one rule and one set of dtypes reach the workers."""

    signal: bytes | None  # None if they must be pickled
    inputs: list[Array]  # where the shards will look for them


class Engine:
    """The source's envs, or only those in `part`. Rows count from the first of them.

    With `seeded`, each env's first reset is seeded from `root`. A face holds `lock` around each of
    the user's calls, and starts each with `begin`.

    An env is in one of three states: it *needs a reset*, it is *idle*, or it is *in flight* from
    `send` to `receive`. While a method moves envs, the engine counts as *interrupted*. If an error
    or Ctrl-C leaves it so, nobody knows which envs moved, and `begin` makes all need a reset.
    """

    description: Description
    observations: Layout
    actions: Layout

    def __init__(
        self,
        source: Source,
        root: int,
        workers: Workers = 0,
        timeout: float | None = None,
        restarts: int = 0,
        *,
        seeded: bool = False,
        part: range | None = None,
        generation: int = 0,
    ) -> None:
        self.source = source
        self.root = root
        self.indices = part or range(source.size)
        self.size = len(self.indices)
        self.supervisor = Supervisor(self.size, workers, timeout, restarts, self._set_up)
        self.lock = self.supervisor.lock
        self.journal = Journal()
        self._seeded = seeded
        self._generations = dict.fromkeys(self.supervisor.members, generation)
        self._all = np.arange(self.size)
        self._all.flags.writeable = False
        self._seats: list[Seat] = []

        self._interrupted = False
        self._needs_reset: Array | None = np.ones(self.size, bool)  # None when no env does
        # The steps in flight: a call and a part for each shard that they went to.
        self._calls: list[Call] = []
        self._parts: list[Part] = []
        self._sent: Array | None = None  # their rows, if they all come from one `send`
        self._rule = DISABLED
        self._before: Snapshot | None = None  # the envs in flight as they were, if anyone may ask
        self._routes: dict[tuple[Any, ...], _Route] = {}
        self._stopwatch: Stopwatch | None = None

        self.supervisor.start()
        if restarts:
            self.remember_envs_in_flight()
        elif self.supervisor.remote and timeout is None:
            self._stopwatch = Stopwatch(self._results)

    def begin(self) -> None:
        """Start one of the user's calls."""
        if self._interrupted:
            self._calls, self._parts = [], []
            self._needs_reset = np.ones(self.size, bool)
            self._interrupted = False
        self.supervisor.begin(bool(self._calls))

    def expire(self) -> None:
        """Abandon the steps in flight. From the next `begin` on, every env needs a reset."""
        self._interrupted = True

    def close(self) -> None:
        self.supervisor.close()

    # Stepping

    def send(
        self, inputs: list[Array], rule: Rule, rows: Array | None = None, raw_infos: bool = False
    ) -> None:
        """Start a step of the ascending, idle `rows`, or of all envs.

        `inputs` are the leaves of their actions, and for the rule PLANNED their next episodes.
        With `raw_infos`, `Step.infos.table().rows()` will be the envs' dicts as they were.
        """
        if self._stopwatch is not None:
            self._stopwatch.start()
        if self._before is not None:
            self._remember(self._before, ... if rows is None else rows)
        self._interrupted = True
        supervisor = self.supervisor
        signal = None
        if supervisor.remote:
            key = (rule, raw_infos, *map(_dtype_of, inputs))
            signal, shared = self._routes.get(key) or self._plan_route(key)
            for array, values in zip(shared, inputs):
                array[... if rows is None else rows] = values

        parts = self._whole if rows is None else self._split(rows)
        calls: list[Call] = []
        if rows is None and signal is not None:  # the usual case: one signal for all workers
            calls += supervisor.signal(supervisor.remote, signal)
            if supervisor.local is not None:
                calls.insert(0, self._call_step(parts[0], inputs, rule, raw_infos))
        else:
            for part in parts:
                member = part.seat.member
                if signal is not None and type(member) is RemoteMember:
                    calls += supervisor.signal([member], signal + self._encode_rows(part))
                else:
                    calls.append(self._call_step(part, inputs, rule, raw_infos))

        self._sent = None if self._calls else self._all if rows is None else rows
        self._calls += calls
        self._parts += parts
        self._rule = rule
        self._interrupted = False
        if self._stopwatch is not None:
            self._stopwatch.pause()

    def receive(self, min_rows: int | None = None) -> Step:
        """Wait for all steps in flight, or for those of `min_rows` envs, and take all that are done.

        Envs in the caller step in here.
        """
        if self._stopwatch is not None:
            self._stopwatch.start()
        self._interrupted = True
        calls, parts = self._calls, self._parts
        if min_rows is not None:
            calls, parts = self._wait_for(min_rows)
        if self.supervisor.local is None or type(calls[0]) is not LocalCall:
            global_rng.drop_cached_gaussian()
        answers = self.supervisor.gather(calls)

        rows = self._sent
        in_order = rows is not None
        if len(calls) == len(self._calls):
            self._calls, self._parts = [], []
        else:
            self._land(calls)
            rows = None
        if rows is None:
            rows = np.sort(np.concatenate([part.rows for part in parts]))
        whole = len(rows) == self.size
        step = read_step(self._results, rows, whole, self._rule, parts, answers, in_order)
        self._interrupted = False
        if self._stopwatch is not None and rows is self._all and not self._stopwatch.stop():
            self._stopwatch = None
        return step

    def _plan_route(self, key: tuple[Any, ...]) -> _Route:
        rule, raw_infos, *dtypes = key
        route = _Route(None, [])
        if self._inputs is not None and self.actions.numeric and ACTION_DTYPES.keys() >= {*dtypes}:
            names = tuple(ACTION_DTYPES[dtype] for dtype in dtypes)
            route = _Route(Signal(rule, raw_infos, names).encode(), self._inputs.arrays(names))
        self._routes[key] = route
        return route

    def _call_step(self, part: Part, inputs: list[Array], rule: Rule, raw_infos: bool) -> Call:
        """For a shard that does not read the shared inputs: it gets a copy of its own."""
        copies = []
        for array in inputs:
            copies.append(trees.snapshot(array[part.span]))
        args = rule, raw_infos, part.own_rows, copies
        return part.seat.member.call("step", args, self.actions.numeric)

    def _encode_rows(self, part: Part) -> bytes:
        if part.own_rows is None:
            return b""
        alone = all(other.seat is not part.seat for other in self._parts)
        return encode_rows(part.own_rows, alone)

    def _wait_for(self, min_rows: int) -> tuple[list[Call], list[Part]]:
        """The steps that are done, once they have `min_rows` rows between them."""
        supervisor, parts = self.supervisor, dict(zip(self._calls, self._parts))
        supervisor.gather([call for call in self._calls if type(call) is LocalCall])
        done = supervisor.poll(self._calls, block=False)
        while sum(len(parts[call].rows) for call in done) < min_rows:
            done = supervisor.poll(self._calls, block=True)
        return done, [parts[call] for call in done]

    def _land(self, calls: list[Call]) -> None:
        """Some of the steps in flight are over."""
        remaining = dict(zip(self._calls, self._parts))
        for call in calls:
            del remaining[call]
        self._calls, self._parts = list(remaining), list(remaining.values())
        self._sent = None

    def _split(self, rows: Array) -> list[Part]:
        """The parts of the ascending `rows`."""
        cuts = [*rows.searchsorted(self._starts).tolist(), len(rows)]
        parts = []
        for seat, start, stop in zip(self._seats, cuts, cuts[1:]):
            if start < stop:
                share, some = seat.member.share, rows[start:stop]
                own = None if stop - start == len(share) else some - share.start
                parts.append(Part(seat, slice(start, stop), some, own))
        return parts

    # The state of the envs

    def in_flight(self) -> Array:
        """The rows that have been sent a step and not received, ascending."""
        parts = [] if self._interrupted else self._parts
        return np.sort(np.concatenate([self._all[:0], *(part.rows for part in parts)]))

    def count_in_flight(self) -> int:
        if self._sent is not None and self._calls and not self._interrupted:
            return len(self._sent)
        return len(self.in_flight())

    def check_idle(self, rows: Sequence[int] | Array | None = None) -> None:
        """Raise if one of `rows`, or any env for None, is in flight."""
        if self._calls and not self._interrupted:
            busy = self.in_flight()
            busy = busy if rows is None else np.intersect1d(busy, rows)
            if len(busy):
                raise StateError(
                    f"A step is under way in {self._name(busy).lower()}. Call recv() or "
                    "step_wait(), or reset() all envs to drop it."
                )

    def check_ready(self, rule: Rule, rows: Array | None = None) -> None:
        """Raise unless `rows`, or all envs for None, can step."""
        if self._calls:
            self.check_idle(rows)
        due = self._needs_reset
        if rule is DISABLED:
            due = self._results.done() if due is None else due | self._results.done()
        if due is not None:
            waiting = due.nonzero()[0] if rows is None else rows[due[rows]]
            if len(waiting):
                raise StateError(
                    f"{self._name(waiting)} must be reset before the next step. Call reset()."
                )

    def _name(self, rows: Array) -> str:
        return "The envs" if len(rows) == self.size else f"Envs {rows.tolist()}"

    def _mark(self, rows: Sequence[int] | Array, needs_reset: bool) -> None:
        marks = self._needs_reset
        if marks is not None or needs_reset:
            marks = np.zeros(self.size, bool) if marks is None else marks
            marks[rows] = needs_reset
            self._needs_reset = marks if marks.any() else None

    def observe(self, rows: Array) -> list[Array]:
        """A copy of the observations of the idle `rows`."""
        return [array.take(rows, 0) for array in self._results.observations]

    def step_counts(self) -> Array:
        """What `snapshot().steps` gives."""
        return self.snapshot().steps if self._parts else self._results.steps.copy()

    def snapshot(self) -> Snapshot:
        """A copy of what the caller has last been told of every env."""
        results = self._results
        now = Snapshot(self.observe(self._all), results.done(), results.steps.copy())
        if self._before is not None:
            for part in self._parts:
                for array, old in zip(_arrays(now), _arrays(self._before)):
                    array[part.rows] = old[part.rows]
        return now

    def remember_envs_in_flight(self) -> None:
        """From now on, pay one more copy per step, so that `snapshot` is right for them too."""
        if self._before is None:
            self._before = self.snapshot()

    def _remember(self, before: Snapshot, rows: Any) -> None:
        results = self._results
        now = Snapshot(results.observations, results.done(), results.steps)
        for old, array in zip(_arrays(before), _arrays(now)):
            old[rows] = array[rows]

    # Other calls on envs

    def reset(self, rows: Array, seeds: list[Any], options: list[bytes | None]) -> Infos | None:
        """Reset the ascending, idle `rows` and return their infos."""
        if self.journal.doubtful:
            self._undo_failed_tasks(rows.tolist())
        self._interrupted = True
        parts = self._split(rows)
        calls = []
        for part in parts:
            args = _own_rows(part), seeds[part.span], options[part.span]
            calls.append(part.seat.member.call("reset", args, plain=True))
        pieces = []
        for part, (infos, carried) in zip(parts, self._gather(calls)):
            part.seat.results.accept(part.own_rows, carried)
            if infos is not None:
                pieces.append((part, infos))
        self._mark(rows, needs_reset=False)
        self._interrupted = False
        return join_infos(pieces, rows, rows, in_order=True) if pieces else None

    def edit(
        self, rows: list[int], name: str | None, values: list[bytes], reseed: bool = False
    ) -> None:
        """Set an attribute, or for `name=None` the task, of the ascending, idle `rows`."""
        self._interrupted = name is None or bool(self._calls)
        if name is None:
            self.journal.doubtful.update(rows)
        parts = self._split(np.array(rows, np.intp))
        calls = []
        for part in parts:
            edits = [(row, name, value) for row, value in zip(_own_rows(part), values[part.span])]
            calls.append(part.seat.member.call("edit", (edits, reseed), plain=True))
        swapped = self._gather(calls)
        self.journal.record(rows, name, values)
        if name is None:
            self.journal.doubtful.difference_update(rows)
        new_envs = [p.seat.member.share[row] for p, found in zip(parts, swapped) for row in found]
        if new_envs:
            self._mark(new_envs, needs_reset=True)
        self._interrupted = False

    def apply(self, rows: Sequence[int], doing: str, function: Any, *args: Any) -> list[Any]:
        """One of the user's calls: `function(env, *args)` for the ascending `rows`.

        Arguments and results are copies.
        """
        request = pickling.freeze((function, args), f"each argument for {doing}")
        with self.lock:
            self.begin()
            self.check_idle(rows)
            self._interrupted = bool(self._calls)
            calls = [
                part.seat.member.call("apply", (_own_rows(part), doing, request), plain=True)
                for part in self._split(np.array(rows, np.intp))
            ]
            found = [each for results in self._gather(calls) for each in results]
            self._interrupted = False
            return found

    def call(self, rows: Sequence[int], name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        return self.apply(rows, name, gym_compat.call, name, args, kwargs)

    def _gather(self, calls: list[Call]) -> list[Any]:
        global_rng.drop_cached_gaussian()
        return self.supervisor.gather(calls)

    def _undo_failed_tasks(self, rows: list[int]) -> None:
        doubtful = sorted(self.journal.doubtful.intersection(rows))
        tasks = [self.journal.recorded_task(row) for row in doubtful]
        if None in tasks:  # only new envs are without a task
            self.expire()
            self.begin()
            self.supervisor.rebuild()
        elif doubtful:
            self.edit(doubtful, None, list(filter(None, tasks)))

    # Setting shards up, at first and after a loss

    @property
    def local_shard(self) -> Shard:
        self.supervisor.check_open()
        assert self.supervisor.local is not None
        shard: Shard = self.supervisor.local.hosted
        return shard

    def _set_up(self, members: list[Member]) -> None:
        supervisor = self.supervisor
        if not supervisor.restarted:  # nobody will be told which episodes were lost
            self._needs_reset = np.ones(self.size, bool)
        indices = {m: self.indices[m.share.start : m.share.stop] for m in members}
        supervisor.gather(
            [
                m.create(Shard, (self.source, indices[m], self.root, self._generations[m]))
                for m in members
            ]
        )
        if not self._seats:
            found = supervisor.call_each("describe", dict.fromkeys(members, ()), start_up=True)
            self._lay_out(agree(found, (indices[member].start for member in members)))

        def prepare(method: str, args: Iterable[tuple[Any, ...]]) -> None:
            supervisor.call_each(method, dict(zip(members, args)), start_up=True)

        prepare("attach", map(self._attachment, members))
        prepare("edit", [(self.journal.replay(member.share),) for member in members])
        if self._before is not None and supervisor.restarts:
            last = self.snapshot()
            spans = [slice(member.share.start, member.share.stop) for member in members]
            prepare("take_over", [(trees.take(last, span),) for span in spans])
        for member in members:
            self._generations[member] += 1
            self.journal.doubtful.difference_update(member.share)

    def _lay_out(self, description: Description) -> None:
        self.description = description
        self.observations = Layout(description.observation_space, cast=not self.source.native)
        self.actions = Layout(description.action_space)
        Results.check_size(self.observations, self.size)
        members = self.supervisor.members
        layouts = self.observations, self.actions
        self._region = self.supervisor.share(Buffers.size(*layouts, self.size, len(members)))
        buffers = self._region and Buffers(*layouts, self.size, self._region.buffer)
        self._results = buffers.results if buffers else Results(self.observations, self.size)
        self._inputs: Inputs | None = buffers.inputs if buffers else None
        for shard, member in enumerate(members):
            shares_memory = buffers and type(member) is RemoteMember
            area = buffers.info_area(shard, member.share) if buffers and shares_memory else None
            self._seats.append(Seat(member, self._results.part(member.share), area))
        self._starts = np.array([member.share.start for member in members])
        self._whole = self._split(self._all)

    def _attachment(self, member: Member) -> tuple[Any, ...]:
        shard, generation = self.supervisor.members.index(member), self._generations[member]
        place: Results | Place = self._seats[shard].results
        if type(member) is RemoteMember:
            place = Place(self._region, self.size, shard, member.share)
        seeded = self._seeded or generation > 0
        key = seeding.branch(self.root, seeding.ENVS, generation) if seeded else None
        return place, self.observations, self.actions, key


def _own_rows(part: Part) -> list[int]:
    if part.own_rows is None:
        return list(range(len(part.rows)))
    rows: list[int] = part.own_rows.tolist()
    return rows


def _arrays(snapshot: Snapshot) -> list[Array]:
    return [*snapshot.observations, snapshot.done, snapshot.steps]
