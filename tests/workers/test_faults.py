"""Hangs, crashes and leaks, with real signals to processes that the tests started."""

import gc
import logging
import os
import subprocess
import sys
import threading
import time

import numpy as np
import psutil
import pytest
from helpers import (
    OWN_TERMINAL,
    ROOT,
    alive,
    assert_same,
    children,
    descriptors,
    eventually,
    posix_only,
    run,
    start,
)
from zoo import WINDOWS, Count, Moody, Script, Trap, Walk, kill, misbehave, noisy, once

import vecexec
from vecexec import EnvError, Executor, Sampler, StateError, WorkerDied, WorkerTimeout

STAY = np.zeros(4, int)
STOP = pytest.param("stop", marks=posix_only)


class Still:
    def get_actions(self, obs):
        return [np.zeros_like(each) for each in obs], None


def face(name, env, **settings):
    """Something with workers, and a function that collects with it from a fixed seed."""
    if name == "Executor":
        it = Executor(env, 4, **settings)
        return it, lambda: (it.reset(seed=0), [it.step(np.ones((4, 2))) for _ in range(4)])
    if name == "MetaParallelEnvExecutor":
        it = vecexec.MetaParallelEnvExecutor(env, 2, 2, 9, **settings)
        return it, lambda: len([it.reset(), *(it.step(np.ones((4, 2))) for _ in range(4))])
    if name == "MetaSampler":
        it = vecexec.MetaSampler(env, Still(), 3, 2, 6, parallel=True, seed=0, **settings)
        return it, lambda: (setattr(it, "calls", 0), it.obtain_samples())
    it = Sampler(env, noisy, max_path_length=6, num_envs=4, policy_in=name, **settings)
    return it, lambda: it.sample(trials=3, trial_length=2, tasks=[0.0, 0.5], seed=0)


FACES = ["Executor", "caller", "workers", "MetaParallelEnvExecutor", "MetaSampler"]


@pytest.mark.slow
@pytest.mark.parametrize("name", FACES)
@pytest.mark.parametrize(
    ("how", "error"), [("raise", EnvError), ("kill", WorkerDied), ("hang", WorkerTimeout)]
)
def test_every_face_reports_a_fault_and_goes_on(remote, name, how, error, tmp_path, keep):
    flag = tmp_path / "flag"
    it, collect = face(name, lambda: Trap(flag, how), workers=remote, timeout=1.5)
    keep(it)
    expected = collect()
    flag.touch()
    with pytest.raises(error) as caught:
        collect()
    if error is WorkerTimeout:
        assert "misbehave" in caught.value.stack and isinstance(caught.value, TimeoutError)
    if error is not EnvError:
        assert len(caught.value.env_indices) in (2, 3)
    assert_same(collect(), expected)


@pytest.mark.parametrize("name", ["caller", "workers", "MetaSampler"])
@pytest.mark.parametrize("how", ["kill", "hang"])
@pytest.mark.slow
def test_restarts_leave_no_trace_in_the_paths(remote, name, how, tmp_path, keep, caplog):
    flag = tmp_path / "flag"
    it, collect = face(name, lambda: Trap(flag, how, 3), workers=remote, timeout=1.5, restarts=1)
    keep(it)
    expected = collect()
    flag.touch()
    assert_same(collect(), expected)
    assert not flag.exists()
    assert [r.levelno for r in caplog.records if "Restart 1 of 1" in r.message] == [logging.WARNING]


@pytest.mark.parametrize(
    ("how", "signal_name", "code"),
    [
        pytest.param("kill", "SIGKILL", -9, marks=posix_only),
        pytest.param("abort", "SIGABRT", -6, marks=posix_only),
        pytest.param("segfault", "SIGSEGV", -11, marks=posix_only),
        ("exit", None, 7),
    ],
)
@pytest.mark.slow
def test_a_death_is_named(how, signal_name, code, capfd, keep):
    ex = keep(Executor(Moody, 4, workers=2))
    ex.set_attr("mood", [{"poke": "hang"}, {}, {}, {"poke": how}])
    with pytest.raises(WorkerDied, match=f"envs 2 to 3 .*{signal_name or 'code 7'}") as caught:
        ex.call("poke")
    assert (caught.value.signal, caught.value.exit_code) == (signal_name, code)
    if how in ("abort", "segfault"):
        assert "in misbehave" in capfd.readouterr().err
    assert ex.reset()[0].shape == (4, 2)  # although the other worker hangs, and there is no timeout


