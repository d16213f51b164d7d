"""Running a robot's methods as it is built, to learn what they read and to find their faults."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from vecexec._util import checks
from vecexec._util.trees import Array
from vecexec.envs.physics import One
from vecexec.envs.readings import Recorder, read_only
from vecexec.envs.twins import FIRST


class Found(NamedTuple):
    observations: int  # their size
    fields: set[str]  # of `MjData`, that the methods read
    fields_before: list[str]  # those that `reward` reads of `before`


def with_infos(result: Any) -> tuple[Any, Mapping[str, Any]]:
    return result if isinstance(result, tuple) else (result, {})


def try_out(robot: Any, physics: One) -> Found:
    if isinstance(robot.fields, str):
        raise TypeError(f"fields must be a list of names, got {checks.shown(robot.fields)}.")
    rng = np.random.default_rng(0)
    tasks = [robot.draw_task(rng) for _ in range(2)]
    physics.forward(FIRST)
    trial = _Trial(robot, physics, tasks)
    both = trial.results(slice(None))
    for what, values in both.items():
        if np.shape(values)[:1] != (2,) or np.ndim(values) != _AXES.get(what, np.ndim(values)):
            form = "(2, size)" if what == "observe" else "(2,)" if what in _AXES else "(2, ...)"
            found = (
                f"shape {np.shape(values)}" if hasattr(values, "shape") else checks.shown(values)
            )
            raise ValueError(
                f"{what} must give one row for each simulation. For 2 of them that is an array of "
                f"shape {form}, got {found}."
            )
    if both["ended"].dtype != bool:
        raise ValueError(f"ended must give booleans, got {both['ended'].dtype}.")

    for what, values in trial.results(slice(1, 2)).items():
        if not np.allclose(values, both[what][1:], equal_nan=True):
            raise ValueError(
                f"{what} must treat each row by itself, but gave another result for a row alone "
                "than beside a second. Does a sum lack axis=1?"
            )
    _check_physics(trial, both)
    fields_before = [*trial.before.names, *robot.fields]
    return Found(both["observe"].shape[1], {*trial.sim.names, *fields_before}, fields_before)


_AXES = {"observe": 2, "reward": 1, "ended": 1}


class _Trial:
    def __init__(self, robot: Any, physics: One, tasks: list[Any]) -> None:
        self.robot, self.physics, self.task = robot, physics, tasks[0]
        self.sim, self.before = Recorder(physics), Recorder(physics)
        try:
            names = self.task.keys()
            self._tasks = {name: np.array([each[name] for each in tasks], float) for name in names}
        except (AttributeError, LookupError, TypeError, ValueError):
            raise TypeError(
                "draw_task must return a dict of numbers and arrays whose keys and shapes never "
                f"change, got {checks.shown(self.task)}."
            ) from None

    def results(self, rows: slice) -> dict[str, Any]:
        """By the name of what gave them."""
        robot, sim = self.robot, self.sim
        sim.rows = self.before.rows = rows
        task = {name: read_only(column[rows]) for name, column in self._tasks.items()}
        actions = np.outer([0.1, 0.3], np.ones(robot.model.nu))[rows]
        with np.errstate(all="ignore"):
            observations = robot.observe(sim)
            rewards, infos = with_infos(robot.reward(sim, self.before, actions, task))
            ended = robot.ended(sim, task)
        return {
            "observe": observations,
            "reward": rewards,
            "ended": np.zeros(len(actions), bool) if ended is False else np.asarray(ended),
            **{f"the info {name!r} of reward": values for name, values in infos.items()},
        }

    def start(self) -> Array:
        model = self.robot.model
        task = {name: read_only(column[:1])[0] for name, column in self._tasks.items()}
        start = self.robot.draw_start(np.random.default_rng(0), task)
        if not isinstance(start, tuple) or [*map(np.shape, start)] != [(model.nq,), (model.nv,)]:
            raise ValueError(
                f"draw_start must return a qpos of {model.nq} numbers and a qvel of {model.nv}, "
                f"got {checks.shown(start)}."
            )
        return np.concatenate(start)


def _check_physics(trial: _Trial, nominal: dict[str, Any]) -> None:
    """A task changes the single env's `self.model`, and not the batched twin's."""
    nominal = {**nominal, "draw_start": trial.start()}
    factors = trial.robot.physics(trial.task)
    if not isinstance(factors, Mapping):
        raise TypeError(f"physics must return a dict of factors, got {checks.shown(factors)}.")
    if not factors:
        return
    trial.physics.scale(FIRST, [factors])
    scaled = {**trial.results(slice(None)), "draw_start": trial.start()}
    trial.physics.scale(FIRST, [{}])
    for what, values in scaled.items():
        if not np.allclose(values, nominal[what], rtol=1e-12, atol=0, equal_nan=True):
            raise ValueError(
                f"{what} must not read of self.model what a task scales. Read it of sim, as in "
                "sim.body_mass, or compute it from the task."
            )
