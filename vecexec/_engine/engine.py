"""All shards as one batch of envs: splitting calls, joining results, restoring lost shards."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np

from vecexec._data.infos import Infos
from vecexec._data.layout import Layout
from vecexec._data.records import Records
from vecexec._engine import gym_compat, hooks
from vecexec._engine.envs import agree
from vecexec._engine.flight import Flight, Kind, land_some
from vecexec._engine.journal import Journal, Setting
from vecexec._engine.messages import DISABLED, Description, Rule, Start
from vecexec._engine.roster import Roster
from vecexec._engine.seating import Part, Seating, join_infos
from vecexec._engine.shard import Shard
from vecexec._engine.source import Source
from vecexec._engine.spaces import Spaces
from vecexec._engine.step import Step
from vecexec._engine.upkeep import Upkeep
from vecexec._random import global_rng, seeding
from vecexec._util import pickling, trees
from vecexec._util.trees import Array
from vecexec._workers.limits import NO_LIMITS, Limits
from vecexec._workers.member import Call, Member
from vecexec._workers.pool import Workers
from vecexec._workers.supervisor import Supervisor
from vecexec.errors import StateError

_dtype_of = operator.attrgetter("dtype")


class Resetting(NamedTuple):
    """A reset that has been started."""

    rows: Array
    parts: list[Part]
    calls: list[Call]


class Engine:
    """The source's envs, or only those in `part`. Rows count from the first of them.

    With `seeded`, each env's first reset is seeded from `root`. A face has `serving()` around
    each of the user's calls, and starts each with `begin`.
    """

    description: Description
    observations: Layout
    actions: Layout

    def __init__(
        self,
        source: Source,
        root: int,
        workers: Workers = 0,
        limits: Limits = NO_LIMITS,
        *,
        seeded: bool = False,
        part: range | None = None,
        generation: int = 0,
    ) -> None:
        self.source = source
        self.root = root
        self.indices = part or range(source.size)
        self.size = len(self.indices)
        self.supervisor = Supervisor(self.size, workers, limits, self._set_up)
        self.serving = self.supervisor.serving
        self.spaces: dict[int, Spaces] = {}  # where tasks have changed them. Replaced, not edited.
        self.journal = Journal()
        self.upkeep = Upkeep(source, self.supervisor)
        self.roster = Roster(self.size)
        self.resetting: Resetting | None = None  # one that the user will come back for
        self._seeded = seeded
        self._generations = dict.fromkeys(self.supervisor.members, generation)
        self._spare: Flight | None = None  # the last one received, if it can be used again
        self._steady: Flight | None = None  # the same, if `step_again` may use it
        held = "_seating", "_spare", "_steady", "roster", "journal", "upkeep"
        self.supervisor.drop_at_close(self, *held, "resetting")

        self.supervisor.start()
        if limits.restarts:
            self.remember_envs_in_flight()

    def begin(self) -> None:
        """Start one of the user's calls."""
        self._steady = None
        if self.roster.interrupted:
            if self.resetting is not None:
                raise StateError("A reset is under way. Call reset_wait(), or reset() to drop it.")
            self._spare = None
            self.roster.recover()
        self.supervisor.begin(keep_calls=bool(self.roster.flights))

    def expire(self) -> None:
        """Abandon the steps in flight. From the next `begin` on, every env needs a reset."""
        self._steady = self.resetting = None
        self.roster.interrupted = True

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
        if self.supervisor.closed:  # by another thread, which waits for this call to end
            self.supervisor.check_open()
        seating, flight = self._seating, self._spare
        rows = seating.all_rows if rows is None else rows
        kind = Kind._make((rule, raw_infos, tuple(map(_dtype_of, inputs))))
        if flight is None or flight.rows is not rows or flight.kind != kind:
            flight = Flight(seating.buffers, kind, rows, seating.split(rows))
            flight.route(inputs, self.actions, seating.shared)
        for array, values in zip(flight.inputs, inputs):
            array[flight.where] = values
        if self.roster.before is not None:
            self.roster.remember(flight.where)
        self._steady = None
        self.roster.interrupted = True
        if flight.remote:
            self.supervisor.send(flight.remote)
            self.supervisor.flush()
        self.roster.flights.append(flight)
        self.roster.interrupted = False

    def receive(self, min_rows: int | None = None, oldest: bool = False) -> Step:
        """Wait for all steps in flight, or until `min_rows` envs are done, and take all that are.

        With `oldest`, wait for the envs of the first `send` alone.
        Envs in the caller step in here.
        """
        self.roster.interrupted = True
        if oldest or (min_rows is None and len(self.roster.flights) == 1):
            flight = self.roster.flights[0]
            step = flight.land(self.supervisor)
            del self.roster.flights[0]
        else:
            flight, answers, self.roster.flights = land_some(
                self.roster.flights, self.supervisor, min_rows
            )
            step = flight.read(answers)
        self._take_stock(flight, step)
        self.roster.interrupted = False
        return step

    def has_landed(self, seconds: float) -> bool:
        """Step the envs in the caller, and then wait at most so long for the others in flight."""
        self.roster.interrupted = True
        self.roster.flights = flights = [flight.with_local_done() for flight in self.roster.flights]
        calls = [call for flight in flights for call in flight.remote]
        are_answered = self.supervisor.wait(calls, seconds)
        self.roster.interrupted = False
        return are_answered

    def step_again(self, actions: Any) -> Step | None:
        """`begin`, `check_ready`, `send` and `receive`, for a step of all envs just like the last.

        That is so if nothing has happened since that one, and the actions are an array of the same
        shape and dtype. There is then nothing to check or to work out. Otherwise this does nothing.
        """
        flight = self._steady
        if flight is None or type(actions) is not np.ndarray or self.supervisor.closed:
            return None
        array = flight.inputs[0]
        if actions.shape != array.shape or actions.dtype != array.dtype:
            return None
        self._steady = None
        self.roster.interrupted = True
        array[...] = actions
        if flight.remote:
            self.supervisor.send(flight.remote)
        step = flight.land(self.supervisor)
        if flight.reported or flight.rule is DISABLED:
            self._take_stock(flight, step)
        else:
            self._steady = flight
        self.roster.interrupted = False
        return step

    def _take_stock(self, flight: Flight, step: Step) -> None:
        """Agree on the forms that a step has brought, and keep its flight if it can serve again."""
        self._spare = flight if flight.reusable else None
        if flight.reported:
            buffers = self._seating.buffers
            for table, infos in (
                (buffers.infos, step.infos),
                (buffers.reset_infos, step.reset_infos),
            ):
                unused = table.agreed.form is None or not self.roster.flights
                if unused and type(infos) is Records and table.agree(infos.form):
                    self._spare = None
        waits_for_reset = flight.rule is DISABLED and step.done is not None
        if flight.repeatable and self.roster.before is None and not waits_for_reset:
            self._steady = self._spare

    def observe(self, rows: Array) -> list[Array]:
        """A copy of the observations of the idle `rows`."""
        return [array.take(rows, 0) for array in self.roster.results.observations]

    def remember_envs_in_flight(self) -> None:
        """From now on, pay one more copy per step, so that `roster.snapshot` is right for them."""
        if self.roster.before is None:
            self._steady = None
            self.roster.before = self.roster.snapshot()

    # Other calls on envs

    def reset(self, rows: Array, seeds: list[Any], options: list[bytes | None]) -> Infos | None:
        """Reset the ascending, idle `rows` and return their infos."""
        return self.finish_reset(self.start_reset(rows, seeds, options))

    def start_reset(self, rows: Array, seeds: list[Any], options: list[bytes | None]) -> Resetting:
        if self.journal.doubtful:
            self._undo_failed_tasks(rows.tolist())
        self.roster.interrupted = True
        parts = self._seating.split(rows)
        calls = []
        for part in parts:
            args = part.own_list(), seeds[part.span], options[part.span]
            calls.append(part.member.call("reset", args, plain=True))
        return Resetting(rows, parts, calls)

    def finish_reset(self, resetting: Resetting) -> Infos | None:
        rows, parts, calls = resetting
        pieces = []
        for part, (infos, carried, spaces) in zip(parts, self._gather(calls)):
            self._note_spaces(part.member, spaces)
            part.results.accept(part.own_rows, carried)
            if infos is not None:
                pieces.append((part.rows, infos))
        self.roster.mark(rows, needs_reset=False)
        self.roster.interrupted = False
        return join_infos(pieces, rows) if pieces else None

    def send_along(self, *, tasks: Any = None, argument: Any = None) -> None:
        """Bring the workers up to date for envs and `tasks`, or else for an `argument` alone."""
        if not self.supervisor.remote:
            return
        if argument is None:
            self.upkeep.look(tasks)
        elif not self.upkeep.look_at_argument(argument):
            return
        self.roster.interrupted = bool(self.roster.flights)
        self.upkeep.deliver(self.upkeep.latest)
        self.roster.interrupted = False

    def edit(
        self,
        rows: list[int],
        name: str | None,
        values: list[bytes],
        starts: Sequence[Start] | None = None,
    ) -> None:
        """Set an attribute, or for `name=None` the task, of the ascending, idle `rows`."""
        roster, journal = self.roster, self.journal
        starts = starts or [None] * len(rows)
        roster.interrupted = name is None or bool(roster.flights)
        if name is None:
            journal.doubtful.update(rows)
        parts = self._seating.split(rows)
        calls = []
        for part in parts:
            edits = zip(part.own_list(), repeat(name), values[part.span], starts[part.span])
            calls.append(part.member.call("edit", (list(edits),), plain=True))
        swapped: list[int] = []
        drawn_from: dict[int, Start] = {}
        for part, edited in zip(parts, self._gather(calls)):
            self._note_spaces(part.member, edited.spaces)
            swapped += [part.member.share[row] for row in edited.swapped]
            drawn_from |= {part.member.share[row]: start for row, start in edited.starts.items()}
        for row, value, start in zip(rows, values, starts):
            journal.record(
                row, name, Setting(value, drawn_from.get(row, start), self.upkeep.latest)
            )
        if name is None:
            journal.doubtful.difference_update(rows)
            journal.outdated.difference_update(rows)
        if swapped:
            roster.mark(swapped, needs_reset=True)
        roster.interrupted = False

    def apply(self, rows: Sequence[int], doing: str, function: Any, *args: Any) -> list[Any]:
        """One of the user's calls: `function(env, *args)` for the ascending `rows`.

        Arguments and results are copies.
        """
        request = pickling.freeze((function, args), f"each argument for {doing}")
        with self.serving():
            self.begin()
            self.roster.check_idle(rows)
            self.send_along(argument=args)
            self.roster.interrupted = bool(self.roster.flights)
            calls = [
                part.member.call("apply", (part.own_list(), doing, request), plain=True)
                for part in self._seating.split(rows)
            ]
            found = [each for results in self._gather(calls) for each in results]
            self.roster.interrupted = False
            return found

    def call(self, rows: Sequence[int], name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        return self.apply(rows, name, gym_compat.call, name, args, kwargs)

    def sample_tasks(self, *args: Any) -> Any:
        return self.apply([0], "sample_tasks", hooks.sample_tasks, *args)[0]

    def _note_spaces(self, member: Member, spaces: dict[int, Spaces]) -> None:
        if spaces:
            self.spaces = self.spaces | {member.share[row]: each for row, each in spaces.items()}

    def spaces_of(self, row: int) -> Spaces:
        return self.spaces.get(row) or Spaces(*self.description[:2])

    def _gather(self, calls: list[Call]) -> list[Any]:
        global_rng.drop_cached_gaussian()
        return self.supervisor.gather(calls)

    def _undo_failed_tasks(self, rows: list[int]) -> None:
        doubtful = sorted(self.journal.doubtful.intersection(rows))
        tasks = list(filter(None, map(self.journal.recorded_task, doubtful)))
        if len(tasks) < len(doubtful):  # only new envs are without a task
            self.expire()
            self.begin()
            self.supervisor.rebuild()
        elif doubtful:
            self.edit(doubtful, None, [t.value for t in tasks], [t.start for t in tasks])

    # Setting shards up, at first and after a loss

    @property
    def local_shard(self) -> Shard:
        self.supervisor.check_open()
        assert self.supervisor.local is not None
        shard: Shard = self.supervisor.local.hosted
        return shard

    def _set_up(self, members: list[Member]) -> None:
        supervisor = self.supervisor
        self._spare = None
        if not supervisor.restarted:  # nobody will be told which episodes were lost
            self.roster.mark(slice(None), needs_reset=True)
        self.upkeep.prepare(members)
        indices = {m: self.indices[m.share.start : m.share.stop] for m in members}
        supervisor.gather(
            [
                m.create(Shard, (self.source, indices[m], self.root, self._generations[m]))
                for m in members
            ]
        )
        if not hasattr(self, "description"):
            found = supervisor.call_each("describe", dict.fromkeys(members, ()), start_up=True)
            self._lay_out(agree(found, (indices[member].start for member in members)))

        def prepare(method: str, args: Iterable[tuple[Any, ...]]) -> None:
            supervisor.call_each(method, dict(zip(members, args)), start_up=True)

        prepare("attach", map(self._attachment, members))
        for member in members:
            self.spaces = {row: s for row, s in self.spaces.items() if row not in member.share}
            for briefing, edits in self.journal.replay(member.share):
                self.upkeep.deliver(briefing, [member])
                (edited,) = supervisor.call_each("edit", {member: (edits,)}, start_up=True)
                self._note_spaces(member, edited.spaces)
        self.upkeep.catch_up(members)
        if self.roster.before is not None and supervisor.limits.restarts:
            last = self.roster.snapshot()
            spans = [slice(member.share.start, member.share.stop) for member in members]
            prepare("take_over", [(trees.take(last, span),) for span in spans])
        for member in members:
            self._generations[member] += 1
            self.journal.doubtful.difference_update(member.share)

    def _lay_out(self, description: Description) -> None:
        self.description = description
        self.observations = Layout(description.observation_space, cast=not self.source.native)
        self.actions = Layout(description.action_space)
        self._seating = Seating(self.supervisor, self.observations, self.actions)
        self.roster.results = self._seating.buffers.results

    def _attachment(self, member: Member) -> tuple[Any, ...]:
        generation = self._generations[member]
        seeded = self._seeded or generation > 0
        key = seeding.branch(self.root, seeding.ENVS, generation) if seeded else None
        return self._seating.place(member), self.observations, self.actions, key
