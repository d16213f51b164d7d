"""The arrays through which actions reach the shards and results come back.

The arrays lie in shared memory where that is available. Without it, a shard has arrays of its own,
and the rows that changed are *carried*, which means sent inside the messages. Observations that are
not numbers are always carried.
"""

from __future__ import annotations

import copy
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from vecexec import _os
from vecexec._data.flat_space import FlatSpace
from vecexec._data.records import MAX_RECORD, InfoSchema, Records, described
from vecexec._util import checks, trees
from vecexec._util.trees import Array

_ALIGN = 64  # a cache line
_HEADER = 1 << 14  # the bytes in front of an info table that describe its schema

# The dtypes that actions can have in shared memory, each with its name in a `StepCommand`.
ACTION_DTYPES = {np.dtype(code): np.dtype(code).str for code in "?bhiqBHIQefd"}


def _padded(size: int) -> int:
    return size + -size % _ALIGN


def _result_fields(space: FlatSpace) -> list[tuple[tuple[int, ...], np.dtype[Any]]]:
    """Return the row shape and the dtype of each array of `Results`."""
    scalars = [((), np.dtype(kind)) for kind in (np.float64, bool, bool, bool, np.int64)]
    return scalars + 2 * [(leaf.row_shape, leaf.dtype) for leaf in space.leaves]


class Results:
    """Each env's latest results, one row per env. Numeric arrays lie in `memory`.

    If `shared` is false, the process at the other end of the pipe has its own `Results`.

    Attributes:
        rewards, terminated, truncated, done: the results of the env's last step. A reset outside a
            step clears the flags.
        steps: the number of steps that the env has taken in its episode.
        observations: an array for each leaf of the space.
        finals: for each leaf, the last observation of the env's last finished episode.
    """

    def __init__(self, space: FlatSpace, rows: int, memory: memoryview, shared: bool) -> None:
        self._shared = shared
        arrays, offset = [], 0
        for shape, dtype in _result_fields(space):
            if dtype.hasobject:
                arrays.append(np.empty(rows, object))
            else:
                arrays.append(np.ndarray((rows, *shape), dtype, memory, offset))
                offset += _padded(arrays[-1].nbytes)
        self._name(arrays)

    @staticmethod
    def size(space: FlatSpace, rows: int) -> int:
        fields = _result_fields(space)
        return sum(_padded(rows * math.prod(shape) * dtype.itemsize) for shape, dtype in fields)

    @staticmethod
    def check_size(space: FlatSpace, rows: int) -> None:
        checks.fits(f"The observations of {rows:,} envs", Results.size(space, rows))

    def _name(self, arrays: list[Array]) -> None:
        self._arrays = arrays
        self.rewards, self.terminated, self.truncated, self.done, *rest = arrays
        self.steps, *leaves = rest
        half = len(leaves) // 2
        self.observations, self.finals = leaves[:half], leaves[half:]
        self.carried = self._unshared(arrays[:-half])
        self._carried_with_finals = self._unshared(arrays)

    def _unshared(self, arrays: list[Array]) -> list[Array]:
        return [array for array in arrays if array.dtype.hasobject or not self._shared]

    def part(self, share: range) -> Results:
        """Return a view of the rows in `share`."""
        part = copy.copy(self)
        part._name([array[share.start : share.stop] for array in self._arrays])
        return part

    def set_flags(self, rows: Array | None, terminated: Array, truncated: Array) -> Any:
        """Store the flags of a step of `rows` (None means all), and return the rows that ended.

        The flags of those rows must be false beforehand.
        """
        none = bytes(len(terminated))  # comparing bytes is quicker than `any`
        has_truncated = truncated.tobytes() != none
        if not has_truncated and terminated.tobytes() == none:
            return []
        where = ... if rows is None else trees.index_of(rows)
        self.terminated[where] = done = terminated
        if has_truncated:
            self.truncated[where] = truncated
            done = np.logical_or(terminated, truncated)
        self.done[where] = done
        ended = done.nonzero()[0]
        return ended if rows is None else rows[ended]

    def export(self, rows: Any, finals: bool) -> list[Any]:
        """Return the carried results of `rows` (None means all), packed for a message."""
        arrays = self._carried_with_finals if finals else self.carried
        return [_pack(array if rows is None else array[rows]) for array in arrays]

    def accept(self, rows: Any, exported: Sequence[Any]) -> None:
        """Store what `export` returned in the other process."""
        for array, packed in zip(self._carried_with_finals, exported):
            array[slice(None) if rows is None else rows] = _unpack(packed)


