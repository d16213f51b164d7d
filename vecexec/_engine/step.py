"""One step: how it is split among the shards, and how their answers become a `Step`."""

from __future__ import annotations

import copy
import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from vecexec._data.flat_space import FlatSpace
from vecexec._data.infos import Infos, arrange, concatenate
from vecexec._data.records import Records
from vecexec._engine.buffers import ACTION_DTYPES, Buffers, InfoTable, Results
from vecexec._engine.messages import (
    EVENTFUL,
    INFOS,
    NEXT_STEP,
    RESET_INFOS,
    SAME_STEP,
    Answer,
    Autoreset,
    StepCommand,
    StepReply,
)
from vecexec._util import trees
from vecexec._util.trees import Array
from vecexec._workers.handles import Handle, LocalHandle, RemoteCall
from vecexec._workers.supervisor import Supervisor
from vecexec.errors import EnvError

_NOWHERE = np.empty(0, np.intp)
_NOWHERE.flags.writeable = False


class Step:
    """The results of one step of n envs. It shares no memory with the engine.

    `ended`, `reset` and `lost` are ascending positions in `rows`. For a step of all envs, those
    are the rows themselves.

    Attributes:
        rows: (n,) the envs, ascending. Do not change this array.
        observations: (n, ...) for each leaf of the space. For an env that was reset, this is the
            first observation of its new episode.
        rewards, terminated, truncated: (n,)
        infos: the infos of the n steps, or None if there were none.
        done: (n,) terminated or truncated. None if no episode ended or began.
        ended: where an episode ended.
        finals: (len(ended), ...) for each leaf: the last observations of those episodes.
        reset: where the shard has reset the env.
        reset_infos: the infos of those resets, or None.
        lost: where the episode was lost with a worker, or has failed. It counts as truncated.
        failures: by row, the errors of the envs that failed under `on_error="skip"`.
        trial_infos: (n,) arrays that an executor with trials adds to the infos.
    """

    rows: Array
    observations: list[Array]
    rewards: Array
    terminated: Array
    truncated: Array
    infos: Infos | None = None
    done: Array | None = None
    ended: Array = _NOWHERE
    finals: Sequence[Array] = ()
    reset: Array = _NOWHERE
    reset_infos: Infos | None = None
    lost: Array = _NOWHERE
    failures: Mapping[int, EnvError] = {}
    trial_infos: dict[str, Array] | None = None


class Part(NamedTuple):
    """One shard's part of a call on some rows."""

    handle: Handle
    results: Results  # for all of the shard's envs
    span: slice  # where this part lies among the call's rows
    rows: Array  # the rows in `span`, as the engine numbers them
    own_rows: Array | None  # the same rows as the shard numbers them, or None for all of its rows

    def own_list(self) -> list[int]:
        rows: list[int] = (self.rows - self.handle.share.start).tolist()
        return rows


class Partition:
    """Knows which shard has which envs, and holds the buffers of all of them."""

    def __init__(self, supervisor: Supervisor, observations: FlatSpace, actions: FlatSpace) -> None:
        self._handles = supervisor.handles
        size = self._handles[-1].share.stop
        Results.check_size(observations, size)
        self._region = supervisor.share(Buffers.size(observations, actions, size))
        self._actions = actions
        self._buffers = Buffers(observations, actions, size, self._region)
        self.results = self._buffers.results
        self.all_rows = np.arange(size, dtype=np.intp)
        self.all_rows.flags.writeable = False
        self._starts = np.array([handle.share.start for handle in self._handles])
        self._results = [self.results.part(handle.share) for handle in self._handles]

    def place_of(self, handle: Handle) -> tuple[Any, int, range]:
        """Return the first three arguments of `Shard.attach` for this shard."""
        memory = self._buffers if isinstance(handle, LocalHandle) else self._region
        if memory is None:
            return None, len(handle.share), range(len(handle.share))
        return memory, len(self.all_rows), handle.share

    def split(self, rows: Sequence[int] | Array) -> list[Part]:
        """Split the ascending `rows` into one part for each shard that has some of them."""
        rows = np.asarray(rows, np.intp)
        cuts = [*rows.searchsorted(self._starts).tolist(), len(rows)]
        parts = []
        for handle, results, start, stop in zip(self._handles, self._results, cuts, cuts[1:]):
            if start < stop:
                some = rows[start:stop]
                own = None if stop - start == len(handle.share) else some - handle.share.start
                parts.append(Part(handle, results, slice(start, stop), some, own))
        return parts

    def plan_step(self, kind: StepKind, rows: Array, inputs: list[Array]) -> PendingStep:
        pending = PendingStep(self._buffers, kind, rows, self.split(rows))
        pending.route(inputs, self._actions, shared=self._region is not None)
        return pending

    def learn_schemas(self, step: Step, is_idle: bool) -> bool:
        """Share the schemas of the step's infos with the shards. Return whether any was new."""
        pairs = (self._buffers.infos, step.infos), (self._buffers.reset_infos, step.reset_infos)
        is_new = False
        for table, infos in pairs:
            if type(infos) is Records and (is_idle or table.shared.schema is None):
                is_new |= table.share(infos.schema)
        return is_new


