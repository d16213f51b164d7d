"""Users' control of the tasks of a collector, and what a policy is told of them."""

import json

import gymnasium as gym
import numpy as np
import pytest
from helpers import assert_same
from zoo import Count, Script, Walk, noisy, zeros

import vecexec
from vecexec import Act, Collector, Sampler, random_policy
from vecexec.tasks import per_env


def make(tasks, policy=zeros, **settings):
    settings = {"num_envs": 4, "max_path_length": 2, "seed": 0, **settings}
    return Collector(Count, policy, tasks=tasks, **settings)


def assert_labels_are_true(*rollouts, value=lambda task: task):
    """`Count` shows its task. No id may stand for two."""
    known = {}
    for rollout in rollouts:
        for task_id, seen in zip(rollout.task_ids.ravel(), rollout.observations[..., 1].ravel()):
            assert known.setdefault(task_id, seen) == seen == value(rollout.tasks[task_id])


def test_each_env_draws_from_its_own_entry(workers, policy_in):
    tasks = per_env([[10, 11], lambda rng: 100 + rng.integers(50), np.array([20, 21, 22])])
    with make(tasks, num_envs=5, workers=workers, policy_in=policy_in) as collector:
        rollout = collector.collect(60)
    seen = [set(column.tolist()) for column in rollout.observations[..., 1].T]
    assert seen[0] == seen[3] == {10, 11} and seen[2] == {20, 21, 22}
    assert min(seen[1] | seen[4]) >= 100
    assert [rollout.tasks[k] for k in range(5)] == [10, 11, 20, 21, 22]
    assert_labels_are_true(rollout)
    with make(tasks, num_envs=5) as collector:
        assert_same(collector.collect(60).task_ids, rollout.task_ids)


def test_weights_hold_from_the_next_call_on_and_change_no_id(workers, policy_in):
    settings = {"num_envs": 30, "max_path_length": 1, "workers": workers, "policy_in": policy_in}
    with make([5, 6, 7], **settings) as collector:
        collector.task_weights = scores = np.array([0.0, 1, 3])
        first = collector.collect(40)
        scores[:] = 2, 0, 0
        second = collector.collect(2)
        collector.task_weights = None
        third = collector.collect(5)
    assert abs(np.bincount(first.task_ids.ravel()) - [0, 300, 900]).max() < 50
    assert 0 not in first.tasks and second.tasks == {0: 5} and third.tasks == {0: 5, 1: 6, 2: 7}


def test_weights_apply_within_each_envs_entry():
    with make(per_env([[5, 6], [7, 8]])) as collector:
        collector.task_weights = [0, 1e-30, 1e300, 0]
        assert collector.collect(9).task_ids.tolist() == [[1, 2, 1, 2]] * 9


def test_bad_tasks_and_weights_are_named_and_change_nothing():
    with make([5, 6]) as collector, make([5, 6]) as twin:
        for weights, error, message in (
            ([1], ValueError, r"task_weights must have shape \(2,\), one per task"),
            ([1, -1], ValueError, "at least 0, got -1.0 for task 1"),
            ([1, np.nan], ValueError, "finite"),
            ([0, 0], ValueError, "only zeros"),
            ("ab", TypeError, "list or array of numbers"),
        ):
            with pytest.raises(error, match=message):
                collector.task_weights = weights
        collector.task_weights, listed = [1, 1], collector.tasks
        for collector.tasks, message in (([1, 2, 3], r"shape \(3,\)"), (len, "got a function")):
            with pytest.raises(ValueError, match=f"task_weights.*{message}"):
                collector.collect(1)
        collector.task_weights, collector.tasks = None, listed
        assert_same(collector.collect(9).task_ids, twin.collect(9).task_ids)
    for entries, message in (([], "entries must have at least"), ([[1], []], r"entries\[1\]")):
        with pytest.raises(ValueError, match=message):
            per_env(entries)
    with pytest.raises(TypeError, match="tasks must be a list"):
        Sampler(Count, zeros, max_path_length=1).sample(1, tasks=per_env([[1]]))


def test_an_entry_of_per_env_that_would_never_run_is_refused():
    with make(per_env([[1], [2], [3]]), num_envs=2) as collector:
        with pytest.raises(ValueError, match="at most one entry for each of the 2 envs, got 3"):
            collector.collect(1)
        collector.tasks = per_env([[1], [2]])
        assert sorted(collector.collect(1).tasks.values()) == [1, 2]


