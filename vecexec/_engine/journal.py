"""Recording each env's task and attributes, so that they can be set again after a restart."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from vecexec._engine.messages import Edit, Frozen

Entry = tuple[Frozen, int | None]  # a task and its seed, or the value of an attribute


class Journal:
    """Holds what was set on each row. A row is `doubtful` if setting its task may have failed."""

    def __init__(self) -> None:
        self._entries: dict[int, dict[str | None, Entry]] = {}  # the task is under None
        self.doubtful: set[int] = set()

    def record(
        self, rows: list[int], name: str | None, entries: Iterable[Entry], failed: Collection[int]
    ) -> None:
        """Record an edit of `rows`. Those in `failed` keep their old entry, and stay doubtful."""
        for row, entry in zip(rows, entries):
            if row not in failed:
                of_row = self._entries.setdefault(row, {})
                of_row.pop(name, None)  # they are set again in the order in which they were set
                of_row[name] = entry
        if name is None:
            self.doubtful.difference_update(rows)
            self.doubtful.update(failed)

    def recorded_task(self, row: int) -> Entry | None:
        return self._entries.get(row, {}).get(None)

    def task(self, row: int) -> Entry | None:
        """Return the task that the row is known to hold, or None if unknown or not a pickle."""
        entry = self.recorded_task(row)
        return entry if entry and row not in self.doubtful and type(entry[0]) is bytes else None

    def edits(self, share: range) -> list[Edit]:
        """Return the edits that bring the new envs of a shard up to date."""
        rows = enumerate(self._entries.get(row, {}) for row in share)
        return [(row, name, *entry) for row, entries in rows for name, entry in entries.items()]
