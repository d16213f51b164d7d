"""Generated scripts: all layouts agree, or the error names the variable.

A script has many variables. A seed decides for each what kind of value it has, where it lives, how
the trainer edits it, and when. One env reports them all after every step.
"""

import json
import os
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from helpers import ROOT

# The first value, how an env reads the value `V`, and edits of `V` that bring in the number `N`.
KINDS = [
    ("0.0", "V", ["V = N"]),
    ("None", "V and V['a']", ["V = {'a': N}"]),
    ("'a'", "V", ["V = str(N)", "V += 'b'"]),
    ("(1, [2])", "V[1][-1]", ["V = (1, [N])", "V[1].append(N)"]),
    ("[0]", "list(V)", ["V = [N]", "V.append(N)", "V[0] = N", "V.insert(0, [N])"]),
    ("{0}", "sorted(V)", ["V = {N}", "V.add(N)", "V.symmetric_difference_update({0})"]),
    ("collections.deque([0], 2)", "list(V)", ["V.append(N)"]),
    ("{'a': 0, 'b': 1}", "list(V.items())", ["V['a'] = N", "V[N] = 1", "V['a'] = V.pop('a')"]),
    ("{'a': 0, 'b': 1}", "V.get('b')", ["V.pop('b', None)", "V.update(b=N)"]),
    ("{'a': {'b': [0]}}", "V['a']['b'][0]", ["V['a']['b'][0] = N", "V['a'] = {'b': [N]}"]),
    ("{kinds.Color.RED: 0}", "V[kinds.Color.RED]", ["V[kinds.Color.RED] = N"]),
    ("collections.defaultdict(int)", "V['a']", ["V['a'] = N"]),
    ("np.zeros(2)", "V.tolist()", ["V = np.ones(N)", "V[0] = N", "V += 1"]),
    ("[np.zeros(2)]", "V[-1].tolist()", ["V[-1][:] = N", "V.append(np.ones(N))"]),
    ("kinds.Plain(0)", "V.x", ["V.x = N", "V = kinds.Plain(N)", "V.__dict__ = {'x': N}"]),
    ("kinds.Plain(kinds.Plain(0))", "V.x.get()", ["V.x.x = N", "V.x = kinds.Plain(N)"]),
    ("kinds.Slots(0)", "dataclasses.asdict(V)", ["V.x = N", "V = kinds.Slots(N)"]),
    ("kinds.Pair(0, [0])", "V.x + V.y[0]", ["V = V._replace(x=N)", "V.y[0] = N"]),
    ("argparse.Namespace(x=0)", "dict(vars(V))", ["V.x = N", "V.y = N"]),
    ("kinds.Color.RED", "V is kinds.Color.RED", ["V = kinds.Color.BLUE"]),
    ("kinds.WALL", "V is kinds.FLOOR", ["V = kinds.FLOOR"]),
    ("[kinds.WALL]", "V.count(kinds.WALL)", ["V.append(kinds.WALL)"]),
    ("lambda: 0", "V()", ["V = lambda: N", "V = functools.partial(abs, N)"]),
    ("functools.partial(dict, a=0)", "V()", ["V.keywords['a'] = N"]),
    ("(lambda x: lambda: x[0])([0])", "V()", ["V.__closure__[0].cell_contents[0] = N"]),
    ("type('Local', (), {'x': 0})", "V.x", ["V.x = N"]),
    ("types.SimpleNamespace(x=[0])", "V.x[0]", ["V.x[0] = N", "V.x = [N]"]),
    ("bytearray(1)", "list(V)", ["V[0] = N", "V.append(N)"]),
    ("pathlib.PurePath('a')", "V.name", ["V = V / str(N)"]),
]
# Between two steps, only their last edit counts, which assigns to the variable.
LARGE_KINDS = [
    ("np.zeros((600, 600))", "V[0, 0]", ["V[0, 0] = N", "V = V + N"]),
    ("list(range(9000))", "V[0]", ["V[0] = N", "V = [N, *V]"]),
    ("[{'a': 0} for _ in range(3000)]", "V[-1]['a']", ["V[-1]['a'] = N", "V = [*V, {'a': N}]"]),
]
# Those that may be refused. Each gets an executor of its own.
HARD_KINDS = [
    ("io.StringIO()", "V.getvalue()", ["V.write('a')", "V = io.StringIO(str(N))"]),
    ("array.array('i', [0])", "V[0]", ["V[0] = N"]),
    ("[None]", "V[0] is None", ["V[0] = threading.Lock()"]),
]
# The file that defines the variable `NAME` with the value `FIRST`, that definition, and what the
# env and the trainer call it.
PLACES = [
    ("script", "NAME = FIRST", "NAME"),
    ("script", "class Class_NAME: NAME = FIRST", "Class_NAME.NAME"),
    ("script", "args.NAME = FIRST", "args.NAME"),
    ("script", "given['NAME'] = FIRST", "given['NAME']"),
    ("settings", "NAME = FIRST", "settings.NAME"),
    ("settings", "class Class_NAME: NAME = FIRST", "settings.Class_NAME.NAME"),
    ("settings", "locked.NAME = FIRST", "settings.locked.NAME"),
]
TIMES = ["before_building", "after_building", "between_steps", "before_reset"]

