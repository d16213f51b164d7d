"""Deriving `next_observations` for `Paths` and `Rollout`, also after the user's edits.

Observations are stored in several fields: those before each step, and those at the ends of
episodes. Anything that needs all of these fields is made from them as they are now. If the user has
edited only some of them, we raise, since the result would mix raw and edited observations.

We notice an edit by a field's *mark*: which arrays the field holds, and a sample of their rows.
That shows every assignment, and an edit in place of all rows, such as `observations /= 255`. A
checksum of all rows would cost more than collecting images does, and would be paid at each read.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from vecexec._data import results
from vecexec._util import checks, trees

Sample = list[bytes]


class Mark:
    """Two marks are equal if the field held the same arrays, with the same rows in the sample."""

    def __init__(self, field: Any, leading: int) -> None:
        arrays = (leaf for leaf in trees.leaves(field) if isinstance(leaf, np.ndarray))
        self._arrays = list(map(weakref.ref, arrays))  # a new array may get an old one's id
        self._sample = sample_of(field, leading)

    def __reduce__(self) -> tuple[Any, ...]:
        """A weak reference cannot be pickled, but a user's `vars(rollout)` should be."""
        return Mark, (None, 1)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Mark) or len(self._arrays) != len(other._arrays):
            return False
        pairs = zip(self._arrays, other._arrays)
        return self._sample == other._sample and all(ours() is theirs() for ours, theirs in pairs)


class _Cache(NamedTuple):
    """The `next_observations` that the user has read."""

    value: Any
    mark: Mark  # its own, when it was made
    sources: list[Mark]  # those of the fields that it was made from


