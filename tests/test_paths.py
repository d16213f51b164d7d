import collections
import dataclasses
import enum
import io
import itertools
import json
import os
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest
from helpers import assert_same, posix_only
from zoo import Count, Script, Walk, noisy, zeros

import vecexec
from vecexec import Collector, Paths, Sampler


@pytest.fixture
def paths():
    """Rewards [1, 2] (terminated) and [1, 2, 3] (truncated)."""
    return Sampler(Count, zeros, max_path_length=3).sample(1, tasks=[2, 9], task_ids=["a", "b"])


def with_infos(script, steps=2):
    return Sampler(
        lambda: Script(lambda t, k: {"info": script(t)}), zeros, max_path_length=steps, seed=0
    ).sample(1)


def test_indexing(paths):
    assert set(paths[0]) == {
        *("observations", "actions", "rewards", "next_observations", "env_infos", "agent_infos"),
        *("task_id", "terminated", "truncated"),
    }
    assert [p["task_id"] for p in paths] == ["a", "b"] and paths[-1]["truncated"] is True
    assert paths[::-1].rewards.tolist() == paths[[1, 0]].rewards.tolist() == [1, 2, 3, 1, 2]
    assert paths.next_observations[:, 0].tolist() == [1, 2, 1, 2, 3]
    assert_same(paths[paths.truncated], paths.by_task()["b"])
    assert_same(Paths.concatenate([paths[:1], paths[:0], paths[1:]]), paths)
    assert len(paths[:0].returns()) == len(paths[:0].next_observations) == 0
    with pytest.raises(IndexError):
        paths[2]


def test_returns_and_advantages_match_sums_by_hand(paths):
    assert paths.returns().tolist() == [3, 6]
    assert paths.returns(0.5).tolist() == [2, 2.75]
    assert paths.returns_to_go(0.5).tolist() == [2, 2, 2.75, 3.5, 3]
    assert paths.returns_to_go(0.5, [100, 8]).tolist() == [2, 2, 3.75, 5.5, 7]
    # Errors: 1 + 2/2 - 1, 2 + 0 - 2 (no bootstrap); 1 + 4/2 - 3, 2 + 6/2 - 4, 3 + 8/2 - 6.
    advantages = paths.advantages([1, 2, 3, 4, 6], [100, 8], discount=0.5, gae_lambda=0.5)
    assert advantages.tolist() == [1, 0, 0.3125, 1.25, 1]
    with pytest.raises(ValueError, match=r"values must have shape \(5,\)"):
        paths.advantages(np.zeros((5, 1)), [0, 0])


def test_padding(paths):
    padded = paths.padded()
    assert padded["rewards"].tolist() == [[1, 2, 0], [1, 2, 3]]
    assert padded["mask"].tolist() == [[True, True, False], [True] * 3]
    assert padded["next_observations"].shape == (2, 3, 2)


def test_padding_to_a_length_gives_that_shape_and_never_cuts_a_path(paths):
    padded = paths.padded(4)
    assert padded["rewards"].tolist() == [[1, 2, 0, 0], [1, 2, 3, 0]]
    assert padded["mask"].sum(1).tolist() == [2, 3]
    assert padded["next_observations"].shape == (2, 4, 2)
    assert_same(paths.padded(3), paths.padded())
    assert paths[:0].padded(4)["mask"].shape == (0, 4)
    with pytest.raises(ValueError, match=r"length must be at least 3, .* got 2"):
        paths.padded(2)
    with pytest.raises(TypeError, match="length must be an integer"):
        paths.padded(4.0)


def test_tensors_take_a_length_too(paths):
    torch = pytest.importorskip("torch")
    batch = paths.to_torch("cpu", torch.float64, length=5)
    assert batch["mask"].shape == batch["next_observations"].shape[:2] == (2, 5)
    assert batch["observations"].dtype == torch.float64


