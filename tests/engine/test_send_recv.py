"""`Executor.send` and `recv`: each env goes through exactly what it would in lockstep."""

import functools

import numpy as np
import pytest
from gymnasium.vector import AutoresetMode
from helpers import assert_same
from zoo import SPACES, Count, Echo, Moody, Walk, kill

import vecexec
from vecexec import EnvError, Executor, StateError

SIZE, STEPS = 5, 14
ENVS = {
    "single": Walk,
    "batched": vecexec.Batched(
        functools.partial(vecexec.envs.BatchedPointNavigation, start_noise=0.1)
    ),
}


def row_of(infos, i):
    """One env's infos, as the env gave them."""
    return {
        key: row_of(value, i) if isinstance(value, dict) else value[i]
        for key, value in infos.items()
        if not key.startswith("_") and key != "env_id" and infos[f"_{key}"][i]
    }


def note(traces, envs, ids, result):
    """Add a step to the traces of the envs `ids`. Without auto-reset, reset those that ended."""
    *arrays, infos = result
    for i, env in enumerate(ids):
        traces[env].append([*(array[i] for array in arrays), row_of(infos, i)])
    ended = np.isin(range(SIZE), ids[result[2] | result[3]])
    if envs.autoreset_mode == AutoresetMode.DISABLED and ended.any():
        observations, infos = envs.reset(options={"reset_mask": ended})
        for env in np.flatnonzero(ended):
            traces[env].append([observations[env], row_of(infos, env)])


@pytest.mark.parametrize("env", ENVS)
@pytest.mark.parametrize("mode", AutoresetMode)
def test_any_order_gives_each_env_what_lockstep_does(workers, mode, env, keep):
    make = functools.partial(Executor, ENVS[env], SIZE, 1, 4, autoreset_mode=mode)
    lockstep, free = keep(make()), keep(make(workers=workers))
    for seed in range(4):
        rng = np.random.default_rng(seed)
        actions = rng.normal(size=(STEPS, SIZE, 2))
        expected, found = ([[] for _ in range(SIZE)] for _ in range(2))
        assert_same(lockstep.reset(seed=seed), free.reset(seed=seed))
        for batch in actions:
            note(expected, lockstep, np.arange(SIZE), lockstep.step(batch))

        sent, busy = np.zeros(SIZE, int), np.zeros(SIZE, bool)
        while busy.any() or sent.min() < STEPS:
            ids = rng.permutation(np.flatnonzero(~busy & (sent < STEPS) & (rng.random(SIZE) < 0.6)))
            free.send(actions[sent[ids], ids], ids)
            sent[ids] += 1
            busy[ids] = True
            if busy.any() and rng.random() < 0.7:
                least = rng.integers(1, busy.sum() + 1)
                result = free.recv(least)
                ids = result[4]["env_id"]
                assert len(ids) >= least and busy[ids].all() and (np.diff(ids) > 0).all()
                busy[ids] = False
                note(found, free, ids, result)
        assert_same(found, expected)
        assert_same(free.timesteps, lockstep.timesteps)


@pytest.mark.parametrize("name", ["Text", "nested", "Discrete"])
def test_actions_of_any_space_follow_the_order_of_their_ids(workers, name, keep):
    envs = keep(Executor(functools.partial(Echo, SPACES[name]), 4, workers=workers))
    envs.reset(seed=0)
    envs.action_space.seed(0)
    actions = envs.action_space.sample()
    expected = envs.step(actions)[0]
    envs.send(actions, [3, 2, 1, 0])
    envs.send(envs.recv()[0], [3, 2, 1, 0])
    assert_same(envs.recv()[0], expected)


def test_steps_in_flight_may_differ_in_dtype(workers, keep):
    envs = keep(Executor(functools.partial(Walk, False), 4, workers=workers))
    start, _ = envs.reset(seed=0)
    envs.send(np.full((2, 2), 0.1, np.float32), [0, 3])
    envs.send(np.full((2, 2), 0.1), [1, 2])
    moves = np.array([np.float32(0.1), 0.1, 0.1, np.float32(0.1)], float)[:, None]
    observations, _, terminated, _, _ = envs.recv()
    assert_same(observations[~terminated], (start + moves)[~terminated])


def test_recv_does_not_wait_for_a_slow_worker(remote, keep):
    envs = keep(Executor(Moody, 2, workers=remote))
    envs.reset()
    envs.set_attr("mood", [{"sleep": 1.5}, {}])
    envs.send([0, 0])
    for t in (1, 2, 3):
        observations, *_, infos = envs.recv(1)
        assert (infos["env_id"].tolist(), observations[0, 0]) == ([1], t)
        envs.send([0], [1])
    assert envs.timesteps.tolist() == [0, 3]
    assert envs.recv()[0][:, 0].tolist() == [1, 4]


