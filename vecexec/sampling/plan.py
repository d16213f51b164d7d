"""What a sampler asks of the collection loop."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from vecexec import checks, wire
from vecexec.trees import Array
from vecexec.wire import Parcel


class Lane(NamedTuple):
    """Trials of one task that run one after the other in one env, so its task is set once."""

    task: int
    trials: range
    min_steps: int = 0  # go on past `trials` until the lane has this many
    options: bytes | dict[int, bytes | None] | None = None  # for reset: the same, or by episode
    slot: int | None = None  # the env to use, if it matters


@dataclasses.dataclass(kw_only=True)
class Plan:
    """What holds for all episodes of a call. Sequences have one entry per task."""

    actors: Parcel[list[tuple[Any, Any]]]  # (policy, params)
    num_tasks: int = 1
    key: int = 0
    tasks: Sequence[bytes] | None = None  # None leaves the envs as they are
    task_objects: Sequence[Any] | None = None
    actor_ids: Sequence[int] | None = None  # ascending; None: the first actor for all
    noise_ids: Sequence[int] | None = None  # tasks with the same id get the same seeds
    lengths: Array | None = None  # truncate there
    trial_length: int = 1
    end_probability: float = 0.0  # of truncation after each step
    ignore_done: bool = False  # only `lengths` ends an episode
    eval: bool = False
    agent_info: Any = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "task_objects": None}

    def assign(self, tasks: Sequence[Any] | None, name: str = "tasks") -> Plan:
        if tasks is not None:
            unique = {id(task): task for task in tasks}
            frozen = {i: wire.freeze(task, f"each of {name}") for i, task in unique.items()}
            self.tasks = [frozen[id(task)] for task in tasks]
            self.task_objects, self.num_tasks = tasks, len(tasks)
        return self

    def open_tasks(self) -> Sequence[Any]:
        if self.task_objects is None:
            given = self.tasks or ()
            self.task_objects = [wire.loads(data) for data in given] or [None] * self.num_tasks
        return self.task_objects


def actors(*pairs: tuple[Any, Any]) -> Parcel[list[tuple[Any, Any]]]:
    for policy, _ in pairs:
        checks.function("policy", policy, "policy(obs, ctx)")
    return Parcel(list(pairs), "With the policy in workers, policy and params")


def freeze_options(options: Any, name: str) -> bytes | None:
    checks.options(name, options)
    return None if options is None else wire.freeze(dict(options), name)
