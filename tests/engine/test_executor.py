"""The contract of `Executor`, on every back end."""

import functools
import threading
from typing import ClassVar

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from helpers import assert_same, run
from zoo import Closer, Count, Moody, OldPoint, Script, Walk, closings

import vecexec
from vecexec import EnvError, Executor, StateError

STAY = np.zeros(4, int)


def test_tasks_fan_out_to_blocks_and_do_not_reset(workers, keep):
    ex = keep(Executor(lambda: gym.Wrapper(gym.Wrapper(Count())), 2, 2, workers=workers))
    ex.reset()
    ex.step(STAY)
    ex.set_tasks(np.array([5, 7]))
    assert ex.step(STAY)[0].tolist() == [[2, 5], [2, 5], [2, 7], [2, 7]]
    ex.set_tasks([8, 9], mask=[False, True])
    assert ex.tasks == [5, 9]
    assert ex.get_attr("task") == (5, 5, 9, 9)
    assert ex.get_attr("changes") == (1, 1, 2, 2)


def test_the_limit_truncates_with_the_true_final_observation(workers, keep):
    ex = keep(Executor(Count, 4, 1, 3, workers=workers))
    ex.set_tasks([2, 3, 4, 9])
    ex.reset()
    ex.step(STAY)
    assert ex.step(STAY)[2].tolist() == [True, False, False, False]
    assert ex.timesteps.tolist() == [0, 2, 2, 2]
    obs, _, terminated, truncated, infos = ex.step(STAY)
    assert terminated.tolist() == [False, True, False, False]
    assert truncated.tolist() == [False, True, True, True]
    assert obs[:, 0].tolist() == [1, 0, 0, 0]
    assert infos["final_obs"][3].tolist() == [3, 9]


def test_a_shorter_time_limit_wins_with_one_warning(workers, keep):
    with pytest.warns(UserWarning, match="2 steps.*max_path_length=5") as caught:
        ex = keep(Executor(lambda: gym.wrappers.TimeLimit(Count(), 2), 4, 1, 5, workers=workers))
    assert len(caught) == 1
    ex.reset()
    ex.step(STAY)
    assert ex.step(STAY)[3].all()


class Reuser(Count):
    """A thread's instances share one buffer and one info, and spoil what they are given."""

    by_thread: ClassVar = {}
    action_space = spaces.Box(-9, 9, (1,))

    def __init__(self):
        super().__init__()
        shared = np.zeros(2, np.float32), {"array": np.zeros(1)}
        self.buffer, self.info = self.by_thread.setdefault(threading.get_ident(), shared)

    def set_task(self, task):
        task["value"] += 1
        self.task = task["value"]

    def observe(self):
        self.buffer[:] = self.t, self.task
        self.info["array"][0] = self.info["number"] = self.t + self.task
        return self.buffer

    def reset(self, *, seed=None, options=None):
        (options or {}).clear()
        return super().reset()[0], self.info

    def step(self, action):
        action[:] = -1
        return *super().step(action)[:4], self.info


def test_envs_that_reuse_and_change_things_corrupt_nothing(workers, keep):
    ex = keep(Executor(Reuser, 2, 2, 2, workers=workers))
    tasks, actions, options = [{"value": 9}, {"value": 19}], np.ones((4, 1)), {"a": 1}
    ex.set_tasks(tasks)
    ex.reset(options=options)
    first, second = ex.step(actions), ex.step(actions)
    ex.step(actions)
    assert (tasks[0], actions.min(), options) == ({"value": 9}, 1, {"a": 1})
    assert first[0].tolist() == [[1, 10], [1, 10], [1, 20], [1, 20]]
    assert first[4]["array"][:, 0].tolist() == first[4]["number"].tolist() == [11, 11, 21, 21]
    assert second[4]["final_obs"][0].tolist() == [2, 10]
    assert second[4]["final_info"]["array"][:, 0].tolist() == [12, 12, 22, 22]
    with vecexec.Sampler(
        Reuser, lambda o, c: o[:, :1], max_path_length=2, workers=workers
    ) as sampler:
        path = sampler.sample(2, tasks=tasks)[2]
    assert path["observations"].tolist() == [[0, 20], [1, 20]]
    assert path["actions"].tolist() == [[0], [1]]
    assert path["env_infos"]["array"].tolist() == [[21], [22]]


