"""The main program of a worker subprocess."""

from __future__ import annotations

import contextlib
import sys
import threading

from vecexec import _os
from vecexec._base import heartbeat
from vecexec._mirror import residence
from vecexec._workers import records
from vecexec._workers.host import Host


def main(requests: int, replies: int, lifeline: int, arena: int, index: int) -> None:
    _os.start_as_worker(requests, replies, lifeline, arena, index)
    beats = _os.Region(arena, 0, (index + 1) * heartbeat.SIZE)
    heartbeat.HEARTBEAT.cells = memoryview(beats.buffer)[-heartbeat.SIZE :].cast("q")

    channel = _os.Channel(requests, replies)
    sending = threading.RLock()  # an env's threads may log
    poller = _os.Poller()
    poller.watch_reader(requests)

    def answer(number: int, message: bytearray) -> None:
        reply = host.serve(number, message)
        with sending:
            channel.send(number, reply)

    def send_record(record: bytes) -> None:
        with sending:
            channel.send(records.NUMBER, record)

    host = Host(send_record)
    vars(sys.modules["__main__"])["__getattr__"] = residence.script_attribute

    with contextlib.closing(host), contextlib.suppress(BrokenPipeError):
        while True:
            if not poller.spin(channel.read):
                ((_, flags),) = poller.wait(None)
                # A caller that died before the lifeline was armed shows as a hang-up too.
                if flags & poller.HUNG_UP:
                    break
                channel.read()
            channel.parse(answer)
