"""The one digest of a value, and the code and random generators that the value holds."""

from __future__ import annotations

import collections
import contextlib
import copyreg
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

from vecexec._random import generators
from vecexec._util import pickling
from vecexec._util.trees import IMMUTABLE

_NUMBERS = IMMUTABLE - {str}
_CONTAINERS = {dict, set, collections.OrderedDict}
_SETS = (b"\x8f\x94", b"\x91\x94")  # how a pickle starts a set, and ends a frozen one


class Scan:
    """Walks through a value as pickle would, but stops at classes, modules and generators.

    Each object is visited once, so the time is linear in the size.

    Args:
        contents: whether to read arrays. Without that, the digest means nothing.
        objects: whether to look into other objects than data. Without that, only their types count.

    Attributes:
        digest: equal for equal content, in every process and every run.
        size: the bytes that went into the digest.
        code: the classes, functions and modules that were met.
        generators: those that were met, but for the process-wide ones. Their states do not count.
        texts: the strings that were met, without `contents`.
        pickles_alike: False if its pickle differs between runs, through a set or a tensor.
    """

    def __init__(self, value: Any, contents: bool = True, objects: bool = True) -> None:
        self.size = 0
        self.code: list[Any] = []
        self.generators: list[Any] = []
        self.texts: set[str] = set()
        self.pickles_alike = True
        self._contents = contents
        self._objects = objects
        self._hash = hashlib.sha1()
        visited: dict[int, tuple[int, Any]] = {}  # it keeps them alive, so their ids stay theirs
        stack = [value]
        while stack:
            value = stack.pop()
            if type(value) in IMMUTABLE:
                self._add(value)
            elif not contents and type(value) in _CONTAINERS and not value:
                continue  # each layer of a torch network has a dozen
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
        """What stands for the value."""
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
            self.pickles_alike &= {int, float, bool}.issuperset(map(type, value))
            return sorted(value, key=_sort_key)
        if kind is np.memmap:
            return str(value.filename), value.offset, value.shape
        if kind is np.ndarray and not value.dtype.hasobject:
            if not self._contents:
                return ()
            self._add_bytes(np.ascontiguousarray(value).reshape(-1).view(np.uint8))
            return str(value.dtype), value.shape
        if not self._objects and kind.__name__ != "MjModel":
            return [*value.items()] if isinstance(value, dict) else ()
        if is_tensor(value):
            self.pickles_alike = False  # torch names a storage by its address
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
    """The function under a decorator such as `functools.cache` or `jax.jit`, or None."""
    is_wrapper = callable(value) and not issubclass(type(value), type | types.MethodType)
    return getattr(value, "__dict__", {}).get("__wrapped__") if is_wrapper else None


def _tensor_bytes(tensor: Any) -> Any:
    flat = tensor.detach().cpu().to_dense().contiguous().reshape(-1)
    return tuple(tensor.shape), flat.view(sys.modules["torch"].uint8).numpy()


def _reduced(value: Any) -> Sequence[Any]:
    """What pickle would store. Of what it cannot, such as a lock, only the type counts."""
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
    """For the members of a set, whose own order differs between processes."""
    if type(member) in IMMUTABLE:
        return repr(member)
    if isinstance(member, tuple | frozenset):
        keys = list(map(_sort_key, member))
        return str(keys if isinstance(member, tuple) else sorted(keys))
    fields = getattr(member, "__dict__", {}).items()
    return f"{type(member).__name__}{[pair for pair in fields if type(pair[1]) in IMMUTABLE]}"


def digest(value: Any) -> str:
    return Scan(value).digest


def pickles_alike(task: Any, data: bytes) -> bool:
    """Whether `data`, the task's pickle, has the same content in every run."""
    if pickling.has_classes(data):
        return False
    may_vary = any(sign in data for sign in (b"torch", *_SETS))
    return not may_vary or Scan(task, contents=False).pickles_alike


def task_checksum(task: Any, data: bytes) -> int:
    """What seeds the draws of `set_task`. `data` is the task's pickle.

    Seeded runs depend on it. For most tasks it is the checksum of cloudpickle's bytes.
    """
    if not pickles_alike(task, data):
        return zlib.crc32(digest(task).encode())
    return zlib.crc32(cloudpickle.dumps(task, 5) if pickling.has_functions(data) else data)