def step_script(keep, workers, script, space=None):
    ex = keep(Executor(lambda: Script(script, space), 4, workers=workers))
    ex.set_tasks([0, 1, 2, 3])
    ex.reset()
    return ex.step(STAY)


def test_infos_widen_and_keep_every_kind_of_value(workers, keep):
    def script(t, k):
        info = {
            "number": [0, 0.7, False, np.float32(2)][k],
            "mixed": [1, "a", None, {"b": 2}][k],
            "ragged": np.arange(k),
            "huge": 2 ** (30 * k),
        }
        return {"info": info | ({"rare": {"deep": "x"}} if k == 2 else {})}

    infos = step_script(keep, workers, script)[4]
    assert_same(infos["number"], np.array([0, 0.7, 0, 2]))
    assert infos["mixed"].tolist() == [1, "a", None, {"b": 2}]
    assert [each.tolist() for each in infos["ragged"]] == [[], [0], [0, 1], [0, 1, 2]]
    assert infos["huge"].tolist() == [1, 2**30, 2**60, 2**90]
    assert infos["rare"]["deep"].tolist() == [None, None, "x", None]
    assert infos["_rare"].tolist() == infos["rare"]["_deep"].tolist() == [False, False, True, False]


def test_plain_infos_widen_between_workers(workers, keep):
    infos = step_script(
        keep, workers, lambda t, k: {"info": {"a": [0, 0, 0.7, 0.7][k], "b": True}}
    )[4]
    everywhere = np.ones(4, bool)
    assert_same(
        infos,
        {"a": np.array([0, 0, 0.7, 0.7]), "b": everywhere, "_a": everywhere, "_b": everywhere},
    )


class Lazy:
    def __array__(self, dtype=None, copy=None):
        return np.array([7.0, 8.0])


def test_odd_but_good_values_are_converted(workers, keep):
    def script(t, k):
        return {
            "obs": [[1, 2], np.arange(4, dtype=np.float32)[::2], Lazy(), np.array([-5.0, 50])][k],
            "reward": [1, np.float32(0.5), np.array([2.0]), np.array(3)][k],
            "done": np.array([0]) if k else 0,
        }

    obs, rewards, terminated, _, _ = step_script(keep, workers, script)
    assert_same(obs, np.array([[1, 2], [0, 2], [7, 8], [-5, 50]], np.float32))
    assert_same(rewards, np.array([1, 0.5, 2, 3]))
    assert_same(terminated, np.zeros(4, bool))


@pytest.mark.parametrize(
    ("bad", "space", "message"),
    [
        ({"obs": np.zeros(1, np.float32)}, None, r"shape \(2,\), got \(1,\)"),
        ({"obs": 0.0}, None, r"shape \(2,\), got \(\)"),
        ({"obs": None}, None, "must be numbers"),
        ({"obs": 1.5}, spaces.Discrete(3), "int64, got float64"),
        ({"obs": [300]}, spaces.Box(0, 255, (1,), np.uint8), "uint8, got int"),
        ({"reward": [1, 2]}, None, "reward must be one number"),
        ({"reward": None}, None, "reward must be one number"),
        ({"info": {"key": threading.Lock}}, None, r"info\['key'\] cannot be pickled"),
    ],
)
def test_unusable_values_name_the_env(workers, bad, space, message, keep):
    def script(t, k):
        if k == 2 and "info" in bad:
            return {"info": {"key": threading.Lock()}}
        return bad if k == 2 else {}

    bad = {"info": None} if "info" in bad else bad
    with pytest.raises(EnvError, match=f"env 2 .*{message}") as caught:
        step_script(keep, workers, script, space)
    assert caught.value.env_index == 2


