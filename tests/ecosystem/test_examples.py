"""Each example really learns, and saves its plot."""

import re
import subprocess
import sys

import pytest
from helpers import ROOT

pytest.importorskip("matplotlib")
pytest.importorskip("torch")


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
    ],
)
def test_example(name, learned, tmp_path):
    script = ROOT / "examples" / f"{name}.py"
    out = subprocess.check_output([sys.executable, script], cwd=tmp_path, text=True)
    assert learned(*map(float, re.findall(r"-?[\d.]+", out.splitlines()[-1])))
    assert (tmp_path / f"{name}.png").stat().st_size > 5000
