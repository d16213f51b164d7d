"""The far end of any pool: it holds objects and calls their methods."""

from __future__ import annotations

import itertools
import pickle
import sys
from collections.abc import Callable
from typing import Any

from vecexec import wire

HOST = 0  # the key under which a Host holds itself
BEATS, CANCELLED = 0, 1
PULSE_SIZE = 64  # a cache line


class Pulse:
    """Two cells that the caller can reach while this process is busy.

    `cells[BEATS]` changes whenever work advances. `cells[CANCELLED]` is the number of a request
    whose result nobody wants. Neither guards data, so they need no memory ordering.
    """

    def __init__(self) -> None:
        self.cells = memoryview(bytearray(16)).cast("q")
        self.counter = itertools.count(1)
        self.request = -1

    def beat(self) -> None:
        self.cells[BEATS] = next(self.counter)

    def cancelled(self) -> bool:
        return self.cells[CANCELLED] == self.request


PULSE = Pulse()


def in_worker() -> bool:
    return PULSE.request >= 0


class Host:
    def __init__(self) -> None:
        self._objects: dict[int, Any] = {HOST: self}

    def serve(self, number: int, message: bytes | bytearray) -> bytes:
        """Answer a pickled `(key, method, args)` with a pickled `(error, result)`."""
        PULSE.request = number
        PULSE.beat()
        try:
            key, method, args = pickle.loads(message)
            answer = None, getattr(self._objects[key], method)(*args)
        except BaseException as error:
            return wire.dumps((error, None))
        try:
            return pickle.dumps(answer, pickle.HIGHEST_PROTOCOL)
        except Exception:  # it holds something that came by value
            return wire.dumps(answer)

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
