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
import types
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from vecexec._random import generators, global_rng
from vecexec._sync import usage, values
from vecexec._sync.values import ABSENT, ALL
from vecexec._sync.watch import FACTORY, Description, Group, News, Node, Ref
from vecexec._util import pickling
from vecexec._util.digest import digest
from vecexec._util.heartbeat import HEARTBEAT, STARTING, in_worker

_REMEDY = "Pass it in a task or in params, or create it in the env's constructor."


class _Counterpart:
    """`stamps` has those of the caller's edits that it has taken, by key."""

    def __init__(self, value: Any, is_settled: bool = False) -> None:
        self.value = value
        self.stamps: dict[Any, int] = {}
        self.is_settled = is_settled  # a key without a stamp is the envs' business
        self.began_empty = isinstance(value, dict | list | set) and not value
        self.node: Node | None = None  # the last one that it has fully taken

    def stamp(self, key: Any) -> int | None:
        """None for a key that has not been compared yet."""
        return self.stamps.get(key, 0 if self.is_settled else None)


class _Awaited(NamedTuple):
    """A flag or a handle that envs have set in the caller, and should set here too."""

    name: str
    owner: Any
    key: Any
    expected: Any  # ABSENT for anything

    def is_set(self) -> bool:
        if self.key is ALL:
            return bool(self.owner)
        found = values.reader(self.owner, self.key)()
        if self.expected is ABSENT:
            return found is not None and found is not ABSENT
        return type(found) is type(self.expected) and found == self.expected


class Answer(NamedTuple):
    wanted: list[int]  # the nodes whose pickles are needed, after which `update` is called again
    refusal: str
    has_changed: bool
    is_awaiting: bool


_descriptions: dict[int, Description] = {}  # the latest of each watch
_factories: dict[int, list[Any]] = {}  # likewise
_counterparts: dict[int, list[_Counterpart]] = {}  # by node. A module may have a copy beside it.
_claimed: set[int] = set()  # the ids of their values
_awaited: dict[tuple[int, Any], _Awaited] = {}


def update(news: News, pickles: dict[int, Any], watches: set[int]) -> Answer | None:
    """`watches` are all that are still in use. None: the `news` build on something that we lack."""
    vars(sys.modules[pickling.SCRIPT])["__getattr__"] = _script_attribute
    _forget_unused(watches)
    description, base, dropped = news
    if base is not None:
        old = _descriptions.get(description.watch)
        if old is None or old.time != base:
            return None
        nodes = {number: node for number, node in old.nodes.items() if number not in dropped}
        description = description._replace(nodes=nodes | description.nodes)
    _descriptions[description.watch] = description
    return _Update(description, pickles).run()


def _forget_unused(watches: set[int]) -> None:
    for watch in _descriptions.keys() - watches:
        del _descriptions[watch]
        _factories.pop(watch, None)
    unused = set(_counterparts).difference(*(each.nodes for each in _descriptions.values()))
    if unused:
        for number in unused:
            del _counterparts[number]
        for key in [key for key in _awaited if key[0] in unused]:
            del _awaited[key]
        _claimed.intersection_update(id(c.value) for each in _counterparts.values() for c in each)


def still_awaited(watch: int) -> list[str]:
    """The names of the flags and handles that envs have not set here."""
    nodes = _descriptions[watch].nodes
    return [each.name for key, each in _awaited.items() if key[0] in nodes and not each.is_set()]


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

    def count() -> int:
        return len(pickling.RESIDENT_CLASSES) + sum(map(len, pickling.RESIDENT_GLOBALS.values()))

    with HEARTBEAT.marked(STARTING):
        before, value = count(), pickling.loads(data, resident=True)
        if watch is not None:
            _factories[watch] = value
        if watch is not None or count() > before:  # before envs can change what has come
            for description in _descriptions.values():
                _Update(description, {}).run()
    return value


def _script_attribute(name: str) -> Any:
    """The `__getattr__` of a worker's `__main__`, for pickles that name a class of the script."""
    classes = [cls for cls in pickling.RESIDENT_CLASSES if cls.__module__ == pickling.SCRIPT]
    known = {cls.__qualname__: cls for cls in classes}
    known |= pickling.RESIDENT_GLOBALS.get(pickling.SCRIPT, {})
    if name.startswith("__") or name not in known:
        raise AttributeError(
            f"A worker has only those parts of the script that its envs use, and not {name!r}."
        )
    return known[name]


@functools.cache
def _import(name: str) -> None:
    """If the module is needed after all, unpickling what needs it will report the error."""
    with contextlib.suppress(Exception, SystemExit):
        importlib.import_module(name)


def _own_versions(place: usage.Place, watch: int) -> Iterator[Any]:
    way, name = place
    if place == FACTORY:
        yield _factories.get(watch)
    elif way == usage.COPIED_CLASS:
        cls = values.class_of_token(name)
        yield cls if cls is not None and cls in pickling.RESIDENT_CLASSES else None
    elif way == usage.IMPORTED_CLASS:
        module, _, path = name.partition(":")
        with contextlib.suppress(AttributeError):
            yield functools.reduce(getattr, path.split("."), sys.modules.get(module))
    else:
        yield pickling.RESIDENT_GLOBALS.get(name)
        if name != pickling.SCRIPT:
            yield getattr(sys.modules.get(name), "__dict__", None)


