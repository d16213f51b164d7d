"""Noticing that an object has changed, and remembering which of its parts the user has edited."""

from __future__ import annotations

import collections
import itertools
import operator
import types
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from vecexec._sync import values
from vecexec._sync.usage import Root, TooMuch, Usage, Used, code_in, identity
from vecexec._sync.values import ABSENT, ALL, Style
from vecexec._util.digest import Scan

_SMALL_ARRAY = 1 << 17  # bytes
_END = object()  # of a container's members in a `Probe`


class Clock:
    """It ticks with each change that is noticed, in any executor or sampler of the process."""

    ticks = itertools.count(1)
    last_change = 0
    last_edit = 0  # by the user


class Tracked:
    """One object, for all executors and samplers that use it.

    Attributes:
        number: what workers know it by.
        seen: its parts by key, a list of its members, or its digest, at the last look.
        stamps: when the user last edited each key. ALL stands for the whole, or for the order.
        changed, edited, reshaped: when anyone last changed it, when the user did, and when it last
            gained or lost a part that is no atom.
        is_written_by_envs: it has changed while envs ran.
    """

    _all: weakref.WeakValueDictionary[int, Tracked] = weakref.WeakValueDictionary()

    def __init__(self, value: Any, style: Style) -> None:
        self.value = value
        self.number = next(Clock.ticks)
        self.stamps: dict[Any, int] = {}
        self.changed = self.edited = self.reshaped = 0
        self.is_written_by_envs = False
        self.size = 0  # of an opaque value, in bytes
        self._begin(style)

    def _begin(self, style: Style) -> None:
        self.style = style
        self.seen: Any = {} if style is Style.KEYED else None
        self.stamps = {ALL: self.stamps.get(ALL, 0)}
        self._was_whole = False

    @classmethod
    def of(cls, used: Used) -> Tracked:
        """A dict that has once had other keys than atoms stays listed."""
        key = id(used.value)
        tracked = cls._all.get(key) or cls._all.setdefault(key, cls(used.value, used.style))
        if tracked.style is Style.LISTED and used.style is Style.KEYED:
            used.style, used.content = Style.LISTED, values.members(used.content)
        elif tracked.style is not used.style:
            tracked._begin(used.style)
            tracked.reshaped = next(Clock.ticks)
        return tracked

    def look(self, used: Used, by_user: bool, content: Any = None) -> bool:
        """Return whether the `used` parts have changed. `content` may have them already."""
        before, now = self.seen, self._read(used) if content is None else content
        if self.style is Style.KEYED:
            changes = self._compare(before, now, used.is_whole)
        elif before is None or _same(before, now):
            self.seen, changes = now, {}
        else:
            self.seen, changes = now, {ALL: [*before, *now] if type(now) is list else []}
        if changes:
            self.changed = Clock.last_change = tick = next(Clock.ticks)
            if not all(values.is_atom(part) for parts in changes.values() for part in parts):
                self.reshaped = tick
            if by_user:
                self.stamps = self.stamps | dict.fromkeys(changes, tick)
                self.edited = Clock.last_edit = tick
            else:
                self.is_written_by_envs = True
        return bool(changes)

    def _read(self, used: Used) -> Any:
        if self.style is Style.OPAQUE:
            scan = Scan(self.value)
            self.size = scan.size
            return scan.digest
        if self.style is Style.LISTED:
            return values.members(self.value)
        if used.is_whole and isinstance(self.value, dict):
            return dict(self.value)
        keys = values.keys(self.value) if used.is_whole else ()
        copied_globals = [key for key in used.content if not used.is_whole or type(key) is tuple]
        return {key: values.reader(self.value, key)() for key in (*keys, *copied_globals)}

    def _compare(self, before: dict[Any, Any], now: dict[Any, Any], is_whole: bool) -> Any:
        """For each key that has changed: the key, and the old and the new part."""
        keys = [*now, *(before.keys() - now.keys())] if is_whole else now
        changes: dict[Any, Any] = {}
        for key in keys:
            old, new = before.get(key, ABSENT), now.get(key, ABSENT)
            if old is not new and (key in before or self._was_whole):
                changes[key] = key, old, new
        if is_whole and self._was_whole and isinstance(self.value, dict) and [*before] != [*now]:
            changes[ALL] = ()
        self.seen = dict(now) if is_whole else before | now
        self._was_whole |= is_whole
        return changes


