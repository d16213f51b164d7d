"""Irregular infos: rows of nested dicts with any keys and values, stored as columns.

If a key holds an int in one row and a float in another, each dtype and shape gets a column of its
own. Only `build` *widens* them to one array. So the result does not depend on how the rows were
split over workers, nor on rows that were dropped.
"""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Mapping, Sequence
from itertools import chain, compress
from operator import countOf, itemgetter
from typing import Any

import numpy as np

from vecexec._util import trees
from vecexec._util.trees import SCALARS, Array

Path = tuple[Any, ...]
# A column's key is its path, its dtype (or OBJECT or NODE), and the shape of one row.
Key = tuple[Path, str, tuple[int, ...]]
Kind = tuple[str, tuple[int, ...]] | None  # a key without its path, or None for no value
OBJECT, NODE = "object", "dict"
# A column's mask takes a byte per row, so thousands of shapes would take far more memory than their
# data. After the first few shapes, a path's arrays go into one column of objects, whose key has
# this shape.
RAGGED = (-1,)
_MAX_SHAPES = 4
_FEW_ROWS = 64
# A column is a mask and the values. The mask has a byte per row that says whether the row has a
# value. Rows past the end of the mask have none.
Columns = dict[Key, tuple[bytearray, Any]]

_ABSENT: Any = type("Absent", (), {})()
_PERMUTE_IN_PLACE = 1 << 24  # bytes


def _kind(value: Any) -> Kind:
    if value is _ABSENT:
        return None
    if isinstance(value, dict):
        return NODE, ()
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        return value.dtype.str, value.shape
    if type(value) is int and not -(2**63) <= value < 2**63:
        return OBJECT, ()
    return SCALARS.get(type(value), OBJECT), ()


def _kinds(values: list[Any]) -> list[Kind]:
    """Return the kind of each value, or just one kind if a quick test shows all to be alike."""
    kind = type(values[0])
    alike = countOf(map(type, values), kind) == len(values)
    if alike and issubclass(kind, np.ndarray):
        alike = len({(value.dtype, value.shape) for value in values}) == 1
    elif alike and kind is int:
        alike = _kind(min(values)) == _kind(max(values)) != (OBJECT, ())
    return [_kind(values[0])] if alike else list(map(_kind, values))


@functools.lru_cache(256)
def _masks_of_types(types: tuple[type, ...]) -> list[tuple[str, bytes]]:
    """Return each dtype among `types` with its mask, or nothing if some type is no number."""
    dtypes = [SCALARS.get(each, "") for each in types]
    distinct = dict.fromkeys(dtypes) if all(dtypes) else ()
    return [(dtype, bytes(each == dtype for each in dtypes)) for dtype in distinct]


def _gather_numbers(columns: Columns, path: Path, values: list[Any]) -> bool:
    """Add a few plain numbers of mixed types by a fast path. Return False if it does not apply.

    Envs of different classes report such numbers, and this halves the time for them.
    """
    masks = _masks_of_types(tuple(map(type, values)))
    try:
        arrays = [np.array([*compress(values, mask)], dtype) for dtype, mask in masks]
    except OverflowError:
        return False
    for (dtype, mask), array in zip(masks, arrays):
        columns[path, dtype, ()] = bytearray(mask), bytearray(array)
    return bool(masks)


def _gather(columns: Columns, prefix: Path, rows: Sequence[dict[Any, Any]]) -> None:
    for name in dict.fromkeys(chain.from_iterable(rows)):
        path = (*prefix, name)
        values = [row.get(name, _ABSENT) for row in rows]
        if len(rows) <= _FEW_ROWS and _gather_numbers(columns, path, values):
            continue
        _gather_by_kind(columns, path, values, _kinds(values))


