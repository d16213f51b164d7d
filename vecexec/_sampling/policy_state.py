"""Keeping a recurrent policy's state in its own arrays, on its own device.

The state stays in the rows in which the policy returned it. It is moved only when a call needs
other rows.
"""

from __future__ import annotations

import contextlib
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from vecexec._data.flat_space import Unusable
from vecexec._sampling import state_objects
from vecexec._util import checks, trees
from vecexec._util.memory import LARGE, Recycler
from vecexec._util.trees import Array, PerRow
from vecexec.errors import PolicyError


class State:
    """The state of `envs`, in the first rows of each array of `tree`. Other rows are padding.

    We write only into arrays that we have made, which are *ours*. An array that the policy has made
    might be its own buffer, or appear twice in the tree, so we copy it first. A cache that the
    policy edits in place thus stays ours and is not copied again, and a state that it makes anew at
    each step is copied when a trial starts.

    The objects in a `PerRow` or an object array move with their rows, and are not copied.
    """

    def __init__(self, envs: Array, tree: Any, is_ours: bool = False) -> None:
        self.envs = envs
        self.tree = tree
        self._ours = set(map(id, trees.leaves(tree))) if is_ours else set()

    def __reduce__(self) -> tuple[Any, ...]:
        return State, (self.envs, self.tree)

    def replace(self, tree: Any, size: int) -> None:
        """Take the state that the policy has returned from a call with `size` rows."""
        tree = state_objects.marked(tree, size, self.tree)
        leaves = _checked_leaves(tree, size)
        self._ours &= set(map(id, leaves))
        self.tree = tree if leaves else None

    def make_ours(self) -> None:
        """Replace each array that is not ours with a copy."""
        ours = self._ours
        self.tree = trees.apply(lambda x: _claim(x, ours), self.tree)
        self._ours = set(map(id, trees.leaves(self.tree)))

    def detach(self) -> None:
        """Let go of torch's graph of the steps so far."""
        if any(getattr(leaf, "requires_grad", False) for leaf in trees.leaves(self.tree)):
            self.tree, self._ours = trees.apply(_detached, self.tree), set()

    def put(self, positions: Array, source: Any, rows: Array) -> None:
        """Write the `rows` of the tree `source` to `positions`."""
        ours = self._ours
        self.tree = trees.apply(
            lambda leaf, values: _put(leaf, positions, values, rows, ours), self.tree, source
        )
        self._ours = set(map(id, trees.leaves(self.tree)))

    def restart(self, positions: Array, initial_state: Callable[[int], Any]) -> bool:
        """Reset these rows to `initial_state(n)`. Return False if that has another structure.

        A large state is reset an eighth at a time, so that the memory does not double.
        """
        leaves = trees.leaves(self.tree)
        size, is_jax = len(leaves[0]), any(map(_is_jax, leaves))
        is_large = sum(map(_nbytes, leaves)) >= LARGE and not is_jax
        count = math.ceil(size / 8) if is_large else size
        for start in range(0, len(positions), count):
            some = positions[start : start + count]
            fresh = initial_state(size if is_jax else len(some))
            if _form(fresh) != _form(self.tree):
                return False
            self.put(some, fresh, np.arange(len(some)))
            del fresh  # free it before the next is made
        return True

    def zeros(self, size: int) -> State:
        """Return a state of the same structure, filled with zeros, for `size` envs."""

        def zeros(leaf: Any) -> Any:
            if type(leaf) is PerRow:
                return PerRow([None] * size)
            shape = size, *leaf.shape[1:]
            if hasattr(leaf, "detach"):
                return leaf.new_zeros(shape)
            return _library(leaf).zeros(shape, leaf.dtype)

        return State(np.arange(size), trees.apply(zeros, self.tree), is_ours=True)

    def part(self, rows: Array) -> State:
        """Return a copy of some rows."""
        return State(self.envs[rows], _take(self.tree, rows), is_ours=True)


def checked_initial(make: Callable[[int], Any], size: int) -> Any:
    """Call a policy's `initial_state`, and return the result in the form that `State` holds."""
    tree = state_objects.first_state(make, size)
    _checked_leaves(tree, size)
    return tree


