"""All shards as one batch of envs: splitting calls, joining results, restoring lost shards."""

from __future__ import annotations

import contextlib
import itertools
import operator
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from vecexec._data.flat_space import FlatSpace
from vecexec._data.infos import Infos
from vecexec._engine import gym_compat, hooks
from vecexec._engine.envs import agree
from vecexec._engine.factory import EnvFactory
from vecexec._engine.messages import (
    DISABLED,
    PLANNED,
    Autoreset,
    Description,
    Edit,
    Frozen,
    LastSeen,
    Replay,
)
from vecexec._engine.settings import Settings
from vecexec._engine.shard import Shard
from vecexec._engine.spaces import Spaces
from vecexec._engine.step import (
    Part,
    Partition,
    PendingStep,
    Step,
    StepKind,
    join_infos,
    wait_for_some,
)
from vecexec._random import seeding
from vecexec._sync.sync import CallerState, supervise
from vecexec._util import pickling, trees
from vecexec._util.trees import Array
from vecexec._workers.handles import Call, Handle
from vecexec.errors import NotReady, StateError, VecExecError

_dtype_of = operator.attrgetter("dtype")


class _PendingReset(NamedTuple):
    rows: Array
    parts: list[Part]
    calls: list[Call]


class Engine:
    """The factory's envs, or only those in `part`. An env's *row* counts from the first of them.

    Each env is in one of three states:

        needs a reset --reset--> idle --send--> stepping --receive--> idle

    Each of the user's calls runs inside `serving()`, and starts with `begin`. With `seeded`, each
    env's first reset is seeded from the settings. `generation` counts the engines before this one
    that had these envs.
    """

    description: Description
    observations: FlatSpace
    actions: FlatSpace
    all_rows: Array
    _spaces_as_built: Spaces

    def __init__(
        self,
        factory: EnvFactory,
        settings: Settings,
        *,
        seeded: bool = False,
        part: range | None = None,
        generation: int = 0,
    ) -> None:
        self.factory = factory
        self.root = settings.root
        self.indices = part or range(factory.size)
        self.size = len(self.indices)
        self.supervisor, self.sync = supervise(
            factory.watch, self.size, settings.workers, settings.limits, self._set_up
        )
        self.serving = self.supervisor.serving
        self.spaces: dict[int, Spaces] = {}  # where tasks have changed them. Replaced, not edited.
        self.journal = Journal()
        self.shares = [handle.share for handle in self.supervisor.handles]
        self._replay_of: weakref.WeakMethod[Callable[[range], Replay | None]] | None = None
        self._seeded = seeded
        self._generations = dict.fromkeys(self.supervisor.handles, generation)
        self._needs_reset: Array | None = np.ones(self.size, bool)  # None when no env does
        self._is_interrupted = False  # see `_moving_envs`
        self._pending: list[PendingStep] = []  # sent and not received, oldest first
        self._pending_reset: _PendingReset | None = None
        self._before_step: LastSeen | None = None  # the stepping envs, if anyone may ask
        self._spare: PendingStep | None = None  # the last step received, if it can be used again
        self._steady: PendingStep | None = None  # the same, if `step_again` may use it

        self.supervisor.on_close(self._release)
        self.supervisor.start()
        if settings.restarts:
            self.remember_stepping_envs()

    def close(self) -> VecExecError | None:
        return self.supervisor.close()

    def _release(self) -> None:
        """Let go of the shared memory, and of the user's objects."""
        self._pending, self.journal = [], Journal()
        self._spare = self._steady = self._pending_reset = self._before_step = None
        vars(self).pop("_partition", None)

    # The states of the envs

    def begin(self) -> None:
        """Start one of the user's calls."""
        self._steady = None
        if self._is_interrupted:
            self._pending, self._pending_reset, self._spare = [], None, None
            self._mark(slice(None), needs_reset=True)
            self._is_interrupted = False
        if self._pending_reset is not None:
            raise StateError("A reset is under way. Call reset_wait(), or reset() to drop it.")
        self.supervisor.begin(keep_calls=bool(self._pending))

    def expire(self) -> None:
        """Abandon what is under way. From the next `begin` on, every env needs a reset."""
        self._steady = None
        self._is_interrupted = True

    @contextlib.contextmanager
    def _moving_envs(self, may_move: bool = True) -> Iterator[None]:
        """If an error or Ctrl-C cuts this short, nobody knows which envs moved, so all expire."""
        self._steady = None
        self._is_interrupted = may_move or bool(self._pending)
        yield
        self._is_interrupted = False

    def _mark(self, rows: Sequence[int] | Array | slice, needs_reset: bool) -> None:
        marks = self._needs_reset
        if marks is not None or needs_reset:
            marks = np.zeros(self.size, bool) if marks is None else marks
            marks[rows] = needs_reset
            self._needs_reset = marks if marks.any() else None

    def expect_autoreset(self, rows: Array) -> None:
        """Their next step resets these envs, so a new task calls for no other reset."""
        self._mark(rows, needs_reset=False)

    @property
    def is_busy(self) -> bool:
        """Whether a step or a reset has been started and not finished."""
        return bool(self._pending or self._pending_reset) and not self._is_interrupted

    def stepping(self, oldest: bool = False) -> Array:
        """The rows that have been sent a step and not received, or those of the first `send`."""
        if self._is_interrupted or not self._pending:
            return np.empty(0, np.intp)
        if oldest or len(self._pending) == 1:
            return self._pending[0].rows
        return np.sort(np.concatenate([pending.rows for pending in self._pending]))

    def check_idle(self, rows: Sequence[int] | Array | None = None) -> None:
        """Raise if one of `rows`, or any env for None, is stepping."""
        if self._pending:
            busy = self.stepping() if rows is None else np.intersect1d(self.stepping(), rows)
            if len(busy):
                raise StateError(
                    f"A step is under way in {self._name(busy).lower()}. Call recv() or "
                    "step_wait(), or reset() all envs to drop it."
                )

    def check_ready(self, autoreset: Autoreset, rows: Array | None = None) -> None:
        """Raise unless `rows`, or all envs for None, can step."""
        self.check_idle(rows)
        due = self._needs_reset
        if autoreset is DISABLED:
            done = self._partition.results.done
            due = done if due is None else due | done
        if due is not None:
            waiting = due.nonzero()[0] if rows is None else rows[due[rows]]
            if len(waiting):
                raise StateError(
                    f"{self._name(waiting)} must be reset before the next step. Call reset()."
                )

    def _name(self, rows: Array) -> str:
        return "The envs" if len(rows) == self.size else f"Envs {rows.tolist()}"

    def observe(self, rows: Array) -> list[Array]:
        """A copy of the observations of the idle `rows`."""
        return [array.take(rows, 0) for array in self._partition.results.observations]

    def step_counts(self) -> Array:
        self.supervisor.check_open()
        return self.last_seen().steps if self._pending else self._partition.results.steps.copy()

    def last_seen(self) -> LastSeen:
        """A copy of what the caller has last been told of every env."""
        seen: LastSeen = trees.apply(np.ndarray.copy, self._in_buffers())
        if self._before_step is not None:
            for pending in self._pending:
                _copy_rows(seen, self._before_step, pending.rows)
        return seen

    def _in_buffers(self) -> LastSeen:
        results = self._partition.results
        return LastSeen(results.observations, results.done, results.steps)

    def remember_stepping_envs(self) -> None:
        """From now on, pay one more copy per step, so that `last_seen` is right for them."""
        if self._before_step is None:
            self._steady = None
            self._before_step = self.last_seen()

    # Stepping

    def send(
        self,
        inputs: list[Array],
        autoreset: Autoreset,
        rows: Array | None = None,
        raw_infos: bool = False,
    ) -> None:
        """Start a step of the ascending, idle `rows`, or of all envs.

        `inputs` are the leaves of their actions, and for the mode PLANNED their next episodes.
        With `raw_infos`, `Step.infos.table().rows()` will be the envs' dicts as they were.
        """
        self.supervisor.check_open()  # another thread may have closed it, and waits for this call
        if self.sync.look_at_step():
            with self._moving_envs(False):
                self.sync.deliver()
        rows = self._partition.all_rows if rows is None else rows
        kind = StepKind._make((autoreset, raw_infos, tuple(map(_dtype_of, inputs))))
        pending = self._spare
        if pending is None or pending.rows is not rows or pending.kind != kind:
            pending = self._partition.plan_step(kind, rows, inputs)
        for array, values in zip(pending.inputs, inputs):
            array[pending.where] = values
        if self._before_step is not None:
            _copy_rows(self._before_step, self._in_buffers(), pending.where)
        with self._moving_envs():
            if pending.remote:
                self.supervisor.send(pending.remote)
                self.supervisor.flush()
            self._pending.append(pending)

    def receive(self, min_rows: int | None = None, oldest: bool = False) -> Step:
        """Wait for all stepping envs, or until `min_rows` are done, and take all that are.

        With `oldest`, wait for the envs of the first `send` alone. Envs in the caller step in here.
        """
        self.sync.before_local_envs()
        with self._moving_envs():
            if oldest or (min_rows is None and len(self._pending) == 1):
                done = self._pending[0]
                step = done.wait(self.supervisor, self.sync.after_local_envs)
                del self._pending[0]
            else:
                done, answers, self._pending = wait_for_some(
                    self._pending, self.supervisor, min_rows
                )
                step = done.read(answers)
            self.sync.after_local_envs()
            if done.parts[-1].handle is not self.supervisor.local:
                self.sync.check_set_up()
            self._keep_for_reuse(done, step)
        return step

    def wait(self, seconds: float) -> bool:
        """Step the envs in the caller. Return whether the others are done within `seconds`."""
        self.sync.before_local_envs()
        with self._moving_envs():
            self._pending = [pending.with_local_done() for pending in self._pending]
            self.sync.after_local_envs()
            calls = [call for pending in self._pending for call in pending.remote]
            return self.supervisor.wait(calls, seconds)

    def step_again(
        self, inputs: list[Any], autoreset: Autoreset, rows: Array, is_unchecked: bool = False
    ) -> Step | None:
        """`begin`, `check_ready`, `send` and `receive`, for a step that is just like the last.

        That is so if nothing has happened since that one, `rows` is the same object, and the
        actions are one array of the same shape and dtype. There is then nothing to check or to work
        out, which gains 2 to 13%. Otherwise, or if actions that are `is_unchecked` have a NaN,
        this does nothing.
        """
        pending = self._steady
        if pending is None or pending.rows is not rows or pending.autoreset is not autoreset:
            return None
        actions, array = inputs[0], pending.inputs[0]
        if type(actions) is not np.ndarray or actions.shape != pending.shape:
            return None
        if actions.dtype != array.dtype or (is_unchecked and trees.has_nan(actions)):
            return None
        if self.supervisor.closed or (pending.remote and self.sync.look_at_step()):
            return None
        self._steady = None
        self._is_interrupted = True  # as `_moving_envs` does, without the cost of a generator
        array[pending.where] = actions
        if autoreset is PLANNED:
            pending.inputs[1][pending.where] = inputs[1]
        if pending.remote:
            self.supervisor.send(pending.remote)
        step = pending.wait(self.supervisor, self.sync.after_local_envs)
        if pending.reported or pending.autoreset is DISABLED:
            self._keep_for_reuse(pending, step)
        else:
            self._steady = pending
        self._is_interrupted = False
        return step

    def _keep_for_reuse(self, done: PendingStep, step: Step) -> None:
        has_new_schema = done.reported and self._partition.learn_schemas(step, not self._pending)
        self._spare = done if done.reusable and not has_new_schema else None
        waits_for_reset = done.autoreset is DISABLED and step.done is not None
        skips_workers = bool(self.supervisor.remote) and not done.remote
        has_more_to_do = self._pending or self._before_step or waits_for_reset or skips_workers
        if done.shape and not has_more_to_do:
            self._steady = self._spare

    # Resetting

    def reset(self, rows: Array, seeds: list[Any], options: list[bytes | None]) -> Infos | None:
        """Reset the ascending, idle `rows` and return their infos."""
        self._undo_failed_tasks(rows)
        with self._moving_envs():
            return self._finish_reset(self._start_reset(rows, seeds, options))

    def reset_async(self, rows: Array, seeds: list[Any], options: list[bytes | None]) -> None:
        self._undo_failed_tasks(rows)
        with self._moving_envs():
            self._pending_reset = self._start_reset(rows, seeds, options)
            self.supervisor.flush()

    def reset_wait(self, timeout: float | None) -> tuple[Array, Infos | None]:
        """The rows of `reset_async`, and their infos."""
        pending = self._pending_reset
        if pending is None or self._is_interrupted:
            raise StateError("No reset is under way. Call reset_async() first.")
        self.sync.before_local_envs()
        with self._moving_envs():
            if timeout is None or self.supervisor.wait(pending.calls, timeout):
                self._pending_reset = None
                return pending.rows, self._finish_reset(pending)
            self.sync.after_local_envs()
        raise NotReady(f"The reset has not ended within {timeout:g} s. Call reset_wait() again.")

    def _start_reset(self, rows: Array, seeds: list[Any], options: list[Any]) -> _PendingReset:
        parts = self._partition.split(rows)
        calls = []
        for part in parts:
            args = part.own_list(), seeds[part.span], options[part.span]
            calls.append(part.handle.call("reset", args, plain=True))
        return _PendingReset(rows, parts, calls)

    def _finish_reset(self, pending: _PendingReset) -> Infos | None:
        found = zip(pending.parts, self._accept(pending.parts, pending.calls))
        pieces = [(part.rows, infos) for part, infos in found if infos is not None]
        self._mark(pending.rows, needs_reset=False)
        return join_infos(pieces, pending.rows) if pieces else None

    def _accept(self, parts: list[Part], calls: list[Call]) -> list[Any]:
        """Of resets or replays: take the results and the spaces, and return the rest."""
        answers = self._gather(calls)
        for part, (_, carried, spaces) in zip(parts, answers):
            self._note_spaces(part.handle, spaces)
            part.results.accept(part.own_rows, carried)
        return [answer[0] for answer in answers]

    # Tasks, attributes and methods

    def begin_on(self, rows: Any, sent: Sequence[Any], globals_only: bool = True) -> None:
        """Start one of the user's calls, for which `rows` must be idle."""
        self.begin()
        self.check_idle(rows)
        self.update_workers(sent, globals_only)

    def update_workers(self, sent: Sequence[Any] = (), globals_only: bool = False) -> None:
        """Give them the user's edits, and what the values that are about to be `sent` use."""
        self.sync.look(sent, globals_only)
        with self._moving_envs(False):
            self.sync.deliver()

    def edit(
        self,
        rows: list[int],
        name: str | None,
        values: Sequence[Frozen],
        seeds: Sequence[int | None],
    ) -> None:
        """Set an attribute, or for `name=None` the task, of the ascending, idle `rows`."""
        with self._moving_envs(name is None):
            if name is None:
                self.journal.doubtful.update(rows)
            parts = self._partition.split(rows)
            calls = []
            for part in parts:
                names = itertools.repeat(name)
                edits = zip(part.own_list(), names, values[part.span], seeds[part.span])
                calls.append(part.handle.call("edit", (list(edits),), plain=True))
            for part, (swapped, spaces) in zip(parts, self._gather(calls)):
                self._note_spaces(part.handle, spaces)
                if swapped:
                    self._mark([part.handle.share[row] for row in swapped], needs_reset=True)
            entries = map(_Entry, values, seeds, itertools.repeat(self.sync.latest))
            self.journal.record(rows, name, entries)

    def apply(self, rows: Sequence[int], doing: str, function: Any, *args: Any) -> list[Any]:
        """One of the user's calls: `function(env, *args)` for the ascending `rows`.

        Arguments and results are copies.
        """
        request = pickling.freeze((function, args), f"each argument for {doing}")
        with self.serving():
            self.begin_on(rows, args)
            with self._moving_envs(False):
                calls = [
                    part.handle.call("apply", (part.own_list(), doing, request), plain=True)
                    for part in self._partition.split(rows)
                ]
                return [each for results in self._gather(calls) for each in results]

    def call(self, rows: Sequence[int], name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        return self.apply(rows, name, gym_compat.call, name, args, kwargs)

    def sample_tasks(self, key: int, *args: Any) -> Any:
        return self.apply([0], "sample_tasks", hooks.sample_tasks, key, *args)[0]

    def spaces_of(self, row: int) -> Spaces:
        return self.spaces.get(row) or self._spaces_as_built

    def local_envs(self) -> list[Any]:
        """Those in this process."""
        self.supervisor.check_open()
        assert self.supervisor.local is not None
        shard: Shard = self.supervisor.local.target
        return shard.env_objects()

    def _note_spaces(self, handle: Handle, spaces: dict[int, Spaces]) -> None:
        if spaces:
            self.spaces = self.spaces | {handle.share[row]: each for row, each in spaces.items()}

    def _gather(self, calls: list[Call]) -> list[Any]:
        results = self.supervisor.gather(calls)
        self.sync.after_local_envs()
        return results

    def _undo_failed_tasks(self, rows: Array) -> None:
        if not self.journal.doubtful:
            return
        doubtful = sorted(self.journal.doubtful.intersection(rows.tolist()))
        tasks = list(filter(None, map(self.journal.recorded_task, doubtful)))
        if len(tasks) < len(doubtful):  # only new envs are without a task
            self.expire()
            self.begin()
            self.supervisor.rebuild()
        elif doubtful:
            self.edit(doubtful, None, [t.value for t in tasks], [t.seed for t in tasks])

    # Setting shards up, at first and after a loss

    def on_loss(self, method: Callable[[range], Replay | None]) -> None:
        """Have the new envs of a lost shard replay what `method(share)` gives."""
        self._replay_of = weakref.WeakMethod(method)

    def replay(self, replay: Replay) -> Array:
        """Bring idle envs to where their trials were. Return the rows for which that failed."""
        parts, calls, lost = self._partition.split(replay.rows), [], [replay.rows[:0]]
        for part in parts:
            own = replay.part(part.span, part.handle.share.start)
            calls.append(part.handle.call("replay", (own,)))
        for part, rows in zip(parts, self._accept(parts, calls)):
            lost.append(rows + part.handle.share.start)
        return np.concatenate(lost)

    def _set_up(self, handles: list[Handle]) -> None:
        """The supervisor calls this. Build the envs, and bring them to where the lost ones were."""
        self._spare = None
        if not self.supervisor.restarted:  # nobody will be told which episodes were lost
            self._mark(slice(None), needs_reset=True)
        descriptions = self.sync.build(handles, lambda: self._create_shards(handles))
        if not hasattr(self, "description"):
            self.description = agree(descriptions, self.factory.alike)
            self._spaces_as_built = self.description.spaces
            self.observations, self.actions = self.factory.flat_spaces(self.description)
            self._partition = Partition(self.supervisor, self.observations, self.actions)
            self.all_rows = self._partition.all_rows
        self._call_each("attach", {handle: self._attachment(handle) for handle in handles})
        for handle in handles:
            self._replay_journal(handle)
        self.sync.restore(self.sync.latest, handles)
        if self._before_step is not None and self.supervisor.limits.restarts:
            last = self.last_seen()
            spans = {handle: slice(handle.share.start, handle.share.stop) for handle in handles}
            self._call_each("take_over", {m: (trees.take(last, spans[m]),) for m in handles})
        replay_of = self._replay_of and self._replay_of()
        for handle in handles:
            if replay_of and (replay := replay_of(handle.share)):
                self.replay(replay)
        for handle in handles:
            self._generations[handle] += 1
            self.journal.doubtful.difference_update(handle.share)

    def _call_each(self, method: str, args: dict[Handle, tuple[Any, ...]]) -> list[Any]:
        return self.supervisor.call_each(method, args, start_up=True)

    def _create_shards(self, handles: list[Handle]) -> list[Description]:
        args = {}
        for handle in handles:
            indices = self.indices[handle.share.start : handle.share.stop]
            args[handle] = self.factory, indices, self.root, self._generations[handle]
        return self.supervisor.create_each(Shard, args)

    def _attachment(self, handle: Handle) -> tuple[Any, ...]:
        generation = self._generations[handle]
        seeded = self._seeded or generation > 0
        key = seeding.branch(self.root, seeding.ENVS, generation) if seeded else None
        return *self._partition.place_of(handle), self.observations, self.actions, key

    def _replay_journal(self, handle: Handle) -> None:
        self.spaces = {row: each for row, each in self.spaces.items() if row not in handle.share}
        for state, edits in self.journal.replay(handle.share):
            self.sync.restore(state, [handle])
            [(_, spaces)] = self._call_each("edit", {handle: (edits,)})
            self._note_spaces(handle, spaces)


def _copy_rows(target: LastSeen, source: LastSeen, rows: Any) -> None:
    for to, array in zip(target.observations, source.observations):
        to[rows] = array[rows]
    target.done[rows] = source.done[rows]
    target.steps[rows] = source.steps[rows]


class _Entry(NamedTuple):
    """A task or an attribute, and all that is needed to set it once more in the same way."""

    value: Frozen
    seed: int | None
    state: CallerState | None


class Journal:
    """Each env's task and attributes, so that a new shard can take a lost one's place.

    Attributes:
        doubtful: rows that may not hold their task, as setting one failed.
    """

    def __init__(self) -> None:
        self._entries: dict[int, dict[str | None, _Entry]] = {}  # the task is under None
        self.doubtful: set[int] = set()

    def record(self, rows: list[int], name: str | None, entries: Iterable[_Entry]) -> None:
        for row, entry in zip(rows, entries):
            of_row = self._entries.setdefault(row, {})
            of_row.pop(name, None)  # they are replayed in the order in which they were set
            of_row[name] = entry
        if name is None:
            self.doubtful.difference_update(rows)

    def recorded_task(self, row: int) -> _Entry | None:
        return self._entries.get(row, {}).get(None)

    def task(self, row: int) -> bytes | None:
        """The pickle of the task that an env is known to hold."""
        entry = self.recorded_task(row)
        value = None if entry is None or row in self.doubtful else entry.value
        return value if isinstance(value, bytes) else None

    def replay(self, share: range) -> Iterator[tuple[CallerState | None, list[Edit]]]:
        """What to do to the new envs of a shard, in groups that each have one state."""
        found = [
            (entry.state, (row - share.start, name, entry.value, entry.seed))
            for row in share
            for name, entry in self._entries.get(row, {}).items()
        ]
        found.sort(key=_serial)
        for _, group in itertools.groupby(found, _serial):
            states, edits = zip(*group)
            yield states[0], list(edits)


def _serial(pair: tuple[CallerState | None, Edit]) -> int:
    return -1 if pair[0] is None else pair[0].serial