BAD_CALLS = [
    (lambda e: e.send([0], [1]), StateError, r"under way in envs \[1\]"),
    (lambda e: e.send([0] * 4), StateError, "under way"),
    (lambda e: e.step([0] * 4), StateError, "under way"),
    (lambda e: e.step_wait(), StateError, "Call recv"),
    (lambda e: e.set_tasks([9] * 4), StateError, "under way"),
    (lambda e: e.reset(options={"reset_mask": np.arange(4) < 2}), StateError, "under way"),
    (lambda e: e.send([0], [4]), ValueError, "env_ids must be between 0 and 3, got 4"),
    (lambda e: e.send([0], [-1]), ValueError, "env_ids must be between 0 and 3, got -1"),
    (lambda e: e.send([0, 0], [0, 0]), ValueError, "env_ids must name each env at most once"),
    (lambda e: e.send([0], [0.0]), TypeError, "env_ids must be a list or array of integers"),
    (lambda e: e.send([0], [True]), TypeError, "env_ids must be a list or array of integers"),
    (lambda e: e.send([0, 0], [0]), ValueError, r"actions must have shape \(1,\), got \(2,\)"),
    (lambda e: e.send([0], []), ValueError, "actions must be empty"),
    (lambda e: e.recv(0), ValueError, "min_envs must be at least 1"),
    (lambda e: e.recv(3), ValueError, "min_envs must be at most the 2 envs in flight, got 3"),
]


def test_bad_calls_change_nothing(workers, keep):
    envs = keep(Executor(Count, 4, workers=workers))
    with pytest.raises(StateError, match="must be reset"):
        envs.send([0], [0])
    envs.reset()
    with pytest.raises(StateError, match="No env is in flight"):
        envs.recv()
    envs.send([0, 0], [3, 1])
    for call, error, message in BAD_CALLS:
        with pytest.raises(error, match=message):
            call(envs)
    assert envs.recv()[4]["env_id"].tolist() == [1, 3]
    assert envs.step([0] * 4)[0].tolist() == [[1, 1000], [2, 1000], [1, 1000], [2, 1000]]


def test_idle_envs_take_tasks_and_resets_and_a_full_reset_abandons_the_rest(workers, keep):
    envs = keep(Executor(Count, 3, workers=workers))
    envs.reset()
    envs.step([0] * 3)
    envs.send([0, 0], [0, 2])
    middle = np.array([False, True, False])
    envs.set_tasks([7] * 3, middle)
    assert envs.reset(options={"reset_mask": middle})[0].tolist() == [[1, 1000], [0, 7], [1, 1000]]
    assert envs.recv()[0].tolist() == [[2, 1000], [2, 1000]]
    envs.send([0, 0], [0, 2])
    assert not envs.reset()[0][:, 0].any()
    with pytest.raises(StateError, match="No env is in flight"):
        envs.recv()
    assert envs.step([0] * 3)[0][:, 0].tolist() == [1, 1, 1]


def test_an_error_abandons_every_step_and_reset_mends_it(workers, keep):
    envs = keep(Executor(Moody, 4, workers=workers))
    envs.reset()
    envs.set_attr("mood", [{}, {}, {"step": "raise"}, {}])
    envs.send([0], [0])
    envs.send([0, 0], [2, 3])
    with pytest.raises(EnvError, match="env 2 failed in step"):
        envs.recv()
    with pytest.raises(StateError, match="must be reset"):
        envs.send([0], [1])
    envs.reset()
    envs.send([0, 0], [0, 3])
    assert envs.recv()[0][:, 0].tolist() == [1, 1]


def test_each_env_of_a_lost_worker_is_truncated_at_its_own_next_step(remote, keep):
    envs = keep(Executor(Count, 4, workers=remote, restarts=1))
    envs.reset()
    envs.step([0] * 4)
    kill(envs.worker_pids[1])
    for ids, restarted in (([0, 3], [False, True]), ([2, 3], [True, False])):
        envs.send([0, 0], ids)
        _, rewards, _, truncated, infos = envs.recv()
        assert truncated.tolist() == infos["restarted"].tolist() == restarted
        assert infos["final_obs"][truncated][0].tolist() == [1, 1000]
        assert rewards[truncated] == 0


def test_a_batched_env_that_steps_only_as_a_whole_refuses_the_rest(keep):
    envs = keep(Executor(vecexec.BatchedGymnasium("CartPole-v1"), 3, autoreset_mode="NextStep"))
    envs.reset(seed=0)
    with pytest.raises(ValueError, match="env_ids must be None"):
        envs.send([0], [1])
    envs.send([0, 0, 0])
    with pytest.raises(ValueError, match="min_envs must be None"):
        envs.recv(1)
    assert envs.recv()[4]["env_id"].tolist() == [0, 1, 2]