def _gather_by_kind(columns: Columns, path: Path, values: list[Any], kinds: list[Kind]) -> None:
    if len(set(kinds)) > _MAX_SHAPES:
        kinds = [(OBJECT, RAGGED) if kind and kind[1] else kind for kind in kinds]
    for kind in filter(None, dict.fromkeys(kinds)):
        mask = bytearray([other == kind for other in kinds]) * (len(values) // len(kinds))
        chosen = list(compress(values, mask))
        if kind[0] == NODE:
            columns[path, NODE, ()] = mask, bytearray()
            _gather(columns, path, [v if m else {} for v, m in zip(values, mask)])
        elif kind[0] == OBJECT:
            columns[path, OBJECT, kind[1]] = mask, chosen
        else:
            columns[path, kind[0], kind[1]] = mask, bytearray(np.array(chosen, kind[0]))


def _is_listed(value: Any) -> bool:
    """Return whether `value` holds its rows one by one, so that their forms may differ."""
    if type(value) is np.ndarray:
        return value.dtype.hasobject and value.ndim > 0
    return isinstance(value, list | tuple)


def _copy_of_row(value: Any) -> Any:
    """Copy one row, as an array if it is numeric. An empty list has no dtype, and stays a list."""
    if type(value) in trees.IMMUTABLE:
        return value
    value = value.tolist() if type(value) is np.ndarray and value.dtype.hasobject else value
    if type(value) in (list, tuple) and not value:
        return type(value)()
    try:
        array = trees.to_numpy(value)
    except ValueError:  # its own parts differ in length
        return trees.snapshot(value)
    return array.copy() if array.dtype.kind in "biufc" else trees.snapshot(value)


def _gather_listed(columns: Columns, path: Path, rows: Any, present: bytearray) -> None:
    """Add each row on its own, so that its form does not depend on the batch. Dicts stay whole."""
    values = [_copy_of_row(row) if has else _ABSENT for row, has in zip(rows, present)]
    kinds = [(OBJECT, ()) if kind == (NODE, ()) else kind for kind in _kinds(values)]
    _gather_by_kind(columns, path, values, kinds)


def _match_empty_rows(rows: Array) -> None:
    """Give empty rows the dtype of the other rows' arrays, in place. NumPy would use floats."""
    model = next((row for row in rows if type(row) is np.ndarray and row.ndim and row.size), None)
    if model is None:
        return
    for i, row in enumerate(rows):
        if (type(row) in (list, tuple) and not row) or getattr(row, "shape", None) == (0,):
            rows[i] = model[:0].copy()


def _values(key: Key, count: int, data: Any) -> Array:
    _, dtype, shape = key
    return trees.objects(data) if dtype == OBJECT else np.ndarray((count, *shape), dtype, data)


def _pick(key: Key, count: int, data: Any, index: Array, consume: bool) -> Any:
    if key[1] == OBJECT:
        return [data[i] for i in index.tolist()]
    if not data:
        return bytearray()
    rows = _values(key, count, data).reshape(count, -1)
    if not consume or len(data) < _PERMUTE_IN_PLACE:
        picked = bytearray(len(index) * rows.strides[0])
        rows.take(index, 0, np.ndarray((len(index), rows.shape[1]), rows.dtype, picked), "clip")
        return picked
    # Permute a stripe of columns at a time, so that the memory does not double. Each row of a
    # stripe is one item, which NumPy moves fastest.
    row_size = rows.strides[0]
    width = rows.itemsize * math.ceil(rows.shape[1] / 8)
    for start in range(0, row_size, width):
        stripe = np.ndarray(count, f"V{min(width, row_size - start)}", data, start, row_size)
        stripe[: len(index)] = stripe[index]
    size = len(index) * row_size
    del rows, stripe
    del data[size:]
    return data


class Table:
    """Holds `size` rows, each of which may have any keys, and values of any kind."""

    __slots__ = ("columns", "size")

    def __init__(self, size: int = 0, columns: Columns | None = None) -> None:
        self.size = size
        self.columns: Columns = {} if columns is None else columns

    @classmethod
    def of_rows(cls, rows: Sequence[dict[Any, Any]]) -> Table:
        table = cls(len(rows))
        _gather(table.columns, (), rows)
        return table

    def table(self) -> Table:
        """Return this table. `Records` has the same method, so either can serve as `Infos`."""
        return self

    @classmethod
    def opaque(cls, rows: list[dict[Any, Any]]) -> Table:
        """Return a table that only carries the dicts, so that `rows` returns them unchanged."""
        return cls(len(rows), {((), OBJECT, ()): (bytearray(b"\1" * len(rows)), rows)})

    @classmethod
    def of_batch(cls, batch: Mapping[Any, Any], size: int, by_row: bool = False) -> Table:
        """Make a table from a dict of arrays with `size` rows, with or without `_key` masks.

        With `by_row`, each row of a list or of an array of objects is converted on its own.
        """
        table = cls(size)
        table._add_batch((), batch, None, by_row)
        return table

    def _add_batch(
        self, prefix: Path, batch: Mapping[Any, Any], outer: Array | None, by_row: bool
    ) -> None:
        masks = {
            name: mask
            for name in batch
            if isinstance(mask := batch.get(f"_{name}"), np.ndarray) and mask.dtype == bool
        }
        skipped = {f"_{name}" for name in masks}
        for name, value in batch.items():
            if name in skipped:
                continue
            path, mask = (*prefix, name), masks.get(name, outer)
            present = bytearray(b"\1" * self.size if mask is None else mask.tobytes())
            value = value._asdict() if hasattr(value, "_fields") else value
            if isinstance(value, Mapping):
                self.columns[path, NODE, ()] = present, bytearray()
                self._add_batch(path, value, mask, by_row)
                continue
            if by_row and _is_listed(value):
                if len(value) != self.size or len(present) != self.size:
                    raise ValueError(f"{name!r} must have {self.size} rows, got {len(value)}")
                _gather_listed(self.columns, path, value, present)
                continue
            array = trees.to_numpy(value)
            if array.shape[:1] != (self.size,) or len(present) != self.size:
                raise ValueError(f"{name!r} must have {self.size} rows, got shape {array.shape}")
            array = array if mask is None else array[mask]
            if array.dtype.kind in "biufc":
                key = path, array.dtype.str, array.shape[1:]
                self.columns[key] = present, bytearray(array.data)
            else:
                self.columns[path, OBJECT, ()] = present, trees.snapshot(array.tolist())

    def _grow(self, key: Key, mask: bytes | bytearray, data: Any) -> None:
        column = self.columns.get(key)
        if column is None and key[1] != OBJECT and key[2] and self._has_many_shapes(key[0]):
            arrays = [array.copy() for array in _values(key, mask.count(1), data)]
            self._add_ragged(key[0], mask, arrays)
            return
        if key[2] == RAGGED:
            self._add_ragged(key[0], mask, data)
            return
        if column is None:
            column = self.columns[key] = bytearray(), [] if key[1] == OBJECT else bytearray()
        present, values = column
        if len(present) < self.size:
            present += bytes(self.size - len(present))
        present += mask
        values += data

    def _has_many_shapes(self, path: Path) -> bool:
        is_ragged = (path, OBJECT, RAGGED) in self.columns
        return is_ragged or countOf(map(itemgetter(0), self.columns), path) >= _MAX_SHAPES

    def _add_ragged(self, path: Path, mask: bytes | bytearray, arrays: list[Array]) -> None:
        """Add arrays to the path's RAGGED column. Calls for the same rows may come in any order."""
        present, values = self.columns.setdefault((path, OBJECT, RAGGED), (bytearray(), []))
        earlier = present[self.size :]
        count = earlier.count(1)
        by_row = dict(zip(compress(range(len(earlier)), earlier), values[len(values) - count :]))
        by_row.update(zip(compress(range(len(mask)), mask), arrays))
        present += bytes(max(self.size + len(mask) - len(present), 0))
        for row in by_row:
            present[self.size + row] = 1
        values[len(values) - count :] = [by_row[row] for row in sorted(by_row)]

    def extend(self, other: Table) -> Table:
        for key, (mask, data) in other.columns.items():
            self._grow(key, mask, data)
        self.size += other.size
        return self

    def grow_by(self, path: Path, array: Array) -> None:
        """Add rows to one key. The caller must increase `size` once all keys have their rows."""
        mask = b"\1" * len(array)
        if array.dtype.hasobject:
            self._grow((path, OBJECT, ()), mask, array.tolist())
        else:
            self._grow((path, array.dtype.str, array.shape[1:]), mask, array.data)

    def size_in_bytes(self) -> int:
        """Estimate the size, counting each object of a column as large as its last one."""
        return sum(
            len(data) * (sys.getsizeof(data[-1]) if key[1] == OBJECT and data else 1)
            for key, (_, data) in self.columns.items()
        )

    def _mask(self, present: bytearray) -> Array:
        return np.frombuffer(present.ljust(self.size, b"\0"), bool)

    def take(self, order: Array, consume: bool = False) -> Table:
        """Return a table of the rows `order`, where -1 stands for an empty row.

        `consume` reuses this table's memory and leaves it empty. No row may then appear twice.
        """
        result = Table(len(order))
        holes = bool(self.columns) and len(order) > 0 and order.min() < 0
        for key in list(self.columns):
            present, data = self.columns.pop(key) if consume else self.columns[key]
            count = present.count(1)
            if count == self.size and not holes:
                index, present = order, bytearray(b"\1") * len(order)
            else:
                mask = np.frombuffer(present.ljust(self.size + 1, b"\0"), bool)
                kept = mask[order]
                index, present = (mask.cumsum() - 1)[order[kept]], bytearray(kept.data)
            if len(index):
                result.columns[key] = present, _pick(key, count, data, index, consume)
        return result

    def rows(self) -> list[dict[Any, Any]]:
        rows: list[dict[Any, Any]] = [{} for _ in range(self.size)]
        for key, (present, data) in self.columns.items():
            path = key[0]
            where = list(compress(range(self.size), present))
            values: Any = [{} for _ in where] if key[1] == NODE else _values(key, len(where), data)
            for row, value in zip(where, values):
                if path:
                    dig(rows[row], path[:-1])[path[-1]] = value
                else:
                    rows[row] = value
        return rows

    def build(self, all_masks: bool = False) -> dict[Any, Any]:
        """Return a nested dict of arrays, which take over this table's memory.

        A key that some rows lack gets a `_key` mask. With `all_masks`, every key does.
        """
        size = self.size
        everywhere = b"\1" * size
        nodes: dict[Path, dict[Any, Any]] = {(): {}}
        merged = set()
        by_path: dict[Path, list[Key]] = {}
        for key in self.columns:
            by_path.setdefault(key[0], []).append(key)
        for key, (present, data) in self.columns.items():
            path, dtype, _ = key
            parent = nodes.get(path[:-1])  # None if the parent is a dict in only some rows
            name, whole = path[-1], present == everywhere
            if parent is None or path in merged:
                continue
            whole = whole and key[2] != RAGGED
            keys = [key] if whole else by_path[path]
            mask = np.ndarray(size, bool, present) if whole else self._mask(present)
            if dtype == NODE and len(keys) == 1:
                parent[name] = nodes[path] = {}
            elif whole:
                parent[name] = _values(key, size, data)
            else:
                merged.add(path)
                parent[name], mask = self._widen(keys)
                whole = not all_masks and bool(mask.all())
            if all_masks or not whole:
                parent.setdefault(f"_{name}", mask)
        return nodes[()]

    def get(self, name: Any) -> Any:
        """Return what `build` would have under `name`, or None."""
        columns = {key: each for key, each in self.columns.items() if key[0][:1] == (name,)}
        return Table(self.size, columns).build().get(name) if columns else None

    def _widen(self, keys: list[Key]) -> tuple[Array, Array]:
        """Merge all columns of one path into one array, and return it with its mask."""
        masks = [self._mask(self.columns[key][0]) for key in keys]
        anywhere = masks[0] if len(masks) == 1 else np.logical_or.reduce(masks)
        columns = [self._column(key, mask) for key, mask in zip(keys, masks)]
        kinds = {key[1:] for key in keys if key[2] != RAGGED}
        ragged = [array for key, each in zip(keys, columns) if key[2] == RAGGED for array in each]
        kinds |= {(array.dtype.str, array.shape) for array in ragged}
        dtypes, shapes = {dtype for dtype, _ in kinds}, {shape for _, shape in kinds}
        typed = len(shapes) == 1 and dtypes.isdisjoint((OBJECT, NODE))
        if typed:
            dtype = np.result_type(*sorted(dtypes))
            typed = dtype.kind in "biu" or not any(map(trees.exceeds_floats, [*columns, *ragged]))
        if typed:
            result = np.zeros((self.size, *shapes.pop()), dtype)
        else:
            result = np.empty(self.size, object)
        for key, mask, values in zip(keys, masks, columns):
            if not typed:
                result[mask] = trees.objects(values)
            else:
                result[mask] = list(values) if key[2] == RAGGED else values
        if not typed and any(shapes):
            _match_empty_rows(result)
        return result, anywhere

    def _column(self, key: Key, mask: Array) -> Array:
        """Return a column's values, for the rows that have one."""
        if key[1] != NODE:
            return _values(key, int(np.count_nonzero(mask)), self.columns[key][1])
        path, depth = key[0], len(key[0])
        inner = {
            (other[0][depth:], *other[1:]): column
            for other, column in self.columns.items()
            if len(other[0]) > depth and other[0][:depth] == path
        }
        return trees.objects(compress(Table(self.size, inner).rows(), mask))


def dig(tree: Any, path: Path) -> Any:
    for name in path:
        tree = tree[name]
    return tree
