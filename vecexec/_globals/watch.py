"""The caller's side: watching all objects that some code uses, and telling who has changed them.

The time of a change tells who made it. Every watch *looks*, or reads its objects again, before and
after any envs run in this process, even those of another sampler. A change in between is the envs',
and any other change is the user's.

If the process has other threads, the time proves nothing, and the author is UNKNOWN. A worker then
decides: only envs run there, so it knows whether envs write that part.

A large variable is too slow to read at every step. Only its length is read that often.
"""

from __future__ import annotations

import collections
import functools
import itertools
import sys
import threading
import types
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

from vecexec._globals import values
from vecexec._globals.tracked import Author, Group, Node, Probe, Tracked
from vecexec._globals.usage import Usage
from vecexec._globals.values import OF_FUNCTIONS
from vecexec._util import pickling

T = TypeVar("T")

# Up to this many parts of each variable are *small*, and are read at every step. The rest is
# *large*.
SMALL = 2048

_numbers = itertools.count()
_lock = threading.RLock()  # held during every look, but never while envs run
_threads_in_envs: set[int] = set()
OF_ENVS: dict[int, weakref.ref[Watch]] = {}  # the live watches, except those of policies


class ClassName(str):
    """The "module:name" of an env's class. The class is watched if this process has imported it."""


class Blueprint(NamedTuple):
    """All that a worker needs to make its objects equal to the caller's, except for pickles."""

    watch: int
    nodes: dict[int, Any]  # by number; in a message, None stands for a node that the worker has
    # The next three give the numbers of the objects that a worker can find by itself.
    modules: dict[str, int]
    classes: dict[str, int]  # the classes that travel by value, by token
    factory: int | None  # None for a policy's watch
    imported: list[str]  # the modules that a worker must import; it has copies of the others
    updated: dict[str, bool]  # the variables that the code both reads and assigns

    def since(self, old: Blueprint) -> Blueprint:
        nodes = {n: None if old.nodes.get(n) is node else node for n, node in self.nodes.items()}
        return self._replace(nodes=nodes)


class Snapshot(NamedTuple):
    """A blueprint, together with the caller's objects that it describes."""

    blueprint: Blueprint
    tracked: dict[int, Tracked]
    # Each object that a worker has asked for: its pickle, or the reason why it has none.
    pickles: dict[int, bytes | str]

    def pickle(self, number: int) -> bytes | str:
        if number not in self.pickles:
            value = self.tracked[number].value
            if type(value) is types.FunctionType and not self.tracked[number].is_opaque:
                # The original would be pickled by name, and a worker would get its own version.
                value = _copy_of(value)
            try:
                self.pickles[number] = pickling.ForWorkers.dumps(value, self.blueprint.imported)
            except Exception as error:
                self.pickles[number] = f"{type(error).__name__}: {error}"
        return self.pickles[number]

    def freeze(self) -> list[str]:
        """Pickle the opaque objects, such as arrays, now, so that later changes do not count.

        Return the names of those that cannot be pickled.
        """
        opaque = (n for n, each in self.tracked.items() if each.is_opaque and not each.is_constant)
        return [self.tracked[n].name for n in opaque if isinstance(self.pickle(n), str)]


def _copy_of(old: types.FunctionType) -> types.FunctionType:
    new = types.FunctionType(old.__code__, old.__globals__, None, old.__defaults__, old.__closure__)
    new.__qualname__ = old.__qualname__
    return new


