"""Starting each test episode of a trial from the memory that the exploration has left.

Meta-World's papers test a recurrent policy in this way, so that it cannot go on learning from one
test episode to the next. Its memory is its state, and what the context says of the previous step.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from vecexec._sampling import state_objects
from vecexec._sampling.episodes import Episodes
from vecexec._sampling.policy_state import State
from vecexec._util import trees
from vecexec._util.trees import Array


class _Memory(NamedTuple):
    states: list[State]  # one env's state, or an empty list if the policy has none
    previous: list[Array]  # that env's rows of `Rewinder._previous`


class Rewinder:
    """Saves an env's memory when its first test episode starts, and restores it for the others."""

    def __init__(self, episodes: Episodes, first_test: int) -> None:
        self._episodes = episodes
        self._first_test = first_test  # the first test episode's position in the trial
        self._saved: dict[int, _Memory] = {}

    def _previous(self) -> list[Array]:
        episodes = self._episodes
        return [episodes.prev_rewards, *episodes.prev_actions, *episodes.finals]

    def rewind(self, acting: Array, states: list[State]) -> list[State]:
        """Save or restore the memory of the envs that are about to act. Return the new states."""
        episodes = self._episodes
        starting = acting[episodes.t[acting] == 0]
        positions = episodes.episode[starting] % episodes.trial_length
        for env in starting[positions == self._first_test].tolist():
            previous = [array[[env]] for array in self._previous()]
            self._saved[env] = _Memory(_copy_of(env, states), previous)
        rewound = starting[positions > self._first_test]
        if not len(rewound):
            return states
        others = ((state, np.flatnonzero(~np.isin(state.envs, rewound))) for state in states)
        result = [state.part(rows) for state, rows in others if len(rows)]
        for env in rewound.tolist():
            memory = self._saved[env]
            result += _copy_of(env, memory.states)
            for array, row in zip(self._previous(), trees.unshared(memory.previous)):
                array[[env]] = row
        return result


def _copy_of(env: int, states: list[State]) -> list[State]:
    parts = [state.part(np.flatnonzero(state.envs == env)) for state in states if env in state.envs]
    for part in parts:
        state_objects.copy_rows(part.tree, start=0)
    return parts
