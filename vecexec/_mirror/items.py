"""The items of dicts and lists, and the attributes of plain objects, classes and modules, alike."""

from __future__ import annotations

import argparse
import collections
import sys
import types
from typing import Any

import numpy as np

from vecexec._util import own_code
from vecexec._util.trees import IMMUTABLE

ABSENT: Any = object()

_MAX_ITEMS = 256  # within one global, at all depths
_PICKLING = ("__reduce__", "__reduce_ex__", "__getstate__", "__setstate__")


def items_of(value: Any) -> dict[Any, Any] | None:
    """Those of a small container, such as a configuration. None for anything else."""
    kind = type(value)
    if issubclass(kind, dict):
        is_small = len(value) <= _MAX_ITEMS and {str, int}.issuperset(map(type, value))
        return dict(value) if is_small else None
    if kind is list:
        is_small = len(value) <= _MAX_ITEMS and not IMMUTABLE.issuperset(map(type, value))
        return dict(enumerate(value)) if is_small else None
    if kind in (types.SimpleNamespace, argparse.Namespace) or _is_plain(kind):
        slots = {name: getattr(value, name) for name in _slots(kind) if hasattr(value, name)}
        return {**getattr(value, "__dict__", {}), **slots}
    return None


def _is_plain(cls: type) -> bool:
    return cls is not object and all(
        own_code.is_own_module(base.__module__) and vars(base).keys().isdisjoint(_PICKLING)
        for base in cls.__mro__[:-1]
    )


def _slots(cls: type) -> list[str]:
    members = (item for base in cls.__mro__[:-1] for item in vars(base).items())
    slots = [name for name, member in members if type(member) is types.MemberDescriptorType]
    return [name for name in slots if not name.startswith("__")]


def is_small(value: Any) -> bool:
    """Whether it has few enough items, at all depths, for each to be looked after by itself."""
    seen: set[int] = set()
    waiting, count = [value], 0
    while waiting and count <= _MAX_ITEMS:
        node = waiting.pop()
        if id(node) not in seen and (items := items_of(node)) is not None:
            seen.add(id(node))
            waiting += items.values()
            count += len(items)
    return count <= _MAX_ITEMS


def get(container: Any, name: Any) -> Any:
    if isinstance(container, dict):
        return container.get(name, ABSENT)
    if isinstance(container, list):
        return container[name] if type(name) is int and name < len(container) else ABSENT
    if name in getattr(container, "__dict__", ()):
        return vars(container)[name]
    return getattr(container, name, ABSENT) if name in _slots(type(container)) else ABSENT


def put(container: Any, name: Any, value: Any) -> None:
    if isinstance(container, dict | list):
        container[name] = value
    elif isinstance(container, type):
        setattr(container, name, value)
    elif name in _slots(type(container)):
        object.__setattr__(container, name, value)
    else:
        vars(container)[name] = value


def remove(container: Any, name: Any) -> None:
    if get(container, name) is ABSENT or isinstance(container, list):
        return
    if isinstance(container, dict):
        del container[name]
    elif isinstance(container, type):
        delattr(container, name)
    else:
        object.__delattr__(container, name)


def overwrite(old: Any, new: Any) -> bool:
    """Give `old` the content of `new`, for those who hold on to it. Return whether that worked."""
    if type(old) is not type(new) or old is new:
        return old is new
    if type(old) is types.FunctionType:
        if old.__globals__ is not new.__globals__ or old.__closure__ or new.__closure__:
            return False
        old.__code__ = new.__code__
        old.__defaults__, old.__kwdefaults__ = new.__defaults__, new.__kwdefaults__
        vars(old).update(vars(new))
    elif type(old) is np.ndarray:
        if (old.shape, old.dtype) != (new.shape, new.dtype) or not old.flags.writeable:
            return False
        old[...] = new
    elif isinstance(old, dict | set):
        old.clear()
        old.update(new)
    elif isinstance(old, list | bytearray | collections.deque):
        old.clear()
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
    kind: Any = type(value)
    return hasattr(value, "__dict__") and kind.__new__ is object.__new__ and not _slots(kind)
