"""torch, video, JAX, ALE, MiniGrid and EnvPool. Each test skips without its package."""

import functools

import gymnasium as gym
import numpy as np
import pytest
from helpers import assert_same, assert_same_under
from zoo import Count, Echo, Script, Walk, zeros

import vecexec
from vecexec import (
    Act,
    BatchedEnvPool,
    BatchedGymnasium,
    EnvError,
    Executor,
    Paths,
    Sampler,
    random_policy,
)
from vecexec._code import walk


def test_numpy_to_torch_agrees(workers):
    torch = pytest.importorskip("torch")
    pytest.importorskip("array_api_compat")
    assert_same_under(gym.wrappers.vector.NumpyToTorch, workers, convert=torch.as_tensor)


@pytest.mark.skipif(not hasattr(gym.wrappers.vector, "RecordVideo"), reason="Gymnasium is too old")
def test_videos_agree(pool, tmp_path):
    pytest.importorskip("moviepy")
    folders = iter([tmp_path / "ours", tmp_path / "theirs"])
    make = functools.partial(gym.make, "CartPole-v1", render_mode="rgb_array")
    assert_same_under(
        lambda envs: gym.wrappers.vector.RecordVideo(envs, str(next(folders))), pool, make=make
    )
    ours, theirs = (
        [f.read_bytes() for f in sorted((tmp_path / name).iterdir())] for name in ("ours", "theirs")
    )
    assert ours == theirs and ours


@pytest.mark.parametrize(
    ("package", "env_id"), [("ale_py", "ALE/Pong-v5"), ("minigrid", "MiniGrid-DoorKey-5x5-v0")]
)
def test_ids_of_other_packages_work_in_workers(package, env_id, workers):
    pytest.importorskip(package)
    settings = {"max_path_length": 10, "num_envs": 2, "seed": 0}
    expected = Sampler(env_id, random_policy, **settings).sample(2)
    for env in (env_id, lambda: gym.make(env_id)):
        with Sampler(env, random_policy, workers=workers, **settings) as sampler:
            assert_same(sampler.sample(2), expected)


def test_a_recurrent_torch_policy_works_in_both_places(workers, policy_in):
    torch = pytest.importorskip("torch")
    cell = torch.nn.GRUCell(2, 2).double()

    def policy(obs, ctx):
        state = cell(torch.as_tensor(obs), ctx.state)
        return Act(state + torch.as_tensor(ctx.normal(2)), {"state": state}, state.detach())

    settings = {"max_path_length": 6, "seed": 0}
    with Sampler(
        Walk, policy, workers=workers, policy_in=policy_in, num_envs=3, **settings
    ) as sampler:
        paths = sampler.sample(7)
    np.testing.assert_allclose(paths.actions, Sampler(Walk, policy, **settings).sample(7).actions)
    batch, state = paths.to_torch(dtype=torch.float64), None
    for t in range(batch["mask"].shape[1]):
        state, mask = cell(batch["observations"][:, t], state), batch["mask"][:, t]
        torch.testing.assert_close(state[mask], batch["agent_infos"]["state"][mask, t])
    assert paths.to_torch()["rewards"].dtype == torch.float32


def test_torch_in_workers_has_one_thread_and_a_stream_of_its_own():
    torch = pytest.importorskip("torch")

    def policy(obs, ctx):
        return Act(torch.randn(len(obs), 2), {"threads": [torch.get_num_threads()] * len(obs)})

    with Sampler(
        Walk, policy, max_path_length=1, workers=2, num_envs=2, policy_in="workers"
    ) as sampler:
        paths = sampler.sample(2)
    assert set(paths.agent_infos["threads"]) == {1} and len(set(paths.actions[:, 0])) == 2


def test_envpool_steps_as_it_does_alone_on_every_layout(workers, keep):
    envpool = pytest.importorskip("envpool")
    ours = keep(
        Executor(
            BatchedEnvPool("CartPole-v1"), 4, 1, 15, workers=workers, autoreset_mode="NextStep"
        )
    )
    theirs = envpool.make_gymnasium(
        "CartPole-v1", num_envs=4, seed=[3, 4, 5, 6], max_episode_steps=15
    )
    assert_same(ours.reset(seed=3)[0], theirs.reset()[0])
    for actions in np.random.default_rng(0).integers(2, size=(60, 4)):
        obs, rewards, terminated, truncated, _ = ours.step(actions)
        # EnvPool's own limit hides a termination on the last step.
        np.testing.assert_equal(
            (obs, rewards, terminated & ~truncated, truncated), theirs.step(actions)[:4]
        )
    with pytest.raises(ValueError, match="only as a whole"):
        ours.reset(seed=0, options={"reset_mask": np.arange(4) == 0})


def test_envpool_gives_whole_episodes(workers, policy_in, keep):
    pytest.importorskip("envpool")
    settings = {"max_path_length": 20, "num_envs": 6, "workers": workers, "policy_in": policy_in}
    sampler = keep(Sampler(BatchedEnvPool("CartPole-v1"), random_policy, **settings))
    paths = sampler.sample(trials=9, trial_length=2, seed=0)
    assert_same(paths, sampler.sample(trials=9, trial_length=2, seed=0))
    for path in paths:
        assert path["env_infos"]["elapsed_step"].tolist() == list(
            range(1, len(path["rewards"]) + 1)
        )
    with pytest.raises(ValueError, match="Common noise"):
        sampler.sample(1, common_noise=True)


