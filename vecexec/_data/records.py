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
from vecexec._base.trees import Array
from vecexec._data.table import NODE, OBJECT, Key, Table

MAX_RECORD = 4096  # bytes. Larger rows gain nothing from being packed.


# Of one key: its field, its kind, the path of its dict, its name and its mask's in there, and how
# many keys with objects come before it.
_Entry = tuple[str, str, tuple[str, ...], str, str, int]


class Form:
    """What a record holds: a field for each of `keys`, where a dict comes before its entries.

    Dicts and objects have a field of one unused byte. There is one `Form` per description, so
    compare them with `is`. Where that fails for two equal ones, only time is lost.
    """

    def __init__(self, description: bytes) -> None:
        self.description = description
        self.keys: tuple[Key, ...] = ast.literal_eval(description.decode())
        self.objects = 0  # per row
        self.entries: list[_Entry] = []
        fields = []
        for i, (path, kind, shape) in enumerate(self.keys):
            fields.append((f"f{i}", "?" if kind in (NODE, OBJECT) else kind, shape))
            self.entries.append((f"f{i}", kind, path[:-1], path[-1], f"_{path[-1]}", self.objects))
            self.objects += kind == OBJECT
        self.dtype = np.dtype(fields)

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

    def _objects(self, index: int) -> list[Any]:
        """The values of the `index`-th key among those that hold objects."""
        return self.objects[index :: self.form.objects]

    def table(self) -> Table:
        table = Table(self.size)
        rows = np.ndarray(self.size, self.form.dtype, self.data)
        for key, (field, kind, _, _, _, index) in zip(self.form.keys, self.form.entries):
            values: Any = bytearray()
            if kind == OBJECT:
                values = self._objects(index)
            elif kind != NODE:
                values += rows[field].tobytes()
            table.columns[key] = bytearray(b"\1" * self.size), values
        return table

    def build(self, all_masks: bool = False) -> dict[Any, Any]:
        """What `table().build(all_masks)` gives."""
        rows = np.ndarray(self.size, self.form.dtype, self.data)
        everywhere = _all_true(self.size)
        dicts: dict[Any, dict[Any, Any]] = {(): {}}
        for field, kind, where, name, mask_name, index in self.form.entries:
            parent = dicts[where]
            if kind == NODE:
                parent[name] = dicts[(*where, name)] = {}
            elif kind == OBJECT:
                parent[name] = trees.objects(self._objects(index), self.size)
            else:
                parent[name] = rows[field].copy()
            if all_masks:
                parent[mask_name] = everywhere.copy()
        return dicts[()]


@functools.lru_cache(8)
def _all_true(size: int) -> Array:
    return np.ones(size, bool)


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
