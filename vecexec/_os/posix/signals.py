"""What signals do in a worker."""

from __future__ import annotations

import os
import signal
import sys
import threading
from collections.abc import Callable
from types import FrameType

assert sys.platform != "win32"

# A scheduler sends these to every process of a job. What they mean is for the trainer to say.
TRAINERS = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2}

# Ours, by which the caller asks for a worker's stack and ends its call. No scheduler sends them.
if hasattr(signal, "SIGRTMIN"):
    STACK, INTERRUPT = signal.SIGRTMIN + 11, signal.SIGRTMIN + 12
else:
    STACK, INTERRUPT = signal.SIGURG, signal.SIGWINCH

# These are blocked from a worker's first instant until it has its handlers.
HELD = {*TRAINERS, STACK, INTERRUPT}

_masks = threading.local()  # of threads that are forking


def _do_nothing(number: int, frame: FrameType | None) -> None:
    """Not SIG_IGN, which would pass on to the programs that an env starts."""


def leave_to_trainer() -> None:
    for number in (*TRAINERS, INTERRUPT):
        signal.signal(number, _do_nothing)
        signal.siginterrupt(number, False)  # a simulator's system calls go on
    os.register_at_fork(before=_hold, after_in_parent=_let_through, after_in_child=_be_mortal)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, HELD)


def _hold() -> None:
    _masks.before = signal.pthread_sigmask(signal.SIG_BLOCK, TRAINERS)


def _let_through() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _masks.before)


def _be_mortal() -> None:
    """A fork inherits handlers too, and its env must be able to terminate it."""
    for number in TRAINERS:
        if signal.getsignal(number) is _do_nothing:
            signal.signal(number, signal.SIG_DFL)
    _let_through()


def on_interrupt(handler: Callable[[int, FrameType | None], None]) -> None:
    signal.signal(INTERRUPT, handler)


def interrupt_main() -> None:
    """From another thread, have the main one run the handler of `on_interrupt`."""
    signal.pthread_kill(threading.main_thread().ident or 0, INTERRUPT)
