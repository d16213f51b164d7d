"""A policy's recurrent state: it stays where it is, and survives what goes wrong."""

import gc
import os
import tracemalloc
import weakref

import gymnasium as gym
import numpy as np
import pytest
from helpers import assert_same, run
from zoo import Script, Walk, kill, noisy, zeros

import vecexec
from vecexec import Act, Collector, Sampler


class Cache:
    """Counts its trial's steps, in place."""

    def __init__(self, library=np, width=3):
        self.library, self.width, self.seen = library, width, set()
        self.zeros = library.zeros((64, width))

    def __reduce__(self):
        return Cache, ()

    def initial_state(self, n):
        return self.zeros[:n], self.zeros[:n]

    def __call__(self, obs, ctx):
        first, second = ctx.state
        self.seen.add(np.asarray(first).ctypes.data)
        first += 1
        second += 2
        return Act(ctx.normal(2), {"count": first[:, 0] + second[:, 0]}, (first, second))


def steps_in_trial(rollouts):
    starts = np.concatenate([rollout.trial_starts for rollout in rollouts])
    times = np.arange(len(starts))[:, None]
    return times - np.maximum.accumulate(times * starts) + 1


def collector(policy, **settings):
    settings = {"num_envs": 6, "max_path_length": 5, "trial_length": 2, "seed": 0, **settings}
    return Collector(Walk, policy, tasks=[0.1, 0.2, 0.3], **settings)


@pytest.mark.parametrize(("schedule", "places"), [("lockstep", 1), ("alternate", 2)])
@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_a_collector_never_moves_a_state_that_is_edited_in_place(library, schedule, places):
    policy = Cache(pytest.importorskip(library))
    with collector(policy, schedule=schedule) as it:
        rollouts = [it.collect(steps) for steps in (1, 9, 2, 17)]
    counts = np.concatenate([rollout.agent_infos["count"] for rollout in rollouts])
    assert (counts == 3 * steps_in_trial(rollouts)).all()
    assert len(policy.seen) == places and not policy.zeros.any()
    for rollout in rollouts:
        assert type(rollout.initial_state[0]) is type(policy.zeros)
        assert (
            3 * np.asarray(rollout.initial_state[0][:, 0]) + 3 == rollout.agent_infos["count"][0]
        ).all()


def test_a_sampler_moves_no_state_while_its_rows_stay():
    policy = Cache()
    with Sampler(lambda: Walk(), policy, max_path_length=1, num_envs=4) as sampler:
        paths = sampler.sample(trials=6, trial_length=3, tasks=[0.1, 0.2])
    assert paths.agent_infos["count"].tolist() == [3, 6, 9] * 12 and len(policy.seen) == 1


@pytest.mark.parametrize("schedule", ["lockstep", "alternate", "first_ready"])
def test_a_policy_may_return_its_own_buffer_twice_as_its_state(schedule):
    buffer = np.zeros(6)

    def policy(obs, ctx):
        first, second = ctx.state
        extras = {"sum": first + second}
        buffer[: len(obs)] = first + 1
        return Act(ctx.normal(2), extras, (buffer[: len(obs)],) * 2)

    policy.initial_state = lambda n: (np.zeros(n), np.full(n, 50.0))
    with collector(policy, schedule=schedule) as it:
        rollout = it.collect(30)
    before = steps_in_trial([rollout]) - 1
    assert_same(rollout.agent_infos["sum"], np.where(before, 2.0 * before, 50))


def test_a_call_makes_one_copy_of_a_large_state():
    policy = Cache(width=1 << 15)
    policy.initial_state = lambda n: (np.zeros((n, 1 << 15)), np.zeros((n, 1)))
    tracemalloc.start()
    with collector(policy, num_envs=32, max_path_length=50) as it:
        for _ in range(6):
            it.collect(10)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2.5 * 32 * 8 * (1 << 15)


def test_large_arrays_are_used_again_only_once_nobody_refers_to_them():
    space = gym.spaces.Box(0, 255, (1 << 19,), np.uint8)
    env = lambda: Script(lambda t, k: {"obs": np.full(space.shape, t, np.uint8)}, space)  # noqa: E731
    with Collector(env, zeros, num_envs=2) as it:
        view = it.collect(5).observations[:, 0, 0]
        places = {it.collect(5).observations.ctypes.data for _ in range(3)}
    assert view.tolist() == [0, 1, 2, 3, 4] and len(places) == 1


@pytest.mark.parametrize("mode", ["enable_grad", "inference_mode"])
def test_torch_keeps_no_graph_of_earlier_calls_and_may_be_in_inference_mode(mode):
    torch = pytest.importorskip("torch")
    cell, inputs = torch.nn.GRUCell(2, 4), []

    def policy(obs, ctx):
        obs = obs.astype(np.float32)
        inputs.append(weakref.ref(obs))
        with getattr(torch, mode)():
            state = cell(torch.from_numpy(obs), ctx.state)
        return Act(ctx.normal(2), {"fresh": (ctx.state == 0).all(1)}, state)

    policy.initial_state = lambda n: torch.zeros(n, 4)
    with collector(policy) as it:
        for _ in range(3):
            rollout = it.collect(20)
            assert_same(rollout.agent_infos["fresh"], rollout.trial_starts)
        gc.collect()
        assert not any(ref() is not None for ref in inputs)
        assert not rollout.initial_state.requires_grad


