"""What the engine remembers of its envs, so that a new shard can take a lost one's place."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from vecexec._engine.messages import Edit, Start
from vecexec._engine.upkeep import Briefing


class Setting(NamedTuple):
    """A task or an attribute, and all that is needed to set it once more in the same way."""

    value: bytes
    start: Start
    briefing: Briefing | None


class Journal:
    """Each row's task and attributes, in the order in which they were set.

    Attributes:
        doubtful: rows that may not hold their task, as setting one failed.
        outdated: rows whose task was set before the user changed something that envs read.
    """

    def __init__(self) -> None:
        self._entries: dict[int, dict[str | None, Setting]] = {}  # the task is under None
        self.doubtful: set[int] = set()
        self.outdated: set[int] = set()

    def record(self, row: int, name: str | None, setting: Setting) -> None:
        entries = self._entries.setdefault(row, {})
        entries.pop(name, None)
        entries[name] = setting

    def recorded_task(self, row: int) -> Setting | None:
        return self._entries.get(row, {}).get(None)

    def task(self, row: int) -> bytes | None:
        """The task that an env is known to hold."""
        setting = self.recorded_task(row)
        if setting is None or row in self.doubtful or row in self.outdated:
            return None
        return setting.value

    def replay(self, share: range) -> Iterator[tuple[Briefing | None, list[Edit]]]:
        """What to do to the new envs of a shard, in groups that each have one briefing."""
        found = [
            (setting.briefing, (row - share.start, name, setting.value, setting.start))
            for row in share
            for name, setting in self._entries.get(row, {}).items()
        ]
        found.sort(key=_serial)
        for _, group in itertools.groupby(found, _serial):
            briefings, edits = zip(*group)
            yield briefings[0], list(edits)


def _serial(pair: tuple[Briefing | None, Edit]) -> int:
    return -1 if pair[0] is None else pair[0].serial
