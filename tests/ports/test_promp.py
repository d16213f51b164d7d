import logging
from collections import OrderedDict

import numpy as np
import pytest
from gymnasium import spaces
from helpers import assert_same
from zoo import SPACES, Count, Echo, OldPoint

from vecexec import MetaIterativeEnvExecutor, MetaParallelEnvExecutor, MetaSampler, PolicyError


def test_both_executors_give_the_same_run_for_one_global_seed(workers, keep):
    def trace(make, **settings):
        np.random.seed(1)
        ex = keep(make(OldPoint(), 2, 3, 4, **settings))
        ex.set_tasks([np.zeros(2), np.ones(2)])
        first = ex.reset()
        steps = [ex.step([np.random.normal(size=2) for _ in range(6)]) for _ in range(9)]
        return first, [
            (obs, rewards, list(map(bool, dones)), infos) for obs, rewards, dones, infos in steps
        ]

    first, steps = trace(MetaParallelEnvExecutor, workers=workers)
    assert_same((first, steps), trace(MetaIterativeEnvExecutor))
    assert isinstance(first, list) and len({obs[0] for obs in first}) == 6
    for _, rewards, _, infos in steps:
        assert infos == [{"distance": -reward} for reward in rewards]
        assert type(infos[0]["distance"]) is float


def test_the_iterative_executor_resets_in_the_same_step():
    ex = MetaIterativeEnvExecutor(Count(), 2, 2, 2)
    ex.set_tasks([1, 5, 5, 2])
    assert [env.task for env in ex.envs] == [1, 5, 5, 2]
    ex.reset()
    assert_same(ex.step([0] * 4)[2], np.array([True, False, False, False]))
    assert ex.ts.tolist() == [0, 1, 1, 1]
    obs, _, dones, infos = ex.step(np.zeros(4, int))
    assert dones.all() and infos == [{}] * 4 and obs[1].tolist() == [0, 5]
    assert ex.final_observations[1].tolist() == [2, 5] and ex.truncated.tolist() == [0, 1, 1, 1]
    with pytest.raises(ValueError, match="must divide num_envs=4"):
        ex.set_tasks([1, 2, 3])
    with pytest.raises(ValueError, match="4 envs"):
        ex.step([0])


def test_observations_keep_the_envs_dtype_and_nesting():
    env = OldPoint()
    env.observation_space = spaces.Box(-1, 1, (2,), np.float32)
    assert MetaIterativeEnvExecutor(env, 1, 1, 5).reset()[0].dtype == np.float64
    ex = MetaIterativeEnvExecutor(Echo(SPACES["nested"]), 2, 1, 5)
    actions = ex.reset()
    assert_same(ex.step(actions)[0], actions)


class RowPolicy:
    def __init__(self):
        self.resets, self.seen = [], []

    def reset(self, dones):
        self.resets.append(dones)

    def get_actions(self, obs):
        self.seen.append(np.array(obs))
        infos = [
            [{"row": row, "task": task} for row in range(len(each))]
            for task, each in enumerate(obs)
        ]
        return [np.random.normal(size=each.shape) for each in obs], infos


def test_the_sampler_returns_exactly_so_many_paths_per_task(workers, keep, caplog):
    def obtain(**settings):
        np.random.seed(0)
        sampler = keep(MetaSampler(OldPoint(), RowPolicy(), 5, 3, 6, envs_per_task=2, **settings))
        sampler.update_tasks()
        return sampler, sampler.obtain_samples(log=True, log_prefix="Step_0-")

    caplog.set_level(logging.INFO, "vecexec")
    sampler, paths = obtain(parallel=True, workers=workers)
    assert_same(paths, obtain()[1])
    assert isinstance(paths, OrderedDict) and list(paths) == [0, 1, 2]
    for task, some in paths.items():
        assert [set(p["agent_infos"]["row"]) for p in some] == [{0}, {1}, {0}, {1}, {0}]
        assert {t for p in some for t in p["agent_infos"]["task"]} == {task}
        for path in some:
            assert list(path) == ["observations", "actions", "rewards", "env_infos", "agent_infos"]
            np.testing.assert_allclose(np.diff(path["observations"], axis=0), path["actions"][:-1])
    assert sampler.total_timesteps_sampled == sum(
        len(p["rewards"]) for s in paths.values() for p in s
    )
    assert sampler.policy.resets == [[True] * 3]
    assert {seen.shape for seen in sampler.policy.seen} == {(3, 2, 2)}
    assert (sampler.policy.seen[-1] == sampler.policy.seen[-2]).all(2).any()  # idle rows repeat
    assert "Step_0-PolicyExecTime" in caplog.text and "Step_0-EnvExecTime" in caplog.text
    assert len(sampler.vec_env.reset()) == 6


def test_a_policy_that_drops_rows_is_an_error():
    policy = RowPolicy()
    policy.get_actions = lambda obs: ([each[:1] for each in obs], None)
    with pytest.raises(PolicyError, match="2 rows for each of 3 tasks"):
        MetaSampler(OldPoint(), policy, 2, 3, 4).obtain_samples()
