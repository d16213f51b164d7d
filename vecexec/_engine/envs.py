"""What a shard asks of its envs, be they single or batched."""

from __future__ import annotations

import abc
import contextlib
import logging
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from gymnasium import Space

from vecexec._base import pickling, trees
from vecexec._base.heartbeat import HEARTBEAT
from vecexec._base.trees import Array
from vecexec._data.infos import Infos
from vecexec._data.layout import Layout, Unusable
from vecexec._engine.buffers import Results
from vecexec._engine.global_rng import Streams
from vecexec._engine.messages import Description, Edit
from vecexec._engine.source import Source
from vecexec.errors import USER_ERRORS, EnvError


def shapes(observation_space: Space[Any] | None, action_space: Space[Any] | None) -> Any:
    return {"observation": Layout(observation_space).shapes, "action": Layout(action_space).shapes}


def check_shapes(found: Any, expected: Any, index: int, other: str) -> None:
    if found != expected:
        raise EnvError(f"has spaces of shapes {found}, but {other} has {expected}.", index)


def agree(descriptions: Sequence[Description], starts: Iterable[int]) -> Description:
    """Check that the shards' envs have the same shapes, and keep each warning once."""
    for description, start in zip(descriptions, starts):
        for index, found in enumerate(description.shapes, start):
            check_shapes(found, descriptions[0].shapes[0], index, "the first env")
    notes = dict.fromkeys(note for each in descriptions for note in each.warnings)
    return descriptions[0]._replace(warnings=list(notes))


def warn(description: Description, stacklevel: int) -> None:
    """`stacklevel` is as it would be for `warnings.warn` in this function's place."""
    for note in description.warnings:
        warnings.warn(note, stacklevel=stacklevel + 1)


class Envs(abc.ABC):
    """Calls the envs `share`, and writes what they return into `results`.

    Rows count from the first of them. The shard has borrowed `np.random` around every method.
    """

    results: Results
    observations: Layout
    actions: Layout

    def __init__(self, source: Source, share: range, streams: Streams) -> None:
        self.source = source
        self.share = share
        self.streams = streams
        self.envs: list[Any] = []
        # Rows whose next reset gets a seed of ours, unless it brings one.
        self.first_seeds: dict[int, int] = {}

    @abc.abstractmethod
    def build(self, key: int) -> Description:
        """Make the envs, whose constructors draw from streams under `key`."""

    @abc.abstractmethod
    def edit(self, edits: Sequence[Edit], reseed: bool) -> list[int]:
        """Set tasks and attributes. Return the rows that got another env.

        With `reseed`, whatever a hook draws from `np.random` depends on the task alone.
        """

    @abc.abstractmethod
    def reset(self, rows: list[int], seeds: Sequence[Any], options: Sequence[Any]) -> Infos | None:
        """Return the infos."""

    @abc.abstractmethod
    def step(
        self, rows: Array | None, actions: list[Array], raw_infos: bool
    ) -> tuple[Infos | None, list[int]]:
        """Step `rows`, or all for None, whose flags are clear. Return infos, and rows that ended.

        With `raw_infos`, the caller wants the infos as one dict per env in the end.
        """

    def attach(self, results: Results, observations: Layout, actions: Layout) -> None:
        self.results = results
        self.observations = observations
        self.actions = actions

    def apply(self, rows: Sequence[int], doing: str, request: bytes) -> list[Any]:
        """`request` is a pickled `(function, args)`, to be run as `function(env, *args)`."""
        results = []
        for row in rows:
            with self.calling(row, doing):
                function, args = pickling.loads(request)
                results.append(trees.snapshot(function(self.envs[row], *args)))
        return results

    def close(self) -> None:
        envs, self.envs = self.envs, []
        for row, env in enumerate(envs):
            try:
                with self.calling(row, "close"):
                    getattr(env, "close", lambda: None)()
            except EnvError as error:
                logging.getLogger("vecexec").warning("%s", error)

    @contextlib.contextmanager
    def calling(self, row: int, doing: str) -> Iterator[None]:
        """Around a call into an env: its own `np.random` stream, and its errors as ours."""
        try:
            self.streams.install(0 if self.source.batched else row)
            yield
        except USER_ERRORS as error:
            raise self.blame(row, doing, error) from error
        finally:
            HEARTBEAT.beat()

    def blame(self, row: int, doing: str, error: BaseException) -> EnvError:
        index = self.share[row]
        if isinstance(error, Unusable):
            blamed = EnvError(f"returned something unusable from {doing}: {error}.", index)
        else:
            blamed = EnvError(f"failed in {doing}", index).caused_by(error)
        blamed.doing = doing
        return blamed

    def limit_warnings(self, own: int | None) -> list[str]:
        limit = self.source.limit
        if own is None or limit is None or own >= limit:
            return []
        return [
            f"The env's own TimeLimit of {own} steps is shorter than max_path_length={limit}, "
            f"so episodes end after {own} steps."
        ]
