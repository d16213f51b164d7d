"""The engine as a Stable-Baselines3 `VecEnv`."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv

from vecexec._internal import FixedSettings, as_table
from vecexec._util import gym_compat
from vecexec.errors import EnvError
from vecexec.executor import Executor

__all__ = ["SB3VecEnv"]


class _ListExecutor(Executor):
    """It also gives results as a `VecEnv` does, with a dict of infos for each env."""

    def reset_each(self, seeds: Sequence[Any], options: Sequence[Any]) -> tuple[Any, list[Any]]:
        engine = self._engine
        with engine.serving():
            infos = engine.reset(*self._checked_reset(seeds, options))
            observations = engine.observe(engine.all_rows)
        self._follow_spaces()
        return engine.observations.batch(observations), as_table(infos, self.num_envs).rows()

    def send_each(self, actions: Any, is_batched: bool) -> None:
        batch = actions if is_batched else self._join_actions(actions)
        with self._engine.serving():
            self._send(batch, raw_infos=True)

    def wait_each(self, reset_infos: list[Any]) -> tuple[Any, Any, Any, list[dict[str, Any]]]:
        """The envs that were reset get a new entry in `reset_infos`."""
        with self._engine.serving():
            step = self._finish_step()
        infos = as_table(step.infos, self.num_envs).rows()
        for info, cut in zip(infos, (step.truncated & ~step.terminated).tolist()):
            info["TimeLimit.truncated"] = cut
        for name, values in (step.trial_infos or {}).items():
            for info, value in zip(infos, values.tolist()):
                if name in info:
                    info[f"own_{name}"] = info[name]
                info[name] = value
        finals = self._final_observations(step)
        for row, info in zip(
            step.reset.tolist(), as_table(step.reset_infos, len(step.reset)).rows()
        ):
            infos[row]["terminal_observation"] = finals[row]
            reset_infos[row] = info
        for row in step.lost.tolist():
            infos[row]["restarted"] = True
        observations = self._engine.observations.batch(step.observations)
        dones = step.terminated | step.truncated
        return observations, step.rewards.astype(np.float32), dones, infos

    def ask(self, rows: list[int], doing: str, function: Any, *args: Any) -> list[Any]:
        ascending = sorted(set(rows))
        results = dict(zip(ascending, self._engine.apply(ascending, doing, function, *args)))
        return [results[row] for row in rows]

    def set_some(self, rows: list[int], name: str, value: Any) -> None:
        ascending = sorted(set(rows))
        self._set_attribute(ascending, name, [value] * len(ascending))


class SB3VecEnv(FixedSettings, VecEnv):  # type: ignore[misc]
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
        executor = _ListExecutor(env, num_tasks, envs_per_task, max_path_length, **settings)
        self.executor = executor
        super().__init__(
            executor.num_envs, executor.single_observation_space, executor.single_action_space
        )
        self.metadata.update(executor.metadata)
        del self.metadata["autoreset_mode"]  # Gymnasium's
        self._fix_settings()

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
        options = [each or None for each in self._options]
        observations, self.reset_infos = self.executor.reset_each(self._seeds, options)
        self._reset_seeds()
        self._reset_options()
        return observations

    def step_async(self, actions: Any) -> None:
        """`actions` has an entry for each env, also if those are tuples or dicts."""
        self.executor.send_each(actions, self._is_batched(actions))

    def _is_batched(self, actions: Any) -> bool:
        """Gymnasium's form, with an array for each part, where that cannot be mistaken."""
        if isinstance(self.action_space, spaces.Tuple) and isinstance(actions, tuple | list):
            return len(actions) == len(self.action_space) != self.num_envs
        return isinstance(actions, Mapping)

    def step_wait(self) -> tuple[Any, Any, Any, list[dict[str, Any]]]:
        """Observations (num_envs, ...), rewards and dones (num_envs,), and a list of infos."""
        return self.executor.wait_each(self.reset_infos)

    def _rows(self, indices: Any) -> list[int]:
        return [range(self.num_envs)[index] for index in self._get_indices(indices)]

    def _ask(self, indices: Any, doing: str, function: Any, *args: Any) -> list[Any]:
        return self.executor.ask(self._rows(indices), doing, function, *args)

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
        self.executor.set_some(self._rows(indices), attr_name, value)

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
