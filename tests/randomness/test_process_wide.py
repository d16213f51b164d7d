"""What envs, tasks and policies draw follows from our seed, and the user's generators stay put."""

import random
import sys
import threading

import gymnasium as gym
import numpy as np
import pytest
from helpers import assert_same, run

import vecexec
from vecexec import Collector, Executor, Sampler
from vecexec._random import generators

RNG = np.random.default_rng(0)


def from_torch(env):
    import torch

    return torch.rand(()).item()


def out_of_sight(env):
    """As a library would draw, whose code we do not read."""
    return sys.modules["ran" + "dom"].random()


DRAWS = {
    "random": lambda env: random.random() + random.gauss(0, 1),
    "torch": from_torch,
    "class's space": lambda env: env.observation_space.sample()[0],
    "new space": lambda env: gym.spaces.Dict(a=gym.spaces.Box(0, 1)).sample()["a"][0],
    "unseeded": lambda env: np.random.default_rng().random(),
    "global": lambda env: RNG.random(),
    "library": out_of_sight,
}


class Draws(gym.Env):
    """Observes what its constructor, `set_task`, `reset` and `step` have drawn."""

    observation_space = gym.spaces.Box(-9, 9, (4,), np.float64)
    action_space = gym.spaces.Discrete(2)

    def __init__(self, draw, in_constructor=True, first_step=1):
        self.draw, self.first_step = draw, first_step
        self.drawn = np.array([draw(self) if in_constructor else 0, 0, 0, 0], float)

    def set_task(self, task):
        self.drawn[1] = self.draw(self)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.drawn[2:], self.t = (self.draw(self) if self.first_step == 1 else 0, 0), 0
        return self.drawn, {}

    def step(self, action):
        self.t += 1
        self.drawn[3] = self.draw(self) if self.t >= self.first_step else 0
        return self.drawn, 0.0, False, False, {}


def users_generators():
    state = np.random.get_state()
    return state[2:], list(map(generators.checksum, [RNG, *generators.shared()]))


@pytest.fixture(params=DRAWS)
def draw(request):
    if request.param == "torch":
        pytest.importorskip("torch")
    return DRAWS[request.param]


def sample(env, policy=vecexec.random_policy, seed=0, **settings):
    with Sampler(env, policy, max_path_length=3, seed=seed, **settings) as sampler:
        return [sampler.sample(50, tasks=[1, 2]).padded() for _ in range(2)]


def test_a_samplers_envs_draw_alike_on_every_layout(draw, pool):
    before = users_generators()
    first, second = found = sample(lambda: Draws(draw), num_envs=3)
    assert users_generators() == before
    for settings in ({"num_envs": 7}, {"num_envs": 5, "policy_in": "workers"}):
        assert_same(sample(lambda: Draws(draw), workers=pool, **settings), found)
    seen = np.concatenate([first["next_observations"], second["next_observations"]])
    assert [len(np.unique(seen[..., i])) for i in range(4)] == [1, 2, 200, 600]
    other = sample(lambda: Draws(draw), seed=1, num_envs=1)[0]["next_observations"]
    assert not np.isin(other[..., [0, 2, 3]], seen).any()


def test_an_executors_envs_draw_alike_on_every_layout(draw, pool):
    def trace(workers):
        in_constructor = draw is not DRAWS["global"]  # there, that generator is the user's
        with Executor(
            lambda: Draws(draw, in_constructor), 2, 2, 3, workers=workers, seed=0
        ) as envs:
            envs.set_tasks([1, 1])
            return np.array([envs.reset()[0], *(envs.step([0] * 4)[0] for _ in range(40))])

    before, found = users_generators(), trace(0)
    assert users_generators() == before
    assert_same(trace(pool), found)
    assert found[0, 0, 1] == found[0, 1, 1] != found[0, 2, 1]  # a block has one task
    assert len(np.unique(found[..., 2])) == 4 * 14


@pytest.mark.parametrize("name", ["random", "library"])
def test_a_first_draw_that_comes_late_follows_the_seed_too(name, pool):
    late = DRAWS[name]

    def trace(workers):
        with Executor(lambda: Draws(late, False, 150), 3, workers=workers) as envs:
            envs.reset(seed=0)
            return np.array([envs.step([0] * 3)[0][:, 3] for _ in range(160)])[149:]

    before, found = users_generators(), trace(0)
    assert users_generators() == before and len(np.unique(found)) == found.size
    assert_same(trace(0), found)
    assert_same(trace(pool), found if name == "random" else trace(pool))


def test_envs_that_draw_alike_when_built_do_not_share_their_noise():
    class Noisy(Draws):
        def __init__(self):
            self.parts = {"noise": np.random.RandomState(np.random.randint(99))}
            super().__init__(lambda env: env.parts["noise"].rand(), False)

    seen = sample(Noisy, num_envs=100)[0]["next_observations"]
    assert len(np.unique(seen[..., 3])) == 300


def test_a_resumed_sampler_has_the_envs_that_the_first_had(workers, policy_in, keep):
    def make():
        settings = {"num_envs": 3, "workers": workers, "policy_in": policy_in}
        env = lambda: Draws(lambda env: np.random.random())  # noqa: E731
        return keep(Sampler(env, vecexec.random_policy, max_path_length=1, **settings))

    first, second = make(), make()
    second.sample(3, tasks=[1])
    second.load_state_dict(first.state_dict())
    assert_same(second.sample(3, tasks=[1]).observations, first.sample(3, tasks=[1]).observations)


