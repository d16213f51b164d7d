"""`close` loses nothing, leaves nothing, and makes a call that it cuts short raise."""

import functools
import gc
import subprocess
import sys
import threading
import time
import tracemalloc

import numpy as np
import pytest
from gymnasium import spaces
from helpers import alive, descriptors, eventually
from zoo import Closer, Moody, Script, closings, kill, zeros

import vecexec
from vecexec import Executor, StateError

USERS = ["step", "recv", "caller", "workers", "Collector", "Collector in workers", "Batcher"]


def user(name, env, steps=5, **settings):
    """Something with 4 envs, and a function that takes `steps` in each, and checks that it has."""
    if name in ("step", "recv"):
        it = Executor(env, 4, **settings)

        def step():
            if name == "step":
                return it.step(np.zeros(4, int))
            it.send(np.zeros(4, int))
            return it.recv()

        def rewards():
            it.reset()
            return np.array([step()[1] for _ in range(steps)])
    elif name == "Batcher":
        it = vecexec.Batcher(env, zeros, steps, num_envs=4, **settings)

        def rewards():
            it.reset()
            it.execute()
            return it.get()[0].rewards
    else:
        settings |= {"max_path_length": steps, "num_envs": 4}
        settings["policy_in"] = "workers" if name.endswith("workers") else "caller"
        is_collector = name.startswith("Collector")
        it = (vecexec.Collector if is_collector else vecexec.Sampler)(env, zeros, **settings)

        def rewards():
            return it.collect(steps).rewards if is_collector else it.sample(4).rewards

    def work():
        assert rewards().size == 4 * steps

    return it, work


@pytest.mark.slow
def test_close_waits_for_as_long_as_envs_keep_finishing(workers, tmp_path, caplog):
    with Executor(lambda: Closer(tmp_path), 9, workers=workers, close_timeout=0.7) as envs:
        envs.set_attr("mood", {"closing": 0.25})
    assert closings(tmp_path) == ["begun closed"] * 9 and not caplog.records


def test_limits_may_be_infinite(remote, tmp_path):
    limits = dict.fromkeys(["timeout", "start_timeout", "close_timeout"], float("inf"))
    with Executor(lambda: Closer(tmp_path), 2, workers=remote, **limits) as envs:
        envs.reset_async()
        envs.reset_wait(float("inf"))
    assert closings(tmp_path) == ["begun closed"] * 2


def test_an_env_that_hangs_in_close_is_named_and_the_others_are_closed(remote, tmp_path, caplog):
    envs = Executor(lambda: Closer(tmp_path), 4, workers=remote, close_timeout=0.5)
    envs.set_attr("mood", [{}, {}, {"close": "hang"}, {}])
    with pytest.raises(vecexec.EnvError, match=r"env 2 was interrupted in close.*close_timeout"):
        envs.close()
    envs.close()
    assert closings(tmp_path) == ["begun", *["begun closed"] * 3]
    assert "The close() of env 2 did not end within 0.5 s" in caplog.text


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("hang for good", "was killed, as one of its envs kept it from closing"),
        ("exit", "envs 2 to 3 exited with code 7"),
        ("raise", "env 2 failed in close: KeyError"),
    ],
)
def test_what_close_could_not_do_is_an_error(how, message, tmp_path):
    envs = Executor(lambda: Closer(tmp_path), 4, workers=2, close_timeout=0.5)
    envs.reset()
    envs.set_attr("mood", [{}, {}, {"close": how}, {}])
    pids = envs.worker_pids
    with pytest.raises(vecexec.VecExecError, match=message):
        envs.close()
    assert not any(map(alive, pids))
    assert closings(tmp_path).count("begun closed") == (3 if how == "raise" else 2)


def test_a_step_that_hangs_does_not_keep_envs_from_closing(remote, tmp_path):
    with Executor(lambda: Closer(tmp_path), 4, workers=remote, close_timeout=0.5) as envs:
        envs.set_attr("mood", [{"step": "hang"}, {}, {}, {}])
        envs.reset()
        envs.step_async(np.zeros(4, int))
        time.sleep(0.2)
    assert closings(tmp_path) == ["begun closed"] * 4


