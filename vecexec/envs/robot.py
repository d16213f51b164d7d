"""`Robot`, which makes an MJCF file and a few NumPy functions into a meta-RL env."""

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
    """What the last step or reset has left behind, with a row for each simulation."""

    observations: Array  # the last good ones
    fields: dict[str, Array]  # what `reward` reads of `before`
    diverged: Array


class Robot(Twin, EzPickle):
    """The base class for a MuJoCo env with tasks.

    In a subclass, set `xml` and write `draw_task`, `observe` and `reward`. An instance is an
    ordinary Gymnasium env. After `register`, `vecexec.envs.batched` gives its batched twin, which
    steps many simulations in one call and gives the same results.

    For that, your methods work on many simulations at once. Their argument `sim` has the arrays of
    MuJoCo's `MjData` and `MjModel` with one row per simulation, so `sim.qpos` has the shape
    `(rows, nq)`. The result for one row must not depend on the other rows. So avoid matrix
    products, whose rounding depends on the number of rows. Keep no state in `self`, and draw random
    numbers only from `rng`.

    Args:
        timestep: The seconds of one step of the simulation, in place of the model's own. It is
            refused if `prepare` sets another.
        normalized_actions: Whether actions lie between -1 and 1, and are scaled to the ranges of
            the actuators.
        render_mode: None, "rgb_array", "depth_array" or "human".
        width: The width of a frame, in pixels.
        height: The height of a frame, in pixels.

    Attributes:
        xml: The path of an MJCF file, or the name of one of Gymnasium's, such as "swimmer.xml".
        frame_skip: The number of simulation steps in one step of the env.
        reset_noise: How far the default `draw_start` moves each position and velocity, at most.
        fields: The names of `MjData` arrays that your methods read only in some steps. The
            constructor finds those that they always read.
        model: MuJoCo's `MjModel`. Your methods must read the fields that a task scales from `sim`
            instead.
        init_qpos: The model's `qpos0`, before any task has scaled it.
        dt: The seconds of one step of the env.
    """

    xml: str | os.PathLike[str]
    frame_skip = 5
    reset_noise = 0.1
    fields: Sequence[str] = ()
    metadata = {"render_modes": ["rgb_array", "depth_array", "human"], "render_fps": 20}

    def __new__(cls, *args: Any, **kwargs: Any) -> Robot:
        """Remember the arguments of the subclass's constructor, so that pickle can call it."""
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
        """Draw one task. A subclass must define this.

        Args:
            rng: The generator to draw from.

        Returns:
            A dict of numbers and arrays, with the same keys and shapes for every task. `reward`,
            `ended` and `draw_start` get its entries as floats.
        """
        raise NotImplementedError(f"{type(self).__name__} must define draw_task(rng).")

    def observe(self, sim: Any) -> Array:
        """Compute the observations. A subclass must define this.

        Args:
            sim: MuJoCo's arrays, with one row per simulation. They are read-only.

        Returns:
            An array of shape `(rows, size)`.
        """
        raise NotImplementedError(f"{type(self).__name__} must define observe(sim).")

    def reward(self, sim: Any, before: Any, actions: Array, task: Any) -> Any:
        """Compute the rewards of a step. A subclass must define this.

        Args:
            sim: MuJoCo's arrays after the step, with one row per simulation.
            before: The same arrays before the step.
            actions: The controls, clipped to the actuators' ranges, of shape `(rows, actuators)`.
            task: A dict like those of `draw_task`, whose entries have one row per simulation.

        Returns:
            An array of shape `(rows,)`, or a pair of that and a dict of arrays with one row per
            simulation. The dict becomes the step's infos.
        """
        raise NotImplementedError(f"{type(self).__name__} must define reward(sim, before, ...).")

    def ended(self, sim: Any, task: Any) -> Any:
        """Say which episodes terminate after a step. By default, none does.

        Args:
            sim: MuJoCo's arrays after the step, with one row per simulation.
            task: A dict like those of `draw_task`, whose entries have one row per simulation.

        Returns:
            Booleans of shape `(rows,)`.
        """
        return False

    def physics(self, task: Any) -> Mapping[str, Any]:
        """Say how a task changes the model. By default, it changes nothing.

        Args:
            task: One task.

        Returns:
            Factors as `vecexec.tasks.scale_mujoco` takes them, such as `{"body_mass": 1.2}`. A task
            cannot scale `opt.timestep`, `actuator_ctrlrange` or a field of integers.
        """
        return {}

    def draw_start(self, rng: np.random.Generator, task: Any) -> tuple[Array, Array]:
        """Draw the start of one episode.

        By default, `qpos` is `init_qpos` and `qvel` is 0, both plus uniform noise of up to
        `reset_noise`.

        Args:
            rng: The generator to draw from.
            task: The episode's task.

        Returns:
            The first `qpos` and the first `qvel`.
        """
        noise = self.reset_noise
        qpos = self.init_qpos + rng.uniform(-noise, noise, self.model.nq)
        return qpos, rng.uniform(-noise, noise, self.model.nv)

    def prepare(self, model: Any) -> None:
        """Look up ids in the model, or edit it, before any other method of yours is called.

        An edit acts as if the model had been compiled with the new value, or the constructor raises
        a `ValueError`. You need not call `mj_setConst`. This method may be called more than once,
        each time with a new model.

        Args:
            model: The `MjModel`, which you may change in place.
        """

    @classmethod
    def register(cls, env_id: str, max_episode_steps: int | None = 200, **kwargs: Any) -> None:
        """Register this class with Gymnasium, and for `vecexec.envs.batched`.

        Args:
            env_id: The new id, such as "SwimmerGoal-v0".
            max_episode_steps: The time limit of an episode, or None for no limit.
            **kwargs: Arguments for the constructor.
        """
        catalog.register(env_id, cls, max_episode_steps, kwargs)

    # Setting up

    @classmethod
    def check_batchable(cls) -> None:
        """Raise an `ImportError` if the installed MuJoCo is too old for the batched twin."""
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
        """Return the model for the batched twin, with listed contacts where that is safe.

        A subclass of one of our robots may change the model or read its contacts. So the mark
        `_has_stock_physics` counts only in the class that sets it, and is not inherited.
        """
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
        """The `MjData` of the single env, for hooks. The methods of a subclass must read `sim`."""
        self._check_is_single("self.data", "sim")
        return self._single.data

    def get_task(self) -> Any:
        """Return a copy of the task that the single env holds."""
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
        # The bounds get a row for each env, as NumPy is slow to broadcast short ones.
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
        """Compute all that follows from a newly written state, and return the observations."""
        self._simulations.forward(rows)
        observations = np.array(
            self.observe(Reading(self._simulations, rows, self._fields)), np.float64
        )
        self._keep(rows, observations)
        return observations

    def _readings(self, which: Any) -> tuple[Reading, Reading, dict[str, Array]]:
        """Return `sim`, `before` and `task` for `reward`. For a slice, they are reusable views."""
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
        # MuJoCo itself would notice a diverged state only at the start of the next step.
        if not (_is_sound(observations) and _is_finite(rewards)):
            diverged |= _unsound_rows(observations) | ~np.isfinite(rewards)
        if 1 in diverged.tobytes():  # a quicker `diverged.any()`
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
        """Start an episode.

        Args:
            seed: A seed for the generator that `draw_start` gets.
            options: With `{"init_state": state}`, the episode starts from that state, which is an
                array such as `vecexec.states.get_mujoco` returns.

        Returns:
            The first observation, and an empty dict.
        """
        gymnasium.Env.reset(self, seed=seed)
        observations = self._start(FIRST, [self.np_random])
        if options and INIT_STATE in options:
            observations = self._start_from(FIRST, [options[INIT_STATE]])
        if self.render_mode == "human":
            self.render()
        return observations[0], {}

    def step(self, action: Any) -> Results:
        """Apply an action for `frame_skip` steps of the simulation.

        If the simulation diverges, the episode is truncated with a reward of 0 and the last good
        observation, and `info["diverged"]` is true.

        Args:
            action: An array of shape `(actuators,)`.

        Returns:
            Gymnasium's five results: observation, reward, terminated, truncated and info.
        """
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
        """Set the positions and velocities of the joints, as in Gymnasium's MuJoCo envs."""
        self._start_from(FIRST, [np.concatenate([qpos, qvel, self.data.act])])

    def _get_obs(self) -> Array:
        observation: Array = self._last.observations[0].copy()
        return observation

    def render(self) -> Any:
        """Return a frame of shape `(height, width, 3)`, or `(height, width)` for "depth_array"."""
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
    """Return whether all values are below the size at which MuJoCo sees a divergence.

    This avoids `np.dot`, which would set BLAS's threads spinning on the cores that we need.
    """
    return bool(np.maximum.reduce(abs(values), None, initial=0) < _HUGE)


def _is_finite(values: Array) -> bool:
    return math.isfinite(np.add.reduce(values, None))


def _unsound_rows(values: Array) -> Array:
    unsound: Array = ~(abs(values) < _HUGE).all(1)
    return unsound


def _owned(values: Array) -> Array:
    """Return `values`, or a copy if it is a view, since the next step overwrites what it views."""
    return values if type(values) is np.ndarray and values.base is None else np.array(values)


def _without(values: Array, rows: Array) -> Array:
    """Return a copy of `values` with zeros where the mask `rows` is true."""
    values = np.array(values)
    values[rows] = 0
    return values
