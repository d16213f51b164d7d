"""Turning users' objects into bytes and back.

Classes and functions that a worker cannot import travel *by value*, through cloudpickle, with the
globals that they name. A process-wide random generator travels as its name, and never as a copy.
"""

from __future__ import annotations

import copy
import functools
import io
import marshal
import os
import pickle
import sys
import types
import weakref
from collections.abc import Callable, Collection
from contextvars import ContextVar
from typing import Any, Generic, TypeVar

import cloudpickle
import numpy as np

from vecexec import _os
from vecexec._util import generators
from vecexec._util.heartbeat import HEARTBEAT, STARTING, in_worker

T = TypeVar("T")

SCRIPT = "__main__"

_STORED_AS = {
    "vecexec._base.pickling": __name__,
    "vecexec._base.generators": generators.__name__,
    "vecexec._random.generators": generators.__name__,
}
_PLAIN = {str, bool, int, float, np.float64, np.float32, np.int64}
_CACHED_FUNCTION = type(functools.cache(int))


def public(thing: T) -> T:
    """Have a class or function pickle as `vecexec.Name`, which holds wherever its code moves."""
    thing.__module__ = "vecexec"
    return thing


def is_never_imported(module: str) -> bool:
    """Whether all that the module defines travels by value."""
    by_value = cloudpickle.list_registry_pickle_by_value()
    return module == SCRIPT or any(f"{module}.".startswith(f"{name}.") for name in by_value)


def is_importable(thing: Any) -> bool:
    """Whether a worker gets this class or function by its name."""
    module = str(thing.__module__)
    found = sys.modules.get(module)
    for name in thing.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is thing and not is_never_imported(module)


def is_module(namespace: dict[str, Any]) -> bool:
    """Whether these are the very globals of an imported module, and no copy of them."""
    return getattr(sys.modules.get(str(namespace.get("__name__"))), "__dict__", None) is namespace


def place_in_file(array: Any) -> tuple[Any, ...] | None:
    """For a memory map that other processes can open, or a view of one: what `_mapped` takes."""
    whole = array
    while isinstance(whole.base, np.ndarray):
        whole = whole.base
    file = getattr(whole, "filename", None)
    if not isinstance(whole, np.memmap) or whole.mode == "c" or not os.path.isfile(file or ""):
        return None
    start = array.__array_interface__["data"][0] - whole.__array_interface__["data"][0]
    mode = "r" if whole.mode == "r" else "r+"
    view = array.shape, array.dtype, start, array.strides, type(array)
    return str(file), mode, whole.offset, whole.nbytes, *view


