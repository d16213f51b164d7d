"""The spaces of envs: what must agree between envs, and what a task may change."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space, spaces
from gymnasium.vector.utils import batch_differing_spaces, batch_space

from vecexec._data.flat_space import FlatSpace
from vecexec._util import gym_compat


class Refusal(Exception):
    """An env did something that we cannot support. `Envs.blame` adds which env it was."""


def outline(space: Any) -> Any:
    """Return a hashable summary of a space, by which spaces are compared."""
    if isinstance(space, spaces.Box):
        return "Box", space.shape, space.dtype.str, space.low.tobytes(), space.high.tobytes()
    if isinstance(space, spaces.Discrete):
        return "Discrete", int(space.n), int(space.start)
    if isinstance(space, spaces.MultiDiscrete):
        return "MultiDiscrete", space.shape, space.nvec.tobytes(), space.start.tobytes()
    if isinstance(space, spaces.Dict):
        return frozenset((key, outline(each)) for key, each in space.items())
    if isinstance(space, spaces.Tuple):
        return tuple(outline(each) for each in space)
    if isinstance(space, spaces.Sequence):
        return "Sequence", outline(space.feature_space)
    if isinstance(space, spaces.MultiBinary | spaces.Text):
        return repr(space)
    return None if space is None else type(space).__name__


def batch_each(each: Sequence[Any], as_tuple: bool) -> Any:
    """Return the batched space for envs that have the spaces `each`.

    Spaces of different kinds or dtypes cannot be batched. They become a `Tuple` if `as_tuple` is
    set, and otherwise all count as the first.
    """
    distinct = {id(space): space for space in each}.values()
    first = outline(each[0])
    if all(outline(space) == first for space in distinct):
        return batch_space(each[0], len(each))
    try:
        return batch_differing_spaces(each)
    except (AssertionError, TypeError, ValueError):
        return spaces.Tuple(each) if as_tuple else batch_space(each[0], len(each))


class Spaces(NamedTuple):
    """An env's two spaces. A space is None if the env does not declare it."""

    observation: Space[Any] | None
    action: Space[Any] | None

    @staticmethod
    def of(env: Any) -> Spaces:
        observation = gym_compat.space(getattr(env, "observation_space", None))
        return Spaces(observation, gym_compat.space(getattr(env, "action_space", None)))

    def shapes(self) -> dict[str, Any]:
        return {name: FlatSpace(space).shapes for name, space in self._asdict().items()}

    def outlines(self) -> tuple[Any, Any]:
        return outline(self.observation), outline(self.action)

    def check_fit(self, observations: FlatSpace, actions: FlatSpace) -> None:
        """Raise unless buffers for these flat spaces can hold the values of our spaces."""
        found = self.shapes()
        built = {"observation": observations, "action": actions}
        if any(old.declared and found[name] != old.shapes for name, old in built.items()):
            before = {name: flat.shapes for name, flat in built.items()}
            raise Refusal(
                f"has spaces of shapes {found} under its new task, but was built with {before}. "
                "Pad to shapes that fit every task."
            )
        for new, old in zip(FlatSpace(self.observation).leaves, observations.leaves):
            if not np.can_cast(new.dtype, old.dtype):
                raise Refusal(
                    f"declares {new.name('the observation')} as {new.dtype} under its new task, "
                    f"but was built with {old.dtype}. Declare a dtype that fits every task."
                )
