"""Benchmarks of `Executor`. Each returns a table, as columns of named cells."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import subprocess
import sys
import time
from typing import Any

import numpy as np
import workloads

import vecexec
from vecexec import _os
from vecexec.cli import timing
from vecexec.cli.demo import factory_of
from vecexec.cli.timing import BARE, LIMIT, LOCKSTEP, Ratio
from vecexec.envs import BatchedPointNavigation

Table = dict[str, dict[str, Any]]
INLINE, AUTO = "vecexec workers=0", "vecexec workers=auto"
ROUND = 0.08  # seconds


def stepping(rounds: int) -> Table:
    """Ratios to the bare loop."""
    table: Table = {}
    for name, (factory, size, envpool_id) in workloads.stepping().items():
        with contextlib.ExitStack() as stack:
            workers = (0, "auto", _os.cores())
            found = timing.contenders(stack, factory, size, workers=workers, envpool_id=envpool_id)
            rates = timing.interleave(found, rounds, ROUND)
        bare = rates.pop(BARE)
        peers = [each for key, each in rates.items() if key.startswith(("Gymnasium", "SB3"))]
        table[name] = {
            "bare loop, µs per env step": f"{1e6 / np.median(bare):.1f}",
            **{key: Ratio.of(each, bare) for key, each in rates.items()},
            "auto / limit": Ratio.of(rates[AUTO], rates[LIMIT]),
            "auto / limit in lockstep": Ratio.of(rates[AUTO], rates[LOCKSTEP]),
            "auto / best Gymnasium or SB3": Ratio.of(rates[AUTO], max(peers, key=np.median)),
        }
    return table


def crowded(rounds: int) -> Table:
    """With a busy program on every core."""
    table: Table = {}
    spin = "import os\nparent = os.getppid()\nwhile os.getppid() == parent: sum(range(9999))"
    for name, (factory, size, _) in list(workloads.stepping().items())[:-1]:
        with contextlib.ExitStack() as stack:
            found = timing.contenders(stack, factory, size, peers=False)
            for _ in range(_os.cores()):
                stack.callback(
                    stack.enter_context(subprocess.Popen([sys.executable, "-c", spin])).kill
                )
            rates = timing.interleave(
                {key: found[key] for key in (INLINE, AUTO)}, rounds, 2 * ROUND
            )
        table[name] = {"auto / workers=0": Ratio.of(rates[AUTO], rates[INLINE])}
    return table


def _executor(stack: Any, env: Any, size: int, **settings: Any) -> timing.Contender:
    executor = stack.enter_context(vecexec.Executor(env, size, **settings))
    executor.reset()
    return timing.stepper(
        executor.step, timing.random_actions(executor.single_action_space, size), size
    )


def _own_speed(stack: Any, env: vecexec.Batched, size: int) -> timing.Contender:
    """The batched env by itself: Gymnasium's and EnvPool's without our adapter."""
    built: Any = env.build(size, None)
    stack.callback(getattr(built, "close", int))
    rows = np.arange(size)
    built.reset(rows, [None] * size, [None] * size)
    native = getattr(built, "env", None) or getattr(built, "pool", None)
    step = functools.partial(built.step, rows) if native is None else native.step
    return timing.stepper(step, timing.random_actions(built.single_action_space, size), size)


def batched(rounds: int) -> Table:
    """`Executor` with workers=0 over a batched env, as a ratio to that env alone."""
    work = {
        "point": (vecexec.Batched(BatchedPointNavigation), (800, 16384)),
        "Gymnasium's CartPole": (vecexec.BatchedGymnasium("CartPole-v1"), (800, 16384)),
        "HalfCheetah": (vecexec.envs.batched("vecexec/HalfCheetahVel-v1"), (16, 128)),
    }
    if importlib.util.find_spec("envpool"):
        work["EnvPool's HalfCheetah"] = (vecexec.BatchedEnvPool("HalfCheetah-v5"), (16, 128))
    table: Table = {"envs": {}, "ratio": {}, "more envs": {}, "ratio ": {}}
    for name, (env, sizes) in work.items():
        for size, count, ratio in zip(sizes, ("envs", "more envs"), ("ratio", "ratio ")):
            with contextlib.ExitStack() as stack:
                ours = _executor(stack, env, size, autoreset_mode="NextStep")
                rates = timing.interleave(
                    {"own": _own_speed(stack, env, size), "ours": ours}, rounds, ROUND
                )
            table[count][name], table[ratio][name] = size, Ratio.of(rates["ours"], rates["own"])
    return table


def sb3(rounds: int) -> Table:
    """`SB3VecEnv` with workers="auto", as a ratio to Stable-Baselines3's own."""
    if not importlib.util.find_spec("stable_baselines3"):
        return {}
    from vecexec.adapters.sb3 import SB3VecEnv

    table: Table = {}
    for name, (factory, size, _) in list(workloads.stepping().items())[:3]:
        with contextlib.ExitStack() as stack:
            found = timing.contenders(stack, factory, size, workers=())
            ours = stack.enter_context(contextlib.closing(SB3VecEnv(factory, size, workers="auto")))
            ours.reset()
            found = {key: run for key, run in found.items() if key.startswith("SB3")}
            found["ours"] = timing.stepper(
                ours.step, timing.random_actions(ours.action_space, size), size
            )
            rates = timing.interleave(found, rounds, ROUND)
        table[name] = {f"to {key}": Ratio.of(rates["ours"], rates[key]) for key in list(rates)[:-1]}
    return table


