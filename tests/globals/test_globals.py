"""Every env sees what the user last gave a name that its code uses, or the error names it."""

import importlib
import os
import sys
import threading

import cloudpickle
import gymnasium as gym
import numpy as np
import pytest
from gymnasium.envs.classic_control import AcrobotEnv
from helpers import run
from zoo import Count, kill, zeros

import vecexec
from vecexec import Executor, Sampler


def seen(sampler):
    """The one value that the policy has put into its extras."""
    (value,) = set(sampler.sample(8).agent_infos["value"].tolist())
    return value


POLICY = """
    def policy(obs, ctx):
        return vecexec.Act(np.zeros(len(obs), int), {"value": [float(value())] * len(obs)})
"""


def in_workers(policy, workers, **settings):
    return Sampler(
        Count, policy, max_path_length=1, workers=workers, policy_in="workers", **settings
    )


def test_a_modules_values_follow_the_caller(workers, module, keep):
    other = module("x = 1\nclass Box:\n    y = 10")
    mine = module(f"""
    import {other.__name__} as other
    weights = np.random.normal(size=3)
    def value():
        from {other.__name__} import Box
        return weights.sum() + other.x + Box.y + getattr(other, "z", 0)
    {POLICY}""")
    sampler = keep(in_workers(mine.policy, workers))
    for change in (
        lambda: None,
        lambda: mine.weights.fill(2),
        lambda: setattr(mine, "weights", np.ones(9)),
        lambda: setattr(other, "x", 5),
        lambda: setattr(other.Box, "y", 7),
        lambda: setattr(other, "z", 100),
        lambda: setattr(mine, "value", lambda: -1),
    ):
        change()
        assert seen(sampler) == mine.value()


def test_torch_weights_in_a_module_follow_the_caller(module, keep):
    pytest.importorskip("torch")
    mine = module(f"""
    import torch
    net = torch.nn.Linear(1, 1)
    @torch.no_grad()
    def value():
        return net(torch.ones(1))
    {POLICY}""")
    sampler = keep(in_workers(mine.policy, 1))
    for _ in range(3):
        assert seen(sampler) == float(mine.value())
        mine.net.weight.data += 1


def test_a_policy_may_use_a_librarys_object_that_is_edited_in_place(pool, module, keep):
    mine = module(f"""
    import string
    text = string.Template("1")
    def value():
        return text.substitute()
    {POLICY}""")
    sampler = keep(in_workers(mine.policy, pool))
    for mine.text.template in ("1", "2", "3"):
        assert seen(sampler) == float(mine.value())


def test_workers_run_the_callers_code_whatever_the_file_now_says(module, keep):
    mine = module(f"    def value():\n        return 1\n{POLICY}")
    with open(mine.__file__, "a") as file:
        file.write("def value():\n    return 2\n")
    sampler = keep(in_workers(mine.policy, 2))
    assert seen(sampler) == 1
    with open(mine.__file__, "a") as file:
        file.write("def value():\n    return 3\n")
    sampler.policy = importlib.reload(mine).policy
    assert seen(sampler) == 3


STATEFUL = """
    STATS = {"scale": 1, "steps": 0}
    LOG = []
    class Env(zoo.Count):
        made = 0
        def __init__(self):
            super().__init__()
            Env.made += 1
            self.stats = STATS
        def set_task(self, task):
            task.note()
        def step(self, action):
            STATS["steps"] += 1
            LOG.append(id(self))
            return super().step(action)
        def report(self):
            return self.stats["scale"], STATS["steps"], LOG.count(id(self)), Env.made, Task.notes
    class Task:
        notes = 0
        def note(self):
            Task.notes += 1
            return STATS, LOG, Env
"""
TRAINER = """
    with vecexec.Executor(at.Env, 2, workers=workers) as envs:
        for scale in (1, 2, 3):
            at.STATS["scale"] = scale
            envs.set_tasks([at.Task()] * 2)
            envs.reset()
            envs.step([0, 0])
        print(*envs.call("report")[1])
"""


@pytest.mark.parametrize("workers", [2, '"auto"'])
@pytest.mark.parametrize("place", ["script", "module"])
def test_what_envs_have_changed_is_kept(place, workers, module, tmp_path):
    if workers != 2 and vecexec._os.cores() < 2:
        pytest.skip("it needs two cores")
    own = STATEFUL if place == "script" else ""
    name = "__main__" if place == "script" else module(STATEFUL).__name__
    start = f"\n    import vecexec, zoo, {name} as at\n    workers = {workers}"
    assert run(start + own + TRAINER, cwd=tmp_path)[0] == "3 3 3 1 3\n"


