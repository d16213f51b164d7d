"""The twins of Gymnasium's own envs give the bits of the single envs, and nobody can tell."""

import copy
import dataclasses
import functools
import importlib.util
import logging
import pathlib

import gymnasium as gym
import mujoco
import numpy as np
import pytest
from gymnasium.envs.classic_control import AcrobotEnv, CartPoleEnv, acrobot
from gymnasium.envs.mujoco import MujocoEnv, half_cheetah_v5, hopper_v5
from helpers import assert_same, posix_only, run
from zoo import kill

import vecexec
from vecexec import Executor, states, tasks
from vecexec._util import libmujoco
from vecexec.envs import batched, catalog, releases
from vecexec.envs.stock import classic

pytestmark = [
    pytest.mark.skipif(np.__version__ < "2", reason="the twins need NumPy 2"),
    pytest.mark.filterwarnings("ignore::UserWarning"),
]
needs_batch = pytest.mark.skipif(
    importlib.util.find_spec("mujoco.batch") is None, reason="it needs mujoco.batch"
)

# Each id, with keywords that change what its twin does.
CLASSIC = {
    "CartPole-v1": {"sutton_barto_reward": True},
    "Pendulum-v1": {"g": 9.81},
    "MountainCar-v0": {"goal_velocity": 0.01},
    "MountainCarContinuous-v0": {"goal_velocity": 0.01},
    "Acrobot-v1": {},
}
ROBOTS = {
    "HalfCheetah-v5": {"frame_skip": 3, "exclude_current_positions_from_observation": False},
    "Hopper-v5": {"healthy_state_range": (-3, 3), "healthy_reward": 2},
    "Walker2d-v5": {"xml_file": "walker2d.xml", "terminate_when_unhealthy": False},
    "Swimmer-v5": {"ctrl_cost_weight": np.float64(0.3), "reset_noise_scale": 0.5},
    "Ant-v5": {"contact_force_range": (-5, 7), "main_body": "aux_1"},
    "Humanoid-v5": {"include_cvel_in_observation": False, "contact_cost_range": (0, 0.01)},
    "HumanoidStandup-v5": {"include_cfrc_ext_in_observation": False, "impact_cost_weight": 1e-3},
    "InvertedPendulum-v5": {"reset_noise_scale": 0.1},
    "InvertedDoublePendulum-v5": {"healthy_reward": 3},
    "Reacher-v5": {"reward_control_weight": 0.1},
    "Pusher-v5": {"reward_near_weight": 2},
}
KEYWORDS = CLASSIC | ROBOTS
robots = [pytest.param(env_id, marks=needs_batch) for env_id in ROBOTS]
every_id = pytest.mark.parametrize("env_id", [*CLASSIC, *robots])


class Anything:
    def __contains__(self, version):
        return True


@pytest.fixture(autouse=True)
def on_any_release(tmp_path, monkeypatch, caplog):
    """So that a change in Gymnasium or MuJoCo fails here, before we call a release established."""
    monkeypatch.setattr(releases, "ESTABLISHED", dict.fromkeys(releases.ESTABLISHED, Anything()))
    monkeypatch.chdir(tmp_path)  # where MuJoCo logs
    caplog.set_level(logging.INFO, "vecexec")


def back_end(envs):
    return envs._engine.description.back_end


def assert_twin_ran(envs, caplog):
    assert back_end(envs) == "the batched twin"
    assert "single envs" not in caplog.text


def bits(value):
    """Unlike `==`, this tells 0.0 from -0.0, and sees the order of keys."""
    if isinstance(value, dict):
        return [(key, bits(each)) for key, each in value.items()]
    if isinstance(value, tuple | list) or getattr(value, "dtype", None) == np.dtype(object):
        return [bits(each) for each in value]
    array = np.asarray(value)
    return None if value is None else (array.dtype, array.shape, array.tobytes())


def assert_bits(ours, theirs):
    assert_same(ours, theirs)
    ours, theirs = ([*each[:-1], dict(sorted(each[-1].items()))] for each in (ours, theirs))
    assert bits(ours) == bits(theirs)


