"""Whose time counts against which limit, how cores are counted, and processes that are odd."""

import os
import time

import numpy as np
import pytest
from helpers import children, posix_only, run
from test_closing import USERS, user
from zoo import WINDOWS, Count, Moody, misbehave

import vecexec
from vecexec import Executor, WorkerTimeout

linux_only = pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="it needs Linux")


def slowly(value):
    time.sleep(0.8)
    return value


class SlowToLoad:
    """As a policy is whose unpickling imports torch."""

    def __reduce__(self):
        return slowly, (vecexec.random_policy,)

    def __call__(self, obs, ctx):
        raise AssertionError("only its copy runs")


@pytest.mark.parametrize("kind", ["Sampler", "Collector", "Batcher"])
def test_unpickling_a_policy_is_no_timeout(kind, pool, keep):
    settings = {"num_envs": 1, "workers": pool, "timeout": 0.3, "policy_in": "workers"}
    if kind == "Batcher":
        it = keep(vecexec.Batcher(Count, SlowToLoad(), 3, **settings))
        it.reset()
        it.execute()
        data = it.get()[0]
    else:
        it = keep(getattr(vecexec, kind)(Count, SlowToLoad(), max_path_length=3, **settings))
        data = it.sample(1) if kind == "Sampler" else it.collect(3)
    assert data.rewards.ravel().tolist() == [1, 2, 3]


@pytest.mark.parametrize("name", USERS[1:])
def test_building_envs_is_no_timeout(name, pool, keep):
    it, work = user(name, lambda: time.sleep(0.4) or Count(), workers=pool, timeout=0.25)
    pids = keep(it).worker_pids
    work()
    assert it.worker_pids == pids


@pytest.mark.parametrize("name", ["step", "workers"])
@pytest.mark.slow
def test_start_timeout_catches_a_constructor_that_hangs(name):
    before = children()
    with pytest.raises(WorkerTimeout, match=r"(?s)no part of its start-up.*misbehave"):
        user(name, lambda: misbehave("hang"), workers=1, start_timeout=15 if WINDOWS else 3)
    assert children() <= before


def test_start_timeout_is_for_each_env_and_not_for_steps(pool, keep):
    pids = keep(Executor(Count, 3, workers=pool)).worker_pids
    envs = keep(Executor(lambda: time.sleep(0.2) or Moody(), 12, workers=pool, start_timeout=0.6))
    envs.set_attr("mood", [{"sleep": 0.9}, *[{}] * 11])
    envs.reset()
    assert envs.step(np.zeros(12, int))[1].sum() == 12 and envs.worker_pids == pids


def test_a_users_timeout_holds_for_its_own_calls_alone(keep):
    pool = keep(vecexec.ProcessPool(1))
    slow, quick = Executor(Moody, workers=pool), Executor(Moody, workers=pool, timeout=0.3)
    slow.set_attr("mood", {"sleep": 1})
    slow.reset(), quick.reset()
    slow.step_async([0])
    assert quick.step([0])[1] == slow.step_wait()[1] == 1
    quick.set_attr("mood", {"step": "hang"})
    quick.step_async([0])
    with pytest.raises(WorkerTimeout, match=r"0\.3 s"):  # although nobody waits for `quick`
        slow.step([0])


def test_users_of_a_pool_are_spread_over_its_workers(keep):
    pool = keep(vecexec.ProcessPool(2))
    first, second = (Executor(Count, workers=pool) for _ in range(2))
    assert first.worker_pids + second.worker_pids == pool.worker_pids
    second.close()
    assert Executor(Count, workers=pool).worker_pids == pool.worker_pids[1:]


@pytest.mark.parametrize("name", ["start_timeout", "close_timeout"])
def test_bad_limits_are_named(name):
    with pytest.raises(ValueError, match=f"{name} must be between"):
        Executor(Count, workers=1, **{name: 0})
    with pytest.raises(TypeError, match=f"{name} must be a number"):
        Executor(Count, workers=1, **{name: "1"})


@posix_only
@pytest.mark.parametrize("closed", [[0], [1], [2], [0, 1, 2]])
@pytest.mark.parametrize("when", ["from the start", "later"])
@pytest.mark.slow
def test_an_envs_output_never_reaches_the_results(closed, when):
    code = f"""
        import contextlib, os, vecexec, zoo
        class Env(zoo.Count):
            def step(self, action):
                for descriptor in (0, 1, 2):
                    with contextlib.suppress(OSError):
                        os.write(descriptor, b"x" * 3000)
                return super().step(action)
        for descriptor in {closed if when == "later" else []}:
            os.close(descriptor)
        with vecexec.Sampler(Env, zoo.zeros, max_path_length=3, num_envs=2, workers="auto") as it:
            paths = it.sample(2)
        os._exit(paths.observations.tolist() != [[0, 1000], [1, 1000], [2, 1000]] * 2)
    """
    early = closed if when == "from the start" else []
    run(code, preexec_fn=lambda: list(map(os.close, early)))


@linux_only
@pytest.mark.parametrize(
    ("membership", "files", "slurm", "cores"),
    [
        ("0::/a/b", {"a/cpu.max": "250000 100000", "a/b/cpu.max": "max 100000"}, "", 2),
        ("1:cpu,cpuacct:/", {"cpu,cpuacct/cpu.cfs_quota_us": "50"}, "", 1),
        ("1:cpuacct,cpu:/job", {"cpu,cpuacct/job/cpu.cfs_quota_us": "300"}, "", 3),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1"}, "", 8),
        ("0::/", {"cpu.max": "max 100000"}, "5", 5),
        ("0::/", {}, "64", 8),
    ],
)
def test_auto_respects_quotas(membership, files, slurm, cores, tmp_path, monkeypatch):
    from vecexec._os.posix import limits

    periods = {name.replace("quota", "period"): "100" for name in files}
    for name, text in {**periods, **files, "membership": membership}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(limits, "_CGROUPS", tmp_path)
    monkeypatch.setattr(limits, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: set(range(8)))
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", slurm)
    assert limits.cores() == cores


@linux_only
def test_workers_get_every_core_although_torch_has_pinned_the_caller(monkeypatch):
    pytest.importorskip("torch")
    monkeypatch.setenv("OMP_PROC_BIND", "true")
    code = """
        import os, vecexec, zoo
        cores = os.sched_getaffinity(0)
        import torch
        class Env(zoo.Count):
            def cores(self):
                return torch.ones(1) and os.sched_getaffinity(0)
        print(len(os.sched_getaffinity(0)), *vecexec.Executor(Env, workers=1).call("cores"))
    """
    assert run(code)[0] == f"1 {os.sched_getaffinity(0)}\n"
