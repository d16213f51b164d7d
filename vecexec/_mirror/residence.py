"""A worker's side: where the user's code lives in it, and taking the caller's changes.

Code from the user's modules lives in those modules, which the worker imports. Code that comes by
value, as all of the script's does, becomes *resident* if envs use it: it shares one namespace per
module, and later arrivals leave it as it is. In both places a value is replaced only when the
caller has changed it, so that what envs have made of the others is kept.
"""

from __future__ import annotations

import collections
import functools
import importlib
import logging
import sys
import types
import weakref
from typing import Any, NamedTuple, cast

import numpy as np

from vecexec._base import own_code, pickling
from vecexec._base.heartbeat import in_worker
from vecexec._base.trees import IMMUTABLE
from vecexec._mirror.entries import Key, Offer, Owner
from vecexec._mirror.scan import Scan, class_label, class_of_token, quick_digest

_ABSENT = object()
# What envs keep counts and logs in.
_TALLIES = {*IMMUTABLE, list, tuple, set, dict, np.ndarray, collections.deque, collections.Counter}


class _Known(NamedTuple):
    offer: Offer  # the last one
    mine: str | None  # the digest of our value just after it. None until we have one.


_namespaces: dict[str, dict[str, Any]] = {}
_resident: weakref.WeakSet[type] = weakref.WeakSet()
_known: dict[Key, _Known] = {}


class _ToStay(pickling.Arrival):
    """With `imported`, functions join the modules that they are from."""

    def __init__(self, imported: bool = False) -> None:
        self._imported = imported

    def namespace(self, home: str) -> dict[str, Any]:
        if self._imported and home != own_code.SCRIPT:
            return vars(importlib.import_module(home))
        return _namespaces.setdefault(home, {})

    def refills(self, cls: type, attributes: dict[str, Any]) -> bool:
        is_new = cls not in _resident
        _resident.add(cls)
        return is_new


class _ForOneCall(pickling.Arrival):
    def refills(self, cls: type, attributes: dict[str, Any]) -> bool:
        return cls not in _resident


def load_factory(data: bytes) -> Any:
    """Unpickle code that envs will run."""
    if not in_worker():
        return pickling.loads(data)
    value = pickling.loads(data, _ToStay())
    for key, (offer, mine) in _known.items():
        if mine is None and (found := _look_up(key)) is not _ABSENT:
            _known[key] = _Known(offer, _digest(found, offer))
    return value


def load(data: bytes) -> Any:
    """Unpickle a value for envs. A function alone keeps the globals that it was sent with."""
    return (
        load_factory(data) if in_worker() and pickling.has_classes(data) else pickling.loads(data)
    )


def load_policy(data: bytes) -> Any:
    """Its classes and their globals are all new, unless envs use them too."""
    return pickling.loads(data, _ForOneCall()) if in_worker() else pickling.loads(data)


def script_attribute(name: str) -> Any:
    """The `__getattr__` of a worker's `__main__`, for pickles that name a class of the script."""
    if name.startswith("__"):
        raise AttributeError(name)
    classes = {cls.__qualname__: cls for cls in _resident if cls.__module__ == own_code.SCRIPT}
    try:
        return (classes | _namespaces.get(own_code.SCRIPT, {}))[name]
    except KeyError:
        raise AttributeError(
            f"A worker has only those parts of the script that its envs name, and not {name!r}."
        ) from None


def move_out() -> None:
    """Forget the code that came by value, once no env uses it."""
    _namespaces.clear()
    _resident.clear()
    for key in [key for key in _known if key[0].copied]:
        del _known[key]


def update(offers: dict[Key, Offer], values: dict[Key, bytes | None], modest: bool) -> list[Key]:
    """Take the caller's changes. Return the entries that it must add to `values` for that.

    With `modest`, the caller steps envs too. A tally that has changed both there and here is then
    taken to be the work of envs, and ours stays.
    """
    wanted: set[Key] = set()
    settled: set[Key] = set()  # whose items need no look of their own
    for key, offer in offers.items():
        container = key[0], key[1][:-1]
        known = _known.get(key)
        if container in wanted:
            wanted.add(key)
            continue
        if container in settled:
            settled.add(key)
        elif known is not None and _is_unchanged(known.offer, offer):
            _known[key] = _Known(offer, known.mine)
            continue
        elif _keeps_ours(key, offer, known, modest and not offer.firm):
            _known[key] = _Known(offer, "changed")
            settled.add(key)
            continue
        elif _needs_value(key, offer, known):
            if key not in values:
                wanted.add(key)
                continue
            _take(key, values[key], known is not None and known.offer.identity == offer.identity)
            settled.add(key)
        found = _look_up(key)
        _known[key] = _Known(offer, None if found is _ABSENT else _digest(found, offer))
    return [key for key in offers if key in wanted and (key[0], key[1][:-1]) not in wanted]


