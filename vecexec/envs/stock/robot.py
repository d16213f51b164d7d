"""The base class for the batched twins of Gymnasium's MuJoCo envs."""

from __future__ import annotations

import functools
import types
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from vecexec import states, tasks
from vecexec._engine.hooks import Hooks
from vecexec._engine.stand_in import CannotServe
from vecexec._util import libmujoco, trees
from vecexec._util.trees import Array
from vecexec.envs import contacts, physics
from vecexec.envs.family import about_row
from vecexec.envs.readings import Reading, load_model
from vecexec.envs.stock.base import StockTwin, check_dicts, check_floats
from vecexec.envs.twins import Results

Infos = dict[str, Array]
Outcome = tuple[Array, Array | None, Infos]  # rewards, terminated or else None, and infos

_IN_MODEL = "model."


class StockRobot(StockTwin):
    """A subclass writes the methods that take `sim`, which has MuJoCo's arrays with a row per env.

    Attributes:
        fields: the arrays of `MjData` that those methods read, beyond the state.
        settings: the env's attributes, without their leading underscores.
        body: gives the index of a body for its name.
    """

    packages = ("gymnasium", "mujoco")
    hooks = {
        "set_task": [tasks.set_attributes, tasks.scale_mujoco],
        "init_state": [states.set_mujoco],
        "get_state": [states.get_mujoco],
    }
    fields: ClassVar[Sequence[str]] = ()
    rows_per_thread = 1  # the fewest for which it pays to wake one
    has_normal_speeds = False  # at a start, and not uniform ones

    def __init__(self, env: Any, size: int, threads: int, hooks: Hooks) -> None:
        super().__init__(env, size, threads, hooks)
        if physics.keeps_more(env.model):
            raise CannotServe("the model has plugins, sleep or IPC")
        named = {name.removeprefix("_"): value for name, value in vars(env).items()}
        self.settings = types.SimpleNamespace(**named)
        self.dt = env.dt
        self.body = functools.cache(lambda name: env.model.body(name).id)
        model = env.model
        if hooks.set_task is None and contacts.can_be_listed(env.fullpath):
            model = load_model(env.fullpath, (), quick=True)
        threads = max(1, min(threads, size // self.rows_per_thread))
        has_forces = "cfrc_ext" in self.fields
        self._simulations = physics.Many(model, size, threads, self.fields, has_forces)
        self._readable = {*physics.STATE, "ctrl", *self.fields}
        self._whole = Reading(self._simulations, slice(None), self._readable)
        self._drawn_from: dict[int, Any] = {}  # each row's generator before its last start

    # For a subclass

    def observe(self, sim: Any) -> Array:
        raise NotImplementedError

    def position(self, sim: Any) -> Array | None:
        """Return a copy of the position from which velocities are computed, if the env uses any."""
        return None

    def outcome(self, sim: Any, actions: Array, velocity: Any, constants: Any) -> Outcome:
        """Return the rewards of a step, where it terminates (None for nowhere), and its infos."""
        raise NotImplementedError

    def whereabouts(self, sim: Any) -> Infos:
        """Return the infos of a reset."""
        return {}

    def draw_start(self, rng: np.random.Generator) -> tuple[Array, Array]:
        """Draw the first `qpos` and `qvel` of one episode."""
        qpos, qvel, noise = self.env.init_qpos, self.env.init_qvel, self.settings.reset_noise_scale
        qpos = qpos + rng.uniform(-noise, noise, len(qpos))
        if self.has_normal_speeds:
            return qpos, qvel + noise * rng.standard_normal(len(qvel))
        return qpos, qvel + rng.uniform(-noise, noise, len(qvel))

    def constants(self, env: Any) -> Sequence[Any]:
        return [getattr(env, name) for name in self.attributes]

    # For the shard

    def _read(self, rows: Array) -> Any:
        if len(rows) == self.size:
            return self._whole
        return Reading(self._simulations, trees.index_of(rows), self._readable)

    def step(self, rows: Array, actions: Array) -> Results:
        check_floats(actions)
        before = self.position(self._read(rows))
        try:
            self._simulations.advance(rows, actions, self.env.frame_skip)
        except libmujoco.SimulationError as error:
            raise about_row(error.rows[0], error) from None
        sim = self._read(rows)
        velocity = None if before is None else (self.position(sim) - before) / self.dt
        rewards, terminated, infos = self.outcome(sim, actions, velocity, self._constants_of(rows))
        never = self._never(rows)
        return self.observe(sim), rewards, never if terminated is None else terminated, never, infos

    def _start(self, rows: Array, seeds: Sequence[int | None], options: Sequence[Any]) -> Any:
        simulations = self._simulations
        simulations.clear(rows)
        qpos, qvel = simulations.field("qpos"), simulations.field("qvel")
        for row, seed in zip(rows.tolist(), seeds):
            if seed is not None or row not in self._rngs:
                self._rngs[row] = np.random.default_rng(seed)
            rng = self._rngs[row]
            self._drawn_from[row] = rng.bit_generator.state
            qpos[row], qvel[row] = self.draw_start(rng)
        simulations.forward(rows)
        sim = self._read(rows)
        return self.observe(sim), self.whereabouts(sim)

    def set_tasks(self, rows: Array, given: Sequence[Any]) -> None:
        check_dicts(given)
        if self._hooks.set_task is tasks.scale_mujoco:
            self._simulations.scale(rows, given)
        else:
            parts = [_split(task) for task in given]
            super().set_tasks(rows, [of_env for of_env, _ in parts])
            self._simulations.edit(rows, [of_model for _, of_model in parts])
        self._whole = Reading(self._simulations, slice(None), self._readable)

    def get_states(self, rows: Array) -> Array:
        return physics.get_states(self._simulations, rows)

    def _set_states(self, rows: Array, states: Array) -> Array:
        physics.set_states(self._simulations, rows, states)
        self._simulations.forward(rows, with_forces=True)
        return self.observe(self._read(rows))

    def hand_over(self, row: int, env: Any) -> None:
        """Put `env` into the state of `row`.

        The env first draws the episode's start again, since some envs keep it in attributes.
        """
        env.np_random.bit_generator.state = self._drawn_from[row]
        env.reset()
        env.np_random.bit_generator.state = self._rngs[row].bit_generator.state
        self._simulations.copy_to(row, env.model, env.data, env.frame_skip, with_forces=True)


def _split(task: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """Split a task for `set_attributes` into the env's attributes and the model's fields."""
    of_env = {name: value for name, value in task.items() if not name.startswith(_IN_MODEL)}
    names = task.keys() - of_env.keys()
    return of_env, {name.removeprefix(_IN_MODEL): task[name] for name in names}