TILES = """
class Tile:
    def __init__(self, *tags):
        self.tags = set(tags)
WALL, FLOOR = Tile(*"abcdefgh"), Tile("x")
"""
# Definitions, what an env keeps in `self.held` and then reports, and what the trainer does in turn.
STORIES = {
    "shared objects": (
        f"{TILES}LEVEL = [WALL, FLOOR, WALL]\nLONG = LEVEL * 100",
        "None",
        "LEVEL.count(WALL), LONG.count(WALL), WALL.tags >= {'z'}",
        ["LEVEL.append(WALL)", "LONG.append(WALL)", "WALL.tags.add('z')", "LEVEL.reverse()"],
    ),
    "aliases": (
        "EASY, HARD = {'g': 1}, {'g': 2}\nMODE = EASY\nA, B = object(), object()\nKIND = A",
        "None",
        "MODE is HARD, MODE['g'], EASY['g'], KIND is B, KIND is A",
        ["MODE = HARD; KIND = B", "MODE = EASY", "MODE['g'] = 5", "MODE = {'g': 9}; KIND = A"],
    ),
    "held parts": (
        "class Attrs(dict): pass\n@dataclasses.dataclass(slots=True)\nclass C: g: int\n"
        "CFG = Attrs(env=C(1), goals=[[1], [2]])",
        "CFG['env'], CFG['goals'][0]",
        "self.held[0].g, self.held[1], CFG['env'].g",
        ["pass", "CFG['env'].g = 2", "CFG['goals'][0].append(7)", "CFG['env'] = C(3)"],
    ),
    "defaults": (
        "CFG = {'g': 1}\ndef config(cfg=CFG): return cfg",
        "config()",
        "self.held['g']",
        ["pass", "CFG['g'] = 2"],
    ),
    "functions": (
        "def f(): return f.scale\nf.scale = 1",
        "f",
        "self.held.__name__, self.held.__code__.co_consts, f()",
        ["pass", "f.scale = 2", "def f(): return 7"],
    ),
    "removals": (
        "class Base: g = 1\nclass Child(Base): pass\nORDER = {'a': 1, 'b': 2}",
        "None",
        "Child.g, list(ORDER)",
        ["Child.g = 5", "ORDER['a'] = ORDER.pop('a')", "del Child.g", "del ORDER['b']"],
    ),
    "cached functions": (
        "SIZE = 1\n@functools.cache\ndef maze(): return SIZE",
        "None",
        "maze()",
        ["pass", "SIZE = 5; maze.cache_clear()"],
    ),
    "what each process sets up": (
        "WORLDS, LOCKS, ready = [], {}, False\n"
        "def set_up(env):\n"
        "    global ready\n"
        "    WORLDS.append(env)\n"
        "    if 'a' not in LOCKS: LOCKS['a'] = threading.Lock()\n"
        "    if not ready: os.environ['SET_UP'] = str(os.getpid()); ready = True\n"
        "    return len(WORLDS) - 1",
        "set_up(self)",
        "WORLDS[self.held] is self, LOCKS['a'].locked(), os.environ['SET_UP'] == str(os.getpid())",
        ["Env()", "pass"],
    ),
    "containers that are only read": (
        "WALLS, CONFIG = {(5, 5)}, {}\ndef look(info):\n"
        "    info['hit'] = (0, 0) in WALLS\n    return info, CONFIG.get('wind')",
        "None",
        "look({})",
        ["pass", "WALLS = {(0, 0)}", "CONFIG['wind'] = 10", "WALLS.clear()"],
    ),
    "objects that hold sets of each other": (
        "class Room: pass\nROOMS = [Room() for _ in range(40)]\n"
        "for room in ROOMS: room.doors = set(ROOMS) - {room}",
        "ROOMS[0]",
        "len(self.held.doors), ROOMS[1] in self.held.doors",
        ["pass", "ROOMS[0].doors.remove(ROOMS[1])", "ROOMS[0].doors.add(ROOMS[1])"],
    ),
    "hashed objects": (
        "@dataclasses.dataclass(frozen=True)\nclass Cell: name: str\n"
        "CELLS = set(map(Cell, 'abcdefgh'))\nCOSTS = {cell: cell.name for cell in CELLS}",
        "None",
        "[(Cell(name) in CELLS, COSTS.get(Cell(name))) for name in 'abcdefghi']",
        ["CELLS.remove(Cell('a'))", "COSTS[Cell('i')] = 1", "COSTS.clear()", "COSTS['a'] = 1"],
    ),
    "a trigger that envs take back": (
        "AGAIN, MADE = False, [0]\ndef make():\n    global AGAIN\n"
        "    if AGAIN: MADE[0] += 1; AGAIN = False\n    return MADE[0]",
        "None",
        "make()",
        ["pass", "pass"],
    ),
    "a cache that an env built by hand has filled": (
        "CACHE = {}\ndef maze(size): return CACHE.setdefault(size, [size])",
        "maze(2)",
        "maze(2), maze(3)",
        ["Env()", "CACHE[2].append(5)", "CACHE[3] = 'given'"],
    ),
}
IN_MODULES_ONLY = ["what each process sets up"]


