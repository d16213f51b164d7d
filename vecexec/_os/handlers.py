"""Living with the user's signal handlers, which Python runs between any two of our bytecodes."""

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
    """Raised in a worker that is being closed, to end a call of an env that takes too long."""


def signal_name(number: int) -> str:
    return next((each.name for each in signal.Signals if each == number), f"signal {number}")


def main_stack() -> str:
    """Where the main thread is, for another one."""
    frame = sys._current_frames()[threading.main_thread().ident or 0]
    return "".join(traceback.format_stack(frame))


def raised_by_handler(error: BaseException) -> bool:
    """Whether a signal handler raised this, and not the code that the handler interrupted.

    Envs limit the time of their own solvers with timers, so only an exit counts for those.
    """
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    for interrupted, frame in itertools.pairwise(frames):
        for number in _signals_handled_in(frame, interrupted):
            if isinstance(error, SystemExit) or signal_name(number) not in _TIMERS:
                return True
    return False


def _signals_handled_in(frame: FrameType, interrupted: FrameType) -> list[int]:
    """A handler may have removed itself, or deleted its arguments, so we look for both."""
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
    """Around a library that installs a handler, in place of one that the user may have."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        is_users = handler not in (None, signal.SIG_DFL)
        if is_users and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)


def before_exit(function: Callable[[], None]) -> None:
    """Call `function`, and have a handler's `sys.exit` wait for it. Ctrl-C does not wait.

    It must go on where it was interrupted when it is called again. If the script has ended already,
    the exit is dropped, since it would only keep the other finalizers from running.
    """
    try:
        function()
    except SystemExit:
        before_exit(function)
        if threading.main_thread().is_alive():
            raise


def undisturbed(function: Callable[..., T], *args: Any) -> T:
    """Call `function` so that it runs to its end, even if a handler raises here meanwhile.

    Handlers run in the main thread alone, so it runs in another. Blocking signals would not do: any
    thread of a numeric library may take them, and Python still runs the handler here. The thread is
    a bare one, since Ctrl-C can break the locks inside `threading.Thread.start`.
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
