"""Running each phase of a step for all envs, before the next phase of any.

A simulator, NumPy and an env's own code evict each other from the processor's caches. So ten
Meta-World envs are about a tenth quicker if all run their physics, then all observe, and so on.

An env takes part if its own class has the method `vecexec_step_phases(action)`. That returns the
functions with which `step(action)` would begin. It returns none to take this step as a whole, as it
must if a user has replaced its `step`. We call each as `function(action)`, in their order. The
ordinary loop then calls `step` with the very same action object, by which the env knows to do only
the rest. A wrapper has no such method, so the env under it takes whole steps. This protocol is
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
    """The streams of `random` and torch have to be saved after each call, so they rule it out."""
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
                    _, streams = phased[row]  # which fails once a signal handler has closed the env
                    for install in streams.installs:
                        install()
                    function(action)
    except USER_ERRORS as error:
        raise blame(row, "step", error) from error
