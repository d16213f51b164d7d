"""Our meta envs, and the checker for users' envs."""

import itertools
import os
import random
import threading
import time

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env as gymnasium_check
from helpers import assert_same, users_generators
from zoo import Count, Deaf, Script, Walk

import vecexec
from vecexec.testing import check_env

IDS = [name for name in gym.registry if name.startswith("vecexec/")]


@pytest.mark.slow
@pytest.mark.parametrize("env_id", IDS)
@pytest.mark.filterwarnings("ignore:.*Box")
def test_our_envs_pass_both_checkers(env_id):
    env = gym.make(env_id).unwrapped
    tasks = env.sample_tasks(3, seed=0)
    assert_same(tasks, env.sample_tasks(3, seed=0))
    env.set_task(tasks[1])
    assert_same(env.get_task(), tasks[1])
    gymnasium_check(env, skip_render_check=True)
    assert check_env(env_id) == []
    with pytest.raises(ValueError, match="task must"):
        env.set_task([1, 2, 3])


def test_the_reward_of_point_navigation_follows_the_task():
    env = gym.make("vecexec/PointNavigation-v0")
    env.unwrapped.set_task([0.4, 0.4])
    env.reset(seed=0)
    assert env.step(np.array([5.0, 0]))[1] == pytest.approx(-0.5)


class Unseeded(Walk):
    def reset(self, *, seed=None, options=None):
        return super().reset()


class StandardLibrary(Walk):
    def step(self, action):
        return super().step(action + random.random())


class SeededOnce(Walk):
    def __init__(self):
        super().__init__()
        self.rng = np.random.default_rng(0)

    def step(self, action):
        return super().step(action + self.rng.random())


class Tired(Walk):
    def __init__(self):
        super().__init__()
        self.wear = itertools.count()

    def step(self, action):
        return super().step(action + next(self.wear))


class Cycling(Walk):
    """As CARL's envs take the next of their contexts."""

    def reset(self, **kwargs):
        self.task = (self.task + 1) % 3
        return super().reset(**kwargs)


class Piling(Walk):
    def set_task(self, task):
        self.task += task


class Locked(Walk):
    def __init__(self):
        super().__init__()
        self.lock = threading.Lock()


def homebound(pid=os.getpid()):  # noqa: B008
    return lambda: Walk() if os.getpid() == pid else 1 / 0


@pytest.mark.parametrize(
    ("env", "kinds"),
    [
        (Walk, []),
        (Count, []),
        (Locked, []),
        ("CartPole-v1", []),
        (Locked(), ["rebuild"]),
        (homebound(), ["rebuild"]),
        (Unseeded, ["seed"]),
        (StandardLibrary, []),
        (Cycling, ["state"]),
        (SeededOnce, ["seed"]),
        (Tired, ["state"]),
        (Deaf, ["task"]),
        (Piling, ["task"]),
        (lambda: Script(lambda t, k: {"obs": [0, 99]}), ["spaces"]),
        (lambda: Script(lambda t, k: {"obs": [0]}), ["spaces"]),
        (lambda: Script(lambda t, k: 1 / 0), ["error"]),
    ],
)
def test_the_checker_finds_each_fault_and_no_other(env, kinds):
    findings = check_env(env)
    assert [finding.kind for finding in findings] == kinds
    assert all("Fix: " in str(finding) for finding in findings)


SHARED = np.random.default_rng(0)
LAST = {}


def walk_with(**methods):
    """A `Walk` whose `offset`, set by `methods`, shows in its observations."""

    def around(name):
        def method(self, *args, **kwargs):
            methods.get(name, lambda *_, **__: None)(self, **kwargs)
            result = getattr(Walk, name)(self, *args, **kwargs)
            return (result[0] + self.offset, *result[1:]) if name == "step" else result

        return method

    names = ("__init__", "set_task", "reset", "step")
    return type("Odd", (Walk,), {"offset": 0, **{name: around(name) for name in names}})


def offset(draw):
    return lambda self, **_: setattr(self, "offset", draw(self))


