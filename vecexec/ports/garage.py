"""`MetaEvaluator`, which explores, lets an algorithm adapt, and tests. Its name is garage's."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from vecexec._internal import (
    BaseSampler,
    Plan,
    Quota,
    Seeded,
    TaskTable,
    Walk,
    draw_tasks,
    policies,
    port_runner,
    sample_paths,
    seeding,
)
from vecexec._util import checks, gym_compat, pickling
from vecexec._util.digest import Scan, digest
from vecexec._util.pickling import public
from vecexec._util.trees import Array
from vecexec.paths import Paths

_PROTOCOLS = ("batch", "sequential", "recurrent")
_IN_PLACE = (
    "adapt_policy must return a policy with weights of its own, but it has changed {}. "
    "All tasks are tested side by side, so they cannot share weights. Keep the weights in the "
    "policy object, and adapt the one that adapt_policy is given, or return a new one."
)


class _Outcome(NamedTuple):
    """The episodes of one evaluation.

    Attributes:
        tested: The test episodes.
        by_position: The first episode of every task, then the second, and so on, including the
            exploration. The list is empty if the order of the episodes means nothing.
    """

    tested: Paths
    by_position: list[Paths]


def _own_copy(policy: Any) -> Any:
    """Return a copy of the policy.

    Tasks run side by side. Without copies, an algorithm that adapts in place would mix them up.
    """
    return pickling.loads(pickling.freeze(policy, "a policy for MetaEvaluator"))


def _readable(policy: Any) -> list[Any]:
    """Return all objects that a call of the policy can read, global variables included."""
    return Walk(policy.__call__ if inspect.ismethod(policy.__call__) else policy).values()


def _weights(value: Any) -> str:
    """Return a digest of the arrays alone, since `eval()` or a logged loss is no adaptation."""
    return digest([array for array in Scan(value, contents=False).arrays() if array.ndim])


def _adapt(algo: Any, paths: Paths) -> Any:
    """Return a copy of the policy that `algo` makes of one task's exploration `paths`."""
    explorer = algo.get_exploration_policy()
    given = _own_copy(explorer)
    readable, weights, given_weights = (
        digest(_readable(explorer)),
        _weights(explorer),
        _weights(given),
    )
    adapted = algo.adapt_policy(given, paths)
    checks.function("what adapt_policy returns", adapted, "policy(obs, ctx)")
    if Scan(adapted, contents=False).has_met(given) and _weights(given) == given_weights:
        has_changed = digest(_readable(explorer)) != readable
        if has_changed or (adapted is given and _weights(algo.get_exploration_policy()) != weights):
            raise ValueError(_IN_PLACE.format("the exploration policy, and not its copy"))
    return _own_copy(adapted)


def _adapt_to_each(algo: Any, explored: Iterable[Paths]) -> list[Any]:
    """Return a policy for each task. Adapting to one task must not change another's policy."""
    adapted, weights = [], []
    for paths in explored:
        adapted.append(_adapt(algo, paths))
        weights.append(_weights(_readable(adapted[-1])))
    if [_weights(_readable(policy)) for policy in adapted] != weights:
        raise ValueError(_IN_PLACE.format("a global variable that an earlier task's policy reads"))
    return adapted


def _summary(paths: Paths, weights: Array, discount: float) -> dict[str, float]:
    """Return garage's figures for `paths`, in which each path counts as much as its weight."""

    def mean(values: Array) -> float:
        return float(np.average(values, weights=weights))

    returns = paths.returns()
    summary = {
        "NumEpisodes": len(paths),
        "AverageReturn": mean(returns),
        "AverageDiscountedReturn": mean(paths.returns(discount)),
        "StdReturn": math.sqrt(mean(np.square(returns - mean(returns)))),
        "MaxReturn": float(returns.max()),
        "MinReturn": float(returns.min()),
        "TerminationRate": mean(paths.terminated),
    }
    if "success_rate" in paths.summary():
        summary["SuccessRate"] = mean(paths.successes())
    return summary


def _successes(paths: Paths) -> Array:
    """Return whether each path succeeded, also if no step reported on that.

    Some envs put the key into their infos only on success, so a call without any lacks it.
    """
    return paths.successes() if "success_rate" in paths.summary() else np.zeros(len(paths), bool)


def _fixed_tasks(sample_tasks: Callable[..., Any], count: int, seed: int) -> Any:
    """Return the tasks that `seed` stands for, or raise if `sample_tasks` does not repeat them."""
    key = seeding.branch(seed, seeding.TASKS)
    if gym_compat.default_of(sample_tasks, "seed") is not False:
        return Seeded(functools.partial(sample_tasks, seed=seed))(key, count)
    seeded = Seeded(sample_tasks)
    first, second = seeded(key, count), seeded(key, count)
    if digest(first) != digest(second):
        raise ValueError(
            "With a seed, sample_tasks must give the same tasks for the same random numbers, got "
            f"{checks.shown(first)} and then {checks.shown(second)}. Have it take an argument seed."
        )
    return first