def join_infos(pieces: Sequence[tuple[Array, Infos]], rows: Array) -> Infos:
    """Return the infos of the ascending `rows`, given pairs of (some rows, their infos)."""
    if len(pieces) == 1 and pieces[0][1].size == len(rows):
        return pieces[0][1]
    covered = np.concatenate([some for some, _ in pieces])
    if covered.tobytes() == rows.tobytes():
        return concatenate([infos for _, infos in pieces])
    return arrange(pieces, rows)


class StepKind(NamedTuple):
    """Everything besides its rows that decides how a step is sent to the shards."""

    autoreset: Autoreset
    raw_infos: bool
    dtypes: tuple[np.dtype[Any], ...]  # of the inputs


class PendingStep:
    """The plan for a step of the ascending `rows`, with a part for each shard that has some.

    Code that runs once per step finds the processor's caches cold, because the envs ran in between.
    Each line of it then costs microseconds. So whatever does not depend on the actions' values is
    worked out here, once. A plan that is `reusable` also serves the next step of the same kind.

    Attributes:
        inputs: the arrays that the inputs go into, at the index `where`.
        local: a function that runs the part in this process, if any. That part is `parts[0]`.
        remote: a call for each of the other parts.
    """

    def __init__(self, buffers: Buffers, kind: StepKind, rows: Array, parts: list[Part]) -> None:
        self.kind = kind
        self.autoreset = kind.autoreset
        self.rows = rows
        self.parts = parts
        self.whole = len(rows) == len(buffers.results.rewards)
        self.where = ... if self.whole else trees.index_of(rows)
        self.inputs: list[Array] = []
        self.local: Callable[[], Answer] | None = None
        self.remote: dict[RemoteCall, None] = {}
        self.reusable = False
        self.shape: tuple[int, ...] = ()  # the actions' shape, if `step_again` can take them
        self.reported = False  # whether some shard answered the last step with a `StepReply`
        self._buffers = buffers
        self._results = results = buffers.results
        self._outputs = [results.rewards, results.terminated, results.truncated]
        self._outputs += results.observations
        self._take: Callable[[Array], Array] = operator.methodcaller("take", rows, 0)
        if self.where is not rows:
            self._outputs, self._take = [a[self.where] for a in self._outputs], np.ndarray.copy

    def route(self, inputs: list[Array], actions: FlatSpace, shared: bool) -> None:
        """Decide how each shard gets its order. `shared` says whether workers see the buffers."""
        buffers, raw_infos, numeric = self._buffers, self.kind.raw_infos, actions.numeric
        dtypes = tuple(ACTION_DTYPES.get(array.dtype, "") for array in inputs)
        regular = numeric and all(dtypes)
        schemas = buffers.infos.shared.number, buffers.reset_infos.shared.number
        self.inputs = buffers.inputs.arrays(dtypes) if regular else []
        self.reusable = regular
        if actions.simple and not raw_infos:
            self.shape = inputs[0].shape
        for part in self.parts:
            handle = part.handle
            command = StepCommand(self.autoreset, raw_infos, schemas, dtypes, part.own_rows)
            if regular and isinstance(handle, LocalHandle):
                self.local = functools.partial(handle.around, handle.target.prepare(command))
            elif regular and shared and not isinstance(handle, LocalHandle):
                self.remote[handle.command(command.encode())] = None
            else:  # this shard cannot use the buffers, so it gets a copy of its inputs
                self.reusable = False
                copies = [trees.snapshot(array[part.span]) for array in inputs]
                args = self.autoreset, raw_infos, part.own_rows, copies
                if isinstance(handle, LocalHandle):
                    self.local = functools.partial(handle.around, handle.target.step, *args)
                else:
                    self.remote[handle.request("step", args, plain=numeric)] = None

    def wait(self, supervisor: Supervisor) -> Step:
        """Run the local part, and wait for the others."""
        answers = [] if self.local is None else [self.local()]
        if self.remote:
            answers += supervisor.gather(self.remote)
        return self.read(answers)

    def with_local_done(self) -> PendingStep:
        """Run the local part now. Return a step like this that will not run it again."""
        if self.local is None:
            return self
        answer, pending = self.local(), copy.copy(self)
        pending.local = lambda: answer
        pending.reusable = False
        return pending

    def of_parts(self, parts: list[Part]) -> PendingStep:
        """Return a step of the same kind for `parts`, which are already under way."""
        rows = np.sort(np.concatenate([part.rows for part in parts]))
        return PendingStep(self._buffers, self.kind, rows, parts)

    def read(self, answers: Sequence[Any]) -> Step:
        """Copy the shards' results out of the buffers. `answers` has one answer for each part."""
        step = Step()
        step.rows = rows = self.rows
        results = self._results
        some_bits, common_bits, reported = 0, INFOS, False
        lacks_reset_infos = False  # whether some shard may have reset envs without writing infos
        for answer in answers:
            if type(answer) is StepReply:
                reported = True
                some_bits |= answer.bits
            else:
                some_bits |= answer[1]
                common_bits &= answer[1]
                lacks_reset_infos |= answer[1] & (EVENTFUL | RESET_INFOS) == EVENTFUL
        self.reported = reported
        if reported:
            self._accept(answers)

        outputs = map(self._take, self._outputs)
        step.rewards, step.terminated, step.truncated, *step.observations = outputs
        if not some_bits and not reported:
            return step

        if some_bits & EVENTFUL:
            step.done = results.done.copy() if self.whole else results.done[rows]
            step.ended = step.reset = ended = step.done.nonzero()[0]
            step.finals = finals = []
            for array in results.finals:
                finals.append(array.take(ended if self.whole else rows[ended], 0))
            if self.autoreset is not SAME_STEP:
                step.reset = (results.steps[self.where] == 0).nonzero()[0]

        if common_bits and not reported and not (self.autoreset is NEXT_STEP and len(step.reset)):
            step.infos = self._buffers.infos.read(rows)  # the usual case, if there are infos
        elif reported or some_bits & INFOS:
            step.infos = self._step_infos(step, answers)
        if some_bits & RESET_INFOS and not reported and not lacks_reset_infos:
            reset = step.reset if self.whole else rows[step.reset]
            step.reset_infos = self._buffers.reset_infos.read(reset)
        elif reported or some_bits & RESET_INFOS:
            step.reset_infos = self._reset_infos(step, answers)
        if reported:
            self._note_failures(step, answers)
        return step

    def _accept(self, answers: Sequence[Any]) -> None:
        for part, answer in zip(self.parts, answers):
            if type(answer) is StepReply and answer.carried:
                part.results.accept(part.own_rows, answer.carried)

    def _note_failures(self, step: Step, answers: Sequence[Any]) -> None:
        step.failures = {
            part.handle.share[row]: error
            for part, answer in zip(self.parts, answers)
            if type(answer) is StepReply
            for row, error in answer.failures.items()
        }
        if step.failures:
            step.lost = np.union1d(step.lost, step.rows.searchsorted(list(step.failures)))

    def _step_infos(self, step: Step, answers: Sequence[Any]) -> Infos | None:
        """Return the infos of the envs that moved. This also sets `step.lost`."""
        lost = [
            part.handle.share[row]
            for part, answer in zip(self.parts, answers)
            if type(answer) is StepReply
            for row in answer.lost
        ]
        moved = None
        if lost or (self.autoreset is NEXT_STEP and len(step.reset)):
            step.lost = step.rows.searchsorted(sorted(lost))
            moved = np.ones(len(self._results.rewards), bool)
            moved[lost] = False
            if self.autoreset is NEXT_STEP:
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
        """Gather the step infos or the reset infos of `rows`, as `bit` says.

        Each shard has infos for those of its envs that the mask `called` selects. None means all.
        """
        pieces: list[tuple[Array, Infos]] = []
        for part, answer in zip(self.parts, answers):
            bits, infos = answer[1], None
            if type(answer) is StepReply:
                bits, infos = answer.bits, answer.infos if bit == INFOS else answer.reset_infos
            if bits & bit or infos is not None:
                some = part.rows if called is None else part.rows[called[part.rows]]
                pieces.append((some, table.read(some) if infos is None else infos))
        return join_infos(pieces, rows) if pieces else None


