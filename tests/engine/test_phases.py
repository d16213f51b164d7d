"""Envs that offer the phases of their step have each phase run for all of them in turn."""

import random
import time

import gymnasium as gym
import numpy as np
import pytest
from helpers import assert_same

import vecexec


class Phased(gym.Env):
    """Its reward is the number of phases that ran before `step` was called."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (1,), np.float64)
    action_space = gym.spaces.Box(-1, 1, (1,), np.float64)
    calls = None  # a list, to which it adds its phases
    declines, fails, pause = False, False, 0

    def reset(self, *, seed=None, options=None):
        self.place, self.seen = 0.0, []
        return np.zeros(1), {}

    def vecexec_step_phases(self, action):
        return () if self.declines else (self.move, self.look)

    def move(self, action):
        self.note("move", action)
        self.place += action[0]

    def look(self, action):
        self.note("look", action)
        if self.fails:
            raise ValueError("blind")

    def note(self, phase, action):
        time.sleep(self.pause)
        self.seen.append(action)
        if self.calls is not None:
            self.calls.append((phase, action[0]))

    def step(self, action):
        ahead = sum(each is action for each in self.seen)
        if not ahead:
            self.move(action), self.look(action)
        self.seen = []
        return np.array([self.place]), ahead, False, False, {}


class DrawsFromNumPy(Phased):
    def move(self, action):
        super().move(action)
        self.place += np.random.uniform()


class DrawsFromRandom(Phased):
    def move(self, action):
        super().move(action)
        self.place += random.random()


ACTIONS = np.array([[0.0], [0.5], [1.0]])


def started(keep, env=Phased, **settings):
    envs = keep(vecexec.Executor(env, 3, **settings))
    envs.reset(seed=0)
    return envs


def test_each_phase_runs_for_all_envs_before_the_next(keep):
    envs, calls = started(keep), []
    for env in envs.envs:
        env.calls = calls
    observations, rewards, *_ = envs.step(ACTIONS)
    assert calls == [(phase, action) for phase in ("move", "look") for action in (0, 0.5, 1)]
    assert_same(observations, ACTIONS)
    assert rewards.tolist() == [2, 2, 2]


def test_an_env_may_decline_at_any_step(keep):
    envs = started(keep)
    envs.set_attr("declines", [False, True, False])
    observations, rewards, *_ = envs.step(ACTIONS)
    assert_same(observations, ACTIONS)
    assert rewards.tolist() == [2, 0, 2]


@pytest.mark.parametrize(
    ("env", "settings", "phases"),
    [
        (Phased, {}, 2),
        (lambda: gym.Wrapper(Phased()), {}, 0),
        (DrawsFromRandom, {}, 0),
        (Phased, {"get_state": lambda env: [env.place]}, 0),
    ],
    ids=["bare", "wrapper", "random", "get_state"],
)
def test_which_envs_of_a_sampler_take_part(env, settings, phases, keep):
    settings = {"max_path_length": 2, "num_envs": 3, **settings}
    paths = keep(vecexec.Sampler(env, vecexec.random_policy, **settings)).sample(4)
    assert paths.rewards.tolist() == [phases] * 8


def test_a_hook_may_swap_an_env_for_one_with_or_without_phases(keep):
    envs = started(keep, set_task=lambda env, wraps: gym.Wrapper(Phased()) if wraps else Phased())
    for wraps in ([True, False, True], [False, True, False]):
        envs.set_tasks(wraps)
        envs.reset()
        assert envs.step(ACTIONS)[1].tolist() == [0 if each else 2 for each in wraps]


def test_phases_draw_from_their_envs_own_stream(keep):
    phased, whole = started(keep, DrawsFromNumPy), started(keep, DrawsFromNumPy)
    whole.set_attr("declines", True)
    for _ in range(2):
        observations, rewards, *_ = phased.step(ACTIONS)
        assert_same(observations, whole.step(ACTIONS)[0])
        assert rewards.all()


def test_an_error_in_a_phase_names_its_env(keep):
    envs = started(keep)
    envs.set_attr("fails", [False, True, False])
    with pytest.raises(vecexec.EnvError, match=r"(?s)nv 1 failed in step.*blind"):
        envs.step(ACTIONS)


def test_the_timeout_holds_for_each_call_and_not_for_all_envs(keep):
    envs = keep(vecexec.Executor(Phased, 10, workers=1, timeout=0.5))
    envs.reset()
    envs.set_attr("pause", 0.04)
    assert envs.step(np.zeros((10, 1)))[1].all()