@pytest.mark.parametrize("method", ["step", "reset", "set_task", "poke"])
def test_an_env_that_raises_gives_its_error_and_reset_mends_it(workers, method, keep):
    ex = keep(Executor(Moody, 4, workers=workers))
    ex.set_tasks([5, 6, 7, 8])
    ex.reset()
    calls = {
        "step": lambda: ex.step(STAY),
        "reset": ex.reset,
        "set_task": lambda: ex.set_tasks([1, 2, 3, 4]),
        "poke": lambda: ex.call("poke"),
    }
    ex.set_attr("mood", [{}, {}, {method: "raise"}, {method: "raise"}])
    with pytest.raises(EnvError, match=r"(?s)env 2 .*KeyError: 'boom'.*in misbehave") as caught:
        calls[method]()
    assert (caught.value.env_index, caught.value.original_type) == (2, "KeyError")
    assert isinstance(caught.value.__cause__, KeyError)
    if method != "poke":
        with pytest.raises(StateError, match="reset"):
            ex.step(STAY)
    ex.set_attr("mood", {})
    assert ex.reset()[0][:, 1].tolist() == ex.tasks == [5, 6, 7, 8]
    assert ex.step(STAY)[1].tolist() == [1, 1, 1, 1]


def test_a_first_set_tasks_that_fails_leaves_no_task_behind(workers, keep):
    ex = keep(Executor(Moody, 4, workers=workers))
    with pytest.raises(EnvError):
        ex.set_tasks([1, 2, "bad", 4])
    assert ex.reset()[0][:, 1].tolist() == [1000] * 4


@pytest.mark.parametrize(
    ("how", "name"),
    [("unpicklable", "Unpicklable"), ("unloadable", "Unloadable"), ("sys.exit", "SystemExit")],
)
def test_awkward_exceptions_arrive_too(workers, how, name, keep):
    ex = keep(Executor(Moody, 4, workers=workers))
    ex.set_attr("mood", [{}, {}, {}, {"poke": how}])
    with pytest.raises(EnvError, match=f"env 3 .*{name}"):
        ex.call("poke")