# Pickling


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Functions of the modules `imported` go without their globals, as the worker has those."""

    def __init__(self, file: Any, imported: Collection[str] = ()) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._imported = imported
        self.globals: dict[str, Any] = {}  # those that have gone along

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is types.CodeType:  # cloudpickle would drop the name of its file
            # The bytes of marshal's version 2 never vary, but it lacks some constants.
            bare = value.replace(co_consts=(None,) * len(value.co_consts))
            return _code, (marshal.dumps(bare, 2), value.co_consts)
        if generators.is_generator(value) and (name := generators.process_wide_name(value)):
            return generators.process_wide, (name,)
        if kind is functools.cached_property:  # before Python 3.12, it holds a lock
            return kind, (value.func,), {"attrname": value.attrname}
        if kind is _CACHED_FUNCTION and not is_importable(value):
            return _cached, (value.__wrapped__, value.cache_parameters())
        if kind.__name__ == "PjitFunction" and type(self) in (Pickler, ForWorkers):
            return _jitted, (_OfJitted.dumps(value),)
        if str(kind.__module__).startswith("multiprocessing."):
            return _os.reduce_for_worker(value)
        reduced = super().reducer_override(value)
        # What goes by value has six items, the last of which fills it with its state. That of a
        # function is its attributes and its slots.
        if reduced is NotImplemented or len(reduced) < 6:
            return reduced
        make, arguments, state, _, _, fill = reduced
        if isinstance(value, type):
            return make, arguments, (fill, state), None, None, _fill_class
        module = value.__globals__["__name__"] if is_module(value.__globals__) else None
        if module in self._imported:
            state[1]["__globals__"].clear()
        self.globals |= state[1]["__globals__"]
        if module is None:
            return reduced
        return _function, (module, make, *arguments), (fill, state), None, None, _fill_function

    @classmethod
    def dumps(cls, value: object, imported: Collection[str] = ()) -> bytes:
        """Pickle anything, lambdas and classes from the script included."""
        file = io.BytesIO()
        cls(file, imported).dump(value)
        return file.getvalue()


class ForWorkers(Pickler):
    """For factories, policies and globals. A memory map goes as the name of its file."""

    def reducer_override(self, value: Any) -> Any:
        place = issubclass(type(value), np.ndarray) and place_in_file(value)
        return (_mapped, place) if place else super().reducer_override(value)


class _OfJitted(Pickler):
    """Pickles a function under `jax.jit` in the usual way."""


def _is_plain(value: object) -> bool:
    return type(value) in _PLAIN or (type(value) is np.ndarray and not value.dtype.hasobject)


def dumps(value: object) -> bytes:
    """Most tasks are plain data, for which pickle gives the same bytes in a third of the time."""
    parts = [*value, *value.values()] if type(value) is dict else [value]
    if all(map(_is_plain, parts)):
        return pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    return Pickler.dumps(value)


def pieces(value: object) -> tuple[bytes, ...]:
    """`dumps` in several parts. Large `bytes` within `value` are parts, and are not copied."""
    parts: list[bytes] = []
    Pickler(types.SimpleNamespace(write=lambda part: parts.append(bytes(part)))).dump(value)
    return tuple(parts)


def freeze(value: object, name: str, dumps: Callable[[object], bytes] = dumps) -> bytes:
    """Pickle the argument `name`, or say that it cannot be."""
    try:
        return dumps(value)
    except Exception as error:
        culprit = _unpicklable_global(value)
        what = f"the global {culprit}, which it uses," if culprit else "it"
        raise TypeError(
            f"{name} must be picklable, but pickling {what} raised {type(error).__name__}: {error}"
        ) from error


def _unpicklable_global(value: object) -> str | None:
    def attempt(value: object) -> dict[str, Any] | None:
        """None if it works, and otherwise the globals that were met."""
        pickler = Pickler(io.BytesIO())
        try:
            pickler.dump(value)
        except Exception:
            return pickler.globals
        return None

    met = attempt(value) or {}
    return next((name for name in reversed(met) if attempt(met[name]) is not None), None)


def freeze_each(values: Any, name: str) -> list[bytes]:
    """An object that comes several times is pickled once. A `{}` in `name` takes the index."""
    values = list(values)
    pickles: dict[int, bytes] = {}
    for index, value in enumerate(values):
        if id(value) not in pickles:
            pickles[id(value)] = freeze(value, name.format(index))
    return [pickles[id(value)] for value in values]


# Unpickling. In a worker, code that envs use becomes *resident*: it shares one namespace for each
# module, and later pickles leave it as it is. From then on only `_globals` changes it.

RESIDENT_GLOBALS: dict[str, dict[str, Any]] = {}  # of the modules that are not imported
RESIDENT_CLASSES: weakref.WeakSet[type] = weakref.WeakSet()

_is_to_stay = ContextVar("is_to_stay", default=False)


def class_token(cls: type) -> str:
    """What a class that travels by value is known by in every process."""
    token: str = cloudpickle.cloudpickle._get_or_create_tracker_id(cls)
    return token


def count_residents() -> int:
    return len(RESIDENT_CLASSES) + sum(map(len, RESIDENT_GLOBALS.values()))


def resident_class(token: str) -> Any:
    cls = cloudpickle.cloudpickle._DYNAMIC_CLASS_TRACKER_BY_ID.get(token)
    return cls if is_resident(cls) else None


def is_resident(thing: Any) -> bool:
    """Whether it is a resident class or namespace."""
    return any(thing is each for each in (*RESIDENT_CLASSES, *RESIDENT_GLOBALS.values()))


def script_attribute(name: str) -> Any:
    """The `__getattr__` of a worker's `__main__`, for pickles that name a class of the script."""
    known = {cls.__qualname__: cls for cls in RESIDENT_CLASSES if cls.__module__ == SCRIPT}
    known |= RESIDENT_GLOBALS.get(SCRIPT, {})
    if name.startswith("__") or name not in known:
        raise AttributeError(
            f"A worker has only those parts of the script that its envs use, and not {name!r}."
        )
    return known[name]


