"""Running the first phase of a step for all envs, then the second for all, and so on.

A simulator, NumPy and an env's own code evict each other from the processor's caches. So ten
Meta-World envs are about a tenth faster if all run their physics, and then all observe.

An env takes part if its own class has the method `vecexec_step_phases(action)`, which returns the
functions that `step(action)` would call first. We call each as `function(action)`, in order. The
ordinary loop then calls `step` with the very same action object, which tells the env to do only the
rest. An env returns no functions to take the step as a whole, and must do so if a user has replaced
its `step`. A wrapper has no such method, so a wrapped env takes whole steps. This protocol is
private to the envs that we ship.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from vecexec._random.streams import Streams
from vecexec._util.heartbeat import BEATS, HEARTBEAT
from vecexec.errors import USER_ERRORS, EnvError

# By row, the envs that take part, and their streams.
Phased = dict[int, tuple[Any, Streams]]


def has_phases(env: Any, streams: Streams) -> bool:
    """Return whether the env can step in phases.

    It cannot if it draws from `random` or torch, whose streams must be saved after each call.
    """
    return hasattr(type(env), "vecexec_step_phases") and not streams.keeps


def run_phases(
    phased: Phased,
    rows: Sequence[int],
    actions: Sequence[Any],
    blame: Callable[[int, str, BaseException], EnvError],
) -> None:
    """Begin the steps of those `rows` that are in `phased`. There is an action for each row."""
    chosen = [(row, action) for row, action in zip(rows, actions) if row in phased]
    heartbeat, ticks = HEARTBEAT.cells, HEARTBEAT.ticks
    phases_by_env, row = [], 0
    try:
        for row, action in chosen:
            env, _ = phased[row]
            phases_by_env.append(env.vecexec_step_phases(action))
        for phase in itertools.zip_longest(*phases_by_env):
            for (row, action), function in zip(chosen, phase):
                if function is not None:
                    heartbeat[BEATS] = next(ticks)
                    _, streams = phased[row]  # this fails once a signal handler has closed the env
                    for install in streams.installs:
                        install()
                    function(action)
    except USER_ERRORS as error:
        raise blame(row, "step", error) from error
