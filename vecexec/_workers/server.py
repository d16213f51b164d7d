"""The worker's end of every back end. It hosts objects, and passes requests on to them.

Each client's object is stored under a number, its *key*. A request is one of two things:

- A *call* is a pickled `(key, method, args)`, and its reply is a pickled `(error, result)`. Between
  threads, both are passed as tuples, without pickling.
- A *command* is `address(key)` followed by some bytes, and is the quick way to ask for a step. The
  object's `handler(bytes)` returns a function that answers the command. The server keeps that
  function, and calls it again for as long as the same command repeats. If the function returns
  bytes, they must start with `RAW`, and are sent as they are. Any other result is sent like the
  result of a call.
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

SERVER = 0  # the key under which requests reach the server itself
RAW = b"\0"  # the first byte of a command or a raw reply; no pickle starts with it

_ADDRESS = struct.Struct("=cQ")


def address(key: int) -> bytes:
    return _ADDRESS.pack(RAW, key)


def outcome_of(reply: Any) -> tuple[BaseException | None, Any]:
    """Return the error and the result of a reply that does not start with `RAW`."""
    error, result = reply if type(reply) is tuple else pickling.loads(reply)
    return error, result


class Server:
    """The server of a worker thread, which pickles nothing. `WorkerServer` extends it."""

    def __init__(self) -> None:
        self._objects: dict[int, Any] = {SERVER: self}
        # The last request and the function that answers it, if that request was a command.
        self._command: bytes | bytearray | None = None
        self._handler: Callable[[], Any] = self.ping

    def serve(self, number: int, message: Any) -> Any:
        """Carry out a request, and return its reply. An exception becomes part of the reply."""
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
        """Prepare for a request that is not the last command. Return whether it is a command."""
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
        """Close and forget an object. Return the error that its `close` returned, if any."""
        return self._objects.pop(key).close() if key in self._objects else None

    def ping(self) -> None:
        """Do nothing. The reply tells the caller that all earlier requests are finished."""

    def close(self) -> None:
        for key in sorted(self._objects.keys() - {SERVER}):
            self.drop(key)


class WorkerServer(Server):
    """The server of a worker process or a Ray actor, whose requests and replies are pickled."""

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
            with contextlib.suppress(Exception):  # plain pickle fails on the script's classes
                return pickle.dumps((None, result), pickle.HIGHEST_PROTOCOL)
        return pickling.dumps((error, result))

    def run(self, state: InterpreterState, function: Callable[..., Any], *args: Any) -> Any:
        """Apply the caller's interpreter settings, and then call a function."""
        self._follower.follow(state)
        return function(*args)


def _give_up(number: int, frame: FrameType | None) -> None:
    """Handle the caller's interrupt: raise `Overdue`, unless the work has ended meanwhile."""
    working = Server.serve.__code__, Server.close.__code__
    if any(each.f_code in working for each, _ in traceback.walk_stack(frame)):
        raise _os.Overdue
