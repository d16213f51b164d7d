"""Atari envs whose seeded resets do not load the ROM again. Samplers use them for ALE's ids."""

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
_LENGTH = slice(24, 28)  # in a saved state: that of the part which holds the generators


def _generator(seed: int) -> bytes:
    """A Mersenne Twister that has just been seeded, as ALE writes it into a saved state."""
    state: Any = np.random.RandomState(seed % 2**32).get_state()
    text = " ".join(map(str, [*state[1].tolist(), state[2]])).encode()
    return len(text).to_bytes(4, "little") + text


class _Restoring(AtariEnv):  # type: ignore[misc]
    """ALE takes a seed only while it loads a ROM, which costs twenty times as much as a reset.

    What a load leaves behind differs between seeds in one generator alone. So we keep the state
    after the first load, and later restore it with another seed's generator in that place. That
    rests on how ALE writes its states, so it is done only once another real load has given the
    very bytes that we would have made.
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
        elif len(state) != len(self._first[1]):  # so that the length is put to the test too
            self._is_proven = state == self._state_for(seed)

    def _state_for(self, seed: int) -> bytes:
        assert self._first is not None
        first_seed, state = self._first
        changed = bytearray(state.replace(_generator(first_seed), _generator(seed)))
        length = int.from_bytes(state[_LENGTH], "little") + len(changed) - len(state)
        changed[_LENGTH] = length.to_bytes(4, "little")
        return bytes(changed)


def make(env_id: str, **kwargs: Any) -> gymnasium.Env[Any, Any]:
    """What `gymnasium.make(env_id, **kwargs)` gives, with the same episodes for the same seeds.

    Args:
        env_id: one of ALE's, such as "ALE/Pong-v5".
    """
    spec = gym_compat.find_spec(env_id)
    if spec.entry_point != _ENTRY_POINT:
        raise ValueError(f'env_id must be one of ALE\'s, such as "ALE/Pong-v5", got {env_id!r}.')
    return gymnasium.make(faster(spec), **kwargs)


def faster(spec: EnvSpec, settings: Any = None) -> EnvSpec:
    """What a sampler or collector makes of one of ALE's ids."""
    return dataclasses.replace(spec, entry_point=_Restoring)
