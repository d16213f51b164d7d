"""An executor that draws a task for each trial."""

import gymnasium as gym
import numpy as np
import pytest
from helpers import assert_same
from zoo import Count, Script, Walk, zeros

import vecexec
from vecexec import Executor, StateError

MODES = ["SameStep", "NextStep", "Disabled"]


def transitions(envs, steps, actions=None):
    """For each env: the observation, the reward and the two infos of each real step."""
    found = [[] for _ in range(envs.num_envs)]
    obs, _ = envs.reset()
    is_resting = np.zeros(envs.num_envs, bool)
    mode = envs.autoreset_mode.value
    for _ in range(steps):
        following, rewards, terminated, truncated, infos = envs.step(actions)
        assert infos["_task_id"].all() and infos["_trial_end"].all()
        for i in np.flatnonzero(~is_resting):
            found[i].append((*obs[i], rewards[i], infos["task_id"][i], infos["trial_end"][i]))
        done, obs = terminated | truncated, following
        is_resting = done & (mode == "NextStep")
        if mode == "Disabled" and done.any():
            obs, _ = envs.reset(options={"reset_mask": done})
    return found


@pytest.mark.parametrize("mode", MODES)
def test_trials_are_those_of_a_collector(workers, mode, keep):
    settings = {"max_path_length": 4, "tasks": [1, 3, 9], "trial_length": 2, "seed": 0}
    rollout = keep(vecexec.Collector(Count, zeros, num_envs=3, **settings)).collect(20)
    envs = keep(Executor(Count, 3, workers=workers, autoreset_mode=mode, **settings))
    assert envs.tasks == [None] * 3
    columns = rollout.observations, rollout.rewards, rollout.task_ids, rollout.trial_ends
    for env, found in enumerate(transitions(envs, 40, [0, 0, 0])):
        expected = np.column_stack([column[:, env] for column in columns])
        assert_same(np.array(found[:20], float), expected)
    assert envs.tasks == list(envs.get_attr("task"))


@pytest.mark.parametrize("mode", MODES)
def test_results_do_not_depend_on_the_workers(workers, mode, keep):
    tasks = vecexec.tasks.per_env([lambda rng: rng.normal(), [0.1, 0.2]])
    settings = {"tasks": tasks, "trial_length": 3, "seed": 1, "autoreset_mode": mode}
    both = [keep(Executor(Walk, 4, 1, 5, workers=each, **settings)) for each in (0, workers)]
    assert_same(*(transitions(envs, 40, np.zeros((4, 2))) for envs in both))


def test_a_seed_repeats_the_tasks_and_send_and_recv_have_trials_too(workers, keep):
    envs = keep(Executor(Count, 3, 1, 2, workers=workers, tasks=lambda rng: rng.integers(9, 999)))

    def run(seed):
        envs.reset(seed=seed)
        for ids in [[0, 2], [1], [2], [2], [0, 1, 2], [2, 1]]:
            envs.send([0] * len(ids), ids)
            obs, *_, infos = envs.recv()
            assert infos["trial_end"].tolist() == (obs[:, 0] == 0).tolist()
            yield from zip(infos["task_id"].tolist(), obs[:, 1].tolist())

    first, other = list(run(5)), list(run(50))
    assert list(run(5)) == first and not {key for key, _ in first} & {key for key, _ in other}


@pytest.mark.parametrize("mode", MODES)
def test_a_task_may_bring_another_env(mode, keep):
    def hook(env, length):
        return gym.wrappers.TimeLimit(Count(), length)

    envs = keep(Executor(Count, 1, tasks=[1, 3], set_task=hook, autoreset_mode=mode, seed=0))
    (found,) = transitions(envs, 30, [0])
    assert {(reward, task_id) for *_, reward, task_id, end in found if end} == {(1, 0), (3, 1)}


def test_what_cannot_be_meant_is_refused(keep):
    for settings, error, message in (
        ({"trial_length": 2}, ValueError, "trial_length must be 1 without tasks, got 2"),
        ({"tasks": [1], "envs_per_task": 2}, ValueError, "envs_per_task must be 1, got 2"),
        ({"tasks": []}, ValueError, "tasks must have at least one entry"),
        ({"tasks": 3}, TypeError, "tasks must be a list"),
    ):
        with pytest.raises(error, match=message):
            Executor(Count, 2, **settings)
    with pytest.raises(StateError, match="draws its own tasks"):
        keep(Executor(Count, 1, tasks=[1])).set_tasks([2])


def test_an_envs_own_task_id_gets_another_name(keep):
    def script(t, task):
        return {"info": {"task_id": 9}}

    envs = keep(Executor(lambda: Script(script), 1, tasks=[5]))
    envs.reset()
    infos = envs.step(envs.action_space.sample())[4]
    assert (infos["task_id"], infos["own_task_id"]) == (0, 9)
