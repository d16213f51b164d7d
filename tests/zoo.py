"""Envs and policies for the tests. Workers import them from here."""

import contextlib
import ctypes
import os
import signal
import sys
import threading
import time

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from vecexec import Act

WINDOWS = sys.platform == "win32"


def kill(pid):
    os.kill(pid, signal.SIGTERM if WINDOWS else signal.SIGKILL)


def press_ctrl_c():
    """For a script that was started with `helpers.OWN_TERMINAL`."""
    if WINDOWS:
        os.kill(0, signal.CTRL_C_EVENT)
    else:
        os.killpg(0, signal.SIGINT)


class Walk(gym.Env):
    """Depends on its seed, task, options and actions, and on both kinds of random stream."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float64)
    action_space = spaces.Box(-1, 1, (2,), np.float32)

    def __init__(self, use_global=True):
        self.task, self.changes, self.use_global = 0.0, 0, use_global

    def set_task(self, task):
        self.task = task
        self.changes += 1

    def sample_tasks(self, n):
        return self.np_random.uniform(size=n).tolist()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x = self.np_random.normal(size=2) + (options or {}).get("shift", 0)
        return self.x.copy(), {"start": self.x[0]}

    def step(self, action):
        self.x = self.x + action + self.task + (np.random.normal() if self.use_global else 0)
        info = {"x": self.x[0], "nested": {"y": self.x.copy()}}
        if self.x[1] > 1:
            info["high"] = True
        return self.x.copy(), float(self.x.sum()), self.np_random.random() < 0.15, False, info


class Count(gym.Env):
    """Observes [t, task]. The task is the step at which it terminates, and the reward is t."""

    observation_space = spaces.Box(0, np.inf, (2,), np.float32)
    action_space = spaces.Discrete(3)

    def __init__(self):
        self.task, self.t, self.changes = 1000, 0, 0

    def set_task(self, task):
        self.task = task
        self.changes += 1

    def observe(self):
        return np.array([self.t, self.task], np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.observe(), {}

    def step(self, action):
        self.t += 1
        return self.observe(), float(self.t), self.t >= self.task, False, {}


class Script(gym.Env):
    """Returns whatever `step(t, task)` says: a dict of obs, reward, done and info."""

    action_space = spaces.Discrete(3)

    def __init__(self, step, space=None):
        self.observation_space = space or spaces.Box(0, 9, (2,), np.float32)
        self.script, self.task = step, 0
        self.first = gym.vector.utils.create_empty_array(self.observation_space, 1)[0]

    def set_task(self, task):
        self.task = task

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return self.first, {}

    def step(self, action):
        self.t += 1
        r = {"obs": self.first, "reward": 0.0, "done": False, "info": {}}
        r.update(self.script(self.t, self.task))
        return r["obs"], r["reward"], r["done"], False, r["info"]


class Echo(gym.Env):
    """Observes its last action, in any space."""

    def __init__(self, space):
        import copy

        self.observation_space, self.action_space = copy.deepcopy(space), copy.deepcopy(space)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(1000)))
        return self.observation_space.sample(), {}

    def step(self, action):
        return action, 1.0, False, False, {}


_BOX = spaces.Box(-1, 1, (2,))
SPACES = {
    "Box": spaces.Box(0, 255, (2, 3), np.uint8),
    "scalar Box": spaces.Box(0, 1, ()),
    "Discrete": spaces.Discrete(4, start=-1),
    "MultiDiscrete": spaces.MultiDiscrete([2, 5]),
    "MultiBinary": spaces.MultiBinary(3),
    "Text": spaces.Text(5),
    "Sequence": spaces.Sequence(_BOX),
    "stacked Sequence": spaces.Sequence(_BOX, stack=True),
    "Graph": spaces.Graph(_BOX, spaces.Discrete(3)),
    "OneOf": spaces.OneOf([_BOX, spaces.Discrete(2)]),
    "nested": spaces.Dict(
        a=spaces.Tuple([_BOX, spaces.Text(3)]), b=spaces.Dict(c=spaces.Discrete(2))
    ),
}


class OldPoint:
    """As ProMP's envs are: old API, no spaces, global np.random, in-place state, an int done."""

    goal = np.zeros(2)

    def sample_tasks(self, n):
        return list(np.random.uniform(-1, 1, (n, 2)))

    def set_task(self, task):
        self.goal = task

    def reset(self):
        self.state = np.random.uniform(-0.2, 0.2, 2)
        return self.state

    def step(self, action):
        self.state += action
        distance = float(np.linalg.norm(self.state - self.goal))
        return self.state, -distance, int(np.random.random() < 0.1), {"distance": distance}


