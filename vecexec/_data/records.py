"""Regular infos: rows with the same keys, whose values have the same types and shapes.

Nearly all infos are like that. They are kept as one string of bytes with a record per row, which
goes through shared memory as it is, and becomes arrays only at the end.
"""

from __future__ import annotations

import ast
import functools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from vecexec._data.table import NODE, OBJECT, Key, Table
from vecexec._util import trees
from vecexec._util.trees import Array

MAX_RECORD = 4096  # bytes. Larger rows gain nothing from being packed.

# A schema's keys have the same kinds as a table's, except that these two replace OBJECT.
TEXT, NONE = "text", "none"
TEXT_BYTES = 48  # a text takes this many bytes of UTF-8, padded with zeros

_TRUE = np.array(True)  # writing this into an array is faster than writing True


class InfoSchema:
    """The layout of a record. `keys` lists what it holds, with each dict before its entries.

    Key `i` is stored in the field `f{i}` of `dtype`, unless it is a dict or None. Schemas are
    cached by their description, so compare them with `is`. If that fails for two equal schemas, the
    result is only slower, not wrong.
    """

    def __init__(self, description: bytes) -> None:
        self.description = description
        self.keys: tuple[Key, ...] = ast.literal_eval(description.decode())
        fields = [
            (f"f{i}", f"S{TEXT_BYTES}" if kind == TEXT else kind, shape)
            for i, (_, kind, shape) in enumerate(self.keys)
            if kind not in (NODE, NONE)
        ]
        self.dtype = np.dtype(fields or [("unused", "u1", ())])
        # A record as raw bytes, which NumPy moves in one piece.
        self.item = np.dtype((np.void, self.dtype.itemsize))
        # For each key: its field, its kind, the path of its dict, its name, and its mask's name.
        self.entries = [
            (f"f{i}", kind, path[:-1], path[-1], f"_{path[-1]}")
            for i, (path, kind, _) in enumerate(self.keys)
        ]
        self.numbers = {  # the fields of the top-level numeric keys, by name
            name: field
            for field, kind, where, name, _ in self.entries
            if not where and kind not in (NODE, NONE, TEXT)
        }
        self.names = {path[0] for path, _, _ in self.keys}  # all top-level names
        # If there are only top-level numbers, `flat` has each one's field, name and mask name.
        is_flat = len(self.numbers) == len(self.entries)
        self.flat = [(field, *names) for field, _, _, *names in self.entries] if is_flat else None

    def __reduce__(self) -> tuple[Any, ...]:
        return described, (self.description,)


@functools.lru_cache(256)
def described(description: bytes) -> InfoSchema:
    return InfoSchema(description)


@functools.lru_cache(256)
def schema_of(keys: tuple[Key, ...]) -> InfoSchema:
    """Return the schema of `keys`. It uses `repr`, as pickles can differ between processes."""
    return described(repr(keys).encode())


def is_plain_name(name: object) -> bool:
    """Return whether a record can have this key. `_name` may be a mask, which needs a `Table`."""
    return type(name) is str and not name.startswith("_")


