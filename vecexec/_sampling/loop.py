"""The loop of all samplers and collectors: call the policy, step the envs, record the step.

A `Loop` runs in the caller or in a worker, on an `Engine`. Its `Scheduler` gives jobs to envs, its
`Episodes` keep the books, and a `PathBuffer` or a `RolloutBuffer` records the data.
"""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from vecexec._data import success
from vecexec._data.infos import Infos
from vecexec._engine.engine import Engine
from vecexec._engine.messages import BOUND, DISABLED, PLANNED, Description
from vecexec._engine.settings import Settings
from vecexec._engine.step import Step
from vecexec._random import seeding
from vecexec._sampling.episodes import Episodes
from vecexec._sampling.path_buffer import PathBuffer
from vecexec._sampling.plan import MOST_FAILURES, Chunk, Plan
from vecexec._sampling.policy import CopysGenerators, PolicyCaller
from vecexec._sampling.policy_state import State
from vecexec._sampling.rollout_buffer import RolloutBuffer
from vecexec._sampling.scheduler import Scheduler
from vecexec._util import trees
from vecexec._util.heartbeat import HEARTBEAT
from vecexec._util.memory import Recycler
from vecexec._util.trees import Array
from vecexec.errors import EnvError, StateError, VecExecError

# The number of the random draw for `end_probability`. A policy's draws count up from 1.
_END_DRAW = -2
_NOBODY = np.empty(0, np.intp)

Watcher = Callable[[Any, Any], None]  # called after each step, with the episodes and the buffer


class Pause(NamedTuple):
    """Where a loop stands between two runs. A loop in this process goes on using these `states`."""

    episodes: Episodes
    observations: list[Array]
    states: list[State]


class Result(NamedTuple):
    buffer: Any  # None if the run is suspended because it lacks jobs
    pause: Pause | None  # set after a chunk with `steps`, and for a suspended run