def test_bad_calls_change_nothing(workers, keep):
    ex = keep(Executor(Count, 2, 2, workers=workers))
    with pytest.raises(StateError, match="reset"):
        ex.step(STAY)
    ex.reset()
    for error, message, call in [
        (ValueError, r"\(4,\), got \(3,\)", lambda: ex.step([0, 0, 0])),
        (ValueError, r"\(4,\), got \(4, 2\)", lambda: ex.step(np.zeros((4, 2), int))),
        (ValueError, "must be numbers", lambda: ex.step([0, [0], 0, 0])),
        (ValueError, "3 tasks.*num_tasks=2", lambda: ex.set_tasks([1, 2, 3])),
        (TypeError, "tasks must be a list", lambda: ex.set_tasks({"a": 1, "b": 2})),
        (TypeError, r"tasks\[1\] must be picklable", lambda: ex.set_tasks([1, threading.Lock()])),
        (ValueError, "mask must have shape", lambda: ex.set_tasks([1, 2], mask=[True])),
        (ValueError, "seed must have 4 entries", lambda: ex.reset(seed=[1, 2])),
        (ValueError, "seed must be at least 0", lambda: ex.reset(seed=-1)),
        (
            TypeError,
            "reset_mask must hold booleans",
            lambda: ex.reset(options={"reset_mask": STAY}),
        ),
        (ValueError, "values must have 4 entries", lambda: ex.set_attr("t", [1])),
        (StateError, "step_async", ex.step_wait),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert ex.step([0, 1, 2, 0])[0].tolist() == [[1, 1000]] * 4


def test_step_has_two_halves(workers, keep):
    ex, other = keep(Executor(Walk, 3, workers=workers, seed=1)), keep(Executor(Walk, 3, seed=1))
    assert_same(ex.reset(), other.reset())
    actions = np.ones((3, 2))
    ex.step_async(actions)
    actions[:] = 0
    with pytest.raises(StateError, match="step_wait"):
        ex.step_async(actions)
    assert_same(ex.step_wait(), other.step(np.ones((3, 2))))
    ex.step_async(actions)
    assert_same(ex.reset(seed=3), other.reset(seed=3))
    assert_same(ex.step(actions), other.step(actions))


def test_masks_and_options_per_env(workers, keep):
    ex = keep(Executor(Walk, 4, workers=workers))
    plain = ex.reset(seed=np.int64(0))[0]
    shifted = ex.reset(seed=np.arange(4), options=[None, {"shift": 2}, None, None])[0]
    assert (shifted - plain)[:, 0].round(6).tolist() == [0, 2, 0, 0]
    options = {"reset_mask": np.array([False, False, False, True])}
    obs, infos = ex.reset(options=options)
    assert (
        (obs != shifted).any(1).tolist() == infos["_start"].tolist() == [False, False, False, True]
    )
    assert "reset_mask" in options


def trace(ex, seed=None):
    ex.reset(seed=seed)
    return [ex.step(np.zeros((ex.num_envs, 2))) for _ in range(12)]


def test_results_depend_on_the_seed_and_not_on_workers(workers, keep):
    def hook(env, task):
        env.unwrapped.task = np.random.normal()

    def make(seed, workers=0):
        ex = keep(Executor(Walk, 5, 1, 4, workers=workers, seed=seed, set_task=hook))
        ex.set_tasks([None] * 5)
        return ex

    ours = trace(make(0, workers))
    assert_same(ours, trace(make(0)))
    others = trace(make(1))
    assert len({*ours[0][1], *others[0][1]}) == 10


def test_the_callers_generator_is_put_back_alike_everywhere(workers, keep):
    ex = keep(Executor(Walk, 3, workers=workers))
    generator = np.random.get_bit_generator()
    np.random.seed(0)
    expected = np.random.normal(size=2)[1]  # NumPy keeps the second of a pair for later
    for call in (ex.reset, lambda: ex.step(np.zeros((3, 2)))):
        np.random.seed(0)
        np.random.normal()
        call()
        assert np.random.normal() == expected
    assert np.random.get_bit_generator() is generator


def test_clones_keep_state_but_not_random_streams(workers, keep):
    env = Walk()
    env.reset(seed=0)
    env.task, env.rng = 0.25, np.random.RandomState(0)
    before = env.np_random.bit_generator.state
    ex = keep(Executor(env, 4, workers=workers))
    assert ex.get_attr("task") == (0.25,) * 4
    assert len(set(ex.reset()[0][:, 0])) == len({rng.rand() for rng in ex.get_attr("rng")}) == 4
    assert env.np_random.bit_generator.state == before


def test_a_clone_keeps_the_instances_data_or_is_refused(workers, keep):
    env = gym.make("Reacher-v5")
    env.reset(seed=0)
    env.unwrapped.init_qpos[0], env.unwrapped.targets = 0.5, [{"at": 0.25}]
    envs = keep(Executor(env, 2, workers=workers))
    for name in ("goal", "init_qpos", "targets"):
        assert_same(envs.get_attr(name), (getattr(env.unwrapped, name),) * 2)
    env.unwrapped.model.opt.gravity[2] = -1.62
    env.unwrapped.connection = 3
    with pytest.raises(EnvError, match=r"differs from it in model, connection.*factory"):
        Executor(env, 2, workers=workers)


def test_ids_registered_at_run_time_work(workers, keep, monkeypatch):
    name = f"Local{id(workers)}-v0"
    spec = gym.envs.registration.EnvSpec(name, lambda: Count(), max_episode_steps=1)
    monkeypatch.setitem(gym.registry, name, spec)
    for env in (name, name[:-3], lambda: gym.make(name)):
        ex = keep(Executor(env, 4, workers=workers))
        ex.reset()
        assert ex.step(STAY)[3].all()


def test_lists_of_factories_may_differ_in_bounds_only(workers, keep):
    def factories(*shapes):
        boxes = [spaces.Box(0, i + 1, shape) for i, shape in enumerate(shapes)]
        return [functools.partial(Script, dict, box) for box in boxes]

    ex = keep(Executor(factories((2,), (2,), (2,)), 3, workers=workers))
    assert ex.single_observation_space == spaces.Box(0, 1, (2,))
    with pytest.raises(EnvError, match=r"env 2 has .*\(3,\).*\(2,\)"):
        Executor(factories((2,), (2,), (3,), (2,)), 4, workers=workers)


def test_a_factory_must_make_new_envs(workers):
    env = Count()
    with pytest.raises(EnvError, match="same object as env 0"):
        Executor(lambda: gym.Wrapper(env), 8, workers=workers)


def test_without_set_task_the_error_shows_the_hook(workers, keep):
    with pytest.raises(EnvError, match="set_task=hook"):
        keep(Executor("CartPole-v1", workers=workers)).set_tasks([1])


def test_a_hook_may_return_another_env(workers, keep):
    def hook(env, task):
        return None if task is None else task()

    ex = keep(Executor(Count, 4, workers=workers, set_task=hook))
    ex.reset()
    ex.set_tasks([None, None, None, Moody])
    with pytest.raises(StateError, match=r"Envs \[3\]"):
        ex.step(STAY)
    ex.reset(options={"reset_mask": np.arange(4) == 3})
    assert ex.step(STAY)[1].tolist() == [1] * 4
    with pytest.raises(EnvError, match="env 1 has spaces"):
        ex.set_tasks([None, Walk, None, None])
    assert ex.reset()[0].shape == (4, 2)
    assert ex.step(STAY)[1].tolist() == [1] * 4


class Box:  # as old gym's, which is no Gymnasium space
    low, high, dtype = -np.ones(2), np.ones(2), np.float64


class OldGym(OldPoint):
    observation_space = action_space = Box()

    def seed(self, seed):
        self.seeded = seed

    def step(self, action):
        obs, reward, _, info = super().step(action)
        return obs, reward, 1, {**info, "TimeLimit.truncated": bool(action[0])}


def test_old_gym_envs_work(workers, keep):
    ex = keep(Executor(OldGym, 2, workers=workers))
    assert ex.single_observation_space == spaces.Box(-1, 1, (2,), np.float64)
    first = ex.reset(seed=7)[0]
    assert ex.get_attr("seeded") == (7, 8)
    _, _, terminated, truncated, infos = ex.step([[0.0, 0], [1, 0]])
    assert (terminated.tolist(), truncated.tolist()) == ([True, False], [False, True])
    assert_same(infos["final_obs"][1], first[1] + [1, 0])
    assert_same(ex.reset(seed=7)[0], first)


def test_fifty_megabytes_go_both_ways(workers, keep):
    ex = keep(Executor(lambda: Script(lambda t, k: {"info": {"task": k}}), 2, workers=workers))
    task = np.arange(50 * 2**17)
    ex.set_tasks([task, -task])
    ex.reset()
    assert ex.step([0, 0])[4]["task"][:, -1].tolist() == [task[-1], -task[-1]]


def test_close_closes_every_env_once(workers, tmp_path):
    with Executor(lambda: Closer(tmp_path), 4, workers=workers) as ex:
        ex.reset()
    ex.close()
    assert closings(tmp_path) == ["begun closed"] * 4
    assert ex.closed and ex.worker_pids == []
    for call in (ex.reset, lambda: ex.step(STAY), lambda: ex.call("t"), lambda: ex.set_tasks(STAY)):
        with pytest.raises(StateError, match="closed"):
            call()


def test_no_extra_env_is_built_or_reset():
    built = []
    with Executor(lambda: built.append(Walk()) or built[-1], 3) as ex:
        assert len(ex.sample_tasks(5)) == 5
    assert [hasattr(env, "x") for env in built] == [False] * 3


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"num_tasks": 0}, ValueError, "num_tasks must be at least 1, got 0"),
        ({"envs_per_task": 1.5}, TypeError, "envs_per_task must be an integer"),
        ({"max_path_length": -1}, ValueError, "max_path_length"),
        ({"num_tasks": 10**9}, ValueError, "1,000,000,000 envs would take"),
        ({"workers": -1}, ValueError, "workers"),
        ({"workers": "many"}, ValueError, "workers"),
        ({"workers": True}, TypeError, "workers"),
        ({"timeout": 1}, ValueError, "neither interrupted nor replaced"),
        ({"restarts": 1}, ValueError, "neither interrupted nor replaced"),
        ({"workers": 1, "timeout": 0}, ValueError, "timeout"),
        ({"seed": "a"}, TypeError, "seed"),
        ({"set_task": 3}, TypeError, "set_task"),
        ({"autoreset_mode": "never"}, ValueError, "autoreset_mode"),
        ({"env": "Nope-v0"}, ValueError, "Nope"),
        ({"env": 3}, TypeError, "env must be"),
        ({"env": [Count] * 2, "num_tasks": 1}, ValueError, "env must have 1 entries"),
        ({"env": [Count] * 3, "envs_per_task": 2}, ValueError, "multiple of envs_per_task=2"),
        ({"env": OldPoint}, EnvError, "observation_space"),
        ({"env": lambda: None}, EnvError, "expected an env"),
    ],
)
def test_bad_arguments_are_named(arguments, error, message):
    with pytest.raises(error, match=message):
        Executor(**{"env": Count, **arguments})


