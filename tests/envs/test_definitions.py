"""The benchmark's rewards, observations and ends, against Gymnasium's envs or by hand."""

import math

import gymnasium as gym
import mujoco
import numpy as np
import pytest

import vecexec
from vecexec.envs import batched, split


def make(name, task, **kwargs):
    env = gym.make(f"vecexec/{name}", **kwargs).unwrapped
    env.set_task(task)
    return env


def stock_step(stock, action):
    """Step a stock env. Return its results, and the contact forces at the last substep's start."""
    model, probe = stock.model, mujoco.MjData(stock.model)
    probe.qpos, probe.qvel, probe.ctrl = stock.data.qpos, stock.data.qvel, action
    probe.qacc_warmstart = stock.data.qacc_warmstart
    mujoco.mj_step(model, probe, stock.frame_skip - 1)
    mujoco.mj_forward(model, probe)
    mujoco.mj_rnePostConstraint(model, probe)
    return stock.step(action), probe.cfrc_ext.ravel()


def along(info, angle):
    return info["x_velocity"] * math.cos(angle) + info["y_velocity"] * math.sin(angle)


def contact(forces):
    return 5e-4 * (forces.clip(-1, 1) ** 2).sum()


# The stock id, and the reward and observation from its env, its info, the task, the sum of
# squared actions and the contact forces.
ROBOTS = {
    "HalfCheetahVel-v1": (
        "HalfCheetah-v5",
        lambda e, i, k, a, f: -abs(i["x_velocity"] - k["velocity"]) - 0.05 * a,
        lambda d, f: [d.qpos[1:], d.qvel, d.body("torso").xpos],
    ),
    "HalfCheetahDir-v1": (
        "HalfCheetah-v5",
        lambda e, i, k, a, f: k["direction"] * i["x_velocity"] - 0.05 * a,
        lambda d, f: [d.qpos[1:], d.qvel, d.body("torso").xpos],
    ),
    **dict.fromkeys(
        ["AntDir-v1", "AntFwdBack-v0"],
        (
            "Ant-v5",
            lambda e, i, k, a, f: along(i, k["direction"]) - 0.5 * a - contact(f) + 1,
            lambda d, f: [d.qpos[2:], d.qvel],
        ),
    ),
    "AntGoal-v0": (
        "Ant-v5",
        lambda e, i, k, a, f: (
            -abs(e.get_body_com("torso")[:2] - k["goal"]).sum() - 0.1 * a - contact(f)
        ),
        lambda d, f: [d.qpos, d.qvel, f.clip(-1, 1)],
    ),
    "HumanoidDir-v0": (
        "Humanoid-v5",
        lambda e, i, k, a, f: (
            1.25 * along(i, k["direction"]) - 0.1 * a - min(5e-7 * (f**2).sum(), 10) + 5
        ),
        lambda d, f: [d.qpos[2:], d.qvel, d.cinert.ravel(), d.cvel.ravel(), d.qfrc_actuator, f],
    ),
    **{
        f"{name}RandParams-v0": (
            f"{name}-v5",
            lambda e, i, k, a, f: i["x_velocity"] + 1 - 1e-3 * a,
            lambda d, f: [d.qpos[1:], d.qvel.clip(-10, 10)],
        )
        for name in ("Hopper", "Walker2d")
    },
}


