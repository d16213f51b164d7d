"""The infos of a batch of envs: taking them from single envs, and joining those of shards."""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from vecexec._data.flat_space import Unusable
from vecexec._data.records import (
    MAX_RECORD,
    NONE,
    TEXT,
    TEXT_BYTES,
    InfoSchema,
    Records,
    all_true,
    is_plain_name,
    schema_of,
)
from vecexec._data.table import NODE, Key, Table
from vecexec._util import checks, trees
from vecexec._util.codegen import FunctionWriter
from vecexec._util.trees import IMMUTABLE, SCALARS, Array

# The infos of some rows. If no row has any, None is used instead.
Infos = Records | Table


def as_table(infos: Infos | None, size: int) -> Table:
    return Table(size) if infos is None else infos.table()


def concatenate(pieces: Sequence[Infos]) -> Infos:
    """Return a copy of the pieces' rows, one after the other."""
    first = pieces[0]
    if type(first) is Records:
        size, chunks = 0, []
        for piece in pieces:
            if type(piece) is not Records or piece.schema is not first.schema:
                break
            size += piece.size
            chunks.append(piece.data)
        else:
            return Records(first.schema, size, b"".join(chunks))
    table = Table()
    for piece in pieces:
        table.extend(piece.table())
    return table


def arrange(pieces: Sequence[tuple[Any, Infos]], rows: Sequence[int] | Array) -> Table:
    """Return the infos of `rows`, given pairs of (some rows, their infos).

    A later piece overrides an earlier one. A row that no piece has is empty.
    """
    table = Table()
    highest = max(int(np.max(some, initial=0)) for some in (rows, *(some for some, _ in pieces)))
    source = np.full(highest + 1, -1)
    for some, infos in pieces:
        source[some] = np.arange(table.size, table.size + infos.size)
        table.extend(infos.table())
    return table.take(source[rows])


def build_some(infos: Infos, present: Array) -> dict[Any, Any]:
    """Return a dict of arrays with all masks. Rows outside the mask `present` are left empty."""
    if type(infos) is Records:
        return infos.build(True, present) if 1 in present.tobytes() else {}
    order = np.where(present, np.arange(infos.size), -1)
    return infos.table().take(order).build(all_masks=True)


def build_replaced(
    infos: Infos | None, size: int, rows: Array, others: Infos | None
) -> dict[Any, Any]:
    """Return a dict of arrays with all masks, in which `others` replace the infos of `rows`."""
    kept = all_true(size).copy()
    kept.put(rows, False)
    if others is None:
        return {} if infos is None else build_some(infos, kept)
    if type(others) is Records and (infos is None or type(infos) is Records):
        built = {} if infos is None else build_some(infos, kept)
        if others.put_into(built, size, rows):
            return built
    everyone = np.arange(size)
    return arrange([(everyone, as_table(infos, size)), (rows, others)], everyone).build(True)


# A function that turns an info into a record if it has a certain schema, and else copies it.
Pack = Callable[[Any], bytes | dict[Any, Any]]

_STRUCT_CODES = {"b1": "?", "f2": "e", "f4": "f", "f8": "d"}
_STRUCT_CODES |= dict(zip(("i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8"), "bhiqBHIQ"))
_MAX_KEYS = 256
_MOST_MIXED, _FEW_ROWS, _PAUSE = 8, 32, 256
_MAX_SCHEMAS = 32  # per packer. An env with more than this has no regular infos.


def copy_info(info: Any) -> dict[Any, Any]:
    """Return a copy that shares nothing with the env."""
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


def _signature(info: dict[Any, Any]) -> tuple[tuple[Key, type], ...] | None:
    """Return the key and the type of each value, or None if a record cannot hold this info."""
    found: list[tuple[Key, type]] = []
    size = 0
    dicts: list[tuple[tuple[str, ...], dict[Any, Any]]] = [((), info)]
    for where, entries in dicts:  # nested dicts are appended as we go
        for name, value in entries.items():
            path, kind = (*where, name), type(value)
            if not is_plain_name(name) or len(found) == _MAX_KEYS:
                return None
            if kind is dict:
                found.append(((path, NODE, ()), kind))
                dicts.append((path, value))
            elif kind is np.ndarray and value.dtype.kind in "biufc" and value.size:
                found.append(((path, value.dtype.str, value.shape), kind))
                size += value.nbytes
            elif kind in SCALARS and SCALARS[kind][1:] in _STRUCT_CODES:
                found.append(((path, SCALARS[kind], ()), kind))
            elif kind is str or value is None:
                found.append(((path, NONE if value is None else TEXT, ()), kind))
            else:
                return None
    return tuple(found) if size <= MAX_RECORD else None


