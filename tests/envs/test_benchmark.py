"""The 14 ids: their tasks, and that each twin gives what the single env gives."""

import functools
import hashlib
import importlib.util
import os
import pickle

import gymnasium as gym
import numpy as np
import pytest
from helpers import assert_same, run

import vecexec
from vecexec import EnvError, Executor, Sampler, random_policy, states
from vecexec.envs import batched, catalog, split

IDS = list(catalog.BENCHMARK)
ROBOTS, SMALL = IDS[:8], IDS[8:]
HAS_BATCH = importlib.util.find_spec("mujoco.batch") is not None
TWINS = IDS if HAS_BATCH else SMALL


def hooks(env_id):
    if env_id in ROBOTS:
        return {"get_state": states.get_mujoco, "init_state": states.set_mujoco}
    return {"get_state": states.get_classic, "init_state": states.set_classic}


@pytest.mark.parametrize(
    ("name", "steps", "observation", "train", "test"),
    [
        ("HalfCheetahVel-v1", 200, (20,), 100, 30),
        ("HalfCheetahDir-v1", 200, (20,), 2, 2),
        ("AntDir-v1", 200, (27,), 100, 30),
        ("AntFwdBack-v0", 200, (27,), 2, 2),
        ("AntGoal-v0", 200, (113,), 150, 30),
        ("HumanoidDir-v0", 200, (376,), 100, 30),
        ("HopperRandParams-v0", 200, (11,), 40, 10),
        ("Walker2dRandParams-v0", 200, (17,), 40, 10),
        ("SparsePoint-v0", 20, (2,), 80, 20),
        ("Gridworld-v0", 15, (2,), 21, 21),
        ("DarkRoom-v0", 20, (), 65, 16),
        ("KeyToDoor-v0", 50, (), 100, 30),
        ("TabularMDP-v0", 10, (10,), 100, 30),
        ("Bandit-v0", 1, (1,), 100, 30),
    ],
)
def test_sizes_are_the_published_ones(name, steps, observation, train, test):
    env, tasks = gym.make(f"vecexec/{name}"), split(f"vecexec/{name}")
    assert (env.spec.max_episode_steps, env.observation_space.shape) == (steps, observation)
    assert tuple(map(len, tasks)) == (train, test)
    every = [*tasks[0], *tasks[1]]
    assert len(set(map(pickle.dumps, every))) == (train if train == test else train + test)
    for task in every:
        env.unwrapped.set_task(task)
    assert gym.envs.registration.EnvSpec.from_json(env.spec.to_json()).id == env.spec.id


def test_the_splits_are_pearls_where_it_has_fixed_them():
    train, test = split("vecexec/HalfCheetahVel-v1")
    velocities = np.random.RandomState(1337).uniform(0, 3, 130)
    assert [task["velocity"] for task in train + test] == velocities.tolist()
    angles = np.linspace(0, np.pi, 100)
    goals = np.stack([np.cos(angles), np.sin(angles)], 1)
    np.random.RandomState(1337).shuffle(goals)
    train, test = split("vecexec/SparsePoint-v0")
    assert_same(np.array([task["goal"] for task in train + test]), goals)


def test_the_splits_never_change():
    digest = hashlib.sha1()
    for env_id in IDS:
        train, test = split(env_id)
        for task in train + test:
            for value in task.values() if isinstance(task, dict) else [task]:
                digest.update((np.round(np.array(value, float), 6) + 0.0).tobytes())
    assert digest.hexdigest() == "c981156c7016bac31cf25934154b7c6a76e1ab54"


def collect(env_id, env, **layout):
    settings = {"max_path_length": None, "seed": 0, "get_state": hooks(env_id)["get_state"]}
    with Sampler(env, random_policy, **settings, **layout) as sampler:
        return sampler.sample(trials=1, trial_length=2, tasks=split(env_id)[1][:3])


# Given an id, a sampler would use the twin.
reference = functools.cache(lambda env_id: collect(env_id, gym.spec(env_id), num_envs=2))


@pytest.mark.parametrize("env_id", TWINS)
def test_a_twin_samples_as_the_single_env_does(env_id, pool):
    for threads, layout in (
        (1, {"num_envs": 1}),
        (3, {"num_envs": 7}),
        (None, {"num_envs": 3, "workers": pool, "policy_in": "workers"}),
    ):
        assert_same(collect(env_id, batched(env_id, threads=threads), **layout), reference(env_id))


@pytest.mark.parametrize("env_id", [TWINS[0], TWINS[-2]])
def test_twins_run_on_every_back_end(env_id, workers):
    assert_same(collect(env_id, batched(env_id), num_envs=4, workers=workers), reference(env_id))


@pytest.mark.parametrize("mode", ["SameStep", "NextStep"])
@pytest.mark.parametrize("env_id", TWINS)
def test_a_twin_steps_as_the_single_env_does_while_tasks_change(env_id, mode, keep):
    traces = []
    for env in (gym.spec(env_id), batched(env_id)):
        envs = keep(Executor(env, 5, seed=1, autoreset_mode=mode))
        envs.action_space.seed(0)
        trace = [envs.reset()]
        for t in range(60):
            if t % 20 == 7:
                envs.set_tasks(envs.call("sample_tasks", 5, seed=t)[0], np.arange(5) != 1)
            trace.append(envs.step(envs.action_space.sample()))
        traces.append(trace)
    assert_same(*traces)


