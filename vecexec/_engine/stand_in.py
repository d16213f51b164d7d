"""The back end of a shard whose envs have an id with a batched twin.

A *twin* is a batched env that gives exactly the same bits as the single envs of an id, so nobody
outside the shard needs to know of it. When the user asks for anything that the twin cannot do, the
shard builds the single envs, gives each the state of its row, and uses them from then on.
"""

from __future__ import annotations

import logging
import pkgutil
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

import numpy as np

from vecexec._data.flat_space import FlatSpace
from vecexec._data.infos import Infos
from vecexec._data.records import BatchPacker
from vecexec._engine.batched import BatchedRows
from vecexec._engine.buffers import Results
from vecexec._engine.envs import Envs, Rows, Seeds
from vecexec._engine.factory import EnvFactory
from vecexec._engine.hooks import STATE
from vecexec._engine.messages import Description, Edit, thaw_each
from vecexec._engine.single_envs import SingleEnvs
from vecexec._util import trees
from vecexec._util.heartbeat import BEATS, HEARTBEAT, STARTING
from vecexec._util.trees import Array
from vecexec.errors import USER_ERRORS

# These attributes and methods depend on no state or task, so one env can answer for all.
_QUESTIONS = {"spec", "render_mode", "metadata", "observation_space", "action_space"}
_QUESTIONS |= {"env_is_wrapped", "sample_tasks"}


class CannotServe(Exception):
    """A twin cannot do what is asked. It must raise this before it has moved any row.

    The message gives the reason, and is shown after the words "single envs, as".
    """


class Twin(Protocol):
    """A `BatchedEnv` whose results need no checks, and which can hand its rows to single envs."""

    def step(self, rows: Array, actions: Array) -> Any: ...
    def reset(self, rows: Array, seeds: Any, options: Sequence[Any]) -> Any: ...
    def set_tasks(self, rows: Array, tasks: Sequence[Any]) -> None: ...
    def get_states(self, rows: Array) -> Array: ...

    def hand_over(self, row: int, env: Any) -> None:
        """Copy the row's state into an unwrapped env that has had the row's task and last seed."""


class Offer(NamedTuple):
    """A twin that fits an id, its hooks and a number of rows."""

    build: Callable[[Any], Twin]  # takes one unwrapped env, which it may change
    check: Callable[[], None]  # raises `CannotServe` if the user has changed the envs' code
    # In this context, envs are built as if their code had not changed.
    as_before: Callable[[], AbstractContextManager[None]]
    time_limit: int | None
    # The env reads a file of the user's that may change, so the single envs are built at once.
    reads_file: bool


def envs_for(factory: EnvFactory, share: range) -> Envs:
    """Return the fastest back end that can run these envs."""
    if factory.batched:
        return BatchedRows(factory, share)
    envs = SingleEnvs(factory, share)
    with envs.calling(0, "its factory"):  # a worker unpickles the factory here
        twinned = factory.twinned()
    try:
        if twinned is None:
            raise CannotServe("only an id can have a twin, and not a factory or an instance")
        if factory.native:
            raise CannotServe("their observations are to keep the envs' own form")
        if factory.skips:
            raise CannotServe('on_error is "skip", and the rows of a twin fail together')
        find = pkgutil.resolve_name("vecexec.envs.offers:find")
        return StandIn(factory, share, find(twinned, factory.hooks(), len(share)))
    except CannotServe as reason:
        envs.back_end = f"single envs, as {reason}"
        return envs


