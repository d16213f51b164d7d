"""What the engine and its shards tell each other. docs/architecture.md has an overview."""

from __future__ import annotations

import enum
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from vecexec._data.infos import Infos
from vecexec._engine.spaces import Spaces
from vecexec._globals import mirror
from vecexec._random.streams import Source
from vecexec._util import trees
from vecexec._util.trees import Array
from vecexec._workers.server import RAW
from vecexec.errors import EnvError


class Autoreset(enum.IntEnum):
    """What a shard does with an env whose episode ends. The first three are Gymnasium's modes."""

    SAME_STEP = 0  # reset it at once
    NEXT_STEP = 1  # reset it in place of its next step
    DISABLED = 2  # nothing
    PLANNED = 3  # reset it at once, if the step came with a next episode for it


SAME_STEP, NEXT_STEP, DISABLED, PLANNED = Autoreset

# The columns of the input "next episodes", which comes with the mode PLANNED: the env is reset
# with the seed if its episode ends after fewer steps than the bound.
SEED, BOUND = 0, 1


class Description(NamedTuple):
    """What a shard says of its envs once it has built them."""

    metadata: dict[str, Any]
    render_mode: str | None
    warnings: list[str]
    spaces_from: dict[int, Spaces]  # by env: the first one's, and where they differ from the last
    classes: Sequence[str] = ()  # of the envs and their wrappers, as "module:name"
    constructors_draw: bool = False  # from `np.random`, `random` or torch
    # One checksum of what each constructor has drawn, unless its env is a clone.
    draws: frozenset[int | None] = frozenset()
    sources: Source = Source.NOTHING  # for which some env has streams
    back_end: str = ""  # what steps the envs and why, in words

    @property
    def spaces(self) -> Spaces:
        """The first env's."""
        return next(iter(self.spaces_from.values()))

    def check_tasks(self, tasks: Iterable[Any]) -> None:
        """Refuse an integer, if it may be an index into a list that differs from env to env."""
        for task in tasks if len(self.draws) > 1 else ():
            if isinstance(task, int | np.integer) and not isinstance(task, bool):
                raise ValueError(
                    f"tasks must not be integers for these envs, got {task}. Their constructors "
                    "have drawn different random numbers, so an index into a list that they have "
                    "drawn would mean another task in each env. Pass an instance as env, whose "
                    "clones share its list, or draw the list from a seed of its own, as with "
                    "np.random.default_rng(0). If the tasks are no indices, pass them as floats."
                )

    def spaces_as_built(self, index: int) -> Spaces:
        return self.spaces_from[max(start for start in self.spaces_from if start <= index)]


# A value for an env: its pickle, an array of numbers that nobody changes, or what nobody can.
Frozen = bytes | Array | Any


def thaw(data: Frozen) -> Any:
    return mirror.load(data) if type(data) is bytes else trees.snapshot(data)


def thaw_each(values: Sequence[Frozen]) -> list[Any]:
    """For the rows of a batched env, which may share one object."""
    distinct = dict(zip(map(id, values), values))
    thawed = {key: thaw(value) for key, value in distinct.items()}
    return [thawed[id(value)] for value in values]


# A row, the name of an attribute or None for the task, the value, and the seed of what
# `set_task` draws, or None if it must not. There can be thousands in a message, and a plain tuple
# pickles four times quicker than a named one.
Edit = tuple[int, str | None, Frozen, int | None]


class Report(NamedTuple):
    """What has happened to a shard's rows in a reset or an edit."""

    swapped: list[int]  # they have another env now
    spaces: dict[int, Spaces]  # that have changed
    failures: dict[int, EnvError]  # with on_error="skip"


class LastSeen(NamedTuple):
    """Some envs between two steps, as the caller last saw them."""

    observations: list[Array]
    done: Array
    steps: Array


class StepCommand(NamedTuple):
    """The order to step, for a shard that finds the inputs in the buffers."""

    autoreset: Autoreset
    raw_infos: bool
    schemas: tuple[int, int]  # the numbers of those shared for infos and reset infos
    dtypes: tuple[str, ...]  # of the inputs
    rows: Array | None  # None for all that the shard has

    def encode(self) -> bytes:
        words = [int(self.autoreset), int(self.raw_infos), *self.schemas, *self.dtypes]
        rows = b"" if self.rows is None else self.rows.tobytes()
        return " ".join(map(str, words)).encode() + b";" + rows

    @staticmethod
    def decode(data: bytes) -> StepCommand:
        words, _, rows = data.partition(b";")
        autoreset, raw_infos, infos, reset_infos, *dtypes = words.decode().split()
        return StepCommand(
            Autoreset(int(autoreset)),
            raw_infos == "1",
            (int(infos), int(reset_infos)),
            tuple(dtypes),
            np.frombuffer(rows, np.intp) if rows else None,
        )


# What a shard has to say of most steps fits into these bits.
EVENTFUL = 1  # some episode ended or began
INFOS = 2  # the infos of all envs that moved are in their table
RESET_INFOS = 4  # and so are those of all that were reset

# It then answers with `ANSWERS[bits]`, and `answer[1]` gives them back.
ANSWERS = [RAW + bytes([bits]) for bits in range(8)]


class StepReply(NamedTuple):
    """The answer for a step of which there is more to say."""

    bits: int
    infos: Infos | None  # of the envs that moved, unless they are in the table
    reset_infos: Infos | None
    lost: Sequence[int]  # rows whose episode was lost with a worker
    carried: Sequence[Any]  # results that are not in shared memory
    failures: dict[int, EnvError]  # by row, with on_error="skip"


Answer = bytes | StepReply
