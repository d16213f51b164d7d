"""Calling an env's factory, and finding out which random generators it and its envs use."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from vecexec._code.walk import Walk
from vecexec._engine.cloning import Cloner
from vecexec._engine.hooks import Hooks
from vecexec._random.sources import diverge, sources_of
from vecexec._random.streams import Source, Streams, process_wide
from vecexec._util import generators, gym_compat

# To learn what a first env draws, we watch the global generators. No other thread may build a first
# env meanwhile.
_finding_out = threading.RLock()


class Built(NamedTuple):
    env: Any
    streams: Streams
    draws: int | None  # a checksum of the constructor's random draws, or None if it made none


class Builder:
    """Builds the envs of one `maker`, which is a factory, a `Cloner` or a `Batched`.

    A factory's code does not always show which class it builds, so we may learn only from the first
    env which generators need streams. If that env has drawn from the user's generators, we restore
    them and build the env again.
    """

    def __init__(self, maker: Any, hooks: Hooks) -> None:
        self.maker = maker
        self._hooks = list(filter(None, hooks))
        walk = Walk(maker, *self._hooks)
        diverge(walk.values())
        self._of_factory = sources_of(walk)
        if isinstance(maker, Cloner) and maker.has_generators:
            self._of_factory |= Source.NUMPY
        self._of_envs: dict[tuple[type, ...], Source] = {}  # by the classes of an env's layers
        self._is_known = False  # whether a first env has shown what its constructor draws

    def build(self, make: Callable[[], Any], key: int) -> Built:
        """Call `make` with random streams that are seeded from `key`."""
        with contextlib.nullcontext() if self._is_known else _finding_out:
            built = None if self._is_known else self._build_first(make, key)
            self._is_known = True
        built = built or self._build(make, key)
        built.streams.use(self.study(built.env))
        return built

    def study(self, env: Any) -> Source:
        """Return the generators that `env` draws from. Later constructors get streams for them."""
        classes = (type(env), *map(type, gym_compat.layers(env)))
        if classes not in self._of_envs:
            diverge(Walk(*classes).values())
            self._of_envs[classes] = sources_of(Walk(env, *self._hooks))
            self._of_factory |= self._of_envs[classes]
        return self._of_envs[classes]

    def _build_first(self, make: Callable[[], Any], key: int) -> Built:
        known, modules = self._of_factory, len(sys.modules)
        states = {each: generators.get_state(each) for each in process_wide(~known)}
        checksums = {each: generators.checksum(each) for each in states}
        built = self._build(make, key)
        unforeseen = process_wide(self.study(built.env) & ~known)
        moved = [each for each in unforeseen if generators.checksum(each) != checksums.get(each)]
        for generator in states.keys() & moved:  # torch may have been imported only now
            generators.set_state(generator, states[generator])
        # A module may draw random numbers when it is imported. That happens for the first env only,
        # which would then differ from the others.
        may_differ = built.draws is not None and len(sys.modules) > modules
        if not moved and not may_differ:
            return built
        if hasattr(built.env, "close"):
            built.env.close()
        return self._build(make, key)

    def _build(self, make: Callable[[], Any], key: int) -> Built:
        streams = Streams(self._of_factory, key)
        installed = process_wide(streams.sources)

        def watch() -> Built:
            before = {each: generators.checksum(each) for each in installed}
            env = make()
            moved = [each for each in installed if generators.checksum(each) != before[each]]
            return Built(env, streams, generators.checksum(*moved) if moved else None)

        return streams.call(watch)
