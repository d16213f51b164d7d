"""What envs write stays in their process, and what the user writes is never lost."""

import sys
import threading

import numpy as np
import psutil
import pytest
from helpers import posix_only, run
from test_globals import REWARDS, Work, rewards
from zoo import zeros

import vecexec
from vecexec import Collector, Executor, Sampler

two_cores = pytest.mark.skipif(vecexec._os.cores() < 2, reason="it needs two cores")

WRITERS = """
    import itertools, os, threading, numpy as np, vecexec, zoo
    FILES, IDS, STATS, VISITS = {{}}, itertools.count(), {{"steps": 0}}, np.zeros(100_000)
    class Env(zoo.Count):
        steps = 0
        def __init__(self, split):
            super().__init__()
            self.split = split
        def step(self, action):
            if self.split not in FILES:
                FILES[self.split] = open(os.devnull, "w")
            Env.steps += 1
            STATS["steps"] += 1
            VISITS[0] += 1
            info = {{"counts": [Env.steps, STATS["steps"], VISITS[0], next(IDS) + 1]}}
            return *super().step(action)[:4], info
    settings = dict(max_path_length=5, num_envs=1)
    train = vecexec.Sampler(lambda: Env("train"), zoo.zeros, workers=1, **settings)
    test = vecexec.Sampler(lambda: Env("test"), zoo.zeros, **settings)
    def evaluate():
        while not done: test.sample(1)
    done, thread = False, threading.Thread(target=evaluate, daemon=True)
    for call in range(4):
        print(*set(np.ravel(train.sample(4).env_infos["counts"][-1]).astype(int)))
        if {in_thread} and not call: thread.start()
        if not {in_thread}: test.sample(1)
    done = True
    if {in_thread}: thread.join()
    VISITS[0] = Env.steps = STATS["steps"] = 0
    IDS = itertools.count()
    print(*set(np.ravel(train.sample(1).env_infos["counts"][-1]).astype(int)))
"""


@pytest.mark.parametrize("in_thread", [False, True])
def test_what_the_envs_of_another_sampler_write_stays_here(in_thread):
    assert run(WRITERS.format(in_thread=in_thread))[0].split() == ["20", "40", "60", "80", "5"]


@two_cores
def test_a_cache_that_envs_fill_costs_no_more_as_it_grows_under_auto(module, keep):
    mine = module(
        "CACHE = {}\ndef reward(): return CACHE.setdefault(len(CACHE), np.zeros(3))[0]" + REWARDS
    )
    collector = keep(Collector(mine.Env, zeros, num_envs=20, workers="auto"))
    costs = []
    for _ in range(2):
        collector.collect(1000)
        costs.append(Work(lambda: collector.collect(10)).calls)
    assert len(mine.CACHE) > 20_000 and costs[1] < 1.1 * costs[0]


@pytest.mark.parametrize("workers", [1, pytest.param("auto", marks=two_cores)])
def test_an_edit_is_not_lost_while_another_thread_runs_envs(workers, module, keep):
    mine = module(f"""
SHARED, inside, go_on = {{"level": 0}}, threading.Event(), threading.Event()
def reward():
    return SHARED["level"]{REWARDS}
class Waits(Env):
    def step(self, action):
        self.wait()
        return super().step(action)""")
    envs, other = keep(Executor(mine.Env, 2, workers=workers)), keep(Executor(mine.Waits))
    other.envs[0].wait = lambda: (mine.inside.set(), mine.go_on.wait(30))
    envs.reset(), other.reset()
    thread = threading.Thread(target=other.step, args=([0],))
    thread.start()
    assert mine.inside.wait(30)
    mine.SHARED["level"] = 1
    assert rewards(envs) == {1}
    mine.SHARED["level"] = 2
    mine.go_on.set()
    thread.join()
    assert rewards(envs) == {2}


