"""Faster subclasses of Meta-World's 50 classes, whose results are the same bit for bit.

Each class keeps its own code for rewards and resets. We copy those methods and give the copies
other globals, so that they call the quick functions of `maths`. The stock classes are not changed.
The code that all classes share is replaced by the methods of `Base`.

A step is written as four phases, so that the engine can run each phase for all envs before the next
one.
"""

from __future__ import annotations

import copy
import functools
import math
import pickle
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import metaworld
import mujoco
import numpy as np
from metaworld.env_dict import ALL_V3_ENVIRONMENTS
from metaworld.sawyer_xyz_env import SawyerXYZEnv
from metaworld.utils import reward_utils
from metaworld.utils.reward_utils import hamacher_product

from vecexec._util.libmujoco import unclocked
from vecexec._util.trees import Array
from vecexec.adapters.metaworld import maths, models

_UPRIGHT = np.array([1.0, 0.0, 1.0, 0.0])  # the orientation that the hand is held in
_XZ = slice(0, 3, 2)
_GOALS = 50  # of each class in a benchmark

Phases = Sequence[Callable[[Array], None]]


def _long_tail(distance: float, low: float, high: float, margin: float) -> Any:
    return maths.tolerance(distance, (low, high), margin, "long_tail")


class Base(SawyerXYZEnv):  # type: ignore[misc]
    """Faster forms of the methods that all classes share.

    In a subclass, Python looks for a method in the task's class first, then here, and then in
    Meta-World's own base class.
    """

    _prev_obs: Array
    _scored: Any = None  # an action, its reward and its info, until `step` hands them out
    _skips_settling = 0  # how many of the next calls of `_reset_hand` skip the simulation

    def __init__(self, **kwargs: Any) -> None:
        self._renders = kwargs.get("render_mode") is not None
        super().__init__(**kwargs)

    def _initialize_simulation(self) -> tuple[Any, Any]:
        if self._renders:
            model, data = super()._initialize_simulation()
        else:
            model = copy.copy(models.undrawn(self.fullpath))
            data = mujoco.MjData(model)
        self._follow(model, data)
        return model, data

    def _follow(self, model: Any, data: Any) -> None:
        """Keep views of the simulation's arrays, since MuJoCo's look-ups by name are slow."""
        self._settler = models.Settler(model, data)
        self.get_body_com = body = functools.cache(lambda name: data.body(name).xpos)
        self._site = functools.cache(lambda name: data.site(name).xpos)
        self._hand, self._claws = body("hand"), (body("rightclaw"), body("leftclaw"))
        self._fingers = self._site("rightEndEffector"), self._site("leftEndEffector")
        self._pads = data.geom("leftpad_geom").id, data.geom("rightpad_geom").id
        self._inputs = data.mocap_pos[0], data.mocap_quat[0], data.ctrl

    @property
    def tcp_center(self) -> Array:
        right, left = self._fingers
        center: Array = (right + left) * 0.5
        return center

    def _get_site_pos(self, site_name: str) -> Any:
        return self._site(site_name).copy()

    def touching_object(self, object_geom_id: int) -> Any:
        contacts, forces = self.data.contact, dict.fromkeys(self._pads, 0)
        for index, geoms in enumerate(contacts.geom.tolist()):
            if object_geom_id in geoms:
                for pad in forces.keys() & geoms:
                    forces[pad] += self.data.efc_force[contacts.efc_address[index]]
        left, right = forces.values()
        return left > 0 and right > 0

    def _gripper_caging_reward(
        self,
        action: Array,
        obj_pos: Array,
        obj_radius: float,
        pad_success_thresh: float,
        object_reach_radius: float,
        xz_thresh: float,
        desired_gripper_effort: float = 1.0,
        high_density: bool = False,
        medium_density: bool = False,
    ) -> Any:
        """Do the stock method's arithmetic on floats, without its dozen small arrays."""
        start, tcp = self.obj_init_pos, self.tcp_center
        sides = []
        for pad in ("leftpad", "rightpad"):
            y = self.get_body_com(pad).item(1)
            distance = abs(y - obj_pos.item(1))
            margin = abs(abs(y - start.item(1)) - pad_success_thresh)
            sides.append(_long_tail(distance, obj_radius, pad_success_thresh, margin))
        distance = maths.norm(tcp[_XZ] - obj_pos[_XZ])
        margin = maths.norm(start[_XZ] - self.init_tcp[_XZ]) - xz_thresh
        caging_xz = _long_tail(distance, 0, xz_thresh, margin)
        caging = hamacher_product(hamacher_product(*sides), caging_xz)
        closed = min(max(0, action[-1]), desired_gripper_effort) / desired_gripper_effort
        reward = hamacher_product(caging, closed if caging > 0.97 else 0.0)
        if high_density:
            return (reward + caging) / 2
        if medium_density:
            distance = maths.norm(obj_pos - tcp)
            margin = abs(maths.norm(start - self.init_tcp) - object_reach_radius)
            return (reward + _long_tail(distance, 0, object_reach_radius, margin)) / 2
        return reward

    def _get_curr_obs_combined_no_goal(self) -> Array:
        positions, quaternions = self._get_pos_objects(), self._get_quat_objects()
        right, left = self._claws
        frame = np.zeros(18)
        frame[:3] = self._hand
        gap = right - left
        frame[3] = min(math.sqrt(gap.dot(gap)) / 0.1, 1.0)
        frame[4:7], frame[7:11] = positions[:3], quaternions[:4]
        if len(positions) > 3 and len(quaternions) > 4:
            frame[11:14], frame[14:] = positions[3:], quaternions[4:]
        return frame

    def _get_obs(self) -> Array:
        observation = np.zeros(39)
        observation[18:36] = self._prev_obs
        observation[:18] = self._prev_obs = self._get_curr_obs_combined_no_goal()
        if not self._partially_observable:
            observation[36:] = self._get_pos_goal()
        return observation

    def step_phases(self, action: Any) -> Phases:
        """Return the four parts of a step. Once they have run, `step(action)` only returns results.

        For an unusual step, such as one whose action is a list, return no parts. The stock code
        then converts the action or raises its own error.
        """
        is_usual = (
            type(action) is np.ndarray
            and action.shape == (4,)
            and self._set_task_called
            and not self._did_see_sim_exception
            and self.curr_path_length < self.max_path_length
        )
        return (self._aim, self._simulate, self._observe, self._score) if is_usual else ()

    def _aim(self, action: Array) -> None:
        position, orientation, controls = self._inputs
        position += np.minimum(np.maximum(action[:3], -1.0), 1.0) * self.action_scale
        np.minimum(np.maximum(position, self.mocap_low), self.mocap_high, out=position)
        orientation[:] = _UPRIGHT
        controls[0], controls[1] = action[3], -action[3]

    def _simulate(self, action: Array) -> None:
        """Run the physics.

        The stock step also moves the sites of goals here. We leave that out, since `mj_forward`
        moves them back.
        """
        unclocked(mujoco.mj_step, self.model, self.data, self.frame_skip)
        mujoco.mj_rnePostConstraint(self.model, self.data)  # for `data.cfrc_ext`
        unclocked(mujoco.mj_forward, self.model, self.data)
        self.curr_path_length += 1

    def _observe(self, action: Array) -> None:
        space = self.sawyer_observation_space
        self._last_stable_obs = np.minimum(np.maximum(self._get_obs(), space.low), space.high)

    def _score(self, action: Array) -> None:
        reward, info = self.evaluate_state(self._last_stable_obs, action)
        self._scored = action, reward, info

    def step(self, action: Any) -> Any:
        if self._scored is None or self._scored[0] is not action:
            phases = self.step_phases(action)
            if not phases:
                return super().step(action)
            for phase in phases:
                phase(action)
        (_, reward, info), self._scored = self._scored, None
        is_last = self.curr_path_length == self.max_path_length
        return self._last_stable_obs.copy(), reward, False, is_last, info

    def reset(self, seed: int | None = None, options: Any = None) -> Any:
        """Reset as the stock env does, but simulate the hand's way to its start only once.

        The stock reset lays out the scene twice. Only the first round's edits of the model last, so
        the hand need not move in that round.
        """
        if self._settler.model is not self.model or self._settler.data is not self.data:
            self._follow(self.model, self.data)
        self._scored = None
        self._skips_settling = max(self._skips_settling, 1)
        return super().reset(seed=seed, options=options)

    def _reset_hand(self, steps: int = 50) -> None:
        if self._skips_settling:
            self._skips_settling -= 1
            super()._reset_hand(0)
            return
        position, orientation, controls = self._inputs

        def hold_hand() -> None:
            position[:], orientation[:], controls[:] = self.hand_init_pos, _UPRIGHT, (-1, 1)

        self._settler.advance(hold_hand, steps - 1, self.frame_skip)
        super()._reset_hand(1)


