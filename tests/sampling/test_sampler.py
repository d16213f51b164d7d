"""The contract of `Sampler`, on every back end and with the policy in either place."""

import functools
import json
import re
import threading
import time
import tracemalloc

import gymnasium as gym
import numpy as np
import pytest
from helpers import assert_same, run
from zoo import SPACES, Count, Echo, Moody, OldPoint, Script, Walk, misbehave, noisy, zeros

import vecexec
from vecexec import Act, EnvError, PolicyError, Sampler, StateError, random_policy
from vecexec._util import trees

TASKS = [0.0, 0.3, -0.2]
REQUESTS = [
    {"episodes": 5},
    {"min_steps": 40},
    {"episodes": 7, "min_steps": 9, "reset_options": lambda k, j: {"shift": k + j}},
    {"trials": 2, "trial_length": 3},
    {"min_steps": 30, "trial_length": 2, "common_noise": True},
]


def collect(**layout):
    with Sampler(Walk, noisy, max_path_length=8, seed=3, **layout) as sampler:
        return [sampler.sample(tasks=TASKS, **request) for request in REQUESTS]


reference = functools.cache(lambda: collect(num_envs=1))


@pytest.fixture
def make(workers, policy_in, keep):
    def make(env=Count, policy=zeros, **settings):
        settings = {"max_path_length": 10, "num_envs": 5, "seed": 0, **settings}
        return keep(Sampler(env, policy, workers=workers, policy_in=policy_in, **settings))

    return make


@pytest.mark.parametrize("num_envs", [2, 7, None])
def test_paths_do_not_depend_on_the_layout(workers, policy_in, num_envs):
    assert_same(collect(workers=workers, policy_in=policy_in, num_envs=num_envs), reference())


@pytest.mark.parametrize("count", [1, 2, 3])
def test_paths_do_not_depend_on_the_number_of_workers(count, policy_in):
    assert_same(collect(workers=count, policy_in=policy_in), reference())


def test_a_path_is_what_the_env_gives_for_its_seed():
    paths = Sampler("CartPole-v1", random_policy, max_path_length=15).sample(6)
    env = gym.make("CartPole-v1", max_episode_steps=15)
    for path, seed in zip(paths, paths.seeds):
        seen = [env.reset(seed=int(seed))[0]]
        for action in path["actions"]:
            obs, _, terminated, truncated, _ = env.step(action)
            seen.append(obs)
        assert_same(
            (path["observations"], path["next_observations"]),
            (np.array(seen[:-1]), np.array(seen[1:])),
        )
        assert (path["terminated"], path["truncated"]) == (terminated, truncated)


def test_each_task_gets_exactly_what_was_asked(make):
    sampler = make(max_path_length=8)
    paths = sampler.sample(3, tasks=[2, 8, 20], task_ids=["a", "b", "c"])
    assert paths.lengths.tolist() == [2] * 3 + [8] * 6
    assert "".join(paths.task_ids) == "aaabbbccc" and paths.episode_ids.tolist() == [0, 1, 2] * 3
    assert paths.terminated.tolist() == [True] * 6 + [False] * 3
    assert paths.truncated.tolist() == [False] * 3 + [True] * 6
    assert paths[0]["next_observations"].tolist() == [[1, 2], [2, 2]]
    assert sampler.sample(min_steps=9, tasks=[2, 8]).lengths.tolist() == [2] * 5 + [8] * 2
    assert sampler.sample(3, min_steps=9, tasks=[2, 8]).lengths.tolist() == [2] * 5 + [8] * 3


def test_min_steps_gives_the_shortest_prefix():
    sampler = Sampler(Walk, noisy, max_path_length=1000)
    everything, prefix = sampler.sample(80, seed=1), sampler.sample(min_steps=150, seed=1)
    count = np.searchsorted(everything.lengths.cumsum(), 150) + 1
    assert_same(prefix.observations, everything[:count].observations)