@pytest.mark.parametrize("workers", [1, '"auto"'])
def test_a_learner_thread_may_publish_values_at_any_moment(workers):
    out, _ = run(f"""
        import collections, sys, threading, numpy as np, vecexec, zoo
        SHARED = {{"weights": np.zeros(3), "recent": collections.deque(maxlen=50)}}
        class Env(zoo.Count):
            def observe(self): return [0, SHARED["weights"][0]]
        def learn():
            for _ in range(300_000):
                SHARED["weights"] = SHARED["weights"] + 1
                SHARED["recent"].append({{"loss": 1.0}})
        collector = vecexec.Collector(Env, zoo.zeros, num_envs=2, workers={workers})
        sys.setswitchinterval(1e-4)
        (thread := threading.Thread(target=learn)).start()
        while thread.is_alive(): collector.collect(2)
        print(*collector.collect(1).next_observations[0, :, 1])
    """)
    assert out.split() == ["300000.0"] * 2


@pytest.mark.slow
@posix_only
@pytest.mark.parametrize("workers", [1, "auto"])
def test_ctrl_c_at_any_call_loses_no_edit(workers, module, keep):
    mine = module("LEVEL, TABLE = 0, [[0]]\ndef reward(): return LEVEL + TABLE[0][0]" + REWARDS)
    sampler = keep(Sampler(mine.Env, zeros, max_path_length=1, num_envs=2, workers=workers))
    left, interrupts = 0, 0

    def profile(frame, event, argument):
        nonlocal left
        left -= event == "call"
        if left == 0:
            sys.setprofile(None)
            raise KeyboardInterrupt

    for level in range(1, 2000, 7):
        mine.LEVEL, mine.TABLE[0], left = level, [level], level
        try:
            sys.setprofile(profile)
            sampler.sample(2)
        except KeyboardInterrupt:
            interrupts += 1
        sys.setprofile(None)
        assert sampler.sample(2).rewards.tolist() == [2 * level] * 2
    assert interrupts > 100


def test_a_setting_in_an_installed_envs_package_reaches_workers(workers, tmp_path, monkeypatch):
    name = f"project_{tmp_path.name[-1]}{threading.get_native_id()}"
    package = tmp_path / "site-packages" / name
    package.mkdir(parents=True)
    (package / "__init__.py").write_text("from . import config, env")
    (package / "config.py").write_text("PAY = {'scale': 1}\nFOLDER = '/data/tmp_easy_v1'")
    (package / "env.py").write_text(
        "import zoo\nfrom . import config\n"
        "def reward(): return config.PAY['scale'] + 10 * ('hard' in config.FOLDER)" + REWARDS
    )
    monkeypatch.syspath_prepend(package.parent)
    project = __import__(name)
    project.config.PAY["scale"], project.config.FOLDER = 5, "/data/tmp_hard_v1"
    with Executor(project.env.Env, 4, workers=workers) as envs:
        envs.reset()
        assert rewards(envs) == {15}
        project.config.PAY["scale"] = 6
        assert rewards(envs) == {16}


@pytest.mark.parametrize("mode", ["r", "r+", "c"])
def test_a_memory_map_and_its_views_show_what_is_written_to_them(mode, pool, tmp_path, keep):
    np.save(tmp_path / "data.npy", np.arange(12.0).reshape(4, 3))
    data = np.load(tmp_path / "data.npy", mmap_mode=mode)
    views = data, data[::-2, 1:], np.asarray(data).T

    class Reads(vecexec.envs.PointNavigation):
        def read(self):
            return [view.tolist() for view in views]

    envs = keep(Executor(Reads, workers=pool))
    for value in (20, 30):
        (np.load(tmp_path / "data.npy", mmap_mode="r+") if mode == "r" else data)[3, 1] = value
        assert envs.call("read") == (Reads().read(),)


@posix_only
def test_a_memory_map_is_not_copied(tmp_path, keep):
    np.lib.format.open_memmap(tmp_path / "data.npy", "w+", np.uint8, (400 << 20,))
    data = np.load(tmp_path / "data.npy", mmap_mode="r")

    class Reads(vecexec.envs.PointNavigation):
        def read(self):
            return data[5]

    envs = keep(Executor(Reads, workers=1))
    assert envs.call("read") == (0,)
    assert psutil.Process(envs.worker_pids[0]).memory_info().rss < 200 << 20


