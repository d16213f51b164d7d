"""What users hand to the library."""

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
    """`n` envs in one object, for `vecexec.Batched`.

    `rows` is an ascending array of indices, and everything else has one entry per row. Other rows
    must not change. It neither counts steps nor resets by itself. Infos are dicts of arrays.
    It may also have `set_tasks(rows, tasks)`, `sample_tasks(n)` and `close()`.
    """

    single_observation_space: Space[Any]
    single_action_space: Space[Any]

    def reset(
        self, rows: Array, seeds: Sequence[int | None], options: Sequence[dict[str, Any] | None]
    ) -> tuple[Any, Mapping[str, Any]]:
        """Return observations (len(rows), ...) and infos. None in `seeds` continues a stream."""

    def step(self, rows: Array, actions: Any) -> tuple[Any, Array, Array, Array, Mapping[str, Any]]:
        """Take `actions` (len(rows), ...), and return a vector env's five results for `rows`."""
