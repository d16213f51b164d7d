"""A policy that draws random actions from the action space."""

from __future__ import annotations

import copy
from typing import Any

import numpy as np
from gymnasium import spaces

from vecexec._sampling.context import Context
from vecexec._util.pickling import public


@public
def random_policy(obs: Any, ctx: Context) -> Any:
    """Return a random action for each row, distributed as `action_space.sample()` is.

    Pass this function itself as the policy of a sampler or collector. The env must declare its
    action space.

    Args:
        obs: The observations, which are ignored.
        ctx: The `Context`. The actions are drawn from its noise, so each episode has its own
            stream.
    """
    if ctx.action_space is None:
        raise TypeError("random_policy needs an env that declares its action_space.")
    return _draw(ctx.action_space, ctx)


def _draw(space: Any, ctx: Context) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _draw(each, ctx) for key, each in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_draw(each, ctx) for each in space)
    if isinstance(space, spaces.Box):
        return _box(space, ctx)
    if isinstance(space, spaces.MultiBinary):
        return (ctx.uniform(*space.shape) < 0.5).astype(space.dtype)
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        sizes = space.n if isinstance(space, spaces.Discrete) else space.nvec
        return (ctx.uniform(*np.shape(sizes)) * sizes).astype(space.dtype) + space.start
    space, samples = copy.deepcopy(space), []
    for seed in (ctx.uniform() * 2**31).astype(int).tolist():
        space.seed(seed)
        samples.append(space.sample())
    return tuple(samples)


def _box(space: spaces.Box, ctx: Context) -> Any:
    """Draw from a `Box` as Gymnasium does.

    An entry is uniform between two bounds, exponential from a single bound, and normal without any.
    """
    below, above = space.bounded_below, space.bounded_above
    whole = np.dtype(space.dtype).kind != "f"
    low = np.where(below, space.low, 0).astype(np.float64)
    high = np.where(above, space.high, 0).astype(np.float64) + whole
    noise = ctx.uniform(*space.shape)
    values = low + noise * (high - low)
    if not (below.all() and above.all()):
        tail = -np.log1p(-noise)
        choices = [values, low + tail, high - tail]
        values = np.select([below & above, below, above], choices, ctx.normal(*space.shape))
    return (np.floor(values) if whole else values).astype(space.dtype)
