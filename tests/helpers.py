import contextlib
import dataclasses
import functools
import os
import pickle
import random
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import psutil
import pytest
from zoo import WINDOWS, Walk

import vecexec

ROOT = Path(__file__).parent.parent
# For a script whose Ctrl-C must reach nothing but itself.
OWN_TERMINAL = (
    {"creationflags": subprocess.CREATE_NO_WINDOW} if WINDOWS else {"start_new_session": True}
)

posix_only = pytest.mark.skipif(WINDOWS, reason="it needs POSIX signals or fork")


def assert_same(a, b, where="value"):
    """Equal in structure, dtype and every bit."""
    if isinstance(a, vecexec.Paths):
        a, b = ({f.name: getattr(p, f.name) for f in dataclasses.fields(p)} for p in (a, b))
    if isinstance(a, dict):
        assert a.keys() == b.keys(), where
        for key in a:
            assert_same(a[key], b[key], f"{where}[{key!r}]")
    elif isinstance(a, np.ndarray | np.generic):
        assert (a.dtype, a.shape) == (b.dtype, b.shape), where
        if a.dtype == object:
            assert_same(a.tolist(), b.tolist(), where)
        else:
            np.testing.assert_array_equal(a, b, where)
    elif isinstance(a, tuple | list):
        assert (type(a), len(a)) == (type(b), len(b)), where
        for i, (x, y) in enumerate(zip(a, b)):
            assert_same(x, y, f"{where}[{i}]")
    else:
        assert a == b, where


def users_generators():
    """It is another after any draw from `np.random`, `random` or torch."""
    torch = sys.modules.get("torch")
    return pickle.dumps(
        [np.random.get_state(), random.getstate(), torch and torch.get_rng_state().tolist()]
    )


def start(code, *args, **popen):
    """Run a script, without a main guard, that can import the test envs."""
    path = os.pathsep.join(map(str, [ROOT, ROOT / "tests", ROOT / "tests" / "workers"]))
    return subprocess.Popen(
        [sys.executable, "-c", textwrap.dedent(code), *map(str, args)],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        env={**os.environ, "PYTHONPATH": path},
        **popen,
    )


def run(code, *args, **popen):
    """The output of a script that must succeed."""
    process = start(code, *args, **popen)
    try:
        out, err = process.communicate(timeout=150)
    finally:
        process.kill()
    assert process.returncode == 0, err
    return out, err


def alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def eventually(condition, seconds=10):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
    return condition()


def descriptors(pid=None):
    process = psutil.Process(pid)
    return process.num_handles() if WINDOWS else process.num_fds()


def children():
    return {child.pid for child in psutil.Process().children()}


def _without_times(value):
    if isinstance(value, dict):
        return {key: _without_times(item) for key, item in value.items() if key != "t"}
    if isinstance(value, tuple | list):
        return [_without_times(item) for item in value]
    return value.numpy() if hasattr(value, "numpy") else value


def assert_same_under(wrap, workers, mode="NextStep", make=None, convert=np.asarray):
    """The same wrapper over `Executor` and over `SyncVectorEnv`."""
    make = make or functools.partial(Walk, use_global=False)
    traces = []
    for envs in (
        vecexec.Executor(make, 3, 1, 4, workers=workers, autoreset_mode=mode),
        gym.vector.SyncVectorEnv(
            [lambda: gym.wrappers.TimeLimit(make(), 4)] * 3, autoreset_mode=mode
        ),
    ):
        envs.action_space.seed(0)
        actions = [convert(envs.action_space.sample()) for _ in range(12)]
        with contextlib.closing(wrap(envs)) as wrapped:
            traces.append(_without_times([wrapped.reset(seed=0), *map(wrapped.step, actions)]))
    assert_same(*traces)
