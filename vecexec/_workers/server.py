"""The far end of any pool: it holds objects, and passes requests on to them.

A request is one of two things:

- A *call*: a pickled `(key, method, args)`. Its reply is a pickled `(error, result)`.
- A *command*: `address(key)` and some bytes. The object's `handler(bytes)` returns a function that
  answers it, and that is called again for as long as the same command comes. An answer of bytes
  must start with `RAW`, and is the reply as it is. Any other goes as a call's result does.
"""

from __future__ import annotations

import pickle
import struct
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any

from vecexec import _os
from vecexec._util import pickling
from vecexec._util.heartbeat import HEARTBEAT, STARTING
from vecexec._workers.interpreter import Follower, InterpreterState
from vecexec._workers.logs import Forwarder

SERVER = 0  # the key under which a WorkerServer holds itself
RAW = b"\0"  # no pickle starts like this

_ADDRESS = struct.Struct("=cQ")


def address(key: int) -> bytes:
    return _ADDRESS.pack(RAW, key)


class WorkerServer:
    def __init__(self, send_record: Callable[[bytes], None]) -> None:
        _os.spare_others_shared_memory()
        _os.on_interrupt(_give_up)
        self._follower = Follower(Forwarder(send_record))
        self._objects: dict[int, Any] = {SERVER: self}
        # The last request, if it was a command, and its handler.
        self._command: bytes | bytearray | None = None
        self._handler: Callable[[], Any] = self.ping

    def serve(self, number: int, message: bytes | bytearray) -> bytes:
        """The reply to a request."""
        HEARTBEAT.request = number
        try:
            if message == self._command or self._turn_to(message):
                result = self._handler()
                if type(result) is bytes:
                    return result
            else:
                with HEARTBEAT.marked(STARTING):
                    key, method, args = pickle.loads(message)
                result = getattr(self._objects[key], method)(*args)
        except BaseException as error:
            return pickling.dumps((error, None))
        try:
            return pickle.dumps((None, result), pickle.HIGHEST_PROTOCOL)
        except Exception:  # it holds something that came by value
            return pickling.dumps((None, result))

    def _turn_to(self, message: bytes | bytearray) -> bool:
        """Get ready for another request than the last. Return whether it is a command."""
        HEARTBEAT.beat()
        self._command, self._handler = None, self.ping
        if not message.startswith(RAW):
            return False
        _, key = _ADDRESS.unpack_from(message)
        self._handler = self._objects[key].handler(bytes(message[_ADDRESS.size :]))
        self._command = message
        return True

    def create(self, key: int, make: Callable[..., Any], *args: Any) -> None:
        self.drop(key)
        self._objects[key] = make(*args)

    def run(self, state: InterpreterState, function: Callable[..., Any], *args: Any) -> Any:
        """Call a function in the caller's surroundings."""
        self._follower.follow(state)
        return function(*args)

    def drop(self, key: int) -> Any:
        """Return what has failed in closing, if anything."""
        return self._objects.pop(key).close() if key in self._objects else None

    def ping(self) -> None:
        """Its answer shows that all earlier requests are over."""

    def close(self) -> None:
        for key in sorted(self._objects.keys() - {SERVER}):
            self.drop(key)


def _give_up(number: int, frame: FrameType | None) -> None:
    """The caller is tired of waiting. The work may have ended meanwhile."""
    working = WorkerServer.serve.__code__, WorkerServer.close.__code__
    if any(each.f_code in working for each, _ in traceback.walk_stack(frame)):
        raise _os.Overdue