class Forker(Moody):
    def fork(self):
        pid = os.fork()
        if pid == 0:
            time.sleep(600)
        return pid


@posix_only
def test_a_death_shows_although_a_child_holds_the_pipe(keep):
    ex = keep(Executor(Forker, workers=1))
    (child,) = ex.call("fork")
    with pytest.raises(WorkerDied, match="SIGKILL"):
        ex.call("poke", "kill")
    assert eventually(lambda: not alive(child))


@pytest.mark.parametrize("how", ["hang with the GIL", STOP])
def test_timeouts_need_no_help_from_the_worker(how, keep):
    ex = keep(Executor(Moody, workers="auto", timeout=0.5))
    if how == "stop":
        where = "stopped" if hasattr(os, "waitid") else "finished no call"
    else:
        where = "holds the GIL" if WINDOWS else "misbehave"
    with pytest.raises(WorkerTimeout, match=where):
        ex.call("poke", how)


def test_start_up_idleness_and_long_batches_are_no_timeout(remote, keep):
    ex = keep(Executor(lambda: time.sleep(0.15) or Moody(), 16, workers=remote, timeout=0.8))
    ex.set_attr("mood", {"sleep": 0.15})
    ex.reset()
    time.sleep(1)
    assert ex.step(np.zeros(16, int))[1].tolist() == [1] * 16


@pytest.mark.parametrize("mode", ["SameStep", "NextStep", "Disabled"])
def test_a_replaced_worker_truncates_and_gets_its_tasks_and_attributes(remote, mode, keep):
    ex = keep(Executor(Moody, 4, workers=remote, restarts=1, autoreset_mode=mode))
    ex.set_tasks([10, 11, 12, 13])
    ex.set_attr("task", [10, 11, 12, 99])
    ex.reset()
    for _ in range(3):  # the steps between renew the budget
        last = ex.step(STAY)[0]
        kill(ex.worker_pids[1])
        obs, rewards, terminated, truncated, infos = ex.step(STAY)
        assert truncated.tolist() == infos["restarted"].tolist() == [False, False, True, True]
        assert not terminated.any() and rewards[2:].tolist() == [0, 0]
        assert obs[0, 0] == last[0, 0] + 1
        assert_same(infos["final_obs"][3] if mode == "SameStep" else obs[3], last[3])
        if mode == "NextStep":
            obs = ex.step(STAY)[0]
        elif mode == "Disabled":
            obs = ex.reset(options={"reset_mask": truncated})[0]
        assert obs[2:].tolist() == [[0, 12], [0, 99]]
        ex.reset()


def test_a_loss_outside_step_shows_in_the_next_step(keep):
    ex = keep(Executor(Count, 4, workers=2, restarts=1))
    ex.reset()
    kill(ex.worker_pids[1])
    ex.reset(options={"reset_mask": np.arange(4) == 3})
    assert ex.step(STAY)[4]["restarted"].tolist() == [False, False, True, False]


def test_an_env_that_always_crashes_spends_the_budget(policy_in, keep, caplog):
    def make():
        return Script(lambda t, k: misbehave("exit"))

    settings = {"max_path_length": 2, "workers": 1, "restarts": 2, "policy_in": policy_in}
    sampler = keep(Sampler(make, vecexec.random_policy, **settings))
    with pytest.raises(WorkerDied, match="code 7"):
        sampler.sample(1)
    assert len(caplog.records) == 2 and sampler.calls == 0


