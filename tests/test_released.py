"""A seed keeps giving the data that it gave in a release, and what a release stored loads."""

import dataclasses
import json
import pickle
import sys

import numpy as np
import pinned
import pytest
from helpers import ROOT

import vecexec

PINS = json.loads(pinned.FILE.read_text())
ANYWHERE = [name for name, (_, _, anywhere) in pinned.RUNS.items() if anywhere]


def test_every_run_is_pinned():
    assert PINS.keys() == pinned.RUNS.keys()


@pytest.mark.parametrize("name", pinned.RUNS)
def test_a_run_in_the_caller_gives_what_was_released(name):
    assert pinned.digest(name) == PINS[name]


@pytest.mark.parametrize("name", ANYWHERE)
def test_a_run_in_workers_gives_what_was_released(name, pool):
    assert pinned.digest(name, pool) == PINS[name]


def test_an_id_without_a_version_means_what_it_does_to_gymnasium():
    with vecexec.Executor("vecexec/HalfCheetahVel") as envs:
        assert envs.envs[0].spec.id == "vecexec/HalfCheetahVel-v1"


def test_public_names_pickle_as_themselves():
    for name in set(vecexec.__all__) - {"envs", "states", "tasks", "testing"}:
        assert pickle.dumps(getattr(vecexec, name), 0).startswith(f"cvecexec\n{name}\n".encode())


def stored(file, name):
    return json.loads((ROOT / "tests" / "data" / file).read_text())[name]


def unpickled(release, name):
    if np.__version__.startswith("1."):
        pytest.skip("NumPy 2 wrote these arrays")
    return pickle.loads(stored(f"pickles-{release}.json", name).encode("latin-1"))


def test_paths_pickled_by_the_first_release_load():
    paths = unpickled("4c8a214", "paths")
    assert type(paths) is vecexec.Paths and paths.lengths.tolist() == [2, 2]
    assert paths.returns().tolist() == [2, 2]


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="its tasks hold Python 3.11's code")
def test_paths_pickled_by_the_second_release_load_with_all_their_tasks():
    paths = unpickled("cdbad78", "paths")
    assert paths.rewards.sum() == pytest.approx(-2.037511509948891)
    for each in (paths, pickle.loads(pickle.dumps(paths))):
        plain, of_the_script, function, draw = each.tasks.values()
        assert (plain, of_the_script.twice(), function()) == ({"goal": 1}, 3.0, 2)
        assert 0 <= draw() < 1


def test_a_pickled_rollout_loads():
    rollout = unpickled("cdbad78", "rollout")
    assert type(rollout) is vecexec.Rollout and rollout.tasks.keys() <= {0, 1}
    assert rollout.next_observations.sum() == pytest.approx(1.3635282109324247)
    assert rollout.prev_actions.sum() == pytest.approx(0.37702532301229036)
    assert rollout.summary()["return_mean"] == pytest.approx(-0.3914111119185019)


@pytest.mark.parametrize("name", ["paths", "rollout"])
def test_pickles_of_the_third_release_load_with_a_task_that_draws(name):
    data = unpickled("dbda17d", name)
    assert data.tasks[0]["draw"].__self__ is np.random.uniform.__self__
    assert data.next_observations.shape == data.observations.shape


def test_a_pickle_of_the_third_release_follows_later_edits():
    paths = unpickled("dbda17d", "paths")
    raw = paths.next_observations.copy()
    state = paths.__getstate__() | {"next_observations": raw}  # as `padded` left it then
    (loaded := object.__new__(vecexec.Paths)).__setstate__(state)
    loaded.observations += 100
    loaded.final_observations += 100
    assert np.array_equal(loaded.next_observations, raw + 100)


def wander(obs, ctx):
    return ctx.uniform(2) / 10


def test_a_samplers_checkpoint_of_version_1_loads():
    with vecexec.Sampler("vecexec/PointNavigation-v0", wander, max_path_length=3) as sampler:
        sampler.load_state_dict(stored("checkpoints-v1.json", "sampler"))
        assert sampler.sample(2).rewards.sum() == pytest.approx(-1.0186554606274911)


@pytest.mark.parametrize("saved_again", [False, True])
def test_a_collectors_checkpoint_of_version_1_keeps_its_task_ids(saved_again):
    @dataclasses.dataclass
    class Goal:
        x: float

    settings = {"num_envs": 4, "max_path_length": 2, "set_task": lambda env, task: None}
    settings["tasks"] = [7, Goal(1.5), set("abc")]
    with vecexec.Collector("vecexec/PointNavigation-v0", wander, **settings) as collector:
        state = stored("checkpoints-v1.json", "collector")
        # Its release ran these trials again, and gave the data below. Now the next ones come.
        collector.load_state_dict({**state, "trials": [trial - 1 for trial in state["trials"]]})
        if saved_again:
            collector.load_state_dict(json.loads(json.dumps(collector.state_dict())))
        rollout = collector.collect(6)
        assert rollout.task_ids[::2].tolist() == [[3, 1, 3, 1], [3, 2, 2, 3], [1, 2, 3, 2]]
        assert rollout.rewards.sum() == pytest.approx(-2.962074948725822)
        collector.tasks = [7, Goal(2.5), set("abc")]
        assert collector.collect(20).tasks.keys() == {1, 3, 4}


@pytest.mark.parametrize(
    ("version", "ids", "total"),
    [
        (2, [[3, 3], [2, 2], [0, 2]], -9.535598509730043),
        (3, [[2, 1], [2, 0], [0, 1]], -10.364721593839452),
    ],
)
def test_a_collectors_later_checkpoints_load(version, ids, total):
    settings = {"num_envs": 2, "max_path_length": 2, "tasks": [[0, 1], [1, 1], [0.5, 0]]}
    with vecexec.Collector("vecexec/PointNavigation-v0", wander, **settings) as collector:
        state = stored(f"checkpoints-v{version}.json", "collector")
        collector.load_state_dict(state)
        rollout = collector.collect(6)
        assert rollout.task_ids[::2].tolist() == ids
        assert rollout.rewards.sum() == pytest.approx(total)
        collector.load_state_dict(state)
        settings["tasks"][2][0] = 0.25  # its id stands for what it was
        assert 2 not in collector.collect(40).tasks


def test_the_checkpoints_of_a_normalizer_and_a_reward_scaler_of_version_1_load():
    normalizer, scaler = vecexec.Normalizer(), vecexec.RewardScaler()
    normalizer.load_state_dict(stored("checkpoints-v1.json", "normalizer"))
    scaler.load_state_dict(stored("checkpoints-v1.json", "reward scaler"))
    assert normalizer(np.array([[3.0, 2.0]]))[0] == pytest.approx([1, -0.99981878])
    assert scaler(np.ones((1, 2)))[0] == pytest.approx([7.63691518] * 2)
