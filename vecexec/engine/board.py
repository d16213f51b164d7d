"""The arrays in which shards leave their latest results."""

from __future__ import annotations

import copy
import math
from typing import Any

import numpy as np

from vecexec import trees
from vecexec.layout import Layout
from vecexec.trees import Array

_ALIGN = 64


def pack(array: Array) -> Any:
    """Built-in types, which pickle several times quicker than arrays."""
    if not array.dtype.hasobject:
        return array.dtype.str, array.shape, array.tobytes()
    values = array.tolist()
    kinds = {(v.dtype, v.shape) if type(v) is np.ndarray and v.ndim else None for v in values}
    if len(kinds) == 1 and None not in kinds and not values[0].dtype.hasobject:
        return {"rows": pack(np.array(values))}
    return values


def unpack(packed: Any) -> Array:
    if type(packed) is tuple:
        return np.ndarray(packed[1], packed[0], bytearray(packed[2]))
    return trees.objects(unpack(packed["rows"]) if type(packed) is dict else packed)


def _fields(layout: Layout) -> list[tuple[tuple[int, ...], np.dtype[Any]]]:
    scalars = [((), np.dtype(kind)) for kind in (np.float64, bool, bool, np.int64)]
    return scalars + 2 * [(leaf.row_shape, leaf.dtype) for leaf in layout.leaves]


class Board:
    """One row per env. Numeric arrays lie in `buffer`, if there is one."""

    def __init__(self, layout: Layout, rows: int, buffer: Any = None) -> None:
        self._shared = buffer is not None
        arrays, offset = [], 0
        for shape, dtype in _fields(layout):
            if dtype.hasobject:
                arrays.append(np.empty(rows, object))
            elif buffer is None:
                arrays.append(np.zeros((rows, *shape), dtype))
            else:
                arrays.append(np.ndarray((rows, *shape), dtype, buffer, offset))
                offset += arrays[-1].nbytes + -arrays[-1].nbytes % _ALIGN
        self._name(arrays)

    @staticmethod
    def size(layout: Layout, rows: int) -> int:
        return sum(rows * math.prod(s) * d.itemsize + _ALIGN for s, d in _fields(layout))

    def _name(self, arrays: list[Array]) -> None:
        self._arrays = arrays
        self.rewards, self.terminated, self.truncated, self.steps, *leaves = arrays
        half = len(leaves) // 2
        self.observations, self.finals = leaves[:half], leaves[half:]
        unshared = [a.dtype.hasobject or not self._shared for a in arrays]
        self.carried = [array for array, carry in zip(arrays, unshared) if carry]
        self._carried_always = sum(unshared[: len(arrays) - half])

    def part(self, rows: range) -> Board:
        part = copy.copy(self)
        part._name([array[rows.start : rows.stop] for array in self._arrays])
        return part

    def done(self) -> Array:
        """Where the last step ended an episode."""
        done: Array = self.terminated | self.truncated
        return done

    def export(self, finals: bool) -> list[Any]:
        """What must travel on the pipe, as it is not in shared memory."""
        return [pack(a) for a in self.carried[: None if finals else self._carried_always]]

    def receive(self, exported: list[Any]) -> None:
        for array, packed in zip(self.carried, exported):
            array[...] = unpack(packed)
