"""Telling Stable-Baselines3's `Monitor` of the episodes that `max_path_length` ends.

A `Monitor` lies inside the env, so it does not see that truncation. It would neither log such an
episode nor add `info["episode"]`, which `evaluate_policy` waits for. A `TimeLimit` under it would
count the wrong steps where a wrapper above it skips frames. So at the limit, the monitor is made to
take its last step once more, from a stand-in that reports it as truncated.

Workers import this, so it must not import Stable-Baselines3, and with that torch.
"""

from __future__ import annotations

import sys
import types
from typing import Any

from vecexec._internal import gym_compat


def adapt(limit: int, env: Any, adapted: Any) -> Any:
    kind = getattr(sys.modules.get("stable_baselines3.common.monitor"), "Monitor", ())
    monitors = [layer for layer in gym_compat.layers(env) if isinstance(layer, kind)]
    return _Monitored(adapted, monitors, limit) if monitors else adapted


class _Monitored:
    """The first monitor keeps the count of steps, as an env may be adapted anew at any time."""

    def __init__(self, adapted: Any, monitors: list[Any], limit: int) -> None:
        self._adapted = adapted
        self._monitors = monitors
        self._limit = limit

    def reset(self, **kwargs: Any) -> Any:
        self._monitors[0].path_length = 0
        return self._adapted.reset(**kwargs)

    def step(self, action: Any) -> Any:
        *result, info = self._adapted.step(action)
        self._monitors[0].path_length += 1
        if self._monitors[0].path_length == self._limit:
            for monitor in reversed(self._monitors):
                if monitor.rewards and not monitor.needs_reset:
                    info = _end_episode(monitor, dict(info))
        return *result, info


def _end_episode(monitor: Any, info: dict[str, Any]) -> dict[str, Any]:
    again = None, monitor.rewards.pop(), False, True, info
    monitor.total_steps -= 1
    inner, monitor.env = monitor.env, types.SimpleNamespace(step=lambda _: again)
    try:
        monitor.step(None)
    finally:
        monitor.env = inner
    if monitor.allow_early_resets:  # a wrapper above it, as for Atari's lives, may skip a reset
        monitor.needs_reset, monitor.rewards = False, []
    return info
