"""Reading and writing the parts of any value, in the same way in the caller and in a worker.

An *atom* is a number, a text, or a tuple of atoms. A *group* has other parts but cannot change, as
a tuple of lists or a `partial`. Any other value is of one of three `Style`s.
"""

from __future__ import annotations

import collections
import dataclasses
import enum
import functools
import logging
import os
import pathlib
import re
import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from cloudpickle import cloudpickle as cloudpickle_internals

from vecexec._random import generators
from vecexec._sync import code
from vecexec._util import digest, pickling
from vecexec._util.trees import IMMUTABLE


class Style(enum.Enum):
    KEYED = enum.auto()  # each part has a name: a dict, a plain object, a class, a function
    LISTED = enum.auto()  # a list, a set, or a dict whose keys are no atoms
    OPAQUE = enum.auto()  # known by its digest: an array, or an object of some library


class Marker(enum.Enum):
    ABSENT = enum.auto()  # in place of a value
    ALL = enum.auto()  # in place of a key


ABSENT, ALL = Marker.ABSENT, Marker.ALL

_PICKLING = ("__reduce__", "__reduce_ex__", "__getstate__")
_PLAIN_LIBRARIES = ("argparse", "gymnasium.spaces", "gymnasium.wrappers.utils", "vecexec")
_CODE = (type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType, types.CodeType)
_CONSTANTS = (*_CODE, enum.Enum, np.dtype, np.ufunc, np.memmap, range, slice, re.Pattern)
_CONSTANTS += (pathlib.PurePath, logging.Logger)  # type: ignore[assignment]
_SLOTS = (types.MemberDescriptorType, types.GetSetDescriptorType)
_METHODS = (types.FunctionType, staticmethod, classmethod, property)


def is_atom(value: Any) -> bool:
    kind = type(value)
    if kind in (tuple, frozenset):
        return IMMUTABLE.issuperset(map(type, value)) or all(map(is_atom, value))
    return kind in IMMUTABLE or value is ABSENT


def group_parts(value: Any) -> Sequence[Any] | None:
    """None if it is no group."""
    kind = type(value)
    if issubclass(kind, tuple) and (kind is tuple or hasattr(kind, "_fields")):
        return (kind, *value)
    if kind is frozenset:
        return (kind, *value)
    if kind in (staticmethod, classmethod):
        return kind, value.__func__
    if kind is property:
        return kind, value.fget, value.fset, value.fdel
    if kind is types.MethodType:
        return kind, value.__func__, value.__self__
    return (kind, value.func, value.keywords, *value.args) if kind is functools.partial else None


def make_group(kind: Any, *parts: Any) -> Any:
    """The reverse of `group_parts`."""
    if issubclass(kind, tuple | frozenset):
        return (tuple if issubclass(kind, tuple) else frozenset).__new__(kind, parts)
    if kind is functools.partial:
        return kind(parts[0], *parts[2:], **parts[1])
    return kind(*parts)


def style_of(value: Any) -> Style:
    kind = type(value)
    if issubclass(kind, type):
        return Style.KEYED if code.is_followed_class(value) else Style.OPAQUE
    if issubclass(kind, dict) and getattr(value, "__dict__", {}).keys() <= value.keys():
        return Style.KEYED if all(map(is_atom, list(value))) else Style.LISTED
    if kind in (list, set, collections.deque):
        return Style.LISTED
    is_code = _is_followed_function(value) or digest.wrapped_function(value) is not None
    return Style.KEYED if is_code or is_record(kind) else Style.OPAQUE


def _is_followed_function(value: Any) -> bool:
    return type(value) is types.FunctionType and code.is_followed(value.__globals__)


def is_record(cls: Any) -> bool:
    """Whether an instance is nothing but its attributes, which may be set one by one."""
    modules = [str(base.__module__) for base in cls.__mro__]
    if cls is types.SimpleNamespace or "torch.nn.modules.module" in modules:
        return True
    if cls.__new__ is not object.__new__ or getattr(cls, "is_constant", False) is True:
        return False
    is_plain_library = modules[0].startswith(_PLAIN_LIBRARIES) and not hasattr(cls, "close")
    is_users = code.is_followed_class(cls)
    pickles_plainly = all(vars(base).keys().isdisjoint(_PICKLING) for base in cls.__mro__[:-1])
    return dataclasses.is_dataclass(cls) or ((is_plain_library or is_users) and pickles_plainly)


def is_constant(value: Any) -> bool:
    """Whether an opaque value needs no second look. A generator's state is each process's own."""
    kind = type(value)
    if kind is np.ndarray:
        is_view = type(value.base) is np.ndarray
        return not value.flags.writeable and (not is_view or is_constant(value.base))
    if issubclass(kind, _CONSTANTS) or getattr(kind, "is_constant", False) is True:
        return True
    return generators.is_generator(value) or str(kind.__module__).startswith("jax")


def is_of_this_process(value: Any) -> bool:
    """Whether it is our process id, a name with that in it, or a name from `tempfile`."""
    if type(value) is int:
        return value == os.getpid()
    name = value.name if type(value).__module__ == "tempfile" else value
    pattern = rf"(?<!\d){os.getpid()}(?!\d)|[/\\]tmp\w{{8}}\b"
    return isinstance(name, str | pathlib.Path) and bool(re.search(pattern, str(name)[:4096]))


