"""Calls of MuJoCo's documented C interface, through ctypes. Envs use ctypes nowhere else.

We use the callbacks of mujoco.h and the batches of mjbatch.h, because the Python bindings fall
short in three ways. They cannot stop the profiler's clock. Their `mujoco.batch` cannot compute
forces after a step, as Gymnasium does. And it hangs a forked child that frees it.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import math
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import mujoco
import numpy as np

from vecexec import _os
from vecexec._util import scaling
from vecexec._util.trees import Array

T = TypeVar("T")

_POINTER, _INT, _TEXT = ctypes.c_void_p, ctypes.c_int, ctypes.c_char_p
_SOME = [_POINTER, _TEXT, _INT]  # the batch, the indices of some simulations, and their number
_SIGNATURES: dict[str, tuple[Any, list[Any]]] = {
    "makeBatch": (_POINTER, [_POINTER, _INT, _POINTER, _TEXT, _INT]),
    "deleteBatch": (None, [_POINTER]),
    "state": (_POINTER, [_POINTER]),
    "warning": (_POINTER, [_POINTER]),
    "status": (_POINTER, [_POINTER]),
    "output": (_POINTER, [_POINTER, _TEXT, _POINTER, _POINTER]),
    "expand": (_POINTER, [_POINTER, _TEXT, _POINTER, _POINTER]),
    "error": (_TEXT, [_POINTER, _INT]),
    "step": (_INT, [*_SOME, _INT, _INT]),
    "forward": (_INT, [*_SOME, _INT]),
    "reset": (_INT, [*_SOME, _POINTER, _INT]),
    "apply": (_INT, [*_SOME, _POINTER, _POINTER, _INT]),
    "setConst": (_INT, _SOME),
}
_NO_STAGE, _ALL_STAGES = 0, int(mujoco.mjtStage.mjSTAGE_ACC)
_OF_PHYSICS = ("passive", "control", "contactfilter", "sensor", "act_dyn", "act_gain", "act_bias")

forks = 0  # how many forks lie between the process that imported this module and this process


def _count_fork() -> None:
    global forks
    forks += 1


_os.after_fork(_count_fork)


@functools.cache
def _library() -> ctypes.CDLL:
    """Return the MuJoCo library that the Python bindings have already loaded.

    Outside Windows, its symbols are found through the bindings' own extension module.
    """
    bindings = sys.modules[mujoco.mj_step.__module__]
    return ctypes.CDLL("mujoco" if sys.platform == "win32" else bindings.__file__)


@functools.cache
def _function(name: str) -> Any:
    function = _library()[f"mjb_{name}"]
    function.restype, function.argtypes = _SIGNATURES[name]
    return function


def _callback(name: str) -> ctypes.c_void_p:
    """Return MuJoCo's global variable for the callback `name`, or an empty one if there is none."""
    try:
        return ctypes.c_void_p.in_dll(_library(), f"mjcb_{name}")
    except (OSError, ValueError):
        return ctypes.c_void_p()


_CLOCK = _callback("time")
CALLBACKS = list(map(_callback, _OF_PHYSICS))  # each is true if the user has installed it


def unclocked(function: Callable[..., T], *args: Any) -> T:
    """Call a function that steps simulations, while MuJoCo's profiler has no clock.

    The bindings install a clock, which each `mj_step` reads dozens of times. That takes up to a
    quarter of the step, and changes nothing but `MjData.timer`. A user's own clock keeps running.
    """
    installed = _CLOCK.value
    if installed is None or mujoco.get_mjcb_time() is not None:
        return function(*args)
    try:
        _CLOCK.value = None
        return function(*args)
    finally:
        if _CLOCK.value is None:  # or else someone has installed another meanwhile
            _CLOCK.value = installed


@contextlib.contextmanager
def without_callbacks() -> Iterator[None]:
    """Remove the user's callbacks for a while, to repeat steps from before they were installed."""
    installed = [(each, each.value) for each in CALLBACKS if each]
    try:
        for each, _ in installed:
            each.value = None
        yield
    finally:
        for each, value in installed:
            each.value = value


def has_batches() -> bool:
    try:
        return hasattr(_library(), "mjb_apply")
    except OSError:
        return False


class SimulationError(RuntimeError):
    """MuJoCo has raised an error in the simulations `rows`. The others have run."""

    rows: Array


