import numpy as np
import pytest
from zoo import Script, zeros

from vecexec import MetaEvaluator, random_policy
from vecexec.envs import PointNavigation


class Seeker:
    goal = None

    def __call__(self, obs, ctx):
        return random_policy(obs, ctx) if self.goal is None else self.goal - obs


class Algo:
    """Finds the goal from the distances in the rewards, and adapts its one policy in place."""

    discount = 0.5

    def __init__(self, adapts):
        self.adapts, self.policy = adapts, Seeker()

    def get_exploration_policy(self):
        return Seeker()

    def adapt_policy(self, policy, paths):
        if self.adapts:
            at = paths.next_observations
            terms = np.column_stack([-2 * at, np.ones(len(at))])
            self.policy.goal = np.linalg.lstsq(
                terms, paths.rewards**2 - (at**2).sum(1), rcond=None
            )[0][:2]
        return self.policy


def evaluate(algo, **layout):
    with MetaEvaluator(
        PointNavigation,
        sample_tasks=lambda n: PointNavigation().sample_tasks(n, seed=0),
        n_test_tasks=6,
        n_exploration_eps=2,
        n_test_episodes=10,
        max_path_length=20,
        seed=0,
        **layout,
    ) as evaluator:
        return evaluator.evaluate(algo)


def test_only_an_algorithm_that_adapts_gains(workers, policy_in):
    adapted = evaluate(Algo(True), workers=workers, policy_in=policy_in)
    assert adapted == evaluate(Algo(True))
    assert adapted["MetaTest/Average/MinReturn"] > -2
    assert evaluate(Algo(False))["MetaTest/Average/AverageReturn"] < -7


def test_the_figures_match_sums_by_hand():
    def script(t, task):
        return {"reward": task, "done": task == 1, "info": {"success": task == 2 and t == 1}}

    algo = Algo(False)
    algo.get_exploration_policy, algo.policy = lambda: zeros, zeros
    settings = {
        "n_exploration_eps": 1,
        "n_test_episodes": 2,
        "max_path_length": 2,
        "n_test_tasks": 3,
    }
    evaluator = MetaEvaluator(
        lambda: Script(script),
        sample_tasks=lambda n: [1, 2, 3],
        prefix="T",
        task_names=["a", "a", "b"],
        **settings,
    )
    result = evaluator.evaluate(algo)
    assert {key[4:]: value for key, value in result.items() if key.startswith("T/a/")} == {
        "NumEpisodes": 4,
        "AverageReturn": 2.5,
        "AverageDiscountedReturn": 2.0,
        "StdReturn": 1.5,
        "MaxReturn": 4,
        "MinReturn": 1,
        "TerminationRate": 0.5,
        "SuccessRate": 0.5,
    }
    assert result["T/Average/NumEpisodes"] == 6
    algo.adapt_policy = lambda policy, paths: 1 / 0
    with pytest.raises(ZeroDivisionError):
        evaluator.evaluate(algo)
    assert evaluator.calls == 2
    with pytest.raises(ValueError, match="task_names must have 3"):
        MetaEvaluator(Script, sample_tasks=range, task_names=["a"], **settings)
