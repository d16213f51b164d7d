"""What `Paths` and `Rollout` share: figures for a logger, and tensors for torch."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from vecexec._util import trees
from vecexec._util.trees import Array


def of_episodes(
    returns: Array, lengths: Array, terminated: Array, successes: Array | None
) -> dict[str, float]:
    """Return statistics of arrays with a row per episode. `successes` is None if unreported."""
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
    if successes is not None:
        figures["success_rate"] = successes.mean()
    return {name: float(value) for name, value in figures.items()}


def to_torch(tree: Any, device: Any, dtype: Any) -> Any:
    import torch

    def convert(array: Any) -> Any:
        if isinstance(array, torch.Tensor):
            return array.to(device)
        if not hasattr(array, "__array__"):  # part of an object in a policy's state
            return array
        array = trees.to_numpy(array) if isinstance(array, np.ndarray) else np.array(array)
        if array.dtype.kind not in "biufc":
            return array
        floats = (dtype or torch.get_default_dtype()) if array.dtype.kind == "f" else None
        return torch.as_tensor(array, dtype=floats, device=device)

    return trees.apply(convert, tree)


class Later(NamedTuple):
    make: Callable[[], Any]


class LazyDict(dict[str, Any]):
    """A dict in which a `Later` value is computed when it is first read."""

    def __getitem__(self, key: str) -> Any:
        value = super().__getitem__(key)
        if type(value) is Later:
            value = self[key] = value.make()
        return value

    def __iter__(self) -> Iterator[str]:
        """Override this, so that `dict(self)` and `**self` go through `__getitem__` too."""
        return super().__iter__()

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)

    def copy(self) -> dict[str, Any]:
        return dict(self)

    get, items, values = Mapping.get, Mapping.items, Mapping.values  # type: ignore[assignment]

    def pop(self, key: str, *default: Any) -> Any:
        self.get(key)
        return super().pop(key, *default)
