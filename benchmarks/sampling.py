"""Benchmarks of the samplers. Each returns a table, as columns of named cells."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import time
import tracemalloc
from typing import Any

import gymnasium
import numpy as np
import workloads
from stepping import Table
from workloads import POINT, timed

import vecexec
from vecexec import _os
from vecexec.cli import timing
from vecexec.cli.demo import factory_of
from vecexec.cli.timing import Ratio
from vecexec.envs import PointNavigation


def sampling(rounds: int) -> Table:
    """ProMP's setting, as ratios to a baseline that appends each step to lists.

    That is 40 tasks × 20 episodes × 100 steps of the point env, under a 64×64 NumPy network.
    """
    params, rows = workloads.weights(), np.zeros((workloads.EPISODES, 2), np.float32)

    def network() -> None:
        for layers in params * workloads.STEPS:
            workloads.forward(layers, rows)

    with contextlib.ExitStack() as stack:
        found = {**workloads.promp_samplers(stack), "the network alone, one core": network}
        rates = timing.interleave(
            {name: timed(work) for name, work in found.items()}, rounds // 2, 0.1
        )
    unit = rates.pop("baseline")
    cells = {name: Ratio.of(each, unit) for name, each in rates.items()}
    return {"ratio": {"baseline, seconds per call": f"{1 / np.median(unit):.2f}", **cells}}


class Timed(PointNavigation):
    """A step takes as many seconds as the task says. Sleeping keeps a noisy core out of it."""

    def set_task(self, task: Any) -> None:
        self.seconds = task

    def step(self, action: Any) -> Any:
        time.sleep(self.seconds)
        return super().step(action)


def balance(rounds: int) -> Table:
    """Two workers, with one of eight tasks ten times slower, as a share of an even split."""
    table: Table = {}
    for num_envs in (4, None):
        column = table[f"num_envs={num_envs}"] = {}
        make = functools.partial(
            vecexec.Sampler, Timed, vecexec.random_policy, max_path_length=2, num_envs=num_envs
        )
        with make() as one, make(workers=2, policy_in="workers") as two:
            for slow in (0, 3, 7):
                request = {
                    "episodes": 8,
                    "tasks": [0.02 if k == slow else 0.002 for k in range(8)],
                    "seed": 0,
                }
                calls = {
                    "one": functools.partial(one.sample, **request),
                    "two": functools.partial(two.sample, **request),
                }
                if not np.array_equal(calls["one"]().observations, calls["two"]().observations):
                    raise AssertionError("the paths depend on the workers")
                rates = timing.interleave({name: timed(call) for name, call in calls.items()}, 3, 0)
                column[f"task {slow} is slow"] = Ratio.of(rates["two"], 2 * np.array(rates["one"]))
    return table


def overlap(rounds: int) -> Table:
    """Collecting a slice and training for as long, side by side, as a ratio to doing so in turn."""
    env = factory_of("HalfCheetah-v5")
    with vecexec.Batcher(
        env, vecexec.random_policy, 100, num_envs=16, workers=1, autoreset=True
    ) as batcher:
        batcher.reset()
        seconds = 1 / timed(lambda: (batcher.execute(), batcher.get()))(0.5)

        def train() -> None:
            timed(lambda: sum(range(999)))(seconds)

        found = {
            "in turn": timed(lambda: (batcher.execute(), batcher.get(), train())),
            "side by side": timed(lambda: (batcher.execute(), train(), batcher.get())),
        }
        rates = timing.interleave(found, rounds, 0)
    return {
        "speed-up": {
            "Batcher, HalfCheetah-v5 ×16": Ratio.of(rates["side by side"], rates["in turn"])
        }
    }


class Images(PointNavigation):
    def __init__(self) -> None:
        super().__init__()
        self.observation_space = gymnasium.spaces.Box(0, 255, (84, 84, 3), np.uint8)

    def reset(self, **kwargs: Any) -> Any:
        return np.zeros((84, 84, 3), np.uint8), {}

    def step(self, action: Any) -> Any:
        return self.reset()[0], 0.0, False, False, {}


def peak(work: Any) -> tuple[int, Any]:
    tracemalloc.start()
    result = work()
    most = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return most, result


def memory(rounds: int) -> Table:
    """The caller's peak allocation during `sample`, as a ratio to the size of what it returns.

    It is measured by `tracemalloc`. About a megabyte is fixed, which shows beside small results.
    """
    unlimited = functools.partial(gymnasium.make, "CartPole-v1", max_episode_steps=-1)
    work = {
        "point, 100 steps": (POINT, 100, 800),
        "84×84×3 images": (Images, 100, 64),
        "CartPole, max_path_length=100,000": (unlimited, 100_000, 3000),
    }
    table: Table = {}
    for workers, place in ((0, "caller"), ("auto", "workers"), (2, "workers")):
        column = table[f"workers={workers}, policy in {place}"] = {}
        for name, (env, limit, episodes) in work.items():
            with vecexec.Sampler(
                env, vecexec.random_policy, max_path_length=limit, workers=workers, policy_in=place
            ) as sampler:
                most, paths = peak(functools.partial(sampler.sample, episodes))
            size = sum(a.nbytes for a in vars(paths).values() if isinstance(a, np.ndarray))
            column[name] = f"{most / size:.2f}"
    return table


def scaling(rounds: int) -> Table:
    """Cost per step, as a ratio to that with 80 envs, 8 tasks, 10 episodes and 50 steps."""
    cases = {
        "base": (80, 8, 10, 50),
        "envs": (800, 8, 100, 50),
        "tasks": (80, 80, 10, 50),
        "steps": (80, 8, 10, 500),
    }
    found, peaks = {}, {}
    for name, (envs, tasks, episodes, steps) in cases.items():
        sampler = vecexec.Sampler(
            POINT, vecexec.random_policy, max_path_length=steps, num_envs=envs
        )
        call = functools.partial(
            sampler.sample, episodes, tasks=PointNavigation().sample_tasks(tasks)
        )
        call()
        found[name] = timed(call, tasks * episodes * steps)
        peaks[name] = peak(call)[0] / (tasks * episodes * steps)
    rates = timing.interleave(found, rounds // 2, 0.2)
    return {
        f"10× the {name}": {
            "time": Ratio.of(rates["base"], rates[name]),
            "memory": f"{peaks[name] / peaks['base']:.2f}",
        }
        for name in list(cases)[1:]
    }


def _driver_seconds(call: Any) -> float:
    """CPU time of the calling process, Ray's threads included."""
    times = []
    for _ in range(5):
        start = time.process_time()
        call()
        times.append(time.process_time() - start)
    return float(np.median(times))


