"""The one collection loop. It runs in the caller or in a worker, over a `Fleet`."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from vecexec import seeding
from vecexec.engine.block import Description
from vecexec.engine.fleet import Fleet
from vecexec.engine.shard import DISABLED
from vecexec.errors import EnvError
from vecexec.sampling.actors import Actors
from vecexec.sampling.context import Slots
from vecexec.sampling.plan import Lane, Plan
from vecexec.sampling.recording import Recording
from vecexec.table import Table
from vecexec.trees import Array
from vecexec.workers.host import PULSE, in_worker

_END_DRAW = -2  # policies' draws count up from 1


class _Cursor:
    """How far a lane has come."""

    __slots__ = ("episode", "key", "lane", "steps", "task_key", "trial_steps")

    def __init__(self, lane: Lane, plan: Plan) -> None:
        self.lane = lane
        noise_id = lane.task if plan.noise_ids is None else plan.noise_ids[lane.task]
        self.task_key = seeding.child(plan.key, noise_id)
        self.steps = 0
        self.start_trial(lane.trials.start, plan.trial_length)

    def start_trial(self, trial: int, trial_length: int) -> None:
        self.episode = trial * trial_length
        self.key = seeding.child(self.task_key, self.episode)
        self.trial_steps = 0

    def advance(self, length: int, trial_length: int) -> bool:
        """Move past an episode of `length` steps. False if the lane is through."""
        self.trial_steps += length
        trial, position = divmod(self.episode, trial_length)
        if position + 1 < trial_length:
            self.episode += 1
            self.key = seeding.child(self.task_key, self.episode)
            return True
        self.steps += self.trial_steps
        trial += self.lane.trials.step
        if trial >= self.lane.trials.stop and self.steps >= self.lane.min_steps:
            return False
        self.start_trial(trial, trial_length)
        return True


class Loop:
    """Gives lanes to free envs, and steps them. Between calls of `run` it is paused."""

    def __init__(self, fleet: Fleet) -> None:
        self.fleet = fleet
        # Taking turns between shards spreads a few episodes over all workers.
        turns = itertools.chain.from_iterable(itertools.zip_longest(*fleet.shares))
        self._slot_order = [slot for slot in turns if slot is not None]

    def describe(self) -> Description:
        return self.fleet.description

    def close(self) -> None:
        self.fleet.close()

    def start(self, plan: Plan, lanes: Iterable[Lane] = ()) -> None:
        """Forget all episodes, and take `plan` for the next ones."""
        self.fleet.begin(resetting=True)
        self._plan = plan
        self._slots = Slots(self.fleet, plan)
        self._actors = Actors(self._slots)
        if in_worker():
            self.fleet.local.seed_process()
        self._queue: collections.deque[Lane] = collections.deque(lanes)
        self._free = dict.fromkeys(self._slot_order)
        self._cursors: dict[int, _Cursor] = {}
        self._starting: list[int] = []  # slots whose next episode is due
        self._running = np.empty(0, np.intp)
        self._path_ids = np.zeros(self.fleet.size, np.int32)

    def resume(self, changes: dict[str, Any], lanes: list[Lane], steps: int) -> Recording:
        """Change fields of the plan, then `run`."""
        vars(self._plan).update(changes)
        self._actors.load()
        return self.run(lanes, steps=steps)

    def run(
        self,
        lanes: Iterable[Lane],
        recording: Recording | None = None,
        between: Callable[[], None] | None = None,
        steps: int | None = None,
    ) -> Recording:
        """Run until all lanes are through, or for `steps`. `between` is called after each step."""
        self._queue.extend(lanes)
        self._recording = recording = recording or Recording()
        self._changed, self._seeded = True, False
        try:
            self._open_paths(self._running.tolist(), Table(len(self._running)))
            for _ in itertools.count() if steps is None else range(steps):
                if self._changed:
                    self._start_episodes()
                if not len(self._running) or PULSE.cancelled():
                    break
                self._step()
                if between is not None:
                    between()
            if len(self._running):
                unfinished = np.zeros(len(self._running), bool)
                self._close_paths(self._running, unfinished, unfinished)
        except EnvError as error:
            cursor = self._cursors.get(error.env_index - self.fleet.indices.start)
            if cursor is not None and error.task is None:
                error.task, error.episode = cursor.lane.task, cursor.episode
                error.seed = seeding.env_seed(cursor.key)
            raise
        finally:
            del self._recording
        return recording

    def _admit(self) -> None:
        """Give waiting lanes the free slots: where possible, those that hold their task."""
        count = min(len(self._queue), len(self._free))
        lanes = [self._queue.popleft() for _ in range(count)]
        tasks, free = self._plan.tasks, self._free
        holders: dict[bytes | None, list[int]] = {}
        for slot in reversed(free) if tasks else ():
            holders.setdefault(self.fleet.task(slot), []).append(slot)
        slots = [lane.slot for lane in lanes]
        for i, lane in enumerate(lanes):
            if slots[i] is None and tasks and holders.get(tasks[lane.task]):
                slots[i] = holders[tasks[lane.task]].pop()
        taken = set(slots)
        others = iter([slot for slot in free if slot not in taken])
        changes = {}
        for lane, slot in zip(lanes, slots):
            slot = next(others) if slot is None else slot
            del free[slot]
            self._cursors[slot] = _Cursor(lane, self._plan)
            self._starting.append(slot)
            if tasks and self.fleet.task(slot) != tasks[lane.task]:
                changes[slot] = tasks[lane.task]
        if changes:
            rows = sorted(changes)
            self.fleet.edit(rows, None, [changes[row] for row in rows], reseed=True)

    def _start_episodes(self) -> None:
        self._changed = False
        if self.fleet.recipe.resets_rows or not len(self._running):
            if self._queue and self._free:
                self._admit()
            if self._starting:
                rows, self._starting = sorted(self._starting), []
                cursors = [self._cursors[row] for row in rows]
                infos = self._reset(rows, cursors)
                known, where = self._slots, np.array(rows)
                known.task[where] = [cursor.lane.task for cursor in cursors]
                known.episode[where] = [cursor.episode for cursor in cursors]
                known.key[where] = np.array([cursor.key for cursor in cursors], np.uint64)
                known.infos.append((where, infos))
                self._open_paths(rows, infos)
                self._running = np.sort(np.concatenate([self._running, where]))
        if len(self._running):
            self._actors.regroup(self._running)

    def _reset(self, rows: list[int], cursors: list[_Cursor]) -> Table:
        fleet = self.fleet
        options = [o[c.episode] if isinstance(o := c.lane.options, dict) else o for c in cursors]
        if fleet.recipe.seeds_rows:
            return fleet.reset(rows, [seeding.env_seed(c.key) for c in cursors], options)
        if len(self._running) or (self._seeded and fleet.recipe.resets_rows):
            return fleet.reset(rows, [None] * len(rows), options)
        # Such a batched env takes seeds only all at once.
        self._seeded, everything, given = True, range(fleet.size), dict(zip(rows, options))
        seeds = [seeding.env_seed(seeding.child(cursors[0].key, row)) for row in everything]
        options = [given.get(row, options[0]) for row in everything]
        return fleet.reset(list(everything), seeds, options).take(np.array(rows))

    def _open_paths(self, rows: list[int], infos: Table) -> None:
        seeded = self.fleet.recipe.seeds_rows
        paths = (
            (cursor.lane.task, cursor.episode, seeding.env_seed(cursor.key) if seeded else -1)
            for cursor in map(self._cursors.__getitem__, rows)
        )
        ids = self._recording.begin(paths, infos)
        self._path_ids[rows] = np.arange(ids.start, ids.stop)

    def _close_paths(self, slots: Array, terminated: Array, truncated: Array) -> None:
        finals = [array.take(slots, 0) for array in self.fleet.board.observations]
        self._recording.end(self._path_ids[slots], finals, terminated, truncated)
        for kept, final in zip(self._slots.finals, finals):
            kept[slots] = final

    def _step(self) -> None:
        fleet, known, running = self.fleet, self._slots, self._running
        board = fleet.board
        actions, extras = self._actors.act()
        observations = [array.take(running, 0) for array in board.observations]
        fleet.step_async(actions, DISABLED, None if len(running) == fleet.size else running)
        infos, _, _, lost = fleet.step_wait()
        rewards = board.rewards[running]
        self._recording.step(self._path_ids[running], observations, actions, rewards, infos, extras)
        known.last_step, known.infos = (running, actions, rewards), [(running, infos)]

        terminated, truncated = board.terminated[running], board.truncated[running]
        done = self._done(terminated, truncated)
        if not (lost or done.any()):
            self._actors.stepped()
            return
        ended = done
        if lost:  # their trials run again from the start, and the unfinished paths are dropped
            gone = np.isin(running, lost)
            ended, done = done & ~gone, done | gone
            for slot in running[gone].tolist():
                cursor, length = self._cursors[slot], self._plan.trial_length
                cursor.start_trial(cursor.episode // length, length)
                self._starting.append(slot)
        slots = running[ended]
        self._close_paths(slots, terminated[ended], truncated[ended])
        for slot, length in zip(slots.tolist(), board.steps[slots].tolist()):
            if self._cursors[slot].advance(length, self._plan.trial_length):
                self._starting.append(slot)
            else:
                del self._cursors[slot]
                self._free[slot] = None
        self._running, self._changed = running[~done], True

    def _done(self, terminated: Array, truncated: Array) -> Array:
        """Add the plan's own reasons to `truncated`, and return which episodes end."""
        plan, known, running = self._plan, self._slots, self._running
        if plan.end_probability:
            steps = self.fleet.board.steps[running]
            draws = seeding.uniform(known.key[running], steps, _END_DRAW, ())
            truncated |= draws < plan.end_probability
        if plan.lengths is not None:
            over: Array = self.fleet.board.steps[running] >= plan.lengths[known.task[running]]
            truncated |= over
            if plan.ignore_done:
                return over
        done: Array = terminated | truncated
        return done
