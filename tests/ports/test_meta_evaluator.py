import copy

import numpy as np
import pytest
from gymnasium.wrappers import RecordEpisodeStatistics
from zoo import Script, zeros

from vecexec import Act, MetaEvaluator, random_policy
from vecexec.envs import PointNavigation

FEW = {"n_test_tasks": 2, "n_exploration_eps": 3, "n_test_episodes": 2, "max_path_length": 2}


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


class Paid(PointNavigation):
    """The reward is the first action times the task."""

    def set_task(self, task):
        self.factor = task

    def step(self, action):
        return np.zeros(2, np.float32), float(action[0] * self.factor), False, False, {}


def curve(result, name):
    return [result[f"MetaTest/{name}/ReturnAtPosition/{position}"] for position in range(5)]


def test_a_recurrent_policy_keeps_its_state_into_the_test_episodes(workers, policy_in):
    class Counter:
        def get_exploration_policy(self):
            return self

        def initial_state(self, n):
            return np.zeros((n, 2))

        def __call__(self, obs, ctx):
            return Act(ctx.state, state=ctx.state + 1)

    settings = {"protocol": "recurrent", "workers": workers, "policy_in": policy_in, **FEW}
    with MetaEvaluator(Paid, sample_tasks=lambda n: [1, 3], **settings) as evaluator:
        result = evaluator.evaluate(Counter())
    assert curve(result, "0") == [1, 5, 9, 13, 17]
    assert curve(result, "Average") == [2, 10, 18, 26, 34]
    assert (result["MetaTest/1/AverageReturn"], result["MetaTest/1/NumEpisodes"]) == (45, 2)


def test_a_sequential_algorithm_adapts_to_all_of_its_tasks_episodes_so_far(workers, policy_in):
    class Summer:
        def get_exploration_policy(self):
            return lambda obs, ctx: np.ones_like(obs)

        def adapt_policy(self, policy, paths):
            assert paths.episode_ids.tolist() == list(range(len(paths)))
            total = paths.rewards.sum()
            return lambda obs, ctx: np.full_like(obs, total + ctx.eval)

    settings = {"protocol": "sequential", "workers": workers, "policy_in": policy_in, **FEW}
    with MetaEvaluator(Paid, sample_tasks=lambda n: [1, 2], **settings) as evaluator:
        result = evaluator.evaluate(Summer())
    assert curve(result, "0") == [2, 4, 12, 38, 38]
    assert curve(result, "1") == [4, 16, 80, 404, 404]
    assert result["MetaTest/Average/AverageReturn"] == 221


@pytest.mark.parametrize("protocol", ["batch", "sequential", "recurrent"])
def test_a_seed_fixes_tasks_and_episodes(protocol):
    def sample_tasks(n, seed=0):
        return PointNavigation().sample_tasks(n, seed)

    settings = {"sample_tasks": sample_tasks, "protocol": protocol, **FEW}
    with MetaEvaluator(PointNavigation, task_names=str, **settings) as evaluator:
        first, again, other = (evaluator.evaluate(Algo(False), seed=seed) for seed in (0, 0, 1))
        assert evaluator.calls == 0
    assert first == again
    assert first.keys() != other.keys()


def test_a_seed_is_refused_where_it_cannot_fix_the_tasks():
    own = np.random.default_rng()

    def sample_tasks(n):
        return own.normal(size=(n, 2))

    with MetaEvaluator(PointNavigation, sample_tasks=sample_tasks, **FEW) as evaluator:
        with pytest.raises(ValueError, match="take an argument seed"):
            evaluator.evaluate(Algo(False), seed=0)
        assert evaluator.evaluate(Algo(False))["MetaTest/Average/NumEpisodes"] == 4
    with MetaEvaluator(
        PointNavigation, sample_tasks=lambda n: np.random.rand(n, 2), **FEW
    ) as evaluator:
        assert evaluator.evaluate(Algo(False), seed=0) == evaluator.evaluate(Algo(False), seed=0)
    with pytest.raises(ValueError, match="protocol must be one of"):
        MetaEvaluator(PointNavigation, sample_tasks=sample_tasks, protocol="pearl", **FEW)


def test_the_constructors_seed_covers_the_tasks():
    def names(sample_tasks, protocol="sequential"):
        settings = {"sample_tasks": sample_tasks, "task_names": str, "seed": 0, **FEW}
        with MetaEvaluator(PointNavigation, protocol=protocol, **settings) as evaluator:
            return [list(evaluator.evaluate(Algo(False))) for _ in range(2)]

    first, second = names(PointNavigation().sample_tasks)
    assert [first, second] == names(PointNavigation().sample_tasks)
    assert first != second

    for protocol in ("batch", "recurrent"):
        for function in (
            lambda n: np.random.rand(n, 2),
            lambda n, seed=None: np.random.default_rng(seed).random((n, 2)),
        ):
            first, second = names(function, protocol)
            assert [first, second] == names(function, protocol) and first != second


WEIGHTS = np.zeros(2)


def by_global(obs, ctx):
    return np.tile(WEIGHTS, (len(obs), 1))


class Linear:
    def __init__(self):
        self.weights = np.zeros(2)

    def __call__(self, obs, ctx):
        return np.tile(self.weights, (len(obs), 1))


class InPlace:
    """Adds the task to the weights that `pick` chooses, and returns the policy that it got."""

    def __init__(self, policy, pick):
        self.policy, self.pick, self.adaptations = policy, pick, 0

    def get_exploration_policy(self):
        return self.policy

    def adapt_policy(self, policy, paths):
        self.adaptations += 1
        self.pick(self, policy)[:] += paths.tasks[paths.task_ids[0]]
        return lambda obs, ctx: policy(obs, ctx)


