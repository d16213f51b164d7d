"""Helpers for arrays, and for *trees*: arrays that are nested in dicts, tuples and lists."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vecexec._util import pickling

Array = NDArray[Any]

# The scalar types that can be stored in a numeric array, each with its dtype.
SCALARS: dict[type, str] = {np.dtype(code).type: np.dtype(code).str for code in "?bhilqBHILQefdFD"}
SCALARS |= {bool: "|b1", int: "<i8", float: "<f8", complex: "<c16"}
IMMUTABLE = frozenset({*SCALARS, str, bytes, type(None)})
_NARROW_FLOATS = ("torch.bfloat16", "torch.float8")


class PerRow(list[Any]):
    """A list with one object for each row. In a tree, it counts as one leaf, as an array does."""


def apply(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """Return a tree of `function(leaf, *same_leaf_of_others)` for each leaf. None stays None."""
    if type(tree) is np.ndarray:  # a shortcut, since the check for a `Mapping` is slow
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
    """Return the ascending `rows` as a slice if they have no gap. Slices index much faster."""
    if len(rows) and (stop := rows.item(-1) + 1) - len(rows) == (start := rows.item(0)):
        return slice(start, stop)
    return rows


def are_indices(integers: Array, count: int) -> bool:
    """Return whether all integers are in `range(count)`. A negative one is huge as unsigned."""
    unsigned = integers.astype(np.int64, copy=False).view(np.uint64)
    return bool(unsigned.item(unsigned.argmax()) < count)


def is_numeric(value: Any) -> bool:
    """Return whether `value` is a number, or an array that holds no Python objects."""
    return type(value) in SCALARS or (type(value) is np.ndarray and not value.dtype.hasobject)


def has_nan(array: Array) -> bool:
    """Return whether the array has a NaN. `argmax` finds one four times as fast as `isnan`."""
    if array.dtype.kind != "f" or not array.size:
        return False
    largest = array.item(array.argmax())
    return bool(largest != largest)


def take(tree: Any, index: Any) -> Any:
    return apply(lambda leaf: leaf[index], tree)


def concatenate(*parts: Any) -> Any:
    """Join trees of one structure, leaf by leaf, along their first axis."""
    return apply(lambda *arrays: np.concatenate(arrays), *parts)


def any_in_row(mask: Array) -> Array:
    """Return, for each row of `mask`, whether any of its elements is true."""
    return np.asarray(mask.any(tuple(range(1, mask.ndim))))


def equal(first: Any, second: Any) -> bool:
    """Return whether two trees have equal values throughout. NaN equals NaN here."""
    try:
        np.testing.assert_equal(first, second)
    except Exception:  # values that cannot be compared count as different
        return False
    return True


def to_numpy(value: Any) -> Array:
    """Convert a value to an array. It may be a torch tensor on any device, or a list of them.

    Narrow types that NumPy lacks, such as bfloat16, become float32.
    """
    if type(value) is np.ndarray and value.dtype.kind != "V":
        return value
    if isinstance(value, list | tuple) and value and hasattr(value[0], "detach"):
        value = list(map(to_numpy, value))
    elif hasattr(value, "detach"):
        value = value.detach().cpu()
        value = value.float() if str(value.dtype).startswith(_NARROW_FLOATS) else value
    array = np.asarray(value)
    is_narrow = array.dtype.type.__module__ == "ml_dtypes"  # as in JAX's bfloat16
    return array.astype(np.float32) if is_narrow else array


def objects(values: Iterable[Any], count: int = -1) -> Array:
    """Return a one-dimensional object array of the values, even if they are sequences."""
    return np.fromiter(values, object, count)


def stack(values: Sequence[Any] | Array) -> Any:
    """Stack values for which no space was declared into an array, or a dict of arrays.

    Values that do not fit one numeric array without loss become an array of objects.
    """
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
    """Return whether the array has an integer that a float64 cannot hold exactly."""
    if array.dtype.kind not in "iu" or array.dtype.itemsize < 8:
        return False
    return any(int(float(value)) != value for value in array[abs(array) > 2**53].tolist())


def unshared(arrays: Iterable[Array]) -> list[Array]:
    """Replace each object array by an array of copies of its objects. Keep the other arrays."""
    return [objects(map(snapshot, a), len(a)) if a.dtype.hasobject else a for a in arrays]


def snapshot(value: Any) -> Any:
    """Return a deep copy of an env's value, so that the env cannot change it later.

    A value that cannot be pickled raises, just as it would if it had to leave a worker.
    """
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
    """Return whether `value` is a JAX array or a frozen dataclass of those, which need no copy."""
    kind: Any = type(value)
    if _is_frozen_record(kind):
        return all(map(is_frozen, vars(value).values()))
    return bool(kind.__name__ == "ArrayImpl" and kind.__module__.startswith("jaxlib"))


@functools.lru_cache(64)
def _is_frozen_record(kind: type) -> bool:
    is_frozen = getattr(getattr(kind, "__dataclass_params__", None), "frozen", False)
    return is_frozen and not hasattr(kind, "__slots__") and pickling.is_importable(kind)