def test_the_context_tells_where_each_row_is(make):
    def policy(obs, ctx):
        assert (np.diff(ctx.task) >= 0).all() and ctx.action_space.n == 3
        grouped = np.concatenate([[task] * len(obs[rows]) for task, rows in ctx.groups])
        names = [
            "t",
            "task",
            "episode",
            "trial",
            "position",
            "prev_action",
            "prev_reward",
            "prev_done",
            "state",
        ]
        extras = {name: getattr(ctx, name) for name in names}
        extras |= {"grouped": grouped, "final": ctx.final_observation[:, 0]}
        extras["given"] = [[ctx.tasks[k], ctx.params, ctx.eval] for k in ctx.task]
        return Act(ctx.t + 1, extras, ctx.state + 1)

    policy.initial_state = lambda n: np.full(n, 10)
    paths = make(policy=policy).sample(trials=2, trial_length=2, tasks=[1, 2], params=7, eval=True)
    assert paths.trial_ids.tolist() == [0, 0, 1, 1] * 2 and paths.positions.tolist() == [0, 1] * 4
    assert {key: value.tolist() for key, value in paths[4:].agent_infos.items()} == {
        "t": [0, 1] * 4,
        "task": [1] * 8,
        "grouped": [1] * 8,
        "episode": [0, 0, 1, 1, 2, 2, 3, 3],
        "trial": [0] * 4 + [1] * 4,
        "position": [0, 0, 1, 1] * 2,
        "prev_action": [0, 1, 2, 1] * 2,
        "prev_reward": [0, 1, 2, 1] * 2,
        "prev_done": [False, False, True, False] * 2,
        "state": [10, 11, 12, 13] * 2,
        "final": [0, 0, 2, 2] * 2,
        "given": [[2, 7, 1]] * 8,
    }


def test_state_is_none_at_first_also_beside_running_episodes(make):
    def policy(obs, ctx):
        state = ctx.state or {"h": (np.full(len(obs), 5),)}
        return Act(zeros(obs, ctx), {"h": state["h"][0]}, {"h": (state["h"][0] + 1,)})

    paths = make(policy=policy, num_envs=2).sample(2, tasks=[2, 3])
    assert paths.agent_infos["h"].tolist() == [5, 6, 5, 6, 5, 6, 7, 5, 6, 7]


def test_the_policy_sees_the_last_info(make):
    def policy(obs, ctx):
        info = ctx.info
        return Act(np.zeros((len(obs), 2)), {"seen": info.get("start", 0) + info.get("x", 0)})

    paths = make(Walk, policy).sample(9)
    assert_same(paths.agent_infos["seen"], paths.observations[:, 0])
    assert_same(paths.reset_infos["start"], np.array([p["observations"][0, 0] for p in paths]))


def test_infos_widen_across_steps_and_get_masks_only_if_needed(make):
    def script(t, k):
        info = {"success": 1.0 if t == 3 else False, "name": f"t{t}", "ragged": np.zeros(t)}
        return {"info": info | ({"rare": {"x": t}} if t == 2 else {})}

    infos = make(lambda: Script(script), max_path_length=3).sample(2).env_infos
    assert set(infos) == {"success", "name", "ragged", "rare", "_rare"}
    assert_same(infos["success"], np.array([0, 0, 1.0] * 2))
    assert infos["name"].tolist() == ["t1", "t2", "t3"] * 2
    assert list(map(len, infos["ragged"])) == [1, 2, 3] * 2
    assert (infos["rare"]["x"].tolist(), infos["_rare"].tolist()) == ([0, 2, 0] * 2, [0, 1, 0] * 2)


@pytest.mark.parametrize("name", SPACES)
def test_the_random_policy_stays_in_every_space(name, pool, policy_in, tmp_path):
    space = SPACES[name]
    settings = {"max_path_length": 2, "seed": 0, "num_envs": 3}
    paths = Sampler(lambda: Echo(space), random_policy, **settings).sample(4)
    with Sampler(
        lambda: Echo(space), random_policy, workers=pool, policy_in=policy_in, **settings
    ) as other:
        assert_same(other.sample(4), paths)
    assert_same(paths.next_observations, paths.actions)
    assert all(
        space.contains(np.asarray(a) if name == "scalar Box" else a)
        for a in (trees.take(paths.actions, i) for i in range(8))
    )
    paths.save(tmp_path / "paths.npz")
    assert_same(vecexec.Paths.load(tmp_path / "paths.npz"), paths)


