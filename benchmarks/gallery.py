"""Draw the pictures of docs/benchmark.md. Without a screen: MUJOCO_GL=osmesa python gallery.py"""

from __future__ import annotations

from pathlib import Path

import gymnasium
from matplotlib.figure import Figure

import vecexec
from vecexec.envs.catalog import BENCHMARK


def draw(env_ids: list[str], columns: int, name: str) -> None:
    rows = len(env_ids) // columns
    figure = Figure(figsize=(9, 9.9 * rows / columns), layout="constrained")
    for axes, env_id in zip(figure.subplots(rows, columns, squeeze=False).flat, env_ids):
        with gymnasium.make(env_id, render_mode="rgb_array") as env:
            env.unwrapped.set_task(vecexec.envs.split(env_id)[0][-1])
            env.reset(seed=0)
            env.action_space.seed(0)
            for _ in range(min(6, env.spec.max_episode_steps)):
                env.step(env.action_space.sample())
            axes.imshow(env.render())
        axes.set_title(env_id.removeprefix("vecexec/"), fontsize=10)
        axes.set(xticks=[], yticks=[])
    figure.savefig(Path(__file__).parent.parent / "docs" / name, dpi=90)


if __name__ == "__main__":
    draw(list(BENCHMARK)[:8], 4, "robots.jpg")
    draw(list(BENCHMARK)[8:], 6, "small.png")