class Watch:
    """Watches all objects that an env factory or some other `code` uses.

    A watch without a `factory` is for a policy, and counts every change as the user's.

    Attributes:
        has_news: whether there may be edits since the last `snapshot`.
        has_large: whether some variables are too large to be read at each step.
    """

    def __init__(self, factory: list[Any] | None = None, code: Iterable[Any] = ()) -> None:
        self.number = number = next(_numbers)
        self.has_news = self._is_outdated = True
        self._factory = factory
        self._code = _distinct(code)
        self._tracked: dict[int, Tracked] = {}  # by the id of each object
        self._snapshot: Snapshot | None = None
        self._ran_envs: set[int] = set()  # the threads that have run envs since the last `look`
        self._resizers: dict[Tracked, Author] = {}  # who has changed each large container's length
        self.snapshot()
        if factory is not None:
            OF_ENVS[number] = weakref.ref(self, lambda _: OF_ENVS.pop(number, None))

    def follow(self, code: Iterable[Any]) -> bool:
        """Watch what `code` uses too, and return whether that changes anything.

        In a policy's watch, `code` replaces the earlier code instead.
        """
        found = _distinct(code) | ({} if self._factory is None else self._code)
        if is_new := found.keys() != self._code.keys():
            self._note(is_relinked=True)
            self._code = found
        return is_new

    def uses_any(self, class_names: Iterable[str]) -> bool:
        found = (self._tracked.get(id(_imported(name))) for name in class_names)
        return any(tracked and not tracked.is_opaque for tracked in found)

    # Looking

    def look(self, after_envs: bool = False) -> None:
        """Check all objects for changes, including the large ones."""
        with _lock:
            author = Author.USER if self._factory is None else _author()
            for tracked in self._small:
                self._look_at(author, tracked)
            self._look_at_lengths(author)
            self._large_probe.check(functools.partial(self._look_at_large, author, after_envs))
            self._resizers = {k: who for k, who in self._resizers.items() if who is not Author.USER}
            self._ran_envs = set()
            if self._usage.is_outdated():
                self._note(is_relinked=True)

    def look_quickly(self, after_envs: bool = False) -> None:
        """Check the small objects and the lengths of large containers for changes."""
        if after_envs:
            self._ran_envs.add(threading.get_ident())
        if self._lengths:
            with _lock:
                self._look_at_lengths(_author(after_envs))
        if not self._step_probe.is_quiet():
            with _lock:
                self._step_probe.check(functools.partial(self._look_at, _author(after_envs)))
                if self._has_grown:
                    self._make_probes()

    def _look_at_lengths(self, author: Author) -> None:
        for tracked, length in self._lengths.items():
            if len(tracked.value) != length and self._resizers.get(tracked) is not Author.USER:
                self._resizers[tracked] = author
            self._lengths[tracked] = len(tracked.value)

    def _look_at_large(self, author: Author, after_envs: bool, tracked: Tracked) -> None:
        """Decide who has changed a large object, and record the change.

        Envs may have run since it was last read. If they ran only in this thread, in turns with the
        user's code, a change of data counts as the user's, so that no edit is lost. A change of a
        container's length overrides that, because its time is known.
        """
        took_turns = not after_envs and self._ran_envs == {threading.get_ident()}
        # An array or tensor.
        is_data = not tracked.is_opaque or hasattr(tracked.value, "__dlpack__")
        guess = author if not self._ran_envs or (took_turns and is_data) else Author.UNKNOWN
        resizer = self._resizers.get(tracked) if self._ran_envs else None
        self._look_at(Author.UNKNOWN if resizer is Author.ENVS else resizer or guess, tracked)

    def _look_at(self, author: Author, tracked: Tracked) -> None:
        is_container = values.is_container(tracked.value) and not tracked.is_namespace
        tracked.look(author, () if is_container else self._usage.updated, self._note)
        self._has_grown |= is_container and tracked.size > 2 * SMALL and tracked in self._small

    def _note(self, is_relinked: bool) -> None:
        self._is_outdated |= is_relinked
        self.has_news = True

    def _make_probes(self) -> None:
        left: dict[int, int] = collections.defaultdict(lambda: SMALL)
        small, large, in_step = {}, {}, {}
        for tracked in (each for each in self._tracked.values() if not each.is_constant):
            value, variable = tracked.value, self._usage.variable_of(tracked)
            if tracked.is_data and tracked.size >= left[variable]:
                large[tracked] = tracked.reader()
                continue
            left[variable] -= tracked.size + 1 if tracked.is_data else 0
            small[tracked] = True
            is_bare = type(value) is types.FunctionType and len(tracked.given) == len(OF_FUNCTIONS)
            # A function without a closure or attributes changes only in a reload, so steps skip it.
            if not is_bare and (tracked.given or tracked.is_whole):
                in_step[tracked] = tracked.reader()
        self._step_probe, self._large_probe = Probe(in_step), Probe(large)
        long = (each for each in large if each.size >= SMALL and not each.is_opaque)
        self._lengths = {each: len(each.value) for each in long if values.is_container(each.value)}
        self._small, self.has_large, self._has_grown = small, bool(large), False

    # Describing the objects for workers

    def snapshot(self) -> Snapshot:
        """Return the state as of the last look. It is the same object until there is news."""
        with _lock:
            old = self._snapshot
            if old is not None and not self.has_news:
                return old
            if self._is_outdated:
                code = (_imported(e) if type(e) is ClassName else e for e in self._code.values())
                self._usage = Usage([self._factory, *(self._factory or ()), *code], self._tracked)
                self._tracked = self._usage.tracked
                self._make_probes()
                self._is_outdated = False
            tracked: dict[int, Tracked] = {each.ref: each for each in self._tracked.values()}
            nodes = {number: self._node(each) for number, each in tracked.items()}
            modules = {name: self._item(each) for name, each in self._usage.namespaces.items()}
            classes = {token: self._item(each) for token, each in self._usage.classes.items()}
            imported = [name for name in modules if not pickling.is_never_imported(name)]
            roots = modules, classes, self._item(self._factory), imported
            blueprint = Blueprint(self.number, nodes, *roots, self._usage.updated)
            old_nodes, old_pickles = (old.blueprint.nodes, old.pickles) if old else ({}, {})
            pickles = {n: data for n, data in old_pickles.items() if nodes.get(n) is old_nodes[n]}
            self._snapshot = Snapshot(blueprint, tracked, pickles)
            self.has_news = False
            return self._snapshot

    def _node(self, tracked: Tracked) -> Node:
        if tracked.node is None:
            parts = {key: self._item(part) for key, part in tracked.given.items()}
            outline = values.outline(tracked.value)
            tracked.node = Node(tracked.name, outline, parts, tracked.is_whole, tracked.stamps)
        return tracked.node

    def _item(self, part: Any) -> Any:
        if values.is_atom(part):
            return part
        if (parts := values.group_parts(part)) is not None:
            return Group(map(self._item, (type(part), *parts)))
        return self._tracked[id(part)].ref