class Records:
    """The infos of `size` rows that all have one schema."""

    __slots__ = ("data", "schema", "size")

    def __init__(self, schema: InfoSchema, size: int, data: bytes | bytearray) -> None:
        self.schema = schema
        self.size = size
        self.data = data

    def __reduce__(self) -> tuple[Any, ...]:
        return Records, (self.schema, self.size, self.data)

    def put_into(self, built: dict[Any, Any], size: int, positions: Array) -> bool:
        """Write these rows to `positions` in `built`, a dict of arrays with all masks.

        Return False if the infos are not flat numbers, or an array would need widening. Otherwise,
        as is usual, this takes a tenth of the time that a `Table` would.
        """
        if self.schema.flat is None:
            return False
        rows = np.frombuffer(self.data, self.schema.dtype)
        for field, name, mask_name in self.schema.flat:
            values, column = rows[field], built.get(name)
            if column is None:
                column = built[name] = np.zeros((size, *values.shape[1:]), values.dtype)
                built[mask_name] = np.zeros(size, bool)
            if type(column) is dict or column.dtype != values.dtype:
                return False
            if column.ndim == values.ndim == 1:
                column.put(positions, values)
            elif column.shape[1:] == values.shape[1:]:
                column[positions] = values
            else:
                return False
            built[mask_name].put(positions, _TRUE)
        return True

    def get(self, name: str) -> Any:
        """Return what `build` would have under `name`, or None. Numbers are returned as a view."""
        if field := self.schema.numbers.get(name):
            return np.ndarray(self.size, self.schema.dtype, self.data)[field]
        return self.build()[name] if name in self.schema.names else None

    def table(self) -> Table:
        table = Table(self.size)
        rows = np.ndarray(self.size, self.schema.dtype, self.data)
        for (path, kind, shape), (field, *_) in zip(self.schema.keys, self.schema.entries):
            present = bytearray(b"\1" * self.size)
            if kind == NODE:
                table.columns[path, NODE, ()] = present, bytearray()
            elif kind == TEXT:
                texts = list(map(bytes.decode, rows[field].tolist()))
                table.columns[path, OBJECT, ()] = present, texts
            elif kind == NONE:
                table.columns[path, OBJECT, ()] = present, [None] * self.size
            else:
                table.columns[path, kind, shape] = present, bytearray(rows[field].tobytes())
        return table

    def build(self, all_masks: bool = False, present: Array | None = None) -> dict[Any, Any]:
        """Return the same dict of arrays as `table().build(all_masks)`, but faster.

        Rows outside the mask `present` are left empty. That mask must select at least one row, and
        needs `all_masks`.
        """
        schema, size, data = self.schema, self.size, self.data
        if present is None:
            present = all_true(size)
        else:
            data = bytearray(len(data))
            some = present.nonzero()[0]
            kept = np.frombuffer(self.data, schema.item).take(some)
            np.frombuffer(data, schema.item).put(some, kept)
        rows = np.frombuffer(data, schema.dtype)
        if all_masks and schema.flat:  # a shortcut for the usual infos, in two thirds of the time
            built = {}
            for field, name, mask_name in schema.flat:
                built[name], built[mask_name] = rows[field].copy(), present.copy()
            return built
        dicts: dict[Any, dict[Any, Any]] = {(): {}}
        for field, kind, where, name, mask_name in self.schema.entries:
            parent = dicts[where]
            if kind == NODE:
                parent[name] = dicts[(*where, name)] = {}
            elif kind == TEXT:
                parent[name] = trees.objects(map(bytes.decode, rows[field].tolist()), self.size)
                if data is not self.data:
                    parent[name][~present] = None
            elif kind == NONE:
                parent[name] = np.empty(self.size, object)
            else:
                parent[name] = rows[field].copy()
            if all_masks:
                parent[mask_name] = present.copy()
        return dicts[()]


@functools.lru_cache(8)
def all_true(size: int) -> Array:
    """Return a cached array of true values, which must not be changed."""
    return np.ones(size, bool)


class BatchPacker:
    """Packs the infos of a batched env. It is fastest when they have the form of the last ones.

    It also packs a policy's extras, with `by_row` as for `Table.of_batch`.
    """

    def __init__(self, by_row: bool = False) -> None:
        self._by_row = by_row
        self._names: list[Any] = []
        self._schema = schema_of(())
        self._columns: list[tuple[str, Any, tuple[int, ...]]] = []  # field, dtype, shape of a row

    def pack(self, batch: Mapping[Any, Any], size: int) -> Records | Table:
        """Pack a dict of arrays with `size` rows, with or without `_key` masks."""
        if [*batch] == self._names:
            schema, flat = self._schema, (size,)
            data = bytearray(size * schema.item.itemsize)
            rows = np.frombuffer(data, schema.dtype)
            for (field, dtype, shape), array in zip(self._columns, batch.values()):
                if type(array) is not np.ndarray or array.dtype != dtype:
                    break
                if array.shape != (flat + shape if shape else flat):
                    break
                rows[field] = array
            else:
                return Records(schema, size, data)
        if self._learn(batch, size):
            return self.pack(batch, size)
        return Table.of_batch(batch, size, self._by_row)

    def _learn(self, batch: Mapping[Any, Any], size: int) -> bool:
        """Switch to the batch's schema. Return False unless it is a flat dict of number arrays."""
        for name, array in batch.items():
            if not is_plain_name(name) or type(array) is not np.ndarray:
                return False
            if array.dtype.kind not in "biufc" or array.shape[:1] != (size,):
                return False
            if not array.size or math.prod(array.shape[1:]) > MAX_RECORD:
                return False
        keys = tuple(((name,), each.dtype.str, each.shape[1:]) for name, each in batch.items())
        self._names, self._schema = [], schema_of(keys)
        self._columns = [(f"f{i}", np.dtype(key[1]), key[2]) for i, key in enumerate(keys)]
        self._names = [*batch]
        return True
