"""`set_task` hooks that make stock envs into task families, and tasks for each env."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import Any

from vecexec._sampling.tasks import PerEnv
from vecexec._util import checks, scaling

__all__ = ["per_env", "scale_mujoco", "set_attributes"]


def per_env(entries: Sequence[Any]) -> PerEnv:
    """For the `tasks` of a collector or executor: env `i` draws from `entries[i % len(entries)]`.

    Each entry is a sequence of tasks, or a function of a NumPy generator. The ids of the listed
    tasks index the sequences, one after the other. You may edit those, but `entries` is copied.
    """
    given = checks.sequence("entries", entries)
    for index, entry in enumerate(given):
        if not callable(entry):
            checks.sequence(f"entries[{index}]", entry)
    return PerEnv(given)


def _originals(env: Any, hook: str, target: Any, task: Mapping[str, Any]) -> dict[str, Any]:
    """The first values of everything that this or an earlier task has named."""
    if not isinstance(task, Mapping):
        raise TypeError(f"a task for {hook} must be a dict, got {checks.shown(task)}.")
    originals: dict[str, Any] = getattr(env, f"_before_{hook}", {})
    setattr(env, f"_before_{hook}", originals)
    for name in task:
        if name not in originals:
            originals[name] = copy.deepcopy(getattr(*scaling.split(target, name)))
    return originals


def set_attributes(env: Any, task: Mapping[str, Any]) -> None:
    """Set attributes of the unwrapped env, as in `{"gravity": 5.0}`, and undo the last task.

    CartPole's `total_mass` and `polemass_length` follow from the new values.
    """
    env = getattr(env, "unwrapped", env)
    originals = _originals(env, "set_attributes", env, task)
    scaling.assign(env, {**copy.deepcopy(originals), **task})
    if all(hasattr(env, name) for name in ("masspole", "masscart", "length", "total_mass")):
        if "total_mass" not in task:
            env.total_mass = env.masspole + env.masscart
        if "polemass_length" not in task:
            env.polemass_length = env.masspole * env.length


def scale_mujoco(env: Any, task: Mapping[str, Any]) -> None:
    """Scale the MuJoCo model of `env` from its original, for a `task` as `{"body_mass": 1.2}`.

    Factors are scalars or arrays, and dotted names such as `opt.gravity` work. `body_mass` does
    not scale `body_inertia`. Older releases of MuJoCo cannot follow a change of geometry, such as
    `geom_size`, which is then refused.
    """
    import mujoco

    env = getattr(env, "unwrapped", env)
    model = env.model
    originals = _originals(env, "scale_mujoco", model, task)
    scaled = {
        name: scaling.times(name, original, task.get(name, 1))
        for name, original in originals.items()
    }
    scaling.assign(model, scaled)
    mujoco.mj_setConst(model, mujoco.MjData(model))  # on the live data it would overwrite qpos
