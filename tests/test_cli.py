import pytest
from helpers import run

import vecexec
from vecexec.cli import main


def test_the_demo_samples_half_cheetah_quietly(tmp_path):
    code = "import runpy; runpy.run_module('vecexec', run_name='__main__')"
    out, err = run(code, "demo", "--out", "paths.npz", cwd=tmp_path)
    assert "HalfCheetahVel-v1: 8 tasks" in out
    assert "steps per second" in out and "WARNING" not in out + err
    assert [file.name for file in tmp_path.iterdir()] == ["paths.npz"]
    assert len(vecexec.Paths.load(tmp_path / "paths.npz").by_task()) == 8


def test_without_mujoco_the_demo_says_so():
    out, _ = run("""
        import sys
        sys.modules["mujoco"] = None
        from vecexec.cli import main
        sys.exit(main(["demo", "--workers", "0"]))
    """)
    assert "MuJoCo is not installed" in out and "pole length 0.30" in out


@pytest.mark.parametrize(
    "env", ["Pendulum-v1", "FrozenLake-v1", "vecexec/PointNavigation-v0", "vecexec/KeyToDoor-v0"]
)
def test_the_demo_gives_the_same_returns_on_any_workers(env, capsys):
    tables = []
    for workers in ("0", "2"):
        assert main(["demo", "--env", env, "--workers", workers]) == 0
        tables.append(capsys.readouterr().out.splitlines()[1:-1])
    assert tables[0] == tables[1] and len(tables[0]) == 9


def test_check_reports_through_its_exit_code(capsys):
    assert (main(["check", "zoo:Walk"]), main(["check", "zoo:Deaf"])) == (0, 1)
    assert "[task]" in capsys.readouterr().out
    assert main(["check", "zoo:Nothing"]) == main(["demo", "--env", "Nope-v1"]) == 2
    assert "no attribute 'Nothing'" in capsys.readouterr().err


def test_bench_prints_a_table_and_a_recommendation():
    code = "import sys, vecexec.cli; sys.exit(vecexec.cli.main())"
    out, _ = run(code, "bench", "zoo:Walk", "--num-envs", "2", "--rounds", "1")
    assert "Gymnasium async" in out and "Recommended: workers=" in out
    assert "2 envs in one process run as single envs, as only an id can have a twin" in out


def test_bench_says_that_a_twin_runs(capsys):
    assert (
        main(["bench", "vecexec/DarkRoom-v0", "--num-envs", "8", "--rounds", "1", "--no-peers"])
        == 0
    )
    assert "8 envs in one process run as the batched twin." in capsys.readouterr().out


def test_importing_pulls_in_no_extra():
    out, _ = run("import sys, vecexec; print(*sys.modules)")
    assert not {"torch", "ray", "mujoco", "tqdm", "envpool", "minari"} & set(out.split())
