"""Compare the speeds of several ways to step envs, which this module calls contenders.

The contenders take turns in short rounds, so that a change in the machine's load affects them all.
Speeds are given as ratios to the bare loop, a plain `for` loop over the envs.
"""

from __future__ import annotations

import contextlib
import functools
import importlib.metadata
import importlib.util
import itertools
import platform
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium.vector.utils import batch_space, iterate

from vecexec import _os
from vecexec._util import gym_compat
from vecexec._util.pickling import LazyPickle
from vecexec._workers.handles import Handle
from vecexec._workers.supervisor import Supervisor
from vecexec._workers.worker import NO_LIMITS
from vecexec.executor import Executor

# A contender runs for about the given number of seconds, and returns its steps per second.
Contender = Callable[[float], float]
BARE, LIMIT, LOCKSTEP = "bare loop", "limit", "limit in lockstep"
_PACKAGES = ("numpy", "gymnasium", "mujoco", "stable-baselines3", "envpool", "ale-py", "ray")


class Ratio(NamedTuple):
    """The median and the two quartiles of a ratio of speeds, over all rounds."""

    median: float
    low: float
    high: float

    @classmethod
    def of(cls, rates: Iterable[float], units: Iterable[float]) -> Ratio:
        ratios = np.divide(list(rates), list(units))
        return cls(*np.percentile(ratios, [50, 25, 75]).tolist())

    def __str__(self) -> str:
        return f"{self.median:.2f} ±{(self.high - self.low) / 2:.2f}"


def interleave(
    contenders: Mapping[str, Contender], rounds: int, seconds: float, warm_up: bool = True
) -> dict[str, Any]:
    """Run the contenders in turns, and return each one's steps per second in each round."""
    rates: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds + warm_up):
        for name, run in contenders.items():
            time.sleep(0.005)  # lets the previous contender's workers stop polling
            rates[name].append(run(seconds))
    return {name: found[warm_up:] for name, found in rates.items()}


def stepper(step: Callable[[Any], Any], batches: list[Any], size: int) -> Contender:
    """Return a contender that steps `size` envs, cycling through these batches of actions."""
    actions = itertools.cycle(batches)

    def run(seconds: float) -> float:
        start, steps = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - start) < seconds:
            step(next(actions))
            steps += size
        return steps / elapsed

    return run


def random_actions(space: Any, size: int) -> list[Any]:
    batched = batch_space(space, size)
    batched.seed(0)
    return [batched.sample() for _ in range(101)]


def prepared(factory: Callable[[], Any]) -> Any:
    """Make an env and give it a task if it has any, since many envs need one before a reset."""
    env = factory()
    if all(gym_compat.has_attribute(env, name) for name in ("sample_tasks", "set_task")):
        gym_compat.attribute(env, "set_task")(gym_compat.attribute(env, "sample_tasks")(1)[0])
    return env


class BareLoop:
    """A plain `for` loop that steps each env, resets it when it ends, and stores nothing."""

    def __init__(self, factory: LazyPickle[Any], size: int) -> None:
        self._envs = [factory.open()() for _ in range(size)]
        self._adapted = [gym_compat.adapt(env) for env in self._envs]
        for seed, env in enumerate(self._adapted):
            env.reset(seed=seed)
        self.space: Any = gym_compat.space(self._envs[0].action_space)
        assert self.space is not None
        self._batched = batch_space(self.space, size)
        self.run = stepper(self._step, random_actions(self.space, size), size)

    def _step(self, actions: Any) -> None:
        rows = actions if type(actions) is np.ndarray else iterate(self._batched, actions)
        for env, action in zip(self._adapted, rows):
            _, _, terminated, truncated, _ = env.step(action)
            if terminated or truncated:
                env.reset()

    def close(self) -> None:
        for env in self._envs:
            getattr(env, "close", lambda: None)()


