"""What is Ray's alone. The contract suite covers the rest."""

import os
import signal
import threading
import time

import pytest
from helpers import alive, assert_same, eventually, run
from zoo import Count, Trap, Walk, noisy, zeros

from vecexec import Executor, RayPool, Sampler
from vecexec._workers.ray_connection import confined

ray = pytest.importorskip("ray")


def test_losing_a_node_in_mid_sample_changes_nothing(cluster, policy_in, tmp_path, caplog):
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    flag, settings = tmp_path / "flag", {"max_path_length": 6, "seed": 0}
    with confined():
        node = cluster.add_node(num_cpus=2)
    strategy = NodeAffinitySchedulingStrategy(node.node_id, soft=True)
    remover = threading.Thread(
        target=lambda: eventually(lambda: not flag.exists(), 60) and cluster.remove_node(node)
    )
    with (
        RayPool(2, scheduling_strategy=strategy) as pool,
        Sampler(
            lambda: Trap(flag, "hang"),
            noisy,
            workers=pool,
            restarts=4,
            policy_in=policy_in,
            **settings,
        ) as sampler,
    ):
        flag.touch()  # an env takes it and hangs, which keeps the call going until the node is gone
        remover.start()
        paths = sampler.sample(30, tasks=[0.0, 1.0])
        remover.join()
    assert_same(paths, Sampler(Walk, noisy, **settings).sample(30, tasks=[0.0, 1.0]))
    assert "lost by Ray" in caplog.text


def test_a_request_that_cannot_be_placed_names_its_resources(cluster):
    with pytest.raises(ValueError, match="'unobtainium': 1"):
        RayPool(1, resources={"unobtainium": 1}, start_timeout=1)


def test_options_reach_the_actors_and_close_leaves_none(cluster):
    def make():
        import os

        env = Count()
        env.variables = os.environ["GREETING"], os.environ["MKL_NUM_THREADS"]
        return env

    with RayPool(2, runtime_env={"env_vars": {"GREETING": "hi"}}) as pool:
        assert Executor(make, 2, workers=pool).get_attr("variables") == (("hi", "1"),) * 2
        pids = pool.worker_pids
    assert eventually(lambda: not any(map(alive, pids))) and ray.is_initialized()


def test_envs_run_in_the_main_thread_with_a_thread_for_each_cpu(cluster):
    class Env(Count):
        def facts(self):
            signal.signal(signal.SIGALRM, signal.SIG_DFL)  # which only the main thread may do
            return os.environ["MKL_NUM_THREADS"]

    with RayPool(1, num_cpus=4) as pool:
        assert Executor(Env, workers=pool).call("facts") == ("4",)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"address": "ray://127.0.0.1:1"}, "ray job submit"),
        ({"address": "127.0.0.1:1"}, "connected to that Ray already"),
        ({"runtime_env": {"working_dir": "."}}, r"Pass those to ray\.init"),
    ],
)
def test_what_cannot_work_once_ray_is_up_is_refused(cluster, arguments, message):
    with pytest.raises(ValueError, match=message):
        RayPool(1, **arguments)


def test_the_address_of_the_ray_that_is_up_is_accepted(cluster):
    with RayPool(1, cluster.address) as pool:
        assert len(pool.worker_pids) == 1


def test_a_private_ray_has_no_dashboard_and_ends_with_its_last_pool(tmp_path):
    (tmp_path / "level.txt").write_text("7")
    code = """
        import os, psutil, ray, vecexec, zoo
        class Env(zoo.Count):
            def level(self):
                return open("level.txt").read(), "runtime_resources" in os.getcwd()
        with vecexec.RayPool(1, runtime_env={"working_dir": "."}) as pool:
            vecexec.RayPool(2, start_timeout=30).close()  # more than that Ray was started for
            print(*vecexec.Executor(Env, workers=pool).call("level"))
            def living(processes):
                return [p for p in processes if p.status() != "zombie"]
            started = living(psutil.Process().children(recursive=True))
            print(any("dashboard.py" in " ".join(p.cmdline()) for p in started))
            print(ray.nodes()[0]["NodeManagerAddress"])
        print(ray.is_initialized(), living(psutil.wait_procs(started, 10)[1]))
    """
    out, _ = run(code, cwd=tmp_path)
    assert out.splitlines()[-4:] == ["('7', True)", "False", "127.0.0.1", "False []"]


def test_a_pool_joins_an_address_and_leaves_that_cluster_running(cluster):
    code = """
        import sys, vecexec
        with vecexec.RayPool(1, sys.argv[1]) as pool:
            print(vecexec.Executor("CartPole-v1", workers=pool).reset()[0].shape)
    """
    with confined():
        assert "(1, 4)" in run(code, cluster.address)[0]
    assert any(node["Alive"] for node in ray.nodes())


def test_a_private_ray_leaves_sigterm_to_the_trainer():
    code = """
        import os, signal, vecexec
        signals = []
        signal.signal(signal.SIGTERM, lambda number, frame: signals.append(number))
        with vecexec.RayPool(1) as pool, vecexec.Sampler(
            "CartPole-v1", vecexec.random_policy, max_path_length=5, workers=pool
        ) as sampler:
            for pid in (*pool.worker_pids, os.getpid()):
                os.kill(pid, signal.SIGTERM)
            print(len(sampler.sample(3)), len(sampler.sample(3)), len(signals))
    """
    assert run(code)[0].split() == ["3", "3", "1"]


def test_an_actor_outlives_sigterm(cluster):
    with RayPool(1) as pool, Sampler(Count, zeros, max_path_length=2, workers=pool) as sampler:
        for _ in range(3):
            os.kill(pool.worker_pids[0], signal.SIGTERM)
            time.sleep(0.3)
            assert len(sampler.sample(2)) == 2


def test_ray_client_is_refused_in_the_environment_too():
    code = """
        import os, ray, vecexec
        os.environ["RAY_ADDRESS"] = "ray://127.0.0.1:1"
        ray.init = lambda *args, **kwargs: exit("connected")
        try:
            vecexec.RayPool(1, "auto")
        except ValueError as error:
            print(error)
    """
    assert "got 'ray://127.0.0.1:1'" in run(code)[0]
