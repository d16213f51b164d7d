"""A seed keeps giving the data that it gave in a release, and what a release pickled loads."""

import json
import pickle
import zlib

import cloudpickle
import numpy as np
import pinned
import pytest
from helpers import ROOT, run
from zoo import zeros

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


@pytest.mark.parametrize("task", [np.arange(3.0), {"mass": np.float32(2)}, zeros])
def test_what_a_hook_draws_follows_from_the_checksum_of_the_task(task):
    """The pickles of these differ between versions of NumPy, so no digest can hold them."""
    with vecexec.Sampler(pinned.GlobalDice, pinned.policy, max_path_length=1) as sampler:
        drawn = sampler.sample(1, tasks=[task]).observations[0, 1]
    x = (zlib.crc32(cloudpickle.dumps(task, 5)) + 0x9E3779B97F4A7C15) % 2**64  # SplitMix64
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    assert drawn == np.random.RandomState((x ^ x >> 31) >> 32).random_sample()


def test_an_id_without_a_version_means_what_it_did():
    with vecexec.Executor("vecexec/HalfCheetahVel") as envs:
        assert envs.single_observation_space.shape == (17,)


def released(name):
    """The objects of `data/pickles-v1.json`, each as a release pickled it."""
    pickles = json.loads((ROOT / "tests" / "data" / "pickles-v1.json").read_text())
    return pickle.loads(pickles[name].encode("latin-1"))


def test_pickled_classes_and_functions_load():
    names = released("names")
    assert len(names) == 29
    for name, loaded in names.items():
        assert loaded is getattr(vecexec, name)


def test_a_pickle_loads_in_a_process_that_has_imported_nothing():
    code = """
        import json, pickle, sys
        data = json.load(open(sys.argv[1]))["act"].encode("latin-1")
        print(pickle.loads(data).extras)
    """
    assert run(code, ROOT / "tests" / "data" / "pickles-v1.json")[0] == "{'a': 2}\n"


@pytest.mark.skipif(np.__version__.startswith("1."), reason="NumPy 2 wrote these arrays")
def test_pickled_paths_load():
    paths, samples = released("paths"), released("parameter samples")
    assert type(paths) is vecexec.Paths and paths.lengths.tolist() == [2, 2]
    assert paths.returns().tolist() == samples[0].rollouts.returns().tolist() == [2, 2]
    assert samples.mean_returns.tolist() == [2]


def test_other_pickled_objects_load_and_work():
    assert released("act") == vecexec.Act(1, {"a": 2})
    assert released("finding").kind == "seed"
    error = released("error")
    assert (type(error), error.env_index) == (vecexec.EnvError, 3)
    assert repr(error.__cause__) == "KeyError('boom')"
    assert type(released("envpool")) is vecexec.BatchedEnvPool
    for name, width in (("batched", 2), ("gymnasium", 4)):
        with vecexec.Executor(released(name), 3, autoreset_mode="NextStep") as ex:
            assert ex.reset()[0].shape == (3, width)
