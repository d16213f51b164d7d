"""Atari envs whose seeded resets are fast, because they do not load the ROM again.

A sampler or collector uses these envs by itself when it is given one of ALE's ids.
"""

from __future__ import annotations

import dataclasses
from typing import Any

import gymnasium
import numpy as np
from ale_py import ALEState, AtariEnv
from gymnasium.envs.registration import EnvSpec

from vecexec._util import gym_compat

__all__ = ["make"]

_ENTRY_POINT = "ale_py.env:AtariEnv"
# These bytes of a saved state give the length of the part that holds the random generators.
_LENGTH = slice(24, 28)


def _generator(seed: int) -> bytes:
    """Return the bytes that ALE saves for a Mersenne Twister that has just been given this seed."""
    state: Any = np.random.RandomState(seed % 2**32).get_state()
    text = " ".join(map(str, [*state[1].tolist(), state[2]])).encode()
    return len(text).to_bytes(4, "little") + text


class _Restoring(AtariEnv):  # type: ignore[misc]
    """An Atari env that restores a saved state where the stock env would load its ROM again.

    ALE takes a seed only while it loads a ROM, which costs twenty times as much as a reset. After
    a load, the emulator's state depends on the seed only through one random generator. So this env
    saves the state after its first load. For another seed, it swaps that generator in the saved
    bytes and restores them.

    The swap relies on the format of ALE's saved states. The env therefore goes on with real loads
    until one of them has given exactly the bytes that the swap would have made.
    """

    _first: tuple[int, bytes] | None = None  # a seed, and the state after a load with it
    _is_proven = False

    def load_game(self) -> None:
        seed = self.ale.getInt("random_seed")
        if self._is_proven:
            self.ale.restoreState(ALEState(self._state_for(seed)))
            return
        super().load_game()
        state = self.ale.cloneState(include_rng=True).serialize()
        if self._first is None:
            self._first = seed, state
        elif len(state) != len(self._first[1]):  # only another length also tests `_LENGTH`
            self._is_proven = state == self._state_for(seed)

    def _state_for(self, seed: int) -> bytes:
        """Return the saved state that a load with this seed would leave."""
        assert self._first is not None
        first_seed, state = self._first
        changed = bytearray(state.replace(_generator(first_seed), _generator(seed)))
        length = int.from_bytes(state[_LENGTH], "little") + len(changed) - len(state)
        changed[_LENGTH] = length.to_bytes(4, "little")
        return bytes(changed)


def make(env_id: str, **kwargs: Any) -> gymnasium.Env[Any, Any]:
    """Make an Atari env whose seeded resets are fast. Call it in place of `gymnasium.make`.

    The env plays the same episodes for the same seeds as the one from `gymnasium.make`.

    Args:
        env_id: One of ALE's ids, such as "ALE/Pong-v5".
        **kwargs: Further arguments for `gymnasium.make`.

    Returns:
        The env, with the wrappers that `gymnasium.make` adds.

    Raises:
        ValueError: If `env_id` is not one of ALE's ids.
    """
    spec = gym_compat.find_spec(env_id)
    if spec.entry_point != _ENTRY_POINT:
        raise ValueError(f'env_id must be one of ALE\'s, such as "ALE/Pong-v5", got {env_id!r}.')
    return gymnasium.make(faster(spec), **kwargs)


def faster(spec: EnvSpec, settings: Any = None) -> EnvSpec:
    """Return the spec that a sampler or collector uses in place of one of ALE's."""
    return dataclasses.replace(spec, entry_point=_Restoring)
