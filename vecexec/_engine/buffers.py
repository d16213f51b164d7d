"""The arrays through which actions reach the shards and results come back.

They lie in shared memory where there is any. A shard without it has arrays of its own, and the
rows that matter are *carried* in the messages. So are observations that are not numbers.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from vecexec._base import checks, trees
from vecexec._base.trees import Array
from vecexec._data.layout import Layout

_ALIGN = 64  # a cache line
_INFO_BYTES_PER_ENV = 2048
_INFO_BYTES_PER_SHARD = 1 << 14

# What actions may have on their way through shared memory, by the `str` of the dtype.
ACTION_DTYPES = {np.dtype(code): np.dtype(code).str for code in "?bhiqBHIQefd"}


def _padded(size: int) -> int:
    return size + -size % _ALIGN


def _result_fields(layout: Layout) -> list[tuple[tuple[int, ...], np.dtype[Any]]]:
    """The shape of a row and the dtype of each array of `Results`."""
    scalars = [((), np.dtype(kind)) for kind in (np.float64, bool, bool, np.int64, np.float64)]
    return scalars + 2 * [(leaf.row_shape, leaf.dtype) for leaf in layout.leaves]


class Results:
    """Each env's latest results, one row per env. Numeric arrays lie in `memory`, if given.

    Attributes:
        rewards, terminated, truncated: of the env's last step. A reset outside a step clears
            the flags.
        steps: taken in its episode.
        seconds: in the first row of a shard, how long its last step took.
        observations: an array for each leaf of the space.
        finals: likewise, the last observation of the last episode that ended.
    """

    def __init__(self, layout: Layout, rows: int, memory: memoryview | None = None) -> None:
        self._shared = memory is not None
        arrays, offset = [], 0
        for shape, dtype in _result_fields(layout):
            if dtype.hasobject:
                arrays.append(np.empty(rows, object))
            elif memory is None:
                arrays.append(np.zeros((rows, *shape), dtype))
            else:
                arrays.append(np.ndarray((rows, *shape), dtype, memory, offset))
                offset += _padded(arrays[-1].nbytes)
        self._name(arrays)

    @staticmethod
    def size(layout: Layout, rows: int) -> int:
        fields = _result_fields(layout)
        return sum(_padded(rows * math.prod(shape) * dtype.itemsize) for shape, dtype in fields)

    @staticmethod
    def check_size(layout: Layout, rows: int) -> None:
        checks.fits(f"The observations of {rows:,} envs", Results.size(layout, rows))

    def _name(self, arrays: list[Array]) -> None:
        self._arrays = arrays
        self.rewards, self.terminated, self.truncated, self.steps, self.seconds, *leaves = arrays
        half = len(leaves) // 2
        self.observations, self.finals = leaves[:half], leaves[half:]
        self.carried = self._unshared(arrays[:-half])
        self._carried_with_finals = self._unshared(arrays)

    def _unshared(self, arrays: list[Array]) -> list[Array]:
        return [array for array in arrays if array.dtype.hasobject or not self._shared]

    def part(self, share: range) -> Results:
        """A view of some rows."""
        part = copy.copy(self)
        part._name([array[share.start : share.stop] for array in self._arrays])
        return part

    def done(self) -> Array:
        """Where the last step ended an episode."""
        done: Array = self.terminated | self.truncated
        return done

    def export(self, rows: Any, finals: bool) -> list[Any]:
        """What must travel in a message of `rows`, or of all for None."""
        arrays = self._carried_with_finals if finals else self.carried
        return [_pack(array if rows is None else array[rows]) for array in arrays]

    def accept(self, rows: Any, exported: Sequence[Any]) -> None:
        for array, packed in zip(self._carried_with_finals, exported):
            array[slice(None) if rows is None else rows] = _unpack(packed)


def _pack(array: Array) -> Any:
    """Built-in types, which pickle several times quicker than arrays."""
    if not array.dtype.hasobject:
        return array.dtype.str, array.shape, array.tobytes()
    values = array.tolist()
    kinds = {(v.dtype, v.shape) if type(v) is np.ndarray and v.ndim else None for v in values}
    if len(kinds) == 1 and None not in kinds and not values[0].dtype.hasobject:
        return {"rows": _pack(np.array(values))}
    return values


def _unpack(packed: Any) -> Array:
    if type(packed) is tuple:
        return np.ndarray(packed[1], packed[0], bytearray(packed[2]))
    return trees.objects(_unpack(packed["rows"]) if type(packed) is dict else packed)


class Inputs:
    """Shared arrays for what a step takes: each leaf of the actions, then the next episodes.

    Actions keep the dtype that the caller gave them, so each input has room for every width, one
    after the other. Steps of different envs can then be in flight with different dtypes, and each
    is a plain contiguous array. Pages that are never touched take no memory.
    """

    def __init__(self, layout: Layout, rows: int, memory: memoryview) -> None:
        self._shapes = self._shapes_of(layout, rows)
        self._memory = memory

    @staticmethod
    def _shapes_of(layout: Layout, rows: int) -> list[tuple[int, ...]]:
        return [*((rows, *leaf.row_shape) for leaf in layout.leaves), (rows, 2)]

    @staticmethod
    def size(layout: Layout, rows: int) -> int:
        shapes = Inputs._shapes_of(layout, rows)
        return sum((1 + 2 + 4 + 8) * _padded(math.prod(shape)) for shape in shapes)

    def arrays(self, dtypes: Sequence[str]) -> list[Array]:
        """The first inputs, one for each of `dtypes`."""
        arrays, offset = [], 0
        for shape, name in zip(self._shapes, dtypes):
            dtype, count = np.dtype(name), _padded(math.prod(shape))
            narrower = dtype.itemsize - 1  # the sum of the widths before this one
            arrays.append(np.ndarray(shape, dtype, self._memory, offset + narrower * count))
            offset += (1 + 2 + 4 + 8) * count
        return arrays


class Buffers:
    """The shared memory of one engine: results, inputs, and an area for each shard's infos."""

    def __init__(self, observations: Layout, actions: Layout, rows: int, memory: Any) -> None:
        memory = memoryview(memory)
        inputs_start = Results.size(observations, rows)
        infos_start = inputs_start + Inputs.size(actions, rows)
        self.results = Results(observations, rows, memory[:inputs_start])
        self.inputs = Inputs(actions, rows, memory[inputs_start:infos_start])
        self._infos = memory[infos_start:]

    @staticmethod
    def size(observations: Layout, actions: Layout, rows: int, shards: int) -> int:
        infos = rows * _INFO_BYTES_PER_ENV + shards * _INFO_BYTES_PER_SHARD
        return Results.size(observations, rows) + Inputs.size(actions, rows) + infos

    def info_area(self, shard: int, share: range) -> memoryview:
        """Of the `shard`-th shard, which has the rows `share`."""
        start = share.start * _INFO_BYTES_PER_ENV + shard * _INFO_BYTES_PER_SHARD
        stop = share.stop * _INFO_BYTES_PER_ENV + (shard + 1) * _INFO_BYTES_PER_SHARD
        area: memoryview = self._infos[start:stop]
        return area
