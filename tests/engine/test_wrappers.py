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


@pytest.mark.parametrize("name", WRAPPERS)
def test_wrappers_agree(workers, name):
    modes = ["NextStep"] if "Observation" in name else ["NextStep", "SameStep"]
    if name == "RecordEpisodeStatistics" and gym.__version__ < "1.2":
        modes = ["NextStep"]
    for mode in modes:
        assert_same_under(WRAPPERS[name], workers, mode)


def test_a_masked_reset_restarts_only_the_masked_envs_statistics():
    envs = vector.RecordEpisodeStatistics(Executor(Count, 2, autoreset_mode="NextStep"))
    envs.reset()
    envs.step([0, 0])
    envs.reset(options={"reset_mask": np.array([True, False])})
    assert envs.episode_lengths.tolist() == [0, 1]