def _pack(array: Array) -> Any:
    """Convert an array to built-in types, which pickle several times faster."""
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
    """The inputs of a step: an array for each leaf of the actions, then the next episodes.

    Actions keep the dtype that the caller gave them. So each input has four areas in a row, for
    items of 1, 2, 4 and 8 bytes. Steps of different envs can then be under way with different
    dtypes, and each uses a plain contiguous array. Pages that are never touched take no memory.
    """

    def __init__(self, space: FlatSpace, rows: int, memory: memoryview) -> None:
        self._shapes = self._shapes_of(space, rows)
        self._memory = memory

    @staticmethod
    def _shapes_of(space: FlatSpace, rows: int) -> list[tuple[int, ...]]:
        return [*((rows, *leaf.row_shape) for leaf in space.leaves), (rows, 2)]

    @staticmethod
    def size(space: FlatSpace, rows: int) -> int:
        shapes = Inputs._shapes_of(space, rows)
        return sum((1 + 2 + 4 + 8) * _padded(math.prod(shape)) for shape in shapes)

    def arrays(self, dtypes: Sequence[str]) -> list[Array]:
        """Return views of the first `len(dtypes)` inputs, with those dtypes."""
        arrays, offset = [], 0
        for shape, name in zip(self._shapes, dtypes):
            dtype, count = np.dtype(name), _padded(math.prod(shape))
            narrower = dtype.itemsize - 1  # the sum of the widths before this one
            arrays.append(np.ndarray(shape, dtype, self._memory, offset + narrower * count))
            offset += (1 + 2 + 4 + 8) * count
        return arrays


class SharedSchema(NamedTuple):
    """The schema of an `InfoTable`. It is replaced as a whole, so Ctrl-C cannot split it."""

    number: int  # 0 means that there is no schema
    schema: InfoSchema | None
    records: Array  # one `schema.item` for each env


class InfoTable:
    """Holds each env's info as a record of fixed size, so that infos need no pickling.

    Once all rows of a step have returned infos of one schema, the engine *shares* that schema by
    writing it in front of the records. Its commands then carry the schema's number, and a shard
    whose infos have that schema writes them here.
    """

    def __init__(self, rows: int, memory: memoryview) -> None:
        self._rows = rows
        self._header = memory[:_HEADER]
        self._memory = memory[_HEADER:]
        self._none = self.shared = SharedSchema(0, None, np.empty(rows, np.uint8))

    @staticmethod
    def size(rows: int) -> int:
        return _HEADER + _padded(min(rows * MAX_RECORD, max(rows * 256, 1 << 24)))

    def share(self, schema: InfoSchema) -> bool:
        """Share `schema` if it is new and fits, and return whether that happened.

        No step that uses the old schema may be under way.
        """
        if schema is self.shared.schema:
            return False
        number = self.shared.number + 1
        header = b"%d %b" % (number, schema.description)
        if len(header) > _HEADER or self._rows * schema.dtype.itemsize > len(self._memory):
            return False
        self._header[:] = header.ljust(_HEADER)
        self.shared = self._shared_schema(number, schema)
        return True

    def look_up(self, number: int) -> SharedSchema:
        """Return the schema with the number that a command gave, or else the empty schema."""
        if number and number != self.shared.number:
            found, _, description = self._header.tobytes().rstrip().partition(b" ")
            self.shared = self._shared_schema(int(found), described(description))
        return self.shared if number == self.shared.number else self._none

    def _shared_schema(self, number: int, schema: InfoSchema) -> SharedSchema:
        records = np.ndarray(self._rows, schema.item, self._memory)
        return SharedSchema(number, schema, records)

    def write(self, rows: Array | list[int], infos: Records) -> None:
        self.shared.records.put(rows, np.frombuffer(infos.data, infos.schema.item))

    def read(self, rows: Array) -> Records:
        """Return a copy of the records of `rows`, which must be ascending."""
        _, schema, records = self.shared
        assert schema is not None
        some = records if len(rows) == self._rows else records.take(rows)
        return Records(schema, len(rows), some.tobytes())


class Buffers:
    """The results, the inputs, and the tables of step infos and reset infos, for `rows` envs.

    They lie in the shared `region` if there is one, and otherwise in this process's own memory.
    """

    def __init__(
        self, observations: FlatSpace, actions: FlatSpace, rows: int, region: _os.Region | None
    ) -> None:
        sizes = self._sizes(observations, actions, rows)
        memory = memoryview(region.buffer) if region else np.zeros(sum(sizes), np.uint8).data
        cuts = itertools.pairwise([0, *itertools.accumulate(sizes)])
        results, inputs, infos, reset_infos = (memory[start:stop] for start, stop in cuts)
        self.results = Results(observations, rows, results, shared=region is not None)
        self.inputs = Inputs(actions, rows, inputs)
        self.infos = InfoTable(rows, infos)
        self.reset_infos = InfoTable(rows, reset_infos)

    @staticmethod
    def _sizes(observations: FlatSpace, actions: FlatSpace, rows: int) -> list[int]:
        table = InfoTable.size(rows)
        return [Results.size(observations, rows), Inputs.size(actions, rows), table, table]

    @staticmethod
    def size(observations: FlatSpace, actions: FlatSpace, rows: int) -> int:
        return sum(Buffers._sizes(observations, actions, rows))