def test_trials_join_and_give_the_adaptation_curve():
    sampler = Sampler(Walk, noisy, max_path_length=4, seed=0)
    paths = sampler.sample(trials=2, trial_length=3, tasks=[0.0, 1.0])
    joined = paths.join_trials()
    assert joined.lengths.tolist() == paths.lengths.reshape(4, 3).sum(1).tolist()
    assert (joined.task_ids.tolist(), joined.trial_ids.tolist()) == ([0, 0, 1, 1], [0, 1, 0, 1])
    assert_same(joined.final_observations, paths.final_observations[2::3])
    assert joined.padded()["episode_ends"].sum(1).tolist() == [3] * 4
    np.testing.assert_allclose(paths.returns_by_position(), paths.returns().reshape(4, 3).mean(0))


def test_concatenation_masks_and_widens_infos():
    both = Paths.concatenate(
        [with_infos(lambda t: {"a": t, "b": "x"}), with_infos(lambda t: {"a": 0.5})]
    )
    assert both.env_infos["a"].tolist() == [1, 2, 0.5, 0.5] and "_a" not in both.env_infos
    assert both.env_infos["_b"].tolist() == [True, True, False, False]
    with pytest.raises(ValueError, match="agree in actions"):
        Paths.concatenate([both, Sampler(Walk, noisy, max_path_length=1).sample(1)])


def test_repr_summarizes(paths):
    assert "2 paths of 2 tasks, 5 steps" in repr(paths) and "float32[2]" in repr(paths)


def rich(t):
    values = {"ragged": np.arange(t, dtype=np.int16), "text": "é" * t, "none": None, 7: t}
    return values | {
        "deep": {"mixed": [1.5, (b"\0", {"k": np.float32(t)}), 2**70][t % 3]},
        "a/b": 1j,
    }


def test_everything_but_objects_is_saved(tmp_path):
    paths = with_infos(rich, 3)
    for file in (tmp_path / "no-suffix", io.BytesIO()):
        paths.save(file)
        getattr(file, "seek", int)(0)
        assert_same(Paths.load(file), paths)
    assert_same(pickle.loads(pickle.dumps(paths)), paths)


def test_a_file_of_version_1_still_opens():
    loaded = Paths.load(Path(__file__).parent / "data" / "paths-v1.npz")
    assert_same(loaded, with_infos(rich, 3))
    assert loaded.tasks is None


def test_a_file_of_version_2_still_opens():
    loaded = Paths.load(Path(__file__).parent / "data" / "paths-v2.npz")
    expected = with_tasks(STORABLE).join_trials()
    assert_same(loaded, expected)
    assert_same((loaded.tasks, loaded.terminals), (expected.tasks, expected.terminals))


def test_a_file_of_version_3_still_opens():
    """It holds the second slice of two episodes of five steps."""
    loaded = Paths.load(Path(__file__).parent / "data" / "paths-v3.npz")
    assert loaded.lengths.tolist() == [2, 1, 2, 1]
    assert (loaded.summary()["length_mean"], loaded.summary()["return_mean"]) == (5, 15)


LEVELS = [Path("levels/a.xml"), {"level": Path("levels/é b.xml")}]


def test_a_file_of_version_4_still_opens():
    loaded = Paths.load(Path(__file__).parent / "data" / "paths-v4.npz")
    assert_same(loaded, with_tasks(LEVELS))
    assert loaded.tasks == dict(enumerate(LEVELS))


def test_tasks_that_name_files_are_saved_and_only_they_need_version_4():
    def version(paths):
        paths.save(stream := io.BytesIO())
        return json.loads(np.load(io.BytesIO(stream.getvalue()))["manifest"].tobytes())["version"]

    paths = with_tasks(LEVELS)
    assert reloaded(paths).tasks == dict(enumerate(LEVELS))
    assert Paths.concatenate([paths, reloaded(paths)]).tasks == paths.tasks
    assert (version(paths), version(with_tasks(STORABLE))) == (4, 3)


