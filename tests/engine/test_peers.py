"""What other libraries' envs do, and expect."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from helpers import assert_same

import vecexec
from vecexec import EnvError, Executor, Normalizer, Sampler


class Constant(gym.Env):
    action_space = spaces.Box(-1, 1, (1,))

    def __init__(self, space, value):
        self.observation_space, self.value = space, value

    def reset(self, *, seed=None, options=None):
        return self.value, {}

    def step(self, action):
        assert self.action_space.contains(action)
        return self.value, 0.0, False, False, {}


@pytest.mark.parametrize(
    ("space", "value", "expected"),
    [
        (spaces.Box(0, 99, (1,)), 9.5, [9.5]),
        (spaces.Box(0, 255, (1, 2), np.uint8), np.array([[0.0, 255.0]]), [[0, 255]]),
        (spaces.MultiBinary(2), np.ones(2), [1, 1]),
        (spaces.Box(0, 9, (2,)), np.array([1.5, 3], object), [1.5, 3]),
        (spaces.Box(0, 255, (1,), np.uint8), np.array([0.5]), None),
        (spaces.Box(0, 255, (1,), np.uint8), np.array([256.0]), None),
        (spaces.Discrete(3), np.nan, None),
        (spaces.Box(0, 9, (2,)), np.array([1.5, None]), None),
        (spaces.Box(0, 9, (2,)), 1.5, None),
    ],
)
def test_an_observation_is_taken_if_it_fits_without_loss(space, value, expected, keep):
    envs = keep(Executor(lambda: Constant(space, value)))
    if expected is None:
        with pytest.raises(EnvError, match="the observation must"):
            envs.reset()
    else:
        assert_same(envs.reset()[0][0], np.array(expected, space.dtype))


def test_a_failed_assertion_names_the_actions_dtype(keep):
    env = Constant(spaces.Discrete(1), 0)
    sampler = keep(Sampler(env, lambda obs, ctx: ctx.uniform(1), max_path_length=1))
    with pytest.raises(EnvError, match="action of float64 where its space has float32"):
        sampler.sample(1)


def test_a_pettingzoo_env_is_told_so():
    parallel = type("Game", (), {"max_num_agents": 2, "reset": int, "step": int})
    with pytest.raises(EnvError, match="one agent and one reward, got PettingZoo's"):
        Executor(parallel)


def test_make_vec_has_a_generator(keep):
    envs = keep(gym.make_vec("vecexec/DarkRoom-v0", 2))
    envs.reset(seed=3)
    assert envs.np_random_seed == 3
    assert envs.np_random.random() == np.random.default_rng(3).random()


def test_a_normalizer_takes_one_observation_and_leaves_text_alone(keep):
    space = spaces.Dict(at=spaces.Box(0, 9, (3,)), turn=spaces.Discrete(4), mission=spaces.Text(9))
    one, normalizer = {"at": np.float32([1, 2, 3]), "turn": 1, "mission": "go"}, Normalizer()

    def policy(obs, ctx):
        assert normalizer(obs)["mission"] == obs["mission"]
        return vecexec.random_policy(obs, ctx)

    sampler = keep(Sampler(Constant(space, one), policy, max_path_length=2))
    normalizer.update(paths := sampler.sample(3))
    sampler.sample(1)
    first = {key: values[0] for key, values in normalizer(paths.observations).items()}
    assert_same(normalizer(one), first)