def start_up(rounds: int) -> Table:
    """With bytecode cached, as after an install."""
    code = "import gymnasium, time; t = time.time(); import vecexec; print(time.time() - t)"
    subprocess.run([sys.executable, "-m", "compileall", "-q", *vecexec.__path__], check=True)
    imports = [float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(7)]
    starts = []
    for _ in range(7):
        start = time.perf_counter()
        with vecexec.Executor("CartPole-v1", 2, workers=2) as executor:
            executor.reset()
            starts.append(time.perf_counter() - start)
    cells = {"import vecexec, after gymnasium": imports, "two workers up and reset": starts}
    return {"ms": {name: f"{1e3 * np.median(times):.0f}" for name, times in cells.items()}}


def model(rounds: int) -> Table:
    """Fit a serial part, a part per worker and a part per env to step times.

    The part per worker is the caller's time to serve one more, measured with one env in each.
    The speed-ups on more cores are predictions, which ignore memory bandwidth and uneven shares:

        step = serial + first worker + (cores - 2) × further worker + envs per core × per env
    """
    table: Table = {}
    for env_id, sizes in (("CartPole-v1", (4, 16, 64, 128)), ("HalfCheetah-v5", (2, 8, 16, 32))):
        factory = factory_of(env_id)
        with contextlib.ExitStack() as stack:
            layouts = [(size, workers) for size in sizes for workers in (0, "auto")]
            found = {str(key): _executor(stack, factory, key[0], workers=key[1]) for key in layouts}
            rates = timing.interleave(found, rounds, ROUND / 2)
            per_worker = _cost_per_worker(stack, factory)
        # The best quartile, when no other tenant slows a core.
        times = np.array([1e6 * key[0] / np.percentile(rates[str(key)], 75) for key in layouts])
        shares = [1 if workers == 0 else min(size, _os.cores()) for size, workers in layouts]
        terms = np.array([[1, n > 1, size / n] for (size, _), n in zip(layouts, shares)], float)
        serial, first, per_env = np.linalg.lstsq(
            terms / times[:, None], np.ones(len(times)), rcond=None
        )[0]
        column = {
            "serial part, µs": f"{serial:.0f}",
            "first worker, µs": f"{first:.0f}",
            "each further worker, µs": f"{per_worker:.0f}",
            "per env, µs": f"{per_env:.1f}",
            "worst misfit": f"{np.abs(terms @ [serial, first, per_env] / times - 1).max():.0%}",
        }
        for cores, each in ((16, 8), (16, 64), (64, 8), (64, 64)):
            step = serial + first + per_worker * (cores - 2) + per_env * each
            column[f"predicted speed-up, {cores} cores, {each} envs each"] = (
                f"{cores * each * per_env / step:.0f}"
            )
        table[env_id] = column
    return table


def _cost_per_worker(stack: Any, factory: Any) -> float:
    costs = []
    for count in (2, 6):
        executor = stack.enter_context(vecexec.Executor(factory, count, workers=count))
        executor.reset()
        spent = []
        for actions in timing.random_actions(executor.single_action_space, count):
            start = time.thread_time()
            executor.step_async(actions)
            sent = time.thread_time()
            time.sleep(0.004)  # so that no waiting is counted
            woken = time.thread_time()
            executor.step_wait()
            spent.append(sent - start + time.thread_time() - woken)
        costs.append(np.median(spent))
    return float(1e6 * (costs[1] - costs[0]) / 4)
