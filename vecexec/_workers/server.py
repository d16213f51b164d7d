"""The far end of any pool: it holds objects, and passes requests on to them.

A request is one of two things:

- A *call*: a pickled `(key, method, args)`. Its reply is a pickled `(error, result)`. Between
  threads, both stay as they are.
- A *command*: `address(key)` and some bytes. The object's `handler(bytes)` returns a function that
  answers it, and that is called again for as long as the same command comes. An answer of bytes
  must start with `RAW`, and is the reply as it is. Any other goes as a call's result does.
"""

from __future__ import annotations

import contextlib
import pickle
import struct
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any

from vecexec import _os
from vecexec._util import pickling
from vecexec._util.heartbeat import HEARTBEAT, STARTING, Heartbeat
from vecexec._workers.interpreter import Follower, InterpreterState
from vecexec._workers.logs import Forwarder

SERVER = 0  # the key under which a Server holds itself
RAW = b"\0"  # no pickle starts like this

_ADDRESS = struct.Struct("=cQ")


def address(key: int) -> bytes:
    return _ADDRESS.pack(RAW, key)


def outcome_of(reply: Any) -> tuple[BaseException | None, Any]:
    """The error and the result in a reply that is not raw."""
    error, result = reply if type(reply) is tuple else pickling.loads(reply)
    return error, result


class Server:
    """As it is in a thread."""

    def __init__(self) -> None:
        self._objects: dict[int, Any] = {SERVER: self}
        # The last request, if it was a command, and its handler.
        self._command: bytes | bytearray | None = None
        self._handler: Callable[[], Any] = self.ping

    def serve(self, number: int, message: Any) -> Any:
        """The reply to a request."""
        HEARTBEAT.request = number
        try:
            if message == self._command or self._turn_to(message):
                result = self._handler()
                if type(result) is bytes:
                    return result
            else:
                key, method, args = self._open(message)
                result = getattr(self._objects[key], method)(*args)
        except BaseException as error:
            return self._reply(error, None)
        return self._reply(None, result)

    def _open(self, message: Any) -> Any:
        return message

    def _reply(self, error: BaseException | None, result: Any) -> Any:
        return error, result

    def _turn_to(self, message: Any) -> bool:
        """Get ready for another request than the last. Return whether it is a command."""
        HEARTBEAT.beat()
        self._command, self._handler = None, self.ping
        if type(message) is tuple or not message.startswith(RAW):
            return False
        _, key = _ADDRESS.unpack_from(message)
        self._handler = self._objects[key].handler(bytes(message[_ADDRESS.size :]))
        self._command = message
        return True

    def create(self, key: int, make: Callable[..., Any], *args: Any) -> None:
        self.drop(key)
        self._objects[key] = make(*args)

    def drop(self, key: int) -> Any:
        """Return what has failed in closing, if anything."""
        return self._objects.pop(key).close() if key in self._objects else None

    def ping(self) -> None:
        """Its answer shows that all earlier requests are over."""

    def close(self) -> None:
        for key in sorted(self._objects.keys() - {SERVER}):
            self.drop(key)


class WorkerServer(Server):
    """As it is in a process of its own."""

    def __init__(self, send_record: Callable[[bytes], None]) -> None:
        super().__init__()
        Heartbeat.is_of_process = True
        _os.spare_others_shared_memory()
        _os.on_interrupt(_give_up)
        self._follower = Follower(Forwarder(send_record))

    def _open(self, message: Any) -> Any:
        with HEARTBEAT.marked(STARTING):
            return pickle.loads(message)

    def _reply(self, error: BaseException | None, result: Any) -> bytes:
        if error is None:
            with contextlib.suppress(Exception):  # if it holds something that came by value
                return pickle.dumps((None, result), pickle.HIGHEST_PROTOCOL)
        return pickling.dumps((error, result))

    def run(self, state: InterpreterState, function: Callable[..., Any], *args: Any) -> Any:
        """Call a function in the caller's surroundings."""
        self._follower.follow(state)
        return function(*args)


def _give_up(number: int, frame: FrameType | None) -> None:
    """The caller is tired of waiting. The work may have ended meanwhile."""
    working = Server.serve.__code__, Server.close.__code__
    if any(each.f_code in working for each, _ in traceback.walk_stack(frame)):
        raise _os.Overdue
