"""The rule: every env sees what the user last gave a name that its code uses, or there is an error.

`usage.py` finds what the code uses, a `Watch` notices the user's edits of that, and `mirror.py`
repeats them in a worker. `GlobalsSync` says when, and carries the messages.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from vecexec._sync import mirror, registry
from vecexec._sync.usage import EntryPoint, code_in
from vecexec._sync.watch import Blueprint, Snapshot, Watch
from vecexec._workers.handles import Handle, RemoteHandle
from vecexec._workers.interpreter import InterpreterState
from vecexec._workers.supervisor import Supervisor, caller_takes_part
from vecexec._workers.transport import Workers, count_processes
from vecexec._workers.worker import Limits, Worker

_serials = itertools.count()
_watches: weakref.WeakSet[Watch] = weakref.WeakSet()
# Of the users of each worker, the one whose state it has last taken.
_last_user: weakref.WeakKeyDictionary[Worker, int] = weakref.WeakKeyDictionary()


class CallerState(NamedTuple):
    """How things stood in the caller at one moment."""

    serial: int  # ascending in time
    globals: Snapshot
    registry: registry.Specs
    interpreter: InterpreterState


class GlobalsSync:
    """For one supervisor's workers. Without any, there is no `watch`, and this does nothing.

    Attributes:
        latest, of_policy: what the envs use and what the policy does, as of the last look.
    """

    def __init__(self, supervisor: Supervisor, watch: Watch | None) -> None:
        self._supervisor = supervisor
        self._watch = watch
        self._policy_watch: Watch | None = None
        self._first: CallerState | None = None  # under which envs are built
        self.latest: CallerState | None = None
        self.of_policy: CallerState | None = None
        self._number = next(_serials)
        self._delivered: dict[tuple[Handle, int], CallerState] = {}  # by watch
        self._is_delivered = False  # `latest`, to all workers
        self._is_awaiting = False  # some worker's envs have yet to set a flag or a handle
        if watch is not None:
            _watches.add(watch)
        supervisor.on_close(self._release)

    def _release(self) -> None:
        self._watch = self._policy_watch = self._first = self.latest = self.of_policy = None
        self._delivered.clear()

    def look(self, sent: Sequence[Any] = (), globals_only: bool = False) -> None:
        """Before a call, at all that envs use. `sent` are tasks or other values for them."""
        if self._watch is not None:
            self._watch.look(by_user=True)
            if len(sent):
                self._watch.add(code_in(list(sent)))
            self.latest = self._state(self._watch, self.latest, globals_only)

    def look_at_policy(self, policy: Any, for_later: bool = False) -> None:
        """Likewise, for a policy that runs in workers."""
        if self._watch is not None:
            watch = self._policy_watch = self._policy_watch or Watch()
            _watches.add(watch)
            watch.look(by_user=True)
            watch.add(code_in(policy), only=True)
            self.of_policy = self._state(watch, self.of_policy, globals_only=False)
            if for_later:
                self.of_policy.globals.freeze()

    def look_at_step(self) -> bool:
        """The same before a step, as far as that is quick. Return whether to `deliver`."""
        if self._watch is None or (self._is_delivered and self._watch.is_quiet()):
            return False
        self._watch.look_at_step(by_user=True)
        self.latest = self._state(self._watch, self.latest, globals_only=True)
        return not self._is_delivered

    def before_local_envs(self) -> None:
        """The user's code has run since the last look, and envs in the caller are about to."""
        if self._watch is not None and self._supervisor.local is not None:
            self.look_at_step()

    def after_local_envs(self) -> None:
        """What envs in the caller have changed meanwhile is no edit of the user's."""
        watch = self._watch
        if watch is not None and self._supervisor.local is not None and not watch.is_quiet():
            watch.look_at_step(by_user=False)

    def after_call(self) -> None:
        """The same for large values too."""
        for watch in filter(None, (self._watch, self._policy_watch)):
            if self._supervisor.local is not None:
                watch.look(by_user=False)

    def _state(self, watch: Watch, old: CallerState | None, globals_only: bool) -> CallerState:
        """As of the last look. It is the `old` one if nothing has changed."""
        snapshot = watch.snapshot()
        if old and globals_only and old.globals is snapshot:
            return old
        specs = old.registry if old and globals_only else registry.specs()
        settings = old.interpreter if old and globals_only else self._supervisor.interpreter_state()
        is_same = old and old.globals is snapshot and old.registry is specs
        if old and is_same and old.interpreter == settings:
            return old
        self._is_delivered = False
        return CallerState(next(_serials), snapshot, specs, settings)

    def deliver(self) -> None:
        """Bring all workers up to the last look at what envs use."""
        if self._watch is not None:
            self.restore(self.latest, self._supervisor.remote)
            self._is_delivered = True

    def restore(self, state: CallerState | None, handles: Iterable[Handle]) -> bool:
        """Bring some workers to a `state`. Return whether any of their values has changed."""
        if state is None:
            return False
        watch = state.globals.blueprint.watch
        due = [
            handle
            for handle in handles
            if isinstance(handle, RemoteHandle)
            and (
                self._delivered.get((handle, watch)) is not state
                or _last_user.get(handle.worker) != self._number
            )
        ]
        held = [self._delivered.pop((handle, watch), None) for handle in due]
        old = held[0] if due and all(each is held[0] for each in held) else None
        has_changed = self._send(state, old, due)
        for handle in due:
            self._delivered[handle, watch] = state
            _last_user[handle.worker] = self._number
        return has_changed

    def _send(self, state: CallerState, old: CallerState | None, due: list[RemoteHandle]) -> bool:
        """The workers hold the `old` state. They ask for the pickles that they need."""
        blueprint, watches = state.globals.blueprint, {watch.number for watch in _watches}
        pickles: dict[int, Any] = {}
        has_changed = False
        while due:
            news = blueprint.since(old.globals.blueprint) if old else blueprint
            specs = None if old and old.registry is state.registry else state.registry
            arguments = news, pickles, watches, specs
            answers = self._supervisor.run(due, state.interpreter, _update, *arguments)
            if refusals := [text for answer in answers for text in answer.refusals]:
                raise ValueError(refusals[0])
            has_changed |= any(answer.changed for answer in answers)
            self._is_awaiting |= any(answer.is_awaiting for answer in answers)
            due = [handle for handle, answer in zip(due, answers) if answer.wanted]
            pickles |= {n: state.globals.pickle(n) for answer in answers for n in answer.wanted}
            old = state
        return has_changed

    def check_set_up(self) -> None:
        """After the workers' envs have stepped, they must have set their flags and handles."""
        if self._is_awaiting and self._watch is not None and self.latest is not None:
            workers, interpreter = self._supervisor.remote, self.latest.interpreter
            found = self._supervisor.run(
                workers, interpreter, mirror.complaints, self._watch.number
            )
            if of_all := set(found[0]).intersection(*found):  # some may not have stepped yet
                raise ValueError(min(of_all))
            self._is_awaiting = False

    def build(self, handles: Sequence[Handle], create: Callable[[], list[Any]]) -> list[Any]:
        """Have `create` build envs in these handles, under the state in which the first were built.

        Return what it does: a description of each one's envs.
        """
        if self._watch is None:
            return create()
        for handle in handles:
            if isinstance(handle, RemoteHandle):
                handle.connect()
        self._delivered = {key: s for key, s in self._delivered.items() if key[0] not in handles}
        is_first = self._first is None
        if is_first:
            self.look()
        state = self._first or self.latest
        self.restore(state, handles)
        descriptions = create()
        self.after_call()
        if is_first:
            # A factory may find its class in a way that reading its code does not show.
            classes = dict.fromkeys(name for each in descriptions for name in each.classes)
            self._watch.add([(name, EntryPoint(name)) for name in classes])
            self.look()
            if self.restore(self.latest, handles):
                state = self.latest
                descriptions = create()
                self.after_call()
            self._first = state
        return descriptions


def _update(
    news: Blueprint, pickles: dict[int, Any], watches: set[int], specs: registry.Specs | None
) -> mirror.Answer:
    """In a worker. The registry comes last, as importing the user's modules may add to it."""
    answer = mirror.update(news, pickles, watches)
    if specs is not None:
        registry.follow(specs)
    return answer


def supervise(
    watched: Callable[[], Watch],
    size: int,
    workers: Workers,
    limits: Limits,
    set_up: Callable[[list[Handle]], None],
) -> tuple[Supervisor, GlobalsSync]:
    """A supervisor for `size` envs, and its sync.

    Under "auto", the caller steps envs too, unless they use large values. It could not read those
    after each step, and so could not tell its envs' changes from the user's.
    """
    processes = min(count_processes(workers), size)
    has_workers = processes > caller_takes_part(workers, limits)
    watch = watched() if has_workers else None
    if workers == "auto" and watch is not None and watch.has_large:
        workers = processes
    supervisor = Supervisor(size, workers, limits, set_up)
    return supervisor, GlobalsSync(supervisor, watch)
