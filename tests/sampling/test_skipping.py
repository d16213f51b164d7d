"""With on_error="skip", a trial in which the env raises ends alone, and is reported."""

import functools
import logging

import gymnasium as gym
import numpy as np
import pytest
from helpers import assert_same
from zoo import Script, zeros

import vecexec
from vecexec import Act, Collector, EnvError, PolicyError, Sampler

LENGTH = 2  # of a trial


class Levels(gym.Env):
    """Observes its seed, step and task. A share of its seeds is broken, at one step or in reset."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (3,), np.float64)
    action_space = gym.spaces.Discrete(2)
    task = 0

    def __init__(self, broken=0.25):
        self.broken = broken

    def set_task(self, task):
        self.task = None
        if task < 0 and self.broken:
            raise KeyError("no such task")
        self.task = task

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.level, self.t, self.end = seed, 0, self.np_random.integers(1, 5)
        self.breaks_at = self.np_random.integers(self.end + 1)
        self.is_broken = self.np_random.random() < self.broken
        return self.observe(), {"level": seed}

    def step(self, action):
        self.t += 1
        return self.observe(), 1.0, self.t == self.end, False, {"t": self.t}

    def observe(self):
        if self.is_broken and self.t == self.breaks_at:
            raise RuntimeError(f"level {self.level}")
        return np.array([self.level, self.t, self.task + 0.0])


class Counting:
    """Its state counts the steps of the trial."""

    def initial_state(self, n):
        return np.zeros(n)

    def __call__(self, obs, ctx):
        return Act(zeros(obs, ctx), {"count": ctx.state, "u": ctx.uniform()}, ctx.state + 1)


def sampler_of(broken=0.25, **settings):
    settings = {"max_path_length": None, "num_envs": 5, "seed": 0, "on_error": "skip", **settings}
    return Sampler(functools.partial(Levels, broken), Counting(), **settings)


def collector_of(broken=0.25, **settings):
    settings = {"num_envs": 4, "trial_length": LENGTH, "seed": 0, "on_error": "skip", **settings}
    return Collector(functools.partial(Levels, broken), Counting(), **settings)


def facts(failures):
    return [(e.task, e.episode, e.seed, e.doing, e.original_message) for e in failures]


def test_a_sampler_leaves_out_just_the_trials_that_fail(workers, policy_in, keep, caplog):
    call = {"trials": 9, "trial_length": LENGTH, "tasks": [1, -1, 2]}
    sampler = keep(sampler_of(workers=workers, policy_in=policy_in))
    paths, whole = sampler.sample(**call), keep(sampler_of(0)).sample(**call)
    failed = [(each.task, each.episode // LENGTH) for each in sampler.failures]
    assert failed == sorted(set(failed)) and {(1, trial) for trial in range(9)} < set(failed)
    assert {each.doing for each in sampler.failures} == {"set_task", "reset", "step"}
    for each in sampler.failures:
        assert each.original_message in ("'no such task'", f"level {each.seed}")
    kept = [place not in failed for place in zip(whole.task_ids, whole.trial_ids)]
    assert_same(paths, whole[np.flatnonzero(kept)])
    (warning,) = [each for each in caplog.records if each.levelno >= logging.WARNING]
    assert f"Skipped {len(failed)} trial(s)" in warning.message
    assert list(paths.by_task()) == [0, 2]


@pytest.mark.parametrize(
    "settings",
    [
        {"num_envs": 1},
        {"num_envs": 40},
        {"num_envs": 3, "fixed_batch": True},
        {"workers": "pool", "schedule": "first_ready"},
        {"workers": "threads", "schedule": "alternate"},
        {"workers": "pool", "policy_in": "workers"},
    ],
)
def test_min_steps_are_met_alike_on_every_layout(settings, keep, request):
    if "workers" in settings:
        settings = {**settings, "workers": request.getfixturevalue(settings["workers"])}
    call = {"min_steps": 40, "trial_length": LENGTH, "tasks": [1, -1, 2]}
    plain, other = keep(sampler_of()), keep(sampler_of(**settings))
    paths = plain.sample(**call)
    assert_same(paths, other.sample(**call))
    assert facts(plain.failures) == facts(other.failures)
    assert all(some.lengths.sum() >= 40 for some in paths.by_task().values())
    assert sum(each.task == 1 for each in plain.failures) == 32  # and then it is given up


def test_a_call_in_which_nothing_succeeds_raises(keep):
    sampler = keep(sampler_of())
    for call in {"episodes": 3}, {"min_steps": 5}:
        with pytest.raises(EnvError, match=r"(?s)no such task.*All \d+ trials have failed"):
            sampler.sample(**call, tasks=[-1])
    assert len(sampler.failures) == 32 and sampler.calls == 2  # so the next has other levels
    assert len(sampler.sample(8, tasks=[1])) + len(sampler.failures) == 8
    with pytest.raises(EnvError, match=r"(?s)no such task.*failed 32 times in a row"):
        keep(collector_of(tasks=[-1])).collect(3)


def test_no_trial_of_a_failed_call_runs_again(keep):
    seeds = []

    def policy(obs, ctx):
        seeds.extend(obs[obs[:, 1] == 0, 0])
        assert ctx.params is None or len(seeds) < 4
        return zeros(obs, ctx)

    collector = keep(collector_of(0.8, num_envs=1))
    collector.policy = policy
    with pytest.raises(PolicyError):
        collector.collect(8, params=True)
    collector.collect(8)
    assert len(set(seeds)) == len(seeds)


def test_the_warning_names_an_env_that_has_had_all_failures(keep, caplog):
    envs = [functools.partial(Levels, broken) for broken in (0, 1)]
    keep(Sampler(envs, zeros, max_path_length=9, on_error="skip", seed=0)).sample(20)
    assert "All were in env 1, which may itself be broken" in caplog.text


def fields(rollout):
    names = "observations", "terminated", "truncated", "trial_starts", "trial_ends", "task_ids"
    names += "next_observations", "last_observations", "env_infos", "agent_infos", "episodes"
    return {name: getattr(rollout, name) for name in names}


@pytest.mark.parametrize("tasks", [None, [1, -1, 2]])
def test_a_collector_gives_the_same_on_every_layout(tasks, workers, policy_in, keep):
    plain = keep(collector_of(tasks=tasks))
    other = keep(collector_of(tasks=tasks, workers=workers, policy_in=policy_in))
    for steps in 1, 30, 2, 7:
        assert_same(fields(plain.collect(steps)), fields(other.collect(steps)))
        assert facts(plain.failures) == facts(other.failures)


def test_a_collector_truncates_a_trial_at_its_last_good_step(keep):
    collector = keep(collector_of(tasks=[1, -1, 2]))
    rollout = collector.collect(120)
    levels, t, tasks = np.moveaxis(rollout.observations, -1, 0)
    assert set(tasks.flat) == {1, 2} and (rollout.env_infos["t"] == t + 1).all()
    assert (rollout.next_observations[..., 1] == t + 1).all()
    assert (rollout.trial_starts == (rollout.agent_infos["count"] == 0)).all()
    assert (rollout.trial_starts[1:] == rollout.trial_ends[:-1]).all()
    cut = {(each.env_index, each.seed) for each in collector.failures if each.doing == "step"}
    seen = {(env, level) for env in range(4) for level in levels[:, env]}
    truncated = zip(rollout.truncated.nonzero()[1], levels[rollout.truncated])
    assert set(truncated) == cut & seen and len(cut & seen) > 5
    assert rollout.trial_ends[rollout.truncated].all()


@pytest.mark.parametrize("tasks", [None, [1, 2]])
def test_without_failures_the_option_changes_nothing(tasks, keep):
    both = [keep(collector_of(0, tasks=tasks, on_error=each)) for each in ("skip", "raise")]
    for steps in 1, 1, 1, 2, 9:
        assert_same(*(fields(each.collect(steps)) for each in both))
    assert both[0].failures == both[1].failures == []


@pytest.mark.parametrize("env_id", ["CartPole-v1", "vecexec/DarkRoom-v0"])
def test_envs_that_have_a_twin_fail_one_by_one(env_id, keep):
    def policy(obs, ctx):
        return 9 * (ctx.episode == 2)

    sampler = keep(Sampler(env_id, policy, max_path_length=3, num_envs=8, on_error="skip"))
    assert sampler.sample(4).episode_ids.tolist() == [0, 1, 3]


def test_the_error_names_the_option(keep):
    with pytest.raises(EnvError, match='pass on_error="skip"'):
        keep(sampler_of(on_error="raise")).sample(50)
    with pytest.raises(EnvError) as caught:
        keep(vecexec.Executor(Levels)).set_tasks([-1])
    assert "on_error" not in str(caught.value)


def test_other_errors_are_never_skipped(keep):
    settings = {"max_path_length": 2, "on_error": "skip"}
    with pytest.raises(PolicyError):
        keep(Sampler(Levels, lambda obs, ctx: 1 / 0, **settings)).sample(4)
    unusable = functools.partial(Script, lambda t, task: {"obs": np.zeros(9)} if task else {})
    with pytest.raises(EnvError, match="unusable"):
        keep(Sampler(unusable, zeros, **settings)).sample(1, tasks=[0, 1])


def test_bad_arguments_are_refused():
    with pytest.raises(ValueError, match=r"on_error must be one of \['raise', 'skip'\], got None"):
        sampler_of(on_error=None)
    with pytest.raises(ValueError, match="its rows fail together"):
        Collector(vecexec.envs.batched("vecexec/Bandit-v0"), zeros, num_envs=2, on_error="skip")
    with pytest.raises(TypeError, match="takes no on_error"):
        vecexec.ParallelRolloutSampler(Levels, zeros, 0, min_rollouts=1, on_error="skip")