IMPORTS = """
import argparse, array, collections, dataclasses, functools, io, json, pathlib, sys
import threading, types
import gymnasium as gym, numpy as np, vecexec, kinds
"""
MODULE_OF_KINDS = """
import collections, dataclasses, enum
Color = enum.Enum('Color', 'RED BLUE')
Pair = collections.namedtuple('Pair', 'x y')
class Plain:
    def __init__(self, x): self.x = x
    def get(self): return self.x
@dataclasses.dataclass(slots=True)
class Slots:
    x: int
WALL, FLOOR = Plain('wall'), Plain('floor')
"""
ENV = """
class Env(gym.Env):
    observation_space = action_space = gym.spaces.Discrete(2)
    def __init__(self, read, given):
        self.read, self.given = read, given
    def reset(self, *, seed=None, options=None):
        return 0, {}
    def step(self, action):
        return 0, 0.0, False, False, {'seen': json.dumps(self.read(self.given))}

workers = sys.argv[1] if sys.argv[1] == 'auto' else int(sys.argv[1])
"""
TRAINER = """
def read(given):
    return {{{reads}}}
seen = []
try:
    given = {{}}
{given}
{before_building}
    with vecexec.Executor(functools.partial(Env, read, given), 2, workers=workers) as envs:
        envs.reset()
{after_building}
        seen += list(envs.step([0, 0])[-1]['seen'])
{between_steps}
        seen += list(envs.step([0, 0])[-1]['seen'])
{before_reset}
        envs.reset()
        seen += list(envs.step([0, 0])[-1]['seen'])
    print(json.dumps(list(map(json.loads, seen))))
except (ValueError, TypeError) as error:
    print(json.dumps(str(error)))
"""


def write_script(folder, seed):
    """Return for each executor of the script the story of each of its variables."""
    rng = random.Random(seed)
    files = {
        "script": [IMPORTS, "import settings", "args = argparse.Namespace()", ENV],
        "settings": [IMPORTS, "locked = kinds.Plain(threading.Lock())"],
    }
    stories = []
    for group, kinds in enumerate([KINDS * 3 + LARGE_KINDS * (seed % 2), [rng.choice(HARD_KINDS)]]):
        lines = {name: [] for name in ("given", "reads", *TIMES)}
        stories.append({})
        for index, (first, read, edits) in enumerate(kinds):
            name = f"v{group}_{index}"
            file, definition, variable = (t.replace("NAME", name) for t in rng.choice(PLACES))
            story = stories[-1][name] = [definition.replace("FIRST", first)]
            if variable.startswith("given"):
                lines["given"].append(f"    {story[0]}")
            else:
                files[file].append(story[0])
            lines["reads"].append(f"{name!r}: {read.replace('V', variable)},")
            for number, time in enumerate(TIMES, 1):
                if rng.random() < 0.5:
                    is_limited = (first, read, edits) in LARGE_KINDS and time in TIMES[1:3]
                    edit = edits[-1] if is_limited else rng.choice(edits)
                    edit = edit.replace("N", str(number)).replace("V", variable)
                    edit = edit.replace(f"{number}one", "None")
                    lines[time].append("    " * (1 + (time != TIMES[0])) + edit)
                    story.append(f"{time}: {edit}")
        files["script"].append(TRAINER.format(**{k: "\n".join(v) for k, v in lines.items()}))
    (folder / "kinds.py").write_text(MODULE_OF_KINDS)
    for name, parts in files.items():
        (folder / f"{name}.py").write_text("\n".join(parts))
    return stories


@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 10))]
)
def test_all_layouts_agree_or_the_error_names_the_variable(seed, tmp_path):
    def results(workers):
        command = [sys.executable, "script.py", workers]
        variables = {**os.environ, "PYTHONPATH": str(ROOT)}
        done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return list(map(json.loads, done.stdout.splitlines()))

    easy, hard = write_script(tmp_path, seed)
    with ThreadPoolExecutor(2) as threads:
        *others, expected = threads.map(results, ["1", "auto", "0"])
    for found in others:
        assert not isinstance(found[0], str), found[0]
        for name, story in easy.items():
            assert [each[name] for each in found[0]] == [each[name] for each in expected[0]], story
        (name,) = hard
        assert name in found[1] if isinstance(found[1], str) else found[1] == expected[1], hard
