"""What is special about a pool of threads. The contract suite runs on one too."""

import asyncio
import functools
import random
import sys
import threading
import time
import warnings

import numpy as np
import psutil
import pytest
from helpers import OWN_TERMINAL, assert_same, eventually, posix_only, run
from zoo import Closer, Count, Walk, closings, noisy, zeros

import vecexec
from vecexec import Collector, Executor, Sampler, ThreadPool

IN_THREADS = {"max_path_length": 5, "policy_in": "workers", "seed": 0}


def test_256_episodes_wait_at_once(keep):
    everyone = threading.Barrier(256, timeout=60)

    def policy(obs, ctx):
        assert len(obs) == 1
        everyone.wait()
        return [0]

    pool = keep(ThreadPool(256))
    sampler = keep(Sampler(Count, policy, workers=pool, **IN_THREADS))
    assert sampler.num_envs == 256 and sampler.worker_pids == pool.worker_pids == []
    assert sampler.sample(256).lengths.tolist() == [5] * 256


def test_each_episode_goes_at_its_own_pace(keep):
    """The first can end only when the other thread has run all the rest."""
    finished, steps = threading.Event(), []

    def policy(obs, ctx):
        if ctx.task[0] == 0:
            assert finished.wait(60)
        else:
            steps.append(1)
            if len(steps) == 9 * 2:
                finished.set()
        return [0]

    sampler = keep(Sampler(Count, policy, workers=keep(ThreadPool(2)), **IN_THREADS))
    assert len(sampler.sample(1, tasks=[2] * 10)) == 10


@pytest.mark.parametrize("kind", [Sampler, Collector])
def test_nothing_is_copied_but_the_tasks(kind, threads, keep):
    lock, seen, task = threading.Lock(), [], {"marks": []}

    class Env(Count):
        def set_task(self, given):
            with lock:
                given["marks"].append(1)
                seen.append(len(given["marks"]))

    def policy(obs, ctx):
        assert ctx.params is lock
        return zeros(obs, ctx)

    source = keep(kind(Env, policy, num_envs=3, workers=threads, **IN_THREADS))
    if kind is Sampler:
        source.sample(3, tasks=[task], params=lock)
    else:
        source.tasks = [task]
        source.collect(5, params=lock)
    assert set(seen) == {1} and task == {"marks": []}


def test_a_policy_draws_from_the_users_generators(threads, keep):
    def policy(obs, ctx):
        return vecexec.Act([0], {"u": [np.random.random()]})

    sampler = keep(Sampler(Count, policy, num_envs=1, workers=threads, **IN_THREADS))
    np.random.seed(3)
    drawn = sampler.sample(1).agent_infos["u"]
    assert drawn.tolist() == np.random.RandomState(3).random(5).tolist()


@pytest.mark.parametrize("settings", [{"policy_in": "workers"}, {"schedule": "first_ready"}])
def test_a_policy_never_draws_from_an_envs_stream(settings, threads, keep, monkeypatch):
    class Slow(Walk):
        def step(self, action):
            time.sleep(0.001)
            self.x[0] += random.random()
            return super().step(action)

    def policy(obs, ctx):
        time.sleep(0.0005)
        np.random.random(), random.random()
        return noisy(obs, ctx)

    def sample(**more):
        return keep(Sampler(Slow, policy, max_path_length=5, num_envs=3, seed=0, **more)).sample(12)

    warned = []  # `pytest.warns` misses other threads on a free-threaded Python
    monkeypatch.setattr(warnings, "warn", lambda message, *args, **kwargs: warned.append(message))
    assert_same(sample(workers=threads, **settings), sample())
    assert "only one of their calls runs at a time" in warned[0]


def test_a_policy_cannot_wait_for_its_own_pool(threads, keep):
    inner = keep(Sampler(Count, zeros, workers=threads, **IN_THREADS))
    outer = keep(Sampler(Count, lambda obs, ctx: inner.sample(1), workers=threads, **IN_THREADS))
    with pytest.raises(vecexec.PolicyError, match="would wait for itself"):
        outer.sample(1)


def test_an_env_lives_in_one_thread(threads):
    homes = {}

    class Env(Count):
        def note(self):
            homes.setdefault(id(self), set()).add(threading.get_ident())

        def __init__(self):
            super().__init__()
            self.note()

        observe = lambda self: self.note() or super().observe()  # noqa: E731
        close = note

    with Executor(Env, 3, workers=threads) as envs:
        envs.reset()
        envs.step([0] * 3)
    assert len(set.union(*homes.values()) - {threading.get_ident()}) == len(homes) == 3


