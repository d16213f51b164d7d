"""Handles of one user's objects, each in one process: in the caller, or in a worker."""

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

    reply = b""  # there is nothing to wait for

    def __init__(self, method: Callable[..., Any], args: tuple[Any, ...]) -> None:
        self._method = method
        self._args = args
        self._result = _NOT_RUN

    def result(self) -> Any:
        if self._result is _NOT_RUN:
            self._result = self._method(*self._args)
        return self._result


class RemoteCall(Request):
    """A request to a handle. It is *open* from being sent until its result is handed out.

    After that, a command may be sent again.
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
    """Serves the items `share` in the calling process. Nothing is pickled or copied for it.

    Every call of the hosted object goes through `around(function, *args)`.
    """

    def __init__(self, share: range, target: Any = None, around: Any = None) -> None:
        self.around = around or (lambda function, *args: function(*args))
        self.share = share
        self.target = target

    def create(self, make: Callable[..., Any], args: tuple[Any, ...]) -> LocalCall:
        """Replace the hosted object by `make(*args)`."""
        return LocalCall(self._replace, (make, args))

    def _replace(self, make: Callable[..., Any], args: tuple[Any, ...]) -> None:
        self.close()
        self.target = self.around(make, *args)

    def call(
        self, method: str, args: tuple[Any, ...], plain: bool = False, start_up: bool = False
    ) -> LocalCall:
        return LocalCall(self.around, (getattr(self.target, method), *args))

    def close(self) -> Any:
        """Return what has failed in closing, if anything."""
        failure = None if (target := self.target) is None else self.around(target.close)
        self.target = None
        return failure


class RemoteHandle:
    """Serves the items `share` in the worker at `place`, which holds its object under `key`."""

    worker: Worker  # from `connect` on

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
        self._open_calls = open_calls  # those of all handles of a supervisor, oldest first
        self._transport = transport
        self._place = place
        self._key = key

    def connect(self) -> None:
        """Take the worker at our place, which is a new one if the old one is lost."""
        self.worker = self._transport.worker(self._place)

    def create(self, make: Callable[..., Any], args: tuple[Any, ...]) -> RemoteCall:
        """Replace the hosted object by `make(*args)`."""
        request = server.SERVER, "create", (self._key, make, *args)
        return self.send(self._transport.publish(request), start_up=True)

    def call(
        self, method: str, args: tuple[Any, ...], plain: bool = False, start_up: bool = False
    ) -> RemoteCall:
        """Start to call a method of the hosted object.

        Args:
            plain: the arguments are built-in types and arrays, for which pickle is quicker.
            start_up: `start_timeout` applies in place of `timeout`.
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
        """A call as `call` makes it, but left for `Supervisor.send`."""
        return RemoteCall(self, self._message(method, args, plain))

    def command(self, command: bytes) -> RemoteCall:
        """A command for the hosted object, for `Supervisor.send`. Nothing is pickled."""
        return RemoteCall(self, self._address + command)


Handle = LocalHandle | RemoteHandle
