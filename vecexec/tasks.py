"""Hooks that give tasks to envs which have no `set_task`, and a way to give each env its tasks.

Pass a hook to a sampler, collector or executor as `set_task=vecexec.tasks.set_attributes`. vecexec
then calls `hook(env, task)` whenever an env gets a new task.
"""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from vecexec._sampling.tasks import PerEnv
from vecexec._util import checks, scaling

__all__ = ["per_env", "scale_mujoco", "set_attributes"]


def per_env(entries: Sequence[Any]) -> PerEnv:
    """Give each env its own tasks, for the `tasks` argument of a collector or an executor.

    With `tasks=per_env([easy, hard])`, the envs 0, 2, 4, ... draw from the list `easy`, and the
    envs 1, 3, 5, ... draw from `hard`. The task ids in the results count through `easy` first, and
    then through `hard`. You may edit those lists later. The outer list is copied.

    Args:
        entries: Env `i` draws from `entries[i % len(entries)]`. An entry is a sequence of tasks, or
            a function that takes a NumPy generator and returns one task.

    Returns:
        An object to pass as `tasks`.
    """
    given = checks.sequence("entries", entries)
    for index, entry in enumerate(given):
        if not callable(entry):
            checks.sequence(f"entries[{index}]", entry)
    return PerEnv(given)


def _originals(env: Any, hook: str, target: Any, task: Mapping[str, Any]) -> dict[str, Any]:
    """Return the original value of everything that this task or an earlier one has named.

    The values are stored on `env`, separately for each `hook`. The names are those of `target`.
    """
    if not isinstance(task, Mapping):
        raise TypeError(f"a task for {hook} must be a dict, got {checks.shown(task)}.")
    originals: dict[str, Any] = getattr(env, f"_before_{hook}", {})
    setattr(env, f"_before_{hook}", originals)
    for name in task:
        if name not in originals:
            originals[name] = copy.deepcopy(scaling.read(target, name))
    return originals


def _in_model(env: Any, name: str) -> tuple[Any, str]:
    """Split a name such as "model.body_mass" into the MuJoCo model and its field.

    If the name leads through no model, return None and the whole name.
    """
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
    """Set attributes of the unwrapped env, and undo what the previous task has set.

    For example, the task `{"gravity": 5.0}` sets `env.unwrapped.gravity`. If the next task does not
    name `gravity`, the attribute gets its original value back. CartPole's `total_mass` and
    `polemass_length` are computed anew, unless the task names them.

    A dotted name reaches into an attribute, as in `"model.opt.gravity"`. A field of a MuJoCo model
    acts as if the model had been compiled with the new value, or is refused. `scale_mujoco` says
    more about that.

    Args:
        env: The env to change. It may be wrapped.
        task: A dict from the names of attributes to their new values.

    Raises:
        AttributeError: If the env has no attribute of such a name.
        ValueError: If MuJoCo would not follow an edit of its model. The model stays as it was.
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
    """Multiply fields of the env's MuJoCo model by a task's factors.

    For example, the task `{"body_mass": 1.2, "opt.gravity": [1, 1, 0.5]}` makes all bodies 20%
    heavier and halves gravity. Each task starts from the original values, which are those that a
    field had when a task first named it. So factors do not pile up from task to task.

    The result acts as if the model had been compiled with the new values. Other fields that you
    could write in the MJCF file keep their values: `body_mass` does not scale `body_inertia`, and
    `geom_size` scales neither. What MuJoCo would not follow is refused, such as the size of a mesh,
    or the `body_pos` of a body with a free joint. A weld whose pose the env has set itself, as
    Meta-World does, keeps that pose.

    Args:
        env: An env with a model in `env.model` or, as in dm_control, in `env.physics.model`. It may
            be wrapped.
        task: A dict from fields of `mujoco.MjModel` to factors. A factor is a number, or an array
            that broadcasts to the shape of its field.

    Raises:
        ValueError: If a factor would have no effect or MuJoCo would not follow it, or if other code
            has set a field since this hook last scaled it. The model stays as it was.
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
