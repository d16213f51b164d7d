"""Reading and writing the parts of any value, in the same way in the caller and in a worker.

There are three kinds of value:

- An *atom* is a number, a string, bytes, None, or a tuple of atoms.
- A *group* cannot change itself, but holds other values, as a tuple of lists or a `partial` does.
- Anything else is an *object*. Its *parts* are its attributes or items, each under a *key*.

An object that we do not take apart, such as an array or most objects of libraries, is *opaque*. Its
only part is a digest of its content.
"""

from __future__ import annotations

import collections
import dataclasses
import enum
import functools
import logging
import pathlib
import re
import types
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from vecexec._util import digest, generators, pickling
from vecexec._util.trees import IMMUTABLE


class Special(enum.Enum):
    ABSENT = enum.auto()  # the value of a part that does not exist; the other three are keys
    MEMBERS = enum.auto()  # all members of a list, a set, or a dict with keys that are not atoms
    ORDER = enum.auto()  # the order of the keys of any other dict
    DIGEST = enum.auto()  # the only part of an opaque object


ABSENT, MEMBERS, ORDER, DIGEST = Special
COLLECTIONS = (list, set, collections.deque)
OF_FUNCTIONS = ("__code__", "__globals__", "__defaults__", "__kwdefaults__")

_PICKLING = ("__reduce__", "__reduce_ex__", "__getstate__")
_PLAIN_LIBRARIES = ("argparse", "gymnasium.spaces", "gymnasium.wrappers.utils", "vecexec")
_CODE = (type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType, types.CodeType)
_FIXED = (enum.Enum, np.dtype, np.ufunc, range, slice, re.Pattern, pathlib.PurePath, logging.Logger)
_FIELD = type(vars(collections.namedtuple("Example", "field"))["field"])
_SLOTS = (types.MemberDescriptorType, types.GetSetDescriptorType)
_METHODS = (types.FunctionType, staticmethod, classmethod, property)
_GROUPS: dict[type, list[str]] = {
    staticmethod: ["__func__"],
    classmethod: ["__func__"],
    property: ["fget", "fset", "fdel"],
    types.MethodType: ["__func__", "__self__"],
}


def is_atom(value: Any) -> bool:
    if type(value) in (tuple, frozenset):
        return IMMUTABLE.issuperset(map(type, value)) or all(map(is_atom, value))
    return type(value) in IMMUTABLE or value is ABSENT


def is_container(value: Any) -> bool:
    return isinstance(value, (dict, *COLLECTIONS))


def group_parts(value: Any) -> Sequence[Any] | None:
    """Return the values that a group holds, or None if `value` is not a group."""
    kind = type(value)
    if kind in (tuple, frozenset) or (issubclass(kind, tuple) and hasattr(kind, "_fields")):
        return tuple(value)
    if kind is functools.partial:
        return value.func, value.keywords, *value.args
    return [getattr(value, name) for name in _GROUPS[kind]] if kind in _GROUPS else None


def make_group(kind: Any, parts: Sequence[Any]) -> Any:
    if kind is functools.partial:
        group: Any = kind(parts[0])
        # The constructor would copy the dict of keywords. This keeps the same object.
        group.__setstate__((parts[0], tuple(parts[2:]), parts[1], None))
        return group
    return kind(*parts) if kind in _GROUPS else getattr(kind, "_make", kind)(parts)


def is_opaque(value: Any, is_followed: Callable[[Any], bool]) -> bool:
    """Return whether an object is compared by its digest, and not part by part.

    `is_followed` says whether the walk reads the code of a class or a function.
    """
    kind = type(value)
    if issubclass(kind, type | types.FunctionType):
        return issubclass(kind, enum.EnumMeta) or not is_followed(value)
    if issubclass(kind, dict) and getattr(value, "__dict__", {}).keys() <= value.keys():
        return False
    wrapped = digest.wrapped_function(value)
    is_decorated = wrapped is not None and not is_opaque(wrapped, is_followed)
    return not (kind in COLLECTIONS or is_decorated or _is_record(kind, is_followed(kind)))


def _is_record(cls: Any, is_users: bool) -> bool:
    """Return whether an instance consists only of attributes, which can be set one by one."""
    modules = [str(base.__module__) for base in cls.__mro__]
    if cls is types.SimpleNamespace or "torch.nn.modules.module" in modules:
        return True
    if cls.__new__ is not object.__new__:
        return False
    is_plain_library = modules[0].startswith(_PLAIN_LIBRARIES) and not hasattr(cls, "close")
    pickles_plainly = all(vars(base).keys().isdisjoint(_PICKLING) for base in cls.__mro__[:-1])
    return dataclasses.is_dataclass(cls) or ((is_plain_library or is_users) and pickles_plainly)


def is_constant(value: Any) -> bool:
    """Return whether an opaque object need not be checked for changes.

    That is so for code, read-only arrays and other immutable values. A memory map is shared through
    its file, and a generator is meant to have its own state in each process.
    """
    kind = type(value)
    if issubclass(kind, np.ndarray):
        is_view = isinstance(value.base, np.ndarray)
        is_frozen = not value.flags.writeable and (not is_view or is_constant(value.base))
        return is_frozen or pickling.place_in_file(value) is not None
    if issubclass(kind, (*_CODE, *_FIXED, _FIELD)) or generators.is_generator(value):
        return True
    is_compiled_function = callable(value) and hasattr(kind, "__get__")
    return is_compiled_function or str(kind.__module__).startswith("jax")


