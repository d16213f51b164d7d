"""What Gymnasium's vector envs take, and envs as the meta-RL repositories write them."""

import functools
import multiprocessing
import random
import warnings

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from helpers import assert_same
from zoo import Count, Echo, Moody, Script, Walk, kill, zeros

import vecexec
from vecexec import EnvError, Executor, Sampler, StateError
from vecexec.testing import check_env


def test_a_list_of_factories_says_how_many_envs_there_are(keep):
    envs = keep(Executor([Count] * 4))
    assert (envs.num_envs, envs.num_tasks, envs.envs_per_task) == (4, 4, 1)
    assert keep(Executor([Count] * 6, envs_per_task=3)).num_tasks == 2
    assert keep(vecexec.Collector([Count] * 3, zeros)).collect(2).rewards.shape == (2, 3)
    assert keep(vecexec.Batcher([Count] * 3, zeros, 2, workers=1)).n_elems() == 3


def test_envs_are_the_live_ones_and_only_without_workers(pool, keep):
    envs = keep(Executor(Count, 2))
    envs.envs[1].task = 7
    assert envs.reset()[0][:, 1].tolist() == [1000, 7]
    with pytest.raises(AttributeError, match="workers=0"):
        _ = keep(Executor(Count, workers=pool)).envs


def test_reset_has_two_halves(workers, keep):
    envs, other = keep(Executor(Walk, 4, workers=workers)), keep(Executor(Walk, 4))
    actions = np.ones((4, 2))
    with pytest.raises(StateError, match="reset_async"):
        envs.reset_wait()
    for options in (None, {"reset_mask": np.arange(4) > 1, "shift": 1}):
        envs.reset_async(3, options)
        for call in (lambda: envs.step(actions), lambda: envs.get_attr("task")):
            with pytest.raises(StateError, match="reset_wait"):
                call()
        assert_same(envs.reset_wait(timeout=60), other.reset(seed=3, options=options))
        for _ in range(3):
            envs.step_async(actions)
            assert_same(envs.step_wait(timeout=60), other.step(actions))
    envs.reset_async(5)
    assert_same(envs.reset(seed=6), other.reset(seed=6))
    assert_same(envs.step(actions), other.step(actions))


class Gated(Count):
    """Its calls wait until `file` exists, and then see it through."""

    def __init__(self, file):
        super().__init__()
        self.file = file

    def observe(self):
        while self.file is not None and not self.file.exists():
            pass
        return super().observe()


@pytest.mark.parametrize("layout", [2, "auto"])
def test_a_wait_that_times_out_can_be_repeated(layout, tmp_path, keep):
    gate = tmp_path / "open"
    envs = keep(Executor([lambda: Gated(None), lambda: Gated(gate)], workers=layout))
    if not envs.worker_pids:
        pytest.skip("it needs two cores")
    envs.reset_async()
    with pytest.raises(multiprocessing.TimeoutError, match=r"reset_wait\(\) again"):
        envs.reset_wait(timeout=0.05)
    gate.touch()
    assert envs.reset_wait()[0][:, 0].tolist() == [0, 0]
    gate.unlink()
    envs.step_async([0, 0])
    for seconds in (0, 0.05):
        with pytest.raises(TimeoutError, match=r"step_wait\(\) again"):
            envs.step_wait(seconds)
    gate.touch()
    assert envs.step_wait(60)[1].tolist() == [1, 1]
    assert envs.step([0, 0])[1].tolist() == [2, 2]


def test_a_timed_wait_reports_a_lost_worker(keep):
    envs = keep(Executor(Moody, workers=1))
    envs.set_attr("mood", {"reset": "hang"})
    envs.reset_async()
    kill(envs.worker_pids[0])
    with pytest.raises(vecexec.WorkerDied):
        envs.reset_wait(60)
    envs.set_attr("mood", {})
    assert envs.reset()[0].shape == (1, 2)


def test_discrete_actions_may_be_a_column(workers, keep):
    envs = keep(Executor(lambda: Echo(spaces.Discrete(5)), 3, workers=workers))
    envs.reset()
    assert envs.step(np.array([[1], [2], [4]]))[0].tolist() == [1, 2, 4]
    column = Sampler("CartPole-v1", lambda obs, ctx: obs[:, 2:3].astype(int), max_path_length=2)
    assert column.sample(3).actions.shape == (6,)


