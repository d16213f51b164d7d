"""Benchmarks of what training loops use: schedules, the collector, Atari and datasets."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import os
import tempfile
import time
from typing import Any
from unittest import mock

import gymnasium
import psutil
import workloads
from sampling import Timed, peak
from stepping import Table
from workloads import POINT, timed

import vecexec
from vecexec.cli import timing
from vecexec.cli.timing import Ratio
from vecexec.envs import BatchedPointNavigation, PointNavigation


class Uneven(PointNavigation):
    """A step takes 1 ms, but 20 ms one time in twenty."""

    def step(self, action: Any) -> Any:
        time.sleep(0.02 if self.np_random.random() < 0.05 else 0.001)
        return super().step(action)


def _waiting(obs: Any, ctx: vecexec.Context) -> Any:
    """Waits for 4 ms, as a policy on a GPU does."""
    time.sleep(0.004)
    return vecexec.random_policy(obs, ctx)


def _ratios(
    rounds: int, env: Any, contenders: dict[str, dict[str, Any]], steps: int, **request: Any
) -> dict[str, Ratio]:
    """Of samplers with 8 envs and these settings, to the first of them."""
    shared = {"policy": vecexec.random_policy, "num_envs": 8, "max_path_length": steps}
    with contextlib.ExitStack() as stack:
        calls = {}
        for name, settings in contenders.items():
            sampler = stack.enter_context(vecexec.Sampler(env, **shared | settings))
            calls[name] = timed(functools.partial(sampler.sample, 8, seed=0, **request))
        rates = timing.interleave(calls, max(rounds // 6, 1), 0)
    unit, *others = rates
    return {name: Ratio.of(rates[name], rates[unit]) for name in others}


def schedules(rounds: int) -> Table:
    """Sampling in 8 envs under each schedule, as a share of the speed when nobody waits.

    Envs and policy sleep, so the cores do not limit them. The policy that waits takes 4 ms, beside
    envs of 2 ms on 2 workers. Uneven steps take 1 ms, but 20 ms one time in twenty, on 8 workers.
    """
    names = ("lockstep", "alternate", "first_ready")
    slow_policy = {"free": {"workers": 2}}
    uneven = {"in workers": {"workers": 8, "policy_in": "workers"}}
    return {
        "a policy that waits": _ratios(
            rounds,
            Timed,
            slow_policy | {n: {"workers": 2, "policy": _waiting, "schedule": n} for n in names},
            steps=50,
            tasks=[0.002],
        ),
        "uneven steps": _ratios(
            rounds, Uneven, uneven | {n: {"workers": 8, "schedule": n} for n in names}, steps=200
        ),
    }


def collector(rounds: int) -> Table:
    """`Collector` beside `Sampler` on the same steps, and its peak allocation."""
    cheetah = "vecexec/HalfCheetahDir-v1"
    work = {
        "point ×64": (POINT, 64, 0),
        "point ×64, policy in workers": (POINT, 64, "auto"),
        "batched point ×800": (vecexec.Batched(vecexec.envs.BatchedPointNavigation), 800, 0),
        "batched cheetah ×32": (vecexec.envs.batched(cheetah), 32, 0),
    }
    steps = workloads.STEPS
    table: Table = {"speed, to Sampler's": {}, "peak, to the result": {}}
    for name, (env, size, workers) in work.items():
        settings = {"num_envs": size, "max_path_length": steps, "workers": workers}
        settings["policy_in"] = "workers" if workers else "caller"
        with (
            vecexec.Sampler(env, vecexec.random_policy, **settings) as sampler,
            vecexec.Collector(env, vecexec.random_policy, **settings) as rolling,
        ):
            collect = functools.partial(rolling.collect, 2 * steps)
            calls = {"paths": functools.partial(sampler.sample, 2 * size), "rollout": collect}
            rates = timing.interleave({k: timed(f) for k, f in calls.items()}, rounds // 2, 0.1)
            most, rollout = peak(collect)
        table["speed, to Sampler's"][name] = Ratio.of(rates["rollout"], rates["paths"])
        table["peak, to the result"][name] = f"{most / _bytes(vars(rollout)):.2f}"
    return table


def _bytes(fields: dict[str, Any]) -> int:
    return sum(
        _bytes(value) if isinstance(value, dict) else getattr(value, "nbytes", 0)
        for name, value in fields.items()
        if not str(name).startswith("_")  # another name of an array that is counted
    )


def atari(rounds: int) -> Table:
    """Sampling short episodes of Pong, as a ratio to a bare loop that seeds none of them."""
    if not importlib.util.find_spec("ale_py"):
        return {}
    importlib.import_module("ale_py")
    env_id, episodes, steps = "ALE/Pong-v5", 4, 50
    bare = gymnasium.make(env_id)

    def bare_loop() -> None:
        for _ in range(episodes):
            bare.reset()
            for _ in range(steps):
                bare.step(bare.action_space.sample())

    calls = {"bare": timed(bare_loop)}
    with contextlib.ExitStack() as stack:
        for name, env in (("the id", env_id), ("gymnasium.make", lambda: gymnasium.make(env_id))):
            sampler = vecexec.Sampler(env, vecexec.random_policy, max_path_length=steps, num_envs=1)
            calls[name] = timed(functools.partial(stack.enter_context(sampler).sample, episodes))
        rates = timing.interleave(calls, rounds, 0)
    unit = rates.pop("bare")
    return {"ratio": {name: Ratio.of(found, unit) for name, found in rates.items()}}


def dataset(rounds: int) -> Table:
    """The memory of a process that appends batches of 100,000 steps to a Minari dataset."""
    if not importlib.util.find_spec("minari"):
        return {}
    env, sizes = vecexec.Batched(BatchedPointNavigation), {}
    with (
        tempfile.TemporaryDirectory() as root,
        mock.patch.dict(os.environ, MINARI_DATASETS_PATH=root),
        vecexec.Sampler(env, vecexec.random_policy, max_path_length=200) as sampler,
    ):
        for batch in range(1, 31):
            paths = sampler.sample(trials=5, trial_length=2, tasks=sampler.sample_tasks(50))
            steps = paths.to_minari("point-v0", sampler, append=True).total_steps
            if batch in (3, 10, 30):
                megabytes = psutil.Process().memory_info().rss / 1e6
                sizes[f"after {steps:,} steps"] = f"{megabytes:.0f}"
    return {"MB": sizes}
