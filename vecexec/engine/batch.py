"""A block that is one natively batched env."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from vecexec import checks, seeding, trees, wire
from vecexec.engine.block import Block, Description, Edit, shapes
from vecexec.errors import USER_ERRORS
from vecexec.layout import Unusable
from vecexec.table import Columns, Table
from vecexec.trees import Array
from vecexec.workers.host import PULSE


class Batch(Block):
    def build(self, key: int) -> Description:
        size = len(self.share)
        self._all = np.arange(size)
        self._all.flags.writeable = False
        self.new_stream(seeding.child(key, self.share.start))
        with self.calling(0, "its factory"):
            env = self.recipe.maker(0)._build(size, self.recipe.limit)
            self.envs.append(env)
            spaces = env.single_observation_space, env.single_action_space
            facts = trees.snapshot((*spaces, dict(getattr(env, "metadata", {})), None))
        warnings = self.limit_warnings(getattr(env, "max_episode_steps", None))
        return Description._make((*facts, [shapes(*spaces)], warnings))

    def edit(self, edits: Sequence[Edit], reseed: bool) -> list[int]:
        with self.calling(edits[0][0], "set_tasks"):
            tasks = {data: wire.loads(data) for data in {data for _, _, data in edits}}
            rows = np.array([row for row, _, _ in edits])
            self.envs[0].set_tasks(rows, [tasks[data] for _, _, data in edits])
        return []

    def apply(self, rows: Sequence[int], doing: str, request: bytes) -> list[Any]:
        return super().apply([0], doing, request) * len(rows)

    def _store(self, rows: Array | slice, size: int, observations: Any, infos: Any) -> Columns:
        for leaf, array in zip(self.observations.leaves, self.board.observations):
            value = leaf.find(observations, "the observation") if leaf.path else observations
            array[rows] = leaf.observed(value, (size,))
        if not infos:
            return {}
        if not isinstance(infos, Mapping):
            raise Unusable(f"the infos must be a dict of arrays, got {checks.shown(infos)}")
        return Table.of_batch(infos, size).columns

    def reset(self, rows: list[int], seeds: Sequence[Any], options: Sequence[Any]) -> Columns:
        index = np.array(rows)
        with self.calling(rows[0], "reset"):
            if seeds[0] is not None:
                seeding.reseed_global(seeds[0])
            observations, infos = self.envs[0].reset(index.copy(), seeds, options)
            return self._store(index, len(rows), observations, infos)

    def step(
        self, rows: Array | None, actions: list[Array], raw_infos: bool
    ) -> tuple[Columns, list[int]]:
        board, size = self.board, len(actions[0])
        if not size and self.recipe.resets_rows:  # the other kind resets its rows in a step
            return {}, []
        where = slice(None) if rows is None else rows
        callers = seeding.installed()
        try:  # as `calling` does, without the cost of a generator
            seeding.install(self.streams[0])
            observations, rewards, terminated, truncated, infos = self.envs[0].step(
                self._all if rows is None else rows.copy(), self.actions.batch(actions)
            )
            for name, array, value in (
                ("rewards", board.rewards, rewards),
                ("terminated", board.terminated, terminated),
                ("truncated", board.truncated, truncated),
            ):
                value = trees.to_numpy(value)
                if value.shape != (size,):
                    raise Unusable(f"{name} must have shape ({size},), got {value.shape}")
                array[where] = value
            ended = board.done().nonzero()[0].tolist()
            return self._store(where, size, observations, infos), ended
        except USER_ERRORS as error:
            first = 0 if rows is None or not size else int(rows[0])
            raise self.blame(first, "step", error) from error
        finally:
            seeding.install(callers)
            PULSE.beat()
