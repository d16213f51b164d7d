"""The contract of `Collector` and `Rollout`."""

import functools
import json
import os
import random
import tracemalloc

import gymnasium
import numpy as np
import pytest
from helpers import assert_same
from zoo import SPACES, Count, Echo, OldPoint, Walk, noisy, zeros

import vecexec
from vecexec import Act, Collector, EnvError, random_policy
from vecexec._util import trees

FIELDS = (
    *("observations", "actions", "rewards", "terminated", "truncated", "next_observations"),
    *("trial_starts", "trial_ends", "task_ids", "prev_actions", "prev_rewards", "prev_dones"),
)
TASKS = {
    "none": None,
    "list": [0.0, 0.3, -0.2],
    "function": lambda rng: rng.normal() + np.random.normal(),
}


class Drawing(Walk):
    def set_task(self, task):
        super().set_task(task + np.random.normal())


def make(env=Drawing, policy=noisy, tasks="list", **settings):
    settings = {"num_envs": 5, "max_path_length": 4, "trial_length": 3, "seed": 0, **settings}
    return Collector(env, policy, tasks=TASKS[tasks] if type(tasks) is str else tasks, **settings)


def joined(rollouts):
    """Whatever does not depend on where the calls were cut."""
    parts = [
        {
            **{name: getattr(rollout, name) for name in FIELDS},
            "infos": [rollout.env_infos["nested"], rollout.agent_infos],
        }
        for rollout in rollouts
    ]
    tasks = {key: task for rollout in rollouts for key, task in rollout.tasks.items()}
    counts = [sum(r.summary()[name] for r in rollouts) for name in ("episodes", "trials")]
    return trees.apply(lambda *arrays: np.concatenate(arrays), *parts), tasks, counts


@functools.cache
def reference(tasks):
    with make(tasks=tasks) as collector:
        return joined([collector.collect(40)])


@pytest.mark.parametrize("tasks", TASKS)
def test_the_data_depends_neither_on_the_layout_nor_on_the_cuts(workers, policy_in, tasks):
    with make(tasks=tasks, workers=workers, policy_in=policy_in) as collector:
        assert_same(joined([*map(collector.collect, (1, 3, 7, 1, 12, 16))]), reference(tasks))


@pytest.mark.parametrize("schedule", ["alternate", "first_ready"])
@pytest.mark.parametrize("fixed_batch", [False, True])
def test_nor_on_the_schedule(workers, schedule, fixed_batch):
    with make(workers=workers, schedule=schedule, fixed_batch=fixed_batch) as collector:
        assert_same(joined([*map(collector.collect, (9, 31))]), reference("list"))


def test_a_large_rollout_comes_from_workers_in_several_runs(pool, monkeypatch):
    monkeypatch.setattr(vecexec.collector, "_LEAST_RUN", 1000)
    with make(workers=pool, policy_in="workers") as collector, make() as plain:
        rollouts = [collector.collect(23), collector.collect(17)]
        assert_same(joined(rollouts), reference("list"))
        for rollout in rollouts:
            expected = plain.collect(len(rollout.rewards))
            assert_same(rollout.env_infos, expected.env_infos)
            assert rollout.summary() == pytest.approx(expected.summary())


def test_a_rollout_by_hand():
    with Collector(Count, zeros, num_envs=2, max_path_length=3, trial_length=2, tasks=[2]) as c:
        first = c.collect(3)
        c.tasks = [9]
        second = c.collect(8)
    assert first.observations[:, 0].tolist() == [[0, 2], [1, 2], [0, 2]]
    assert first.next_observations[:, 1, 0].tolist() == [1, 2, 1]
    assert (first.tasks, second.tasks) == ({0: 2}, {0: 2, 1: 9})
    column = {name: getattr(second, name)[:, 0].tolist() for name in FIELDS}
    assert column["task_ids"] == [0] + [1] * 7
    assert column["rewards"] == [2, 1, 2, 3, 1, 2, 3, 1]
    assert column["prev_rewards"] == [1, 0, 1, 2, 3, 1, 2, 0]
    for name, steps in {
        "terminated": [0],
        "truncated": [3, 6],
        "trial_ends": [0, 6],
        "trial_starts": [1, 7],
        "prev_dones": [4],
    }.items():
        assert np.flatnonzero(column[name]).tolist() == steps, name
    assert second.summary() == pytest.approx(
        {
            **{"steps": 16, "episodes": 6, "trials": 4, "return_mean": 5, "return_std": 2**0.5},
            **{"return_min": 3, "return_max": 6, "length_mean": 8 / 3, "termination_rate": 1 / 3},
            "trial_return_mean": 9,
        }
    )
    assert "8 steps of 2 envs" in repr(second)


def test_the_summary_counts_whole_episodes_of_many_envs():
    with Collector("CartPole-v1", random_policy, num_envs=300, seed=0) as collector:
        rollouts = [collector.collect(13), collector.collect(40)]
    ended = np.concatenate([rollout.terminated for rollout in rollouts])
    lengths = []
    for column in ended.T:
        ends = np.flatnonzero(column)
        lengths += np.diff(ends, prepend=-1)[ends >= 13].tolist()
    summary = rollouts[1].summary()
    assert (summary["episodes"], summary["return_max"]) == (len(lengths), max(lengths))
    assert summary["return_mean"] == summary["length_mean"] == pytest.approx(np.mean(lengths))