def test_exceptions_are_never_retried(tmp_path, policy_in, keep):
    flag = tmp_path / "flag"
    it, collect = face(policy_in, lambda: Trap(flag, "raise"), workers=1, restarts=3)
    keep(it)
    flag.touch()
    with pytest.raises(EnvError):
        collect()


def test_a_policy_that_hangs_in_a_worker_times_out(tmp_path, keep):
    def policy(obs, ctx):
        misbehave("hang" if once(tmp_path / "flag") else None)
        return np.zeros(len(obs), int)

    sampler = keep(
        Sampler(Count, policy, max_path_length=2, workers=1, timeout=0.5, policy_in="workers")
    )
    (tmp_path / "flag").touch()
    with pytest.raises(WorkerTimeout, match="in policy"):
        sampler.sample(1)
    assert len(sampler.sample(1)) == 1


def test_a_failed_start_leaves_no_process(monkeypatch):
    before = children()
    with pytest.raises(EnvError, match=r"env 3 .*KeyError"):
        Executor([Count] * 3 + [lambda: misbehave("raise")], 4, workers=2)
    module = type(sys)("only_here")
    module.Env = type("Env", (Count,), {"__module__": "only_here"})
    monkeypatch.setitem(sys.modules, "only_here", module)
    with pytest.raises(EnvError, match="No module named 'only_here'"):
        Executor(module.Env, 2, workers=2)
    lock = threading.Lock()
    with pytest.raises(TypeError, match="env must be picklable"):
        Executor(lambda: lock and Count(), 2, workers=2)
    with pytest.raises(WorkerDied):
        Executor(lambda: misbehave("kill"), 2, workers=2, restarts=1)
    assert children() <= before


@pytest.mark.parametrize("how", ["hang with the GIL", STOP, None])
def test_close_ends_busy_workers_and_those_with_a_large_reply(how):
    ex = Executor(
        lambda: Script(lambda t, k: misbehave(how) or {"info": {"a": np.zeros(10**6)}}),
        2,
        workers=2,
        close_timeout=0.5,
    )
    ex.reset()
    pids = ex.worker_pids
    ex.step_async([0, 0])
    time.sleep(0.2)
    ex.close()
    assert not any(map(alive, pids))


def test_another_thread_can_close_a_call_that_hangs():
    ex = Executor(Moody, workers=1, close_timeout=0.5)
    threading.Timer(0.3, ex.close).start()
    with pytest.raises(StateError, match="closed"):
        ex.call("poke", "hang")


@pytest.mark.parametrize("how", [None, "hang", "hang with the GIL"])
def test_workers_die_with_the_caller(how):
    caller = start(f"""
        import os, time, vecexec, zoo
        ex = vecexec.Executor(zoo.Moody, 2, workers=2)
        fork = -1 if zoo.WINDOWS else os.fork()
        if fork == 0:
            time.sleep(60)
        print(fork, *ex.worker_pids, flush=True)
        ex.call("poke", {how!r})
        time.sleep(60)
    """)
    fork, *pids = map(int, caller.stdout.readline().split())
    maps = psutil.Process(caller.pid).memory_maps() if psutil.LINUX else []
    shared = [each.path for each in maps if each.path.startswith("/dev/shm")]
    time.sleep(0.3)
    caller.kill()
    gone = eventually(lambda: not any(map(alive, pids)))
    if not WINDOWS:
        kill(fork)
    caller.communicate()
    assert gone and len(pids) == 2
    assert not any(map(os.path.exists, shared))


def test_workers_outlive_the_thread_that_started_them(keep):
    made = []
    thread = threading.Thread(target=lambda: made.append(Executor(Count, 4, workers=2)))
    thread.start()
    thread.join()
    time.sleep(0.2)
    assert keep(made[0]).reset()[0].shape == (4, 2)


