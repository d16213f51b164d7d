"""The `sim` that a robot's methods read, and the sensors that some of its fields need."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping, Sequence
from typing import Any
from xml.etree import ElementTree

import gymnasium
import mujoco
import numpy as np

from vecexec._util import scaling
from vecexec._util.trees import Array
from vecexec.envs import contacts
from vecexec.envs.physics import One, Physics

# A step computes these only if the model has a sensor that needs them. They are then of the start
# of its last substep, in both twins.
_FORCES = {"cfrc_ext", "cfrc_int", "cacc"}
_MOMENTA = {"subtree_linvel", "subtree_angmom"}
_OURS = "vecexec_"
# No step computes these, or their size changes from step to step.
_UNUSABLE = ("qfrc_inverse", "energy", "contact", "efc_", "island_")


def load_model(xml: str | os.PathLike[str], fields: Sequence[str], quick: bool = False) -> Any:
    """Compile a model, and add the sensors without which a step would not compute `fields`.

    The sensors change no motion and no id. `quick` lists the model's contacts in advance (see
    `contacts`), which is right only for one of Gymnasium's models that no task changes.
    """
    stock = os.path.join(os.path.dirname(gymnasium.__file__), "envs", "mujoco", "assets", xml)
    path = os.path.expanduser(xml)
    if not os.path.isfile(path) and not os.path.isfile(stock):
        raise FileNotFoundError(f"xml must be an MJCF file or one of Gymnasium's, got {xml!r}.")
    is_name = isinstance(xml, str) and not os.path.dirname(xml) and os.path.isfile(stock)
    path = stock if is_name else path
    quick = quick and contacts.can_be_listed(path)
    spec, total_mass = (
        _stock_spec(path) if is_name or quick else (mujoco.MjSpec.from_file(path), None)
    )
    kinds = mujoco.mjtSensor
    for needed, kind in (
        (_FORCES, kinds.mjSENS_FRAMELINACC),
        (_MOMENTA, kinds.mjSENS_SUBTREELINVEL),
    ):
        if not needed.isdisjoint(fields):
            where = {"objtype": mujoco.mjtObj.mjOBJ_BODY, "objname": "world"}
            spec.add_sensor(name=f"{_OURS}{int(kind)}", type=kind, **where)
    model = spec.compile()
    if quick:
        model = contacts.compile_quickly(spec, model)
    if total_mass is not None:
        factor = total_mass / sum(model.body_mass.tolist())
        masses = {name: getattr(model, name) * factor for name in ("body_mass", "body_inertia")}
        scaling.edit(model, masses, undo={})
        model.stat.meaninertia = model.dof_M0.mean()  # the solver's unit
    return model


def _stock_spec(path: str) -> tuple[Any, float | None]:
    """Return a model's spec without the `settotalmass` attribute, and that attribute's value.

    Gymnasium's cheetah has the attribute, and MuJoCo has deprecated it.
    """
    root = ElementTree.parse(path).getroot()
    compiler = root.find("compiler")
    total = None if compiler is None else compiler.attrib.pop("settotalmass", None)
    spec = mujoco.MjSpec.from_string(ElementTree.tostring(root, "unicode"))
    return spec, None if total is None else float(total)


def own_sensor_data(model: Any) -> int:
    """Return how many numbers at the start of `sensordata` belong to the user's own sensors."""
    ours = [i for i in range(model.nsensor) if model.sensor(i).name.startswith(_OURS)]
    return int(model.sensor_adr[ours[0]] if ours else model.nsensordata)


def read_only(view: Array) -> Array:
    view.flags.writeable = False
    return view


def _is_of_data(name: str) -> bool:
    return hasattr(mujoco.MjData, name)


class Reading:
    """The `sim` that a robot's methods get: the rows `which` of MuJoCo's arrays, read-only.

    `fields` are the names of the `MjData` arrays that may be read. It may also be a dict of arrays,
    which are then read in place of the simulations' own.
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
        if name == "sensordata":
            array = array[:, : own_sensor_data(self._physics.model)]
        rows = read_only(array[self._which])
        if array.ndim > 1:  # a single simulation's time and counts are copies
            vars(self)[name] = rows
        return rows


class Recorder:
    """Stands in for a `Reading` while a robot is built, and notes which `names` are read.

    It has the `rows` of two simulations that differ a little, and never change.
    """

    def __init__(self, physics: One) -> None:
        self.rows = slice(None)
        self.names: list[str] = []
        self._physics = physics
        self._arrays: dict[str, Array] = {}

    def __getattr__(self, name: str) -> Array:
        if name not in self._arrays:
            owner = self._physics.data if _is_of_data(name) else self._physics.model
            value = None if name.startswith(_UNUSABLE) else getattr(owner, name, None)
            if not isinstance(value, np.ndarray) and not (_is_of_data(name) and np.isscalar(value)):
                raise AttributeError(
                    f"sim has the arrays of MjModel, and those of MjData that a step computes and "
                    f"whose size is fixed, got {name!r}. Sizes and options are in self.model."
                )
            first = np.asarray(value)
            self._arrays[name] = np.stack(
                [first, first + 0.01 if first.dtype.kind == "f" else first]
            )
            self.names += [name] if _is_of_data(name) else []
        return read_only(self._arrays[name][self.rows])