def test_ales_vector_env_works_with_its_own_limit_only():
    pytest.importorskip("ale_py")
    env = BatchedGymnasium("ALE/Pong-v5", max_num_frames_per_episode=200)
    with Sampler(env, random_policy, max_path_length=None, num_envs=2) as sampler:
        paths = sampler.sample(3)
    assert paths.truncated.all() and paths.lengths.max() <= 50
    with pytest.raises(EnvError, match="max_path_length must be None"):
        Sampler(env, random_policy, max_path_length=10)


def test_ales_vector_env_takes_every_seed():
    pytest.importorskip("ale_py")
    with Executor(BatchedGymnasium("ALE/Pong-v5"), 2, autoreset_mode="NextStep") as envs:
        for seed in (2**31 - 1, 2**31, 2**32 - 2):
            assert len(envs.reset(seed=seed)[0]) == 2


@pytest.mark.parametrize(("game", "is_spared"), [("Pong", True), ("Berzerk", False)])
def test_our_atari_envs_give_the_stock_paths_with_fewer_loads(game, is_spared, monkeypatch):
    ale_py = pytest.importorskip("ale_py")
    from vecexec.adapters import ale

    env_id, settings = f"ALE/{game}-v5", {"max_path_length": 40, "num_envs": 1, "seed": 0}
    expected = Sampler(env_id, random_policy, **settings).sample(8)
    loads, load = [], ale_py.AtariEnv.load_game
    monkeypatch.setattr(ale_py.AtariEnv, "load_game", lambda env: loads.append(load(env)))
    assert_same(Sampler(lambda: ale.make(env_id), random_policy, **settings).sample(8), expected)
    assert (len(loads) < 5) == is_spared


@pytest.mark.parametrize("library", ["torch", "jax.numpy"])
def test_bfloat16_actions_and_tensors_in_infos_become_arrays(library, tmp_path, keep):
    module = pytest.importorskip(library)
    half = module.asarray([[0.5, -0.25]] * 3, dtype=module.bfloat16)
    envs = keep(Executor(lambda: Echo(Walk.action_space), 3))
    envs.reset()
    assert_same(envs.step(half)[0], np.array([[0.5, -0.25]] * 3, np.float32))

    def make():
        return Script(lambda t, k: {"info": {"at": module.asarray([t, 0.5], dtype=module.float32)}})

    Sampler(make, random_policy, max_path_length=2).sample(1).save(tmp_path / "paths.npz")
    found = Paths.load(tmp_path / "paths.npz").env_infos["at"]
    assert_same(found, np.array([[1, 0.5], [2, 0.5]], np.float32))


@pytest.mark.parametrize("package", ["torch", "jax.numpy"])
def test_tensors_serve_as_tasks_and_as_their_ids(package, tmp_path):
    xp = pytest.importorskip(package)
    sampler = Sampler(Count, zeros, max_path_length=2, set_task=lambda env, task: None)
    calls = [
        sampler.sample(1, tasks=[{"goal": xp.ones(2) * k} for k in (3, 1)], task_ids=ids)
        for ids in (xp.asarray([3, 1]), list(xp.asarray([3, 1])))
    ]
    both = Paths.concatenate(calls)
    assert {k: len(some) for k, some in both.by_task().items()} == {3: 2, 1: 2}
    both.save(tmp_path / "paths.npz")
    assert Paths.load(tmp_path / "paths.npz").tasks[3]["goal"].tolist() == [3, 3]


def test_a_task_with_a_torch_tensor_as_a_key_is_refused_for_a_file(tmp_path):
    torch = pytest.importorskip("torch")
    sampler = Sampler(Count, zeros, max_path_length=2, set_task=lambda env, task: None)
    with pytest.raises(TypeError, match=r"tasks has the key Tensor.*drop=\['tasks'\]"):
        sampler.sample(1, tasks=[{(torch.ones(2), 0): 1}]).save(tmp_path / "paths.npz")


def test_ale_may_not_report_an_end_that_no_reset_follows():
    pytest.importorskip("ale_py")
    with pytest.raises(ValueError, match="life_loss_info must be False"):
        vecexec.BatchedGymnasium("ALE/Breakout-v5", life_loss_info=True)


def test_a_task_may_be_a_row_of_pandas_without_all_of_pandas_being_read():
    table = pytest.importorskip("pandas").DataFrame({"x": [0.1, 0.2], "y": [0.3, 0.4]})
    rows = [row for _, row in table.iterrows()]
    assert not any("plotting" in module for module in walk.Walk(rows[0]).modules)
    with Sampler(vecexec.envs.PointNavigation, random_policy, max_path_length=1) as sampler:
        assert sampler.sample(1, tasks=rows).tasks[1].to_dict() == {"x": 0.2, "y": 0.4}
        with pytest.raises(TypeError, match=r"got a DataFrame\. Pass its rows"):
            sampler.sample(1, tasks=table)
