"""The caller's side: watching all that some code uses, and describing it for workers."""

from __future__ import annotations

import itertools
import time
import types
from typing import Any, NamedTuple

from vecexec._sync import values
from vecexec._sync.tracking import Clock, Probe, Tracked
from vecexec._sync.usage import IMPORTED, Place, Root, Usage, Used, identity
from vecexec._sync.values import Style
from vecexec._util import pickling
from vecexec._util.trees import IMMUTABLE

FACTORY: Place = ("factory", "")  # the list of an executor's or sampler's factories and hooks

# So many parts are read at every step, where 64 bytes of an array count as one. What does not fit
# is *large*, and is read at a step only while that takes no more than a share of the time.
_STEP_BUDGET = 2048
_LARGE_SHARE = 0.01

_numbers = itertools.count()


class Ref(int):
    """In place of a part that is neither an atom nor a group: the number of its node."""


class Group(tuple[Any, ...]):
    """In place of a group: its parts."""


class Node(NamedTuple):
    """One object, as a worker is told of it."""

    name: str
    outline: str
    content: Any  # parts by key, a list of members, or a digest
    is_whole: bool  # it has no other keys
    stamps: dict[Any, int]
    of_process: list[Any]  # the keys under which it has the caller's process id or temporary path


class Description(NamedTuple):
    """All that a worker needs to make its objects like the caller's, but for pickles."""

    watch: int
    time: int
    nodes: dict[int, Node]
    places: dict[Place, int]
    set_up: set[tuple[str, Any]]
    is_of_policy: bool

    def since(self, old: Description | None) -> News:
        if old is None:
            return News(self, None, set())
        new = {
            number: each for number, each in self.nodes.items() if old.nodes.get(number) is not each
        }
        return News(self._replace(nodes=new), old.time, old.nodes.keys() - self.nodes.keys())


class News(NamedTuple):
    """A description without the nodes that the one of the time `base` had, and what it had more."""

    description: Description
    base: int | None
    dropped: set[int]


class Snapshot(NamedTuple):
    """A description, and the objects behind it."""

    description: Description
    tracked: dict[int, Tracked]
    pickles: dict[int, bytes | str]  # of those that workers have asked for, or why there is none

    def pickle(self, number: int) -> bytes | str:
        if number not in self.pickles:
            imported = {name for way, name in self.description.places if way == IMPORTED}
            try:
                value = _by_value(self.tracked[number])
                self.pickles[number] = pickling.Pickler.dumps(value, imported)
            except Exception as error:
                self.pickles[number] = f"{type(error).__name__}: {error}"
        return self.pickles[number]

    def freeze(self) -> None:
        """Have it keep what its arrays hold now, as it will be delivered later."""
        for number, tracked in self.tracked.items():
            if tracked.style is Style.OPAQUE and not values.is_constant(tracked.value):
                self.pickle(number)


def _by_value(tracked: Tracked) -> Any:
    """By its name, a worker might get no function, if the module has been reloaded."""
    old = tracked.value
    if type(old) is not types.FunctionType or "__code__" not in tracked.seen:
        return old
    new = types.FunctionType(old.__code__, old.__globals__, None, old.__defaults__, old.__closure__)
    new.__qualname__ = old.__qualname__
    return new


