import dataclasses
import functools
import logging

import gymnasium
import numpy as np
import pytest
from helpers import assert_same

from vecexec import Collector, EnvError, Executor, Sampler, random_policy
from vecexec.tasks import set_attributes

jax = pytest.importorskip("jax")
xminigrid = pytest.importorskip("xminigrid")
gymnax = pytest.importorskip("gymnax")

import jax.numpy as jnp  # noqa: E402
from xminigrid import wrappers  # noqa: E402
from xminigrid.core.constants import TILES_REGISTRY, Colors, Tiles  # noqa: E402
from xminigrid.core.goals import AgentHoldGoal, AgentNearGoal  # noqa: E402
from xminigrid.core.rules import AgentNearRule, EmptyRule  # noqa: E402
from xminigrid.types import RuleSet  # noqa: E402

from vecexec.adapters import gymnax as gymnax_adapter  # noqa: E402
from vecexec.adapters import xminigrid as xland_adapter  # noqa: E402


def ruleset(goal, colour):
    ball, key = (TILES_REGISTRY[tile, colour] for tile in (Tiles.BALL, Tiles.KEY))
    rules = [AgentNearRule(tile=key, prod_tile=ball).encode(), EmptyRule().encode()]
    return RuleSet(goal(tile=ball).encode(), jnp.stack(rules), jnp.stack([ball, key, key]))


RULESETS = [ruleset(AgentNearGoal, Colors.RED), ruleset(AgentHoldGoal, Colors.BLUE)]
XLAND = xminigrid.make("XLand-MiniGrid-R1-9x9", max_steps=30)


close = functools.partial(np.testing.assert_allclose, rtol=1e-5, atol=1e-6)


def same_step(path, t, observation, reward):
    """XLA may round a single row's floats otherwise than a block's."""
    found = jax.tree.map(lambda a: a[t], (path["next_observations"], path["rewards"]))
    jax.tree.map(close, found, (observation, reward))


def test_xland_gives_the_paths_of_a_direct_loop_on_any_layout():
    env = wrappers.RulesAndGoalsObservationWrapper(wrappers.DirectionObservationWrapper(XLAND[0]))
    params = XLAND[1].replace(ruleset=RULESETS[0])

    def sample(**layout):
        batched = xland_adapter.batched(env, params)
        with Sampler(batched, random_policy, max_path_length=None, seed=0, **layout) as sampler:
            return sampler.sample(30, tasks=RULESETS)

    paths = sample(num_envs=40)
    assert_same(sample(num_envs=3, workers=1, policy_in="workers").padded(), paths.padded())
    assert paths.terminated.any() and paths.truncated.any()
    reset, step = jax.jit(env.reset), jax.jit(env.step)
    for path, seed in zip(paths, paths.seeds.tolist()):
        its = params.replace(ruleset=RULESETS[path["task_id"]])
        timestep = reset(its, jax.random.key(seed))
        assert_same(path["observations"]["img"][0], np.asarray(timestep.observation["img"]))
        for t, action in enumerate(path["actions"].tolist()):
            assert not timestep.last()
            timestep = step(its, timestep, action)
            same_step(path, t, timestep.observation, timestep.reward)
        assert timestep.last() and path["terminated"] == (timestep.discount == 0)
        assert path["truncated"] != path["terminated"]


@pytest.mark.parametrize(
    ("name", "tasks"),
    [
        ("CartPole-v1", [{"force_mag": 3}, {"gravity": 3, "max_steps_in_episode": 9}]),
        ("DeepSea-bsuite", [{"deterministic": False}, {"max_steps_in_episode": 3}]),
        ("Pendulum-v1", [{"m": 0.5, "max_steps_in_episode": 9}]),
        ("GaussianBandit-misc", [{"max_steps_in_episode": 9}]),
        ("MetaMaze-misc", [{"max_steps_in_episode": 9}]),
    ],
)
def test_gymnax_gives_the_paths_of_a_direct_loop(name, tasks):
    env, params = gymnax.make(name)

    def sample(num_envs):
        batched = gymnax_adapter.batched(env, params)
        with Sampler(batched, random_policy, max_path_length=None, num_envs=num_envs, seed=0) as it:
            return it.sample(10, tasks=tasks)

    paths = sample(7)
    assert_same(sample(600).padded(), paths.padded())
    assert_as_in_a_direct_loop(paths, env, params, tasks)


@pytest.mark.slow
@pytest.mark.parametrize("name", gymnax.registered_envs)
def test_every_gymnax_env_gives_the_paths_of_a_direct_loop(name, monkeypatch):
    rng = np.random.default_rng(0)  # made-up digits, since the MNIST env would download real ones
    digits = rng.integers(256, size=(20, 28, 28), dtype=np.uint8), np.arange(20) % 10
    monkeypatch.setattr("gymnax.utils.load_mnist.load_mnist", lambda: (digits, digits))
    env, params = gymnax.make(name)
    tasks = [{"max_steps_in_episode": 40}]
    batched = gymnax_adapter.batched(env, params)
    with Sampler(batched, random_policy, max_path_length=None, num_envs=3, seed=0) as sampler:
        assert_as_in_a_direct_loop(sampler.sample(4, tasks=tasks), env, params, tasks)


