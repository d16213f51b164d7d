"""The twins of Gymnasium's classic-control envs.

Where a Python float meets a float32, NumPy computes in float32, but where a `np.float64` does, in
float64. The envs with continuous actions therefore ask for the types of their constants.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from gymnasium.envs.classic_control import pendulum

from vecexec import states, tasks
from vecexec._engine.hooks import Hooks
from vecexec._engine.stand_in import CannotServe
from vecexec._util import trees
from vecexec._util.trees import Array
from vecexec.envs.family import about_row
from vecexec.envs.stock.base import StockTwin, check_floats, clipped, squared
from vecexec.envs.twins import Results
from vecexec.errors import USER_ERRORS

_AHEAD = 32  # starts that a row draws at once, as one call costs more than a step of 50 rows


class _Classic(StockTwin):
    """`_state` has the entries of the envs' `state` along its first axis, and a column per env."""

    hooks = {
        "set_task": [tasks.set_attributes],
        "init_state": [states.set_classic],
        "get_state": [states.get_classic],
    }
    fewest_rows = 3
    bounds: tuple[Any, Any]  # of the uniform distribution of a start
    draws: int  # numbers for one start. Any further entries of the state are 0.
    entries: int  # of the state
    env_entries: int | None = None  # if the last ones are only the twin's
    start_dtype: Any = np.float64

    def __init__(self, env: Any, size: int, threads: int, hooks: Hooks) -> None:
        super().__init__(env, size, threads, hooks)
        self._state = np.zeros((self.entries, size))
        self._ahead: dict[int, list[list[float]]] = {}  # each row's next starts, the first last
        self._choices = getattr(env.action_space, "n", None)

    def move(self, state: Array, actions: Array, constants: Any) -> tuple[Any, Any]:
        """Change `state` in place. Return the rewards, and terminated or else None."""
        raise NotImplementedError

    def observe(self, state: Array) -> Any:
        """The entries of the observations."""
        return state

    def step(self, rows: Array, actions: Array) -> Results:
        if self._choices is None:
            check_floats(actions)
        elif actions.dtype.kind != "i" or not trees.are_indices(actions, self._choices):
            raise CannotServe(f"an action is no signed integer in {self.env.action_space}")
        if len(rows) == self.size:
            state = self._state
            rewards, terminated = self.move(state, actions, self._all_constants)
        else:
            state = self._state.take(rows, 1)
            rewards, terminated = self.move(state, actions, self._constants_of(rows))
            self._state[:, rows] = state
        never = self._never(rows)
        return (
            self.observe(state).T,
            rewards,
            never if terminated is None else terminated,
            never,
            {},
        )

    def _start(self, rows: Array, seeds: Sequence[int | None], options: Sequence[Any]) -> Any:
        starts = []
        for row, seed, given in zip(rows.tolist(), seeds, options):
            ahead = self._ahead.get(row)
            if ahead and seed is None and not given:
                starts.append(ahead.pop())
            else:
                starts.append(self._draw(row, seed, given))
        state = np.array(starts, self.start_dtype).T
        self._state[:, trees.index_of(rows)] = state
        return self.observe(state).T, {}

    def _draw(self, row: int, seed: int | None, options: Any) -> list[float]:
        """A row that gets a seed will often get another for its next episode, so it draws one."""
        if seed is not None or row not in self._rngs:
            self._rngs[row], self._ahead[row] = np.random.default_rng(seed), []
        rng = self._rewound(row)
        if options:
            try:
                self.env.np_random = rng
                self.env.reset(options=options)
            except USER_ERRORS as error:
                raise about_row(row, error) from None
            return list(self.env.state)
        drawn = rng.uniform(*self.bounds, (_AHEAD if seed is None else 1, self.draws))
        rest = [0.0] * (self.entries - self.draws)
        self._ahead[row] = [start + rest for start in drawn[::-1].tolist()]
        return self._ahead[row].pop()

    def _rewound(self, row: int) -> np.random.Generator:
        """The row's generator, as it would be without the starts that were drawn ahead."""
        rng: Any = self._rngs[row]
        if unused := len(self._ahead[row]):
            rng.bit_generator.advance(-unused * self.draws)
            self._ahead[row] = []
        return self._rngs[row]

    def get_states(self, rows: Array) -> Array:
        return self._state[: self.env_entries].T[rows]

    def _set_states(self, rows: Array, states: Array) -> Array:
        self._state[: self.env_entries, rows] = states.T
        observations: Array = self.observe(self._state[:, rows]).T
        return observations

    def hand_over(self, row: int, env: Any) -> None:
        env.np_random.bit_generator.state = self._rewound(row).bit_generator.state
        state = self._state[:, row]
        as_start = state.astype(self.start_dtype)
        env.state = as_start if (as_start == state).all() else state.copy()


