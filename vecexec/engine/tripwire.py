"""Installing an env's own `np.random` stream only if its step turns out to use one.

Installing a stream before every step costs a tenth of a cheap env's time, and most envs never
draw from it. So a shard installs one stand-in for the whole batch. NumPy takes a bit generator's
lock before each draw, and reads its attributes for everything else. Either trips the stand-in,
which installs the right stream before anything is drawn.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from vecexec import seeding

_get = object.__getattribute__


class Tripwire:
    """While `on_trip` is set, any use of `stand_in` calls it. It must install another stream."""

    def __init__(self) -> None:
        self.on_trip: Callable[[], None] | None = None
        self.stand_in: Any = _StandIn(0)
        _get(self.stand_in, "__dict__").update(lock=self, capsule=_get(self.stand_in, "capsule"))

    def __enter__(self) -> None:
        on_trip, self.on_trip = self.on_trip, None
        if on_trip is not None:
            on_trip()

    def __exit__(self, *exc_info: object) -> None:
        pass


class _StandIn(np.random.MT19937):
    def __getattribute__(self, name: str) -> Any:
        own = _get(self, "__dict__")
        if name in own and own["lock"].on_trip is None:  # it is being installed
            return own[name]
        if not own:  # it is being made
            return _get(self, name)
        with own["lock"]:
            real = seeding.installed()
            return _get(self, name) if real is self else getattr(real, name)

    def __setattr__(self, name: str, value: Any) -> None:
        with _get(self, "__dict__")["lock"]:
            if name == "state" and seeding.installed() is not self:
                np.random.set_state(value)


@functools.cache
def works() -> bool:
    """Whether this NumPy behaves as the module's docstring says. If not, shards install always."""
    uses: list[Callable[[], Any]] = [
        lambda: np.random.random(),
        lambda: np.random.normal(size=3).tolist(),
        lambda: np.random.randint(1000),
        lambda: np.random.permutation(9).tolist(),
        lambda: np.random.seed(3),
        lambda: np.random.get_state(legacy=False)["state"]["key"][1],
    ]
    callers, wire, stream = seeding.installed(), Tripwire(), np.random.MT19937(0)

    def install() -> None:
        seeding.install(stream)
        np.random.seed(1)

    try:
        for use in uses:
            install()
            expected = use(), np.random.random()
            seeding.install(wire.stand_in)
            wire.on_trip = install
            if (use(), np.random.random()) != expected:
                return False
    except Exception:
        return False
    finally:
        seeding.install(callers)
    return True
