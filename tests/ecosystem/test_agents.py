"""The manual's recipe for language agents on one of GEM's envs, and trials on MiniGrid's levels."""

import re

import numpy as np
import pytest
from helpers import ROOT, run

import vecexec

CHECK = """
assert not sampler.failures and len(paths) == 64
hints = [path["observations"][0] for path in paths]
assert all(len(set(hints[k : k + 8])) == 1 for k in range(0, 64, 8)) and len(set(hints)) > 1
with vecexec.Sampler(
    make_env, Agent(URL), max_path_length=5, set_task=lambda env, task: None, seed=0, num_envs=3
) as plain:
    expected = plain.sample(trials=4, trial_length=2, tasks=groups, seed_per="task")
loaded = vecexec.Paths.load("chats.npz")
assert loaded.observations.tolist() == expected.observations.tolist()
assert loaded.rewards.tolist() == expected.rewards.tolist() and loaded.rewards.max() == 1
assert [bytes(ids.tolist()).decode() for ids in loaded.agent_infos["ids"]] == list(loaded.actions)
"""


def test_the_recipe_runs_on_gem(tmp_path):
    pytest.importorskip("gem")
    page = (ROOT / "docs" / "agents.md").read_text(encoding="utf-8")
    code = "\n".join(re.findall(r"(?s)```python\n(.*?)```", page))
    (with_gem,) = re.findall(r"`(make_env = lambda.*?)`", page)
    run("import gem\n" + code.replace("make_env = Guess", with_gem) + CHECK, cwd=tmp_path)


def test_a_trial_stays_on_one_level_of_minigrid(keep):
    pytest.importorskip("minigrid")
    settings = {"max_path_length": 1, "num_envs": 2, "seed": 0}
    sampler = keep(vecexec.Sampler("MiniGrid-FourRooms-v0", vecexec.random_policy, **settings))
    views = sampler.sample(trials=6, trial_length=3, seed_per="trial").observations["image"]
    by_trial = views.reshape(6, 3, -1)
    assert (by_trial == by_trial[:, :1]).all() and len(np.unique(by_trial[:, 0], axis=0)) > 3
