"""Deciding when to look for the user's edits, and delivering them to workers.

The rule is that workers start with the values that the envs' code reads, and follow the user's
edits. An edit that they cannot follow raises at the next call. What envs write stays in their
process. A `Watch` notices the edits, `Sync` carries them, and `mirror.py` repeats them in a worker.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, MutableMapping, Sequence
from typing import Any, NamedTuple

import gymnasium

from vecexec._globals import mirror, registry
from vecexec._globals.watch import Blueprint, ClassName, Snapshot, Watch, run_envs
from vecexec._util.digest import Scan
from vecexec._workers.handles import Handle, RemoteHandle
from vecexec._workers.interpreter import InterpreterState
from vecexec._workers.supervisor import Supervisor, caller_takes_part
from vecexec._workers.transport import Workers, are_threads, count_processes
from vecexec._workers.worker import Limits, Worker

_watches: weakref.WeakSet[Watch] = weakref.WeakSet()
# For each worker, the watches whose latest state it has. On a shared pool, a delivery for another
# sampler may overwrite that state, which must then be sent again.
_current: MutableMapping[Worker, set[int]] = weakref.WeakKeyDictionary()


def code_in(value: Any) -> list[Any]:
    """Return the classes, functions and modules that a value holds, and the env ids in it."""
    scan = Scan(value, contents=False)
    return [*scan.code, *sorted(scan.texts & gymnasium.registry.keys())]


class State(NamedTuple):
    """The caller's globals, Gymnasium registry and interpreter settings at one moment."""

    globals: Snapshot
    registry: registry.Specs
    interpreter: InterpreterState