def test_what_a_module_draws_on_import_does_not_reach_the_first_env(tmp_path):
    (tmp_path / "listed.py").write_text(
        "import numpy as np, zoo\n"
        "np.random.seed(0)\n"
        "class Listed(zoo.Count):\n"
        "    def __init__(self):\n"
        "        super().__init__()\n"
        "        self.task = np.random.randint(10**6)\n"
    )
    code = f"""
        import sys, gymnasium, vecexec, zoo
        sys.path.append({str(tmp_path)!r})
        gymnasium.register("Listed-v0", "listed:Listed", disable_env_checker=True)
        for workers in (2, 0):
            settings = dict(max_path_length=1, num_envs=4, seed=0, workers=workers)
            with vecexec.Sampler("Listed-v0", zoo.zeros, **settings) as it:
                print(*it.sample(4).observations[:, 1])
    """
    assert len(set(run(code)[0].split())) == 1


def torch_noise(rows):
    torch = sys.modules["torch"]
    return torch.distributions.Normal(torch.zeros(rows), 1).sample()


NOISES = {
    "np.random": lambda rows: np.random.normal(size=rows),
    "random": lambda rows: [random.random() for _ in range(rows)],
    "torch": torch_noise,
    "own": lambda rows: RNG.random(rows),
}


@pytest.mark.parametrize("name", NOISES)
def test_a_seed_fixes_a_policys_own_noise_and_evaluating_changes_nothing(name, pool):
    noise = NOISES[name]
    if name == "torch":
        pytest.importorskip("torch")

    def policy(obs, ctx):
        return vecexec.Act(np.zeros(len(obs), int), {"noise": noise(len(obs))})

    def train(evaluations, workers):
        generators.seed(RNG, 0)
        env, tests, training = lambda: Draws(DRAWS["random"]), [], []
        with Sampler(env, policy, max_path_length=3, num_envs=7, seed=0, workers=workers) as it:
            for tasks in ([1, 2, 3], [3], [2, 1]):
                training += it.sample(4, tasks=tasks).agent_infos["noise"].tolist()
                for _ in range(evaluations):
                    tests.append(it.sample(3, tasks=[3, 1], seed=7).agent_infos["noise"].tolist())
        return training, tests

    before = users_generators()
    training, tests = train(2, 0)
    assert name == "own" or users_generators() == before
    assert all(each == tests[0] for each in tests) and len(set(training)) == len(training)
    assert train(0, pool)[0] == training


@pytest.mark.parametrize("policy_in", ["caller", "workers"])
def test_a_policy_that_is_the_first_to_import_torch_follows_the_seed(policy_in):
    pytest.importorskip("torch")
    code = f"""
        import vecexec

        def policy(obs, ctx):
            import torch

            return torch.rand(len(obs), 2)

        settings = dict(max_path_length=1, workers=1, policy_in={policy_in!r})
        with vecexec.Sampler("vecexec/PointNavigation-v0", policy, **settings) as sampler:
            tasks = sampler.sample_tasks(1)
            for _ in range(2):
                print(sampler.sample(1, tasks=tasks, seed=7).actions.sum())
    """
    first, second = run(code)[0].split()
    assert first == second


def test_a_collectors_policy_has_new_noise_in_each_call(keep):
    def policy(obs, ctx):
        return vecexec.Act(np.zeros(len(obs), int), {"noise": np.random.random(len(obs))})

    def noise():
        collector = keep(Collector("CartPole-v1", policy, num_envs=2, seed=0))
        return [collector.collect(2).agent_infos["noise"].tolist() for _ in range(3)]

    assert noise() == noise() and len(np.unique(noise())) == 12


def test_other_threads_get_real_entropy_during_a_call():
    found = []

    def in_thread(env):
        thread = threading.Thread(target=lambda: found.append(np.random.default_rng().random()))
        thread.start()
        thread.join()
        return 0

    for _ in range(2):
        Executor(lambda: Draws(in_thread), seed=0).close()
    assert len(set(found)) == len(found) >= 2


def test_the_state_of_random_is_all_in_the_memory_that_we_copy():
    shared = generators.process_wide("random")
    random.gauss(0, 1)
    expected, saved = random.getstate(), generators.get_state(shared)
    random.seed(5)
    generators.set_state(shared, saved)
    assert random.getstate() == expected


def test_an_executors_constructors_have_their_own_streams_of_a_global_generator():
    code = """
import numpy as np, vecexec
RNG = np.random.default_rng(0)
def make():
    env = vecexec.envs.PointNavigation()
    env.drawn = RNG.random()
    return env
def drawn(workers):
    with vecexec.Executor(make, 4, seed=0, workers=workers) as envs:
        return envs.get_attr("drawn")
assert drawn(0) == drawn(2) and len(set(drawn(0))) == 4
print(RNG.random() == np.random.default_rng(0).random())
"""
    assert run(code)[0].strip() == "True"


@pytest.mark.parametrize("is_sampled", [False, True])
def test_a_classs_space_is_swapped_in_each_step_only_if_envs_draw_from_it(is_sampled, monkeypatch):
    """Gymnasium's vector envs give such a space a generator, and so does any `sample()`."""

    class Roomy(Draws):
        action_space = gym.spaces.Discrete(2, seed=0)

    def draw(env):  # out of sight, as in a library
        return getattr(env.action_space, "SAMPLE".lower())() if is_sampled else 0

    before, swapped = generators.checksum(Roomy.action_space.np_random), []
    with Executor(lambda: Roomy(draw, in_constructor=False), 4, seed=0) as envs:
        envs.reset()
        for _ in range(40):
            envs.step([0] * 4)
        set_state = generators.set_state
        monkeypatch.setattr(generators, "set_state", lambda *a: swapped.append(set_state(*a)))
        envs.step([0] * 4)
        assert bool(swapped) == is_sampled
    assert generators.checksum(Roomy.action_space.np_random) == before
