"""Collecting the infos that envs return, and joining those of several shards or steps."""

from __future__ import annotations

import functools
import struct
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from vecexec._base import checks, trees
from vecexec._base.trees import IMMUTABLE, SCALARS, Array
from vecexec._data.layout import Unusable
from vecexec._data.records import MAX_RECORD, Records, form_of, is_plain_name
from vecexec._data.table import NODE, OBJECT, Key, Table

# The infos of some rows. Where no row has any, None takes their place.
Infos = Records | Table

_STRUCT_CODES = {"b1": "?", "f2": "e", "f4": "f", "f8": "d"}
_STRUCT_CODES |= dict(zip(("i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8"), "bhiqBHIQ"))
_MAX_FIELDS = 256


def copy_info(info: Any) -> dict[Any, Any]:
    """A copy that shares nothing with the env."""
    if type(info) is not dict and not isinstance(info, Mapping):
        raise Unusable(f"the info must be a dict, got {checks.shown(info)}")
    copied = {**info}
    try:
        for key, value in info.items():
            if type(value) not in IMMUTABLE:
                copied[key] = trees.snapshot(value)
    except Exception as error:
        raise Unusable(f"info[{key!r}] cannot be pickled ({error})") from error
    return copied


class _Recipe:
    """How to tell that an info has a certain form, and to pack it.

    An info's values are listed level by level: its own, then those of each dict among them.
    `names` lists the keys likewise, with None before those of each inner dict.
    """

    def __init__(self, keys: tuple[Key, ...], types: tuple[type, ...]) -> None:
        self.form = form_of(keys)
        self.types = list(types)
        self.names: list[str | None] = [path[0] for path, _, _ in keys if len(path) == 1]
        self.dicts: list[int] = []
        self.objects: list[int] = []
        self.arrays: list[tuple[int, np.dtype[Any], tuple[int, ...]]] = []
        codes = "="
        for i, (path, kind, shape) in enumerate(keys):
            if kind == NODE:
                self.dicts.append(i)
                self.names += [None, *(inner[-1] for inner, _, _ in keys if inner[:-1] == path)]
                codes += "?"  # which takes any value, and so spares us leaving this one out
            elif kind == OBJECT:
                self.objects.append(i)
                codes += "?"
            elif types[i] is np.ndarray:
                self.arrays.append((i, np.dtype(kind), shape))
                codes += f"{self.form.dtype[i].itemsize}s"
            else:
                codes += _STRUCT_CODES[kind[1:]]
        self.pack = struct.Struct(codes).pack


_recipe = functools.lru_cache(256)(_Recipe)


def _recipe_for(info: Any) -> _Recipe | None:
    """None if this is not the kind of info that records hold."""
    if not isinstance(info, dict):
        return None
    keys: list[Key] = []
    types: list[type] = []
    size = 0
    dicts: list[tuple[tuple[str, ...], dict[Any, Any]]] = [((), info)]
    for where, entries in dicts:  # which grows meanwhile
        for name, value in entries.items():
            path, kind = (*where, name), type(value)
            if not is_plain_name(name) or len(keys) == _MAX_FIELDS:
                return None
            if kind is dict:
                keys.append((path, NODE, ()))
                dicts.append((path, value))
            elif kind is np.ndarray and value.dtype.kind in "biufc" and value.size:
                keys.append((path, value.dtype.str, value.shape))
                size += value.nbytes
            elif kind in SCALARS and SCALARS[kind][1:] in _STRUCT_CODES:
                keys.append((path, SCALARS[kind], ()))
            elif value is None or kind is str or kind is bytes:
                keys.append((path, OBJECT, ()))
            else:
                return None
            types.append(kind)
    return _recipe(tuple(keys), tuple(types)) if size <= MAX_RECORD else None


