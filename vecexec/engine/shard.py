"""The step counters, the path length limit and the auto-reset rule, for every back end."""

from __future__ import annotations

from collections.abc import Sequence
from time import perf_counter
from typing import Any

import numpy as np

from vecexec import machine, seeding, wire
from vecexec.engine.batch import Batch
from vecexec.engine.block import Block, Description, Edit
from vecexec.engine.board import Board, unpack
from vecexec.engine.recipe import Recipe
from vecexec.engine.singles import Singles
from vecexec.layout import Layout
from vecexec.table import Columns, Table
from vecexec.trees import Array
from vecexec.workers.host import in_worker
from vecexec.workers.memory import Region

# The values of Gymnasium's AutoresetMode. They pickle quicker than its members.
SAME_STEP, NEXT_STEP, DISABLED = "SameStep", "NextStep", "Disabled"

# Step infos, rows that were reset, their infos, rows that were lost, the board, seconds taken
Stepped = tuple[Columns, list[int], Columns, list[int], list[Any], float]


class Shard:
    """The envs `share`, all in one process. Rows count from the first of them."""

    def __init__(self, recipe: Recipe, share: range, root: int, generation: int) -> None:
        self.block: Block = (Batch if recipe.batched else Singles)(recipe, share)
        self._limit = recipe.limit
        self._size = len(share)
        self._ended: list[int] = []  # rows whose flags are set on the board
        self._lost: set[int] = set()
        self._clear_steps = 0  # no env reaches the limit within so many steps
        self._ones = np.ones(self._size, np.int64)
        self._remote = False
        crowded = machine.CROWDED.set(in_worker() or len(share) < recipe.size)
        self._process_key = seeding.branch(root, seeding.PROCESSES, share.start, generation)
        self.seed_process()
        try:
            self._description = self.block.build(seeding.branch(root, seeding.CONSTRUCTORS))
        except BaseException:
            self.close()
            raise
        finally:
            machine.CROWDED.reset(crowded)
        self.seed_process()

    def seed_process(self) -> None:
        """Called again after anything that may have imported torch."""
        if in_worker():
            seeding.seed_process(self._process_key)

    def describe(self) -> Description:
        return self._description

    def attach(
        self,
        place: Board | tuple[Region | None, int, range],
        layouts: tuple[Layout, Layout],
        key: int | None,
    ) -> None:
        """Take a place on the board. With `key`, each env's first reset is seeded from it."""
        if isinstance(place, Board):
            self._board = place
        else:
            region, total, rows = place
            self._remote = True
            if region is None:
                self._board = Board(layouts[0], self._size)
            else:
                self._board = Board(layouts[0], total, region.buffer).part(rows)
        self.block.attach(self._board, *layouts)
        if key is not None:
            seeds = (seeding.env_seed(seeding.child(key, index)) for index in self.block.share)
            self.block.first_seeds = dict(enumerate(seeds))

    def take_over(self, observations: list[Array], done: Array) -> None:
        """Stand in for a lost shard. Its running episodes end as truncated at the next step."""
        board = self._board
        for array, last in zip(board.observations, observations):
            array[...] = last
        board.terminated[...] = False
        board.truncated[...] = done
        self._ended = np.flatnonzero(done).tolist()
        self._lost = set(range(self._size))

    def edit(self, edits: Sequence[Edit], reseed: bool = False) -> list[int]:
        return self.block.edit(edits, reseed) if edits else []

    def apply(self, rows: Sequence[int], doing: str, request: bytes) -> list[Any]:
        return self.block.apply(rows, doing, request)

    def reset(
        self, rows: list[int], seeds: list[int | None], options: list[bytes | None]
    ) -> tuple[Columns, list[Any]]:
        board = self._board
        infos = self._restart(rows, seeds, [data and wire.loads(data) for data in options])
        where = np.array(rows)
        board.terminated[where] = board.truncated[where] = False
        self._ended = board.done().nonzero()[0].tolist()
        return infos, board.export(False) if self._remote else []

    def _restart(self, rows: list[int], seeds: list[int | None], options: list[Any]) -> Columns:
        first = self.block.first_seeds
        if first:
            seeds = [first.get(row) if seed is None else seed for row, seed in zip(rows, seeds)]
        infos = self.block.reset(rows, seeds, options)
        for row in rows if first else ():
            first.pop(row, None)
        if self._lost:
            self._lost.difference_update(rows)
        self._board.steps.put(rows, 0)
        return infos

    def step(self, rows: Any, actions: list[Any], mode: str, raw_infos: bool) -> Stepped:
        """Step `rows`, or all envs for None, and reset those that `mode` says to."""
        start = perf_counter()
        board = self._board
        if self._remote:
            rows, actions = rows and unpack(rows), list(map(unpack, actions))
        due = self._ended if mode == NEXT_STEP else []
        if self._ended:
            board.terminated.fill(False)
            board.truncated.fill(False)

        # Envs that ended in the last step, or were lost with their worker, sit this one out.
        lost = sorted(self._lost.difference(due)) if self._lost else []
        if due or lost:
            infos, ended = self._step_around(due + lost, rows, actions, raw_infos)
            board.steps.put(due, -1)
            if lost:
                board.truncated[lost] = True
                ended = sorted(ended + lost)
        else:
            infos, ended = self.block.step(rows, actions, raw_infos)

        # Counting idle envs too is quicker, and they are reset before they step again.
        board.steps += self._ones
        if self._limit is not None:
            self._clear_steps -= 1
            if self._clear_steps < 0:
                ended = self._truncate(self._limit, rows)
        self._ended = ended

        if mode == SAME_STEP and ended:
            due = ended
            for final, observation in zip(board.finals, board.observations):
                for row in ended:
                    final[row] = observation[row]
        reset_infos = self._restart(due, [None] * len(due), [None] * len(due)) if due else {}
        exported = board.export(bool(due)) if self._remote and board.carried else []
        return infos, due, reset_infos, lost, exported, perf_counter() - start

    def _truncate(self, limit: int, rows: Array | None) -> list[int]:
        """Truncate the envs at the limit. Return all that have ended."""
        board = self._board
        which = slice(None) if rows is None else rows
        steps = board.steps[which]
        board.truncated[which] |= steps >= limit
        self._clear_steps = limit - 1 - int(steps.max())
        return board.done().nonzero()[0].tolist()

    def _step_around(
        self, resting: list[int], rows: Array | None, actions: list[Array], raw_infos: bool
    ) -> tuple[Columns, list[int]]:
        """Step all but the `resting` envs, which get no reward and no info."""
        moving = np.ones(self._size, bool)
        where = np.array(resting)
        moving[where], self._board.rewards[where] = False, 0.0
        moving = moving if rows is None else moving[rows]
        some = moving.nonzero()[0] if rows is None else rows[moving]
        infos, ended = self.block.step(some, [array[moving] for array in actions], raw_infos)
        if infos:
            infos = Table(len(some), infos).take(np.where(moving, moving.cumsum() - 1, -1)).columns
        return infos, ended

    def close(self) -> None:
        self.block.close()