@pytest.mark.parametrize(
    ("methods", "cause"),
    [
        ({"reset": offset(lambda _: time.time())}, "the clock"),
        ({"reset": offset(lambda _: os.getpid())}, "It may depend on its process"),
        (
            {
                "reset": lambda _, seed, **k: LAST.update(seed=seed),
                "step": offset(lambda _: LAST["seed"]),
            },
            "It changes test_envs.LAST",
        ),
    ],
)
def test_the_checker_names_the_cause(methods, cause):
    (finding,) = check_env(walk_with(**methods), tasks=[0.0, 1.0])
    assert cause in finding.problem


def test_the_checker_takes_tasks_and_a_hook():
    settings = {"set_task": vecexec.tasks.set_attributes}
    assert check_env("CartPole-v1", tasks=[{"length": 1}, {"length": 2}], **settings) == []
    (finding,) = check_env("CartPole-v1", tasks=[{"isopen": 1}, {"isopen": 0}], **settings)
    assert finding.kind == "task"


def held(make):
    return lambda self, **_: setattr(self, "rng", make())


@pytest.mark.parametrize(
    ("methods", "kind", "cause"),
    [
        ({"reset": offset(lambda _: SHARED.random())}, "seed", "SHARED, which reset does not seed"),
        ({"step": offset(lambda _: SHARED.random() > 0.99999)}, "seed", "SHARED"),
        ({"reset": offset(lambda _: np.random.default_rng().random())}, "seed", "without a seed"),
        ({"step": offset(lambda _: gym.spaces.Box(0, 1).sample())}, "seed", "without a seed"),
        ({"set_task": offset(lambda _: random.Random().random())}, "seed", "set_task uses"),
        (
            {"__init__": held(random.Random), "step": offset(lambda env: env.rng.random())},
            "seed",
            "self.rng",
        ),
        ({"__init__": offset(lambda _: np.random.random())}, "constructor", "Each env gets other"),
        ({"__init__": offset(lambda _: random.random() < 0.5)}, "constructor", "Each env gets"),
        ({"__init__": offset(lambda _: SHARED.random())}, "constructor", "in a global"),
        ({"__init__": offset(lambda _: random.Random().random())}, "constructor", "without a seed"),
    ],
)
def test_the_checker_finds_each_draw_that_no_seed_reaches(methods, kind, cause):
    before, (finding,) = users_generators(), check_env(walk_with(**methods), tasks=[0.0])
    assert finding.kind == kind and cause in finding.problem
    assert users_generators() == before


def test_the_checker_finds_tasks_that_no_seed_reaches():
    class Fickle(Walk):
        def sample_tasks(self, n):
            return np.random.default_rng().random(n)

    (finding,) = check_env(Fickle)
    assert "sample_tasks gave two new envs different tasks" in finding.problem


@pytest.mark.parametrize(
    "methods",
    [
        {"__init__": offset(lambda _: 0 * np.random.random())},
        {"__init__": offset(lambda _: np.random.seed(1337) or np.random.random())},
        {"step": offset(lambda env: env.action_space.sample())},
        {"set_task": offset(lambda env: env.np_random.random())},
    ],
)
def test_the_checker_accepts_the_draws_that_we_seed(methods):
    assert check_env(walk_with(**methods), tasks=[0.0]) == []


class Riddle:
    """A text env without spaces. Its task shows only in its rewards."""

    def set_task(self, task):
        self.answer = task

    def reset(self, seed=None):
        return f"Riddle {seed}", {}

    def step(self, action):
        return "Over", float(action == self.answer), True, False, {}


class UnseededRiddle(Riddle):
    def reset(self, seed=None):
        return f"Riddle {os.urandom(8).hex()}", {}


@pytest.mark.parametrize(("env", "kinds"), [(Riddle, []), (UnseededRiddle, ["seed"])])
def test_the_checker_tests_the_resets_of_an_env_without_spaces_and_says_so(env, kinds):
    with pytest.warns(UserWarning, match="no action_space.*has not tested step"):
        assert [finding.kind for finding in check_env(env, tasks=["a", "b"])] == kinds


@pytest.mark.filterwarnings("error")
def test_the_checker_needs_only_an_action_space_to_test_steps():
    class UnseededSteps(Riddle):
        action_space = gym.spaces.Text(3)

        def step(self, action):
            return os.urandom(8).hex(), 0.0, True, False, {}

    assert [finding.kind for finding in check_env(UnseededSteps)] == ["seed"]