class StandIn(SingleEnvs):
    """Steps the `_twin` while there is one, and the single envs after that.

    Meanwhile one single env, the `_example`, answers questions about spaces and the like.
    """

    back_end = "the batched twin"

    def __init__(self, factory: EnvFactory, share: range, offer: Offer) -> None:
        super().__init__(factory, share)
        self._offer = offer
        self._twin: Twin | None = None
        self._example = SingleEnvs(factory, share[:1])
        self._everyone = np.arange(len(share))
        self._pack, self._pack_reset = BatchPacker().pack, BatchPacker().pack
        self._records_states = factory.hooks().get_state is not None
        self._tasks: dict[int, Edit] = {}  # each row's last task
        self._seeds: dict[int, int] = {}  # each row's last seed

    def build(self, key: int) -> Description:
        self._key = key
        description = self._example.build(key)
        self.draws = self._example.draws
        try:
            with self.calling(0, "building its twin"):
                self._twin = self._offer.build(self._example.envs[0].unwrapped)
        except USER_ERRORS as error:
            self.back_end = f"single envs, as {error.__cause__}"
            return super().build(key)
        if self._offer.reads_file:
            super().build(key)
        self.limit = min(self.limit, self._offer.time_limit or self.limit)
        return description

    def attach(self, results: Results, observations: FlatSpace, actions: FlatSpace) -> None:
        if self._twin is None:
            return super().attach(results, observations, actions)
        Envs.attach(self, results, observations, actions)
        self._example.attach(results.part(range(1)), observations, actions)
        (self._seen,) = results.observations

    def step(
        self, rows: Array | None, actions: list[Array], raw_infos: bool
    ) -> tuple[Infos | None, Rows]:
        twin = self._twin
        if twin is None:
            return super().step(rows, actions, raw_infos)
        chosen = self._everyone if rows is None else rows
        if not len(chosen):
            return None, []
        try:
            self._offer.check()
            states = twin.get_states(chosen) if self._records_states else None
            observations, rewards, terminated, truncated, infos = twin.step(chosen, actions[0])
        except CannotServe as reason:
            self._hand_over(reason)
            return super().step(rows, actions, raw_infos)
        except USER_ERRORS as error:
            raise self.blame(getattr(error, "vecexec_row", chosen[0]), "step", error) from error
        HEARTBEAT.cells[BEATS] = next(HEARTBEAT.ticks)
        where = ... if rows is None else trees.index_of(rows)
        self._seen[where] = observations
        self.results.rewards[where] = rewards
        if states is not None:
            infos = {**infos, STATE: states}
        ended = self.results.set_flags(rows, terminated, truncated)
        return self._pack(infos, len(chosen)) if infos else None, ended

    def reset(self, rows: Rows, seeds: Seeds, options: Sequence[Any]) -> Infos | None:
        twin = self._twin
        if twin is None:
            return super().reset(rows, seeds, options)
        chosen = np.asarray(rows, np.intp)
        seeds = seeds.tolist() if isinstance(seeds, np.ndarray) else seeds
        try:
            self._offer.check()
            observations, infos = twin.reset(chosen, seeds, options)
        except CannotServe as reason:
            self._hand_over(reason)
            return super().reset(rows, seeds, options)
        except USER_ERRORS as error:
            raise self.blame(getattr(error, "vecexec_row", chosen[0]), "reset", error) from error
        HEARTBEAT.cells[BEATS] = next(HEARTBEAT.ticks)
        self._seen[trees.index_of(chosen)] = observations
        if seeds.count(None) < len(seeds):
            given = zip(chosen.tolist(), seeds)
            self._seeds.update((row, seed) for row, seed in given if seed is not None)
        return self._pack_reset(infos, len(chosen)) if infos else None

    def edit(self, edits: Sequence[Edit]) -> list[int]:
        """Give tasks to the twin. Attributes, and tasks that it refuses, go to the single envs."""
        if self._twin is not None:
            rows, names, values, _ = zip(*edits)
            try:
                for name in filter(None, names):
                    raise CannotServe(f"{name} was set")
                self._twin.set_tasks(np.array(rows), thaw_each(values))
            except Exception as reason:
                self._hand_over(reason)
            else:
                self._tasks.update(zip(rows, edits))
                return []
        return super().edit(edits)

    def apply(self, rows: Sequence[int], doing: str, request: bytes) -> list[Any]:
        if self._twin is not None and doing in _QUESTIONS:
            return self._example.apply([0] * len(rows), doing, request)
        self._hand_over(f"{doing} was asked for")
        return super().apply(rows, doing, request)

    def objects(self) -> list[Any]:
        self._hand_over("envs was asked for")
        return super().objects()

    def offer_seed(self, row: int, seed: int) -> bool:
        if self._twin is None:
            return super().offer_seed(row, seed)
        self.first_seeds[row] = seed
        return True

    def classes(self) -> list[type]:
        return self._example.classes()

    def _hand_over(self, reason: object) -> None:
        """Switch to single envs. The twin is dropped last, so this can restart after a Ctrl-C."""
        twin = self._twin
        if twin is None:
            return
        with HEARTBEAT.marked(STARTING), self._offer.as_before():
            if not self._offer.reads_file:
                self.envs.clear()
                self.streams.clear()
                super().build(self._key)
            super().attach(self.results, self.observations, self.actions)
            super().edit(list(self._tasks.values()))
            for row, seed in self._seeds.items():
                with self.calling(row, "taking over from its twin"):
                    env = self.envs[row]
                    env.reset(seed=seed)
                    twin.hand_over(row, env.unwrapped)
                    if self._offer.time_limit is not None:
                        env.set_wrapper_attr("_elapsed_steps", self.results.steps.item(row))
        self._twin, self.limit = None, self._example.limit
        first, last = self.share[0], self.share[-1]
        message = "Envs %d to %d go on as single envs, which are slower, as %s."
        logging.getLogger("vecexec").info(message, first, last, reason)

    def close(self) -> Any:
        self._twin = None
        return self._example.close() or super().close()
