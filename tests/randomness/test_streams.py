"""An env's `np.random` stream is its own, however late and in whichever way it is first used."""

import functools
import threading

import numpy as np
import pytest
from zoo import Script

from vecexec import Executor
from vecexec._random import seeding, streams

R = np.random
SPECIAL = {
    "seed": lambda: R.seed(3),
    "get_state": lambda: R.get_state()[1][5],
    "set_state": lambda: R.set_state(("MT19937", np.arange(624), 0, 1, 0.25)),
    "get_bit_generator": lambda: R.Generator(R.get_bit_generator()).random(),
    "random_raw": lambda: R.get_bit_generator().random_raw(),
    "shuffle": lambda: R.shuffle(list(range(5))),
    "dirichlet": lambda: R.dirichlet([1, 2]),
    "multinomial": lambda: R.multinomial(9, [0.5, 0.5]),
    "multivariate_normal": lambda: R.multivariate_normal([0, 0], np.eye(2)),
    "hypergeometric": lambda: R.hypergeometric(9, 9, 5),
    "triangular": lambda: R.triangular(0, 1, 2),
    "bytes": lambda: list(R.bytes(3)),
}
SKIP = {"RandomState", "set_bit_generator", "random_integers"}


def use(name):
    if name in SPECIAL:
        return SPECIAL[name]()
    for args in ((), (5,), (0.5,), (5, 0.5), (5, 5, 5)):
        try:
            return getattr(R, name)(*args)
        except (TypeError, ValueError):
            continue
    raise AssertionError(f"no arguments for {name}")


def test_this_numpy_takes_the_quick_way():
    assert streams.stand_in_works()


@pytest.mark.parametrize("name", sorted({*R.mtrand.__all__, *SPECIAL} - SKIP))
def test_the_first_use_draws_from_the_envs_own_stream(name):
    def script(t, k):
        return {"info": {"drawn": [use(name), R.normal()]}} if k and t > 60 else {}

    with Executor(lambda: Script(script), 4) as ex:
        ex.set_tasks([0, 1, 0, 1])
        ex.reset(seed=10)
        drawn = [ex.step([0] * 4)[4].get("drawn") for _ in range(61)][60]
    for row in (1, 3):
        R.seed(seeding.env_seed(seeding.child(10 + row, 0)))
        np.testing.assert_equal(drawn[row], [use(name), R.normal()])


@pytest.mark.parametrize("first_to_end", [0, 1])
def test_two_threads_leave_the_callers_generator_installed(first_to_end, keep):
    inside = [threading.Event(), threading.Event()]
    go_on = [threading.Event(), threading.Event()]

    def pause(i, t, task):
        R.random()
        inside[i].set()
        go_on[i].wait(10)
        return {}

    R.seed(5)
    mine, threads = R.get_bit_generator(), []
    for i in range(2):
        ex = keep(Executor(functools.partial(Script, functools.partial(pause, i))))
        ex.reset()
        threads.append(threading.Thread(target=ex.step, args=([0],)))
    for thread, event in zip(threads, inside):
        thread.start()
        assert event.wait(10)
    for i in (first_to_end, 1 - first_to_end):
        go_on[i].set()
        threads[i].join()
    assert R.get_bit_generator() is mine
    assert R.random() == R.RandomState(5).random_sample()