def _require(env: Any, **values: Any) -> None:
    for name, value in values.items():
        if not np.array_equal(getattr(env, name), value):
            raise CannotServe(f"{name} is not {value!r}")


def _python(number: Any) -> Any:
    """For a constant that must leave a float32 as it is."""
    if type(number) not in (float, int):
        raise CannotServe(f"a limit is a {type(number).__name__}, and no Python number")
    return number


class CartPole(_Classic):
    attributes = (
        *("gravity", "masscart", "masspole", "total_mass", "length", "polemass_length"),
        *("force_mag", "tau", "x_threshold", "theta_threshold_radians"),
    )
    bounds, draws, entries = (-0.05, 0.05), 4, 4

    def __init__(self, env: Any, size: int, threads: int, hooks: Hooks) -> None:
        super().__init__(env, size, threads, hooks)
        self._punishes_falls = vars(env)["_sutton_barto_reward"]

    def constants(self, env: Any) -> Sequence[Any]:
        _require(env, kinematics_integrator="euler")
        pole = env.masspole, env.length, env.polemass_length
        limits = env.x_threshold, env.theta_threshold_radians
        return -env.force_mag, env.force_mag, env.gravity, env.total_mass, *pole, *limits, env.tau

    def move(self, state: Array, actions: Array, constants: Any) -> tuple[Any, Any]:
        left, right, gravity, mass, pole_mass, length, moment, x_limit, angle_limit, dt = constants
        x, speed, angle, spin = state[0], state[1], state[2], state[3]
        cos, sin = np.cos(angle), np.sin(angle)
        push = (np.where(actions, right, left) + moment * (spin * spin) * sin) / mass
        turn = (gravity * sin - cos * push) / (length * (4 / 3 - pole_mass * (cos * cos) / mass))
        state += dt * np.array([speed, push - moment * turn * cos / mass, spin, turn])
        fell = (abs(x) > x_limit) | (abs(angle) > angle_limit)
        return np.where(fell, -1.0, 0.0) if self._punishes_falls else 1.0, fell


class Pendulum(_Classic):
    attributes = ("g", "m", "l", "dt", "max_speed", "max_torque")
    draws, entries = 2, 2

    def __init__(self, env: Any, size: int, threads: int, hooks: Hooks) -> None:
        super().__init__(env, size, threads, hooks)
        high = np.array([pendulum.DEFAULT_X, pendulum.DEFAULT_Y])
        self.bounds = -high, high
        self._squared32 = _squaring_of_float32()

    def constants(self, env: Any) -> Sequence[Any]:
        pull, gain = 3 * env.g / (2 * env.l), 3.0 / (env.m * env.l**2)
        torques = -_python(env.max_torque), env.max_torque
        return pull, gain, type(gain) is float, *torques, -env.max_speed, env.max_speed, env.dt

    def move(self, state: Array, actions: Array, constants: Any) -> tuple[Any, Any]:
        pull, gain, gain_is_python, least, most, slowest, fastest, dt = constants
        angle, spin = state[0], state[1]
        torque = clipped(actions[:, 0], least, most)
        push = gain * torque
        if actions.dtype == np.float64:
            effort = squared(torque)
        else:
            torque = torque.astype(np.float32)
            push = np.where(gain_is_python, gain.astype(np.float32) * torque, gain * torque)
            effort = self._squared32(torque)
        tilt = (angle + np.pi) % (2 * np.pi) - np.pi
        costs = squared(tilt) + 0.1 * squared(spin) + 0.001 * effort
        spin[:] = clipped(spin + (pull * np.sin(angle) + push) * dt, slowest, fastest)
        angle += spin * dt
        return -costs, None

    def observe(self, state: Array) -> Any:
        return np.array([np.cos(state[0]), np.sin(state[0]), state[1]])


