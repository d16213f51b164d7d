"""The caller's side: watching all that some code uses, and describing it for workers."""

from __future__ import annotations

import time
import types
from typing import Any, NamedTuple

from vecexec._sync import code, values
from vecexec._sync.tracking import Clock, Probe, Tracked
from vecexec._sync.usage import Root, Usage, Used, distinct
from vecexec._util import pickling

# So many parts are read at every step. What does not fit is *large*, and is read at a step only
# while that takes no more than a share of the time. The first steps have some seconds besides, so
# that a loop which edits it in place fails at once.
_STEP_BUDGET = 2048
_LARGE_SHARE, _LARGE_SECONDS = 0.01, 0.25


class Ref(int):
    """In place of an object: the number of its node."""


class Group(tuple[Any, ...]):
    """In place of a group: its type, and its parts."""


class Node(NamedTuple):
    """One object, as a worker is told of it."""

    name: str
    outline: str
    parts: dict[Any, Any]  # each is an atom, a `Ref` or a `Group`
    is_whole: bool  # it has no other parts
    stamps: dict[Any, int]
    of_process: list[Any]  # the keys under which it has the caller's process id or temporary path


class Blueprint(NamedTuple):
    """All that a worker needs to make its objects like the caller's, but for pickles."""

    watch: int
    nodes: dict[int, Any]  # in a message, None stands for a node that the worker has
    imported: list[str]
    modules: dict[str, int]  # the numbers of the nodes that a worker can find by itself
    classes: dict[str, int]
    factory: int | None  # a policy has none
    set_up: set[tuple[str, Any]]

    def since(self, old: Blueprint) -> Blueprint:
        nodes = {n: None if old.nodes.get(n) is node else node for n, node in self.nodes.items()}
        return self._replace(nodes=nodes)


class Snapshot(NamedTuple):
    """A blueprint, and the objects behind it."""

    blueprint: Blueprint
    tracked: dict[int, Tracked]
    pickles: dict[int, bytes | str]  # of those that workers have asked for, or why there is none

    def pickle(self, number: int) -> bytes | str:
        if number not in self.pickles:
            value = _by_value(self.tracked[number].value)
            try:
                self.pickles[number] = pickling.Pickler.dumps(value, self.blueprint.imported)
            except Exception as error:
                self.pickles[number] = f"{type(error).__name__}: {error}"
        return self.pickles[number]

    def freeze(self) -> None:
        """Have it keep what its arrays hold now, as it will be delivered later."""
        for number, tracked in self.tracked.items():
            if values.DIGEST in tracked.seen and not values.is_constant(tracked.value):
                self.pickle(number)


def _by_value(old: Any) -> Any:
    """By a function's name, a worker would get its own, which the user has replaced."""
    if not code.is_followed_function(old):
        return old
    new = types.FunctionType(old.__code__, old.__globals__, None, old.__defaults__, old.__closure__)
    new.__qualname__ = old.__qualname__
    return new


