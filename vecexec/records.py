"""The common kind of infos, packed in one piece: the same keys in each row, with plain numbers.

Code that runs once per step runs with cold caches, where each NumPy call costs microseconds. So
these infos travel as one string of bytes, and become arrays only at the end.
"""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from vecexec.trees import SCALARS, Array

Form = tuple[tuple[str, ...], str]  # the keys, and a `struct` code for each

_CODES = {kind: np.dtype(dtype).char for kind, dtype in SCALARS.items() if "c" not in dtype}
_STANDARD_SIZES = str.maketrans("lL", "qQ" if np.dtype("l").itemsize == 8 else "iI")


@functools.lru_cache(32)
def _packer(count: int, *signature: Any) -> tuple[Form, Callable[..., bytes]] | None:
    """From the keys of all rows, followed by the types of all values."""
    half = len(signature) // 2
    keys, types = signature[: half // count], signature[half : half + half // count]
    if not keys or signature != keys * count + types * count:
        return None
    if not all(type(k) is str and k[:1] not in "_" and t in _CODES for k, t in zip(keys, types)):
        return None
    codes = "".join(_CODES[kind] for kind in types).translate(_STANDARD_SIZES)
    return (keys, codes), struct.Struct("=" + codes * count).pack


def pack(rows: Sequence[dict[Any, Any]]) -> tuple[Form, bytearray] | None:
    """None if the rows are not of this kind."""
    for value in rows[0].values():
        if type(value) not in _CODES:
            return None
    keys: list[Any] = []
    values: list[Any] = []
    for row in rows:
        keys += row
        values += row.values()
    found = _packer(len(rows), *keys, *map(type, values))
    try:
        return found and (found[0], bytearray(found[1](*values)))
    except struct.error:  # an int of over 64 bits
        return None


@functools.lru_cache(256)
def _layout(form: Form) -> tuple[np.dtype[Any], list[tuple[str, str]]]:
    dtype = np.dtype([(key, np.dtype(code).str) for key, code in zip(*form)])
    return dtype, [(key, "_" + key) for key in form[0]]


def unpack(form: Form, count: int, data: bytearray, masks: bool) -> dict[Any, Array]:
    dtype, keys = _layout(form)
    rows, everywhere = np.ndarray(count, dtype, data), np.ndarray(count, bool, b"\1" * count)
    arrays = {}
    for key, mask_key in keys:
        arrays[key] = rows[key].copy()
        if masks:
            arrays[mask_key] = everywhere.copy()
    return arrays
