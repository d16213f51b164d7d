"""`Sampler`, which collects a given number of episodes, trials or steps for each task."""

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
    """Return a task's label in a form that can be the key of a dict.

    An entry of a tensor becomes a number, because two tensors are different keys even if their
    values are equal.
    """
    if type(given) is tuple:
        return tuple(map(_label, given))
    is_entry = getattr(given, "ndim", None) == 0 and not isinstance(given, np.generic)
    return trees.to_numpy(given)[()] if is_entry else given


def _labels(task_ids: Any, count: int) -> Array:
    """Return the user's `task_ids` as an array, which holds objects unless they are alike."""
    labels = list(map(_label, checks.sequence("task_ids", task_ids, count, "task")))
    alike = len(set(map(type, labels))) == 1 and np.isscalar(labels[0])
    if not alike:
        return trees.objects(labels)
    return trees.stack(labels) if type(labels[0]) is int else np.array(labels)


def _counts(name: str, value: Any, tasks: int) -> Any:
    """Check an argument that is None, one number for all tasks, or a number for each task."""
    if np.ndim(value) == 0:
        return checks.optional_integer(name, value)
    given = checks.sequence(name, value, tasks, "task")
    return [checks.integer(f"each of {name}", each) for each in given]


@public
class Sampler(BaseSampler):
    """Runs a policy for whole episodes of each task, and returns them as `Paths`.

    The paths follow from `seed` and from the number of earlier calls. They do not depend on
    `num_envs`, `workers` or `policy_in`, as long as an episode of your env depends only on its task
    and seed, and your policy treats each row on its own and takes its noise from `ctx`.

    Example:
        >>> def policy(obs, ctx):
        ...     return 0.1 * ctx.normal(2)
        >>> env = "vecexec/PointNavigation-v0"
        >>> with vecexec.Sampler(env, policy, max_path_length=20, seed=0) as sampler:
        ...     paths = sampler.sample(5, tasks=[[0.3, 0.1], [-0.2, 0.4]])
        >>> len(paths)
        10

    Args:
        env: The env to run, in any form that `Executor` takes.
        policy: A function `policy(obs, ctx)`. It gets a batch of observations, with one row for
            each running episode, and a `Context`. It returns one action for each row, or an `Act`.
        max_path_length: The number of steps after which an episode is truncated. With None, the env
            must end its episodes itself.
        num_envs: The number of episodes that run at once. It need not match the number of tasks. By
            default, vecexec chooses it from the kind of env and the workers.
        workers: Where the envs run, as for `Executor`.
        seed: The seed from which the episodes' seeds and the noise of `ctx` are derived. With None,
            it is drawn from `np.random`.
        set_task: A function `set_task(env, task)` that applies a task, as for `Executor`.
        timeout: The seconds that one call of an env, or of the policy, may take in a worker.
        restarts: The number of lost workers to replace before raising, as for `Executor`. The
            sampler runs the lost episodes again.
        start_timeout: The time limit for starting up, as for `Executor`.
        close_timeout: The time limit for closing an env, as for `Executor`.
        policy_in: Where the policy runs. "caller" runs it in your process, which suits a model on a
            GPU. "workers" gives each worker a copy, which saves a round trip at every step. The
            threads of a `ThreadPool` share your own object.
        get_state: A function `get_state(env)` that returns an array. It is called before each step,
            and its results become `paths.states`.
        schedule: Which envs the policy acts on in one call. With "lockstep", it gets all of them.
            With "alternate", it works on one half while the other half steps. With "first_ready",
            it gets those that have finished their step. The last two gain time only if the policy
            runs in the caller and the envs run in workers.
        fixed_batch: Whether to pad the policy's batch, so that every call in one process has the
            same number of rows. `jax.jit` then compiles only once. `ctx.active` marks the real
            rows.
        on_error: What happens when an env raises an exception. "raise" ends the call with an
            `EnvError`. "skip" leaves that trial out of the paths, and lists its error in
            `failures`.

    Attributes:
        policy: The policy. You may assign another one between calls.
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
        """The `EnvError` of each trial that the last call left out under `on_error="skip"`."""
        return list(self._runner.failures)

    @contextlib.contextmanager
    def _moving_on(self, seed: int | None) -> Iterator[None]:
        """Count a call that raised because all its trials were skipped.

        Otherwise the next call would get the same seeds, and fail on the same levels.
        """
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
        """Run the policy on each task, and return the episodes.

        Say how much each task gets with `episodes`, `trials` or `min_steps`. If you pass
        `min_steps` and one of the others, each task gets enough for both.

        Args:
            episodes: The number of episodes for each task, or a sequence with one number per task.
            min_steps: The least number of steps for each task. The task gets whole episodes, or
                whole trials, until it has that many.
            trials: The number of trials for each task, or a sequence with one number per task. A
                trial is a run of episodes in one env, through which the policy keeps its state.
            trial_length: The number of episodes in a trial. Use it with `trials` or `min_steps`.
            tasks: A sequence of any number of tasks. With None, the env runs as it was built. Once
                you have passed tasks, you must pass some in every call.
            task_ids: A label for each task, for `paths.task_ids`. By default, a task's id is its
                index.
            params: Any object, such as the weights for each task. The policy reads it as
                `ctx.params`.
            reset_options: The `options` for the env's `reset`. Pass a dict, or a function that
                takes the index of the task and the index of the episode, and returns a dict.
            seed: A seed for this call alone, which gives a fixed set of episodes, as for an
                evaluation. The call then neither reads nor advances `calls`.
            seed_per: Which episodes share one seed of the env. With "episode", each has its own.
                With "trial" or "task", all episodes of a trial or of a task share one. The policy's
                noise still differs from episode to episode.
            common_noise: Whether every task gets the same seeds, so that tasks can be compared
                under the same noise.
            eval: A flag that the policy reads as `ctx.eval`, for example to act without noise.
            progress: Whether to show a progress bar.

        Returns:
            `Paths` with one path for each episode, ordered by task and then by episode.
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
