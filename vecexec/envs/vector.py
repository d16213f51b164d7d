"""What `gymnasium.make_vec` calls. Each attribute's name is an id, and it makes that id's twin.

A function for each id would do as well, but a spec that holds one cannot be saved as JSON.
"""

from __future__ import annotations

import functools
from typing import Any

import gymnasium

from vecexec._workers.worker import Limits
from vecexec.envs.catalog import batched
from vecexec.executor import Executor

_OF_THE_EXECUTOR = ("workers", "seed", "autoreset_mode", *Limits._fields)


def _make(env_id: str, num_envs: int, **kwargs: Any) -> Executor:
    settings = {name: kwargs.pop(name) for name in _OF_THE_EXECUTOR if name in kwargs}
    settings.setdefault("autoreset_mode", gymnasium.vector.AutoresetMode.NEXT_STEP)
    return Executor(batched(env_id, **kwargs), num_envs, **settings)


def __getattr__(env_id: str) -> Any:
    if env_id.startswith("__"):
        raise AttributeError(env_id)
    return functools.partial(_make, env_id)