def _with(module: types.ModuleType, **replaced: Any) -> Any:
    """Return a copy of `module` in which some names are replaced."""
    other = types.ModuleType(module.__name__)
    vars(other).update(vars(module) | replaced)
    return other


def _rebound(function: Any, replaced: Mapping[str, Any]) -> Any:
    """Return a copy of `function` in which the globals named in `replaced` have other values."""
    if isinstance(function, staticmethod):
        return staticmethod(_rebound(function.__func__, replaced))
    if function.__code__.co_name == "inner":  # a decorator that repeats `step`'s check for a task
        function = function.__closure__[0].cell_contents
    namespace = function.__globals__ | replaced
    defaults, closure = function.__defaults__, function.__closure__
    return types.FunctionType(function.__code__, namespace, None, defaults, closure)


@functools.cache
def env_class(name: str) -> Any:
    """Return the fast subclass of the Meta-World class `name`."""
    stock = ALL_V3_ENVIRONMENTS[name]
    fast = type(stock.__name__, (stock, Base), {"__module__": __name__})
    replaced = {
        stock.__name__: fast,  # some classes call their static methods by the class's name
        "np": _with(np, linalg=_with(np.linalg, norm=maths.norm), hstack=maths.hstack),
        "reward_utils": _with(reward_utils, tolerance=maths.tolerance),
        "tolerance": maths.tolerance,
        "Rotation": maths.rotation(),
    }
    for key, member in vars(stock).items():
        if isinstance(member, types.FunctionType | staticmethod) and not key.startswith("__"):
            setattr(fast, key, _rebound(member, replaced))
    return fast


