"""The MuJoCo envs of PEARL and VariBAD. docs/benchmark.md has their sources and variants."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from vecexec._util import checks
from vecexec._util.trees import Array
from vecexec.envs.family import about_row
from vecexec.envs.robot import Robot

_TORSO = 1  # the body's index


def _flat(array: Array) -> Array:
    return array if array.ndim == 2 else array.reshape(len(array), -1)


def _squares(array: Array) -> Array:
    sums: Array = np.add.reduce(np.square(_flat(array)), 1)
    return sums


def _along(velocity: Array, angles: Array) -> Array:
    speeds: Array = velocity[:, 0] * np.cos(angles) + velocity[:, 1] * np.sin(angles)
    return speeds


def _summed(terms: dict[str, Any], **infos: Array) -> tuple[Array, dict[str, Array]]:
    """The reward, and infos with each of its terms."""
    first, *others = terms.values()
    return sum(others, first), {**{f"reward_{name}": term for name, term in terms.items()}, **infos}


class _NormalStart(Robot):
    def draw_start(self, rng: np.random.Generator, task: Any) -> tuple[Array, Array]:
        model, noise = self.model, self.reset_noise
        qpos = self.init_qpos + rng.uniform(-noise, noise, model.nq)
        return qpos, noise * rng.standard_normal(model.nv)


class _Cheetah(_NormalStart):
    xml = "half_cheetah.xml"

    def __init__(self, *, torso_position: bool = True, **kwargs: Any) -> None:
        self.torso_position = torso_position
        super().__init__(**kwargs)

    def observe(self, sim: Any) -> Array:
        torso = [sim.xpos[:, _TORSO]] if self.torso_position else []
        return np.concatenate([sim.qpos[:, 1:], sim.qvel, *torso], 1)

    def _progress(self, velocity: Array, task: Any) -> Any:
        raise NotImplementedError

    def reward(self, sim: Any, before: Any, actions: Array, task: Any) -> Any:
        velocity = (sim.qpos[:, 0] - before.qpos[:, 0]) / self.dt
        terms = {"forward": self._progress(velocity, task), "ctrl": -0.05 * _squares(actions)}
        return _summed(terms, x_velocity=velocity)


class HalfCheetahVel(_Cheetah):
    """Run at the task's `velocity`, drawn from [0, `max_velocity`]."""

    _has_stock_physics = True

    def __init__(self, *, max_velocity: float = 3.0, **kwargs: Any) -> None:
        self.max_velocity = checks.number("max_velocity", max_velocity)
        super().__init__(**kwargs)

    def draw_task(self, rng: np.random.Generator) -> dict[str, float]:
        return {"velocity": rng.uniform(0, self.max_velocity)}

    def _progress(self, velocity: Array, task: Any) -> Any:
        return -abs(velocity - task["velocity"])


class HalfCheetahDir(_Cheetah):
    """Run in the task's `direction`, 1 or -1."""

    _has_stock_physics = True

    def draw_task(self, rng: np.random.Generator) -> dict[str, float]:
        return {"direction": float(rng.choice([-1, 1]))}

    def every_task(self) -> list[Any]:
        return [{"direction": -1.0}, {"direction": 1.0}]

    def check_task(self, task: Any) -> None:
        if abs(task["direction"]) != 1:
            raise ValueError(f"task must have a direction of 1 or -1, got {task['direction']}.")

    def _progress(self, velocity: Array, task: Any) -> Any:
        return task["direction"] * velocity


class _Ant(_NormalStart):
    xml = "ant.xml"

    def _forces(self, sim: Any) -> Array:
        clipped: Array = np.minimum(np.maximum(_flat(sim.cfrc_ext), -1.0), 1.0)
        return clipped


class AntDir(_Ant):
    """Walk in the task's `direction`, an angle. With `contact_forces`, it observes those too."""

    _has_stock_physics = True

    def __init__(self, *, contact_forces: bool = False, **kwargs: Any) -> None:
        self.contact_forces = contact_forces
        super().__init__(**kwargs)

    def draw_task(self, rng: np.random.Generator) -> dict[str, float]:
        return {"direction": rng.uniform(0, 2 * math.pi)}

    def observe(self, sim: Any) -> Array:
        forces = [self._forces(sim)] if self.contact_forces else []
        return np.concatenate([sim.qpos[:, 2:], sim.qvel, *forces], 1)

    def reward(self, sim: Any, before: Any, actions: Array, task: Any) -> Any:
        velocity = (sim.xpos[:, _TORSO] - before.xpos[:, _TORSO]) / self.dt
        terms = {
            "forward": _along(velocity, task["direction"]),
            "ctrl": -0.5 * _squares(actions),
            "contact": -5e-4 * _squares(self._forces(sim)),
            "survive": np.ones(len(actions)),
        }
        return _summed(terms, x_velocity=velocity[:, 0], y_velocity=velocity[:, 1])

    def ended(self, sim: Any, task: Any) -> Any:
        return (sim.qpos[:, 2] < 0.2) | (sim.qpos[:, 2] > 1.0)


class AntFwdBack(AntDir):
    """The task's `direction` is 0 or π."""

    _has_stock_physics = True

    def draw_task(self, rng: np.random.Generator) -> dict[str, float]:
        return {"direction": float(rng.choice([0, math.pi]))}

    def every_task(self) -> list[Any]:
        return [{"direction": 0.0}, {"direction": math.pi}]

    def check_task(self, task: Any) -> None:
        if min(abs(task["direction"]), abs(task["direction"] - math.pi)) > 1e-6:
            raise ValueError(
                f"task must have a direction of 0 or pi, an angle, got {task['direction']}."
            )


