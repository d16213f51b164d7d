"""Schedules, fixed batches, and the smaller things that training loops ask of a sampler."""

import numpy as np
import pytest
from gymnasium import spaces
from helpers import assert_same, run
from test_sampler import collect, reference
from zoo import Count, Moody, Script, Walk, kill, zeros

import vecexec
from vecexec import Act, Sampler, random_policy


@pytest.mark.parametrize("schedule", ["alternate", "first_ready"])
@pytest.mark.parametrize("num_envs", [1, 7])
def test_paths_do_not_depend_on_the_schedule(workers, schedule, num_envs):
    assert_same(collect(workers=workers, schedule=schedule, num_envs=num_envs), reference())


@pytest.mark.parametrize("schedule", ["lockstep", "alternate", "first_ready"])
def test_each_row_sees_its_own_last_info_and_a_restart_changes_nothing(schedule, keep):
    def policy(obs, ctx):
        x = ctx.info.get("x", np.zeros(len(obs)))
        if ctx.params and (ctx.episode == 3).any():
            kill(ctx.params.pop())
        return Act(ctx.normal(2), {"fits": (ctx.t == 0) | (x == obs[:, 0])})

    sampler = keep(
        Sampler(
            Walk, policy, max_path_length=40, num_envs=6, workers=3, restarts=1, schedule=schedule
        )
    )
    paths = sampler.sample(30, seed=0)
    assert paths.agent_infos["fits"].all()
    assert_same(sampler.sample(30, seed=0, params=sampler.worker_pids[:1]), paths)


def batches(env, schedule, keep, **settings):
    seen = []

    def policy(obs, ctx):
        seen.append(ctx.task.tolist())
        return zeros(obs, ctx)

    sampler = keep(
        Sampler(env, policy, max_path_length=3, workers=2, schedule=schedule, **settings)
    )
    sampler.sample(1, tasks=[9] * settings["num_envs"])
    return seen


def test_alternate_has_two_fixed_groups(keep):
    assert batches(Count, "alternate", keep, num_envs=4) == [[0, 1], [2, 3]] * 3


def test_first_ready_does_not_wait_for_a_slow_env(keep):
    class Slow(Moody):
        mood = {"sleep": 0.3}

    assert batches([Slow, Count], "first_ready", keep, num_envs=2) == [[0, 1], [1], [1], [0], [0]]


def test_paths_do_not_depend_on_a_fixed_batch(workers, policy_in):
    layout = {"workers": workers, "policy_in": policy_in, "num_envs": 7}
    assert_same(collect(fixed_batch=True, **layout), reference())


@pytest.mark.parametrize(("schedule", "size"), [("lockstep", 5), ("alternate", 3)])
def test_a_fixed_batch_has_one_size_and_marks_its_real_rows(schedule, size, keep):
    sizes, active = set(), []

    def policy(obs, ctx):
        sizes.update({len(obs), len(ctx.t), len(ctx.prev_action), len(ctx.normal())})
        active.append(ctx.active.sum())
        return zeros(obs, ctx)

    settings = {"max_path_length": 9, "num_envs": 5, "schedule": schedule, "fixed_batch": True}
    paths = keep(Sampler(Count, policy, **settings)).sample(2, tasks=[1, 4, 7])
    assert sizes == {size} and sum(active) == len(paths.rewards) and min(active) < size


def test_a_jitted_policy_compiles_once_in_each_process():
    pytest.importorskip("jax")
    code = """
        import os, jax, jax.numpy as jnp, numpy as np, vecexec

        def forward(weights, obs, state):
            os.compiled = getattr(os, "compiled", 0) + 1  # this runs only while JAX traces
            state = jnp.tanh(state + obs @ weights)
            return (state[:, 0] > 0).astype(int), state

        class Policy:
            forward = staticmethod(jax.jit(forward))
            def initial_state(self, n):
                return jnp.zeros((n, 2))
            def __call__(self, obs, ctx):
                actions, state = self.forward(ctx.params, obs, ctx.state)
                return vecexec.Act(actions, {"compiled": np.full(len(obs), os.compiled)}, state)

        for layout in ({}, {"workers": 2, "policy_in": "workers"}):
            settings = {"max_path_length": 50, "num_envs": 8, "fixed_batch": True, **layout}
            with vecexec.Sampler("CartPole-v1", Policy(), **settings) as sampler:
                for call in range(3):
                    paths = sampler.sample(11, params=jnp.full((4, 2), call - 1.0))
            print(paths.agent_infos["compiled"].max())
    """
    assert run(code)[0].split() == ["1", "1"]


@pytest.mark.parametrize("fixed_batch", [False, True])
@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_blocks_run_weights_per_task_in_one_product(library, fixed_batch, keep):
    convert = np.asarray if library == "numpy" else pytest.importorskip("torch").as_tensor

    def policy(obs, ctx):
        blocks = ctx.blocks
        actions = blocks.unstack(blocks.stack(convert(obs)) @ convert(ctx.params)[blocks.tasks])
        np.testing.assert_allclose(actions, np.einsum("ri,rio->ro", obs, ctx.params[ctx.task]))
        return actions

    sampler = keep(Sampler(Walk, policy, max_path_length=9, num_envs=7, fixed_batch=fixed_batch))
    weights = np.random.default_rng(0).normal(size=(3, 2, 2))
    assert len(sampler.sample([1, 5, 2], tasks=[0, 1, 2], params=weights)) == 8


def test_labels_spaces_tasks_and_counts(workers, policy_in, keep):
    def policy(obs, ctx):
        return Act(random_policy(obs, ctx), {"label": ctx.task_id})

    sampler = keep(Sampler(Walk, policy, max_path_length=1, workers=workers, policy_in=policy_in))
    assert (sampler.observation_space, sampler.action_space) == (
        Walk.observation_space,
        Walk.action_space,
    )
    assert len(sampler.sample_tasks(3)) == 3
    request = {"tasks": [0.1, 0.5, 0.9], "task_ids": ["a", "b", "c"], "seed": 0}
    paths = sampler.sample([2, 1, 3], **request)
    assert paths.agent_infos["label"].tolist() == paths.task_ids.tolist() == list("aabccc")
    assert_same(paths, sampler.sample(3, **request)[[0, 1, 3, 6, 7, 8]])
    assert len(sampler.sample([1, 4, 1], min_steps=2, **request)) == 8
    with pytest.raises(ValueError, match="episodes must have 3 entries, one per task"):
        sampler.sample([1, 2], **request)


def test_an_env_that_never_ends_is_stopped_before_it_fills_the_memory(monkeypatch, keep):
    monkeypatch.setattr(vecexec._os, "memory", lambda: 40 << 20)
    space = spaces.Box(0, 1, (2500,))
    sampler = keep(
        Sampler(lambda: Script(lambda t, k: {"done": t == k}, space), zeros, max_path_length=None)
    )
    with pytest.raises(ValueError, match="max_path_length must be set for this env, got None"):
        sampler.sample(2, tasks=[0])
    assert len(sampler.sample(500, tasks=[5])) == 500


def test_bad_settings_are_named():
    for call, message in (
        (
            lambda: Sampler(Count, zeros, max_path_length=1, schedule="async"),
            "schedule must be one",
        ),
        (lambda: vecexec.Batcher(Count, zeros, 10**12, num_envs=1), "n_timesteps=.*would take"),
        (
            lambda: vecexec.Collector(vecexec.BatchedGymnasium("CartPole-v1"), zeros, num_envs=2),
            "env must take a seed for each episode",
        ),
    ):
        with pytest.raises(ValueError, match=message):
            call()
