"""Code that draws from the process's generators gets streams of its own, and no other code does."""

import contextlib
import functools
import importlib
import random
import sys
import threading
from random import gauss

import gymnasium as gym
import numpy as np
import pytest
from helpers import assert_same, posix_only, run, users_generators
from numpy.random import uniform

from vecexec import Collector, Executor, OwnGenerators, Sampler, random_policy
from vecexec._code.walk import Walk
from vecexec._random.sources import sources_of
from vecexec._random.streams import Source
from vecexec.testing import check_env

TABLE = {"noise": {"wind": np.random.normal}}


def from_torch(env):
    import torch

    return torch.rand(()).item()


def reseeding(env):
    random.seed(env.t)
    return 0.0


DRAWS = {
    "np.random": lambda env: np.random.normal(),
    "random": lambda env: random.random() + random.gauss(0, 1),
    "torch": from_torch,
    "the class's space": lambda env: env.observation_space.sample()[0],
}


class Draws(gym.Env):
    """Observes what its `set_task`, `reset` and `step` have drawn."""

    observation_space = gym.spaces.Box(-9, 9, (3,), np.float64)
    action_space = gym.spaces.Discrete(2)

    def __init__(self, draw):
        self.draw, self.drawn, self.t = draw, np.zeros(3), 0

    def set_task(self, task):
        self.drawn[0] = self.draw(self)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        self.drawn[1:] = self.draw(self), 0
        return self.drawn.copy(), {}

    def step(self, action):
        self.t += 1
        self.drawn[2] = self.draw(self)
        return self.drawn.copy(), 0.0, False, False, {}


@pytest.fixture(params=DRAWS)
def draw(request):
    if request.param == "torch":
        pytest.importorskip("torch")
    np.random.seed(0)
    np.random.normal()  # which leaves the second of a pair waiting
    return DRAWS[request.param]


def sample(env, seed=0, **settings):
    with Sampler(env, random_policy, max_path_length=3, seed=seed, **settings) as sampler:
        return [sampler.sample(20, tasks=[1.0, 2.0]).padded() for _ in range(2)]


def test_a_samplers_envs_draw_alike_on_every_layout(draw, pool):
    before = users_generators()
    first, second = found = sample(lambda: Draws(draw), num_envs=3)
    assert users_generators() == before
    for settings in ({"num_envs": 7}, {"num_envs": 5, "policy_in": "workers"}):
        assert_same(sample(lambda: Draws(draw), workers=pool, **settings), found)
    seen = np.concatenate([first["next_observations"], second["next_observations"]])
    assert [len(np.unique(seen[..., i])) for i in range(3)] == [2, 80, 240]
    other = sample(lambda: Draws(draw), seed=1, num_envs=1)[0]["next_observations"]
    assert not np.isin(other, seen).any()


def test_an_executors_envs_draw_alike_on_every_layout_whatever_is_asked_of_them(draw, pool):
    def trace(workers, between_steps=lambda envs: None):
        with Executor(lambda: Draws(draw), 2, 2, 3, workers=workers, seed=0) as envs:
            envs.set_tasks([1, 1])
            steps = (between_steps(envs) or envs.step([0] * 4)[0] for _ in range(40))
            return np.array([envs.reset()[0], *steps])

    before, found = users_generators(), trace(0)
    assert users_generators() == before
    assert_same(trace(pool, lambda envs: envs.get_attr("t") and None), found)
    assert found[0, 0, 0] == found[0, 1, 0] != found[0, 2, 0]  # a block has one task
    assert len(np.unique(found[..., 1])) == 4 * 14


def test_a_path_plays_again_in_own_generators_alone(draw):
    paths = Sampler(lambda: Draws(draw), random_policy, max_path_length=4, seed=0).sample(3)
    before, env = users_generators(), OwnGenerators(Draws(draw))
    seen = [env.reset(seed=int(paths.seeds[2]))[0], *(env.step(0)[0] for _ in range(3))]
    assert_same(np.array(seen), paths[2]["observations"])
    assert users_generators() == before


