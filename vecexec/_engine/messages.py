"""What the engine and its shards tell each other. docs/architecture.md has an overview."""

from __future__ import annotations

import enum
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

from gymnasium import Space

from vecexec import _os
from vecexec._base.trees import Array
from vecexec._data.infos import Infos
from vecexec._data.records import Records, described


class Rule(enum.IntEnum):
    """What a shard does with an env whose episode ends. The first three are Gymnasium's modes."""

    SAME_STEP = 0  # reset it at once
    NEXT_STEP = 1  # reset it in place of its next step
    DISABLED = 2  # nothing
    PLANNED = 3  # reset it at once, if the step came with a next episode for it


SAME_STEP, NEXT_STEP, DISABLED, PLANNED = Rule

# The columns of the input "next episodes", which comes with the rule PLANNED: the env is reset
# with the seed if its episode ends after fewer steps than the bound.
SEED, BOUND = 0, 1


class Description(NamedTuple):
    """What a shard says of its envs once it has built them."""

    observation_space: Space[Any] | None
    action_space: Space[Any] | None
    metadata: dict[str, Any]
    render_mode: str | None
    shapes: list[Any]  # of each env's observations and actions
    warnings: list[str]


class Place(NamedTuple):
    """Where in the buffers a shard in a worker has its rows."""

    region: _os.Region | None  # None without shared memory
    total_rows: int
    shard: int
    share: range


# A row, the name of an attribute or None for the task, and the pickled value. There can be
# thousands in a message, and a plain tuple pickles four times quicker than a named one.
Edit = tuple[int, str | None, bytes]


class Snapshot(NamedTuple):
    """Some envs between two steps, as the caller last saw them."""

    observations: list[Array]
    done: Array
    steps: Array


class Signal(NamedTuple):
    """The order to step, for a shard that finds the inputs in shared memory."""

    rule: Rule
    raw_infos: bool
    dtypes: tuple[str, ...]  # of the inputs

    def encode(self) -> bytes:
        """For all of a shard's rows. For some, `encode_rows` follows."""
        return f"{self.rule:d} {self.raw_infos:d} {' '.join(self.dtypes)};".encode()

    @staticmethod
    def decode(data: bytes) -> Signal:
        rule, raw_infos, *dtypes = data.decode().split()
        return Signal(Rule(int(rule)), raw_infos == "1", tuple(dtypes))


def encode_rows(rows: Array, alone: bool) -> bytes:
    """`alone`: no other step of this shard is in flight, so its info area is free."""
    return bytes([alone]) + rows.tobytes()


class Report(NamedTuple):
    """What a shard says of a step besides what is in the buffers.

    Most steps need less than this. A shard then answers with `QUIET` or `ENDED`, or with what
    `write_infos` returns.
    """

    eventful: bool  # some episode ended or began
    infos: Infos | None  # of the envs that moved
    reset_infos: Infos | None  # of those that were reset
    lost: Sequence[int] = ()  # rows whose episode was lost with a worker
    carried: Sequence[Any] = ()  # results that are not in shared memory


QUIET = b""  # no infos, and no episode ended or began
ENDED = b"!"  # no infos, but some did

# `eventful`, and for the infos and the reset infos the length of their description and their rows.
_INFOS_WRITTEN = struct.Struct("=?IIII")


def write_infos(report: Report, area: memoryview) -> bytes | Report:
    """Put regular infos into the area and return a few bytes. Any other report stays as it is."""
    if report.lost or report.carried:
        return report
    chunks, sizes = [], []
    for infos in (report.infos, report.reset_infos):
        if infos is None:
            sizes += [0, 0]
        elif type(infos) is Records and not infos.objects:
            chunks += [infos.form.description, infos.data]
            sizes += [len(infos.form.description), infos.size]
        else:
            return report
    data = b"".join(chunks)
    if len(data) > len(area):
        return report
    area[: len(data)] = data
    return _INFOS_WRITTEN.pack(report.eventful, *sizes)


def read_infos(answer: bytes, area: memoryview) -> Report:
    """The reverse of `write_infos`. The records are views, good until the shard's next step."""
    eventful, *sizes = _INFOS_WRITTEN.unpack(answer)
    found: list[Records | None] = []
    offset = 0
    for length, rows in (sizes[:2], sizes[2:]):
        if not rows:
            found.append(None)
            continue
        start = offset + length
        form = described(area[offset:start].tobytes())
        offset = start + rows * form.dtype.itemsize
        found.append(Records(form, rows, area[start:offset], []))
    return Report(eventful, found[0], found[1])