@pytest.mark.parametrize("name", STORIES)
def test_envs_in_workers_see_what_envs_in_the_caller_see(name, pool, module, keep):
    definitions, held, report, changes = STORIES[name]
    code = (
        f"import dataclasses, functools, os\n{definitions}\nclass Env(zoo.Count):\n"
        f"    def __init__(self): super().__init__(); self.held = {held}\n"
        f"    def report(self): return {report}"
    )
    for by_value in [False, True][: 1 + (name not in IN_MODULES_ONLY)]:
        mine = module(code)
        if by_value:  # as the script's code goes
            cloudpickle.register_pickle_by_value(mine)
        exec(changes[0], vars(mine))
        executors = [keep(Executor(mine.Env, 2, workers=workers)) for workers in (0, pool)]
        for change in [*changes[1:], "pass"]:
            for envs in executors:
                envs.reset()
            assert executors[1].call("report") == executors[0].call("report"), (change, by_value)
            exec(change, vars(mine))


SETS_UP = """
    import sys, vecexec, zoo
    ready = False
    class Env(zoo.Count):
        loaded = False
        def __init__(self):
            global ready
            super().__init__()
            if not ready:
                sys.first = ready = True
            if not Env.loaded:
                sys.second = Env.loaded = True
        def works(self):
            return sys.first and sys.second
"""


def test_a_flag_that_guards_a_set_up_stays_with_its_process(module, keep):
    mine = module(SETS_UP)
    mine.Env()
    assert keep(Executor(mine.Env, 1, workers=1)).call("works") == (True,)


def test_a_scripts_flag_does_too():
    trainer = "    Env()\n    print(*vecexec.Executor(Env, 1, workers=1).call('works'))"
    assert run(SETS_UP + trainer)[0] == "True\n"


def test_a_handle_stays_with_its_process(pool, module, keep):
    mine = module("""
        client, log = None, None
        class Env(zoo.Count):
            connections = 0
            def reset(self, **arguments):
                global client, log
                if client is None:
                    client, self.connections = 0, 1
                if log is None:
                    log = threading.Lock()
                return super().reset(**arguments)
    """)
    mine.Env().reset()
    envs = keep(Executor(mine.Env, 1, workers=pool))
    envs.reset()
    envs.step([0])
    assert envs.get_attr("connections") == (1,)


def test_what_cannot_be_copied_stays_with_its_process(pool, module, keep):
    mine = module(f"""
    lock = threading.Lock()
    state = {{"file": open(__file__), "x": 1}}
    def value():
        with lock:
            return state["x"]
    {POLICY}""")
    keep(mine.state["file"])
    sampler = keep(in_workers(mine.policy, pool))
    for mine.state["x"] in (1, 2, 3):
        assert seen(sampler) == mine.state["x"]


REWARDS = """
class Env(zoo.Count):
    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, float(reward()), *rest
"""


def rewards(envs):
    return set(envs.step([0] * envs.num_envs)[1].tolist())


