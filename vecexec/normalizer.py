"""`Normalizer` and `RewardScaler`, whose running statistics change only when you update them."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from gymnasium.wrappers.utils import RunningMeanStd

from vecexec._util import checks, trees
from vecexec._util.pickling import public
from vecexec._util.trees import Array
from vecexec.paths import Paths
from vecexec.rollout import Rollout

_VERSION = 1
_EPSILON = 1e-8
_BLOCK = 1 << 16  # `_moments` converts about this many numbers to float64 at a time.


def _is_text(value: Any) -> bool:
    """Return whether `value` is a string, or a batch of strings in a tuple, list or array."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "OU":
        value = tuple(value.flat)
    is_batch = isinstance(value, tuple | list) and len(value) > 0
    return all(isinstance(each, str) for each in (value if is_batch else [value]))


def _map(function: Callable[[str, Array], Any], tree: Any, place: str = "batch") -> Any:
    """Return `tree` with each array replaced by `function(place, array)`. Text stays as it is.

    A place names an array in error messages and in checkpoints, as in `batch['at'][0]`.
    """
    if _is_text(tree):
        return tree
    if isinstance(tree, Mapping):
        return {key: _map(function, value, f"{place}[{key!r}]") for key, value in tree.items()}
    if isinstance(tree, tuple):
        return tuple(_map(function, value, f"{place}[{i}]") for i, value in enumerate(tree))
    array = trees.to_numpy(tree)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{place} must be an array of numbers, got {checks.shown(tree)}.")
    return function(place, array)


def _saved(statistics: RunningMeanStd) -> dict[str, Any]:
    mean, var = np.asarray(statistics.mean).tolist(), np.asarray(statistics.var).tolist()
    return {"mean": mean, "var": var, "count": float(statistics.count)}


def _loaded(saved: Any) -> RunningMeanStd:
    statistics = RunningMeanStd()
    try:
        statistics.mean = np.array(saved["mean"], np.float64)
        statistics.var = np.array(saved["var"], np.float64).reshape(statistics.mean.shape)
        statistics.count = float(saved["count"])
    except (LookupError, TypeError, ValueError):
        raise ValueError(f"state must come from state_dict(), got {checks.shown(saved)}.") from None
    numbers = statistics.mean, statistics.var, statistics.count
    if not all(np.isfinite(each).all() for each in numbers) or any(
        np.any(each < 0) for each in numbers[1:]
    ):
        raise ValueError(
            "state must have a finite mean, and a finite var and count of at least 0, got "
            f"{checks.shown(saved)}."
        )
    return statistics


