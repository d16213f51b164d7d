"""The one collection loop. It runs in the caller or in a worker, over an `Engine`."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from vecexec._base import seeding
from vecexec._base.heartbeat import HEARTBEAT, in_worker
from vecexec._base.trees import Array
from vecexec._data.infos import Infos
from vecexec._engine.engine import Engine
from vecexec._engine.messages import DISABLED, PLANNED, Description
from vecexec._engine.step import Step
from vecexec._sampling.episodes import Episodes
from vecexec._sampling.plan import Lane, Plan
from vecexec._sampling.policies import Policies
from vecexec._sampling.policy_rng import PolicyStreams
from vecexec._sampling.recording import Recording
from vecexec.errors import EnvError

_END_DRAW = -2  # policies' draws count up from 1


class Loop:
    """Gives lanes to free slots, and steps them. Between calls of `run` it is paused.

    A slot is *free*, or holds a lane. Then it is *due* until its env has been reset for the lane's
    current episode, and *running* until that episode ends.
    """

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        # Taking turns between shards spreads a few episodes over all workers.
        shares = [member.share for member in engine.supervisor.members]
        turns = itertools.chain.from_iterable(itertools.zip_longest(*shares))
        self._slot_order = [slot for slot in turns if slot is not None]
        self._edition = 0
        self._streams: PolicyStreams | None = None

    def describe(self) -> Description:
        return self.engine.description

    def close(self) -> None:
        self.engine.close()

    def start(self, plan: Plan, lanes: Iterable[Lane] = ()) -> None:
        """Forget all episodes, and take `plan` for the next ones."""
        self.engine.expire()
        self.engine.begin()
        self.engine.upkeep.deliver(self.engine.upkeep.latest)
        if plan.edition != self._edition:
            self.engine.journal.outdated.update(range(self.engine.size))
            self._edition = plan.edition
        self._episodes = Episodes(self.engine, plan)
        self._policies = Policies(self._episodes)
        self._find_generators()
        if in_worker():
            self.engine.local_shard.seed_process()
        self._queue: collections.deque[Lane] = collections.deque(lanes)
        self._free = dict.fromkeys(self._slot_order)
        self._due: list[int] = []
        self._path_ids = np.zeros(self.engine.size, np.int32)

    def resume(self, changes: dict[str, Any], lanes: list[Lane], steps: int) -> Recording:
        """Change fields of the plan, then `run`."""
        self._episodes.plan = self._episodes.plan.but(**changes)
        self._policies.load()
        self._find_generators()
        return self.run(lanes, steps=steps)

    def _find_generators(self) -> None:
        if self._episodes.plan.in_workers:
            self._streams = self._streams or PolicyStreams()
            self._streams.follow([self._policies.actors, self.engine.description.action_space])

    def run(
        self,
        lanes: Iterable[Lane],
        recording: Recording | None = None,
        between: Callable[[], None] | None = None,
        steps: int | None = None,
    ) -> Recording:
        """Run until all lanes are through, or for `steps`. `between` is called after each step."""
        engine, plan = self.engine, self._episodes.plan
        self._queue.extend(lanes)
        recording = recording or Recording(engine.observations, engine.actions)
        if self._streams is None or not plan.in_workers:
            return self._run(recording, between, steps)
        # No two chunks begin with the same trial. A paused loop always has the same envs.
        first = self._queue[0] if steps is None else Lane(engine.indices.start, range(0))
        key = seeding.branch(plan.key, seeding.POLICIES, plan.slice, first.task, first.trials.start)
        return self._streams.run(key, self._run, recording, between, steps)

    def _run(
        self, recording: Recording, between: Callable[[], None] | None, steps: int | None
    ) -> Recording:
        episodes = self._episodes
        self._recording = recording
        self._changed = True  # episodes have ended or begun since the policies were told
        self._seeded = False
        try:
            self._open_paths(episodes.running, None)
            for count in itertools.count(1) if steps is None else range(1, steps + 1):
                if self._changed:
                    self._start_episodes()
                if not len(episodes.running) or HEARTBEAT.cancelled():
                    break
                self._step(last=count == steps)
                if between is not None:
                    between()
            if len(episodes.running):
                unfinished = np.zeros(len(episodes.running), bool)
                finals = self.engine.observe(episodes.running)
                recording.end(self._path_ids[episodes.running], finals, unfinished, unfinished)
        except EnvError as error:
            self._locate(error)
            raise
        finally:
            del self._recording
        return recording

    def _locate(self, error: EnvError) -> None:
        """Add which episode it was."""
        episodes, slot = self._episodes, error.env_index - self.engine.indices.start
        if error.task is None and 0 <= slot < self.engine.size and slot not in self._free:
            if error.doing == "reset" and slot in episodes.running:  # one that rode with a step
                episodes.advance(np.array([slot]))
            error.task = int(episodes.task[slot])
            error.episode = int(episodes.episode[slot])
            error.seed = seeding.env_seed(int(episodes.key[slot]))

    # One step

    def _step(self, last: bool) -> None:
        engine, episodes = self.engine, self._episodes
        running = episodes.running
        rows = None if len(running) == engine.size else running
        actions, extras = self._policies.act()
        if self._resets_ride and not last:
            following = episodes.following if rows is None else episodes.following.take(rows, 0)
            engine.send([*actions, following], PLANNED, rows)
        else:
            engine.send(actions, DISABLED, rows)
        step = engine.receive()

        path_ids = self._path_ids[running]
        seen = episodes.observations
        self._recording.step(path_ids, seen, actions, step.rewards, step.infos, extras)
        episodes.t += 1
        episodes.observations = step.observations
        episodes.last_step = running, actions, step.rewards
        episodes.infos = [(running, step.infos)]

        if episodes.plan.end_probability or episodes.plan.lengths is not None:
            self._cut_short(step)
        if len(step.ended):
            self._end_episodes(step)
        else:
            self._policies.stepped()

    def _cut_short(self, step: Step) -> None:
        """Add the plan's own reasons to end an episode to the step."""
        episodes, plan = self._episodes, self._episodes.plan
        t = episodes.t[step.rows]
        if plan.end_probability:
            draws = seeding.uniform(episodes.key[step.rows], t, _END_DRAW, ())
            step.truncated |= draws < plan.end_probability
        over = step.terminated | step.truncated
        if plan.lengths is not None:
            long_enough = t >= plan.lengths[episodes.task[step.rows]]
            step.truncated |= long_enough
            over = long_enough if plan.ignore_done else over | long_enough
        over[step.lost] = True
        step.ended = over.nonzero()[0]
        step.finals = [array.take(step.ended, 0) for array in step.observations]

    def _end_episodes(self, step: Step) -> None:
        episodes, ended, finals = self._episodes, step.ended, step.finals
        if len(step.lost):  # their trials run again, and the unfinished paths are dropped
            episodes.repeat_trial(step.rows[step.lost])
            self._due += step.rows[step.lost].tolist()
            kept = ~np.isin(ended, step.lost)
            ended, finals = ended[kept], [array[kept] for array in finals]
        slots = step.rows[ended]
        flags = step.terminated[ended], step.truncated[ended]
        self._recording.end(self._path_ids[slots], finals, *flags)
        for previous, final in zip(episodes.finals, finals):
            previous[slots] = final

        if len(step.reset) == len(step.ended):  # all of them have begun their next episodes
            episodes.advance(slots)
            self._begun(slots, step.reset_infos)
        else:
            goes_on = episodes.goes_on(slots)
            self._free.update(dict.fromkeys(slots[~goes_on].tolist()))
            slots = slots[goes_on]
            if len(slots):
                episodes.advance(slots)
            if len(step.reset):
                self._begun(slots, step.reset_infos)
            else:
                self._due += slots.tolist()
            stays = np.ones(len(step.rows), bool)
            stays[step.ended] = False
            stays[step.reset] = True
            episodes.running = step.rows[stays]
            episodes.observations = [array[stays] for array in step.observations]
        self._changed = True

    # Starting episodes

    def _start_episodes(self) -> None:
        engine, episodes = self.engine, self._episodes
        self._changed = False
        if engine.source.abilities.resets_rows or not len(episodes.running):
            if self._queue and self._free:
                self._admit()
            if self._due:
                slots, self._due = np.array(sorted(self._due)), []
                self._begun(slots, self._reset(slots))
                episodes.running = np.sort(np.concatenate([episodes.running, slots]))
                episodes.observations = engine.observe(episodes.running)
        self._resets_ride = self._can_resets_ride()
        if len(episodes.running):
            self._policies.regroup()

    def _can_resets_ride(self) -> bool:
        """Whether a lane's next reset can be done in the step that ends its episode.

        That needs the shard to know of the end, and the reset to take nothing but a seed. A batched
        env must also get the resets of a step in one call, as what it draws from `np.random`
        depends on that. So its resets wait while they may coincide with those of new lanes.
        """
        source, episodes, plan = self.engine.source, self._episodes, self._episodes.plan
        if plan.end_probability or plan.lengths is not None or episodes.have_options:
            return False
        return source.abilities.seeds_rows and not (source.batched and self._queue)

    def _admit(self) -> None:
        """Give waiting lanes the free slots, and set the tasks that those lack."""
        count = min(len(self._queue), len(self._free))
        lanes = [self._queue.popleft() for _ in range(count)]
        tasks, journal = self._episodes.plan.tasks, self.engine.journal
        slots = self._choose_slots(lanes)
        for slot in slots:
            del self._free[slot]
        self._due += slots
        self._episodes.admit(np.array(slots), lanes)
        if tasks is not None:
            wanted = {slot: tasks.pickles[lane.task] for slot, lane in zip(slots, lanes)}
            rows = sorted(slot for slot in slots if journal.task(slot) != wanted[slot])
            if rows:
                values = [wanted[row] for row in rows]
                self.engine.edit(rows, None, values, [tasks.seeds[value] for value in values])

    def _choose_slots(self, lanes: list[Lane]) -> list[int]:
        """Where possible, those that hold the lanes' tasks already."""
        tasks = self._episodes.plan.tasks
        slots = [lane.slot for lane in lanes]
        if tasks is not None:
            holders: dict[bytes | None, list[int]] = {}
            for slot in reversed(self._free):
                holders.setdefault(self.engine.journal.task(slot), []).append(slot)
            for i, lane in enumerate(lanes):
                if slots[i] is None and (found := holders.get(tasks.pickles[lane.task])):
                    slots[i] = found.pop()
        taken = set(slots)
        others = (slot for slot in self._free if slot not in taken)
        return [next(others) if slot is None else slot for slot in slots]

    def _reset(self, slots: Array) -> Infos | None:
        engine, episodes = self.engine, self._episodes
        options = episodes.options(slots)
        seeds_rows, resets_rows = engine.source.abilities
        if seeds_rows:
            return engine.reset(slots, seeding.env_seeds(episodes.key[slots]).tolist(), options)
        if len(episodes.running) or (self._seeded and resets_rows):
            return engine.reset(slots, [None] * len(slots), options)
        # Such a batched env takes seeds only all at once.
        self._seeded = True
        key, given = int(episodes.key[slots[0]]), dict(zip(slots.tolist(), options))
        seeds = [seeding.env_seed(seeding.child(key, row)) for row in range(engine.size)]
        options = [given.get(row, options[0]) for row in range(engine.size)]
        infos = engine.reset(np.arange(engine.size), seeds, options)
        return infos and infos.table().take(slots)

    def _begun(self, slots: Array, infos: Infos | None) -> None:
        """These slots' envs have been reset."""
        self._episodes.infos.append((slots, infos))
        self._open_paths(slots, infos)

    def _open_paths(self, slots: Array, infos: Infos | None) -> None:
        episodes = self._episodes
        seeded = self.engine.source.abilities.seeds_rows
        seeds = seeding.env_seeds(episodes.key[slots]) if seeded else np.full(len(slots), -1)
        facts = episodes.task[slots], episodes.episode[slots], seeds
        self._path_ids[slots] = self._recording.begin(*facts, infos)
