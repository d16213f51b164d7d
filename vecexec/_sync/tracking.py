"""Noticing that an object has changed, and remembering which of its parts the user has edited."""

from __future__ import annotations

import collections
import itertools
import operator
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from vecexec._sync import values
from vecexec._sync.usage import Root, TooMuch, Usage, Used, code_in, distinct
from vecexec._sync.values import ABSENT, DIGEST
from vecexec._util.digest import Scan

FOUND = 1  # the stamp of a part that is as it was at the first look
_SMALL_ARRAY = 1 << 17  # bytes
_call = getattr(operator, "call", lambda function: function())  # in C from Python 3.11 on


class Clock:
    """It ticks with each change that is noticed, by any executor or sampler of the process."""

    ticks = itertools.count(FOUND + 1)
    last_change = 0
    last_edit = 0  # by the user


class Tracked:
    """One object, for all executors and samplers that use it.

    Attributes:
        number: what workers know it by.
        seen: its parts at the last look.
        stamps: when the user last edited each part. One that envs have added has none.
        changed, edited, relinked: when anyone last changed it, when the user did, and when it last
            gained or lost a part that is no atom.
    """

    _all: weakref.WeakValueDictionary[tuple[int, bool], Tracked] = weakref.WeakValueDictionary()

    def __init__(self, value: Any) -> None:
        self.value = value
        self.number = next(Clock.ticks)
        self.seen: dict[Any, Any] = {}
        self.stamps: dict[Any, int] = {}
        self.changed = self.edited = self.relinked = 0
        self.size = 0  # in parts, where 64 bytes of an opaque object count as one
        self.is_written_by_envs = False
        self._was_whole = False

    @classmethod
    def of(cls, used: Used) -> Tracked:
        return cls._all.setdefault((id(used.value), used.is_opaque), cls(used.value))

    def look(self, used: Used, by_user: bool) -> list[Any]:
        """Return the keys under which the `used` parts have changed."""
        before, now = self.seen, self._read(used)
        if not self._was_whole and (found := now.keys() - before.keys()):
            before = now | before
            self.stamps = self.stamps | dict.fromkeys(found, FOUND)
        self.seen = now if used.is_whole else before | now
        self._was_whole |= used.is_whole
        changes = {
            key: (old, new)
            for key in before | now
            if not _same(key, old := before.get(key, ABSENT), new := self.seen.get(key, ABSENT))
        }
        if changes:
            self.changed = Clock.last_change = tick = next(Clock.ticks)
            if not all(map(values.is_atom, changes.values())):
                self.relinked = tick
            if by_user:
                self.stamps = self.stamps | dict.fromkeys(changes, tick)
                self.edited = Clock.last_edit = tick
            self.is_written_by_envs |= not by_user
        return list(changes)

    def _read(self, used: Used) -> dict[Any, Any]:
        if used.is_opaque:
            scan = Scan(self.value)
            self.size = scan.size // 64
            return {DIGEST: scan.digest}
        if not used.is_whole:
            return {key: values.reader(self.value, key)() for key in used.keys}
        parts = values.parts(self.value)
        self.size = len(parts) + len(parts.get(values.MEMBERS, ()))
        return parts


def _same(key: Any, old: Any, new: Any) -> bool:
    """The parts under special keys are made anew at each look."""
    if old is new or type(key) is not values.Special or old is ABSENT or new is ABSENT:
        return old is new
    return bool(old == new) if key is DIGEST else are_identical(old, new)


def are_identical(first: Any, second: Any) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))


def _copy(container: Any) -> Any:
    is_ordered = isinstance(container, (*values.COLLECTIONS, collections.OrderedDict))
    return container.copy() if is_ordered else dict(container)


