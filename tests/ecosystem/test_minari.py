import collections
import enum
import errno
import os
import signal

import gymnasium as gym
import numpy as np
import pytest
from helpers import posix_only, run
from zoo import Count, Echo, Script, Walk, noisy, zeros

import vecexec
from vecexec import Executor, Sampler, random_policy

minari = pytest.importorskip("minari")

pytestmark = pytest.mark.filterwarnings("ignore:.*is set to None", "ignore:.*env_spec")


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    return tmp_path


@pytest.fixture
def walker():
    return Sampler(Walk, noisy, max_path_length=5, seed=0)


def contents(folder):
    files = [file for file in folder.rglob("*") if file.is_file() and file.suffix != ".lock"]
    return {file: file.read_bytes() for file in files}


def test_minari_loads_back_what_was_exported():
    space = gym.spaces.Dict(
        image=gym.spaces.Box(0, 255, (32, 32, 3), np.uint8), text=gym.spaces.Text(4)
    )
    walks = Sampler(Walk, noisy, max_path_length=5).sample(3, tasks=[0.0, 1.0], task_ids=["a", "b"])
    echoes = Sampler(lambda: Echo(space), random_policy, max_path_length=2).sample(2)
    poles = Sampler("CartPole-v1", random_policy, max_path_length=15).sample(2)
    for name, paths, env in [
        ("walk", walks, Executor(Walk)),
        ("echo", echoes, Executor(Echo(space))),
        ("pole", poles, "CartPole-v1"),
    ]:
        paths.to_minari(f"test/{name}-v0", env)
        dataset = minari.load_dataset(f"test/{name}-v0")
        metadata = list(dataset.storage.get_episode_metadata(range(len(paths))))
        assert [(m["task_id"], m["seed"]) for m in metadata] == list(
            zip(paths.task_ids, paths.seeds)
        )
        for episode, path in zip(dataset, paths, strict=True):
            np.testing.assert_equal(episode.rewards, path["rewards"])
            assert (episode.terminations[-1], episode.truncations[-1]) == (
                path["terminated"],
                path["truncated"],
            )
            for key in space if name == "echo" else [...]:
                np.testing.assert_array_equal(episode.actions[key], path["actions"][key])
                np.testing.assert_array_equal(
                    episode.observations[key][:-1], path["observations"][key]
                )
                np.testing.assert_array_equal(
                    episode.observations[key][1:], path["next_observations"][key]
                )
            if name == "walk":
                np.testing.assert_equal(
                    episode.infos["nested"]["y"][1:], path["env_infos"]["nested"]["y"]
                )


Goal = collections.namedtuple("Goal", "data at")


