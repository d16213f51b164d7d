"""Extras with another length in each row."""

import io

import numpy as np
import pytest
from helpers import assert_same
from zoo import Walk

from vecexec import Act, Collector, Paths, PolicyError, Sampler


def speak(obs, ctx):
    counts = (ctx.uniform() * 8).astype(int)
    ids = [list(range(count)) for count in counts]
    extras = {
        "count": counts,
        "lists": ids,
        "arrays": [np.array(row) for row in ids],  # NumPy makes an empty one of floats
        "objects": np.array([np.arange(count) for count in counts], object),
        "nested": {"log_probs": [np.full(count, -0.5, np.float32) for count in counts]},
        "words": [["word"] * count for count in counts],
        "message": [{"ids": row} for row in ids],
    }
    return Act(ctx.normal(2), extras)


def spoken(**settings):
    with Sampler(Walk, speak, max_path_length=6, seed=0, **settings) as sampler:
        return sampler.sample(8)


def assert_is_as_spoken(extras):
    counts = extras["count"].ravel().tolist()
    assert 0 in counts
    ids = [np.array(range(count), int) for count in counts]
    for name in ("lists", "arrays", "objects"):
        assert_same(list(extras[name].flat), ids)
    log_probs = [np.full(count, -0.5, np.float32) for count in counts]
    assert_same(list(extras["nested"]["log_probs"].flat), log_probs)
    assert list(extras["words"].flat) == [["word"] * count for count in counts]
    assert list(extras["message"].flat) == [{"ids": row.tolist()} for row in ids]


def test_uneven_extras_are_the_same_on_every_layout(pool):
    alone = spoken(num_envs=1)
    assert_is_as_spoken(alone.agent_infos)
    for settings in (
        {"num_envs": 2},
        {"num_envs": 8},
        {"num_envs": 5, "fixed_batch": True, "schedule": "alternate"},
        {"num_envs": 4, "workers": pool, "policy_in": "workers"},
    ):
        assert_same(spoken(**settings).agent_infos, alone.agent_infos)


@pytest.mark.parametrize("num_envs", [1, 6])
def test_a_collector_records_uneven_extras(num_envs):
    with Collector(Walk, speak, num_envs=num_envs, seed=0) as collector:
        extras = collector.collect(30).agent_infos
    assert extras["lists"].shape == (30, num_envs)
    assert_is_as_spoken(extras)


def test_uneven_extras_are_saved_joined_and_padded():
    paths = spoken(num_envs=3)
    paths.save(stream := io.BytesIO())
    loaded = Paths.load(io.BytesIO(stream.getvalue()))
    assert_same(loaded, paths)
    assert_is_as_spoken(Paths.concatenate([paths, loaded[:1]]).agent_infos)
    padded = paths.padded(7)
    assert_same(padded["agent_infos"]["lists"][padded["mask"]], paths.agent_infos["lists"])
    assert padded["agent_infos"]["lists"][0, -1] is None


def test_rows_of_one_length_stay_a_plain_array_and_join_uneven_ones():
    def sample(row):
        def policy(obs, ctx):
            return Act(ctx.normal(2), {"ids": [row(t) for t in ctx.t.tolist()]})

        return Sampler(Walk, policy, max_path_length=2, seed=0).sample(1)

    even, uneven = sample(lambda t: [t, 7]), sample(lambda t: [7] * t)
    assert_same(even.agent_infos["ids"], np.array([[0, 7], [1, 7]]))
    joined = Paths.concatenate([even, uneven]).agent_infos["ids"]
    assert_same(list(joined), [np.array(row, int) for row in ([0, 7], [1, 7], [], [7])])


def test_a_policy_may_reuse_the_rows_of_its_extras():
    buffer, words = np.zeros(8, int), []

    def policy(obs, ctx):
        buffer[:], words[:] = ctx.t[0], ["word"] * ctx.t[0]
        rows = [buffer[:length] for length in range(1, 7)]
        return Act(np.zeros((6, 2)), {"ids": rows, "words": [words] * 6})

    with Collector(Walk, policy, num_envs=6, seed=0) as collector:
        extras = collector.collect(2).agent_infos
    assert not np.concatenate(extras["ids"][0]).any() and extras["words"][0, 0] == []


def test_a_list_with_too_few_rows_is_refused():
    sampler = Sampler(Walk, lambda o, c: Act(c.normal(2), {"ids": [[1], []]}), max_path_length=1)
    with pytest.raises(PolicyError, match="'ids' must have 3 rows, got 2"):
        sampler.sample(3)


def test_token_ids_as_actions_reach_an_env_in_one_form():
    class Reader:
        def reset(self, seed=None):
            return "prompt", {}

        def step(self, action):
            return "end", len(action), True, False, {"form": type(action).__name__}

    def policy(obs, ctx):
        return [[7] * (1 + int(2 * u)) for u in ctx.uniform()]

    found = []
    for size in 1, 2, 6:
        with Sampler(Reader, policy, max_path_length=1, num_envs=size, seed=0) as sampler:
            found.append(sampler.sample(6))
        assert set(found[-1].env_infos["form"]) == {"ndarray"}
        assert_same(found[0], found[-1])
