"""Whole scripts, as users write them, give the same paths on every layout and after a kill.

Each seed decides where the env, the task and the policy are defined, how each draws random
numbers and reads what the trainer changes, and in which form the env is passed.
"""

import importlib.util
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import vecexec

HEADER = """
import dataclasses, functools
import gymnasium as gym, numpy as np, numpy.random as npr, vecexec
from numpy.random import uniform
import settings
"""
DRAWS = [
    "np.random.uniform()",
    "uniform()",
    "npr.normal()",
    "functools.partial(uniform, 0, 2)()",
    "Tools.draw()",
    "TOOLS['state'].rand()",
    "(lambda draw=np.random.rand: draw())()",
]
TOOLS = """
class Tools:
    draw = np.random.standard_normal
TOOLS = {'state': np.random.mtrand._rand}
"""
# How a value is defined, read and changed. `{at}` is its module's prefix, as the trainer sees it.
STATES = [
    ("{n} = 0.0", "{n}", "{at}{n} = value"),
    ("{n} = np.zeros(2)", "{n}[1]", "{at}{n}[:] = value"),
    ("{n} = {{'a': {{'b': 0.0}}}}", "{n}['a']['b']", "{at}{n}['a']['b'] = value"),
    ("{n} = [0.0]", "sum({n})", "{at}{n}.append(value)"),
    ("class {n}:\n    level = 0.0", "{n}.level", "{at}{n}.level = value"),
    (
        "@dataclasses.dataclass\nclass Config{n}:\n    level: float\n{n} = Config{n}(0.0)",
        "{n}.level",
        "{at}{n}.level = value",
    ),
    ("def {n}(): return 0.0", "{n}()", "{at}{n} = lambda value=value: value"),
    ("def {n}(): return _{n}\n_{n} = 0.0", "{n}()", "{at}_{n} = value"),
    ("", "settings.{n}", "settings.{n} = value"),
]
PARTS = {
    "env": """
class Env(gym.Env):
    observation_space = gym.spaces.Box(-np.inf, np.inf, (3,), np.float64)
    action_space = gym.spaces.Box(-1, 1, (1,))
    task = None
    def set_task(self, task):
        self.task, self.maze = task, {draw} + {read}
    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.array([self.maze, self.np_random.random(), {draw}]), {{}}
    def step(self, action):
        obs = np.array([action[0] + {read}, {draw}, self.task.draw()])
        return obs, self.task.reward(), {draw} > 0.9, False, {{}}
""",
    "task": """
@dataclasses.dataclass
class Task:
    goal: float
    tags: frozenset = frozenset('abc')
    draw = staticmethod(uniform)
    def reward(self):
        return self.goal + {read} + {draw}
""",
    "policy": """
class Policy:
    def __call__(self, obs, ctx):
        return np.tanh(obs[:, :1]) + ctx.normal(1) + {read}
""",
}
FORMS = [
    "{at}Env",
    "lambda: {at}Env()",
    "{at}Env()",
    "[{at}Env] * 4",
    "'Mine-v0'",
    "lambda: gym.make('Mine-v0')",
]
TRAINER = """
import hashlib, os, signal, sys
workers, policy_in, kill = sys.argv[1:]
gym.register('Mine-v0', '{env_module}:Env', disable_env_checker=True)
sampler = vecexec.Sampler(
    {form}, {policy}Policy(), max_path_length=4, num_envs=4, seed=0, policy_in=policy_in,
    workers=workers if workers == 'auto' else int(workers), restarts=int(kill),
)
for call in range(5):
    value = call / 8
{changes}
    if int(kill) and call in (1, 4):
        os.kill(sampler.worker_pids[call % 2], getattr(signal, "SIGKILL", signal.SIGTERM))
    paths = sampler.sample(3, tasks=[{task}Task(1.0), {task}Task(2.0)], seed=0)
    data = paths.observations, paths.actions, paths.rewards
    print(hashlib.sha1(b''.join(array.tobytes() for array in data)).hexdigest())
"""
LAYOUTS = ["0 caller 0", "auto workers 0", "2 caller 1", "2 workers 1"]


def write_script(folder, seed):
    rng, draws = random.Random(seed), DRAWS
    header = HEADER
    if seed == 0 and importlib.util.find_spec("scipy"):
        header, draws = f"{HEADER}from scipy.stats import norm\n", ["norm.rvs()"]
    script, changes, at = [header, TOOLS], [], {}
    (folder / "settings.py").write_text("ENV = TASK = POLICY = 0.0")
    for call, (part, template) in enumerate(PARTS.items(), 1):
        in_module = (seed >> call - 1) & 1
        at[part] = f"my_{part}." * in_module
        define, read, change = (
            text.format(n=part.upper(), at=at[part])
            for text in STATES[(seed + 3 * call) % len(STATES)]
        )
        code = f"{define}\n{template.format(read=read, draw=rng.choice(draws))}"
        if in_module:
            (folder / f"my_{part}.py").write_text("\n".join([header, TOOLS, code]))
        script.append(f"import my_{part}" if in_module else code)
        changes.append(f"    if call == {call}: {change}")
    form = FORMS[seed % len(FORMS)].format(at=at["env"])
    env_module = at["env"].rstrip(".") or "__main__"
    trainer = TRAINER.format(form=form, env_module=env_module, changes="\n".join(changes), **at)
    (folder / "train.py").write_text("\n".join([*script, trainer]))


def check(folder, seed):
    write_script(folder, seed)

    def digests(layout):
        command = [sys.executable, "train.py", *layout.split()]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=150)
        assert done.returncode == 0, done.stderr
        return done.stdout.split()

    with ThreadPoolExecutor(2) as threads:
        found = dict(zip(LAYOUTS, threads.map(digests, LAYOUTS)))
    expected = found[LAYOUTS[0]]
    assert len(set(expected)) == 4 and expected[3] == expected[4]  # each change shows
    assert found == dict.fromkeys(LAYOUTS, expected)


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 5))]
)
def test_a_script_gives_the_same_paths_everywhere(seed, tmp_path):
    check(tmp_path, seed)


def test_an_import_that_cannot_work_is_left_to_the_code(tmp_path, monkeypatch):
    (tmp_path / "lone").mkdir()
    (tmp_path / "lone" / "env.py").write_text(
        "import vecexec\n"
        "def make():\n"
        "    try: from ..compat import x\n"
        "    except ImportError: return vecexec.envs.PointNavigation()\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    with vecexec.Executor(importlib.import_module("lone.env").make) as envs:
        assert envs.reset()[0].shape == (1, 2)
