"""`Rollout`, which holds a fixed number of steps of each env in arrays of `(steps, envs)`."""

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
    """The steps that one call of `Collector.collect` returns.

    The first two axes of most arrays are `(steps, envs)`, and every cell is a real transition.
    Episodes and trials may begin and end anywhere in a rollout, and go on in the next one.
    Observations and actions are nested in dicts and tuples as their spaces are.

    Example:
        >>> with vecexec.Collector("CartPole-v1", vecexec.random_policy, num_envs=4) as collector:
        ...     rollout = collector.collect(32)
        >>> rollout.observations.shape
        (32, 4, 4)
        >>> def critic(obs):
        ...     return obs.sum(axis=-1)
        >>> rollout.advantages(critic(rollout.observations), critic).shape
        (32, 4)

    Attributes:
        observations: The observation before each step, of shape `(steps, envs, ...)`.
        actions: The action of each step, of shape `(steps, envs, ...)`.
        rewards: The reward of each step, of shape `(steps, envs)`.
        terminated: True where a step terminated its episode, of shape `(steps, envs)`.
        truncated: True where a step truncated its episode, of shape `(steps, envs)`.
        trial_starts: True on the first step of a trial, of shape `(steps, envs)`.
        trial_ends: True on the last step of a trial, of shape `(steps, envs)`.
        task_ids: The id of each step's task, of shape `(steps, envs)`. It is a key of `tasks`, or
            -1 if there is no task.
        prev_actions: What the policy saw as `ctx.prev_action`, of shape `(steps, envs, ...)`. It is
            None if the env declares no action space.
        prev_rewards: What the policy saw as `ctx.prev_reward`, of shape `(steps, envs)`. It does
            not change when you scale `rewards`.
        prev_dones: What the policy saw as `ctx.prev_done`, of shape `(steps, envs)`.
        env_infos: The env's infos, as a dict of arrays of shape `(steps, envs, ...)`. If some steps
            lack the key `"x"`, a mask `"_x"` says which steps have it.
        agent_infos: The policy's `Act.extras`, in the same form.
        states: What `get_state` returned before each step, of shape `(steps, envs, ...)`. It is
            None without that hook.
        episodes: A dict of arrays with one row for each episode that ended in this rollout. Its
            keys are `env`, `task_id`, `position`, `return`, `length`, and `success` if the env
            reports it. They cover the whole episode, including its steps in earlier rollouts.
        initial_state: A copy of the policy's state before the first step, of shape `(envs, ...)`.
        last_observations: What the policy will see next, of shape `(envs, ...)`. If an env's trial
            ended at the last step, its row is that trial's final observation.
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
    # The flat indices of the cells at which episodes ended, and their final observations.
    _finals: tuple[Array, Any]
    _tasks: dict[int, bytes | None]  # The pickle of each task, by its id.
    # Each env's last action, reward and done before the first step. Actions have the space's dtype.
    _before: tuple[Any, Array, Array]
    _summary: dict[str, float]
    # `__post_init__` fills in the previous step's values. They are fields so that they survive
    # `dataclasses.replace`, since what the policy saw must not change when rewards are scaled.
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
        """Restore a pickled rollout, which may come from an earlier release.

        Those releases kept the unedited observations in `_observed`, and some of their rows in
        `_sample`. Their `next_observations` came from those, whatever the user had assigned since.
        """
        state = dict(state)
        if raw := state.pop("_observed", None):
            sample = sample_of(raw, leading=2)
            is_in_place = state.pop("_sample", sample) != sample
            is_kept = raw[0] is state["observations"] and raw[1] is state["last_observations"]
            state["_marks"] = [is_in_place or not is_kept, False, False]
            if not is_in_place and not is_kept:
                state.setdefault("next_observations", _next(*raw, *state["_finals"]))
        super().__setstate__(state)
        self._take_stored_next()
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
        """A dict from each id in `task_ids` to a copy of that task."""
        return {
            key: data and pickling.load_stored(data) for key, data in sorted(self._tasks.items())
        }

    def _derive_next(self) -> Any:
        return _next(self.observations, self.last_observations, *self._finals)

    def map_observations(self, function: Callable[[Any], Any]) -> Rollout:
        """Return a rollout in which `function` has been applied to all observations.

        For example, `rollout.map_observations(normalizer)` has normalized `observations`,
        `last_observations` and `next_observations`, and its `advantages` gives your critic
        normalized ones. The other arrays are shared with this rollout.

        Args:
            function: A function that takes observations of shape `(rows, ...)`, and returns as many
                rows in new arrays. It is called several times, so it must treat each row on its
                own.
        """
        self._check_edits("map_observations")

        def by_step(tree: Any) -> Any:
            rows = trees.apply(lambda leaf: leaf.reshape(self.rewards.size, *leaf.shape[2:]), tree)
            mapped = map_rows(function, rows)
            return trees.apply(
                lambda leaf: leaf.reshape(self.rewards.shape + leaf.shape[1:]), mapped
            )

        # There may be no final observations. Joining them to the last ones avoids an empty batch.
        (cells, finals), envs = self._finals, self.rewards.shape[1]
        ends = map_rows(function, trees.concatenate(self.last_observations, finals))
        return dataclasses.replace(
            self,
            observations=by_step(self.observations),
            last_observations=trees.take(ends, slice(envs)),
            _finals=(cells, trees.take(ends, slice(envs, None))),
            _assigned_next=by_step(self._users_next()),
            _marks=None,
        )

    def _previous(self, values: Array, first: Array) -> Array:
        """Shift `values` one step later, with `first` in front and zeros where a trial starts."""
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
        """Compute generalized advantage estimates (GAE), which run across the episodes of a trial.

        The estimate bootstraps from a value in two places. Where a trial is truncated, it needs the
        value of the final observation. Where a trial goes on after the last step, it needs the
        value of `last_observations`.

        Args:
            values: The values of `observations`, of shape `(steps, envs)`.
            next_values: The source of the values to bootstrap from, in one of three forms. The
                simplest is your critic, which is called once with those observations, of shape
                `(rows, ...)`, and returns one value per row. The second is the values of
                `last_observations`, of shape `(envs,)`, which is enough only if no trial is
                truncated before the last step. The third is the values of `next_observations`, of
                shape `(steps, envs)`, of which only the cells to bootstrap from are read.
            discount: The discount factor, between 0 and 1.
            gae_lambda: GAE's lambda, between 0 and 1.
            last_values: The values of `last_observations`, of shape `(envs,)`, to go with the third
                form. They are needed if an episode ends at the last step and its trial goes on,
                because `last_observations` then differs from the last of `next_observations`.

        Returns:
            The advantages, of shape `(steps, envs)`.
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
        """Return a `(steps, envs)` array with the critic's values in the cells that bootstrap."""
        self._check_edits("The critic's input")
        cells, finals = self._finals
        needed = is_truncated.ravel()[cells]
        rows = trees.concatenate(self.last_observations, trees.take(finals, needed))
        envs, found = is_truncated.shape[1], critic(rows)
        found = found[:, 0] if getattr(found, "shape", ())[1:] == (1,) else found
        found = checks.numbers("what the critic returns", found, envs + needed.sum(), "row")
        given = np.zeros(is_truncated.shape)
        given[-1], given.flat[cells[needed]] = found[:envs], found[envs:]
        return given

    def _checked_values(self, next_values: Any, last_values: Any, is_truncated: Array) -> Array:
        """Return the same array from the user's values, or raise if those cannot fill it."""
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
        """Return figures for a logger, about the episodes and trials that ended in this rollout.

        Episodes and trials count whole, including their steps in earlier rollouts.

        Returns:
            A dict with the counts `episodes` and `trials`. If an episode ended, it also has
            `return_mean`, `return_std`, `return_min`, `return_max`, `length_mean`,
            `termination_rate` and, if the env reports successes, `success_rate`. If a trial ended,
            it also has `trial_return_mean`.
        """
        return dict(self._summary)

    def to_torch(self, device: Any = None, dtype: Any = None) -> dict[str, Any]:
        """Convert the arrays to torch tensors.

        Args:
            device: The device to put the tensors on.
            dtype: The dtype that floats get. The default is torch's default dtype.

        Returns:
            A dict from the names of the fields to their tensors, without `episodes` and without
            fields that are None. Arrays of objects stay as they are. The entry "next_observations"
            is computed only when you read it.
        """

        def tensors(name: str) -> Any:
            return results.to_torch(getattr(self, name), device, dtype)

        names = (*_PER_STEP, "last_observations", "initial_state")
        batch = {name: tensors(name) for name in names if getattr(self, name) is not None}
        return self._with_next(batch, lambda: tensors("next_observations"))


def _next(observations: Any, last_observations: Any, cells: Array, finals: Any) -> Any:
    def shifted(seen: Array, last: Array, final: Array) -> Array:
        following = np.concatenate([seen[1:], last[None]])
        following[np.divmod(cells, seen.shape[1])] = final
        return following

    return trees.apply(shifted, observations, last_observations, finals)