def test_noise_is_standard_and_independent():
    def policy(obs, ctx):
        return Act(zeros(obs, ctx), {"a": ctx.normal(2), "b": ctx.normal(), "u": ctx.uniform((2,))})

    noise = Sampler(Count, policy, max_path_length=100, seed=0).sample(200).agent_infos
    columns = np.column_stack([noise["a"], noise["b"], (noise["u"] - 0.5) * 12**0.5])
    columns = np.column_stack([columns, np.roll(columns, 1, 0), np.roll(columns, 100, 0)])
    assert np.abs(columns.mean(0)).max() < 0.03
    assert np.abs(np.cov(columns.T) - np.eye(15)).max() < 0.04
    assert abs((noise["b"] ** 4).mean() - 3) < 0.2
    assert len(np.unique(columns[:, :5])) == 5 * len(columns)


def test_seeds_follow_the_calls():
    sampler = Sampler(Walk, noisy, max_path_length=4, seed=0)
    first, fixed, second = sampler.sample(3), sampler.sample(3, seed=0), sampler.sample(3)
    assert sampler.calls == 2 and len({*first.seeds, *second.seeds, *fixed.seeds}) == 9
    sampler.calls = 1
    assert_same(sampler.sample(3), second)
    assert_same(Sampler(Walk, noisy, max_path_length=4).sample(3, seed=np.int32(0)), fixed)
    common = sampler.sample(2, tasks=[0.0, 0.0], common_noise=True)
    assert_same(common[:2].observations, common[2:].observations)


def test_version_1_of_the_state_gives_these_seeds_and_this_noise():
    sampler = Sampler(
        Count, lambda o, c: Act(zeros(o, c), {"u": c.uniform(), "n": c.normal()}), max_path_length=1
    )
    sampler.load_state_dict({"format": "vecexec.sampler", "version": 1, "seed": "7", "calls": 3})
    paths = sampler.sample(2)
    assert paths.seeds.tolist() == [2695663335, 583085546]
    np.testing.assert_allclose(
        [paths.agent_infos["u"][0], paths.agent_infos["n"][0]], [0.6706997184, -1.2337484507]
    )


def test_a_saved_sampler_resumes_in_a_new_process(tmp_path):
    with Sampler(Walk, noisy, max_path_length=5, workers=2) as sampler:
        for _ in range(3):
            sampler.sample(2, tasks=TASKS)
        state = json.dumps(sampler.state_dict())
        expected = sampler.sample(2, tasks=TASKS)
    code = f"""
        import json, sys, vecexec, zoo
        sampler = vecexec.Sampler(zoo.Walk, zoo.noisy, max_path_length=5)
        sampler.load_state_dict(json.loads(sys.argv[1]))
        sampler.sample(2, tasks={TASKS}).save(sys.argv[2])
    """
    run(code, state, tmp_path / "call4.npz")
    assert_same(vecexec.Paths.load(tmp_path / "call4.npz"), expected)


def test_each_call_uses_the_policy_as_it_is(make):
    class Constant:
        action = 1

        def __call__(self, obs, ctx):
            return np.full(len(obs), self.action)

    sampler = make(policy=Constant())
    assert set(sampler.sample(9).actions) == {1}
    Constant.action = 2
    assert set(sampler.sample(9).actions) == {2}


class Tally(Count):
    def reset(self, **kwargs):
        return super().reset(**kwargs)[0], {"changes": self.changes, "env": id(self)}


def task_changes(paths):
    return sum(dict(sorted(zip(paths.reset_infos["env"], paths.reset_infos["changes"]))).values())


