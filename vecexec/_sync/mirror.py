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
import re
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from vecexec._random.sources import diverge
from vecexec._sync import per_process, values
from vecexec._sync.tracking import FOUND, are_identical
from vecexec._sync.usage import Usage
from vecexec._sync.values import ABSENT, DIGEST, MEMBERS, ORDER
from vecexec._sync.watch import Blueprint, Group, Node, Ref
from vecexec._util import pickling
from vecexec._util.digest import digest, is_tensor
from vecexec._util.heartbeat import HEARTBEAT, STARTING, in_worker

_UNSEEN = -1  # the stamp of a part of our own that has not been compared with the caller's


class _Counterpart:
    def __init__(self, value: Any, stamps: dict[Any, int]) -> None:
        self.value = value
        self.stamps = stamps  # of the caller's edits that it has taken, by key
        self.began_empty = isinstance(value, dict | list | set) and not value
        self.node: Node | None = None  # the last one that it has fully taken


class Answer(NamedTuple):
    wanted: set[int]  # the nodes whose pickles are needed, after which `update` is called again
    refusals: list[str]
    changed: set[str]
    is_awaiting: bool = False  # see `per_process`


_blueprints: dict[int, Blueprint] = {}  # the latest of each watch
_factories: dict[int, list[Any]] = {}  # likewise
_counterparts: dict[int, list[_Counterpart]] = {}  # by node. A module may have a copy beside it.
_claimed: set[int] = set()  # the ids of their values


def update(blueprint: Blueprint, pickles: dict[int, Any], watches: set[int]) -> Answer:
    """`watches` are all that are still in use."""
    vars(sys.modules[pickling.SCRIPT])["__getattr__"] = pickling.script_attribute
    watch = blueprint.watch
    nodes = {n: node or _blueprints[watch].nodes[n] for n, node in blueprint.nodes.items()}
    _blueprints[watch] = blueprint._replace(nodes=nodes)
    _forget_unused(watches)
    return _Update(_blueprints[watch], pickles).run()


def _forget_unused(watches: set[int]) -> None:
    for watch in _blueprints.keys() - watches:
        del _blueprints[watch]
        _factories.pop(watch, None)
    unused = set(_counterparts).difference(*(each.nodes for each in _blueprints.values()))
    if unused:
        for number in unused:
            del _counterparts[number]
        _claimed.intersection_update(id(c.value) for each in _counterparts.values() for c in each)
        per_process.forget(unused)


def complaints(watch: int) -> list[str]:
    return per_process.complaints(_blueprints[watch].nodes)


def load(data: bytes) -> Any:
    """Unpickle a value for envs. Functions without a class keep the globals that they came with."""
    if pickling.has_classes(data):
        return load_resident(data)
    with HEARTBEAT.marked(STARTING):
        return pickling.loads(data)