def test_waiting_threads_do_not_spin(keep):
    """Each sleeps until it has work, and so is never woken meanwhile."""
    pool = keep(ThreadPool(8))
    envs = keep(Executor(Count, 8, workers=pool))
    envs.reset()
    idle = [each for each in threading.enumerate() if each.name.startswith("vecexec-")]
    calls = []
    for _ in range(3):
        time.sleep(0.02)
        frames = sys._current_frames()
        calls.append([(frames[each.ident], frames[each.ident].f_lasti) for each in idle])
    assert calls[1] == calls[2] and {frame.f_code.co_name for frame, _ in calls[2]} == {"_serve"}


def test_closing_the_pool_closes_envs_and_ends_its_threads(tmp_path):
    before = psutil.Process().num_threads()
    with ThreadPool(3) as pool:
        envs = Executor(functools.partial(Closer, tmp_path), 3, workers=pool)
    assert closings(tmp_path) == ["begun closed"] * 3
    assert eventually(lambda: psutil.Process().num_threads() <= before)
    with pytest.raises(vecexec.StateError, match="This ThreadPool is closed"):
        envs.reset()


@pytest.mark.parametrize("closes", [True, False])
def test_ctrl_c_ends_a_script_whose_threads_are_stuck(closes):
    out, err = run(
        f"""
        import threading, vecexec, zoo

        stuck = threading.Barrier(3, action=zoo.press_ctrl_c)

        class Env(zoo.Count):
            def step(self, action):
                stuck.wait()
                threading.Event().wait()

        pool = vecexec.ThreadPool(3)
        sampler = vecexec.Sampler(
            Env, zoo.zeros, max_path_length=5, workers=pool, policy_in="workers"
        )
        try:
            sampler.sample(3)
        except KeyboardInterrupt:
            print("interrupted")
        if {closes}:
            sampler.close()
            with vecexec.Sampler(zoo.Count, zoo.zeros, max_path_length=2, workers=pool) as other:
                print(len(other.sample(3)))
        """,
        **OWN_TERMINAL,
    )
    assert out.split() == ["interrupted", "3"][: 1 + closes]
    assert err.count("is left behind") == 3 and "Traceback" not in err


def test_a_thread_that_was_left_behind_closes_its_env_in_the_end(tmp_path, keep):
    envs = Executor(
        functools.partial(Closer, tmp_path), workers=keep(ThreadPool(1)), close_timeout=0.05
    )
    envs.reset()
    envs.set_attr("mood", {"sleep": 1.5})
    envs.step_async([0])
    envs.close()
    assert closings(tmp_path) == []
    assert eventually(lambda: closings(tmp_path) == ["begun closed"])


@posix_only
def test_a_forked_child_cannot_use_the_pool():
    out, _ = run("""
        import os, sys, vecexec, zoo
        envs = vecexec.Executor(zoo.Count, 2, workers=vecexec.ThreadPool(2))
        if not os.fork():
            try:
                envs.reset()
            except vecexec.StateError as error:
                print(error)
            sys.exit()
        os.wait()
        envs.reset()
    """)
    assert "forked from" in out


@pytest.mark.parametrize("limit", [{"timeout": 1}, {"start_timeout": 1}, {"restarts": 1}])
def test_limits_that_need_a_kill_are_refused(limit, threads):
    with pytest.raises(ValueError, match="a thread can be neither interrupted nor replaced"):
        Executor(Count, workers=threads, **limit)


def test_async_code_is_refused_with_the_way_out(keep):
    async def policy(obs, ctx):
        await asyncio.sleep(0)

    class Agent:
        __call__ = staticmethod(policy)

    way_out = r"async one.*asyncio\.run_coroutine_threadsafe.*ThreadPool"
    for each in policy, Agent(), functools.partial(policy):
        with pytest.raises(TypeError, match=f"policy must be.*{way_out}"):
            Sampler(Count, each, max_path_length=1)
    for name in "reset", "step", "set_task":
        with pytest.raises(vecexec.EnvError, match=f"env's {name} must be.*{way_out}"):
            Executor(type("Env", (Count,), {name: policy}))
    sampler = keep(Sampler(Count, lambda obs, ctx: policy(obs, ctx), max_path_length=1))
    with pytest.raises(vecexec.PolicyError, match=r"got a coroutine.*run_coroutine_threadsafe"):
        sampler.sample(1)
