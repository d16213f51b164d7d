"""What the engine remembers of its envs, so that a new shard can take a lost one's place."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from vecexec._engine.messages import Edit


class Journal:
    """Each row's task and attributes, pickled, in the order in which they were set."""

    def __init__(self) -> None:
        self._entries: dict[int, dict[str | None, bytes]] = {}  # the task is under None
        self.doubtful: set[int] = set()  # rows that may not hold their task, as setting one failed

    def record(self, rows: Iterable[int], name: str | None, values: Sequence[bytes]) -> None:
        for row, value in zip(rows, values):
            entries = self._entries.setdefault(row, {})
            entries.pop(name, None)
            entries[name] = value

    def recorded_task(self, row: int) -> bytes | None:
        return self._entries.get(row, {}).get(None)

    def task(self, row: int) -> bytes | None:
        """The task that an env is known to hold."""
        return None if row in self.doubtful else self.recorded_task(row)

    def replay(self, share: range) -> list[Edit]:
        """What to do to the new envs of a shard."""
        return [
            (row - share.start, name, value)
            for row in share
            for name, value in self._entries.get(row, {}).items()
        ]
