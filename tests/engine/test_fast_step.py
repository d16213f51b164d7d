"""What makes a step quick, counted and not timed."""

import pickle
import sys
import time

import gymnasium as gym
import numpy as np
import pytest
from helpers import assert_same
from hypothesis import given, settings
from hypothesis import strategies as st
from zoo import Count, Script, zeros

import vecexec
from vecexec._data.infos import InfoPacker
from vecexec._data.table import Table
from vecexec._workers.transport import transport_of


def our_calls(work):
    """The names of our Python functions that `work` calls. Workers get time to answer."""
    names = []

    def note(frame, event, _):
        file = frame.f_code.co_filename
        if event == "call" and file.startswith((vecexec.__path__[0], "<vecexec")):
            names.append(frame.f_code.co_name)
            if frame.f_code.co_name == "gather":
                time.sleep(0.005)

    sys.setprofile(note)
    try:
        work()
    finally:
        sys.setprofile(None)
    return names


@pytest.mark.parametrize("earlier_steps", [1, 200])
def test_a_step_on_two_workers_makes_at_most_35_calls_in_the_caller(earlier_steps, keep):
    envs = keep(vecexec.Executor("Pendulum-v1", 4, workers=2))
    envs.reset(seed=0)
    actions = np.zeros((4, 1), np.float32)
    for _ in range(earlier_steps):
        envs.step(actions)
    steps = [our_calls(lambda: envs.step(actions)) for _ in range(20)]
    # The least is of a step whose replies were there when asked for. Waiting adds calls.
    assert 10 < min(map(len, steps)) <= 35


def rich(t, task):
    info = {"t": t, "phase": "seek", "at": np.full(2, 0.5), "cost": {"x": 1.0, "y": None}}
    return {"info": info, "done": t == 3}


@pytest.fixture
def traffic(keep):
    """A pool, and each request and reply that passes its pipes."""
    pool, seen = keep(vecexec.ProcessPool(2)), []
    for worker in transport_of(pool).workers.values():
        for name in ("transmit", "deliver"):

            def spy(number, message, original=getattr(worker, name)):  # noqa: B008
                seen.append(b"".join(message) if type(message) is tuple else bytes(message))
                original(number, message)

            setattr(worker, name, spy)
    return pool, seen


def pickles(messages):
    return [message for message in messages if message.startswith(pickle.PROTO)]


@pytest.mark.parametrize("mode", ["SameStep", "NextStep"])
def test_regular_steps_pickle_nothing(traffic, mode, keep):
    pool, seen = traffic
    envs = keep(vecexec.Executor(lambda: Script(rich), 4, workers=pool, autoreset_mode=mode))
    envs.reset()
    envs.step([0] * 4)
    assert pickles(seen)
    seen.clear()
    infos = [envs.step([0] * 4)[4] for _ in range(10)]
    assert infos[0]["phase"].tolist() == ["seek"] * 4
    assert len(seen) == 40 and not pickles(seen) and max(map(len, seen)) < 32


def test_a_samplers_resets_ride_with_its_steps(traffic, keep):
    pool, seen = traffic
    sampler = keep(vecexec.Sampler(Count, zeros, max_path_length=2, num_envs=2, workers=pool))
    sampler.sample(1)
    seen.clear()
    assert len(sampler.sample(40)) == 40
    assert len(pickles(seen)) == 4  # the first reset, to and from each worker
    assert len(seen) == 4 + 4 * 40


def test_every_step_goes_through_all_wrappers(workers, keep):
    envs = keep(vecexec.Executor(gym.spec("CartPole-v1"), 3, workers=workers))
    envs.reset()
    envs.step([0] * 3)
    assert envs.get_attr("checked_step") == (True, True, True)
    envs.set_attr("_has_reset", False)
    with pytest.raises(vecexec.EnvError, match=gym.error.ResetNeeded.__name__):
        envs.step([0] * 3)


VALUES = st.sampled_from(
    [
        *(0, 2**63, 0.5, True, None, "a", "a\0", "é" * 30, np.float32(2), np.int8(3), [1]),
        *(np.zeros(2), np.ones(3), np.ones(2, "f4"), np.zeros(0), {}, {"x": 1}, {"x": "y"}),
    ]
)
INFOS = st.dictionaries(st.sampled_from(["a", "b", "_a", 3]), VALUES, max_size=3)


@given(st.lists(INFOS, min_size=1, max_size=3), st.lists(st.integers(0, 2), min_size=12))
@settings(max_examples=200, derandomize=True, database=None, deadline=None)
def test_packed_infos_come_out_as_a_table_gives_them(kinds, picks):
    packer = InfoPacker()
    for start in range(0, 12, 3):
        rows = [kinds[pick % len(kinds)] for pick in picks[start : start + 3]]
        packed = {row: packer.pack(info) for row, info in enumerate(rows) if info}
        if packed:
            found = packer.finish(packed, range(3)).build(all_masks=True)
            assert_same(found, Table.of_rows(rows).build(all_masks=True))
