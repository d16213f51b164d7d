"""Calling policies on the running episodes, and carrying their recurrent state."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from vecexec._data.flat_space import Unusable
from vecexec._data.table import Table
from vecexec._engine.spaces import outline
from vecexec._sampling.context import Act, Context, Rows
from vecexec._sampling.episodes import Episodes
from vecexec._util import checks, trees
from vecexec._util.heartbeat import HEARTBEAT
from vecexec._util.trees import Array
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


def fresh_state(policy: Any, rows: int) -> Any:
    """What the policy's `initial_state` gives, or None if it has none."""
    initial_state = getattr(policy, "initial_state", None)
    try:
        return initial_state and _checked(initial_state(rows), rows)
    except USER_ERRORS as error:
        raise blame("initial_state", error) from error


States = list[tuple[Array, Any]]  # some slots, and the recurrent state of their trials


class Policies:
    """Policies see rows sorted by task. The engine wants them sorted by slot.

    With the plan's `fixed_batch`, each call has `largest_batch` rows.
    """

    def __init__(self, episodes: Episodes, largest_batch: int) -> None:
        self._episodes = episodes
        self._fixed_size = largest_batch if episodes.plan.fixed_batch else None
        self._slots: Array | None = None  # for which `_batches` hold
        self._batches: list[Rows] = []
        self._parked: list[Rows] = []  # the states of slots that are not in those
        self._to_slot_order = np.empty(0, np.intp)
        self.load()

    def load(self) -> None:
        try:
            self.actors = self._episodes.plan.actors.open()
        except USER_ERRORS as error:
            raise blame("being unpickled", error) from error

    def outdate(self) -> None:
        """Call when episodes have started or ended."""
        self._slots = None

    def states(self) -> States:
        """A copy of those of all slots that have acted."""
        holders = [rows for rows in (*self._batches, *self._parked) if rows.state is not None]
        return [(rows.slots, trees.take(rows.state, np.arange(rows.count))) for rows in holders]

    def restore(self, states: States) -> None:
        self._parked = [Rows(slots, slots, slots, 0, state) for slots, state in states]

    def _regroup(self, acting: Array) -> None:
        episodes, actor_ids = self._episodes, self._episodes.plan.actor_ids
        slots = acting[np.lexsort((episodes.episode[acting], episodes.task[acting]))]
        spans = [(0, slots)]
        if actor_ids is not None:
            ids = [actor_ids[task] for task in episodes.task[slots].tolist()]
            cuts = [0, *(np.flatnonzero(np.diff(ids)) + 1).tolist(), len(ids)]
            spans = [(ids[start], slots[start:stop]) for start, stop in itertools.pairwise(cuts)]
        if episodes.engine.spaces:
            spans = [(actor, some) for actor, mine in spans for some in self._by_action_space(mine)]
        holders = [rows for rows in (*self._batches, *self._parked) if rows.state is not None]
        earlier: dict[int, list[Rows]] = {}
        for rows in holders:
            earlier.setdefault(rows.actor, []).append(rows)
        self._batches = [
            Rows(some, acting.searchsorted(some), episodes.task[some], actor, state)
            for actor, mine in spans
            for some, state in self._carry(self.actors[actor][0], mine, earlier.get(actor, []))
        ]
        self._park(holders, acting)
        # An actor that needs a call for each form of state may need only one at the next step.
        has_mixed_states = len(self._batches) > len(spans)
        self._slots = None if has_mixed_states else acting
        if has_mixed_states:
            slots = np.concatenate([rows.slots for rows in self._batches])
        self._to_slot_order = slots.argsort()

    def _park(self, holders: list[Rows], acting: Array) -> None:
        """Keep the states of the slots that do not act now, and whose trials may go on."""
        self._parked = []
        if not holders or len(acting) == self._episodes.engine.size:
            return
        waits = self._episodes.in_trial()
        waits[acting] = False
        for rows in holders:
            if len(kept := waits[rows.slots].nonzero()[0]):
                slots, state = rows.slots[kept], trees.take(rows.state, kept)
                self._parked.append(Rows(slots, slots, slots, rows.actor, state))

    def _by_action_space(self, slots: Array) -> Iterator[Array]:
        spaces_of = self._episodes.engine.spaces_of
        for _, run in itertools.groupby(
            slots.tolist(), lambda slot: outline(spaces_of(slot).action)
        ):
            yield np.array(list(run))

    def _carry(self, policy: Any, slots: Array, earlier: list[Rows]) -> Iterator[tuple[Array, Any]]:
        """The state of `slots`. States of another form, such as None, get their own call."""
        if not earlier and not hasattr(policy, "initial_state"):
            yield slots, None
            return
        fresh = self._episodes.fresh(slots)
        rank = np.full(self._episodes.engine.size, -1)
        rank[slots[~fresh]] = np.flatnonzero(~fresh)
        stateless = ~fresh
        pieces = []
        for rows in earlier:
            if len(kept := np.flatnonzero(rank[rows.slots] >= 0)):
                pieces.append((rank[rows.slots[kept]], trees.take(rows.state, kept)))
                stateless[pieces[-1][0]] = False
        if stateless.any():
            pieces.append((np.flatnonzero(stateless), None))
        if count := int(fresh.sum()):
            state = fresh_state(policy, self._fixed_size or count)
            pieces.append((np.flatnonzero(fresh), trees.take(state, slice(count))))
        forms: dict[str, list[tuple[Array, Any]]] = {}
        for piece in pieces:
            form = trees.apply(lambda leaf: f"{leaf.dtype}{leaf.shape[1:]}", piece[1])
            forms.setdefault(repr(form), []).append(piece)
        for alike in forms.values():
            ranks, states = zip(*alike)
            where = np.concatenate(ranks)
            order = where.argsort()
            yield slots[where[order]], trees.take(trees.apply(_join, *states), order)

    def act(self, slots: Array, observations: list[Array]) -> tuple[list[Array], Table]:
        """The actions and extras of the ascending `slots`."""
        if slots is not self._slots:
            self._regroup(slots)
        results = [self._call(rows, observations) for rows in self._batches]
        actions, extras = results[0]
        if len(results) > 1:
            actions = [np.concatenate(parts) for parts in zip(*(arrays for arrays, _ in results))]
            for _, more in results[1:]:
                extras.extend(more)
        order = self._to_slot_order
        return [a.take(order, 0) for a in actions], extras.take(order) if extras.columns else extras

    def _call(self, rows: Rows, observations: list[Array]) -> tuple[list[Array], Table]:
        engine, count = self._episodes.engine, rows.count
        size = self._fixed_size or count
        shown = rows if size == count else rows.padded(size)
        policy, params = self.actors[rows.actor]
        arrays = [array.take(shown.positions, 0) for array in observations]
        if not engine.observations.numeric:
            arrays = trees.unshared(arrays)
        extras = Table(count)
        try:
            context = Context(self._episodes, shown, observations, params)
            result = policy(engine.observations.batch(arrays), context)
            if isinstance(result, Act):
                if result.state is not None:
                    state = _checked(result.state, size)
                    rows.state = state if size == count else trees.take(state, slice(count))
                if result.extras is not None:
                    extras = _tabulate(result.extras, size)
                    extras = extras if size == count else extras.take(np.arange(count))
                result = result.actions
            actions = engine.actions.split_actions(result, size)
        except USER_ERRORS as error:
            raise blame("its call", error) from error
        HEARTBEAT.beat()
        if size == count and len(self._batches) == 1:
            return actions, extras
        return [array[:count].copy() for array in actions], extras  # the next call may reuse them


def _tabulate(extras: Any, size: int) -> Table:
    if not isinstance(extras, Mapping):
        raise Unusable(f"extras must be a dict of arrays, got {checks.shown(extras)}")
    try:
        return Table.of_batch(extras, size)
    except ValueError as error:
        raise Unusable(f"in extras, {error}") from error
