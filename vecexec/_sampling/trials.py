"""What the caller keeps of trials that outlast a call, and the one way to get them back.

After a failed call or a lost worker, an env replays the actions of its trial. If it then gives
other rewards or another observation than it did, its trial is abandoned, and it begins the next.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from vecexec._engine.messages import Replay
from vecexec._sampling.episodes import Episodes
from vecexec._sampling.policy_state import State
from vecexec._util import trees
from vecexec._util.trees import Array

# A longer trial is abandoned in place of a replay. Without a limit, an env that never ends would
# have us keep its actions until the memory is full.
LONGEST_REPLAY = 100_000


class Pause(NamedTuple):
    """A loop between two runs. The `states` of one in this process are the very ones it runs on."""

    episodes: Episodes
    observations: list[Array]
    states: list[State]


class History(NamedTuple):
    """The latest steps of a loop's envs: `size` rows of each leaf of the actions, then the rewards.

    The arrays have room for more, so that a step costs the same however long its trial is. Those
    rows are never written again, so an earlier history stays valid.
    """

    arrays: list[Array]
    size: int

    def extended(self, new: list[Array], needed: int) -> History:
        """It keeps at least the last `needed` steps."""
        new = [_unshared(array[-needed:] if needed else array[:0]) for array in new]
        old = self.size if len(new[0]) < needed else 0
        size = old + len(new[0])
        arrays = self.arrays
        fits = old and size <= len(arrays[0])
        if not fits or any(a.dtype != b.dtype for a, b in zip(arrays, new)):
            kept = min(old, needed)
            arrays = [np.empty((2 * needed, *each.shape[1:]), each.dtype) for each in new]
            if kept:
                arrays = [
                    a.astype(np.result_type(a, b), copy=False) for a, b in zip(arrays, self.arrays)
                ]
                for array, earlier in zip(arrays, self.arrays):
                    array[:kept] = earlier[old - kept : old]
            old, size = kept, kept + len(new[0])
        for array, values in zip(arrays, new):
            array[old:size] = values
        return History(arrays, size)


def _unshared(array: Array) -> Array:
    """The objects in it are about to be the user's."""
    if not array.dtype.hasobject:
        return array
    return trees.unshared([array.ravel()])[0].reshape(array.shape)


class Progress(NamedTuple):
    """Where one loop's envs stand."""

    pause: Pause
    history: History = History([], 0)

    @property
    def running(self) -> Array:
        return self.pause.episodes.running.nonzero()[0]

    def after(self, pause: Pause, steps: list[Array]) -> Progress:
        """`steps` have (steps, envs, ...) each, in the order of a `History`'s arrays."""
        if not len(steps[-1]):
            return Progress(pause, self.history)
        needed = min(int(pause.episodes.trial_steps().max()), LONGEST_REPLAY)
        return Progress(pause, self.history.extended(steps, needed))

    def replay(
        self, envs: Array, since: list[Array] | None = None, taken: Array | None = None
    ) -> Replay:
        """For these running envs. Each may have `taken` some steps `since` the history."""
        episodes, observations, _ = self.pause
        arrays = [array[: self.history.size] for array in self.history.arrays]
        ends = np.full(len(envs), self.history.size)
        if since is not None and taken is not None:
            arrays = list(map(np.concatenate, zip(arrays, since))) if arrays else since
            ends += taken[envs]
        steps = episodes.trial_steps()[envs]
        is_known = steps <= np.minimum(ends, LONGEST_REPLAY)
        steps *= is_known
        times = np.minimum(np.arange(steps.max(initial=0))[:, None] - steps, -1) + ends
        *actions, rewards = [array[times, envs] for array in arrays] or [np.empty((0, len(envs)))]
        seeds = [episodes.trial_seeds(env) if known else [] for env, known in zip(envs, is_known)]
        outcome = episodes.t[envs], [array[envs] for array in observations]
        return Replay(envs, seeds, episodes.options(envs), steps, actions, rewards, *outcome)