def outline(value: Any) -> str:
    """Return a description of an object's kind, such as its class.

    A worker's object can stand for one of the caller's only if their outlines are equal.
    """
    if type(value) is types.FunctionType:
        module = value.__globals__.get("__name__")
        return f"function {module}.{value.__qualname__}{value.__code__.co_freevars}"
    cls = value if issubclass(type(value), type) else type(value)
    # A notebook may define several classes of the same name, so add the class's token.
    token = pickling.class_token(cls) if cls.__module__ == pickling.SCRIPT else ""
    wrapped = getattr(digest.wrapped_function(value), "__qualname__", "")
    return f"{cls is value} {cls.__module__}.{cls.__qualname__} {token} {wrapped}"


def parts(value: Any) -> dict[Any, Any]:
    """Return all parts of an object that is not opaque. A closure cell's key is its index.

    Another thread may be editing the object, so each container is read in a single call.
    """
    if isinstance(value, COLLECTIONS):
        return {MEMBERS: tuple(value)}
    if isinstance(value, dict):
        items = value.copy() if type(value) is dict else dict(list(value.items()))
        has_plain_keys = is_atom(order := tuple(items))
        return items | {ORDER: order} if has_plain_keys else {MEMBERS: (*items, *items.values())}
    if isinstance(value, type):
        return {name: part for name, part in vars(value).copy().items() if _counts(name, part)}
    keys: list[Any] = [*getattr(value, "__dict__", ()), *slots(type(value))]
    if type(value) is types.FunctionType:
        cells = [i for i, name in enumerate(value.__code__.co_freevars) if name != "__class__"]
        keys = [name for name in keys if not name.startswith("__")]
        keys += *OF_FUNCTIONS, *cells
    elif digest.wrapped_function(value) is not None:
        keys = ["__wrapped__"]
    return {key: get(value, key) for key in keys}


def _counts(name: str, member: Any) -> bool:
    """Return whether a class's member is the user's, and not one that Python has added."""
    if name.startswith("__annotate") or name == "_abc_impl" or isinstance(member, _SLOTS):
        return False
    is_special = name.startswith("_") and name.endswith("_")
    return not is_special or (name.startswith("__") and isinstance(member, _METHODS))


def slots(cls: type) -> list[str]:
    members = (item for base in cls.__mro__[:-1] for item in vars(base).items())
    names = [name for name, member in members if type(member) is types.MemberDescriptorType]
    return [name for name in names if not name.startswith("__")]


def _is_slot(value: Any, key: str) -> bool:
    return not isinstance(value, type) and isinstance(getattr(type(value), key, None), _SLOTS)


def get(value: Any, key: Any) -> Any:
    """Return the part of `value` under `key`, or ABSENT."""
    if type(key) is Special:
        return digest.digest(value) if key is DIGEST else parts(value).get(key, ABSENT)
    if isinstance(value, dict):
        return dict.get(value, key, ABSENT)
    if type(key) is int:
        try:
            return value.__closure__[key].cell_contents
        except ValueError:  # the cell is still empty
            return ABSENT
    if _is_slot(value, key):
        return getattr(value, key, ABSENT)
    part = getattr(value, "__dict__", {}).get(key, ABSENT)
    return ABSENT if isinstance(part, _SLOTS) else part


def is_same(key: Any, old: Any, new: Any) -> bool:
    """Return whether two readings of the part `key` are the same.

    Ordinary parts are compared by identity. Those under special keys are rebuilt at each reading,
    so their contents are compared.
    """
    if old is new or type(key) is not Special or old is ABSENT or new is ABSENT:
        return old is new
    return bool(old == new) if key is DIGEST else are_identical(old, new)


def are_identical(first: Sequence[Any], second: Sequence[Any]) -> bool:
    return len(first) == len(second) and all(a is b for a, b in zip(first, second))


def put(value: Any, key: Any, part: Any) -> None:
    """Set the part of `value` under `key`. If `part` is ABSENT, remove it."""
    if key is ORDER and part == ():
        value.clear()  # this also removes the keys that only this worker's envs have added
    elif key is ORDER:
        for name in () if part is ABSENT else filter(value.__contains__, part):
            value[name] = value.pop(name)
    elif key is MEMBERS:
        _refill(value, () if part is ABSENT else part)
    elif isinstance(value, type):
        delattr(value, key) if part is ABSENT else setattr(value, key, part)
    elif not isinstance(value, dict) and type(key) is int:
        put(value.__closure__[key], "cell_contents", part)
    elif not isinstance(value, dict) and _is_slot(value, key):
        object.__delattr__(value, key) if part is ABSENT else object.__setattr__(value, key, part)
    else:
        mapping = value if isinstance(value, dict) else vars(value)
        # Some dicts set `self.__dict__ = self`. Unpickling separates the two, so write both.
        attributes = getattr(mapping, "__dict__", None)
        if attributes and attributes is not mapping and attributes.keys() == mapping.keys():
            put(attributes, key, part)
        mapping.pop(key) if part is ABSENT else mapping.__setitem__(key, part)


def _refill(value: Any, members: Sequence[Any]) -> None:
    value.clear()
    if isinstance(value, dict):
        value.update(dict(zip(members, members[len(members) // 2 :])))
    else:
        value.update(members) if type(value) is set else value.extend(members)


def part_name(name: str, value: Any, key: Any) -> str:
    """Return a part's name for messages, such as `config['mass']`. `name` is that of `value`."""
    if type(key) is Special:
        return name
    if isinstance(value, dict) and dict.get(value, "__name__") == name:  # a module's globals
        return str(key) if name == pickling.SCRIPT else f"{name}.{key}"
    if isinstance(value, dict):
        return f"{name}[{key!r}]"
    return str(value.__code__.co_freevars[key]) if type(key) is int else f"{name}.{key}"
