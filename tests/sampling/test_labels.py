"""A path's label is the task that ran, and its figures are true."""

import gymnasium as gym
import numpy as np
import pytest
from zoo import Count, Walk, zeros

import vecexec
from vecexec import Collector, EnvError, Executor, PolicyError, Sampler


class Goal(gym.Env):
    """As VariBAD's envs are."""

    observation_space = gym.spaces.Box(-1, 1, (1,))
    action_space = gym.spaces.Discrete(2)
    goal = 0.0

    def reset_task(self, task=None):
        self.goal = np.random.random() if task is None else task

    def get_task(self):
        return np.array([self.goal])

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), self.goal, True, False, {}


class Redrawing(gym.Wrapper):
    def __init__(self, period):
        super().__init__(Goal())
        self.period, self.resets = period, 0

    def reset(self, **kwargs):
        self.resets += 1
        if self.resets % self.period == 0:
            self.env.reset_task(None)
        return self.env.reset(**kwargs)


class Deferring(Goal):
    def reset_task(self, task):
        self.next_goal = task

    def reset(self, **kwargs):
        self.goal = self.next_goal
        return super().reset()


@pytest.mark.parametrize("period", [1, 300])
def test_a_reset_that_replaces_the_task_is_refused(workers, period, keep):
    settings = {"max_path_length": 1, "num_envs": 1, "workers": workers}
    sampler = keep(Sampler(lambda: Redrawing(period), zeros, **settings))
    with pytest.raises(EnvError, match=r"replaced its task in reset or step: get_task\(\) gives"):
        sampler.sample(period, tasks=[5.0])


def test_a_task_may_hold_from_the_next_reset_or_be_changed_by_hand(keep):
    sampler = keep(Sampler(Deferring, zeros, max_path_length=1, num_envs=1))
    assert sampler.sample(2, tasks=[5.0, 0.0, 9.0]).rewards.tolist() == [5, 5, 0, 0, 9, 9]
    envs = keep(Executor(Goal))
    for change in (lambda: envs.call("reset_task", 2.0), lambda: envs.envs[0].reset_task(2.0)):
        envs.set_tasks([1.0])
        change()
        envs.reset()
        assert envs.step([0])[1] == 2


def test_none_is_refused_as_a_task_only_if_the_env_draws_one_for_it(workers, keep):
    sampler = keep(Sampler(Goal, zeros, max_path_length=1, num_envs=2, workers=workers))
    with pytest.raises(ValueError, match="has drawn a task of its own for the task None"):
        sampler.sample(1, tasks=[None] * 2)
    assert sampler.sample(1, tasks=[3.0]).rewards == 3
    nominal = keep(Sampler(Goal, zeros, max_path_length=1, set_task=lambda env, task: None))
    assert nominal.sample(1, tasks=[None]).rewards == 0


def test_the_outermost_layer_that_takes_tasks_gets_them(keep):
    class Doubling(gym.Wrapper):
        def reset_task(self, task):
            self.env.set_task(2 * task)

    sampler = keep(Sampler(lambda: Doubling(Count()), zeros, max_path_length=1))
    assert sampler.sample(1, tasks=[3]).observations[0, 1] == 6


def limit_torque(env, limit):
    env.unwrapped.action_space = gym.spaces.Box(-limit, limit, (1,))


def test_new_bounds_reach_the_policy_and_the_executor(workers, keep):
    settings = {"workers": workers, "set_task": limit_torque, "seed": 0}
    sampler = keep(
        Sampler("Pendulum-v1", vecexec.random_policy, max_path_length=50, num_envs=2, **settings)
    )
    for limit, paths in zip((0.5, 4), sampler.sample(2, tasks=[0.5, 4.0]).by_task().values()):
        assert 0.9 * limit < abs(paths.actions).max() <= limit
    envs = keep(Executor("Pendulum-v1", 2, **settings))
    envs.set_tasks([0.5, 4.0])
    assert envs.action_space.high.tolist() == [[0.5], [4]] and envs.single_action_space.high == 0.5


def recorded():
    return gym.wrappers.RecordEpisodeStatistics(gym.make("CartPole-v1"))


def test_episode_statistics_count_the_episodes_that_the_limit_ends(workers, keep):
    settings = {"max_path_length": 20, "num_envs": 4, "workers": workers, "seed": 0}
    paths = keep(Sampler(recorded, vecexec.random_policy, **settings)).sample(30)
    assert 0 < paths.terminated.sum() < 30
    logged, has_ended = paths.env_infos["episode"], paths.env_infos["_episode"]
    assert logged["r"][has_ended].tolist() == paths.returns().tolist()
    assert logged["l"][has_ended].tolist() == paths.lengths.tolist()
    rollout = keep(Collector(recorded, vecexec.random_policy, **settings)).collect(70)
    assert (rollout.env_infos["_episode"] == (rollout.terminated | rollout.truncated)).all()


def test_episode_statistics_under_a_frame_skip_count_frames(keep):
    envs = keep(Executor(lambda: gym.wrappers.MaxAndSkipObservation(recorded(), 2), 1, 1, 3))
    envs.reset(seed=0)
    for _ in range(2):
        infos = [envs.step([t % 2])[4] for t in range(3)][-1]
        assert infos["final_info"]["episode"]["l"] == 6


def test_nan_actions_are_an_error_that_changes_nothing(workers, keep):
    def policy(obs, ctx):
        return np.where((ctx.t == ctx.params) | ~ctx.active, np.nan, 0)[:, None] * np.ones(2)

    sampler = keep(Sampler(Walk, policy, max_path_length=5, workers=workers, fixed_batch=True))
    with pytest.raises(PolicyError, match="actions must be numbers, got NaN in row 0"):
        sampler.sample(3, params=0)
    assert len(sampler.sample(3, params=-1)) == 3
    envs = keep(Executor("Pendulum-v1", 2, workers=workers))
    envs.reset()
    for _ in range(3):
        envs.step(np.zeros((2, 1)))
    with pytest.raises(ValueError, match="got NaN for env 1"):
        envs.step(np.array([[0], [np.nan]]))
    envs.step(np.zeros((2, 1)))
    assert envs.timesteps.tolist() == [4, 4]