@pytest.mark.parametrize("name", ROBOTS)
def test_a_robot_agrees_with_gymnasiums(name):
    stock_id, reward_of, observation_of = ROBOTS[name]
    task = split(f"vecexec/{name}")[0][1]
    ours = make(name, task)
    settings = {"xml_file": "walker2d.xml"} if "Walker" in name else {}
    stock = gym.make(stock_id, **settings).unwrapped
    if "RandParams" in name:
        stock.model.opt.timestep = 0.004
        for field, factors in task.items():
            getattr(stock.model, field)[...] *= factors
        mujoco.mj_setConst(stock.model, mujoco.MjData(stock.model))
    rng, ends, largest_force = np.random.default_rng(0), 0, 0
    for t in range(240):
        if t % 80 == 0:
            ours.reset(seed=t)
            stock.reset(seed=t)
        action = rng.uniform(-1.2, 1.2, ours.action_space.shape)
        clipped = action.clip(*stock.model.actuator_ctrlrange.T)
        observation, reward, terminated, truncated, info = ours.step(action)
        (_, _, fell, _, facts), forces = stock_step(stock, clipped)
        expected = np.concatenate(observation_of(stock.data, forces))
        np.testing.assert_allclose(observation, expected, rtol=1e-6, atol=1e-6)
        assert reward == pytest.approx(reward_of(stock, facts, task, (clipped**2).sum(), forces))
        assert reward == pytest.approx(sum(v for k, v in info.items() if k.startswith("reward_")))
        assert (terminated, truncated) == (fell and name != "AntGoal-v0", False)
        ends, largest_force = ends + fell, max(largest_force, abs(forces).max())
    assert largest_force > 1 and (ends > 0 or "Cheetah" in name)


def test_tasks_are_drawn_from_the_published_ranges():
    def drawn(name, key, **kwargs):
        tasks = gym.make(f"vecexec/{name}", **kwargs).unwrapped.sample_tasks(2000, seed=0)
        return np.array([task[key] for task in tasks])

    for values, low, high in (
        (drawn("HalfCheetahVel-v1", "velocity"), 0, 3),
        (drawn("HalfCheetahVel-v1", "velocity", max_velocity=2), 0, 2),
        (drawn("AntDir-v1", "direction"), 0, 2 * math.pi),
        (drawn("HumanoidDir-v0", "direction"), 0, 2 * math.pi),
        ((drawn("AntGoal-v0", "goal") ** 2).sum(1), 0, 9),
        (np.log(drawn("HopperRandParams-v0", "body_mass")) / math.log(1.5), -3, 3),
        (np.log(drawn("Walker2dRandParams-v0", "dof_damping")) / math.log(1.3), -3, 3),
    ):
        quantiles = np.quantile(values, np.linspace(0, 1, 5))
        np.testing.assert_allclose(quantiles, np.linspace(low, high, 5), atol=(high - low) / 25)
    assert len(np.unique(drawn("Gridworld-v0", "goal"), axis=0)) == 21
    assert drawn("Gridworld-v0", "goal").max(1).min() == 2
    assert (drawn("KeyToDoor-v0", "key") != drawn("KeyToDoor-v0", "door")).any(1).all()
    means = drawn("TabularMDP-v0", "rewards_mean")
    assert (means.mean(), means.std()) == pytest.approx((1, 1), abs=0.02)
    assert drawn("TabularMDP-v0", "transitions").var() == pytest.approx(9 / 1100, rel=0.02)


def test_keywords_give_the_variants():
    assert gym.make("vecexec/HalfCheetahVel-v1", torso_position=False).reset()[0].shape == (17,)
    assert gym.make("vecexec/AntDir-v1", contact_forces=True).reset()[0].shape == (111,)
    assert make("HopperRandParams-v0", {}).dt == 0.016
    assert make("Walker2dRandParams-v0", {}, timestep=0.002).dt == 0.008


def test_nominal_parameters_do_not_drift():
    env = make("HopperRandParams-v0", {})
    nominal = env.model.body_mass.copy(), env.model.dof_invweight0.copy()
    for task in [*env.sample_tasks(3, seed=0), {"body_mass": 2}]:
        env.set_task(task)
    assert (env.model.body_mass == 2 * nominal[0]).all()
    env.set_task({})
    np.testing.assert_equal((env.model.body_mass, env.model.dof_invweight0), nominal)


def play(env, actions, **options):
    """The first observation, and then the observations, rewards and ends."""
    first = np.asarray(env.reset(seed=0, options=options)[0]).tolist()
    steps = [env.step(action) for action in actions]
    return first, *([np.asarray(step[i]).tolist() for step in steps] for i in range(3))