@public
class MetaEvaluator(BaseSampler):
    """Measures how well an algorithm adapts to new tasks.

    It explores each task, lets the algorithm adapt, and runs test episodes. The tasks run side by
    side, each with its own copy of the policy.

    Example:
        >>> class Algo:
        ...     def get_exploration_policy(self):
        ...         return vecexec.random_policy
        ...
        ...     def adapt_policy(self, policy, paths):
        ...         best = paths.next_observations[paths.rewards.argmax()]
        ...         return lambda obs, ctx: best - obs
        >>> with vecexec.MetaEvaluator(
        ...     "vecexec/PointNavigation-v0",
        ...     sample_tasks=vecexec.envs.PointNavigation().sample_tasks,
        ...     n_test_tasks=5,
        ...     n_exploration_eps=10,
        ...     n_test_episodes=1,
        ...     max_path_length=20,
        ... ) as evaluator:
        ...     figures = evaluator.evaluate(Algo())
        >>> figures["MetaTest/Average/NumEpisodes"]
        5

    Args:
        env: As for `Sampler`.
        sample_tasks: `sample_tasks(n_test_tasks)` returns the tasks of one evaluation.
        n_test_tasks: The number of tasks in one evaluation.
        n_exploration_eps: The episodes of each task that the algorithm may adapt to.
        n_test_episodes: The episodes of each task that the figures are taken from.
        max_path_length: As for `Sampler`.
        prefix: The start of each figure's name.
        task_names: A name for each task, or a function that returns a task's name. Tasks of one
            name are reported together.
        protocol: "batch" explores, adapts once and tests, as for MAML. "sequential" adapts after
            each exploration episode, to all of them so far, as PEARL does. "recurrent" runs
            exploration and tests as one trial, through which the policy keeps its state, as in RL².
        terminate_on_success: Follow the protocol of Meta-World's papers. A test episode ends with
            its first success. A recurrent policy starts each test episode from the memory that the
            exploration has left. Each of `task_names` counts alike in the average, however many
            tasks have it.
        **settings: Further arguments of `Sampler`, such as `workers` and `seed`, but not
            `on_error`.
    """

    def __init__(
        self,
        env: Any,
        *,
        sample_tasks: Callable[..., Sequence[Any]],
        n_test_tasks: int,
        n_exploration_eps: int,
        n_test_episodes: int,
        max_path_length: int | None,
        prefix: str = "MetaTest",
        task_names: Sequence[str] | Callable[[Any], str] | None = None,
        protocol: Literal["batch", "sequential", "recurrent"] = "batch",
        terminate_on_success: bool = False,
        **settings: Any,
    ) -> None:
        checks.function("sample_tasks", sample_tasks, "sample_tasks(n)")
        self._sample_tasks = sample_tasks
        self._num_tasks = checks.integer("n_test_tasks", n_test_tasks)
        self._explorations = checks.integer("n_exploration_eps", n_exploration_eps)
        self._tests = checks.integer("n_test_episodes", n_test_episodes)
        if protocol not in _PROTOCOLS:
            raise ValueError(f"protocol must be one of {list(_PROTOCOLS)}, got {protocol!r}.")
        self._protocol = protocol
        self._ends_at_success = checks.flag("terminate_on_success", terminate_on_success)
        self._prefix = prefix
        self._names: Any = range(n_test_tasks) if task_names is None else task_names
        if not callable(self._names):
            self._names = checks.sequence("task_names", self._names, n_test_tasks, "test task")
        super().__init__(port_runner(env, max_path_length=max_path_length, **settings))
        self._fix_settings(*inspect.signature(MetaEvaluator).parameters)

    def evaluate(self, algo: Any, *, seed: int | None = None) -> dict[str, float]:
        """Run one evaluation, and return its figures by name.

        Args:
            algo: The algorithm. It needs a method `get_exploration_policy()`. Unless the protocol
                is "recurrent", it also needs `adapt_policy(policy, paths)`, which gets a copy of
                the exploration policy and one task's paths, and returns the adapted policy. If it
                has an attribute `discount`, that is used for the discounted return.
            seed: A seed for this call alone. Calls with the same seed have the same tasks and the
                same seeds for their episodes, and neither read nor advance `calls`.

        Returns:
            A dict with keys such as "MetaTest/Average/AverageReturn". The middle part is a task's
            name or index, or "Average" for all tasks. The figures of the test episodes are
            `NumEpisodes`, `AverageReturn`, `AverageDiscountedReturn`, `StdReturn`, `MaxReturn`,
            `MinReturn`, `TerminationRate` and, if the env reports successes, `SuccessRate`. The
            protocols "sequential" and "recurrent" add `ReturnAtPosition/0`, `SuccessAtPosition/0`
            and so on, counted from the first exploration episode.
        """
        is_recurrent = self._protocol == "recurrent"
        for method in ["get_exploration_policy"] + ([] if is_recurrent else ["adapt_policy"]):
            checks.function(f"algo.{method}", getattr(algo, method, None), f"{method}(...)")
        discount = getattr(algo, "discount", None)
        discount = 1.0 if discount is None else checks.number("algo.discount", discount, 0, 1)

        count = self._num_tasks
        seeds: Iterator[int | None]
        if seed is None:
            tasks = draw_tasks(self._sample_tasks, self._seeds.task_key(), count)
            seeds = itertools.repeat(None)
        else:
            root = checks.integer("seed", seed, 0)
            tasks = _fixed_tasks(self._sample_tasks, count, root)
            seeds = (seeding.branch(root, call) for call in itertools.count())
        tasks = checks.sequence("sample_tasks(n)", tasks, count, "test task")
        names = list(map(str, map(self._names, tasks) if callable(self._names) else self._names))
        if "Average" in names:
            raise ValueError("task_names must not include 'Average', which stands for all tasks.")

        with self._seeds.attempt():
            run = self._run_trials if is_recurrent else self._adapt_and_test
            return self._figures(run(algo, TaskTable(tasks), seeds), names, discount)

    def _figures(self, outcome: _Outcome, names: list[str], discount: float) -> dict[str, float]:
        labels = np.array(names)
        groups = {name: labels == name for name in names} | {"Average": np.ones(len(names), bool)}
        curves = {"Return": [paths.returns() for paths in outcome.by_position]}
        if "success_rate" in outcome.tested.summary():
            curves["Success"] = list(map(_successes, outcome.by_position))
        weights = np.ones(len(names))
        if self._ends_at_success:  # Meta-World averages over classes, and not over tasks.
            weights /= [names.count(name) for name in names]
        figures: dict[str, float] = {}
        for name, has_task in groups.items():
            tested = outcome.tested[has_task[outcome.tested.task_ids]]
            summary = _summary(tested, weights[tested.task_ids], discount)
            for figure, curve in curves.items():
                for position, values in enumerate(curve):
                    mean = np.average(values[has_task], weights=weights[has_task])
                    summary[f"{figure}AtPosition/{position}"] = float(mean)
            figures |= {f"{self._prefix}/{name}/{key}": value for key, value in summary.items()}
        return figures

    def _run_trials(self, algo: Any, tasks: TaskTable, seeds: Iterator[int | None]) -> _Outcome:
        length = self._explorations + self._tests
        policy = _own_copy(algo.get_exploration_policy())
        first = self._explorations if self._ends_at_success else None
        plan = Plan(policies((policy, None)), trial_length=length, eval=True, first_test=first)
        paths = sample_paths(self._runner, plan, Quota(1), tasks, next(seeds))
        by_position = [paths[paths.positions == position] for position in range(length)]
        return _Outcome(paths[paths.positions >= self._explorations], by_position)

    def _adapt_and_test(self, algo: Any, tasks: TaskTable, seeds: Iterator[int | None]) -> _Outcome:
        is_sequential = self._protocol == "sequential"
        plan = Plan(policies((_own_copy(algo.get_exploration_policy()), None)))
        explored: list[Paths] = []
        for episodes in [1] * self._explorations if is_sequential else [self._explorations]:
            latest = sample_paths(self._runner, plan, Quota(episodes), tasks, next(seeds))
            numbers = latest.episode_ids + len(explored)
            explored.append(dataclasses.replace(latest, episode_ids=numbers, trial_ids=numbers))
            adapted = _adapt_to_each(algo, Paths.concatenate(explored).by_task().values())
            pairs = [(policy, None) for policy in adapted]
            plan = Plan(policies(*pairs), policy_ids=range(len(tasks)))
        plan = plan._replace(eval=True, first_test=0 if self._ends_at_success else None)
        tested = sample_paths(self._runner, plan, Quota(self._tests), tasks, next(seeds))
        if not is_sequential:
            return _Outcome(tested, [])
        tests = [tested[tested.episode_ids == episode] for episode in range(self._tests)]
        return _Outcome(tested, explored + tests)