@pytest.mark.slow
@pytest.mark.parametrize("name", FACES)
@pytest.mark.parametrize("workers", ["auto", 2])
def test_ctrl_c_at_any_moment_is_one_interrupt_and_leaves_no_stale_reply(name, workers):
    out, err = run(
        f"""
        import random, signal, threading, logging, zoo
        from helpers import assert_same
        from test_faults import face, Walk
        logging.disable(logging.WARNING)
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
        it, collect = face({name!r}, Walk, workers={workers!r})
        expected = collect()
        random.seed(0)
        for _ in range(60):
            timer = threading.Timer(random.uniform(0.002, 0.01), zoo.press_ctrl_c)
            try:
                timer.start()
                while True:
                    collect()
            except KeyboardInterrupt:
                timer.join()
            assert_same(collect(), expected)
        print("done")
        """,
        **OWN_TERMINAL,
    )
    assert (out, err) == ("done\n", "")


@pytest.mark.slow
def test_ctrl_c_during_start_up_and_large_messages():
    out, err = run(
        """
        import os, signal, sys, threading, numpy as np, helpers, vecexec, zoo
        console = helpers.children()
        dropped = []  # Python drops a Ctrl-C that arrives in a finalizer, such as that of a Popen
        sys.unraisablehook = lambda failure: dropped.append(failure.exc_type)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        def interrupted(seconds, work):
            timer = threading.Timer(seconds, zoo.press_ctrl_c)
            try:
                timer.start()
                while not dropped:
                    work()
                assert dropped.pop() is KeyboardInterrupt
            except KeyboardInterrupt:
                pass
            timer.join()
        for seconds in (0.003, 0.01, 0.03, 0.1):
            interrupted(seconds, lambda: vecexec.Executor(zoo.Count, 2, workers=2).close())
        ex = vecexec.Executor(zoo.Count, 2, workers=2)
        pids, big = ex.worker_pids, np.arange(10**6)
        for i in range(20):
            interrupted(0.004 + i / 500, lambda: (ex.set_attr("big", big), ex.get_attr("big")))
            ex.set_attr("small", i)
            assert ex.get_attr("small") == (i, i) and ex.worker_pids == pids
        print(len(helpers.children() - console))
        """,
        **OWN_TERMINAL,
    )
    assert (out, err) == ("2\n", "")


@pytest.mark.parametrize("workers", ["0", "'auto'", "vecexec.ProcessPool(2)"])
def test_a_script_that_forgets_close_still_closes_its_envs_once(workers, tmp_path):
    out, err = run(f"""
        import os, sys, vecexec, zoo
        class Env(zoo.Count):
            def close(self):
                os.write(1, b"closed\\n")
        ex = vecexec.Executor(Env, 4, workers={workers})
        sampler = vecexec.Sampler(Env, zoo.zeros, max_path_length=2, num_envs=2, workers={workers},
                                  policy_in="workers")
        ex.reset()
        if not zoo.WINDOWS:
            if os.fork() == 0:
                sys.exit()
            os.wait()
        print(ex.step([0] * 4)[1].sum(), flush=True)
    """)
    assert out.split() == ["4.0", *["closed"] * 6]
    assert "Traceback" not in err


@posix_only
def test_a_fork_cannot_use_its_parents_workers():
    out, _ = run("""
        import os, vecexec, zoo
        ex = vecexec.Executor(zoo.Count, workers=1)
        if os.fork() == 0:
            try:
                ex.reset()
            except vecexec.StateError as error:
                print(error)
            ex.close()
        else:
            os.wait()
            print(ex.reset()[0].shape)
    """)
    assert "forked" in out and "(1, 2)" in out


def test_an_env_may_start_processes_of_its_own(keep):
    def script(t, k):
        import multiprocessing

        with (
            multiprocessing.get_context("spawn" if WINDOWS else "fork").Pool(1) as pool,
            Executor(Count, workers=1) as inner,
        ):
            return {"reward": pool.apply(abs, (-2,)) + inner.reset()[0][0, 1]}

    ex = keep(Executor(lambda: Script(script), workers=1))
    ex.reset()
    assert ex.step([0])[1].tolist() == [1002]