@pytest.mark.parametrize("env_id", TWINS)
def test_make_vec_gives_the_twin(env_id, keep):
    modes = (None, "sync")
    ours, theirs = (keep(gym.make_vec(env_id, 3, mode, max_episode_steps=4)) for mode in modes)
    assert type(ours) is Executor and ours.action_space == theirs.action_space
    assert_same(ours.reset(seed=3), theirs.reset(seed=3))
    for _ in range(12):
        actions = theirs.action_space.sample()
        assert_same(ours.step(actions), theirs.step(actions))


@pytest.mark.parametrize("env_id", TWINS)
def test_segments_replay_on_a_twin(env_id):
    real, tasks = reference(env_id)[0], split(env_id)[1][:2]
    start = len(real["rewards"]) // 2
    segment = {name: real[name][start:][:10] for name in ("states", "actions")}
    replays = [
        vecexec.eval_domain_params_with_segmentwise_reset(
            0, env, None, [[segment]], [tasks], True, True, seed=0, **{**hooks(env_id), **way}
        )[0][0]
        for env in (gym.spec(env_id), batched(env_id))
        for way in ({}, {"init_state": "options"})
    ]
    for replay in replays:
        assert_same(replay, replays[0])
    found = replays[0][0]["states"]
    steps = 1 if "Tabular" in env_id else len(found)
    np.testing.assert_allclose(found[:steps], segment["states"][:steps], atol=1e-5)


BAD_TASKS = [None, "left", 3.0, {"nonsense": 1.0}, [[1], [1, 2]]]
BAD_VALUES = {
    "HalfCheetahVel-v1": [{}, {"velocity": np.nan}, {"velocity": [1]}, {"velocity": "1"}],
    "HalfCheetahDir-v1": [{"direction": 0}],
    "AntFwdBack-v0": [{"direction": -1}],
    "AntGoal-v0": [{"goal": 1.0}],
    "HopperRandParams-v0": [{"body_mass": [1, 2]}, {"body_mass": np.nan}, {"opt.timestep": 2}],
    "Walker2dRandParams-v0": [{"nq": 2}, {"body_mass": 0}, {"body_mass": "2"}],
    "Gridworld-v0": [{"goal": (5, 0)}, {"goal": (1.5, 0)}],
    "DarkRoom-v0": [{"goal": (-1, 0)}, {"goal": 40}],
    "KeyToDoor-v0": [{"key": (0, 0)}],
    "TabularMDP-v0": [{"transitions": np.ones((10, 5, 10)), "rewards_mean": np.ones((10, 5))}],
    "Bandit-v0": [np.full(5, 2.0), np.zeros(4)],
}


@pytest.mark.parametrize("env_id", IDS)
def test_a_wrong_task_is_a_clear_error_and_changes_nothing(env_id, keep):
    env, good = gym.make(env_id).unwrapped, split(env_id)[0][0]
    env.set_task(good)
    twin = keep(Executor(batched(env_id) if env_id in TWINS else env_id, 2))
    twin.set_tasks([good, good])
    for task in BAD_TASKS + BAD_VALUES.get(env_id.removeprefix("vecexec/"), []):
        with pytest.raises(ValueError, match=r"task must|factor for"):
            env.set_task(task)
        with pytest.raises(EnvError, match=r"task must|factor for"):
            twin.set_tasks([good, task])
    assert_same(env.get_task(), good)
    assert_same(twin.reset(seed=0)[0][0], np.asarray(env.reset(seed=0)[0])[()])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: batched("FrozenLake-v1"), ValueError, "env_id must be that of a Robot or one of"),
        (lambda: batched("vecexec/Nothing-v0"), ValueError, "must be a registered id"),
        (lambda: batched(3), TypeError, "env_id must be a string"),
        (lambda: batched(SMALL[0], threads=0), ValueError, "threads must be at least 1"),
        (lambda: batched(SMALL[0], max_episode_steps=0), ValueError, "max_episode_steps must"),
        (lambda: batched(SMALL[0], render_mode="rgb_array"), ValueError, "render_mode must be"),
        (lambda: Executor(batched(SMALL[0], colour=1)), EnvError, "unexpected keyword.*colour"),
        (lambda: split("vecexec/PointNavigation-v0"), ValueError, "env_id must be one of"),
        (
            lambda: Sampler(batched(SMALL[0]), len, max_path_length=1, get_state=len),
            ValueError,
            "get_state must be a hook from vecexec.states",
        ),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_building_and_stepping_print_nothing_and_leave_no_file(tmp_path):
    code = """
        import sys, gymnasium as gym, vecexec
        for env_id in gym.registry:
            if env_id.startswith("vecexec/"):
                gym.make(env_id).reset()
        for env_id in sys.argv[1:]:
            gym.make_vec(env_id, 2).reset()
    """
    assert run(code, *TWINS, cwd=tmp_path) == ("", "")
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("env_id", SMALL)
def test_a_small_env_renders_its_task(env_id):
    env, pictures = gym.make(env_id, render_mode="rgb_array"), []
    for task in split(env_id)[0][:2]:
        env.unwrapped.set_task(task)
        env.reset(seed=0)
        pictures.append(env.render())
    assert (pictures[0].shape, pictures[0].dtype) == ((240, 240, 3), np.uint8)
    assert (pictures[0] != pictures[1]).any()
