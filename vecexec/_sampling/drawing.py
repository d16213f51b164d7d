"""Calling a `Collector`'s task function so that each task follows from its trial's key alone."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from vecexec._random import generators, seeding
from vecexec._sync.usage import generators_of
from vecexec._util import checks, pickling


class Drawing:
    """Workers run fresh copies of the function, so whatever it remembers would repeat there.

    It may draw from its argument, from the process's generators, and from those that it holds, such
    as an env's. All are seeded for each task, and put back. Any other memory is refused.
    """

    def __init__(self, function: Callable[[np.random.Generator], Any]) -> None:
        self._function = function
        self._held = self._find_generators()
        self._seeded = generators.Seeded()
        self._is_checked = False

    def _find_generators(self) -> list[Any]:
        """What is in front keeps its place, and so its seed, whether torch is loaded or not."""
        return [*generators_of(self._function), *generators.shared()]

    def draw(self, key: int) -> bytes:
        """The pickle of the task."""
        if self._is_checked:
            return self._draw(key)
        self._draw(key)
        self._held = self._find_generators()  # an env makes its generator on first use
        first, second = self._draw(key), self._draw(key)
        if first != second:
            shown = [checks.shown(pickling.loads(data)) for data in (first, second)]
            raise ValueError(
                f"It must give the same task for the same rng, got {shown[0]} and then {shown[1]}. "
                "For a curriculum, assign to collector.tasks between calls."
            )
        self._is_checked = True
        return first

    def _draw(self, key: int) -> bytes:
        keys = [(each, seeding.child(key, index)) for index, each in enumerate(self._held)]
        task = self._seeded.run(lambda: self._function(np.random.default_rng(key)), key, keys)
        return pickling.freeze(task, "what tasks(rng) returns")
