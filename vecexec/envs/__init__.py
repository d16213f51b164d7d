"""Meta envs, registered under `vecexec/`. Each has `sample_tasks`, `set_task` and `get_task`."""

import warnings
from typing import TYPE_CHECKING, Any

import gymnasium

from vecexec.envs import catalog
from vecexec.envs.bandit import BernoulliBandit
from vecexec.envs.batched_cheetah import BatchedHalfCheetah
from vecexec.envs.catalog import batched, split
from vecexec.envs.point import BatchedPointNavigation, PointNavigation

if TYPE_CHECKING:
    from vecexec.envs.robot import Robot as Robot
else:

    def __getattr__(name: str) -> Any:
        """`Robot` imports MuJoCo, which is an extra."""
        if name != "Robot":
            raise AttributeError(f"module 'vecexec.envs' has no attribute {name!r}")
        from vecexec.envs.robot import Robot

        return Robot


__all__ = [
    "BatchedHalfCheetah",
    "BatchedPointNavigation",
    "BernoulliBandit",
    "PointNavigation",
    "batched",
    "split",
]

for _name, _module, _steps in (
    ("PointNavigation", "point", None),
    ("BernoulliBandit", "bandit", None),
    ("RandomPendulum", "pendulum", 200),
    ("HalfCheetahVel", "locomotion", 1000),
    ("HalfCheetahDir", "locomotion", 1000),
    ("AntDir", "locomotion", 1000),
):
    gymnasium.register(
        f"vecexec/{_name}-v0", f"{__name__}.{_module}:{_name}", max_episode_steps=_steps
    )

# The -v0 ids are other envs than the -v1 ids of the same names, and here to stay.
warnings.filterwarnings("ignore", r".*The environment vecexec/\w+-v0 is out of date")

for _id, _entry in catalog.BENCHMARK.items():
    catalog.register(_id, f"{__name__}.{_entry.place}", _entry.steps, {})