class Loop:
    """Runs episodes. Give it a plan with `start`, and then call `run` for each chunk.

    A running env is *ready* when it waits for an action. The setting `schedule` decides which ready
    envs the policy gets, and which steps the loop waits for.
    """

    def __init__(self, engine: Engine, settings: Settings) -> None:
        self._engine = engine
        self._status = engine.status
        self._scheduler = Scheduler(engine)
        in_workers = settings.policy_in == "workers"
        self._generators = CopysGenerators() if in_workers and not settings.shares_policy else None
        self._has_threads = settings.shares_policy
        # A loop in a worker has all of its envs in its own process, so it has nothing to wait for.
        self._schedule = "lockstep" if in_workers else settings.schedule
        largest = math.ceil(engine.size / 2) if self._schedule == "alternate" else engine.size
        self._fixed_size = largest if settings.fixed_batch else None
        self._memory = Recycler()
        self._buffer: Any = None  # exists during a run, also a suspended one
        # The envs of the last step, and their observations.
        self._observed: tuple[Array, list[Array]] = _NOBODY, []
        engine.supervisor.on_close(self._release)

    def _release(self) -> None:
        self._observed = _NOBODY, []
        for name in ("_episodes", "_at_pause", "_policy", "_plan", "_generators", "_memory"):
            vars(self).pop(name, None)

    def describe(self) -> Description:
        return self._engine.description

    def close(self) -> VecExecError | None:
        return self._engine.close()

    def sample_tasks(self, key: int, *args: Any) -> Any:
        return self._engine.sample_tasks(key, *args)

    def start(self, plan: Plan, is_resuming: bool) -> None:
        """Use `plan` for the next chunks. Forget all episodes, unless `is_resuming` is set."""
        engine = self._engine
        if not is_resuming:
            flat_spaces = engine.observations, engine.actions
            self._take(Episodes(engine.size, plan.trial_length, *flat_spaces), [])
        self._plan, self._ends_episodes = plan, plan.ends_episodes
        self._episodes.seed_span = plan.seed_span
        self._policy.take(plan, self._has_threads)
        self._scheduler.begin_call()
        if self._generators is not None:
            self._generators.follow(plan, engine.description.spaces.action)

    def restore(self, pause: Pause) -> None:
        """Continue from a `pause` in other envs. The trials that were running are abandoned."""
        self._take(pause.episodes.copy(), pause.observations)

    def _take(self, episodes: Episodes, observations: list[Array]) -> None:
        self._status.expire()
        self._engine.begin()
        self._episodes, self._at_pause, self._buffer = episodes, observations, None
        self._engine.failures.clear()
        self._policy = PolicyCaller(self._engine, episodes, self._fixed_size)

    # One chunk

    def run(self, chunk: Chunk, watcher: Watcher | None = None) -> Result:
        """Run until no env has both an episode and steps left. This resumes a suspended run."""
        self._chunk, self._watcher, self._lacks_jobs = chunk, watcher, False
        try:
            if self._buffer is None:
                self._begin_run()
            if self._generators is None:
                self._run()
            else:
                self._generators.run(self._plan, chunk.stream, self._run)
            if self._lacks_jobs:
                return Result(None, Pause(self._episodes.copy(), [], []))
            return Result(self._buffer, self._pause() if chunk.steps else None)
        except BaseException as error:
            self._status.expire()
            if isinstance(error, EnvError):
                self._locate(error)
            raise
        finally:
            self._buffer = self._buffer if self._lacks_jobs else None
            self._observed, self._chunk, self._watcher = (_NOBODY, []), Chunk((), ()), None

    def _run(self) -> None:
        engine, schedule, turn = self._engine, self._schedule, 0
        while not HEARTBEAT.cancelled():
            if self._has_idle_envs:
                self._start_episodes()
                if self._lacks_jobs:
                    return
                continue
            envs = self._ready
            if not len(envs) and not self._stepping:
                return
            if schedule == "alternate":  # even and odd envs, so that each worker has some of both
                envs, turn = envs[envs % 2 == turn], 1 - turn
            step = self._send(envs) if len(envs) else None
            if schedule == "lockstep":
                self._receive(step or engine.receive())
            elif schedule == "first_ready":
                self._receive(engine.receive(min_rows=1))
            elif self._stepping and self._status.stepping(oldest=True)[0] % 2 == turn:
                self._receive(engine.receive(oldest=True))
        raise StateError("The call was cancelled, as its sampler was closed.")

    def _begin_run(self) -> None:
        engine, episodes, chunk, size = self._engine, self._episodes, self._chunk, self._engine.size
        if self._plan.is_rollout and chunk.steps:
            self._buffer = RolloutBuffer(chunk.steps, size, engine.observations, self._memory)
        else:
            self._buffer = PathBuffer(engine.observations, engine.actions, bool(chunk.steps))
        # By env: the steps that it had left at its last failure, and its failures in a row.
        self._streaks: dict[int, tuple[int, int]] = {}
        self._scheduler.begin_run(chunk.jobs)
        # The steps that each env has left.
        self._left = np.full(size, chunk.steps) if chunk.steps else None
        self._rounds = self._stepping = 0  # the results received, and the envs now stepping
        self._next_check = 16 if self._engine.factory.limit is None and not chunk.steps else -1
        running = episodes.running.nonzero()[0]
        if len(lost := self._status.needing_reset(running)):  # these envs have been rebuilt
            self._abandon(lost, trees.take(self._at_pause, lost))
            episodes.skip_trials(lost, replace=not self._plan.is_rollout)
            self._scheduler.set_tasks(episodes, lost[episodes.has_job[lost]].tolist())
            self._skip_failures()
        if chunk.task_indices is not None:
            episodes.task = chunk.task_indices.copy()
            episodes.stop_after_trials()
        if len(lost) or chunk.task_indices is not None:
            running = episodes.running.nonzero()[0]
        self._ready = self._engine.all_rows if len(running) == size else running
        self._has_idle_envs = len(running) < size
        self._resets_in_step = self._scheduler.can_reset_in_step(episodes, self._plan)
        self._buffer.begin(episodes, running, None)

    def _pause(self) -> Pause:
        observations = self._at_pause = self._engine.observe(self._engine.all_rows)
        self._buffer.pause(self._episodes, observations)
        states = self._policy.states()
        for state in states:
            state.detach()
        return Pause(self._episodes.copy(), observations, states)

    def _locate(self, error: EnvError) -> None:
        """Add the task, the episode and its seed to an env's error."""
        episodes, env = self._episodes, error.env_index - self._engine.indices.start
        if error.task is None and 0 <= env < self._engine.size and episodes.has_job[env]:
            if error.doing == "reset" and episodes.running[env]:  # it was the next episode's reset
                episodes.advance(np.array([env]), keeps_totals=False)
            error.task = int(episodes.task_id[env] if self._plan.is_rollout else episodes.task[env])
            error.episode = int(episodes.episode[env])
            error.seed = episodes.seeds([env]).item()
        if error.can_be_skipped and self._engine.factory.offers_skipping:
            error.advice = '\nTo go on without the trials that fail, pass on_error="skip".'

    # One step

    def _send(self, envs: Array) -> Step | None:
        """Call the policy for `envs` and start their step. Return the step if it is complete."""
        engine, episodes, buffer = self._engine, self._episodes, self._buffer
        is_all = len(envs) == len(self._ready)
        self._ready = _NOBODY if is_all else np.setdiff1d(self._ready, envs, assume_unique=True)
        observed, observations = self._observed
        if observed is not envs:
            observations = engine.observe(envs)
        buffer.observed(episodes, envs, observations)
        actions, extras = self._policy.act(envs, observations)
        buffer.acted(envs, actions, extras)
        where = trees.index_of(envs)
        episodes.acted(where, actions)
        self._stepping += len(envs)
        inputs, autoreset = actions, DISABLED
        if self._resets_in_step:
            following = episodes.following[where]
            # Unlike a rollout, a slice of paths does not reset an env after its last step.
            if self._left is not None and not self._plan.is_rollout:
                following = following.copy()
                following[self._left[envs] == 1, BOUND] = 0
            inputs, autoreset = [*actions, following], PLANNED
        if self._schedule == "lockstep" and (step := engine.step_again(inputs, autoreset, envs)):
            return step
        engine.send(inputs, autoreset, None if len(envs) == engine.size else envs)
        return None

    def _receive(self, step: Step) -> None:
        episodes, envs, left = self._episodes, step.rows, self._left
        self._stepping -= len(envs)
        self._rounds += 1
        self._buffer.stepped(step)
        if len(step.lost):
            self._note_losses(step)
        where = trees.index_of(envs)
        episodes.stepped(where, step)
        self._observed = envs, step.observations
        if left is not None:
            left[where] -= 1
            episodes.add_to_totals(where, step)
        if self._ends_episodes:
            self._cut_short(step)
        self._make_ready(self._end_episodes(step) if len(step.ended) else envs)
        if self._rounds == self._next_check:
            self._next_check += self._next_check // 8 + 1
            self._buffer.check_memory(episodes, self._engine.factory.size / self._engine.size)
        if self._watcher is not None:
            self._watcher(episodes, self._buffer)

    def _note_losses(self, step: Step) -> None:
        """Record the envs that were lost or have failed. The step does not count for them."""
        envs = step.rows[step.lost]
        if step.failures:
            self._record(step.failures)
        if self._left is not None:
            if len(lost := np.setdiff1d(envs, list(step.failures)).astype(np.intp)):
                self._abandon(lost, self._engine.observe(lost))
            self._left[envs] += 1

    def _make_ready(self, envs: Array) -> None:
        if self._left is not None and self._rounds >= (self._chunk.steps or 0):
            envs = envs[self._left[envs] > 0]
        self._ready = np.sort(np.concatenate([self._ready, envs])) if len(self._ready) else envs

    def _cut_short(self, step: Step) -> None:
        """End the episodes that the plan's own rules end, by changing the step's flags."""
        episodes, plan = self._episodes, self._plan
        t, was_over = episodes.t[step.rows], step.terminated | step.truncated
        if plan.end_probability:
            draws = seeding.uniform(episodes.key[step.rows], t, _END_DRAW, ())
            step.truncated |= draws < plan.end_probability
        if plan.first_test is not None and step.infos is not None:
            counts = episodes.episode[step.rows] % plan.trial_length >= plan.first_test
            successes = success.successes_in(step.infos)
            step.terminated |= False if successes is None else successes & counts
        over = step.terminated | step.truncated
        if plan.lengths is not None:
            long_enough = t >= plan.lengths[episodes.task[step.rows]]
            step.truncated |= long_enough
            over = long_enough if plan.ignore_done else over | long_enough
        over[step.lost] = True
        if len(cut := step.rows[over & ~was_over]):
            self._engine.record_ends(cut)
        step.ended = over.nonzero()[0]
        step.finals = [array.take(step.ended, 0) for array in step.observations]

    # Between episodes

    def _end_episodes(self, step: Step) -> Array:
        """Record the ended episodes. Return the step's envs that are running, or running again."""
        episodes, ended, finals = self._episodes, step.ended, step.finals
        if len(step.lost):
            lost = step.rows[step.lost]
            # No step of the trial has been returned yet, so it can run again.
            if self._left is None:
                has_failed = np.isin(lost, list(step.failures))
                episodes.repeat_trials(lost[~has_failed])
                lost = lost[has_failed]
            episodes.skip_trials(lost, replace=self._left is not None and not self._plan.is_rollout)
            kept = ~np.isin(ended, step.lost)
            ended, finals = ended[kept], [array[kept] for array in finals]
        envs = step.rows if len(ended) == len(step.rows) else step.rows[ended]
        self._buffer.end(episodes, envs, finals, step.terminated[ended], step.truncated[ended])
        for previous, final in zip(episodes.finals, finals):
            previous[trees.index_of(envs)] = final
        is_all_reset = len(step.reset) == len(step.ended)
        if not is_all_reset:
            self._has_idle_envs = True
            episodes.running[envs] = False
            episodes.has_job[envs] = goes_on = episodes.goes_on(envs)
            envs = envs[goes_on]
        if len(envs) and len(episodes.advance(envs, keeps_totals=self._left is not None)):
            self._policy.outdate()
        if len(step.reset):
            self._begun(envs if is_all_reset else step.rows[step.reset], step.reset_infos)
        return step.rows if is_all_reset else step.rows[episodes.running[step.rows]]

    def _abandon(self, envs: Array, last_observations: list[Array]) -> None:
        logging.getLogger("vecexec").warning(
            "The trials of envs %s were lost with their worker, so those begin new ones.",
            (envs + self._engine.indices.start).tolist(),
        )
        self._buffer.abandon(self._episodes, envs, last_observations)

    def _record(self, failures: Mapping[int, EnvError]) -> Array:
        """Record that these envs' trials have failed, and return the envs in ascending order.

        In a chunk with `steps`, every env must take its steps in the end. So this raises for an env
        that fails too often in a row.
        """
        for error in failures.values():
            self._locate(error)
        self._buffer.failures += failures.values()
        envs = np.array(sorted(failures), np.intp)
        if self._left is None:
            return envs
        self._buffer.abandon(self._episodes, envs, self._engine.observe(envs))
        for env, error in failures.items():
            left_then, count = self._streaks.get(env, (-1, 0))
            has_stepped_since = self._left[env] != left_then
            count = 1 if has_stepped_since else count + 1
            self._streaks[env] = self._left[env], count
            if count == MOST_FAILURES:
                error.advice = f"\nThis env has failed {count} times in a row, without a good step."
                raise error
        return envs

    def _skip_failures(self) -> Array:
        """Skip the trials whose `set_task` or reset has just failed, and return their envs."""
        if not self._engine.failures:
            return _NOBODY
        failures, self._engine.failures = self._engine.failures, {}
        envs = self._record(failures)
        self._episodes.skip_trials(envs, replace=False)
        self._has_idle_envs = True
        return envs

    def _start_episodes(self) -> None:
        """Give jobs to free envs, and reset the due ones. A failure leaves some envs idle."""
        episodes, scheduler = self._episodes, self._scheduler
        self._has_idle_envs = False
        if self._engine.factory.capabilities.resets_rows or not episodes.running.any():
            self._give_jobs()
            if not self._has_idle_envs:
                self._reset_due()
        self._resets_in_step = scheduler.can_reset_in_step(episodes, self._plan)

    def _give_jobs(self) -> None:
        episodes, scheduler, left = self._episodes, self._scheduler, self._left
        if self._engine.factory.skips:
            scheduler.set_failed_tasks(episodes)
            self._skip_failures()
        free = _NOBODY if left is None else (~episodes.has_job & (left > 0)).nonzero()[0]
        if self._chunk.next_jobs is not None and len(free):
            jobs = self._chunk.next_jobs(free, episodes.next_trials()[free])
            if jobs is None:
                self._lacks_jobs = self._has_idle_envs = True
                return
            scheduler.queue.extend(jobs)
        if scheduler.queue:
            scheduler.admit(episodes, self._plan)
            self._skip_failures()

    def _reset_due(self) -> None:
        """Reset the due envs. A rollout resets after its last step too, for `last_observations`."""
        episodes, left = self._episodes, self._left
        is_due = episodes.has_job & ~episodes.running
        if left is not None:
            is_due &= (left > 0) | (self._plan.is_rollout & (episodes.trial_steps() > 0))
        if not len(due := is_due.nonzero()[0]):
            return
        self._observed = _NOBODY, []
        self._policy.outdate()
        infos = self._scheduler.reset(episodes, due)
        if len(failed := self._skip_failures()):
            kept = (~np.isin(due, failed)).nonzero()[0]
            due, infos = due[kept], infos and infos.table().take(kept)
        if len(due):
            self._begun(due, infos)
            self._make_ready(due)

    def _begun(self, envs: Array, infos: Infos | None) -> None:
        """Note that these envs have been reset."""
        self._episodes.running[trees.index_of(envs)] = True
        self._episodes.note_infos(envs, infos)
        self._buffer.begin(self._episodes, envs, infos)
