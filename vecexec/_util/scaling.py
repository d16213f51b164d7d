"""Fields by dotted names, and the one way in which we edit a MuJoCo model."""

from __future__ import annotations

import difflib
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

# Collisions are found through bounding volumes, which follow from these.
_GEOMETRY = ("geom_size", "geom_pos", "geom_quat", "body_ipos", "body_iquat")
_FIXED = ("opt.timestep", "actuator_ctrlrange")  # for a robot, whose steps and spaces follow
_POSITIVE = ("body_mass", "body_inertia")
_BALL = '<mujoco><worldbody><body><freejoint/><geom size="1"/></body></worldbody></mujoco>'


def split(target: Any, name: str) -> tuple[Any, str]:
    """The object and attribute that a dotted name stands for."""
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
    """The `MjModel` that `value` is, or that dm_control has wrapped in it. Otherwise None."""
    candidates = value, getattr(value, "ptr", None)
    return next((each for each in candidates if type(each).__name__ == "MjModel"), None)


def edit(
    model: Any, values: Mapping[str, Any], asked: Iterable[str] = (), scratch: Any = None
) -> None:
    """Set fields of a model, and compute all that MuJoCo derives from them, or refuse.

    `asked` are the names that the user has given. `scratch` is an `MjData` to overwrite.
    """
    import mujoco

    for name, value in values.items():
        _check_geometry(model, name, value)
    for name, value in values.items():
        setattr(*split(model, name), value)
    mujoco.mj_setConst(model, scratch or mujoco.MjData(model))
    for name in asked:
        check_kept(name, read(model, name), values[name])


def check_kept(name: str, found: Any, given: Any) -> None:
    if not np.array_equal(found, given) and not np.allclose(found, given):
        raise ValueError(f"{name!r} cannot be changed, as MuJoCo derives it from other fields.")


def derive_after(model: Any, function: Callable[[Any], None]) -> None:
    """Have `function` edit the model as it likes, and then do as `edit` does."""
    before = {name: read(model, name).copy() for name in _GEOMETRY}
    function(model)
    after = {name: read(model, name).copy() for name in _GEOMETRY}
    for name, value in before.items():
        setattr(model, name, value)
    edit(model, after)


def _check_geometry(model: Any, name: str, value: Any) -> None:
    import mujoco

    if name not in _GEOMETRY or not (changed := (read(model, name) != value).any(1)).any():
        return
    if not _follows_geometry():
        raise ValueError(
            f"{name!r} cannot be changed on MuJoCo {mujoco.__version__}, which would miss contacts "
            "of the changed shapes. MuJoCo 4.2 can. Or compile a model for each task in a hook."
        )
    if name == "geom_size" and len(meshes := (changed & (model.geom_dataid >= 0)).nonzero()[0]):
        raise ValueError(
            f"geom_size must stay as it is for the geoms {meshes.tolist()}, whose size MuJoCo "
            "takes from their meshes or height fields."
        )


@functools.cache
def _follows_geometry() -> bool:
    """Whether this MuJoCo's `mj_setConst` computes the bounding volumes anew."""
    import mujoco

    model = mujoco.MjModel.from_xml_string(_BALL)
    model.geom_size[0, 0] = 2
    mujoco.mj_setConst(model, mujoco.MjData(model))
    return bool(model.geom_rbound[0] == 2 and (model.bvh_aabb[0, 3:] == 2).all())


def times(name: str, nominal: Any, factor: Any) -> Any:
    """A field of a model, scaled."""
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
    if name in _POSITIVE and np.any(nominal * (factors <= 0)):
        raise ValueError(f"the factor for {name!r} must be positive, got {factor}.")
    if (factor != 1).any() and not np.any(nominal * (factors != 1)):
        raise ValueError(
            f"the factor for {name!r} would change nothing, as all that it scales is 0 in the "
            "model. Give the field a value in the env's factory."
        )
    return nominal * factors


def scaled(nominal: Any, factors: Mapping[str, Any], others: Iterable[str]) -> dict[str, Any]:
    """The values of a robot's fields under `factors`, and the nominal ones of the `others`."""
    try:
        fields = {name: read(nominal, name) for name in (*factors, *others)}
    except AttributeError as error:
        raise ValueError(f"task must name fields of the model, but {error}") from None
    return {name: times(name, value, factors.get(name, 1)) for name, value in fields.items()}


def check_may_differ(nominal: Any, values: Mapping[str, Any]) -> None:
    """Refuse values that the simulations of one batch cannot each have for themselves."""
    for name, value in values.items():
        field = np.asarray(read(nominal, name))
        if field.dtype.kind != "f" or name in _FIXED:
            raise ValueError(f"task must not scale {name}, which must be the same in all tasks.")
        if np.shape(value) != field.shape:
            raise ValueError(f"{name} must have shape {field.shape}, got {np.shape(value)}.")
        _check_geometry(nominal, name, value)
