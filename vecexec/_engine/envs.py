"""What a shard asks of its envs, be they single or batched."""

from __future__ import annotations

import abc
import contextlib
import logging
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from vecexec import _os
from vecexec._data.flat_space import FlatSpace, Unusable
from vecexec._data.infos import Infos
from vecexec._engine import gym_compat
from vecexec._engine.buffers import Results
from vecexec._engine.factory import EnvFactory
from vecexec._engine.messages import Description, Edit, Edited
from vecexec._engine.spaces import Refusal, Spaces
from vecexec._random.global_rng import Streams
from vecexec._sync import mirror
from vecexec._util import checks, trees
from vecexec._util.heartbeat import CLOSING, HEARTBEAT
from vecexec._util.trees import Array
from vecexec.errors import USER_ERRORS, EnvError

# Ascending rows, and their seeds. A list is quicker for few, and an array for many.
Rows = list[int] | Array
Seeds = Sequence[int | None] | Array


def agree(descriptions: Sequence[Description], starts: Iterable[int]) -> Description:
    """Check that the shards' envs have the same outlines, and keep each warning once."""
    first = descriptions[0].outlines[0]
    for description, start in zip(descriptions, starts):
        for index, found in enumerate(description.outlines, start):
            if found != first:
                raise EnvError(
                    f"has spaces of shapes {found}, but the first env has {first}.", index
                )
    notes = dict.fromkeys(note for each in descriptions for note in each.warnings)
    spaces_from: dict[int, Spaces] = {}
    for description in descriptions:
        for index, spaces in description.spaces_from.items():
            note_if_different(spaces_from, index, spaces)
    return descriptions[0]._replace(warnings=list(notes), spaces_from=spaces_from)


def note_if_different(spaces_from: dict[int, Spaces], index: int, spaces: Spaces) -> None:
    """Extend a `Description.spaces_from`."""
    last = next(reversed(spaces_from.values()), None)
    if last is None or not spaces.is_exactly(last):
        spaces_from[index] = spaces


def warn(description: Description) -> None:
    for note in description.warnings:
        checks.warn(note)


class Envs(abc.ABC):
    """Calls the envs `share`, and writes what they return into `results`.

    Rows count from the first of them. The shard has borrowed `np.random` around every method.
    """

    results: Results
    observations: FlatSpace
    actions: FlatSpace

    def __init__(self, factory: EnvFactory, share: range, streams: Streams) -> None:
        self.factory = factory
        self.share = share
        self.streams = streams
        self.envs: list[Any] = []
        self._unclosed = enumerate(self.envs)
        # Rows whose next reset gets a seed of ours, unless it brings one.
        self.first_seeds: dict[int, int] = {}
        # What tasks have made of rows' spaces, until the shard has reported it.
        self.new_spaces: dict[int, Spaces] = {}

    @abc.abstractmethod
    def build(self, key: int) -> Description:
        """Make the envs, whose constructors draw from streams under `key`."""

    @abc.abstractmethod
    def edit(self, edits: Sequence[Edit]) -> Edited:
        """Set tasks and attributes."""

    @abc.abstractmethod
    def reset(self, rows: Rows, seeds: Seeds, options: Sequence[Any]) -> Infos | None:
        """Return the infos."""

    @abc.abstractmethod
    def step(
        self, rows: Array | None, actions: list[Array], raw_infos: bool
    ) -> tuple[Infos | None, Rows]:
        """Step `rows`, or all for None, whose flags are clear. Return infos, and rows that ended.

        With `raw_infos`, the caller wants the infos as one dict per env in the end.
        """

    def attach(self, results: Results, observations: FlatSpace, actions: FlatSpace) -> None:
        self.results = results
        self.observations = observations
        self.actions = actions

    def classes(self) -> list[type]:
        """Those of the envs and their wrappers."""
        layers = (layer for env in self.envs for layer in gym_compat.layers(env))
        return list(dict.fromkeys(map(type, layers)))

    def apply(self, rows: Sequence[int], doing: str, request: bytes) -> list[Any]:
        """`request` is a pickled `(function, args)`, to be run as `function(env, *args)`."""
        results = []
        for row in rows:
            with self.calling(row, doing):
                function, args = mirror.load(request)
                results.append(trees.snapshot(function(self.envs[row], *args)))
        return results

    def close(self) -> None:
        """A call that is interrupted, or that interrupts another, closes no env a second time."""
        for row, env in self._unclosed:
            try:
                with HEARTBEAT.marked(CLOSING, self.share[row] + 1), self.calling(row, "close"):
                    getattr(env, "close", lambda: None)()
            except EnvError as error:
                logging.getLogger("vecexec").warning("%s", error)
            except _os.Overdue:
                continue  # the caller has warned of it
            except BaseException:
                logging.getLogger("vecexec").warning(
                    "The close() of env %d was cut short.", self.share[row]
                )
                raise
        self.envs.clear()

    @contextlib.contextmanager
    def calling(self, row: int, doing: str) -> Iterator[None]:
        """Around a call into an env: its own `np.random` stream, and its errors as ours."""
        try:
            self.streams.install(0 if self.factory.batched else row)
            yield
        except USER_ERRORS as error:
            raise self.blame(row, doing, error) from error
        finally:
            HEARTBEAT.beat()

    def blame(self, row: int, doing: str, error: BaseException) -> EnvError:
        index = self.share[row]
        if type(error) is Refusal:
            return EnvError(str(error), index)
        if isinstance(error, Unusable):
            blamed = EnvError(f"returned something unusable from {doing}: {error}.", index)
        else:
            blamed = EnvError(f"failed in {doing}", index).caused_by(error)
        blamed.doing = doing
        return blamed

    def limit_warnings(self, own: int | None) -> list[str]:
        limit = self.factory.limit
        if own is None or limit is None or own >= limit:
            return []
        return [
            f"The env's own TimeLimit of {own} steps is shorter than max_path_length={limit}, "
            f"so episodes end after {own} steps."
        ]
