"""All shards as one batch of envs: splitting calls, joining results, restoring lost shards."""

from __future__ import annotations

import bisect
import warnings
from collections.abc import Iterable, Iterator, Sequence
from time import perf_counter
from typing import Any

import numpy as np

from vecexec import checks, seeding, trees, wire
from vecexec.engine import compat
from vecexec.engine.block import Description, check_shapes
from vecexec.engine.board import Board, pack
from vecexec.engine.recipe import Recipe
from vecexec.engine.shard import DISABLED, Shard
from vecexec.errors import StateError
from vecexec.layout import Layout
from vecexec.table import Table
from vecexec.trees import Array
from vecexec.workers.team import Call, Team, Workers, log

_TIMED_STEPS = 200


# What a step gives besides the board: the infos of the stepped envs, the rows that were reset,
# their infos, and the rows whose episode was lost with a worker.
Outcome = tuple[Table, list[int], Table, list[int]]
# A member, its part of the batch, and which of its rows those are (None for all).
Cut = tuple[int, slice, Array | None]


def agree(descriptions: Sequence[Description], starts: Iterable[int]) -> Description:
    """Check that the shards' envs have the same shapes, and pass on their warnings once."""
    for description, start in zip(descriptions, starts):
        for index, found in enumerate(description.shapes, start):
            check_shapes(found, descriptions[0].shapes[0], index, "the first env")
    notes = dict.fromkeys(note for each in descriptions for note in each.warnings)
    return descriptions[0]._replace(warnings=list(notes))


def warn(description: Description) -> None:
    for note in description.warnings:
        warnings.warn(note, stacklevel=4)


