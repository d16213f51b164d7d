"""Giving lanes to free slots, and getting their envs ready for an episode."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterable

import numpy as np

from vecexec._data.infos import Infos
from vecexec._random import seeding
from vecexec._sampling.episodes import Episodes
from vecexec._sampling.plan import Lane
from vecexec._util.trees import Array


class Starter:
    """For one call's `episodes`. `tasked` are the slots whose task is of the plan's edition.

    Attributes:
        queue: the lanes that wait for a slot.
        free: the slots without a lane, in the order in which they are given away.
        due: the slots whose env must be reset for their lane's current episode.
    """

    def __init__(self, episodes: Episodes, lanes: Iterable[Lane], tasked: set[int]) -> None:
        self._episodes = episodes
        self._engine = episodes.engine
        # Taking turns between shards spreads a few episodes over all workers.
        shares = [handle.share for handle in self._engine.supervisor.handles]
        turns = itertools.chain.from_iterable(itertools.zip_longest(*shares))
        self.free = dict.fromkeys(slot for slot in turns if slot is not None)
        self.queue: collections.deque[Lane] = collections.deque(lanes)
        self.due: list[int] = []
        self._tasked = tasked
        self.is_seeded = False  # a batched env that takes seeds only all at once, in this run

    def admit(self) -> None:
        """Give waiting lanes the free slots, and set the tasks that those lack."""
        count = min(len(self.queue), len(self.free))
        if not count:
            return
        lanes = [self.queue.popleft() for _ in range(count)]
        slots = self._choose_slots(lanes)
        for slot in slots:
            del self.free[slot]
        self.due += slots
        self._episodes.admit(np.array(slots), lanes)
        tasks, journal = self._episodes.plan.tasks, self._engine.journal
        if tasks is None:
            return
        edits = []
        for slot, lane in zip(slots, lanes):
            data = tasks.pickles[lane.task]
            if lane.task_seed is not None:
                edits.append((slot, data, lane.task_seed))
            elif data and (slot not in self._tasked or journal.task(slot) != data):
                edits.append((slot, data, tasks.seeds[data]))
        self._tasked.update(slots)
        if edits:
            rows, values, seeds = map(list, zip(*sorted(edits)))
            self._engine.edit(rows, None, values, seeds)

    def _choose_slots(self, lanes: list[Lane]) -> list[int]:
        """Where possible, those that hold the lanes' tasks already."""
        tasks = self._episodes.plan.tasks
        slots = [lane.slot for lane in lanes]
        if tasks is not None and None in slots:
            holders: dict[bytes | None, list[int]] = {}
            for slot in reversed(self.free):
                holders.setdefault(self._engine.journal.task(slot), []).append(slot)
            for i, lane in enumerate(lanes):
                if slots[i] is None and (found := holders.get(tasks.pickles[lane.task])):
                    slots[i] = found.pop()
        taken = set(slots)
        others = (slot for slot in self.free if slot not in taken)
        return [next(others) if slot is None else slot for slot in slots]

    def reset(self, slots: Array) -> Infos | None:
        engine, episodes = self._engine, self._episodes
        options = episodes.options(slots)
        seeds_rows, resets_rows = engine.factory.capabilities
        if seeds_rows:
            return engine.reset(slots, seeding.env_seeds(episodes.key[slots]).tolist(), options)
        if episodes.running.any() or (self.is_seeded and resets_rows):
            return engine.reset(slots, [None] * len(slots), options)
        self.is_seeded = True
        key, given = int(episodes.key[slots[0]]), dict(zip(slots.tolist(), options))
        seeds = [seeding.env_seed(seeding.child(key, row)) for row in range(engine.size)]
        options = [given.get(row, options[0]) for row in range(engine.size)]
        infos = engine.reset(np.arange(engine.size), seeds, options)
        return infos and infos.table().take(slots)

    def can_resets_ride(self) -> bool:
        """Whether a lane's next reset can be done in the step that ends its episode.

        That needs the shard to know of the end, and the reset to take nothing but a seed. A batched
        env must also get the resets of a step in one call, as what it draws from `np.random`
        depends on that. So its resets wait while they may coincide with those of new lanes.
        """
        factory, plan = self._engine.factory, self._episodes.plan
        if plan.end_probability or plan.lengths is not None or self._episodes.have_options:
            return False
        return factory.capabilities.seeds_rows and not (factory.batched and self.queue)
