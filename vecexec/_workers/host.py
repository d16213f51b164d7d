"""The far end of any pool: it holds objects, and passes requests on to them.

A request is one of two things:

- A *call*: a pickled `(key, method, args)`. Its reply is a pickled `(error, result)`.
- A *signal*: `address(key)` and some bytes, for the object's method `answer(bytes)`. If that
  returns bytes, the reply is `RAW` and those. Otherwise it is as for a call.
"""

from __future__ import annotations

import pickle
import struct
import sys
from collections.abc import Callable
from typing import Any

from vecexec._base import pickling
from vecexec._base.heartbeat import BEATS, HEARTBEAT

HOST = 0  # the key under which a Host holds itself
RAW = b"\0"  # no pickle starts like this

_ADDRESS = struct.Struct("=cQ")
_ADDRESS_SIZE = _ADDRESS.size


def address(key: int) -> bytes:
    return _ADDRESS.pack(RAW, key)


class Host:
    def __init__(self) -> None:
        self._objects: dict[int, Any] = {HOST: self}

    def serve(self, number: int, message: bytes | bytearray) -> bytes:
        """The reply to a request."""
        HEARTBEAT.request = number
        HEARTBEAT.cells[BEATS] = next(HEARTBEAT.ticks)
        try:
            kind, key = _ADDRESS.unpack_from(message)
            if kind == RAW:
                result = self._objects[key].answer(bytes(message[_ADDRESS_SIZE:]))
                if type(result) is bytes:
                    return RAW + result
            else:
                key, method, args = pickle.loads(message)
                result = getattr(self._objects[key], method)(*args)
        except BaseException as error:
            return pickling.dumps((error, None))
        try:
            return pickle.dumps((None, result), pickle.HIGHEST_PROTOCOL)
        except Exception:  # it holds something that came by value
            return pickling.dumps((None, result))

    def create(self, key: int, path: list[str], make: Callable[..., Any], *args: Any) -> None:
        sys.path += [entry for entry in path if entry not in sys.path]
        self.drop(key)
        self._objects[key] = make(*args)

    def drop(self, key: int) -> None:
        if key in self._objects:
            self._objects.pop(key).close()

    def ping(self) -> None:
        """Its answer shows that all earlier requests are over."""

    def close(self) -> None:
        for key in self._objects.keys() - {HOST}:
            self.drop(key)
