"""The twins of Gymnasium's MuJoCo envs of version 5. Infos are in the order of the single envs'."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from vecexec._util.trees import Array
from vecexec.envs.stock.base import clipped, squared
from vecexec.envs.stock.robot import Infos, Outcome, StockRobot

_WORLD = 1  # bodies to skip
_FREE = 6  # degrees of freedom of a torso, which no actuator drives


def _flat(array: Array) -> Array:
    return array.reshape(len(array), -1)


def _squares(array: Array) -> Array:
    sums: Array = np.add.reduce(np.square(array if array.ndim == 2 else _flat(array)), 1)
    return sums


def _lengths(vectors: Array) -> Array:
    """As `np.linalg.norm` gives for each, which takes a dot product."""
    lengths: Array = np.sqrt(np.vecdot(vectors, vectors))
    return lengths


def _between(values: Array, bounds: Any) -> Array:
    inside: Array = (bounds[0] < values) & (values < bounds[1])
    return inside


class _Runner(StockRobot):
    """It is rewarded for its speed, with a weight that a task may change."""

    attributes: ClassVar[Sequence[str]] = ("_forward_reward_weight",)

    def _qpos(self, sim: Any) -> Array:
        qpos: Array = sim.qpos[:, self.settings.observation_structure["skipped_qpos"] :]
        return qpos

    def observe(self, sim: Any) -> Array:
        return np.concatenate([self._qpos(sim), sim.qvel], 1)

    def _survival(self, is_healthy: Array) -> tuple[Array, Array | None]:
        """Its reward, and terminated."""
        ends = self.settings.terminate_when_unhealthy
        return is_healthy * self.settings.healthy_reward, ~is_healthy if ends else None


class HalfCheetah(_Runner):
    rows_per_thread = 2
    has_normal_speeds = True

    def position(self, sim: Any) -> Array:
        x: Array = sim.qpos[:, 0].copy()
        return x

    def whereabouts(self, sim: Any) -> Infos:
        return {"x_position": sim.qpos[:, 0]}

    def outcome(self, sim: Any, actions: Array, velocity: Any, constants: Any) -> Outcome:
        forward, effort = (
            constants[0] * velocity,
            self.settings.ctrl_cost_weight * _squares(actions),
        )
        terms = {"reward_forward": forward, "reward_ctrl": -effort}
        return forward - effort, None, {**self.whereabouts(sim), "x_velocity": velocity, **terms}


class Walker2d(HalfCheetah):
    has_normal_speeds = False

    def observe(self, sim: Any) -> Array:
        return np.concatenate([self._qpos(sim), clipped(sim.qvel, -10.0, 10.0)], 1)

    def whereabouts(self, sim: Any) -> Infos:
        rise = sim.qpos[:, 1] - self.env.init_qpos[1]
        return {"x_position": sim.qpos[:, 0], "z_distance_from_origin": rise}

    def _is_healthy(self, sim: Any) -> Array:
        is_upright = _between(sim.qpos[:, 2], self.settings.healthy_angle_range)
        return is_upright & _between(sim.qpos[:, 1], self.settings.healthy_z_range)

    def outcome(self, sim: Any, actions: Array, velocity: Any, constants: Any) -> Outcome:
        forward, effort = (
            constants[0] * velocity,
            self.settings.ctrl_cost_weight * _squares(actions),
        )
        survival, terminated = self._survival(self._is_healthy(sim))
        terms = {"reward_forward": forward, "reward_ctrl": -effort, "reward_survive": survival}
        infos = {**self.whereabouts(sim), "x_velocity": velocity, **terms}
        return forward + survival - effort, terminated, infos


class Hopper(Walker2d):
    def _is_healthy(self, sim: Any) -> Array:
        state = np.concatenate([sim.qpos[:, 2:], sim.qvel], 1)
        is_calm = np.logical_and.reduce(_between(state, self.settings.healthy_state_range), 1)
        healthy: Array = is_calm & super()._is_healthy(sim)
        return healthy


class _OnPlane(_Runner):
    """It moves along x and y."""

    def whereabouts(self, sim: Any) -> Infos:
        place = {"x_position": sim.qpos[:, 0], "y_position": sim.qpos[:, 1]}
        return {**place, **self._more_whereabouts(sim), "distance_from_origin": self._distance(sim)}

    def _more_whereabouts(self, sim: Any) -> Infos:
        return {}

    def _distance(self, sim: Any) -> Array:
        return _lengths(sim.qpos[:, :2])

    def _motion(self, sim: Any, velocity: Array) -> Infos:
        return {**self.whereabouts(sim), "x_velocity": velocity[:, 0], "y_velocity": velocity[:, 1]}


class Swimmer(_OnPlane):
    rows_per_thread = 4

    def position(self, sim: Any) -> Array:
        xy: Array = sim.qpos[:, :2].copy()
        return xy

    def outcome(self, sim: Any, actions: Array, velocity: Any, constants: Any) -> Outcome:
        forward = constants[0] * velocity[:, 0]
        effort = self.settings.ctrl_cost_weight * _squares(actions)
        terms = {"reward_forward": forward, "reward_ctrl": -effort}
        return forward - effort, None, {**self._motion(sim, velocity), **terms}


class Ant(_OnPlane):
    fields = ("xpos", "cfrc_ext")
    has_normal_speeds = True

    def _forces(self, sim: Any) -> Array:
        return clipped(sim.cfrc_ext, *self.settings.contact_force_range)

    def observe(self, sim: Any) -> Array:
        if not self.settings.include_cfrc_ext_in_observation:
            return super().observe(sim)
        return np.concatenate([self._qpos(sim), sim.qvel, _flat(self._forces(sim)[:, _WORLD:])], 1)

    def position(self, sim: Any) -> Array:
        xy: Array = sim.xpos[:, self.body(self.settings.main_body), :2].copy()
        return xy

    def outcome(self, sim: Any, actions: Array, velocity: Any, constants: Any) -> Outcome:
        settings, height = self.settings, sim.qpos[:, 2]
        lowest, highest = settings.healthy_z_range
        is_finite = np.isfinite(np.concatenate([sim.qpos, sim.qvel], 1)).all(1)
        survival, terminated = self._survival(is_finite & (lowest <= height) & (height <= highest))
        forward, effort = (
            constants[0] * velocity[:, 0],
            settings.ctrl_cost_weight * _squares(actions),
        )
        contact = settings.contact_cost_weight * _squares(self._forces(sim))
        terms = {"reward_forward": forward, "reward_ctrl": -effort, "reward_contact": -contact}
        infos = {**self._motion(sim, velocity), **terms, "reward_survive": survival}
        return forward + survival - (effort + contact), terminated, infos


class Humanoid(_OnPlane):
    _OBSERVED = {"cinert": _WORLD, "cvel": _WORLD, "qfrc_actuator": _FREE, "cfrc_ext": _WORLD}
    fields = ("xipos", "ten_length", "ten_velocity", *_OBSERVED)

    def observe(self, sim: Any) -> Array:
        parts = [self._qpos(sim), sim.qvel]
        for name, skipped in self._OBSERVED.items():
            if getattr(self.settings, f"include_{name}_in_observation") is True:
                parts.append(_flat(getattr(sim, name)[:, skipped:]))
        return np.concatenate(parts, 1)

    def position(self, sim: Any) -> Array | None:
        """Of the centre of mass."""
        masses = np.ascontiguousarray(sim.body_mass)
        moments = np.einsum("nb,nbj->nj", masses, sim.xipos)
        xy: Array = moments[:, :2] / np.add.reduce(masses, 1)[:, None]
        return xy

    def _more_whereabouts(self, sim: Any) -> Infos:
        return {"tendon_length": sim.ten_length, "tendon_velocity": sim.ten_velocity}

    def outcome(self, sim: Any, actions: Array, velocity: Any, constants: Any) -> Outcome:
        settings = self.settings
        survival, terminated = self._survival(_between(sim.qpos[:, 2], settings.healthy_z_range))
        forward = constants[0] * velocity[:, 0]
        effort = settings.ctrl_cost_weight * _squares(sim.ctrl)
        contact = settings.contact_cost_weight * _squares(sim.cfrc_ext)
        contact = clipped(contact, *settings.contact_cost_range)
        terms = {"reward_forward": forward, "reward_ctrl": -effort, "reward_contact": -contact}
        infos = {**self._motion(sim, velocity), "reward_survive": survival, **terms}
        return forward + survival - (effort + contact), terminated, infos


class HumanoidStandup(Humanoid):
    attributes = ()

    def position(self, sim: Any) -> None:
        return None

    def whereabouts(self, sim: Any) -> Infos:
        place = {"x_position": sim.qpos[:, 0], "y_position": sim.qpos[:, 1]}
        rise = sim.qpos[:, 2] - self.env.init_qpos[2]
        return {**place, "z_distance_from_origin": rise, **self._more_whereabouts(sim)}

    def outcome(self, sim: Any, actions: Array, velocity: Any, constants: Any) -> Outcome:
        settings = self.settings
        height = sim.qpos[:, 2] / self.env.model.opt.timestep
        effort = settings.ctrl_cost_weight * _squares(sim.ctrl)
        impact = settings.impact_cost_weight * _squares(sim.cfrc_ext)
        impact = clipped(impact, *settings.impact_cost_range)
        terms = {"reward_linup": height, "reward_quadctrl": -effort, "reward_impact": -impact}
        return height - effort - impact + 1, None, {**self.whereabouts(sim), **terms}


class InvertedPendulum(StockRobot):
    rows_per_thread = 4

    def observe(self, sim: Any) -> Array:
        return np.concatenate([sim.qpos, sim.qvel], 1)

    def outcome(self, sim: Any, actions: Array, velocity: Any, constants: Any) -> Outcome:
        state = self.observe(sim)
        stands = np.isfinite(state).all(1) & (abs(state[:, 1]) <= 0.2)
        return stands, ~stands, {"reward_survive": stands.astype(int)}


class InvertedDoublePendulum(StockRobot):
    rows_per_thread = 4
    fields = ("site_xpos", "qfrc_constraint")
    has_normal_speeds = True

    def observe(self, sim: Any) -> Array:
        cart, angles = sim.qpos[:, :1], sim.qpos[:, 1:]
        speeds_and_force = np.concatenate([sim.qvel, sim.qfrc_constraint[:, :1]], 1)
        parts = cart, np.sin(angles), np.cos(angles), clipped(speeds_and_force, -10.0, 10.0)
        return np.concatenate(parts, 1)

    def outcome(self, sim: Any, actions: Array, velocity: Any, constants: Any) -> Outcome:
        x, height = sim.site_xpos[:, 0, 0], sim.site_xpos[:, 0, 2]  # of the tip
        fell = height <= 1
        survival = self.settings.healthy_reward * ~fell
        distance = 0.01 * squared(x) + squared(height - 2)
        speed = 0.001 * squared(sim.qvel[:, 1]) + 0.005 * squared(sim.qvel[:, 2])
        costs = {"distance_penalty": -distance, "velocity_penalty": -speed}
        return survival - distance - speed, fell, {"reward_survive": survival, **costs}


class Reacher(StockRobot):
    rows_per_thread = 4
    fields = ("xpos",)

    def draw_start(self, rng: np.random.Generator) -> tuple[Array, Array]:
        qpos = self.env.init_qpos + rng.uniform(-0.1, 0.1, len(self.env.init_qpos))
        qpos[-2:] = rng.uniform(-0.2, 0.2, 2)  # the target
        while np.linalg.norm(qpos[-2:]) >= 0.2:
            qpos[-2:] = rng.uniform(-0.2, 0.2, 2)
        qvel = self.env.init_qvel + rng.uniform(-0.005, 0.005, len(self.env.init_qvel))
        qvel[-2:] = 0
        return qpos, qvel

    def _miss(self, sim: Any) -> Array:
        miss: Array = sim.xpos[:, self.body("fingertip")] - sim.xpos[:, self.body("target")]
        return miss

    def observe(self, sim: Any) -> Array:
        angles, target = sim.qpos[:, :2], sim.qpos[:, 2:]
        parts = np.cos(angles), np.sin(angles), target, sim.qvel[:, :2], self._miss(sim)[:, :2]
        return np.concatenate(parts, 1)

    def outcome(self, sim: Any, actions: Array, velocity: Any, constants: Any) -> Outcome:
        distance = -_lengths(self._miss(sim)) * self.settings.reward_dist_weight
        effort = -_squares(actions) * self.settings.reward_control_weight
        return distance + effort, None, {"reward_dist": distance, "reward_ctrl": effort}


class Pusher(StockRobot):
    rows_per_thread = 4
    fields = ("xpos",)

    def draw_start(self, rng: np.random.Generator) -> tuple[Array, Array]:
        qpos = self.env.init_qpos.copy()
        qpos[-4:] = 0  # the object, and the goal
        while np.linalg.norm(qpos[-4:-2]) <= 0.17:
            qpos[-4:-2] = rng.uniform(-0.3, 0), rng.uniform(-0.2, 0.2)
        qvel = self.env.init_qvel + rng.uniform(-0.005, 0.005, len(self.env.init_qvel))
        qvel[-4:] = 0
        return qpos, qvel

    def _places(self, sim: Any) -> list[Array]:
        return [sim.xpos[:, self.body(name)] for name in ("tips_arm", "object", "goal")]

    def observe(self, sim: Any) -> Array:
        return np.concatenate([sim.qpos[:, :7], sim.qvel[:, :7], *self._places(sim)], 1)

    def outcome(self, sim: Any, actions: Array, velocity: Any, constants: Any) -> Outcome:
        hand, thing, goal = self._places(sim)
        distance = -_lengths(thing - goal) * self.settings.reward_dist_weight
        effort = -_squares(actions) * self.settings.reward_control_weight
        reach = -_lengths(thing - hand) * self.settings.reward_near_weight
        infos = {"reward_dist": distance, "reward_ctrl": effort, "reward_near": reach}
        return distance + effort + reach, None, infos
