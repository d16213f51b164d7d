"""The base of the small envs, and their random numbers.

Their definitions take `rows` that are an array of indices, or the plain number 0 for the single
env. NumPy then computes on scalars, which takes a fraction of the time of arrays with one row.
"""

from __future__ import annotations

import secrets
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from vecexec._engine.hooks import INIT_STATE
from vecexec._random import seeding
from vecexec._util import checks, trees
from vecexec._util.trees import Array
from vecexec.envs.family import about_row
from vecexec.envs.twins import FIRST, Results, Twin, plain

_SEEDS = np.array([0x5EED], np.uint64)  # the key whose children are the streams of seeds


class Noise:
    """A stream for each row. Its state is one key, and each draw hashes that."""

    def __init__(self, size: int) -> None:
        entropy = np.full(size, secrets.randbits(64), np.uint64)
        self._keys = seeding.children(entropy, np.arange(size))

    def seed(self, rows: Array, seeds: Sequence[int | None]) -> None:
        """A row whose seed is None goes on."""
        given: Any = seeds
        if not isinstance(seeds, np.ndarray):
            rows = rows[[seed is not None for seed in seeds]]
            given = np.array([seed % 2**63 for seed in seeds if seed is not None], np.int64)
        self._keys[trees.index_of(rows)] = seeding.children(_SEEDS, given)

    def copy_row(self, row: int, single: Noise) -> None:
        single._keys[0] = self._keys[row]

    def uniform(self, rows: Any) -> Any:
        """In [0, 1)."""
        if type(rows) is int:
            key = self._keys[rows] = seeding.child(self._keys.item(rows), 0)
            return (key >> 11) * 2.0**-53
        where = trees.index_of(rows)
        keys = self._keys[where] = seeding.children(self._keys[where], FIRST)
        return (keys >> np.uint64(11)).view(np.int64) * 2.0**-53

    def normal(self, rows: Any) -> Any:
        radius = np.sqrt(-2.0 * np.log(1.0 - self.uniform(rows)))
        return radius * np.cos(2.0 * np.pi * self.uniform(rows))


class Small(Twin):
    """A definition keeps all that changes within an episode in the rows of `_states`."""

    fewest_rows = 6
    _STATE_SIZE = 1
    _STATE_DTYPE: Any = np.int64

    def _start(self, rows: Any) -> None:
        self._states[rows if type(rows) is int else trees.index_of(rows)] = 0

    def _move(self, rows: Any, actions: Any) -> tuple[Any, Any, dict[str, Any]]:
        """Return the rewards, terminated (or just False) and infos."""
        raise NotImplementedError

    def _observe(self, rows: Any) -> Any:
        raise NotImplementedError

    def _picture(self) -> Array:
        """Of row 0, as (height, width, 3) bytes."""
        raise NotImplementedError

    def _is_state(self, states: Array) -> Any:
        return True

    def _widen(self, size: int, threads: int | None) -> None:
        super()._widen(size, threads)
        self._states = np.zeros((size, self._STATE_SIZE), self._STATE_DTYPE)
        self._noise = Noise(size)
        space = self.action_space
        self._choices = int(space.n) if isinstance(space, spaces.Discrete) else None

    def _refuse(self, action: Any) -> ValueError:
        return ValueError(f"action must be in {self.action_space}, got {checks.shown(action)}.")

    # The single env

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        if seed is not None:
            super().reset(seed=seed)
            self._noise.seed(FIRST, [seed])
        self._start(0)
        if options and INIT_STATE in options:
            self.state = options[INIT_STATE]
        return self._observe(0), {}

    def step(self, action: Any) -> Results:
        if self._choices is None:
            action = np.asarray(action, np.float64)
            if action.shape != self.action_space.shape:
                raise self._refuse(action)
        else:
            action = action if isinstance(action, int | np.integer) else np.asarray(action)[()]
            if not isinstance(action, int | np.integer) or not 0 <= action < self._choices:
                raise self._refuse(action)
        reward, terminated, info = self._move(0, action if self._choices is None else int(action))
        info = {name: plain(value) for name, value in info.items()} if info else info
        return self._observe(0), float(reward), bool(terminated), False, info

    @property
    def state(self) -> Array:
        """As `vecexec.states.get_classic` and `set_classic` read and write it."""
        state: Array = self._get_states(FIRST)[0]
        return state

    @state.setter
    def state(self, state: Any) -> None:
        self._start_from(FIRST, [state])

    def _get_obs(self) -> Any:
        return self._observe(0)

    def render(self) -> Any:
        return None if self.render_mode is None else self._picture()

    # The batched twin

    def _reset_rows(self, rows: Array, seeds: Sequence[int | None]) -> Any:
        self._noise.seed(rows, seeds)
        self._start(rows)
        return self._observe(rows)

    def _step_rows(self, rows: Array, actions: Array) -> Results:
        if self._choices is None:
            actions = actions.astype(np.float64)
        elif actions.dtype.kind not in "iu" or not trees.are_indices(actions, self._choices):
            wrong = (actions < 0) | (actions >= self._choices)
            raise about_row(rows[wrong.argmax()], self._refuse(actions[wrong.argmax()]))
        else:
            actions = actions.astype(np.int64, copy=False)
        rewards, terminated, infos = self._move(rows, actions)
        never = np.zeros(len(rows), bool)
        return self._observe(rows), rewards, never | terminated, never, infos

    def _hand_over(self, row: int, single: Any) -> None:
        single._states[0] = self._states[row]
        self._noise.copy_row(row, single._noise)

    def _get_states(self, rows: Array) -> Array:
        states: Array = self._states[rows].astype(np.float64)
        return states

    def _set_states(self, rows: Array, states: Array) -> Any:
        cast = states.astype(self._STATE_DTYPE)
        if (cast != states).any() or not np.all(self._is_state(cast)):
            raise ValueError(
                f"the state must be one that this env can be in, got {states.tolist()}."
            )
        self._states[rows] = cast
        return self._observe(rows)
