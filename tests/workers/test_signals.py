"""What schedulers and handlers do to a trainer. Each test is a whole script."""

import os
import signal
import sys

import pytest
from helpers import OWN_TERMINAL, alive, eventually, posix_only, run, start
from zoo import closings

import vecexec

PRELUDE = """
        import gc, logging, os, pathlib, random, signal, subprocess, sys, threading, time
        import psutil, vecexec, zoo
        from helpers import assert_same, children, descriptors
        from test_closing import user
"""


@posix_only
@pytest.mark.parametrize("name", ["TERM", "INT", "HUP", "USR1", "USR2"])
@pytest.mark.slow
def test_a_trainer_that_traps_a_signal_for_its_whole_job_goes_on(name):
    code = f"""{PRELUDE}
        caught, done = [], threading.Event()
        signal.signal(signal.SIG{name}, lambda *_: caught.append(1))
        def scheduler():
            while not done.wait(0.003):
                for process in (psutil.Process(), *psutil.Process().children()):
                    try:
                        process.send_signal(signal.SIG{name})
                    except psutil.NoSuchProcess:
                        pass
        def sample(**settings):
            with vecexec.Sampler(zoo.Walk, zoo.noisy, max_path_length=9, seed=0, **settings) as it:
                return it.sample(300)
        expected = sample()
        thread = threading.Thread(target=scheduler)
        thread.start()
        try:
            assert_same(sample(workers=2), expected)  # from their launch to their close
        finally:
            done.set()
            thread.join()
        print(len(caught) > 10)
    """
    assert run(code) == ("True\n", "")


@posix_only
@pytest.mark.parametrize("how", ["subprocess", "fork"])
def test_an_envs_own_children_can_still_be_terminated(how):
    code = f"""{PRELUDE}
        import multiprocessing
        class Env(zoo.Count):
            def subprocess(self):
                child = subprocess.Popen(["sleep", "60"])
                child.terminate()
                return child.wait(10)
            def fork(self):
                child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[60])
                child.start()
                child.terminate()
                child.join(10)
                return child.exitcode
        print(*vecexec.Executor(Env, workers=1).call({how!r}))
    """
    assert run(code) == (f"{-signal.SIGTERM}\n", "")


@pytest.mark.parametrize("how", ["hang", "hang with the GIL"])
def test_a_trainer_that_traps_nothing_takes_its_workers_and_their_children_along(how):
    trainer = start(f"""{PRELUDE}
        from test_closing import Simulator
        envs = vecexec.Executor(Simulator, 2, workers=2)
        print(*envs.worker_pids, *envs.get_attr("pid"), flush=True)
        envs.call("poke", {how!r})
    """)
    pids = list(map(int, trainer.stdout.readline().split()))
    trainer.terminate()
    assert len(pids) == 4 and eventually(lambda: not any(map(alive, pids)))
    trainer.communicate()


@pytest.mark.slow
@pytest.mark.parametrize("workers", ["0", "'auto'", "pool"])
def test_close_works_from_a_handler_at_any_moment(workers, tmp_path):
    code = f"""{PRELUDE}
        from test_closing import USERS
        random.seed(0)
        pool = vecexec.ProcessPool(2)
        workers = {workers}
        names = [name for name in USERS if name != "Batcher" or workers != 0]
        count = 0
        for name in names * (1 if workers == "auto" else 6):
            it, work = user(name, lambda: zoo.Closer(sys.argv[1]), workers=workers)
            signal.signal(signal.SIGINT, lambda *_: it.close())
            timer = threading.Timer(random.uniform(0, 0.02), signal.raise_signal, [signal.SIGINT])
            timer.start()
            try:
                while True:
                    work()
            except vecexec.StateError as error:
                assert "closed" in str(error), error
            timer.join()
            assert it.worker_pids == []
            count += 4
        pool.close()
        print(count)
    """
    out, err = run(code, tmp_path)
    assert (closings(tmp_path), err) == (["begun closed"] * int(out), "")


@pytest.mark.parametrize("workers", ["0", "2"])
@pytest.mark.parametrize("handler", ["lambda *_: sys.exit(42)", "leave"])
def test_an_exit_from_a_handler_is_an_exit_and_closes_the_envs(workers, handler, tmp_path):
    trainer = start(
        f"""{PRELUDE}
        class Env(zoo.Closer):
            mood = {{"sleep": 0.01}}
        sampler = vecexec.Sampler(
            lambda: Env(sys.argv[1]), zoo.zeros, max_path_length=99, num_envs=2, workers={workers}
        )
        def leave(number, frame):
            sampler.close()
            sys.exit(42)
        signal.signal(signal.SIGTERM, {handler})
        threading.Timer(0.2, signal.raise_signal, [signal.SIGTERM]).start()
        while True:
            try:
                sampler.sample(10)
            except vecexec.VecExecError:
                os._exit(1)
        """,
        tmp_path,
    )
    assert trainer.communicate(timeout=100) == ("", "") and trainer.returncode == 42
    assert closings(tmp_path) == ["begun closed"] * 2