def returns_by_task(algo):
    with MetaEvaluator(Paid, sample_tasks=lambda n: [1, 3], **FEW) as evaluator:
        figures = evaluator.evaluate(algo)
    return [figures[f"MetaTest/{task}/AverageReturn"] for task in range(2)]


def test_each_task_may_adapt_its_copy_in_place():
    algo = InPlace(Linear(), lambda algo, given: given.weights)
    assert returns_by_task(algo) == [2, 18]
    assert algo.adaptations == 2 and not algo.policy.weights.any()


@pytest.mark.parametrize(
    ("policy", "pick"),
    [(by_global, lambda algo, given: WEIGHTS), (Linear(), lambda algo, given: algo.policy.weights)],
)
def test_weights_that_tasks_would_share_are_refused(policy, pick):
    with pytest.raises(ValueError, match="weights of its own"):
        returns_by_task(InPlace(policy, pick))


LOSSES = []


def test_an_adaptation_may_log_to_a_global():
    class Learner(Linear):
        def get_exploration_policy(self):
            return self

        def adapt_policy(self, policy, paths):
            policy.weights += paths.tasks[paths.task_ids[0]]
            LOSSES.append(paths.returns())
            return policy

    assert returns_by_task(Learner()) == [2, 18]


def test_switching_the_copy_to_evaluation_is_no_adaptation():
    def pick(algo, given):
        given.training = False
        return algo.policy.weights

    with pytest.raises(ValueError, match="weights of its own"):
        returns_by_task(InPlace(Linear(), pick))


def test_adapting_the_original_of_a_fresh_exploration_policy_is_refused():
    algo = InPlace(Linear(), lambda algo, given: algo.policy.weights)
    algo.get_exploration_policy = lambda: copy.deepcopy(algo.policy)
    adapt, algo.adapt_policy = algo.adapt_policy, lambda given, paths: adapt(given, paths) and given
    with pytest.raises(ValueError, match="weights of its own"):
        returns_by_task(algo)


def test_an_algorithm_may_restore_one_policy_for_each_task():
    class Restoring:
        policy = Linear()

        def get_exploration_policy(self):
            self.policy.weights[:] = 0
            return self.policy

        def adapt_policy(self, policy, paths):
            self.policy.weights += paths.tasks[paths.task_ids[0]]
            return self.policy

    assert returns_by_task(Restoring()) == [2, 18]


class Remembers:
    """Its action says what it remembers: the steps in its state, the last reward, its position."""

    def __init__(self, has_objects):
        self.has_objects = has_objects

    def get_exploration_policy(self):
        return self

    def initial_state(self, n):
        return [[] for _ in range(n)] if self.has_objects else np.zeros(n)

    def __call__(self, obs, ctx):
        if self.has_objects:
            for history in ctx.state:
                history.append("step")
        else:
            ctx.state[:] += 1
        steps = np.array(list(map(len, ctx.state))) if self.has_objects else ctx.state
        memory = steps + 10 * ctx.position + 100 * (ctx.prev_reward % 10)
        return Act(np.column_stack([memory, memory]), state=ctx.state)


class Succeeds(Paid):
    """A task is the number of steps until the first success."""

    def reset(self, **arguments):
        self.steps = 0
        return super().reset(**arguments)

    def step(self, action):
        self.steps += 1
        info = {"success": self.steps >= self.factor}
        return np.zeros(2, np.float32), float(action[0]), False, False, info


@pytest.mark.parametrize("has_objects", [False, True])
@pytest.mark.parametrize("layout", [{}, {"fixed_batch": True}, {"schedule": "alternate"}])
def test_meta_worlds_test_episodes_start_from_the_same_memory(workers, has_objects, layout):
    settings = {"protocol": "recurrent", "terminate_on_success": True, "workers": workers}
    settings |= {**FEW, "n_exploration_eps": 2, "n_test_episodes": 3, **layout}
    with MetaEvaluator(Succeeds, sample_tasks=lambda n: [1, 2], **settings) as evaluator:
        figures = evaluator.evaluate(Remembers(has_objects))
    assert curve(figures, "0") == [103, 527, 425, 425, 425]
    assert curve(figures, "1") == [103, 527, 951, 951, 951]


def test_meta_worlds_average_is_over_classes():
    settings = {**FEW, "n_test_tasks": 4, "protocol": "recurrent", "terminate_on_success": True}
    with MetaEvaluator(
        Succeeds, sample_tasks=lambda n: [1, 1, 1, 9], task_names=str, **settings
    ) as evaluator:
        figures = evaluator.evaluate(Remembers(False))
    assert figures["MetaTest/Average/SuccessRate"] == 0.5
    assert figures["MetaTest/Average/SuccessAtPosition/4"] == 0.5
    by_class = figures["MetaTest/1/AverageReturn"], figures["MetaTest/9/AverageReturn"]
    assert figures["MetaTest/Average/AverageReturn"] == pytest.approx(np.mean(by_class))


def test_episode_statistics_count_the_ends_by_success(workers, policy_in, tmp_path):
    class Logged(RecordEpisodeStatistics):
        def close(self):
            with open(tmp_path / "lengths", "a") as file:
                print(*self.length_queue, file=file)

    settings = {**FEW, "terminate_on_success": True, "max_path_length": 4, "num_envs": 2}
    with MetaEvaluator(
        lambda: Logged(Succeeds()),
        sample_tasks=lambda n: [1, 4],
        workers=workers,
        policy_in=policy_in,
        **settings,
    ) as evaluator:
        evaluator.evaluate(Algo(False))
    assert sorted((tmp_path / "lengths").read_text().split()) == ["1"] * 2 + ["4"] * 8
