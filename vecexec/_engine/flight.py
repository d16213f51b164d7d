"""One step on its way: how it reaches the shards, and how their answers become a `Step`."""

from __future__ import annotations

import copy
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from vecexec._data.infos import Infos
from vecexec._data.layout import Layout
from vecexec._engine.buffers import ACTION_DTYPES, Buffers, InfoTable
from vecexec._engine.messages import (
    EVENTFUL,
    INFOS,
    NEXT_STEP,
    RESET_INFOS,
    SAME_STEP,
    Answer,
    Report,
    Rule,
    Signal,
)
from vecexec._engine.seating import Part, join_infos
from vecexec._engine.step import Step
from vecexec._random import global_rng
from vecexec._util import trees
from vecexec._util.trees import Array
from vecexec._workers.member import LocalMember, RemoteCall
from vecexec._workers.supervisor import Supervisor

_copy = np.ndarray.copy


class Kind(NamedTuple):
    """What, besides its rows, decides how a step travels."""

    rule: Rule
    raw_infos: bool
    dtypes: tuple[np.dtype[Any], ...]  # of the inputs


class Flight:
    """A step of the ascending `rows`, with a part for each shard that has some of them.

    Code that runs once per step finds the caches cold, as the envs have run in between, and each
    line of it costs microseconds. So whatever does not depend on the actions' values is worked out
    here, once. A flight that is `reusable` serves the next step too, if that is of the same kind.

    Attributes:
        inputs: the arrays that the inputs go into, at the index `where`.
        local: runs the part in this process, if there is one, which is then the first.
        remote: a call for each of the other parts.
    """

    def __init__(self, buffers: Buffers, kind: Kind, rows: Array, parts: list[Part]) -> None:
        self.kind = kind
        self.rule = kind.rule
        self.rows = rows
        self.parts = parts
        self.whole = len(rows) == len(buffers.results.rewards)
        self.where: Any = ... if self.whole else rows
        self.inputs: list[Array] = []
        self.local: Callable[[], Answer] | None = None
        self.remote: dict[RemoteCall, None] = {}
        self.reusable = False
        self.repeatable = False  # it is of all envs, whose actions are one array
        self.reported = False  # some shard had more to say of its last step than a few bits
        self._buffers = buffers
        self._results = results = buffers.results
        self._outputs = (
            results.rewards,
            results.terminated,
            results.truncated,
            *results.observations,
        )
        self._take = operator.methodcaller("take", rows, 0)

    def route(self, inputs: list[Array], actions: Layout, shared: bool) -> None:
        """Decide how each shard gets its order. `shared`: whether workers see the buffers."""
        buffers, raw_infos, numeric = self._buffers, self.kind.raw_infos, actions.numeric
        dtypes = tuple(ACTION_DTYPES.get(array.dtype, "") for array in inputs)
        regular = numeric and all(dtypes)
        forms = buffers.infos.agreed.number, buffers.reset_infos.agreed.number
        self.inputs = buffers.inputs.arrays(dtypes) if regular else []
        self.reusable = regular
        self.repeatable = self.whole and actions.simple and not raw_infos
        for part in self.parts:
            member, signal = part.member, Signal(self.rule, raw_infos, forms, dtypes, part.own_rows)
            if regular and isinstance(member, LocalMember):
                self.local = member.hosted.prepare(signal)
            elif regular and shared and not isinstance(member, LocalMember):
                self.remote[member.signal(signal.encode())] = None
            else:  # it gets a copy of its inputs
                self.reusable = False
                copies = [trees.snapshot(array[part.span]) for array in inputs]
                args = self.rule, raw_infos, part.own_rows, copies
                if isinstance(member, LocalMember):
                    self.local = functools.partial(member.hosted.step, *args)
                else:
                    self.remote[member.request("step", args, plain=numeric)] = None

    def land(self, supervisor: Supervisor) -> Step:
        """Run the local part, and wait for the others."""
        if self.local is None:
            global_rng.drop_cached_gaussian()
            answers = supervisor.gather(self.remote)
        elif self.remote:
            answers = [self.local(), *supervisor.gather(self.remote)]
        else:
            answers = [self.local()]
        return self.read(answers)

    def with_local_done(self) -> Flight:
        """Run the local part now. Return a flight like this that will not run it again."""
        if self.local is None:
            return self
        answer, flight = self.local(), copy.copy(self)
        flight.local = lambda: answer
        flight.reusable = False
        return flight

    def of_parts(self, parts: list[Part]) -> Flight:
        """One like this, for parts that are under way already."""
        rows = np.sort(np.concatenate([part.rows for part in parts]))
        return Flight(self._buffers, self.kind, rows, parts)

    def read(self, answers: Sequence[Any]) -> Step:
        """Copy out what the shards have left. `answers` has one for each part."""
        step = Step()
        step.rows = rows = self.rows
        results = self._results
        some_bits, common_bits, reported = 0, INFOS, False
        for answer in answers:
            if type(answer) is Report:
                reported = True
                some_bits |= answer.bits
            else:
                some_bits |= answer[1]
                common_bits &= answer[1]
        self.reported = reported
        if reported:
            self._accept(answers)

        outputs = map(_copy, self._outputs) if self.whole else map(self._take, self._outputs)
        step.rewards, step.terminated, step.truncated, *step.observations = outputs
        if not some_bits and not reported:
            return step

        if some_bits & EVENTFUL:
            step.done = results.done.copy() if self.whole else results.done[rows]
            step.ended = step.reset = ended = step.done.nonzero()[0]
            step.finals = finals = []
            for array in results.finals:
                finals.append(array.take(ended if self.whole else rows[ended], 0))
            if self.rule is not SAME_STEP:
                step.reset = (results.steps[self.where] == 0).nonzero()[0]

        if common_bits and not reported and not (self.rule is NEXT_STEP and len(step.reset)):
            step.infos = self._buffers.infos.read(rows)  # the usual case, if there are infos
        elif reported or some_bits & INFOS:
            step.infos = self._step_infos(step, answers)
        if reported or some_bits & RESET_INFOS:
            step.reset_infos = self._reset_infos(step, answers)
        return step

    def _accept(self, answers: Sequence[Any]) -> None:
        for part, answer in zip(self.parts, answers):
            if type(answer) is Report and answer.carried:
                part.results.accept(part.own_rows, answer.carried)

    def _step_infos(self, step: Step, answers: Sequence[Any]) -> Infos | None:
        """This also finds the lost episodes."""
        lost = [
            part.member.share[row]
            for part, answer in zip(self.parts, answers)
            if type(answer) is Report
            for row in answer.lost
        ]
        moved = None
        if lost or (self.rule is NEXT_STEP and len(step.reset)):
            step.lost = step.rows.searchsorted(sorted(lost))
            moved = np.ones(len(self._results.rewards), bool)
            moved[lost] = False
            if self.rule is NEXT_STEP:
                moved[step.rows[step.reset]] = False
        return self._join(answers, INFOS, self._buffers.infos, moved, step.rows)

    def _reset_infos(self, step: Step, answers: Sequence[Any]) -> Infos | None:
        if not len(step.reset):
            return None
        rows = step.rows[step.reset]
        was_reset = np.zeros(len(self._results.rewards), bool)
        was_reset[rows] = True
        return self._join(answers, RESET_INFOS, self._buffers.reset_infos, was_reset, rows)

    def _join(
        self, answers: Sequence[Any], bit: int, table: InfoTable, called: Array | None, rows: Array
    ) -> Infos | None:
        """The infos of `rows`, of the kind that `bit` stands for.

        Each shard has them for its envs that the mask `called` selects, or for all with None.
        """
        pieces: list[tuple[Array, Infos]] = []
        for part, answer in zip(self.parts, answers):
            bits, infos = answer[1], None
            if type(answer) is Report:
                bits, infos = answer.bits, answer.infos if bit == INFOS else answer.reset_infos
            if bits & bit or infos is not None:
                some = part.rows if called is None else part.rows[called[part.rows]]
                pieces.append((some, table.read(some) if infos is None else infos))
        return join_infos(pieces, rows) if pieces else None