def actions_of(envs, steps, dtype=np.float32, seed=0):
    """Also beyond the bounds. Each is held for a while, which takes envs to their limits."""
    rng, space = np.random.default_rng(seed), envs.action_space
    while steps > 0:
        if isinstance(space, gym.spaces.Box):
            actions = (rng.uniform(-1.3, 1.3, space.shape) * space.high).astype(dtype)
        else:
            actions = rng.integers(space.nvec)
        repeats = min(steps, rng.choice([1, 1, 1, 3, 25]))
        steps -= repeats
        yield from [actions] * repeats


def assert_run_alike(ours, theirs, steps, dtype=np.float32, seed=0):
    for actions in actions_of(theirs, steps, dtype, seed):
        assert_bits(ours.step(actions), result := theirs.step(actions))
        ended = result[2] | result[3]
        if ours.autoreset_mode.value == "Disabled" and ended.any():
            assert_bits(*(envs.reset(options={"reset_mask": ended}) for envs in (ours, theirs)))


def pair(keep, env_id, size=3, mode="SameStep", workers=0, **keywords):
    ours = Executor(batched(env_id, **keywords), size, autoreset_mode=mode, workers=workers)
    theirs = gym.make_vec(env_id, size, "sync", {"autoreset_mode": mode}, **keywords)
    assert_bits(keep(ours).reset(seed=7), keep(theirs).reset(seed=7))
    return ours, theirs


def with_singles(keep, env_id, size, **settings):
    """A spec has no twin."""
    return [keep(Executor(env, size, **settings)) for env in (batched(env_id), gym.spec(env_id))]


def test_all_sixteen_ids_are_tested():
    assert KEYWORDS.keys() == {*catalog.CLASSIC, *catalog.ROBOTS} and len(KEYWORDS) == 16


@pytest.mark.parametrize(
    "env_id", [*CLASSIC, *(pytest.param(i, marks=[needs_batch, pytest.mark.slow]) for i in ROBOTS)]
)
def test_whole_episodes_equal_gymnasiums(env_id, keep, caplog):
    ours, theirs = pair(keep, env_id, 2 if env_id in ROBOTS else 8)
    assert_same(ours.observation_space, theirs.observation_space)
    assert_run_alike(ours, theirs, gym.spec(env_id).max_episode_steps + 5)
    assert_twin_ran(ours, caplog)


@every_id
@pytest.mark.parametrize("mode", ["NextStep", "Disabled"])
def test_keywords_modes_and_float64_actions(env_id, mode, keep, caplog):
    ours, theirs = pair(keep, env_id, mode=mode, max_episode_steps=30, **KEYWORDS[env_id])
    assert_run_alike(ours, theirs, 40, np.float64)
    assert_bits(ours.reset(seed=[None, 2**70, 0]), theirs.reset(seed=[None, 2**70, 0]))
    assert_run_alike(ours, theirs, 35, np.float32)
    assert_twin_ran(ours, caplog)


@pytest.mark.slow
@needs_batch
@pytest.mark.parametrize("env_id", ["Hopper-v5", "Walker2d-v5", "Ant-v5"])
def test_robots_that_have_fallen_and_touch_themselves(env_id, keep):
    ours, theirs = pair(
        keep, env_id, 8, terminate_when_unhealthy=False, reset_noise_scale=1.0, max_episode_steps=50
    )
    assert_run_alike(ours, theirs, 200)


@pytest.mark.parametrize("env_id", ["CartPole-v1", pytest.param("Ant-v5", marks=needs_batch)])
def test_every_back_end_gives_the_same(env_id, workers, keep):
    ours, theirs = pair(keep, env_id, 4, "NextStep", workers, max_episode_steps=9)
    assert_run_alike(ours, theirs, 15)
    assert_same(ours.get_attr("np_random_seed"), theirs.get_attr("np_random_seed"))
    assert_run_alike(ours, theirs, 15)


@pytest.mark.parametrize("env_id", CLASSIC)
def test_reset_options(env_id, keep, caplog):
    ours, theirs = pair(keep, env_id, max_episode_steps=5)
    for options in {"low": 0.3, "high": 0.55, "x_init": 1, "y_init": 7}, {"other": 1}, {}:
        assert_run_alike(ours, theirs, 12)
        assert_bits(ours.reset(options=options), theirs.reset(options=options))
    with pytest.raises(vecexec.EnvError, match=r"env 1 failed in reset.*could not be converted"):
        ours.reset(options=[None, {"low": "x", "x_init": "x"}, None])
    assert_twin_ran(ours, caplog)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("env_id", ["MountainCarContinuous-v0", "MountainCar-v0"])
