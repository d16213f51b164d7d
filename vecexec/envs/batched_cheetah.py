"""HalfCheetah with a target velocity or direction, on MuJoCo's threaded batch API."""

from __future__ import annotations

import copy
import os
import types
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box

from vecexec._base import checks, machine
from vecexec._base.trees import Array
from vecexec.envs.family import TaskFamily, quiet_mujoco
from vecexec.tasks import scale_mujoco

# As in HalfCheetah-v5.
_FRAME_SKIP, _CONTROL_COST, _RESET_NOISE = 5, 0.1, 0.1


def draw(goal: str, rng: np.random.Generator) -> dict[str, float]:
    return {goal: rng.uniform(0, 3) if goal == "velocity" else float(rng.choice([-1, 1]))}


def progress(goal: str, velocity: Any, target: Any) -> Any:
    return -abs(velocity - target) if goal == "velocity" else target * velocity


class BatchedHalfCheetah(TaskFamily):
    """`n` rows of `HalfCheetahVel` or `HalfCheetahDir`, for `vecexec.Batched`.

    `goal` is "velocity" or "direction". A task is a dict with that key. Its other keys scale the
    row's model, as for `vecexec.tasks.scale_mujoco`. Its `threads` are by default one per core, or
    one beside other shards. The solver's warm start begins anew with each step, and
    `warm_start=False` disables it.
    """

    def __init__(
        self, n: int, goal: str = "velocity", *, threads: int | None = None, warm_start: bool = True
    ) -> None:
        import mujoco
        from mujoco import rollout

        if goal not in ("velocity", "direction"):
            raise ValueError(f'goal must be "velocity" or "direction", got {goal!r}.')
        self.goal = goal
        self.threads = (
            min(n, machine.threads()) if threads is None else checks.integer("threads", threads)
        )
        assets = os.path.join(os.path.dirname(gymnasium.__file__), "envs", "mujoco", "assets")
        with quiet_mujoco():
            self._model = model = mujoco.MjModel.from_xml_path(
                os.path.join(assets, "half_cheetah.xml")
            )
        if not warm_start:
            model.opt.disableflags |= int(mujoco.mjtDisableBit.mjDSBL_WARMSTART)
        self._rollout = rollout.Rollout(nthread=self.threads if self.threads > 1 else 0)
        self._data = [mujoco.MjData(model) for _ in range(self.threads)]
        self._models = [model] * n
        self._task = [{goal: float(goal == "direction")}] * n
        self._targets = np.full(n, self._task[0][goal])
        self._durations = np.full(n, model.opt.timestep * _FRAME_SKIP)
        self._rngs: dict[int, np.random.Generator] = {}
        self.state = np.zeros((n, 1 + model.nq + model.nv))  # time, qpos, qvel
        self.single_observation_space = Box(-np.inf, np.inf, (model.nq + model.nv - 1,), np.float64)
        self.single_action_space = Box(-1.0, 1.0, (model.nu,), np.float32)

    def draw_task(self, rng: np.random.Generator) -> dict[str, float]:
        """`{"velocity": v}` or `{"direction": d}`, from `rng`."""
        return draw(self.goal, rng)

    def set_tasks(self, rows: Array, tasks: Sequence[Any]) -> None:
        """Give each of `rows` one of `tasks`."""
        models: dict[int, Any] = {}  # rows with one task share a model
        for row, task in zip(rows.tolist(), tasks):
            if not isinstance(task, Mapping):
                raise TypeError(f"a task must be a dict, got {checks.shown(task)}.")
            scales = {name: factor for name, factor in task.items() if name != self.goal}
            if scales and id(task) not in models:
                models[id(task)] = copy.copy(self._model)
                scale_mujoco(types.SimpleNamespace(model=models[id(task)]), scales)
            self._models[row] = model = models.get(id(task), self._model)
            self._durations[row] = model.opt.timestep * _FRAME_SKIP
            self._targets[row] = task.get(self.goal, self.goal == "direction")
            self._task[row] = dict(task)

    def reset(self, rows: Array, seeds: Sequence[int | None], options: Any) -> tuple[Array, Any]:
        """Start episodes in `rows`, from `seeds`. Return (len(rows), 17) observations and {}."""
        model = self._model
        for row, seed in zip(rows.tolist(), seeds):
            if seed is not None or row not in self._rngs:
                self._rngs[row] = np.random.default_rng(seed)
            rng = self._rngs[row]
            qpos = model.qpos0 + rng.uniform(-_RESET_NOISE, _RESET_NOISE, model.nq)
            self.state[row] = np.concatenate(
                [[0], qpos, _RESET_NOISE * rng.standard_normal(model.nv)]
            )
        return self.state[rows, 2:], {"x_position": self.state[rows, 1]}

    def step(self, rows: Array, actions: Array) -> tuple[Array, Array, Array, Array, Any]:
        """Apply `actions`, (len(rows), 6), to `rows`. Return a vector env's five results."""
        size, before = len(rows), self.state.take(rows, 0)
        models = self._models if size == len(self._models) else [self._models[r] for r in rows]
        frames = np.empty((size, _FRAME_SKIP, before.shape[1]))
        self._rollout.rollout(
            models,
            self._data,
            before,
            actions.astype(np.float64)[:, None].repeat(_FRAME_SKIP, 1),
            skip_checks=True,
            nstep=_FRAME_SKIP,
            state=frames,
            sensordata=np.empty((size, _FRAME_SKIP, self._model.nsensordata)),
        )
        self.state[rows] = after = frames[:, -1]
        velocity = (after[:, 1] - before[:, 1]) / self._durations[rows]
        squares = np.square(actions).sum(1)
        # In the precision of the stock env's product of scalars, which depends on NumPy's version.
        costs = _CONTROL_COST * squares.astype(type(_CONTROL_COST * squares[0]), copy=False)
        infos = {
            "x_position": after[:, 1],
            "x_velocity": velocity,
            "reward_forward": progress(self.goal, velocity, self._targets[rows]),
            "reward_ctrl": -costs,
        }
        never = np.zeros(size, bool)
        return after[:, 2:], infos["reward_forward"] + infos["reward_ctrl"], never, never, infos

    def close(self) -> None:
        """End its threads."""
        self._rollout.close()
