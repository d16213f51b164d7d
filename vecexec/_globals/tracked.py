"""Tracking one object in the caller: noticing its changes, and describing it for workers.

A `Watch` has a `Tracked` for each object. `values.py` explains parts, atoms, groups and opaque
objects.
"""

from __future__ import annotations

import enum
import functools
import itertools
import operator
import types
import weakref
from collections.abc import Callable, Container
from typing import Any, NamedTuple

import numpy as np

from vecexec._globals import values
from vecexec._globals.values import ABSENT, DIGEST, MEMBERS, ORDER
from vecexec._util.digest import Scan

# `operator.call` needs Python 3.11.
_call = getattr(operator, "call", operator.methodcaller("__call__"))
_counter = itertools.count(1)


class Author(enum.Enum):
    """Who has made a change in the caller's process."""

    USER = enum.auto()  # the change is sent to workers
    ENVS = enum.auto()  # the change stays in this process
    UNKNOWN = enum.auto()  # a worker takes the change, unless its own envs write that part too


class Ref(int):
    """The number of a tracked object, which stands for that object in a `Node`."""


class Group(tuple[Any, ...]):
    """A group's type followed by its parts, which stand for that group in a `Node`."""


class Node(NamedTuple):
    """The description of one object that a worker receives."""

    name: str
    outline: str
    parts: dict[Any, Any]  # each is an atom, a `Ref` or a `Group`
    is_whole: bool  # whether `parts` has all of the object's parts
    # A number for each edited part, whose size grows with each edit. It is negative if the author
    # is UNKNOWN.
    stamps: dict[Any, int]


class _Number:
    """Keeps an object's number the same for all executors and samplers that track the object."""

    given: weakref.WeakValueDictionary[int, _Number] = weakref.WeakValueDictionary()

    def __init__(self) -> None:
        self.ref = Ref(next(_counter))