def loads(data: bytes | bytearray, resident: bool = False) -> Any:
    outer = _is_to_stay.set(resident)
    try:
        return pickle.loads(data)
    finally:
        _is_to_stay.reset(outer)


class _OfAnyRelease(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return super().find_class(_STORED_AS.get(module, module), name)


def load_stored(data: bytes) -> Any:
    """`loads` for bytes that a user has kept. They name the helpers below, which must stay."""
    return _OfAnyRelease(io.BytesIO(data)).load()


def _code(bare: bytes, constants: tuple[Any, ...]) -> Any:
    return marshal.loads(bare).replace(co_consts=constants)


def _mapped(file: str, mode: Any, offset: int, size: int, *view: Any) -> Any:
    shape, dtype, start, strides, kind = view
    whole = np.memmap(file, np.uint8, mode, offset, (size,))
    return np.ndarray(shape, dtype, whole, start, strides).view(kind)


def _cached(function: Any, settings: dict[str, Any]) -> Any:
    return functools.lru_cache(**settings)(function)


@functools.lru_cache(16)
def _jitted(data: bytes) -> Any:
    """JAX keeps compiled code with the object, so a policy that is sent again gets the same one."""
    return pickle.loads(data)


def _function(module: str, make: Any, code: Any, own: dict[str, Any], *rest: Any) -> Any:
    if not _is_to_stay.get():
        return make(code, own, *rest)
    if module in sys.modules and module != SCRIPT:
        return make(code, vars(sys.modules[module]), *rest)
    namespace = RESIDENT_GLOBALS.setdefault(module, {})
    namespace.update(own | namespace)
    return make(code, namespace, *rest)


def _fill_function(function: Any, filling: tuple[Any, Any]) -> None:
    """Globals that its namespace has already stay as they are."""
    fill, state = filling
    named = state[1]["__globals__"]
    for name in named.keys() & function.__globals__.keys():
        del named[name]
    fill(function, state)


def _fill_class(cls: type, filling: tuple[Any, Any]) -> None:
    """Refilling the caller's own class would leave it with methods that see copies of globals."""
    fill, state = filling
    is_callers = not in_worker() and vars(cls).keys() >= state[0].keys()
    if not is_callers and cls not in RESIDENT_CLASSES:
        fill(cls, state)
    if _is_to_stay.get():
        RESIDENT_CLASSES.add(cls)


class LazyPickle(Generic[T]):
    """A value that is used as it is at home, and unpickled on demand in a worker.

    The code that opens it can then report a missing module as the fault of an env or a policy.
    """

    def __init__(self, value: T, name: str) -> None:
        self._value = [value]
        self._name = name
        self._data = b""

    def __getstate__(self) -> dict[str, Any]:
        self._data = self._data or freeze(self._value[0], self._name, ForWorkers.dumps)
        return {**vars(self), "_value": []}

    def sealed(self) -> LazyPickle[T]:
        """One that gives a copy of the value as it is now, at home too."""
        return copy.copy(self)  # through `__getstate__`

    def open(self, load: Callable[[bytes], Any] = loads) -> T:
        if not self._value:
            with HEARTBEAT.marked(STARTING):
                self._value.append(load(self._data))
        return self._value[0]
