"""Turning users' objects into bytes and back."""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import cloudpickle

T = TypeVar("T")


def dumps(value: object) -> bytes:
    """Pickle anything, lambdas and classes from `__main__` included."""
    data: bytes = cloudpickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    return data


def loads(data: bytes | bytearray) -> Any:
    """Unpickle, leaving alone the classes that this process already has."""
    if b"_class_setstate" in data:
        return _ClassKeeper(io.BytesIO(data)).load()
    return pickle.loads(data)


class _ClassKeeper(pickle.Unpickler):
    """cloudpickle would refill a class from `__main__` with methods that see frozen globals."""

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        if name != "_class_setstate":
            return found
        return lambda cls, state: cls if vars(cls).keys() >= state[0].keys() else found(cls, state)


def freeze(value: object, name: str, dump: Callable[[Any], bytes] = dumps) -> bytes:
    """Pickle the argument `name`, or say that it cannot be."""
    try:
        return dump(value)
    except Exception as error:
        raise TypeError(
            f"{name} must be picklable, but pickling it raised {type(error).__name__}: {error}"
        ) from error


class Parcel(Generic[T]):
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

    def open(self) -> T:
        if not self._value:
            self._value.append(pickle.loads(self._data))
        return self._value[0]
