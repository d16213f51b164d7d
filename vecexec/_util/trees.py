"""Arrays nested in dicts, tuples and lists."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vecexec._util import pickling

Array = NDArray[Any]

# The dtype of each scalar type that goes into a typed column.
SCALARS: dict[type, str] = {np.dtype(code).type: np.dtype(code).str for code in "?bhilqBHILQefdFD"}
SCALARS |= {bool: "|b1", int: "<i8", float: "<f8", complex: "<c16"}
IMMUTABLE = frozenset({*SCALARS, str, bytes, type(None)})
_NARROW_FLOATS = ("torch.bfloat16", "torch.float8")


class PerRow(list[Any]):
    """A list with one object for each row. It is a leaf of a tree, as an array is."""


def apply(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """Call `function` on each leaf, with the same leaf of the others. None stays None."""
    if type(tree) is np.ndarray:  # asking for a `Mapping` is slow
        return function(tree, *others)
    if isinstance(tree, (dict, Mapping)):
        return {key: apply(function, tree[key], *(o[key] for o in others)) for key in tree}
    if isinstance(tree, tuple | list) and type(tree) is not PerRow:
        items = [apply(function, *parts) for parts in zip(tree, *others, strict=True)]
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    return None if tree is None else function(tree, *others)


def leaves(tree: Any) -> list[Any]:
    if type(tree) is np.ndarray or type(tree) is PerRow:
        return [tree]
    if isinstance(tree, (tuple, list, Mapping)):
        parts = tree if isinstance(tree, (tuple, list)) else tree.values()
        return [leaf for part in parts for leaf in leaves(part)]
    return [] if tree is None else [tree]


def index_of(rows: Array) -> Any:
    """The ascending `rows` as a slice if they have no gap, as NumPy is several times quicker so."""
    if len(rows) and (stop := rows.item(-1) + 1) - len(rows) == (start := rows.item(0)):
        return slice(start, stop)
    return rows


def are_indices(integers: Array, count: int) -> bool:
    """Whether all are from 0 to below `count`. As unsigned, a negative one is the largest."""
    unsigned = integers.astype(np.int64, copy=False).view(np.uint64)
    return bool(unsigned.item(unsigned.argmax()) < count)


def is_numeric(value: Any) -> bool:
    """Whether it is a number, or an array of those."""
    return type(value) in SCALARS or (type(value) is np.ndarray and not value.dtype.hasobject)


def has_nan(array: Array) -> bool:
    """`argmax` finds the first NaN, in a quarter of the time of `isnan` and `any`."""
    if array.dtype.kind != "f" or not array.size:
        return False
    largest = array.item(array.argmax())
    return bool(largest != largest)


def take(tree: Any, index: Any) -> Any:
    return apply(lambda leaf: leaf[index], tree)


def equal(first: Any, second: Any) -> bool:
    """In every value, where NaN equals NaN."""
    try:
        np.testing.assert_equal(first, second)
    except Exception:  # also for what cannot be compared
        return False
    return True


def to_numpy(value: Any) -> Array:
    """Also for torch tensors, on any device. Floats that NumPy lacks, as bfloat16, are widened."""
    if type(value) is np.ndarray and value.dtype.kind != "V":
        return value
    if isinstance(value, list | tuple) and value and hasattr(value[0], "detach"):
        value = list(map(to_numpy, value))
    elif hasattr(value, "detach"):
        value = value.detach().cpu()
        value = value.float() if str(value.dtype).startswith(_NARROW_FLOATS) else value
    array = np.asarray(value)
    is_narrow = array.dtype.type.__module__ == "ml_dtypes"  # JAX's
    return array.astype(np.float32) if is_narrow else array


def objects(values: Iterable[Any], count: int = -1) -> Array:
    """A one-dimensional object array, whatever the values are."""
    return np.fromiter(values, object, count)


def stack(values: Sequence[Any] | Array) -> Any:
    """Batch values for which no space was declared. What does not stack stays objects."""
    first = values[0]
    if isinstance(first, dict) and all(
        isinstance(value, dict) and value.keys() == first.keys() for value in values
    ):
        return {key: stack([value[key] for value in values]) for key in first}
    try:
        array = np.array(list(values))
    except ValueError:
        return objects(values)
    if array.dtype == np.int32 and type(first) is int:  # NumPy 1 on Windows
        return array.astype(np.int64)
    if array.dtype.kind in "fc" and any(map(_would_be_rounded, values)):
        return objects(values)
    return array if array.dtype.kind in "biufc" else objects(values)


def _would_be_rounded(value: Any) -> bool:
    if isinstance(value, int | np.integer):
        return int(float(value)) != int(value)
    return type(value) is np.ndarray and exceeds_floats(value)


def exceeds_floats(array: Array) -> bool:
    """Whether it has an integer that a float cannot hold."""
    if array.dtype.kind not in "iu" or array.dtype.itemsize < 8:
        return False
    return any(int(float(value)) != value for value in array[abs(array) > 2**53].tolist())


def unshared(arrays: Iterable[Array]) -> list[Array]:
    """Arrays of objects are replaced by arrays of copies of those."""
    return [objects(map(snapshot, a), len(a)) if a.dtype.hasobject else a for a in arrays]


def snapshot(value: Any) -> Any:
    """A copy that shares nothing with an env. It raises for what could not leave a worker."""
    kind = type(value)
    if kind in IMMUTABLE:
        return value
    if kind is np.ndarray and not value.dtype.hasobject:
        return value.copy()
    if kind is dict:
        return {k: v if type(v) in IMMUTABLE else snapshot(v) for k, v in value.items()}
    if kind is list or kind is tuple:
        return kind(map(snapshot, value))
    return value if is_frozen(value) else pickling.loads(pickling.dumps(value))


def is_frozen(value: Any) -> bool:
    """Whether it is a JAX array, or a frozen dataclass of those. Nothing can edit such a value."""
    kind: Any = type(value)
    if _is_frozen_record(kind):
        return all(map(is_frozen, vars(value).values()))
    return bool(kind.__name__ == "ArrayImpl" and kind.__module__.startswith("jaxlib"))


@functools.lru_cache(64)
def _is_frozen_record(kind: type) -> bool:
    is_frozen = getattr(getattr(kind, "__dataclass_params__", None), "frozen", False)
    return is_frozen and not hasattr(kind, "__slots__") and pickling.is_importable(kind)
