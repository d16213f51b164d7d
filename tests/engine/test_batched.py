"""Natively batched envs."""

import functools

import gymnasium as gym
import numpy as np
import pytest
from helpers import assert_same
from zoo import noisy

import vecexec
from vecexec import Batched, BatchedGymnasium, EnvError, Executor, Sampler, _os, random_policy
from vecexec.envs import BatchedPointNavigation, PointNavigation

TWINS = (
    Batched(functools.partial(BatchedPointNavigation, start_noise=0.2)),
    functools.partial(PointNavigation, 0.2),
)
GOALS = [[0.3, 0.1], [-0.2, 0.4]]


@pytest.mark.parametrize("mode", ["SameStep", "NextStep"])
def test_the_batched_point_env_steps_as_its_twin(workers, mode, keep):
    def trace(env, workers):
        ex = keep(Executor(env, 2, 3, 4, workers=workers, seed=0, autoreset_mode=mode))
        ex.set_tasks(GOALS)
        yield ex.reset()
        for i, actions in enumerate(np.random.default_rng(0).normal(0, 0.1, (12, 6, 2))):
            yield ex.step(actions), ex.timesteps
            if i == 2:
                yield ex.reset(seed=9, options={"reset_mask": np.arange(6) % 3 == 0})

    assert_same(list(trace(TWINS[0], workers)), list(trace(TWINS[1], 0)))


def test_the_batched_point_env_samples_as_its_twin(workers, policy_in, keep):
    def sample(env, **layout):
        sampler = keep(Sampler(env, noisy, max_path_length=5, seed=0, **layout))
        rollouts = keep(
            vecexec.ParallelRolloutSampler(
                env,
                noisy,
                layout.pop("workers", 0),
                min_steps=40,
                bernoulli_reset=0.3,
                seed=0,
                **layout,
            )
        )
        return sampler.sample(trials=4, trial_length=2, tasks=GOALS), rollouts.sample(None, GOALS)

    assert_same(
        sample(TWINS[0], workers=workers, policy_in=policy_in, num_envs=7), sample(TWINS[1])
    )


def test_a_batched_env_that_misbehaves_is_named():
    class Short(BatchedPointNavigation):
        def step(self, rows, actions):
            obs, rewards, *rest = super().step(rows, actions)
            return obs, rewards[:1], *rest

    ex = Executor(Batched(Short), 3)
    ex.reset()
    with pytest.raises(EnvError, match=r"rewards must have shape \(3,\), got \(1,\)"):
        ex.step(np.zeros((3, 2)))
    with pytest.raises(ValueError, match="set_tasks"):
        Executor(TWINS[0], set_task=print)


def test_a_batched_robot_beside_other_shards_uses_one_thread(workers, keep):
    pytest.importorskip("mujoco.batch")
    cheetahs = vecexec.envs.batched("vecexec/HalfCheetahVel-v1")
    threads = keep(Executor(cheetahs, 4, workers=workers)).get_attr("threads")
    assert set(threads) == {min(4, _os.cores()) if workers == 0 else 1}


def test_gymnasiums_vector_env_steps_as_it_does_alone(keep):
    ours = keep(Executor(BatchedGymnasium("CartPole-v1"), 4, 1, 15, autoreset_mode="NextStep"))
    theirs = gym.make_vec("CartPole-v1", 4, max_episode_steps=15)
    assert_same(ours.reset(seed=3), theirs.reset(seed=3))
    for actions in np.random.default_rng(0).integers(2, size=(60, 4)):
        np.testing.assert_equal(ours.step(actions), theirs.step(actions))
        assert ours.timesteps.tolist() == theirs.steps.tolist()
    with pytest.raises(ValueError, match="only as a whole"):
        ours.reset(options={"reset_mask": np.arange(4) == 0})


def test_gymnasiums_vector_env_gives_true_episodes_and_refuses_the_rest(workers, policy_in, keep):
    env = BatchedGymnasium("CartPole-v1")
    sampler = keep(
        Sampler(
            env, random_policy, max_path_length=20, num_envs=6, workers=workers, policy_in=policy_in
        )
    )
    paths = sampler.sample(15, seed=0)
    assert_same(paths, sampler.sample(15, seed=0))
    assert len({p["observations"][0, 0] for p in paths}) == 15
    single = gym.make("CartPole-v1").unwrapped
    for path in paths:
        single.reset()
        single.state = path["observations"][0].astype(float)
        assert np.abs(single.state).max() <= 0.05
        steps = [single.step(action) for action in path["actions"]]
        np.testing.assert_allclose([s[0] for s in steps], path["next_observations"], atol=1e-4)
        assert steps[-1][2] == path["terminated"]
    for call in (
        lambda: sampler.sample(trials=1, trial_length=2),
        lambda: sampler.sample(1, common_noise=True),
        lambda: Executor(env),
        lambda: Sampler(env, random_policy, max_path_length=9, workers=1, restarts=1),
    ):
        with pytest.raises(ValueError, match="batched env"):
            call()