def _checked_leaves(tree: Any, size: int) -> list[Any]:
    leaves = trees.leaves(tree)
    for leaf in leaves:
        if type(leaf) is PerRow:
            if len(leaf) != size:
                raise Unusable(f"a list in state must have {size} rows, got {len(leaf)}")
        elif not hasattr(leaf, "shape") or not leaf.shape or leaf.shape[0] != size:
            found = f"shape {tuple(leaf.shape)}" if hasattr(leaf, "shape") else checks.shown(leaf)
            raise Unusable(
                f"state must hold arrays, tensors or lists of {size} rows, got {found}. For a list "
                "of one object per row that holds arrays, have initial_state(n) return a list of "
                "n entries in its place, or use an array of objects: np.fromiter(rows, object)"
            )
        if state_objects.holds_objects(leaf):
            state_objects.check_unshared(leaf)
    return leaves


def _nbytes(leaf: Any) -> int:
    return 0 if type(leaf) is PerRow else int(leaf.nbytes)


def _take(tree: Any, rows: Array) -> Any:
    def take(leaf: Any) -> Any:
        return PerRow(leaf[row] for row in rows) if type(leaf) is PerRow else leaf[rows]

    return trees.apply(take, tree)


def _is_jax(leaf: Any) -> bool:
    return hasattr(leaf, "at")


def _library(leaf: Any) -> Any:
    if _is_jax(leaf):
        return sys.modules["jax"].numpy
    return sys.modules["torch"] if hasattr(leaf, "detach") else np


def _detached(leaf: Any) -> Any:
    return leaf.detach() if hasattr(leaf, "detach") else leaf


def _copy(leaf: Any) -> Any:
    if type(leaf) is PerRow:
        return PerRow(leaf)
    return leaf.clone() if hasattr(leaf, "detach") else leaf.copy()


def _copy_into(memory: Recycler, leaf: Any) -> Any:
    """Copy a leaf, into recycled `memory` if it is large and not on an accelerator."""
    if _nbytes(leaf) >= LARGE and type(leaf) is np.ndarray:
        array = memory.empty(leaf.shape, leaf.dtype)
        array[...] = leaf
        return array
    if _nbytes(leaf) >= LARGE and getattr(leaf, "is_cpu", False):
        block = _library(leaf).from_numpy(memory.empty((leaf.nbytes,), np.dtype(np.uint8)))
        return block.view(leaf.dtype).view(leaf.shape).copy_(leaf)
    return _copy(leaf)


def _claim(leaf: Any, ours: set[int]) -> Any:
    """Return the leaf if it is ours, and otherwise a copy. A second claim also gets a copy."""
    if id(leaf) in ours or _is_jax(leaf):
        ours.discard(id(leaf))
        return leaf
    return _copy(leaf)


def _put(leaf: Any, positions: Array, source: Any, rows: Array, ours: set[int]) -> Any:
    if _row_shape(leaf) != _row_shape(source):
        raise PolicyError(
            "In a collector, the policy's state must have the same shapes in all trials, got rows "
            f"of {_row_shape(leaf)} and of {_row_shape(source)}. Pad it to one size."
        )
    if type(leaf) is PerRow:
        leaf = _claim(leaf, ours)
        for position, row in zip(positions, rows):
            leaf[position] = source[row]
        return leaf
    if _is_jax(leaf):  # keep the shapes fixed, since JAX compiles again for each shape
        index, mask = np.zeros(len(leaf), np.intp), np.zeros(len(leaf), bool)
        index[positions], mask[positions] = rows, True
        mask = mask.reshape(-1, *[1] * (leaf.ndim - 1))
        return _library(leaf).where(mask, source[index], leaf)
    is_all = len(rows) == len(source) and np.array_equal(rows, np.arange(len(rows)))
    values = source if is_all else source[rows]
    if not hasattr(leaf, "detach"):
        leaf = _claim(leaf, ours)
        leaf[positions] = trees.to_numpy(values)
        return leaf
    torch = _library(leaf)
    # Never write into a tensor whose old values autograd may still need.
    leaf = leaf.clone() if leaf.requires_grad else _claim(leaf, ours)
    with torch.inference_mode() if leaf.is_inference() else contextlib.nullcontext():
        leaf[positions] = torch.as_tensor(values, dtype=leaf.dtype, device=leaf.device)
    return leaf


class _Piece(NamedTuple):
    """The `rows` of `tree` are wanted at `positions`."""

    positions: Array
    tree: Any
    rows: Array


