"""`Rollout`: a fixed number of steps of each env, as arrays of (steps, envs)."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import numpy as np

from vecexec._data import results
from vecexec._util import checks, trees
from vecexec._util.pickling import public
from vecexec._util.trees import Array

_PER_STEP = (
    *("observations", "actions", "rewards", "terminated", "truncated", "next_observations"),
    *("trial_starts", "trial_ends", "task_ids", "env_infos", "agent_infos", "states"),
    *("prev_actions", "prev_rewards", "prev_dones"),
)


@public
@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class Rollout:
    """What `Collector.collect` returns. It cuts across episodes and trials.

    Attributes:
        observations, actions: (steps, envs, ...), nested as their spaces are.
        rewards, terminated, truncated: (steps, envs). Every cell is a real transition.
        prev_rewards: (steps, envs), what the policy saw as `ctx.prev_reward`.
        trial_starts, trial_ends: (steps, envs), true on a trial's first and last step.
        task_ids: (steps, envs), the keys of `tasks`. -1 where there is no task.
        tasks: the tasks that ran, by id.
        env_infos, agent_infos: dicts of (steps, envs, ...), with masks as in `Paths`.
        states: (steps, envs, ...) before each step, with `get_state`.
        initial_state: (envs, ...), the policy's recurrent state before the first step.
        last_observations: (envs, ...), what the policy will see next. Where a trial has ended at
            the last step, its final observation.
    """

    observations: Any
    actions: Any
    rewards: Array
    terminated: Array
    truncated: Array
    trial_starts: Array
    trial_ends: Array
    task_ids: Array
    tasks: dict[int, Any]
    env_infos: dict[Any, Any]
    agent_infos: dict[Any, Any]
    states: Any
    initial_state: Any
    last_observations: Any
    # The cells at which episodes ended, and their final observations.
    _finals: tuple[Array, Any]
    # Each env's action, in the space's dtype, its reward and its done before the first step.
    _before: tuple[Any, Array, Array]
    _summary: dict[str, float]

    def __post_init__(self) -> None:
        # Trainers scale the rewards and replace other fields. What is derived must not follow.
        self.prev_rewards = self._previous(self.rewards, self._before[1])
        self._observed = self.observations, self.last_observations
        self._acted = self.actions

    def __repr__(self) -> str:
        steps, envs = self.rewards.shape
        figures = ", ".join(
            f"{name} {value:.4g}" for name, value in list(self._summary.items())[1:4]
        )
        return f"Rollout({steps} steps of {envs} envs, {figures})"

    @functools.cached_property
    def next_observations(self) -> Any:
        """Made on first use. At an episode's end, its true final observation."""
        cells, finals = self._finals

        def shifted(seen: Array, last: Array, final: Array) -> Array:
            following = np.concatenate([seen[1:], last[None]])
            following[np.divmod(cells, seen.shape[1])] = final
            return following

        return trees.apply(shifted, *self._observed, finals)

    def _previous(self, values: Array, first: Array) -> Array:
        previous = np.empty(values.shape, first.dtype)
        previous[0], previous[1:] = first, values[:-1]
        previous[self.trial_starts] = None if first.dtype.hasobject else 0
        return previous

    @functools.cached_property
    def prev_actions(self) -> Any:
        """What the policy saw as `ctx.prev_action`. None if the env declares no action space."""
        first = self._before[0]
        return None if first is None else trees.apply(self._previous, self._acted, first)

    @functools.cached_property
    def prev_dones(self) -> Array:
        """What the policy saw as `ctx.prev_done`."""
        return self._previous(self.terminated | self.truncated, self._before[2])

    def advantages(
        self, values: Any, next_values: Any, discount: float = 0.99, gae_lambda: float = 1.0
    ) -> Array:
        """(steps, envs) GAE with `discount` and `gae_lambda`, across the episodes of a trial.

        It bootstraps in two places: at the last step of trials that go on, from the value of
        `last_observations`, and where a trial is truncated, from that of `next_observations`.

        Args:
            values: (steps, envs), of `observations`.
            next_values: (steps, envs), of which only those two kinds of cell are read. Or just
                (envs,) for the last step, if no trial is truncated before it.
        """
        discount = checks.number("discount", discount, 0, 1)
        factor = discount * checks.number("gae_lambda", gae_lambda, 0, 1)
        shape = self.rewards.shape
        now, given = (trees.to_numpy(each).astype(np.float64) for each in (values, next_values))
        is_truncated = self.trial_ends & ~self.terminated
        if now.shape != shape:
            raise ValueError(f"values must have shape {shape}, got {now.shape}.")
        if given.shape != shape and (given.shape != shape[1:] or is_truncated[:-1].any()):
            reason = ", as a trial is truncated before the last step" * (given.shape == shape[1:])
            raise ValueError(f"next_values must have shape {shape}{reason}, got {given.shape}.")
        given = np.broadcast_to(given, shape)
        following = np.concatenate([now[1:], given[-1:]])
        following[self.trial_ends] = 0.0
        following[is_truncated] = given[is_truncated]
        result: Array = self.rewards + discount * following - now
        for t in range(len(result) - 2, -1, -1):
            result[t] += np.where(self.trial_ends[t], 0.0, factor * result[t + 1])
        return result

    def summary(self) -> dict[str, float]:
        """Figures for a logger, of the episodes and trials that have ended in this rollout.

        They count those whole, with their steps in earlier rollouts. A mean of nothing is left out.
        """
        return dict(self._summary)

    def to_torch(self, device: Any = None, dtype: Any = None) -> dict[str, Any]:
        """The arrays as tensors on `device`, by name. Floats become `dtype`, by default torch's."""
        names = (*_PER_STEP, "last_observations", "initial_state")
        fields = {name: getattr(self, name) for name in names}
        return results.to_torch({k: v for k, v in fields.items() if v is not None}, device, dtype)