def assert_as_in_a_direct_loop(paths, env, params, tasks):
    for path, seed in zip(paths, paths.seeds.tolist()):
        its, key = params.replace(**tasks[path["task_id"]]), jax.random.key(seed)
        observation, state = env.reset(key, its)
        close(path["observations"][0], observation)
        for t, action in enumerate(path["actions"]):
            _, state, reward, *ends, info = env.step(jax.random.fold_in(key, t), state, action, its)
            same_step(path, t, info["final_observation"], reward)
            assert any(ends) == (t == len(path["actions"]) - 1)
            for name, values in path["env_infos"].items():
                close(values[t], info[name])
        assert ends == [path["terminated"], path["truncated"]]


def test_cartpoles_masses_and_length_act_as_in_gymnasium():
    tasks = [{}, {"masscart": 5.0}, {"masspole": 2.0}, {"length": 2.0}]
    tasks.append({"masscart": 5.0, "length": 2.0, "total_mass": 3.0})
    batched = gymnax_adapter.batched(*gymnax.make("CartPole-v1"))
    with Sampler(batched, random_policy, max_path_length=6, num_envs=5, seed=0) as sampler:
        paths = sampler.sample(1, tasks=tasks)
    for path, task in zip(paths, tasks, strict=True):
        env = gymnasium.make("CartPole-v1").unwrapped
        set_attributes(env, task)
        env.state = path["observations"][0].astype(float)
        close(path["next_observations"], [env.step(action)[0] for action in path["actions"]])


@pytest.mark.parametrize(
    ("name", "field"), [("Acrobot-v1", "link_length_2"), ("Asterix-MinAtar", "shot_cool_down")]
)
def test_a_task_may_not_change_a_field_that_the_env_never_uses(name, field, keep):
    env, params = gymnax.make(name)
    envs = keep(Executor(gymnax_adapter.batched(env, params)))
    with pytest.raises(EnvError, match=f"task\\['{field}'\\] would have no effect"):
        envs.set_tasks([{field: 2, "max_steps_in_episode": 9}])
    envs.set_tasks([{**dataclasses.asdict(params), "max_steps_in_episode": 9}])


@pytest.mark.parametrize("kind", ["rbg", "unsafe_rbg"])
def test_keys_that_mix_rows_are_refused_and_cannot_be_switched_on_later(kind):
    env, params = gymnax.make("CartPole-v1")
    batched = gymnax_adapter.batched(env, params)
    with jax.default_prng_impl(kind):
        with pytest.raises(ValueError, match=f"jax_default_prng_impl must be .* got '{kind}'"):
            gymnax_adapter.batched(env, params)
        with Sampler(batched, random_policy, max_path_length=None, num_envs=3, seed=0) as sampler:
            paths = sampler.sample(3, tasks=[{}])
    assert_as_in_a_direct_loop(paths, env, params, [{}])


def test_each_function_compiles_once_however_many_rows_run(caplog, keep):
    batched = xland_adapter.batched(*XLAND)
    settings = {"num_envs": 40, "trial_length": 2, "tasks": RULESETS, "seed": 0}
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        collector = keep(Collector(batched, random_policy, **settings))
        rollouts = [collector.collect(steps) for steps in (1, 70)]
    assert len(set(rollouts[1].episodes["length"])) > 3
    for name in ("_reset_rows", "_step_rows"):
        starts = f"Compiling jit({name})", f"Compiling {name} "  # the latter before JAX 0.7
        assert sum(text.startswith(starts) for text in caplog.messages) == 1


def test_an_executor_steps_them_with_trials_and_its_seeds_go_on(keep):
    batched = gymnax_adapter.batched(*gymnax.make("CartPole-v1"))

    def trace(workers):
        tasks = [{"length": 0.2}, {"length": 0.9}]
        envs = keep(Executor(batched, 3, 1, 2, tasks=tasks, trial_length=2, workers=workers))
        return [envs.reset(seed=5)[0], *(envs.step(np.zeros(3, int))[0] for _ in range(6))]

    found = trace(0)
    assert_same(trace(2), found)
    assert len(np.unique(found[::2])) == 4 * 3 * 4


def test_rules_can_be_observed_before_a_task_says_how_many_there_are(keep):
    env = xland_adapter.batched(wrappers.RulesAndGoalsObservationWrapper(XLAND[0]), XLAND[1])
    paths = keep(Sampler(env, random_policy, max_path_length=1)).sample(1, tasks=RULESETS)
    for found, task in zip(paths.next_observations["rule_encoding"], RULESETS, strict=True):
        assert_same(found, np.asarray(task.rules))


def test_what_cannot_be_right_is_refused(keep):
    with pytest.raises(TypeError, match="leave resets to us"):
        xland_adapter.batched(wrappers.GymAutoResetWrapper(XLAND[0]), XLAND[1])
    envs = keep(Executor(xland_adapter.batched(*XLAND), 2))
    envs.set_tasks(RULESETS)
    with pytest.raises(EnvError, match="task must give params of the shapes"):
        envs.set_tasks([XLAND[1].ruleset] * 2)
    envs.reset()
    with pytest.raises(EnvError, match=r"each action must be in Discrete\(6\)"):
        envs.step([0, 6])
    envs = keep(Executor(gymnax_adapter.batched(*gymnax.make("Pendulum-v1"))))
    refused = functools.partial(pytest.raises, EnvError)
    for task, message in [
        ({"mass": 1}, "task must be a dict with some of"),
        ({"max_steps_in_episode": 2.5}, "must be int"),
        ({"max_torque": 1}, "must keep the actions"),
    ]:
        with refused(match=message):
            envs.set_tasks([task])
