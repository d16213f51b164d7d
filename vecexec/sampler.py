"""`Sampler`: so many episodes, trials or steps per task."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal

import numpy as np

from vecexec._data import task_maps
from vecexec._engine.settings import OnError, Schedule, Settings
from vecexec._sampling.base_sampler import BaseSampler, sampler_runner
from vecexec._sampling.context import Policy
from vecexec._sampling.plan import Plan, freeze_options, policies, seed_span
from vecexec._sampling.quota import Quota, sample_paths
from vecexec._sampling.tasks import TaskTable
from vecexec._util import checks, trees
from vecexec._util.pickling import public
from vecexec._util.trees import Array
from vecexec._workers.transport import Workers
from vecexec.errors import EnvError
from vecexec.paths import Paths
from vecexec.protocols import GetState, TaskHook


def _label(given: Any) -> Any:
    """An entry of a tensor becomes its number. As a key, it would differ from every other."""
    if type(given) is tuple:
        return tuple(map(_label, given))
    is_entry = getattr(given, "ndim", None) == 0 and not isinstance(given, np.generic)
    return trees.to_numpy(given)[()] if is_entry else given


def _labels(task_ids: Any, count: int) -> Array:
    labels = list(map(_label, checks.sequence("task_ids", task_ids, count, "task")))
    alike = len(set(map(type, labels))) == 1 and np.isscalar(labels[0])
    if not alike:
        return trees.objects(labels)
    return trees.stack(labels) if type(labels[0]) is int else np.array(labels)


def _counts(name: str, value: Any, tasks: int) -> Any:
    if np.ndim(value) == 0:
        return checks.optional_integer(name, value)
    given = checks.sequence(name, value, tasks, "task")
    return [checks.integer(f"each of {name}", each) for each in given]


@public
class Sampler(BaseSampler):
    """Collects whole episodes under a policy, so many for each task.

    The paths depend on `seed` and `calls`, and not on `num_envs`, `workers` or `policy_in`.

    Args:
        policy: `policy(obs, ctx)` gets (rows, ...) observations and a `Context`, and returns
            (rows, ...) actions or an `Act`.
        max_path_length: episodes are truncated there. With None, only the env ends them.
        num_envs: how many episodes run at once.
        policy_in: "caller" suits a model on a GPU. "workers" saves a round trip per step.
        get_state: `hook(env) -> array`, recorded before each step as `paths.states`.
        schedule: with "alternate", the policy works on half of the envs while the others step.
            With "first_ready", it gets whichever have finished. Both need the policy in the caller
            and the envs in workers to gain anything.
        fixed_batch: every call of the policy in one process has the same number of rows, as
            `jax.jit` wants it. `ctx.active` marks the real ones.
        on_error: with "skip", a trial in which the env raises is left out, and listed in
            `failures`.
        env, workers, seed, set_task, timeout, restarts, start_timeout, close_timeout: as for
            `Executor`.
    """

    def __init__(
        self,
        env: Any,
        policy: Policy,
        *,
        max_path_length: int | None,
        num_envs: int | None = None,
        workers: Workers = 0,
        seed: int | None = None,
        set_task: TaskHook | None = None,
        timeout: float | None = None,
        restarts: int = 0,
        start_timeout: float | None = None,
        close_timeout: float | None = None,
        policy_in: Literal["caller", "workers"] = "caller",
        get_state: GetState | None = None,
        schedule: Schedule = "lockstep",
        fixed_batch: bool = False,
        on_error: OnError = "raise",
    ) -> None:
        checks.function("policy", policy, "policy(obs, ctx)")
        self.policy = policy
        super().__init__(sampler_runner(env, Settings.of(locals()), num_envs))

    @property
    def failures(self) -> list[EnvError]:
        """With on_error="skip", the error of each trial that the last call has left out."""
        return list(self._runner.failures)

    @contextlib.contextmanager
    def _moving_on(self, seed: int | None) -> Iterator[None]:
        """A call whose trials were all skipped counts, or the next would meet the same levels."""
        with self._seeds.lock:
            try:
                yield
            except EnvError as error:
                if seed is None and error in self._runner.failures:
                    self._seeds.count_call()
                raise

    def sample(
        self,
        episodes: int | Sequence[int] | Array | None = None,
        *,
        min_steps: int | None = None,
        trials: int | Sequence[int] | Array | None = None,
        trial_length: int = 1,
        tasks: Sequence[Any] | Array | None = None,
        task_ids: Sequence[Any] | Array | None = None,
        params: Any = None,
        reset_options: Mapping[str, Any] | Callable[[int, int], Any] | None = None,
        seed: int | None = None,
        seed_per: Literal["episode", "trial", "task"] = "episode",
        common_noise: bool = False,
        eval: bool = False,
        progress: bool = False,
    ) -> Paths:
        """Return paths ordered by task, then by episode.

        Args:
            episodes: this many per task, or a number for each task.
            min_steps: whole episodes, or trials, until each task has this many steps.
            trials: likewise, each `trial_length` episodes in a row in one env.
            tasks: any number of them. None: the env as it was built.
            task_ids: the tasks' labels in the paths.
            params: handed to the policy as `ctx.params`, as `eval` is as `ctx.eval`.
            reset_options: a dict, or `f(task index, episode index) -> dict`.
            seed: a fixed set of episodes. The call then neither reads nor advances `calls`.
            seed_per: which episodes share the seed of their env. The policy's noise still differs.
            common_noise: every task gets the same seeds.
            progress: show a progress bar.
        """
        table = None if tasks is None else TaskTable.of_list(tasks)
        count = 1 if table is None else len(table)
        episodes, trials = _counts("episodes", episodes, count), _counts("trials", trials, count)
        min_steps = checks.optional_integer("min_steps", min_steps)
        trial_length = checks.integer("trial_length", trial_length)
        if not (episodes or trials or min_steps):
            raise ValueError("sample needs episodes, trials or min_steps, got none of them.")
        if episodes and (trials or trial_length > 1):
            raise ValueError(f"With trials, episodes must be None, got {episodes}. Pass trials=n.")
        labels = None if task_ids is None else _labels(task_ids, count)
        plan = Plan(
            policies((self.policy, params)),
            labels=labels,
            noise_ids=[0] * count if common_noise else None,
            trial_length=trial_length,
            seed_span=seed_span(seed_per, trial_length, ("episode", "trial", "task")),
            eval=eval,
        )
        quota = Quota(episodes or trials or 1, min_steps or 0)
        if callable(reset_options):
            quota.options = reset_options
        else:
            quota.options = freeze_options(reset_options, "reset_options")
        with self._moving_on(seed), self._seeds.attempt():
            paths = sample_paths(self._runner, plan, quota, table, seed, progress)
            if labels is None:
                return paths
            by_label = task_maps.relabelled(paths.tasks, labels.tolist())
            task_ids = labels[paths.task_ids]
            return dataclasses.replace(paths, task_ids=task_ids, tasks=by_label, _has_labels=True)
