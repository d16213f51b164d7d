"""What to run: a `Plan` holds for a whole call, and its `Job`s come in `Chunk`s."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from vecexec._sampling.tasks import Task
from vecexec._util import checks, pickling
from vecexec._util.pickling import LazyPickle
from vecexec._util.trees import Array

ENDLESS = 1 << 62  # more episodes or steps than any job will have
# With on_error="skip", so many failures in a row show that an env or a task will never work.
MOST_FAILURES = 32

Policies = LazyPickle[list[tuple[Any, Any]]]  # each with its params


class Plan(NamedTuple):
    """What holds for all episodes of a call. Sequences have one entry per task."""

    policies: Policies
    key: int = 0  # of all seeds
    num_tasks: int = 1
    tasks: LazyPickle[Sequence[Any]] | None = None  # for `ctx.tasks`. Jobs bring their own.
    labels: Array | None = None  # the user's `task_ids`
    policy_ids: Sequence[int] | None = None  # ascending. None: the first policy for all tasks.
    noise_ids: Sequence[int] | None = None  # tasks with the same id get the same seeds
    lengths: Array | None = None  # truncate there
    trial_length: int = 1
    seed_span: int = 1  # so many episodes of a job in a row share their env seed
    end_probability: float = 0.0  # of truncation after each step
    # The position in a trial at which Meta-World's kind of test episodes begin. Each of those ends
    # with its first success, and starts from the memory that the policy had before the first.
    first_test: int | None = None
    ignore_done: bool = False  # only `lengths` ends an episode
    eval: bool = False
    agent_info: Any = None
    is_rollout: bool = False  # a collector's: rows stay in the order of the envs

    @property
    def ends_episodes(self) -> bool:
        """Whether it has reasons of its own for that, which shards do not know."""
        has_rule = self.lengths is not None or self.first_test is not None
        return has_rule or self.end_probability > 0


class Job(NamedTuple):
    """Trials of one task that run one after the other in one env, so that it is set once."""

    task: Task
    trials: range
    stream: int  # with the plan's key and an episode's number, it gives the episode's seed
    min_steps: int = 0  # go on past `trials` until the job has this many
    options: bytes | dict[int, bytes | None] | None = None  # for reset: the same, or by episode
    env: int | None = None  # where it must run, counted from the loop's first env


class Chunk(NamedTuple):
    """One run of one loop.

    Attributes:
        stream: with the plan's key, it seeds the streams of a copy of the policy.
        steps: how many each env takes, after which its episode is paused. None: all of the jobs'.
        next_jobs: gives a job for each of some free envs and the numbers of their next trials.
            It gives None to suspend the run there, until a chunk comes that has more.
        task_indices: of the paused episodes, if the list of tasks has changed.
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
    """For the argument `seed_per`, which may be one of `units`."""
    checks.choice("seed_per", seed_per, units)
    return {"episode": 1, "trial": trial_length, "task": ENDLESS}[seed_per]


def freeze_options(options: Any, name: str) -> bytes | None:
    checks.options(name, options)
    return None if options is None else pickling.freeze(dict(options), name)