def _moments(rows: Array) -> tuple[Any, Any, int]:
    """Return the mean, variance and number of `rows`, without a float64 copy of them all."""
    count = max(1, _BLOCK // max(1, rows[0].size))
    blocks = [rows[start : start + count] for start in range(0, len(rows), count)]
    mean = sum(block.sum(0, np.float64) for block in blocks) / len(rows)
    squares = sum(np.square(np.subtract(block, mean, dtype=np.float64)).sum(0) for block in blocks)
    return mean, squares / len(rows), len(rows)


def _check_finite(name: str, values: Array) -> None:
    if not np.isfinite(values).all():
        raise ValueError(f"{name} must be finite, got NaN or infinity. Nothing was updated.")


def _check_plain_rows(leaves: dict[str, Array]) -> None:
    """Raise unless the batch has the shape `(rows, features)`. Other leaves may be `(rows,)`.

    Any other shape is ambiguous. A vector may be one observation or many, and an array with three
    axes may hold images or the steps of several envs.
    """
    shapes = {place: leaf.shape for place, leaf in leaves.items()}
    if max(map(len, shapes.values())) != 2:
        raise ValueError(
            "The first update cannot tell what one observation is. batch must be a Rollout, Paths "
            f"or of the shape (rows, features), got {shapes}. Pass batch_dims=0 for a single "
            "observation, 1 for (rows, ...), or 2 for (steps, envs, ...)."
        )


def _check_leading_axes(leaves: dict[str, Array], batch_dims: int) -> None:
    """Raise unless all leaves have the same first `batch_dims` axes."""
    shapes = {place: leaf.shape for place, leaf in leaves.items()}
    leading = {shape[:batch_dims] for shape in shapes.values()}
    if len(leading) > 1 or len(leading.pop()) < batch_dims:
        raise ValueError(
            f"The arrays of batch must agree in their first batch_dims={batch_dims} axes, got "
            f"{shapes}. For a single observation, pass batch_dims=0."
        )


@public
class Normalizer:
    """Shifts and scales observations to a mean of 0 and a variance of 1.

    Your policy calls it, and your trainer updates it between two calls of a sampler or collector.
    Since it learns nothing while envs step, the data does not depend on the workers. It takes
    arrays, and dicts and tuples of arrays. It leaves text as it is, and before the first update it
    changes no values.

    Example:
        >>> normalizer = vecexec.Normalizer()
        >>> normalizer.update([[0.0, 10.0], [2.0, 30.0]])
        >>> normalizer([2.0, 10.0]).round(3).tolist()
        [1.0, -1.0]

    Args:
        clip: Normalized values are clipped to plus and minus this number.
    """

    def __init__(self, clip: float = 10.0) -> None:
        self.clip = checks.number("clip", clip, _EPSILON)
        self._statistics: dict[str, RunningMeanStd] = {}

    def update(self, batch: Any, *, batch_dims: int | None = None) -> None:
        """Add observations to the statistics.

        The first update fixes the shape of one observation. Later ones may have any leading axes.

        Args:
            batch: A `Rollout`, `Paths`, or observations.
            batch_dims: How many leading axes of the arrays count observations: 0 for a single
                observation, 1 for (rows, ...) and 2 for (steps, envs, ...). The first update needs
                it, unless `batch` is a `Rollout`, `Paths` or of the shape (rows, features).
        """
        batch_dims = checks.optional_integer("batch_dims", batch_dims, 0)
        if isinstance(batch, Rollout | Paths):
            batch, batch_dims = batch.observations, batch.rewards.ndim
        leaves = self._leaves(batch)
        if batch_dims is None and not self._statistics:
            _check_plain_rows(leaves)
            batch_dims = 1
        if batch_dims is not None:
            _check_leading_axes(leaves, batch_dims)
        rows = {}
        for place, leaf in leaves.items():
            shape = self._shape(place, leaf) if self._statistics else leaf.shape[batch_dims:]
            if batch_dims is not None and leaf.shape[batch_dims:] != shape:
                raise ValueError(
                    f"{place} must have observations of shape {shape}, as the first update had, "
                    f"got {leaf.shape[batch_dims:]} with batch_dims={batch_dims}."
                )
            rows[place] = leaf.reshape(math.prod(leaf.shape[: leaf.ndim - len(shape)]), *shape)
            if leaf.dtype.kind == "f":
                _check_finite(place, leaf)
        for place, values in rows.items():
            if len(values):
                new = RunningMeanStd(0, values.shape[1:])  # The default prior would be a bias.
                self._statistics.setdefault(place, new).update_from_moments(*_moments(values))

    def __call__(self, batch: Any) -> Any:
        """Return normalized observations, and leave the statistics as they are.

        Args:
            batch: One observation, or a batch with any leading axes. Floats keep their dtype, and
                integers and booleans become float32.
        """
        self._leaves(batch)
        return _map(self._normalized, batch)

    def _normalized(self, place: str, leaf: Array) -> Array:
        values = leaf
        if place in self._statistics:
            self._shape(place, leaf)
            statistics = self._statistics[place]
            values = (leaf - statistics.mean) / np.sqrt(statistics.var + _EPSILON)
            values = np.clip(values, -self.clip, self.clip)
        return values.astype(leaf.dtype if leaf.dtype.kind == "f" else np.float32)

    def _leaves(self, batch: Any) -> dict[str, Array]:
        leaves: dict[str, Array] = {}
        _map(leaves.__setitem__, batch)
        if not leaves or (self._statistics and leaves.keys() != self._statistics.keys()):
            expected = list(self._statistics) or "numbers"
            raise ValueError(f"batch must have {expected}, got {list(leaves)}.")
        return leaves

    def _shape(self, place: str, leaf: Array) -> tuple[int, ...]:
        shape: tuple[int, ...] = self._statistics[place].mean.shape
        if leaf.ndim < len(shape) or leaf.shape[leaf.ndim - len(shape) :] != shape:
            raise ValueError(
                f"{place} must have rows of shape {shape}, as the first update had, got an array "
                f"of shape {leaf.shape}."
            )
        return shape

    def state_dict(self) -> dict[str, Any]:
        """Return the statistics and `clip` as a dict of plain JSON data."""
        statistics = {place: _saved(each) for place, each in self._statistics.items()}
        header = {"format": "vecexec.normalizer", "version": _VERSION}
        return {**header, "clip": self.clip, "statistics": statistics}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore the statistics and `clip` from `state`, which is a result of `state_dict`."""
        checks.checkpoint(state, "vecexec.normalizer", _VERSION)
        if not isinstance(state.get("statistics"), Mapping):
            raise ValueError(f"state must come from state_dict(), got {checks.shown(state)}.")
        clip = checks.number("state['clip']", state.get("clip"), _EPSILON)
        self._statistics = {place: _loaded(each) for place, each in state["statistics"].items()}
        self.clip = clip


@public
class RewardScaler:
    """Divides rewards by the standard deviation of their discounted running sum, as in PPO.

    The sum runs through a whole trial, and from one rollout into the next. The statistics change
    only in `update`, and before the first update the scaler leaves rewards as they are.

    Example:
        >>> scaler = vecexec.RewardScaler(discount=0.99)
        >>> with vecexec.Collector("CartPole-v1", vecexec.random_policy, num_envs=4) as collector:
        ...     rollout = collector.collect(32)
        >>> scaler.update(rollout)
        >>> rollout.rewards = scaler(rollout.rewards)

    Args:
        discount: The discount factor of the running sum, between 0 and 1.
        clip: Scaled rewards are clipped to plus and minus this number.
    """

    def __init__(self, discount: float = 0.99, clip: float = 10.0) -> None:
        self.discount = checks.number("discount", discount, 0, 1)
        self.clip = checks.number("clip", clip, _EPSILON)
        self._statistics = RunningMeanStd(0)
        self._sums = np.zeros(0)  # Each env's running sum at the end of the last rollout.

    def update(self, data: Rollout | Paths) -> None:
        """Add unscaled rewards to the statistics.

        Args:
            data: A `Rollout` or `Paths`. Pass a collector's rollouts in order, because each
                continues the running sums of the one before.
        """
        if not isinstance(data, Rollout | Paths):
            raise TypeError(f"data must be a Rollout or Paths, got {checks.shown(data)}.")
        _check_finite("the rewards", data.rewards)
        if isinstance(data, Rollout):
            sums = np.empty(data.rewards.shape)
            running = self._sums if len(self._sums) == len(sums[0]) else 0.0
            for t, (rewards, starts) in enumerate(zip(data.rewards, data.trial_starts)):
                running = sums[t] = np.where(starts, 0.0, self.discount * running) + rewards
            self._sums = sums[-1].copy()
        else:
            lengths, sums = data.join_trials().lengths, data.rewards.astype(np.float64)
            firsts = lengths.cumsum() - lengths
            for t in range(1, lengths.max(initial=0)):
                steps = firsts[lengths > t] + t
                sums[steps] += self.discount * sums[steps - 1]
        if sums.size:
            self._statistics.update(sums.ravel())

    def __call__(self, rewards: Any) -> Array:
        """Return the scaled and clipped `rewards`, which may have any shape."""
        scaled = trees.to_numpy(rewards) / np.sqrt(self._statistics.var + _EPSILON)
        # Before the first update, rewards are not scaled, so they must not be clipped either.
        bound = self.clip if self._statistics.count >= 1 else np.inf
        clipped: Array = np.clip(scaled, -bound, bound)
        return clipped

    def state_dict(self) -> dict[str, Any]:
        """Return the statistics, running sums and settings as a dict of plain JSON data."""
        header = {"format": "vecexec.reward_scaler", "version": _VERSION}
        settings = {"discount": self.discount, "clip": self.clip}
        return {**header, **settings, **_saved(self._statistics), "sums": self._sums.tolist()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore the statistics, running sums and settings from a result of `state_dict`."""
        checks.checkpoint(state, "vecexec.reward_scaler", _VERSION)
        discount = checks.number("state['discount']", state.get("discount"), 0, 1)
        clip = checks.number("state['clip']", state.get("clip"), _EPSILON)
        given = state.get("sums", ())
        sums = checks.numbers("state['sums']", given, operator.length_hint(given), "env")
        _check_finite("state['sums']", sums)
        self._statistics = _loaded(state)
        self.discount, self.clip, self._sums = discount, clip, sums
