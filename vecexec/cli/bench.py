"""`vecexec bench`: time a user's env, and recommend `workers` and `num_envs`."""

from __future__ import annotations

import contextlib
import functools
from typing import Any

import numpy as np

from vecexec import _os
from vecexec._engine.factory import EnvFactory
from vecexec._engine.settings import Settings
from vecexec._engine.stand_in import StandIn, envs_for
from vecexec._util import checks
from vecexec.cli import timing
from vecexec.cli.demo import factory_of


def _back_end(env: Any, size: int) -> tuple[bool, str]:
    """Return whether a twin would step `size` envs in one process, and a phrase for what would.

    A twin is a batched implementation that gives the same results as the single envs.
    """
    envs = envs_for(EnvFactory(env, size, Settings()), range(size))
    if isinstance(envs, StandIn):  # it may still fall back to single envs when it is built
        with contextlib.closing(envs):
            envs.build(0)
    return envs.back_end == StandIn.back_end, envs.back_end


def run(env: Any, num_envs: list[int], rounds: int, peers: bool) -> None:
    """Time the env for each of `num_envs`, and print a table and the recommended settings."""
    sizes = sorted({checks.integer("--num-envs", size) for size in num_envs})
    rounds = checks.integer("--rounds", rounds)
    factory = functools.partial(timing.prepared, factory_of(env))
    workers = (0, "auto", _os.cores())
    columns: dict[str, dict[str, Any]] = {}
    speeds: dict[tuple[int, Any], float] = {}
    print(f"Timing {len(sizes)} batch sizes on {timing.environment()}", flush=True)
    for size in sizes:
        has_twin, back_end = _back_end(env, size)
        print(f"{size} envs in one process run as {back_end}.", flush=True)
        with contextlib.ExitStack() as stack:
            ids = {"envpool_id": env if isinstance(env, str) else None}
            ids["twin_id"] = env if has_twin else None
            found = timing.contenders(stack, factory, size, workers=workers, peers=peers, **ids)
            rates = timing.interleave(found, rounds, 0.1)
        bare = rates.pop(timing.BARE)
        column: dict[str, Any] = {"bare loop, steps per second": f"{np.median(bare):,.0f}"}
        column |= {name: timing.Ratio.of(each, bare) for name, each in rates.items()}
        columns[f"{size} envs"] = column
        for each in workers:
            speeds[size, each] = column[f"vecexec workers={each}"].median
    print("\nRatios to the bare loop: median ± half the interquartile range\n")
    print(timing.markdown(columns))
    # Recommend the fewest envs and processes that come within 5% of the best speed.
    size, choice = next(
        key for key, speed in speeds.items() if speed >= 0.95 * max(speeds.values())
    )
    print(f"\nRecommended: workers={choice!r}, num_envs={size} ({speeds[size, choice]:.2f}x bare)")
