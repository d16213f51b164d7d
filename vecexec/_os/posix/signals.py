"""How a worker handles signals on POSIX. The *trainer* is the user's script, in the caller."""

from __future__ import annotations

import os
import signal
import sys
import threading
from collections.abc import Callable
from types import FrameType

assert sys.platform != "win32"

# A scheduler such as SLURM sends these to every process of a job. Only the trainer should react.
TRAINERS = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2}

# The caller sends these to ask for a worker's stack and to interrupt it. No scheduler uses them.
if hasattr(signal, "SIGRTMIN"):
    STACK, INTERRUPT = signal.SIGRTMIN + 11, signal.SIGRTMIN + 12
else:
    STACK, INTERRUPT = signal.SIGURG, signal.SIGWINCH

# These are blocked from the start of a worker until it has installed its handlers.
HELD = {*TRAINERS, STACK, INTERRUPT}

_masks = threading.local()  # the signal mask that each forking thread had before the fork


def _do_nothing(number: int, frame: FrameType | None) -> None:
    """Ignore a signal. Unlike SIG_IGN, this is not inherited by the programs that an env starts."""


def leave_to_trainer() -> None:
    """Make this worker ignore the signals that are meant for the trainer."""
    for number in (*TRAINERS, INTERRUPT):
        signal.signal(number, _do_nothing)
        signal.siginterrupt(number, False)  # do not interrupt a simulator's system calls
    os.register_at_fork(before=_hold, after_in_parent=_let_through, after_in_child=_be_mortal)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, HELD)


def _hold() -> None:
    _masks.before = signal.pthread_sigmask(signal.SIG_BLOCK, TRAINERS)


def _let_through() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _masks.before)


def _be_mortal() -> None:
    """Restore the default handlers in a fork, so that the env which forked can terminate it."""
    for number in TRAINERS:
        if signal.getsignal(number) is _do_nothing:
            signal.signal(number, signal.SIG_DFL)
    _let_through()


def on_interrupt(handler: Callable[[int, FrameType | None], None]) -> None:
    signal.signal(INTERRUPT, handler)


def interrupt_main() -> None:
    """Make the main thread run the handler of `on_interrupt`. Call it from another thread."""
    signal.pthread_kill(threading.main_thread().ident or 0, INTERRUPT)
