"""Which edits of a compiled MuJoCo model the simulation follows.

Say that a joint was compiled without a range. Writing one into `jnt_range` then has no effect,
because only the compiler switches `jnt_limited` on. Our rule is that an edit either acts as if the
model had been compiled with that value, or is refused. This file lists the edits that are refused.

The rule is about the field itself. What the compiler fills in where the MJCF file gives no value,
such as a body's mass from the size of its geoms, keeps its value.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from vecexec._util.trees import Array, any_in_row

# Most arrays of integers describe the model's structure. These are settings, or affect only frames.
_SETTINGS = (
    *("limited", "_condim", "pair_dim", "_priority", "_contype", "_conaffinity", "_sameframe"),
    *("eq_active0", "_actgravcomp", "_actearly", "_gaintype", "_biastype"),
    *("_group", "_matid", "_castshadow"),
)
_ONLY_DRAWN = ("cam_", "light_", "mat_", "tex_data")
_BUILT_BY_COMPILER = ("mesh_", "oct_", "flex_vert", "flex_node")
POSITIVE = ("body_mass", "body_inertia")
_OF_LENGTH_ONE = ("body_quat", "body_iquat", "geom_quat", "site_quat", "cam_quat", "jnt_axis")
# The compiler makes room for these only where they are not 0.
_OFF_AT_ZERO = ("_springyield", "_delay", "tendon_armature", "actuator_armature")
_SWITCH_OF_RANGE = {
    "jnt_range": "jnt_limited",
    "jnt_actfrcrange": "jnt_actfrclimited",
    "tendon_range": "tendon_limited",
    "tendon_actfrcrange": "tendon_actfrclimited",
    "actuator_ctrlrange": "actuator_ctrllimited",
    "actuator_forcerange": "actuator_forcelimited",
    "actuator_actrange": "actuator_actlimited",
}
# Collisions are found through bounding volumes, which follow from these.
_GEOMETRY = ("geom_size", "geom_pos", "geom_quat", "body_ipos", "body_iquat", "hfield_size")
_BOUNDS = ("geom_rbound", "geom_aabb", "bvh_aabb")

_Obstacles = Iterator[tuple[Any, str]]  # a mask of the rows that must not change, and the reason


def check(model: Any, values: Mapping[str, Any]) -> None:
    """Raise a `ValueError` if MuJoCo would not follow `values`, which map fields to new values."""
    for name, value in values.items():
        old = getattr(model, name, None)
        if not isinstance(old, np.ndarray):  # an option, such as `opt.gravity`
            continue
        new = _shaped(name, value, old)
        for blocked, reason in _obstacles(model, name, new, values):
            rows = np.flatnonzero(blocked & any_in_row(new != old))
            if len(rows):
                raise ValueError(
                    f"{name!r} cannot be changed in the rows {rows[:20].tolist()}: {reason}. "
                    "Leave those rows as they are, or compile a model with the new values."
                )


def _shaped(name: str, value: Any, like: Array) -> Array:
    if np.shape(value) == like.shape:
        return np.asarray(value)
    try:
        return np.broadcast_to(value, like.shape)
    except ValueError:
        raise ValueError(f"{name} must have shape {like.shape}, got {np.shape(value)}.") from None


def _obstacles(model: Any, name: str, new: Array, values: Mapping[str, Any]) -> _Obstacles:
    import mujoco

    old = getattr(model, name)
    is_setting = name.endswith(_SETTINGS) or name.startswith(_ONLY_DRAWN)
    if name.startswith(_BUILT_BY_COMPILER) or (old.dtype.kind != "f" and not is_setting):
        yield True, "MuJoCo's compiler has built the rest of the model on it"
    if new.dtype.kind == "f":
        yield any_in_row(np.isnan(new)), "the new values must be numbers"
    if name in POSITIVE:
        yield any_in_row((new <= 0) & (new != old)), "the new values must be positive"
    if name in _OF_LENGTH_ONE:
        yield abs(np.linalg.norm(new, axis=1) - 1) > 1e-6, "each row must have a length of 1"
    if name.endswith(_OFF_AT_ZERO):
        yield ~any_in_row(old != 0), "the model was compiled without it"
    if switch := _SWITCH_OF_RANGE.get(name):
        is_off = np.equal(values.get(switch, getattr(model, switch)), 0)
        had_no_range = old[:, 0] == old[:, 1]
        yield is_off & had_no_range, f"MuJoCo ignores a range unless you also set {switch}"
    if name in ("body_pos", "body_quat") and "qpos0" not in values:
        free = model.jnt_bodyid[model.jnt_type == int(mujoco.mjtJoint.mjJNT_FREE)]
        yield np.isin(np.arange(model.nbody), free), "a free body takes its pose from qpos0"
    if name in ("body_ipos", "body_iquat", "jnt_pos", "jnt_axis"):
        bodies = model.jnt_bodyid if name.startswith("jnt_") else ...
        yield model.body_simple[bodies] != 0, "MuJoCo has compiled a shortcut for a simple body"
    if name == "geom_size":
        yield model.geom_dataid >= 0, "MuJoCo takes their size from their meshes or height fields"
    if _is_before_3_17():
        why = f"MuJoCo {mujoco.__version__} would not follow, though 3.17 does"
        yield _blocked_before_3_17(model, name, new, values), why


def _blocked_before_3_17(model: Any, name: str, new: Array, values: Mapping[str, Any]) -> Any:
    """Return the rows whose dependent fields the `mj_setConst` of an old MuJoCo may leave stale."""
    import mujoco

    old = getattr(model, name)
    if name in ("geom_contype", "geom_conaffinity"):
        return (new.astype(int) & ~old) != 0  # collisions can be switched off, but not on
    if name == "geom_margin":
        return new > old
    if name == "body_gravcomp":
        return not model.ngravcomp
    if name in ("site_pos", "site_quat"):
        return np.not_equal(values.get("site_sameframe", model.site_sameframe), 0)
    if name in ("body_pos", "body_quat"):  # a weld would keep the pose in which it was compiled
        is_weld = model.eq_type == int(mujoco.mjtEq.mjEQ_WELD)
        is_weld &= model.eq_objtype == int(mujoco.mjtObj.mjOBJ_BODY)
        welded = np.concatenate([model.eq_obj1id[is_weld], model.eq_obj2id[is_weld]])
        return np.isin(model.body_rootid, model.body_rootid[welded])
    return name in _GEOMETRY or name in _BOUNDS


@functools.cache
def _is_before_3_17() -> bool:
    import mujoco

    major, minor = mujoco.__version__.split(".")[:2]
    return (int(major), int(minor)) < (3, 17)
