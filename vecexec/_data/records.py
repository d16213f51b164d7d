"""Regular infos: rows with the same keys, whose values have the same types and shapes.

Nearly all infos are like that. They are kept as one string of bytes with a record per row, which
goes through shared memory as it is, and becomes arrays only at the end.
"""

from __future__ import annotations

import ast
import functools
import math
import operator
import threading
from collections.abc import Mapping
from typing import Any

import numpy as np

from vecexec._data.table import NODE, OBJECT, Key, Table
from vecexec._util import trees
from vecexec._util.trees import Array

MAX_RECORD = 4096  # bytes. Larger rows gain nothing from being packed.

# The kinds of a schema's keys are those of a table's, but with these two in the place of OBJECT.
TEXT, NONE = "text", "none"
TEXT_BYTES = 48  # of UTF-8, padded with zeros


class InfoSchema:
    """What a record holds: `keys`, where a dict comes before its entries.

    The `i`-th has the field `f{i}` of `dtype`, unless it is a dict or None. There is one
    schema per description, so compare them with `is`. Where that fails for two equal ones, only
    time is lost.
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
        # Of each key: its field, its kind, the path of its dict, and its name and its mask's there.
        self.entries = [
            (f"f{i}", kind, path[:-1], path[-1], f"_{path[-1]}")
            for i, (path, kind, _) in enumerate(self.keys)
        ]
        self.numbers = {  # the fields of those at the top, by name
            name: field
            for field, kind, where, name, _ in self.entries
            if not where and kind not in (NODE, NONE, TEXT)
        }

    def __reduce__(self) -> tuple[Any, ...]:
        return described, (self.description,)


@functools.lru_cache(256)
def described(description: bytes) -> InfoSchema:
    return InfoSchema(description)


@functools.lru_cache(256)
def schema_of(keys: tuple[Key, ...]) -> InfoSchema:
    """Not by pickle, whose bytes for equal keys can differ between processes."""
    return described(repr(keys).encode())


_form = operator.attrgetter("__class__", "dtype", "shape")


def is_plain_name(name: object) -> bool:
    """Names that start with an underscore might be masks, which is for a `Table` to sort out."""
    return type(name) is str and not name.startswith("_")


class Records:
    """`size` rows of one schema."""

    __slots__ = ("data", "schema", "size")

    def __init__(self, schema: InfoSchema, size: int, data: bytes | bytearray) -> None:
        self.schema = schema
        self.size = size
        self.data = data

    def __reduce__(self) -> tuple[Any, ...]:
        return Records, (self.schema, self.size, self.data)

    @staticmethod
    def of_batch(batch: Mapping[Any, Any], size: int) -> Records | None:
        """From a flat dict of numeric arrays with `size` rows. None for anything else."""
        try:
            schema = _schema_of_batch(size, *batch, *map(_form, batch.values()))
        except (AttributeError, TypeError):
            return None
        if schema is None:
            return None
        rows, columns = _scratch(schema, size, threading.get_ident())
        for column, array in zip(columns, batch.values()):
            column[...] = array
        return Records(schema, size, rows.tobytes())

    def get(self, name: str) -> Any:
        """A view of the numbers that the rows have under `name`, or None."""
        field = self.schema.numbers.get(name)
        return field and np.ndarray(self.size, self.schema.dtype, self.data)[field]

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
        """What `table().build(all_masks)` gives, if the rows outside the mask `present` are empty.

        That mask must have some row, and needs `all_masks`.
        """
        data: Any = self.data
        if present is None:
            present = _all_true(self.size)
        else:
            data = np.frombuffer(data, np.uint8).reshape(self.size, -1) * present[:, None]
        rows = np.ndarray(self.size, self.schema.dtype, data)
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
def _scratch(schema: InfoSchema, size: int, thread: int) -> tuple[Array, list[Array]]:
    """Bytes for so many records, and a view of each field, which is slow to make."""
    data = np.empty(size * schema.dtype.itemsize, np.uint8)
    return data, [data.view(schema.dtype)[entry[0]] for entry in schema.entries]


@functools.lru_cache(8)
def _all_true(size: int) -> Array:
    return np.ones(size, bool)


@functools.lru_cache(256)
def _schema_of_batch(size: int, *names_and_forms: Any) -> InfoSchema | None:
    count = len(names_and_forms) // 2
    keys = []
    for name, (kind, dtype, shape) in zip(names_and_forms[:count], names_and_forms[count:]):
        if not is_plain_name(name) or kind is not np.ndarray or dtype.kind not in "biufc":
            return None
        if shape[:1] != (size,) or 0 in shape or math.prod(shape[1:]) > MAX_RECORD:
            return None
        keys.append(((name,), dtype.str, shape[1:]))
    return schema_of(tuple(keys))
