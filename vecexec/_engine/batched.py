"""The back end of a shard whose envs are the rows of one natively batched env."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from vecexec._data.flat_space import FlatSpace, Unusable
from vecexec._data.infos import Infos
from vecexec._data.records import BatchPacker
from vecexec._engine.envs import Envs, Rows, Seeds
from vecexec._engine.hooks import STATE
from vecexec._engine.messages import Description, Edit, thaw_each
from vecexec._engine.spaces import Refusal, Spaces
from vecexec._globals import registry
from vecexec._util import checks, trees
from vecexec._util.heartbeat import BEATS, HEARTBEAT
from vecexec._util.trees import Array
from vecexec.errors import USER_ERRORS, EnvError


def _vector(name: str, value: Any, size: int) -> Array:
    array = trees.to_numpy(value)
    if array.shape != (size,):
        raise Unusable(f"{name} must have shape ({size},), got {array.shape}")
    return array


def _check_infos(infos: Any) -> None:
    if not isinstance(infos, Mapping):
        raise Unusable(f"the infos must be a dict of arrays, got {checks.shown(infos)}")


class RowAnswers(list[Any]):
    """A batched env's answer to `call`, with one entry per row. Other answers hold for all rows."""


class BatchedRows(Envs):
    """Calls the user's `BatchedEnv`, which is `envs[0]`, and checks what it returns."""

    back_end = "a batched env"

    def build(self, key: int) -> Description:
        size = len(self.share)
        self._all = np.arange(size, dtype=np.intp)
        self._all.flags.writeable = False
        self._pack, self._pack_reset = BatchPacker().pack, BatchPacker().pack
        maker, limit = self.factory.maker, self.factory.limit
        self.construct(0, key, lambda: registry.call(maker(0).build, size, limit))
        with self.calling(0, "describing itself"):
            env = self.envs[0]
            self._records_states = self.factory.hooks().get_state is not None
            spaces = Spaces(env.single_observation_space, env.single_action_space)
            spaces, metadata = trees.snapshot((spaces, dict(getattr(env, "metadata", {}))))
        self._spaces, self._row_shape = spaces, FlatSpace(spaces.observation).leaves[0].row_shape
        time_limit = maker(0).time_limit
        self.limit = min(self.limit, time_limit or self.limit)
        warnings = self.limit_warnings(time_limit or getattr(env, "max_episode_steps", None))
        return Description(metadata, None, warnings, {self.share.start: spaces})

    def offer_seed(self, row: int, seed: int) -> bool:
        self.first_seeds[row] = seed
        return True

    def edit(self, edits: Sequence[Edit]) -> list[int]:
        rows, values = [edit[0] for edit in edits], [edit[2] for edit in edits]
        env = self.envs[0]
        with self.calling(rows[0], "set_tasks"):
            self.streams[0].call(env.set_tasks, np.array(rows), thaw_each(values))
            found = Spaces(env.single_observation_space, env.single_action_space)
            if found.outlines() != self._spaces.outlines():
                raise Refusal(
                    f"has {found} under its new task, but was built with {self._spaces}. The rows "
                    "of a batched env share their spaces."
                )
        return []

    def blame(self, row: int, doing: str, error: BaseException, hint: str = "") -> EnvError:
        """Blame the row that the error names, or else `row`, which is the first row of the call."""
        return super().blame(getattr(error, "vecexec_row", row), doing, error, hint)

    def apply(self, rows: Sequence[int], doing: str, request: bytes) -> list[Any]:
        (found,) = super().apply([0], doing, request)
        return [found[row] for row in rows] if type(found) is RowAnswers else [found] * len(rows)

    def reset(self, rows: Rows, seeds: Seeds, options: Sequence[Any]) -> Infos | None:
        index = np.asarray(rows, np.intp)
        env, streams = self.envs[0], self.streams[0]
        if seeds[0] is not None:
            streams.seed(int(seeds[0]))
        if isinstance(seeds, np.ndarray) and not hasattr(env, "takes_array_of_seeds"):
            seeds = seeds.tolist()
        try:  # This does what `calling` does, without the cost of a generator.
            observations, infos = streams.run(env.reset, index.copy(), seeds, options)
            HEARTBEAT.cells[BEATS] = next(HEARTBEAT.ticks)
            self._store(trees.index_of(index), len(rows), observations)
            if type(infos) is not dict and infos:
                _check_infos(infos)
            return self._pack_reset(infos, len(rows)) if infos else None
        except USER_ERRORS as error:
            raise self.blame(int(index[0]), "reset", error) from error

    def step(
        self, rows: Array | None, actions: list[Array], raw_infos: bool
    ) -> tuple[Infos | None, Rows]:
        size = len(actions[0])
        # An env that cannot reset single rows resets them in its `step`, so it is called even for
        # no rows.
        if not size and self.factory.capabilities.resets_rows:
            return None, []
        results = self.results
        where = ... if rows is None else trees.index_of(rows)
        try:
            if self._records_states:
                states = self.envs[0].get_states(self._all if rows is None else rows)
            observations, rewards, terminated, truncated, infos = self.streams[0].run(
                self.envs[0].step,
                self._all if rows is None else rows.copy(),
                actions[0] if self.actions.plain else self.actions.batch(actions),
            )
            HEARTBEAT.cells[BEATS] = next(HEARTBEAT.ticks)
            if not (
                type(rewards) is type(terminated) is type(truncated) is np.ndarray
                and rewards.shape == terminated.shape == truncated.shape == (size,)
            ):
                rewards = _vector("rewards", rewards, size)
                terminated = _vector("terminated", terminated, size)
                truncated = _vector("truncated", truncated, size)
            results.rewards[where] = rewards
            self._store(where, size, observations)
            if type(infos) is not dict and infos:
                _check_infos(infos)
            if self._records_states:
                infos = {**infos, STATE: states}
            infos = self._pack(infos, size) if infos else None
            return infos, results.set_flags(rows, terminated, truncated)
        except USER_ERRORS as error:
            first = 0 if rows is None or not size else int(rows[0])
            raise self.blame(first, "step", error) from error

    def _store(self, where: Any, size: int, observations: Any) -> None:
        space, arrays = self.observations, self.results.observations
        if space.plain and type(observations) is np.ndarray:
            (array,) = arrays
            if observations.dtype == array.dtype and observations.shape == (size, *self._row_shape):
                array[where] = observations
                return
        for leaf, array in zip(space.leaves, arrays):
            value = leaf.find(observations, "the observation") if leaf.path else observations
            array[where] = leaf.observed(value, (size,))
