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
    """Return one pool for each of these classes, since a pool can hold only one class."""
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
    """Measure one column. It needs a fresh process, since it counts memory and fills caches."""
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
    """The costs of stock Meta-World and of our adapter, as means over the 50 classes."""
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
    """Our speed on 1,024 envs, as a share of that of a `lax.scan` over `vmap(step)`.

    The scan is what a user of JAX would write. It draws random actions, and keeps the actions,
    observations, rewards and ends of all steps. Neither side's time includes compilation.
    """
    if not (importlib.util.find_spec("xminigrid") and importlib.util.find_spec("gymnax")):
        return {}
    import gymnax
    import jax
    import xminigrid

    from vecexec.adapters import gymnax as gymnax_adapter
    from vecexec.adapters import xminigrid as xland_adapter

    size, table = 1024, {}
    rule_sets = _rule_sets(size)

    def scanned(reset: Any, step: Any, steps: int, actions: int) -> Any:
        """Return a function that plays random actions in one compiled call, and keeps each step.

        `step(key, state, action)` gives the next state and what there is to keep, for all envs.
        """

        def body(state: Any, key: Any) -> Any:
            action_key, step_key = jax.random.split(key)
            action = jax.random.randint(action_key, (size,), 0, actions)
            state, results = step(step_key, state, action)
            return state, (action, *results)

        @jax.jit
        def rollout(key: Any) -> Any:
            reset_key, steps_key = jax.random.split(key)
            state = reset(jax.random.split(reset_key, size))
            return jax.lax.scan(body, state, jax.random.split(steps_key, steps))[1]

        return lambda: jax.block_until_ready(rollout(jax.random.key(0)))

    def xland(env_id: str) -> tuple[Any, ...]:
        env, params = xminigrid.make(env_id)
        stacked = params.replace(ruleset=jax.tree.map(lambda *a: jax.numpy.stack(a), *rule_sets))

        def step(key: Any, timestep: Any, action: Any) -> Any:
            after = jax.vmap(env.step)(stacked, timestep, action)
            return after, (after.observation, after.reward, after.step_type, after.discount)

        reset = functools.partial(jax.vmap(env.reset), stacked)
        scan = scanned(reset, step, params.max_steps, env.num_actions(params))
        return scan, params.max_steps, xland_adapter.batched(env, params), rule_sets

    def stock(env_id: str) -> tuple[Any, ...]:
        env, params = gymnax.make(env_id)

        def reset(keys: Any) -> Any:
            return jax.vmap(env.reset, (0, None))(keys, params)[1]

        def step(key: Any, state: Any, action: Any) -> Any:
            observation, state, reward, terminated, truncated, _ = jax.vmap(
                env.step, (0, 0, 0, None)
            )(jax.random.split(key, size), state, action, params)
            return state, (observation, reward, terminated, truncated)

        scan = scanned(reset, step, params.max_steps_in_episode, env.num_actions)
        return scan, params.max_steps_in_episode, gymnax_adapter.batched(env, params), [{}] * size

    for env_id, make in (("XLand-MiniGrid-R1-9x9", xland), ("MetaMaze-misc", stock)):
        scan, steps, env, tasks = make(env_id)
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
            work = {name: timed(call) for name, call in {"scan": scan, **calls}.items()}
            rates = timing.interleave(work, rounds // 3, 0)
        table[env_id] = {
            **{
                k: Ratio.of(share * np.array(rates[k]), rates["scan"])
                for k, share in shares.items()
            },
            "The scan, µs per step": f"{1e6 / np.median(rates['scan']) / size / steps:.2f}",
        }
    return table


if __name__ == "__main__":
    print(*_costs(sys.argv[1] == "stock"))
