"""Benchmarks of Gymnasium's own ids. Each returns a table, as columns of named cells."""

from __future__ import annotations

import contextlib
import importlib.util
import itertools
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from stepping import ROUND, Table

import vecexec
from vecexec import _os
from vecexec.cli import timing
from vecexec.cli.timing import Ratio

ROBOTS = ["HalfCheetah", "Hopper", "Walker2d", "Ant", "Humanoid", "HumanoidStandup", "Swimmer"]
ROBOTS += ["Pusher", "Reacher", "InvertedPendulum", "InvertedDoublePendulum"]
CLASSIC = ["CartPole-v1", "Pendulum-v1", "Acrobot-v1", "MountainCar-v0", "MountainCarContinuous-v0"]
IDS = [f"{name}-v5" for name in ROBOTS] + CLASSIC
SIZE = 64
OURS, ENVPOOL, GYMNASIUM = "vecexec", "EnvPool", "Gymnasium"


def _envpool(env_id: str, size: int) -> Any:
    import envpool

    return envpool.make_gymnasium(env_id, num_envs=size, num_threads=_os.cores())


def _rates(vectors: dict[str, Any], size: int, rounds: int) -> dict[str, Any]:
    """Of vector envs under the same random actions. They are closed afterwards."""
    actions = timing.random_actions(vectors[OURS].single_action_space, size)
    with contextlib.ExitStack() as stack:
        for envs in vectors.values():
            stack.callback(envs.close)
            envs.reset()
            for batch in actions[:30]:  # until the bodies have reached the ground
                envs.step(batch)
        found = {name: timing.stepper(envs.step, actions, size) for name, envs in vectors.items()}
        return timing.interleave(found, rounds // 2, ROUND)


def stock(rounds: int) -> Table:
    """`Executor(id, 64)` with default settings, as ratios to Gymnasium's SyncVectorEnv."""
    if not importlib.util.find_spec("envpool"):
        return {}
    table: Table = {OURS: {}, ENVPOOL: {}, "vecexec / EnvPool": {}, "vecexec, steps per second": {}}
    for env_id in IDS:
        vectors = {
            OURS: vecexec.Executor(env_id, SIZE),
            ENVPOOL: _envpool(env_id, SIZE),
            GYMNASIUM: gymnasium.make_vec(env_id, SIZE, "sync", {"copy": False}),
        }
        rates = _rates(vectors, SIZE, rounds)
        for name in (OURS, ENVPOOL):
            table[name][env_id] = Ratio.of(rates[name], rates[GYMNASIUM])
        table["vecexec / EnvPool"][env_id] = Ratio.of(rates[OURS], rates[ENVPOOL])
        table["vecexec, steps per second"][env_id] = f"{round(np.median(rates[OURS]), -2):,.0f}"
    return table


def stock_sizes(rounds: int) -> Table:
    """The same for fewer and more envs, as ratios to EnvPool."""
    if not importlib.util.find_spec("envpool"):
        return {}
    table: Table = {}
    for env_id, size in itertools.product([*IDS[:5], *CLASSIC[:2]], (8, 256)):
        vectors = {OURS: vecexec.Executor(env_id, size), ENVPOOL: _envpool(env_id, size)}
        rates = _rates(vectors, size, rounds)
        table.setdefault(env_id, {})[f"{size} envs"] = Ratio.of(rates[OURS], rates[ENVPOOL])
    return table


def randomized(rounds: int) -> Table:
    """64 envs with other physics in each. EnvPool has the same physics in all."""
    if not importlib.util.find_spec("envpool"):
        return {}
    table: Table = {}
    factors = np.random.default_rng(0).uniform(0.7, 1.3, (SIZE, 2)).tolist()
    for env_id in [*IDS[:5], *CLASSIC[:2]]:
        hook: Any = vecexec.tasks.scale_mujoco
        tasks = [{"body_mass": mass, "geom_friction": friction} for mass, friction in factors]
        if env_id in CLASSIC:
            hook, names = vecexec.tasks.set_attributes, ("m", "l")
            names = ("masscart", "length") if env_id == "CartPole-v1" else names
            tasks = [dict(zip(names, each)) for each in factors]
        ours = vecexec.Executor(env_id, SIZE, set_task=hook)
        single = vecexec.Executor(gymnasium.spec(env_id), SIZE, set_task=hook)
        for envs in (ours, single):
            envs.set_tasks(tasks)
        vectors = {OURS: ours, "single envs": single, ENVPOOL: _envpool(env_id, SIZE)}
        rates = _rates(vectors, SIZE, rounds)
        others = ("single envs", ENVPOOL)
        table[env_id] = {f"to {name}": Ratio.of(rates[OURS], rates[name]) for name in others}
    return table


class _Idle:
    """A batched env that costs nothing. With `ends`, three episodes end in each step."""

    single_observation_space = gymnasium.spaces.Box(-1, 1, (17,), np.float64)
    single_action_space = gymnasium.spaces.Box(-1, 1, (6,))

    def __init__(self, infos: bool, ends: bool) -> None:
        never, terminated = np.zeros((2, SIZE), bool)
        terminated[[3, 17, 40]] = ends
        of_step = {name: np.zeros(SIZE) for name in "abcde" * infos}
        self._step = np.zeros((SIZE, 17)), np.zeros(SIZE), terminated, never, of_step
        self._resets = {
            count: (np.zeros((count, 17)), {name: np.zeros(count) for name in "ab" * infos})
            for count in (3, SIZE)
        }

    def reset(self, rows: Any, seeds: Any, options: Any) -> Any:
        return self._resets[len(rows)]

    def step(self, rows: Any, actions: Any) -> Any:
        return self._step


def own_cost(rounds: int) -> Table:
    """µs of an executor's step over 64 batched envs that cost nothing, in the best round."""
    kinds = {"plain": (0, 0), "five infos": (1, 0), "episodes end": (0, 1), "both": (1, 1)}
    actions = timing.random_actions(_Idle.single_action_space, SIZE)
    with contextlib.ExitStack() as stack:
        found = {}
        for name, kind in kinds.items():
            env = vecexec.Batched(lambda size, kind=kind: _Idle(*map(bool, kind)))
            envs = stack.enter_context(vecexec.Executor(env, SIZE))
            envs.reset()
            found[name] = timing.stepper(envs.step, actions, 1)
        rates = timing.interleave(found, rounds, ROUND / 4)
    return {name: {"µs": f"{1e6 / max(each):.0f}"} for name, each in rates.items()}


def draw(table: Table, file: Path) -> None:
    """The README's chart, from the table `stock`."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4.6), layout="constrained")
    panels = figure.subplots(1, 2, width_ratios=(3, 2))
    bars = {OURS: "#1565c0", ENVPOOL: "#ef9a3c", GYMNASIUM: "#b0b7bd"}
    for axes, ids in zip(panels, (IDS[: len(ROBOTS)], CLASSIC)):
        for offset, (name, color) in enumerate(bars.items(), -1):
            ratios = [table[name][each].median if name in table else 1 for each in ids]
            places = np.arange(len(ids)) + 0.28 * offset
            drawn = axes.barh(places, ratios, 0.27, color=color, label=name)
            if name in table:
                axes.bar_label(drawn, fmt="%.1f", padding=2, fontsize=7)
        axes.set_yticks(range(len(ids)), ids, fontsize=9)
        axes.invert_yaxis()
        axes.margins(x=0.1, y=0.02)
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=3)
    figure.supxlabel(
        f"Speed of {SIZE} envs on {_os.cores()} cores, as a multiple of Gymnasium's SyncVectorEnv",
        fontsize=10,
    )
    figure.savefig(file, dpi=100)