def test_a_failed_save_leaves_the_old_file(tmp_path, paths, monkeypatch):
    file = tmp_path / "paths.npz"
    paths.save(file)
    odd = with_infos(lambda t: {"fine": t, "deep": {"odd": range(t)}})
    with pytest.raises(TypeError, match=r"drop=\['env_infos/deep/odd'\]"):
        odd.save(file)
    with pytest.raises(ValueError, match="drop must name"):
        odd.save(file, drop=["typo"])
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("os.fsync", lambda _: 1 / 0)
        odd.save(file, drop=["deep"])
    assert list(tmp_path.iterdir()) == [file]
    assert_same(Paths.load(file), paths)
    odd.save(file, drop=["env_infos/deep/odd"])
    assert_same(Paths.load(file).env_infos, {"fine": np.array([1, 2], np.int64), "deep": {}})


class Bomb:
    def __reduce__(self):
        return pytest.fail, ("unpickled",)


def test_bad_files_name_their_cause(tmp_path, paths):
    file = tmp_path / "paths.npz"
    paths.save(file)
    whole, arrays = file.read_bytes(), dict(np.load(file))
    manifest = json.loads(arrays["manifest"].tobytes())
    newer = np.frombuffer(json.dumps({**manifest, "version": 5}).encode(), np.uint8)
    for write, message in [
        *((lambda n=n: file.write_bytes(whole[:n]), "truncated") for n in (0, 10, 999, -1)),
        (lambda: file.write_bytes(pickle.dumps(Bomb())), "not an npz file"),
        (lambda: np.savez(file, a=np.zeros(1)), "not one from Paths.save"),
        (lambda: np.savez(file, **{**arrays, "manifest": newer}), "version 5.*Upgrade"),
        (lambda: np.savez(file, **{**arrays, "rewards": np.array([Bomb()])}), "pickle"),
        (lambda: np.savez(file, **{**arrays, "rewards": np.zeros(2)}), "2 rows instead of 5"),
    ]:
        write()
        with pytest.raises(ValueError, match=message):
            Paths.load(file)


STORABLE = [0.5, {"goal": np.arange(2.0), "name": "far"}, (1, [None, b"x"]), np.float32(2)]


def with_tasks(tasks, **arguments):
    def make():
        return Script(lambda t, k: {"done": t == 2})

    sampler = Sampler(make, zeros, max_path_length=3, seed=0)
    return sampler.sample(trials=1, trial_length=2, tasks=tasks, **arguments)


def test_terminals_mark_terminations_and_not_truncations(paths):
    assert paths.terminals.tolist() == [False, True, False, False, False]
    joined = with_tasks([1, 2]).join_trials()
    for each in (joined, joined[::-1], Paths.concatenate([joined[:1], joined[1:]])):
        assert each.terminals.tolist() == [False, True] * 4
    del joined._terminals  # as an older release has stored them
    with pytest.raises(ValueError, match="did not keep"):
        _ = joined.terminals


@pytest.mark.parametrize("key", ["success", "is_success"])
def test_a_path_is_a_success_if_any_step_was(paths, key):
    def script(t, task):
        return {"info": {key: float(t == task)} if task else {}}

    sampler = Sampler(lambda: Script(script), zeros, max_path_length=3)
    some = sampler.sample(1, tasks=[2, 9, 0, 3])
    assert some.successes().tolist() == [True, False, False, True]
    assert some.summary()["success_rate"] == 0.5
    assert not len(some[:0].successes())
    with pytest.raises(ValueError, match='a flag "success" or "is_success", got the keys'):
        paths.successes()


@pytest.mark.parametrize("unknown", [[np.nan], [np.nan, None]])
def test_nan_is_no_success(unknown):
    def script(t, task):
        return {"info": {"success": 1.0 if t == task else unknown[t % len(unknown)]}}

    settings = {"max_path_length": 3, "num_envs": 1}
    sampler = Sampler(lambda: Script(script), zeros, **settings)
    assert sampler.sample(1, tasks=[2, 9]).successes().tolist() == [True, False]
    collector = Collector(lambda: Script(script), zeros, tasks=[9], **settings)
    assert collector.collect(6).summary()["success_rate"] == 0