def test_without_workers_nothing_is_watched():
    run("""
        import vecexec, zoo
        from vecexec._globals.watch import Watch
        del Watch.snapshot
        vecexec.Sampler(zoo.Count, zoo.zeros, max_path_length=2).sample(2, tasks=[1])
        vecexec.Collector(zoo.Count, zoo.zeros, num_envs=2, policy_in="workers").collect(2)
    """)


@pytest.mark.parametrize("other", ["CartPole-v1", "the same env"])
@pytest.mark.parametrize(
    "start, write, key",
    [
        ("np.zeros(100_000)", "V[0] += 1", 1),
        ("[0] * 3000", "V[0] += 1", 1),
        ("dict.fromkeys(range(3000), 0)", "V[len(V) + 9] = 0", -1),
    ],
)
def test_an_edit_of_large_data_that_envs_write_is_kept(other, start, write, key, module, keep):
    read = f"V.get({key}, 0)" if key < 0 else f"V[{key}]"
    mine = module(f"V = {start}\ndef reward():\n    {write}\n    return {read}" + REWARDS)
    envs = keep(Executor(mine.Env, 2, workers=1))
    here = keep(Executor(other if other == "CartPole-v1" else mine.Env, 2))
    for value in range(3):
        here.reset(), here.step([0, 0])
        mine.V[key] = value
        here.step([0, 0]), envs.reset()
        assert rewards(envs) == {value}


@pytest.mark.parametrize("workers", [1, pytest.param("auto", marks=two_cores)])
def test_an_equal_object_is_followed_in_place_of_the_old(workers, module, keep):
    code = "CONFIG, STEPS = {'pay': 0}, 0\ndef reward():\n    global STEPS\n    STEPS += 1\n"
    mine = module(code + "    return CONFIG['pay']" + REWARDS)
    envs = keep(Executor(mine.Env, 2, workers=workers))
    envs.reset()
    for pay in (1, 2):
        mine.CONFIG = dict(mine.CONFIG)
        assert rewards(envs) == {pay - 1}
        mine.CONFIG["pay"] = pay
        assert rewards(envs) == {pay}


@two_cores
@pytest.mark.parametrize("remove", [dict.clear, lambda cache: cache.pop("pay")])
@pytest.mark.parametrize("has_thread", [False, True])
def test_a_cache_that_envs_fill_can_be_cleared_often(remove, has_thread, module, keep, request):
    if has_thread:
        (timer := threading.Timer(60, int)).start()
        request.addfinalizer(timer.cancel)
    code = "PAY, CACHE = 0, {'other': 0}\ndef reward(): return CACHE.setdefault('pay', PAY)"
    mine = module(code + REWARDS)
    envs = keep(Executor(mine.Env, 2, workers="auto"))
    envs.reset()
    for mine.PAY in range(4):
        assert rewards(envs) == {mine.PAY}
        remove(mine.CACHE)


def test_a_default_that_envs_choose_never_replaces_the_users_value(module, keep):
    code = "PAY = None\ndef reward():\n    global PAY\n    PAY = PAY or 1\n    return PAY"
    mine = module(code + REWARDS)
    mine.PAY = 5
    envs = keep(Executor(mine.Env, workers=1))
    envs.reset()
    with pytest.raises(Exception, match=r"PAY has a value .* in the env's factory"):
        rewards(envs)


def test_a_setting_that_is_copied_to_a_field_of_its_name_is_no_flag(module, keep):
    code = "import types\nconfig, sensor = (types.SimpleNamespace(noisy=False) for _ in 'ab')\n"
    mine = module(
        code + "def reward():\n    sensor.noisy = config.noisy\n    return sensor.noisy" + REWARDS
    )
    mine.config.noisy = True
    envs = keep(Executor(mine.Env, workers=1))
    envs.reset()
    assert rewards(envs) == {1}


def test_a_dict_that_is_its_own_attributes_is_followed():
    out, _ = run("""
        import vecexec, zoo
        class Config(dict):
            def __init__(self, **values):
                super().__init__(values)
                self.__dict__ = self
        config = Config(level=0)
        class Env(zoo.Count):
            def observe(self): return [0, config.level]
        envs = vecexec.Executor(Env, workers=1)
        for config.level in (1, 2): print(int(envs.reset()[0][0, 1]))
    """)
    assert out.split() == ["1", "2"]
