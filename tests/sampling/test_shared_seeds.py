"""`seed_per` says which episodes share the seed of their env."""

import numpy as np
import pytest
from helpers import assert_same
from zoo import Walk, noisy

import vecexec
from vecexec import Collector, Sampler


def groups(values):
    """Numbers them by their first appearance."""
    numbers = {}
    return [numbers.setdefault(each, len(numbers)) for each in np.asarray(values).tolist()]


@pytest.mark.parametrize(("unit", "size"), [("episode", 1), ("trial", 3), ("task", 6)])
def test_a_samplers_episodes_share_a_start_but_not_their_noise(unit, size, workers, keep):
    def sample(**settings):
        sampler = keep(Sampler(Walk, noisy, max_path_length=4, seed=0, **settings))
        return [
            sampler.sample(trials=2, trial_length=3, tasks=[0.0, 0.0], seed_per=unit) for _ in "ab"
        ]

    first, second = sample(num_envs=3, workers=workers, policy_in="workers")
    assert_same([first, second], sample(num_envs=2))
    expected = (np.arange(12) // size).tolist()
    assert groups(first.seeds) == groups(first.reset_infos["start"]) == expected
    assert len(set(first.agent_infos["u"])) == len(first.rewards)
    assert not set(first.seeds) & set(second.seeds)


def test_reset_options_follow_the_shared_seed(keep):
    sampler = keep(Sampler(Walk, noisy, max_path_length=1))
    paths = sampler.sample(
        3, tasks=[0, 1], seed_per="task", reset_options=lambda *_: {"shift": np.random.random()}
    )
    assert groups(paths.reset_infos["start"]) == [0, 0, 0, 1, 1, 1]


@pytest.mark.parametrize("env", [Walk, "Pendulum-v1"])
def test_a_collectors_trial_keeps_its_level(env, policy_in, pool, keep):
    settings = {"num_envs": 9, "max_path_length": 1, "trial_length": 3, "policy_in": policy_in}
    collector = keep(
        Collector(env, vecexec.random_policy, seed_per="trial", workers=pool, **settings)
    )
    starts = np.concatenate([collector.collect(steps).observations[..., 0] for steps in (2, 4)])
    assert groups(starts.T.ravel()) == (np.arange(54) // 3).tolist()


def test_other_units_are_refused(keep):
    with pytest.raises(
        ValueError, match=r"seed_per must be one of \['episode', 'trial'\], got str 'task'"
    ):
        Collector(Walk, noisy, num_envs=1, seed_per="task")
    native = vecexec.BatchedGymnasium("CartPole-v1")
    sampler = keep(Sampler(native, vecexec.random_policy, max_path_length=2, num_envs=2))
    with pytest.raises(ValueError, match="seed_per needs a seed per episode"):
        sampler.sample(2, seed_per="task")