def _is_unchanged(old: Offer, new: Offer) -> bool:
    is_same_container = (old.identity, old.items) == (new.identity, new.items)
    return old.digest == new.digest and (new.items is None or is_same_container)


def _keeps_ours(key: Key, offer: Offer, known: _Known | None, modest: bool) -> bool:
    if not modest or known is None or known.mine is None:
        return False
    ours = _look_up(key)
    return type(ours) in _TALLIES and _digest(ours, known.offer) != known.mine


def _needs_value(key: Key, offer: Offer, known: _Known | None) -> bool:
    """If it does not, and it is a container, this removes the items that the caller has."""
    owner, path = key
    ours = _look_up(key)
    if ours is _ABSENT:
        # What is missing from copied code comes with the code that names it.
        has_place = _look_up((owner, path[:-1])) is not _ABSENT
        return has_place and (len(path) > 1 or bool(owner.cls) or not owner.copied)
    if _digest(ours, offer) != offer.digest:
        return True
    if offer.items is None:
        return False
    if known is not None and known.offer.identity != offer.identity:
        return True
    items = _contents(ours)
    for name in set((known and known.offer.items) or items).difference(offer.items):
        items.pop(name, None)
    return False


def _digest(value: Any, offer: Offer) -> str:
    if offer.items is not None:
        return class_label(type(value))
    return quick_digest(value) or Scan(value).digest


def _owner(owner: Owner) -> Any:
    """A class, a module, or a dict of globals."""
    if owner.copied and owner.cls:
        cls = class_of_token(owner.cls)
        return cls if cls is not None and cls in _resident else _ABSENT
    if owner.copied:
        return _namespaces.get(owner.module, _ABSENT)
    found: Any = sys.modules.get(owner.module) or _import(owner.module) or _ABSENT
    for name in owner.cls.split(".") if owner.cls else ():
        found = getattr(found, name, _ABSENT)
    return found


@functools.cache
def _import(name: str) -> types.ModuleType | None:
    """If the module is needed after all, unpickling what needs it will report the error."""
    try:
        return importlib.import_module(name)
    except (Exception, SystemExit):
        return None


def _contents(container: Any) -> Any:
    return container if isinstance(container, dict) else getattr(container, "__dict__", {})


def _look_up(key: Key) -> Any:
    found = _owner(key[0])
    for name in key[1]:
        found = _contents(found).get(name, _ABSENT)
    return found


def _take(key: Key, data: bytes | None, in_place: bool) -> None:
    owner, path = key
    try:
        if data is None:
            raise TypeError("it cannot be pickled")
        new = pickling.loads(data, _ToStay(imported=not owner.copied))
    except Exception as error:
        logging.getLogger("vecexec").warning(
            "A worker keeps its own %s of %s, as the caller's did not arrive: %r",
            *(path[0], owner.module, error),
        )
        return
    old, container = _look_up(key), _look_up((owner, path[:-1]))
    if type(old) is type(new) and _overwrite(old, new, in_place):
        return
    if isinstance(container, type):
        setattr(container, path[-1], new)
    else:
        _contents(container)[path[-1]] = new


def _overwrite(old: Any, new: Any, in_place: bool) -> bool:
    """Change `old` as the caller has changed its value, for envs that hold on to it."""
    if type(old) is types.FunctionType:  # other modules may have imported it
        is_same = old.__globals__ is new.__globals__ and old.__qualname__ == new.__qualname__
        if not is_same or old.__closure__ or new.__closure__ or "<" in old.__qualname__:
            return False
        old.__code__ = new.__code__
        old.__defaults__, old.__kwdefaults__ = new.__defaults__, new.__kwdefaults__
    elif not in_place or old is new:
        return False
    elif type(old) is np.ndarray:
        if (old.shape, old.dtype) != (new.shape, new.dtype) or not old.flags.writeable:
            return False
        old[...] = new
    elif isinstance(old, dict | set | list | bytearray | collections.deque):
        old.clear()
        if isinstance(old, dict | set):
            old.update(new)
        else:
            old.extend(new)
    elif "torch" in sys.modules and isinstance(old, sys.modules["torch"].Tensor):
        old.data = new.data
    elif _is_all_in_its_dict(new):
        vars(old).clear()
        vars(old).update(vars(new))
    else:
        return False
    return True


def _is_all_in_its_dict(value: Any) -> bool:
    """Not so for an instance of a class that is written in C, or that has slots."""
    if not hasattr(value, "__dict__") or isinstance(value, type | types.ModuleType):
        return False
    has_slots = any(vars(base).get("__slots__") for base in type(value).__mro__)
    is_python: bool = cast(Any, type(value)).__new__ is object.__new__
    return is_python and not has_slots