class _GoalDrawer:
    """A mixin for an env that only draws goals. It skips the physics, on which no goal depends."""

    _last_rand_vec: Array
    reset_model: Any

    def draw_goals(self, generator: Any) -> list[Array]:
        self._freeze_rand_vec, self.seeded_rand_vec, self.np_random = False, True, generator
        self._skips_settling = 2 * _GOALS
        goals = []
        for _ in range(2 * _GOALS):  # a stock reset draws twice, and keeps the second
            self.reset_model()
            goals.append(self._last_rand_vec)
        return goals[1::2]

    def set_state(self, qpos: Array, qvel: Array) -> None:
        pass

    def _get_obs(self) -> None:
        pass


def _make_tasks(classes: Any, args_kwargs: Any, override: Any, seed: int | None = None) -> Any:
    """Draw the same tasks as Meta-World's function of this name, byte for byte."""
    generator = np.random if seed is None else np.random.RandomState(seed)
    tasks = []
    for name, arguments in args_kwargs.items():
        drawer = type(name, (_GoalDrawer, env_class(name)), {})()
        rest = {key: value for key, value in arguments["kwargs"].items() if key != "task_id"}
        for goal in drawer.draw_goals(generator):
            data = {**rest, "rand_vec": goal, "env_cls": classes[name], **override}
            tasks.append(metaworld.Task(name, pickle.dumps(data)))
    return tasks


def benchmark(kind: Any, **arguments: Any) -> Any:
    """Build the Meta-World benchmark `kind(**arguments)`, with our `_make_tasks`."""
    suite = object.__new__(kind)
    _rebound(kind.__init__, {"_make_tasks": _make_tasks})(suite, **arguments)
    return suite
