"""Nothing is cached past a change, and cost follows the data."""

import functools
import tracemalloc

import numpy as np
import pytest
from gymnasium import spaces
from helpers import assert_same
from hypothesis import given, settings
from hypothesis import strategies as st
from zoo import SPACES, Count, Echo, Script, Walk, zeros

import vecexec
from vecexec import EnvError, Executor, Sampler, random_policy
from vecexec._data.table import Table
from vecexec._util import trees


class Shifty(Count):
    """A task is a dict of attributes, which with `late` it takes on in its next reset."""

    def __init__(self, late=False):
        super().__init__()
        self.late, self.due = late, {}

    def set_task(self, task):
        (self.due if self.late else vars(self)).update(task)

    def reset(self, **kwargs):
        vars(self).update(self.due)
        return super().reset(**kwargs)


def arms(*counts):
    return [{"action_space": spaces.Discrete(n)} for n in counts]


def test_an_env_may_rebind_step_in_set_task(workers, keep):
    class Turning(Count):
        def set_task(self, task):
            self.step = lambda action: (self.observe(), task, False, False, {})

    envs = keep(Executor(Turning, 2, workers=workers))
    envs.reset()
    envs.step([0, 0])
    envs.set_tasks([-1.0, -2.0])
    assert envs.step([0, 0])[1].tolist() == [-1, -2]


@pytest.mark.parametrize("late", [False, True])
def test_a_policy_sees_each_tasks_action_space(workers, policy_in, late, keep):
    layout = {"workers": workers, "policy_in": policy_in, "num_envs": 4}
    sampler = keep(
        Sampler(lambda: Shifty(late), random_policy, max_path_length=60, seed=0, **layout)
    )
    for counts in ((6, 2, 3), (2, 5, 5)):
        paths = sampler.sample(2, tasks=arms(*counts))
        for count, some in zip(counts, paths.by_task().values()):
            assert set(some.actions.tolist()) == set(range(count))


@pytest.mark.parametrize("late", [False, True])
def test_an_executors_spaces_follow_its_tasks(workers, late, keep):
    envs = keep(Executor(lambda: Shifty(late), 2, workers=workers))
    envs.set_tasks(arms(6, 2))
    envs.reset()
    assert envs.single_action_space == spaces.Discrete(6)
    assert envs.action_space == spaces.MultiDiscrete([6, 2])


def test_a_space_that_changes_in_an_auto_reset_is_refused(workers, keep):
    envs = keep(Executor(lambda: Shifty(late=True), 2, 1, 1, workers=workers))
    envs.reset()
    envs.set_tasks(arms(3, 6))
    with pytest.raises(EnvError, match=r"env 1 has changed its spaces.*Call reset"):
        envs.step([0, 0])
    envs.reset()
    assert envs.action_space == spaces.MultiDiscrete([3, 6])


def test_other_shapes_and_wider_dtypes_are_refused_and_other_bounds_are_not(workers, keep):
    envs = keep(Executor(Shifty, 2, workers=workers))
    for space, message in (
        (spaces.Box(0, 1, (3,)), "env 1 has spaces of shapes"),
        (spaces.Box(0, 1, (2,), np.float64), "env 1 declares the observation as float64"),
    ):
        with pytest.raises(EnvError, match=message):
            envs.set_tasks([{}, {"observation_space": space}])
        envs.reset()
    envs.set_tasks([{}, {"observation_space": spaces.Box(-5, 5, (2,))}])
    assert envs.step([0, 0])[0].shape == (2, 2)


def test_a_batched_envs_task_must_keep_its_spaces(keep):
    class Widening(vecexec.envs.BatchedPointNavigation):
        def set_tasks(self, rows, tasks):
            self.single_action_space = spaces.Discrete(2)

    with pytest.raises(EnvError, match="share their spaces"):
        keep(Executor(vecexec.Batched(Widening), 2)).set_tasks([0, 0])


def spoil(value):
    if isinstance(value, np.ndarray) and value.dtype != object:
        value[...] = 0
    elif isinstance(value, dict | tuple | list | np.ndarray):
        for item in value.values() if isinstance(value, dict) else value:
            spoil(item)


@pytest.mark.parametrize("name", SPACES)
def test_a_policy_that_edits_what_it_sees_cannot_reach_the_paths(name):
    class Telling(Echo):
        def step(self, action):
            return *super().step(action)[:4], {"list": [np.ones(2)]}

    def vandal(obs, ctx):
        spoil([obs, ctx.info, ctx.prev_action, ctx.final_observation])
        return random_policy(obs, ctx)

    def collect(policy):
        with Sampler(lambda: Telling(SPACES[name]), policy, max_path_length=2, seed=0) as sampler:
            return sampler.sample(trials=2, trial_length=2)

    assert_same(collect(vandal), collect(random_policy))


