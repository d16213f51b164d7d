"""Gymnasium's vector wrappers give over `Executor` what they give over `SyncVectorEnv`."""

import functools

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.wrappers import vector
from helpers import assert_same_under
from zoo import Count

from vecexec import Executor

WRAPPERS = {
    "RecordEpisodeStatistics": vector.RecordEpisodeStatistics,
    "NormalizeObservation": vector.NormalizeObservation,
    "NormalizeReward": vector.NormalizeReward,
    "DictInfoToList": vector.DictInfoToList,
    "TransformObservation": functools.partial(vector.TransformObservation, func=np.tanh),
    "TransformAction": functools.partial(vector.TransformAction, func=np.negative),
    "TransformReward": functools.partial(vector.TransformReward, func=np.abs),
    "FlattenObservation": vector.FlattenObservation,
    "ClipAction": vector.ClipAction,
    "ClipReward": functools.partial(vector.ClipReward, min_reward=-1, max_reward=1),
}


def counted_steps(name, envs):
    """How many of the nine steps of three episodes the wrapper `name` has taken into account."""
    wrapped = WRAPPERS[name](vector.ClipReward(envs, -9, 9))  # the wrapper need not be the first
    wrapped.reset(seed=0)
    for _ in range(9):
        wrapped.step(np.zeros(1, int))
    if name == "NormalizeReward":
        return round(wrapped.return_rms.count)
    return sum(wrapped.length_queue)


def gymnasiums_own():
    return gym.vector.SyncVectorEnv(
        [lambda: gym.wrappers.TimeLimit(Count(), 3)], autoreset_mode="SameStep"
    )


COUNTING = ["RecordEpisodeStatistics", "NormalizeReward"]
MISCOUNTING = [name for name in COUNTING if counted_steps(name, gymnasiums_own()) != 9]


@pytest.mark.parametrize("name", COUNTING)
def test_a_wrapper_counts_every_step_unless_this_gymnasium_miscounts(name, keep):
    envs = keep(Executor(Count, 1, max_path_length=3))
    if name in MISCOUNTING:
        with pytest.raises(ValueError, match=f'{name} of Gymnasium .*autoreset_mode="NextStep"'):
            counted_steps(name, envs)
    else:
        assert counted_steps(name, envs) == 9


@pytest.mark.parametrize("name", WRAPPERS)
def test_wrappers_agree(workers, name):
    modes = ["NextStep"] if "Observation" in name else ["NextStep", "SameStep"]
    if name in MISCOUNTING:
        modes = ["NextStep"]
    for mode in modes:
        assert_same_under(WRAPPERS[name], workers, mode)


def test_a_masked_reset_restarts_only_the_masked_envs_statistics():
    envs = vector.RecordEpisodeStatistics(Executor(Count, 2, autoreset_mode="NextStep"))
    envs.reset()
    envs.step([0, 0])
    envs.reset(options={"reset_mask": np.array([True, False])})
    assert envs.episode_lengths.tolist() == [0, 1]