class Limit:
    """One independent bare loop on each core. Their sum shows how fast processes could be."""

    def __init__(self, factory: Callable[[], Any], size: int) -> None:
        self._factory = LazyPickle(factory, "env")
        self._supervisor = Supervisor(size, "auto", NO_LIMITS, self._set_up)
        self._supervisor.start()

    def _set_up(self, handles: list[Handle]) -> None:
        for handle in self._supervisor.remote:
            handle.connect()
        self._supervisor.gather(
            [m.create(BareLoop, (self._factory, len(m.share))) for m in handles]
        )

    def _rates(self, seconds: float) -> list[float]:
        return self._supervisor.call_each(
            "run", dict.fromkeys(self._supervisor.handles, (seconds,))
        )

    def close(self) -> None:
        self._supervisor.close()

    def run(self, seconds: float) -> float:
        return sum(self._rates(seconds))

    def lockstep(self, seconds: float) -> float:
        """Return the speed that the loops would have if each step waited for the slowest of them.

        A vector env has to wait like that, and the cores of a shared machine differ in speed.
        """
        rates = self._rates(seconds)
        return min(rates) * len(rates)


def _peers(factory: Any, size: int, envpool_id: str | None) -> dict[str, Callable[[], Any]]:
    """Return a maker for each other library's vector env that is installed, at its fastest."""
    many, vector = [factory] * size, gymnasium.vector
    peers: dict[str, Callable[[], Any]] = {
        "Gymnasium sync": lambda: vector.SyncVectorEnv(many, copy=False),
        "Gymnasium async": lambda: vector.AsyncVectorEnv(many, copy=False, context="fork"),
    }
    if importlib.util.find_spec("stable_baselines3"):
        from stable_baselines3.common import vec_env

        peers["SB3 dummy"] = lambda: vec_env.DummyVecEnv(many)
        peers["SB3 subprocess"] = lambda: vec_env.SubprocVecEnv(many, "fork")
    if envpool_id and importlib.util.find_spec("envpool"):
        import envpool

        if envpool_id in envpool.list_all_envs():
            peers["EnvPool"] = lambda: envpool.make_gymnasium(
                envpool_id, num_envs=size, num_threads=min(size, _os.cores())
            )
    return peers


def contenders(
    stack: contextlib.ExitStack,
    factory: Callable[[], Any],
    size: int,
    *,
    workers: Iterable[Any] = (0, "auto"),
    peers: bool = True,
    envpool_id: str | None = None,
    twin_id: str | None = None,
) -> dict[str, Contender]:
    """Build every contender that can step this env.

    Args:
        stack: Closes the contenders when it exits.
        factory: Makes one env.
        size: The number of envs that each contender steps.
        workers: The values of `workers` for which to build an `Executor`.
        peers: Whether to include other libraries' vector envs.
        envpool_id: The env's id in EnvPool, if it may have one.
        twin_id: An id to give the executors in place of `factory`, so that they can use the env's
            batched twin.

    Returns:
        The contenders, by name.
    """
    bare = stack.enter_context(contextlib.closing(BareLoop(LazyPickle(factory, "env"), size)))
    limit = stack.enter_context(contextlib.closing(Limit(factory, size)))
    found: dict[str, Contender] = {BARE: bare.run, LIMIT: limit.run, LOCKSTEP: limit.lockstep}
    makers: dict[str, Callable[[], Any]] = {
        f"vecexec workers={each}": functools.partial(
            Executor, twin_id or factory, size, workers=each
        )
        for each in workers
    }
    if peers and isinstance(bare._envs[0], gymnasium.Env):
        makers |= _peers(factory, size, envpool_id)
    actions = random_actions(bare.space, size)
    for name, make in makers.items():
        try:
            envs = stack.enter_context(contextlib.closing(make()))
            envs.reset()
            envs.step(actions[0])
        except Exception as error:
            if name.startswith("vecexec"):
                raise
            print(f"{name} cannot step this env: {type(error).__name__}: {error}")
        else:
            found[name] = stepper(envs.step, actions, size)
    return found


def markdown(columns: Mapping[str, Mapping[str, Any]]) -> str:
    """Return a Markdown table, given each column as a dict from the names of rows to cells."""
    names = dict.fromkeys(name for column in columns.values() for name in column)
    rows = [["", *columns], *([n, *(str(c.get(n, "")) for c in columns.values())] for n in names)]
    widths = [max(3, *map(len, cells)) for cells in zip(*rows)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)


def environment() -> str:
    """Describe the machine and the versions of the installed packages in one line."""
    versions = []
    for package in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions.append(f"{package} {importlib.metadata.version(package)}")
    system = f"{_os.cores()} cores ({platform.machine()}), Python {platform.python_version()}"
    return ", ".join([system, *versions])