@functools.lru_cache(256)
def _packing(signature: tuple[tuple[Key, type], ...]) -> tuple[InfoSchema, Pack]:
    """Return a schema, and a generated function that packs infos of this signature.

    For `{"x": 1.5, "at": np.zeros(2)}`, its code is:

    def pack(info):
        if type(info) is not dict or (*info,) != ("x", "at"): return copy_info(info)
        v0, v1, = info.values()
        if type(v0) is not float: return copy_info(info)
        if type(v1) is not ndarray: return copy_info(info)
        if v1.shape != (2,) or v1.dtype != float64: return copy_info(info)
        return Struct("=d16s").pack(v0, v1.tobytes())
    """
    keys = tuple(key for key, _ in signature)
    schema = schema_of(keys)
    code = FunctionWriter("pack", "info")
    give_up = f"return {code.value(copy_info)}(info)"

    def open_dict(variable: str, path: tuple[str, ...]) -> None:
        inner = {f"v{i}": key[0][-1] for i, key in enumerate(keys) if key[0][:-1] == path}
        names = code.value(tuple(inner.values()))
        code.line(f"if type({variable}) is not dict or (*{variable},) != {names}: {give_up}")
        if inner:
            code.line(f"{', '.join(inner)}, = {variable}.values()")

    open_dict("info", ())
    codes, fields = "=", []
    for i, ((path, kind, shape), value_type) in enumerate(signature):
        v = f"v{i}"
        if kind == NODE:
            open_dict(v, path)
            continue
        code.line(f"if type({v}) is not {code.value(value_type)}: {give_up}")
        if kind == TEXT:  # zeros pad it and UTF-8 encodes it, so it must be printable
            code.line(f"if not {v}.isprintable() or len({v} := {v}.encode()) > {TEXT_BYTES}:")
            code.line(f"    {give_up}")
            codes += f"{TEXT_BYTES}s"
            fields.append(v)
        elif value_type is np.ndarray:
            dtype = code.value(np.dtype(kind))
            code.line(f"if {v}.shape != {code.value(shape)} or {v}.dtype != {dtype}: {give_up}")
            codes += f"{schema.dtype[f'f{i}'].itemsize}s"
            fields.append(f"{v}.tobytes()")
        elif kind != NONE:
            if value_type is int:
                code.line(f"if not {-(2**63)} <= {v} < {2**63}: {give_up}")
            codes += _STRUCT_CODES[kind[1:]]
            fields.append(v)
    codes += "" if fields else "x"
    code.line(f"return {code.value(struct.Struct(codes).pack)}({', '.join(fields)})")
    return schema, code.finish()


class InfoPacker:
    """Packs the infos of single envs. Call `pack` for each non-empty info, and then `finish`.

    Infos of the current schema become records, and the others are copied as dicts. When no info of
    a batch fits, the first one sets a new schema. For a few rows, joining the two kinds takes three
    times as long as copying all. So if that keeps happening, as with envs of different classes,
    packing pauses for a while.
    """

    def __init__(self) -> None:
        self.pack: Pack = copy_info
        self._schema: InfoSchema | None = None
        self._signatures: set[Any] = set()
        self._mixed = 0  # batches that had both kinds, since the last that was all packed
        self._pause = 0  # batches until it tries to pack again

    def finish(self, packed: dict[int, Any], rows: Sequence[int]) -> Infos:
        """Return the infos of `rows`. `packed` has the non-empty ones, by row and in order."""
        if self._pause and len(packed) == len(rows):
            self._pause -= 1
            return Table.of_rows(list(packed.values()))
        self._pause = 0
        if self._schema is not None and len(packed) == len(rows):
            try:
                records = Records(self._schema, len(rows), b"".join(packed.values()))
                self._mixed = 0
                return records
            except TypeError:  # some are dicts
                pass
        others = {row: each for row, each in packed.items() if type(each) is dict}
        if len(others) == len(packed) and self._learn(next(iter(others.values()))):
            return self.finish({row: self.pack(info) for row, info in others.items()}, rows)
        if len(others) == len(rows):
            return Table.of_rows(list(others.values()))
        regular = {row: each for row, each in packed.items() if row not in others}
        pieces: list[tuple[list[int], Infos]] = []
        if regular and self._schema is not None:
            records = Records(self._schema, len(regular), b"".join(regular.values()))
            pieces.append((list(regular), records))
        if others:
            pieces.append((list(others), Table.of_rows(list(others.values()))))
        self._mixed += 1
        if self._mixed >= _MOST_MIXED and len(rows) <= _FEW_ROWS:
            self.pack, self._pause = copy_info, _PAUSE
        return arrange(sorted(pieces, key=lambda piece: piece[0][0]), rows)

    def _learn(self, info: dict[Any, Any]) -> bool:
        """Switch to the schema of `info`, and return whether there is a new one to try."""
        signature = _signature(info) if len(self._signatures) < _MAX_SCHEMAS else None
        if signature is None:
            return False
        self._signatures.add(signature)
        before = self.pack
        self._schema, self.pack = _packing(signature)
        return self.pack is not before


class DictPacker:
    """Replaces an `InfoPacker` when the user will get one dict per env, from `Table.rows`."""

    pack = staticmethod(copy_info)

    def finish(self, packed: dict[int, Any], rows: Sequence[int]) -> Infos:
        return Table.opaque([packed.get(row, {}) for row in rows])
