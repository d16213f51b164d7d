"""An *entry*: one global, class attribute, or item within one, as the caller has it now."""

from __future__ import annotations

import argparse
import collections
import contextlib
import functools
import types
from typing import Any, NamedTuple

from vecexec._base import own_code, pickling

_MAX_ITEMS = 256
_DICTS = (dict, collections.OrderedDict, collections.defaultdict)
_PICKLING = ("__reduce__", "__reduce_ex__", "__getstate__", "__setstate__", "__slots__")


class Owner(NamedTuple):
    """A module, or a class in it. `copied` if a worker gets its code by value, not by import."""

    module: str
    copied: bool
    cls: str = ""  # its qualified name, or its token if it is copied


Key = tuple[Owner, tuple[Any, ...]]  # the name in the owner, and then the keys of items


class Offer(NamedTuple):
    """What a worker is told of an entry, from which it sees whether it wants the value."""

    digest: str
    identity: int  # tells a change in place from a new object
    items: tuple[Any, ...] | None  # its keys, if each item has an entry of its own
    firm: bool  # a policy names it, so it replaces whatever the worker has made of it


def items_of(value: Any) -> dict[Any, Any] | None:
    """The items of a small dict, or the attributes of a plain object such as a configuration."""
    kind = type(value)
    if kind in _DICTS:
        items: dict[Any, Any] = value
    elif kind in (types.SimpleNamespace, argparse.Namespace) or _is_plain(kind):
        items = vars(value)
    else:
        return None
    fits = len(items) <= _MAX_ITEMS and {str, int}.issuperset(map(type, items))
    return items if fits else None


def is_tree(value: Any) -> bool:
    """Whether its items can be replaced one by one. Those of a graph refer to each other."""
    seen: set[int] = set()
    waiting, count = [value], 0
    while waiting and count <= _MAX_ITEMS:
        node = waiting.pop()
        if (items := items_of(node)) is not None:
            if id(node) in seen:
                return False
            seen.add(id(node))
            waiting += items.values()
            count += len(items)
        elif type(node) in (list, tuple, set) and any(map(_is_plain, set(map(type, node)))):
            return False
    return count <= _MAX_ITEMS


def _is_plain(cls: type) -> bool:
    return cls is not object and all(
        own_code.is_own_module(base.__module__) and vars(base).keys().isdisjoint(_PICKLING)
        for base in cls.__mro__[:-1]
    )


class _ForModules(pickling.Pickler):
    """Functions leave out their module's globals, which have entries of their own."""

    def choose_globals(self, home: str, named: dict[str, Any]) -> None:
        if not own_code.is_never_imported(home):
            named.clear()


class Entry:
    def __init__(self, owner: Owner, value: Any, offer: Offer) -> None:
        self.owner = owner
        self.value = value  # which also keeps another object from getting its identity
        self.offer = offer

    def freeze(self) -> None:
        """Have `data` be the value as it is now. Copied code brings its globals along anyway."""
        if not self.owner.copied:
            _ = self.data

    @functools.cached_property
    def data(self) -> bytes | None:
        """The value as it is when this is first read. None if it cannot be pickled."""
        with contextlib.suppress(Exception):
            if self.owner.copied:
                return pickling.dumps(self.value)
            return _ForModules.dumps(_by_value(self.value))
        return None


def _by_value(value: Any) -> Any:
    """By its name, a worker would get the very function that is out of date."""
    if type(value) is not types.FunctionType or not own_code.home(value):
        return value
    twin = types.FunctionType(
        value.__code__, value.__globals__, value.__name__, value.__defaults__, value.__closure__
    )
    twin.__qualname__, twin.__kwdefaults__ = value.__qualname__, value.__kwdefaults__
    vars(twin).update(vars(value))
    return twin
