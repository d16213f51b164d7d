"""Looking through a value: which code and generators it holds, and a digest of its content."""

from __future__ import annotations

import functools
import hashlib
import io
import sys
import types
import zlib
from typing import Any

import cloudpickle
import numpy as np
from cloudpickle import cloudpickle as cloudpickle_internals

from vecexec._random import generators
from vecexec._util import own_code, pickling
from vecexec._util.trees import IMMUTABLE

_SETS = (b"\x8f\x94", b"\x91\x94")  # how a pickle starts a set and ends a frozen one
_SHORT = 200  # characters of a value's text that serve as its digest


def class_token(cls: type) -> str:
    """What a class that travels by value is known by in every process."""
    token: str = cloudpickle_internals._get_or_create_tracker_id(cls)
    return token


def class_of_token(token: str) -> type | None:
    found: type | None = cloudpickle_internals._DYNAMIC_CLASS_TRACKER_BY_ID.get(token)
    return found


def class_label(cls: type) -> str:
    """A notebook may define a class of one name many times."""
    token = class_token(cls) if cls.__module__ == own_code.SCRIPT else ""
    return f"{cls.__module__}.{cls.__qualname__}{token}"


def container_label(value: Any) -> str:
    """The digest of a container whose items have their own."""
    return f"list of {len(value)}" if type(value) is list else class_label(type(value))


@functools.lru_cache(4096)
def _code_digest(code: types.CodeType) -> str:
    constants = [
        _code_digest(each) if isinstance(each, types.CodeType) else _text(each)
        for each in code.co_consts
    ]
    facts = code.co_code, constants, code.co_names, code.co_varnames
    return hashlib.sha1(repr(facts).encode()).hexdigest()


def _text(constant: Any) -> str:
    """The order within a set of strings differs between processes."""
    return repr(sorted(map(repr, constant)) if type(constant) is frozenset else constant)


def _stand_in(*facts: Any) -> None:
    """Takes the place of a constructor, in pickles that are never loaded."""


class _Sink:
    def __init__(self) -> None:
        self.hash = hashlib.sha1()
        self.size = 0
        self.has_sets = False

    def write(self, data: Any) -> None:
        self.has_sets |= type(data) is bytes and any(sign in data for sign in _SETS)
        self.hash.update(data)
        self.size += len(data)


