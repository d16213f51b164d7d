"""Envs that only look like those that vecexec knows are not misread."""

import collections
import warnings

import gymnasium as gym
import numpy as np
import pytest

import vecexec

TimeStep = collections.namedtuple("TimeStep", "step_type reward discount observation")


class DeepMind:
    def reset(self):
        return TimeStep(0, None, None, {"at": np.zeros(2)})

    def step(self, action):
        return TimeStep(1, 1.0, 1.0, {"at": np.ones(2)})


def test_a_dm_env_is_refused(workers):
    settings = {"max_path_length": 5, "workers": workers}
    with (
        pytest.raises(vecexec.EnvError, match=r"TimeStep, as in dm_env.*Shimmy"),
        vecexec.Sampler(DeepMind, lambda obs, ctx: ctx.t, **settings) as sampler,
    ):
        sampler.sample(1)


class NeverEnds(gym.Wrapper):
    def step(self, action):
        obs, reward, _, truncated, info = self.env.step(action)
        return self.env.reset()[0] if truncated else obs, reward, False, False, info


@pytest.mark.parametrize(("wrapper", "length"), [(NeverEnds, 9), (gym.wrappers.ClipAction, 4)])
def test_a_shorter_time_limit_is_reported_only_if_it_ends_episodes(wrapper, length):
    def make():
        return wrapper(gym.make("Pendulum-v1", max_episode_steps=4))

    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        with vecexec.Sampler(make, lambda obs, ctx: obs[:, :1], max_path_length=9) as sampler:
            assert sampler.sample(1).lengths == [length]
    assert any("episodes end after 4" in str(each.message) for each in said) == (length == 4)