@pytest.mark.parametrize("demand", [{"episodes": 6}, {"min_steps": 30}])
def test_tasks_change_seldom(demand, policy_in, pool):
    with Sampler(
        Tally, zeros, max_path_length=99, num_envs=6, workers=pool, policy_in=policy_in
    ) as sampler:
        paths = sampler.sample(tasks=range(1, 25), **demand)
    assert task_changes(paths) <= 24 + (12 if policy_in == "workers" else 0)  # to help at the end


def test_each_env_gets_its_task_once_in_each_call():
    sampler = Sampler(Tally, zeros, max_path_length=9, num_envs=6)
    for calls in (1, 2):
        assert task_changes(sampler.sample(4, tasks=[1, 2, 3])) == 6 * calls


def test_tasks_that_are_files_are_read_anew_in_each_call(workers, policy_in, tmp_path, keep):
    def read(env, file):
        env.task = int(file.read_text())

    settings = {"workers": workers, "policy_in": policy_in, "set_task": read, "num_envs": 3}
    sampler = keep(Sampler(Count, zeros, max_path_length=1, **settings))
    files = [tmp_path / name for name in "abc"]
    for levels in ([1, 2, 3], [4, 5, 6]):
        for file, level in zip(files, levels):
            file.write_text(str(level))
        assert sampler.sample(1, tasks=files).observations[:, 1].tolist() == levels


def test_tasks_may_need_another_env_class(make):
    def hook(env, name):
        return gym.make(name, max_episode_steps=2 + len(name) % 2 + ("Cont" in name))

    names = [
        "FrozenLake-v1",
        "Taxi-v4" if "Taxi-v4" in gym.registry else "Taxi-v3",
        "FrozenLake8x8-v1",
    ]
    paths = make("FrozenLake-v1", set_task=hook, num_envs=2).sample(2, tasks=names)
    assert (paths[2:4].observations > 15).any() and len(paths) == 6


def test_envs_without_spaces_work(make):
    def policy(obs, ctx):
        return Act(0.1 * ctx.normal(2), {"final": ctx.final_observation})

    request = {"trials": 2, "trial_length": 2, "tasks": np.eye(2)}
    paths = make(OldPoint, policy).sample(**request)
    assert_same(paths, Sampler(OldPoint, policy, max_path_length=10, seed=0).sample(**request))
    np.testing.assert_allclose(paths.next_observations, paths.observations + paths.actions)


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        (lambda o, c: misbehave("raise"), r"(?s)KeyError.*in misbehave"),
        (lambda o, c: np.zeros(99, int), "actions must have shape"),
        (lambda o, c: None, "actions must be numbers"),
        (lambda o, c: Act(zeros(o, c), {"a": 1.0}), "in extras, 'a' must have"),
        (lambda o, c: Act(zeros(o, c), state=np.zeros(99)), "state must hold"),
    ],
)
def test_a_bad_policy_gives_its_error_and_the_sampler_goes_on(make, policy, message):
    sampler = make(policy=policy)
    with pytest.raises(PolicyError, match=message):
        sampler.sample(6)
    sampler.policy = zeros
    assert sampler.calls == 0 and len(sampler.sample(6)) == 6


def test_an_env_error_says_how_to_run_the_episode_again(make):
    def script(t, k):
        return misbehave("raise" if k == "bad" else None) or {}

    sampler = make(lambda: Script(script))
    seed = sampler.sample(1, tasks=[0, 0], seed=1).seeds[1]
    with pytest.raises(EnvError, match=f"task 1, episode 0, seed {seed}") as caught:
        sampler.sample(1, tasks=[0, "bad"], seed=1)
    assert (caught.value.task, caught.value.episode, caught.value.seed) == (1, 0, seed)
    sampler = make(Moody)
    with pytest.raises(EnvError, match=r"task 2.*set_task"):
        sampler.sample(1, tasks=[1, 2, "bad"])
    assert sampler.sample(1, tasks=[3, 2, 1]).lengths.tolist() == [3, 2, 1]


