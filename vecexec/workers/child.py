"""The main program of a worker subprocess."""

from __future__ import annotations

import contextlib
import faulthandler
import fcntl
import os
import select
import signal
import threading

from vecexec.workers.channel import Channel, Waiter
from vecexec.workers.host import PULSE, PULSE_SIZE, Host
from vecexec.workers.memory import Region


def _die_with_caller(lifeline: int) -> None:
    """End this process group when the caller's end of `lifeline` closes."""
    if hasattr(fcntl, "F_SETSIG"):  # the kernel sends the signal, so no GIL is needed
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
        return

    def watch() -> None:
        with contextlib.suppress(OSError):
            os.read(lifeline, 1)
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()


def main(requests: int, replies: int, lifeline: int, arena: int, index: int) -> None:
    signal.signal(signal.SIGINT, lambda *_: None)  # SIG_IGN would pass on to an env's children
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGINT})
    for descriptor in (requests, replies, lifeline, arena):
        os.set_inheritable(descriptor, False)
    _die_with_caller(lifeline)
    with contextlib.suppress(RuntimeError):  # no stderr
        faulthandler.enable()
    faulthandler.register(signal.SIGUSR1, lifeline)
    pulses = Region(arena, 0, (index + 1) * PULSE_SIZE)
    PULSE.cells = memoryview(pulses.buffer)[-PULSE_SIZE:].cast("q")

    host, channel = Host(), Channel(requests, replies)
    poller = select.poll()
    poller.register(requests, select.POLLIN)
    waiter = Waiter(poller.poll)

    def answer(number: int, message: bytearray) -> None:
        channel.post(number, host.serve(number, message))
        channel.write()

    with contextlib.closing(host), contextlib.suppress(BrokenPipeError):
        # A caller that died before the lifeline was armed shows as the end of the pipe.
        while (events := waiter.wait(None)) and not events[0][1] & select.POLLHUP:
            channel.read(answer)