def _distinct(code: Iterable[Any]) -> dict[Any, Any]:
    """Key the code by code object, so that new copies of one lambda do not count as new code."""
    return {getattr(each, "__code__", each): each for each in code}


def _imported(class_name: str) -> Any:
    module, _, name = class_name.partition(":")
    return getattr(sys.modules.get(module), name, None)


def _author(after_envs: bool = False) -> Author:
    if after_envs:
        return Author.ENVS if threading.active_count() == 1 else Author.UNKNOWN
    return Author.UNKNOWN if _threads_in_envs - {threading.get_ident()} else Author.USER


def _watches() -> list[Watch]:
    return [watch for ref in list(OF_ENVS.values()) if (watch := ref()) is not None]


def run_envs(function: Callable[..., T], *args: Any) -> T:
    """Call a function that runs envs, so that their changes of globals do not count as edits."""
    if not OF_ENVS:
        return function(*args)
    watches, thread = _watches(), threading.get_ident()
    for watch in watches:
        watch.look_quickly()
    try:
        # A look that is under way must end first, or it would take the envs' writes for edits.
        with _lock:
            _threads_in_envs.add(thread)
        return function(*args)
    finally:
        try:
            for watch in watches:
                watch.look_quickly(after_envs=True)
        finally:
            _threads_in_envs.discard(thread)


def look_at_large(class_names: Sequence[str], after_envs: bool = False) -> None:
    """Check the large objects too, before or after a sampler runs envs of these classes here.

    The time of a change then tells its author, as it does for small objects.
    """
    for watch in _watches():
        if watch.has_large and watch.uses_any(class_names):
            watch.look(after_envs)
