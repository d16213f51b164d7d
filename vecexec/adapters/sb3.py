"""The engine as a Stable-Baselines3 `VecEnv`."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv

from vecexec._data.infos import as_table
from vecexec._engine import face, gym_compat
from vecexec._engine.messages import SAME_STEP
from vecexec.adapters import sb3_monitor
from vecexec.errors import EnvError
from vecexec.executor import Executor

__all__ = ["SB3VecEnv"]


class SB3VecEnv(VecEnv):  # type: ignore[misc]
    """A Stable-Baselines3 `VecEnv`, with the methods of `DummyVecEnv`.

    Args:
        env: as for `Executor`, so also `make_vec_env`'s list of factories.
        num_tasks, envs_per_task, max_path_length, settings: likewise, but no `autoreset_mode`.

    Attributes:
        executor: the `Executor` that it stands on.
    """

    def __init__(
        self,
        env: Any,
        num_tasks: int | None = None,
        envs_per_task: int = 1,
        max_path_length: int | None = None,
        **settings: Any,
    ) -> None:
        if "autoreset_mode" in settings:
            raise TypeError("autoreset_mode cannot be given: a VecEnv resets in the same step.")
        if max_path_length is not None:
            env = face.Adapted(env, functools.partial(sb3_monitor.adapt, max_path_length))
        self.executor = executor = Executor(
            env, num_tasks, envs_per_task, max_path_length, **settings
        )
        self._engine = face.engine_of(executor)
        super().__init__(
            executor.num_envs, executor.single_observation_space, executor.single_action_space
        )
        self.metadata.update(self._engine.description.metadata)

    @property
    def envs(self) -> tuple[Any, ...]:
        """The envs themselves. Only with `workers=0`."""
        return self.executor.envs

    def set_tasks(self, tasks: Sequence[Any], mask: Any = None) -> None:
        """As `Executor.set_tasks`."""
        self.executor.set_tasks(tasks, mask)
        self.observation_space = self.executor.single_observation_space
        self.action_space = self.executor.single_action_space

    def reset(self) -> Any:
        """(num_envs, ...) observations. It uses up what `seed` and `set_options` have set."""
        engine, everyone = self._engine, np.arange(self.num_envs)
        options = [each or None for each in self._options]
        with engine.serving():
            infos = face.reset_all(engine, self._seeds, options)
            self.reset_infos = as_table(infos, self.num_envs).rows()
            self._reset_seeds()
            self._reset_options()
            return engine.observations.batch(engine.observe(everyone))

    def step_async(self, actions: Any) -> None:
        """`actions` has an entry for each env, also if those are tuples or dicts."""
        if not self._is_batched(actions):
            actions = face.join_actions(self._engine, actions)
        with self._engine.serving():
            face.send(self._engine, actions, SAME_STEP, raw_infos=True)

    def _is_batched(self, actions: Any) -> bool:
        """Gymnasium's form, with an array for each part, where that cannot be mistaken."""
        if isinstance(self.action_space, spaces.Tuple) and isinstance(actions, tuple | list):
            return len(actions) == len(self.action_space) != self.num_envs
        return isinstance(actions, Mapping)

    def step_wait(self) -> tuple[Any, Any, Any, list[dict[str, Any]]]:
        """Observations (num_envs, ...), rewards and dones (num_envs,), and a list of infos."""
        engine = self._engine
        with engine.serving():
            step = face.finish_step(engine)
        infos = as_table(step.infos, self.num_envs).rows()
        for info, cut in zip(infos, (step.truncated & ~step.terminated).tolist()):
            info["TimeLimit.truncated"] = cut
        finals = face.final_observations(engine, step)
        reset_infos = as_table(step.reset_infos, len(step.reset)).rows()
        for row, info in zip(step.reset.tolist(), reset_infos):
            infos[row]["terminal_observation"] = finals[row]
            self.reset_infos[row] = info
        for row in step.lost.tolist():
            infos[row]["restarted"] = True
        observations = engine.observations.batch(step.observations)
        dones = step.terminated | step.truncated
        return observations, step.rewards.astype(np.float32), dones, infos

    def _ask(self, indices: Any, doing: str, function: Any, *args: Any) -> list[Any]:
        rows = [range(self.num_envs)[index] for index in self._get_indices(indices)]
        ascending = sorted(set(rows))
        results = dict(zip(ascending, self._engine.apply(ascending, doing, function, *args)))
        return [results[row] for row in rows]

    def get_attr(self, attr_name: str, indices: Any = None) -> list[Any]:
        """A copy of `attr_name` from each of the envs `indices`, or from all for None."""
        try:
            return self._ask(indices, attr_name, gym_compat.attribute, attr_name)
        except EnvError as error:
            if error.original_type == "AttributeError":  # as callers of a VecEnv expect
                raise AttributeError(error.original_message) from error
            raise

    def has_attr(self, attr_name: str) -> bool:
        """Whether every env has `attr_name`, in some layer."""
        return all(self._ask(None, "has_attr", gym_compat.has_attribute, attr_name))

    def set_attr(self, attr_name: str, value: Any, indices: Any = None) -> None:
        """Set `attr_name` to `value` in the envs `indices`, in the layer that has it."""
        rows = sorted({range(self.num_envs)[index] for index in self._get_indices(indices)})
        face.set_attribute(self._engine, rows, attr_name, [value] * len(rows))

    def env_method(
        self, method_name: str, *args: Any, indices: Any = None, **kwargs: Any
    ) -> list[Any]:
        """Call `method_name` of the envs `indices`. Arguments and results are copies."""
        return self._ask(indices, method_name, gym_compat.call, method_name, args, kwargs)

    def env_is_wrapped(self, wrapper_class: type, indices: Any = None) -> list[bool]:
        """Whether each of the envs `indices` has a layer of `wrapper_class`."""
        return self._ask(indices, "env_is_wrapped", gym_compat.is_wrapped, wrapper_class)

    def get_images(self) -> list[Any]:
        """Each env's (height, width, 3) frame."""
        if self.render_mode != "rgb_array":
            warnings.warn(
                f'Images need render_mode "rgb_array", got {self.render_mode}.', stacklevel=2
            )
            return [None] * self.num_envs
        return list(self.executor.render())

    def close(self) -> None:
        """As `Executor.close`."""
        self.executor.close()
