"""The infos of a batch of envs, and joining those of several shards or steps."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from vecexec._base.trees import Array
from vecexec._data.records import Records
from vecexec._data.table import Table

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