@functools.cache
def _squaring_of_float32() -> Callable[[Array], Array]:
    """What `x ** 2` gives for each float32. On some CPUs, NumPy has another `pow` for arrays."""

    def at_once(values: Array) -> Array:
        squares: Array = np.power(values, np.full(len(values), 2, np.float32))
        return squares

    def one_by_one(values: Array) -> Array:
        return np.array([value**2 for value in values], np.float32)

    trial = np.linspace(0.01, 2, 20_000, dtype=np.float32)
    return at_once if np.array_equal(at_once(trial), one_by_one(trial)) else one_by_one


class MountainCar(_Classic):
    attributes = (
        *("force", "gravity", "max_speed", "min_position", "max_position"),
        *("goal_position", "goal_velocity"),
    )
    bounds, draws, entries = (-0.6, -0.4), 1, 2

    def constants(self, env: Any) -> Sequence[Any]:
        limits = -env.max_speed, env.max_speed, env.min_position, env.max_position
        return env.force, -env.gravity, *limits, env.goal_position, env.goal_velocity

    def move(self, state: Array, actions: Array, constants: Any) -> tuple[Any, Any]:
        force, gravity, slowest, fastest, wall, edge, goal, goal_speed = constants
        x, speed = state[0], state[1]
        push = (actions - 1) * force + np.cos(3 * x) * gravity
        speed[:] = clipped(speed + push, slowest, fastest)
        x[:] = clipped(x + speed, wall, edge)
        speed[(x == wall) & (speed < 0)] = 0.0
        return -1.0, (x >= goal) & (speed >= goal_speed)


class MountainCarContinuous(_Classic):
    """The env's state is float64 after a reset and float32 after a step, and a value that it clips
    becomes a Python float. So each value here is rounded in the rows in which it is *narrow*: a
    float32.

    A third entry of the state says whether the row has stepped.
    """

    attributes = ("power", "max_speed", "goal_position", "goal_velocity")
    bounds, draws, entries, env_entries = (-0.6, -0.4), 1, 3, 2
    fewest_rows = 12

    def constants(self, env: Any) -> Sequence[Any]:
        _require(env, min_action=-1.0, max_action=1.0)
        limits = env.max_speed, env.min_position, env.max_position
        goals = env.goal_position, env.goal_velocity
        return env.power, type(env.power) in (float, int), *map(_python, (*limits, *goals))

    def move(self, state: Array, actions: Array, constants: Any) -> tuple[Any, Any]:
        power, power_is_python, fastest, wall, edge, goal, goal_speed = constants
        x, speed, has_stepped = state[0], state[1], state[2] != 0
        action, power_is_python = actions[:, 0].astype(np.float64), power_is_python != 0

        force = clipped(action, -1.0, 1.0)
        is_free = force == action
        is_narrow = is_free & power_is_python & (actions.dtype == np.float32)
        as_push = _rounding(is_narrow)
        slope = 0.0025 * np.cos(_rounding(has_stepped)(3 * x))
        push = as_push(as_push(force * as_push(power)) - as_push(slope))

        speed_is_narrow = has_stepped & (is_narrow | (~is_free & power_is_python))
        as_speed, x_is_narrow = _rounding(speed_is_narrow), speed_is_narrow
        as_x, speed = as_speed, as_speed(speed + as_speed(push))
        if np.count_nonzero(too_fast := abs(speed) > as_speed(fastest)):
            speed = np.where(too_fast, np.copysign(fastest, speed), speed)
            x_is_narrow = speed_is_narrow | (has_stepped & too_fast)
            as_x, as_speed = _rounding(x_is_narrow), _rounding(speed_is_narrow & ~too_fast)

        x = as_x(x + as_x(speed))
        too_far, its_wall = x > as_x(edge), as_x(wall)
        if np.count_nonzero(too_far | (x <= its_wall)):
            speed[(x <= its_wall) & (speed < 0)] = 0.0
            as_x = _rounding(x_is_narrow & ~too_far & (x >= its_wall))
            x = np.where(too_far, edge, np.where(x < its_wall, wall, x))

        arrived = (x >= as_x(goal)) & (speed >= as_speed(goal_speed))
        state[:2], state[2] = np.array([x, speed], np.float32), True
        return 100.0 * arrived - squared(action) * 0.1, arrived

    def observe(self, state: Array) -> Any:
        return state[:2]

    def _draw(self, row: int, seed: int | None, options: Any) -> list[float]:
        return [*super()._draw(row, seed, options)[:2], False]

    def hand_over(self, row: int, env: Any) -> None:
        super().hand_over(row, env)
        env.state = env.state[:2].astype(np.float32 if env.state[2] else np.float64)


