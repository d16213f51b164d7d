"""Sample under random kills, hangs and Ctrl-C, and compare each call with an undisturbed one.

python benchmarks/soak.py --seconds 600 --min-faults 200
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import gc
import logging
import os
import random
import signal
import threading
import time
from typing import Any

import numpy as np
import psutil

import vecexec

TASKS = [{"mass": mass} for mass in (0.6, 1.0, 1.4)]
DISTINCT_CALLS = 5
MEMORY_SLACK = 8 * 2**20  # what the allocator may keep


def policy(obs: Any, ctx: vecexec.Context) -> vecexec.Act:
    state = obs[:, :1] + (0 if ctx.state is None else 0.9 * ctx.state)
    return vecexec.Act(np.tanh(state) + ctx.normal(1), {"t": ctx.t}, state)


def make(**settings: Any) -> vecexec.Sampler:
    return vecexec.Sampler(
        "vecexec/RandomPendulum-v0", policy, max_path_length=40, num_envs=6, seed=0, **settings
    )


def sample(sampler: vecexec.Sampler) -> bytes:
    paths = sampler.sample(trials=8, trial_length=2, tasks=TASKS)
    arrays = paths.observations, paths.actions, paths.rewards, paths.final_observations
    return b"".join(a.tobytes() for a in (*arrays, paths.agent_infos["t"], paths.seeds))


def usage(samplers: list[vecexec.Sampler]) -> dict[str, int]:
    for sampler in samplers:
        sampler.sample(1, tasks=TASKS, seed=0)  # so that all workers are up
    gc.collect()
    me = psutil.Process()
    return {
        "memory": me.memory_info().rss,
        "descriptors": me.num_fds(),
        "processes": len(me.children()),
    }


def strike(sampler: vecexec.Sampler, fault: str, rng: random.Random) -> None:
    if fault == "Ctrl-C":
        os.kill(os.getpid(), signal.SIGINT)
    elif pids := sampler.worker_pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(rng.choice(pids), signal.SIGKILL if fault == "kill" else signal.SIGSTOP)


def disturbed(sampler: vecexec.Sampler, faults: list[str], rng: random.Random) -> bytes | None:
    """One call's paths, or None if it was interrupted."""
    timers = [
        threading.Timer(rng.uniform(0.002, 0.06) + 0.2 * i, strike, (sampler, fault, rng))
        for i, fault in enumerate(faults)
    ]
    result = None
    try:
        for timer in timers:
            timer.start()
        result = sample(sampler)
        time.sleep(10 if "Ctrl-C" in faults else 0)
    except KeyboardInterrupt:
        if "Ctrl-C" not in faults:
            raise
    for timer in timers:
        timer.join()
    return result


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--min-faults", type=int, default=0)
    args = parser.parse_args()
    logging.getLogger("vecexec").setLevel(logging.ERROR)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    rng = random.Random(args.seed)
    with make() as reference:
        expected = [sample(reference) for _ in range(DISTINCT_CALLS)]
    samplers = [
        make(workers=2, timeout=0.3, restarts=1000, policy_in=where)
        for where in ("caller", "workers")
    ]
    for sampler in samplers:
        sample(sampler)
    before = usage(samplers)
    survived: collections.Counter[str] = collections.Counter()
    calls = differing = 0
    deadline = time.monotonic() + args.seconds
    while time.monotonic() < deadline or survived.total() < args.min_faults:
        sampler, call = rng.choice(samplers), rng.randrange(DISTINCT_CALLS)
        # A second fault strikes while the first is being mended.
        faults = rng.choices(["kill", "hang"], k=rng.randrange(2))
        faults.append(rng.choice(["kill", "hang", "Ctrl-C"]))
        sampler.calls = call
        result = disturbed(sampler, faults, rng)
        if result is None:
            sampler.calls = call  # Ctrl-C may have come just after the call had counted
            result = sample(sampler)
        calls += 1
        differing += result != expected[call]
        survived.update(faults)
    growth = {name: value - before[name] for name, value in usage(samplers).items()}
    for sampler in samplers:
        sampler.close()
    print(f"faults survived: {survived.total()} {dict(survived)}")
    print(f"calls whose paths differ: {differing} of {calls}")
    print(
        f"growth: memory {growth['memory'] / 2**20:+.1f} MiB, "
        f"descriptors {growth['descriptors']:+}, processes {growth['processes']:+}"
    )
    grew = growth["memory"] > MEMORY_SLACK or growth["descriptors"] > 0 or growth["processes"] > 0
    return int(bool(differing) or grew)


if __name__ == "__main__":
    raise SystemExit(main())