def test_a_step_that_raises_advances_the_streams(draw):
    class Fails(Draws):
        def step(self, action):
            super().step(action)
            raise ValueError("after the draw")

    def draws(env):
        env.reset(seed=0)
        for _ in range(3):
            with contextlib.suppress(ValueError):
                env.step(0)
            yield env.unwrapped.drawn[2]

    assert list(draws(OwnGenerators(Fails(draw)))) == list(draws(OwnGenerators(Draws(draw))))


def test_a_resumed_sampler_goes_on_with_the_episodes_and_tasks_of_the_first(draw, workers, keep):
    def make(seed):
        settings = {"num_envs": 2, "workers": workers, "seed": seed}
        return keep(Sampler(lambda: Draws(draw), random_policy, max_path_length=1, **settings))

    first, second = make(0), make(1)
    earlier = first.sample(3, tasks=[1.0])
    second.sample(3, tasks=[1.0])
    second.load_state_dict(first.state_dict())
    found = second.sample(3, tasks=[1.0]).observations
    assert_same(found, first.sample(3, tasks=[1.0]).observations)
    assert not np.isin(found[:, 1], earlier.observations).any()


def test_an_env_that_seeds_random_does_not_rewind_the_users(workers):
    before = users_generators()
    sample(lambda: Draws(reseeding), workers=workers)
    assert users_generators() == before


class Gust:
    def blow(self):
        return np.random.random()


def test_a_task_may_bring_the_code_that_draws(pool):
    class Windy(Draws):
        def set_task(self, task):
            self.draw = lambda env: task.blow()

    def rewards(**settings):
        env = lambda: Windy(lambda env: 0)  # noqa: E731
        with Sampler(env, random_policy, max_path_length=2, seed=0, **settings) as sampler:
            return sampler.sample(6, tasks=[Gust()]).next_observations

    assert_same(rewards(num_envs=2), rewards(num_envs=5, workers=pool))
    assert len(np.unique(rewards()[:, 2])) == 12


# What counts as a use


class Trainer:
    config = {"mass": 1.0}

    def make(self):
        return self.config

    def train(self):
        return np.random.permutation(9)


class OnlyTasks(gym.Env):
    def sample_tasks(self, n):
        return np.random.rand(n)


class AlsoInReset(OnlyTasks):
    def reset(self):
        return self.sample_tasks(1)


def imports_it():
    import numpy

    return numpy.random.rand()


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        (lambda: np.random.default_rng(0).random(), Source.NOTHING),
        (lambda env: np.zeros(1) + env.np_random.random(), Source.NOTHING),
        (lambda: random.Random(0).random(), Source.NOTHING),
        (np.random.RandomState(0).uniform, Source.NOTHING),
        (Trainer().make, Source.NOTHING),
        (OnlyTasks, Source.NOTHING),
        (gym.make("CartPole-v1"), Source.NOTHING),
        (gym.make("vecexec/PointNavigation-v0"), Source.NOTHING),
        (AlsoInReset, Source.NUMPY),
        (Trainer().train, Source.NUMPY),
        (lambda: uniform(), Source.NUMPY),
        (lambda: np.random.seed(0), Source.NUMPY),
        (lambda rng=np.random: rng.rand(), Source.NUMPY),
        (lambda: TABLE["noise"]["wind"](), Source.NUMPY),
        (functools.partial(Draws, np.random.rand), Source.NUMPY),
        (functools.cache(imports_it), Source.NUMPY),
        (gym.wrappers.TransformReward(Draws(int), lambda r: uniform()), Source.NUMPY),
        (lambda: gauss(0, 1), Source.RANDOM),
        (lambda: random.random(), Source.RANDOM),
        (lambda space: space.sample(), Source.SPACES),
        (lambda: OwnGenerators(None), Source.ALL),
    ],
)
def test_the_names_in_code_tell_what_it_draws_from(code, expected):
    assert sources_of(Walk(code)) == expected


