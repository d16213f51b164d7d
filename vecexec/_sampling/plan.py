"""What to run: a `Plan` holds for a whole call, and its `Job`s come in `Chunk`s."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from vecexec._sampling.tasks import Task
from vecexec._util import checks, pickling
from vecexec._util.pickling import LazyPickle
from vecexec._util.trees import Array

ENDLESS = 1 << 62  # more episodes or steps than any job will have
# With on_error="skip", we give up on an env or a task after this many failures in a row.
MOST_FAILURES = 32

Policies = LazyPickle[list[tuple[Any, Any]]]  # pairs of a policy and its params


class Plan(NamedTuple):
    """What holds for all episodes of a call. Sequences have one entry per task."""

    policies: Policies
    key: int = 0  # all seeds of the call are derived from this
    num_tasks: int = 1
    tasks: LazyPickle[Sequence[Any]] | None = None  # for `ctx.tasks`. Jobs bring their own.
    labels: Array | None = None  # the user's `task_ids`
    policy_ids: Sequence[int] | None = None  # ascending. None: the first policy for all tasks.
    noise_ids: Sequence[int] | None = None  # tasks with the same id get the same seeds
    lengths: Array | None = None  # each task's episodes are truncated at its length
    trial_length: int = 1
    seed_span: int = 1  # this many consecutive episodes of a job share their reset seed
    end_probability: float = 0.0  # the chance of a truncation after each step
    # The position in a trial at which test episodes begin, as in Meta-World's protocol. Each test
    # episode ends with its first success, and starts from the memory that exploration has left.
    first_test: int | None = None
    ignore_done: bool = False  # only `lengths` ends an episode
    eval: bool = False
    agent_info: Any = None
    is_rollout: bool = False  # true for a collector, whose rows stay in the order of the envs

    @property
    def ends_episodes(self) -> bool:
        """Whether the plan has rules that end episodes. The shards do not know such rules."""
        has_rule = self.lengths is not None or self.first_test is not None
        return has_rule or self.end_probability > 0


class Job(NamedTuple):
    """Trials of one task that run one after the other in one env, which sets the task once."""

    task: Task
    trials: range
    stream: int  # an episode's seed is derived from the plan's key, this and the episode's number
    min_steps: int = 0  # the job goes on past `trials` until it has taken this many steps
    # The pickled reset options, for all episodes or by episode.
    options: bytes | dict[int, bytes | None] | None = None
    env: int | None = None  # the row of the loop's env in which it must run, if any


class Chunk(NamedTuple):
    """The work for one run of one loop.

    Attributes:
        stream: together with the plan's key, this seeds the generators of a copy of the policy.
        steps: how many steps each env takes before it pauses. None runs the jobs to their end.
        next_jobs: a function that takes some free envs and the numbers of their next trials, and
            returns a job for each. If it returns None, the run is suspended until the next chunk.
        task_indices: the new task indices of the paused episodes, if the list of tasks has changed.
    """

    jobs: Sequence[Job]
    stream: tuple[int, ...]
    steps: int | None = None
    next_jobs: Callable[[Array, Array], list[Job] | None] | None = None
    task_indices: Array | None = None


def policies(*pairs: tuple[Any, Any]) -> Policies:
    for policy, _ in pairs:
        checks.function("policy", policy, "policy(obs, ctx)")
    return LazyPickle(list(pairs), "With the policy in workers, policy and params")


def seed_span(seed_per: str, trial_length: int, units: Sequence[str]) -> int:
    """Check that `seed_per` is one of `units`, and return how many episodes share a seed."""
    checks.choice("seed_per", seed_per, units)
    return {"episode": 1, "trial": trial_length, "task": ENDLESS}[seed_per]


def freeze_options(options: Any, name: str) -> bytes | None:
    checks.options(name, options)
    return None if options is None else pickling.freeze(dict(options), name)