def test_an_error_in_a_later_reset_names_the_episode_that_it_was_to_start(make):
    seeds = make(num_envs=1).sample(3, seed=1).seeds

    class Fussy(Count):
        def reset(self, *, seed=None, options=None):
            misbehave("raise" if seed == seeds[2] else None)
            return super().reset(seed=seed)

    with pytest.raises(EnvError, match="failed in reset") as caught:
        make(Fussy, num_envs=1).sample(3, seed=1)
    assert (caught.value.episode, caught.value.seed) == (2, seeds[2])


def test_bad_requests_are_refused_before_any_episode(make):
    sampler = make()
    state = sampler.state_dict()
    for error, message, request in [
        (ValueError, "needs episodes, trials or min_steps", {}),
        (ValueError, "episodes must be at least 1", {"episodes": 0}),
        (ValueError, "would take at least", {"episodes": 10**12}),
        (ValueError, "would take at least", {"min_steps": 10**13}),
        (ValueError, "With trials", {"episodes": 1, "trials": 1}),
        (ValueError, "tasks must have at least one", {"episodes": 1, "tasks": []}),
        (ValueError, "task_ids must have 2", {"episodes": 1, "tasks": [1, 2], "task_ids": [1]}),
        (TypeError, "picklable", {"episodes": 1, "tasks": [threading.Lock()]}),
        (TypeError, "reset_options", {"episodes": 1, "reset_options": 3}),
        (ValueError, "seed", {"episodes": 1, "seed": -1}),
    ]:
        with pytest.raises(error, match=message):
            sampler.sample(**request)
    for bad, message in [
        ({**state, "version": 2}, "newer"),
        ({}, "state_dict"),
        ({**state, "seed": "x"}, "seed"),
    ]:
        with pytest.raises(ValueError, match=message):
            sampler.load_state_dict(bad)
    assert sampler.state_dict() == state and len(sampler.sample(1)) == 1
    sampler.sample(1, tasks=[1])
    with pytest.raises(StateError, match="Pass tasks"):
        sampler.sample(1)
    sampler.close()
    with pytest.raises(StateError, match="closed"):
        sampler.sample(1, tasks=[1])


def test_the_progress_bar_reaches_its_total(make, capsys):
    make().sample(7, progress=True)
    assert "7/7" in capsys.readouterr().err


def test_samplers_share_a_pool(pool, policy_in):
    settings = {"max_path_length": 3, "workers": pool, "policy_in": policy_in}
    with Sampler(Count, zeros, **settings) as first:
        with Sampler(Walk, noisy, **settings) as second:
            assert first.worker_pids == second.worker_pids
        assert first.sample(min_steps=7, params=np.zeros(50 * 2**17)).lengths.tolist() == [3] * 3


@pytest.mark.slow
@pytest.mark.parametrize("layout", [{}, {"workers": 2, "policy_in": "workers"}])
@pytest.mark.parametrize(
    ("env", "episodes"),
    [
        ("CartPole-v1", 6500),  # so many that the megabyte of rows that wait counts little
        (
            lambda: Script(
                lambda t, k: {"done": t == 10}, gym.spaces.Box(0, 255, (84, 84, 3), np.uint8)
            ),
            200,
        ),
    ],
)
@pytest.mark.filterwarnings("ignore:The env's own TimeLimit")
def test_sampling_allocates_less_than_twice_its_result(env, episodes, layout):
    layout = {"num_envs": 32, **layout}  # each env's own generator is traced too
    with Sampler(env, random_policy, max_path_length=100_000, seed=0, **layout) as sampler:
        sampler.sample(1)
        tracemalloc.start()
        paths = sampler.sample(episodes)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    size = sum(value.nbytes for value in vars(paths).values() if isinstance(value, np.ndarray))
    assert peak < 2 * size


def test_the_progress_bar_moves_before_any_episode_ends(capsys):
    def slow(obs, ctx):
        time.sleep(0.06)
        return zeros(obs, ctx)

    Sampler(Count, slow, max_path_length=8).sample(4, progress=True)
    assert len(set(re.findall(r"(\d+)%", capsys.readouterr().err))) > 3
