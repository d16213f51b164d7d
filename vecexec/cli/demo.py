"""`vecexec demo`: sample one meta-batch, in which each task has its own policy weights."""

from __future__ import annotations

import functools
import importlib.util
import os
import time
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from vecexec import tasks as hooks
from vecexec._sampling.context import Context
from vecexec._util import gym_compat
from vecexec._workers.transport import Workers
from vecexec.envs import catalog
from vecexec.sampler import Sampler

DEFAULT = "vecexec/HalfCheetahVel-v1"
TASKS, EPISODES, STEPS, HIDDEN = 8, 16, 200, 32


def mlp(obs: Any, ctx: Context) -> Any:
    """A small noisy network as the policy, which takes each task's weights from `ctx.params`.

    It multiplies with `einsum`, because `@` calls BLAS, whose rounding depends on the batch size.
    """
    x = obs.reshape(len(obs), -1) if isinstance(obs, np.ndarray) else np.ones((len(ctx.t), 1))
    for weights in ctx.params:
        x = np.tanh(np.einsum("ri,rio->ro", x[:, : weights.shape[1]], weights[ctx.task]))
    x += 0.3 * ctx.normal(x.shape[1])
    space = ctx.action_space
    if isinstance(space, spaces.Discrete):
        return x.argmax(1) + space.start
    return np.clip(x.reshape(-1, *space.shape), space.low, space.high).astype(space.dtype)


def factory_of(env: Any) -> Any:
    """Return a function that makes the env, given its id or such a function."""
    is_id = isinstance(env, str)
    return functools.partial(gymnasium.make, gym_compat.find_spec(env)) if is_id else env


def _family(env: Any) -> tuple[list[Any] | None, list[str], Any]:
    """Return tasks that suit the env, a name for each, and the `set_task` hook to apply them."""
    scales = np.linspace(0.6, 1.4, TASKS).tolist()
    bare = getattr(env, "unwrapped", env)
    if gym_compat.has_attribute(env, "sample_tasks"):
        drawn = list(gym_compat.attribute(env, "sample_tasks")(TASKS))
        return drawn, [_in_brief(task)[:70] for task in drawn], None
    if hasattr(getattr(bare, "model", None), "body_mass"):
        tasks = [{"body_mass": scale, "body_inertia": scale} for scale in scales]
        return tasks, [f"mass and inertia x {scale:.2f}" for scale in scales], hooks.scale_mujoco
    if name := next((name for name in ("length", "l") if hasattr(bare, name)), None):
        lengths = [getattr(bare, name) * scale for scale in scales]
        names = [f"pole length {length:.2f}" for length in lengths]
        return [{name: length} for length in lengths], names, hooks.set_attributes
    return [{}] * TASKS, ["the env as it is built"] * TASKS, hooks.set_attributes


def _in_brief(task: Any) -> str:
    if isinstance(task, dict):
        return ", ".join(f"{name} {_in_brief(value)}" for name, value in task.items())
    if isinstance(task, float | tuple | np.ndarray) and np.asarray(task).dtype.kind in "iuf":
        return np.array2string(np.ravel(task).squeeze(), precision=2, threshold=5, edgeitems=2)
    return str(task)


def run(env: Any, workers: Workers, out: str | None) -> None:
    """Sample the meta-batch, print each task's mean return, and save the paths if `out` is set."""
    if out is not None and not os.path.isdir(os.path.dirname(out) or "."):
        raise ValueError(f"--out must be in a folder that exists, got {out!r}.")
    if env is None:
        env = DEFAULT if importlib.util.find_spec("mujoco") else "CartPole-v1"
        if env == "CartPole-v1":
            print("MuJoCo is not installed (the `mujoco` extra), so this demo uses CartPole-v1.")
    factory = factory_of(env)
    example = factory()
    np.random.seed(0)
    tasks, names, hook = _family(example)
    observations, actions = map(gym_compat.space, (example.observation_space, example.action_space))
    steps = min(STEPS, gym_compat.time_limit(example) or STEPS)
    getattr(example, "close", lambda: None)()
    if not isinstance(actions, spaces.Box | spaces.Discrete):
        raise ValueError(f"the demo's policy needs Box or Discrete actions, got {actions}.")
    inputs = min(256, spaces.flatdim(observations)) if isinstance(observations, spaces.Box) else 1
    shapes = [(inputs, HIDDEN), (HIDDEN, spaces.flatdim(actions))]
    weights = [np.random.normal(0, shape[0] ** -0.5, (TASKS, *shape)) for shape in shapes]

    given = env if isinstance(env, str) and env in catalog.BENCHMARK else factory
    with Sampler(
        given, mlp, max_path_length=steps, workers=workers, seed=0, set_task=hook
    ) as sampler:
        print(
            f"{getattr(env, '__name__', env)}: {TASKS} tasks x {EPISODES} episodes, "
            f"workers={workers}, subprocesses: {len(sampler.worker_pids)}",
            flush=True,
        )
        start = time.perf_counter()
        paths = sampler.sample(EPISODES, tasks=tasks, params=weights, progress=True)
        seconds = time.perf_counter() - start
    print("task    return")
    for task, some in paths.by_task().items():
        print(f"{task:4}  {some.returns().mean():8.2f}  {names[task]}")
    total = len(paths.rewards)
    print(f"{total:,} steps in {seconds:.2f} s: {total / seconds:,.0f} steps per second")
    if out is not None:
        paths.save(out)
        print(f"Saved to {out}. Read it with vecexec.Paths.load.")