def test_editing_an_executors_observations_changes_no_later_ones(keep):
    envs = keep(Executor(functools.partial(Echo, SPACES["Graph"]), 2))
    observations, _ = envs.reset(seed=0)
    expected = trees.snapshot(observations[1])
    spoil(observations)
    assert_same(envs.reset(options={"reset_mask": np.array([True, False])})[0][1], expected)


def test_a_sampler_takes_a_factory_for_each_env(workers, policy_in, keep):
    def factory(port):
        return lambda: Script(lambda t, k: {"info": {"port": port}})

    layout = {"workers": workers, "policy_in": policy_in, "max_path_length": 1}
    sampler = keep(Sampler([factory(port) for port in range(6)], zeros, **layout))
    assert sampler.num_envs == 6
    assert set(sampler.sample(6).env_infos["port"]) <= set(range(6))
    with pytest.raises(ValueError, match="env must have 3 entries, one per env, got 2"):
        Sampler([Count, Count], zeros, num_envs=3, **layout)
    other = functools.partial(Echo, spaces.Discrete(5))
    with pytest.raises(EnvError, match=r"env 1 has Discrete\(5\) for actions"):
        Sampler([functools.partial(Echo, spaces.Discrete(2)), other], zeros, **layout)


def peak(work):
    tracemalloc.start()
    try:
        result = work()
        return tracemalloc.get_traced_memory()[1], result
    finally:
        tracemalloc.stop()


def test_ragged_infos_take_little_more_than_their_size(keep):
    def script(t, task):
        return {"info": {"contacts": np.ones(task + t, np.uint8)}}

    sampler = keep(Sampler(lambda: Script(script), zeros, max_path_length=300))
    used, paths = peak(lambda: sampler.sample(1, tasks=range(0, 3000, 300)))
    assert [len(each) for each in paths.env_infos["contacts"]] == list(range(1, 3001))
    assert used < 1.5 * sum(each.nbytes for each in paths.env_infos["contacts"])


@given(st.lists(st.lists(st.integers(0, 9), min_size=1), min_size=1), st.integers(1, 9))
@settings(max_examples=100, derandomize=True, database=None, deadline=None)
def test_ragged_infos_that_were_dropped_leave_no_trace(batches, kept):
    table, rows = Table(), []
    for lengths in batches:
        batch = [{"x": np.full(n, len(rows) + i)} if n else {} for i, n in enumerate(lengths)]
        table.extend(Table.of_rows(batch))
        rows += batch
    assert_same(table.rows(), rows)
    alike = np.array([i for i, row in enumerate(rows) if len(row.get("x", ())) == kept], int)
    expected = {"x": np.array([rows[i]["x"] for i in alike])} if len(alike) else {}
    assert_same(table.take(alike).build(), expected)


def test_dicts_that_are_sometimes_none_are_each_rebuilt_once(monkeypatch):
    rows = [{f"k{k}": {"a": k} if (i + k) % 2 else None for k in range(50)} for i in range(2)]
    table, visited, original = Table.of_rows(rows), [], Table.rows
    monkeypatch.setattr(Table, "rows", lambda self: visited.extend(self.columns) or original(self))
    assert table.build()["k7"].tolist() == [{"a": 7}, None]
    assert len(visited) == 50


@pytest.mark.parametrize("large", [2**53 + 1, np.uint64(2**64 - 1), np.array([-(2**60) - 1])])
def test_a_large_integer_among_floats_is_not_rounded(workers, large, keep):
    def script(t, task):
        return {"info": {"id": large if task else large * 0.0 + 0.5, "small": task or 0.5}}

    envs = keep(Executor(lambda: Script(script), 2, workers=workers))
    envs.set_tasks([0, 1])
    envs.reset()
    infos = envs.step([0, 0])[4]
    assert np.asarray(infos["id"][1]).tolist() == np.asarray(large).tolist()
    assert infos["small"].dtype == np.float64
    assert trees.stack([large, large * 0.5]).dtype == object


@pytest.mark.parametrize("layout", ["auto", 4])
def test_params_take_no_more_memory_with_more_workers(layout, keep):
    settings = {"max_path_length": 1, "workers": layout, "policy_in": "workers"}
    sampler, params = keep(Sampler(Count, zeros, **settings)), np.ones(1 << 21)
    assert peak(lambda: sampler.sample(8, params=params))[0] < 2.5 * params.nbytes


def test_one_value_for_all_envs_is_kept_once(keep):
    envs, value = keep(Executor(Walk, 32, workers=2)), np.ones(1 << 17)
    assert peak(lambda: envs.set_attr("table", value))[0] < 6 * value.nbytes