def land_some(
    flights: list[Flight], supervisor: Supervisor, min_rows: int | None
) -> tuple[Flight, list[Answer], list[Flight]]:
    """Run the local parts, and wait until `min_rows` envs are done, or all for None.

    Return the parts that are done as one flight, its answers, and what is still in flight.
    """
    global_rng.drop_cached_gaussian()
    landed = [(flight.parts[0], flight.local()) for flight in flights if flight.local]
    remote: dict[Any, Part] = {}
    for flight in flights:
        remote_parts = flight.parts[1:] if flight.local else flight.parts
        remote.update(zip(flight.remote, remote_parts))
    done = sorted(remote, key=lambda call: remote[call].rows[0])
    if min_rows is not None:
        missing = min_rows - sum(len(part.rows) for part, _ in landed)
        done = supervisor.poll(remote, block=False)
        while sum(len(remote[call].rows) for call in done) < missing:
            done = supervisor.poll(remote, block=True)
    answers = supervisor.gather(done)
    landed += [(remote.pop(call), answer) for call, answer in zip(done, answers)]
    landed.sort(key=lambda pair: pair[0].rows[0])

    remaining = [flights[0].of_parts(list(remote.values()))] if remote else []
    for flight in remaining:
        flight.remote = dict.fromkeys(remote)
    arrived = flights[0].of_parts([part for part, _ in landed])
    return arrived, [answer for _, answer in landed], remaining