def test_a_buffer_larger_than_memory_is_refused(workers):
    def make():
        env = Count()
        env.observation_space = spaces.MultiBinary([10**6, 10**6])
        return env

    with pytest.raises(ValueError, match="observations of 4 envs would take"):
        Executor(make, 4, workers=workers)


def test_a_script_needs_no_guard_and_keeps_its_own_classes():
    out, _ = run("""
        import os, multiprocessing, gymnasium as gym, numpy as np, vecexec, zoo
        SCALE = 1
        class Task:
            def scale(self):
                return SCALE
        class Env(zoo.Count):
            def set_task(self, task):
                self.held = task
        gym.register("Main-v0", "__main__:Env")
        before = dict(os.environ)
        with vecexec.Executor("Main-v0", 2, workers=2) as ex:
            ex.set_tasks([Task(), Task()])
            back = ex.get_attr("held")[1]
        SCALE = 2
        print(type(back) is Task, Task().scale(), before == dict(os.environ))
        print(multiprocessing.get_start_method(allow_none=True))
    """)
    assert out.split() == ["True", "2", "True", "None"]


def test_an_empty_mask_resets_nothing(workers, keep):
    ex = keep(Executor(Count, 4, workers=workers))
    ex.reset()
    obs = ex.step(STAY)[0]
    assert_same(ex.reset(options={"reset_mask": np.zeros(4, bool)}), (obs, {}))


def test_a_hook_may_replace_step(workers, keep):
    def hook(env, task):
        env.unwrapped.step = lambda action: (np.zeros(4, np.float32), task, False, False, {})

    ex = keep(Executor("CartPole-v1", 4, workers=workers, set_task=hook))
    ex.set_tasks([1, 2, 3, 4])
    ex.reset()
    assert ex.step(STAY)[1].tolist() == [1, 2, 3, 4]
