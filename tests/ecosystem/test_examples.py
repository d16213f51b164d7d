"""Each example really learns, and saves its plot."""

import re
import subprocess
import sys

import pytest
from helpers import ROOT

pytest.importorskip("matplotlib")
pytest.importorskip("torch")


def output_of(name, folder, *arguments):
    if name == "rl2_metaworld":
        pytest.importorskip("metaworld")
    script = ROOT / "examples" / f"{name}.py"
    out = subprocess.check_output([sys.executable, script, *arguments], cwd=folder, text=True)
    assert (folder / f"{name}.png").stat().st_size > 5000
    return out


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("name", "learned"),
    [
        ("maml_point", lambda before, after: after > before + 2),
        ("rl2_bandits", lambda reward: reward >= 6.3),
        (
            "randomized_pendulum",
            lambda untrained, nominal, randomized: randomized > nominal > untrained,
        ),
        ("promp_loop", lambda first, before, after: after > max(first, before) + 1),
        ("rl2_gridworld", lambda share: share > 0.9),
        ("rl2_cheetah", lambda backward, forward: min(backward, forward) > 400),
        ("pearl_point", lambda first, adapted: adapted > first + 2),
        ("in_context_darkroom", lambda first, last: last > first + 4),
        ("rl2_metaworld", lambda first, last: last > 0.5),
    ],
)
def test_example(name, learned, tmp_path):
    out = output_of(name, tmp_path)
    assert learned(*map(float, re.findall(r"-?[\d.]+", out.splitlines()[-1])))


@pytest.mark.parametrize(
    "name", ["rl2_gridworld", "rl2_cheetah", "pearl_point", "in_context_darkroom"]
)
def test_a_few_iterations(name, tmp_path):
    out = output_of(name, tmp_path, "--iterations", "2")
    assert "of them collecting" in out and "nan" not in out


def test_the_metaworld_example_runs_on_ml10(tmp_path):
    out = output_of("rl2_metaworld", tmp_path, "--ml10", "--iterations", "2")
    assert "success on held-back tasks" in out and "nan" not in out
