"""`set_task` hooks that make stock envs into task families."""

from __future__ import annotations

import copy
import difflib
import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from vecexec._base import checks

__all__ = ["scale_mujoco", "set_attributes"]


def _split(target: Any, name: str) -> tuple[Any, str]:
    """The object and attribute that a dotted name stands for."""
    *parents, last = name.split(".")
    owner = functools.reduce(getattr, parents, target)
    if not hasattr(owner, last):
        close = difflib.get_close_matches(last, dir(owner), 1)
        hint = f" Did you mean {close[0]!r}?" if close else ""
        raise AttributeError(f"{type(owner).__name__} has no attribute {last!r}.{hint}")
    return owner, last


def _originals(env: Any, hook: str, target: Any, task: Mapping[str, Any]) -> dict[str, Any]:
    """The first values of everything that this or an earlier task has named."""
    if not isinstance(task, Mapping):
        raise TypeError(f"a task for {hook} must be a dict, got {checks.shown(task)}.")
    originals: dict[str, Any] = getattr(env, f"_before_{hook}", {})
    setattr(env, f"_before_{hook}", originals)
    for name in task:
        if name not in originals:
            originals[name] = copy.deepcopy(getattr(*_split(target, name)))
    return originals


def set_attributes(env: Any, task: Mapping[str, Any]) -> None:
    """Set attributes of the unwrapped env, as in `{"gravity": 5.0}`, and undo the last task.

    CartPole's `total_mass` and `polemass_length` follow from the new values.
    """
    env = getattr(env, "unwrapped", env)
    originals = _originals(env, "set_attributes", env, task)
    for name, value in {**copy.deepcopy(originals), **task}.items():
        setattr(*_split(env, name), value)
    if all(hasattr(env, name) for name in ("masspole", "masscart", "length", "total_mass")):
        if "total_mass" not in task:
            env.total_mass = env.masspole + env.masscart
        if "polemass_length" not in task:
            env.polemass_length = env.masspole * env.length


def scale_mujoco(env: Any, task: Mapping[str, Any]) -> None:
    """Scale arrays of the MuJoCo model from their original values, as in `{"body_mass": 1.2}`.

    Factors are scalars or arrays, and dotted names such as `opt.gravity` work. `body_mass` does
    not scale `body_inertia`.
    """
    import mujoco

    env = getattr(env, "unwrapped", env)
    model = env.model
    originals = _originals(env, "scale_mujoco", model, task)
    scaled = {}
    for name, original in originals.items():
        factor = np.asarray(task.get(name, 1))
        try:
            scaled[name] = original * np.broadcast_to(factor, np.shape(original))
        except ValueError:
            raise ValueError(
                f"the factor for {name!r} must broadcast to {np.shape(original)}, "
                f"got shape {factor.shape}."
            ) from None
    for name, value in scaled.items():
        setattr(*_split(model, name), value)
    mujoco.mj_setConst(model, mujoco.MjData(model))  # on the live data it would overwrite qpos
