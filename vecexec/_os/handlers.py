"""Coexisting with the user's signal handlers, which Python may run between any two bytecodes."""

from __future__ import annotations

import _thread
import contextlib
import inspect
import itertools
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, TypeVar

T = TypeVar("T")

_TIMERS = ("SIGALRM", "SIGVTALRM", "SIGPROF")


class Overdue(BaseException):
    """Raised in a worker that is being closed, to end an env's call that takes too long."""


def signal_name(number: int) -> str:
    return next((each.name for each in signal.Signals if each == number), f"signal {number}")


def main_stack() -> str:
    """Return the main thread's current stack trace. Call it from another thread."""
    frame = sys._current_frames()[threading.main_thread().ident or 0]
    return "".join(traceback.format_stack(frame))


def raised_by_handler(error: BaseException) -> bool:
    """Return whether a signal handler raised `error`, and not the code that it interrupted.

    Envs use timer signals, such as SIGALRM, to limit the time of their own solvers. An exception
    from a timer's handler is therefore taken for the env's own, unless it is a `SystemExit`.
    """
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    for interrupted, frame in itertools.pairwise(frames):
        for number in _signals_handled_in(frame, interrupted):
            if isinstance(error, SystemExit) or signal_name(number) not in _TIMERS:
                return True
    return False


def _signals_handled_in(frame: FrameType, interrupted: FrameType) -> list[int]:
    """Return the signals that `frame` handles. The list is empty if it is no signal handler.

    A frame counts if its arguments include a signal number followed by the `interrupted` frame, or
    if its function is installed as a handler. Both tests are needed, because a handler may have
    deleted its arguments or uninstalled itself.
    """
    names, rest, _, values = inspect.getargvalues(frame)
    arguments = [values.get(name) for name in names]
    if rest is not None and type(values.get(rest)) is tuple:
        arguments += values[rest]
    pairs = itertools.pairwise(arguments)
    given = [first for first, second in pairs if type(first) is int and second is interrupted]
    handlers = {number: signal.getsignal(number) for number in signal.valid_signals()}
    installed = [n for n, h in handlers.items() if getattr(h, "__code__", None) is frame.f_code]
    return [*given, *installed]


@contextlib.contextmanager
def keeping_sigterm() -> Iterator[None]:
    """Restore the user's SIGTERM handler after a block in which a library installs its own."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        is_users = handler not in (None, signal.SIG_DFL)
        if is_users and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)


def before_exit(function: Callable[[], None]) -> None:
    """Call `function`, and let it finish even if a signal handler calls `sys.exit` meanwhile.

    After such an exit, `function` is called again, so it must be able to continue where it was
    interrupted. The exit is raised afterwards. If the script has ended already, the exit is
    dropped, since it would only keep other finalizers from running. Ctrl-C is not delayed.
    """
    try:
        function()
    except SystemExit:
        before_exit(function)
        if threading.main_thread().is_alive():
            raise


def undisturbed(function: Callable[..., T], *args: Any) -> T:
    """Call `function` so that it runs to its end, even if a signal handler raises meanwhile.

    Python runs handlers only in the main thread, so the function runs in another thread. Blocking
    the signals would not work: any thread of a numeric library may receive them, and Python then
    still runs the handler here. The thread comes from `_thread`, because Ctrl-C can break the locks
    inside `threading.Thread.start`.
    """
    results: list[T] = []
    errors: list[BaseException] = []
    running = _thread.allocate_lock()

    def run() -> None:
        try:
            results.append(function(*args))
        except BaseException as error:
            errors.append(error)
        finally:
            running.release()

    running.acquire()
    _thread.start_new_thread(run, ())
    running.acquire()
    if errors:
        raise errors.pop()
    return results.pop()
