"""`Robot`: an MJCF file and a few NumPy functions, as a single env and as a batched twin."""

from __future__ import annotations

import dataclasses
import math
import os
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium
import mujoco
import numpy as np
from gymnasium import spaces
from gymnasium.utils import EzPickle

from vecexec._engine.hooks import INIT_STATE
from vecexec._util import checks, rendering, scaling, trees
from vecexec._util.trees import Array
from vecexec.envs import catalog
from vecexec.envs.family import from_normalized
from vecexec.envs.physics import Many, One, Physics, check_batch, get_states, set_states
from vecexec.envs.readings import Reading, load_model, read_only
from vecexec.envs.try_out import try_out, with_infos
from vecexec.envs.twins import FIRST, Results, Twin, plain

_HUGE = mujoco.mjMAXVAL  # from where MuJoCo takes a simulation to have diverged


@dataclasses.dataclass
class _Last:
    """Each row as its last step or reset has left it."""

    observations: Array  # the last good ones
    fields: dict[str, Array]  # what `reward` reads of `before`
    diverged: Array


class Robot(Twin, EzPickle):
    """Subclass it, and write `draw_task`, `observe` and `reward`. An instance is a Gymnasium env.

    Those methods work on many simulations at once. `sim.qpos`, and any other array of `MjData` or
    `MjModel`, has one row for each. No row's result may depend on another's, which rules out
    matrix products: their rounding depends on the number of rows.

    Attributes:
        xml: the path of an MJCF file, or the name of one of Gymnasium's.
        frame_skip: steps of the simulation in one of the env.
        reset_noise: for the default `draw_start`.
        fields: names of `MjData` arrays that the methods read only now and then. Those that they
            read at every step are found without this.
        model: MuJoCo's. The methods may read of it what no task scales.
        data: MuJoCo's, of the single env, for hooks and not for the methods.
        init_qpos: the model's `qpos0`, before any task.
        dt: the seconds of one step.
    """

    xml: str | os.PathLike[str]
    frame_skip = 5
    reset_noise = 0.1
    fields: Sequence[str] = ()
    metadata = {"render_modes": ["rgb_array", "depth_array", "human"], "render_fps": 20}

    def __new__(cls, *args: Any, **kwargs: Any) -> Robot:
        """Notes the arguments of any subclass's constructor, from which pickle makes a new one."""
        robot = super().__new__(cls)
        EzPickle.__init__(robot, *args, **kwargs)
        return robot

    def __init__(
        self,
        *,
        timestep: float | None = None,
        normalized_actions: bool = False,
        render_mode: str | None = None,
        width: int = 480,
        height: int = 480,
    ) -> None:
        """`timestep` replaces the model's. `width` and `height` are those of `render`.

        With `normalized_actions`, actions are in ±1, and are scaled to the actuators' ranges.
        """
        self._timestep = None if timestep is None else checks.number("timestep", timestep, 1e-9)
        self._view = checks.integer("width", width), checks.integer("height", height)
        self._renderer: Any = None
        checks.integer("frame_skip", self.frame_skip)
        self._is_single = False
        self._load(())
        limited = self.model.actuator_ctrllimited.astype(bool)[:, None]
        self._low, self._high = np.where(
            limited, self.model.actuator_ctrlrange, [-np.inf, np.inf]
        ).T
        self._is_bounded = bool(limited.all())
        self.action_space = spaces.Box(self._low.astype("f"), self._high.astype("f"))
        self._normalizes = checks.flag("normalized_actions", normalized_actions)
        if self._normalizes:
            if not self._is_bounded:
                raise ValueError(
                    "normalized_actions needs a ctrlrange for each actuator, got none."
                )
            self.action_space = spaces.Box(-1, 1, self._low.shape)
        found = try_out(self, self._single)
        self.observation_space = spaces.Box(-np.inf, np.inf, (found.observations,), np.float64)
        self._fields, self._fields_before = found.fields, found.fields_before
        if Reading.needs_sensors(self._fields):
            self._load(sorted(self._fields))
        self.metadata = {**self.metadata, "render_fps": round(1 / self.dt)}
        super().__init__(render_mode)

    # What a subclass writes

    def draw_task(self, rng: np.random.Generator) -> Any:
        """One task: a dict of numbers and arrays, whose keys and shapes never change.

        The other methods get its entries as floats.
        """
        raise NotImplementedError(f"{type(self).__name__} must define draw_task(rng).")

    def observe(self, sim: Any) -> Array:
        """(rows, size) observations."""
        raise NotImplementedError(f"{type(self).__name__} must define observe(sim).")

    def reward(self, sim: Any, before: Any, actions: Array, task: Any) -> Any:
        """(rows,) rewards, or those and a dict of arrays, which become the infos.

        Args:
            before: `sim` as it was before the step.
            actions: (rows, actuators), clipped to their bounds.
            task: each of its entries with a row for each simulation.
        """
        raise NotImplementedError(f"{type(self).__name__} must define reward(sim, before, ...).")

    def ended(self, sim: Any, task: Any) -> Any:
        """(rows,) booleans: where the episode terminates."""
        return False

    def physics(self, task: Any) -> Mapping[str, Any]:
        """Factors for one task's model, as `vecexec.tasks.scale_mujoco` takes them."""
        return {}

    def draw_start(self, rng: np.random.Generator, task: Any) -> tuple[Array, Array]:
        """One episode's first `qpos` and `qvel`, under one task."""
        noise = self.reset_noise
        qpos = self.init_qpos + rng.uniform(-noise, noise, self.model.nq)
        return qpos, rng.uniform(-noise, noise, self.model.nv)

    def prepare(self, model: Any) -> None:
        """Look up indices in the model, or edit it, before any of the methods above is called."""

    @classmethod
    def register(cls, env_id: str, max_episode_steps: int | None = 200, **kwargs: Any) -> None:
        """Make `env_id` stand for `cls(**kwargs)` with that time limit, also for `batched`."""
        catalog.register(env_id, cls, max_episode_steps, kwargs)

    # Setting up

    @classmethod
    def check_batchable(cls) -> None:
        """Raise if this MuJoCo is too old for the batched twin."""
        check_batch()

    def _load(self, fields: Sequence[str]) -> None:
        self.model = load_model(self.xml, fields)
        if self._timestep is not None:
            self.model.opt.timestep = self._timestep
        if type(self).prepare is not Robot.prepare:
            scaling.edit_with(self.model, self.prepare)
        if self._timestep not in (None, self.model.opt.timestep):
            raise ValueError(
                f"timestep must be None, since {type(self).__name__}.prepare sets the time step to "
                f"{self.model.opt.timestep}, got {self._timestep}."
            )
        self.dt = self.model.opt.timestep * self.frame_skip
        self.init_qpos = self.model.qpos0.copy()
        self._single = One(self.model)
        self._simulations: Physics = self._single

    def _model_for_batch(self) -> Any:
        """A subclass may change the model or read its contacts, so this asks the class itself."""
        if not vars(type(self)).get("_has_stock_physics"):
            return self.model
        model = load_model(self.xml, sorted(self._fields), quick=True)
        model.opt.timestep = self.model.opt.timestep
        return model

    def _check_is_single(self, what: str, instead: str) -> None:
        if not self._is_single:
            raise RuntimeError(
                f"A robot's methods must not use {what}, as in the batched twin they serve many "
                f"simulations. Use their argument {instead}."
            )

    @property
    def data(self) -> Any:
        """MuJoCo's `MjData` of the single env."""
        self._check_is_single("self.data", "sim")
        return self._single.data

    def get_task(self) -> Any:
        """The task that the single env holds."""
        self._check_is_single("self.get_task()", "task")
        return super().get_task()

    def _widen(self, size: int, threads: int | None) -> None:
        super()._widen(size, threads)
        self._is_single = threads is None
        if threads is not None:
            if self._single.is_edited():
                raise ValueError(
                    f"{type(self).__name__} must edit its model in prepare(model), and not later, "
                    "as tasks scale from the values that it had then."
                )
            self._simulations.scale(FIRST, [{}])
            self._simulations = Many(self._model_for_batch(), size, threads, sorted(self._fields))
        # With a row for each env, as NumPy is slow to broadcast short ones.
        self._lows, self._highs = np.tile(self._low, (size, 1)), np.tile(self._high, (size, 1))
        self._task_views = {name: read_only(column[:]) for name, column in self._columns.items()}
        self._rngs: dict[int, np.random.Generator] = {}
        self._last = _Last(
            np.zeros((size, *(self.observation_space.shape or ()))),
            {name: self._simulations.field(name).copy() for name in self._fields_before},
            np.zeros(size, bool),
        )

    def _set_tasks(self, rows: Array, tasks: Sequence[Any]) -> None:
        super()._set_tasks(rows, tasks)
        self._scale(rows, [self.physics(task) for task in tasks])

    def _scale(self, rows: Array, factors: Sequence[Mapping[str, Any]]) -> None:
        self._simulations.scale(rows, factors)
        self._viewed: slice | None = None  # the model may have arrays per row now

    # Rows

    def _reset_rows(self, rows: Array, seeds: Sequence[int | None]) -> Array:
        rngs = []
        for row, seed in zip(rows.tolist(), seeds):
            if seed is not None or row not in self._rngs:
                self._rngs[row] = np.random.default_rng(seed)
            rngs.append(self._rngs[row])
        return self._start(rows, rngs)

    def _start(self, rows: Array, rngs: Sequence[np.random.Generator]) -> Array:
        tasks = [{name: column[row] for name, column in self._task_views.items()} for row in rows]
        positions, velocities = zip(*map(self.draw_start, rngs, tasks))
        self._simulations.clear(rows)
        self._simulations.field("qpos")[rows] = positions
        self._simulations.field("qvel")[rows] = velocities
        self._last.diverged[rows] = False
        return self._settle(rows)

    def _settle(self, rows: Array) -> Array:
        """After the state has been written. Return the observations."""
        self._simulations.forward(rows)
        observations = np.array(
            self.observe(Reading(self._simulations, rows, self._fields)), np.float64
        )
        self._keep(rows, observations)
        return observations

    def _readings(self, which: Any) -> tuple[Reading, Reading, dict[str, Array]]:
        """`sim`, `before` and `task`. Those of a slice are views, and serve step after step."""
        task = {name: read_only(column[which]) for name, column in self._columns.items()}
        before = Reading(self._simulations, which, self._last.fields)
        return Reading(self._simulations, which, self._fields), before, task

    def _keep(self, which: Any, observations: Array) -> None:
        self._last.observations[which] = observations
        for name, saved in self._last.fields.items():
            saved[which] = self._simulations.field(name)[which]

    def _step_rows(self, rows: Array, actions: Array) -> Results:
        which = trees.index_of(rows)
        if self._normalizes:
            actions = from_normalized(actions, self._low, self._high)
        actions = np.maximum(actions, self._lows[: len(rows)])
        np.minimum(actions, self._highs[: len(rows)], out=actions)
        diverged = self._last.diverged[which].copy()
        if not (_is_finite(actions) if self._is_bounded else _is_sound(actions)):
            diverged |= _unsound_rows(actions)
            actions[diverged] = 0.0
        if (failed := self._simulations.step(rows, actions, self.frame_skip)) is not None:
            diverged |= failed

        if type(which) is not slice or which != self._viewed:
            self._views = self._readings(which)
            self._viewed = which if type(which) is slice else None
        sim, before, task = self._views
        observations = np.asarray(self.observe(sim), np.float64)
        rewards, infos = with_infos(self.reward(sim, before, actions, task))
        terminated = np.zeros(len(rows), bool)
        if (ended := self.ended(sim, task)) is not False:
            terminated = terminated | ended
        # MuJoCo looks at a state only at the start of the next step.
        if not (_is_sound(observations) and _is_finite(rewards)):
            diverged |= _unsound_rows(observations) | ~np.isfinite(rewards)
        if 1 in diverged.tobytes():  # as `any`, quicker
            self._last.diverged[which] = diverged
            observations = np.where(diverged[:, None], self._last.observations[which], observations)
            rewards, terminated = _without(rewards, diverged), terminated & ~diverged
            infos = {name: _without(values, diverged) for name, values in infos.items()}
        rewards, infos = _owned(rewards), {name: _owned(each) for name, each in infos.items()}
        infos["diverged"] = diverged
        self._keep(which, observations)
        return observations, rewards, terminated, diverged, infos

    def _get_states(self, rows: Array) -> Array:
        return get_states(self._simulations, rows)

    def _set_states(self, rows: Array, states: Array) -> Array:
        set_states(self._simulations, rows, states)
        return self._settle(rows)

    def _hand_over(self, row: int, single: Any) -> None:
        assert isinstance(self._simulations, Many)
        self._simulations.copy_to(row, single.model, single.data, self.frame_skip)
        single.np_random.bit_generator.state = self._rngs[row].bit_generator.state
        ours, theirs = self._last, single._last
        theirs.observations[0], theirs.diverged[0] = ours.observations[row], ours.diverged[row]
        for name, saved in ours.fields.items():
            theirs.fields[name][0] = saved[row]

    # The single env

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Array, dict[str, Any]]:
        """Return the first observation, (size,), and no infos. `seed` decides the start."""
        gymnasium.Env.reset(self, seed=seed)
        observations = self._start(FIRST, [self.np_random])
        if options and INIT_STATE in options:
            observations = self._start_from(FIRST, [options[INIT_STATE]])
        if self.render_mode == "human":
            self.render()
        return observations[0], {}

    def step(self, action: Any) -> Results:
        """Apply `action`, (actuators,). Return Gymnasium's five results."""
        actions = np.asarray(action)[None]
        if actions.shape != (1, self.model.nu):
            raise ValueError(f"action must have shape ({self.model.nu},), got {actions.shape[1:]}.")
        observations, rewards, terminated, truncated, infos = self._step_rows(FIRST, actions)
        info = {name: plain(values[0]) for name, values in infos.items()}
        if self.render_mode == "human":
            self.render()
        return (
            observations[0].copy(),
            float(rewards[0]),
            bool(terminated[0]),
            bool(truncated[0]),
            info,
        )

    def set_state(self, qpos: Array, qvel: Array) -> None:
        """As Gymnasium's MuJoCo envs have it."""
        self._start_from(FIRST, [np.concatenate([qpos, qvel, self.data.act])])

    def _get_obs(self) -> Array:
        observation: Array = self._last.observations[0].copy()
        return observation

    def render(self) -> Any:
        """A frame of (height, width), with 3 channels unless it is of depth."""
        if self.render_mode is None:
            return None
        if self._renderer is None:
            from gymnasium.envs.mujoco.mujoco_rendering import MujocoRenderer

            limits, (width, height) = self.model.vis.global_, self._view
            limits.offwidth, limits.offheight = width, height
            camera = 0 if self.model.ncam else -1  # the model's first, or a free one
            self._renderer = MujocoRenderer(
                self.model, self.data, width=width, height=height, camera_id=camera
            )
        rendering.make_current(self._renderer)
        return self._renderer.render(self.render_mode)

    def close(self) -> None:
        """Free the renderer."""
        renderer, self._renderer = self._renderer, None
        if renderer is not None:
            rendering.free(renderer)

    def __getstate__(self) -> dict[str, Any]:
        return {**EzPickle.__getstate__(self), "task": self._task}

    def __setstate__(self, state: dict[str, Any]) -> None:
        EzPickle.__setstate__(self, state)
        self.set_task(state["task"])


def _is_sound(values: Array) -> bool:
    """Not through `np.dot`, which would set BLAS's threads spinning on the cores that we need."""
    return bool(np.maximum.reduce(abs(values), None, initial=0) < _HUGE)


def _is_finite(values: Array) -> bool:
    return math.isfinite(np.add.reduce(values, None))


def _unsound_rows(values: Array) -> Array:
    unsound: Array = ~(abs(values) < _HUGE).all(1)
    return unsound


def _owned(values: Array) -> Array:
    """Not a view of the simulations' arrays, which change."""
    return values if type(values) is np.ndarray and values.base is None else np.array(values)


def _without(values: Array, rows: Array) -> Array:
    """A copy with zeros in the rows of a mask."""
    values = np.array(values)
    values[rows] = 0
    return values
