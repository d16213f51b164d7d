"""Meta-testing, named as in garage: explore, adapt, test."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from vecexec._internal import (
    BaseSampler,
    Plan,
    Quota,
    Seeded,
    TaskTable,
    draw_tasks,
    policies,
    port_runner,
    sample_paths,
    seeding,
)
from vecexec._util import checks, gym_compat, pickling
from vecexec._util.digest import digest
from vecexec._util.pickling import public
from vecexec._util.trees import Array
from vecexec.paths import Paths

_PROTOCOLS = ("batch", "sequential", "recurrent")


class _Outcome(NamedTuple):
    tested: Paths
    by_position: list[Paths]  # one episode of each task. Empty where their order means nothing.


def _own_copy(policy: Any) -> Any:
    """Tasks run side by side, so an algorithm that adapts in place must not mix them up."""
    return pickling.loads(pickling.freeze(policy, "a policy for MetaEvaluator"))


def _summary(paths: Paths, discount: float) -> dict[str, float]:
    returns = paths.returns()
    summary = {
        "NumEpisodes": len(paths),
        "AverageReturn": float(returns.mean()),
        "AverageDiscountedReturn": float(paths.returns(discount).mean()),
        "StdReturn": float(returns.std()),
        "MaxReturn": float(returns.max()),
        "MinReturn": float(returns.min()),
        "TerminationRate": float(paths.terminated.mean()),
    }
    if (rate := paths.summary().get("success_rate")) is not None:
        summary["SuccessRate"] = rate
    return summary


def _successes(paths: Paths) -> Array:
    """Some envs report only the successes, and an earlier call may have had none."""
    return paths.successes() if "success_rate" in paths.summary() else np.zeros(len(paths), bool)


def _fixed_tasks(sample_tasks: Callable[..., Any], count: int, seed: int) -> Any:
    """The tasks that `seed` stands for."""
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

    Args:
        sample_tasks: `sample_tasks(n_test_tasks)` gives the tasks of one evaluation.
        n_exploration_eps, n_test_episodes: for each task.
        prefix: of the figures' names.
        task_names: a name per task, or `f(task) -> name`. Tasks of one name are reported together.
        protocol: "batch" explores, adapts once and tests. "sequential" adapts after each
            exploration episode, to all of them so far, as PEARL does. "recurrent" runs one trial
            of exploration and test episodes, through which the policy keeps its state, as in RL².
        terminate_on_success: a test episode ends with its first success, as in Meta-World's papers.
        env, max_path_length, settings: as for `Sampler`.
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

    def evaluate(self, algo: Any, *, seed: int | None = None) -> dict[str, float]:
        """`algo` needs `get_exploration_policy()`, and to adapt, `adapt_policy(policy, paths)`.

        A `seed` fixes tasks and episodes. The call then neither reads nor advances `calls`.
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
        figures: dict[str, float] = {}
        for name, has_task in groups.items():
            summary = _summary(outcome.tested[has_task[outcome.tested.task_ids]], discount)
            for figure, curve in curves.items():
                for position, values in enumerate(curve):
                    summary[f"{figure}AtPosition/{position}"] = float(values[has_task].mean())
            figures |= {f"{self._prefix}/{name}/{key}": value for key, value in summary.items()}
        return figures

    def _run_trials(self, algo: Any, tasks: TaskTable, seeds: Iterator[int | None]) -> _Outcome:
        length = self._explorations + self._tests
        policy = _own_copy(algo.get_exploration_policy())
        first = self._explorations if self._ends_at_success else None
        plan = Plan(
            policies((policy, None)), trial_length=length, eval=True, success_ends_from=first
        )
        paths = sample_paths(self._runner, plan, Quota(1), tasks, next(seeds))
        by_position = [paths[paths.positions == position] for position in range(length)]
        return _Outcome(paths[paths.positions >= self._explorations], by_position)

    def _adapt_and_test(self, algo: Any, tasks: TaskTable, seeds: Iterator[int | None]) -> _Outcome:
        is_sequential = self._protocol == "sequential"
        explorer = _own_copy(algo.get_exploration_policy())
        plan = Plan(policies((explorer, None)))
        explored: list[Paths] = []
        for episodes in [1] * self._explorations if is_sequential else [self._explorations]:
            latest = sample_paths(self._runner, plan, Quota(episodes), tasks, next(seeds))
            numbers = latest.episode_ids + len(explored)
            explored.append(dataclasses.replace(latest, episode_ids=numbers, trial_ids=numbers))
            adapted = [
                (_own_copy(algo.adapt_policy(_own_copy(explorer), paths)), None)
                for paths in Paths.concatenate(explored).by_task().values()
            ]
            plan = Plan(policies(*adapted), policy_ids=range(len(tasks)))
        plan = plan._replace(eval=True, success_ends_from=0 if self._ends_at_success else None)
        tested = sample_paths(self._runner, plan, Quota(self._tests), tasks, next(seeds))
        if not is_sequential:
            return _Outcome(tested, [])
        tests = [tested[tested.episode_ids == episode] for episode in range(self._tests)]
        return _Outcome(tested, explored + tests)
