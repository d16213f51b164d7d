"""The one collection loop. It runs in the caller or in a worker, over an `Engine`."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from vecexec._data.infos import Infos
from vecexec._data.table import Table
from vecexec._engine.engine import Engine
from vecexec._engine.messages import BOUND, DISABLED, PLANNED, Description
from vecexec._engine.step import Step
from vecexec._random import seeding
from vecexec._sampling.episodes import Episodes
from vecexec._sampling.plan import Lane, Plan
from vecexec._sampling.policies import Policies
from vecexec._sampling.policy_rng import PolicyStreams
from vecexec._sampling.recording import Recording
from vecexec._sampling.schedule import SCHEDULES
from vecexec._sampling.sink import Decision, Pending, Sink
from vecexec._sampling.starter import Starter
from vecexec._util.heartbeat import HEARTBEAT, in_worker
from vecexec._util.trees import Array
from vecexec.errors import EnvError, StateError

_END_DRAW = -2  # policies' draws count up from 1
_NOBODY = np.empty(0, np.intp)


@dataclasses.dataclass
class Run:
    """What is special about one run of a loop.

    Attributes:
        between: called after each step.
        budget: the steps that each slot may still take, which the loop counts down.
        resets_at_end: whether a slot without budget still begins its lane's next episode.
        more_lanes: gives lanes for the free slots that have budget.
        act: takes the policy's place. It gets slots, and returns the leaves of their actions.
    """

    sink: Sink
    between: Callable[[], None] | None = None
    budget: Array | None = None
    resets_at_end: bool = False
    more_lanes: Callable[[list[int]], list[Lane]] | None = None
    act: Callable[[Array], list[Array]] | None = None


class Loop:
    """Calls the policy, steps the engine, and hands the steps to a sink. Between runs it is paused.

    A slot is *free*, or holds a lane. Then it is *due* until its env has been reset for the lane's
    current episode, and *running* until that episode ends. A running slot is *ready* when it waits
    for an action.
    """

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._edition = 0
        self._tasked: set[int] = set()
        self._streams: PolicyStreams | None = None
        engine.supervisor.on_close(self._release)

    def _release(self) -> None:
        for name in ("episodes", "policies", "_starter", "_streams"):
            vars(self).pop(name, None)

    def describe(self) -> Description:
        return self.engine.description

    def close(self) -> None:
        self.engine.close()

    def sample_tasks(self, *args: Any) -> Any:
        return self.engine.sample_tasks(*args)

    def start(self, plan: Plan, lanes: Iterable[Lane] = ()) -> None:
        """Forget all episodes, and take `plan` for the next ones."""
        self.engine.expire()
        self.engine.begin()
        self.engine.sync.deliver()
        if plan.edition != self._edition:
            self._edition, self._tasked = plan.edition, set()
        self.episodes = Episodes(self.engine, plan)
        self._starter = Starter(self.episodes, lanes, self._tasked)
        self._schedule = SCHEDULES[plan.schedule](self.engine)
        self.policies = Policies(self.episodes, self._schedule.largest_batch)
        self._follow_policy()
        if in_worker():
            self.engine.seed_process()

    def change(self, plan: Plan) -> None:
        """Go on with the episodes under way, under another plan."""
        self.episodes.plan = plan
        self.policies.load()
        self._follow_policy()

    def _follow_policy(self) -> None:
        if self.episodes.plan.in_workers:
            self._streams = self._streams or PolicyStreams()
            self._streams.follow([self.policies.actors, self.engine.description.action_space])

    def run(
        self,
        lanes: Iterable[Lane],
        recording: Recording | None = None,
        between: Callable[[], None] | None = None,
    ) -> Recording:
        """Run until all lanes are through."""
        recording = recording or Recording(self.engine.observations, self.engine.actions)
        self.go(lanes, Run(recording, between))
        return recording

    def resume(self, changes: dict[str, Any], lanes: list[Lane], steps: int) -> Recording:
        """Change fields of the plan, and run each env for `steps`."""
        self.change(self.episodes.plan.but(**changes))
        recording = Recording(self.engine.observations, self.engine.actions)
        self.go(lanes, Run(recording, budget=np.full(self.engine.size, steps)))
        return recording

    def go(self, lanes: Iterable[Lane], run: Run) -> None:
        """Run until no slot has both an episode and budget."""
        plan, queue = self.episodes.plan, self._starter.queue
        queue.extend(lanes)
        if self._streams is None or not plan.in_workers:
            self._go(run)
            return
        # No two chunks begin with the same trial. A loop with budgets always has the same envs.
        first = queue[0] if run.budget is None else Lane(self.engine.indices.start, range(0))
        key = seeding.branch(plan.key, seeding.POLICIES, plan.slice, first.task, first.trials.start)
        self._streams.run(key, lambda: self._go(run))

    def _go(self, run: Run) -> None:
        episodes = self.episodes
        self._run = run
        self._pending = Pending()
        self._observed: tuple[Array, list[Array]] = _NOBODY, []  # the last step's rows, and theirs
        self._changed = True  # episodes have ended or begun since the policies were told
        self._starter.is_seeded = False
        self._ready = _NOBODY
        try:
            running = episodes.running.nonzero()[0]
            run.sink.begin(episodes, running, None)
            self._make_ready(running)
            while True:
                if HEARTBEAT.cancelled():
                    raise StateError("The call was cancelled, as its sampler was closed.")
                if self._changed:
                    self._start_episodes()
                if not len(self._ready) and not self._pending:
                    break
                slots = self._schedule.choose(self._ready)
                if len(slots):
                    self._send(slots)
                if self._pending and (step := self._schedule.wait()) is not None:
                    self._receive(step)
            running = episodes.running.nonzero()[0]
            if len(running):
                run.sink.pause(running, self.engine.observe(running))
        except EnvError as error:
            self._locate(error)
            raise
        finally:
            del self._run, self._pending, self._observed

    def _locate(self, error: EnvError) -> None:
        """Add which episode it was."""
        episodes, slot = self.episodes, error.env_index - self.engine.indices.start
        if error.task is None and 0 <= slot < self.engine.size and slot not in self._starter.free:
            if error.doing == "reset" and episodes.running[slot]:  # one that rode with a step
                episodes.advance(np.array([slot]))
            error.task = int(episodes.task[slot])
            error.episode = int(episodes.episode[slot])
            error.seed = seeding.env_seed(int(episodes.key[slot]))

    def _make_ready(self, slots: Array) -> None:
        budget = self._run.budget
        if budget is not None and np.count_nonzero(budget) < len(budget):
            slots = slots[budget[slots] > 0]
        self._ready = np.sort(np.concatenate([self._ready, slots])) if len(self._ready) else slots

    # One step

    def _send(self, slots: Array) -> None:
        engine, run = self.engine, self._run
        is_all = len(slots) == len(self._ready)
        self._ready = _NOBODY if is_all else np.setdiff1d(self._ready, slots, assume_unique=True)
        observed, observations = self._observed
        if observed is not slots:
            observations = engine.observe(slots)
        if run.act is None:
            actions, extras = self.policies.act(slots, observations)
        else:
            actions, extras = run.act(slots), Table(len(slots))
        self._pending.add(Decision(slots, observations, actions, extras))

        rows = None if len(slots) == engine.size else slots
        if run.budget is not None:
            run.budget[... if rows is None else rows] -= 1
        if not self._resets_ride:
            engine.send(actions, DISABLED, rows)
            return
        following = self.episodes.following.take(slots, 0)
        if run.budget is not None and not run.resets_at_end:
            following[run.budget[slots] == 0, BOUND] = 0
        engine.send([*actions, following], PLANNED, rows)

    def _receive(self, step: Step) -> None:
        episodes, run = self.episodes, self._run
        decision = self._pending.take(step.rows)
        run.sink.step(episodes, decision, step)
        episodes.stepped(decision.actions, step)
        self._observed = step.rows, step.observations
        if episodes.plan.end_probability or episodes.plan.lengths is not None:
            self._cut_short(step)
        self._make_ready(self._end_episodes(step) if len(step.ended) else step.rows)
        if run.between is not None:
            run.between()

    def _cut_short(self, step: Step) -> None:
        """Add the plan's own reasons to end an episode to the step."""
        episodes, plan = self.episodes, self.episodes.plan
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

    def _end_episodes(self, step: Step) -> Array:
        """Return the slots of the step that are still running, in their old episodes or new."""
        episodes, starter, ended, finals = self.episodes, self._starter, step.ended, step.finals
        self._changed = True
        if len(step.lost):  # their trials run again, and the unfinished paths are dropped
            episodes.repeat_trial(step.rows[step.lost])
            starter.due += step.rows[step.lost].tolist()
            kept = ~np.isin(ended, step.lost)
            ended, finals = ended[kept], [array[kept] for array in finals]
        slots = step.rows[ended]
        self._run.sink.end(slots, finals, step.terminated[ended], step.truncated[ended])
        for previous, final in zip(episodes.finals, finals):
            previous[slots] = final

        if len(step.reset) == len(step.ended):  # all of them have begun their next episodes
            episodes.advance(slots)
            self._begun(slots, step.reset_infos)
            return step.rows
        episodes.running[step.rows[step.ended]] = False
        goes_on = episodes.goes_on(slots)
        starter.free.update(dict.fromkeys(slots[~goes_on].tolist()))
        if len(slots := slots[goes_on]):
            episodes.advance(slots)
        if len(step.reset):
            self._begun(step.rows[step.reset], step.reset_infos)
        starter.due += slots[~episodes.running[slots]].tolist()
        running: Array = step.rows[episodes.running[step.rows]]
        return running

    # Starting episodes

    def _start_episodes(self) -> None:
        starter, run, budget = self._starter, self._run, self._run.budget
        self._changed = False
        self.policies.outdate()
        if self.engine.factory.capabilities.resets_rows or not self.episodes.running.any():
            if run.more_lanes is not None and budget is not None and starter.free:
                starter.queue.extend(run.more_lanes([i for i in starter.free if budget[i]]))
            if starter.queue and (budget is None or budget.any()):
                starter.admit()
            due, starter.due = sorted(starter.due), []
            if budget is not None and not run.resets_at_end:
                starter.due = [slot for slot in due if not budget[slot]]
                due = [slot for slot in due if budget[slot]]
            if due:
                slots = np.array(due, np.intp)
                self._observed = _NOBODY, []
                self._begun(slots, starter.reset(slots))
                self._make_ready(slots)
        self._resets_ride = starter.can_resets_ride()

    def _begun(self, slots: Array, infos: Infos | None) -> None:
        """These slots' envs have been reset."""
        self.episodes.running[slots] = True
        self.episodes.note_infos(slots, infos)
        self._run.sink.begin(self.episodes, slots, infos)
