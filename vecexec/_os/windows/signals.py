"""What signals do in a worker. It gets no Ctrl-C, so SIGINT is free for the caller's use."""

from __future__ import annotations

import signal
import sys
from collections.abc import Callable
from types import FrameType

assert sys.platform == "win32"


def leave_to_trainer() -> None:
    for number in (signal.SIGINT, signal.SIGBREAK, signal.SIGTERM):
        signal.signal(number, lambda *_: None)


def on_interrupt(handler: Callable[[int, FrameType | None], None]) -> None:
    signal.signal(signal.SIGINT, handler)


def interrupt_main() -> None:
    """From another thread, have the main one run the handler of `on_interrupt`."""
    signal.raise_signal(signal.SIGINT)