def test_cars_that_reach_the_wall_the_edge_and_their_top_speed(env_id, dtype, keep, caplog):
    name = "power" if "Continuous" in env_id else "force"
    both = with_singles(keep, env_id, 12, set_task=tasks.set_attributes)
    strengths = [0.002, np.float64(0.002), 0.01, np.float64(0.02)]
    limits = [{}, {"max_speed": 0.03}, {"goal_position": 0.7, "goal_velocity": 0.03}]
    for envs in both:
        envs.set_tasks([{name: each, **limit} for each in strengths for limit in limits])
        seen = envs.reset(seed=0)[0]
    rng, places = np.random.default_rng(0), set()
    for _ in range(400):
        push = np.where(seen[:, 1:] < 0, -1, 1)
        actions = (push * rng.uniform(0.5, 1.5, (12, 1))).astype(dtype)
        results = [envs.step(actions if name == "power" else push[:, 0] + 1) for envs in both]
        assert_bits(*results)
        seen = results[0][0]
        places.update(seen.flat)
    assert places >= set(np.float32([-1.2, 0.6, 0.07, -0.07]))
    assert_twin_ran(both[0], caplog)


def test_squares_of_float32_are_right_where_arrays_have_another_pow(monkeypatch):
    values = np.random.default_rng(0).uniform(-2, 2, 5000).astype(np.float32)
    monkeypatch.setattr(np, "power", lambda x, y: np.nextafter(x * x, np.float32(9)))
    assert bits(classic._squaring_of_float32.__wrapped__()(values)) == bits(
        np.array([each**2 for each in values])
    )


def tasks_for(env_id, hook, rng):
    """Of Python's and NumPy's floats, which differ where they meet a float32."""
    env = gym.make(env_id).unwrapped
    if hook is tasks.scale_mujoco:
        masses = rng.uniform(0.5, 2, env.model.nbody)
        return [
            {"body_mass": masses, "opt.gravity": 0.7 if env.model.opt.gravity.any() else 1},
            {},
            {"geom_friction": rng.uniform()},
        ]
    if env_id in ROBOTS:
        weight = {"_forward_reward_weight": -1} if hasattr(env, "_forward_reward_weight") else {}
        masses = env.model.body_mass * rng.uniform(0.5, 2)
        return [{"model.body_mass": masses}, weight, {"model.opt.gravity": [0.5, 0, -5]}]
    twin = getattr(classic, catalog.stock_twin(env.spec).partition(":")[2])
    every = {name: getattr(env, name) * rng.uniform(0.5, 2) for name in twin.attributes}
    first = twin.attributes[0]
    return [every, {}, {first: np.float64(every[first])}, {"m": np.float64(1.1)}][
        : 4 if hasattr(env, "m") else 3
    ]


@every_id
@pytest.mark.parametrize("hook", [tasks.set_attributes, tasks.scale_mujoco])
def test_each_row_has_its_own_physics_which_single_envs_take_over(env_id, hook, keep, caplog):
    if hook is tasks.scale_mujoco and env_id in CLASSIC:
        assert "does not know" in back_end(keep(Executor(batched(env_id), set_task=hook)))
        return
    rng = np.random.default_rng(0)
    given = tasks_for(env_id, hook, rng)
    ours, theirs = with_singles(keep, env_id, len(given), set_task=hook, max_path_length=25)
    for envs in ours, theirs:
        envs.set_tasks(given)
    assert_bits(ours.reset(seed=1), theirs.reset(seed=1))
    for turn in range(3):
        assert_run_alike(ours, theirs, 11, seed=turn)
        given = given[1:] + given[:1]
        for envs in ours, theirs:  # in mid-episode
            envs.set_tasks(given, np.arange(len(given)) != turn)
    assert_twin_ran(ours, caplog)
    assert len(ours.envs) == len(given)
    assert_run_alike(ours, theirs, 30)


