"""The parts of a policy's state that hold one Python object per row, such as a chat history.

A list in a state can mean two things. `[h, c]` groups arrays that each have all rows, while
`[history_0, history_1]` has one object per row, and we *mark* it as a `PerRow`. The length cannot
tell them apart, since there may be just two rows. So a list is of the same kind as the list in its
place in the previous state. For an initial state we look at `initial_state(0)`, in which the lists
of one object per row are empty.
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from vecexec._data.flat_space import Unusable
from vecexec._util import checks, trees
from vecexec._util.trees import PerRow
from vecexec.errors import PolicyError


def marked(tree: Any, size: int, before: Any) -> Any:
    """Return `tree` with its per-row lists as `PerRow`. `before` is the previous marked state."""
    if not _outer_lists(tree):
        return tree
    if not isinstance(tree, (tuple, list)):
        earlier = before if isinstance(before, Mapping) else {}
        return {key: marked(part, size, earlier.get(key)) for key, part in tree.items()}
    if isinstance(tree, list) and _is_per_row(tree, size, before):
        return tree if type(tree) is PerRow else PerRow(tree)
    earlier = dict(enumerate(before)) if isinstance(before, tuple | list) else {}
    parts = [marked(part, size, earlier.get(i)) for i, part in enumerate(tree)]
    return type(tree)(*parts) if hasattr(tree, "_fields") else type(tree)(parts)


def _outer_lists(tree: Any) -> list[list[Any]]:
    """Return the lists in `tree` that are inside no other list."""
    if isinstance(tree, list):
        return [tree]
    if hasattr(tree, "shape") or not isinstance(tree, (tuple, Mapping)):
        return []
    parts = tree if isinstance(tree, tuple) else tree.values()
    return [found for part in parts for found in _outer_lists(part)]


def _has_list_of(length: int, tree: Any) -> bool:
    lists = _outer_lists(tree)
    return any(len(items) == length or _has_list_of(length, tuple(items)) for items in lists)


def _is_per_row(items: list[Any], size: int, before: Any) -> bool:
    if type(items) is PerRow:
        return True
    if items and type(before) is PerRow:
        return True
    if isinstance(before, list) and before:
        return False
    has_arrays = any(hasattr(leaf, "shape") for leaf in trees.leaves(items))
    return len(items) == size and not has_arrays


def first_state(make: Callable[[int], Any], size: int) -> Any:
    """Return `make(size)`, marked. Its containers are copied, so that no two trials share one."""
    tree = make(size)
    tree = marked(tree, size, _of_no_rows(make) if _has_list_of(size, tree) else None)
    if not any(map(holds_objects, trees.leaves(tree))):
        return tree
    return trees.apply(lambda leaf: _each(_with_new_containers, leaf), tree)


def _of_no_rows(make: Callable[[int], Any]) -> Any:
    """Return the marked state of no rows, or None. Having no rows, it draws no random numbers."""
    try:
        return marked(make(0), 0, None)
    except Exception:  # a policy need not support a size of 0
        return None


def _with_new_containers(value: Any) -> Any:
    """Copy the containers in `value`. Other objects may be a model or a client, and are kept."""
    kind = type(value)
    if kind is list or kind is tuple:
        return kind(map(_with_new_containers, value))
    if kind is dict:
        return {key: _with_new_containers(part) for key, part in value.items()}
    return value.copy() if kind in (set, collections.deque, np.ndarray) else value


def holds_objects(leaf: Any) -> bool:
    return type(leaf) is PerRow or (type(leaf) is np.ndarray and leaf.dtype.kind == "O")


def _each(function: Callable[[Any], Any], leaf: Any) -> Any:
    if not holds_objects(leaf):
        return leaf
    if type(leaf) is PerRow:
        return PerRow(map(function, leaf))
    return trees.objects(map(function, leaf.flat)).reshape(leaf.shape)


def check_unshared(leaf: Any) -> None:
    """Raise if two rows of a leaf that `holds_objects` have the same mutable object."""
    rows: dict[int, int] = {}
    for row, cells in enumerate(zip(leaf) if type(leaf) is PerRow else leaf.reshape(len(leaf), -1)):
        for value in filter(_can_change, cells):
            if (first := rows.setdefault(id(value), row)) != row:
                raise Unusable(
                    f"each row of state must have an object of its own, got the same "
                    f"{checks.shown(value)} in rows {first} and {row}. Write "
                    "[[] for _ in range(n)] and not [[]] * n"
                )


def _can_change(value: Any) -> bool:
    """Return whether `value` may be mutable. Strings, tuples and the like hash by their value."""
    kind: Any = type(value)
    return value is not None and kind.__hash__ in (None, object.__hash__)


def copy_rows(tree: Any, start: int) -> None:
    """Replace the objects in the rows from `start` on with deep copies, in place."""
    for leaf in filter(holds_objects, trees.leaves(tree)):
        rows = PerRow(leaf[start:]) if type(leaf) is PerRow else leaf[start:]
        leaf[start:] = _each(_deep_copy, rows)


def _deep_copy(value: Any) -> Any:
    try:
        return trees.snapshot(value)
    except Exception as error:
        raise PolicyError(
            "In a collector and with fixed_batch, the policy's state must hold objects that can be "
            f"pickled, got {checks.shown(value)} ({error}). Keep a client or a lock in the policy."
        ) from error


def unmarked(tree: Any) -> Any:
    """Return `tree` with plain lists in place of `PerRow`, for the user to keep."""
    if not _outer_lists(tree):
        return tree
    return trees.apply(lambda leaf: list(leaf) if type(leaf) is PerRow else leaf, tree)