class Fleet(Team):
    """The recipe's envs, or only those in `part`. Rows count from the first of them.

    With `seeded`, each env's first reset is seeded from `root`.
    """

    description: Description
    observations: Layout
    actions: Layout
    board: Board

    def __init__(
        self,
        recipe: Recipe,
        root: int,
        workers: Workers = 0,
        timeout: float | None = None,
        restarts: int = 0,
        *,
        seeded: bool = False,
        part: range | None = None,
        generation: int = 0,
    ) -> None:
        self.indices = part or range(recipe.size)
        self.size = len(self.indices)
        super().__init__(self.size, workers, timeout, restarts)
        self.recipe = recipe
        self.root = root
        self._seeded = seeded
        self._generations = [generation] * len(self.shares)
        self._starts = [share.start for share in self.shares]
        # Per row, its task (under None) and attributes, in the order in which they were set.
        self._journal: dict[int, dict[str | None, bytes]] = {}
        self._stale: set[int] = set()  # rows that may not hold the task in the journal
        self._last: tuple[list[Array], Array] | None = None  # for `restarts`
        self._whole: list[Cut] = [
            (m, slice(s.start, s.stop), None) for m, s in enumerate(self.shares)
        ]
        self._all = np.ones(self.size, bool)
        self.due: Array | None = self._all  # the envs that need a reset before they step
        self._stepping: tuple[list[Call], list[Cut], Array | None, float] | None = None
        self._speedups: list[float] | None = [] if len(self.shares) > self.here else None
        self._start()

    def _set_up(self, members: list[int]) -> None:
        if not self._disturbed:
            self.due = self._all
        parts = {m: self.indices[self.shares[m].start : self.shares[m].stop] for m in members}
        generations = self._generations
        self._create(
            Shard, {m: (self.recipe, parts[m], self.root, generations[m]) for m in members}
        )
        if not hasattr(self, "board"):
            found = self._prepare("describe", dict.fromkeys(members, ()))
            self._lay_out(agree(found, (part.start for part in parts.values())))
        self._prepare("attach", {m: self._attachment(m) for m in members})
        self._prepare("edit", {m: (self._history(self.shares[m]),) for m in members})
        if self._last is not None:
            last = {m: trees.take(self._last, self._whole[m][1]) for m in members}
            self._prepare("take_over", last)
        for member in members:
            generations[member] += 1
            self._stale.difference_update(self.shares[member])

    def _lay_out(self, description: Description) -> None:
        self.description = description
        self.observations = Layout(description.observation_space, cast=not self.recipe.native)
        self.actions = Layout(description.action_space)
        size = Board.size(self.observations, self.size)
        checks.fits(f"The observations of {self.size:,} envs", size)
        held = self._held
        held.region = held.pool._share(size) if held.pool else None
        self.board = Board(self.observations, self.size, held.region and held.region.buffer)
        self._parts = [self.board.part(share) for share in self.shares]

    def _attachment(self, member: int) -> tuple[Any, ...]:
        generation = self._generations[member]
        seeded = self._seeded or generation > 0
        key = seeding.branch(self.root, seeding.ENVS, generation) if seeded else None
        remote = self._held.region, self.size, self.shares[member]
        place = self._parts[member] if self.is_local(member) else remote
        return place, (self.observations, self.actions), key

    def _history(self, share: range) -> list[tuple[int, str | None, bytes]]:
        return [
            (row - share.start, name, data)
            for row in share
            for name, data in self._journal.get(row, {}).items()
        ]

    def _split(self, rows: Sequence[int]) -> Iterator[tuple[int, int, slice]]:
        """For each member with some of the ascending `rows`: it, its first row, and which."""
        cuts = [0, *(bisect.bisect_left(rows, start) for start in self._starts[1:]), len(rows)]
        for member, start in enumerate(self._starts):
            if cuts[member] < cuts[member + 1]:
                yield member, start, slice(cuts[member], cuts[member + 1])
        seeding.drop_cached_gaussian()

    def begin(self, resetting: bool = False) -> None:
        if self._stepping is not None:
            if not resetting and not self.closed:
                raise StateError("A step is under way. Call step_wait(), or reset() to drop it.")
            self._stepping = None
        super().begin()

    def expire(self) -> None:
        """Make a reset of every env due."""
        self.due = self._all

    def task(self, row: int) -> bytes | None:
        """The task that an env is known to hold."""
        return None if row in self._stale else self._journal.get(row, {}).get(None)

    def edit(
        self, rows: list[int], name: str | None, values: list[bytes], reseed: bool = False
    ) -> None:
        """Set an attribute, or for `name=None` the task, of the ascending `rows`."""
        args = {
            member: (
                [(row - start, name, data) for row, data in zip(rows[cut], values[cut])],
                reseed,
            )
            for member, start, cut in self._split(rows)
        }
        due = self.due
        if name is None:
            self.due = self._all
            self._stale.update(rows)
        swapped = self.call_members("edit", args)
        for row, data in zip(rows, values):
            entries = self._journal.setdefault(row, {})
            entries.pop(name, None)
            entries[name] = data
        if name is None:
            self._stale.difference_update(rows)
            fresh = [self._starts[m] + row for m, found in zip(args, swapped) for row in found]
            self.due = self._marked(due, fresh, True) if fresh else due

    def _marked(self, due: Array | None, rows: list[int], value: bool) -> Array | None:
        marked = ~self._all if due is None else due.copy()
        marked[rows] = value
        return marked if marked.any() else None

    def rebuild(self) -> None:
        """Replace all envs by new ones, and give those what is in the journal."""
        self._missing.update(range(len(self.shares)))
        self._revive()

    def _undo_failed_tasks(self, rows: list[int]) -> None:
        stale = sorted(self._stale.intersection(rows))
        tasks = [self._journal.get(row, {}).get(None) for row in stale]
        if None in tasks:
            self.rebuild()
        elif stale:
            self.edit(stale, None, list(filter(None, tasks)))

    def apply(self, rows: Sequence[int], doing: str, function: Any, *args: Any) -> list[Any]:
        """`function(env, *args)` for the ascending `rows`. Arguments and results are copies."""
        request = wire.freeze((function, args), f"each argument for {doing}")
        with self.lock:
            self.begin()
            calls = {
                member: ([row - start for row in rows[cut]], doing, request)
                for member, start, cut in self._split(rows)
            }
            return [each for results in self.call_members("apply", calls) for each in results]

    def call(self, rows: Sequence[int], name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        return self.apply(rows, name, compat.call, name, args, kwargs)

    def reset(self, rows: list[int], seeds: list[Any], options: list[bytes | None]) -> Table:
        """Reset the ascending `rows` and return their infos."""
        if self._stale:
            self._undo_failed_tasks(rows)
        args = {
            member: ([row - start for row in rows[cut]], seeds[cut], options[cut])
            for member, start, cut in self._split(rows)
        }
        due, self.due = self.due, self._all
        infos = Table()
        results = self._gather([self.send(m, "reset", a, plain=True) for m, a in args.items()])
        for member, (columns, exported) in zip(args, results):
            infos.adopt(len(args[member][0]), columns)
            self._parts[member].receive(exported)
        self._remember()
        self.due = due if due is None else self._marked(due, rows, False)
        return infos

    def _remember(self) -> None:
        if self.restarts:
            board = self.board
            self._last = [a.copy() for a in board.observations], board.done()

    def check_ready(self, mode: str) -> None:
        due = self.due
        if due is None and mode == DISABLED:
            due = self.board.done()
        if due is not None and due.any():
            which = "The envs" if due.all() else f"Envs {np.flatnonzero(due).tolist()}"
            raise StateError(f"{which} must be reset before the next step. Call reset().")

    def step_async(
        self, actions: list[Array], mode: str, rows: Array | None = None, raw_infos: bool = False
    ) -> None:
        """Start to step the ascending `rows`, or all envs."""
        start = perf_counter()
        due, self.due = self.due, self._all
        cuts = self._whole if rows is None else self._some(rows)
        plain = self.actions.numeric
        calls = []
        for member, cut, some in cuts:
            if member >= self.here:
                args = some if some is None else pack(some), [pack(a[cut]) for a in actions]
                calls.append(self.send(member, "step", (*args, mode, raw_infos), plain))
            else:
                mine = [a[cut].copy() if plain else trees.snapshot(a[cut]) for a in actions]
                calls.append(Call(member, "step", (some, mine, mode, raw_infos)))
        if not self.here:
            seeding.drop_cached_gaussian()
        self._stepping = calls, cuts, due, perf_counter() - start

    def _some(self, rows: Array) -> list[Cut]:
        return [
            (
                member,
                cut,
                None if cut.stop - cut.start == len(self.shares[member]) else rows[cut] - first,
            )
            for member, first, cut in self._split(rows.tolist())
        ]

    def step_wait(self) -> Outcome:
        start = perf_counter()
        stepping, self._stepping = self._stepping, None
        if stepping is None or self.closed:
            self.check_open()
            raise StateError("No step is under way. Call step_async(actions) first.")
        calls, cuts, due, sending = stepping
        infos, reset_infos, busy = Table(), Table(), 0.0
        reset_rows: list[int] = []
        lost: list[int] = []
        for (member, cut, _), result in zip(cuts, self._gather(calls)):
            columns, reset, reset_columns, gone, exported, seconds = result
            infos.adopt(cut.stop - cut.start, columns)
            if reset:
                first = self._starts[member]
                reset_rows += [first + row for row in reset] if first else reset
                reset_infos.adopt(len(reset), reset_columns)
            if gone:
                lost += [self._starts[member] + row for row in gone]
            if exported:
                self._parts[member].receive(exported)
            busy += seconds
        if self.restarts:
            self._remember()
        self.due = due
        if self._speedups is not None and cuts is self._whole:
            self._advise(self._speedups, busy / (sending + perf_counter() - start))
        return infos, reset_rows, reset_infos, lost

    def _advise(self, speedups: list[float], speedup: float) -> None:
        speedups.append(speedup)
        if len(speedups) == _TIMED_STEPS:
            self._speedups = None
            if np.median(speedups) < 1 and not (self.timeout or self.restarts):
                log.warning(
                    "These %d envs step in less time than it takes to reach a worker: "
                    "workers=0 would be faster.",
                    self.size,
                )