class Simulator(Moody):
    """It starts a program, and forgets to end it."""

    def __init__(self):
        super().__init__()
        self.program = subprocess.Popen([sys.executable, "-S", "-c", "import time; time.sleep(99)"])
        self.pid = self.program.pid


@pytest.mark.parametrize("has_died", [False, True])
def test_the_programs_of_envs_are_gone_after_close(has_died):
    with Executor(Simulator, 2, workers=1) as envs:
        pids, (worker,) = envs.get_attr("pid"), envs.worker_pids
        if has_died:
            kill(worker)
            assert eventually(lambda: not alive(worker))
        assert all(map(alive, pids))
    assert eventually(lambda: not any(map(alive, pids)), 2)


@pytest.mark.parametrize("name", USERS)
def test_a_call_that_another_thread_cuts_short_raises(workers, name, tmp_path):
    class Slow(Closer):
        mood = {"sleep": 0.005}

    if name == "Batcher" and workers == 0:
        workers = 1
    it, work = user(name, lambda: Slow(tmp_path), 300, workers=workers)
    closing = threading.Timer(0.1, it.close)
    closing.start()
    with pytest.raises(StateError, match="closed"):
        work()
    closing.join()
    assert closings(tmp_path) == ["begun closed"] * 4


@pytest.mark.parametrize("name", ["step", "workers"])
def test_closing_a_pool_under_a_call_makes_that_raise(name, tmp_path):
    class Slow(Closer):
        mood = {"sleep": 0.005}

    pool = vecexec.ProcessPool(1)
    _, work = user(name, lambda: Slow(tmp_path), 300, workers=pool)
    closing = threading.Timer(0.1, pool.close)
    closing.start()
    with pytest.raises(StateError, match="ProcessPool is closed"):
        work()
    closing.join()
    assert closings(tmp_path) == ["begun closed"] * 4


@pytest.mark.slow
@pytest.mark.parametrize("name", USERS)
def test_a_closed_object_holds_no_descriptor_or_memory(name, pool):
    def make():
        return Script(lambda t, k: {}, spaces.Box(0, 1, (250_000,)))

    def closed(workers):
        it, work = user(name, make, 2, workers=workers)
        work()
        it.close()
        return it

    kept = [closed(pool)]
    gc.collect()
    before = descriptors()
    tracemalloc.start()
    try:
        kept += [closed(pool), closed(1), closed(1 if name == "Batcher" else 0)]
        gc.collect()
        held = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    spaces_only = 3 * 13e6 if name in ("step", "recv") else 3 * 3e6
    assert descriptors() <= before and held < spaces_only


class Game:
    """It cannot close before its first reset, and with `jams` not at all."""

    def __init__(self, jams=False):
        self.jams = jams

    def reset(self, seed=None):
        self.moves = None if self.jams else []
        return "start", {}

    def step(self, action):
        return "end", 1 / int(action), True, False, {}

    def close(self):
        self.moves.clear()


def test_an_env_that_was_never_reset_does_not_fail_a_good_run(workers, caplog):
    with vecexec.Sampler(
        Game, lambda obs, ctx: [1] * len(obs), max_path_length=2, num_envs=6, workers=workers
    ) as sampler:
        sampler.sample(2)
    assert not caplog.records


def test_an_error_in_close_does_not_hide_the_one_that_ended_the_run():
    def sample(action):
        jamming = functools.partial(Game, jams=True)
        sampler = vecexec.Sampler(jamming, lambda obs, ctx: [action], max_path_length=2, num_envs=1)
        try:
            sampler.sample(1)
        finally:
            sampler.close()

    with pytest.raises(vecexec.EnvError, match="failed in step"):
        sample(0)
    with pytest.raises(vecexec.EnvError, match="failed in close"):
        sample(1)
