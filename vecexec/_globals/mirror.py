"""A worker's side: making its objects equal to those that the caller has described.

The caller sends a `Blueprint`, with a `Node` for each object. For each node, the worker has a
*counterpart*: an object that its own imports have made, or else an unpickled copy. At first, a
counterpart *takes*, or copies, all of the caller's parts. Later it takes only those that the user
has edited, so what envs have done to the other parts stays. Counterparts change in place, because
envs keep references to them. "Our" and "ours" refer to this worker.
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

_LACKING = object()  # stands for a value whose pickle the caller has not sent yet


class _Taken(NamedTuple):
    """A part that a counterpart has taken: the caller's description of it, and its stamp."""

    item: Any
    stamp: int
    ours: Any  # our value of the part, just after we took it


class _Counterpart:
    def __init__(self, value: Any) -> None:
        self.value = value
        self.began_empty = values.is_container(value) and not value
        self.taken: dict[Any, _Taken] = {}
        self.node: Node | None = None  # the last node of which it has taken all parts

    def has_taken(self, key: Any, item: Any, stamp: int) -> bool:
        """Return whether we have this edit. Another sampler may have sent it with a later stamp."""
        old = self.taken.get(key)
        if old is None or abs(stamp) > old.stamp:
            return False
        return type(item) is type(old.item) and bool(item == old.item)

    def is_written(self, key: Any) -> bool:
        """Return whether our envs have changed this part, or for a new key, have added any key."""
        key = key if key in self.taken else ORDER
        old = self.taken.get(key)
        return old is not None and not values.is_same(key, old.ours, values.get(self.value, key))


class Answer(NamedTuple):
    wanted: set[int]  # the nodes whose pickles we need; the caller then calls `update` again
    refusals: list[str]
    changed: set[Any]  # the ids of the changed objects, and the changed keys
    # The (node, key) pairs that our envs write, for the caller's `Tracked.written`.
    written: set[tuple[int, Any]]


_blueprints: dict[int, Blueprint] = {}  # the latest of each watch
_factories: dict[int, list[Any]] = {}  # the factory of each watch
# By node. A module's globals may have two counterparts: the imported ones and a by-value copy.
_counterparts: dict[int, list[_Counterpart]] = {}
_claimed: set[int] = set()  # the ids of all objects that are counterparts


def update(news: Blueprint, pickles: dict[int, Any], watches: set[int]) -> Answer:
    """Apply a blueprint. Forget every watch that is not among `watches`, the ones still in use."""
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
    """Unpickle something that envs will use, and bring any code that comes with it up to date.

    If `watch` is given, the value is the factory of that watch.
    """
    if not in_worker():
        return pickling.loads(data)
    with HEARTBEAT.marked(STARTING):
        before = pickling.count_residents()
        value = pickling.loads(data, resident=True)
        if watch is not None:
            _factories[watch] = value
        if watch is not None or pickling.count_residents() != before:
            # Do this now, before envs can change what has just arrived.
            for blueprint in _blueprints.values():
                _Update(blueprint, {}).run()
    return value


@functools.cache
def _import(name: str) -> None:
    """Try to import a module. If it fails and is needed, unpickling reports the error later."""
    with contextlib.suppress(Exception, SystemExit):
        importlib.import_module(name)


def _own_roots(blueprint: Blueprint) -> Iterator[tuple[Any, Any]]:
    """Yield the number of each node that we can find by ourselves, with our object or None."""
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
    """An object could not be pickled or unpickled. The argument says why."""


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
        """Make `value` a counterpart of the node `number`, and queue it to take its parts."""
        known = _counterparts.setdefault(number, [])
        if not any(each.value is value for each in known):
            known.append(counterpart := _Counterpart(value))
            _claimed.add(id(value))
            self._queue.append((number, counterpart))

    def _take(self, number: int, counterpart: _Counterpart) -> None:
        """Take the node's parts that this counterpart lacks. Deletions come first."""
        node, value, taken = self._nodes[number], counterpart.value, counterpart.taken
        # One object may be opaque for one watch, and have parts for another that reads its package.
        # The first digest counts as taken, because a copy's own may differ, as when pickling drops
        # a cache.
        if digested := node.parts.get(DIGEST):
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
        """Take one part. Return False if that needs a pickle first, or is refused."""
        owner, node, watch = counterpart.value, self._nodes[number], self._blueprint.watch
        name, is_first = values.part_name(node.name, owner, key), key not in counterpart.taken
        ours = ABSENT if key is DIGEST else values.get(owner, key)
        set_up.AWAITED.get(watch, {}).pop(name, None)
        if key == "__globals__" and callable(owner):
            self._bind(item, ours)
            return True
        if item is ABSENT and isinstance(ours, types.ModuleType):
            return True  # it is a submodule that we have imported and the caller has not
        updated = self._blueprint.updated
        if is_first and key not in node.stamps and set_up.is_flag(owner, key, item, updated):
            set_up.leave_to_envs(watch, name, owner, key, item)
            return True
        try:
            # Editing a set's member or a dict's key to match the caller's would change its hash.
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
        """Return our value for the caller's `item`, or `_LACKING` if that needs a pickle.

        `ours` is what we now have in that place. With `may_serve`, it becomes the item's
        counterpart if it fits, so that no copy is needed.
        """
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
        """Return a copy of the caller's object, or ask for its pickle and return `_LACKING`."""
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
        """Clear the cache of each `functools.cache` function that uses something that changed."""
        changed = self._answer.changed
        for number in self._nodes if changed else ():
            for function in (each.value for each in _counterparts.get(number, ())):
                if hasattr(type(function), "cache_clear"):
                    walk = Walk(function)
                    if not changed.isdisjoint([*walk.words, *walk.reached]):
                        function.cache_clear()


def _overwrite(old: Any, new: Any, is_of_policy: bool) -> bool:
    """Copy the content of the opaque object `new` into `old`. Return whether that was possible."""
    if is_tensor(old):
        old.data = new.data
    elif type(old) is bytearray:
        old[:] = new
    elif isinstance(old, np.ndarray) and (old.shape, old.dtype) == (new.shape, new.dtype):
        old.flags.writeable = True
        old[...] = new
    # This is only safe for a policy. An env might hold a reference to one of the old attributes.
    elif is_of_policy and hasattr(old, "__dict__"):
        vars(old).clear()
        vars(old).update(vars(new))
        return digest(old) == digest(new)
    else:
        return False
    return True