class _Memory:
    """Frees a batch once no array views its memory any more.

    A forked child does not free it, since it would wait for threads that only the parent has.
    """

    def __init__(self, address: int) -> None:
        weakref.finalize(self, self._free, address, forks).atexit = False

    @staticmethod
    def _free(address: int, its_forks: int) -> None:
        if its_forks == forks:
            _function("deleteBatch")(address)

    def view(self, address: int | None, shape: tuple[int, ...], dtype: Any) -> Array:
        span: Any = ctypes.c_char * (math.prod(shape) * np.dtype(dtype).itemsize)
        span = span.from_address(address or 0)
        span.memory = self
        return np.ndarray(shape, dtype, span)


class Batch:
    """MuJoCo's batch of `size` simulations of a copy of `model`, which run on `threads` threads.

    With `keeps_data`, each simulation has an `MjData` of its own. Otherwise, only its `state` lasts
    from call to call. In all methods, `rows` are indices of simulations, in ascending order.
    """

    def __init__(self, model: Any, size: int, threads: int, keeps_data: bool) -> None:
        message, config = ctypes.create_string_buffer(1000), (_INT * 2)(threads, keeps_data)
        self._address = _function("makeBatch")(model._address, size, config, message, len(message))
        if not self._address:
            raise ValueError(message.value.decode())
        self._memory, self._forks = _Memory(self._address), forks
        self._model, self._size = model, size
        self._example = mujoco.MjData(model)
        self._everyone = np.arange(size, dtype=np.int32).tobytes()
        width = mujoco.mj_stateSize(model, mujoco.mjtState.mjSTATE_INTEGRATION)
        self.state = self._view("state", (width,), np.float64)
        self.warnings = self._view("warning", (int(mujoco.mjtWarning.mjNWARNING), 2), np.int32)
        self._status = self._view("status", (), np.int32)

    def _view(self, function: str, shape: tuple[int, ...], dtype: Any) -> Array:
        return self._memory.view(_function(function)(self._address), (self._size, *shape), dtype)

    def bind(self, name: str) -> Array:
        """Return a live array of a field of `MjData`. Writing to it acts only on the state."""
        example = getattr(self._example, name)
        part = getattr(mujoco.mjtState, f"mjSTATE_{name.upper()}", None)
        if part is None:
            return self._field("output", name, example)
        start = mujoco.mj_stateSize(self._model, int(part) - 1)  # of the parts before it
        columns = self.state[:, start : start + np.size(example)]
        return columns.reshape(self._size, *np.shape(example))

    def expand(self, name: str) -> Array:
        """Give each simulation its own copy of a field of the model, and return a live array."""
        return self._field("expand", name, scaling.read(self._model, name))

    def _field(self, function: str, name: str, example: Any) -> Array:
        count, width = _INT(-1), _INT()
        sizes = ctypes.byref(count), ctypes.byref(width)
        address = _function(function)(self._address, name.encode(), *sizes)
        example = np.asarray(example, np.int32 if type(example) is int else None)
        if example.size and (not address or count.value * width.value != example.nbytes):
            raise ValueError(f"A batch cannot keep {name} for each of its simulations.")
        return self._memory.view(address, (self._size, *example.shape), example.dtype)

    def step(self, rows: Array, substeps: int) -> None:
        unclocked(self._run, "step", rows, substeps, _NO_STAGE)

    def compute_forces(self, rows: Array) -> None:
        """Run `mj_rnePostConstraint`. The batch must have been made with `keeps_data`."""
        self._run("apply", rows, _library().mj_rnePostConstraint, None, 0)
        self._run("forward", rows, _NO_STAGE)  # which only copies the bound fields out

    def forward(self, rows: Array) -> None:
        self._run("forward", rows, _ALL_STAGES)

    def reset(self, rows: Array) -> None:
        self._run("reset", rows, None, _NO_STAGE)

    def set_const(self, rows: Array) -> None:
        self._run("setConst", rows)

    def _run(self, function: str, rows: Array, *args: Any) -> None:
        if self._forks != forks:
            raise RuntimeError("A batch of robots cannot run in a fork. Build it in this process.")
        if any(CALLBACKS):
            _refuse_python_callbacks()
        ids = self._everyone if len(rows) == self._size else rows.astype(np.int32).tobytes()
        if _function(function)(self._address, ids, len(rows), *args):
            failed = rows[self._status[rows] != 0]
            error = SimulationError(_function("error")(self._address, int(failed[0])).decode())
            error.rows = failed
            raise error


def _refuse_python_callbacks() -> None:
    for name in _OF_PHYSICS:
        callback = getattr(mujoco, f"get_mjcb_{name}")()
        if callback is not None and not hasattr(callback, "argtypes"):
            raise ValueError(f"mjcb_{name} must be a C function for a batch, got {callback}.")
