"""A worker stands in for the caller, as a child of multiprocessing's spawn does."""

import logging
import multiprocessing
import os
import subprocess
import sys

import pytest
from helpers import ROOT, run
from zoo import Count, kill

import vecexec
from vecexec import Executor


class Asking(Count):
    def __init__(self, question=lambda: None):
        super().__init__()
        self.ask, self.at_first = question, question()


def script(tmp_path, code, *command, cwd=None):
    (tmp_path / "train.py").write_text(f"import sys, vecexec, zoo\n{code}")
    variables = {**os.environ, "PYTHONPATH": str(ROOT / "tests")}
    command = [sys.executable, *command, tmp_path / "train.py"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=cwd, env=variables)
    assert done.returncode == 0, done.stderr
    return done.stdout, done.stderr


def where():
    return list(sys.argv), os.getcwd(), os.environ.get("LEVEL")


def test_argv_folder_and_variables_follow_on_a_pool_that_is_reused(pool, tmp_path, monkeypatch):
    for level in ("1", "2"):
        (tmp_path / level).mkdir()
        monkeypatch.chdir(tmp_path / level)
        monkeypatch.setenv("LEVEL", level)
        monkeypatch.setattr(sys, "argv", ["train.py", level])
        with Executor(lambda: Asking(where), 2, workers=pool) as envs:
            assert envs.get_attr("at_first") == (where(),) * 2


def test_a_replacement_starts_as_the_lost_worker_did(tmp_path, monkeypatch, keep):
    expected = list(sys.argv), os.getcwd(), None
    envs = keep(Executor(lambda: Asking(where), 2, workers=2, restarts=1))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LEVEL", "9")
    monkeypatch.setattr(sys, "argv", ["other.py"])
    kill(envs.worker_pids[0])
    assert envs.get_attr("at_first") == (expected,) * 2


def test_flags_and_filters_reach_workers_and_a_types_py_does_not(tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / "types.py").write_text("raise SystemExit('the wrong types.py')")
    code = """
import multiprocessing, warnings
warnings.filterwarnings("ignore", "hush")
class Env(zoo.Count):
    def facts(self):
        warnings.warn("hush")
        return __debug__, sys.flags.utf8_mode, multiprocessing.parent_process() is not None
print(*vecexec.Executor(Env, workers=1).call("facts"))
"""
    found = script(tmp_path, code, "-O", "-X", "utf8", cwd=tmp_path / "run")
    assert found == ("(False, 1, True)\n", "")


def test_a_traceback_shows_the_scripts_file_and_line(tmp_path):
    code = """
class Env(zoo.Count):
    def reset(self, **kwargs):
        return {}["missing"]
try:
    vecexec.Executor(Env, workers=1).reset()
except vecexec.EnvError as error:
    print(error.original_traceback)
"""
    out, _ = script(tmp_path, code)
    assert 'train.py", line 5, in reset' in out and 'return {}["missing"]' in out


def test_an_env_can_unpickle_a_class_of_the_script():
    code = """
        import pickle, vecexec, zoo
        class Goal:
            x = 7
        DATA = pickle.dumps(Goal())
        class Env(zoo.Count):
            def goal(self):
                return isinstance(pickle.loads(DATA), Goal)
        print(*vecexec.Executor(Env, workers=1).call("goal"))
    """
    assert run(code)[0] == "True\n"


def test_a_worker_deletes_only_the_shared_memory_that_it_has_made():
    code = """
        import time, vecexec, zoo
        from multiprocessing.shared_memory import SharedMemory
        data = SharedMemory(create=True, size=8)
        class Env(zoo.Count):
            def use(self, name):
                self.theirs, own = SharedMemory(name), SharedMemory(create=True, size=8)
                self.theirs.buf[0] = 5
                own.unlink()
        with vecexec.Executor(Env, 2, workers=2) as envs:
            envs.call("use", data.name)
        time.sleep(0.5)
        again = SharedMemory(data.name)
        print(again.buf[0])
        data.unlink()
    """
    assert run(code) == ("5\n", "")


def test_spawns_locks_and_a_managers_proxies_work():
    code = """
        import multiprocessing, vecexec, zoo
        event = multiprocessing.get_context("spawn").Event()
        with multiprocessing.get_context("fork").Manager() as manager:
            built = manager.list()
            def make():
                event.set()
                built.append(1)
                return zoo.Count()
            vecexec.Executor(make, 2, workers=2).close()
            print(event.is_set(), len(built))
    """
    assert run(code)[0] == "True 2\n"


def test_what_multiprocessing_cannot_hand_on_is_refused():
    ends = multiprocessing.Pipe()
    for thing in (ends[0], multiprocessing.get_context("fork").Lock()):
        with pytest.raises(TypeError, match="env must be picklable"):
            Executor(lambda thing=thing: Count(), workers=1)


def test_torchs_default_dtype_reaches_workers():
    pytest.importorskip("torch")
    code = """
        import torch, vecexec, zoo
        torch.set_default_dtype(torch.float64)
        class Env(zoo.Count):
            def dtype(self):
                return str(torch.ones(1).dtype)
        print(*vecexec.Executor(Env, workers=1).call("dtype"))
    """
    assert run(code)[0] == "torch.float64\n"


class Talking(Count):
    def step(self, action):
        logging.getLogger("sim").debug("details")
        logging.getLogger("sim.physics").info("step %d", self.t, extra={"lock": sys})
        logging.info("at the root")
        return super().step(action)

    def fail(self):
        try:
            {}["key"]
        except KeyError:
            logging.getLogger("sim").exception("trouble")
            raise

    def die(self):
        logging.getLogger("sim").error("last words")
        os._exit(1)

    def close(self):
        logging.getLogger("sim").info("closed")


def test_log_records_reach_the_callers_handlers(workers, caplog):
    caplog.set_level(logging.INFO)
    with Executor(Talking, 2, workers=workers) as envs:
        envs.reset()
        envs.step([0, 0])
        assert sorted(caplog.messages) == ["at the root"] * 2 + ["step 0"] * 2
        with pytest.raises(vecexec.EnvError):
            envs.call("fail")
        assert "KeyError: 'key'" in caplog.text
    assert caplog.messages.count("closed") == 2


def test_a_workers_last_words_arrive(caplog, keep):
    with pytest.raises(vecexec.WorkerDied):
        keep(Executor(Talking, workers=1)).call("die")
    assert caplog.messages == ["last words"]


def test_each_record_shows_once_wherever_its_handler_was_added(tmp_path):
    (tmp_path / "sim.py").write_text(
        "import logging, zoo\n"
        "log = logging.getLogger('sim')\n"
        "log.addHandler(logging.StreamHandler())\n"
        "class Env(zoo.Count):\n"
        "    def talk(self):\n"
        "        log.warning('own handler')\n"
        "        logging.getLogger('other').warning('no handler')\n"
    )
    code = """
import logging, sim
envs = vecexec.Executor(sim.Env, workers=1)
envs.call("talk")
logging.basicConfig(stream=sys.stdout, format="%(message)s")
envs.reset()
envs.call("talk")
"""
    out, err = script(tmp_path, code)
    assert (out, err) == ("own handler\nno handler\n", "own handler\nno handler\nown handler\n")