class InfoCollector:
    """Takes the infos of one call to many envs, each before the next env can change it.

    The first info of a call sets the form. Those that have another are copied as dicts.
    """

    def __init__(self) -> None:
        self._recipe: _Recipe | None = None
        self.clear()

    def clear(self) -> None:
        self._rows: list[int] = []
        self._data = bytearray()
        self._objects: list[Any] = []
        self._others: dict[int, dict[Any, Any]] = {}

    def add(self, row: int, info: Any) -> None:
        """Rows must come in ascending order."""
        recipe = self._recipe
        if recipe is None or not isinstance(info, dict):
            return self._add_other(row, info)
        names = [*info]
        values = [*info.values()]
        for i in recipe.dicts:
            if i >= len(values) or type(values[i]) is not dict:
                return self._add_other(row, info)
            names.append(None)
            names += values[i]
            values += values[i].values()
        if names != recipe.names or [*map(type, values)] != recipe.types:
            return self._add_other(row, info)
        for i, dtype, shape in recipe.arrays:
            array = values[i]
            if array.shape != shape or array.dtype != dtype:
                return self._add_other(row, info)
            values[i] = array.tobytes()
        try:
            self._data += recipe.pack(*values)
        except struct.error:  # an int of over 64 bits
            return self._add_other(row, info)
        for i in recipe.objects:
            self._objects.append(values[i])
        self._rows.append(row)

    def _add_other(self, row: int, info: Any) -> None:
        if not self._rows and not self._others:
            before, self._recipe = self._recipe, _recipe_for(info)
            if self._recipe is not None and self._recipe is not before:
                return self.add(row, info)
        self._others[row] = copy_info(info)

    def finish(self, rows: Sequence[int]) -> Infos:
        """The infos of `rows`, which include all that were added. This clears the collector."""
        packed, others = self._rows, self._others
        pieces: list[tuple[Any, Infos]] = []
        if packed:
            assert self._recipe is not None
            records = Records(self._recipe.form, len(packed), self._data, self._objects)
            pieces.append((packed, records))
        if others:
            pieces.append((list(others), Table.of_rows(list(others.values()))))
        self.clear()
        return pieces[0][1] if pieces[0][1].size == len(rows) else arrange(pieces, rows)


class DictCollector:
    """An `InfoCollector` for those who want one dict per env in the end, from `Table.rows`."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self._infos: dict[int, dict[Any, Any]] = {}

    def add(self, row: int, info: Any) -> None:
        self._infos[row] = copy_info(info)

    def finish(self, rows: Sequence[int]) -> Infos:
        infos = self._infos
        self.clear()
        return Table.opaque([infos.get(row, {}) for row in rows])


def of_dicts(dicts: Sequence[Any]) -> Infos:
    collector = InfoCollector()
    for row, info in enumerate(dicts):
        if info:
            collector.add(row, info)
    return collector.finish(range(len(dicts))) if any(dicts) else Table(len(dicts))


def of_batch(batch: Mapping[Any, Any], size: int) -> Infos:
    """From a dict of arrays with `size` rows, with or without `_key` masks."""
    return (batch and Records.of_batch(batch, size)) or Table.of_batch(batch, size)


def as_table(infos: Infos | None, size: int) -> Table:
    return Table(size) if infos is None else infos.table()


def concatenate(pieces: Sequence[Infos]) -> Infos:
    """A copy of the pieces' rows, one after the other."""
    first = pieces[0]
    if type(first) is Records:
        size, chunks, objects = 0, [], []
        for piece in pieces:
            if type(piece) is not Records or piece.form is not first.form:
                break
            size += piece.size
            chunks.append(piece.data)
            objects += piece.objects
        else:
            return Records(first.form, size, b"".join(chunks), objects)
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


class InfoLog:
    """The infos of many steps. Records of one form become columns a good many at a time."""

    _PENDING = 1 << 15  # bytes

    def __init__(self) -> None:
        self._table = Table()
        self._pending: list[Records] = []
        self._pending_size = 0

    def append(self, infos: Infos | None, size: int) -> None:
        if type(infos) is Records:
            if self._pending and self._pending[0].form is not infos.form:
                self.table()
            self._pending.append(infos)
            self._pending_size += len(infos.data) + 256  # with what the objects around it take
            if self._pending_size > self._PENDING:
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