def test_episodes_have_a_column_of_successes_also_where_none_has_ended():
    def script(t, task):
        return {"done": t == 2, "info": {"success": t == 2}}

    with Collector(lambda: Script(script), zeros, num_envs=1) as collector:
        found = [collector.collect(1).episodes["success"].tolist() for _ in range(2)]
    assert found == [[], [True]]


class Counted(int):
    pickled = []

    def __reduce__(self):
        Counted.pickled.append(int(self))
        return int, (int(self),)


def test_only_tasks_that_are_drawn_are_pickled(workers, policy_in):
    Counted.pickled.clear()
    tasks = [Counted(k) for k in range(100, 10_100)]
    with make(tasks, max_path_length=50, workers=workers, policy_in=policy_in) as collector:
        collector.collect(1)
        assert 4 <= len(Counted.pickled) <= 16
        Counted.pickled.clear()
        for _ in range(5):
            collector.collect(1)
        assert not Counted.pickled


def test_edits_in_place_reach_the_trials_that_start_afterwards(workers, policy_in):
    def policy(obs, ctx):
        assert [ctx.tasks[k]["end"] for k in ctx.task] == obs[:, 1].tolist()
        return zeros(obs, ctx)

    def run(**layout):
        tasks = [{"end": 10}, {"end": 11}]
        hook = lambda env, task: env.set_task(task["end"])  # noqa: E731
        with make(tasks, policy, max_path_length=3, set_task=hook, **layout) as collector:
            for edit, expected in (
                (lambda: None, {10, 11}),
                (lambda: tasks[0].update(end=12), {12, 11}),
                (lambda: tasks.append({"end": 13}), {12, 11, 13}),
                (lambda: tasks.__setitem__(1, {"end": 14}), {12, 14, 13}),
                (tasks.reverse, {12, 14, 13}),
                (tasks.pop, {13, 14}),
            ):
                edit()
                rollout = collector.collect(31)
                assert set(rollout.observations[rollout.trial_starts, 1]) == expected
                yield rollout

    rollouts = list(run(workers=workers, policy_in=policy_in))
    assert_labels_are_true(*rollouts, value=lambda task: task["end"])
    assert_same([each.task_ids for each in rollouts], [each.task_ids for each in run()])


def test_a_list_that_grows_keeps_its_indices_as_ids_also_after_a_checkpoint():
    levels = [np.array(k) for k in range(5, 45)]
    with make(levels[:20]) as collector, make(levels[:30]) as resumed:
        collector.collect(2)
        collector.tasks = levels[:30]
        collector.collect(2)
        resumed.load_state_dict(json.loads(json.dumps(collector.state_dict())))
        resumed.tasks = levels
        rollout = resumed.collect(200)
    assert_same(rollout.task_ids + 5.0, rollout.observations[..., 1].astype(float))


def test_ctx_task_indexes_the_list_and_then_the_other_running_tasks(workers, policy_in):
    def policy(obs, ctx):
        tasks, listed = np.array(ctx.tasks), ctx.params
        assert tasks[: len(listed)].tolist() == listed and tasks[ctx.task].tolist() == [*obs[:, 1]]
        assert len(set(tasks[len(listed) :]) - set(listed)) == len(tasks) - len(listed)
        joined = np.concatenate([[tasks[k]] * len(obs[rows]) for k, rows in ctx.groups])
        blocks = ctx.blocks
        stacked = blocks.stack(obs)[..., 1]
        assert (stacked == tasks[blocks.tasks, None]).all()
        assert_same(blocks.unstack(blocks.stack(ctx.env)), ctx.env)
        extras = {"joined": joined, "env": ctx.env, "id": ctx.task_id}
        return Act(zeros(obs, ctx), {**extras, "is_listed": ctx.task < len(listed)})

    layout = {"num_envs": 7, "workers": workers, "policy_in": policy_in, "max_path_length": 5}
    with make([1], policy, **layout) as collector:
        for listed in ([3, 8, 9], [4, 8, 7, 6], []):
            collector.tasks = listed or (lambda rng: 20 + int(rng.integers(2**20)))
            rollout = collector.collect(7, params=listed)
            infos, seen = rollout.agent_infos, rollout.observations[..., 1]
            assert_same(infos["is_listed"], np.isin(seen, listed))
            assert_same(infos["id"], rollout.task_ids)
            assert (infos["joined"] == seen).all() and (infos["env"] == np.arange(7)).all()