def test_a_task_function_may_draw_from_a_generator_that_it_holds(workers, policy_in):
    def drawn(**layout):
        env = vecexec.envs.PointNavigation()
        with make(
            tasks=lambda rng: env.np_random.uniform() + random.random(), **layout
        ) as collector:
            return joined([collector.collect(20), collector.collect(20)])[1]

    tasks = drawn(workers=workers, policy_in=policy_in)
    assert tasks == drawn()
    assert len(set(tasks.values())) == len(tasks) > 5


def test_a_task_function_that_counts_is_refused(workers, policy_in):
    seen = []
    with make(workers=workers, policy_in=policy_in) as collector:
        collector.tasks = lambda rng: seen.append(0) or len(seen)
        with pytest.raises(EnvError, match="same task for the same rng"):
            collector.collect(3)
        collector.tasks = TASKS["list"]
        assert list(collector.collect(40).tasks.values()) == TASKS["list"]


def test_a_trial_that_is_given_up_within_a_rollout_is_truncated(monkeypatch, tmp_path, keep):
    class Drifting(Count):
        def step(self, action):
            obs, *rest = super().step(action)
            if obs[0] == 6 and not (tmp_path / "died").exists():
                (tmp_path / "died").touch()
                os._exit(1)
            return np.array([obs[0], os.getpid()], obs.dtype), *rest

    monkeypatch.setattr(vecexec.collector, "_LEAST_RUN", 1)
    monkeypatch.setattr(vecexec.collector, "_RUNS", 4)
    settings = {"workers": 1, "policy_in": "workers", "restarts": 1, "max_path_length": 9}
    rollout = keep(Collector(Drifting, zeros, num_envs=1, **settings)).collect(16)
    assert np.flatnonzero(rollout.trial_starts).tolist() == [0, 4, 13]
    assert np.flatnonzero(rollout.trial_ends & rollout.truncated).tolist() == [3, 12]
    assert rollout.next_observations[3, 0, 0] == 4
    assert rollout.summary()["length_mean"] == 6.5


def test_a_resumed_collector_neither_forgets_tasks_nor_reuses_their_ids():
    with make(tasks=lambda rng: 1) as collector:
        before, state = collector.collect(1), collector.state_dict()
        collector.load_state_dict(state)
        collector.tasks = lambda rng: 2
        assert collector.collect(1).tasks.keys().isdisjoint(before.tasks)
    with Collector(Count, zeros, num_envs=5, trial_length=3) as collector:
        collector.load_state_dict(state)
        with pytest.raises(ValueError, match="tasks must be set"):
            collector.collect(1)
        with pytest.raises(AttributeError):
            collector.trial_length = 4


def test_a_trial_that_starts_with_a_call_gets_that_calls_task():
    with Collector(Count, zeros, num_envs=1, max_path_length=2) as collector:
        seen = [collector.collect(2)]
        for task in (7, 8):
            collector.tasks = lambda rng, task=task: task
            seen.append(collector.collect(2))
        with pytest.raises(ValueError, match="once envs have had some"):
            collector.tasks = None
    assert [set(rollout.observations[:, 0, 1]) for rollout in seen] == [{1000}, {7}, {8}]
    assert len({key for rollout in seen for key in rollout.tasks}) == 3


def test_tasks_are_drawn_uniformly_and_the_policy_is_told():
    def policy(obs, ctx):
        assert obs[:, 1].tolist() == [ctx.tasks[k] for k in ctx.task] == list(ctx.task_id + 5)
        return zeros(obs, ctx)

    with Collector(Count, policy, num_envs=30, max_path_length=1, tasks=[5, 6, 7], seed=0) as c:
        assert abs(np.bincount(c.collect(100).task_ids.ravel()) - 1000).max() < 80


class Recurrent:
    def initial_state(self, n):
        return {"h": np.ones((n, 2))}

    def __call__(self, obs, ctx):
        inputs = obs + ctx.prev_action + (ctx.prev_reward + ctx.prev_done)[:, None]
        state = np.tanh(ctx.state["h"] + inputs)
        return Act(state + ctx.normal(2), {"h": state}, {"h": state})


def test_a_trainer_can_run_a_recurrent_policy_over_a_rollout_again(workers, policy_in):
    with make(policy=Recurrent(), workers=workers, policy_in=policy_in) as collector:
        rollouts = [collector.collect(steps) for steps in (5, 4, 4, 11)]
    for rollout, following in zip(rollouts, rollouts[1:]):  # noqa: RUF007
        goes_on = ~rollout.trial_ends[-1]
        assert_same(rollout.last_observations[goes_on], following.observations[0][goes_on])
    for rollout in rollouts:
        state = rollout.initial_state["h"]
        scalars = (rollout.prev_rewards + rollout.prev_dones)[..., None]
        for t, inputs in enumerate(rollout.observations + rollout.prev_actions + scalars):
            state = np.tanh(np.where(rollout.trial_starts[t, :, None], 1, state) + inputs)
            assert_same(state, rollout.agent_infos["h"][t])


