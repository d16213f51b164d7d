"""The two things that we need of MuJoCo's documented C interface, as its Python bindings lack them.

They are the profiler's clock, `mjcb_time` in mujoco.h, and `mjb_apply` in mjbatch.h. This is the
only ctypes that envs may use.
"""

from __future__ import annotations

import ctypes
import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import mujoco
import numpy as np

from vecexec._util.trees import Array

T = TypeVar("T")

_POINTER, _INT, _TEXT = ctypes.c_void_p, ctypes.c_int, ctypes.c_char_p
_SOME_ROWS = [_POINTER, _TEXT, _INT]  # the batch, the indices of simulations, and their number
_SIGNATURES: dict[str, tuple[Any, list[Any]]] = {
    "mjb_makeBatch": (_POINTER, [_POINTER, _INT, _POINTER, _TEXT, _INT]),
    "mjb_deleteBatch": (None, [_POINTER]),
    "mjb_state": (_POINTER, [_POINTER]),
    "mjb_output": (_POINTER, [_POINTER, _TEXT, _POINTER, _POINTER]),
    "mjb_expand": (_POINTER, [_POINTER, _TEXT, _POINTER, _POINTER]),
    "mjb_error": (_TEXT, [_POINTER, _INT]),
    "mjb_step": (_INT, [*_SOME_ROWS, _INT, _INT]),
    "mjb_forward": (_INT, [*_SOME_ROWS, _INT]),
    "mjb_reset": (_INT, [*_SOME_ROWS, _POINTER, _INT]),
    "mjb_apply": (_INT, [*_SOME_ROWS, _POINTER, _POINTER, _INT]),
    "mjb_setConst": (_INT, _SOME_ROWS),
}


@functools.cache
def _library() -> ctypes.CDLL:
    """The one that the bindings have loaded. Outside Windows, it is found through one of them."""
    bindings = sys.modules[mujoco.mj_step.__module__]
    return ctypes.CDLL("mujoco" if sys.platform == "win32" else bindings.__file__)


@functools.cache
def _clock() -> ctypes.c_void_p:
    try:
        return ctypes.c_void_p.in_dll(_library(), "mjcb_time")
    except (OSError, ValueError):
        return ctypes.c_void_p()  # which stands for a clock that never runs


def unclocked(function: Callable[..., T], *args: Any) -> T:
    """Call a function that steps simulations, while MuJoCo's profiler has no clock.

    The bindings install a clock, which each `mj_step` reads dozens of times. That takes up to a
    quarter of the step, and changes nothing but `MjData.timer`. A user's own clock keeps running.
    """
    clock = _clock()
    installed = clock.value
    if installed is None or mujoco.get_mjcb_time() is not None:
        return function(*args)
    try:
        clock.value = None
        return function(*args)
    finally:
        if clock.value is None:  # or else someone has installed another meanwhile
            clock.value = installed