@pytest.mark.parametrize("name", sorted(set(np.random.mtrand.__all__) - {"RandomState"}))
def test_every_function_of_np_random_counts(name):
    counts = name != "get_bit_generator"
    assert bool(sources_of(Walk(getattr(np.random, name)))) == counts


def test_scipys_distributions_count_as_np_random():
    stats = pytest.importorskip("scipy.stats")
    frozen = stats.norm()
    for code in (lambda: stats.norm.rvs(), lambda: frozen.rvs(), Draws(frozen.rvs)):
        assert Source.NUMPY in sources_of(Walk(code))


@pytest.fixture
def installed(tmp_path, monkeypatch):
    """Writes the files of packages as pip would, and imports the last."""
    site = tmp_path / "site-packages"
    site.mkdir()
    monkeypatch.syspath_prepend(site)

    def install(files):
        for name, text in files.items():
            (site / name).parent.mkdir(exist_ok=True)
            (site / name).write_text(text)
        importlib.invalidate_caches()
        return importlib.import_module(name.removesuffix(".py").replace("/", "."))

    return install


def test_the_whole_package_of_an_installed_env_is_read(installed, pool):
    env = installed(
        {
            "gusty/__init__.py": "",
            "gusty/air.py": "import random\ndef gust(): return random.random()",
            "gusty/env.py": "import zoo\nfrom gusty import air\nclass Env(zoo.Count):\n"
            "    def observe(self): return [air.gust(), 0]",
        }
    ).Env
    assert_same(sample(env), sample(env, workers=pool))


def test_a_module_that_an_env_imports_late_is_read_and_not_run(tmp_path):
    (tmp_path / "late").mkdir()
    (tmp_path / "late" / "__init__.py").write_text("")
    (tmp_path / "late" / "noise.py").write_text("from .deep import jitter")
    (tmp_path / "late" / "deep.py").write_text(
        "import numpy as np\njitter = lambda: np.random.rand()"
    )
    code = """
        import sys, vecexec, zoo
        class Env(zoo.Count):
            def observe(self):
                from late.noise import jitter
                return [0, jitter()]
        for workers in (1, 0, 0):
            with vecexec.Sampler(Env, zoo.zeros, max_path_length=1, workers=workers) as sampler:
                print("late" in sys.modules, *sampler.sample(2, seed=0).observations[:, 1])
    """
    imported, *drawn = zip(*map(str.split, run(code, cwd=tmp_path)[0].splitlines()))
    assert imported == ("False", "False", "True") and [len(set(each)) for each in drawn] == [1, 1]


@pytest.mark.parametrize("is_outermost", [True, False])
def test_own_generators_is_the_remedy_for_draws_through_another_package(
    is_outermost, installed, pool
):
    coins = installed(
        {f"coins{is_outermost}.py": "import random\ndef toss(): return random.random()"}
    )

    def bare():
        return Draws(lambda env: coins.toss() if env.t > 1 else 0)

    def wrapped():
        env = OwnGenerators(bare())
        return env if is_outermost else gym.wrappers.TimeLimit(env, 99)

    before, (finding,) = users_generators(), check_env(bare)
    assert "from random through" in finding.problem and "OwnGenerators" in finding.fix
    assert check_env(wrapped) == []
    found = sample(wrapped)
    assert_same(found, sample(wrapped, workers=pool))
    assert len(np.unique(found[0]["next_observations"][:, 1:, 2])) == 80
    assert users_generators() == before


def test_own_generators_says_what_to_do_for_another_kind_of_env():
    with pytest.raises(TypeError, match=r"must be a Gymnasium env.*draws_from"):
        OwnGenerators(object())


# A good guest