def wait_for_some(
    steps: list[PendingStep], supervisor: Supervisor, min_rows: int | None
) -> tuple[PendingStep, list[Answer], list[PendingStep]]:
    """Run the local parts, and wait until `min_rows` envs are done. None means all.

    Return the parts that are done as one step, its answers, and what is still pending.
    """
    finished = [(pending.parts[0], pending.local()) for pending in steps if pending.local]
    remote: dict[Any, Part] = {}
    for pending in steps:
        remote_parts = pending.parts[1:] if pending.local else pending.parts
        remote.update(zip(pending.remote, remote_parts))
    done = sorted(remote, key=lambda call: remote[call].rows[0])
    if min_rows is not None:
        missing = min_rows - sum(len(part.rows) for part, _ in finished)
        done = supervisor.poll(remote, block=False)
        while sum(len(remote[call].rows) for call in done) < missing:
            done = supervisor.poll(remote, block=True)
    answers = supervisor.gather(done)
    finished += [(remote.pop(call), answer) for call, answer in zip(done, answers)]
    finished.sort(key=lambda pair: pair[0].rows[0])

    remaining = []
    if remote:
        remaining.append(steps[0].of_parts(list(remote.values())))
        remaining[0].remote = dict.fromkeys(remote)
    arrived = steps[0].of_parts([part for part, _ in finished])
    return arrived, [answer for _, answer in finished], remaining