def test_appending_keeps_tasks_trials_and_reset_infos():
    walker = Sampler(Walk, noisy, max_path_length=5, set_task=lambda env, task: None)
    tasks = [[{"goal": np.arange(2.0), "name": "far"}, 0.5], [Goal(b"ab", 2.0), "near"]]
    parts = [walker.sample(trials=2, trial_length=2, tasks=each) for each in tasks]
    for paths in parts:
        dataset = paths.to_minari("walk-v0", walker, append=True)
    assert (len(dataset), dataset.total_steps) == (16, sum(len(p.rewards) for p in parts))
    found = list(dataset.storage.get_episode_metadata(range(16)))
    ids = [(m["id"], m["export_id"], m["task_id"], m["trial_id"], m["position"]) for m in found]
    assert ids == [(i, i // 8 * 8, i // 4 % 2, i // 2 % 2, i % 2) for i in range(16)]
    stored = {"data": [97, 98], "at": 2.0}
    np.testing.assert_equal([m.get("task") for m in found[::4]], [*tasks[0], stored, "near"])
    starts = np.concatenate([paths.reset_infos["start"] for paths in parts]).tolist()
    assert [m["reset_infos"]["start"] for m in found] == starts
    assert [episode.infos["start"][0] for episode in dataset] == starts
    for episode, path in zip(dataset, [*parts[0], *parts[1]], strict=True):
        np.testing.assert_equal(episode.observations[:-1], path["observations"])
        np.testing.assert_equal(episode.infos["x"][1:], path["env_infos"]["x"])


def test_enum_members_are_exported_as_their_values():
    kind = enum.IntEnum("Kind", "FIRST MID")
    sampler = Sampler(
        lambda: Script(lambda t, k: {"info": {"k": kind(t)}}), zeros, max_path_length=2
    )
    assert sampler.sample(1).to_minari("kinds-v0", sampler)[0].infos["k"].tolist() == [0, 1, 2]


def test_a_failed_export_leaves_the_dataset_as_it_was(walker, root, monkeypatch):
    good, odd = walker.sample(3), walker.sample(3)
    odd.env_infos["odd"] = np.full(len(odd.rewards), None)
    with pytest.raises(TypeError, match="env_infos/odd"):
        odd.to_minari("walk-v0", walker)
    assert not (root / "walk-v0").exists()
    good.to_minari("walk-v0", walker)
    before = contents(root)
    with pytest.raises(ValueError, match="append=True"):
        good.to_minari("walk-v0", walker)
    with pytest.raises(TypeError, match="env_infos/odd"):
        odd.to_minari("walk-v0", walker, append=True)
    with pytest.raises(ValueError, match="actions must have the dataset's shapes"):
        Sampler(Count, zeros, max_path_length=1).sample(1).to_minari("walk-v0", walker, append=True)

    def interrupt(descriptor):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("os.fsync", interrupt)
        good.to_minari("walk-v0", walker, append=True)
    assert contents(root) == before
    assert len(good.to_minari("walk-v0", walker, append=True)) == 6


@posix_only
@pytest.mark.parametrize("moment", ["os.fsync", "pathlib.Path.replace"])
def test_a_dataset_survives_an_export_that_is_killed(walker, moment):
    good = walker.sample(3)
    good.to_minari("walk-v0", walker)
    run(f"""
        import os, pathlib, vecexec, zoo
        sampler = vecexec.Sampler(zoo.Walk, zoo.noisy, max_path_length=5)
        {moment} = lambda *_: os._exit(0)
        sampler.sample(40).to_minari("walk-v0", sampler, append=True)
        raise SystemExit("it was not killed")
    """)
    assert len(list(minari.load_dataset("walk-v0"))) == 3
    dataset = good.to_minari("walk-v0", walker, append=True)
    assert [each.rewards.tolist() for each in dataset] == [p["rewards"].tolist() for p in good] * 2


@posix_only
def test_a_full_disk_raises_an_os_error_and_leaves_the_dataset_whole(walker, root):
    """A limit on the size of files stands in for the disk. HDF5 could crash, hence the process."""
    walker.sample(30).to_minari("walk-v0", walker)
    before = contents(root)
    size = max(map(len, before.values()))
    # The room ends in a new dataset, in the draft of an append, and in the dataset itself.
    limits = [("new-v0", size // 30), ("walk-v0", size // 30), ("walk-v0", size + 5000)]
    run(f"""
        import resource, pytest, vecexec, zoo
        sampler = vecexec.Sampler(zoo.Walk, zoo.noisy, max_path_length=5)
        paths = sampler.sample(5)
        _, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
        for name, limit in {limits}:
            resource.setrlimit(resource.RLIMIT_FSIZE, (limit, hard_limit))
            with pytest.raises(OSError) as caught:
                paths.to_minari(name, sampler, append=True)
            assert caught.value.errno == {errno.EFBIG}
    """)
    assert contents(root) == before
    assert len(walker.sample(5).to_minari("walk-v0", walker, append=True)) == 35


def test_an_export_of_many_megabytes_keeps_each_episode_with_its_metadata():
    space = gym.spaces.Box(0, 1, (100_000,))
    with Sampler(lambda: Echo(space), random_policy, max_path_length=2) as sampler:
        paths = sampler.sample(7)
    for _ in range(2):
        dataset = paths.to_minari("echo-v0", sampler, append=True)
    found = dataset.storage.get_episode_metadata(range(14))
    assert [each["trial_id"] for each in found] == paths.trial_ids.tolist() * 2
    for episode, path in zip(dataset, [*paths, *paths], strict=True):
        np.testing.assert_array_equal(episode.actions, path["actions"])


def test_what_does_not_fit_is_refused_before_there_is_a_dataset(walker, root):
    paths = walker.sample(1)
    with pytest.raises(ValueError, match=r"observations must have the dataset's shapes \(6,\)"):
        paths.to_minari("walk-v0", "Acrobot-v1")
    with pytest.raises(ValueError, match="dataset_id must be a name and a version"):
        paths.to_minari("walk", walker)
    with pytest.raises(TypeError, match="env must be an id"):
        paths.to_minari("walk-v0", lambda: Walk())
    assert not contents(root)


def test_states_and_the_ends_inside_trials_are_kept_and_odd_tasks_refused():
    settings = {"set_task": lambda env, task: None, "get_state": vecexec.states.get_classic}
    with Sampler(
        "CartPole-v1", vecexec.random_policy, max_path_length=14, seed=0, **settings
    ) as it:
        paths = it.sample(trials=1, trial_length=6, tasks=[{"wind": None}])
    with pytest.raises(TypeError, match=r"task/wind is NoneType.*drop=\['tasks'\]"):
        paths.to_minari("cart-v0", it)
    (episode,) = paths.join_trials().to_minari("cart-v0", it, drop=["tasks"])
    ends = paths.lengths.cumsum() - 1
    assert 0 < paths.terminated.sum() < 6
    assert episode.terminations.nonzero()[0].tolist() == ends[paths.terminated].tolist()
    assert (episode.terminations | episode.truncations).nonzero()[0].tolist() == ends.tolist()
    np.testing.assert_equal(episode.infos["states"][:-1], paths.states)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_first_export_that_is_killed_does_not_block_the_next(number):
    from minari.dataset._storages.hdf5_storage import HDF5Storage

    with Sampler("CartPole-v1", vecexec.random_policy, max_path_length=5) as sampler:
        paths = sampler.sample(3)
    if not (pid := os.fork()):
        HDF5Storage.update_episode_metadata = lambda *_: signal.raise_signal(number)
        paths.to_minari("cart-v0", sampler)
        os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == -number
    assert number == signal.SIGKILL or not minari.list_local_datasets()
    assert len(paths.to_minari("cart-v0", sampler)) == 3


def test_tasks_outlast_combine_datasets():
    pytest.importorskip("minari", "0.6")  # older releases drop the options and the seeds
    tasks = [{"goal": (1, 2)}, {"goal": (3, 4)}]
    with Sampler("vecexec/DarkRoom-v0", vecexec.random_policy, max_path_length=3) as sampler:
        parts = [
            sampler.sample(1, tasks=[task]).to_minari(f"part{i}-v0", "vecexec/DarkRoom-v0")
            for i, task in enumerate(tasks)
        ]
    found = minari.combine_datasets(parts, "both-v0").storage.get_episode_metadata([0, 1])
    np.testing.assert_equal([each["options"]["vecexec"]["task"] for each in found], tasks)
