import functools

import gymnasium as gym
import numpy as np
import pytest
from helpers import assert_same
from zoo import Count, Echo, Walk

sb3 = pytest.importorskip("stable_baselines3")

from stable_baselines3.common import vec_env  # noqa: E402
from stable_baselines3.common.env_util import make_vec_env  # noqa: E402
from stable_baselines3.common.evaluation import evaluate_policy  # noqa: E402
from stable_baselines3.common.monitor import Monitor  # noqa: E402

import vecexec  # noqa: E402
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


class Parrot(Echo):
    def step(self, action):
        return self.observation_space.sample(), 0.0, False, False, {"got": action}


@pytest.mark.parametrize("count", [2, 3])
@pytest.mark.parametrize("kind", ["Tuple", "Dict"])
def test_nested_actions_come_one_for_each_env(workers, kind, count, keep):
    parts = {"a": gym.spaces.Discrete(9), "b": gym.spaces.Discrete(9)}
    space = gym.spaces.Dict(parts) if kind == "Dict" else gym.spaces.Tuple(parts.values())
    actions = [{"a": i, "b": i + 4} if kind == "Dict" else (i, i + 4) for i in range(count)]
    envs = keep(SB3VecEnv([lambda: Parrot(space)] * count, workers=workers))
    envs.reset()
    assert [info["got"] for info in envs.step(actions)[3]] == actions
    with pytest.raises(ValueError, match=f"actions must have {count} entries"):
        envs.step(actions[:1])


def test_make_vec_env_gives_the_metadata_and_the_live_envs(keep):
    ours = keep(make_vec_env("CartPole-v1", 4, vec_env_cls=SB3VecEnv))
    expected = dict(make_vec_env("CartPole-v1").metadata)
    expected.pop("autoreset_mode", None)  # before 1.4, any SyncVectorEnv leaves it in the class
    assert ours.metadata == expected
    assert [type(env) for env in vec_env.VecMonitor(ours).envs] == [Monitor] * 4


@pytest.mark.parametrize("skip", [1, 3])
def test_a_monitor_counts_the_episodes_that_the_path_length_ends(remote, skip, tmp_path, keep):
    class Skipping(gym.Wrapper):
        def step(self, action):
            return [self.env.step(action) for _ in range(skip)][-1]

    class Still:
        def predict(self, obs, **_):
            return np.zeros(len(obs), int), None

    files = [str(tmp_path / name) for name in "ab"]
    makers = [lambda file=file: Skipping(Monitor(Count(), file)) for file in files]
    envs = keep(SB3VecEnv(makers, max_path_length=2, workers=remote))
    length = 2 * skip
    found = evaluate_policy(Still(), envs, 4, return_episode_rewards=True)
    assert found == ([length * (length + 1) / 2] * 4, [length] * 4)
    rows = (tmp_path / "a.monitor.csv").read_text().splitlines()[2:]
    assert [int(row.split(",")[1]) for row in rows] == [length] * 2
    assert envs.env_method("get_total_steps") == [2 * length] * 2


def test_trials_begin_at_the_first_reset_and_are_in_each_info(workers, keep):
    tasks = vecexec.tasks.per_env([[1], [2]])
    envs = keep(SB3VecEnv(Count, 2, tasks=tasks, trial_length=2, workers=workers))
    assert envs.reset().tolist() == [[0, 1], [0, 2]]
    infos = [envs.step([0, 0])[3] for _ in range(4)]
    trial_ends = [[info["trial_end"] for info in each] for each in infos]
    assert trial_ends == [[0, 0], [1, 0], [0, 0], [1, 1]]
    assert [info["task_id"] for info in infos[3]] == [0, 1]
    assert infos[3][1]["terminal_observation"].tolist() == [2, 2]


@pytest.mark.parametrize("seed", [5, np.int64(5)])
def test_a_seed_gives_the_tasks_of_an_executor(seed, keep):
    settings = {"max_path_length": 2, "tasks": lambda rng: rng.integers(9, 999)}
    envs = keep(SB3VecEnv(Count, 3, **settings))
    executor = keep(vecexec.Executor(Count, 3, **settings))
    for _ in range(2):
        envs.seed(seed)
        assert_same(envs.reset(), executor.reset(seed=5)[0])
        for _ in range(5):
            assert_same(envs.step([0, 0, 0])[0], executor.step([0, 0, 0])[0])


@pytest.mark.parametrize("env_id", ["CartPole-v1", "Hopper-v5"])
def test_a_twin_serves_training_and_evaluation(env_id, keep, caplog):
    caplog.set_level("INFO", "vecexec")
    ours = keep(SB3VecEnv(env_id, num_envs=4))
    theirs = keep(vec_env.DummyVecEnv([functools.partial(gym.make, env_id)] * 4))
    models = [
        sb3.PPO("MlpPolicy", vec_env.VecMonitor(envs), n_steps=32, n_epochs=2, seed=0).learn(256)
        for envs in (ours, theirs)
    ]
    assert_same(*(model.policy.parameters_to_vector() for model in models))
    assert evaluate_policy(models[0], ours, warn=False) == evaluate_policy(
        models[1], theirs, warn=False
    )
    assert "single envs" not in caplog.text


def test_an_assignment_to_a_setting_is_refused(keep):
    envs = keep(SB3VecEnv(Count, 2, max_path_length=2))
    for name in ["max_path_length", "num_envs", "tasks", "task_weights", "trial_length"]:
        with pytest.raises(AttributeError, match=f"{name} cannot be assigned, .* SB3VecEnv"):
            setattr(envs, name, 4)