def class_token(cls: type) -> str:
    """What a class that travels by value is known by in every process."""
    token: str = cloudpickle_internals._get_or_create_tracker_id(cls)
    return token


def class_of_token(token: str) -> Any:
    return cloudpickle_internals._DYNAMIC_CLASS_TRACKER_BY_ID.get(token)


def outline(value: Any) -> str:
    """What two objects must agree in, for one to be made like the other."""
    if type(value) is types.FunctionType:
        module = value.__globals__.get("__name__")
        return f"function {module}.{value.__qualname__}{value.__code__.co_freevars}"
    cls = value if issubclass(type(value), type) else type(value)
    # A notebook may define a class of one name many times.
    token = class_token(cls) if cls.__module__ == pickling.SCRIPT else ""
    wrapped = getattr(digest.wrapped_function(value), "__qualname__", "")
    return f"{cls is value} {cls.__module__}.{cls.__qualname__} {token} {wrapped}"


# Keyed values. A function's keys are its attributes, the numbers of its closure's cells, and for a
# copy, which has globals of its own, those as `(name,)`.


def keys(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return list(value)
    if isinstance(value, type):
        return [name for name, member in list(vars(value).items()) if _counts(name, member)]
    if _is_followed_function(value):
        cells = [i for i, name in enumerate(value.__code__.co_freevars) if name != "__class__"]
        defaults = [name for name in ("__defaults__", "__kwdefaults__") if getattr(value, name)]
        attributes = [name for name in vars(value) if not name.startswith("__")]
        return ["__code__", *defaults, *cells, *attributes]
    if digest.wrapped_function(value) is not None:
        return ["__wrapped__"]
    return [*getattr(value, "__dict__", ()), *slots(type(value))]


def _counts(name: str, member: Any) -> bool:
    """Of a class's members, those that Python has not put there for itself."""
    if name.startswith("__annotate") or name == "_abc_impl" or isinstance(member, _SLOTS):
        return False
    is_special = name.startswith("_") and name.endswith("_")
    return not is_special or (name.startswith("__") and isinstance(member, _METHODS))


def slots(cls: type) -> list[str]:
    members = (item for base in cls.__mro__[:-1] for item in vars(base).items())
    names = [name for name, member in members if type(member) is types.MemberDescriptorType]
    return [name for name in names if not name.startswith("__")]


def reader(value: Any, key: Any) -> Callable[[], Any]:
    """A function that gives the part or ABSENT. Most run no Python, as they may at every step."""
    if isinstance(value, dict):
        return functools.partial(dict.get, value, key, ABSENT)
    if type(key) is int:
        return functools.partial(_cell_contents, value.__closure__[key])
    if type(key) is tuple:
        return reader(value.__globals__, *key)
    if _is_slot(value, key):
        return functools.partial(getattr, value, key, ABSENT)
    return functools.partial(getattr(value, "__dict__", {}).get, key, ABSENT)


def _cell_contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return ABSENT


def _is_slot(value: Any, key: str) -> bool:
    return not isinstance(value, type) and isinstance(getattr(type(value), key, None), _SLOTS)


def put(value: Any, key: Any, part: Any) -> None:
    """ABSENT removes the part."""
    if type(value) is types.FunctionType and type(key) is int:
        value, key = value.__closure__[key], "cell_contents"  # type: ignore[index]
    elif type(value) is types.FunctionType and type(key) is tuple:
        value, (key,) = value.__globals__, key
    if isinstance(value, type):
        delattr(value, key) if part is ABSENT else setattr(value, key, part)
    elif not isinstance(value, dict) and _is_slot(value, key):
        object.__delattr__(value, key) if part is ABSENT else object.__setattr__(value, key, part)
    else:
        mapping = value if isinstance(value, dict) else vars(value)
        mapping.pop(key) if part is ABSENT else mapping.update({key: part})


def part_name(name: str, value: Any, key: Any) -> str:
    """For messages. `name` is that of `value`."""
    if isinstance(value, dict) and dict.get(value, "__name__") == name:  # a module's globals
        return str(key) if name == pickling.SCRIPT else f"{name}.{key}"
    if isinstance(value, dict):
        return f"{name}[{key!r}]"
    if type(key) is int:
        return str(value.__code__.co_freevars[key])
    return key[0] if type(key) is tuple else f"{name}.{key}"


# Listed and opaque values


def members(value: Any) -> list[Any]:
    return [*value, *value.values()] if isinstance(value, dict) else list(value)


def refill(value: Any, new: list[Any]) -> None:
    """The reverse of `members`, in place."""
    value.clear()
    if isinstance(value, dict):
        value.update(dict(zip(new, new[len(new) // 2 :])))
    else:
        add: Callable[[Iterable[Any]], None] = value.update if type(value) is set else value.extend
        add(new)


def overwrite(old: Any, new: Any) -> bool:
    """Give an opaque value the content of another, if that can be done. Return whether it can."""
    if digest.is_tensor(old):
        old.data = new.data
    elif type(old) is bytearray:
        old[:] = new
    elif type(old) is np.ndarray and (old.shape, old.dtype) == (new.shape, new.dtype):
        old.flags.writeable = True
        old[...] = new
    else:
        return False
    return True
