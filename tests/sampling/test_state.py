"""A policy's recurrent state: it stays where it is, and survives what goes wrong."""

import gc
import os
import threading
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


class Chat:
    """Appends a message at each step, in place. `wrap` and `find` say where the chats stand."""

    def __init__(self, wrap=list, find=lambda state: state, start=lambda n: [[] for _ in range(n)]):
        self.wrap, self.find, self.start = wrap, find, start

    def initial_state(self, n):
        return self.wrap(self.start(n))

    def __call__(self, obs, ctx):
        chats = self.find(ctx.state)
        for chat, env, seen in zip(chats, ctx.env, obs, strict=True):
            chat.append({"role": "user", "env": int(env), "seen": seen})
        extras = {
            "count": [len(chat) for chat in chats],
            "envs": [len({message["env"] for message in chat}) for chat in chats],
        }
        return Act(ctx.normal(2), extras, ctx.state)


NO_MESSAGES = []
CHATS = {
    "list": Chat(),
    "objects": Chat(lambda chats: np.fromiter(chats, object)),
    "nested": Chat(
        lambda chats: {"h": np.zeros(len(chats)), "in": (chats,)}, lambda state: state["in"][0]
    ),
    "one list for all": Chat(start=lambda n: [NO_MESSAGES] * n),
}


def assert_chats_are_each_trials_own(policy, **settings):
    with Sampler(Walk, policy, max_path_length=5, seed=0, **settings) as sampler:
        paths = sampler.sample(trials=3, trial_length=2, tasks=[0.1, 0.2, 0.3]).join_trials()
    assert len(set(paths.lengths)) > 1 and (paths.agent_infos["envs"] == 1).all()
    assert paths.agent_infos["count"].tolist() == [t + 1 for n in paths.lengths for t in range(n)]
    with collector(policy, **settings) as it:
        rollouts = [it.collect(steps) for steps in (1, 6, 2, 9)]
    counts = np.concatenate([rollout.agent_infos["count"] for rollout in rollouts])
    assert (counts == steps_in_trial(rollouts)).all()
    for rollout in rollouts:
        chats = policy.find(rollout.initial_state)
        assert type(chats) is type(policy.find(policy.initial_state(1)))
        assert [len(chat) + 1 for chat in chats] == rollout.agent_infos["count"][0].tolist()


@pytest.mark.parametrize("form", CHATS)
def test_a_chat_as_state_stays_each_trials_own(form):
    for settings in (
        {"num_envs": 1},
        {"num_envs": 2},  # as many as an observation has numbers
        {"num_envs": 4, "fixed_batch": True},
        {"num_envs": 5, "fixed_batch": True, "schedule": "alternate"},
    ):
        assert_chats_are_each_trials_own(CHATS[form], **settings)


def test_a_chat_as_state_stays_each_trials_own_in_workers(pool):
    settings = {"num_envs": 5, "workers": pool, "policy_in": "workers", "fixed_batch": True}
    assert_chats_are_each_trials_own(CHATS["nested"], **settings)


def test_a_list_as_state_needs_no_initial_state():
    def policy(obs, ctx):
        texts = [text + "a" for text in ctx.state or [""] * len(obs)]
        return Act(ctx.normal(2), {"count": list(map(len, texts))}, texts)

    with collector(policy) as it:
        rollouts = [it.collect(steps) for steps in (3, 12)]
    counts = np.concatenate([rollout.agent_infos["count"] for rollout in rollouts])
    assert (counts == steps_in_trial(rollouts)).all()
    assert rollouts[0].initial_state == [None] * 6


def test_to_torch_leaves_the_text_of_a_state_alone():
    torch = pytest.importorskip("torch")
    with collector(CHATS["nested"]) as it:
        it.collect(1)
        state = it.collect(1).to_torch()["initial_state"]
    assert torch.is_tensor(state["h"]) and state["in"][0][0][0]["role"] == "user"


@pytest.mark.parametrize("num_envs", [1, 2, 3])
@pytest.mark.parametrize("axis", [0, 1], ids=["an array per row", "h and c"])
def test_a_list_of_arrays_is_of_the_kind_that_initial_state_shows(axis, num_envs):
    """With two envs, both kinds are two arrays of two numbers."""

    def policy(obs, ctx):
        rows = np.stack(ctx.state, axis) + np.array([1, 100])
        return Act(ctx.normal(2), {"rows": rows}, list(rows.T if axis else rows))

    policy.initial_state = lambda n: list(np.zeros((2, n) if axis else (n, 2)))
    sampler = Sampler(Walk, policy, max_path_length=9, num_envs=num_envs, seed=0)
    paths = sampler.sample(3, tasks=[0.1, 0.2, 0.3])
    expected = [[t + 1, 100 * (t + 1)] for length in paths.lengths for t in range(length)]
    assert len(set(paths.lengths)) > 1 and paths.agent_infos["rows"].tolist() == expected


@pytest.mark.parametrize(
    ("state", "message"),
    [
        (lambda n: [[]] * n, "an object of its own, got the same list"),
        (lambda n: np.fromiter([{}] * n, object), "an object of its own, got the same dict"),
        (lambda n: [np.zeros(7) for _ in range(n)], r"shape \(7,\).*np.fromiter"),
        (lambda n: ["text"] * (n + 1), "lists of 6 rows, got str"),
        (lambda n: [threading.Lock() for _ in range(n)], "objects that can be pickled, got lock"),
    ],
)
def test_a_state_whose_rows_cannot_be_kept_apart_is_refused(state, message):
    def policy(obs, ctx):
        return Act(ctx.normal(2), state=state(len(obs)))

    with collector(policy) as it, pytest.raises(vecexec.PolicyError, match=message):
        it.collect(1)
        it.collect(1)
