"""`Rollout`: a fixed number of steps of each env, as arrays of (steps, envs)."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from vecexec._data import results
from vecexec._data.observed import Observed, map_rows, sample_of
from vecexec._util import checks, pickling, trees
from vecexec._util.pickling import public
from vecexec._util.trees import Array

_PER_STEP = (
    *("observations", "actions", "rewards", "terminated", "truncated"),
    *("trial_starts", "trial_ends", "task_ids", "env_infos", "agent_infos", "states"),
    *("prev_actions", "prev_rewards", "prev_dones"),
)


@public
@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class Rollout(Observed):
    """What `Collector.collect` returns. It cuts across episodes and trials.

    Attributes:
        observations, actions: (steps, envs, ...), nested as their spaces are.
        rewards, terminated, truncated: (steps, envs). Every cell is a real transition.
        prev_rewards: (steps, envs), what the policy saw as `ctx.prev_reward`.
        trial_starts, trial_ends: (steps, envs), true on a trial's first and last step.
        task_ids: (steps, envs), the keys of `tasks`. -1 where there is no task.
        episodes: a dict of arrays with a row for each episode that has ended here, counted whole:
            `env`, `task_id`, `position`, `return`, `length`, and `success` if the env reports it.
        env_infos, agent_infos: dicts of (steps, envs, ...), with masks as in `Paths`.
        states: (steps, envs, ...) before each step, with `get_state`.
        initial_state: (envs, ...), a copy of the policy's state before the first step.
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
    episodes: Any = None
    env_infos: dict[Any, Any]
    agent_infos: dict[Any, Any]
    states: Any
    initial_state: Any
    last_observations: Any
    # The cells at which episodes ended, and their final observations.
    _finals: tuple[Array, Any]
    _tasks: dict[int, bytes | None]  # their pickles
    # Each env's action, in the space's dtype, its reward and its done before the first step.
    _before: tuple[Any, Array, Array]
    _summary: dict[str, float]
    # The rest is filled in when the rollout is made. They are fields so that `dataclasses.replace`
    # keeps them: what the policy saw must not follow a trainer's scaled rewards.
    prev_actions: Any = None
    prev_rewards: Any = None
    prev_dones: Any = None
    _assigned_next: Any = None
    _marks: Any = None

    _leading = 2
    _remedy = (
        "Use `rollout = rollout.map_observations(function)`, or leave the rollout as it is and "
        "keep your edited observations in a variable."
    )

    def __post_init__(self) -> None:
        self._fill_previous()
        self._marks = self._marks or self._take_marks()

    def _fill_previous(self) -> None:
        action, reward, done = self._before
        if self.prev_actions is None and action is not None:
            self.prev_actions = trees.apply(self._previous, self.actions, action)
        if self.prev_rewards is None:
            self.prev_rewards = self._previous(self.rewards, reward)
        if self.prev_dones is None:
            self.prev_dones = self._previous(self.terminated | self.truncated, done)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Earlier releases kept the raw observations in `_observed`, and a `_sample` of those."""
        state = dict(state)
        if raw := state.pop("_observed", None):
            sample = sample_of(raw, leading=2)
            is_in_place = state.pop("_sample", sample) != sample
            is_assigned = (
                raw[0] is not state["observations"],
                raw[1] is not state["last_observations"],
            )
            state["_marks"] = [is_assigned[0] or is_in_place, is_assigned[1], False]
        super().__setstate__(state)
        self._fill_previous()

    def _observed(self) -> list[Any]:
        return [self.observations, self.last_observations, self._finals[1]]

    def __repr__(self) -> str:
        steps, envs = self.rewards.shape
        figures = ", ".join(
            f"{name} {value:.4g}" for name, value in list(self._summary.items())[1:4]
        )
        return f"Rollout({steps} steps of {envs} envs, {figures})"

    @functools.cached_property
    def tasks(self) -> dict[int, Any]:
        """Copies of the tasks that ran, by id."""
        return {
            key: data and pickling.load_stored(data) for key, data in sorted(self._tasks.items())
        }

    def _derive_next(self) -> Any:
        cells, _ = self._finals

        def shifted(seen: Array, last: Array, final: Array) -> Array:
            following = np.concatenate([seen[1:], last[None]])
            following[np.divmod(cells, seen.shape[1])] = final
            return following

        return trees.apply(shifted, *self._observed())

    def map_observations(self, function: Callable[[Any], Any]) -> Rollout:
        """Return a rollout in which `function` has been applied to all observations.

        For example, `rollout.map_observations(normalizer)` has normalized `observations`,
        `last_observations` and `next_observations`, and its `advantages` gives your critic
        normalized ones. The other arrays are shared with this rollout.

        Args:
            function: It gets (rows, ...) observations, and returns as many rows in new arrays. It
                is called several times, so it must treat each row on its own.
        """
        self._check_edits("map_observations")

        def by_step(tree: Any) -> Any:
            rows = trees.apply(lambda leaf: leaf.reshape(self.rewards.size, *leaf.shape[2:]), tree)
            mapped = map_rows(function, rows)
            return trees.apply(
                lambda leaf: leaf.reshape(self.rewards.shape + leaf.shape[1:]), mapped
            )

        # The final observations go with the last ones, as there may be none of the former.
        (cells, finals), envs = self._finals, self.rewards.shape[1]
        ends = map_rows(function, _joined(self.last_observations, finals))
        return dataclasses.replace(
            self,
            observations=by_step(self.observations),
            last_observations=trees.take(ends, slice(envs)),
            _finals=(cells, trees.take(ends, slice(envs, None))),
            _assigned_next=by_step(self._assigned_next),
            _marks=None,
        )

    def _previous(self, values: Array, first: Array) -> Array:
        previous = np.empty(values.shape, first.dtype)
        previous[0], previous[1:] = first, values[:-1]
        previous[self.trial_starts] = None if first.dtype.hasobject else 0
        return previous

    def advantages(
        self,
        values: Any,
        next_values: Any,
        discount: float = 0.99,
        gae_lambda: float = 1.0,
        *,
        last_values: Any = None,
    ) -> Array:
        """(steps, envs) GAE with `discount` and `gae_lambda`, across the episodes of a trial.

        It bootstraps in two places: where a trial is truncated, from its final observation, and at
        the last step of a trial that goes on, from `last_observations`.

        Args:
            values: (steps, envs), of `observations`.
            next_values: your critic, which is called once, on (rows, ...) of those observations.
                Or (envs,) of `last_observations`, if no trial is truncated before the last step.
                Or (steps, envs) of `next_observations`, of which only those cells are read.
            last_values: (envs,) of `last_observations`, beside that last form. Where an episode
                ends at the last step and its trial goes on, they are not `next_observations`.
        """
        discount = checks.number("discount", discount, 0, 1)
        factor = discount * checks.number("gae_lambda", gae_lambda, 0, 1)
        now = trees.to_numpy(values).astype(np.float64)
        if now.shape != self.rewards.shape:
            raise ValueError(f"values must have shape {self.rewards.shape}, got {now.shape}.")
        is_truncated = self.trial_ends & ~self.terminated
        if callable(next_values):
            given = self._ask_critic(next_values, is_truncated)
        else:
            given = self._checked_values(next_values, last_values, is_truncated)
        following = np.concatenate([now[1:], given[-1:]])
        following[self.trial_ends] = 0.0
        following[is_truncated] = given[is_truncated]
        result: Array = self.rewards + discount * following - now
        for t in range(len(result) - 2, -1, -1):
            result[t] += np.where(self.trial_ends[t], 0.0, factor * result[t + 1])
        return result

    def _ask_critic(self, critic: Callable[[Any], Any], is_truncated: Array) -> Array:
        self._check_edits("The critic's input")
        cells, finals = self._finals
        needed = is_truncated.ravel()[cells]
        rows = _joined(self.last_observations, trees.take(finals, needed))
        envs, found = is_truncated.shape[1], critic(rows)
        found = found[:, 0] if getattr(found, "shape", ())[1:] == (1,) else found
        found = checks.numbers("what the critic returns", found, envs + needed.sum(), "row")
        given = np.zeros(is_truncated.shape)
        given[-1], given.flat[cells[needed]] = found[:envs], found[envs:]
        return given

    def _checked_values(self, next_values: Any, last_values: Any, is_truncated: Array) -> Array:
        shape, given = is_truncated.shape, trees.to_numpy(next_values).astype(np.float64)
        if given.shape != shape and (given.shape != shape[1:] or is_truncated[:-1].any()):
            reason = ", as a trial is truncated before the last step" * (given.shape == shape[1:])
            raise ValueError(
                f"next_values must have shape {shape}{reason}, got {given.shape}. Or pass your "
                "critic itself."
            )
        is_between = (self.terminated[-1] | self.truncated[-1]) & ~self.trial_ends[-1]
        has_read_next = self._cached_next is not None or self._assigned_next is not None
        is_of_next_observations = given.shape == shape and has_read_next
        given = np.broadcast_to(given, shape).copy()
        if last_values is not None:
            given[-1] = checks.numbers("last_values", last_values, shape[1], "env")
        elif is_of_next_observations and is_between.any():
            raise ValueError(
                f"last_values must be given, got None: in env {is_between.argmax()}, an episode "
                "ends at the last step and its trial goes on, from last_observations and not from "
                "next_observations. Pass their values, or pass your critic itself as next_values."
            )
        return given

    def summary(self) -> dict[str, float]:
        """Figures for a logger, of the episodes and trials that have ended in this rollout.

        They count those whole, with their steps in earlier rollouts. A mean of nothing is left out.
        """
        return dict(self._summary)

    def to_torch(self, device: Any = None, dtype: Any = None) -> dict[str, Any]:
        """The arrays as tensors on `device`, by name. Floats become `dtype`, by default torch's.

        "next_observations" is made only if it is read.
        """

        def tensors(name: str) -> Any:
            return results.to_torch(getattr(self, name), device, dtype)

        names = (*_PER_STEP, "last_observations", "initial_state")
        batch = {name: tensors(name) for name in names if getattr(self, name) is not None}
        return self._with_next(batch, lambda: tensors("next_observations"))


def _joined(*parts: Any) -> Any:
    return trees.apply(lambda *arrays: np.concatenate(arrays), *parts)
