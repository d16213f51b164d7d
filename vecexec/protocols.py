"""The types of the hooks and batched envs that users pass to the library."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, Protocol

from gymnasium import Space

from vecexec._util.pickling import public
from vecexec._util.trees import Array

TaskHook = Callable[[Any, Any], Any]  # (env, task) -> None, or the env to use from now on
InitState = Callable[[Any, Any], Any] | Literal["options"]  # (env, state) -> observation
GetState = Callable[[Any], Any]  # env -> state


@public
class BatchedEnv(Protocol):
    """The protocol of a batched env, which holds `n` envs in one object and steps them together.

    Use it in type annotations. Your class need not inherit from it. To run the class, pass
    `vecexec.Batched(cls)` as the env.

    Each env is a *row*. A method gets `rows`, an ascending array of indices, and must leave all
    other rows unchanged. Its other arguments and its results have one entry for each of `rows`.
    Infos are dicts of arrays, with optional `_key` masks as in Gymnasium. vecexec counts the steps
    and asks for the resets, so the env does neither by itself.

    The methods `set_tasks(rows, tasks)`, `sample_tasks(n)` and `close()` are optional.

    Attributes:
        single_observation_space: the observation space of one row.
        single_action_space: the action space of one row.
    """

    single_observation_space: Space[Any]
    single_action_space: Space[Any]

    def reset(
        self, rows: Array, seeds: Sequence[int | None], options: Sequence[dict[str, Any] | None]
    ) -> tuple[Any, Mapping[str, Any]]:
        """Start a new episode in each of `rows`.

        Args:
            rows: the indices of the envs to reset.
            seeds: a seed for each. With None, the row continues its current random stream.
            options: the reset options for each, or None.

        Returns:
            The observations, of shape `(len(rows), ...)`, and the infos.
        """

    def step(self, rows: Array, actions: Any) -> tuple[Any, Array, Array, Array, Mapping[str, Any]]:
        """Take one step in each of `rows`.

        Args:
            rows: the indices of the envs to step.
            actions: their actions, of shape `(len(rows), ...)`.

        Returns:
            The observations, rewards, terminations, truncations and infos of those rows.
        """
