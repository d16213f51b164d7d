"""Where the user's code lives in a worker, and what the worker knows of the caller's values.

Code from the user's modules lives in those modules, which the worker imports. Code that comes by
value, as all of the script's does, becomes *resident* if envs use it: it shares one namespace per
module, and later arrivals leave it as it is. In both places only `update` replaces a value.
"""

from __future__ import annotations

import functools
import importlib
import sys
import types
import weakref
from typing import Any, NamedTuple

from vecexec._mirror import items
from vecexec._mirror.entries import Key, Offer, Owner
from vecexec._mirror.items import ABSENT
from vecexec._mirror.scan import Scan, class_of_token, container_label, quick_digest
from vecexec._util import own_code, pickling
from vecexec._util.heartbeat import HEARTBEAT, STARTING, in_worker


class Known(NamedTuple):
    offer: Offer  # the last one
    mine: str | None  # the digest of our value just after it. None until we have one.
    shared: frozenset[Any] = frozenset()  # of a dict that grows: the keys that both had at first


class Twin(NamedTuple):
    """Our counterpart of one of the caller's objects, and the caller's digest that it follows."""

    value: Any
    digest: str


KNOWN: dict[Key, Known] = {}
TWINS: dict[int, Twin] = {}  # by identity

_namespaces: dict[str, dict[str, Any]] = {}
_resident: weakref.WeakSet[type] = weakref.WeakSet()


class ToStay(pickling.Arrival):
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
    with HEARTBEAT.marked(STARTING):
        value = pickling.loads(data, ToStay())
    for key, known in KNOWN.items():
        if known.mine is None and (found := look_up(key)) is not ABSENT:
            KNOWN[key] = known._replace(mine=digest_of(found, known.offer))
            if known.offer.identity:
                TWINS.setdefault(known.offer.identity, Twin(found, known.offer.digest))
    return value


def load(data: bytes) -> Any:
    """Unpickle a value for envs. A function alone keeps the globals that it was sent with."""
    if not in_worker():
        return pickling.loads(data)
    with HEARTBEAT.marked(STARTING):
        return load_factory(data) if pickling.has_classes(data) else pickling.loads(data)


def load_policy(data: bytes) -> Any:
    """Its classes and their globals are all new, unless envs use them too."""
    if not in_worker():
        return pickling.loads(data)
    with HEARTBEAT.marked(STARTING):
        return pickling.loads(data, _ForOneCall())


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
    for key in [key for key in KNOWN if key[0].copied]:
        del KNOWN[key]
    forget_unused_twins()


def forget_unused_twins() -> None:
    for identity in TWINS.keys() - {known.offer.identity for known in KNOWN.values()}:
        del TWINS[identity]


def digest_of(value: Any, offer: Offer) -> str:
    """Of our value, as the caller would compute it for such an offer."""
    if offer.items is not None:
        return container_label(value)
    return quick_digest(value) or Scan(value).digest


def look_up(key: Key, create: bool = False) -> Any:
    """Our value, or ABSENT. With `create`, a namespace is made if there is none yet."""
    owner, path = key
    if create and owner.copied and not owner.cls:
        _namespaces.setdefault(owner.module, {})
    return functools.reduce(items.get, path, _owner(owner))


def _owner(owner: Owner) -> Any:
    """A class, a module, or a dict of globals."""
    if owner.copied and owner.cls:
        cls = class_of_token(owner.cls)
        return cls if cls is not None and cls in _resident else ABSENT
    if owner.copied:
        return _namespaces.get(owner.module, ABSENT)
    found: Any = sys.modules.get(owner.module) or _import(owner.module) or ABSENT
    for name in owner.cls.split(".") if owner.cls else ():
        found = getattr(found, name, ABSENT)
    return found


@functools.cache
def _import(name: str) -> types.ModuleType | None:
    """If the module is needed after all, unpickling what needs it will report the error."""
    try:
        return importlib.import_module(name)
    except (Exception, SystemExit):
        return None
