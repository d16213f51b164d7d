"""Hooks, and the samplers and functions for domain randomization."""

import gymnasium as gym
import numpy as np
import pytest
from helpers import assert_same
from zoo import Count, Walk, noisy, zeros

import vecexec
from vecexec import ParallelRolloutSampler, ParameterExplorationSampler, random_policy, states
from vecexec.tasks import scale_mujoco, set_attributes

CLASSIC = {
    "set_task": set_attributes,
    "init_state": states.set_classic,
    "get_state": states.get_classic,
}
STARTS = [[0.1, 0.0], [2.0, -1.0]]


def test_set_attributes_derives_and_leaves_nothing_behind():
    env = gym.make("CartPole-v1")
    set_attributes(env, {"masscart": 2.0, "length": 1.0})
    bare = env.unwrapped
    assert (bare.total_mass, bare.polemass_length) == (2.1, 0.1)
    set_attributes(env, {"gravity": 5.0})
    assert (bare.gravity, bare.masscart, bare.total_mass, bare.polemass_length) == (5, 1, 1.1, 0.05)
    with pytest.raises(AttributeError, match="Did you mean 'gravity'"):
        set_attributes(env, {"length": 3, "gravty": 1})
    assert bare.length == 0.5


def test_scale_mujoco_scales_from_the_original_and_keeps_the_state():
    env = gym.make("HalfCheetah-v5")
    env.reset(seed=0)
    model, qpos = env.unwrapped.model, env.unwrapped.data.qpos.copy()
    mass, inertia, step = model.body_mass.copy(), model.body_inertia.copy(), model.opt.timestep
    for _ in range(2):
        scale_mujoco(env, {"body_mass": 2, "opt.gravity": [1, 1, 0.5], "opt.timestep": 2})
    assert_same((model.body_mass, model.body_inertia), (2 * mass, inertia))
    assert (model.opt.gravity[2], model.opt.timestep) == (-9.81 / 2, 2 * step)
    assert model.body_subtreemass[0] == pytest.approx(2 * mass.sum())
    scale_mujoco(env, {})
    assert_same((model.body_mass, env.unwrapped.data.qpos), (mass, qpos))
    with pytest.raises(ValueError, match="'body_mass' must broadcast"):
        scale_mujoco(env, {"body_mass": [1, 2]})


@pytest.mark.parametrize(
    "env_id", ["CartPole-v1", "Pendulum-v1", "Acrobot-v1", "MountainCar-v0", "Hopper-v5"]
)
def test_state_hooks_restore_an_env(env_id):
    kind = "mujoco" if env_id == "Hopper-v5" else "classic"
    get, put = getattr(states, f"get_{kind}"), getattr(states, f"set_{kind}")
    first, second = gym.make(env_id), gym.make(env_id)
    first.reset(seed=0), second.reset(seed=1)
    action = first.action_space.sample()
    assert_same(first.step(action)[0], put(second, get(first)))
    np.testing.assert_allclose(first.step(action)[0], second.step(action)[0], atol=1e-7)
    with pytest.raises(TypeError, match="FrameStackObservation"):
        get(gym.wrappers.FrameStackObservation(first, 2))


def test_rollouts_cover_every_pair_until_both_totals_hold(workers, policy_in):
    def sample(**layout):
        settings = {"min_rollouts": 7, "min_steps": 100, "max_path_length": 5, "seed": 0, **CLASSIC}
        with ParallelRolloutSampler("Pendulum-v1", random_policy, **settings, **layout) as sampler:
            return sampler.sample(STARTS, [{"m": m} for m in (1, 2, 3)]), sampler.sample()

    paths, nominal = sample(num_workers=workers, policy_in=policy_in, num_envs=4)
    assert_same((paths, nominal), sample(num_workers=0))
    assert sorted(zip(paths.task_ids, paths.init_state_ids)) == sorted([*np.ndindex(3, 2)] * 4)
    assert [p["states"][0].tolist() for p in paths] == [STARTS[i] for i in paths.init_state_ids]
    assert len(nominal) == 20


def test_bernoulli_reset_reinit_and_eval():
    def policy(obs, ctx):
        return np.full(len(obs), 1 + ctx.eval)

    sampler = ParallelRolloutSampler(
        Count, zeros, 0, min_rollouts=2000, bernoulli_reset=0.25, seed=0
    )
    paths = sampler.sample()
    assert paths.truncated.all() and paths.lengths.mean() == pytest.approx(4, abs=0.25)
    sampler.min_rollouts = 2
    sampler.reinit(policy=policy)
    assert set(sampler.sample(eval=True).actions) == {2}
    sampler.reinit(Walk, noisy)
    assert sampler.sample().actions.shape[1] == 2 and sampler.calls == 3


def test_an_initial_state_can_be_a_reset_option():
    class Starter(Count):
        def reset(self, *, seed=None, options=None):
            self.t = options["init_state"]
            return self.observe(), {}

    paths = vecexec.eval_nominal_domain(
        0, Starter, zeros, [3, 5], init_state="options", max_path_length=1
    )
    assert paths.observations[:, 0].tolist() == [3, 5]


