"""A worker's side: making its objects like those that the caller has described.

The worker has a *counterpart* of each of the caller's objects: what its own import has made, or an
unpickled copy. At first a counterpart takes all of the caller's parts. Later it takes only those
that the user has edited, so that what envs have done to the others stays. It changes in place, as
envs keep references to it.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import importlib
import sys
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from vecexec._code.walk import Walk
from vecexec._globals import set_up, values
from vecexec._globals.tracked import Group, Node, Ref
from vecexec._globals.values import ABSENT, DIGEST, MEMBERS, ORDER
from vecexec._globals.watch import Blueprint
from vecexec._random.sources import diverge
from vecexec._util import pickling
from vecexec._util.digest import digest, is_tensor
from vecexec._util.heartbeat import HEARTBEAT, STARTING, in_worker

_LACKING = object()  # in place of a value whose pickle the caller has yet to send


class _Taken(NamedTuple):
    item: Any
    stamp: int
    ours: Any  # the part as we have left it


class _Counterpart:
    def __init__(self, value: Any) -> None:
        self.value = value
        self.began_empty = values.is_container(value) and not value
        self.taken: dict[Any, _Taken] = {}
        self.node: Node | None = None  # the last one that it has fully taken

    def has_taken(self, key: Any, item: Any, stamp: int) -> bool:
        """Another user of this worker may have sent the same edit with a later stamp."""
        old = self.taken.get(key)
        if old is None or abs(stamp) > old.stamp:
            return False
        return type(item) is type(old.item) and bool(item == old.item)

    def is_written(self, key: Any) -> bool:
        """Whether our envs have changed this part, or if it is new, have added any."""
        key = key if key in self.taken else ORDER
        old = self.taken.get(key)
        return old is not None and not values.is_same(key, old.ours, values.get(self.value, key))


class Answer(NamedTuple):
    wanted: set[int]  # the nodes whose pickles are needed, after which `update` is called again
    refusals: list[str]
    changed: set[Any]  # the ids of the objects, and the keys
    written: set[tuple[int, Any]]  # for `Tracked.written`


_blueprints: dict[int, Blueprint] = {}  # the latest of each watch
_factories: dict[int, list[Any]] = {}  # likewise
_counterparts: dict[int, list[_Counterpart]] = {}  # by node. A module may have a copy beside it.
_claimed: set[int] = set()  # the ids of their values


def update(news: Blueprint, pickles: dict[int, Any], watches: set[int]) -> Answer:
    """`watches` are all that are still in use."""
    vars(sys.modules[pickling.SCRIPT])["__getattr__"] = pickling.script_attribute
    nodes = {n: node or _blueprints[news.watch].nodes[n] for n, node in news.nodes.items()}
    _blueprints[news.watch] = blueprint = news._replace(nodes=nodes)
    for by_watch in (_blueprints, _factories, set_up.AWAITED, set_up.COPIED_LISTS):
        for watch in by_watch.keys() - watches:
            del by_watch[watch]
    if unused := set(_counterparts).difference(*(each.nodes for each in _blueprints.values())):
        for number in unused:
            del _counterparts[number]
        _claimed.intersection_update(id(c.value) for each in _counterparts.values() for c in each)
    return _Update(blueprint, pickles).run()


def load(data: bytes, watch: int | None = None) -> Any:
    """Unpickle something for envs. With `watch`, it is the factory of that one."""
    if not in_worker():
        return pickling.loads(data)
    with HEARTBEAT.marked(STARTING):
        before = pickling.count_residents()
        value = pickling.loads(data, resident=True)
        if watch is not None:
            _factories[watch] = value
        if watch is not None or pickling.count_residents() != before:
            for blueprint in _blueprints.values():  # before envs can change what has come
                _Update(blueprint, {}).run()
    return value


@functools.cache
def _import(name: str) -> None:
    """If the module is needed after all, unpickling what needs it will report the error."""
    with contextlib.suppress(Exception, SystemExit):
        importlib.import_module(name)


def _own_roots(blueprint: Blueprint) -> Iterator[tuple[Any, Any]]:
    """The number of each node that we can find by ourselves, and our object or None."""
    for name in blueprint.imported:
        _import(name)
    for name, number in blueprint.modules.items():
        if name != pickling.SCRIPT:
            yield number, getattr(sys.modules.get(name), "__dict__", None)
        yield number, pickling.RESIDENT_GLOBALS.get(name)
    for token, number in blueprint.classes.items():
        yield number, pickling.resident_class(token)
    yield blueprint.factory, _factories.get(blueprint.watch)


class _Uncopyable(Exception):
    """The argument is the reason."""


class _Update:
    def __init__(self, blueprint: Blueprint, pickles: dict[int, Any]) -> None:
        self._blueprint = blueprint
        self._nodes: dict[int, Node] = blueprint.nodes
        self._pickles = pickles
        self._answer = Answer(set(), [], set(), set())
        self._queue = collections.deque(
            (number, each) for number in self._nodes for each in _counterparts.get(number, ())
        )

    def run(self) -> Answer:
        for number, ours in list(_own_roots(self._blueprint)):
            if ours is not None and number is not None:
                self._bind(number, ours)
        while self._queue:
            number, counterpart = self._queue.popleft()
            if counterpart.node is not self._nodes[number]:
                self._take(number, counterpart)
        self._clear_caches()
        return self._answer

    def _bind(self, number: int, value: Any) -> None:
        """Make `value` a counterpart."""
        known = _counterparts.setdefault(number, [])
        if not any(each.value is value for each in known):
            known.append(counterpart := _Counterpart(value))
            _claimed.add(id(value))
            self._queue.append((number, counterpart))

    def _take(self, number: int, counterpart: _Counterpart) -> None:
        """Take the parts that we have not taken yet. Those that are gone come first."""
        node, value, taken = self._nodes[number], counterpart.value, counterpart.taken
        # An object is opaque for one watch, and has parts for another that reads its package.
        if digested := node.parts.get(DIGEST):  # a copy's may differ, if it lacks a cache
            taken.setdefault(DIGEST, _Taken(digested, abs(node.stamps.get(DIGEST, 0)), digested))
        has_parts = node.is_whole and not digested
        keys = (taken.keys() - {DIGEST} or values.parts(value)) if has_parts else ()
        gone = {key: ABSENT for key in keys if key not in node.parts}
        is_done, have_envs_added = True, counterpart.is_written(ORDER)
        for key, item in (gone | node.parts).items():
            stamp, is_new = node.stamps.get(key, 0), key not in taken or key is ORDER
            if counterpart.has_taken(key, item, stamp):
                continue
            if stamp < 0 and (have_envs_added if is_new else counterpart.is_written(key)):
                self._answer.written.add((number, ORDER if is_new else key))
            elif (is_done or key is not ORDER) and self._take_part(number, counterpart, key, item):
                ours = item if key is DIGEST else values.get(value, key)
                taken[key] = _Taken(item, abs(stamp), ours)
                if key in gone:
                    del taken[key]
            else:
                is_done = False
        counterpart.node = node if is_done else None

    def _take_part(self, number: int, counterpart: _Counterpart, key: Any, item: Any) -> bool:
        """Return False if that needs a pickle, or is refused."""
        owner, node, watch = counterpart.value, self._nodes[number], self._blueprint.watch
        name, is_first = values.part_name(node.name, owner, key), key not in counterpart.taken
        ours = ABSENT if key is DIGEST else values.get(owner, key)
        set_up.AWAITED.get(watch, {}).pop(name, None)
        if key == "__globals__" and callable(owner):
            self._bind(item, ours)
            return True
        if item is ABSENT and isinstance(ours, types.ModuleType):
            return True  # a package's part that the caller has not imported
        updated = self._blueprint.updated
        if is_first and key not in node.stamps and set_up.is_flag(owner, key, item, updated):
            set_up.leave_to_envs(watch, name, owner, key, item)
            return True
        try:
            # A member that is hashed must not be made like another one.
            may_serve = is_first and not (key is MEMBERS and isinstance(owner, set | dict))
            new = self._load(number) if key is DIGEST else self._resolve(item, ours, may_serve)
        except _Uncopyable as reason:
            if node.stamps.get(key, 0) < 0 or counterpart.is_written(key):
                return True
            if counterpart.began_empty or key in updated:
                set_up.leave_to_envs(watch, name, owner, key)
                return True
            return self._refuse(
                f"{name} cannot be copied to a worker ({reason}). Pass it in a task or in params, "
                "or create it in the env's constructor."
            )
        if new is _LACKING or new is ours or (type(owner) is set and owner == set(new)):
            return new is not _LACKING
        if key is not DIGEST:
            values.put(owner, key, new)
        elif not _overwrite(owner, new, is_of_policy=self._blueprint.factory is None):
            return self._refuse(
                f"{name} has changed in place, which envs in workers cannot follow in a "
                f"{type(new).__name__}. Assign a new object to the variable, pass it in a task, "
                "or make a new executor or sampler."
            )
        if is_first and type(owner) is list and owner:
            set_up.COPIED_LISTS.setdefault(watch, {})[name] = owner, len(owner)
        self._answer.changed.update([id(owner), key])
        return True

    def _refuse(self, text: str) -> bool:
        self._answer.refusals.append(text)
        return False

    def _resolve(self, item: Any, ours: Any, may_serve: bool) -> Any:
        """Our value for an item. `ours` stands in its place, and `may_serve` if it fits."""
        if type(item) is Group:
            old = type(ours), *(values.group_parts(ours) or ())
            in_place = iter(old if type(ours) is not frozenset else ())
            new = [self._resolve(each, next(in_place, ABSENT), may_serve) for each in item]
            if any(each is _LACKING for each in new):
                return _LACKING
            return ours if values.are_identical(new, old) else values.make_group(new[0], new[1:])
        if type(item) is not Ref:
            return ours if values.is_atom(ours) and repr(ours) == repr(item) else item
        if item not in _counterparts:
            value = ours if may_serve and self._fits(self._nodes[item], ours) else self._load(item)
            if value is _LACKING:
                return value
            self._bind(item, value)
        known = [each.value for each in _counterparts[item]]
        return ours if any(ours is each for each in known) else known[0]

    def _fits(self, node: Node, ours: Any) -> bool:
        if ours is ABSENT or values.outline(ours) != node.outline:
            return False
        if DIGEST not in node.parts:
            return id(ours) not in _claimed
        is_free = id(ours) not in _claimed or values.is_constant(ours)
        return is_free and digest(ours) == node.parts[DIGEST]

    def _load(self, number: int) -> Any:
        """A copy of the caller's object."""
        data = self._pickles.get(number)
        if data is None:
            self._answer.wanted.add(int(number))
            return _LACKING
        if isinstance(data, str):
            raise _Uncopyable(data)
        try:
            value = pickling.loads(data, resident=True)
        except Exception as error:
            raise _Uncopyable(f"{type(error).__name__}: {error}") from error
        diverge([value])
        return value

    def _clear_caches(self) -> None:
        """Of functions under `functools.cache` that use something which has changed."""
        changed = self._answer.changed
        for number in self._nodes if changed else ():
            for function in (each.value for each in _counterparts.get(number, ())):
                if hasattr(type(function), "cache_clear"):
                    walk = Walk(function)
                    if not changed.isdisjoint([*walk.words, *walk.reached]):
                        function.cache_clear()


def _overwrite(old: Any, new: Any, is_of_policy: bool) -> bool:
    """Give an opaque object the content of another, if that can be done. Return whether it can."""
    if is_tensor(old):
        old.data = new.data
    elif type(old) is bytearray:
        old[:] = new
    elif isinstance(old, np.ndarray) and (old.shape, old.dtype) == (new.shape, new.dtype):
        old.flags.writeable = True
        old[...] = new
    elif is_of_policy and hasattr(old, "__dict__"):  # an env might hold one of the old attributes
        vars(old).clear()
        vars(old).update(vars(new))
        return digest(old) == digest(new)
    else:
        return False
    return True