class Tracked:
    """An object of which the code uses some parts, or all parts if `is_whole`.

    Attributes:
        given: its parts as they were at first, with the user's edits applied. Workers get these.
        written: the keys under which envs are known to write. ORDER stands for all new keys.
        size: the number of its parts. For an opaque object, 64 bytes count as one part.
        code: the classes and functions inside an opaque object.
        node: its cached description for workers. An edit resets this to None.
    """

    def __init__(self, value: Any, name: str, is_opaque: bool) -> None:
        self.value, self.name = value, name
        self.is_opaque = self.is_whole = is_opaque
        self.is_namespace = False  # whether it is a module's globals, which are never used whole
        self._keys: list[str] = []
        self._number = _Number.given.setdefault(id(value), _Number())
        self.ref = self._number.ref
        self.is_constant = is_opaque and values.is_constant(value)
        self.written: set[Any] = set()
        self.code: list[Any] = []
        self.node: Node | None = None
        self.stamps: dict[Any, int] = {}
        self._seen = self.given = self._read()

    @property
    def is_data(self) -> bool:
        """Whether the object is data inside one variable. Otherwise, each part is a variable."""
        return self.is_whole and not isinstance(self.value, type | types.FunctionType)

    def _read(self) -> dict[Any, Any]:
        if self.is_opaque:
            scan = Scan(self.value)
            self.size, self.code = scan.size // 64, scan.code
            return {DIGEST: scan.digest}
        if self.is_whole:
            parts = values.parts(self.value)
        else:
            parts = {key: values.get(self.value, key) for key in self._keys}
        self.size = len(parts) + len(parts.get(MEMBERS, ()))
        return parts

    def use(self, key: str) -> bool:
        """Track the part `key` too. Return whether it was not tracked before."""
        is_new = not self.is_whole and key not in self._keys
        if is_new:
            self._keys.append(key)
            self._widen({key: values.get(self.value, key)})
        return is_new

    def use_all(self) -> bool:
        is_new = not self.is_whole and not self.is_namespace
        if is_new:
            self.is_whole = True
            self._widen(self._read())
        return is_new

    def _widen(self, parts: dict[Any, Any]) -> None:
        self.node, self.given, self._seen = None, parts | self.given, parts | self._seen

    def look(self, author: Author, of_envs: Container[Any], note: Callable[[bool], None]) -> None:
        """Read the object again, and record what has changed as the work of `author`.

        Changes by envs are not recorded. If the author is UNKNOWN, a change under a key in
        `of_envs` or in `written` counts as the envs' too.

        If there is an edit, `note(is_relinked)` is called before the new reading replaces the old,
        so Ctrl-C cannot lose the edit. `is_relinked` says that the edit involves more than atoms,
        so that the code may now reach other objects.
        """
        before, now, edits = self._seen, self._read(), {}
        keys: Any = () if author is Author.ENVS else before | now
        if author is Author.UNKNOWN and ORDER in self.written:  # envs add keys, as to a cache
            keys = self.given
        for key in keys:
            is_envs = author is Author.UNKNOWN and (key in of_envs or key in self.written)
            old, new = before.get(key, ABSENT), now.get(key, ABSENT)
            if not is_envs and not values.is_same(key, old, new):
                edits[key] = new
        if edits:
            stamp = next(_counter) * (1 if author is Author.USER else -1)
            note(not all(map(values.is_atom, [*map(self.given.get, edits), *edits.values()])))
            # `gone` are the deleted keys that can be forgotten. A deleted key that envs had added
            # stays as ABSENT, so that workers delete it too. If the dict was cleared, workers clear
            # theirs.
            is_cleared = now.get(ORDER) == ()
            gone = {k for k in edits if k not in now and self.given.get(k, ABSENT) is not ABSENT}
            # A key that envs may have added, since its author was UNKNOWN, stays too.
            gone -= {k for k in gone if self.stamps.get(k, 0) < 0 < stamp}
            gone |= (self.given | edits).keys() - {ORDER} if is_cleared else set()
            stamps = self.stamps | dict.fromkeys(edits, stamp)
            self.node = None
            self.given = {k: part for k, part in (self.given | edits).items() if k not in gone}
            self.stamps = {key: each for key, each in stamps.items() if key not in gone}
        if author is Author.ENVS and ORDER in now and len(now) > len(before):
            self.written.add(ORDER)
        self._seen = now

    def reader(self) -> Callable[[], Any]:
        """Return a quick function whose result changes whenever this object does.

        The result also changes if a part that is not an atom is replaced by an equal object.
        """
        read = self._reader()
        kinds: set[Any] = {type(part) for part in self._seen.values() if not values.is_atom(part)}
        if self.is_opaque or all(kind.__eq__ is object.__eq__ for kind in kinds):
            return read
        # A shortcut for the most common case.
        if self.is_whole and type(value := self.value) is dict:
            return lambda: [*value, *value.values(), *map(id, value.values())]
        return lambda: ([*map(id, parts := read())], parts)

    def _reader(self) -> Callable[[], Any]:
        value, keys = self.value, self._keys
        if type(value) is np.ndarray and not value.dtype.hasobject and value.nbytes <= 1 << 17:
            return value.tobytes
        if self.is_opaque or type(value) is types.FunctionType or values.slots(type(value)):
            return lambda: [*(parts := self._read()), *parts.values()]
        if not self.is_whole:
            get = value.get if self.is_namespace else functools.partial(values.get, value)
            return lambda: [*map(get, keys)]
        if isinstance(value, dict):
            return lambda: [*value, *value.values()]
        if isinstance(value, values.COLLECTIONS):
            return functools.partial(list, value)
        return lambda: [*(parts := getattr(value, "__dict__", {})), *parts.values()]


class Probe:
    """Finds out quickly which objects have changed, by comparing their readers' results.

    Most of that work is one loop in C, so it is cheap enough to run at every step.
    """

    def __init__(self, readers: dict[Tracked, Callable[[], Any]]) -> None:
        self._objects, self._readers = list(readers), list(readers.values())
        self._last: list[Any] = [ABSENT] * len(self._readers)

    def is_quiet(self) -> bool:
        try:
            return [*map(_call, self._readers)] == self._last
        except Exception:  # comparing two arrays raises, so one was replaced
            return False

    def check(self, look: Callable[[Tracked], None]) -> None:
        now = [*map(_call, self._readers)]
        for tracked, old, new in zip(self._objects, self._last, now):
            if not is_equal(old, new):
                look(tracked)
        self._last = now


def is_equal(first: Any, second: Any) -> bool:
    try:
        return bool(first == second)
    except Exception:
        return False
