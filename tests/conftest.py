import contextlib
import importlib.util
import itertools
import os
import textwrap

import pytest

import vecexec
from vecexec._workers.ray_connection import confined
from vecexec._workers.transport import transport_of


class PipesOnly(vecexec.ProcessPool):
    """A pool on a machine that gives it no shared memory."""

    def __init__(self, n):
        super().__init__(n)
        transport_of(self).share = lambda size: None


@pytest.fixture(scope="session")
def pool():
    with vecexec.ProcessPool(3) as pool:
        yield pool


@pytest.fixture(scope="session")
def pipes():
    with PipesOnly(2) as pool:
        yield pool


@pytest.fixture(scope="session")
def threads():
    with vecexec.ThreadPool(3) as pool:
        yield pool


@pytest.fixture(scope="session")
def cluster():
    """A Ray cluster on loopback, to which tests may add nodes."""
    ray = pytest.importorskip("ray")
    from ray.cluster_utils import Cluster

    with confined():
        cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 8})
        ray.init(cluster.address, logging_level="error")
    yield cluster
    ray.shutdown()
    cluster.shutdown()


@pytest.fixture(scope="session")
def ray_pool(cluster):
    with vecexec.RayPool(2) as pool:
        yield pool


def back_end(request):
    name = request.param
    return request.getfixturevalue(name) if name not in (0, 2, "auto") else name


RAY = ["ray_pool"] if importlib.util.find_spec("ray") else []
AUTO = pytest.param("auto", marks=pytest.mark.slow)  # each of its tests starts a process
PIPES = pytest.param("pipes", marks=pytest.mark.slow)


@pytest.fixture(params=[0, AUTO, "pool", PIPES, "threads", *RAY])
def workers(request):
    """Every back end. The tests that take this are the contract suite."""
    return back_end(request)


@pytest.fixture(params=[2, *RAY])
def remote(request):
    """Back ends on which every env is in another process."""
    return back_end(request)


@pytest.fixture(params=["caller", "workers"])
def policy_in(request):
    return request.param


@pytest.fixture
def keep():
    """Closes what it is given at the end of the test."""
    with contextlib.ExitStack() as stack:
        yield lambda thing: stack.enter_context(contextlib.closing(thing))


_numbers = itertools.count()


@pytest.fixture
def module(tmp_path, monkeypatch):
    """Writes and imports a module of the user's."""
    monkeypatch.syspath_prepend(tmp_path)

    def write(code):
        name = f"users_{os.getpid()}_{next(_numbers)}"
        header = "import os, threading, numpy as np, vecexec, zoo\n"
        (tmp_path / f"{name}.py").write_text(header + textwrap.dedent(code))
        importlib.invalidate_caches()
        return importlib.import_module(name)

    return write