def test_the_grids_by_hand():
    first, seen, rewards, ends = play(make("Gridworld-v0", {"goal": (1, 2)}), [3, 4, 1, 1, 2, 0, 3])
    assert [first, *seen] == [[0, 0]] * 3 + [[0, 1], [0, 2], [1, 2], [1, 2], [1, 1]]
    assert rewards == [-0.1] * 4 + [1, 1, -0.1] and not any(ends)

    first, seen, rewards, ends = play(make("DarkRoom-v0", {"goal": (3, 5)}), [1, 2, 0, 3, 4])
    assert ([first, *seen], rewards) == ([40, 31, 32, 32, 41, 40], [0, 1, 1, 0, 0])
    assert not any(ends)

    env = make("KeyToDoor-v0", {"key": (0, 2), "door": (0, 1)})
    _, seen, rewards, ends = play(env, [1, 2, 2, 0, 4], init_state=[0, 0])
    assert (seen, rewards, ends) == ([0, 1, 2, 2, 1], [0, 0, 1, 0, 1], [False] * 4 + [True])
    assert {env.reset(seed=seed)[0] for seed in range(1000)} == set(range(81))


def test_the_point_by_hand():
    task, actions = {"goal": [0.0, 1.0]}, [[0.0, 5.0]] * 7 + [[0.0, 0.05], [0.0, 0.1]]
    first, seen, rewards, _ = play(make("SparsePoint-v0", task), actions)
    assert first == [0, 0] and seen[-1] == pytest.approx([0, 0.85])
    assert rewards == pytest.approx([0] * 8 + [0.85])
    assert play(make("SparsePoint-v0", task, dense=True), actions)[2][0] == pytest.approx(-0.9)
    assert make("SparsePoint-v0", task).step([0, 0.1])[4]["dense_reward"] == pytest.approx(-0.9)


def sample(env, task, episodes):
    with vecexec.Sampler(env, vecexec.random_policy, max_path_length=None, seed=0) as sampler:
        return sampler.sample(episodes, tasks=[task])


def test_the_bandits_pay_their_means():
    means = np.array([0, 0.2, 0.5, 0.9, 1])
    for settings, deviations in (({}, np.sqrt(means * (1 - means))), ({"rewards": "gaussian"}, 1)):
        paths = sample(batched("vecexec/Bandit-v0", **settings), means, 50_000)
        by_arm = [paths.rewards[paths.actions == arm] for arm in range(5)]
        np.testing.assert_allclose([each.mean() for each in by_arm], means, atol=0.04)
        np.testing.assert_allclose([each.std() for each in by_arm], deviations, atol=0.04)
        assert paths.terminated.all()


def test_the_tabular_mdp_follows_its_tables():
    env = gym.make("vecexec/TabularMDP-v0", states=3, actions=2).unwrapped
    (task,) = env.sample_tasks(1, seed=0)
    paths = sample(batched("vecexec/TabularMDP-v0", states=3, actions=2), task, 10_000)
    assert (paths.observations[::10] == [1, 0, 0]).all()
    for state, action in np.ndindex(3, 2):
        chosen = (paths.observations[:, state] == 1) & (paths.actions == action)
        found = paths.next_observations[chosen].mean(0)
        np.testing.assert_allclose(found, task["transitions"][state, action], atol=0.03)
        expected = task["rewards_mean"][state, action], 1
        rewards = paths.rewards[chosen]
        assert (rewards.mean(), rewards.std()) == pytest.approx(expected, abs=0.06)


@pytest.mark.parametrize("action", [5, -1, 1.0, np.inf])
def test_a_wrong_action_is_refused_by_both_twins(action, keep):
    for env in ("vecexec/DarkRoom-v0", batched("vecexec/DarkRoom-v0")):
        envs = keep(vecexec.Executor(env, 2))
        envs.reset()
        with pytest.raises(vecexec.EnvError, match=r"action must be in Discrete\(5\)"):
            envs.step(np.array([0, action]))
