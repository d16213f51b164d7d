"""Meta-testing, named as in garage: explore, adapt, test."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from vecexec._base import checks, pickling
from vecexec._sampling.demand import Demand
from vecexec._sampling.plan import Plan, actors
from vecexec._sampling.runner import Runner, RunnerSampler
from vecexec.paths import Paths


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
    if "success" in paths.env_infos:
        summary["SuccessRate"] = float(np.mean([np.any(p["env_infos"]["success"]) for p in paths]))
    return summary


class MetaEvaluator(RunnerSampler):
    """Measures how well an algorithm adapts to tasks from `sample_tasks(n_test_tasks)`.

    `task_names` is a name per task, or `f(task) -> name`. Tasks of one name are reported together.
    `Sampler`'s keyword arguments apply too.
    """

    def __init__(
        self,
        env: Any,
        *,
        sample_tasks: Callable[[int], Sequence[Any]],
        n_test_tasks: int,
        n_exploration_eps: int,
        n_test_episodes: int,
        max_path_length: int | None,
        prefix: str = "MetaTest",
        task_names: Sequence[str] | Callable[[Any], str] | None = None,
        **settings: Any,
    ) -> None:
        checks.function("sample_tasks", sample_tasks, "sample_tasks(n)")
        self._sample_tasks = sample_tasks
        self._num_tasks = checks.integer("n_test_tasks", n_test_tasks)
        self._explore = Demand(checks.integer("n_exploration_eps", n_exploration_eps))
        self._test = Demand(checks.integer("n_test_episodes", n_test_episodes))
        self._prefix = prefix
        self._names: Any = range(n_test_tasks) if task_names is None else task_names
        if not callable(self._names):
            self._names = checks.sequence("task_names", self._names, n_test_tasks, "test task")
        self._runner = Runner(env, max_path_length=max_path_length, **settings)
        super().__init__(self._runner)

    def evaluate(self, algo: Any) -> dict[str, float]:
        """`algo` needs `get_exploration_policy()` and `adapt_policy(policy, paths)`."""
        for method in ("get_exploration_policy", "adapt_policy"):
            checks.function(f"algo.{method}", getattr(algo, method, None), f"{method}(...)")
        discount = getattr(algo, "discount", None)
        discount = 1.0 if discount is None else checks.number("algo.discount", discount, 0, 1)
        count = self._num_tasks
        tasks = checks.sequence("sample_tasks(n)", self._sample_tasks(count), count, "test task")
        names = list(map(str, map(self._names, tasks) if callable(self._names) else self._names))
        if "Average" in names:
            raise ValueError("task_names must not include 'Average', which stands for all tasks.")
        with self._runner.seeds.attempt():
            tested = self._adapt_and_test(algo, tasks)
            labels = np.array(names)[tested.task_ids]
            groups = {name: tested[labels == name] for name in names} | {"Average": tested}
            return {
                f"{self._prefix}/{name}/{figure}": value
                for name, paths in groups.items()
                for figure, value in _summary(paths, discount).items()
            }

    def _adapt_and_test(self, algo: Any, tasks: list[Any]) -> Paths:
        explorer = _own_copy(algo.get_exploration_policy())
        plan = Plan(actors=actors((explorer, None))).with_tasks(tasks)
        explored = self._runner.collect(plan, self._explore)
        adapted = [
            (_own_copy(algo.adapt_policy(_own_copy(explorer), paths)), None)
            for paths in explored.by_task().values()
        ]
        plan = Plan(actors=actors(*adapted), actor_ids=range(len(tasks)), eval=True)
        return self._runner.collect(plan.with_tasks(tasks), self._test)
