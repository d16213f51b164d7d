"""What a sampler asks of the collection loop."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from vecexec._sync import mirror
from vecexec._util import checks, pickling
from vecexec._util.digest import task_checksum
from vecexec._util.pickling import LazyPickle
from vecexec._util.trees import Array

Actors = LazyPickle[list[tuple[Any, Any]]]  # an actor is a policy and its params


class Lane(NamedTuple):
    """Trials of one task that run one after the other in one env, so its task is set once."""

    task: int
    trials: range
    min_steps: int = 0  # go on past `trials` until the lane has this many
    options: bytes | dict[int, bytes | None] | None = None  # for reset: the same, or by episode
    slot: int | None = None  # the env to use, if it matters
    stream: int | None = None  # what its seeds follow from, in place of its task
    task_seed: int | None = None  # set its task in any case, with `np.random` seeded so


class Tasks:
    """The user's tasks, each pickled once. Only the pickles travel to a worker."""

    def __init__(self, tasks: Sequence[Any], name: str = "tasks") -> None:
        self.pickles = pickling.freeze_each(tasks, f"each of {name}")
        unique = dict(zip(self.pickles, tasks))
        # What `set_task` draws from `np.random` follows from these.
        self.seeds = {data: task_checksum(task, data) for data, task in unique.items()}
        self.objects = tasks

    def __getstate__(self) -> dict[str, Any]:
        return {"pickles": self.pickles, "seeds": self.seeds}

    @functools.cached_property
    def objects(self) -> Sequence[Any]:
        return [mirror.load(data) for data in self.pickles]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plan:
    """What holds for all episodes of a call. Sequences have one entry per task."""

    actors: Actors
    num_tasks: int = 1
    key: int = 0
    tasks: Any = None  # like `Tasks`. None leaves the envs as they are.
    labels: Array | None = None  # the user's `task_ids`
    actor_ids: Sequence[int] | None = None  # ascending; None: the first actor for all
    noise_ids: Sequence[int] | None = None  # tasks with the same id get the same seeds
    lengths: Array | None = None  # truncate there
    trial_length: int = 1
    end_probability: float = 0.0  # of truncation after each step
    ignore_done: bool = False  # only `lengths` ends an episode
    eval: bool = False
    agent_info: Any = None
    schedule: str = "lockstep"
    fixed_batch: bool = False
    in_workers: bool = False  # the policy runs as it would in a worker, wherever that is
    slice: int = 0  # the number of a `Batcher`'s or a `Collector`'s run
    edition: int = 0  # of the user's globals. When it changes, tasks are set anew.

    def but(self, **changes: Any) -> Plan:
        return dataclasses.replace(self, **changes)

    def with_tasks(self, tasks: Any, name: str = "tasks") -> Plan:
        """`tasks` is a user's argument `name`, or None."""
        if tasks is None:
            return self
        tasks = checks.sequence(name, tasks)
        return self.but(tasks=Tasks(tasks, name), num_tasks=len(tasks))


def actors(*pairs: tuple[Any, Any]) -> Actors:
    for policy, _ in pairs:
        checks.function("policy", policy, "policy(obs, ctx)")
    return LazyPickle(list(pairs), "With the policy in workers, policy and params")


def freeze_options(options: Any, name: str) -> bytes | None:
    checks.options(name, options)
    return None if options is None else pickling.freeze(dict(options), name)
