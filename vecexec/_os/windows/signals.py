"""How a worker handles signals on Windows. It gets no Ctrl-C, so we use SIGINT to interrupt it."""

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
    """Make the main thread run the handler of `on_interrupt`. Call it from another thread."""
    signal.raise_signal(signal.SIGINT)