def test_a_jitted_policys_state_stays_a_jax_array_and_may_be_donated():
    pytest.importorskip("jax")
    code = """
        import jax, jax.numpy as jnp, numpy as np, vecexec, zoo

        forward = jax.jit(lambda state: state + 1, donate_argnums=0)

        def policy(obs, ctx):
            assert isinstance(ctx.state, jax.Array)
            extras = {"count": np.array(ctx.state)[:, 0]}
            return vecexec.Act(ctx.normal(2), extras, forward(ctx.state))

        policy.initial_state = lambda n: jnp.zeros((n, 3))
        with vecexec.Collector(zoo.Walk, policy, num_envs=5, seed=0) as collector:
            for _ in range(3):
                rollout = collector.collect(9)
                counts = rollout.agent_infos["count"]
                assert isinstance(rollout.initial_state, jax.Array)
                assert (rollout.initial_state[:, 0] == counts[0]).all()
                assert ((counts == 0) == rollout.trial_starts).all()
        settings = {"max_path_length": 9, "num_envs": 3, "fixed_batch": True}
        for path in vecexec.Sampler(zoo.Walk, policy, **settings).sample(7):
            assert path["agent_infos"]["count"].tolist() == list(range(len(path["rewards"])))
    """
    run(code)


def test_a_trial_that_is_lost_within_a_call_is_truncated_at_its_last_step(keep):
    def policy(obs, ctx):
        if ctx.params and obs[0, 0] == 3:
            kill(ctx.params.pop())
        return zeros(obs, ctx)

    def env():
        return Script(lambda t, k: {"obs": [t, 0], "reward": os.getpid(), "info": {"t": t}})

    it = keep(Collector(env, policy, num_envs=2, max_path_length=5, workers=2, restarts=1))
    rollout = it.collect(8, params=it.worker_pids[:1])
    assert rollout.env_infos["t"].T.tolist() == [[1, 2, 3, 1, 2, 3, 4, 5], [1, 2, 3, 4, 5, 1, 2, 3]]
    assert rollout.next_observations[:, 0, 0].tolist() == [1, 2, 3, 1, 2, 3, 4, 5]
    assert np.flatnonzero(rollout.truncated[:, 0] & rollout.trial_ends[:, 0]).tolist() == [2, 7]
    assert rollout.episodes["length"].tolist() == [3, 5, 5]


def test_a_td_error_does_not_depend_on_where_the_rollout_is_cut():
    def critic(obs):
        return obs @ [3.0, -2.0]

    with collector(noisy) as whole, collector(noisy) as cut:
        rollout, parts = whole.collect(24), [cut.collect(1) for _ in range(24)]
    expected = rollout.advantages(critic(rollout.observations), critic, 0.9, 0)
    refused = 0
    for part, errors in zip(parts, expected):
        values, last = critic(part.observations), critic(part.last_observations)
        following = critic(part.next_observations)
        for found in (
            part.advantages(values, critic, 0.9, 0),
            part.advantages(values, last, 0.9, 0),
            part.advantages(values, following, 0.9, 0, last_values=last),
        ):
            np.testing.assert_allclose(found[0], errors)
        try:
            np.testing.assert_allclose(part.advantages(values, following, 0.9, 0)[0], errors)
        except ValueError as error:
            refused += "last_values must be given" in str(error)
    assert 0 < refused < 24


def test_next_observations_are_never_half_edited():
    paths = Sampler(Walk, noisy, max_path_length=5, seed=0).sample(30)
    raw = paths[:].next_observations
    with collector(noisy) as it:
        rollout = it.collect(10)
    rollout.observations += 100
    paths.observations += 100
    for data in (rollout, paths, paths[3:], vecexec.Paths.concatenate([paths])):
        with pytest.raises(ValueError, match="made on first use"):
            _ = data.next_observations
    assert "next_observations" not in {**paths[0], **paths.padded()}
    paths.final_observations += 100
    assert_same(paths.next_observations, raw + 100)


def test_to_torch_makes_next_observations_when_they_are_read():
    torch = pytest.importorskip("torch")
    with collector(noisy) as it:
        for data in (it.collect(3), Sampler(Walk, noisy, max_path_length=2).sample(2)):
            batch = data.to_torch()
            assert "next_observations" in batch and "next_observations" not in vars(data)
            for read in (dict, lambda b: {**b}, lambda b: dict(b.items()), lambda b: b.copy()):
                assert torch.is_tensor(read(data.to_torch())["next_observations"])
            assert batch.get("next_observations") is batch.pop("next_observations")
