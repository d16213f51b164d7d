"""The envs, policies and the baseline sampler that the benchmarks time."""

from __future__ import annotations

import functools
import importlib.util
import time
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

import vecexec
from vecexec.cli.demo import factory_of
from vecexec.cli.timing import Contender
from vecexec.envs import PointNavigation

POINT = gymnasium.spec("vecexec/PointNavigation-v0")  # given the id, a sampler would use the twin
TASKS, EPISODES, STEPS = 40, 20, 100  # ProMP's published setting


class Rich(gymnasium.Wrapper[Any, Any, Any, Any]):
    """The point env with a Dict observation, and infos with a string, an array and a dict."""

    def __init__(self) -> None:
        super().__init__(gymnasium.wrappers.TimeLimit(PointNavigation(), STEPS))
        view = spaces.Box(0, 255, (8, 8), np.uint8)
        self.observation_space = spaces.Dict(
            at=self.env.observation_space, view=view, side=spaces.Discrete(2)
        )

    def _observe(self, at: Any) -> dict[str, Any]:
        return {"at": at, "view": np.zeros((8, 8), np.uint8), "side": int(at[0] > 0)}

    def reset(self, **kwargs: Any) -> Any:
        return self._observe(self.env.reset(**kwargs)[0]), {}

    def step(self, action: Any) -> Any:
        at, reward, terminated, truncated, _ = self.env.step(action)
        info = {
            "distance": -reward,
            "success": bool(reward > -0.1),
            "phase": "seek",
            "velocity": action.copy(),
        }
        return (
            self._observe(at),
            reward,
            terminated,
            truncated,
            {**info, "cost": {"x": at[0], "y": at[1]}},
        )


def stepping() -> dict[str, tuple[Callable[[], Any], int, str | None]]:
    """By name: a factory, the number of envs, and EnvPool's id for it."""
    work = {
        "CartPole-v1 ×64": (factory_of("CartPole-v1"), 64, "CartPole-v1"),
        "point ×64": (factory_of(POINT.id), 64, None),
        "HalfCheetah-v5 ×16": (factory_of("HalfCheetah-v5"), 16, "HalfCheetah-v5"),
    }
    if importlib.util.find_spec("ale_py"):  # EnvPool's Pong has other observations
        work["ALE Pong ×8"] = (quiet_pong, 8, None)
    return {**work, "Dict, rich infos ×64": (Rich, 64, None)}


def quiet_pong() -> Any:
    import ale_py

    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    return gymnasium.make("ALE/Pong-v5")


def weights(inputs: int = 2, outputs: int = 2, tasks: int = TASKS) -> list[list[Any]]:
    rng = np.random.default_rng(0)
    shapes = [(inputs, 64), (64, 64), (64, outputs)]
    return [
        [rng.normal(0, 0.1, shape).astype(np.float32) for shape in shapes] for _ in range(tasks)
    ]


def forward(layers: list[Any], obs: Any) -> Any:
    return np.tanh(np.tanh(obs @ layers[0]) @ layers[1]) @ layers[2]


def policy(obs: Any, ctx: vecexec.Context) -> vecexec.Act:
    """A Gaussian 64×64 MLP with weights per task."""
    obs, params = obs.astype(np.float32), ctx.params
    means = np.concatenate([forward(params[task], obs[rows]) for task, rows in ctx.groups])
    return vecexec.Act(means + 0.1 * ctx.normal(means.shape[1]), {"mean": means})


def appending_sampler(envs: list[Any], goals: list[Any], params: Any) -> list[dict[str, Any]]:
    """The baseline: it appends each env's step to lists, and stacks them at the episode's end."""
    for i, env in enumerate(envs):
        env.unwrapped.set_task(goals[i // EPISODES])
    rng, paths = np.random.default_rng(0), []
    observations = [env.reset()[0] for env in envs]
    names = ("observations", "actions", "rewards", "env_infos", "agent_infos")
    running: list[dict[str, list[Any]]] = [{name: [] for name in names} for _ in envs]
    while len(paths) < len(envs):
        per_task = np.split(np.asarray(observations, np.float32), TASKS)
        means = np.concatenate([forward(layers, obs) for layers, obs in zip(params, per_task)])
        actions = means + 0.1 * rng.normal(size=means.shape)
        for i, (env, path, action, mean) in enumerate(zip(envs, running, actions, means)):
            following, reward, terminated, truncated, info = env.step(action)
            path["observations"].append(observations[i])
            path["actions"].append(action)
            path["rewards"].append(reward)
            path["env_infos"].append(info)
            path["agent_infos"].append({"mean": mean})
            if terminated or truncated or len(path["rewards"]) == STEPS:
                paths.append({name: _stack(values) for name, values in path.items()})
                running[i], following = {name: [] for name in names}, env.reset()[0]
            observations[i] = following
    return paths


def _stack(values: list[Any]) -> Any:
    if isinstance(values[0], dict):
        return {key: _stack([value[key] for value in values]) for key in values[0]}
    return np.asarray(values)


def timed(work: Callable[[], Any], units: float = 1) -> Contender:
    """Repeats `work`, at least once, and gives `units` of it per second."""

    def run(seconds: float) -> float:
        start, count = time.perf_counter(), 0
        while not count or time.perf_counter() - start < seconds:
            work()
            count += 1
        return count * units / (time.perf_counter() - start)

    return run


def promp_samplers(stack: Any) -> dict[str, Callable[[], Any]]:
    """Ways to collect one meta-batch at ProMP's setting, with new tasks each time."""
    params, size, family = weights(), TASKS * EPISODES, PointNavigation()
    envs = [gymnasium.make(POINT) for _ in range(size)]
    found = {"baseline": lambda: appending_sampler(envs, family.sample_tasks(TASKS), params)}

    def sample(sampler: vecexec.Sampler) -> vecexec.Paths:
        return sampler.sample(EPISODES, tasks=family.sample_tasks(TASKS), params=params)

    for kind, env in (
        ("", POINT),
        ("batched env, ", vecexec.Batched(vecexec.envs.BatchedPointNavigation)),
    ):
        for workers, place in ((0, "caller"), ("auto", "caller"), ("auto", "workers")):
            sampler = vecexec.Sampler(
                env, policy, max_path_length=STEPS, num_envs=size, workers=workers, policy_in=place
            )
            name = f"{kind}workers={workers}, policy in {place}"
            found[name] = functools.partial(sample, stack.enter_context(sampler))
    return found
