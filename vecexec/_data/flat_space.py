"""How the values of a space are laid out as a flat list of arrays, and checked on the way in."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space, spaces

from vecexec._data.table import Path, dig
from vecexec._util import checks, trees
from vecexec._util.trees import Array

_FIXED = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
_OBJECT = np.dtype(object)


class Unusable(ValueError):
    """A value does not fit its space. Whoever catches this adds which env or policy gave it."""


def first_nan(arrays: Iterable[Array]) -> int | None:
    """Return the index of a row that contains NaN, or None."""
    for array in arrays:
        if trees.has_nan(array):
            return int(np.isnan(array).nonzero()[0][0])
    return None


def _as_stacked(action: Any) -> Any:
    """Copy an action. A list of numbers becomes an array, as it would in a stacked batch."""
    if isinstance(action, list | tuple) and all(isinstance(each, Real) for each in action):
        return np.array(action)
    return trees.snapshot(action)


class Leaf(NamedTuple):
    """One part of a space that is not a `Dict` or a `Tuple`. `path` leads to it."""

    path: Path
    shape: tuple[int, ...] | None  # None for Text, Graph and the like, or without a space
    dtype: np.dtype[Any]  # object, if the values are kept one by one
    stacks: bool = False  # whether values that are kept one by one are stacked for the user

    @property
    def row_shape(self) -> tuple[int, ...]:
        return () if self.dtype.hasobject or self.shape is None else self.shape

    def name(self, whole: str) -> str:
        return whole + "".join(f"[{part!r}]" for part in self.path)

    def find(self, value: Any, whole: str) -> Any:
        try:
            return dig(value, self.path)
        except (LookupError, TypeError):
            raise Unusable(f"{self.name(whole)} is missing from {checks.shown(value)}") from None

    def array(self, value: Any, whole: str, rows: tuple[int, ...], column: bool = False) -> Array:
        """Return `value` as a numeric array of the right shape, in its own dtype.

        With `column`, a batch of scalars may also have the shape (rows, 1). Without it, a number
        may stand for the shape (1,).
        """
        assert self.shape is not None
        try:
            array = trees.to_numpy(value)
        except ValueError:
            array = trees.objects(value)
        if array.dtype.hasobject and all(isinstance(each, Real | np.bool_) for each in array.flat):
            array = np.array(array.tolist())  # as a row of pandas may be
        if array.dtype.kind not in "biuf":
            raise Unusable(
                f"{self.name(whole)} must be numbers of shape {rows + self.shape}, "
                f"got {checks.shown(value)}"
            )
        if column and not self.shape and array.shape == (*rows, 1):
            return array[:, 0]
        if not column and self.shape == (1,) and array.shape == rows:
            return array[..., None]
        if array.shape != rows + self.shape:
            raise Unusable(
                f"{self.name(whole)} must have shape {rows + self.shape}, got {array.shape}"
            )
        return array

    def observed(self, value: Any, rows: tuple[int, ...] = ()) -> Any:
        """Check an observation, or a batch of shape `rows` of them, and return what to store."""
        if self.shape is None:
            if self.stacks and hasattr(value, "__array__"):
                return np.array(value)[()]
            return trees.objects(map(trees.snapshot, value)) if rows else trees.snapshot(value)
        array = self.array(value, "the observation", rows)
        if self.stacks:
            return array.copy()[()]
        if array.dtype != self.dtype and self.dtype.kind != "f":
            with np.errstate(invalid="ignore"):
                is_exact = (array.astype(self.dtype) == array).all()
            if not is_exact:
                raise Unusable(
                    f"{self.name('the observation')} must fit dtype {self.dtype}, "
                    f"got {array.dtype} values {checks.shown(value)}"
                )
        return array


class FlatSpace:
    """A space as a list of `leaves`, which converts between nested values and lists of arrays.

    With `cast=False`, values keep their own dtype, and only their shape is checked.
    """

    def __init__(self, space: Space[Any] | None, cast: bool = True) -> None:
        self.declared = space is not None
        self.leaves: list[Leaf] = []
        self._template = self._visit(space, (), cast)
        self.simple = self._template == 0  # one leaf, not nested
        self.numeric = not any(leaf.dtype.hasobject for leaf in self.leaves)
        self.plain = self.simple and self.numeric  # a batch is just one array

    def _visit(self, space: Space[Any] | None, path: Path, cast: bool) -> Any:
        if isinstance(space, spaces.Dict):
            return {key: self._visit(sub, (*path, key), cast) for key, sub in space.items()}
        if isinstance(space, spaces.Tuple):
            return tuple(self._visit(sub, (*path, i), cast) for i, sub in enumerate(space))
        if isinstance(space, _FIXED):
            dtype = np.dtype(space.dtype) if cast else _OBJECT
            self.leaves.append(Leaf(path, tuple(map(int, space.shape or ())), dtype, not cast))
        else:
            self.leaves.append(Leaf(path, None, _OBJECT, space is None))
        return len(self.leaves) - 1

    @property
    def shapes(self) -> Any:
        """The shapes of the leaves, nested like the space. They must agree between envs."""
        return self.tree([leaf.shape for leaf in self.leaves])

    @functools.cached_property
    def row_size(self) -> int:
        return sum(math.prod(leaf.row_shape) * leaf.dtype.itemsize for leaf in self.leaves)

    def tree(self, arrays: Sequence[Any]) -> Any:
        return arrays[0] if self.simple else trees.apply(arrays.__getitem__, self._template)

    def batch(self, arrays: Sequence[Array], tuples: bool = True) -> Any:
        """Return the leaves' arrays as the user sees a batch.

        With `tuples`, leaves that cannot be stacked become tuples, as in Gymnasium.
        """
        if self.plain:
            return arrays[0]
        batched: list[Any] = list(arrays)
        for i, (leaf, array) in enumerate(zip(self.leaves, arrays)):
            if array.dtype.hasobject and leaf.stacks:
                batched[i] = trees.stack(array)
            elif array.dtype.hasobject and tuples:
                batched[i] = tuple(array)
        return self.tree(batched)

    def stack_together(self, *parts: Sequence[Array]) -> list[Any]:
        """Return a tree for each part. Values without a space get one form and dtype in all."""
        stacked = [list(part) for part in parts]
        for i, leaf in enumerate(self.leaves):
            if leaf.stacks:
                every = trees.stack(np.concatenate([part[i] for part in parts]))
                cuts = itertools.pairwise(
                    [0, *itertools.accumulate(len(part[i]) for part in parts)]
                )
                for part, (start, stop) in zip(stacked, cuts):
                    part[i] = trees.take(every, slice(start, stop))
        return list(map(self.tree, stacked))

    def rows(self, arrays: Sequence[Array]) -> Iterable[Any]:
        """Return the value of each env, nested like the space."""
        return arrays[0] if self.simple else map(self.tree, zip(*arrays))

    def join(self, rows: Sequence[Any]) -> Any:
        """Turn one action per env into a batch for `split_actions`. This reverses `rows`."""
        columns = [[leaf.find(row, "each action") for row in rows] for leaf in self.leaves]
        return self.tree(columns)

    def zeros(self, rows: int) -> list[Array]:
        return [
            np.empty(rows, object)
            if leaf.dtype.hasobject
            else np.zeros((rows, *leaf.row_shape), leaf.dtype)
            for leaf in self.leaves
        ]

    def split_actions(self, actions: Any, rows: int) -> list[Array]:
        """Check a batch of actions, and return its leaves in their own dtypes."""
        if self.simple and type(actions) is np.ndarray and actions.dtype.kind in "biuf":
            shape = actions.shape
            if shape[1:] == self.leaves[0].shape and shape[:1] == (rows,):
                return [actions]
        arrays = []
        for leaf in self.leaves:
            value = leaf.find(actions, "actions") if leaf.path else actions
            if leaf.shape is not None:
                arrays.append(leaf.array(value, "actions", (rows,), column=True))
                continue
            if leaf.stacks and isinstance(value, Mapping):
                value = [dict(zip(value, row)) for row in zip(*value.values())]
            elif hasattr(value, "detach"):
                value = trees.to_numpy(value)
            if isinstance(value, str) or operator.length_hint(value, -1) != rows:
                raise Unusable(
                    f"{leaf.name('actions')} must have {rows} entries, got {checks.shown(value)}"
                )
            array = value if isinstance(value, np.ndarray) else trees.stack(value)
            if not leaf.stacks or isinstance(array, dict) or array.dtype.kind not in "biuf":
                array = trees.objects(map(_as_stacked if leaf.stacks else trees.snapshot, value))
            arrays.append(array)
        return arrays
