"""`set_task` hooks that make stock envs into task families, and tasks for each env."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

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
            originals[name] = copy.deepcopy(scaling.read(target, name))
    return originals


def _in_model(env: Any, name: str) -> tuple[Any, str]:
    """The MuJoCo model that a dotted name leads through, or None, and the rest of the name."""
    owner, rest = env, name
    while "." in rest:
        first, _, rest = rest.partition(".")
        owner = getattr(owner, first)
        if (model := scaling.as_model(owner)) is not None:
            return model, rest.removeprefix("ptr.")
    return None, name


def _by_owner(
    env: Any, values: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[Any, dict[str, Any]]]:
    """Split `values` into the attributes of the env and the fields of each MuJoCo model."""
    of_models: dict[Any, dict[str, Any]] = {}
    for name, value in values.items():
        model, field = _in_model(env, name)
        of_models.setdefault(model, {})[field] = value
    return of_models.pop(None, {}), of_models


def set_attributes(env: Any, task: Mapping[str, Any]) -> None:
    """Set attributes of the unwrapped env, as in `{"gravity": 5.0}`, and undo the last task.

    CartPole's `total_mass` and `polemass_length` follow from the new values, as does what MuJoCo
    derives from a field such as `model.body_mass`.
    """
    env = getattr(env, "unwrapped", env)
    originals = _originals(env, "set_attributes", env, task)
    of_env, of_models = _by_owner(env, task)
    undo_of_env, undo_of_models = _by_owner(env, copy.deepcopy(originals))
    for model, undo in undo_of_models.items():
        scaling.edit(model, of_models.get(model, {}), undo)
    for name, value in (undo_of_env | of_env).items():
        setattr(*scaling.split(env, name), value)
    if all(hasattr(env, name) for name in ("masspole", "masscart", "length", "total_mass")):
        if "total_mass" not in task:
            env.total_mass = env.masspole + env.masscart
        if "polemass_length" not in task:
            env.polemass_length = env.masspole * env.length


def scale_mujoco(env: Any, task: Mapping[str, Any]) -> None:
    """Scale the MuJoCo model of `env` from its original, for a `task` as `{"body_mass": 1.2}`.

    Factors are scalars or arrays, and dotted names such as `opt.gravity` work. `body_mass` does
    not scale `body_inertia`. A factor that MuJoCo would not follow is refused.
    """
    env = getattr(env, "unwrapped", env)
    model = scaling.as_model(getattr(getattr(env, "physics", None), "model", None))
    model = model or scaling.as_model(getattr(env, "model", None))
    if model is None:
        raise TypeError(
            f"scale_mujoco needs an MjModel in env.model or env.physics.model, got none in {env}."
        )
    originals = _originals(env, "scale_mujoco", model, task)
    left = vars(env).setdefault("_after_scale_mujoco", {})
    for name, value in left.items():
        now = scaling.read(model, name)
        if not np.array_equal(now, value) and not np.array_equal(now, originals[name]):
            raise ValueError(
                f"scale_mujoco scales {name} from its first value, but something else has set it "
                "since. Set it once in the env's factory, or compute the product in your hook."
            )
    scaled = {name: scaling.times(name, originals[name], factor) for name, factor in task.items()}
    scaling.edit(model, scaled, undo=originals)
    left.update({name: np.array(scaling.read(model, name)) for name in originals})
