"""What `Paths` and `Rollout` share: figures for a logger, and tensors for torch."""

from __future__ import annotations

from typing import Any

import numpy as np

from vecexec._util import trees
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


def to_torch(padded: dict[str, Any], device: Any, dtype: Any) -> dict[str, Any]:
    import torch

    def convert(array: Array) -> Any:
        if isinstance(array, torch.Tensor):
            return array.to(device)
        if array.dtype.hasobject:
            return array
        floats = (dtype or torch.get_default_dtype()) if array.dtype.kind == "f" else None
        return torch.as_tensor(array, dtype=floats, device=device)

    return {name: trees.apply(convert, value) for name, value in padded.items()}