class _Wanted(Exception):
    """The caller has not sent a pickle that is needed."""


class _Uncopyable(Exception):
    """The argument is the reason."""


class _Update:
    def __init__(self, description: Description, pickles: dict[int, Any]) -> None:
        self._description = description
        self._nodes = description.nodes
        self._pickles = pickles
        self._set_up = {name for name, _ in description.set_up}
        self._wanted: dict[int, None] = {}
        self._refusal = ""
        self._changed: set[str] = set()  # names
        self._replaced: set[int] = set()
        self._queue: collections.deque[tuple[int, _Counterpart]] = collections.deque()

    def run(self) -> Answer:
        description = self._description
        for way, name in description.places:
            if way == usage.IMPORTED:
                _import(name)
        self._queue_all()
        for place, number in description.places.items():
            for ours in _own_versions(place, description.watch):
                is_known = any(each.value is ours for each in _counterparts.get(number, ()))
                if ours is not None and not is_known:
                    self._bind(number, ours)
        while self._queue:
            number, counterpart = self._queue.popleft()
            node = self._nodes[number]
            if counterpart.node is not node or self._replaced:
                counterpart.node = node if self._take(number, node, counterpart) else None
        self._clear_caches()
        is_awaiting = bool(still_awaited(description.watch))
        return Answer(list(self._wanted), self._refusal, bool(self._changed), is_awaiting)

    def _queue_all(self) -> None:
        self._queue += [(n, each) for n in self._nodes for each in _counterparts.get(n, ())]

    def _bind(self, number: int, value: Any, is_settled: bool = False) -> _Counterpart:
        counterpart = _Counterpart(value, is_settled)
        _counterparts.setdefault(number, []).append(counterpart)
        _claimed.add(id(value))
        self._queue.append((number, counterpart))
        return counterpart

    def _take(self, number: int, node: Node, counterpart: _Counterpart) -> bool:
        """Return whether nothing is left to do, as the methods for the three styles do."""
        if type(node.content) is dict:
            return self._take_keys(number, node, counterpart)
        if type(node.content) is list:
            return self._take_members(number, node, counterpart)
        return self._take_content(number, node, counterpart)

    def _take_keys(self, number: int, node: Node, counterpart: _Counterpart) -> bool:
        value, content = counterpart.value, node.content
        if node.is_whole:
            others = node.stamps if counterpart.is_settled else values.keys(value)
            content = content | {key: ABSENT for key in others if key not in content}
        is_copy = any(value is each for each in pickling.RESIDENT_GLOBALS.values())
        is_done = True
        for key, item in content.items():
            if key is ALL:
                continue
            stamp, taken = node.stamps.get(key, 0), counterpart.stamp(key)
            ours = values.reader(value, key)()
            if stamp == taken and not self._holds_replaced(item):
                self._link(item, ours)
            elif is_copy and ours is ABSENT and not stamp:  # it comes with the code that uses it
                is_done &= item is ABSENT
            elif self._take_part(number, counterpart, key, item, ours, taken is None):
                counterpart.stamps[key] = stamp
            else:
                is_done = False
        order = node.stamps.get(ALL, 0)
        if is_done and node.is_whole and order != counterpart.stamp(ALL):
            counterpart.stamps[ALL], counterpart.is_settled = order, True
            if isinstance(value, dict) and list(value) != list(node.content):
                value.update({key: value.pop(key) for key in node.content if key in value})
        return is_done

    def _take_part(
        self, number: int, counterpart: _Counterpart, key: Any, item: Any, ours: Any, is_first: bool
    ) -> bool:
        owner, node = counterpart.value, self._nodes[number]
        name = values.part_name(node.name, owner, key)
        _awaited.pop((number, key), None)
        if is_first and key in node.of_process and values.is_of_this_process(ours):
            return True  # or processes would write to each other's files
        if item is ABSENT and isinstance(ours, types.ModuleType):
            return True  # a package's part that the caller has not imported
        is_flag = type(item) is bool and (key, item) in self._description.set_up
        is_handle = type(item) is int and key in self._set_up
        if (is_flag and ours is (not item)) or (is_handle and ours is None):
            _awaited[number, key] = _Awaited(name, owner, key, item)
            return True
        try:
            new = self._resolve(item, ours if is_first else ABSENT)
        except _Wanted:
            return False
        except _Uncopyable as reason:
            if key not in self._set_up and not counterpart.began_empty:
                return self._refuse(f"{name} cannot be copied to a worker ({reason}). {_REMEDY}")
            _awaited[number, key] = _Awaited(name, owner, key, ABSENT)
            return True
        if new is not ours:
            values.put(owner, key, new)
            self._changed.add(name)
        return True

    def _take_members(self, number: int, node: Node, counterpart: _Counterpart) -> bool:
        stamp, taken = node.stamps.get(ALL, 0), counterpart.stamp(ALL)
        if stamp == taken and not self._holds_replaced(Group(node.content)):
            return True
        value = counterpart.value
        ours = values.members(value)
        is_aligned = taken is None and isinstance(value, list | collections.deque)
        try:
            new = self._resolve_each(node.content, ours if is_aligned else ())
        except _Wanted:
            return False
        except _Uncopyable as reason:
            if not counterpart.began_empty:
                return self._refuse(
                    f"{node.name} cannot be copied to a worker ({reason}). {_REMEDY}"
                )
            _awaited[number, ALL] = _Awaited(node.name, value, ALL, ABSENT)
            new = ours
        is_same = set(new) == value if type(value) is set else _are_same(new, ours)
        if not is_same:
            values.refill(value, new)
            self._changed.add(node.name)
        counterpart.stamps[ALL] = stamp
        return True

    def _take_content(self, number: int, node: Node, counterpart: _Counterpart) -> bool:
        stamp = node.stamps.get(ALL, 0)
        if stamp == counterpart.stamp(ALL):
            return True
        if digest(counterpart.value) != node.content:
            try:
                new = self._load(number)
            except _Wanted:
                return False
            except _Uncopyable as reason:
                return self._refuse(
                    f"{node.name} cannot be copied to a worker ({reason}). {_REMEDY}"
                )
            if not values.overwrite(counterpart.value, new):
                if not self._description.is_of_policy:
                    return self._refuse(
                        f"{node.name} has changed in place, which envs in workers cannot follow in "
                        f"a {type(new).__name__}. Assign a new object to the variable, pass it in "
                        "a task, or make a new executor or sampler."
                    )
                counterpart.value = new
                _claimed.add(id(new))
                self._replaced.add(number)
                self._queue_all()
            self._changed.add(node.name)
        counterpart.stamps[ALL] = stamp
        return True

    def _refuse(self, text: str) -> bool:
        self._refusal = self._refusal or text
        return False

    def _holds_replaced(self, item: Any) -> bool:
        if type(item) is Group:
            return bool(self._replaced) and any(map(self._holds_replaced, item))
        return type(item) is Ref and item in self._replaced

    # From an item of a node to our object

    def _resolve(self, item: Any, ours: Any) -> Any:
        """`ours` is what stands in its place here, and serves if it can be made like it."""
        if type(item) is Group:
            old = values.group_parts(ours) or ()
            new = self._resolve_each(item, old if type(ours) is not frozenset else ())
            return ours if _are_same(new, old) else values.make_group(*new)
        if type(item) is not Ref:
            return ours if values.is_atom(ours) and repr(ours) == repr(item) else item
        if item not in _counterparts:
            node = self._nodes[item]
            is_opaque = type(node.content) is str
            fits = self._fits(node, ours) and (not is_opaque or digest(ours) == node.content)
            counterpart = self._bind(item, ours if fits else self._load(item))
            if is_opaque:
                counterpart.stamps[ALL] = node.stamps.get(ALL, 0)
        known = [each.value for each in _counterparts[item]]
        return ours if any(ours is each for each in known) else known[0]

    def _resolve_each(self, items: Sequence[Any], ours: Sequence[Any]) -> list[Any]:
        """It goes on past a pickle that is wanted, so that all of those are asked for at once."""
        found, is_complete = [], True
        for index, item in enumerate(items):
            try:
                found.append(self._resolve(item, ours[index] if index < len(ours) else ABSENT))
            except _Wanted:
                is_complete = False
        if not is_complete:
            raise _Wanted
        return found

    def _fits(self, node: Node, ours: Any) -> bool:
        is_free = id(ours) not in _claimed or (
            type(node.content) is str and values.is_constant(ours)
        )
        return is_free and ours is not ABSENT and values.outline(ours) == node.outline

    def _link(self, item: Any, ours: Any) -> None:
        """Envs have made this part here, and in the caller too, where the user may edit it."""
        if type(item) is Ref and item not in _counterparts and self._fits(self._nodes[item], ours):
            self._bind(item, ours, is_settled=True)

    def _load(self, number: int) -> Any:
        data = self._pickles.get(number)
        if data is None:
            self._wanted[int(number)] = None
            raise _Wanted
        if isinstance(data, str):
            raise _Uncopyable(data)
        try:
            value = pickling.loads(data, resident=True)
        except Exception as error:
            raise _Uncopyable(f"{type(error).__name__}: {error}") from error
        key = global_rng.process_key()
        if key and generators.is_generator(value) and not generators.process_wide_name(value):
            generators.seed(value, generators.branch(value, key))  # or workers would repeat it
        return value

    def _clear_caches(self) -> None:
        """Of functions under `functools.cache` that use something which has changed."""
        words = {word for name in self._changed for word in re.findall(r"\w+", name)}
        for number in self._nodes if words else ():
            for function in (each.value for each in _counterparts.get(number, ())):
                is_cached = hasattr(type(function), "cache_clear")
                if is_cached and not words.isdisjoint(usage.Usage([("", function)]).words):
                    function.cache_clear()


def _are_same(first: Sequence[Any], second: Sequence[Any]) -> bool:
    return len(first) == len(second) and all(a is b for a, b in zip(first, second))