class AntGoal(_Ant):
    """Walk to the task's `goal`, drawn from the disc of radius 3."""

    _has_stock_physics = True

    def draw_task(self, rng: np.random.Generator) -> dict[str, Array]:
        angle, radius = rng.uniform(0, 2 * math.pi), 3 * math.sqrt(rng.uniform())
        return {"goal": radius * np.array([math.cos(angle), math.sin(angle)])}

    def observe(self, sim: Any) -> Array:
        return np.concatenate([sim.qpos, sim.qvel, self._forces(sim)], 1)

    def reward(self, sim: Any, before: Any, actions: Array, task: Any) -> Any:
        position = sim.xpos[:, _TORSO, :2]
        terms = {
            "goal": -abs(position - task["goal"]).sum(1),
            "ctrl": -0.1 * _squares(actions),
            "contact": -5e-4 * _squares(self._forces(sim)),
        }
        return _summed(terms, x_position=position[:, 0], y_position=position[:, 1])


class HumanoidDir(Robot):
    """Walk in the task's `direction`, an angle."""

    xml = "humanoid.xml"
    reset_noise = 0.01

    def draw_task(self, rng: np.random.Generator) -> dict[str, float]:
        return {"direction": rng.uniform(0, 2 * math.pi)}

    def observe(self, sim: Any) -> Array:
        parts = sim.qpos[:, 2:], sim.qvel, sim.cinert, sim.cvel, sim.qfrc_actuator, sim.cfrc_ext
        return np.concatenate([_flat(part) for part in parts], 1)

    def reward(self, sim: Any, before: Any, actions: Array, task: Any) -> Any:
        shares = self.model.body_mass[:, None] / self.model.body_mass.sum()
        velocity = (shares * (sim.xipos - before.xipos)).sum(1) / self.dt
        terms = {
            "forward": 1.25 * _along(velocity, task["direction"]),
            "ctrl": -0.1 * _squares(actions),
            "contact": -np.minimum(5e-7 * _squares(sim.cfrc_ext), 10.0),
            "survive": np.full(len(actions), 5.0),
        }
        return _summed(terms, x_velocity=velocity[:, 0], y_velocity=velocity[:, 1])

    def ended(self, sim: Any, task: Any) -> Any:
        return (sim.qpos[:, 2] < 1.0) | (sim.qpos[:, 2] > 2.0)


class _RandParams(Robot):
    """Run forward. A task is factors for the model, as `scale_mujoco` takes them.

    `sample_tasks` gives each element of four arrays its own factor: a base to a power between
    minus and plus `log_scale_limit`.
    """

    frame_skip = 4
    reset_noise = 0.005
    _BASES = {"body_mass": 1.5, "body_inertia": 1.5, "dof_damping": 1.3, "geom_friction": 1.5}

    def __init__(
        self, *, log_scale_limit: float = 3.0, timestep: float = 0.004, **kwargs: Any
    ) -> None:
        self.log_scale_limit = checks.number("log_scale_limit", log_scale_limit)
        super().__init__(timestep=timestep, **kwargs)

    def draw_task(self, rng: np.random.Generator) -> dict[str, Array]:
        limit = self.log_scale_limit
        return {
            name: base ** rng.uniform(-limit, limit, getattr(self.model, name).shape)
            for name, base in self._BASES.items()
        }

    def default_task(self) -> dict[str, Array]:
        return {name: np.ones(shape) for name, shape in self._shapes.items()}

    def _set_tasks(self, rows: Array, tasks: Sequence[Any]) -> None:
        """The reward reads nothing of a task, so any fields and shapes will do."""
        for row, task in zip(rows, tasks):
            if not isinstance(task, Mapping) or not all(isinstance(name, str) for name in task):
                expected = "task must be a dict of factors, such as {'body_mass': 1.2}"
                raise about_row(row, ValueError(f"{expected}, got {checks.shown(task)}."))
        self._scale(rows, tasks)

    def observe(self, sim: Any) -> Array:
        return np.concatenate([sim.qpos[:, 1:], np.minimum(np.maximum(sim.qvel, -10.0), 10.0)], 1)

    def reward(self, sim: Any, before: Any, actions: Array, task: Any) -> Any:
        velocity = (sim.qpos[:, 0] - before.qpos[:, 0]) / self.dt
        survive = np.ones(len(actions))
        terms = {"forward": velocity, "survive": survive, "ctrl": -1e-3 * _squares(actions)}
        return _summed(terms, x_velocity=velocity)


class HopperRandParams(_RandParams):
    xml = "hopper.xml"
    _LIMITS = np.array([0.2, *[100.0] * 9])  # of the torso's angle, the joints and the velocities

    def ended(self, sim: Any, task: Any) -> Any:
        state = np.concatenate([sim.qpos[:, 2:], sim.qvel], 1)
        return (sim.qpos[:, 1] <= 0.7) | np.logical_or.reduce(abs(state) >= self._LIMITS, 1)


class Walker2dRandParams(_RandParams):
    xml = "walker2d.xml"

    def ended(self, sim: Any, task: Any) -> Any:
        height, angle = sim.qpos[:, 1], sim.qpos[:, 2]
        return (height <= 0.8) | (height >= 2.0) | (abs(angle) >= 1.0)
