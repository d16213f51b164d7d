"""After a failed call or a lost worker, a collector begins new trials, and repeats no step."""

import functools
import json
import os

import gymnasium as gym
import numpy as np
import pytest
from helpers import assert_same
from zoo import Count, kill, once, zeros

import vecexec
from vecexec import Act, Collector, EnvError, PolicyError


class Marked(gym.Env):
    """Observes its episode's seed and its step, so each of its steps is unique."""

    observation_space = gym.spaces.Box(0, np.inf, (3,), np.float64)
    action_space = gym.spaces.Discrete(2)
    steps = task = 0

    def __init__(self, flag="", bad=0.0):
        self.flag, self.bad = flag, bad

    def set_task(self, task):
        self.task = task

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.seed_, self.t, self.is_bad = seed, 0, self.np_random.random() < self.bad
        return np.array([seed, 0, self.task]), {}

    def step(self, action):
        assert not self.is_bad, "no solution"
        if self.t == 1 and once(self.flag):
            kill(os.getpid())
        self.t += 1
        Marked.steps += 1
        ends = self.np_random.random() < 0.2
        return np.array([self.seed_, self.t, self.task]), 1.0, ends, False, {}


def counting(obs, ctx):
    """Its state counts the steps of the trial. It raises once a trial has taken `params`."""
    count = np.zeros(len(obs)) if ctx.state is None else ctx.state
    assert ctx.params is None or count.max() < ctx.params
    return Act(np.ones(len(obs), int), {"count": count}, count + 1)


def make(env=Marked, **settings):
    defaults = {"num_envs": 4, "max_path_length": 4, "trial_length": 3, "seed": 0}
    return Collector(env, counting, **{**defaults, **settings})


def check_story(rollouts):
    """No step comes twice, and each is the first of a trial or follows from the one before."""

    def joined(read):
        return np.concatenate([read(rollout) for rollout in rollouts])

    seen, following = joined(lambda r: r.observations), joined(lambda r: r.next_observations)
    starts, ends = joined(lambda r: r.trial_starts), joined(lambda r: r.trial_ends)
    done, counts = (
        joined(lambda r: r.terminated | r.truncated),
        joined(lambda r: r.agent_infos["count"]),
    )
    assert len(np.unique(seen.reshape(-1, 3), axis=0)) == starts.size
    assert_same(following, np.add(seen, [0, 1, 0]))
    assert_same(counts == 0, starts)
    assert_same(joined(lambda r: r.prev_actions) == 0, starts)
    assert_same(joined(lambda r: r.prev_rewards) == 0, starts)
    assert_same(joined(lambda r: r.prev_dones), (seen[..., 1] == 0) & ~starts)
    assert (seen[starts, 1] == 0).all() and (done >= ends).all()
    goes_on = ~starts[1:]
    assert_same(counts[1:][goes_on], counts[:-1][goes_on] + 1)
    assert_same(seen[1:][goes_on & ~done[:-1]], following[:-1][goes_on & ~done[:-1]])
    for rollout in rollouts:
        assert_same(rollout.trial_starts[1:], rollout.trial_ends[:-1])
        assert_same(rollout.initial_state, rollout.agent_infos["count"][0])
        for task_id, task in rollout.tasks.items():
            assert (rollout.observations[rollout.task_ids == task_id, 2] == (task or 0)).all()


@pytest.mark.parametrize("tasks", [None, [1.0, 2.0], lambda rng: rng.random()])
def test_after_a_failed_call_all_envs_begin_new_trials_alike_on_every_layout(
    tasks, workers, policy_in
):
    def story(**layout):
        with make(tasks=tasks, **layout) as collector, make(tasks=tasks, seed=9) as resumed:
            first = collector.collect(5)
            with pytest.raises(PolicyError):
                collector.collect(30, params=6)
            resumed.load_state_dict(json.loads(json.dumps(collector.state_dict())))
            second = collector.collect(9)
            assert second.trial_starts[0].all() and collector.calls == 2
            assert_same(resumed.collect(9).observations, second.observations)
            check_story([first, second, collector.collect(3)])
            return second.observations

    assert_same(story(workers=workers, policy_in=policy_in), story())


