"""No generator's stream is played twice because it was copied."""

import functools
import random
import sys

import numpy as np
import pytest
from helpers import assert_same, run
from zoo import Count, Script

import vecexec
from vecexec import Act, Executor, Sampler
from vecexec._util import generators, pickling


def torch():
    return pytest.importorskip("torch")


OWN = {
    "Generator": (lambda: np.random.default_rng(0), lambda g: g.random()),
    "RandomState": (lambda: np.random.RandomState(0), lambda g: g.rand()),
    "BitGenerator": (lambda: np.random.Philox(0), lambda g: g.random_raw() / 2**64),
    "Random": (lambda: random.Random(0), lambda g: g.random()),
    "subclass": (lambda: type("Dice", (random.Random,), {})(0), lambda g: g.random()),
    "torch": (
        lambda: torch().Generator().manual_seed(0),
        lambda g: sys.modules["torch"].rand(1, generator=g).item(),
    ),
}
PROCESS_WIDE = {
    "np.random": (lambda: np.random.uniform, lambda draw: draw()),
    "random": (lambda: random.uniform, lambda draw: draw(0, 1)),
    "random, in C": (lambda: random.random, lambda draw: draw()),
    "torch's": (lambda: torch().default_generator, OWN["torch"][1]),
}


@pytest.mark.parametrize("name", PROCESS_WIDE)
def test_a_process_wide_generator_is_never_copied(name):
    original = PROCESS_WIDE[name][0]()
    (copy,) = pickling.loads(pickling.dumps([original]))
    assert getattr(copy, "__self__", copy) is getattr(original, "__self__", original)


class Drawing(Count):
    def __init__(self, source, draw):
        super().__init__()
        self.source, self.how = source, draw

    def draw(self):
        return self.how(self.source)


@pytest.mark.parametrize("name", [*OWN, *PROCESS_WIDE])
def test_clones_share_no_stream(name, pool, keep):
    make, draw = (OWN | PROCESS_WIDE)[name]
    assert len(set(keep(Executor(Drawing(make(), draw), 6, workers=pool)).call("draw"))) == 6


def test_workers_do_not_repeat_each_other_from_a_generator_that_all_envs_share(keep):
    shared = np.random.default_rng(0)
    envs = keep(Executor(lambda: Drawing(shared, lambda g: g.random()), 4, workers=2))
    drawn = envs.call("draw")
    assert len(set(drawn)) == 4 and shared.random() == np.random.default_rng(0).random()


@pytest.mark.parametrize("place", ["script", "module"])
def test_nor_from_a_generator_in_a_global(place, tmp_path):
    env = """if True:
        import numpy as np, vecexec, zoo
        DATA, RNG = list(range(100_001)), np.random.default_rng(0)
        class Env(zoo.Count):
            def observe(self): return [0, DATA[RNG.integers(len(DATA))]]
    """
    (tmp_path / "drawing.py").write_text(env)
    trainer = "\nprint(*vecexec.Executor(Env, 2, workers=2, seed=0).reset()[0][:, 1])"
    code = env if place == "script" else "from drawing import *"
    first, second = run(code + trainer, cwd=tmp_path)[0].split()
    assert first != second


@pytest.mark.parametrize("layout", [0, "auto", "pool"])
@pytest.mark.parametrize("name", [*OWN, *PROCESS_WIDE])
def test_a_policy_in_workers_never_repeats_its_noise(name, layout, pool):
    make, draw = (OWN | PROCESS_WIDE)[name]
    source = make()

    def policy(obs, ctx):
        return Act(np.zeros(len(obs), int), {"noise": [draw(source) for _ in obs]})

    settings = {"workers": pool if layout == "pool" else layout, "policy_in": "workers", "seed": 0}
    mine = getattr(source, "__self__", source)
    before = generators.checksum(mine)
    with Sampler(Count, policy, max_path_length=2, num_envs=3, **settings) as sampler:
        noise = [sampler.sample(6).agent_infos["noise"] for _ in range(3)]
        sampler.calls = 1
        assert_same(sampler.sample(6).agent_infos["noise"], noise[1])
    assert len(np.unique(noise)) == 36
    assert generators.checksum(mine) == before


def test_a_generator_that_a_policy_makes_on_its_way_is_refused(keep):
    class Lazy:
        @functools.cached_property
        def rng(self):
            return np.random.default_rng(0)

        def __call__(self, obs, ctx):
            return self.rng.integers(3, size=len(obs))

    with pytest.raises(vecexec.PolicyError, match="has made a random generator"):
        keep(Sampler(Count, Lazy(), max_path_length=1, workers=1, policy_in="workers")).sample(2)


def test_a_batchers_policy_has_new_noise_in_each_slice_and_worker(keep):
    def policy(obs, ctx):
        return Act(np.zeros(len(obs), int), {"noise": ctx.params.random(len(obs))})

    params = np.random.default_rng(0)
    batcher = keep(vecexec.Batcher(Count, policy, 2, num_envs=2, workers=2, params=params))
    noise = []
    for _ in range(2):
        batcher.reset()
        for _ in range(2):
            batcher.execute()
            noise += batcher.get()[0].agent_infos["noise"].tolist()
    assert len(set(noise)) == 16


def test_a_new_workers_set_task_draws_what_the_lost_ones_drew(remote, keep):
    def hook(env, task):
        env.task = task + np.random.random()

    envs = keep(Executor(lambda: Script(lambda t, k: {}), 4, workers=remote, set_task=hook))
    envs.set_tasks([0] * 4)
    envs.set_tasks([1] * 4)
    expected = envs.get_attr("task")
    with pytest.raises(vecexec.WorkerDied):
        envs.set_attr("script", lambda t, k: __import__("os")._exit(1))
        envs.reset()
        envs.step([0] * 4)
    envs.reset()
    assert envs.get_attr("task") == expected


def test_what_a_hook_draws_is_the_same_in_every_run_of_a_script():
    code = """
        import enum, numpy as np, vecexec, zoo
        class Side(enum.Enum):
            LEFT = 1
        class Goal:
            x = 1
        def hook(env, task):
            env.task = np.random.randint(100, 10**6)
        tasks = [Goal(), Side.LEFT, set("abcdefgh"), lambda: 1]
        sampler = vecexec.Sampler(zoo.Count, zoo.zeros, max_path_length=1, set_task=hook, seed=0)
        print(*sampler.sample(1, tasks=tasks).observations[:, 1])
    """
    first, second = run(code)[0], run(code)[0]
    assert first == second and len(set(first.split())) == 4
