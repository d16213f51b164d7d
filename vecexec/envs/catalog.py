"""The ids of the benchmark, their batched twins, and their train and test tasks."""

from __future__ import annotations

import dataclasses
import functools
from typing import TYPE_CHECKING, Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium.envs import registration

from vecexec._util import checks, gym_compat
from vecexec.envs.point import BatchedPointNavigation, PointNavigation

if TYPE_CHECKING:
    from vecexec._engine.factory import Batched, Twinned
    from vecexec._engine.settings import Settings


class Entry(NamedTuple):
    place: str  # of its class, in this package
    steps: int
    train: int  # how many tasks
    test: int  # 0 if they are those of training


BENCHMARK = {
    "vecexec/HalfCheetahVel-v1": Entry("robots:HalfCheetahVel", 200, 100, 30),
    "vecexec/HalfCheetahDir-v1": Entry("robots:HalfCheetahDir", 200, 2, 0),
    "vecexec/AntDir-v1": Entry("robots:AntDir", 200, 100, 30),
    "vecexec/AntFwdBack-v0": Entry("robots:AntFwdBack", 200, 2, 0),
    "vecexec/AntGoal-v0": Entry("robots:AntGoal", 200, 150, 30),
    "vecexec/HumanoidDir-v0": Entry("robots:HumanoidDir", 200, 100, 30),
    "vecexec/HopperRandParams-v0": Entry("robots:HopperRandParams", 200, 40, 10),
    "vecexec/Walker2dRandParams-v0": Entry("robots:Walker2dRandParams", 200, 40, 10),
    "vecexec/SparsePoint-v0": Entry("sparse_point:SparsePoint", 20, 80, 20),
    "vecexec/Gridworld-v0": Entry("grids:Gridworld", 15, 21, 0),
    "vecexec/DarkRoom-v0": Entry("grids:DarkRoom", 20, 65, 16),
    "vecexec/KeyToDoor-v0": Entry("grids:KeyToDoor", 50, 100, 30),
    "vecexec/TabularMDP-v0": Entry("tabular:TabularMDP", 10, 100, 30),
    "vecexec/Bandit-v0": Entry("tabular:Bandit", 1, 100, 30),
}

# Gymnasium's ids that have a twin in the package `stock`, under the name of the id.
CLASSIC = {
    "Acrobot-v1": "acrobot:AcrobotEnv",
    "CartPole-v1": "cartpole:CartPoleEnv",
    "MountainCar-v0": "mountain_car:MountainCarEnv",
    "MountainCarContinuous-v0": "continuous_mountain_car:Continuous_MountainCarEnv",
    "Pendulum-v1": "pendulum:PendulumEnv",
}
ROBOTS = {
    "Ant-v5": "ant_v5:AntEnv",
    "HalfCheetah-v5": "half_cheetah_v5:HalfCheetahEnv",
    "Hopper-v5": "hopper_v5:HopperEnv",
    "Humanoid-v5": "humanoid_v5:HumanoidEnv",
    "HumanoidStandup-v5": "humanoidstandup_v5:HumanoidStandupEnv",
    "InvertedDoublePendulum-v5": "inverted_double_pendulum_v5:InvertedDoublePendulumEnv",
    "InvertedPendulum-v5": "inverted_pendulum_v5:InvertedPendulumEnv",
    "Pusher-v5": "pusher_v5:PusherEnv",
    "Reacher-v5": "reacher_v5:ReacherEnv",
    "Swimmer-v5": "swimmer_v5:SwimmerEnv",
    "Walker2d-v5": "walker2d_v5:Walker2dEnv",
}
_STOCK_IDS = [*CLASSIC, *ROBOTS]
_STOCK_TWINS = {  # by entry point
    f"gymnasium.envs.{package}.{place}": f"{module}:{env_id.partition('-')[0]}"
    for package, module, ids in [
        ("classic_control", "classic", CLASSIC),
        ("mujoco", "robots", ROBOTS),
    ]
    for env_id, place in ids.items()
}
_STOCK_TWINS["vecexec.envs.pendulum:RandomPendulum"] = "classic:Pendulum"

_SPLIT_SEED = 1337  # PEARL's


def register(env_id: str, entry_point: Any, steps: int | None, kwargs: dict[str, Any]) -> None:
    gymnasium.register(
        env_id,
        entry_point,
        vector_entry_point=f"vecexec.envs.vector:{env_id}",
        max_episode_steps=steps,
        kwargs=kwargs,
    )


def class_of(spec: registration.EnvSpec) -> Any:
    creator = spec.entry_point
    return registration.load_env_creator(creator) if isinstance(creator, str) else creator


