"""Benchmarks of the benchmark envs. Each returns a table, as columns of named cells."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import itertools
import subprocess
import sys
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
from stepping import Table
from workloads import timed

import vecexec
from vecexec import _os
from vecexec._util.pickling import LazyPickle
from vecexec.cli import timing
from vecexec.cli.timing import Ratio
from vecexec.envs import batched

TASKS, EPISODES, STEPS = 20, 4, 200
CHEETAH = "vecexec/HalfCheetahVel-v1"

# EnvPool's id, and ours with the same time step.
ROBOTS = {
    "HalfCheetah-v5": (CHEETAH, {}),
    "Hopper-v5": ("vecexec/HopperRandParams-v0", {"timestep": 0.002}),
    "Walker2d-v5": ("vecexec/Walker2dRandParams-v0", {"timestep": 0.002}),
    "Ant-v5": ("vecexec/AntDir-v1", {}),
    "Humanoid-v5": ("vecexec/HumanoidDir-v0", {}),
}


def _envpool(env_id: str, size: int) -> Any:
    import envpool

    return envpool.make_gymnasium(
        env_id, num_envs=size, num_threads=_os.cores(), max_episode_steps=STEPS
    )


def _network(weights: list[Any], obs: Any) -> Any:
    """A 64×64 MLP with weights per task, on the 17 numbers that every contender observes."""
    x = obs[:, :17].astype(np.float32).reshape(TASKS, EPISODES, -1)
    for layer in weights:
        x = np.tanh(x @ layer)
    return x.reshape(len(obs), -1)


def _by_hand(envs: Any, weights: list[Any]) -> None:
    """The loop that a researcher would write. It keeps observations, actions and rewards."""
    rng, size = np.random.default_rng(0), TASKS * EPISODES
    observations, rewards = np.empty((STEPS, size, 17)), np.empty((STEPS, size))
    actions = np.empty((STEPS, size, 6), np.float32)
    obs = envs.reset()[0]
    for t in range(STEPS):
        observations[t] = obs
        actions[t] = _network(weights, obs) + 0.5 * rng.normal(size=(size, 6))
        obs, rewards[t] = envs.step(actions[t])[:2]


def _policy(obs: Any, ctx: vecexec.Context) -> Any:
    return (_network(ctx.params, obs) + 0.5 * ctx.normal(6)).astype(np.float32)


def meta_batch(rounds: int) -> Table:
    """A meta-batch of the cheetah, as ratios to a hand-written loop over Gymnasium."""
    rng, size = np.random.default_rng(0), TASKS * EPISODES
    shapes = [(17, 64), (64, 64), (64, 6)]
    weights = [rng.normal(0, 0.1, (TASKS, *shape)).astype(np.float32) for shape in shapes]
    tasks = vecexec.envs.split(CHEETAH)[0][:TASKS]
    with contextlib.ExitStack() as stack:
        stock = functools.partial(gymnasium.make_vec, "HalfCheetah-v5", size)
        peers = {
            "Gymnasium sync": stock("sync", {"copy": False}),
            "Gymnasium async": stock("async", {"copy": False, "context": "fork"}),
        }
        if importlib.util.find_spec("envpool"):
            peers["EnvPool"] = _envpool("HalfCheetah-v5", size)
        work: dict[str, Callable[[], Any]] = {}
        for name, envs in peers.items():
            stack.callback(envs.close)
            work[name] = functools.partial(_by_hand, envs, weights)
        for name, env, settings in (
            (
                "vecexec, single envs",
                gymnasium.spec(CHEETAH),
                {"num_envs": size, "workers": "auto"},
            ),
            ("vecexec, default settings", CHEETAH, {}),
        ):
            settings["max_path_length"] = STEPS
            sampler = stack.enter_context(vecexec.Sampler(env, _policy, **settings))
            work[name] = functools.partial(sampler.sample, EPISODES, tasks=tasks, params=weights)
        rates = timing.interleave(
            {name: timed(each) for name, each in work.items()}, rounds // 3, 0
        )
    unit = rates["Gymnasium sync"]
    return {
        "ratio": {name: Ratio.of(each, unit) for name, each in rates.items()},
        "seconds": {name: f"{1 / np.median(each):.2f}" for name, each in rates.items()},
    }


def robots(rounds: int) -> Table:
    """`Executor` over the batched twins, with a task for each env, as ratios to EnvPool.

    Our hopper and walker have other physics in each env, and run at EnvPool's time step.
    """
    if not importlib.util.find_spec("envpool"):
        return {}
    table: Table = {}
    for (stock_id, (env_id, settings)), size in itertools.product(ROBOTS.items(), (16, 128)):
        with vecexec.Executor(batched(env_id, **settings), size) as ours:
            ours.set_tasks(ours.sample_tasks(size))
            actions = timing.random_actions(ours.single_action_space, size)
            found = {}
            for name, envs in (("ours", ours), ("EnvPool", _envpool(stock_id, size))):
                envs.reset()
                for batch in actions[:30]:  # until the bodies have reached the ground
                    envs.step(batch)
                found[name] = timing.stepper(envs.step, actions, size)
            rates = timing.interleave(found, rounds, 0.12)
        column = table.setdefault(stock_id.removesuffix("-v5"), {})
        column[f"{size} envs"] = Ratio.of(rates["ours"], rates["EnvPool"])
    return table


def small(rounds: int) -> Table:
    """Sampling one trial of each of 1,000 new tasks, beside the bare loop over single envs."""
    table: Table = {}
    for name, length in (("Bandit-v0", 10), ("DarkRoom-v0", 4)):
        env_id = f"vecexec/{name}"
        make = functools.partial(gymnasium.make, env_id)
        tasks = itertools.cycle([make().unwrapped.sample_tasks(1000, seed) for seed in (0, 1)])
        with vecexec.Sampler(batched(env_id), vecexec.random_policy, max_path_length=None) as ours:

            def sample(ours: Any = ours, length: int = length, tasks: Any = tasks) -> Any:
                return ours.sample(trials=1, trial_length=length, tasks=next(tasks))

            found = {
                "ours": timed(sample, len(sample().rewards)),
                "bare": timing.BareLoop(LazyPickle(make, "env"), 64).run,
            }
            rates = timing.interleave(found, rounds, 0.08)
        table[f"{name}, trials of {length}"] = {
            "sampling the twin, µs per step": f"{1e6 / np.median(rates['ours']):.1f}",
            "as a ratio to the bare loop": Ratio.of(rates["ours"], rates["bare"]),
        }
    return table


_ANTS = """
import vecexec
envs = vecexec.Executor(vecexec.envs.batched("vecexec/AntDir-v1"), 4096)
envs.set_tasks(envs.sample_tasks(4096))
envs.reset()
for _ in range(20):
    envs.step(envs.action_space.sample())
print(next(line for line in open("/proc/self/status") if "VmHWM" in line).split()[1])
"""


def ants(rounds: int) -> Table:
    """The whole process's peak resident memory."""
    kilobytes = int(subprocess.check_output([sys.executable, "-c", _ANTS]))
    return {"MB": {"4,096 ants, each with its own task": f"{kilobytes / 1024:.0f}"}}