@every_id
def test_a_sampler_records_and_sets_states(env_id, keep, caplog):
    kind = "mujoco" if env_id in ROBOTS else "classic"
    hooks = {
        f"{a}_state": getattr(states, f"{b}_{kind}") for a, b in [("get",) * 2, ("init", "set")]
    }
    settings = {"min_rollouts": 4, "num_envs": 3, "max_path_length": 12, "seed": 0, **hooks}
    both = [
        keep(vecexec.ParallelRolloutSampler(env, vecexec.random_policy, 0, **settings))
        for env in (batched(env_id), gym.spec(env_id))
    ]
    paths = [sampler.sample() for sampler in both]
    assert_same(*paths)
    starts = list(paths[0].states[2::9])
    assert_same(*(sampler.sample(init_states=starts) for sampler in both))
    with pytest.raises(vecexec.EnvError, match="the state must have shape"):
        both[0].sample(init_states=[np.zeros(99)])
    assert both[0]._runner.description.back_end == "the batched twin"
    assert "single envs" not in caplog.text


@pytest.mark.parametrize("env_id", ["CartPole-v1", pytest.param("Hopper-v5", marks=needs_batch)])
def test_a_policy_sees_the_batches_that_single_envs_give(env_id, keep):
    """One that draws from a generator of its own would get other data from any other order."""

    def collect(env):
        rng, seen = np.random.default_rng(0), []

        def policy(obs, ctx):
            seen.append(obs.copy())
            return rng.integers(2, size=(len(obs), *ctx.action_space.shape)).astype(
                ctx.action_space.dtype
            )

        settings = {
            "num_envs": 5,
            "max_path_length": 30,
            "seed": 0,
            "set_task": tasks.set_attributes,
        }
        name = "gravity" if env_id in CLASSIC else "_forward_reward_weight"
        given = [{name: 5.0}, {name: 9.0}]
        paths = keep(vecexec.Sampler(env, policy, **settings)).sample(6, tasks=given)
        rollout = keep(vecexec.Collector(env, policy, tasks=given, **settings)).collect(40)
        return paths, rollout.rewards, rollout.env_infos, seen

    assert_same(collect(env_id), collect(gym.spec(env_id)))


def attributes(env):
    """All numbers that a user can read of a single env."""
    found = {k: v for k, v in vars(env.unwrapped).items() if isinstance(v, np.ndarray | float)}
    found.pop("last_u", None)  # only for rendering
    if hasattr(env.unwrapped, "data"):
        names = "qpos", "ctrl", "qacc", "xpos", "geom_xpos", "cvel", "qacc_warmstart", "time"
        found |= {name: np.array(getattr(env.unwrapped.data, name)) for name in names}
    if hasattr(env.unwrapped, "state"):
        found["state"] = np.array(env.unwrapped.state)
    return found, env.np_random.bit_generator.state, env.np_random_seed


@pytest.mark.parametrize("steps", [0, 13])
@every_id
def test_single_envs_take_over_in_mid_episode(env_id, steps, keep, caplog):
    ours, theirs = pair(keep, env_id, max_episode_steps=10)
    assert_run_alike(ours, theirs, steps)
    for name in "spec", "render_mode", "metadata", "action_space":
        # Before Gymnasium 1.4, SyncVectorEnv writes its own metadata into the first env's.
        assert ours.get_attr(name) == theirs.get_attr(name)[-1:] * 3
    assert_twin_ran(ours, caplog)
    assert_same(list(map(attributes, ours.envs)), list(map(attributes, theirs.envs)))
    assert "Envs 0 to 2 go on as single envs, which are slower, as envs was" in caplog.text
    assert_run_alike(ours, theirs, 15)


@pytest.mark.parametrize(
    "env_id", [*catalog.BENCHMARK, "vecexec/PointNavigation-v0", "vecexec/RandomPendulum-v0"]
)
def test_our_own_ids_have_twins_in_an_executor(env_id, keep, caplog):
    if "robots" in gym.spec(env_id).entry_point:
        pytest.importorskip("mujoco.batch")
    ours, theirs = (keep(Executor(env, 10, 1, 9)) for env in (env_id, gym.spec(env_id)))
    for envs in ours, theirs:
        envs.set_tasks(gym.make(env_id).unwrapped.sample_tasks(10, seed=0))
    assert len(ours.sample_tasks(2)) == 2
    assert_bits(ours.reset(seed=0), theirs.reset(seed=0))
    assert_run_alike(ours, theirs, 13)
    assert_twin_ran(ours, caplog)
    assert_same(ours.call("get_task"), theirs.call("get_task"))
    assert_run_alike(ours, theirs, 13)