def _row_shape(leaf: Any) -> tuple[int, ...] | str:
    return "a list" if type(leaf) is PerRow else tuple(leaf.shape[1:])


def _form(tree: Any) -> str:
    """Return the structure, dtypes and row shapes of a state, as text that can be compared."""
    return repr(trees.apply(lambda leaf: f"{getattr(leaf, 'dtype', '')}{_row_shape(leaf)}", tree))


def _join(envs: Array, pieces: Sequence[_Piece], size: int) -> State:
    """Copy the pieces into a state of `size` rows. Padding rows get objects of their own."""
    first, *others = pieces
    index = np.full(size, first.rows[-1])
    index[first.positions] = first.rows
    state = State(envs, _take(first.tree, index), is_ours=True)
    for piece in others:
        state.put(piece.positions, piece.tree, piece.rows)
    if size > len(envs):
        state_objects.copy_rows(state.tree, start=len(envs))
    return state


class Regrouping:
    """Takes apart the states of the last calls (`old`), and builds those of the next calls."""

    def __init__(self, old: list[State], is_starting: Array) -> None:
        self._old = old
        self._by_envs = {state.envs.tobytes(): state for state in old}
        self._is_starting = is_starting
        self._holders = np.full(len(is_starting), -1)
        self._rows = np.zeros(len(is_starting), np.intp)
        for number, state in enumerate(old):
            self._holders[state.envs], self._rows[state.envs] = number, np.arange(len(state.envs))
        self._holders[is_starting] = -1

    def waiting(self, is_acting: Array, is_in_trial: Array) -> Iterator[State]:
        """Yield the states of envs that act later. Call this before `for_call` overwrites them."""
        for state in self._old:
            acts = is_acting[state.envs]
            rows = (is_in_trial[state.envs] & ~acts).nonzero()[0]
            if len(rows):
                yield state.part(rows) if acts.any() else state

    def for_call(
        self, envs: Array, initial_state: Callable[[int], Any], size: int | None
    ) -> Iterator[State]:
        """Yield the state of `envs`, or several if their forms differ. Each needs its own call."""
        holders, is_starting = self._holders[envs], self._is_starting[envs]
        same = self._by_envs.get(envs.tobytes())
        fits = same is not None and len(trees.leaves(same.tree)[0]) == (size or len(envs))
        if same is not None and fits and same.restart(is_starting.nonzero()[0], initial_state):
            yield same
            return
        pieces = []
        for number in sorted(set(holders.tolist()) - {-1}):
            positions, holder = (holders == number).nonzero()[0], self._old[number]
            pieces.append(_Piece(positions, holder.tree, self._rows[envs[positions]]))
        if len(positions := ((holders < 0) & ~is_starting).nonzero()[0]):
            pieces.append(_Piece(positions, None, positions))
        if len(positions := is_starting.nonzero()[0]):
            keeps_shapes = not pieces or any(map(_is_jax, trees.leaves(pieces[0].tree)))
            count = (size or len(envs)) if keeps_shapes else len(positions)
            pieces.append(_Piece(positions, initial_state(count), np.arange(len(positions))))
        forms: dict[str, list[_Piece]] = {}
        for piece in pieces:
            forms.setdefault(_form(piece.tree) if len(pieces) > 1 else "", []).append(piece)
        for alike in forms.values():
            some = envs
            if len(forms) > 1:
                chosen = np.sort(np.concatenate([piece.positions for piece in alike]))
                some = envs[chosen]
                alike = [p._replace(positions=chosen.searchsorted(p.positions)) for p in alike]
            has_arrays = trees.leaves(alike[0].tree)
            yield _join(some, alike, size or len(some)) if has_arrays else State(some, None)


def gather(states: Sequence[State], size: int, memory: Recycler) -> State:
    """Return a copy of the states in which row `i` is env `i`'s. Other rows mean nothing."""
    everyone = np.arange(size)
    if states[0].envs.tobytes() == everyone.tobytes():
        copies = trees.apply(lambda leaf: _copy_into(memory, leaf), states[0].tree)
        whole = State(everyone, copies, is_ours=True)
    else:
        pieces = [_Piece(each.envs, each.tree, np.arange(len(each.envs))) for each in states]
        whole = _join(everyone, pieces, size)
    state_objects.copy_rows(whole.tree, start=0)
    return whole