def _rounding(rows: Array) -> Callable[[Array], Array]:
    """To float32 in the rows of a mask. That gives what a sum or a product in float32 would."""
    count = np.count_nonzero(rows)
    if count == 0:
        return lambda values: values
    if count == len(rows):
        return lambda values: values.astype(np.float32).astype(np.float64)
    return lambda values: np.where(rows, values.astype(np.float32), values)


class Acrobot(_Classic):
    attributes = (
        *("LINK_MASS_1", "LINK_MASS_2", "LINK_LENGTH_1", "LINK_LENGTH_2", "LINK_MOI"),
        *("LINK_COM_POS_1", "LINK_COM_POS_2", "MAX_VEL_1", "MAX_VEL_2", "dt"),
    )
    bounds, draws, entries, start_dtype = (-0.1, 0.1), 4, 4, np.float32
    packages = ("gymnasium", "numpy")  # which has announced another dtype for the env's `np.append`

    def constants(self, env: Any) -> Sequence[Any]:
        _require(env, book_or_nips="book", torque_noise_max=0, AVAIL_TORQUE=[-1, 0, 1])
        m1, m2, length, inertia = env.LINK_MASS_1, env.LINK_MASS_2, env.LINK_LENGTH_1, env.LINK_MOI
        c1, c2 = env.LINK_COM_POS_1, env.LINK_COM_POS_2  # from each joint to its centre of mass
        of_both = m1 * c1**2, length**2 + c2**2, 2 * length * c2
        of_lower = c2**2, length * c2, m2 * c2**2 + inertia
        coriolis = m2 * length * c2, 2 * m2 * length * c2
        weights = (m1 * c1 + m2 * length) * 9.8, m2 * c2 * 9.8
        body = m2, inertia, *of_both, *of_lower, *coriolis, *weights
        return env.dt, env.MAX_VEL_1, env.MAX_VEL_2, *body

    def move(self, state: Array, actions: Array, constants: Any) -> tuple[Any, Any]:
        dt, fastest_1, fastest_2, *body = constants
        torque, half = actions - 1.0, dt / 2.0
        k1 = _swing(state, torque, body)
        k2 = _swing(state + half * k1, torque, body)
        k3 = _swing(state + half * k2, torque, body)
        k4 = _swing(state + dt * k3, torque, body)
        state += dt / 6.0 * (k1 + 2 * k2 + 2 * k3 + k4)
        angles = state[:2]
        while (beyond := abs(angles) > np.pi).any():
            angles[beyond] -= np.copysign(2 * np.pi, angles[beyond])
        state[2] = clipped(state[2], -fastest_1, fastest_1)
        state[3] = clipped(state[3], -fastest_2, fastest_2)
        is_up = -np.cos(state[0]) - np.cos(state[1] + state[0]) > 1.0
        return is_up - 1.0, is_up

    def observe(self, state: Array) -> Any:
        cos, sin = np.cos(state[:2]), np.sin(state[:2])
        return np.array([cos[0], sin[0], cos[1], sin[1], state[2], state[3]])


def _swing(state: Array, torque: Array, body: Sequence[Array]) -> Array:
    """The time derivative of the acrobot's state, as in Sutton and Barto's book."""
    m2, inertia, upper, reach, reach_bent, lower, lower_bent, lower_inertia, *rest = body
    centrifugal, coriolis, weight_1, weight_2 = rest
    angle_1, angle_2, spin_1, spin_2 = state[0], state[1], state[2], state[3]
    cos, sin = np.cos(angle_2), np.sin(angle_2)
    whole = upper + m2 * (reach + reach_bent * cos) + inertia + inertia
    coupling = m2 * (lower + lower_bent * cos) + inertia
    load_2 = weight_2 * np.cos(angle_1 + angle_2 - np.pi / 2)
    load_1 = -centrifugal * squared(spin_2) * sin - coriolis * spin_2 * spin_1 * sin
    load_1 = load_1 + weight_1 * np.cos(angle_1 - np.pi / 2) + load_2
    drive = torque + coupling / whole * load_1 - centrifugal * squared(spin_1) * sin - load_2
    turn_2 = drive / (lower_inertia - squared(coupling) / whole)
    return np.array([spin_1, spin_2, -(coupling * turn_2 + load_1) / whole, turn_2])
