"""`Executor` against `SyncVectorEnv` over `TimeLimit`."""

import functools

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from helpers import assert_same
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test
from zoo import SPACES, Echo, Walk

import vecexec

TASKS, WIDTH, LIMIT = 2, 2, 4
SIZE = TASKS * WIDTH
make = functools.partial(Walk, use_global=False)


def oracle(factory, size, limit, mode):
    return SyncVectorEnv(
        [lambda: gym.wrappers.TimeLimit(factory(), limit)] * size, autoreset_mode=mode
    )


@pytest.mark.slow
@pytest.mark.parametrize("mode", AutoresetMode)
def test_random_calls_give_what_gymnasium_gives(workers, mode, keep):
    ours = keep(vecexec.Executor(make, TASKS, WIDTH, LIMIT, workers=workers, autoreset_mode=mode))
    theirs = oracle(make, SIZE, LIMIT, mode)
    masks = st.lists(st.booleans(), min_size=SIZE, max_size=SIZE).filter(any).map(np.array)
    seeds = st.none() | st.integers(0, 2**40)

    class Calls(RuleBasedStateMachine):
        @initialize(seed=st.integers(0, 99))
        def begin(self, seed):
            self.set_tasks([0.0] * TASKS)
            self.reset(seed)

        @rule(seed=seeds)
        def reset(self, seed):
            assert_same(ours.reset(seed=seed), theirs.reset(seed=seed))
            self.done = np.zeros(SIZE, bool)

        @rule(mask=masks, seed=seeds)
        def masked_reset(self, mask, seed):
            options = {"reset_mask": mask, "shift": 0.5}
            assert_same(
                ours.reset(seed=seed, options=options), theirs.reset(seed=seed, options=options)
            )
            self.done &= ~mask

        @rule(tasks=st.lists(st.floats(-1, 1), min_size=TASKS, max_size=TASKS))
        def set_tasks(self, tasks):
            ours.set_tasks(tasks)
            for i, env in enumerate(theirs.envs):
                env.unwrapped.set_task(tasks[i // WIDTH])

        @rule(seed=st.integers(0, 99), count=st.integers(1, 5))
        def step(self, seed, count):
            for actions in np.random.default_rng(seed).normal(size=(count, SIZE, 2)):
                if mode == AutoresetMode.DISABLED and self.done.any():
                    with pytest.raises(vecexec.StateError, match="reset"):
                        ours.step(actions)
                    self.masked_reset(self.done.copy(), None)
                result = ours.step(actions)
                assert_same(result, theirs.step(actions))
                assert ours.timesteps.tolist() == [env._elapsed_steps for env in theirs.envs]
                self.done = result[2] | result[3]

    quick = settings(
        max_examples=12,
        stateful_step_count=20,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(Calls, settings=quick)


@pytest.mark.parametrize("name", SPACES)
def test_every_space_comes_as_from_gymnasium(workers, name, keep):
    factory = functools.partial(Echo, SPACES[name])
    ours = keep(vecexec.Executor(factory, 3, 1, 2, workers=workers))
    theirs = oracle(factory, 3, 2, AutoresetMode.SAME_STEP)
    assert (ours.observation_space, ours.action_space) == (
        theirs.observation_space,
        theirs.action_space,
    )
    assert_same(ours.reset(seed=1), theirs.reset(seed=1))
    theirs.action_space.seed(0)
    for _ in range(3):
        actions = theirs.action_space.sample()
        assert_same(ours.step(actions), theirs.step(actions))


@pytest.mark.parametrize(
    "env_id", ["CartPole-v1", "FrozenLake-v1", "Blackjack-v1", "HalfCheetah-v5"]
)
def test_stock_envs_step_as_in_gymnasium(workers, env_id, keep):
    ours = keep(vecexec.Executor(env_id, 3, 1, 12, workers=workers, autoreset_mode="NextStep"))
    theirs = oracle(lambda: gym.make(env_id), 3, 12, AutoresetMode.NEXT_STEP)
    assert_same(ours.reset(seed=5)[0], theirs.reset(seed=5)[0])
    theirs.action_space.seed(0)
    for _ in range(30):
        actions = theirs.action_space.sample()
        if env_id == "HalfCheetah-v5":
            actions = actions / np.float64(3)  # which must not be rounded to float32
        assert_same(ours.step(actions)[:4], theirs.step(actions)[:4])
    assert ours.metadata == theirs.metadata
    assert ours.np_random_seed == (5, 6, 7)
