"""Running an env on its own random streams (`streams.py`), which each episode's seed restarts.

The engine uses `WithStreams` for envs that need it. `OwnGenerators` is the public form.
"""

from __future__ import annotations

import copy
import functools
from typing import Any

import gymnasium

from vecexec._random import seeding
from vecexec._random.sources import counts_as_all, distinct, space_generators
from vecexec._random.streams import Borrower, Source, Streams
from vecexec._util import checks, generators, gym_compat
from vecexec._util.pickling import public

_BORROWER = Borrower(Source.ALL)


def unshare_spaces(env: Any) -> None:
    """Give the env its own copies of its spaces.

    A space that is defined in a class or a module is shared by all envs, and so is its generator.
    """
    copies: dict[int, Any] = {}
    for layer in gym_compat.layers(env):
        owners = *reversed(type(layer).__mro__), layer
        members = {k: v for owner in owners for k, v in getattr(owner, "__dict__", {}).items()}
        for name, member in members.items():
            if gym_compat.is_space(member):
                setattr(layer, name, copy.deepcopy(member, copies))


def sampled_spaces(env: Any, sources: Source) -> list[Any]:
    """Return the generators of the env's spaces, or none if its code never samples a space."""
    values = gym_compat.attribute_values(env) if Source.SPACES in sources else ()
    return distinct(space_generators(values))


def seed_episode(env: Any, streams: Streams, seed: int) -> None:
    streams.seed(seed)
    for index, generator in enumerate(sampled_spaces(env, streams.sources)):
        generators.seed(generator, seeding.child(seeding.child(seed, seeding.SPACES), index))


class WithStreams:
    """Calls `reset` and `step` on the env's streams. Use it inside `Borrower.call`.

    `adapted` is the object to call: `env` itself, or an adapter that gives it Gymnasium's API.
    """

    def __init__(self, env: Any, adapted: Any, streams: Streams) -> None:
        self._env = env
        self._adapted = adapted
        self._streams = streams

    def reset(self, seed: int | None = None, options: Any = None) -> Any:
        if seed is not None:
            seed_episode(self._env, self._streams, seed)
        return self._streams.run(functools.partial(self._adapted.reset, seed=seed, options=options))

    def step(self, action: Any) -> Any:
        """Step the env. This inlines `Streams.run`, which saves a tenth of a cheap env's step."""
        for install in self._streams.installs:
            install()
        try:
            return self._adapted.step(action)
        finally:
            for keep in self._streams.keeps:
                keep(True)


@public
class OwnGenerators(gymnasium.Wrapper[Any, Any, Any, Any], gymnasium.utils.RecordConstructorArgs):
    """A wrapper that gives an env its own random streams for `np.random`, `random` and torch.

    `reset(seed=...)` seeds those streams and the env's spaces, so an episode follows from its seed.
    Your own generators are left as they were.

    vecexec does the same by itself for an env whose own code names one of those libraries. Use this
    wrapper for an env that draws through another package, or to replay a path by hand with
    `reset(seed=...)`. It is fastest as the outermost wrapper.

    Args:
        env: a Gymnasium env. An old-gym env cannot be wrapped. Give its class an attribute that
            names what it draws from instead, such as `draws_from = np.random, random`.
    """

    def __init__(self, env: gymnasium.Env[Any, Any]) -> None:
        if not isinstance(env, gymnasium.Env):
            raise TypeError(
                f"env must be a Gymnasium env, got {checks.shown(env)}. Any other env gets streams "
                "of its own if its class names them, as in `draws_from = np.random, random`."
            )
        gymnasium.utils.RecordConstructorArgs.__init__(self)
        gymnasium.Wrapper.__init__(self, env)
        self._seeded: WithStreams | None = None

    def _with_streams(self, seed: int | None = None) -> WithStreams:
        if self._seeded is None:
            unshare_spaces(self.env)
            streams = Streams(Source.ALL)
            seed_episode(self.env, streams, seeding.take_root() if seed is None else seed)
            self._seeded = WithStreams(self.env, self.env, streams)
        return self._seeded

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        """Reset the env on its own streams, and return its observation and info.

        Args:
            seed: the seed for the env, its streams and its spaces. With None, the streams continue.
                If they have never been seeded, they take a seed from `np.random`.
            options: passed on to the env.
        """
        return _BORROWER.call(self._with_streams(seed).reset, seed, options)

    def step(self, action: Any) -> Any:
        """Step the env with `action` on its own streams, and return its five results."""
        return _BORROWER.call(self._with_streams().step, action)


counts_as_all(OwnGenerators)