def test_a_call_that_is_refused_changes_nothing(workers, policy_in):
    with make(tasks=[1.0], workers=workers, policy_in=policy_in) as it, make(tasks=[1.0]) as calm:
        it.collect(2), calm.collect(2)
        for steps, message in ((0, "at least 1"), (10**12, "would take")):
            with pytest.raises(ValueError, match=message):
                it.collect(steps)
        with pytest.raises(ValueError, match="tasks must have at least one entry"):
            it.tasks = []
        assert_same(it.collect(9).observations, calm.collect(9).observations)


def test_the_call_after_a_failure_takes_only_its_own_steps():
    with make(max_path_length=None, trial_length=1000) as collector:
        collector.collect(500)
        with pytest.raises(PolicyError):
            collector.collect(1, params=0)
        before = Marked.steps
        collector.collect(1)
    assert Marked.steps - before == 4


@pytest.mark.parametrize("resumes", [False, True])
def test_a_seed_that_raises_never_comes_again(resumes, keep):
    env = functools.partial(Marked, bad=0.05)
    collector, seeds, rollouts = keep(make(env)), [], []
    for _ in range(20):
        try:
            rollouts.append(collector.collect(10))
        except EnvError as error:
            seeds.append(error.seed)
            if resumes:
                state, collector = collector.state_dict(), keep(make(env))
                collector.load_state_dict(state)
    assert 2 < len(set(seeds)) == len(seeds) < 18
    check_story(rollouts)


@pytest.mark.parametrize("tasks", [None, lambda rng: rng.random()])
@pytest.mark.parametrize(
    "layout", [{}, {"schedule": "alternate"}, {"schedule": "first_ready"}, {"policy_in": "workers"}]
)
@pytest.mark.slow
def test_only_the_lost_envs_begin_new_trials(layout, tasks, remote, tmp_path, keep, monkeypatch):
    monkeypatch.setattr(vecexec.collector, "_LEAST_RUN", 300)  # so that a call has several runs
    flag = tmp_path / "flag"
    calm = keep(make(tasks=tasks, trial_length=9))
    settings = {"tasks": tasks, "trial_length": 9, "workers": remote, "restarts": 2}
    struck = keep(make(functools.partial(Marked, flag), **settings, **layout))
    rollouts = [struck.collect(3)]
    kill(struck.worker_pids[0])
    rollouts.append(struck.collect(5))
    assert rollouts[1].trial_starts[0].tolist() == [True, True, False, False]
    assert_same(rollouts[1].observations[:, 2:], calm.collect(8).observations[3:, 2:])
    flag.touch()
    rollouts += [struck.collect(12), struck.collect(2)]
    assert not flag.exists()
    check_story(rollouts)


def test_a_worker_that_is_lost_in_another_call_leaves_no_trial_to_go_on(policy_in, keep):
    collector = keep(make(workers=2, policy_in=policy_in, tasks=[1.0], trial_length=9))
    first = collector.collect(3)
    kill(collector.worker_pids[0])
    with pytest.raises(vecexec.WorkerDied):
        collector.sample_tasks(1)
    second = collector.collect(3)
    assert second.trial_starts[0, :2].all()
    check_story([first, second])


@pytest.mark.parametrize("autoreset", [False, True])
def test_a_batchers_lost_envs_begin_new_episodes_on_their_tasks(autoreset, remote, keep):
    settings = {"num_envs": 4, "workers": remote, "restarts": 1, "autoreset": autoreset}
    batcher = keep(vecexec.Batcher(Count, zeros, 2, **settings))
    batcher.reset(tasks=[10, 11, 12, 13])
    batcher.execute()
    batcher.get()
    kill(batcher.worker_pids[0])
    batcher.execute()
    paths, running = batcher.get()
    assert paths.observations[::2].tolist() == [[0, 10], [0, 11], [2, 12], [2, 13]]
    assert (paths.episode_ids.tolist(), running) == ([1, 1, 0, 0], 4)
