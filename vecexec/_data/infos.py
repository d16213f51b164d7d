"""The infos of a batch of envs, and joining those of several shards or steps."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from vecexec._data.records import Records
from vecexec._data.table import Table
from vecexec._util.trees import Array

# The infos of some rows. Where no row has any, None takes their place.
Infos = Records | Table


def of_batch(batch: Mapping[Any, Any], size: int) -> Infos:
    """From a dict of arrays with `size` rows, with or without `_key` masks."""
    return (batch and Records.of_batch(batch, size)) or Table.of_batch(batch, size)


def as_table(infos: Infos | None, size: int) -> Table:
    return Table(size) if infos is None else infos.table()


def concatenate(pieces: Sequence[Infos]) -> Infos:
    """A copy of the pieces' rows, one after the other."""
    first = pieces[0]
    if type(first) is Records:
        size, chunks = 0, []
        for piece in pieces:
            if type(piece) is not Records or piece.form is not first.form:
                break
            size += piece.size
            chunks.append(piece.data)
        else:
            return Records(first.form, size, b"".join(chunks))
    table = Table()
    for piece in pieces:
        table.extend(piece.table())
    return table


def arrange(pieces: Sequence[tuple[Any, Infos]], rows: Sequence[int] | Array) -> Table:
    """The infos of `rows`, from `(rows, their infos)` pairs. A later piece overrides an earlier.

    A row that no piece has is empty.
    """
    table = Table()
    highest = max(int(np.max(some, initial=0)) for some in (rows, *(some for some, _ in pieces)))
    source = np.full(highest + 1, -1)
    for some, infos in pieces:
        source[some] = np.arange(table.size, table.size + infos.size)
        table.extend(infos.table())
    return table.take(source[rows])


def build_some(infos: Infos, present: Array) -> dict[Any, Any]:
    """A dict of arrays with all masks, in which the rows outside the mask `present` are empty."""
    if type(infos) is Records:
        return infos.build(True, present) if np.count_nonzero(present) else {}
    order = np.where(present, np.arange(infos.size), -1)
    return infos.table().take(order).build(all_masks=True)


def build_replaced(
    infos: Infos | None, size: int, rows: Array, others: Infos | None
) -> dict[Any, Any]:
    """A dict of arrays with all masks, in which `others` take the place of some `rows`."""
    kept = np.ones(size, bool)
    kept[rows] = False
    if others is None:
        return {} if infos is None else build_some(infos, kept)
    if type(others) is Records and (infos is None or type(infos) is Records):
        built = {} if infos is None else build_some(infos, kept)
        if _put_numbers(built, size, rows, others.build()):
            return built
    everyone = np.arange(size)
    return arrange([(everyone, as_table(infos, size)), (rows, others)], everyone).build(True)


def _put_numbers(built: dict[Any, Any], size: int, rows: Array, others: dict[Any, Any]) -> bool:
    """The usual case, in a tenth of a table's time. Return False if something needs widening."""
    for name, values in others.items():
        if type(values) is dict or values.dtype.hasobject:
            return False
        shape = (size, *values.shape[1:])
        if name not in built:
            built[name], built[f"_{name}"] = np.zeros(shape, values.dtype), np.zeros(size, bool)
        column = built[name]
        if type(column) is dict or column.dtype != values.dtype or column.shape != shape:
            return False
        column[rows] = values
        built[f"_{name}"][rows] = True
    return True
