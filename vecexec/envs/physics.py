"""One MuJoCo simulation, or many on `mujoco.batch`, behind the same few methods."""

from __future__ import annotations

import copy
import importlib.util
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import mujoco
import numpy as np

from vecexec._util import scaling
from vecexec._util.trees import Array

STATE = ("qpos", "qvel", "act")
_BATCH_VERSION = "3.17"

# The warnings with which MuJoCo puts a simulation back at its start. They follow each other.
_BAD = slice(int(mujoco.mjtWarning.mjWARN_BADQPOS), int(mujoco.mjtWarning.mjWARN_BADQACC) + 1)

# With these, a simulation remembers more than its state, and so needs an `MjData` of its own.
_BEYOND_THE_STATE = sum(
    int(getattr(mujoco.mjtEnableBit, name, 0)) for name in ("mjENBL_SLEEP", "mjENBL_IPC")
)


def check_batch() -> None:
    if importlib.util.find_spec("mujoco.batch") is None:
        raise ImportError(
            f"The batched robots need MuJoCo {_BATCH_VERSION} or later, got {mujoco.__version__}. "
            "Upgrade it, or use single envs: the id in place of batched(id), and "
            'vectorization_mode="sync" for make_vec.'
        )


class One:
    """`rows` are ascending indices of simulations, so here always the first."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.data = mujoco.MjData(model)
        self._nominal = copy.copy(model)
        self._values: dict[str, Any] = {}  # of the fields that tasks have scaled
        self._scratch: Any = None
        self._views: dict[str, Array] = {}
        self._warnings = self.data.warning.number[_BAD]

    def field(self, name: str) -> Array:
        """A live array of an `MjData` field, with a row for each simulation."""
        if name not in self._views:
            value = getattr(self.data, name)
            if not isinstance(value, np.ndarray):  # the time, or a count
                return np.array([value])
            self._views[name] = value[None]
        return self._views[name]

    def model_field(self, name: str) -> Array:
        """Likewise of the model, as the tasks have scaled it."""
        values: Array = getattr(self.model, name)[None]
        return values

    def clear(self, rows: Array) -> None:
        mujoco.mj_resetData(self.model, self.data)

    def forward(self, rows: Array) -> None:
        mujoco.mj_forward(self.model, self.data)

    def step(self, rows: Array, substeps: int) -> Array | None:
        """Return where a simulation has diverged or failed since it was cleared, if any has."""
        try:
            mujoco.mj_step(self.model, self.data, substeps)
        except mujoco.FatalError:
            mujoco.mj_resetData(self.model, self.data)
            return np.array([True])
        return np.array([True]) if any(self._warnings.tolist()) else None

    def is_edited(self) -> bool:
        """Whether someone has written to a field that tasks scale, since the last one did."""
        now = scaling.scaled(self.model, {}, self._values)
        return any(not np.array_equal(now[name], self._values[name]) for name in now)

    def scale(self, rows: Array, factors: Sequence[Mapping[str, Any]]) -> None:
        values = scaling.scaled(self._nominal, factors[0], self._values)
        self._values = values
        if values:
            self._scratch = self._scratch or mujoco.MjData(self.model)
            scaling.edit(self.model, values, factors[0], self._scratch)


class Many:
    """Only the `fields` can be read, as they have to be bound before the first step."""

    def __init__(self, model: Any, size: int, threads: int, fields: Iterable[str]) -> None:
        check_batch()
        from mujoco import batch

        self.model = model
        keeps_more = bool(model.opt.enableflags & _BEYOND_THE_STATE or model.nplugin)
        self._batch = batch.Batch(model, size, threads, persistent=keeps_more)
        self._expandable = batch.MODEL_FIELDS
        self._error = batch.SimulationError
        self._scaled: set[str] = set()
        self._fields = {name: self._batch.bind(name) for name in (*STATE, "ctrl", *fields)}
        self._derives = not {*STATE, "ctrl", "time"}.issuperset(self._fields)
        self._warnings = self._batch.warning[:, _BAD, 1]  # how often
        self._mask = b"?", np.empty(0, bool)  # the last rows, and their mask
        self._cleared = self._batch.state[0].copy()
        self._has_more_defaults = bool(keeps_more or model.nmocap or model.neq or model.na)

    def _ids(self, rows: Array) -> Array | None:
        """As a mask, which MuJoCo checks in a third of the time of indices."""
        if len(rows) == len(self._warnings):
            return None
        if (key := rows.tobytes()) != self._mask[0]:
            self._mask = key, np.zeros(len(self._warnings), bool)
            self._mask[1][rows] = True
        return self._mask[1]

    def field(self, name: str) -> Array:
        found: Array = self._fields[name]
        return found

    def model_field(self, name: str) -> Array:
        if not self._scaled or name not in self._expandable:
            shared = getattr(self.model, name)
            return np.broadcast_to(shared, (self._batch.nsim, *shared.shape))
        values: Array = self._batch.expand(name)
        return values

    def clear(self, rows: Array) -> None:
        if self._has_more_defaults or np.count_nonzero(self._warnings):
            self._batch.reset(self._ids(rows), stage=0)
        else:  # in a twentieth of the time. The first qpos, which a task may move, is set anyway.
            self._batch.state[rows] = self._cleared

    def forward(self, rows: Array) -> None:
        if self._derives:
            self._batch.forward(self._ids(rows))

    def step(self, rows: Array, substeps: int) -> Array | None:
        failed: Any = None
        try:
            self._batch.step(self._ids(rows), substeps)
        except self._error as error:
            failed = np.isin(rows, error.ids)
            self.clear(rows[failed])
        counts = self._warnings[rows.item(0) : rows.item(-1) + 1].tobytes()
        if counts.count(0) < len(counts):  # as `any`, quicker
            failed = self._warnings[rows].any(1) | (False if failed is None else failed)
        return failed  # type: ignore[no-any-return]

    def scale(self, rows: Array, factors: Sequence[Mapping[str, Any]]) -> None:
        names = self._scaled.union(*factors)
        if not names:
            return
        values = [scaling.scaled(self.model, each, names) for each in factors]
        arrays = {name: self._batch.expand(name) for name in names}  # which may refuse one
        self._scaled = names
        for name, array in arrays.items():
            array[rows] = [each[name] for each in values]
        self._batch.set_const(self._ids(rows))
        for row, each, given in zip(rows, values, factors):
            for name in given:
                scaling.check_kept(name, arrays[name][row], each[name])


Physics = One | Many
