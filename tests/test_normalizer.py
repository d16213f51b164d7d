import json
import tracemalloc

import numpy as np
import pytest
from helpers import assert_same
from zoo import Count, Walk, zeros

import vecexec
from vecexec import Collector, Normalizer, RewardScaler, Sampler


def test_it_gives_what_the_statistics_of_all_updates_give():
    data = np.random.default_rng(0).normal(3, [1, 20], (300, 2)).astype(np.float32)
    tree, normalizer = {"a": data, "b": (data[:, 0].astype(int),)}, Normalizer(clip=2)
    assert_same(normalizer(tree)["a"], data)
    for part in (slice(100), slice(100, None)):
        normalizer.update({"a": data[part], "b": (tree["b"][0][part],)})
    found = normalizer(tree)
    np.testing.assert_allclose(
        found["a"], ((data - data.mean(0)) / data.std(0)).clip(-2, 2), atol=1e-4
    )
    assert found["a"].dtype == found["b"][0].dtype == np.float32
    resumed = Normalizer()
    resumed.load_state_dict(json.loads(json.dumps(normalizer.state_dict())))
    assert_same(resumed(tree), found)


def test_bad_batches_change_nothing():
    normalizer = Normalizer()
    normalizer.update({"a": np.ones((2, 3)), "b": np.ones(2)})
    state = normalizer.state_dict()
    for batch, message in (
        ({"a": np.ones((2, 3)), "b": np.array([1, np.nan])}, r"batch\['b'\] must be finite"),
        ({"a": np.ones((2, 4)), "b": np.ones(2)}, r"must have rows of shape \(3,\)"),
        (np.ones((2, 3)), "batch must have"),
    ):
        with pytest.raises(ValueError, match=message):
            normalizer.update(batch)
    with pytest.raises(ValueError, match="newer than this release"):
        normalizer.load_state_dict({**state, "version": 2})
    assert normalizer.state_dict() == state


def test_it_is_frozen_while_data_is_collected_and_follows_into_workers(workers, policy_in):
    def train(**layout):
        normalizer = Normalizer()
        with Collector(Walk, lambda obs, ctx: normalizer(obs), num_envs=3, seed=0, **layout) as c:
            for _ in range(3):
                rollout = c.collect(5)
                assert_same(rollout.actions, normalizer(rollout.observations))
                normalizer.update(rollout)
        return normalizer.state_dict()

    assert train(workers=workers, policy_in=policy_in) == train()


DATA = np.random.default_rng(0).normal([0, 50], [1, 9], (60, 2))


@pytest.mark.parametrize(
    ("batches", "batch_dims"), [(DATA, 0), ([DATA], 1), ([DATA.reshape(6, 10, 2)], 2)]
)
def test_the_first_update_must_say_what_an_observation_is(batches, batch_dims):
    normalizer = Normalizer()
    if batch_dims != 1:
        with pytest.raises(ValueError, match=r"cannot tell.*batch_dims=0"):
            normalizer.update(batches[0])
    normalizer.update(batches[0], batch_dims=batch_dims)
    for batch in batches[1:]:
        normalizer.update(batch)
    np.testing.assert_allclose(normalizer(DATA), (DATA - DATA.mean(0)) / DATA.std(0), atol=1e-6)
    with pytest.raises(ValueError, match=r"shape \(2,\), as the first update had, got \(60, 2\)"):
        normalizer.update(DATA, batch_dims=0)


def test_one_observation_with_a_matrix_is_not_taken_for_rows():
    with pytest.raises(ValueError, match="must agree in their first"):
        Normalizer().update({"grid": np.ones((5, 5)), "at": np.ones(2)})


def test_rewards_are_scaled_by_the_spread_of_their_running_sum():
    sums = np.array([1, 2.5, 2.25, 3.125] * 3)  # of the rewards 1, 2, 1, 2 in a trial
    by_rollouts, by_paths = RewardScaler(0.5), RewardScaler(0.5)
    with Collector(Count, zeros, num_envs=1, trial_length=2, tasks=[2]) as collector:
        for steps in (3, 9):
            resumed = RewardScaler()
            resumed.load_state_dict(json.loads(json.dumps(by_rollouts.state_dict())))
            by_rollouts = resumed
            by_rollouts.update(collector.collect(steps))
    with Sampler(Count, zeros, max_path_length=9) as sampler:
        by_paths.update(sampler.sample(trials=3, trial_length=2, tasks=[2]))
    for scaler in (by_rollouts, by_paths):
        np.testing.assert_allclose(scaler([1.0, -100.0]), [1 / sums.std(), -10], rtol=1e-3)


def test_an_update_takes_little_more_memory_than_its_images():
    images = np.random.default_rng(0).integers(256, size=(300, 42, 42, 4), dtype=np.uint8)
    normalizer = vecexec.Normalizer()
    tracemalloc.start()
    normalizer.update(images, batch_dims=1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < images.nbytes
    expected = (images[:2] - images.mean(0)) / images.std(0)
    np.testing.assert_allclose(normalizer(images[:2]), expected, atol=1e-4)


def test_a_scaler_keeps_rewards_until_it_knows_their_scale():
    np.testing.assert_allclose(RewardScaler()(np.array([50.0, 200.0])), [50, 200])


@pytest.mark.parametrize("value", [None, np.nan, np.inf, -1.0])
def test_a_checkpoint_with_an_impossible_variance_is_refused(value):
    normalizer, scaler = Normalizer(), RewardScaler()
    normalizer.update(np.arange(6.0).reshape(3, 2))
    first, second = normalizer.state_dict(), scaler.state_dict()
    first["statistics"]["batch"]["var"][0] = second["var"] = value
    for each, state in ((normalizer, first), (scaler, second)):
        before = each.state_dict()
        with pytest.raises(ValueError, match="finite var"):
            each.load_state_dict(state)
        assert each.state_dict() == before


def test_observations_far_from_zero_get_a_variance_of_one():
    batch = {"far": np.random.default_rng(0).normal(1e4, 1, (1000, 1)), "none": np.zeros((1000, 0))}
    normalizer = Normalizer()
    normalizer.update(batch)
    assert normalizer(batch)["far"].std() == pytest.approx(1)
