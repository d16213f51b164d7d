"""Tables that grow by a few rows at a time.

Adding to a column costs much the same for few rows as for many. So these logs let some steps' rows
wait, and add them together.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from vecexec._data.infos import Infos, concatenate
from vecexec._data.records import Records
from vecexec._data.table import Table
from vecexec._util.trees import Array

_PENDING = 1 << 15  # bytes that may wait
_OVERHEAD = 128  # bytes that an object around some data takes


class ArrayLog:
    """A column for each of `names`."""

    def __init__(self, names: Sequence[Any]) -> None:
        self._names = names
        self._table = Table()
        self._pending: list[Sequence[Array]] = []
        self._pending_size = 0

    def append(self, arrays: Sequence[Array]) -> None:
        """Nobody may change the arrays afterwards."""
        self._pending.append(arrays)
        for array in arrays:
            self._pending_size += array.nbytes + _OVERHEAD
        if self._pending_size > _PENDING:
            self.table()

    def table(self) -> Table:
        for _, group in itertools.groupby(self._pending, _kinds):
            columns = [c[0] if len(c) == 1 else np.concatenate(c) for c in zip(*group)]
            self._table.append(len(columns[0]), zip(self._names, columns))
        self._pending, self._pending_size = [], 0
        return self._table

    def size(self) -> int:
        return self._table.size_in_bytes() + self._pending_size

    def extend(self, other: ArrayLog) -> None:
        self.table().extend(other.table())


def _kinds(arrays: Sequence[Array]) -> list[tuple[Any, ...]]:
    return [(array.dtype, array.shape[1:]) for array in arrays]


class InfoLog:
    """The infos of many steps."""

    def __init__(self) -> None:
        self._table = Table()
        self._pending: list[Records] = []
        self._pending_size = 0

    def append(self, infos: Infos | None, size: int) -> None:
        if type(infos) is Records:
            if self._pending and self._pending[0].schema is not infos.schema:
                self.table()
            self._pending.append(infos)
            self._pending_size += len(infos.data) + 2 * _OVERHEAD
            if self._pending_size > _PENDING:
                self.table()
            return
        table = self.table() if self._pending else self._table
        if infos is None:
            table.size += size
        else:
            table.extend(infos.table())

    def table(self) -> Table:
        if self._pending:
            self._table.extend(concatenate(self._pending).table())
            self._pending, self._pending_size = [], 0
        return self._table

    def size(self) -> int:
        return self._table.size_in_bytes() + self._pending_size

    def extend(self, other: InfoLog) -> None:
        self.table().extend(other.table())
