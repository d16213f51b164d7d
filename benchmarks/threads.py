"""Benchmarks of `ThreadPool`. Each returns a table, as columns of named cells."""

from __future__ import annotations

import contextlib
import functools
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import gymnasium
import numpy as np
from stepping import Table
from workloads import timed

import vecexec
from vecexec.cli import timing
from vecexec.cli.timing import Ratio

EPISODES, AT_ONCE = 128, 32


class _Errand:
    """A task seeds its turns and waits. It observes how long the policy is to think."""

    def set_task(self, task: int) -> None:
        self._task = task

    def reset(self, seed: int | None = None) -> Any:
        self._rng = np.random.default_rng(self._task)
        self._turns = self._rng.integers(3, 11)
        return 0.04 * self._rng.lognormal(), {}

    def step(self, action: Any) -> Any:
        time.sleep(0.015 * self._rng.lognormal())
        self._turns -= 1
        return 0.04 * self._rng.lognormal(), 0.0, self._turns == 0, False, {}


def _think(obs: Any, ctx: Any) -> Any:
    time.sleep(max(obs))  # as if all rows were asked for at once
    return np.zeros(len(obs))


def _play(task: int) -> None:
    env, is_over = _Errand(), False
    env.set_task(task)
    seconds, _ = env.reset()
    while not is_over:
        seconds, _, is_over, _, _ = env.step(_think([seconds], None))


def _by_hand() -> None:
    with ThreadPoolExecutor(AT_ONCE) as pool:
        list(pool.map(_play, range(EPISODES)))


def _sample(on_threads: bool) -> None:
    with vecexec.ThreadPool(AT_ONCE) as pool:
        settings: Any = {"workers": pool, "policy_in": "workers"} if on_threads else {}
        with vecexec.Sampler(_Errand, _think, max_path_length=None, **settings) as sampler:
            sampler.sample(1, tasks=range(EPISODES))


def waiting(rounds: int) -> Table:
    """Time, as a multiple of a hand-written loop's."""
    work = {
        "by hand": timed(_by_hand),
        "default settings": timed(functools.partial(_sample, False)),
        "ThreadPool(32)": timed(functools.partial(_sample, True)),
    }
    rates = timing.interleave(work, max(1, rounds // 10), 0, warm_up=False)
    unit = rates.pop("by hand")
    return {name: {"time": Ratio.of(unit, each)} for name, each in rates.items()}


def threads(rounds: int) -> Table:
    """Two threads beside two processes, as ratios to workers=0. It needs a Python without a GIL."""
    if getattr(sys, "_is_gil_enabled", lambda: True)():
        return {}
    table: Table = {}
    for env_id, episodes in (("CartPole-v1", 512), ("Acrobot-v1", 64)):
        env = functools.partial(gymnasium.make, env_id)  # single envs
        with contextlib.ExitStack() as stack:
            pools = {"threads": vecexec.ThreadPool(2), "processes": vecexec.ProcessPool(2)}
            work = {}
            for name, workers in {"none": 0, **pools}.items():
                workers = workers and stack.enter_context(workers)
                settings = {"num_envs": 64, "workers": workers, "policy_in": "workers"}
                sampler = vecexec.Sampler(
                    env, vecexec.random_policy, max_path_length=50, **settings
                )
                work[name] = timed(functools.partial(stack.enter_context(sampler).sample, episodes))
            rates = timing.interleave(work, rounds, 0)
        table[env_id] = {name: Ratio.of(rates[name], rates["none"]) for name in pools}
    return table
