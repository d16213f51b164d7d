"""Checking one env's observation and reward, and writing them into its row of the results."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from vecexec._data.layout import Layout, Unusable
from vecexec._util import checks, trees
from vecexec._util.codegen import FunctionWriter
from vecexec._util.trees import Array


def as_reward(reward: Any) -> float:
    array = trees.to_numpy(reward)
    if array.size != 1 or array.dtype.kind not in "biuf":
        raise Unusable(f"the reward must be one number, got {checks.shown(reward)}")
    return float(array.item())


def flat_view(layout: Layout, arrays: list[Array], row: int) -> memoryview | None:
    """For a flat space, the quickest way: `view[:] = observation` checks shape and dtype in C.

    It raises for whatever needs converting, which is then for an `observation_writer`.
    """
    is_flat = layout.simple and len(layout.leaves[0].row_shape) == 1
    return arrays[0][row].data if is_flat else None


def observation_writer(layout: Layout, arrays: list[Array]) -> Callable[[int, Any], None]:
    """`write(row, observation)` for any space. For the leaf "at" of two floats it comes to this:

    try: value = observation["at"]
    except (LookupError, TypeError): leaf.find(observation, "the observation")  # which explains
    if type(value) is not ndarray or value.shape != (2,) or value.dtype.kind not in "biuf":
        value = leaf.observed(value)
    array[row] = value
    """
    code = FunctionWriter("write", "row, observation")
    for leaf, array in zip(layout.leaves, arrays):
        name = code.value(leaf)
        indices = "".join(f"[{code.value(part)}]" for part in leaf.path)
        code.line(f"try: value = observation{indices}")
        code.line(f"except (LookupError, TypeError): {name}.find(observation, 'the observation')")
        if leaf.dtype.hasobject:
            unfit = "True"
        elif leaf.shape:
            ndarray, shape = code.value(np.ndarray), code.value(leaf.shape)
            unfit = f"type(value) is not {ndarray} or value.shape != {shape}"
            if leaf.dtype.kind == "f":  # which takes any numbers
                unfit += " or value.dtype.kind not in 'biuf'"
            else:
                unfit += f" or value.dtype != {code.value(leaf.dtype)}"
        else:
            exact = (leaf.dtype.type, int) if leaf.dtype == np.int64 else (leaf.dtype.type,)
            unfit = f"type(value) not in {code.value(exact)}"
        code.line(f"if {unfit}: value = {name}.observed(value)")
        code.line(f"{code.value(array)}[row] = value")
    return code.finish()