# Definitions, an edit before the executor is built, one after its first step, and the error.
REFUSALS = {
    "a lock": (
        "GUARD = 0\ndef reward(): return bool(GUARD)",
        "pass",
        "GUARD = threading.Lock()",
        "GUARD cannot be copied",
    ),
    "a lock from the start": (
        "CFG = {'guard': 0}\ndef reward(): return bool(CFG['guard'])",
        "CFG['guard'] = threading.Lock()",
        "pass",
        r"CFG\['guard'\] cannot be copied",
    ),
    "a library's object": (
        "import io\nTEXT = io.StringIO()\ndef reward(): return TEXT.tell()",
        "pass",
        "TEXT.write('a')",
        "TEXT has changed in place",
    ),
    "a resized array": (
        "GOALS = np.zeros(2)\ndef reward(): return len(GOALS)",
        "pass",
        "GOALS.resize(3, refcheck=False)",
        "GOALS has changed in place",
    ),
    "a flag that envs could set and do not": (
        "hard = False\ndef reward():\n    global hard\n"
        "    if not hard and os.sep == '?': hard = True\n    return hard",
        "hard = True",
        "pass",
        "hard has a value in this process that a worker must make for itself",
    ),
    "a list that a set-up would fill twice": (
        "ready, TABLE = False, []\ndef reward():\n    global ready\n"
        "    if not ready: TABLE.extend([1, 2]); ready = True\n    return len(TABLE)",
        "reward()",
        "pass",
        "TABLE",
    ),
}


@pytest.mark.parametrize("name", REFUSALS)
def test_a_refusal_names_the_variable(name, pool, module):
    definitions, before, after, error = REFUSALS[name]
    mine = module(definitions + REWARDS)
    exec(before, vars(mine))
    with pytest.raises(ValueError, match=error), Executor(mine.Env, 1, workers=pool) as envs:
        envs.reset()
        rewards(envs)
        exec(after, vars(mine))
        rewards(envs)


def test_after_a_refusal_the_remedy_works(pool, module, keep):
    mine = module("import io\nTEXT = io.StringIO()\ndef reward(): return TEXT.tell()" + REWARDS)
    envs = keep(Executor(mine.Env, 2, workers=pool))
    mine.TEXT.write("a")
    with pytest.raises(ValueError, match="Assign a new object"):
        envs.reset()
    mine.TEXT = mine.io.StringIO()
    mine.TEXT.write("abc")
    envs.reset()
    assert rewards(envs) == {3}


def test_a_large_array_may_be_edited_before_a_reset_or_replaced_at_any_time(module, keep):
    mine = module("TERRAIN = np.zeros((512, 512))\ndef reward(): return TERRAIN[9, 9]" + REWARDS)
    envs = keep(Executor(mine.Env, 2, workers="auto"))
    for height in (1, 2):
        mine.TERRAIN[9, 9] = height
        envs.reset()
        assert rewards(envs) == {height}
        mine.TERRAIN = mine.TERRAIN + 10
        assert rewards(envs) == {height + 10}


def test_a_value_that_envs_also_write_can_be_set(module, keep):
    mine = module(f"""
class Bonus:
    now = 8
def reward():
    Bonus.now /= 2
    return Bonus.now{REWARDS}""")
    envs = keep(Executor(mine.Env, 2, workers="auto" if vecexec._os.cores() > 1 else 2))
    envs.reset()
    assert [rewards(envs), rewards(envs)] == [{4}, {2}]
    mine.Bonus.now = 8.0
    assert [rewards(envs), rewards(envs)] == [{4}, {2}]


def test_an_edit_that_another_executor_has_seen_first_is_not_lost(pool, module, keep):
    mine = module(f"""
steps = level = 0
def reward():
    global steps
    steps += 1
    return level{REWARDS}""")
    envs = keep(Executor(mine.Env, 2, workers="auto"))
    envs.reset()
    for mine.level in (0, 1, 2):
        Executor(mine.Env, 1, workers=pool).close()
        assert rewards(envs) == {mine.level}


def test_a_scripts_entry_point_follows_the_caller_whoever_makes_the_env(module, tmp_path):
    factories = module("import gymnasium\ndef make(): return gymnasium.make('Mine-v0')")
    script = f"""
        import gymnasium, vecexec, zoo, {factories.__name__} as factories
        def create():
            env = zoo.Count()
            env.level = lambda: LEVEL
            return env
        LEVEL = 1
        gymnasium.register("Mine-v0", create)
        with vecexec.Executor(factories.make, 1, workers=1) as envs:
            for LEVEL in (1, 2):
                print(*envs.call("level"))
    """
    assert run(script, cwd=tmp_path)[0] == "1\n2\n"


