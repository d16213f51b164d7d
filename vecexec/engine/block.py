"""What a shard asks of its envs, be they single or batched."""

from __future__ import annotations

import abc
import contextlib
import logging
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space

from vecexec import seeding, trees, wire
from vecexec.engine.board import Board
from vecexec.engine.recipe import Recipe
from vecexec.errors import USER_ERRORS, EnvError
from vecexec.layout import Layout, Unusable
from vecexec.table import Columns
from vecexec.trees import Array
from vecexec.workers.host import PULSE

# (row, name of an attribute or None for the task, pickled value)
Edit = tuple[int, str | None, bytes]


class Description(NamedTuple):
    observation_space: Space[Any] | None
    action_space: Space[Any] | None
    metadata: dict[str, Any]
    render_mode: str | None
    shapes: list[Any]  # of each env's observations and actions
    warnings: list[str]


def shapes(observation_space: Space[Any] | None, action_space: Space[Any] | None) -> Any:
    return {"observation": Layout(observation_space).shapes, "action": Layout(action_space).shapes}


def check_shapes(found: Any, expected: Any, index: int, other: str) -> None:
    if found != expected:
        raise EnvError(f"has spaces of shapes {found}, but {other} has {expected}.", index)


class Block(abc.ABC):
    """Calls envs and writes what they return on the board. `rows=None` means all of them."""

    board: Board
    observations: Layout
    actions: Layout

    def __init__(self, recipe: Recipe, share: range) -> None:
        self.recipe = recipe
        self.share = share
        self.envs: list[Any] = []
        self.streams: list[Any] = []
        # Rows whose next reset gets a seed of ours, unless it brings one.
        self.first_seeds: dict[int, int] = {}

    def attach(self, board: Board, observations: Layout, actions: Layout) -> None:
        self.board, self.observations, self.actions = board, observations, actions

    def blame(self, row: int, doing: str, error: BaseException) -> EnvError:
        if isinstance(error, Unusable):
            return EnvError(f"returned something unusable from {doing}: {error}.", self.share[row])
        return EnvError(f"failed in {doing}", self.share[row]).caused_by(error)

    @contextlib.contextmanager
    def calling(self, row: int, doing: str) -> Iterator[None]:
        """Around a call into an env: its own `np.random` stream, and its errors as ours."""
        callers = seeding.installed()
        try:
            seeding.install(self.streams[row % len(self.streams)])
            yield
        except USER_ERRORS as error:
            raise self.blame(row, doing, error) from error
        finally:
            seeding.install(callers)
            PULSE.beat()

    def new_stream(self, key: int) -> None:
        self.streams.append(np.random.MT19937(key))

    def limit_warnings(self, own: int | None) -> list[str]:
        limit = self.recipe.limit
        if own is None or limit is None or own >= limit:
            return []
        return [
            f"The env's own TimeLimit of {own} steps is shorter than max_path_length={limit}, "
            f"so episodes end after {own} steps."
        ]

    def apply(self, rows: Sequence[int], doing: str, request: bytes) -> list[Any]:
        """`request` is a pickled `(function, args)`, to be run as `function(env, *args)`."""
        results = []
        for row in rows:
            with self.calling(row, doing):
                function, args = wire.loads(request)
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

    @abc.abstractmethod
    def build(self, key: int) -> Description:
        """Make the envs, whose constructors draw from streams under `key`."""

    @abc.abstractmethod
    def edit(self, edits: Sequence[Edit], reseed: bool) -> list[int]:
        """Set tasks and attributes. Return the rows that got another env.

        With `reseed`, whatever a hook draws from `np.random` depends on the task alone.
        """

    @abc.abstractmethod
    def reset(self, rows: list[int], seeds: Sequence[Any], options: Sequence[Any]) -> Columns:
        """Return the infos."""

    @abc.abstractmethod
    def step(
        self, rows: Array | None, actions: list[Array], raw_infos: bool
    ) -> tuple[Columns, list[int]]:
        """Return the infos, and the rows that ended. The flags on the board have been cleared.

        With `raw_infos`, the caller wants the infos as one dict per env in the end.
        """
