"""Refusing the vector wrappers that miscount under same-step auto-reset in an older Gymnasium.

Before Gymnasium 1.4, `RecordEpisodeStatistics` takes the step after each episode for a reset, and
leaves it out. Under same-step auto-reset, which is `Executor`'s default, that step is a real one.
So every episode but the first is reported one step too short. `NormalizeReward` of Gymnasium 1.3
leaves the same step out of its statistics.

Gymnasium does not tell a vector env when it is wrapped. But the constructors of both wrappers read
`num_envs`, which all wrappers in between pass down, so the executor looks at who is reading it.
"""

from __future__ import annotations

import sys
from types import FrameType

import gymnasium
from gymnasium.vector import VectorWrapper
from gymnasium.wrappers import vector

_RELEASE = ".".join(gymnasium.__version__.split(".")[:2])
_MISCOUNTING = {
    "1.1": ["RecordEpisodeStatistics"],
    "1.2": ["RecordEpisodeStatistics"],
    "1.3": ["RecordEpisodeStatistics", "NormalizeReward"],
}
_CONSTRUCTORS = {
    getattr(vector, name).__init__.__code__: name for name in _MISCOUNTING.get(_RELEASE, [])
}


def refuse_miscounting_reader() -> None:
    """Call this from the property `num_envs`. It raises if one of those wrappers is being built."""
    if not _CONSTRUCTORS:
        return
    passes_down = vars(VectorWrapper)["num_envs"].fget.__code__
    reader: FrameType | None = sys._getframe(2)
    while reader is not None and reader.f_code is passes_down:
        reader = reader.f_back
    if reader is not None and reader.f_code in _CONSTRUCTORS:
        raise ValueError(
            f"The vector wrapper {_CONSTRUCTORS[reader.f_code]} of Gymnasium "
            f"{gymnasium.__version__} needs an Executor with autoreset_mode=NEXT_STEP or DISABLED, "
            "got SAME_STEP, under which it misses the first step of each episode but the first. "
            'Pass autoreset_mode="NextStep", put the wrapper of the same name from '
            "gymnasium.wrappers around each env, or upgrade to Gymnasium 1.4."
        )
