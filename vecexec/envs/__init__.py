"""Small meta envs, registered under `vecexec/`. Each has `sample_tasks`, `set_task`, `get_task`."""

import gymnasium

from vecexec.envs.bandit import BernoulliBandit
from vecexec.envs.batched_cheetah import BatchedHalfCheetah
from vecexec.envs.point import BatchedPointNavigation, PointNavigation

__all__ = ["BatchedHalfCheetah", "BatchedPointNavigation", "BernoulliBandit", "PointNavigation"]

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
