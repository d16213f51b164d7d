"""A quicker way to the same contacts, for Gymnasium's own models.

MuJoCo looks for geoms that may touch, and sorts constraints into islands, in every substep. A small
robot has so few geoms that it is quicker to list the pairs once, and it is always one island. That
gains 10 to 20% with the same bits. But a listed pair has its own friction and softness, and would
ignore an edit of its geoms'. So this is only for models that no task changes.
"""

from __future__ import annotations

import itertools
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import mujoco
import numpy as np

from vecexec.envs import releases

# The checksums of the files that our tests cover. `_may_touch` and the mixing of two geoms' values
# are right for these, and not for every model. The humanoid has too many pairs to gain anything.
_TESTED = {
    0x3F5D5A17,  # ant.xml
    0x337F5869,  # half_cheetah.xml
    0x6334D473,  # hopper.xml
    0xF045E645,  # pusher_v5.xml
    0xB1E3AE28,  # walker2d.xml
    0xC88EC99F,  # walker2d_v5.xml
}


def can_be_listed(file: str) -> bool:
    return releases.is_established("mujoco") and zlib.crc32(Path(file).read_bytes()) in _TESTED


def compile_quickly(spec: Any, model: Any) -> Any:
    """A quicker equal of `model`, which has been compiled from `spec`. That is used up."""
    geoms = {geom.id: geom for geom in spec.geoms}
    for index, geom in geoms.items():
        geom.name = geom.name or f"vecexec_{index}"
    for pair in _may_touch(model):
        slide, spin, roll = model.geom_friction[pair].max(0)
        spec.add_pair(
            geomname1=geoms[pair[0]].name,
            geomname2=geoms[pair[1]].name,
            condim=model.geom_condim[pair].max(),
            friction=[slide, slide, spin, roll, roll],
            solref=model.geom_solref[pair].mean(0),
            solimp=model.geom_solimp[pair].mean(0),
            margin=model.geom_margin[pair].sum(),
            gap=model.geom_gap[pair].sum(),
        )
    quick = spec.compile()
    for name in ("geom_contype", "geom_conaffinity", "body_contype", "body_conaffinity"):
        getattr(quick, name)[:] = 0  # so that there is nothing left to look for
    if quick.ntree == 1:
        quick.opt.disableflags |= int(mujoco.mjtDisableBit.mjDSBL_ISLAND)
    return quick


def _may_touch(model: Any) -> Iterator[list[int]]:
    """The pairs of geoms that MuJoCo's filters let through."""
    for pair in map(list, itertools.combinations(range(model.ngeom), 2)):
        bodies = model.body_weldid[model.geom_bodyid[pair]]
        parents = model.body_weldid[model.body_parentid[bodies]]
        are_jointed = bodies.all() and np.any(bodies == parents[::-1])
        are_compatible = np.any(model.geom_contype[pair] & model.geom_conaffinity[pair[::-1]])
        if are_compatible and bodies[0] != bodies[1] and not are_jointed:
            yield pair
