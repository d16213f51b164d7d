"""Hashing any value by its content, and finding the code and random generators that it holds."""

from __future__ import annotations

import collections
import contextlib
import copyreg
import dataclasses
import functools
import hashlib
import io
import sys
import types
import zlib
from collections.abc import Sequence
from typing import Any

import cloudpickle
import numpy as np

from vecexec._util import generators, pickling, trees
from vecexec._util.trees import IMMUTABLE

_NUMBERS = IMMUTABLE - {str}
_CONTAINERS = {dict, set, collections.OrderedDict}


class Scan:
    """Walks through a value as pickle would, but stops at classes, modules and generators.

    Each object is visited once, so the time is linear in the size.

    Args:
        contents: whether to read arrays. Without that, the digest means nothing.
        objects: whether to look inside objects that are not data. If false, only their types count.

    Attributes:
        digest: a hash that is equal for equal content, in every process and every run.
        size: the number of bytes that went into the digest.
        code: the classes, functions and modules that were met.
        generators: the generators that were met, except for the global ones. Their states are not
            part of the digest.
        texts: the strings that were met. They are collected only if `contents` is false.
    """

    def __init__(self, value: Any, contents: bool = True, objects: bool = True) -> None:
        self.size = 0
        self.code: list[Any] = []
        self.generators: list[Any] = []
        self.texts: set[str] = set()
        self._contents = contents
        self._objects = objects
        self._hash = hashlib.sha1()
        # This keeps the objects alive, so that no other object can get their ids.
        self._visited: dict[int, tuple[int, Any]] = {}
        visited = self._visited
        stack = [value]
        while stack:
            value = stack.pop()
            if type(value) in IMMUTABLE:
                self._add(value)
            elif not contents and type(value) in _CONTAINERS and not value:
                continue  # skipping these saves time, as each torch layer has a dozen
            elif id(value) in visited:
                self._add(f"again {visited[id(value)][0]}")
            else:
                if type(value) not in (tuple, frozenset):
                    visited[id(value)] = len(visited), value
                parts = self._parts(value)
                if contents:
                    self._add(f"{type(value).__qualname__} {len(parts)}")
                stack += reversed(parts)
        self.digest = self._hash.hexdigest()

    def has_met(self, part: Any) -> bool:
        """Return whether the value is this very object, or holds it."""
        return id(part) in self._visited

    def arrays(self) -> list[Any]:
        """Return the arrays and tensors that were met."""
        met = (value for _, value in self._visited.values())
        return [value for value in met if isinstance(value, np.ndarray) or is_tensor(value)]

    def _add(self, atom: Any) -> None:
        if self._contents:
            text = hex(atom) if type(atom) is int else atom if type(atom) is bytes else repr(atom)
            self._add_bytes(text.encode() if type(text) is str else text)
        elif type(atom) is str:
            self.texts.add(atom)

    def _add_bytes(self, data: Any) -> None:
        self._hash.update(b"%d " % len(data))
        self._hash.update(data)
        self.size += len(data)

    def _parts(self, value: Any) -> Sequence[Any]:
        """Return the parts to visit in place of `value`."""
        kind = type(value)
        if kind in (list, tuple):
            is_flat = not self._contents and _NUMBERS.issuperset(map(type, value))
            return () if is_flat else tuple(value)
        if kind is dict and not self._contents:
            return *value, *value.values()
        if kind is dict:
            is_sortable = {str}.issuperset(map(type, value))
            return sorted(value.items()) if is_sortable else [*value.items()]
        if kind in (set, frozenset):
            return sorted(value, key=_sort_key)
        if kind in (np.ndarray, np.memmap) and (place := pickling.place_in_file(value)):
            return (repr(place[:1] + place[2:]),)
        if kind in (np.ndarray, np.memmap) and not value.dtype.hasobject:
            if not self._contents:
                return ()
            self._add_bytes(np.ascontiguousarray(value).reshape(-1).view(np.uint8))
            return str(value.dtype), value.shape
        if not self._objects and kind.__name__ != "MjModel":
            return [*value.items()] if isinstance(value, dict) else ()
        if is_tensor(value):
            return (str(value.dtype), _tensor_bytes(value)) if self._contents else ()
        if generators.is_generator(value):
            name = generators.process_wide_name(value)
            self.generators += [] if name else [value]
            return (name,)
        if issubclass(kind, io.IOBase) and kind not in (io.BytesIO, io.StringIO):
            name = getattr(value, "name", None)
            return (name if type(name) is str else None,)
        parts = self._parts_of_code(value)
        return _reduced(value) if parts is None else parts

    def _parts_of_code(self, value: Any) -> Sequence[Any] | None:
        kind = type(value)
        if kind is types.CodeType:
            return value.co_code, value.co_consts, value.co_names, value.co_varnames
        if issubclass(kind, type | types.ModuleType | types.FunctionType):
            self.code.append(value)
        if issubclass(kind, types.ModuleType):
            return (value.__name__,)
        if issubclass(kind, type):
            return str(value.__module__), value.__qualname__
        if kind is types.FunctionType and pickling.is_importable(value):
            return value.__module__, value.__qualname__, vars(value).get("__wrapped__")
        if kind is types.FunctionType:
            defaults = value.__defaults__, value.__kwdefaults__
            return value.__code__, defaults, value.__closure__, vars(value)
        if kind is functools.cached_property:
            return (value.func,)
        wrapped = wrapped_function(value)
        return None if wrapped is None else (wrapped,)


