"""The main program of a worker subprocess. `process.py` is the caller's side."""

from __future__ import annotations

import contextlib
import pickle
import threading

from vecexec import _os
from vecexec._util import heartbeat
from vecexec._util.heartbeat import CANCELLED, CLOSING, EVERYTHING, EXITING, HEARTBEAT
from vecexec._workers import logs
from vecexec._workers.server import WorkerServer


def note_for(place: int, heartbeats: _os.Region) -> str:
    """Encode the worker's place and the heartbeat memory as a command-line argument for `main`."""
    return pickle.dumps((place, heartbeats)).hex()


def cells_at(place: int, heartbeats: _os.Region) -> memoryview:
    """Return the heartbeat cells of the worker at `place`."""
    start = place * heartbeat.SIZE
    return memoryview(heartbeats.buffer)[start : start + heartbeat.SIZE].cast("q")


def main(inherited: list[int], note: str) -> None:
    """Answer requests until the caller closes the channel, and then close the hosted objects."""
    place, heartbeats = pickle.loads(bytes.fromhex(note))
    cells = heartbeat.Heartbeat.cells = cells_at(place, heartbeats)
    channel = _os.Channel(*_os.start_as_worker(inherited, place))
    sending = threading.RLock()  # an env's own threads may send log records at any time
    poller = _os.Poller()
    poller.watch_reader(channel.reader)

    def answer(number: int, message: bytearray) -> None:
        if cells[CANCELLED] != EVERYTHING:
            reply = server.serve(number, message)
            with sending:
                channel.send(number, reply)

    def send_record(record: bytes) -> None:
        with sending:
            channel.send(logs.NUMBER, record)

    server = WorkerServer(send_record)

    # The lifeline (see `_os.Process`) kills this worker when the caller dies. If the caller died
    # before the lifeline was set up, the channel ends instead, and so does this loop.
    with contextlib.closing(server), contextlib.suppress(ConnectionError):
        while not channel.ended:
            if not poller.spin(channel.read):
                poller.wait(None)
                channel.read()
            channel.parse(answer)
    cells[CLOSING] = EXITING
    HEARTBEAT.beat()
