"""Meta envs, registered under `vecexec/`. Each has `sample_tasks`, `set_task` and `get_task`."""

from typing import TYPE_CHECKING, Any

import gymnasium

from vecexec.envs import catalog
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


__all__ = ["BatchedPointNavigation", "PointNavigation", "batched", "split"]

gymnasium.register("vecexec/PointNavigation-v0", f"{__name__}.point:PointNavigation")
gymnasium.register(
    "vecexec/RandomPendulum-v0", f"{__name__}.pendulum:RandomPendulum", max_episode_steps=200
)

for _id, _entry in catalog.BENCHMARK.items():
    catalog.register(_id, f"{__name__}.{_entry.place}", _entry.steps, {})
