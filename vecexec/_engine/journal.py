"""Each env's task and attributes, so that a new shard can take a lost one's place."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from vecexec._engine.messages import Edit, Frozen
from vecexec._sync.sync import CallerState


class Entry(NamedTuple):
    """A task or an attribute, and all that is needed to set it once more in the same way."""

    value: Frozen
    seed: int | None
    state: CallerState | None


class Journal:
    """`doubtful` has the rows that may not hold their task, as setting one failed."""

    def __init__(self) -> None:
        self._entries: dict[int, dict[str | None, Entry]] = {}  # the task is under None
        self.doubtful: set[int] = set()

    def record(self, rows: list[int], name: str | None, entries: Iterable[Entry]) -> None:
        for row, entry in zip(rows, entries):
            of_row = self._entries.setdefault(row, {})
            of_row.pop(name, None)  # they are set again in the order in which they were set
            of_row[name] = entry
        if name is None:
            self.doubtful.difference_update(rows)

    def recorded_task(self, row: int) -> Entry | None:
        return self._entries.get(row, {}).get(None)

    def task(self, row: int) -> tuple[bytes, int | None] | None:
        """The pickle and the seed of the task that an env is known to hold."""
        entry = self.recorded_task(row)
        if entry is None or row in self.doubtful or not isinstance(entry.value, bytes):
            return None
        return entry.value, entry.seed

    def edits(self, share: range) -> Iterator[tuple[CallerState | None, list[Edit]]]:
        """What to do to the new envs of a shard, in groups that each have one state."""
        found = [
            (entry.state, (row - share.start, name, entry.value, entry.seed))
            for row in share
            for name, entry in self._entries.get(row, {}).items()
        ]
        found.sort(key=_serial)
        for _, group in itertools.groupby(found, _serial):
            states, edits = zip(*group)
            yield states[0], list(edits)


def _serial(pair: tuple[CallerState | None, Edit]) -> int:
    return -1 if pair[0] is None else pair[0].serial
