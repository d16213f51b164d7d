"""Running a collector's call: drawing a job for each trial, and building the `Rollout`."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from vecexec._sampling.loop import Pause, Result
from vecexec._sampling.plan import ENDLESS, Chunk, Job
from vecexec._sampling.policy import initial_state
from vecexec._sampling.policy_state import State, gather
from vecexec._sampling.rollout_buffer import RolloutBuffer
from vecexec._sampling.runner import Runner
from vecexec._sampling.state_objects import unmarked
from vecexec._sampling.tasks import NO_TASK, Task, TaskTable, Weights
from vecexec._util.memory import Recycler
from vecexec._util.trees import Array
from vecexec.rollout import Rollout


class TrialDraws:
    """Draws the jobs of one call. A job depends only on `key`, its env and its trial's number."""

    def __init__(self, runner: Runner, key: int, table: TaskTable | None, weights: Any) -> None:
        self.table = table
        self._runner = runner
        self._key = key
        self._weights: Weights | None = None
        if table is not None and weights is not None:
            self._weights = table.weights(weights)

    def jobs(self, first_env: int, envs: Array, trials: Array) -> list[Job]:
        """Return a job for each of a loop's `envs`.

        Without tasks, one endless job serves for all trials, so that resets can happen in steps.
        """
        runner, indices = self._runner, envs + first_env
        tasks = [Task(0, NO_TASK)] * len(envs)
        if self.table is not None:
            keys = np.full(len(envs), self._key, np.uint64)
            tasks = self.table.draw(keys, indices, trials, runner.factory.size, self._weights)
            runner.description.check_tasks(task.value for task in tasks)
            if runner.sync.is_new_code(task.value for task in tasks):
                runner.sync.update()
            runner.has_tasks = True
        return [
            Job(task, range(trial, ENDLESS if self.table is None else trial + 1), index, env=env)
            for task, env, index, trial in zip(
                tasks, envs.tolist(), indices.tolist(), trials.tolist()
            )
        ]


class _DrawnAhead(dict[tuple[int, int], Job]):
    """Jobs by (env, trial), drawn in advance because a loop in a worker cannot draw tasks.

    A call returns None if a job is missing. The loop then suspends its run to ask for more.
    """

    def __call__(self, envs: Array, trials: Array) -> list[Job] | None:
        keys = list(zip(envs.tolist(), trials.tolist()))
        return [self[key] for key in keys] if all(key in self for key in keys) else None


def _draw_ahead(
    draws: TrialDraws, first_env: int, pause: Pause, steps: int, count: int
) -> _DrawnAhead:
    """Draw `count` trials for each env, or as many as can begin within `steps` steps."""
    episodes = pause.episodes
    most = -((episodes.has_job - steps) // episodes.trial_length)  # rounded up
    is_short = count > 2  # a run has come back for more, perhaps because trials failed
    counts = np.maximum(np.minimum(most, count), 2 * is_short)
    envs = np.repeat(np.arange(len(counts)), counts)
    trials = episodes.next_trials()[envs] + np.arange(len(envs)) - (counts.cumsum() - counts)[envs]
    return _DrawnAhead(
        zip(zip(envs.tolist(), trials.tolist()), draws.jobs(first_env, envs, trials))
    )


def collect_steps(
    runner: Runner, draws: TrialDraws, steps: int, longest_run: int, is_relisted: bool
) -> RolloutBuffer:
    """Have each env take `steps`, and keep `runner.pauses` up to date."""
    pauses, shares, table = runner.pauses or [], runner.shares, draws.table
    shape = steps, runner.factory.size
    taken, runs = [0] * len(shares), [0] * len(shares)
    # The trials to draw for each env. This doubles when they were too few.
    ahead = [2] * len(shares)
    suspended: dict[int, Pause] = {}  # the pauses of the loops that have come back for more
    whole: list[RolloutBuffer] = []

    def next_chunk(number: int) -> Chunk | None:
        count, first_env = min(longest_run, steps - taken[number]), shares[number].start
        if not count:
            return None
        next_jobs: Any = functools.partial(draws.jobs, first_env)
        if not runner.is_local(number):
            pause = suspended.pop(number, pauses[number])
            next_jobs = _draw_ahead(draws, first_env, pause, count, ahead[number])
        indices = None
        if is_relisted and table is not None and not taken[number]:
            episodes = pauses[number].episodes
            indices = table.indices(episodes.task, episodes.task_id)
        return Chunk((), (runner.seeds.calls, first_env, runs[number]), count, next_jobs, indices)

    def take(number: int, result: Result) -> None:
        buffer, pause = result
        assert pause is not None
        runs[number] += 1
        if buffer is None:
            suspended[number] = pause
            ahead[number] *= 2
            return
        pauses[number] = pause
        if buffer.shape == shape and not whole:
            whole.append(buffer)
        else:
            whole[:] = whole or [RolloutBuffer(*shape, runner.spaces[0], runner.memory)]
            whole[0].put(buffer, taken[number], shares[number])
        taken[number] += buffer.shape[0]

    runner.run(next_chunk, take)
    return whole[0]


def copy_state(pauses: list[Pause], shares: list[range], memory: Recycler) -> State | None:
    """Copy the policy's state, with a row for each env. A call makes only this one copy."""
    states = [
        State(state.envs + share.start, state.tree)
        for pause, share in zip(pauses, shares)
        for state in pause.states
        if pause.episodes.trial_steps()[state.envs].any()
    ]
    return gather(states, shares[-1].stop, memory) if states else None


def _first_state(state: State | None, policy: Any, is_starting: Array, later: list[Pause]) -> Any:
    """Return the rollout's `initial_state`. New trials get the policy's, or else zeros."""
    starting = is_starting.nonzero()[0]
    if state is None and (like := next((s for pause in later for s in pause.states), None)):
        state = like.zeros(len(is_starting))
    if state is None:
        return initial_state(policy, len(is_starting))
    if not state.restart(starting, functools.partial(initial_state, policy)):
        fresh = initial_state(policy, len(starting))
        fresh = state.zeros(len(starting)).tree if fresh is None else fresh
        if len(starting) == len(is_starting):
            state = State(starting, fresh)
        else:
            state.put(starting, fresh, np.arange(len(starting)))
    state.detach()
    return state.tree


def make_rollout(
    runner: Runner, buffer: RolloutBuffer, before: list[Pause], state: State | None, policy: Any
) -> Rollout:
    """Build the `Rollout`. `before` and `state` are the pauses and policy state at its start."""
    observations, actions = runner.spaces
    each = [pause.episodes for pause in before]
    facts = [(e.trial_steps(), e.t, e.prev_rewards, *e.prev_actions) for e in each]
    joined = facts[0] if len(facts) == 1 else list(map(np.concatenate, zip(*facts)))
    trial_steps, episode_steps, prev_rewards, *prev_actions = joined
    fields = buffer.fields(observations, actions, is_starting=trial_steps == 0)
    previous = actions.tree(prev_actions) if actions.declared else None
    first = _first_state(state, policy, fields["trial_starts"][0], runner.pauses or [])
    return Rollout(
        **fields,
        initial_state=unmarked(first),
        _before=(previous, prev_rewards, episode_steps == 0),
    )