def load_resident(data: bytes, watch: int | None = None) -> Any:
    """Unpickle code that envs will run. With `watch`, it is the factory of that one."""
    if not in_worker():
        return pickling.loads(data)
    with HEARTBEAT.marked(STARTING):
        before = len(pickling.RESIDENT_CLASSES), len(pickling.RESIDENT_GLOBALS)
        value = pickling.loads(data, resident=True)
        if watch is not None:
            _factories[watch] = value
        after = len(pickling.RESIDENT_CLASSES), len(pickling.RESIDENT_GLOBALS)
        if watch is not None or after != before:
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
        self._answer = Answer(set(), [], set())
        self._lacking = 0  # how often a pickle was needed that the caller has not sent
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
        return self._answer._replace(is_awaiting=bool(per_process.complaints(self._nodes)))

    def _bind(self, number: int, value: Any, is_as_found: bool = False) -> None:
        """Make `value` a counterpart. With `is_as_found`, it takes nothing but the user's edits."""
        known, node = _counterparts.setdefault(number, []), self._nodes[number]
        if any(each.value is value for each in known):
            return
        stamps = dict.fromkeys(node.stamps, FOUND) if is_as_found else {}
        if node.is_whole and not is_as_found and DIGEST not in node.parts:
            stamps = dict.fromkeys(values.parts(value), _UNSEEN)
        known.append(_Counterpart(value, stamps))
        _claimed.add(id(value))
        self._queue.append((number, known[-1]))

    def _take(self, number: int, counterpart: _Counterpart) -> None:
        """Take the parts whose stamps differ from ours. Those that are gone come first."""
        node, taken = self._nodes[number], counterpart.stamps
        keys = [*taken, *node.stamps] if node.is_whole else []
        gone = {key: ABSENT for key in keys if key not in node.parts}
        is_done = True
        for key, item in (gone | node.parts).items():
            stamp = node.stamps.get(key, 0)
            if stamp == taken.get(key, 0):
                if type(item) is Ref and item not in _counterparts:
                    self._link(item, values.reader(counterpart.value, key)())
            elif (is_done or key is not ORDER) and self._take_part(number, counterpart, key, item):
                taken[key] = stamp
            else:
                is_done = False
        counterpart.node = node if is_done else None

    def _link(self, number: int, ours: Any) -> None:
        """Envs have made this part here, and in the caller too, where the user may edit it."""
        if self._fits(self._nodes[number], ours):
            self._bind(number, ours, is_as_found=True)

    def _take_part(self, number: int, counterpart: _Counterpart, key: Any, item: Any) -> bool:
        """Return False if that needs a pickle, or is refused."""
        owner, node, lacking = counterpart.value, self._nodes[number], self._lacking
        ours = values.reader(owner, key)()
        is_first = counterpart.stamps.get(key, _UNSEEN) == _UNSEEN
        name = values.part_name(node.name, owner, key)
        part = per_process.Part(name, owner, key, ours, item, is_first)
        if key == "__globals__" and callable(owner):
            self._bind(item, ours)
            return True
        if per_process.claim(number, part, self._blueprint):
            return True
        try:
            if key is DIGEST:
                new = ours if ours == item else self._load(number)
            else:
                # A member that is hashed must not be made like another one.
                is_hashed = key is MEMBERS and isinstance(owner, set | dict)
                new = self._resolve(item, ours if is_first and not is_hashed else ABSENT)
        except _Uncopyable as reason:
            if counterpart.began_empty or key in dict(self._blueprint.set_up):
                return per_process.leave_to_envs(number, part)
            return self._refuse(
                f"{name} cannot be copied to a worker ({reason}). Pass it in a task or in params, "
                "or create it in the env's constructor."
            )
        if self._lacking > lacking:
            return False
        if new is ours or (type(owner) is set and owner == set(new)):
            return True
        if key is not DIGEST:
            values.put(owner, key, new)
        elif not _overwrite(owner, new, is_of_policy=self._blueprint.factory is None):
            return self._refuse(
                f"{name} has changed in place, which envs in workers cannot follow in a "
                f"{type(new).__name__}. Assign a new object to the variable, pass it in a task, "
                "or make a new executor or sampler."
            )
        self._answer.changed.add(name)
        return True

    def _refuse(self, text: str) -> bool:
        self._answer.refusals.append(text)
        return False

    def _resolve(self, item: Any, ours: Any) -> Any:
        """Our value for an item of a node. `ours` stands in its place, and serves if it fits."""
        if type(item) is Group:
            lacking, old = self._lacking, values.group_parts(ours) or ()
            old = (type(ours), *old)
            in_place = iter(old if type(ours) is not frozenset else ())
            new = [self._resolve(each, next(in_place, ABSENT)) for each in item]
            if self._lacking > lacking or are_identical(new, old):
                return ours
            return values.make_group(new[0], new[1:])
        if type(item) is not Ref:
            return ours if values.is_atom(ours) and repr(ours) == repr(item) else item
        if item not in _counterparts:
            node = self._nodes[item]
            value = ours if self._fits(node, ours) else self._load(item)
            if value is ABSENT:
                return ABSENT
            self._bind(item, value)
            if DIGEST in node.parts:  # a copy's digest may differ, as with a cache that is left out
                _counterparts[item][0].stamps[DIGEST] = node.stamps[DIGEST]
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
        """A copy of the caller's object, or ABSENT if we have yet to ask for its pickle."""
        data = self._pickles.get(number)
        if data is None:
            self._answer.wanted.add(int(number))
            self._lacking += 1
            return ABSENT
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
        words = {word for name in self._answer.changed for word in re.findall(r"\w+", name)}
        for number in self._nodes if words else ():
            for function in (each.value for each in _counterparts.get(number, ())):
                is_cached = hasattr(type(function), "cache_clear")
                if is_cached and not words.isdisjoint(Usage([("", function)]).words):
                    function.cache_clear()


def _overwrite(old: Any, new: Any, is_of_policy: bool) -> bool:
    """Give an opaque object the content of another, if that can be done. Return whether it can."""
    if is_tensor(old):
        old.data = new.data
    elif type(old) is bytearray:
        old[:] = new
    elif type(old) is np.ndarray and (old.shape, old.dtype) == (new.shape, new.dtype):
        old.flags.writeable = True
        old[...] = new
    elif is_of_policy and hasattr(old, "__dict__"):  # an env might hold one of the old attributes
        vars(old).clear()
        vars(old).update(vars(new))
        return digest(old) == digest(new)
    else:
        return False
    return True
