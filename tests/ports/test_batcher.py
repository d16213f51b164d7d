import numpy as np
import pytest
from helpers import assert_same, eventually
from zoo import Count, Script, Trap, Walk, noisy, zeros

from vecexec import Act, Batcher, EnvError, Paths, Sampler, StateError

TASKS = [0.0, 0.1, 0.2, 0.3]


@pytest.mark.parametrize("autoreset", [False, True])
def test_slices_equal_whole_episodes_under_a_recurrent_policy(remote, autoreset):
    settings = {"max_path_length": 11, "seed": 2}
    slices = {}
    with Batcher(
        Walk, noisy, 3, num_envs=4, workers=remote, autoreset=autoreset, **settings
    ) as batcher:
        batcher.reset(tasks=TASKS)
        for _ in range(12):
            batcher.execute()
            paths, running = batcher.get()
            for path, episode in zip(paths, paths.episode_ids):
                slices.setdefault((path["task_id"], episode), []).append(path)
            if not running:
                break
        assert (running, batcher.n_elems()) == (4 * autoreset, 4)
    whole = Sampler(Walk, noisy, **settings).sample(3 if autoreset else 1, tasks=TASKS)
    assert max(map(len, slices.values())) > 1
    for path, episode in zip(whole, whole.episode_ids):
        parts = slices[path["task_id"], episode]
        for key in ("observations", "actions", "rewards", "next_observations"):
            assert_same(np.concatenate([part[key] for part in parts]), path[key])
        assert [p["terminated"] or p["truncated"] for p in parts] == [False] * (len(parts) - 1) + [
            True
        ]


def test_infos_params_and_the_order_of_calls(tmp_path, keep):
    def policy(obs, ctx):
        eventually((tmp_path / "go").exists)
        return Act(np.zeros((len(obs), 2)), {"seen": ctx.agent_info["a"] + ctx.params})

    batcher = keep(Batcher(Walk, policy, 1, num_envs=2, params=10, autoreset=True))
    with pytest.raises(StateError, match=r"reset\(\) before execute"):
        batcher.execute()
    with pytest.raises(ValueError, match="agent_info must have 2 entries"):
        batcher.reset([{"a": 1}])
    batcher.reset([{"a": 1}, {"a": 2}], {"shift": [0, 100]})
    batcher.execute()
    batcher.update(20)
    assert batcher.get(blocking=False) == (None, None)
    with pytest.raises(StateError, match=r"get\(\) before execute"):
        batcher.execute()
    (tmp_path / "go").touch()
    results = []
    assert eventually(
        lambda: (results[-1:] and results[-1][0]) or results.append(batcher.get(blocking=False))
    )
    paths = results[-1][0]
    assert paths.agent_infos["seen"].tolist() == [11, 12] and paths.observations[1, 0] > 90
    batcher.execute({"a": [3, 4]})
    assert batcher.get()[0].agent_infos["seen"].tolist() == [23, 24]


def test_after_an_error_reset_mends_it(tmp_path, keep):
    flag = tmp_path / "flag"
    flag.touch()
    batcher = keep(Batcher(lambda: Trap(flag, "raise", 1), noisy, 2, num_envs=2, workers=2))
    batcher.reset()
    batcher.execute()
    with pytest.raises(EnvError):
        batcher.get()
    batcher.reset()
    batcher.execute()
    assert len(batcher.get()[0]) == 2
    with pytest.raises(ValueError, match="subprocesses"):
        Batcher(Count, zeros, 1, num_envs=1, workers=0)


def test_a_slices_summary_counts_whole_episodes(tmp_path, keep):
    def script(t, task):
        return {"reward": t, "done": t == 5, "info": {"success": t == 1}}

    batcher = keep(Batcher(lambda: Script(script), zeros, 3, num_envs=2, autoreset=True))
    batcher.reset()
    slices = []
    for _ in range(2):
        batcher.execute()
        slices.append(batcher.get()[0])
    assert slices[0].summary() == {"steps": 6, "episodes": 0}
    slices[1].save(tmp_path / "slice.npz")
    for paths in (slices[1], Paths.concatenate(slices), Paths.load(tmp_path / "slice.npz")):
        summary = paths.summary()
        names = "episodes", "return_mean", "length_mean", "success_rate", "termination_rate"
        assert [summary[name] for name in names] == [2, 15, 5, 1, 1]