@pytest.mark.parametrize("ending", ["first.close()", "pass"])
@pytest.mark.parametrize("workers", ["0", "2", "vecexec.ProcessPool(1)"])
@pytest.mark.slow
def test_an_exit_from_a_handler_waits_for_a_close_that_is_under_way(workers, ending, tmp_path):
    trainer = start(
        f"""{PRELUDE}
        class Env(zoo.Closer):
            mood = {{"closing": 0.3}}
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(42))
        def scheduler():
            while not any(zoo.closings(folder)):
                time.sleep(0.005)
            signal.raise_signal(signal.SIGTERM)
        folder = pathlib.Path(sys.argv[1])
        second = vecexec.Executor(lambda: zoo.Closer(folder))
        first = vecexec.Executor(lambda: Env(folder), 3, workers={workers})
        threading.Thread(target=scheduler, daemon=True).start()
        {ending}
        """,
        tmp_path,
    )
    _, err = trainer.communicate(timeout=100)
    assert trainer.returncode == (0 if ending == "pass" else 42)
    if workers == "0":  # the handler runs inside that env's `close`
        assert err == "The close() of env 0 was cut short.\n"
        assert closings(tmp_path) == ["begun", *["begun closed"] * 3]
    else:
        assert (err, closings(tmp_path)) == ("", ["begun closed"] * 4)


@posix_only
def test_an_envs_own_alarm_is_its_error():
    code = f"""{PRELUDE}
        class Env(zoo.Count):
            def solve(self):
                signal.signal(signal.SIGALRM, lambda *_: 1 / 0)
                signal.setitimer(signal.ITIMER_REAL, 0.01)
                time.sleep(10)
        for workers in (0, 1):
            try:
                vecexec.Executor(Env, workers=workers).call("solve")
            except vecexec.EnvError as error:
                print(error.original_type)
    """
    assert run(code)[0].split() == ["ZeroDivisionError"] * 2


@pytest.mark.slow
def test_ctrl_c_during_a_launch_leaks_nothing():
    code = f"""{PRELUDE}
        signal.signal(signal.SIGINT, signal.default_int_handler)
        vecexec.Executor(zoo.Count, workers=1).close()
        def launch(seconds):
            timer = threading.Timer(seconds, signal.raise_signal, [signal.SIGINT])
            try:
                timer.start()
                vecexec.Executor(zoo.Count, 2, workers=2).close()
                time.sleep(10)
            except KeyboardInterrupt:
                timer.join()
            gc.collect()
        console = children()
        launch(0.01)
        before = descriptors()
        for i in range(8):
            launch(0.001 + i * 0.0006)
        print(list(children() - console), descriptors() <= before)
    """
    assert run(code, **OWN_TERMINAL)[0] == "[] True\n"


@posix_only
@pytest.mark.parametrize(
    ("name", "unnamed_files"), [("TERM", False), ("INT", False), ("TERM", True), ("KILL", True)]
)
def test_a_signal_during_a_save_leaves_the_old_file_and_no_other(name, unnamed_files, tmp_path):
    if unnamed_files:
        try:
            os.close(os.open(tmp_path, os.O_TMPFILE | os.O_WRONLY))
        except (AttributeError, OSError):
            pytest.skip("this file system has no files without a name")
    trainer = start(
        f"""{PRELUDE}
        signal.signal(signal.SIGINT, signal.default_int_handler)
        if not {unnamed_files}:
            vars(os).pop("O_TMPFILE", None)
        sampler = vecexec.Sampler(zoo.Count, zoo.zeros, max_path_length=2)
        sampler.sample(1).save(sys.argv[1])
        os.fsync = lambda descriptor: os.kill(os.getpid(), signal.SIG{name})
        sampler.sample(2).save(sys.argv[1])
        """,
        tmp_path / "paths.npz",
    )
    trainer.communicate(timeout=100)
    assert trainer.returncode == -signal.Signals[f"SIG{name}"]
    assert os.listdir(tmp_path) == ["paths.npz"]
    assert len(vecexec.Paths.load(tmp_path / "paths.npz")) == 1


@pytest.mark.skipif(sys.platform == "win32", reason="it needs a terminal")
def test_a_worker_may_print_under_tostop():
    code = """
        import os, pty, sys, termios, vecexec, zoo
        pid, terminal = pty.fork()
        if not pid:
            settings = termios.tcgetattr(0)
            settings[3] |= termios.TOSTOP
            termios.tcsetattr(0, termios.TCSANOW, settings)
            make = lambda: print("hello", flush=True) or zoo.Count()
            vecexec.Executor(make, workers=1, start_timeout=20).close()
            os._exit(0)
        print(os.waitpid(pid, 0)[1], os.read(terminal, 99).split())
    """
    assert run(code)[0].strip() == "0 [b'hello']"
