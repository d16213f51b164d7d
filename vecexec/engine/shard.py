"""The step counters, the path length limit and the auto-reset rule, for every back end."""

from __future__ import annotations

import time
from collections.abc import Sequence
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

_NONE = np.empty(0, np.intp)


class Shard:
    """The envs `share`, all in one process. Rows count from the first of them."""

    def __init__(self, recipe: Recipe, share: range, root: int, generation: int) -> None:
        self.block: Block = (Batch if recipe.batched else Singles)(recipe, share)
        self._limit = recipe.limit
        self._size = len(share)
        self._lost: Array | None = None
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
        self._lost = np.ones(self._size, bool)

    def edit(self, edits: Sequence[Edit], key: int | None = None) -> list[int]:
        return self.block.edit(edits, key) if edits else []

    def apply(self, rows: Sequence[int], doing: str, request: bytes) -> list[Any]:
        return self.block.apply(rows, doing, request)

    def reset(
        self, rows: list[int], seeds: list[int | None], options: list[bytes | None]
    ) -> tuple[Columns, list[Any]]:
        board = self._board
        infos = self._restart(rows, seeds, [data and wire.loads(data) for data in options])
        board.terminated[rows] = board.truncated[rows] = False
        return infos.columns, board.export(False) if self._remote else []

    def _restart(self, rows: list[int], seeds: list[int | None], options: list[Any]) -> Table:
        first = self.block.first_seeds
        if first:
            seeds = [first.get(row) if seed is None else seed for row, seed in zip(rows, seeds)]
        infos = self.block.reset(rows, seeds, options)
        for row in rows if first else ():
            first.pop(row, None)
        self._board.steps[rows] = 0
        if self._lost is not None:
            self._lost[rows] = False
            self._lost = self._lost if self._lost.any() else None
        return infos

    def step(self, rows: Any, actions: list[Any], mode: str, raw_infos: bool) -> Stepped:
        """Step `rows`, or all envs for None, and reset those that `mode` says to."""
        start = time.perf_counter()
        board = self._board
        self.block.raw_infos = raw_infos
        if self._remote:
            rows, actions = rows and unpack(rows), [unpack(packed) for packed in actions]

        # Envs that ended last step, or were lost with their worker, sit this one out.
        due = board.terminated | board.truncated if mode == NEXT_STEP else None
        board.terminated.fill(False)
        board.truncated.fill(False)
        lost: list[int] = []
        if self._lost is not None:
            infos = self._advance_around(
                self._lost if due is None else self._lost | due, rows, actions
            )
            lost = (self._lost if due is None else self._lost & ~due).nonzero()[0].tolist()
            board.truncated[lost] = True
        elif due is not None and due.any():
            infos = self._advance_around(due, rows, actions)
        else:
            infos = self._advance(rows, actions)

        if mode == SAME_STEP:
            due = board.terminated | board.truncated
        ended = _NONE if due is None else due.nonzero()[0]
        again = ended.tolist()
        reset_infos: Columns = {}
        if again:
            if mode == NEXT_STEP:
                board.truncated[ended] = False
            else:
                for final, observation in zip(board.finals, board.observations):
                    final[ended] = observation.take(ended, 0)
            reset_infos = self._restart(again, [None] * len(again), [None] * len(again)).columns
        exported = board.export(bool(again)) if self._remote else []
        return infos.columns, again, reset_infos, lost, exported, time.perf_counter() - start

    def _advance(self, rows: Array | None, actions: list[Array]) -> Table:
        board = self._board
        infos = self.block.step(rows, actions)
        if rows is None:
            board.steps += 1
        else:
            board.steps[rows] += 1
        if self._limit is not None:
            board.truncated |= board.steps >= self._limit
        return infos

    def _advance_around(self, resting: Any, rows: Array | None, actions: list[Array]) -> Table:
        """Step all but the `resting` envs, which get no reward and no info."""
        asked = np.arange(self._size) if rows is None else rows
        moving = ~resting[asked]
        self._board.rewards[resting] = 0.0
        infos = self._advance(asked[moving], [array[moving] for array in actions])
        return infos.take(np.where(moving, moving.cumsum() - 1, -1)) if infos.columns else infos

    def close(self) -> None:
        self.block.close()
