"""Benchmarks of five kinds of training loop, each beside one that is written without vecexec."""

from __future__ import annotations

import importlib.util
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from stepping import Table
from workloads import timed

import vecexec
from vecexec.cli import timing
from vecexec.cli.timing import Ratio

Pair = tuple[Callable[[], Any], Callable[[], Any]]  # the unit, and ours


def _vector_env(make: Callable[[], Any], size: int) -> tuple[Any, Any]:
    envs = gymnasium.vector.SyncVectorEnv([make] * size, autoreset_mode="SameStep")
    return envs, envs.reset(seed=0)[0]


class Transformer:
    """A policy whose state is the keys and values of each layer, and the length of each trial."""

    ENVS, LAYERS, WINDOW, WIDTH, EPISODES = 32, 4, 400, 128, 4

    def __init__(self) -> None:
        from torch import nn

        self._inputs, self._outputs = nn.Linear(4, self.WIDTH), nn.Linear(self.WIDTH, 2, bias=False)
        self._outputs.weight.data /= 50  # so that it acts nearly at random
        self._projections = [nn.Linear(self.WIDTH, 3 * self.WIDTH) for _ in range(self.LAYERS)]
        self._mixers = [nn.Linear(self.WIDTH, self.WIDTH) for _ in range(self.LAYERS)]

    def initial_state(self, n: int) -> Any:
        import torch

        return torch.zeros(n, self.LAYERS, 2, self.WINDOW, self.WIDTH), torch.zeros(n, dtype=int)

    def act(self, obs: Any, state: Any, noise: Any) -> Any:
        """It edits `state` in place."""
        import torch
        from torch.nn import functional

        cache, lengths = state
        rows, used = torch.arange(len(obs)), min(int(lengths.max()) + 1, self.WINDOW)
        is_filled = (torch.arange(used) <= lengths[:, None])[:, None]
        with torch.no_grad():
            x = self._inputs(torch.from_numpy(obs))
            for layer, project, mix in zip(cache.unbind(1), self._projections, self._mixers):
                projected = project(x).unflatten(1, (3, -1))
                layer[rows, :, lengths % self.WINDOW] = projected[:, 1:]
                keys, values = layer[:, :, :used].unbind(1)
                scores = projected[:, :1] @ keys.transpose(1, 2) / self.WIDTH**0.5
                x = x + (torch.where(is_filled, scores, -torch.inf).softmax(2) @ values)[:, 0]
                x = functional.layer_norm(x + mix(x).relu(), x.shape[1:])
            lengths += 1
            return (self._outputs(x).numpy() + noise).argmax(1)

    def __call__(self, obs: Any, ctx: vecexec.Context) -> vecexec.Act:
        return vecexec.Act(self.act(obs, ctx.state, ctx.normal(2)), state=ctx.state)

    def collector(self) -> vecexec.Collector:
        settings = {"num_envs": self.ENVS, "trial_length": self.EPISODES, "seed": 0}
        return vecexec.Collector("CartPole-v1", self, **settings)


def _transformer() -> Pair:
    model, rng = Transformer(), np.random.default_rng(0)
    envs, obs = _vector_env(lambda: gymnasium.make("CartPole-v1"), model.ENVS)
    state, episodes = model.initial_state(model.ENVS), np.zeros(model.ENVS, int)

    def plain() -> None:
        for _ in range(40):
            actions = model.act(obs, state, rng.standard_normal((model.ENVS, 2)))
            obs[:], _, terminated, truncated, _ = envs.step(actions)
            np.add(episodes, terminated | truncated, episodes)
            over = episodes == model.EPISODES
            state[1][over] = episodes[over] = 0

    collector = model.collector()
    return plain, lambda: collector.collect(40)


def _one_step() -> Pair:
    env_id, matrix = "vecexec/HalfCheetahVel-v1", np.random.default_rng(0).normal(size=(20, 6))
    envs, obs = _vector_env(lambda: gymnasium.make(env_id), 4)

    def policy(obs: Any, ctx: Any) -> Any:
        return np.tanh(obs @ matrix)

    def plain() -> None:
        obs[:] = envs.step(policy(obs, None))[0]

    collector = vecexec.Collector(env_id, policy, num_envs=4, tasks=vecexec.envs.split(env_id)[0])
    return plain, lambda: collector.collect(1)


class Screen(gymnasium.Env[Any, Any]):
    """Four frames that grow brighter."""

    observation_space = gymnasium.spaces.Box(0, 255, (4, 84, 84), np.uint8)
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, **kwargs: Any) -> Any:
        self._level = -1
        return self.step(0)[0], {}

    def step(self, action: Any) -> Any:
        self._level += 1
        return np.full((4, 84, 84), self._level, np.uint8), 0.0, self._level == 100, False, {}


