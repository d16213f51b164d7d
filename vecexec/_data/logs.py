"""Arrays and infos that grow by a few rows at a time."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from vecexec._data.infos import Infos
from vecexec._data.records import InfoSchema, Records
from vecexec._data.table import OBJECT, Table
from vecexec._util import trees
from vecexec._util.trees import Array

_PENDING = 1 << 16  # bytes of records that may wait, as adding to a table costs the same for few


class ArrayLog:
    """Copies of `width` arrays, which have equally many rows.

    Rows go straight into a string of bytes for each array, for as long as they are of one kind. A
    `Table` holds the earlier kinds, and widens them in the end.
    """

    def __init__(self, width: int) -> None:
        self._width = width
        self._table = Table()
        self._kinds: list[tuple[np.dtype[Any], tuple[int, ...]]] = []
        self._data: list[Any] = []
        self._rows = 0

    def append(self, arrays: Sequence[Array]) -> None:
        kinds = [(array.dtype, array.shape[1:]) for array in arrays]
        if kinds != self._kinds:
            self._flush()
            self._kinds = kinds
            self._data = [[] if dtype.hasobject else bytearray() for dtype, _ in kinds]
        for data, array in zip(self._data, arrays):
            if type(data) is list:
                data += map(trees.snapshot, array.tolist())
            else:
                data += array.data if array.flags.c_contiguous else array.tobytes()
        self._rows += len(arrays[0])

    def _latest(self) -> Table:
        latest = Table(self._rows)
        for name, ((dtype, shape), data) in enumerate(zip(self._kinds, self._data)):
            key = ((name,), OBJECT, ()) if dtype.hasobject else ((name,), dtype.str, shape)
            latest.columns[key] = bytearray(b"\1") * self._rows, data
        return latest

    def _flush(self) -> Table:
        self._table = _joined(self._table, self._latest())
        self._kinds, self._data, self._rows = [], [], 0
        return self._table

    def size(self) -> int:
        """In bytes, roughly."""
        return self._table.size_in_bytes() + self._latest().size_in_bytes()

    def extend(self, other: ArrayLog) -> None:
        """This uses the `other` up."""
        self._table, other._table = _joined(self._flush(), other._flush()), Table()

    def column(self, number: int) -> Array:
        """A view of one array so far, which must be dropped before the next `append`."""
        found: Array = self._flush().get(number)
        return found

    def take(self, order: Array) -> list[Array]:
        """These rows of each array. This uses the log up."""
        built = self._flush().take(order, consume=True).build()
        return [built[name] for name in range(self._width)]


def _joined(first: Table, second: Table) -> Table:
    if not second.size:
        return first
    return first.extend(second) if first.size else second


class InfoLog:
    """The infos of many steps."""

    def __init__(self) -> None:
        self._table = Table()
        self._schema: InfoSchema | None = None  # of the records that wait
        self._data = bytearray()

    def append(self, infos: Infos | None, size: int) -> None:
        if type(infos) is Records:
            if infos.schema is not self._schema or len(self._data) > _PENDING:
                self._flush()
                self._schema = infos.schema
            self._data += infos.data
        elif infos is None:
            (self._flush() if self._data else self._table).size += size
        else:
            self._flush().extend(infos.table())

    def _waiting(self) -> Records:
        assert self._schema is not None
        return Records(self._schema, len(self._data) // self._schema.dtype.itemsize, self._data)

    def _flush(self) -> Table:
        if self._data:
            self._table, self._data = _joined(self._table, self._waiting().table()), bytearray()
        return self._table

    def size(self) -> int:
        """In bytes, roughly."""
        return self._table.size_in_bytes() + len(self._data)

    def extend(self, other: InfoLog) -> None:
        """This uses the `other` up."""
        self._table, other._table = _joined(self._flush(), other._flush()), Table()

    def take(self, order: Array | None) -> dict[Any, Any]:
        """A dict of arrays with these rows, or all for None. This uses the log up."""
        if order is None and self._data and not self._table.size:
            return self._waiting().build()
        table = self._flush()
        if not table.columns:
            return {}
        return (table if order is None else table.take(order, consume=True)).build()
