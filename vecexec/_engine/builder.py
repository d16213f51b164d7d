"""Calling an env's factory, and finding out what the factory and its envs draw from."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from vecexec._code.walk import Walk
from vecexec._engine.cloning import Cloner
from vecexec._engine.hooks import Hooks
from vecexec._random.sources import diverge, sources_of
from vecexec._random.streams import Source, Streams, process_wide
from vecexec._util import generators, gym_compat


class Built(NamedTuple):
    env: Any
    streams: Streams
    draws: int | None  # the same for two constructors that have drawn the same. None for no draws.


class Builder:
    """Builds the envs of one `maker`: a factory, a `Cloner` or a `Batched`.

    A factory's code need not show the class of its envs, which may be known only from the first.
    If that one has drawn from the user's generators, they are put back and it is built again.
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

    def build(self, make: Callable[[], Any], key: int) -> Built:
        """Call `make`, with streams that follow from `key`."""
        built = self._build(make, key) if self._of_envs else self._build_first(make, key)
        built.streams.use(self.sources_of_env(built.env))
        return built

    def sources_of_env(self, env: Any) -> Source:
        classes = (type(env), *map(type, gym_compat.layers(env)))
        if classes not in self._of_envs:
            diverge(Walk(*classes).values())
            self._of_envs[classes] = sources_of(Walk(env, *self._hooks))
            self._of_factory |= self._of_envs[classes]
        return self._of_envs[classes]

    def _build_first(self, make: Callable[[], Any], key: int) -> Built:
        users = {
            generator: (generators.get_state(generator), generators.checksum(generator))
            for generator in process_wide(~self._of_factory)
        }
        modules, known = len(sys.modules), self._of_factory
        built = self._build(make, key)
        # A module may draw when it is imported, as it will not do for the next env.
        is_wrong = built.draws is not None and len(sys.modules) > modules
        for generator in process_wide(self.sources_of_env(built.env) & ~known):
            state, checksum = users.get(generator, (None, None))  # torch may be new
            if generators.checksum(generator) != checksum:
                is_wrong = True
                if state is not None:
                    generators.set_state(generator, state)
        if not is_wrong:
            return built
        getattr(built.env, "close", int)()
        return self._build(make, key)

    def _build(self, make: Callable[[], Any], key: int) -> Built:
        streams = Streams(self._of_factory, key)
        installed = process_wide(streams.sources)

        def watch() -> Built:
            before = generators.checksum(*installed)
            env = make()
            after = generators.checksum(*installed)
            return Built(env, streams, None if after == before else after)

        return streams.call(watch)
