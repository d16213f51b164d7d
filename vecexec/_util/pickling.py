"""Turning users' objects into bytes and back.

Classes and functions that a worker cannot import travel *by value*, through cloudpickle, with the
globals that they name. A process-wide random generator travels as its name, and never as a copy.
"""

from __future__ import annotations

import functools
import io
import marshal
import pickle
import types
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, Generic, TypeVar

import cloudpickle
import numpy as np

from vecexec import _os
from vecexec._random import generators
from vecexec._util import own_code

T = TypeVar("T")

_STORED_AS = {"vecexec._base.pickling": __name__, "vecexec._base.generators": generators.__name__}
_PLAIN = {str, bool, int, float, np.float64, np.float32, np.int64}


def public(thing: T) -> T:
    """Have a class or function pickle as `vecexec.Name`, which holds wherever its code moves."""
    thing.__module__ = "vecexec"
    return thing


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: Any) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)

    def reducer_override(self, value: Any) -> Any:
        if type(value) is types.CodeType:  # cloudpickle would drop the name of its file
            return marshal.loads, (marshal.dumps(value, 2),)  # whose bytes never vary
        if generators.is_generator(value) and (name := generators.process_wide_name(value)):
            return generators.process_wide, (name,)
        if type(value) is functools.cached_property:  # before Python 3.12, it holds a lock
            return type(value), (value.func,), {"attrname": value.attrname}
        if type(value).__name__ == "PjitFunction" and type(self) is Pickler:
            return _jitted, (_OfJitted.dumps(value),)
        if str(type(value).__module__).startswith("multiprocessing."):
            return _os.reduce_for_worker(value)
        reduced = super().reducer_override(value)
        if reduced is NotImplemented or len(reduced) < 6:
            return reduced
        make, arguments, state, _, _, fill = reduced
        if isinstance(value, type):
            return make, arguments, (fill, state), None, None, _fill_class
        if home := own_code.home(value):
            self.choose_globals(value, home, state[1]["__globals__"])
            return _function, (home, make, *arguments), (fill, state), None, None, _fill_function
        return reduced

    def choose_globals(self, function: Any, home: str, named: dict[str, Any]) -> None:
        """Add those that its defaults are, as in `def __init__(self, config=CONFIG)`."""
        named.update(own_code.globals_in_defaults(function))

    @classmethod
    def dumps(cls, value: object) -> bytes:
        """Pickle anything, lambdas and classes from the script included."""
        file = io.BytesIO()
        cls(file).dump(value)
        return file.getvalue()


class _OfJitted(Pickler):
    """Pickles a function under `jax.jit` in the usual way."""


@functools.lru_cache(16)
def _jitted(data: bytes) -> Any:
    """JAX keeps compiled code with the object, so a policy that is sent again gets the same one."""
    return pickle.loads(data)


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


def has_classes(data: bytes | bytearray) -> bool:
    """Whether a pickle holds classes by value."""
    return b"_fill_class" in data


def has_functions(data: bytes) -> bool:
    return b"marshal" in data


class Arrival:
    """What becomes of the classes and functions that arrive by value. Workers have other ways."""

    def namespace(self, home: str) -> dict[str, Any] | None:
        """The globals for a function from the module `home`. None: those that it came with."""
        return None

    def refills(self, cls: type, attributes: dict[str, Any]) -> bool:
        """Whether `cls`, which this process may have already, takes the `attributes` that came.

        Refilling the caller's own class would leave it with methods that see frozen globals.
        """
        return not vars(cls).keys() >= attributes.keys()


_PLAINLY = Arrival()
_arrival = ContextVar("arrival", default=_PLAINLY)


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes | bytearray, resolve: Callable[[Any], Any]) -> None:
        super().__init__(io.BytesIO(data))
        self._resolve = resolve

    def persistent_load(self, reference: Any) -> Any:
        return self._resolve(reference)


def loads(
    data: bytes | bytearray,
    arrival: Arrival = _PLAINLY,
    resolve: Callable[[Any], Any] | None = None,
) -> Any:
    """`resolve` turns the pickler's persistent ids into objects."""
    outer = _arrival.set(arrival)
    try:
        return pickle.loads(data) if resolve is None else _Unpickler(data, resolve).load()
    finally:
        _arrival.reset(outer)


class _OfAnyRelease(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return super().find_class(_STORED_AS.get(module, module), name)


def load_stored(data: bytes) -> Any:
    """`loads` for bytes that a user has kept. They name the helpers here, which must stay."""
    return _OfAnyRelease(io.BytesIO(data)).load()


def _function(home: str, make: Any, code: Any, own: dict[str, Any], *rest: Any) -> Any:
    namespace = _arrival.get().namespace(home)
    if namespace is None:
        return make(code, own, *rest)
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
    fill, state = filling
    if _arrival.get().refills(cls, state[0]):
        fill(cls, state)


def freeze(value: object, name: str) -> bytes:
    """Pickle the argument `name`, or say that it cannot be."""
    try:
        return dumps(value)
    except Exception as error:
        raise TypeError(
            f"{name} must be picklable, but pickling it raised {type(error).__name__}: {error}"
        ) from error


def freeze_each(values: Any, name: str) -> list[bytes]:
    """An object that comes several times is pickled once. A `{}` in `name` takes the index."""
    values = list(values)
    pickles: dict[int, bytes] = {}
    for index, value in enumerate(values):
        if id(value) not in pickles:
            pickles[id(value)] = freeze(value, name.format(index))
    return [pickles[id(value)] for value in values]


class LazyPickle(Generic[T]):
    """A value that is used as it is at home, and unpickled on demand in a worker.

    The code that opens it can then report a missing module as the fault of an env or a policy.
    """

    def __init__(self, value: T, name: str) -> None:
        self._value = [value]
        self._name = name
        self._data = b""

    def __getstate__(self) -> dict[str, Any]:
        self._data = self._data or freeze(self._value[0], self._name)
        return {**vars(self), "_value": []}

    def sealed(self) -> LazyPickle[T]:
        """One that gives a copy of the value as it is now, at home too."""
        parcel: LazyPickle[T] = object.__new__(LazyPickle)
        vars(parcel).update(self.__getstate__())
        return parcel

    def open(self, load: Callable[[bytes], Any] = loads) -> T:
        if not self._value:
            self._value.append(load(self._data))
        return self._value[0]