class Watch:
    """`factory` is watched with all that it holds. A watch without one is a policy's.

    *When* a value has changed tells who has changed it. A `look` before envs run takes changes for
    the user's edits, which workers get. One after envs have run in this process takes them for the
    envs' own counters and caches, which stay here.
    """

    def __init__(self, factory: list[Any] | None = None) -> None:
        self.number = next(_numbers)
        self._factory = factory
        self._roots: dict[Any, Root] = {}
        self._tracked: dict[int, Tracked] = {}  # by the ids of their values
        self._snapshot: Snapshot | None = None
        self._snapshot_time = self._last_edit = self._followed = self._reshaped = 0
        self._has_new_code = True
        self._born = time.perf_counter()
        self._spent_on_large = 0.0
        self._follow()

    def add(self, roots: list[Root], only: bool = False) -> None:
        """Watch what this code uses too, or with `only` in place of what was added before."""
        found = {identity(root): root for root in roots}
        found = found if only else found | self._roots
        if found.keys() != self._roots.keys():
            self._roots, self._has_new_code = found, True
            self._follow()

    @property
    def has_large(self) -> bool:
        return bool(self._large.objects)

    def look(self, by_user: bool) -> None:
        """At everything."""
        for probe in (self._small, self._large, self._code):
            self._look(probe, by_user)
        is_outdated = self._usage.is_outdated()
        self._has_new_code |= is_outdated
        if is_outdated or self._reshaped > self._followed:
            self._follow()

    def edited(self) -> list[str]:
        """Look, and return the names of what has changed since the last look."""
        start, usage, tracked = next(Clock.ticks), self._usage, self._tracked
        self.look(by_user=True)
        names = []
        for key, used in usage.objects.items():
            keys = [each for each, stamp in tracked[key].stamps.items() if stamp > start]
            if used.is_namespace or isinstance(used.value, type):
                names += [values.part_name(used.name, used.value, each) for each in keys]
            elif keys:
                names.append(used.name)
        return names

    def look_at_step(self, by_user: bool) -> None:
        self._look(self._small, by_user)
        if self._small.size > 2 * _STEP_BUDGET:
            self._make_probes()
        if by_user and self._large.objects:
            start = time.perf_counter()
            if self._spent_on_large < _LARGE_SHARE * (start - self._born):
                self._refuse_large_edits()
                self._spent_on_large += time.perf_counter() - start

    def _look(self, probe: Probe, by_user: bool | None) -> list[str]:
        """Return the names of what the user has edited. None: whatever envs never write is that."""
        suspects = probe.suspects()
        if (
            probe.time != Clock.last_change
        ):  # another watch may have seen a value that is gone again
            changed = (u for u in probe.objects if self._tracked[id(u.value)].changed > probe.time)
            suspects = [*suspects, *changed]
        edited = []
        for used in suspects:
            tracked = self._tracked[id(used.value)]
            is_users = not tracked.is_written_by_envs if by_user is None else by_user
            if tracked.look(used, is_users) and is_users:
                edited.append(used.name)
            self._reshaped = max(self._reshaped, tracked.reshaped)
        probe.time = Clock.last_change
        return edited

    def _refuse_large_edits(self) -> None:
        """Envs in workers may have taken steps since such an edit, without seeing it."""
        edited = self._look(self._large, by_user=None)
        if edited:
            raise ValueError(
                f"{edited[0]} was edited in place between two steps, but is too large to be read "
                "at each, so envs in workers may have missed the edit. Assign a new object to the "
                "variable instead, or call reset() or set_tasks() after the edit."
            )

    def _follow(self) -> None:
        """Find what the code uses."""
        factory = [] if self._factory is None else [("env", self._factory)]
        usage, known = Usage([*factory, *self._roots.values()]), self._tracked
        tracked = {key: Tracked.of(used) for key, used in usage.objects.items()}
        for key, used in usage.objects.items():
            if used.style is not Style.OPAQUE or known.get(key) is not tracked[key]:
                tracked[key].look(used, not tracked[key].is_written_by_envs, used.content)
        self._usage, self._tracked = usage, tracked
        self._followed, self._reshaped = next(Clock.ticks), 0
        self._make_probes()

    def _make_probes(self) -> None:
        small, large, code = [], [], []
        budget = _STEP_BUDGET
        for key, used in self._usage.objects.items():
            tracked = self._tracked[key]
            size = len(tracked.seen) if used.style is not Style.OPAQUE else tracked.size // 64
            if used.is_constant:
                continue
            if type(used.value) is types.FunctionType and all(map(_is_special, used.content)):
                code.append(used)
            elif used.is_namespace:
                small.append(used)
            elif size < budget:
                small.append(used)
                budget -= size + 1
            else:
                large.append(used)
        self._small, self._large, self._code = Probe(small), Probe(large), Probe(code)

    def snapshot(self) -> Snapshot:
        """As of the last look. It is the same object until there is news for workers."""
        old = self._snapshot
        if old and self._last_edit == Clock.last_edit and not self._has_new_code:
            return old
        self._last_edit = Clock.last_edit
        if any(tracked.reshaped > self._followed for tracked in self._tracked.values()):
            self._follow()
        is_edited = any(each.edited > self._snapshot_time for each in self._tracked.values())
        if old is None or is_edited or self._has_new_code:
            self._snapshot = old = self._describe(old)
            self._has_new_code = False
        return old

    def _describe(self, old: Snapshot | None) -> Snapshot:
        """Nodes that have not changed are those of the `old` one, so that `is` can tell."""
        old_nodes = old.description.nodes if old else {}
        is_same_code = self._followed < self._snapshot_time
        nodes, pickles = {}, {}
        for key, used in self._usage.objects.items():
            tracked = self._tracked[key]
            node = before = old_nodes.get(tracked.number)
            if node is None or not is_same_code or tracked.changed > self._snapshot_time:
                node = self._node(used, tracked)
            if old and node == before:
                node = old_nodes[tracked.number]
                if tracked.number in old.pickles:
                    pickles[tracked.number] = old.pickles[tracked.number]
            nodes[tracked.number] = node
        roots = self._usage.places | ({} if self._factory is None else {FACTORY: self._factory})
        places = {place: self._tracked[id(value)].number for place, value in roots.items()}
        self._snapshot_time = next(Clock.ticks)
        is_of_policy = self._factory is None
        description = Description(
            self.number, self._snapshot_time, nodes, places, self._usage.set_up, is_of_policy
        )
        return Snapshot(
            description, {each.number: each for each in self._tracked.values()}, pickles
        )

    def _node(self, used: Used, tracked: Tracked) -> Node:
        content, of_process = tracked.seen, []
        if tracked.style is Style.KEYED:
            keys = content if used.is_whole else used.content
            of_process = [key for key in keys if values.is_of_this_process(content.get(key))]
            content = {key: self._item(content.get(key, values.ABSENT)) for key in keys}
        elif tracked.style is Style.LISTED and not IMMUTABLE.issuperset(map(type, content)):
            content = list(map(self._item, content))
        outline = values.outline(used.value)
        return Node(used.name, outline, content, used.is_whole, tracked.stamps, of_process)

    def _item(self, part: Any) -> Any:
        if values.is_atom(part):
            return part
        if (parts := values.group_parts(part)) is not None:
            return Group(map(self._item, parts))
        return Ref(self._tracked[id(part)].number)


def _is_special(key: Any) -> bool:
    return type(key) is str and key.startswith("__")
