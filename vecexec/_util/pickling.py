"""Pickling the user's objects for workers and files, and unpickling them.

Classes and functions that a worker cannot import, such as those of the user's script, travel *by
value*: cloudpickle sends their code, along with the globals that they name. A process-wide random
generator, such as the one behind `np.random`, travels as its name and never as a copy.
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
    """Make a class or function pickle as `vecexec.Name`, so that pickles survive a move of it."""
    thing.__module__ = "vecexec"
    return thing


def is_never_imported(module: str) -> bool:
    """Return whether workers get this module's classes and functions by value, not by import."""
    by_value = cloudpickle.list_registry_pickle_by_value()
    return module == SCRIPT or any(f"{module}.".startswith(f"{name}.") for name in by_value)


def is_importable(thing: Any) -> bool:
    """Return whether a worker can get this class or function by importing its name."""
    module = str(thing.__module__)
    found = sys.modules.get(module)
    for name in thing.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is thing and not is_never_imported(module)


def is_module(namespace: dict[str, Any]) -> bool:
    """Return whether `namespace` is the globals of an imported module, and not a copy of them."""
    return getattr(sys.modules.get(str(namespace.get("__name__"))), "__dict__", None) is namespace


def place_in_file(array: Any) -> tuple[Any, ...] | None:
    """Return the arguments of `_mapped` that reopen a memory map, or a view of one.

    Return None for any other array, and for a map that another process could not open.
    """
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
    """cloudpickle's pickler, extended for generators, caches and `multiprocessing` objects.

    Functions from the modules in `imported` go without their globals, since the worker has those.
    """

    def __init__(self, file: Any, imported: Collection[str] = ()) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._imported = imported
        self.globals: dict[str, Any] = {}  # the globals that have been pickled along with functions

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is types.CodeType:  # cloudpickle would drop the code's file name
            # Version 2 of marshal always gives the same bytes for the same code. It cannot write
            # every kind of constant, so the constants travel separately.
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
        # For a class or function that goes by value, cloudpickle returns six items. The last is a
        # function that fills the new object with its state. A function's state is a pair: its
        # attributes and its slots.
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
    """The pickler for factories, policies and globals. It sends a memory map as its file name."""

    def reducer_override(self, value: Any) -> Any:
        place = issubclass(type(value), np.ndarray) and place_in_file(value)
        return (_mapped, place) if place else super().reducer_override(value)


class _OfJitted(Pickler):
    """Pickles a `jax.jit` function in JAX's own way, to make the bytes that `_jitted` caches."""


def _is_plain(value: object) -> bool:
    return type(value) in _PLAIN or (type(value) is np.ndarray and not value.dtype.hasobject)


def dumps(value: object) -> bytes:
    """Pickle any value.

    Most tasks are plain data, for which `pickle` gives the same bytes in a third of the time.
    """
    parts = [*value, *value.values()] if type(value) is dict else [value]
    if all(map(_is_plain, parts)):
        return pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    return Pickler.dumps(value)


def pieces(value: object) -> tuple[bytes, ...]:
    """Return the pickle of `value` in several parts, so that large `bytes` in it are not copied."""
    parts: list[bytes] = []
    Pickler(types.SimpleNamespace(write=lambda part: parts.append(bytes(part)))).dump(value)
    return tuple(parts)


def freeze(value: object, name: str, dumps: Callable[[object], bytes] = dumps) -> bytes:
    """Pickle the user's argument `name`, or raise a `TypeError` that says why that failed."""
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
        """Return None if pickling works, and otherwise the globals that it had met."""
        pickler = Pickler(io.BytesIO())
        try:
            pickler.dump(value)
        except Exception:
            return pickler.globals
        return None

    met = attempt(value) or {}
    return next((name for name in reversed(met) if attempt(met[name]) is not None), None)