def test_the_summary_is_flat_floats(paths):
    returns = {"return_mean": 4.5, "return_std": 1.5, "return_min": 3, "return_max": 6}
    others = {"steps": 5, "episodes": 2, "length_mean": 2.5, "termination_rate": 0.5}
    assert paths.summary() == returns | others
    assert set(map(type, paths.summary().values())) == {float}
    assert paths[:0].summary() == {"steps": 0, "episodes": 0}


def test_tasks_are_copies_by_id_and_follow_selections(paths):
    given = [{"k": 1}, {"k": 2}]
    numbered = with_tasks(given)
    given[0]["k"] = 9
    assert numbered.tasks == {0: {"k": 1}, 1: {"k": 2}} == numbered.join_trials().tasks
    assert paths.tasks == {"a": 2, "b": 9} and paths.by_task()["b"].tasks == {"b": 9}
    assert dataclasses.replace(paths, rewards=paths.rewards * 2).tasks == paths.tasks
    assert with_tasks(None).tasks is None is paths[:0].tasks


def test_concatenating_keeps_different_tasks_apart():
    def joined(*parts):
        return Paths.concatenate(parts).tasks

    first = with_tasks([np.zeros(2), np.ones(2)])
    assert_same(joined(first, with_tasks([np.zeros(2)])), first.tasks)
    other = with_tasks([0.5])
    both = Paths.concatenate([first, other, other])
    assert_same(both.tasks, {**first.tasks, 2: 0.5})
    assert [len(each) for each in both.by_task().values()] == [2, 2, 4]
    assert len(Paths.concatenate([first, with_tasks(None)]).by_task()) == 3
    labelled = Paths.concatenate([reloaded(with_tasks([k], task_ids=[7])) for k in (1, 2)])
    assert list(labelled.by_task()) == [7] and labelled.tasks is None
    assert list(joined(first, with_tasks([5], task_ids=[7]))) == [0, 1, 7]
    assert with_tasks([1, 2], task_ids=["a", "a"]).tasks is None


def test_a_task_that_needs_pickle_is_refused_for_a_file_and_kept_in_a_pickle(tmp_path):
    paths = with_tasks([*STORABLE, {"at": np.ones(3), "reward": lambda: 7}])
    with pytest.raises(TypeError, match=r"tasks holds function.*drop=\['tasks'\]"):
        paths.save(tmp_path / "paths.npz")
    paths.save(tmp_path / "paths.npz", drop=["tasks"])
    assert Paths.load(tmp_path / "paths.npz").tasks is None
    assert pickle.loads(pickle.dumps(paths)).tasks[4]["reward"]() == 7


def test_enum_members_are_saved_as_their_values(tmp_path):
    kind, side = enum.IntEnum("Kind", "FIRST MID"), enum.Enum("Side", {"LEFT": "l"})
    paths = with_infos(lambda t: {"kind": kind(t), "side": side.LEFT, "in": [kind(t), None]})
    paths.save(tmp_path / "paths.npz")
    infos = Paths.load(tmp_path / "paths.npz").env_infos
    assert_same(infos["kind"], np.array([1, 2], np.int64))
    assert (infos["side"].tolist(), infos["in"].tolist()) == (["l", "l"], [[1, None], [2, None]])


@posix_only
def test_a_save_keeps_the_mode_expands_the_home_and_spares_special_files(
    paths, tmp_path, monkeypatch
):
    monkeypatch.setenv("HOME", str(tmp_path))
    paths.save("~/paths.npz")
    (tmp_path / "paths.npz").chmod(0o640)
    paths.save("~/paths.npz")
    assert (tmp_path / "paths.npz").stat().st_mode & 0o777 == 0o640
    assert_same(Paths.load("~/paths.npz"), paths)
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(ValueError, match="regular file"):
        paths.save(tmp_path / "pipe")
    assert (tmp_path / "pipe").is_fifo()