def test_a_longer_time_limit_counts_once_it_is_set(keep):
    ours, theirs = pair(keep, "Pendulum-v1", max_episode_steps=5)
    assert_run_alike(ours, theirs, 7)
    for envs in ours, theirs:
        envs.set_attr("_max_episode_steps", 8)
    assert_run_alike(ours, theirs, 20)


@pytest.mark.parametrize(
    ("env_id", "task"),
    [
        ("CartPole-v1", {"kinematics_integrator": "other"}),
        ("CartPole-v1", {"gravity": np.float32(3.3)}),
        ("Pendulum-v1", {"max_torque": np.float64(1.1)}),
        ("Acrobot-v1", {"torque_noise_max": 0.5}),
        pytest.param("Hopper-v5", {"model.opt.timestep": 0.001}, marks=needs_batch),
        pytest.param("Ant-v5", {"model.opt.iterations": 1}, marks=needs_batch),
        pytest.param("Ant-v5", {"_ctrl_cost_weight": 0.3}, marks=needs_batch),
    ],
)
def test_single_envs_take_a_task_that_the_twin_cannot(env_id, task, keep, caplog):
    ours, theirs = with_singles(keep, env_id, 2, set_task=tasks.set_attributes)
    assert_bits(ours.reset(seed=0), theirs.reset(seed=0))
    assert_run_alike(ours, theirs, 3)
    for envs in ours, theirs:
        envs.set_tasks([{}, task])
    assert_run_alike(ours, theirs, 20)
    assert "go on as single envs" in caplog.text


def test_bad_input_gets_the_errors_of_single_envs(keep):
    messages = []
    for call in (
        lambda envs: envs.step(np.array([0, 2])),
        lambda envs: envs.step(np.array([0, -1])),
        lambda envs: envs.step(np.array([0.0, 1.0])),
        lambda envs: envs.set_tasks([{}, {"gravty": 1.0}]),
        lambda envs: envs.set_tasks([{}, 3]),
    ):
        for envs in with_singles(keep, "CartPole-v1", 2, set_task=tasks.set_attributes):
            envs.reset(seed=0)
            with pytest.raises(vecexec.EnvError) as caught:
                call(envs)
            messages.append((caught.value.env_index, caught.value.original_message))
    assert messages[::2] == messages[1::2]


@pytest.mark.parametrize(("env_id", "dtype"), [("Pendulum-v1", int), ("MountainCar-v0", np.uint8)])
def test_single_envs_take_actions_of_other_dtypes(env_id, dtype, keep):
    ours, theirs = pair(keep, env_id)
    actions = np.ones(ours.action_space.shape, dtype) * (dtype is int)
    with np.errstate(over="ignore"):
        assert_bits(ours.step(actions.astype(dtype)), theirs.step(actions.astype(dtype)))


@needs_batch
def test_a_diverging_robot_goes_on_as_a_single_env_does(keep, caplog):
    ours, theirs = pair(keep, "Ant-v5", reset_noise_scale=1e9, terminate_when_unhealthy=False)
    assert_run_alike(ours, theirs, 5)
    actions = np.full((3, 8), 1e30)
    assert_bits(ours.step(actions), theirs.step(actions))
    assert_twin_ran(ours, caplog)


def halved(env, action, original=hopper_v5.HopperEnv.step):
    return original(env, action / 2)


