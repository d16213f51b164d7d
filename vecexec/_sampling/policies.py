"""Calling policies on the running episodes, and carrying their recurrent state."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from vecexec._base import checks, trees
from vecexec._base.heartbeat import HEARTBEAT
from vecexec._base.trees import Array
from vecexec._data.layout import Unusable
from vecexec._data.table import Table
from vecexec._engine.spaces import outline
from vecexec._mirror import residence
from vecexec._sampling.context import Act, Context, Rows
from vecexec._sampling.episodes import Episodes
from vecexec.errors import USER_ERRORS, PolicyError


def blame(doing: str, error: BaseException) -> PolicyError:
    if isinstance(error, Unusable):
        return PolicyError(f"The policy returned something unusable: {error}.")
    return PolicyError(f"The policy failed in {doing}").caused_by(error)


def _join(*leaves: Any) -> Any:
    if isinstance(leaves[0], np.ndarray):
        return np.concatenate(leaves)
    return sys.modules["torch"].cat(leaves)


def _checked(state: Any, rows: int) -> Any:
    def check(leaf: Any) -> Any:
        if tuple(getattr(leaf, "shape", ()))[:1] != (rows,):
            found = f"shape {tuple(leaf.shape)}" if hasattr(leaf, "shape") else checks.shown(leaf)
            raise Unusable(f"state must hold arrays or tensors of {rows} rows, got {found}")
        return leaf if hasattr(leaf, "detach") else np.array(leaf)

    return trees.apply(check, state)


class Policies:
    """Policies see rows sorted by task. The engine wants them sorted by slot."""

    def __init__(self, episodes: Episodes) -> None:
        self._episodes = episodes
        self._batches: list[Rows] = []
        self._to_slot_order = np.empty(0, np.intp)
        self._mixed_states = False  # some actor needs a call for each form of state
        self.load()

    def load(self) -> None:
        try:
            self.actors = self._episodes.plan.actors.open(residence.load_policy)
        except USER_ERRORS as error:
            raise blame("being unpickled", error) from error

    def regroup(self) -> None:
        """Call when episodes have started or ended."""
        episodes, actor_ids = self._episodes, self._episodes.plan.actor_ids
        running = episodes.running
        slots = running[np.lexsort((episodes.episode[running], episodes.task[running]))]
        spans = [(0, slots)]
        if actor_ids is not None:
            ids = [actor_ids[task] for task in episodes.task[slots].tolist()]
            cuts = [0, *(np.flatnonzero(np.diff(ids)) + 1).tolist(), len(ids)]
            spans = [(ids[start], slots[start:stop]) for start, stop in itertools.pairwise(cuts)]
        if episodes.engine.spaces:
            spans = [(actor, some) for actor, mine in spans for some in self._by_action_space(mine)]
        earlier: dict[int, list[Rows]] = {}
        for rows in self._batches:
            earlier.setdefault(rows.actor, []).append(rows)
        try:
            self._batches = [
                Rows(episodes, some, actor, state)
                for actor, mine in spans
                for some, state in self._carry(self.actors[actor][0], mine, earlier.get(actor, []))
            ]
        except USER_ERRORS as error:
            raise blame("initial_state", error) from error
        self._mixed_states = len(self._batches) > len(spans)
        if self._mixed_states:
            slots = np.concatenate([rows.slots for rows in self._batches])
        self._to_slot_order = slots.argsort()

    def _by_action_space(self, slots: Array) -> Iterator[Array]:
        spaces_of = self._episodes.engine.spaces_of
        for _, run in itertools.groupby(
            slots.tolist(), lambda slot: outline(spaces_of(slot).action)
        ):
            yield np.array(list(run))

    def _carry(self, policy: Any, slots: Array, earlier: list[Rows]) -> Iterator[tuple[Array, Any]]:
        """The state of `slots`. States of another form, such as None, get their own call."""
        initial_state = getattr(policy, "initial_state", None)
        if initial_state is None and all(rows.state is None for rows in earlier):
            yield slots, None
            return
        fresh = self._episodes.fresh(slots)
        rank = np.full(self._episodes.engine.size, -1)
        rank[slots[~fresh]] = np.flatnonzero(~fresh)
        pieces = []
        for rows in earlier:
            if len(kept := np.flatnonzero(rank[rows.slots] >= 0)):
                pieces.append((rank[rows.slots[kept]], trees.take(rows.state, kept)))
        if count := int(fresh.sum()):
            state = initial_state and _checked(initial_state(count), count)
            pieces.append((np.flatnonzero(fresh), state))
        forms: dict[str, list[tuple[Array, Any]]] = {}
        for piece in pieces:
            form = trees.apply(lambda leaf: f"{leaf.dtype}{leaf.shape[1:]}", piece[1])
            forms.setdefault(repr(form), []).append(piece)
        for alike in forms.values():
            ranks, states = zip(*alike)
            where = np.concatenate(ranks)
            order = where.argsort()
            yield slots[where[order]], trees.take(trees.apply(_join, *states), order)

    def act(self) -> tuple[list[Array], Table]:
        """The actions and extras of the running slots."""
        results = [self._call(rows) for rows in self._batches]
        actions, extras = results[0]
        if len(results) > 1:
            actions = [np.concatenate(parts) for parts in zip(*(arrays for arrays, _ in results))]
            for _, more in results[1:]:
                extras.extend(more)
        order = self._to_slot_order
        return [a.take(order, 0) for a in actions], extras.take(order) if extras.columns else extras

    def stepped(self) -> None:
        """Call after a step that neither started nor ended an episode."""
        if self._mixed_states:
            self.regroup()

    def _call(self, rows: Rows) -> tuple[list[Array], Table]:
        engine, size = self._episodes.engine, len(rows.slots)
        policy, params = self.actors[rows.actor]
        arrays = [array.take(rows.positions, 0) for array in self._episodes.observations]
        if not engine.observations.numeric:
            arrays = trees.unshared(arrays)
        extras = Table(size)
        try:
            result = policy(
                engine.observations.batch(arrays), Context(self._episodes, rows, params)
            )
            if isinstance(result, Act):
                if result.state is not None:
                    rows.state = _checked(result.state, size)
                if result.extras is not None:
                    extras = _tabulate(result.extras, size)
                result = result.actions
            actions = engine.actions.split_actions(result, size)
        except USER_ERRORS as error:
            raise blame("its call", error) from error
        HEARTBEAT.beat()
        # The next call may write to the same buffer.
        return actions if len(self._batches) == 1 else [a.copy() for a in actions], extras


def _tabulate(extras: Any, size: int) -> Table:
    if not isinstance(extras, Mapping):
        raise Unusable(f"extras must be a dict of arrays, got {checks.shown(extras)}")
    try:
        return Table.of_batch(extras, size)
    except ValueError as error:
        raise Unusable(f"in extras, {error}") from error