def reloaded(paths):
    paths.save(stream := io.BytesIO())
    return Paths.load(io.BytesIO(stream.getvalue()))


def test_records_are_stored_as_dicts():
    named = collections.namedtuple("Named", "name data")
    record = dataclasses.make_dataclass("Record", ["inner", "mass"])
    paths = with_tasks([named("reach", b"\0"), record(named("push", b""), 0.5)])
    inner = {"name": "push", "data": b""}
    expected = {0: {"name": "reach", "data": b"\0"}, 1: {"inner": inner, "mass": 0.5}}
    assert reloaded(paths).tasks == expected
    assert list(Paths.concatenate([reloaded(paths), reloaded(paths)]).by_task()) == [0, 1]


def test_no_flipped_bit_loads_as_other_data():
    with Sampler("Pendulum-v1", vecexec.random_policy, max_path_length=200, seed=0) as sampler:
        paths = sampler.sample(5)
    paths.save(stream := io.BytesIO())
    whole = stream.getvalue()
    header = whole.index(b"\x93NUMPY", whole.index(b"observations.npy"))
    places = [*range(header - 50, header + 80), *range(len(whole) - 200, len(whole))]
    refused = 0
    for place, bit in itertools.product(places, (1, 2, 8, 128)):
        damaged = bytearray(whole)
        damaged[place] ^= bit
        try:
            assert_same(Paths.load(io.BytesIO(damaged)).padded(), paths.padded())
        except ValueError:
            refused += 1
    assert refused > len(places)