def is_tensor(value: Any) -> bool:
    return "torch" in sys.modules and issubclass(type(value), sys.modules["torch"].Tensor)


def wrapped_function(value: Any) -> Any:
    """Return the function under a decorator such as `functools.cache` or `jax.jit`, or None."""
    is_wrapper = callable(value) and not issubclass(type(value), type | types.MethodType)
    return getattr(value, "__dict__", {}).get("__wrapped__") if is_wrapper else None


def _tensor_bytes(tensor: Any) -> Any:
    flat = tensor.detach().cpu().to_dense().contiguous().reshape(-1)
    return tuple(tensor.shape), flat.view(sys.modules["torch"].uint8).numpy()


def _reduced(value: Any) -> Sequence[Any]:
    """Return what pickle would store, or nothing for a value such as a lock that it refuses."""
    with contextlib.suppress(Exception):
        reduce = cloudpickle.Pickler.dispatch_table.get(type(value))
        reduced = reduce(value) if reduce else value.__reduce_ex__(4)
        if isinstance(reduced, str):
            return (reduced,)
        make, arguments, state, items, pairs = (*reduced, None, None, None)[:5]
        make = None if make is copyreg.__newobj__ else make  # type: ignore[attr-defined]
        return make, arguments, state, tuple(items or ()), tuple(pairs or ())
    return ()


def _sort_key(member: Any) -> str:
    """Return a key that sorts the members of a set alike in every process."""
    if type(member) in IMMUTABLE:
        return repr(member)
    if isinstance(member, tuple | frozenset):
        keys = list(map(_sort_key, member))
        return str(keys if isinstance(member, tuple) else sorted(keys))
    fields = getattr(member, "__dict__", {}).items()
    return f"{type(member).__name__}{[pair for pair in fields if type(pair[1]) in IMMUTABLE]}"


def digest(value: Any) -> str:
    return Scan(value).digest


def task_checksum(task: Any) -> int:
    """Return a number that is the same for equal tasks, in every process.

    Seeded runs and checkpoints depend on its value, so it must not change.

    `1`, `1.0` and `np.int64(1)` are equal, as are a list of numbers and an array of them. The order
    of a dict does not count, nor whether two of a task's parts are one object.
    """
    return _checksum(task, {})


def _checksum(value: Any, seen: dict[int, tuple[int, Any]]) -> int:
    value = value.item() if isinstance(value, np.generic) else value
    if type(value) in (bool, int) or (type(value) is float and value.is_integer()):
        return zlib.crc32(hex(int(value)).encode())
    if type(value) in IMMUTABLE:
        return zlib.crc32(repr(value).encode())
    if id(value) not in seen:
        seen[id(value)] = 0, value  # a placeholder, in case the value contains itself
        seen[id(value)] = zlib.crc32(_content(value, seen)), value
    return seen[id(value)][0]


def _content(value: Any, seen: dict[int, tuple[int, Any]]) -> bytes:
    kind = type(value)
    if kind in (list, tuple) and _NUMBERS.difference([bytes, type(None)]) >= {*map(type, value)}:
        value = trees.stack(value) if value else np.empty(0)
    if type(value) is np.ndarray and value.dtype.kind in "biuf" and not trees.exceeds_floats(value):
        return repr(value.shape).encode() + value.astype(np.float64).tobytes()
    if kind in (list, tuple):
        parts: Any = [_checksum(part, seen) for part in value]
    elif dataclasses.is_dataclass(kind) and hasattr(value, "__dict__"):
        cached = functools.cached_property  # reading one of those must not change a task
        own = {k: v for k, v in vars(value).items() if type(getattr(kind, k, None)) is not cached}
        parts = kind.__qualname__, _checksum(own, seen)
    elif kind is dict:
        parts = sorted((_checksum(key, seen), _checksum(part, seen)) for key, part in value.items())
    else:
        parts = digest(value)
    return repr(parts).encode()
