"""Checks of the user's arguments. An error names the argument, what was expected and what came."""

from __future__ import annotations

import collections
import inspect
import itertools
import math
import os
import reprlib
import traceback
import warnings
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vecexec import _os
from vecexec._util import trees

_PACKAGE = os.path.join(os.path.dirname(os.path.dirname(__file__)), "")


def warn(text: str) -> None:
    """Issue a warning that points at the user's line, and not at ours."""
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(inspect.currentframe()))
    ours = itertools.takewhile(lambda file: file.startswith(_PACKAGE), files)
    warnings.warn(text, stacklevel=len(list(ours)) + 1)


FROM_A_THREAD = (
    "Run an event loop in a thread of yours, and wait for the result in a plain def: return "
    "asyncio.run_coroutine_threadsafe(coroutine, loop).result(). Then pass "
    'workers=vecexec.ThreadPool(n) and policy_in="workers", so that n episodes wait at once'
)


def shown(value: object) -> str:
    return f"{type(value).__name__} {reprlib.repr(value)}"


def integer(name: str, value: object, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise TypeError(f"{name} must be an integer, got {shown(value)}.")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, got {value}.")
    return int(value)


def optional_integer(name: str, value: object, least: int = 1) -> int | None:
    return None if value is None else integer(name, value, least)


def number(name: str, value: object, low: float = 0.0, high: float = math.inf) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, got {shown(value)}.")
    if not low <= float(value) <= high:
        raise ValueError(f"{name} must be between {low:g} and {high:g}, got {value}.")
    return float(value)


def choice(name: str, value: object, allowed: Sequence[str]) -> None:
    if not isinstance(value, str) or value not in allowed:
        raise ValueError(f"{name} must be one of {list(allowed)}, got {shown(value)}.")


def function(name: str, value: object, form: str) -> None:
    if not callable(value):
        raise TypeError(f"{name} must be callable as {form}, got {shown(value)}.")
    synchronous(name, value)


def synchronous(name: str, value: object) -> None:
    """Refuse a function or a callable object that is defined with `async def`."""
    call = type(value).__call__
    if inspect.iscoroutinefunction(value) or inspect.iscoroutinefunction(call):
        raise TypeError(f"{name} must be an ordinary function, got an async one. {FROM_A_THREAD}.")


def sequence(name: str, value: Any, length: int | None = None, per: str = "env") -> list[Any]:
    """Return the entries of a non-empty list, tuple or array."""
    if hasattr(value, "columns"):  # going through a DataFrame gives the names of its columns
        raise TypeError(
            f"{name} must be a list, tuple or array, got a {type(value).__name__}. Pass its rows, "
            'as from to_dict("records").'
        )
    unordered = isinstance(value, str | bytes | Mapping | set | frozenset)
    if unordered or not hasattr(value, "__len__") or getattr(value, "ndim", 1) == 0:
        raise TypeError(f"{name} must be a list, tuple or array, got {shown(value)}.")
    if length is not None and len(value) != length:
        raise ValueError(f"{name} must have {length} entries, one per {per}, got {len(value)}.")
    if len(value) == 0:
        raise ValueError(f"{name} must have at least one entry, got none.")
    fits(f"{len(value):,} entries of {name}", 64 * len(value))
    return list(value)


def _as_array(value: Any) -> NDArray[Any]:
    """Convert `value` to an array. A ragged one becomes an object, which every check refuses."""
    try:
        return trees.to_numpy(value)
    except ValueError:
        return np.array(None)


def numbers(name: str, value: Any, length: int, per: str) -> NDArray[np.float64]:
    array = _as_array(value)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{name} must be a list or array of numbers, got {shown(value)}.")
    if array.shape != (length,):
        raise ValueError(f"{name} must have shape ({length},), one per {per}, got {array.shape}.")
    return array.astype(np.float64)


def mask(name: str, value: object, length: int) -> NDArray[np.bool_]:
    array = np.asarray(value)
    if array.dtype != np.bool_:
        raise TypeError(f"{name} must hold booleans, got dtype {array.dtype}.")
    if array.shape != (length,):
        raise ValueError(f"{name} must have shape ({length},), got {array.shape}.")
    return array


def indices(name: str, value: Any, length: int) -> NDArray[np.intp]:
    """Check for distinct indices below `length`, in any order. The list may be empty."""
    array = _as_array(value)
    if array.ndim != 1 or (array.dtype.kind not in "iu" and len(array)):
        raise TypeError(f"{name} must be a list or array of integers, got {shown(value)}.")
    entries = array.tolist()
    if entries and not 0 <= min(entries) <= max(entries) < length:
        outside = next(entry for entry in entries if not 0 <= entry < length)
        raise ValueError(f"{name} must be between 0 and {length - 1}, got {outside}.")
    if len(set(entries)) < len(entries):
        (repeated, _), *_ = collections.Counter(entries).most_common(1)
        raise ValueError(f"{name} must name each env at most once, got {repeated} again.")
    return array.astype(np.intp)


def options(name: str, value: object) -> None:
    if value is not None and not isinstance(value, Mapping):
        raise TypeError(f"{name} must be a dict or None, got {shown(value)}.")


def checkpoint(state: Any, kind: str, version: int) -> None:
    """Check that `state` is a checkpoint of this `kind`, and of this `version` or an older one."""
    if not isinstance(state, Mapping) or state.get("format") != kind:
        raise ValueError(f"state must come from state_dict() of a {kind}, got {shown(state)}.")
    if integer("state['version']", state.get("version")) > version:
        raise ValueError(
            f"state has format version {state['version']}, which is newer than this "
            f"release's {version}. Upgrade vecexec."
        )


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, got {shown(value)}.")
    return bool(value)


def fits(what: str, size: int) -> None:
    """Refuse a request that takes at least `size` bytes, if the machine has fewer."""
    if size > _os.memory():
        raise ValueError(
            f"{what} would take at least {size // 2**30:,} GiB, "
            f"but this machine has {_os.memory() / 2**30:.1f} GiB of memory."
        )
