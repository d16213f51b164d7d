"""Telling the wrappers that count episodes about the episodes that vecexec ends.

`RecordEpisodeStatistics` and Stable-Baselines3's `Monitor`, the *recorders*, lie inside the env.
They do not see when `max_path_length`, a success or another rule of a sampler ends an episode, so
they would leave such episodes out. A `TimeLimit` under them is no cure, because it counts the wrong
steps if an outer wrapper skips frames. So we make each recorder repeat its last step on a dummy
env, which reports that step as truncated.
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
    """Wrap `adapted` so that the env's recorders count episodes that end at `max_path_length`."""
    recorders = _recorders(env)
    return _Recorded(adapted, recorders, is_last_step) if recorders else adapted


def record_end(env: Any) -> None:
    """Make the recorders count an episode that was ended after its last step had returned."""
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
            if _episodes(recorder) == count:  # otherwise the env has ended the episode itself
                info = _end_episode(recorder, dict(info))
        return *result, info


def _episodes(recorder: Any) -> int:
    is_monitor = not isinstance(recorder, RecordEpisodeStatistics)
    return len(recorder.episode_lengths) if is_monitor else recorder.episode_count


def _end_episode(recorder: Any, info: dict[str, Any]) -> dict[str, Any]:
    """Make the recorder log its episode, and return `info` with the statistics added.

    This also restarts its counters, since an outer wrapper, such as the one for Atari's lives, may
    skip the next reset.
    """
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
