"""The functions in which Meta-World's rewards and observations spend their time, for scalars.

Each does the original's floating-point operations in the original's order, without its checks and
its arrays. For any other kind of argument, it calls the original.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np
from metaworld.utils import reward_utils
from scipy.spatial.transform import Rotation

from vecexec._util.trees import Array

_DOUBLES = {float, np.float64, int}
_FLOAT64 = np.dtype(np.float64)
_AT_MARGIN = 0.1  # the default, which every class uses
_SCALES = {
    "long_tail": float(np.sqrt(1 / _AT_MARGIN - 1)),
    "gaussian": float(np.sqrt(-2 * np.log(_AT_MARGIN))),
}


def tolerance(
    x: Any, bounds: Any = (0.0, 0.0), margin: Any = 0.0, sigmoid: str = "gaussian", **others: Any
) -> Any:
    low, high = bounds
    are_doubles = {type(x), type(margin), type(low), type(high)} <= _DOUBLES
    if are_doubles and sigmoid in _SCALES and not others and low <= high and margin > 0:
        if low <= x <= high:
            return 1.0
        scaled = float(low - x if x < low else x - high) / float(margin) * _SCALES[sigmoid]
        if scaled < 1e150:  # beyond it, Python raises where NumPy overflows
            return (
                1 / (scaled**2 + 1) if sigmoid == "long_tail" else float(np.exp(-0.5 * scaled**2))
            )
    return reward_utils.tolerance(x, bounds, margin, sigmoid, **others)


def norm(x: Any, ord: Any = None, **others: Any) -> Any:
    if type(x) is np.float64 and ord is None and not others:
        return np.float64(math.sqrt(x * x))
    is_vector = type(x) is np.ndarray and x.dtype is _FLOAT64 and x.ndim == 1
    if is_vector and not others and ord in (None, 2):
        x = x.ravel("K")  # as NumPy does, since BLAS sums in another order with gaps
        return np.float64(math.sqrt(x.dot(x)))
    return np.linalg.norm(x, ord, **others)


def hstack(parts: Any) -> Any:
    if all(type(part) is np.float64 for part in parts):
        return np.array(parts)
    is_flat = all(type(part) is np.ndarray and part.ndim == 1 for part in parts)
    return np.concatenate(parts) if is_flat else np.hstack(parts)


class _Rotation:
    """`Rotation.from_matrix(matrix).as_quat()`, by Shepperd's method."""

    def __init__(self, matrix: Array) -> None:
        self._rows = matrix.tolist()

    @classmethod
    def from_matrix(cls, matrix: Array) -> _Rotation:
        return cls(matrix)

    def as_quat(self) -> Array:
        (xx, xy, xz), (yx, yy, yz), (zx, zy, zz) = self._rows
        trace = xx + yy + zz
        largest = max(xx, yy, zz, trace)
        if xx == largest:
            x, y, z, w = 1 - trace + 2 * xx, yx + xy, zx + xz, zy - yz
        elif yy == largest:
            x, y, z, w = xy + yx, 1 - trace + 2 * yy, zy + yz, xz - zx
        elif zz == largest:
            x, y, z, w = xz + zx, yz + zy, 1 - trace + 2 * zz, yx - xy
        else:
            x, y, z, w = zy - yz, xz - zx, yx - xy, 1 + trace
        length = math.sqrt(x * x + y * y + z * z + w * w)
        return np.array((x / length, y / length, z / length, w / length))


@functools.cache
def rotation() -> Any:
    """Ours, if it gives the bits of the installed SciPy, whose compiler may round otherwise."""
    quaternions = np.random.default_rng(0).normal(size=(40, 4))
    for matrix in Rotation.from_quat(quaternions).as_matrix():
        if (_Rotation(matrix).as_quat() != Rotation.from_matrix(matrix).as_quat()).any():
            return Rotation
    return _Rotation
