"""Arrays and infos that grow by a few rows at a time."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from vecexec._data.infos import Infos
from vecexec._data.records import InfoSchema, Records
from vecexec._data.table import Table
from vecexec._util.trees import Array

# Up to this many bytes wait, since adding few rows to a table costs as much as adding many.
_PENDING = 1 << 18
_OVERHEAD = 128  # bytes that an array takes besides its data

_copy, _size_of = np.ndarray.copy, operator.attrgetter("nbytes")


def _kind(array: Array) -> tuple[Any, ...]:
    return array.dtype, array.shape[1:]


class ArrayLog:
    """A growing log of `width` arrays, which have equally many rows. It copies what it gets.

    The latest rows wait in a list, and are added to a `Table` together. If their dtypes differ, the
    table widens them at the end.
    """

    def __init__(self, width: int) -> None:
        self._width = width
        self._table = Table()
        self._waiting: list[Sequence[Array]] = []
        self._bytes = 0

    def __getstate__(self) -> dict[str, Any]:
        """Flush first, as many small arrays would take several times their size to unpickle."""
        self._flush()
        return vars(self)

    def append(self, arrays: Sequence[Array]) -> None:
        self._bytes += sum(map(_size_of, arrays)) + _OVERHEAD * self._width
        if self._bytes > _PENDING:
            self._waiting.append(arrays)
            self._flush()
        else:
            self._waiting.append(list(map(_copy, arrays)))

    def _flush(self) -> Table:
        for _, group in itertools.groupby(self._waiting, lambda each: list(map(_kind, each))):
            for name, pieces in enumerate(zip(*group)):
                array = np.concatenate(pieces) if len(pieces) > 1 else pieces[0]
                self._table.grow_by((name,), np.ascontiguousarray(array))
            self._table.size += len(array)
        self._waiting, self._bytes = [], 0
        return self._table

    def size(self) -> int:
        """Return the approximate size in bytes."""
        return self._table.size_in_bytes() + self._bytes

    def extend(self, other: ArrayLog) -> None:
        """Move the rows of `other` to the end of this log."""
        self._table, other._table = _joined(self._flush(), other._flush()), Table()

    def column(self, number: int) -> Array:
        """Return a view of one array so far. Drop it before the next `append`."""
        found: Array = self._flush().get(number)
        return found

    def take(self, order: Array) -> list[Array]:
        """Return the rows `order` of each array. The log is unusable afterwards."""
        built = self._flush().take(order, consume=True).build()
        return [built[name] for name in range(self._width)]


def _joined(first: Table, second: Table) -> Table:
    if not second.size:
        return first
    return first.extend(second) if first.size else second


class InfoLog:
    """A growing log of the infos of many steps."""

    def __init__(self) -> None:
        self._table = Table()
        self._schema: InfoSchema | None = None  # the schema of the records that wait in `_data`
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
        """Return the approximate size in bytes."""
        return self._table.size_in_bytes() + len(self._data)

    def extend(self, other: InfoLog) -> None:
        """Move the rows of `other` to the end of this log."""
        self._table, other._table = _joined(self._flush(), other._flush()), Table()

    def take(self, order: Array | None) -> dict[Any, Any]:
        """Return the rows `order` (None means all) as a dict of arrays, and use up the log."""
        if order is None and self._data and not self._table.size:
            return self._waiting().build()
        table = self._flush()
        if not table.columns:
            return {}
        return (table if order is None else table.take(order, consume=True)).build()
