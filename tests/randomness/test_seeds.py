"""What `seed=None`, constructors, `set_task`, task functions and policies draw."""

import dataclasses
import pickle
import random

import gymnasium as gym
import numpy as np
import pytest
from helpers import assert_same, run, users_generators
from zoo import Count, OldPoint, Walk, zeros

import vecexec
from vecexec import Act, Collector, Executor, Sampler, random_policy
from vecexec._util.digest import task_checksum

POINT = "vecexec/PointNavigation-v0"


class Built(Count):
    """Observes what it was given when it was built."""

    def __init__(self, drawn):
        super().__init__()
        self.drawn = drawn

    def observe(self):
        return np.array([self.t, self.drawn], np.float32)


def heavy():
    return Built(np.random.uniform(1, 2))


def steps(envs, **reset):
    with envs:
        actions = np.zeros((envs.num_envs, *envs.single_action_space.shape), int)
        return envs.reset(**reset)[0].tolist(), envs.step(actions)[0].tolist()


def own_noise(obs, ctx):
    return np.random.normal(size=(len(obs), 2)) / 20 + random.random() / 20


class OldWithSpaces(OldPoint):
    observation_space = action_space = Walk.observation_space


PROGRAMS = {
    "an executor": lambda w: steps(Executor("CartPole-v1", 3, workers=w)),
    "a factory that draws": lambda w: steps(Executor(heavy, 3, workers=w), seed=1),
    "an old-gym env": lambda w: steps(Executor(OldWithSpaces, 3, workers=w)),
    "a twin": lambda w: steps(Executor(vecexec.envs.batched("vecexec/KeyToDoor-v0"), 9, workers=w)),
    "drawn tasks": lambda w: steps(Executor(Walk, 3, workers=w, tasks=lambda rng: rng.random())),
    "sample_tasks": lambda w: Executor(Walk, 3, workers=w).sample_tasks(2),
    "ProMP": lambda w: np.ravel(
        vecexec.MetaParallelEnvExecutor(OldPoint(), 2, 2, 5, workers=w).reset()
    ).tolist(),
    "a policy's own noise": lambda w: (
        Sampler(POINT, own_noise, max_path_length=3, workers=w).sample(3, seed=0).actions.tolist()
    ),
    "a collector": lambda w: (
        Collector(Walk, own_noise, num_envs=3, workers=w).collect(3).rewards.tolist()
    ),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_script_that_seeds_at_the_top_repeats_and_two_objects_in_a_row_differ(name, pool):
    def script(workers):
        random.seed(1), np.random.seed(1)
        return PROGRAMS[name](workers), PROGRAMS[name](workers), np.random.random()

    first, second, _ = found = script(0)
    assert first != second
    assert script(0) == script(pool) == found


def test_executors_that_are_built_before_either_is_reset_differ():
    for env in ("CartPole-v1", OldWithSpaces):
        first, second = Executor(env, 2), Executor(env, 2)
        assert steps(first) != steps(second)


@pytest.mark.parametrize("env", ["CartPole-v1", Walk, Walk()])
def test_an_executor_that_needs_no_number_leaves_np_random_where_it_was(env, workers):
    before = users_generators()
    steps(Executor(env, 2, workers=workers), seed=0)
    assert users_generators() == before


def test_envs_that_their_factories_have_seeded_go_on_from_there(workers):
    def make(seed):
        env = gym.make("CartPole-v1")
        env.reset(seed=seed)
        return env

    factories, before = [lambda i=i: make(i) for i in range(3)], users_generators()
    expected = gym.vector.SyncVectorEnv(factories).reset()[0].tolist()
    assert steps(Executor(factories, workers=workers))[0] == expected
    assert users_generators() == before


def test_a_first_reset_that_fails_is_tried_with_other_seeds(keep):
    class Picky(Count):
        seeds = []

        def reset(self, *, seed=None, options=None):
            self.seeds.append(seed)
            assert seed != self.seeds[0]
            return super().reset(seed=seed)

    envs = keep(Executor(Picky))
    with pytest.raises(vecexec.EnvError):
        envs.reset()
    assert envs.reset()[0].shape == (1, 2) and None not in Picky.seeds


# Constructors


def test_each_constructor_draws_other_numbers_which_follow_from_seed_and_index(workers, policy_in):
    def masses(seed, **layout):
        with Collector(heavy, zeros, num_envs=8, seed=seed, **layout) as collector:
            return collector.collect(1).observations[0, :, 1].tolist()

    before, found = users_generators(), masses(0, workers=workers, policy_in=policy_in)
    assert found == masses(0) and len({*found, *masses(1)}) == 16
    assert users_generators() == before


def test_a_resumed_sampler_has_the_envs_that_the_first_had(workers, policy_in, keep):
    settings = {"max_path_length": 1, "num_envs": 1, "workers": workers, "policy_in": policy_in}
    first, second = (keep(Sampler(heavy, zeros, **settings)) for _ in range(2))
    second.sample(1)
    second.load_state_dict(first.state_dict())
    assert_same(second.sample(3).observations, first.sample(3).observations)


def test_a_class_that_shows_only_once_it_is_built_draws_as_any_other(tmp_path):
    (tmp_path / "levels.py").write_text(
        "import numpy as np, zoo\n"
        "np.random.seed(0)\n"
        "class Levels(zoo.Count):\n"
        "    def __init__(self):\n"
        "        super().__init__()\n"
        "        self.task = np.random.randint(10**6)\n"
    )
    code = f"""
        import sys, gymnasium, numpy as np, vecexec
        sys.path.append({str(tmp_path)!r})
        gymnasium.register("Levels-v0", "levels:Levels", disable_env_checker=True)
        for workers in (2, 0, 0):
            np.random.seed(5)
            with vecexec.Executor("Levels-v0", 4, seed=0, workers=workers) as envs:
                print(*envs.get_attr("task"), np.random.random())
    """
    lines = run(code)[0].splitlines()
    assert len(set(lines)) == 1 and len(set(lines[0].split())) == 5


class Listed(Count):
    """As PEARL's envs, it draws a list of tasks when it is built."""

    def __init__(self, seed=None):
        super().__init__()
        if seed is not None:
            np.random.seed(seed)
        self.goals = np.random.randint(10, 10**6, 5)

    def set_task(self, index):
        self.task = self.goals[index]


USES_OF_INDICES = {
    "Sampler": lambda env, **s: (
        Sampler(env, zeros, max_path_length=1, num_envs=4, **s)
        .sample(4, tasks=np.array([1]))
        .observations
    ),
    "Collector": lambda env, **s: (
        Collector(env, zeros, num_envs=4, tasks=[1], **s).collect(1).observations[0]
    ),
    "tasks=": lambda env, **s: Executor(env, 4, tasks=lambda rng: 1, **s).reset()[0],
    "set_tasks": lambda env, **s: (e := Executor(env, 4, **s)).set_tasks([1] * 4) or e.reset()[0],
}


@pytest.mark.parametrize("name", USES_OF_INDICES)
def test_an_index_means_one_task_in_all_envs_or_is_refused(name, pool):
    use = USES_OF_INDICES[name]
    for workers in (0, pool):
        with pytest.raises(ValueError, match=r"must not be integers.*instance.*seed of its own"):
            use(Listed, workers=workers)
        for env in (Listed(), lambda: Listed(1337)):
            assert len(set(use(env, workers=workers)[:, 1])) == 1


def test_constructors_that_seed_np_random_alike_have_drawn_the_same_and_play_other_episodes(
    workers,
):
    class Noisy(Listed):
        def __init__(self):
            super().__init__(1337)
            self.reset()

        def observe(self):
            return [
                np.random.random(),
                0 * (random.random() if self.t else self.np_random.random()),
            ]

    with Executor(Noisy, 3, workers=workers) as envs:
        envs.set_tasks([0, 1, 2])
        assert len(set(envs.reset()[0][:, 0])) == 3


def test_an_env_that_a_hook_makes_from_an_id_draws_from_the_task(monkeypatch, pool):
    spec = gym.envs.registration.EnvSpec("Heavy-v0", heavy, disable_env_checker=True)
    monkeypatch.setitem(gym.registry, "Heavy-v0", spec)
    before, settings = users_generators(), {"set_task": lambda env, name: gym.make(name), "seed": 0}
    found = [layouts(["Heavy-v0"] * 3, Count, workers=w, **settings) for w in (0, pool)]
    assert len(np.unique(found)) == 1 and users_generators() == before


# Tasks and reset options


class Maze(Count):
    def set_task(self, task):
        self.task = 10 + self.np_random.integers(10**6)


def layouts(tasks, env=Maze, **settings):
    with Sampler(env, zeros, max_path_length=1, **settings) as sampler:
        calls = [sampler.sample(1, tasks=tasks, seed=seed) for seed in (None, None, 5)]
    assert_same(calls[0].observations, calls[1].observations)
    assert_same(calls[0].observations, calls[2].observations)
    return calls[0].observations[:, 1].tolist()


def test_set_task_draws_from_the_constructors_seed_and_the_tasks_value(workers, policy_in):
    tasks = [1, np.int64(1), 1.0, 2]
    found = layouts(tasks, seed=0, workers=workers, policy_in=policy_in)
    assert found[0] == found[1] == found[2] != found[3]
    assert found == layouts(tasks[::-1], seed=0, num_envs=1)[::-1]
    assert set(found).isdisjoint(layouts(tasks, seed=1))


@pytest.mark.parametrize("draw", [lambda e: np.random.random(), lambda e: e.np_random.random()])
def test_the_task_none_must_not_draw(draw):
    with pytest.raises(ValueError, match="has drawn a task of its own"):
        layouts([None], set_task=lambda env, task: draw(env) and None)


@dataclasses.dataclass
class Goal:
    at: object


def test_equal_tasks_have_one_checksum_and_others_differ():
    row, loop = [1.5, "a"], []
    loop.append(loop)
    groups = [
        [1, 1.0, np.float32(1), True],
        [2**60 + 1, np.int64(2**60 + 1)],
        [2**60, float(2**60)],
        ["1", np.str_("1")],
        [[1, 2], (1.0, 2), np.array([1, 2]), np.float32([1, 2])],
        [[2, 1]],
        [np.array([[1, 2]])],
        [[2**60, 1]],
        [[2**60 + 1, 1]],
        [{"a": 1, "b": np.zeros(1)}, {"b": [0], "a": np.float64(1)}],
        [{"b": 1, "a": np.zeros(1)}],
        [[row, row], [row, list(row)]],
        [Goal(1), Goal(np.int64(1))],
        [Goal(2)],
        [set("abc"), set("cba")],
        [loop],
        [None],
    ]
    checksums = [
        {task_checksum(each) for task in group for each in (task, pickle.loads(pickle.dumps(task)))}
        for group in groups
    ]
    assert list(map(len, checksums)) == [1] * len(groups) == [1] * len(set().union(*checksums))


def test_tasks_that_have_come_from_a_worker_keep_their_draws_and_ids(pool):
    class Far(Maze):
        def sample_tasks(self, n, seed=None):
            goals = np.random.default_rng(seed).normal(size=(n, 2))
            return [{"goal": goal, "distance": np.linalg.norm(goal)} for goal in goals]

    found, state = [], None
    for workers in (0, pool):
        with Collector(Far, zeros, num_envs=2, max_path_length=1, workers=workers) as collector:
            collector.tasks = tasks = collector.sample_tasks(3, seed=0)
            collector.load_state_dict(state or collector.state_dict())
            found.append((layouts(tasks, seed=0), sorted(collector.collect(30).tasks)))
            state = collector.state_dict()
    assert found[0] == found[1] and found[0][1] == [0, 1, 2]


@pytest.mark.parametrize(
    "draw",
    [
        lambda env, n, seed: np.random.random(n),
        lambda env, n, seed: [random.random() for _ in range(n)],
        lambda env, n, seed: env.np_random.random(n),
        lambda env, n, seed: [env.action_space.sample()[0] for _ in range(n)],
        lambda env, n, seed: np.random.default_rng(seed).random(n),
    ],
)
def test_sample_tasks_follows_the_seed_and_gives_new_tasks_after_an_evaluation(draw, pool):
    class Family(gym.Env):
        observation_space, action_space = Count.observation_space, Walk.action_space
        reset, step = lambda self, **_: ([0, 0], {}), lambda self, a: ([0, 0], 0, True, False, {})

        def sample_tasks(self, n, seed=None):
            return draw(self, n, seed)

    def drawn(**settings):
        with Sampler(Family, random_policy, max_path_length=1, seed=0, **settings) as sampler:
            for _ in range(3):
                yield from sampler.sample_tasks(2)
                sampler.sample(1), sampler.sample(1, seed=0)

    before, found = users_generators(), list(drawn())
    assert found == list(drawn(workers=pool)) and len(set(found)) == 6
    assert users_generators() == before


def test_reset_options_follow_from_each_episodes_seed(workers):
    def options(task, episode):
        return {"shift": 100 * np.random.random() + random.random()}

    def starts(**settings):
        with Sampler(Walk, random_policy, max_path_length=1, **settings) as sampler:
            return sampler.sample(5, seed=1, reset_options=options).observations[:, 0].tolist()

    before, found = users_generators(), starts(workers=workers, seed=0)
    assert users_generators() == before
    assert found == starts(num_envs=2) and np.ptp(found) > 10


# Policies


def torch_noise(rows):
    import torch

    return torch.distributions.Normal(torch.zeros(rows), 1).sample()


@pytest.mark.parametrize("name", ["np.random", "random", "torch"])
def test_a_policy_in_the_caller_draws_from_the_users_generators(name, workers):
    seed, noise = np.random.seed, lambda rows: np.random.normal(size=rows)
    if name == "random":
        seed, noise = random.seed, lambda rows: [random.gauss(0, 1) for _ in range(rows)]
    if name == "torch":
        seed, noise = pytest.importorskip("torch").manual_seed, torch_noise

    def policy(obs, ctx):
        return Act(np.zeros((len(obs), 2)), {"noise": noise(len(obs))})

    with Collector(Walk, policy, num_envs=3, workers=workers) as collector:
        seed(0)
        found = collector.collect(5).agent_infos["noise"].tolist()
    seed(0)
    assert found == [np.asarray(noise(3)).tolist() for _ in range(5)]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_copy_of_a_policy_that_is_the_first_to_import_torch_follows_the_seed(workers):
    pytest.importorskip("torch")
    code = f"""
        import vecexec

        def policy(obs, ctx):
            import torch

            return torch.rand(len(obs), 2)

        settings = dict(max_path_length=1, workers={workers}, policy_in="workers")
        with vecexec.Sampler({POINT!r}, policy, **settings) as sampler:
            for seed in (7, 7, 8):
                print(sampler.sample(1, seed=seed).actions.sum())
    """
    first, second, third = run(code)[0].split()
    assert first == second != third
