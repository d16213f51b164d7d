import numpy as np
import pytest
from helpers import assert_same

import vecexec

metaworld = pytest.importorskip("metaworld")

from metaworld.evaluation import metalearning_evaluation  # noqa: E402
from metaworld.policies import SawyerReachV3Policy  # noqa: E402

from vecexec.adapters.metaworld import make, set_task  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:Constant")


def expert(obs, ctx):
    return np.array([SawyerReachV3Policy().get_action(row) for row in obs])


@pytest.fixture(scope="module")
def reach_tasks():
    return metaworld.MT1("reach-v3", seed=0).train_tasks[:10]


def test_the_reach_expert_succeeds_on_every_task(workers, policy_in, reach_tasks):
    settings = {"max_path_length": 150, "num_envs": 3, "set_task": set_task}
    with vecexec.Sampler(make, expert, workers=workers, policy_in=policy_in, **settings) as sampler:
        paths = sampler.sample(1, tasks=reach_tasks)
    assert paths.successes().all() and paths.summary()["success_rate"] == 1


def test_ml10_runs_on_fewer_envs_than_classes(pool):
    tasks = metaworld.ML10(seed=0).train_tasks[::50]
    assert len({task.env_name for task in tasks}) == 10

    def sample(**layout):
        settings = {"max_path_length": 20, "seed": 0, "set_task": set_task}
        with vecexec.Sampler(make, vecexec.random_policy, **settings, **layout) as sampler:
            return sampler.sample(2, tasks=tasks)

    paths = sample(num_envs=2)
    assert_same(paths, sample(num_envs=3, workers=pool, policy_in="workers"))
    assert paths.env_infos["success"].dtype == np.float64 and len(paths) == 20


def test_mt10_observations_can_end_with_the_class():
    benchmark = metaworld.MT10(seed=0)

    def sample(env, tasks=benchmark.train_tasks[::50]):
        settings = {"max_path_length": 2, "num_envs": 3, "seed": 0, "set_task": set_task}
        with vecexec.Sampler(env, vecexec.random_policy, **settings) as sampler:
            return sampler.sample(1, tasks=tasks)

    paths = sample(lambda: make(one_hot=benchmark.train_classes))
    assert_same(paths.observations[:, :39], sample(make).observations)
    assert_same(paths.next_observations[:, 39:], np.eye(10).repeat(2, 0))
    with pytest.raises(vecexec.EnvError, match="class in one_hot"):
        sample(lambda: make(one_hot=["reach-v3"]))


def test_its_traps_are_covered(reach_tasks):
    with vecexec.Executor(make, set_task=set_task) as ex:
        with pytest.raises(vecexec.EnvError, match="no task"):
            ex.reset()
        ex.set_tasks(reach_tasks[:1])
        ex.reset(seed=1)
        assert ex.np_random[0].random() == np.random.default_rng(1).random()
        assert [ex.step(np.zeros((1, 4)))[3][0] for _ in range(501)].index(True) == 499
    with pytest.warns(UserWarning, match="model.*factory"):
        vecexec.Executor(make()).close()


class Agent:
    """Reaches for where it was rewarded most while it explored."""

    def init(self):
        self.rng, self.steps = np.random.default_rng(0), []

    def adapt_action(self, obs):
        return self.rng.uniform(-1, 1, (len(obs), 4)), {}

    def step(self, timestep):
        self.steps.append((timestep.observation[:, :3], timestep.reward))

    def adapt(self):
        places, rewards = map(np.array, zip(*self.steps))
        self.goals = places[rewards.argmax(0), np.arange(rewards.shape[1])]

    def reset(self, mask):
        pass

    def eval_action(self, obs):
        return np.column_stack([5 * (self.goals - obs[:, :3]), np.zeros(len(obs))])


@pytest.mark.parametrize("layout", [0, 2])
def test_its_own_evaluation_agrees(layout):
    def theirs():
        return metaworld.make_ml_envs("reach-v3", seed=1, meta_batch_size=2, max_episode_steps=40)

    settings = {"num_evals": 2, "adaptation_episodes": 2, "evaluation_episodes": 2}
    with vecexec.Executor(theirs().env_fns, 2, workers=layout) as ours:
        result = metalearning_evaluation(Agent(), ours, **settings)
    assert result == metalearning_evaluation(Agent(), theirs(), **settings) and result[1] > 0
