"""Fields of an object by dotted names, and scaling those of a MuJoCo model."""

from __future__ import annotations

import difflib
import functools
from collections.abc import Iterable, Mapping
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


def assign(target: Any, values: Mapping[str, Any]) -> None:
    for name, value in values.items():
        setattr(*split(target, name), value)


@functools.cache
def _follows_geometry() -> bool:
    """Whether this MuJoCo's `mj_setConst` computes the bounding volumes anew."""
    import mujoco

    model = mujoco.MjModel.from_xml_string(_BALL)
    model.geom_size[0, 0] = 2
    mujoco.mj_setConst(model, mujoco.MjData(model))
    return bool(model.geom_rbound[0] == 2 and (model.bvh_aabb[0, 3:] == 2).all())


def times(name: str, nominal: Any, factor: Any) -> Any:
    """A field of a MuJoCo model, scaled."""
    factor = np.asarray(factor)
    if factor.dtype.kind not in "biuf" or not np.isfinite(factor).all():
        raise ValueError(f"the factor for {name!r} must be finite numbers, got {factor!r}.")
    if name in _GEOMETRY and (factor != 1).any() and not _follows_geometry():
        import mujoco

        raise ValueError(
            f"{name!r} cannot be scaled on MuJoCo {mujoco.__version__}, which would miss contacts "
            "of the changed shapes. MuJoCo 4.2 can. Or compile a model for each task in a hook."
        )
    try:
        return nominal * np.broadcast_to(factor, np.shape(nominal))
    except ValueError:
        raise ValueError(
            f"the factor for {name!r} must broadcast to {np.shape(nominal)}, "
            f"got shape {factor.shape}."
        ) from None


def scaled(nominal: Any, factors: Mapping[str, Any], others: Iterable[str]) -> dict[str, Any]:
    """The values of a model's fields under `factors`, and the nominal ones of the `others`."""
    try:
        fields = {name: getattr(*split(nominal, name)) for name in (*factors, *others)}
    except AttributeError as error:
        raise ValueError(f"task must name fields of the model, but {error}") from None
    for name, factor in factors.items():
        if np.asarray(fields[name]).dtype.kind != "f" or name in _FIXED:
            raise ValueError(f"task must not scale {name}, which must be the same in all tasks.")
        if name in _POSITIVE and not (times(name, np.ones_like(fields[name]), factor) > 0).all():
            raise ValueError(f"the factor for {name!r} must be positive, got {factor}.")
    return {name: times(name, value, factors.get(name, 1)) for name, value in fields.items()}