def npy(shape, data=b""):
    header = {"descr": "<f8", "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(stream := io.BytesIO(), header)
    return stream.getvalue() + data


@pytest.mark.parametrize(
    ("name", "make", "message"),
    [
        ("rewards.npy", lambda: npy((10**12,)), "size of its shape"),
        ("rewards.npy", lambda: npy((10**30,)), "size of its shape"),
        ("rewards.npy", lambda: npy((10**7,), bytes(8 * 10**7)), "100 times as many"),
        ("stray.npy", lambda: npy((0,)), "nothing in it refers to its entry stray"),
    ],
)
def test_a_small_file_cannot_ask_for_much_memory(paths, name, make, message):
    paths.save(good := io.BytesIO())
    with zipfile.ZipFile(good) as old:
        entries = {each: old.read(each) for each in old.namelist()} | {name: make()}
    with zipfile.ZipFile(bad := io.BytesIO(), "w", zipfile.ZIP_DEFLATED, compresslevel=1) as new:
        for each, data in entries.items():
            new.writestr(each, data)
    with pytest.raises(ValueError, match=message):
        Paths.load(io.BytesIO(bad.getvalue()))


def points(tasks, **arguments):
    settings = {"max_path_length": 2, "set_task": lambda env, task: None, "seed": 0}
    with Sampler("vecexec/PointNavigation-v0", vecexec.random_policy, **settings) as sampler:
        return sampler.sample(1, tasks=tasks, **arguments)


def test_concatenate_keeps_tasks_of_other_classes_apart_and_numbers_beside_text():
    reach, avoid = (collections.namedtuple(name, "goal")(1.0) for name in ("Reach", "Avoid"))
    assert Paths.concatenate([points([reach]), points([avoid])]).task_ids.tolist() == [0, 1]
    mixed = Paths.concatenate([points([5], task_ids=["x"]), points([6])])
    assert mixed.by_task()[0].tasks == {0: 6} and reloaded(mixed).task_ids.tolist() == ["x", 0]


@pytest.mark.parametrize("via", [lambda paths: paths, reloaded], ids=["kept", "loaded"])
def test_a_buffer_that_grows_call_by_call_has_one_id_for_each_task(via):
    goal = collections.namedtuple("Goal", "at")
    a, b, c, d = ([0.1, 0.1], goal(np.ones(2)), {"x": (1, "text")}, 4)
    same = [np.array(a), goal([1, 1]), {"x": [1.0, "text"]}, np.int8(4)]
    parts = [points([a, b]), points([c, d]), points([c, d]), points(same), points([d, 5])]
    buffer = parts[0]
    for part in parts[1:]:
        buffer = Paths.concatenate([via(buffer), part])
    assert [len(some) for some in buffer.by_task().values()] == [2, 2, 3, 4, 1]
    assert [buffer.tasks[k] for k in buffer.task_ids[-2:]] == [4, 5]
    flat = Paths.concatenate(map(via, parts))
    assert [len(some) for some in flat.by_task().values()] == [2, 2, 3, 4, 1]


def test_tasks_that_differ_in_a_generator_stay_apart():
    parts = [points([{"maze": np.random.default_rng(seed)}]) for seed in (0, 1, 0)]
    assert Paths.concatenate(parts).task_ids.tolist() == [0, 1, 0]


def test_a_task_that_a_meta_batch_lists_twice_keeps_both_ids():
    twice = points([1, 1, 2])
    assert Paths.concatenate([twice, twice]).task_ids.tolist() == [0, 1, 2] * 2


def test_either_key_counts_as_success():
    parts = [points([1]), points([2])]
    for part, key in zip(parts, ("success", "is_success")):
        part.env_infos = {key: np.array([False, True])}
    assert Paths.concatenate(parts).successes().tolist() == [True, True]


def test_a_named_tuple_among_the_extras_becomes_a_dict():
    pair = collections.namedtuple("Pair", "row other")

    def policy(obs, ctx):
        return vecexec.Act(obs, extras={"pair": pair(ctx.episode, -ctx.t)})

    with Sampler("vecexec/PointNavigation-v0", policy, max_path_length=2) as sampler:
        assert sampler.sample(2).agent_infos["pair"]["row"].tolist() == [0, 0, 1, 1]


@pytest.mark.parametrize(
    ("no", "yes"),
    [
        ([False, False], [False, True]),
        (np.zeros(4, bool), np.array([False, True])),
        ([], [[np.nan, 1.0]]),
        ([None, np.nan], (np.True_,)),
        ({"task": False, "grasp": True}, {"task": True, "grasp": True}),
        (False, {"task": [True]}),
    ],
)
def test_flags_in_a_list_an_array_or_a_dict_count_alike_everywhere(no, yes):
    def make():
        return Script(lambda t, task: {"info": {"success": yes if t == task else no}})

    paths = Sampler(make, zeros, max_path_length=3).sample(1, tasks=[2, 9])
    assert paths.successes().tolist() == reloaded(paths).successes().tolist() == [True, False]
    assert paths.summary()["success_rate"] == 0.5
    with Collector(make, zeros, tasks=[2, 9], max_path_length=3, num_envs=4, seed=0) as collector:
        rollout = collector.collect(9)
    expected = [rollout.tasks[task_id] == 2 for task_id in rollout.episodes["task_id"]]
    assert rollout.episodes["success"].tolist() == expected and len(set(expected)) == 2
    assert rollout.summary()["success_rate"] == np.mean(expected)


@pytest.mark.parametrize(
    ("value", "found"),
    [("False", "str 'False'"), ({"left": True}, r"a dict with the keys \['left'\]")],
)
def test_a_success_that_is_no_flag_is_refused_for_what_it_is(value, found):
    paths = with_infos(lambda t: {"success": value})
    step = {"info": {"success": value}}
    collector = Collector(lambda: Script(lambda t, k: step), zeros, num_envs=2)
    for call in (paths.successes, paths.summary, lambda: collector.collect(1)):
        with pytest.raises(TypeError, match=f"info 'success' must be a flag.*got {found}"):
            call()