def sample_of(tree: Any, leading: int = 1) -> Sample:
    """Return up to 16 rows of each array. Rows are indexed by the first `leading` axes."""
    samples = []
    for leaf in trees.leaves(tree):
        if not isinstance(leaf, np.ndarray):
            samples.append(b"")
        elif not leaf.dtype.hasobject:
            steps = (size // (16 // leading**2) + 1 for size in leaf.shape[:leading])
            samples.append(leaf[tuple(slice(None, None, step) for step in steps)].tobytes())
    return samples


def map_rows(function: Callable[[Any], Any], tree: Any) -> Any:
    """Apply the user's `function` to (rows, ...) observations, and check what it returns."""
    checks.function("function", function, "function(observations)")
    if tree is None:
        return None
    rows = len(trees.leaves(tree)[0])
    result = _as_arrays(function(tree))
    shapes = [leaf.shape for leaf in trees.leaves(result)]
    if not shapes or any(shape[:1] != (rows,) for shape in shapes):
        raise ValueError(f"function must return arrays of {rows} rows, got the shapes {shapes}.")
    return result


def _as_arrays(value: Any) -> Any:
    """Turn each list or tensor of rows into an array. Text becomes objects, as a sampler has it."""
    if isinstance(value, Mapping):
        return {key: _as_arrays(part) for key, part in value.items()}
    if isinstance(value, tuple):
        return tuple(map(_as_arrays, value))
    array = trees.to_numpy(trees.stack(value) if isinstance(value, list) and value else value)
    return array.astype(object) if array.dtype.kind in "US" else array


class _LeftOut(ValueError, KeyError):
    """The user has asked a batch for `next_observations` that could not be right."""


class _WithoutNext(dict[str, Any]):
    """A batch that lacks "next_observations", and says why if they are asked for."""

    reason = ""

    def __missing__(self, key: str) -> Any:
        raise _LeftOut(self.reason) if key == "next_observations" else KeyError(key)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class Observed:
    """The base of `Paths` and `Rollout`.

    Attributes:
        _marks: one for each of `_observed()`, from when those last agreed with each other. None
            stands for a field that had been edited before this object was made.
        _assigned_next: the user's own `next_observations`, which are then a field like any other.
    """

    _marks: Any
    _assigned_next: Any = None
    _cached_next: _Cache | None = None
    _leading = 1  # the axes of `observations` that count steps
    _remedy: str

    def _observed(self) -> list[Any]:
        """Return the fields that hold observations, and that the user must edit together."""
        raise NotImplementedError

    def _derive_next(self) -> Any:
        raise NotImplementedError

    def _take_marks(self) -> list[Mark]:
        return [Mark(field, self._leading) for field in self._observed()]

    def _half_edit(self) -> list[bool] | None:
        """Return which fields the user has edited, if those are some and not all."""
        now = self._take_marks()
        edited = [mark != then for mark, then in zip(now, self._marks)]
        if all(edited):
            self._marks = now
        return edited if any(edited) and not all(edited) else None

    def _mark(self, half_edit: list[bool] | None = None) -> None:
        """Take the fields' present values as unedited, except for those in `half_edit`."""
        marks = self._take_marks()
        edited = half_edit or [False] * len(marks)
        self._marks = [None if is_edited else mark for mark, is_edited in zip(marks, edited)]

    def _refusal(self, what: str) -> str:
        return (
            f"{what} would mix edited observations with raw ones, as only some of the fields that "
            f"hold observations have been edited. {self._remedy}"
        )

    def _check_edits(self, what: str) -> None:
        if self._half_edit():
            raise ValueError(self._refusal(what))

    def _users_next(self) -> Any:
        """Return the `next_observations` that the user has assigned or edited in place, or None."""
        cache = self._cached_next
        if cache is not None and Mark(cache.value, self._leading) != cache.mark:
            self.next_observations = cache.value
        return self._assigned_next

    def _has_next(self) -> bool:
        return self._users_next() is not None or not self._half_edit()

    def _fresh_next(self) -> Any:
        if self._users_next() is not None:
            return self._assigned_next
        self._check_edits("next_observations")
        return self._derive_next()

    @property
    def next_observations(self) -> Any:
        """The observation after each step. At an episode's end, that is its final observation.

        They are made from the other observations when you first read them, and again after you
        have edited those. If you assign to this field or edit it, your value stays.

        Raises:
            ValueError: You have edited `observations`, but not the observations at the ends of
                the episodes. Use `map_observations`, which edits them all.
        """
        if self._users_next() is not None:
            return self._assigned_next
        sources = self._take_marks()
        if self._cached_next is None or self._cached_next.sources != sources:
            value = self._fresh_next()
            self._cached_next = _Cache(value, Mark(value, self._leading), sources)
        return self._cached_next.value

    @next_observations.setter
    def next_observations(self, value: Any) -> None:
        self._assigned_next, self._cached_next = value, None

    def _with_next(self, batch: dict[str, Any], make: Callable[[], Any]) -> dict[str, Any]:
        """Add "next_observations" to a batch of tensors, to be made when they are first read."""
        if not self._has_next():
            without = _WithoutNext(batch)
            without.reason = self._refusal("next_observations")
            return without
        marks = self._take_marks()

        def later() -> Any:
            if self._take_marks() != marks:
                raise ValueError(
                    "next_observations would not fit this batch, as the observations have been "
                    "edited since to_torch() made it. Call map_observations before to_torch()."
                )
            return make()

        return results.LazyDict(batch, next_observations=results.Later(later))

    def __getstate__(self) -> dict[str, Any]:
        """Store only which fields were edited, since a mark refers to arrays that a copy lacks."""
        state = {**vars(self), "_marks": self._half_edit(), "_assigned_next": self._users_next()}
        state.pop("_cached_next", None)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._mark(state.get("_marks"))

    def _take_stored_next(self) -> None:
        """Earlier releases pickled `next_observations` alike, whether derived or assigned."""
        stored = vars(self).pop("next_observations", None)
        if stored is not None and (
            self._half_edit() or not trees.equal(stored, self._derive_next())
        ):
            self.next_observations = stored
