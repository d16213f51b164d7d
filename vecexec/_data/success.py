"""The one rule for whether a step's info reports a success."""

from __future__ import annotations

from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np

from vecexec._data.infos import Infos
from vecexec._util import checks, trees
from vecexec._util.trees import Array

KEYS = ("success", "is_success")
_WHOLE_TASK = "task"  # robomimic's key. Its others are stages on the way, such as "grasp".


def successes_in(infos: Infos | dict[Any, Any]) -> Array | None:
    """Return for each row whether it reports a success, or None if no row has such a key."""
    found = None
    for key in KEYS:
        if (column := infos.get(key)) is not None:
            flags = _of_column(key, column)
            found = flags if found is None else found | flags
    return found


def _of_column(key: str, column: Any) -> Array:
    """A row succeeds if any of its flags is true. NaN stands for "not known", as None does."""
    if isinstance(column, dict):
        return _of_column(key, _whole_task(key, column))
    if column.dtype.kind not in "biuf":
        return np.array([_of_value(key, value) for value in column.tolist()], bool)
    if column.dtype.kind == "f":
        column = np.where(column == column, column, 0)
    return trees.any_in_row(column.astype(bool))


def _of_value(key: str, value: Any) -> bool:
    if value is None or isinstance(value, Real):
        return bool(value) and value == value
    if isinstance(value, Mapping):
        return _of_value(key, _whole_task(key, value))
    if isinstance(value, list | tuple):
        flags = [_of_value(key, each) for each in value]  # all are checked, also after a true one
        return any(flags)
    if hasattr(value, "__array__"):
        return _of_value(key, trees.to_numpy(value).tolist())
    raise _refusal(key, checks.shown(value))


def _whole_task(key: str, flags: Mapping[Any, Any]) -> Any:
    if _WHOLE_TASK not in flags:
        raise _refusal(key, f"a dict with the keys {list(flags)}")
    return flags[_WHOLE_TASK]


def _refusal(key: str, found: str) -> TypeError:
    return TypeError(
        f"The env's info {key!r} must be a flag, a list or array of flags, or a dict with the flag "
        f"{_WHOLE_TASK!r}, got {found}. Wrap the env so that it reports one flag there, or so that "
        "it uses another key."
    )
