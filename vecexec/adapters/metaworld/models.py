"""Caches for Meta-World: its compiled MuJoCo models, and the states in which its hand rests."""

from __future__ import annotations

import collections
import functools
import hashlib
from collections.abc import Callable
from typing import Any

import mujoco
import numpy as np

from vecexec._util.trees import Array

_STATE = mujoco.mjtState.mjSTATE_INTEGRATION
_MOST_STATES = 4096  # of 3 kB each. MT50 has 2,500 tasks.

_DERIVED = ("bvh_", "mesh_")  # large arrays that follow from the meshes' vertices
_ALSO = ("mesh_vert",)
# Arrays that move nothing in these models: what is drawn, names and sites. A goal is a site, so
# tasks that differ only in their goals share a state.
_INERT = ("tex_", "mat_", "light_", "cam_", "name", "paths", "site_", *_DERIVED)


@functools.cache
def undrawn(path: str) -> Any:
    """Return the model for an env that does not render. It is shared, so copy it before use.

    This model takes an eighth of the memory. It has no textures, and each mesh that has no name, no
    contacts and no mass is replaced by a tiny sphere. So all bodies and geoms keep their ids.
    """
    spec = mujoco.MjSpec.from_file(path)
    lightest, heaviest = spec.compiler.inertiagrouprange
    for geom in spec.geoms:
        matters = (
            geom.name or geom.contype or geom.conaffinity or lightest <= geom.group <= heaviest
        )
        if geom.meshname and not matters:
            geom.type, geom.meshname, geom.size = mujoco.mjtGeom.mjGEOM_SPHERE, "", [1e-3, 0, 0]
    for material in spec.materials:
        material.textures = [""] * len(material.textures)
    needed = {"", *(geom.meshname for geom in spec.geoms)}
    for asset in [*spec.textures, *(mesh for mesh in spec.meshes if mesh.name not in needed)]:
        spec.delete(asset) if hasattr(spec, "delete") else asset.delete()
    model = spec.compile()
    # Otherwise each search for collisions clears 32 kB of flags that only a viewer reads.
    model.vis.global_.bvactive = 0
    return model


@functools.cache
def _public(kind: type) -> list[str]:
    return [name for name in dir(kind) if isinstance(getattr(kind, name), property)]


def _options(model: Any) -> list[Any]:
    return [getattr(model.opt, name) for name in _public(mujoco.MjOption)]


def editable(model: Any) -> list[Any]:
    """Return the model's options, and views of the arrays that a user may edit.

    A pickle of the model would serve for a checksum too, but its copies double the memory that 50
    envs take.
    """
    names = (name for name in _public(mujoco.MjModel) if not name.startswith(_DERIVED))
    arrays = [getattr(model, name) for name in (*names, *_ALSO)]
    return [*_options(model), *(each for each in arrays if type(each) is np.ndarray and each.size)]


class Settler:
    """Simulates the hand until it rests, and remembers the results for all envs of the process.

    If the same model has been run from the same state before, the simulation jumps to that result.
    """

    _reached: collections.OrderedDict[bytes, Array] = collections.OrderedDict()  # for the process

    def __init__(self, model: Any, data: Any) -> None:
        self.model, self.data = model, data
        names = (name for name in _public(mujoco.MjModel) if not name.startswith(_INERT))
        arrays = [getattr(model, name) for name in (*names, *_ALSO)]
        of_bodies = model.body_bvhnum.sum()
        start = model.body_bvhadr[model.body_bvhadr >= 0].min()
        arrays.append(model.bvh_aabb[start : start + of_bodies])
        self._arrays = [array for array in arrays if type(array) is np.ndarray and array.size]

    def _state(self) -> Array:
        state = np.empty(mujoco.mj_stateSize(self.model, _STATE))
        mujoco.mj_getState(self.model, self.data, state, _STATE)
        return state

    def advance(self, set_inputs: Callable[[], None], steps: int, substeps: int) -> None:
        """Take `steps` steps of `substeps` each. Only the state is up to date afterwards.

        `set_inputs` must write the same controls each time. It is called before each step, since
        MuJoCo clears the controls when a simulation diverges.
        """
        set_inputs()
        options = _options(self.model)
        numbers = np.hstack([steps, substeps, self.model.stat.meaninertia, *options, self._state()])
        key = hashlib.sha1(b"".join([numbers, *self._arrays])).digest()  # type: ignore[list-item]
        state = self._reached.pop(key, None)
        if state is None:
            for _ in range(steps):
                set_inputs()
                mujoco.mj_step(self.model, self.data, substeps)
            state = self._state()
        else:
            mujoco.mj_setState(self.model, self.data, state, _STATE)
        self._reached[key] = state
        if len(self._reached) > _MOST_STATES:
            self._reached.popitem(last=False)