def stock_twin(spec: registration.EnvSpec) -> str | None:
    """The "module:class" in the package `stock` that equals the envs of this spec, if any does."""
    creator = spec.entry_point
    if isinstance(creator, type):
        creator = f"{creator.__module__}:{creator.__qualname__}"
    return _STOCK_TWINS.get(str(creator))


def _spec(env_id: str) -> registration.EnvSpec:
    if not isinstance(env_id, str):
        raise TypeError(f"env_id must be a string, got {checks.shown(env_id)}.")
    return gym_compat.find_spec(env_id)


def batched(env_id: str, **kwargs: Any) -> Batched | Twinned:
    """Return the batched twin of an id, which gives the same data as its single envs.

    Pass the result as the `env` of an executor, a sampler or a collector. For Gymnasium's ids,
    single envs still run wherever the twin cannot serve. For all others, that is an error.

    Args:
        env_id: The id of a benchmark env, of a registered `Robot`, or of one of Gymnasium's
            classic-control and MuJoCo v5 envs.
        max_episode_steps: A time limit in place of the id's own, or -1 for none.
        threads: How many threads step the robots of one process. By default, that is one for each
            core, or only one if there are workers.
        **kwargs: The keywords of the env, as for `gymnasium.make`.
    """
    from vecexec._engine.factory import Twinned

    spec = _spec(env_id)
    settings = {**spec.kwargs, **kwargs}
    steps = settings.pop("max_episode_steps", None)
    steps = spec.max_episode_steps if steps is None else steps
    limit = None if steps == -1 else checks.optional_integer("max_episode_steps", steps)
    threads = checks.optional_integer("threads", settings.pop("threads", None))
    if stock_twin(spec) or spec.id in _STOCK_IDS:
        skips_checker = settings.pop("disable_env_checker", None) or spec.disable_env_checker
        spec = dataclasses.replace(
            spec, kwargs=settings, max_episode_steps=limit, disable_env_checker=skips_checker
        )
        return Twinned(spec, threads, is_asked_for=True)
    return _own_twin(spec, settings, limit, threads)


def _own_twin(
    spec: registration.EnvSpec, settings: dict[str, Any], limit: int | None, threads: int | None
) -> Batched:
    """The twin of a benchmark env or a `Robot`. It raises if there is none."""
    from vecexec.envs.twins import Twin, TwinMaker

    cls = class_of(spec)
    if not isinstance(cls, type) or not issubclass(cls, Twin) or spec.additional_wrappers:
        raise ValueError(
            f"env_id must be that of a Robot or one of {', '.join([*BENCHMARK, *_STOCK_IDS])}, "
            f"got {spec.id!r}."
        )
    cls.check_batchable()
    if settings.get("render_mode") is not None:
        raise ValueError(
            f"render_mode must be None for a batched twin, got {settings['render_mode']!r}. "
            "Render the single env, which gives the same episodes."
        )
    return TwinMaker(cls, settings, limit, threads)


def faster(spec: registration.EnvSpec, settings: Settings) -> Batched | None:
    """The twin that a sampler runs for one of our ids, or None if something needs single envs."""
    from vecexec._engine.factory import Batched

    hooks = [hook for hook in (settings.get_state, settings.init_state) if callable(hook)]
    if settings.set_task is not None or not all(getattr(h, "fits_twins", 0) for h in hooks):
        return None
    if stock_twin(spec) or settings.on_error == "skip":
        return None
    if class_of(spec) is PointNavigation:
        make: Any = functools.partial(BatchedPointNavigation, **spec.kwargs)
        is_plain = not (hooks or spec.additional_wrappers or spec.max_episode_steps)
        return Batched(make) if is_plain else None
    try:
        return _own_twin(spec, spec.kwargs, spec.max_episode_steps, None)
    except (ValueError, ImportError):  # it has no twin, it renders, or MuJoCo is too old
        return None


def split(env_id: str) -> tuple[list[Any], list[Any]]:
    """Return two fixed lists for the benchmark env `env_id`: its training and its test tasks."""
    spec = _spec(env_id)
    if spec.id not in BENCHMARK:
        raise ValueError(f"env_id must be one of {', '.join(BENCHMARK)}, got {env_id!r}.")
    entry, env = BENCHMARK[spec.id], class_of(spec)()
    rng = np.random.RandomState(_SPLIT_SEED)  # whose numbers no release of NumPy changes
    every_task = env.every_task()
    if every_task is None:
        tasks = [env.draw_task(rng) for _ in range(entry.train + entry.test)]
    elif entry.test:
        tasks = [every_task[index] for index in rng.permutation(len(every_task))]
    else:
        return every_task, env.every_task()
    return tasks[: entry.train], tasks[entry.train : entry.train + entry.test]
