"""Checking one env's observation and reward, and writing them into its row of the results."""

from __future__ import annotations

from typing import Any

import numpy as np

from vecexec._base import checks, trees
from vecexec._data.layout import Layout, Leaf, Unusable
from vecexec._engine.buffers import Results


def as_reward(reward: Any) -> float:
    array = trees.to_numpy(reward)
    if array.size != 1 or array.dtype.kind not in "biuf":
        raise Unusable(f"the reward must be one number, got {checks.shown(reward)}")
    return float(array.item())


def quickest_writer(layout: Layout, results: Results, row: int) -> Any:
    """Something that takes an observation as `writer[:] = observation`.

    For a flat space that is a memoryview of the row, which checks shape and dtype in C. It raises
    for whatever needs converting, and a `RowWriter` must then take its place.
    """
    if layout.simple and len(layout.leaves[0].row_shape) == 1:
        return results.observations[0][row].data
    return RowWriter(layout, results, row)


def _exact_types(leaf: Leaf) -> tuple[type, ...]:
    """The types that may need no converting."""
    if leaf.dtype.hasobject:
        return ()
    if leaf.shape:
        return (np.ndarray,)
    return (leaf.dtype.type, int) if leaf.dtype == np.int64 else (leaf.dtype.type,)


class RowWriter:
    """Takes an observation of any kind as `writer[:] = observation`."""

    def __init__(self, layout: Layout, results: Results, row: int) -> None:
        self._row = row
        self._targets = [
            (leaf, array, leaf.path, np.dtype(leaf.dtype.str), leaf.row_shape, _exact_types(leaf))
            for leaf, array in zip(layout.leaves, results.observations)
        ]

    def __setitem__(self, _: slice, observation: Any) -> None:
        row = self._row
        for leaf, array, path, dtype, shape, exact_types in self._targets:
            value = observation
            try:
                for name in path:
                    value = value[name]
            except (LookupError, TypeError):
                leaf.find(observation, "the observation")  # raises, with the explanation
            if type(value) not in exact_types or (
                shape and (value.shape != shape or value.dtype is not dtype)
            ):
                value = leaf.observed(value)
            array[row] = value
