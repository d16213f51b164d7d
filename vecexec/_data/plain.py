"""Enum members and tensors as the values that a file can hold."""

from __future__ import annotations

import enum
from typing import Any

import numpy as np

from vecexec._util import trees


def is_tensor(given: Any) -> bool:
    return hasattr(given, "__dlpack__") and not isinstance(given, np.ndarray | type)


def value(given: Any) -> Any:
    """Anything else comes back as it is."""
    if isinstance(given, enum.Enum):
        return value(given.value)
    return trees.to_numpy(given) if is_tensor(given) else given


def column(given: Any) -> Any:
    """An array of nothing but such objects becomes a numeric one, if their values stack."""
    if not isinstance(given, np.ndarray) or given.dtype != object or given.ndim != 1:
        return given
    values = list(map(value, given))
    if not values or any(new is old for new, old in zip(values, given)):
        return given
    stacked = trees.stack(values)
    return stacked if isinstance(stacked, np.ndarray) else given
