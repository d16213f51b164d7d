"""Telling the wrappers that count episodes about the episodes that vecexec ends.

`RecordEpisodeStatistics` and Stable-Baselines3's `Monitor` lie inside the env. They do not see that
`max_path_length`, a success or another rule of a sampler has ended an episode, so they would log
only the other episodes. A `TimeLimit` under them would count the wrong steps where a wrapper above
them skips frames. So each takes its last step once more, from a stand-in that reports it as
truncated.
"""

from __future__ import annotations

import sys
import types
from collections.abc import Callable
from typing import Any

from gymnasium.wrappers import RecordEpisodeStatistics

from vecexec._util import gym_compat


def _recorders(env: Any) -> list[Any]:
    monitor = getattr(sys.modules.get("stable_baselines3.common.monitor"), "Monitor", ())
    kinds: Any = RecordEpisodeStatistics, monitor
    return [layer for layer in gym_compat.layers(env) if isinstance(layer, kinds)]


def adapt(env: Any, adapted: Any, is_last_step: Callable[[], bool]) -> Any:
    """Return what to call in place of `adapted`, so that ends at the path length limit count."""
    recorders = _recorders(env)
    return _Recorded(adapted, recorders, is_last_step) if recorders else adapted


def record_end(env: Any) -> None:
    """Count an episode that has been ended after its last step had returned."""
    for recorder in reversed(_recorders(env)):
        _end_episode(recorder, {})


class _Recorded:
    def __init__(self, env: Any, recorders: list[Any], is_last_step: Callable[[], bool]) -> None:
        self._env = env
        self._recorders = recorders
        self._is_last_step = is_last_step

    def reset(self, seed: int | None = None, options: Any = None) -> Any:
        return self._env.reset(seed=seed, options=options)

    def step(self, action: Any) -> Any:
        if not self._is_last_step():
            return self._env.step(action)
        counts = list(map(_episodes, self._recorders))
        *result, info = self._env.step(action)
        for recorder, count in zip(reversed(self._recorders), reversed(counts)):
            if _episodes(recorder) == count:  # or the env has ended this one itself
                info = _end_episode(recorder, dict(info))
        return *result, info


def _episodes(recorder: Any) -> int:
    is_monitor = not isinstance(recorder, RecordEpisodeStatistics)
    return len(recorder.episode_lengths) if is_monitor else recorder.episode_count


def _end_episode(recorder: Any, info: dict[str, Any]) -> dict[str, Any]:
    """A wrapper above it, as for Atari's lives, may skip the reset, so it starts anew itself."""
    if isinstance(recorder, RecordEpisodeStatistics):
        if recorder.episode_lengths:
            recorder.episode_lengths -= 1
            _step_again(recorder, 0, info)
            recorder.episode_returns, recorder.episode_lengths = 0.0, 0
    elif recorder.rewards:
        recorder.total_steps -= 1
        _step_again(recorder, recorder.rewards.pop(), info)
        if recorder.allow_early_resets:
            recorder.needs_reset, recorder.rewards = False, []
    return info


def _step_again(recorder: Any, reward: float, info: dict[str, Any]) -> None:
    result = None, reward, False, True, info
    inner, recorder.env = recorder.env, types.SimpleNamespace(step=lambda action: result)
    try:
        recorder.step(None)
    finally:
        recorder.env = inner
