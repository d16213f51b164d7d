"""Handles, through which a supervisor calls an object wherever that object lives.

A `LocalHandle` stands for an object in the caller, and a `RemoteHandle` for one in a worker. Both
return a call without waiting for it, and `Supervisor.gather` collects the results.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from vecexec._workers import server
from vecexec._workers.transport import Transport
from vecexec._workers.worker import Limits, Request, Worker

_NOT_RUN = object()


class LocalCall:
    """A method call in this process. It runs when its result is first asked for."""

    __slots__ = ("_args", "_method", "_result")

    reply = b""  # never None, so a supervisor does not wait for this call

    def __init__(self, method: Callable[..., Any], args: tuple[Any, ...]) -> None:
        self._method = method
        self._args = args
        self._result = _NOT_RUN

    def result(self) -> Any:
        if self._result is _NOT_RUN:
            self._result = self._method(*self._args)
        return self._result


class RemoteCall(Request):
    """A request to a remote handle's object.

    A call is *open* from the moment when it is sent until its result is handed out. After that, a
    call that holds a command (see `server.py`) may be sent again.
    """

    __slots__ = ("handle",)

    def __init__(self, handle: RemoteHandle, message: Any, start_up: bool = False) -> None:
        super().__init__(handle.worker, message, handle.limits, start_up)
        self.handle = handle

    def result(self) -> Any:
        reply = self.reply
        if type(reply) is not tuple and reply.startswith(server.RAW):
            return reply
        error, result = server.outcome_of(reply)
        if error is not None:
            raise error
        return result


Call = LocalCall | RemoteCall


class LocalHandle:
    """Holds the object for the envs in `share` in the caller. Nothing is pickled or copied.

    Every call of that object goes through `around(function, *args)`, if `around` is given.
    """

    def __init__(self, share: range, target: Any = None, around: Any = None) -> None:
        self.around = around or (lambda function, *args: function(*args))
        self.share = share
        self.target = target

    def create(self, make: Callable[..., Any], args: tuple[Any, ...]) -> LocalCall:
        """Return a call that replaces the hosted object by `make(*args)`."""
        return LocalCall(self._replace, (make, args))

    def _replace(self, make: Callable[..., Any], args: tuple[Any, ...]) -> None:
        self.close()
        self.target = self.around(make, *args)

    def call(
        self, method: str, args: tuple[Any, ...], plain: bool = False, start_up: bool = False
    ) -> LocalCall:
        return LocalCall(self.around, (getattr(self.target, method), *args))

    def close(self) -> Any:
        """Close the hosted object, and return the error that its `close` returned, if any."""
        failure = None if (target := self.target) is None else self.around(target.close)
        self.target = None
        return failure


class RemoteHandle:
    """Stands for the object that holds the envs in `share`, in the worker at `place`.

    The worker may host the objects of several clients, and knows this one by `key`.
    """

    worker: Worker  # set by `connect`

    def __init__(
        self,
        share: range,
        transport: Transport,
        place: int,
        key: int,
        limits: Limits,
        open_calls: dict[RemoteCall, None],
    ) -> None:
        self.share = share
        self._address = server.address(key)
        self.limits = limits
        self._open_calls = open_calls  # shared by all handles of a supervisor, oldest call first
        self._transport = transport
        self._place = place
        self._key = key

    def connect(self) -> None:
        """Attach to the worker at this handle's place. A lost one is replaced first."""
        self.worker = self._transport.worker(self._place)

    def create(self, make: Callable[..., Any], args: tuple[Any, ...]) -> RemoteCall:
        """Start a call that replaces the hosted object by `make(*args)`."""
        request = server.SERVER, "create", (self._key, make, *args)
        return self.send(self._transport.publish(request), start_up=True)

    def call(
        self, method: str, args: tuple[Any, ...], plain: bool = False, start_up: bool = False
    ) -> RemoteCall:
        """Start a call of a method of the hosted object.

        Args:
            plain: whether `args` holds only built-in types and arrays, which pickle more quickly.
            start_up: whether `start_timeout` applies to the call in place of `timeout`.
        """
        return self.send(self._message(method, args, plain), start_up)

    def send(self, message: Any, start_up: bool = False) -> RemoteCall:
        call = RemoteCall(self, message, start_up)
        self._open_calls[call] = None
        self._transport.send((call,))
        return call

    def _message(self, method: str, args: tuple[Any, ...], plain: bool) -> Any:
        return self._transport.publish((self._key, method, args), plain)

    def request(self, method: str, args: tuple[Any, ...], plain: bool) -> RemoteCall:
        """Prepare the same call as `call` does, but leave it for `Supervisor.send` to send."""
        return RemoteCall(self, self._message(method, args, plain))

    def command(self, command: bytes) -> RemoteCall:
        """Prepare a command, which is bytes that need no pickling, for `Supervisor.send`."""
        return RemoteCall(self, self._address + command)


Handle = LocalHandle | RemoteHandle