def test_batched_spaces_hold_each_envs_own_bounds(workers, keep):
    def space(high):
        return spaces.Dict(x=spaces.Box(0, high, (1,)), n=spaces.Discrete(high))

    highs = [1, 3, 3, 1, 2]
    envs = keep(Executor([functools.partial(Echo, space(h)) for h in highs], workers=workers))
    for batched in (envs.observation_space, envs.action_space):
        assert batched["x"].high.ravel().tolist() == batched["n"].nvec.tolist() == highs
    assert envs.single_action_space == space(1) and envs.reset()[0] in envs.observation_space


class Pearl(gym.Env):
    """A task is an index, and setting one resets the env and returns something."""

    observation_space = action_space = spaces.Box(-9, 9, (1,), np.float64)
    _max_episode_steps = 2  # which ends nothing
    goal = 0.0

    def reset_task(self, index):
        self.goal = [0.5, 1.5][index]
        self.reset()
        return self.goal

    def reset(self, *, seed=None, options=None):
        return np.zeros(1), {}

    def step(self, action):
        return np.zeros(1), self.goal, False, False, {}


def test_reset_task_serves_where_there_is_no_set_task(workers, keep):
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        settings = {"max_path_length": 4, "num_envs": 2, "workers": workers}
        sampler = keep(Sampler(lambda: gym.Wrapper(Pearl()), vecexec.random_policy, **settings))
    assert sampler.sample(1, tasks=[1, 0]).returns().tolist() == [6, 2]


def test_set_task_comes_first(keep):
    both = type("Both", (Count,), {"reset_task": lambda self, task: 1 / 0})
    envs = keep(Executor(both))
    envs.set_tasks([4])
    assert envs.get_attr("task") == (4,)


def test_a_hook_that_returns_no_env_gets_advice(workers, keep):
    envs = keep(Executor(Pearl, workers=workers, set_task=lambda env, task: env.reset_task(task)))
    with pytest.raises(EnvError, match=r"got float 1\.5.*have it return None"):
        envs.set_tasks([1])


def test_the_check_goes_on_past_a_sample_tasks_without_a_count():
    class Stock(Script):
        def sample_tasks(self):
            raise AssertionError("it cannot be asked for a number")

    def make():
        return Stock(lambda t, k: {"reward": random.SystemRandom().random()})

    assert [finding.kind for finding in check_env(make, steps=2)] == ["seed"]


@pytest.mark.parametrize("has_getter", [False, True])
def test_the_check_names_a_reset_that_replaces_the_task(has_getter):
    class Fickle(Pearl):
        def set_task(self, task):
            self.goal = task

        def reset(self, *, seed=None, options=None):
            self.goal = np.random.random()
            return super().reset()

        if has_getter:

            def get_task(self):
                return self.goal

    (finding,) = check_env(Fickle, tasks=[2.0, 3.0], steps=2)
    sign = "get_task()" if has_getter else "Fickle.goal"
    assert finding.kind == "task" and sign in finding.problem


class Listed(Pearl):
    """As PEARL's envs are: the constructor draws the goals, which `sample_tasks` gives."""

    def __init__(self):
        self.goals = self.sample_tasks(3)

    def sample_tasks(self, n):
        return np.random.random(n)

    def get_all_task_idx(self):
        return range(3)

    def reset_task(self, index):
        self.goal = self.goals[index]


def test_the_check_takes_pearls_indices():
    assert [finding.kind for finding in check_env(Listed, steps=2)] == ["constructor"]
    assert check_env(Listed(), steps=2) == []


def test_the_check_sees_an_index_go_to_the_wrong_one_of_two_setters():
    class Both(Pearl):
        def set_task(self, goal):
            self.goal = goal

    def hook(env, index):
        env.reset_task(index)

    (finding,) = check_env(Both, tasks=[0, 1], steps=2)
    assert "differs from reset_task(0)" in finding.problem
    assert check_env(Both, tasks=[0, 1], set_task=hook, steps=2) == []


def test_a_sample_tasks_that_takes_no_seed_is_told_so(workers, keep):
    sampler = keep(Sampler(Listed, zeros, max_path_length=1, workers=workers))
    with pytest.raises(
        EnvError, match=r"sample_tasks\(n, seed\), as a seed was given, but is \(n\)"
    ):
        sampler.sample_tasks(2, seed=0)
    assert len(sampler.sample_tasks(2)) == 2