def test_a_policy_in_workers_is_called_once_for_each_step_whichever_tasks_it_reads(pool, tmp_path):
    def policy(obs, ctx):
        with open(tmp_path / "calls", "a") as file:
            file.write("x" * len(obs))
        return Act(zeros(obs, ctx), {"total": [sum(ctx.tasks)] * len(obs)})

    with make(range(5, 105), policy, workers=pool, policy_in="workers") as collector:
        assert (collector.collect(3).agent_infos["total"] == 5450).all()
        assert len((tmp_path / "calls").read_text()) == 3 * collector.num_envs
        collector.tasks = range(5, 1006)
        with pytest.raises(vecexec.PolicyError, match=r"at most 1,000 of them.*in params"):
            collector.collect(3)


def test_ctx_env_stays_the_same_through_a_samplers_trial(workers, policy_in):
    def policy(obs, ctx):
        return Act(zeros(obs, ctx), {"env": ctx.env})

    layout = {"num_envs": 5, "workers": workers, "policy_in": policy_in}
    with Sampler(Count, policy, max_path_length=9, **layout) as sampler:
        trials = sampler.sample(trials=3, trial_length=2, tasks=[1, 4, 2, 3]).join_trials()
    envs = [set(path["agent_infos"]["env"].tolist()) for path in trials]
    assert {len(each) for each in envs} == {1} and set().union(*envs) <= set(range(5))


def test_a_task_function_may_return_a_tensor():
    torch = pytest.importorskip("torch")
    for _ in range(5):
        with make(lambda rng: {"goal": torch.rand(2)}, set_task=lambda env, task: None) as it:
            assert len(it.collect(4).tasks) == 8


def test_sample_tasks_disturbs_no_trial_and_has_a_stream_of_its_own(workers, policy_in, keep):
    def env():
        return gym.wrappers.NormalizeObservation(Walk())

    settings = {"num_envs": 3, "max_path_length": 9, "trial_length": 2, "seed": 0}
    calm = keep(Collector(env, noisy, **settings))
    asked = keep(Collector(env, noisy, workers=workers, policy_in=policy_in, **settings))
    drawn = []
    for _ in range(4):
        drawn += asked.sample_tasks(2) + asked.sample_tasks(1)
        assert_same(asked.collect(5).observations, calm.collect(5).observations)
    assert len(set(drawn)) == 12
    assert keep(Collector(Walk, noisy, num_envs=1, seed=0)).sample_tasks(2) == drawn[:2]


def test_episodes_are_counted_whole_in_the_order_in_which_they_end(workers, policy_in):
    def script(t, task):
        return {"reward": t / 3, "done": t == task, "info": {"success": t == 3}}

    tasks = per_env([[5], [2]])
    layout = {"num_envs": 2, "trial_length": 2, "workers": workers, "policy_in": policy_in}
    with Collector(lambda: Script(script), random_policy, tasks=tasks, **layout) as collector:
        none, _, some = (collector.collect(steps).episodes for steps in (1, 3, 6))
    assert len(none["env"]) == len(none["return"]) == 0
    assert {name: column.tolist() for name, column in some.items()} == {
        "env": [0, 1, 1, 0, 1],
        "task_id": [0, 1, 1, 0, 1],
        "position": [0, 0, 1, 1, 0],
        "return": pytest.approx([5, 1, 1, 5, 1]),
        "length": [5, 2, 2, 5, 2],
        "success": [True, False, False, True, False],
    }


@pytest.mark.parametrize(
    "env_id", ["vecexec/DarkRoom-v0", "vecexec/PointNavigation-v0", "vecexec/HopperRandParams-v0"]
)
def test_an_id_gives_what_its_single_envs_give(env_id):
    results = []
    for env in (env_id, lambda: gym.make(env_id)):
        with Sampler(env, random_policy, max_path_length=7, num_envs=5, seed=0) as sampler:
            tasks = sampler.sample_tasks(3)
            results.append(sampler.sample(trials=2, trial_length=2, tasks=tasks))
            with pytest.raises(vecexec.EnvError, match="task must") as caught:
                sampler.sample(1, tasks=[tasks[0], [1, 2, 3]])
            assert caught.value.task == 1
    assert_same(*results)


def test_an_id_has_single_envs_only_where_something_needs_them():
    def kind(**settings):
        with Sampler("vecexec/DarkRoom-v0", random_policy, max_path_length=2, **settings) as it:
            return it.num_envs

    assert kind() == kind(get_state=vecexec.states.get_classic) == 1024
    assert kind(set_task=lambda env, task: None) == kind(get_state=lambda env: [0]) == 32
    assert kind(fixed_batch=True) == 32
