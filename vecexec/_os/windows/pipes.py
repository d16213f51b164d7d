"""The low-level parts of `Channel` and `Poller` on Windows.

A channel's ends are loopback sockets here, because Windows cannot wait for several pipes at once.
"""

from __future__ import annotations

import functools
import itertools
import select
import socket
import time
from collections.abc import Callable, Iterator

End = socket.socket
ATOMIC = 0  # any write may be split
READABLE, WRITABLE = 1, 2

give_way = functools.partial(time.sleep, 0)


def chunks(end: End, size: int) -> Iterator[bytes]:
    return map(end.recv, itertools.repeat(size))


def writer(end: End) -> Callable[[bytes | memoryview], int | None]:
    return end.send


def is_closed(end: End) -> bool:
    return end.fileno() < 0


class Poll:
    """A substitute for `select.poll`, which Windows lacks."""

    def __init__(self) -> None:
        self._watched: dict[int, int] = {}

    def register(self, descriptor: int, event: int) -> None:
        self._watched[descriptor] = event

    def unregister(self, descriptor: int) -> None:
        del self._watched[descriptor]

    def poll(self, milliseconds: float | None) -> list[tuple[int, int]]:
        seconds = None if milliseconds is None else milliseconds / 1000
        if not self._watched:
            time.sleep(seconds or 0)
            return []
        readers = [each for each, event in self._watched.items() if event == READABLE]
        writers = [each for each, event in self._watched.items() if event == WRITABLE]
        readers, writers, _ = select.select(readers, writers, [], seconds)
        return [(each, READABLE) for each in readers] + [(each, WRITABLE) for each in writers]