class Sync:
    """Keeps one supervisor's workers up to date. Without worker processes, it does nothing."""

    def __init__(self, supervisor: Supervisor, watch: Watch | None) -> None:
        self._supervisor = supervisor
        self._release()
        self._watch = watch
        _watches.update([watch] if watch else [])
        supervisor.on_close(self._release)

    def _release(self) -> None:
        self._watch = None
        self._policy_watch: Watch | None = None
        self._first: State | None = None  # the state under which all envs are built
        self._latest: State | None = None
        self._next_policy: State | None = None  # the policy's state as of `follow_policy`
        self._policy: State | None = None  # the policy's state as of the last `update`
        self._held: MutableMapping[Worker, dict[int, State]] = weakref.WeakKeyDictionary()
        self._is_delivered = False  # whether all workers have the latest state

    def update(self, sent: Sequence[Any] = (), is_step: bool = False) -> None:
        """Before a call, send the workers all edits, and the globals that the values `sent` use.

        With `is_step`, send only what `is_current` has found, and read nothing again.
        """
        if (watch := self._watch) is None:
            return
        self._is_delivered = False
        if not is_step:
            watch.look()
            self.is_new_code(sent)
            self._policy = self._next_policy
        self._latest = self._state(watch, self._latest, is_step)
        self._deliver(self._latest, self._supervisor.remote)
        self._deliver(self._policy, self._supervisor.remote)
        self._is_delivered = True

    def is_current(self) -> bool:
        """Before a step, check the small objects. Return False if an `update` is needed."""
        if self._watch is None:
            return True
        self._watch.look_quickly()
        return self._is_delivered and not self._watch.has_news

    def is_new_code(self, sent: Iterable[Any]) -> bool:
        """Watch the code in these values too. Return whether an `update` must precede them.

        This is for tasks that are drawn in the middle of a call.
        """
        return self._watch is not None and self._watch.follow(code_in(list(sent)))

    def follow_policy(self, policy: Any, for_later: bool = False) -> None:
        """Record the globals that a policy in workers uses, for the next `update` to send.

        With `for_later`, arrays are pickled now, so the user's changes until then do not count.
        """
        if self._watch is not None:
            watch = self._policy_watch = self._policy_watch or Watch()
            _watches.add(watch)
            watch.look()
            watch.follow(code_in(policy))
            self._next_policy = self._state(watch, self._next_policy)
            if for_later:
                self._next_policy.globals.freeze()

    def build(self, handles: Sequence[Handle], create: Callable[[], list[Any]]) -> list[Any]:
        """Build the envs of these handles through `create`, and return its descriptions of them.

        A replacement for a lost worker must build the same envs as the original. So envs are always
        built under the state of the first build, and the workers get the latest state afterwards.
        """
        remote = [handle for handle in handles if isinstance(handle, RemoteHandle)]
        for handle in remote:
            handle.connect()
        if (watch := self._watch) is None:
            return create()
        state = self._first or self._state(watch, None)
        self._deliver(state, remote)
        try:
            descriptions = create()
        except TypeError as error:  # the factory could not be pickled
            names = ", ".join(state.globals.freeze()[:3])
            remedy = "Create it in the env's constructor"
            raise TypeError(
                f"{error}. The cause may be {names or 'a closure'}. {remedy}."
            ) from error
        if self._first is None:
            # A factory may find its class in a way that its code does not show. So watch the
            # classes that it really built, and build again if that changes a value in a worker.
            watch.follow(ClassName(name) for each in descriptions for name in each.classes)
            self._latest = self._state(watch, state)
            if self._deliver(self._latest, remote):
                state, descriptions = self._latest, create()
            self._first = state
        self._deliver(self._latest, remote)
        self._deliver(self._policy, remote)
        return descriptions

    def _state(self, watch: Watch, old: State | None, is_step: bool = False) -> State:
        """Return the state as of the last look, which is `old` itself if nothing has changed."""
        if old and is_step:
            new = old._replace(globals=watch.snapshot())
        else:
            new = State(watch.snapshot(), registry.specs(), self._supervisor.interpreter_state())
        is_same = old and old.globals is new.globals and old.registry is new.registry
        return old if old and is_same and old.interpreter == new.interpreter else new

    def _deliver(self, state: State | None, handles: list[RemoteHandle]) -> bool:
        """Bring these handles' workers to `state`. Return whether any value there has changed."""
        if state is None:
            return False
        watch = state.globals.blueprint.watch
        held = {handle: self._held.setdefault(handle.worker, {}) for handle in handles}
        due = [
            handle
            for handle in handles
            if held[handle].get(watch) is not state or watch not in _current[handle.worker]
        ]
        olds = [held[handle].pop(watch, None) for handle in due]
        old = olds[0] if due and all(each is olds[0] for each in olds) else None
        has_changed = self._send(state, old, due)
        for handle in due:
            held[handle][watch] = state
            _current[handle.worker] = _current.get(handle.worker, set()) & set(held[handle])
            _current[handle.worker].add(watch)
        return has_changed

    def _send(self, state: State, old: State | None, due: list[RemoteHandle]) -> bool:
        """Send `state` to workers that hold `old`, and then the pickles that they ask for.

        Return whether any value there has changed.
        """
        snapshot, has_changed = state.globals, False
        pickles: dict[int, Any] = {}
        while due:
            news = snapshot.blueprint.since(old.globals.blueprint) if old else snapshot.blueprint
            specs = None if old and old.registry is state.registry else state.registry
            arguments = news, pickles, {watch.number for watch in _watches}, specs
            answers = self._supervisor.run(due, state.interpreter, _update, *arguments)
            for answer in answers:
                if answer.refusals:
                    raise ValueError(answer.refusals[0])
                has_changed |= bool(answer.changed)
                pickles |= {number: snapshot.pickle(number) for number in answer.wanted}
                for number, key in answer.written:
                    snapshot.tracked[number].written.add(key)
            due = [handle for handle, answer in zip(due, answers) if answer.wanted]
            old = state
        return has_changed


def _update(
    news: Blueprint, pickles: dict[int, Any], watches: set[int], specs: registry.Specs | None
) -> mirror.Answer:
    """Apply news in a worker. The registry is last, as importing modules may add ids to it."""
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
) -> tuple[Supervisor, Sync]:
    """Return a `Supervisor` for `size` envs, and the `Sync` for its workers.

    With "auto", the caller steps some envs too, unless they use large variables. Those are not read
    at each step, so envs in the caller would see an edit of one before the other envs do.
    """
    processes = min(count_processes(workers), size)
    has_others = processes > caller_takes_part(workers, limits) and not are_threads(workers)
    watch = watched() if has_others else None
    if workers == "auto" and watch is not None and watch.has_large:
        workers = processes
    supervisor = Supervisor(size, workers, limits, set_up, around_local=run_envs)
    return supervisor, Sync(supervisor, watch)