class Probe:
    """Finds which of some objects may have changed, in 50 ns for each of their parts.

    It reads all parts into one list, and compares that with the last one in a single loop in C.
    """

    def __init__(self, objects: Iterable[Used]) -> None:
        self.objects = [used for used in objects if not used.is_constant]
        self.unreadable: list[Used] = []  # only their digests can tell
        self.time = -1  # up to which its owner knows of all changes
        self.parts: list[Any] = []
        self._bytes: list[bytes] = []
        self._readers: list[Callable[[], Any]] = []
        self._owners: list[Used] = []  # of the part that each reader gives
        self._views: list[Iterable[Any]] = []  # they follow their containers
        self._containers: list[Any] = []
        self._records: list[Any] = []
        self._arrays: list[Any] = []
        for used in self.objects:
            self._add(used, used.value)
        self._containers += map(vars, self._records)
        self._calls = [*self._readers, *(array.tobytes for array in self._arrays)]
        self.suspects()

    def _add(self, used: Used, value: Any) -> None:
        keys = [*used.keys]
        if used.is_opaque:
            is_array = type(value) is np.ndarray and not value.dtype.hasobject
            is_quick = is_array and value.nbytes <= _SMALL_ARRAY
            self._arrays.append(value) if is_quick else self.unreadable.append(used)
        elif used.is_whole and isinstance(value, values.COLLECTIONS):
            self._views.append(value)
            self._containers.append(value)
        elif used.is_whole and isinstance(value, dict | type):
            mapping = value if isinstance(value, dict) else vars(value)
            self._views += [mapping.keys(), mapping.values()]
            self._containers.append(mapping)
        elif used.is_whole:
            keys += values.slots(type(value))
            self._records += [value] if hasattr(value, "__dict__") else []
        self._readers += [values.reader(value, key) for key in keys]
        self._owners += [used] * len(keys)

    def is_unchanged(self) -> bool:
        """A quicker look, for every step, to which a part that is equal to the last is the same.

        Python compares containers with their copies in a fifth of the time that `suspects` takes.
        """
        try:
            return self._containers == self._copies and [*map(_call, self._calls)] == self._results
        except Exception:  # an array has taken the place of another
            return False

    def suspects(self) -> list[Used]:
        """The objects that may have changed since the last call, besides the `unreadable` ones."""
        old_parts, old_bytes = self.parts, self._bytes
        self.parts = parts = [read() for read in self._readers]
        for view in self._views:
            parts += view
            parts.append(ABSENT)  # or a member could move to the next one unnoticed
        for attributes in map(vars, self._records):
            parts += attributes
            parts += attributes.values()
        self._bytes = [*map(np.ndarray.tobytes, self._arrays)]
        self._copies = list(map(_copy, self._containers))
        self._results = parts[: len(self._readers)] + self._bytes
        if self._bytes == old_bytes and are_identical(parts, old_parts):
            return []
        count = len(self._readers)
        if self._bytes == old_bytes and are_identical(parts[count:], old_parts[count:]):
            return [*itertools.compress(self._owners, map(operator.is_not, parts, old_parts))]
        return self.objects


class ChangeDetector:
    """Tells a sampler whether the task that an env holds is as good as one that is set anew.

    It is not if `set_task` may read a global that has changed. Where finding that out would take
    long, the answer is that one may have.
    """

    _LIMIT = 2000  # parts

    def __init__(self, roots: list[Root]) -> None:
        self._roots = distinct(roots)
        self._probe: Probe | None = None
        self._is_too_much = False
        self._edition = 0

    def edition(self, tasks: Any) -> int:
        """A number that is the last one again if nothing has changed."""
        if not self._is_too_much:
            roots = distinct(code_in(tasks)) | self._roots
            if self._probe and len(roots) == len(self._roots) and not self._probe.suspects():
                return self._edition
            self._roots = roots
            try:
                self._probe = Probe(Usage(roots.values(), self._LIMIT).objects.values())
                self._is_too_much = bool(self._probe.unreadable)
            except TooMuch:
                self._is_too_much = True
        self._edition += 1
        return self._edition

    def overlook(self) -> None:
        """What has changed since the last `edition` was the work of envs."""
        if self._probe and not self._is_too_much:
            self._probe.suspects()
