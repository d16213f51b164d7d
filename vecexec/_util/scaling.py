"""Fields by dotted names, and the one way in which we edit a MuJoCo model."""

from __future__ import annotations

import copy
import difflib
import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from vecexec._util import model_checks
from vecexec._util.trees import Array, any_in_row

_FIXED = ("opt.timestep", "actuator_ctrlrange")  # for a robot, whose steps and spaces follow
_POSE = slice(3, 10)  # the columns of `eq_data` that `mj_setConst` may compute


def split(target: Any, name: str) -> tuple[Any, str]:
    """Return the object and the attribute that a dotted name such as "opt.gravity" stands for."""
    *parents, last = name.split(".")
    owner = functools.reduce(getattr, parents, target)
    if not hasattr(owner, last):
        close = difflib.get_close_matches(last, dir(owner), 1)
        hint = f" Did you mean {close[0]!r}?" if close else ""
        raise AttributeError(f"{type(owner).__name__} has no attribute {last!r}.{hint}")
    return owner, last


def read(target: Any, name: str) -> Any:
    return getattr(*split(target, name))


def as_model(value: Any) -> Any:
    """Return `value` if it is an `MjModel`, the model in it if it is dm_control's, or None."""
    candidates = value, getattr(value, "ptr", None)
    return next((each for each in candidates if type(each).__name__ == "MjModel"), None)


def edit(
    model: Any, values: Mapping[str, Any], undo: Mapping[str, Any], scratch: Any = None
) -> None:
    """Set fields of a model, and have MuJoCo compute all that it derives from them.

    Args:
        model: The `MjModel` to change in place.
        values: The new value of each field, by its dotted name.
        undo: The original values of the fields that earlier edits have set. They come back first.
        scratch: An `MjData` that may be overwritten, which saves the time to make one.

    Raises:
        ValueError: If MuJoCo would not follow the edit. The model then has the values that it had.
    """
    import mujoco

    before = {name: copy.copy(read(model, name)) for name in (*undo, *values)}
    scratch = scratch or mujoco.MjData(model)
    kept = rows_to_keep(model, scratch)
    kept_in_edit = dict(kept)
    for name in values.keys() & {"site_pos", "site_quat"}:  # a site that the edit moves must move
        if "site_sameframe" in kept:
            is_moved = any_in_row(np.not_equal(values[name], before[name]))
            kept_in_edit["site_sameframe"] = kept_in_edit["site_sameframe"] & ~is_moved
    try:
        _assign(model, undo)
        model_checks.check(model, values)
        _assign(model, values)
        _derive(model, scratch, kept_in_edit)
        for name, value in values.items():
            check_kept(name, read(model, name), value, undo.get(name, before[name]))
    except Exception as error:
        _assign(model, before)
        _derive(model, mujoco.MjData(model), kept)
        if isinstance(error, mujoco.FatalError):
            raise ValueError(f"MuJoCo cannot follow the edit of {list(values)}: {error}") from None
        raise


def _assign(model: Any, values: Mapping[str, Any]) -> None:
    for name, value in values.items():
        if not np.array_equal(read(model, name), value):  # so a read-only field can be "restored"
            setattr(*split(model, name), value)


def _derive(model: Any, scratch: Any, kept: Mapping[str, Array]) -> None:
    """Run `mj_setConst`, but leave the `kept` rows of each field as they are."""
    import mujoco

    saved = {name: getattr(model, name)[rows] for name, rows in kept.items()}
    view = model.stat.extent, model.stat.center.copy()  # which an old MuJoCo would overwrite
    try:
        mujoco.mj_setConst(model, scratch)
    finally:
        model.stat.extent, model.stat.center = view
        for name, rows in kept.items():
            getattr(model, name)[rows] = saved[name]


def rows_to_keep(model: Any, scratch: Any) -> dict[str, Array]:
    """Return masks of the rows that `mj_setConst` would change although nothing was edited.

    Meta-World writes the pose of its hand's weld into `eq_data`, and `mj_setConst` would put the
    compiled pose back. Its basketball env writes a `site_pos` that MuJoCo ignores as long as
    `site_sameframe` stays set, and would move its goal in each reset otherwise. An edit of a mass
    must change neither. Such rows are found by a trial run, after which they are restored.
    """
    if not model.neq and not model.nsite:
        return {}
    before = {name: getattr(model, name).copy() for name in ("eq_data", "site_sameframe")}
    _derive(model, scratch, {})
    changed = {name: getattr(model, name) != old for name, old in before.items()}
    _assign(model, before)
    return {name: any_in_row(mask) for name, mask in changed.items() if mask.any()}


def check_kept(name: str, found: Any, given: Any, original: Any) -> None:
    """Raise if `mj_setConst` has replaced an element that `given` changes from `original`."""
    if np.array_equal(found, given):
        return
    if not np.all(np.isclose(found, given) | np.equal(given, original)):
        raise ValueError(f"{name!r} cannot be changed, as MuJoCo derives it from other fields.")


def edit_with(model: Any, function: Callable[[Any], None]) -> None:
    """Let `function` write into the model, and then treat what it has changed as `edit` does."""
    original = copy.copy(model)
    function(model)
    changed = {
        name: value.copy()
        for name in dir(model)
        if isinstance(value := getattr(model, name), np.ndarray)
        and value.tobytes() != getattr(original, name).tobytes()
    }
    # A pose that `function` has given to a weld stays in the model, where `rows_to_keep` finds it.
    original.eq_data[:, _POSE] = model.eq_data[:, _POSE]
    _assign(model, {name: getattr(original, name) for name in changed})
    edit(model, changed, undo={})


def times(name: str, nominal: Any, factor: Any) -> Any:
    """Return the `nominal` value of the field `name`, multiplied by a user's `factor`."""
    factor = np.asarray(factor)
    if factor.dtype.kind not in "biuf" or not np.isfinite(factor).all():
        raise ValueError(f"the factor for {name!r} must be finite numbers, got {factor!r}.")
    try:
        factors = np.broadcast_to(factor, np.shape(nominal))
    except ValueError:
        raise ValueError(
            f"the factor for {name!r} must broadcast to {np.shape(nominal)}, "
            f"got shape {factor.shape}."
        ) from None
    if name in model_checks.POSITIVE and np.any(nominal * (factors <= 0)):
        raise ValueError(f"the factor for {name!r} must be positive, got {factor}.")
    if (factor != 1).any() and not np.any(nominal * (factors != 1)):
        raise ValueError(
            f"the factor for {name!r} would change nothing, as all that it scales is 0 in the "
            "model. Give the field a value in the env's factory."
        )
    return nominal * factors


def scaled(nominal: Any, factors: Mapping[str, Any]) -> dict[str, Any]:
    """Return the fields of a robot's `nominal` model that `factors` names, each scaled."""
    try:
        fields = {name: read(nominal, name) for name in factors}
    except AttributeError as error:
        raise ValueError(f"task must name fields of the model, but {error}") from None
    return {name: times(name, value, factors[name]) for name, value in fields.items()}


def check_may_differ(nominal: Any, values: Mapping[str, Any]) -> None:
    """Refuse values that the simulations of one batch cannot each have for themselves."""
    for name, value in values.items():
        field = np.asarray(read(nominal, name))
        if field.dtype.kind != "f" or name in _FIXED:
            raise ValueError(f"task must not scale {name}, which must be the same in all tasks.")
        if np.shape(value) != field.shape:
            raise ValueError(f"{name} must have shape {field.shape}, got {np.shape(value)}.")