def test_a_class_attribute_of_an_installed_env_follows_the_caller(pool, monkeypatch, keep):
    monkeypatch.setattr(AcrobotEnv, "LINK_MASS_2", 3.0)
    assert keep(Executor("Acrobot-v1", 2, workers=pool)).get_attr("LINK_MASS_2") == (3.0, 3.0)
    monkeypatch.undo()
    assert keep(Executor("Acrobot-v1", 2, workers=pool)).get_attr("LINK_MASS_2") == (1.0, 1.0)


def test_a_script_with_a_slice_a_cache_and_a_trainers_method():
    out, _ = run("""
        import functools, numpy as np, vecexec, zoo
        @functools.cache
        def column(index):
            return int(np.arange(6).reshape(2, 3)[:, index].sum())
        class Env(zoo.Count):
            def __init__(self, config):
                super().__init__()
                self.config = config
            def report(self):
                return column(self.config["index"])
        class Trainer:
            def __init__(self):
                self.config, self.buffer = {"index": 0}, np.zeros(10**6)
                self.envs = vecexec.Executor(self.make, 2, workers="auto")
            def make(self):
                return Env(self.config)
            def train(self):
                self.envs.reset()
                for self.config["index"] in (1, 2):
                    self.buffer += 1
                    self.envs.step([0, 0])
                    print(*self.envs.call("report"))
        Trainer().train()
    """)
    assert out == "5 5\n7 7\n"


class Work:
    """Counts the function calls of this process, as a measure of cost that does not vary."""

    def __init__(self, function):
        self.calls = 0
        sys.setprofile(self._count)
        try:
            function()
        finally:
            sys.setprofile(None)

    def _count(self, frame, event, argument):
        is_ours = f"{os.sep}_globals{os.sep}" in frame.f_code.co_filename
        self.calls += is_ours or frame.f_code.co_filename.endswith("digest.py")


def test_a_call_costs_no_more_beside_a_buffer_that_the_policy_does_not_read(pool, module, keep):
    utils = module("data = []\ndef one(): return np.ones(1)")
    mine = module(f"""
    import {utils.__name__} as utils
    def value():
        return utils.one().data[0]
    {POLICY}""")
    sampler = keep(in_workers(mine.policy, pool))
    costs = []
    for size in (0, 10_000):
        utils.data = [{"reward": 0.0} for _ in range(size)]
        seen(sampler)
        utils.data.append({})
        costs.append(Work(lambda: seen(sampler)).calls)
    assert costs[1] < 1.2 * costs[0]


def test_without_workers_a_call_costs_no_more_in_a_project_with_many_classes(module, keep):
    methods = "".join(f"    def f{i}(self): return {i}\n" for i in range(30))
    costs = []
    for count in (1, 300):
        classes = "".join(f"class C{i}:\n{methods}ALL[{i}] = C{i}\n" for i in range(count))
        mine = module(f"ALL = {{}}\n{classes}def reward(): return ALL[0]().f1(){REWARDS}")
        sampler = keep(Sampler(mine.Env, zeros, max_path_length=1, set_task=lambda *_: None))
        sampler.sample(1, tasks=[0])
        costs.append(Work(lambda sampler=sampler: sampler.sample(1, tasks=[0])).calls)
    assert costs[1] <= costs[0]


def test_a_step_does_little_to_find_that_nothing_has_changed(pool, keep):
    envs = keep(Executor("CartPole-v1", 2, workers=pool))
    envs.reset()
    rewards(envs)
    assert Work(lambda: rewards(envs)).calls < 100


def test_a_package_that_pip_has_put_on_the_path_is_not_the_users(tmp_path, module, monkeypatch):
    target = tmp_path / "target"
    (target / "theirs_too-1.0.dist-info").mkdir(parents=True)
    (target / "theirs_too-1.0.dist-info" / "RECORD").write_text("theirs_too/__init__.py,,\n")
    (target / "theirs_too").mkdir()
    (target / "theirs_too" / "__init__.py").write_text(
        "import io\nLOG = io.StringIO()\ndef one(): return LOG.write('a')"
    )
    monkeypatch.syspath_prepend(target)
    mine = module("from theirs_too import one as reward" + REWARDS)
    with Executor(mine.Env, 1, workers=1) as envs:
        mine.reward()  # a change that would be refused in a module of the user's
        envs.reset()
        assert rewards(envs) == {1}


