"""Timing ways to step envs, in short interleaved rounds, as ratios to the bare loop."""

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

Contender = Callable[[float], float]  # runs for about so many seconds, returns steps per second
BARE, LIMIT, LOCKSTEP = "bare loop", "limit", "limit in lockstep"
_PACKAGES = ("numpy", "gymnasium", "mujoco", "stable-baselines3", "envpool", "ale-py", "ray")


class Ratio(NamedTuple):
    median: float
    low: float  # the quartiles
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
    """Each contender's rate in each round."""
    rates: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds + warm_up):
        for name, run in contenders.items():
            time.sleep(0.005)  # the last one's workers stop polling
            rates[name].append(run(seconds))
    return {name: found[warm_up:] for name, found in rates.items()}


def stepper(step: Callable[[Any], Any], batches: list[Any], size: int) -> Contender:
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
    """Many meta envs cannot be reset before they have a task."""
    env = factory()
    if all(gym_compat.has_attribute(env, name) for name in ("sample_tasks", "set_task")):
        gym_compat.attribute(env, "set_task")(gym_compat.attribute(env, "sample_tasks")(1)[0])
    return env


class BareLoop:
    """A `for` over envs that steps, resets, and stores nothing."""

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
    """One independent bare loop per core."""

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
        """A batch waits for its slowest share, and a shared machine's cores differ in speed."""
        rates = self._rates(seconds)
        return min(rates) * len(rates)


def _peers(factory: Any, size: int, envpool_id: str | None) -> dict[str, Callable[[], Any]]:
    """Those that are installed, each with its fastest settings."""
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
    """Everything that can step `size` such envs. `stack` closes them.

    With `twin_id`, our executors get that id in place of the factory.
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
    names = dict.fromkeys(name for column in columns.values() for name in column)
    rows = [["", *columns], *([n, *(str(c.get(n, "")) for c in columns.values())] for n in names)]
    widths = [max(3, *map(len, cells)) for cells in zip(*rows)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)


def environment() -> str:
    versions = []
    for package in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions.append(f"{package} {importlib.metadata.version(package)}")
    system = f"{_os.cores()} cores ({platform.machine()}), Python {platform.python_version()}"
    return ", ".join([system, *versions])