PATCHES = [
    ("CartPole-v1", CartPoleEnv, "step", lambda env, a, step=CartPoleEnv.step: step(env, 1 - a)),
    ("Acrobot-v1", AcrobotEnv, "AVAIL_TORQUE", np.array([-2.0, 0, 2])),
    ("Acrobot-v1", acrobot, "wrap", lambda x, low, high: 0.0),
    ("Acrobot-v1", gym.wrappers.TimeLimit, "step", lambda env, action: env.env.step(action)),
    ("Hopper-v5", hopper_v5.HopperEnv, "is_healthy", False),
    ("Hopper-v5", hopper_v5.HopperEnv, "step", functools.partialmethod(halved)),
    ("Hopper-v5", hopper_v5.HopperEnv, "reset_model", half_cheetah_v5.HalfCheetahEnv.reset_model),
    ("Hopper-v5", hopper_v5.HopperEnv, "do_simulation", lambda env, action, steps: None),
    ("Hopper-v5", MujocoEnv, "do_simulation", lambda env, action, steps: None),
]


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize(("env_id", "owner", "name", "value"), PATCHES)
def test_a_patched_class_is_obeyed(env_id, owner, name, value, when, keep, monkeypatch):
    if when == "before":
        monkeypatch.setattr(owner, name, value, raising=False)
    ours, theirs = pair(keep, env_id, max_episode_steps=4)
    assert_run_alike(ours, theirs, 5)
    monkeypatch.setattr(owner, name, value, raising=False)
    assert_run_alike(ours, theirs, 9)


@needs_batch
def test_a_users_model_keeps_its_contacts_and_may_be_deleted(tmp_path, keep, caplog):
    stock = pathlib.Path(gym.make("Hopper-v5").unwrapped.fullpath).read_text()
    file = tmp_path / "slippery.xml"
    file.write_text(stock.replace('name="floor"', 'name="floor" priority="1" friction="0.1"'))
    ours, theirs = pair(keep, "Hopper-v5", xml_file=str(file))
    file.unlink()
    assert_run_alike(ours, theirs, 20)
    assert_twin_ran(ours, caplog)
    assert ours.get_attr("dt") == theirs.get_attr("dt")
    assert_run_alike(ours, theirs, 5)


def test_a_range_may_be_open_at_one_end(keep):
    assert_run_alike(*pair(keep, "Ant-v5", contact_force_range=(None, 1.0)), 3)


def test_a_new_worker_tells_attributes_from_tasks(keep):
    envs = keep(Executor("vecexec/PointNavigation-v0", 4, workers=1, restarts=1, seed=0))
    envs.set_tasks([np.array([0.3, 0.4])] * 4)
    envs.set_attr("wind", np.array([9.0, 9.0]))
    envs.reset()
    kill(envs.worker_pids[0])
    rewards = [envs.step(np.zeros((4, 2)))[1] for _ in range(2)]
    assert rewards[1].tolist() == [-0.5] * 4


@pytest.mark.parametrize("task", [[], "", None])
def test_a_task_that_is_no_dict_is_refused_at_once(task, keep):
    envs = keep(Executor("Hopper-v5", 2, set_task=tasks.scale_mujoco))
    with pytest.raises(vecexec.EnvError, match="must be a dict"):
        envs.set_tasks([task] * 2)


def test_any_entry_point_may_be_registered(keep, monkeypatch):
    @dataclasses.dataclass
    class Unhashable:
        def __call__(self):
            return CartPoleEnv()

    for entry_point, expected in (Unhashable(), "has no twin"), (CartPoleEnv, "the batched twin"):
        monkeypatch.setitem(
            gym.registry, "Mine-v0", gym.envs.registration.EnvSpec("Mine-v0", entry_point)
        )
        assert expected in back_end(keep(Executor("Mine-v0", 8)))


@pytest.mark.parametrize(
    ("owner", "name", "value", "expected"),
    [
        (acrobot, "wrap", lambda x, low, high: 0.0, "acrobot has been patched"),
        (gym.wrappers.TimeLimit, "step", lambda env, a: env.env.step(a), "TimeLimit has been"),
        (AcrobotEnv, "book_or_nips", "nips", "book_or_nips is not 'book'"),
        (AcrobotEnv, "LINK_MASS_1", 2.0, "the batched twin"),
    ],
)
def test_other_patches(owner, name, value, expected, keep, monkeypatch):
    monkeypatch.setattr(owner, name, value)
    ours, theirs = pair(keep, "Acrobot-v1", max_episode_steps=4)
    assert expected in back_end(ours)
    assert_run_alike(ours, theirs, 9)


