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

from vecexec._base import trees
from vecexec._data.table import NODE, OBJECT, Key, Table

MAX_RECORD = 4096  # bytes. Larger rows gain nothing from being packed.


class Form:
    """What a record holds: a field for each of `keys`, where a dict comes before its entries.

    Dicts and objects have a field of one unused byte. There is one `Form` per description, so
    compare them with `is`. Where that fails for two equal ones, only time is lost.
    """

    def __init__(self, description: bytes) -> None:
        self.description = description
        self.keys: tuple[Key, ...] = ast.literal_eval(description.decode())
        self.objects = sum(kind == OBJECT for _, kind, _ in self.keys)
        fields = [
            (f"f{i}", "?" if kind in (NODE, OBJECT) else kind, shape)
            for i, (_, kind, shape) in enumerate(self.keys)
        ]
        self.dtype = np.dtype(fields)
        # Per key: its field, its kind, the path of its dict, and its name and its mask's in there.
        self.entries = [
            (field, kind, path[:-1], path[-1], f"_{path[-1]}")
            for (field, _, _), (path, kind, _) in zip(fields, self.keys)
        ]

    def __reduce__(self) -> tuple[Any, ...]:
        return described, (self.description,)


@functools.lru_cache(256)
def described(description: bytes) -> Form:
    return Form(description)


@functools.lru_cache(256)
def form_of(keys: tuple[Key, ...]) -> Form:
    """Not by pickle, whose bytes for equal keys can differ between processes."""
    return described(repr(keys).encode())


def is_plain_name(name: object) -> bool:
    """Names that start with an underscore might be masks, which is for a `Table` to sort out."""
    return type(name) is str and not name.startswith("_")


class Records:
    """`size` rows of one form. `objects` has the values that are not numbers, row after row."""

    __slots__ = ("data", "form", "objects", "size")

    def __init__(self, form: Form, size: int, data: Any, objects: list[Any]) -> None:
        self.form = form
        self.size = size
        self.data = data
        self.objects = objects

    def __reduce__(self) -> tuple[Any, ...]:
        return Records, (self.form, self.size, self.data, self.objects)

    @staticmethod
    def of_batch(batch: Mapping[Any, Any], size: int) -> Records | None:
        """From a flat dict of numeric arrays with `size` rows. None for anything else."""
        signature = []
        for name, array in batch.items():
            if type(array) is not np.ndarray:
                return None
            signature.append((name, array.dtype, array.shape))
        form = _form_of_batch(size, *signature)
        if form is None:
            return None
        data = bytearray(size * form.dtype.itemsize)
        rows = np.ndarray(size, form.dtype, data)
        for entry, array in zip(form.entries, batch.values()):
            rows[entry[0]] = array
        return Records(form, size, data, [])

    def _columns(self) -> list[Any]:
        """For each key an array, a list of objects, or for a dict None."""
        form = self.form
        rows = np.ndarray(self.size, form.dtype, self.data)
        columns: list[Any] = []
        objects_seen = 0
        for field, kind, _, _, _ in form.entries:
            if kind == NODE:
                columns.append(None)
            elif kind == OBJECT:
                columns.append(self.objects[objects_seen :: form.objects])
                objects_seen += 1
            else:
                columns.append(rows[field].copy())
        return columns

    def table(self) -> Table:
        table = Table(self.size)
        for key, column in zip(self.form.keys, self._columns()):
            values = column if key[1] == OBJECT else bytearray(b"" if column is None else column)
            table.columns[key] = bytearray(b"\1" * self.size), values
        return table

    def build(self, all_masks: bool = False) -> dict[Any, Any]:
        """What `table().build(all_masks)` gives."""
        everywhere = np.ndarray(self.size, bool, b"\1" * self.size)
        dicts: dict[Any, dict[Any, Any]] = {(): {}}
        for (_, kind, where, name, mask_name), column in zip(self.form.entries, self._columns()):
            parent = dicts[where]
            if kind == NODE:
                parent[name] = dicts[(*where, name)] = {}
            elif kind == OBJECT:
                parent[name] = trees.objects(column, self.size)
            else:
                parent[name] = column
            if all_masks:
                parent[mask_name] = everywhere.copy()
        return dicts[()]


@functools.lru_cache(256)
def _form_of_batch(
    size: int, *signature: tuple[Any, np.dtype[Any], tuple[int, ...]]
) -> Form | None:
    for name, dtype, shape in signature:
        if not is_plain_name(name) or dtype.kind not in "biufc":
            return None
        if shape[:1] != (size,) or 0 in shape or math.prod(shape[1:]) > MAX_RECORD:
            return None
    return form_of(tuple(((name,), dtype.str, shape[1:]) for name, dtype, shape in signature))
