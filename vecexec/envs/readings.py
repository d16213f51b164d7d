"""The `sim` that a robot's methods read, and the sensors that some of its fields need."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import gymnasium
import mujoco
import numpy as np

from vecexec._base.trees import Array
from vecexec.envs.physics import Physics

# A step computes these only if the model has a sensor that needs them. They are then of the start
# of its last substep, in both twins.
_FORCES = {"cfrc_ext", "cfrc_int", "cacc"}
_MOMENTA = {"subtree_linvel", "subtree_angmom"}
# No step computes these, or their size changes from step to step.
_UNUSABLE = ("qfrc_inverse", "energy", "contact", "efc_", "island_")


def load_model(xml: str | os.PathLike[str], fields: Sequence[str]) -> Any:
    """With the sensors that `fields` need. They change no motion."""
    stock = os.path.join(os.path.dirname(gymnasium.__file__), "envs", "mujoco", "assets", xml)
    path = os.path.expanduser(xml)
    if not os.path.isfile(path) and not os.path.isfile(stock):
        raise FileNotFoundError(f"xml must be an MJCF file or one of Gymnasium's, got {xml!r}.")
    is_name = isinstance(xml, str) and not os.path.dirname(xml) and os.path.isfile(stock)
    spec = mujoco.MjSpec.from_file(stock if is_name else path)
    body = spec.worldbody.first_body()
    if not _FORCES.isdisjoint(fields):
        site = body.add_site(name="vecexec_forces", group=5)
        kind, where = mujoco.mjtSensor.mjSENS_ACCELEROMETER, mujoco.mjtObj.mjOBJ_SITE
        spec.add_sensor(type=kind, objtype=where, objname=site.name)
    if not _MOMENTA.isdisjoint(fields):
        body.name = body.name or "vecexec_momenta"
        kind, where = mujoco.mjtSensor.mjSENS_SUBTREELINVEL, mujoco.mjtObj.mjOBJ_BODY
        spec.add_sensor(type=kind, objtype=where, objname=body.name)
    return spec.compile()


def _is_of_data(name: str) -> bool:
    return hasattr(mujoco.MjData, name)


class Reading:
    """The rows `which` of the simulations' arrays, not to be changed.

    `fields` are the names of `MjData` that may be read, or a dict of arrays to read in their place.
    """

    def __init__(self, physics: Physics, which: Any, fields: Collection[str]) -> None:
        self._physics = physics
        self._which = which
        self._fields = fields

    @staticmethod
    def needs_sensors(fields: Collection[str]) -> bool:
        return not (_FORCES | _MOMENTA).isdisjoint(fields)

    def __getattr__(self, name: str) -> Array:
        fields = self._fields
        if name in fields:
            array = fields[name] if isinstance(fields, Mapping) else self._physics.field(name)
        elif _is_of_data(name):
            raise AttributeError(
                f"{name} was not read when the env was built, so it is not kept up to date. "
                f"Name it in the class: fields = [{name!r}]."
            )
        else:
            array = self._physics.model_field(name)
        rows: Array = array[self._which]
        rows.flags.writeable = False
        if array.ndim > 1:  # a single simulation's time and counts are copies
            vars(self)[name] = rows
        return rows


class Recorder:
    """A `Reading` of two equal rows, which notes the `names` of `MjData` that are read."""

    def __init__(self, physics: Physics) -> None:
        self._physics = physics
        self.names: list[str] = []

    def __getattr__(self, name: str) -> Array:
        source = mujoco.MjData if _is_of_data(name) else mujoco.MjModel
        if name.startswith(_UNUSABLE) or not isinstance(getattr(source, name, None), property):
            raise AttributeError(
                f"sim has the arrays of MjModel, and those of MjData that a step computes and "
                f"whose size is fixed, got {name!r}."
            )
        if source is mujoco.MjModel:
            return np.repeat(self._physics.model_field(name), 2, 0)
        if name not in self.names:
            self.names.append(name)
        return np.repeat(self._physics.field(name), 2, 0)