class Watch:
    """`factory` is watched with all that it holds. A watch without one is a policy's.

    *When* a value has changed tells who has changed it. A `look` before envs run takes changes for
    the user's edits, which workers get. One after envs have run in this process takes them for the
    envs' own counters and caches, which stay here. Its times are ticks of the `Clock`.
    """

    def __init__(self, factory: list[Any] | None = None) -> None:
        self.number = next(Clock.ticks)
        self._factory = factory
        self._roots: dict[Any, Root] = {}
        self._tracked: dict[int, Tracked] = {}  # by the ids of their values
        self._snapshot: Snapshot | None = None
        self._described_at = self._edits_seen_until = 0
        self._born = time.perf_counter()
        self._spent_on_large = 0.0
        self._follow_new_code()

    def add(self, roots: list[Root], only: bool = False) -> None:
        """Watch what this code uses too, or with `only` in place of what was added before."""
        found = distinct(roots) if only else distinct(roots) | self._roots
        if found.keys() != self._roots.keys():
            self._roots = found
            self._follow_new_code()

    def look(self, by_user: bool) -> list[str]:
        """At everything. Return the names of what the user has edited."""
        probes = self._small, self._large, self._code
        edited = [name for probe in probes for name in self._look(probe, by_user)]
        if self._usage.is_outdated():
            self._follow_new_code()
        elif self._is_relinked:
            self._follow()
        return edited

    def is_quiet(self) -> bool:
        """Whether `look_at_step` would find nothing, and `snapshot` no news."""
        small = self._small
        if self.has_large or small.unreadable or self._edits_seen_until != Clock.last_edit:
            return False
        return small.time == Clock.last_change and small.is_unchanged()

    def look_at_step(self, by_user: bool) -> None:
        self._look(self._small, by_user)
        if len(self._small.parts) > self._too_many_parts:
            self._make_probes()
        if by_user and self.has_large:
            start = time.perf_counter()
            if self._spent_on_large < _LARGE_SECONDS + _LARGE_SHARE * (start - self._born):
                edited = self._look(self._large, by_user=None)
                self._spent_on_large += time.perf_counter() - start
                if edited:
                    raise ValueError(
                        f"{edited[0]} was edited in place between two steps, but is too large to "
                        "be read at each, so envs in workers may have missed the edit. Assign a "
                        "new object to the variable, or call reset() or set_tasks() after the edit."
                    )

    def _look(self, probe: Probe, by_user: bool | None) -> list[str]:
        """With None, a change is the user's unless envs have changed that object before."""
        suspects = probe.suspects()
        if probe.time != Clock.last_change:  # another watch may have seen a passing value
            suspects = probe.objects
        edited: list[str] = []
        for used in suspects if suspects is probe.objects else suspects + probe.unreadable:
            tracked = self._tracked[id(used.value)]
            is_users = not tracked.is_written_by_envs if by_user is None else by_user
            keys = tracked.look(used, is_users)
            if is_users:
                edited += [values.part_name(used.name, used.value, key) for key in keys]
            self._is_relinked |= tracked.relinked > self._followed_at
        probe.time = Clock.last_change
        return edited

    def _follow_new_code(self) -> None:
        self._has_new_code = True
        self._follow()

    def _follow(self) -> None:
        """Find what the code uses."""
        factory = [] if self._factory is None else [("env", self._factory)]
        usage = Usage([*factory, *self._roots.values()])
        tracked = {key: Tracked.of(used) for key, used in usage.objects.items()}
        for key, used in usage.objects.items():
            if not used.is_opaque or self._tracked.get(key) is not tracked[key]:
                tracked[key].look(used, by_user=True)
        self._usage, self._tracked = usage, tracked
        self._followed_at, self._is_relinked = next(Clock.ticks), False
        self._make_probes()

    def _make_probes(self) -> None:
        small: list[Used] = []
        large: list[Used] = []
        bare_functions: list[Used] = []  # only a reload changes those, so a step skips them
        budget = _STEP_BUDGET
        for key, used in self._usage.objects.items():
            size = self._tracked[key].size + 1 if used.is_whole else 0
            if used.is_constant:
                continue
            if used.is_whole and used.keys.keys() == set(values.OF_ANY_FUNCTION):
                bare_functions.append(used)
            elif size <= budget:
                small.append(used)
                budget -= size
            else:
                large.append(used)
        self._small, self._large, self._code = Probe(small), Probe(large), Probe(bare_functions)
        self.has_large = bool(large)
        self._too_many_parts = len(self._small.parts) + 2 * _STEP_BUDGET  # as a log grows

    def snapshot(self) -> Snapshot:
        """As of the last look. It is the same object until there is news for workers."""
        old = self._snapshot
        if old and not self._has_new_code and self._edits_seen_until == Clock.last_edit:
            return old
        self._edits_seen_until, everything = Clock.last_edit, self._tracked.values()
        if (
            old
            and not self._has_new_code
            and all(t.edited < self._described_at for t in everything)
        ):
            return old
        if any(each.relinked > self._followed_at for each in everything):
            self._follow()
        new = self._describe(old)
        self._described_at, self._has_new_code = next(Clock.ticks), False
        self._snapshot = old if old and old.blueprint == new.blueprint else new
        return self._snapshot

    def _describe(self, old: Snapshot | None) -> Snapshot:
        """Nodes that have not changed are those of the `old` one, so that `is` can tell."""
        old_nodes, old_pickles = (old.blueprint.nodes, old.pickles) if old else ({}, {})
        nodes = {}
        for key, used in self._usage.objects.items():
            tracked = self._tracked[key]
            before = old_nodes.get(tracked.number)
            is_current = max(tracked.changed, self._followed_at) < self._described_at
            node = before if is_current else self._node(used, tracked)
            nodes[tracked.number] = before if node == before else node
        blueprint = Blueprint(
            self.number,
            nodes,
            list(self._usage.imported),
            {name: self._item(each) for name, each in self._usage.modules.items()},
            {token: self._item(each) for token, each in self._usage.classes.items()},
            self._item(self._factory),
            self._usage.set_up,
        )
        pickles = {n: data for n, data in old_pickles.items() if nodes.get(n) is old_nodes[n]}
        return Snapshot(blueprint, {t.number: t for t in self._tracked.values()}, pickles)

    def _node(self, used: Used, tracked: Tracked) -> Node:
        keys = tracked.seen if used.is_whole or used.is_opaque else used.keys
        seen = {key: tracked.seen.get(key, values.ABSENT) for key in keys}
        parts = {key: self._item(part) for key, part in seen.items()}
        of_process = [key for key, part in seen.items() if values.is_of_this_process(part)]
        outline = values.outline(used.value)
        return Node(used.name, outline, parts, used.is_whole, tracked.stamps, of_process)

    def _item(self, part: Any) -> Any:
        if values.is_atom(part):
            return part
        if (parts := values.group_parts(part)) is not None:
            return Group(map(self._item, (type(part), *parts)))
        return Ref(self._tracked[id(part)].number)
