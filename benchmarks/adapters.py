"""Benchmarks of Meta-World and of the JAX envs. Each returns a table, as columns of named cells."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import subprocess
import sys
import time
import warnings
from typing import Any

import gymnasium
import numpy as np
from stepping import Table
from workloads import timed

import vecexec
from vecexec.cli import timing
from vecexec.cli.timing import Ratio

STEPS = 500


def _play(envs: Any, rng: np.random.Generator) -> None:
    for actions in rng.uniform(-1, 1, (STEPS, 10, 4)).astype(np.float32):
        envs.step(actions)


def _with_new_tasks(envs: Any, rng: np.random.Generator) -> None:
    envs.call("sample_tasks")
    _play(envs, rng)


def _envpool(names: list[str]) -> list[Any]:
    """A pool has one class, so it takes one for each."""
    import envpool

    ids = {each.lower().replace("-", ""): each for each in envpool.list_all_envs()}
    found = [ids[f"metaworld/{name}".replace("-", "")] for name in names]
    return [envpool.make_gymnasium(each, num_envs=1, num_threads=1) for each in found]


def _play_pools(pools: list[Any], rng: np.random.Generator) -> None:
    for pool in pools:
        pool.async_reset()
    for actions in rng.uniform(-1, 1, (STEPS, 10, 1, 4)).astype(np.float32):
        for pool, action in zip(pools, actions):
            pool.recv()
            pool.send(action)
    for pool in pools:
        pool.recv()


def ml10(rounds: int) -> Table:
    """One episode of each class of ML10, with new goals, as ratios to Meta-World's sync env."""
    if not importlib.util.find_spec("metaworld"):
        return {}
    from vecexec.adapters import metaworld

    suite, rng = metaworld.benchmark("ML10", seed=0), np.random.default_rng(0)

    def sample(sampler: vecexec.Sampler) -> None:
        sampler.sample(1, tasks=suite.train_tasks[rng.integers(50) :: 50])

    with contextlib.ExitStack() as stack, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        work = {}
        for kind in ("sync", "async"):
            settings = {"vector_strategy": kind, "meta_batch_size": 10, "seed": 0}
            envs = gymnasium.make_vec("Meta-World/ML10-train", **settings)
            stack.callback(envs.close)
            work[f"Meta-World {kind}"] = functools.partial(_with_new_tasks, envs, rng)
        if importlib.util.find_spec("envpool"):
            work["EnvPool"] = functools.partial(_play_pools, _envpool([*suite.train_classes]), rng)
        for workers in (0, "auto"):
            settings = {"max_path_length": STEPS, "num_envs": 10, "workers": workers}
            sampler = vecexec.Sampler(metaworld.make, vecexec.random_policy, **settings)
            work[f"vecexec, workers={workers!r}"] = functools.partial(
                sample, stack.enter_context(sampler)
            )
        timers = {name: timed(each) for name, each in work.items()}
        rates = timing.interleave(timers, max(3, rounds // 4), 0)
    unit = rates["Meta-World sync"]
    return {
        "ratio": {name: Ratio.of(each, unit) for name, each in rates.items()},
        "seconds": {name: f"{1 / np.median(each):.2f}" for name, each in rates.items()},
    }


def _costs(is_stock: bool) -> list[float]:
    """In a process of its own, for the memory and the caches."""
    import metaworld as stock
    import psutil

    from vecexec.adapters import metaworld

    def seconds(function: Any, *args: Any, **kwargs: Any) -> tuple[float, Any]:
        start = time.perf_counter()
        result = function(*args, **kwargs)
        return time.perf_counter() - start, result

    before, classes = psutil.Process().memory_info().rss, stock.ALL_V3_ENVIRONMENTS
    draw = stock.MT50 if is_stock else functools.partial(metaworld.benchmark, "MT50")
    drawing, suite = seconds(draw, seed=0)
    envs, times = [], []
    for index, name in enumerate(classes):
        if is_stock:
            changing, env = seconds(classes[name])
        else:
            other = suite.train_tasks[50 * (index - 1)]
            env = metaworld.make(other.env_name)
            env.set_task(other)
            changing, _ = seconds(env.set_task, suite.train_tasks[50 * index])
        for task in suite.train_tasks[50 * index : 50 * index + 2]:
            env.set_task(task)
            new, _ = seconds(env.reset)
        seen, _ = seconds(env.reset)
        stepping = sum(seconds(env.step, env.action_space.sample())[0] for _ in range(50)) / 50
        envs.append(env)
        times.append((stepping, seen, new, changing))
    memory = psutil.Process().memory_info().rss - before
    return [*(1000 * np.mean(times, 0)), memory / 1e6, drawing]


def metaworld_costs(rounds: int) -> Table:
    """Means over the 50 classes."""
    if not importlib.util.find_spec("metaworld"):
        return {}
    names = ["A step, ms", "A reset for a task seen before, ms", "A reset for a new task, ms"]
    names += ["Changing an env's class, ms", "50 envs, MB", "Drawing MT50's tasks, s"]
    table: Table = {}
    for column in ("stock", "vecexec"):
        command = [sys.executable, "-W", "ignore", __file__, column]
        figures = map(float, subprocess.check_output(command, text=True).split())
        table[column] = {name: f"{value:.4g}" for name, value in zip(names, figures)}
    return table


def _rule_sets(count: int) -> list[Any]:
    """A key and a square make a ball, which is to be held. Random play seldom gets there."""
    import jax.numpy as jnp
    from xminigrid.core import goals, rules
    from xminigrid.core.constants import TILES_REGISTRY, Tiles
    from xminigrid.types import RuleSet

    found = []
    for index in range(count):
        kinds = Tiles.KEY, Tiles.SQUARE, Tiles.BALL
        key, square, ball = (TILES_REGISTRY[kind, 1 + index % 6] for kind in kinds)
        made = rules.TileNearRightRule(tile_a=key, tile_b=square, prod_tile=ball).encode()
        both = jnp.stack([made, rules.EmptyRule().encode()])
        found.append(
            RuleSet(goals.AgentHoldGoal(tile=ball).encode(), both, jnp.stack([key, square]))
        )
    return found


def jax_envs(rounds: int) -> Table:
    """1,024 envs, as a share of a Python loop over `jit(vmap(step))` that stores nothing."""
    if not (importlib.util.find_spec("xminigrid") and importlib.util.find_spec("gymnax")):
        return {}
    import gymnax
    import jax
    import xminigrid

    from vecexec.adapters import gymnax as gymnax_adapter
    from vecexec.adapters import xminigrid as xland_adapter

    size, rng, table = 1024, np.random.default_rng(0), {}
    keys, rule_sets = jax.random.split(jax.random.key(0), size), _rule_sets(size)

    def xland(env_id: str) -> tuple[Any, ...]:
        env, params = xminigrid.make(env_id)
        stacked = params.replace(ruleset=jax.tree.map(lambda *a: jax.numpy.stack(a), *rule_sets))
        reset, step = jax.jit(jax.vmap(env.reset)), jax.jit(jax.vmap(env.step))

        def loop() -> None:
            timestep = reset(stacked, keys)
            for _ in range(params.max_steps):
                timestep = step(stacked, timestep, rng.integers(6, size=size))
                np.asarray(timestep.observation)

        return loop, params.max_steps, xland_adapter.batched(env, params), rule_sets

    def stock(env_id: str) -> tuple[Any, ...]:
        env, params = gymnax.make(env_id)
        reset = jax.jit(jax.vmap(env.reset, (0, None)))
        step = jax.jit(jax.vmap(env.step, (0, 0, 0, None)))

        def loop() -> None:
            _, state = reset(keys, params)
            for _ in range(params.max_steps_in_episode):
                observations, state, *_ = step(keys, state, rng.integers(4, size=size), params)
                np.asarray(observations)

        return loop, params.max_steps_in_episode, gymnax_adapter.batched(env, params), [{}] * size

    for env_id, make in (("XLand-MiniGrid-R1-9x9", xland), ("MetaMaze-misc", stock)):
        loop, steps, env, tasks = make(env_id)
        with (
            vecexec.Sampler(env, vecexec.random_policy, max_path_length=None, seed=0) as sampler,
            vecexec.Collector(env, vecexec.random_policy, num_envs=size, tasks=tasks) as collector,
        ):
            calls = {
                "A sampler, 16 tasks": functools.partial(
                    sampler.sample, 64, tasks=tasks[:16], seed=0
                ),
                "A sampler, 1,024 tasks": functools.partial(sampler.sample, 1, tasks=tasks, seed=0),
                "A collector, 1,024 tasks": functools.partial(collector.collect, steps),
            }
            shares = {name: call().rewards.size / (size * steps) for name, call in calls.items()}
            work = {name: timed(call) for name, call in {"loop": loop, **calls}.items()}
            rates = timing.interleave(work, rounds // 3, 0)
        table[env_id] = {
            **{
                k: Ratio.of(share * np.array(rates[k]), rates["loop"])
                for k, share in shares.items()
            },
            "The loop, µs per step": f"{1e6 / np.median(rates['loop']) / size / steps:.2f}",
        }
    return table


if __name__ == "__main__":
    print(*_costs(sys.argv[1] == "stock"))