def freeze_each(values: Any, name: str) -> list[bytes]:
    """Pickle each value, and a repeated object only once. `{}` in `name` stands for the index."""
    values = list(values)
    pickles: dict[int, bytes] = {}
    for index, value in enumerate(values):
        if id(value) not in pickles:
            pickles[id(value)] = freeze(value, name.format(index))
    return [pickles[id(value)] for value in values]


# Unpickling
# Ordinarily, each pickle of a by-value function brings its own copy of the globals. In a worker,
# the code that envs use becomes *resident* instead: all functions from one module share one
# namespace, and later pickles do not overwrite it. From then on, only `_globals` changes it.

RESIDENT_GLOBALS: dict[str, dict[str, Any]] = {}  # by the name of a module that is not imported
RESIDENT_CLASSES: weakref.WeakSet[type] = weakref.WeakSet()

_is_to_stay = ContextVar("is_to_stay", default=False)


def class_token(cls: type) -> str:
    """Return the token that identifies a by-value class in every process."""
    token: str = cloudpickle.cloudpickle._get_or_create_tracker_id(cls)
    return token


def count_residents() -> int:
    return len(RESIDENT_CLASSES) + sum(map(len, RESIDENT_GLOBALS.values()))


def resident_class(token: str) -> Any:
    cls = cloudpickle.cloudpickle._DYNAMIC_CLASS_TRACKER_BY_ID.get(token)
    return cls if is_resident(cls) else None


def is_resident(thing: Any) -> bool:
    """Return whether `thing` is a resident class or a resident namespace."""
    return any(thing is each for each in (*RESIDENT_CLASSES, *RESIDENT_GLOBALS.values()))


def script_attribute(name: str) -> Any:
    """Look up a name of the user's script in a worker. It is the `__getattr__` of `__main__`.

    This lets a worker load an ordinary pickle that refers to one of the script's classes.
    """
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
    """Unpickle bytes from a user's file, which an earlier release may have written.

    Such bytes refer to the helpers below by name, so those must not be renamed or removed.
    """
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
    """Unpickle a `jax.jit` function, and return the same object for the same bytes.

    JAX keeps compiled code with the object, so a policy that is sent again need not compile again.
    """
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
    """Fill an unpickled function with its state, without overwriting existing globals."""
    fill, state = filling
    named = state[1]["__globals__"]
    for name in named.keys() & function.__globals__.keys():
        del named[name]
    fill(function, state)


def _fill_class(cls: type, filling: tuple[Any, Any]) -> None:
    """Fill an unpickled class with its members, unless it is resident or the caller's own.

    Refilling the caller's own class would give it methods that see copies of the globals.
    """
    fill, state = filling
    is_callers = not in_worker() and vars(cls).keys() >= state[0].keys()
    if not is_callers and cls not in RESIDENT_CLASSES:
        fill(cls, state)
    if _is_to_stay.get():
        RESIDENT_CLASSES.add(cls)


class LazyPickle(Generic[T]):
    """Holds a value that is used directly in the caller, and unpickled on demand in a worker.

    Unpickling can fail, for example on a missing module. Because it happens in `open`, the code
    that calls `open` can report that as an error of the env or the policy.
    """

    def __init__(self, value: T, name: str) -> None:
        self._value = [value]
        self._name = name
        self._data = b""

    def __getstate__(self) -> dict[str, Any]:
        self._data = self._data or freeze(self._value[0], self._name, ForWorkers.dumps)
        return {**vars(self), "_value": []}

    def sealed(self) -> LazyPickle[T]:
        """Return a `LazyPickle` that opens as a copy of the value, even in the caller.

        The copy shows the value as it was when this object was first pickled or sealed.
        """
        return copy.copy(self)  # `__getstate__` pickles the value

    def open(self, load: Callable[[bytes], Any] = loads) -> T:
        if not self._value:
            with HEARTBEAT.marked(STARTING):
                self._value.append(load(self._data))
        return self._value[0]
