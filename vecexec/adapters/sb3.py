"""`SB3VecEnv`, which gives an executor the interface of a Stable-Baselines3 `VecEnv`."""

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
    """An executor that can also give results as a `VecEnv` does, with an info dict for each env."""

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
        """Finish a step, and store the reset info of each env that was reset in `reset_infos`."""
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
        """Return `function(env, *args)` for each of `rows`, which may repeat, in any order."""
        ascending = sorted(set(rows))
        results = dict(zip(ascending, self._engine.apply(ascending, doing, function, *args)))
        return [results[row] for row in rows]

    def set_some(self, rows: list[int], name: str, value: Any) -> None:
        ascending = sorted(set(rows))
        self._set_attribute(ascending, name, [value] * len(ascending))


class SB3VecEnv(FixedSettings, VecEnv):  # type: ignore[misc]
    """A Stable-Baselines3 `VecEnv`, which replaces a `DummyVecEnv` or a `SubprocVecEnv`.

    For example, `make_vec_env("CartPole-v1", 8, vec_env_cls=SB3VecEnv)` builds one with 8 envs. It
    has the methods of `DummyVecEnv`, and also `set_tasks`. Where a method takes `indices`, they are
    the index of one env, a sequence of indices, or None for all envs.

    Args:
        env: The env, in any form that `Executor` takes. That includes the list of factories that
            `make_vec_env` passes.
        num_tasks, envs_per_task, max_path_length: As for `Executor`.
        **settings: Further arguments of `Executor`, such as `workers`. `autoreset_mode` is refused,
            because a `VecEnv` always resets in the same step.

    Attributes:
        executor: The `Executor` that runs the envs.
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
        del self.metadata["autoreset_mode"]  # That key is for Gymnasium's vector envs only.
        self._fix_settings()

    @property
    def envs(self) -> tuple[Any, ...]:
        """A tuple of the envs themselves, as for `Executor.envs`. It needs `workers=0`."""
        return self.executor.envs

    def set_tasks(self, tasks: Sequence[Any], mask: Any = None) -> None:
        """Give each block of envs a task. The arguments are those of `Executor.set_tasks`."""
        self.executor.set_tasks(tasks, mask)
        self.observation_space = self.executor.single_observation_space
        self.action_space = self.executor.single_action_space

    def reset(self) -> Any:
        """Reset every env, and return the observations, of shape `(num_envs, ...)`.

        What you have set with `seed` and `set_options` applies to this reset only.
        """
        options = [each or None for each in self._options]
        observations, self.reset_infos = self.executor.reset_each(self._seeds, options)
        self._reset_seeds()
        self._reset_options()
        return observations

    def step_async(self, actions: Any) -> None:
        """Start a step without waiting for the workers.

        Args:
            actions: One action for each env, even if an action is a tuple or a dict.
        """
        self.executor.send_each(actions, self._is_batched(actions))

    def _is_batched(self, actions: Any) -> bool:
        """Return whether `actions` can only be in Gymnasium's form, with an array for each part."""
        if isinstance(self.action_space, spaces.Tuple) and isinstance(actions, tuple | list):
            return len(actions) == len(self.action_space) != self.num_envs
        return isinstance(actions, Mapping)

    def step_wait(self) -> tuple[Any, Any, Any, list[dict[str, Any]]]:
        """Wait for the step that `step_async` started.

        Returns:
            The observations, rewards and dones, each with one row per env, and a list with each
            env's info dict.
        """
        return self.executor.wait_each(self.reset_infos)

    def _rows(self, indices: Any) -> list[int]:
        return [range(self.num_envs)[index] for index in self._get_indices(indices)]

    def _ask(self, indices: Any, doing: str, function: Any, *args: Any) -> list[Any]:
        return self.executor.ask(self._rows(indices), doing, function, *args)

    def get_attr(self, attr_name: str, indices: Any = None) -> list[Any]:
        """Return a copy of the attribute `attr_name` from each of the envs `indices`."""
        try:
            return self._ask(indices, attr_name, gym_compat.attribute, attr_name)
        except EnvError as error:
            if error.original_type == "AttributeError":  # Callers of a VecEnv expect this type.
                raise AttributeError(error.original_message) from error
            raise

    def has_attr(self, attr_name: str) -> bool:
        """Return whether every env, or one of its wrappers, has the attribute `attr_name`."""
        return all(self._ask(None, "has_attr", gym_compat.has_attribute, attr_name))

    def set_attr(self, attr_name: str, value: Any, indices: Any = None) -> None:
        """Set `attr_name` to `value` in the envs `indices`, on the wrapper or env that has it."""
        self.executor.set_some(self._rows(indices), attr_name, value)

    def env_method(
        self, method_name: str, *args: Any, indices: Any = None, **kwargs: Any
    ) -> list[Any]:
        """Call `method_name(*args, **kwargs)` on the envs `indices`, and return their results.

        The arguments and the results are copied.
        """
        return self._ask(indices, method_name, gym_compat.call, method_name, args, kwargs)

    def env_is_wrapped(self, wrapper_class: type, indices: Any = None) -> list[bool]:
        """Return whether each of the envs `indices` is wrapped in a `wrapper_class`."""
        return self._ask(indices, "env_is_wrapped", gym_compat.is_wrapped, wrapper_class)

    def get_images(self) -> list[Any]:
        """Return each env's frame, of shape `(height, width, 3)`.

        Unless the render mode is "rgb_array", this warns and returns None for each env.
        """
        if self.render_mode != "rgb_array":
            warnings.warn(
                f'Images need render_mode "rgb_array", got {self.render_mode}.', stacklevel=2
            )
            return [None] * self.num_envs
        return list(self.executor.render())

    def close(self) -> None:
        """Close the envs and the workers, as `Executor.close` does."""
        self.executor.close()