def _same(first: Any, second: Any) -> bool:
    if type(first) is str:
        return bool(first == second)
    return len(first) == len(second) and all(map(operator.is_, first, second))


class Probe:
    """Finds which of some objects may have changed, in 50 ns for each of their parts.

    It runs before every step, where a look at each object would cost as much as a cheap env does.
    So it reads all parts into one list, and compares that with the last one in a single loop in C.
    """

    def __init__(self, objects: Iterable[Used]) -> None:
        self.objects = list(objects)
        self.time = Clock.last_change  # up to which its owner knows of all changes
        self._readers: list[tuple[Used, Callable[[], Any]]] = []
        self._views: list[tuple[Used, Iterable[Any]]] = []  # they follow their containers
        self._arrays: list[Used] = []
        self._others: list[Used] = []  # only their digests can tell
        for used in self.objects:
            self._add(used)
        self._parts, self._bytes = self._read()

    def _add(self, used: Used) -> None:
        value = used.value
        if used.style is Style.OPAQUE:
            is_array = type(value) is np.ndarray and not value.dtype.hasobject
            (self._arrays if is_array and value.nbytes <= _SMALL_ARRAY else self._others).append(
                used
            )
            return
        keys = used.content
        views: list[Iterable[Any]] = []
        if type(value) is types.FunctionType:
            views = [vars(value).keys()]
        elif used.is_whole and isinstance(value, list | set | collections.deque):
            keys, views = [], [value]
        elif used.is_whole:
            mapping = value if isinstance(value, dict) else getattr(value, "__dict__", {})
            keys = [] if isinstance(value, type) else values.slots(type(value))
            views = [mapping.keys(), mapping.values()]
        self._readers += [(used, values.reader(value, key)) for key in keys]
        self._views += [(used, view) for view in views]

    def _read(self) -> tuple[list[Any], list[bytes]]:
        parts = [read() for _, read in self._readers]
        for _, view in self._views:
            parts += view
            parts.append(_END)
        return parts, [used.value.tobytes() for used in self._arrays]

    @property
    def size(self) -> int:
        return len(self._parts)

    def suspects(self) -> list[Used]:
        """Since the last call."""
        old_parts, old_bytes = self._parts, self._bytes
        self._parts, self._bytes = parts, data = self._read()
        found = self._others
        if data != old_bytes:
            found = found + self._arrays
        if len(parts) != len(old_parts):
            return self.objects
        if not all(map(operator.is_, parts, old_parts)):
            positions = itertools.compress(
                itertools.count(), map(operator.is_not, parts, old_parts)
            )
            found = found + self._owners(list(positions))
        return found

    def _owners(self, positions: list[int]) -> list[Used]:
        count = len(self._readers)
        found = [self._readers[position][0] for position in positions if position < count]
        if positions[-1] >= count:
            found += [used for used, _ in self._views]
        return list({id(used): used for used in found}.values())


class ChangeDetector:
    """Tells a sampler whether the task that an env holds is as good as one that is set anew.

    It is not if `set_task` may read a global that has changed. Where finding that out would take
    long, the answer is that one may have.
    """

    _LIMIT = 2000  # parts

    def __init__(self, roots: list[Root]) -> None:
        self._roots = {identity(root): root for root in roots}
        self._probe: Probe | None = None
        self._is_too_much = False
        self._edition = 0

    def edition(self, tasks: Any) -> int:
        """A number that is the last one again if nothing has changed."""
        if not self._is_too_much:
            roots = {identity(root): root for root in code_in(tasks)} | self._roots
            if self._probe and len(roots) == len(self._roots) and not self._probe.suspects():
                return self._edition
            self._roots = roots
            self._follow()
        self._edition += 1
        return self._edition

    def _follow(self) -> None:
        try:
            objects = Usage(self._roots.values(), self._LIMIT).objects.values()
        except TooMuch:
            self._is_too_much, self._probe = True, None
            return
        probe = Probe(used for used in objects if not used.is_constant)
        self._is_too_much = bool(probe.suspects())  # only their digests could tell
        self._probe = None if self._is_too_much else probe

    def overlook(self) -> None:
        """What has changed since the last `edition` was the work of envs."""
        if self._probe:
            self._probe.suspects()
