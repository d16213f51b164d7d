import functools
import io
import os
import pickle

import gymnasium as gym
import numpy as np
import pytest
from helpers import assert_same

import vecexec

metaworld = pytest.importorskip("metaworld")

from metaworld.env_dict import ALL_V3_ENVIRONMENTS  # noqa: E402
from metaworld.evaluation import metalearning_evaluation  # noqa: E402
from metaworld.policies import ENV_POLICY_MAP, SawyerReachV3Policy  # noqa: E402

from vecexec.adapters import metaworld as adapter  # noqa: E402
from vecexec.adapters.metaworld import benchmark, make, models, set_task  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:Constant")


@functools.cache
def tasks_of(name, kind="MT1"):
    return benchmark(kind, env_name=name, seed=0).train_tasks


def play(env, task, actions):
    """`actions(observation)` gives the next one, or None."""
    env.set_task(task)
    trace = [env.reset()]
    while (action := actions(trace[-1][0])) is not None:
        trace.append(env.step(action))
    return trace


def described(value):
    """So that a comparison sees types and every bit."""
    if isinstance(value, dict):
        return {key: described(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(described, value))
    return type(value), np.asarray(value).dtype, np.asarray(value).tobytes()


def compare(ours, stock, task, policy, steps):
    actions = []

    def act(observation):
        actions.append(policy(observation.copy()) if len(actions) < steps else None)
        return actions[-1]

    expected = play(stock, task, act)
    found = play(ours, task, lambda observation, each=iter(actions): next(each))  # noqa: B008
    for step, pair in enumerate(zip(found, expected, strict=True)):
        assert described(pair[0]) == described(pair[1]), (task.env_name, step)


def at_random(dtype=np.float32):
    rng = np.random.default_rng(0)
    return lambda observation: rng.uniform(-1.2, 1.2, 4).astype(dtype)


@pytest.mark.parametrize("steps", [80, pytest.param(500, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", ALL_V3_ENVIRONMENTS)
def test_every_class_gives_the_stock_bits(name, steps):
    ours, stock = make(name), ALL_V3_ENVIRONMENTS[name]()
    assert type(ours.unwrapped) is not type(stock)
    seen, hidden = tasks_of(name), tasks_of(name, "ML1")
    for version, dtype in (("v2", np.float32), ("v1", np.float64)):
        ours.unwrapped.reward_function_version = stock.reward_function_version = version
        compare(ours, stock, seen[0], ENV_POLICY_MAP[name]().get_action, steps)
        compare(ours, stock, hidden[1 + (version == "v1")], at_random(dtype), steps // 4)


def compare_batch(envs, singles, policy, steps):
    """`singles` have the tasks and edits of the executor `envs`. Return the last truncations."""
    envs.reset()
    for env in singles:
        env.reset()
    for _ in range(steps):
        actions = np.array([policy(None) for _ in singles])
        observations, rewards, terminated, truncated, infos = envs.step(actions)
        for row, env in enumerate(singles):
            *expected, info = env.step(actions[row])
            assert observations[row].tobytes() == expected[0].tobytes()
            assert [rewards[row], terminated[row], truncated[row]] == expected[1:]
            assert {key: infos[key][row] for key in info} == info
    return truncated.tolist()


@pytest.fixture
def batch(keep):
    """An executor whose envs are of three classes, and an env for each that steps alone."""
    tasks = [tasks_of(name)[0] for name in ("push-v3", "door-open-v3", "hammer-v3")]
    envs = keep(vecexec.Executor(make, 3, autoreset_mode="Disabled"))
    envs.set_tasks(tasks)
    singles = [make(task.env_name) for task in tasks]
    for env, task in zip(singles, tasks):
        env.set_task(task)
    return envs, singles


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_batch_runs_all_physics_first_and_gives_the_bits_of_single_envs(batch, dtype):
    envs, singles = batch
    for env in (envs.envs[0], singles[0]):
        env.unwrapped.max_path_length = 5
    for env in (envs.envs[1], singles[1]):
        env.set_wrapper_attr("_max_episode_steps", 5)
    first, last, lengths = envs.envs[0].unwrapped, envs.envs[2].unwrapped, []

    def evaluate_state(*args, original=first.evaluate_state):
        lengths.append(last.curr_path_length)
        return original(*args)

    first.evaluate_state = evaluate_state
    assert compare_batch(envs, singles, at_random(dtype), 5) == [True, True, False]
    assert lengths == [1, 2, 3, 4, 5]


def test_a_step_that_a_user_has_replaced_gets_the_whole_step(batch):
    envs, singles = batch
    for first, second, third in (envs.envs, singles):
        for layer in (first, second.unwrapped):
            layer.step = lambda action, step=layer.step: step(-action)
        third.env = gym.wrappers.TransformAction(third.env, np.negative, None)
    compare_batch(envs, singles, at_random(), 3)


def test_a_failed_step_names_its_env_and_leaves_nothing_behind(batch):
    envs, singles = batch
    envs.reset()
    envs.envs[1].unwrapped.evaluate_state = None
    with pytest.raises(vecexec.EnvError, match="nv 1 failed in step"):
        envs.step(np.ones((3, 4)))
    del envs.envs[1].unwrapped.evaluate_state
    compare_batch(envs, singles, at_random(), 2)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("ML1", {"env_name": "pick-place-v3"}),
        ("MT1", {"env_name": "door-open-v3"}),
        *(
            pytest.param(name, {}, marks=pytest.mark.slow)
            for name in ("ML10", "ML25", "ML45", "MT10", "MT25", "MT50")
        ),
    ],
)
def test_benchmarks_equal_the_stock_ones(name, arguments):
    ours, stock = (
        benchmark(name, seed=3, **arguments),
        getattr(metaworld, name)(seed=3, **arguments),
    )
    assert type(ours) is type(stock) and vars(ours) == vars(stock)


EDITS = {
    "gravity": lambda env: env.model.opt.gravity.__imul__(0.5),
    "friction": lambda env: env.model.geom_friction.__imul__(0.1),
    "mass": lambda env: vecexec.tasks.scale_mujoco(env, {"body_mass": 2}),
    "solver": lambda env: setattr(env.model.opt, "iterations", 1),
    "hand": lambda env: setattr(env, "hand_init_pos", np.array([0.1, 0.6, 0.25])),
}


@pytest.mark.parametrize("edit", EDITS.values(), ids=list(EDITS))
def test_an_edit_of_the_model_outdates_the_cache_and_reaches_no_other_env(edit):
    task, stock = tasks_of("push-v3")[0], ALL_V3_ENVIRONMENTS["push-v3"]()
    ours = make("push-v3")
    compare(ours, stock, task, at_random(), 3)
    before = described(play(ours, task, lambda _: None))
    edit(ours.unwrapped), edit(stock)
    compare(ours, stock, task, at_random(), 3)
    assert described(play(make("push-v3"), task, lambda _: None)) == before


def test_a_factor_of_1_moves_neither_the_hand_nor_the_basket():
    env, task = make("basketball-v3"), tasks_of("basketball-v3")[0]
    expected = play(env, task, lambda _: None)[0][0]
    for _ in range(2):
        vecexec.tasks.scale_mujoco(env, {"body_mass": 1})
        np.testing.assert_allclose(env.reset()[0], expected, atol=1e-9)


def test_contact_forces_are_the_stock_ones():
    forces = []
    for env in (make("push-v3"), ALL_V3_ENVIRONMENTS["push-v3"]()):
        play(env, tasks_of("push-v3")[0], lambda _: None)
        forces.append([])
        for _ in range(20):
            forces[-1].append(env.unwrapped.data.cfrc_ext.copy())
            env.step(np.array([0, 0, -1, 0], np.float32))
    assert_same(*forces)
    assert not np.array_equal(forces[0][0], forces[0][-1])


@pytest.mark.parametrize("wrapper", ["RandomTaskSelectWrapper", "PseudoRandomTaskSelectWrapper"])
def test_its_own_task_wrappers_work(wrapper):
    starts, ours = [], make("push-v3")
    for env in (ours, ALL_V3_ENVIRONMENTS["push-v3"]()):
        env.unwrapped.seed(0)
        wrapped = getattr(metaworld.wrappers, wrapper)(env, list(tasks_of("push-v3")))
        starts.append([wrapped.sample_tasks()[0] for _ in range(2)])
    assert_same(*starts)
    ours.set_task(tasks_of("door-open-v3")[0])  # what those resets have changed is no edit


def test_the_reward_version_is_kept_or_its_loss_is_refused():
    env = make(reward_function_version="v1")
    env.set_task(tasks_of("push-v3")[0])
    assert env.unwrapped.reward_function_version == "v1"
    env = make()
    env.unwrapped.reward_function_version = "v1"
    with pytest.raises(ValueError, match="would lack your edits"):
        env.set_task(tasks_of("push-v3")[0])


def test_the_cache_has_a_bound(monkeypatch):
    monkeypatch.setattr(models, "_MOST_STATES", 3)
    models.Settler._reached.clear()
    env = make("door-open-v3")
    for task in tasks_of("door-open-v3")[:5]:
        play(env, task, lambda _: None)
    assert len(models.Settler._reached) == 3


def test_another_release_gets_the_stock_classes(monkeypatch):
    monkeypatch.setattr(adapter, "_IS_COVERED", False)
    env = make()
    env.set_task(tasks_of("push-v3")[0])
    assert type(env.unwrapped) is ALL_V3_ENVIRONMENTS["push-v3"]


@pytest.mark.skipif("MUJOCO_GL" not in os.environ, reason="it needs a way to render")
def test_it_renders_as_the_stock_env_does():
    settings = {"render_mode": "rgb_array", "camera_name": "corner", "width": 64, "height": 64}
    ours, stock = make(**settings), ALL_V3_ENVIRONMENTS["door-open-v3"](**settings)
    frames = []
    for env in (ours, stock):
        play(env, tasks_of("door-open-v3")[0], lambda _: None)
        env.step(np.ones(4, np.float32))
        frames.append(env.render())
        env.close()
    assert_same(*frames)
    assert frames[0].std() > 10


@pytest.mark.skipif("MUJOCO_GL" not in os.environ, reason="it needs a way to render")
def test_frames_outlast_a_change_of_class_in_the_env_or_its_neighbour(keep):
    settings = {"render_mode": "rgb_array", "camera_name": "corner2", "width": 64, "height": 64}
    envs = keep(vecexec.Executor(functools.partial(make, **settings), 2))
    door, push = tasks_of("door-open-v3")[0], tasks_of("push-v3")[0]
    first = {}
    for tasks in ([door, push], [push, push], [push, door]):
        envs.set_tasks(tasks)
        envs.reset()
        for task, frame in zip(tasks, envs.render()):
            gaps = abs(frame.astype(int) - first.setdefault(task.env_name, frame))
            assert gaps.mean() < 0.1  # OpenGL may round a pixel otherwise
            assert frame.std() > 10


def test_wrappers_stay_and_each_env_may_keep_to_a_class():
    def wrapped():
        return gym.wrappers.TransformReward(gym.wrappers.ClipAction(make()), lambda r: -1 - r)

    each = vecexec.tasks.per_env([tasks_of("push-v3"), tasks_of("door-open-v3")])
    settings = {"num_envs": 2, "max_path_length": 3, "tasks": each}
    with vecexec.Collector(wrapped, lambda obs, ctx: ctx.normal(4), **settings) as collector:
        rollout = collector.collect(9)
    names = [{rollout.tasks[k].env_name for k in column} for column in rollout.task_ids.T]
    assert names == [{"push-v3"}, {"door-open-v3"}] and (rollout.rewards < 0).all()


def test_the_tasks_of_a_file_run_again(reach_tasks):
    with vecexec.Sampler(make, expert, max_path_length=3, num_envs=1) as sampler:
        paths = sampler.sample(1, tasks=reach_tasks[:2])
        paths.save(stream := io.BytesIO())
        loaded = vecexec.Paths.load(io.BytesIO(stream.getvalue()))
        assert_same(sampler.sample(1, tasks=list(loaded.tasks.values())).rewards, paths.rewards)


def expert(obs, ctx):
    return np.array([SawyerReachV3Policy().get_action(row) for row in obs])


@pytest.fixture(scope="module")
def reach_tasks():
    return benchmark("MT1", env_name="reach-v3", seed=0).train_tasks[:10]


def test_the_reach_expert_succeeds_on_every_task(workers, policy_in, reach_tasks):
    settings = {"max_path_length": 150, "num_envs": 3, "set_task": set_task}
    with vecexec.Sampler(make, expert, workers=workers, policy_in=policy_in, **settings) as sampler:
        paths = sampler.sample(1, tasks=reach_tasks)
    assert paths.successes().all() and paths.summary()["success_rate"] == 1


def test_ml10_runs_on_fewer_envs_than_classes(pool):
    tasks = benchmark("ML10", seed=0).train_tasks[::50]
    assert len({task.env_name for task in tasks}) == 10

    def sample(**layout):
        settings = {"max_path_length": 20, "seed": 0}
        with vecexec.Sampler(make, vecexec.random_policy, **settings, **layout) as sampler:
            return sampler.sample(2, tasks=tasks)

    paths = sample(num_envs=2)
    assert_same(paths, sample(num_envs=3, workers=pool, policy_in="workers"))
    assert paths.env_infos["success"].dtype == np.float64 and len(paths) == 20


def test_mt10_observations_can_end_with_the_class():
    suite = benchmark("MT10", seed=0)

    def sample(env, tasks=suite.train_tasks[::50]):
        settings = {"max_path_length": 2, "num_envs": 3, "seed": 0}
        with vecexec.Sampler(env, vecexec.random_policy, **settings) as sampler:
            return sampler.sample(1, tasks=tasks)

    paths = sample(lambda: make(one_hot=suite.train_classes))
    assert_same(paths.observations[:, :39], sample(make).observations)
    assert_same(paths.next_observations[:, 39:], np.eye(10).repeat(2, 0))
    with pytest.raises(vecexec.EnvError, match="class in one_hot"):
        sample(lambda: make(one_hot=["reach-v3"]))


def test_its_traps_are_covered(reach_tasks):
    with vecexec.Executor(make, set_task=set_task) as ex:
        with pytest.raises(vecexec.EnvError, match="no task"):
            ex.reset()
        ex.set_tasks(reach_tasks[:1])
        ex.reset(seed=1)
        assert ex.np_random[0].random() == np.random.default_rng(1).random()
        assert [ex.step(np.zeros((1, 4)))[3][0] for _ in range(501)].index(True) == 499
        ex.set_tasks(tasks_of("push-v3")[:1])
        with pytest.raises(vecexec.EnvError, match=r"new env. Call reset\(\)"):
            ex.step(np.zeros((1, 4)))
    with pytest.raises(TypeError, match="pass make itself"):
        vecexec.Executor(make())
    with pytest.raises(ValueError, match="env_name must be in"):
        benchmark("ML1")
    with pytest.raises(ValueError, match="name must be one of"):
        benchmark("ML11")


class Agent:
    """Reaches for where it was rewarded most while it explored."""

    def init(self):
        self.rng, self.steps = np.random.default_rng(0), []

    def adapt_action(self, obs):
        return self.rng.uniform(-1, 1, (len(obs), 4)), {}

    def step(self, timestep):
        self.steps.append((timestep.observation[:, :3], timestep.reward))

    def adapt(self):
        places, rewards = map(np.array, zip(*self.steps))
        self.goals = places[rewards.argmax(0), np.arange(rewards.shape[1])]

    def reset(self, mask):
        pass

    def eval_action(self, obs):
        return np.column_stack([5 * (self.goals - obs[:, :3]), np.zeros(len(obs))])


@pytest.mark.parametrize("layout", [0, 2])
def test_its_own_evaluation_agrees(layout):
    def theirs():
        return metaworld.make_ml_envs("reach-v3", seed=1, meta_batch_size=2, max_episode_steps=40)

    settings = {"num_evals": 2, "adaptation_episodes": 2, "evaluation_episodes": 2}
    with vecexec.Executor(theirs().env_fns, 2, workers=layout) as ours:
        result = metalearning_evaluation(Agent(), ours, **settings)
    assert result == metalearning_evaluation(Agent(), theirs(), **settings) and result[1] > 0


class Prober:
    """Moves along a line, and then heads for the place on it that paid most."""

    @staticmethod
    def probe(obs):
        return np.column_stack([-obs[:, 0], 0.95 - obs[:, 1], 0 * obs[:, :2]]) * 9

    @staticmethod
    def head_for(best, obs):
        return np.column_stack([9 * (best - obs[:, :3]), np.zeros(len(obs))])

    def get_exploration_policy(self):
        return lambda obs, ctx: self.probe(obs)

    def adapt_policy(self, policy, paths):
        best = paths.observations[paths.rewards.argmax(), :3]
        return lambda obs, ctx: self.head_for(best, obs)


class ProbingAgent(Agent):
    def adapt_action(self, obs):
        return Prober.probe(obs), {}

    def eval_action(self, obs):
        return Prober.head_for(self.goals, obs)


def test_the_evaluator_agrees_with_their_protocol():
    """Theirs counts a class's first episodes from whichever env, so it gets one task at a time."""
    theirs = metaworld.make_ml_envs("reach-v3", seed=1, meta_batch_size=1, max_episode_steps=60)
    suite = benchmark("ML1", env_name="reach-v3", seed=1)
    by_goal = {pickle.loads(task.data)["rand_vec"].tobytes(): task for task in suite.train_tasks}
    tasks = []

    class Recording(ProbingAgent):
        def adapt(self):
            super().adapt()
            tasks.append(by_goal[theirs.get_attr("_last_rand_vec")[0].tobytes()])

    settings = {"num_evals": 12, "adaptation_episodes": 1, "evaluation_episodes": 2}
    success, mean_return, _ = metalearning_evaluation(Recording(), theirs, **settings)
    with vecexec.MetaEvaluator(
        make,
        sample_tasks=lambda n: tasks,
        n_test_tasks=12,
        n_exploration_eps=1,
        n_test_episodes=2,
        max_path_length=60,
        protocol="sequential",
        terminate_on_success=True,
    ) as evaluator:
        figures = evaluator.evaluate(Prober())
    assert 0 < success < 1
    assert figures["MetaTest/Average/SuccessRate"] == pytest.approx(success)
    assert figures["MetaTest/Average/SuccessAtPosition/2"] == pytest.approx(success)
    assert figures["MetaTest/Average/AverageReturn"] == pytest.approx(mean_return, rel=1e-12)


def test_a_wrapper_that_draws_tasks_and_a_lost_edit_are_refused(keep):
    reach, push = benchmark("MT10", seed=0).train_tasks[:100:50]

    def drawing():
        return metaworld.wrappers.RandomTaskSelectWrapper(make(), [reach], True)

    sampler = keep(vecexec.Sampler(drawing, vecexec.random_policy, max_path_length=2, num_envs=1))
    with pytest.raises(vecexec.EnvError, match="Remove its RandomTaskSelectWrapper"):
        sampler.sample(1, tasks=[reach])
    env = make()
    env.unwrapped.model.opt.gravity[2] = -1
    env.set_task(reach)
    with pytest.raises(ValueError, match="would lack your edits"):
        env.set_task(push)
