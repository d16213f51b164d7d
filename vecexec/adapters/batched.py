"""Run Gymnasium's natively vectorized envs and EnvPool's envs as `Batched` envs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode

from vecexec._internal import Batched, Capabilities
from vecexec._util import gym_compat, machine, trees
from vecexec._util.pickling import public
from vecexec._util.trees import Array
from vecexec.protocols import BatchedEnv


class _WholeBatch:
    """Adapts a Gymnasium vector env to the `BatchedEnv` protocol.

    Such an env always steps all of its rows, and resets a row by itself in the step after the
    row's episode has ended. When the engine asks to reset rows that have just done so, `reset`
    returns what that step gave.
    """

    def __init__(self, env: Any, max_episode_steps: int | None) -> None:
        if env.metadata.get("autoreset_mode") != AutoresetMode.NEXT_STEP:
            raise ValueError(f"{env} must have autoreset_mode NEXT_STEP, got {env.metadata}.")
        self.env = env
        self.single_observation_space = env.single_observation_space
        self.single_action_space = env.single_action_space
        self.max_episode_steps = max_episode_steps
        self._actions = env.action_space.sample()  # for the rows that a step does not ask for
        self._ended = self._restarted = np.zeros(env.num_envs, bool)

    def step(self, rows: Array, actions: Any) -> Any:
        whole = len(rows) == len(self._ended)
        if not whole:
            actions = trees.apply(lambda old, new: _put(old, rows, new), self._actions, actions)
        self._latest = result = self.env.step(actions)
        self._restarted, self._ended = self._ended, result[2] | result[3]
        return result if whole else trees.take(result, rows)

    def reset(self, rows: Array, seeds: Sequence[int | None], options: Sequence[Any]) -> Any:
        restarted, self._restarted = self._restarted, np.zeros_like(self._restarted)
        if seeds[0] is None and options[0] is None and restarted[rows].all():
            return trees.take((self._latest[0], self._latest[4]), rows)
        if len(rows) < len(restarted):
            raise ValueError(f"{self.env} cannot reset some rows only, got {rows.tolist()}.")
        if any(repr(each) != repr(options[0]) for each in options):
            raise ValueError(f"{self.env} takes the same reset options for all of its rows.")
        self._ended = self._restarted
        seed = seeds[0]
        if seed is not None and type(self.env).__module__.startswith("ale_py"):
            seed %= 2**31 - len(restarted) + 1  # ALE gives its rows consecutive int32 seeds
        return self.env.reset(seed=seed, options=options[0])

    def close(self) -> None:
        self.env.close()


def _put(old: Array, rows: Array, new: Array) -> Array:
    result = old.astype(new.dtype)
    result[rows] = new
    return result


@public
class BatchedGymnasium(Batched):
    """One of Gymnasium's natively vectorized envs, to pass as `env` to an executor or a sampler.

    For example, `BatchedGymnasium("CartPole-v1")` runs Gymnasium's NumPy version of CartPole.

    The envs of such a batch share one random stream, and they reset by themselves. So a sampler's
    paths repeat only for the same seed and the same settings, and an executor needs the autoreset
    mode `NEXT_STEP`. Tasks, trials, the `Collector`, and stepping or resetting only some of the
    envs are refused.

    Args:
        env_id: A Gymnasium id that is registered with a `vector_entry_point`.
        **kwargs: Further arguments for `gymnasium.make_vec`.
    """

    capabilities = Capabilities(seeds_rows=False, resets_rows=False)

    def __init__(self, env_id: str, **kwargs: Any) -> None:
        self._spec, self._kwargs = gym_compat.find_spec(env_id), kwargs
        if {**self._spec.kwargs, **kwargs}.get("life_loss_info"):
            raise ValueError(
                "life_loss_info must be False, as ALE then reports an end and goes on without a "
                "reset, got True. Pass episodic_life=True instead."
            )
        if self._spec.vector_entry_point is None:
            raise ValueError(f"env_id must have a vector_entry_point, but {env_id!r} has none.")

    def build(self, size: int, limit: int | None) -> BatchedEnv:
        """Build `size` envs whose episodes end after `limit` steps. Only vecexec calls this."""
        kwargs = dict(self._kwargs)
        own = kwargs.get("max_episode_steps", self._spec.max_episode_steps)
        if limit is not None and (own is None or limit < own):
            kwargs["max_episode_steps"] = limit  # we cannot reset a row, so the env must end it
        try:
            env = gymnasium.make_vec(self._spec, size, "vector_entry_point", **kwargs)
        except TypeError as error:
            if limit is None or "max_episode_steps" not in str(error):
                raise
            raise ValueError(
                f"max_path_length must be None, got {limit}: this vector env can neither reset "
                "some rows nor take max_episode_steps. Limit it through its own arguments."
            ) from error
        return _WholeBatch(env, own)


class _Pool:
    """Adapts an EnvPool pool to the `BatchedEnv` protocol.

    A pool can step and reset any of its rows, but it takes their seeds only when it is made. A
    reset with seeds therefore makes a new pool.
    """

    def __init__(self, env_id: str, size: int, kwargs: dict[str, Any]) -> None:
        self._id, self._size = env_id, size
        self._kwargs = {"num_threads": min(size, machine.threads()), **kwargs}
        self._make(list(range(size)))  # the first reset brings the real seeds
        self.single_observation_space = self.pool.observation_space
        self.single_action_space = self.pool.action_space
        self.max_episode_steps = self.pool.config["max_episode_steps"]

    def _make(self, seeds: list[int]) -> None:
        import envpool

        self.pool = envpool.make_gymnasium(
            self._id, num_envs=self._size, seed=seeds, **self._kwargs
        )

    def _infos(self, infos: dict[str, Any]) -> dict[str, Any]:
        """Drop the indices into this pool, which would depend on the number of workers."""
        return {key: value for key, value in infos.items() if key not in ("env_id", "players")}

    def reset(self, rows: Array, seeds: Sequence[int | None], options: Sequence[Any]) -> Any:
        if any(options):
            raise ValueError(f"EnvPool takes no reset options, got {next(filter(None, options))}.")
        given = [seed % 2**31 for seed in seeds if seed is not None]
        if len(given) == self._size:
            self.close()
            self._make(given)
        elif given:
            raise ValueError("EnvPool takes seeds only for all of its rows at once.")
        observations, infos = self.pool.reset(rows.astype(np.int32))
        return observations, self._infos(infos)

    def step(self, rows: Array, actions: Any) -> Any:
        *result, infos = self.pool.step(actions, rows.astype(np.int32))
        return *result, self._infos(infos)

    def close(self) -> None:
        self.pool.close()


@public
class BatchedEnvPool(Batched):
    """One of EnvPool's envs, to pass as `env` to an executor or a sampler.

    For example, `BatchedEnvPool("CartPole-v1")` runs EnvPool's C++ version of CartPole. It needs
    the `envpool` extra.

    EnvPool takes no seed for a single episode. So a sampler's paths repeat only for the same seed
    and the same settings. Tasks, reset options and the `Collector` are refused.

    Args:
        env_id: One of EnvPool's ids.
        **kwargs: Further arguments for `envpool.make`. They must not include `num_envs`,
            `batch_size`, `seed` or `env_seed`, which the executor or sampler sets.
    """

    capabilities = Capabilities(seeds_rows=False)

    def __init__(self, env_id: str, **kwargs: Any) -> None:
        if taken := sorted(kwargs.keys() & {"num_envs", "batch_size", "seed", "env_seed"}):
            raise ValueError(f"{taken[0]} is set by the executor or sampler, got it for EnvPool.")
        self._id, self._kwargs = env_id, kwargs

    def build(self, size: int, limit: int | None) -> BatchedEnv:
        """Build `size` envs. Only vecexec calls this, and it applies `limit` itself."""
        return _Pool(self._id, size, self._kwargs)