@posix_only
def test_few_descriptors_high_descriptors_and_no_memfd():
    out, _ = run("""
        import os, resource, vecexec, zoo
        def works():
            with vecexec.Executor(zoo.Count, 300, workers=3) as ex:
                ex.reset()
                print(ex.step([0] * 300)[1].sum())
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, hard))
        works()
        resource.setrlimit(resource.RLIMIT_NOFILE, (2048, hard))
        held = [os.dup(0) for _ in range(1100)]
        works()
        vars(os).pop("memfd_create", None)
        works()
    """)
    assert out.split() == ["300.0"] * 3


@pytest.mark.slow
def test_cycles_of_create_and_close_leak_nothing(pool):
    def cycles(shared, own):
        for workers in [pool] * shared + [1] * own:
            with Executor(Walk, 3, workers=workers) as ex:
                ex.reset()
        gc.collect()
        processes = [psutil.Process(pid) for pid in (os.getpid(), *pool.worker_pids)]
        return (
            [descriptors(p.pid) for p in processes],
            children(),
            [p.memory_info().rss for p in processes],
        )

    before, after = cycles(20, 1), cycles(200, 10)
    assert np.subtract(after[0], before[0]).max() <= 0 and after[1] <= before[1]
    assert np.subtract(after[2], before[2]).max() < 4 * 2**20


def test_a_dropped_executor_ends_its_workers():
    pids = Executor(Count, 2, workers=2).worker_pids
    gc.collect()
    assert len(pids) == 2 and not any(map(alive, pids))


def test_workers_get_one_thread_unless_told_otherwise_and_sleep_when_idle(monkeypatch, keep):
    def make():
        env = Count()
        env.variables = dict(os.environ)
        return env

    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setenv("MKL_NUM_THREADS", "3")
    pool = keep(vecexec.ProcessPool(1, env={"CUDA_VISIBLE_DEVICES": ""}))
    ex = keep(Executor(make, workers=pool))
    (found,) = ex.get_attr("variables")
    names = ["OMP_NUM_THREADS", "MKL_NUM_THREADS", "CUDA_VISIBLE_DEVICES"]
    assert [found[name] for name in names] == ["1", "3", ""]
    worker = psutil.Process(ex.worker_pids[0])
    assert eventually(lambda: worker.cpu_percent(0.1) == 0)


def test_users_of_one_pool_do_not_harm_each_other(keep):
    pool = keep(vecexec.ProcessPool(2))
    first, second, third = (keep(Executor(Moody, 4, workers=pool)) for _ in range(3))
    assert first.worker_pids == second.worker_pids == pool.worker_pids
    first.reset(), second.reset()
    second.step_async(STAY)
    with pytest.raises(EnvError):
        first.call("poke", "raise")
    third.close()
    assert second.step_wait()[1].tolist() == [1] * 4
    kill(pool.worker_pids[0])
    for user in (first, second):
        with pytest.raises(WorkerDied, match="code 15" if WINDOWS else "SIGKILL"):
            user.step(STAY)
        user.reset()
    assert first.step(STAY)[1].tolist() == second.step(STAY)[1].tolist() == [1] * 4
    pool.close()
    with pytest.raises(StateError, match="ProcessPool is closed"):
        first.reset()


def test_threads_never_mix_replies(pool, keep):
    executors = [keep(Executor(Count, 4, workers=pool)) for _ in range(2)]
    seen = [[], []]

    def work(k):
        for _ in range(100):
            seen[k].append(executors[k].step(STAY)[0][3].tolist())

    for k, ex in enumerate(executors):
        ex.set_tasks([500 + k] * 4)
        ex.reset()
    threads = [threading.Thread(target=work, args=(k,)) for k in (0, 0, 1, 1)]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))
    for k in (0, 1):
        assert sorted(seen[k]) == [[t, 500 + k] for t in range(1, 201)]


@pytest.mark.slow
@posix_only
def test_a_short_soak_finds_nothing():
    script = [sys.executable, ROOT / "benchmarks" / "soak.py", "--seconds=20", "--seed=0"]
    result = subprocess.run([*script, "--min-faults=8"], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
