"""`Step`: the one result of stepping, which every face turns into its own form."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from vecexec._data.infos import Infos
from vecexec._util.trees import Array

_NOWHERE = np.empty(0, np.intp)
_NOWHERE.flags.writeable = False


class Step:
    """What some envs gave in one step. It shares no memory with the engine.

    `ended`, `reset` and `lost` are ascending positions in `rows`. For a step of all envs, those
    are the rows themselves.

    Attributes:
        rows: (n,) the envs, ascending. Not to be changed.
        observations: (n, ...) for each leaf of the space. Of an env that was reset, the first of
            its new episode.
        rewards, terminated, truncated: (n,)
        infos: of the n steps, or None if there were none.
        done: (n,) terminated or truncated. None if no episode ended or began.
        ended: where an episode ended.
        finals: (len(ended), ...) for each leaf: the last observations of those episodes.
        reset: where the shard has reset the env.
        reset_infos: of those resets, or None.
        lost: where the episode was lost with a worker. It counts as truncated.
    """

    rows: Array
    observations: list[Array]
    rewards: Array
    terminated: Array
    truncated: Array
    infos: Infos | None = None
    done: Array | None = None
    ended: Array = _NOWHERE
    finals: Sequence[Array] = ()
    reset: Array = _NOWHERE
    reset_infos: Infos | None = None
    lost: Array = _NOWHERE
