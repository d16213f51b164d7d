import functools

import gymnasium as gym
import numpy as np
import pytest
from helpers import assert_same
from zoo import Walk

sb3 = pytest.importorskip("stable_baselines3")

from stable_baselines3.common import vec_env  # noqa: E402
from stable_baselines3.common.evaluation import evaluate_policy  # noqa: E402

from vecexec.adapters.sb3 import SB3VecEnv  # noqa: E402


def test_it_gives_what_dummy_vec_env_gives(workers, keep):
    def make():
        return gym.wrappers.TimeLimit(Walk(use_global=False), 4)

    def trace(envs):
        envs.seed(3)
        envs.set_options({"shift": 1})
        envs.set_attr("task", 0.5, [2])
        envs.env_method("set_task", 0.25, indices=0)
        yield envs.reset(), envs.get_attr("task", [2, 0]), envs.has_attr("nothing")
        yield (
            envs.env_is_wrapped(gym.wrappers.TimeLimit),
            envs.env_is_wrapped(gym.wrappers.ClipAction),
        )
        for actions in np.random.default_rng(0).normal(size=(15, 3, 2)):
            yield envs.step(actions), list(envs.reset_infos)

    ours = keep(SB3VecEnv(make, 3, workers=workers))
    assert isinstance(ours, vec_env.VecEnv)
    theirs = vec_env.DummyVecEnv([make] * 3)
    theirs.set_attr = lambda name, value, rows: theirs.envs[rows[0]].set_wrapper_attr(name, value)
    assert_same(list(trace(ours)), list(trace(theirs)))


def test_ppo_learns_cartpole(keep):
    make = functools.partial(SB3VecEnv, "CartPole-v1", 8, workers=2)
    envs = keep(vec_env.VecNormalize(vec_env.VecMonitor(make())))
    settings = {
        "n_steps": 64,
        "batch_size": 256,
        "learning_rate": 1e-3,
        "gamma": 0.98,
        "gae_lambda": 0.8,
    }
    model = sb3.PPO("MlpPolicy", envs, seed=0, device="cpu", **settings).learn(40_000)
    envs.training = False
    assert evaluate_policy(model, envs, 8)[0] > 400
