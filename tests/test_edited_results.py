"""After a user has edited paths or a rollout, what is derived from them is right or raises."""

import copy
import dataclasses
import io
import pickle

import numpy as np
import pytest
from helpers import assert_same
from zoo import Walk

from vecexec import Collector, Normalizer, Paths, Sampler


def noisy(obs, ctx):
    return ctx.normal(2)


def paths():
    with Sampler(Walk, noisy, max_path_length=5, seed=0) as sampler:
        return sampler.sample(30)


def rollout(steps=12):
    with Collector(Walk, noisy, num_envs=3, max_path_length=5, seed=0) as collector:
        return collector.collect(steps)


def reloaded(data):
    data.save(file := io.BytesIO())
    return Paths.load(io.BytesIO(file.getvalue()))


def in_place(data):
    data.observations[...] += 100
    return data


def assigned(data):
    data.observations = data.observations + 100
    return data


def one_row_assigned(data):
    data.observations = data.observations.copy()
    data.observations[1] = 0
    return data


def replaced(data):
    return dataclasses.replace(data, observations=data.observations + 100)


COPIES = [lambda data: data, copy.deepcopy, lambda data: pickle.loads(pickle.dumps(data))]
OF_PATHS = [
    reloaded,
    lambda p: p[:],
    lambda p: Paths.concatenate([p[:3], p[3:]]),
    Paths.join_trials,
]


@pytest.mark.parametrize("has_read", [False, True])
@pytest.mark.parametrize("edit", [in_place, assigned, one_row_assigned, replaced])
@pytest.mark.parametrize(("make", "copies"), [(paths, COPIES + OF_PATHS), (rollout, COPIES)])
def test_an_edit_of_observations_alone_raises(make, copies, edit, has_read):
    data = make()
    if has_read:
        assert data.next_observations.shape == data.observations.shape
    data = edit(data)
    for each in copies:
        with pytest.raises(ValueError, match=r"would mix.*map_observations"):
            _ = each(data).next_observations
    if make is paths:
        assert "next_observations" not in {**data[0], **data.padded()}
    else:
        with pytest.raises(ValueError, match="critic's input would mix"):
            data.advantages(data.rewards, lambda obs: obs[:, 0])


def test_paths_follow_an_edit_of_both_fields_and_notice_the_next_of_one():
    data = paths()
    raw = data.next_observations.copy()
    data.observations += 100
    data.final_observations = data.final_observations + 100
    for each in COPIES + OF_PATHS:
        assert_same(each(data).next_observations, raw + 100)
    batch = data.padded()
    assert_same(batch["next_observations"][batch["mask"]], raw + 100)
    with pytest.raises(ValueError, match="would mix"):
        _ = assigned(data).next_observations


@pytest.mark.parametrize("is_in_place", [False, True])
def test_next_observations_that_the_user_has_changed_are_kept(is_in_place):
    data = paths()
    expected = -data.next_observations
    if is_in_place:
        data.next_observations[...] = expected
    else:
        data.next_observations = expected
    for each in COPIES + OF_PATHS:
        assert_same(each(data).next_observations, expected)
    batch = data.padded()
    assert_same(batch["next_observations"][batch["mask"]], expected)
    assert_same(np.concatenate([path["next_observations"] for path in data]), expected)
    assert_same(Paths.concatenate([paths(), data]).next_observations, np.r_[-expected, expected])
    assert_same(data.map_observations(np.negative).next_observations, -expected)


@pytest.mark.parametrize("make", [paths, rollout, lambda: rollout(steps=2)])
def test_map_observations_reaches_every_observation(make):
    data, normalizer = make(), Normalizer()
    normalizer.update(data)
    mapped = data.map_observations(lambda obs: {"seen": normalizer(obs)})
    assert_same(mapped.observations["seen"], normalizer(data.observations))
    assert_same(mapped.next_observations["seen"], normalizer(data.next_observations))
    assert_same(data.observations, make().observations)
    with pytest.raises(ValueError, match=r"function must return arrays of \d+ rows"):
        data.map_observations(np.mean)


@pytest.mark.parametrize("make", [paths, rollout])
@pytest.mark.parametrize("form", [list, np.array])
def test_observations_may_be_mapped_to_text(make, form):
    def text(rows):
        return form([f"at {row[0]}" for row in rows])

    expected = [f"at {x}" for x in make().next_observations[..., 0].flat]
    assert make().map_observations(text).next_observations.ravel().tolist() == expected


def test_the_fields_can_be_pickled_as_a_dict():
    fields = pickle.loads(pickle.dumps(dataclasses.asdict(rollout())))
    assert_same(fields["observations"], rollout().observations)


def test_the_critic_gets_mapped_observations():
    raw = rollout()
    mapped = raw.map_observations(lambda obs: obs + 100)
    values = mapped.observations[..., 0]
    expected = raw.advantages(values, lambda obs: obs[:, 0] + 100)
    assert_same(mapped.advantages(values, lambda obs: obs[:, 0]), expected)


def test_a_trainers_changes_do_not_reach_what_the_policy_saw():
    data, expected = rollout(), rollout()
    data.rewards *= 0.1
    data = dataclasses.replace(data, actions=data.actions + 1).map_observations(np.abs)
    for name in ("prev_rewards", "prev_actions", "prev_dones"):
        assert_same(getattr(data, name), getattr(expected, name))


@pytest.mark.parametrize("make", [paths, rollout])
def test_to_torch_makes_next_observations_when_they_are_read(make):
    torch = pytest.importorskip("torch")
    data = make()
    for read in (dict, lambda b: {**b}, lambda b: dict(b.items()), lambda b: b.copy()):
        assert torch.is_tensor(read(data.to_torch())["next_observations"])
    batch, unread = data.to_torch(), data.to_torch()
    assert batch.get("next_observations") is batch.pop("next_observations")
    edited = assigned(data).to_torch()
    assert "next_observations" not in edited and edited.get("next_observations") is None
    with pytest.raises(ValueError, match="would mix"):
        edited["next_observations"]
    with pytest.raises(ValueError, match="edited since to_torch"):
        unread["next_observations"]