def test_a_policy_in_workers_is_a_copy_except_on_threads(workers, keep):
    calls = []

    def policy(obs, ctx):
        calls.append(1)
        ctx.params.append(1)
        return zeros(obs, ctx)

    params = []
    keep(in_workers(policy, workers)).sample(8, params=params)
    assert calls == params and bool(calls) == isinstance(workers, vecexec.ThreadPool)


def test_without_subprocesses_a_policy_that_cannot_be_copied_is_refused_too(keep):
    lock = threading.Lock()
    sampler = keep(in_workers(lambda obs, ctx: lock and zeros(obs, ctx), 0))
    with pytest.raises(TypeError, match="must be picklable"):
        sampler.sample(2)


def test_a_batcher_keeps_a_modules_weights_as_they_were_at_update(module, keep):
    mine = module(f"    w = np.ones(1)\n    def value():\n        return w[0]\n{POLICY}")
    batcher = keep(vecexec.Batcher(Count, mine.policy, 1, num_envs=2, workers=2, restarts=1))
    batcher.reset()
    for weight in (2, 3):
        mine.w[0] = weight
        batcher.update(None)
        mine.w[0] = -1
        kill(batcher.worker_pids[0])
        batcher.execute()
        assert batcher.get()[0].agent_infos["value"].tolist() == [weight] * 2
        batcher.execute()
        batcher.get()


def test_a_replacement_is_built_as_the_lost_worker_was_and_then_gets_the_latest(module, keep):
    mine = module("""
        level = 1
        class Env(zoo.Count):
            def __init__(self):
                super().__init__()
                self.built = level
            def set_task(self, task):
                self.tasked = level
            def report(self):
                return self.built, self.tasked, level
    """)
    mine.level = 2
    envs = keep(Executor(mine.Env, 2, workers=2, restarts=1))
    mine.level = 3
    envs.set_tasks([0, 0])
    mine.level = 4
    envs.reset()
    kill(envs.worker_pids[0])
    assert envs.call("report") == ((2, 4, 4), (2, 3, 4))


def test_users_of_one_pool_each_get_the_latest(pool, module, keep):
    mine = module(f"    x = 0\n    def value():\n        return x\n{POLICY}")
    samplers = [keep(in_workers(mine.policy, pool)) for _ in range(2)]
    for which, mine.x in ((0, 1), (1, 2), (0, 1), (1, 1)):
        assert seen(samplers[which]) == mine.x


def test_the_registry_follows_the_caller(workers, monkeypatch, keep):
    def limit(env_id):
        with Executor(lambda: gym.make(env_id), 3, workers=workers) as envs:
            return {spec.max_episode_steps for spec in envs.get_attr("spec")}

    def register(env_id, steps):
        spec = gym.envs.registration.EnvSpec(env_id, "zoo:Count", max_episode_steps=steps)
        monkeypatch.setitem(gym.registry, env_id, spec)

    for steps in (3, 4):
        register("Again-v0", steps)
        assert limit("Again-v0") == {steps}
    register("Again-v1", 5)
    assert limit("Again-v1") == {5}
    monkeypatch.setattr(gym.spec("CartPole-v1"), "max_episode_steps", 6)
    assert limit("CartPole-v1") == {6}

    envs = keep(Executor(Count, 2, workers=workers, set_task=lambda env, name: gym.make(name)))
    register("Later-v0", 7)
    envs.set_tasks(["Later-v0"] * 2)
    assert envs.get_attr("_max_episode_steps") == (7, 7)
    monkeypatch.undo()
    assert limit("CartPole-v1") == {500}


def test_an_id_that_a_package_registers_on_import_follows_the_caller(tmp_path, monkeypatch, keep):
    folder = tmp_path / "site-packages"
    folder.mkdir()
    (folder / "theirs.py").write_text(
        "import gymnasium\ngymnasium.register('Theirs-v0', 'zoo:Count', max_episode_steps=9)"
    )
    monkeypatch.syspath_prepend(folder)
    importlib.import_module("theirs")
    gym.spec("Theirs-v0").max_episode_steps = 2
    envs = keep(Executor(lambda: gym.make("theirs:Theirs-v0"), 2, workers=2))
    del gym.registry["Theirs-v0"], sys.modules["theirs"]
    assert envs.get_attr("_max_episode_steps") == (2, 2)