class Unpicklable(Exception):
    def __init__(self):
        super().__init__("holds a lock")
        self.lock = threading.Lock()


class Unloadable(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} {second}")


def misbehave(how):
    if how == "raise":
        raise KeyError("boom")
    if how == "unpicklable":
        raise Unpicklable
    if how == "unloadable":
        raise Unloadable("needs", "two")
    if how == "sys.exit":
        raise SystemExit(3)
    if how == "exit":
        os._exit(7)
    if how == "kill":
        kill(os.getpid())
    if how == "abort":
        os.abort()
    if how == "segfault":
        ctypes.string_at(0)
    if how == "hang":
        time.sleep(600)
    if how == "hang with the GIL" and WINDOWS:
        ctypes.PyDLL("kernel32").Sleep(600_000)
    elif how == "hang with the GIL":
        ctypes.PyDLL(None).sleep(600)
    while how == "hang for good":
        with contextlib.suppress(BaseException):
            time.sleep(600)
    if how == "stop":
        os.kill(os.getpid(), signal.SIGSTOP)


def once(flag):
    """True for one caller in any process, after the test has created the file `flag`."""
    if not os.path.exists(flag):
        return False
    lock = f"{flag}.lock"  # on Windows, two processes can both delete a file
    try:
        os.mkdir(lock)
    except OSError:
        return False
    try:
        os.unlink(flag)
    except FileNotFoundError:
        return False
    finally:
        os.rmdir(lock)
    return True


class Trap(Walk):
    """Misbehaves in its `at`-th step after a reset, once for each time that `flag` is created."""

    def __init__(self, flag, how, at=2):
        super().__init__()
        self.flag, self.how, self.at = flag, how, at

    def reset(self, **kwargs):
        self.t = 0
        return super().reset(**kwargs)

    def step(self, action):
        self.t += 1
        if self.t == self.at and once(self.flag):
            misbehave(self.how)
        return super().step(action)


class Moody(Count):
    """Misbehaves as `mood[method]` says, which tests set with `set_attr`."""

    mood = {}

    def set_task(self, task):
        misbehave("raise" if task == "bad" else self.mood.get("set_task"))
        super().set_task(task)

    def reset(self, **kwargs):
        misbehave(self.mood.get("reset"))
        return super().reset(**kwargs)

    def step(self, action):
        misbehave(self.mood.get("step"))
        time.sleep(self.mood.get("sleep", 0))
        return super().step(action)

    def poke(self, how=None):
        misbehave(how or self.mood.get("poke"))
        return os.getpid()


class Closer(Moody):
    """Its `close` notes each beginning and each end in a file of `folder`."""

    def __init__(self, folder):
        super().__init__()
        self.file = os.path.join(folder, os.urandom(8).hex())

    def close(self):
        self.note("begun")
        misbehave(self.mood.get("close"))
        time.sleep(self.mood.get("closing", 0))
        self.note("closed")

    def note(self, word):
        with open(self.file, "a") as file:
            print(word, file=file)


def closings(folder):
    """What each `Closer` has noted."""
    return sorted(" ".join(file.read_text().split()) for file in folder.iterdir())


def noisy(obs, ctx):
    """Uses everything that could leak the layout into the paths."""
    state = (np.zeros(len(obs)) if ctx.state is None else ctx.state) + obs[:, 0]
    actions = np.tanh(0.1 * obs + ctx.normal(2) + 0.1 * ctx.prev_action + 0.01 * state[:, None])
    return Act(actions, {"u": ctx.uniform(), "r": ctx.prev_reward}, state)


def zeros(obs, ctx):
    return np.zeros(len(ctx.t), np.int64)


class Deaf(Walk):
    def set_task(self, task):
        self.goal = task