def test_nothing_is_patched_and_nothing_is_swapped_around_code_that_does_not_draw():
    run("""
        import copy, random, gymnasium as gym, numpy as np
        modules = np.random, np.random.bit_generator, gym.spaces.space, gym.utils.seeding, random
        before = [dict(vars(module)) for module in modules]
        import vecexec
        mine = np.random.get_bit_generator()
        def check(result=None):
            assert np.random.get_bit_generator() is mine
            return result
        class Env(gym.Env):
            def __init__(self):
                self.observation_space = self.action_space = check(gym.spaces.Discrete(2))
                self.kept = self.action_space.np_random
            def set_task(self, task): check()
            def reset(self, *, seed=None, options=None): return check((0, {}))
            def step(self, action): return check((0, self.np_random.random(), False, False, {}))
        policy = lambda obs, ctx: check(obs)
        sampler = vecexec.Sampler(Env, policy, max_path_length=2)
        sampler.sample(2, seed=1, tasks=[1], reset_options=lambda *_: check())
        vecexec.Collector(Env, policy, num_envs=2, tasks=lambda rng: check(1)).collect(2)
        assert copy.deepcopy(vecexec.Executor(Env).envs[0]).kept.random() < 1
        for module, names in zip(modules, before):
            assert all(vars(module)[name] is value for name, value in names.items())
    """)


def test_a_learner_keeps_its_numbers_while_another_thread_samples():
    asked, answered = threading.Semaphore(0), threading.Semaphore(0)

    def policy(obs, ctx):
        asked.release()
        assert answered.acquire(timeout=30)
        return ctx.normal(2)

    def learn(pause):
        random.seed(0), np.random.seed(0)
        return [
            (pause(), random.random(), np.random.normal(), answered.release()) for _ in range(9)
        ]

    expected = learn(lambda: True)
    answered = threading.Semaphore(0)
    with Sampler("vecexec/PointNavigation-v0", policy, max_path_length=3, seed=0) as sampler:
        thread = threading.Thread(target=lambda: [sampler.sample(2, seed=0) for _ in range(3)])
        thread.start()
        assert learn(lambda: asked.acquire(timeout=30)) == expected
        thread.join()


def test_threads_whose_envs_draw_take_turns(draw):
    def slow(env):
        threading.Event().wait(1e-4)
        return draw(env)

    expected, before, found = sample(lambda: Draws(draw)), users_generators(), []
    threads = [
        threading.Thread(target=lambda: found.append(sample(lambda: Draws(slow), num_envs=4)))
        for _ in range(2)
    ]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))
    assert_same(found, [expected] * 2)
    assert users_generators() == before


@pytest.mark.slow
@posix_only
@pytest.mark.parametrize("kind", ["MT19937", "PCG64"])
def test_a_thread_that_draws_arrays_does_not_crash_numpy(kind):
    run(f"""
        import os, threading, numpy as np, vecexec, zoo
        np.random.set_bit_generator(np.random.{kind}(0))
        def augment():
            while True: np.random.random(200_000)
        threading.Thread(target=augment, daemon=True).start()
        env = lambda: zoo.Script(lambda t, k: {{"reward": np.random.random(50_000)[0]}})
        with vecexec.Executor(env, 4, seed=0) as envs:
            envs.reset()
            for _ in range(100): envs.step([0] * 4)
        os._exit(0)
    """)


def calls_in(function):
    """A measure of cost that does not vary."""
    count = 0

    def profile(frame, event, argument):
        nonlocal count
        count += 1

    sys.setprofile(profile)
    try:
        function()
    finally:
        sys.setprofile(None)
    return count


def test_data_that_code_merely_holds_costs_nothing():
    class Agent:
        def __init__(self, data):
            self.data = data

        def act(self, obs, ctx):
            return np.zeros(len(obs), int)

        def draw(self, rng, *_):
            return self.data[0]

    def use(agent):
        env, settings = lambda: Draws(lambda env: 0), {"num_envs": 2, "max_path_length": 2}
        Collector(env, agent.act, tasks=agent.draw, **settings).collect(4)
        Sampler(env, agent.act, **settings).sample(1, seed=0, reset_options=agent.draw)

    small, large = (Agent([{"goal": [i]} for i in range(size)]) for size in (300, 30_000))
    use(small)
    assert calls_in(lambda: use(large)) < 1.1 * calls_in(lambda: use(small))
