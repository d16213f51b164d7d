"""The figures that `Paths` and `Rollout` both give a logger."""

from __future__ import annotations

import numpy as np

from vecexec._util.trees import Array


def is_success(flags: Array) -> Array:
    """Where an env's `info["success"]` is true. NaN stands for "not known", as None does."""
    if flags.dtype.kind in "fO":
        flags = np.where(flags == flags, flags, 0)
    return flags.astype(bool)


def of_episodes(
    returns: Array, lengths: Array, terminated: Array, successes: Array
) -> dict[str, float]:
    """Arrays have a row for each episode, but `successes` has none if the env reports none.

    `terminated` is a mask of any shape, with one true entry for each episode that terminated.
    """
    if not len(returns):
        return {}
    figures = {
        "return_mean": returns.mean(),
        "return_std": returns.std(),
        "return_min": returns.min(),
        "return_max": returns.max(),
        "length_mean": lengths.mean(),
        "termination_rate": np.count_nonzero(terminated) / len(returns),
    }
    if len(successes):
        figures["success_rate"] = successes.mean()
    return {name: float(value) for name, value in figures.items()}
