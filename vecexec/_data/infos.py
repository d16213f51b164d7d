"""Collecting the infos that envs return, and joining those of several shards or steps."""

from __future__ import annotations

import functools
import itertools
import struct
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from vecexec._base import checks, trees
from vecexec._base.trees import IMMUTABLE, SCALARS, Array
from vecexec._data.layout import Unusable
from vecexec._data.records import MAX_RECORD, Records, form_of, is_plain_name
from vecexec._data.table import NODE, OBJECT, Key, Table

# The infos of some rows. Where no row has any, None takes their place.
Infos = Records | Table

# One row's: a record, a record followed by its objects, or a dict.
Packed = bytes | tuple[Any, ...] | dict[Any, Any]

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
        self._pack = struct.Struct(codes).pack
        self._flat = None if self.dicts or self.objects or self.arrays else (*self.names, *types)

    def pack(self, info: Any) -> Packed:
        """A record and its objects if the info has this form, or else a copy of it."""
        try:
            if type(info) is dict and (*info, *map(type, info.values())) == self._flat:
                return self._pack(*info.values())
            return self._pack_any(info) or copy_info(info)
        except struct.error:  # an int of over 64 bits
            return copy_info(info)

    def _pack_any(self, info: Any) -> Packed | None:
        if not isinstance(info, dict):
            return None
        names = [*info]
        values = [*info.values()]
        for i in self.dicts:
            if i >= len(values) or type(values[i]) is not dict:
                return None
            names.append(None)
            names += values[i]
            values += values[i].values()
        if names != self.names or [*map(type, values)] != self.types:
            return None
        for i, dtype, shape in self.arrays:
            array = values[i]
            if array.shape != shape or array.dtype != dtype:
                return None
            values[i] = array.tobytes()
        record = self._pack(*values)
        return (record, *map(values.__getitem__, self.objects)) if self.objects else record

    def records(self, packed: Collection[Any]) -> Records:
        if not self.objects:
            return Records(self.form, len(packed), b"".join(packed), [])
        objects = [*itertools.chain.from_iterable(packed)]
        width = 1 + len(self.objects)
        data = b"".join(objects[::width])
        del objects[::width]
        return Records(self.form, len(packed), data, objects)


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


class InfoPacker:
    """Packs the infos of one call to many envs, each before the next env can change it.

    Call `pack(info)` for each that is not empty, and then `finish` with what it returned. It packs
    those of the form that it has last seen for all rows, and copies the others.
    """

    def __init__(self) -> None:
        self._recipe: _Recipe | None = None
        self.pack: Callable[[Any], Packed] = copy_info

    def finish(self, packed: dict[int, Any], rows: Sequence[int]) -> Infos:
        """The infos of `rows`. `packed` has some of them, by row and in the same order."""
        kinds = {*map(type, packed.values())}
        if self._recipe is not None and dict not in kinds and len(packed) == len(rows):
            return self._recipe.records(packed.values())
        if kinds == {dict} and self._learn(next(iter(packed.values()))):
            return self.finish({row: self.pack(info) for row, info in packed.items()}, rows)
        regular = {row: each for row, each in packed.items() if type(each) is not dict}
        others = {row: each for row, each in packed.items() if type(each) is dict}
        pieces: list[tuple[list[int], Infos]] = []
        if regular and self._recipe is not None:
            pieces.append((list(regular), self._recipe.records(regular.values())))
        if others:
            pieces.append((list(others), Table.of_rows(list(others.values()))))
        if len(others) == len(rows):
            return pieces[0][1]
        return arrange(sorted(pieces, key=lambda piece: piece[0][0]), rows)

    def _learn(self, info: dict[Any, Any]) -> bool:
        """Return whether there is a new form to try."""
        recipe = _recipe_for(info)
        if recipe is None or recipe is self._recipe:
            return False
        self._recipe = recipe
        self.pack = recipe.pack
        return True


class DictPacker:
    """An `InfoPacker` for those who want one dict per env in the end, from `Table.rows`."""

    pack = staticmethod(copy_info)

    def finish(self, packed: dict[int, Any], rows: Sequence[int]) -> Infos:
        return Table.opaque([packed.get(row, {}) for row in rows])


def of_dicts(dicts: Sequence[Any]) -> Infos:
    packed = {row: dict(info) for row, info in enumerate(dicts) if info}
    return InfoPacker().finish(packed, range(len(dicts))) if packed else Table(len(dicts))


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
