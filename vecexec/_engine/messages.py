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

# In the mode PLANNED, a step has an extra input, the "next episodes", with these two columns. If an
# env's episode ends after fewer than BOUND steps, the env is reset with SEED.
SEED, BOUND = 0, 1


class Description(NamedTuple):
    """What a shard reports about its envs once it has built them."""

    metadata: dict[str, Any]
    render_mode: str | None
    warnings: list[str]
    # By env index. It has the first env, and each env whose spaces differ from the one before it.
    spaces_from: dict[int, Spaces]
    classes: Sequence[str] = ()  # of the envs and their wrappers, as "module:name"
    constructors_draw: bool = False  # whether any has drawn from `np.random`, `random` or torch
    # The distinct checksums of what the constructors drew. None stands for no draws, or a clone.
    draws: frozenset[int | None] = frozenset()
    sources: Source = Source.NOTHING  # the generators for which some env has streams
    back_end: str = ""  # what steps the envs and why, in words

    @property
    def spaces(self) -> Spaces:
        """The spaces of the first env."""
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


# A value on its way to an env: a pickle, a numeric array that nobody changes, or an immutable.
Frozen = bytes | Array | Any


def thaw(data: Frozen) -> Any:
    """Return a private copy of the value that `data` holds."""
    return mirror.load(data) if type(data) is bytes else trees.snapshot(data)


def thaw_each(values: Sequence[Frozen]) -> list[Any]:
    """Thaw values for the rows of a batched env. Rows with the same value share one copy."""
    distinct = dict(zip(map(id, values), values))
    thawed = {key: thaw(value) for key, value in distinct.items()}
    return [thawed[id(value)] for value in values]


# An edit is (row, name, value, seed). `name` is an attribute's, or None for the task. `seed` seeds
# what `set_task` draws, and None means that it must not draw. A message can hold thousands of
# edits, and a plain tuple pickles four times faster than a named one.
Edit = tuple[int, str | None, Frozen, int | None]


class Report(NamedTuple):
    """What has happened to a shard's rows in a reset or an edit."""

    swapped: list[int]  # the rows whose env a task hook has replaced
    spaces: dict[int, Spaces]  # by row, the spaces that have changed
    failures: dict[int, EnvError]  # by row, with on_error="skip"


class LastSeen(NamedTuple):
    """Some envs between two steps, as the caller last saw them."""

    observations: list[Array]
    done: Array
    steps: Array


class StepCommand(NamedTuple):
    """The order to step, for a shard that finds the inputs in the buffers."""

    autoreset: Autoreset
    raw_infos: bool
    schemas: tuple[int, int]  # the numbers of the shared schemas of step infos and reset infos
    dtypes: tuple[str, ...]  # one for each input
    rows: Array | None  # None means all rows of the shard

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


# For most steps, a shard's whole answer is these three bits.
EVENTFUL = 1  # some episode ended or began
INFOS = 2  # the infos of all envs that moved are in their table
RESET_INFOS = 4  # the infos of all envs that were reset are in their table

# The shard sends `ANSWERS[bits]`, and the engine reads the bits as `answer[1]`.
ANSWERS = [RAW + bytes([bits]) for bits in range(8)]


class StepReply(NamedTuple):
    """A shard's answer to a step, when the three bits are not enough."""

    bits: int
    infos: Infos | None  # of the envs that moved, unless they are in the table
    reset_infos: Infos | None
    lost: Sequence[int]  # rows whose episode was lost with a worker
    carried: Sequence[Any]  # results that are not in shared memory
    failures: dict[int, EnvError]  # by row, with on_error="skip"


Answer = bytes | StepReply