def test_advantages_run_across_a_trials_episodes():
    with make() as collector:
        rollout = collector.collect(30)
    values, next_values = np.random.default_rng(0).normal(size=(2, 30, 5))
    found = rollout.advantages(values, next_values, 0.9, 0.8)
    for env in range(5):
        expected = 0.0
        for t in reversed(range(30)):
            if rollout.trial_ends[t, env]:
                following, expected = next_values[t, env] * ~rollout.terminated[t, env], 0.0
            else:
                following = next_values[t, env] if t == 29 else values[t + 1, env]
            expected = rollout.rewards[t, env] + 0.9 * following - values[t, env] + 0.72 * expected
            assert found[t, env] == pytest.approx(expected)
    with pytest.raises(ValueError, match="as a trial is truncated before the last step"):
        rollout.advantages(values, next_values[-1])
    with pytest.raises(ValueError, match=r"values must have shape \(30, 5\)"):
        rollout.advantages(values.T, next_values)


@pytest.mark.parametrize("tasks", TASKS)
def test_a_resumed_collector_goes_on_with_the_trials_that_have_taken_no_step(tasks, pool):
    with make(tasks=tasks) as collector:
        collector.collect(15)
        saved = json.dumps(collector.state_dict())
    with make(tasks=tasks, seed=9, workers=pool, policy_in="workers") as resumed:
        resumed.collect(1)
        resumed.load_state_dict(json.loads(saved))
        after = resumed.collect(10)
        with pytest.raises(ValueError, match=r"state\['trials'\] must have 5 entries"):
            resumed.load_state_dict({**json.loads(saved), "trials": [1]})
    whole = reference(tasks)[0]
    for env in range(5):
        start = 15 + whole["trial_starts"][15:, env].argmax()
        for name in ("observations", "task_ids", "trial_starts"):
            assert_same(getattr(after, name)[:, env], whole[name][start : start + 10, env])


def test_a_version_1_checkpoint_gives_these_data():
    state = {"format": "vecexec.collector", "version": 1, "seed": "5", "calls": 1, "trials": [2, 7]}
    state["tasks"] = {"listed": [], "next_id": 0, "functions": 0}
    env = vecexec.envs.batched("vecexec/KeyToDoor-v0")
    tasks = vecexec.envs.split("vecexec/KeyToDoor-v0")[0]
    with Collector(env, random_policy, num_envs=2, tasks=tasks) as collector:
        collector.load_state_dict(state)
        rollout = collector.collect(3)
    assert [rollout.task_ids[0].tolist(), rollout.observations.tolist()] == [
        [1, 32],
        [[13, 11], [13, 10], [14, 9]],
    ]


def test_a_twin_collects_what_its_single_env_does(workers, policy_in):
    env_id, found = "vecexec/KeyToDoor-v0", []
    for env, layout in (
        (lambda: gymnasium.make(env_id), 0),
        (vecexec.envs.batched(env_id), workers),
    ):
        settings = {
            "workers": layout,
            "policy_in": policy_in,
            "get_state": vecexec.states.get_classic,
        }
        with make(env, random_policy, vecexec.envs.split(env_id)[0], **settings) as collector:
            rollout = collector.collect(30)
        found.append([getattr(rollout, name) for name in (*FIELDS, "states", "env_infos")])
    assert_same(*found)


@pytest.mark.parametrize("name", SPACES)
def test_every_space_comes_through(name, pool, policy_in):
    env = functools.partial(Echo, SPACES[name])
    with make(env, random_policy, "none", workers=pool, policy_in=policy_in) as collector:
        collector.collect(2)
        rollout = collector.collect(5)
    assert_same(rollout.next_observations, rollout.actions)
    assert_same(
        trees.take(rollout.prev_actions, slice(1, 2)), trees.take(rollout.actions, slice(1))
    )


def test_envs_without_spaces_work(pool, policy_in):
    layout = {"workers": pool, "policy_in": policy_in}
    with make(OldPoint, lambda obs, ctx: 0.1 * ctx.normal(2), "none", **layout) as collector:
        rollout = [collector.collect(6) for _ in range(2)][1]
    np.testing.assert_allclose(rollout.observations + rollout.actions, rollout.next_observations)


def test_to_torch_has_the_state_too():
    torch = pytest.importorskip("torch")
    with make(policy=Recurrent()) as collector:
        batch = collector.collect(3).to_torch()
    assert batch["initial_state"]["h"].shape == (5, 2) and batch["rewards"].dtype == torch.float32


@pytest.mark.parametrize("layout", [{}, {"workers": 2, "policy_in": "workers"}])
def test_collecting_allocates_little_more_than_its_result(layout, keep):
    env = vecexec.envs.batched("vecexec/TabularMDP-v0", states=50, actions=2)
    collector = keep(Collector(env, random_policy, num_envs=256, trial_length=50, **layout))
    tracemalloc.start()
    rollout = collector.collect(200)
    size, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert rollout.observations.nbytes < size and peak < 1.3 * size