def _frames() -> Pair:
    import torch

    envs, obs = _vector_env(Screen, 16)
    storage = np.empty((256, *obs.shape), np.uint8)

    def policy(obs: Any, ctx: Any) -> Any:
        return obs[:, 0, 0, 0] & 1

    def plain() -> Any:
        nonlocal obs
        for row in storage:
            row[:] = obs
            obs = envs.step(policy(obs, None))[0]
        return torch.from_numpy(storage)

    collector = vecexec.Collector(Screen, policy, num_envs=16)
    return plain, lambda: collector.collect(256).to_torch()["observations"]


def _many_tasks() -> Pair:
    env_id = "vecexec/KeyToDoor-v0"
    few = vecexec.envs.split(env_id)[0]
    many = [dict(task) for task in few * 1000]
    short, long = (
        vecexec.Collector(env_id, vecexec.random_policy, num_envs=8, tasks=tasks)
        for tasks in (few, many)
    )
    return lambda: short.collect(128), lambda: long.collect(128)


class Gambler:
    """A GRU that sees its last pull and what that paid."""

    ARMS = 10

    def __init__(self) -> None:
        import torch

        self._cell, self._head = torch.nn.GRUCell(self.ARMS + 1, 32), torch.nn.Linear(32, self.ARMS)

    def initial_state(self, n: int) -> Any:
        return self._head.weight.new_zeros(n, 32)

    def act(self, arms: Any, rewards: Any, state: Any, noise: Any) -> vecexec.Act:
        import torch

        inputs = np.zeros((len(arms), self.ARMS + 1), np.float32)
        inputs[np.arange(len(arms)), arms], inputs[:, -1] = 1, rewards
        with torch.no_grad():
            state = self._cell(torch.from_numpy(inputs), state)
            return vecexec.Act((self._head(state).numpy() + noise).argmax(1), state=state)

    def __call__(self, obs: Any, ctx: vecexec.Context) -> vecexec.Act:
        return self.act(ctx.prev_action, ctx.prev_reward, ctx.state, ctx.uniform(self.ARMS))


def _bandits() -> Pair:
    size, model, rng = 2000, Gambler(), np.random.default_rng(0)

    def plain() -> None:
        chances, state = rng.random((size, model.ARMS)), model.initial_state(size)
        history = [(np.zeros(size, int), np.zeros(size))]
        for _ in range(100):
            act = model.act(*history[-1], state, rng.random(chances.shape))
            is_paid = rng.random(size) < chances[np.arange(size), act.actions]
            history.append((act.actions, is_paid))
            state = act.state

    env = vecexec.envs.batched("vecexec/Bandit-v0", arms=model.ARMS)
    sampler = vecexec.Sampler(env, model, max_path_length=None, num_envs=size)
    return plain, lambda: sampler.sample(
        trials=1, trial_length=100, tasks=sampler.sample_tasks(size)
    )


LOOPS = {
    "A transformer with a key-value cache, 32 CartPoles": _transformer,
    "`collect(1)` of 4 cheetahs, between updates": _one_step,
    "256 steps of 16 stacks of frames, to tensors": _frames,
    "A list of 100,000 tasks, beside one of 100": _many_tasks,
    "RL² on 2,000 new bandits, 100 pulls each": _bandits,
}


def loops(rounds: int) -> Table:
    """The speed of each loop, as a share of that of the plain one."""
    if not importlib.util.find_spec("torch"):
        return {}
    importlib.import_module("torch").set_num_threads(1)
    column = {}
    for name, make in LOOPS.items():
        unit, ours = make()
        rates = timing.interleave({"unit": timed(unit), "ours": timed(ours)}, rounds // 2, 0.08)
        column[name] = Ratio.of(rates["ours"], rates["unit"])
    return {"share": column}


_PEAK = """
import loops

def peak():
    return 1024 * int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])

model = loops.Transformer()
model.act(loops.np.zeros((1, 4), "f"), model.initial_state(1), 0)  # which loads torch's kernels
collector, before = model.collector(), peak()
for _ in range(10):
    size = collector.collect(40).initial_state[0].nbytes
print((peak() - before) / size)
"""


def cache(rounds: int) -> Table:
    """By how much collecting raises the process's peak memory, as a ratio to the policy's cache.

    The transformer has 4 layers of 128 and a window of 400 steps. Its memory is the cache itself,
    and the one copy that becomes the rollout's `initial_state`.
    """
    if not importlib.util.find_spec("torch"):
        return {}
    ratio = subprocess.check_output([sys.executable, "-c", _PEAK], cwd=Path(__file__).parent)
    return {"peak memory, to its cache": {"the transformer's loop": f"{float(ratio):.2f}"}}