class Scan(pickling.Pickler):
    """Pickles `value` into a hash, and stops at classes, functions, modules and generators.

    Attributes:
        code: the classes, functions and modules that were met.
        generators: those that were met, but for the process-wide ones.
        obstacle: the type of something that cannot be pickled, or "".
        digest: equal for equal content, if `contents` is true. Without it, arrays are not read.
        size: the bytes that went into the digest.
    """

    def __init__(self, value: Any, contents: bool = True) -> None:
        self._sink = _Sink()
        super().__init__(self._sink)
        self._contents = contents
        self.code: list[Any] = []
        self.generators: list[Any] = []
        self.obstacle = ""
        try:
            self.dump(value)
        except Exception:
            self.obstacle = self.obstacle or type(value).__name__
        self.clear_memo()
        self.digest = self._sink.hash.hexdigest()
        self.size = self._sink.size
        if self._sink.has_sets and contents and type(self) is Scan:
            self.digest = _Sorting(value).digest

    def reducer_override(self, value: Any) -> Any:
        if value is _stand_in:
            return NotImplemented
        if not self._contents and type(value) is np.ndarray and not value.dtype.hasobject:
            return _stand_in, ()
        facts = self._facts(value)
        if facts is not None:
            # As state, so that a function may be in its own closure.
            return _stand_in, (), facts
        try:
            reduced = super().reducer_override(value)
            if reduced is NotImplemented:
                reduce = self.dispatch_table.get(type(value))
                reduced = reduce(value) if reduce else value.__reduce_ex__(5)
        except Exception:
            self.obstacle = self.obstacle or type(value).__name__
            return _stand_in, (type(value).__name__,)
        if isinstance(reduced, str):  # it goes by its name
            return _stand_in, (reduced,)
        # Pickle would check the arguments of some constructors, which we have replaced.
        return _stand_in, reduced[:2], *reduced[2:5]

    def label(self, cls: type) -> str:
        return class_label(cls)

    def _facts(self, value: Any) -> Any:
        """What stands for a value that is not to be pickled in the usual way."""
        kind = type(value)
        if issubclass(kind, type):
            self.code.append(value)
            return self.label(value)
        if kind is types.FunctionType:
            return self._function_facts(value)
        if issubclass(kind, types.ModuleType):
            self.code.append(value)
            return value.__name__
        if kind is np.ndarray and not value.dtype.hasobject:
            return self._array_facts(value)
        if kind is np.memmap:
            return str(value.filename), value.offset, value.shape
        if generators.is_generator(value):
            if not generators.process_wide_name(value):
                self.generators.append(value)
            return "generator"
        if "torch" in sys.modules and issubclass(kind, sys.modules["torch"].Tensor):
            return self._tensor_facts(value)
        if issubclass(kind, io.IOBase) and kind not in (io.BytesIO, io.StringIO):
            if value is not sys.stdout and value is not sys.stderr:
                self.obstacle = self.obstacle or "open file"
            return "file"
        if kind is functools.cached_property:
            return (value.func,)
        if kind is not types.MethodType and callable(value):  # a cached or compiled function?
            wrapped = getattr(value, "__dict__", {}).get("__wrapped__")
            return None if wrapped is None else (kind.__name__, wrapped)
        return None

    def _function_facts(self, function: Any) -> tuple[Any, ...]:
        self.code.append(function)
        is_own = own_code.is_own(function.__globals__)
        if not is_own and ("__wrapped__" in vars(function) or own_code.is_importable(function)):
            return function.__qualname__, vars(function).get("__wrapped__")
        defaults = function.__defaults__, function.__kwdefaults__
        return _code_digest(function.__code__), defaults, function.__closure__, vars(function)

    def _array_facts(self, array: Any) -> str:
        self._sink.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8))
        return f"{array.dtype.str}{array.shape}"

    def _tensor_facts(self, tensor: Any) -> Any:
        if not self._contents:
            return "tensor"
        flat = tensor.detach().cpu().to_dense().contiguous().reshape(-1)
        return str(tensor.dtype), tensor.shape, flat.view(sys.modules["torch"].uint8).numpy()


def quick_digest(value: Any) -> str | None:
    """For most of what classes and modules hold, which can only be replaced and never changes."""
    kind = type(value)
    if kind in IMMUTABLE:
        is_long = kind in (str, bytes) and len(value) > _SHORT
        return None if is_long else f"{kind.__name__} {hex(value) if kind is int else value!r}"
    if issubclass(kind, type):
        return class_label(value)
    if issubclass(kind, types.ModuleType):
        return f"module {value.__name__}"
    if kind is types.FunctionType and own_code.is_own(value.__globals__):
        defaults = [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
        is_closed = value.__code__.co_freevars in ((), ("__class__",))
        if is_closed and not vars(value) and IMMUTABLE.issuperset(map(type, defaults)):
            return f"{_code_digest(value.__code__)}{defaults}"
    return None


class _Sorting(Scan):
    """Slower, but equal for equal sets, whose order differs between processes."""

    varies = False  # whether the usual pickle of the value would

    def persistent_id(self, value: Any) -> Any:
        if type(value) not in (set, frozenset):
            return None
        self.varies |= not {int, float, bool}.issuperset(map(type, value))
        if IMMUTABLE.issuperset(map(type, value)):
            return " ".join(sorted(map(repr, value)))
        return " ".join(sorted(type(self)(item).digest for item in value))


class _SameInEveryRun(_Sorting):
    def label(self, cls: type) -> str:
        return cls.__qualname__

    def _tensor_facts(self, tensor: Any) -> Any:
        self.varies = True  # torch names a storage by its address
        return super()._tensor_facts(tensor)


def task_checksum(task: Any, data: bytes) -> int:
    """What seeds the draws of `set_task`. `data` is the task's pickle.

    Seeds that were released are the checksum of cloudpickle's bytes. Where those differ from run to
    run, as they do for a class from the script, a digest of the content takes their place.
    """
    signs = (b"_fill_class", b"marshal", b"torch", *_SETS)
    if not any(sign in data for sign in signs):
        return zlib.crc32(data)
    scan = _SameInEveryRun(task)
    if scan.varies or pickling.has_classes(data):
        return zlib.crc32(scan.digest.encode())
    return zlib.crc32(cloudpickle.dumps(task, 5) if pickling.has_functions(data) else data)