def ray(rounds: int) -> Table:
    """`RayPool` beside `ProcessPool`, each with 2 workers that run the policy for 200 steps.

    The driver's costs are CPU time. The last row is a prediction: a worker's time for an episode,
    divided by the driver's.
    """
    if not importlib.util.find_spec("ray"):
        return {}
    cheetah, params, cores = (
        factory_of("HalfCheetah-v5"),
        workloads.weights(17, 6, 1),
        _os.cores(),
    )
    with contextlib.ExitStack() as stack:
        pools = {"processes": vecexec.ProcessPool(cores), "ray": vecexec.RayPool(cores)}

        def sampler(pool: str, env: Any, policy: Any, steps: int) -> Any:
            settings = {"max_path_length": steps, "workers": pools[pool], "policy_in": "workers"}
            return stack.enter_context(vecexec.Sampler(env, policy, **settings)).sample

        found = {}
        for name, pool in pools.items():
            stack.enter_context(pool)
            sample = sampler(name, cheetah, workloads.policy, 200)
            found[name] = timed(functools.partial(sample, 128, params=params), 128)
            executor = stack.enter_context(vecexec.Executor("CartPole-v1", cores, workers=pool))
            executor.reset()
            found[f"step {name}"] = timed(functools.partial(executor.step, [0] * cores))
        rates = timing.interleave(found, rounds // 2, 0.1)
        # `sample` is the Ray sampler's. The slopes leave out what a call costs once.
        short, images = (
            sampler("ray", POINT, vecexec.random_policy, 1),
            sampler("ray", Images, vecexec.random_policy, 100),
        )
        per_episode = (
            _driver_seconds(lambda: short(11000)) - _driver_seconds(lambda: short(1000))
        ) / 10000
        per_byte = (_driver_seconds(lambda: images(160)) - _driver_seconds(lambda: images(32))) / (
            128 * 100 * 84 * 84 * 3
        )
        whole = _driver_seconds(lambda: sample(128, params=params)) / 128
    episode_seconds = cores / np.median(rates["ray"])
    return {
        "figure": {
            "HalfCheetah-v5 sampling, Ray / processes": Ratio.of(rates["ray"], rates["processes"]),
            "round trip on processes, µs": f"{1e6 / np.median(rates['step processes']):.0f}",
            "round trip on Ray, µs": f"{1e6 / np.median(rates['step ray']):.0f}",
            "driver per episode, µs": f"{1e6 * per_episode:.0f}",
            "driver per byte, ns": f"{1e9 * per_byte:.1f}",
            "driver per HalfCheetah episode, in all, µs": f"{1e6 * whole:.0f}",
            "a worker's time for that episode, µs": f"{1e6 * episode_seconds:.0f}",
            "predicted: workers that one driver feeds": f"{episode_seconds / whole:.0f}",
        }
    }