def test_copying_an_env_is_no_patch(keep, caplog):
    ours, theirs = pair(keep, "MountainCar-v0")
    copy.deepcopy(theirs.envs[0])
    assert_run_alike(ours, theirs, 3)
    assert_twin_ran(ours, caplog)


def test_why_single_envs_run(keep, monkeypatch):
    def reason(env, size=16, **settings):
        return back_end(keep(Executor(env, num_envs=size, **settings)))

    assert reason("CartPole-v1") == "the batched twin"
    assert "faster only from" in reason("CartPole-v1", 1)
    assert "only an id can have a twin" in reason(lambda: gym.make("CartPole-v1"))
    assert "has no twin" in reason("FrozenLake-v1")
    assert "this set_task hook" in reason("CartPole-v1", set_task=lambda env, task: None)
    assert "render_mode" in reason(batched("CartPole-v1", render_mode="rgb_array"))
    again = gym.envs.registration.EnvSpec("Pendulum-v1", "zoo:Walk")
    monkeypatch.setitem(gym.registry, "Pendulum-v1", again)
    assert "has no twin" in reason("Pendulum-v1") and "has no twin" in reason(
        batched("Pendulum-v1")
    )
    monkeypatch.setitem(releases.ESTABLISHED, "numpy", ("0.1",))
    assert f"under numpy {np.__version__}" in reason("Acrobot-v1")
    monkeypatch.setitem(releases.ESTABLISHED, "gymnasium", ("0.1",))
    assert f"under gymnasium {gym.__version__}" in reason("CartPole-v1")


def test_num_envs_must_fit_the_blocks():
    with Executor("CartPole-v1", num_envs=6, envs_per_task=2) as envs:
        assert (envs.num_envs, envs.num_tasks) == (6, 3)
    with pytest.raises(ValueError, match="num_envs must be a multiple of envs_per_task=4, got 6"):
        Executor("CartPole-v1", num_envs=6, envs_per_task=4)
    with pytest.raises(
        ValueError, match="num_envs must be num_tasks=2 times envs_per_task=1, got 6"
    ):
        Executor("CartPole-v1", 2, num_envs=6)


@needs_batch
@pytest.mark.parametrize("env_id", ["Ant-v5", "vecexec/HalfCheetahVel-v1"])
def test_a_callback_of_mujoco_is_obeyed(env_id, keep):
    ours, theirs = (keep(Executor(env, 3)) for env in (env_id, gym.spec(env_id)))
    assert_bits(ours.reset(seed=0), theirs.reset(seed=0))
    assert_run_alike(ours, theirs, 3)
    mujoco.set_mjcb_control(lambda model, data: data.ctrl.fill(0.5))
    try:
        assert_run_alike(ours, theirs, 3)
    finally:
        mujoco.set_mjcb_control(None)


@needs_batch
def test_the_clock_stops_only_while_a_batch_steps():
    env = gym.make("Hopper-v5").unwrapped

    def is_timed(call):
        env.data.timer.duration[:] = 0
        call(mujoco.mj_step, env.model, env.data)
        return env.data.timer.duration.any()

    assert not is_timed(libmujoco.unclocked)
    with pytest.raises(ZeroDivisionError):
        libmujoco.unclocked(lambda: 1 / 0)
    assert is_timed(lambda step, *args: step(*args))
    ticks = iter(range(10**6))
    mujoco.set_mjcb_time(lambda: float(next(ticks)))
    try:
        assert is_timed(libmujoco.unclocked)
    finally:
        mujoco.set_mjcb_time(None)


@needs_batch
@posix_only
def test_a_forked_child_steps_and_ends_although_it_lacks_the_batchs_threads():
    out, _ = run(
        """
        import gc, os, sys, vecexec
        ids = "Ant-v5", "vecexec/AntDir-v1"
        both = [vecexec.Executor(vecexec.envs.batched(i, threads=2), 4) for i in ids]
        for envs in both:
            envs.reset()
            envs.step(envs.action_space.sample())
        if not os.fork():
            both[0].step(both[0].action_space.sample())
            del both, envs
            gc.collect()
            sys.exit(3)
        print(os.waitstatus_to_exitcode(os.wait()[1]))
        """
    )
    assert out.strip() == "3"