def test_parameter_vectors_face_the_same_domains_states_and_noise(workers, policy_in):
    def sample(workers, **layout):
        with ParameterExplorationSampler(
            "Pendulum-v1",
            lambda obs, ctx: ctx.params * obs[:, 2:] + ctx.normal(1),
            2,
            3,
            workers,
            0,
            randomizer=lambda rng: {"m": rng.uniform(0.5, 2)},
            max_path_length=5,
            **CLASSIC,
            **layout,
        ) as sampler:
            assert sampler.num_rollouts_per_param == 6
            return sampler.sample([0.0, -1.0, 0.0]), sampler.sample([0.0], STARTS)

    first, second = sample(workers, policy_in=policy_in, num_envs=5)
    assert_same(first[1].rollouts, sample(0)[0][1].rollouts)
    assert_same(first[0].rollouts, first[2].rollouts)
    assert first.mean_returns[0] != first.mean_returns[1] == first[1].rollouts.returns().mean()
    assert first[1].params == -1 and len(set(first[1].rollouts.seeds)) == 6
    assert first.domains != second.domains
    assert [p["states"][0].tolist() for p in second[0].rollouts] == STARTS * 3


def test_an_evolution_strategy_balances_cartpole():
    def linear(obs, ctx):
        return (obs @ ctx.params > 0).astype(int)

    sampler = ParameterExplorationSampler("CartPole-v1", linear, 2, 1, 0, 0)
    rng, mean = np.random.default_rng(0), np.zeros(4)
    for _ in range(8):
        population = mean + rng.normal(size=(24, 4))
        mean = population[np.argsort(sampler.sample(population).mean_returns)[-4:]].mean(0)
    assert (
        vecexec.Sampler("CartPole-v1", linear, max_path_length=500, seed=1)
        .sample(10, params=mean)
        .returns()
        .mean()
        > 475
    )


def test_the_eval_functions(workers):
    def still(obs, ctx):
        assert ctx.eval
        return np.zeros((len(obs), 1))

    settings = {**CLASSIC, "max_path_length": 2, "seed": 0}
    hookless = {key: value for key, value in settings.items() if key != "init_state"}
    domains = [{"g": 0.0}, {"g": 10.0}]
    paths = vecexec.eval_domain_params(
        workers,
        "Pendulum-v1",
        still,
        domains,
        [1.0, 0.0],
        init_state_hook=states.set_classic,
        **hookless,
    )
    assert [p["states"][1, 1] for p in paths] == [0, pytest.approx(0.75 * np.sin(1))]
    paths = vecexec.eval_nominal_domain(workers, "Pendulum-v1", still, STARTS, **settings)
    assert [p["states"][0].tolist() for p in paths] == STARTS
    paths = vecexec.eval_randomized_domain(
        workers,
        "Pendulum-v1",
        lambda rng: {"g": rng.uniform()},
        still,
        [[1.0, 0.0]] * 3,
        **settings,
    )
    assert len({p["states"][1, 1] for p in paths}) == 3


def test_segment_replay_finds_the_true_mass_with_zero_error(workers, policy_in):
    with vecexec.Sampler(
        "Pendulum-v1",
        random_policy,
        max_path_length=30,
        set_task=set_attributes,
        get_state=states.get_classic,
    ) as sampler:
        real = sampler.sample(2, tasks=[{"m": 1.3}])
    segments = [
        [{k: p[k][a:b] for k in ("states", "actions")} for a, b in [(0, 7), (7, 30)]] for p in real
    ]
    masses = [0.7, 1.0, 1.3, 1.6, 1.9]
    replays = vecexec.eval_domain_params_with_segmentwise_reset(
        workers, "Pendulum-v1", None, segments, [[{"m": m} for m in masses]] * 2, False, True,
        policy_in=policy_in, **CLASSIC,
    )  # fmt: skip
    for recorded, replayed in zip(
        [*segments[0], *segments[1]], [*replays[0], *replays[1]], strict=True
    ):
        errors = [np.abs(replayed[d]["states"] - recorded["states"]).max() for d in range(5)]
        assert errors[2] == 0 and sorted(errors)[1] > 1e-4


@pytest.mark.parametrize(("stop", "lengths"), [(True, [2, 4]), (False, [4, 4])])
def test_segment_replay_may_go_past_done(stop, lengths):
    segment = {"states": [0], "actions": np.zeros(4, int)}
    ((replayed,),) = vecexec.eval_domain_params_with_segmentwise_reset(
        0, Count, zeros, [[segment]], [[2, 9]], stop, False, init_state="options"
    )
    assert replayed.lengths.tolist() == lengths


def test_bad_input_is_refused_before_any_episode():
    replay = vecexec.eval_domain_params_with_segmentwise_reset
    explorer = ParameterExplorationSampler(Count, zeros, 3, 1, 0, 0, init_state="options")
    for message, call in [
        ("min_rollouts or min_steps", lambda: ParallelRolloutSampler(Count, zeros, 0)),
        ("init_state=", lambda: ParallelRolloutSampler(Count, zeros, 0, min_steps=1).sample([0])),
        ("init_state=", lambda: vecexec.eval_nominal_domain(0, Count, zeros, [0])),
        ("init_state_hook", lambda: vecexec.eval_domain_params(0, Count, zeros, [1], [0])),
        ("init_states must have 3", lambda: explorer.sample([0], [0])),
        (
            "must have 1 entries, one per rollout",
            lambda: replay(0, Count, zeros, [[{}]], [[1], [2]], True, True),
        ),
        ("get_state", lambda: replay(0, Count, zeros, [[{"actions": [0]}]], [[1]], True, True)),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
