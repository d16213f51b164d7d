"""One MuJoCo simulation (`One`) or a batch of them (`Many`), behind the same few methods.

In all methods, `rows` are the indices of some simulations, in ascending order.
"""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import mujoco
import numpy as np

from vecexec._util import libmujoco, model_checks, scaling, trees
from vecexec._util.trees import Array

STATE = ("qpos", "qvel", "act")
_BATCH_VERSION = "3.17"
_WHOLE_STATE = mujoco.mjtState.mjSTATE_INTEGRATION

# The warnings with which MuJoCo puts a simulation back at its start. Their ids are adjacent.
_BAD = slice(int(mujoco.mjtWarning.mjWARN_BADQPOS), int(mujoco.mjtWarning.mjWARN_BADQACC) + 1)

_BEYOND_THE_STATE = sum(
    int(getattr(mujoco.mjtEnableBit, name, 0)) for name in ("mjENBL_SLEEP", "mjENBL_IPC")
)


def check_batch() -> None:
    """Raise an `ImportError` if the installed MuJoCo cannot run batches."""
    if not libmujoco.has_batches():
        raise ImportError(
            f"The batched robots need MuJoCo {_BATCH_VERSION} or later, got {mujoco.__version__}. "
            "Upgrade it, or use single envs: the id in place of batched(id), and "
            'vectorization_mode="sync" for make_vec.'
        )


def keeps_more(model: Any) -> bool:
    """Return whether a simulation of `model` remembers more than its state from step to step."""
    return bool(model.opt.enableflags & _BEYOND_THE_STATE or model.nplugin)


class One:
    """A single simulation, whose arrays look like those of a batch with one row."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.data = mujoco.MjData(model)
        self._nominal = copy.copy(model)
        self._values: dict[str, Any] = {}  # of the fields that tasks have scaled
        self._scratch: Any = None
        self._views: dict[str, Array] = {}
        self._warnings = self.data.warning.number[_BAD]

    def field(self, name: str) -> Array:
        """Return a view of a field of `MjData`, with a row for each simulation."""
        if name not in self._views:
            value = getattr(self.data, name)
            if not isinstance(value, np.ndarray):  # the time, or a count
                return np.array([value])
            self._views[name] = value[None]
        return self._views[name]

    def model_field(self, name: str) -> Array:
        """Return a view of a field of the model, as the task has scaled it, with one row."""
        values: Array = getattr(self.model, name)[None]
        return values

    def clear(self, rows: Array) -> None:
        mujoco.mj_resetData(self.model, self.data)

    def forward(self, rows: Array) -> None:
        mujoco.mj_forward(self.model, self.data)

    def step(self, rows: Array, controls: Array, substeps: int) -> Array | None:
        """Step, and return a mask of the rows that have diverged or failed, or None if none has."""
        self.field("ctrl")[:] = controls
        try:
            mujoco.mj_step(self.model, self.data, substeps)
        except mujoco.FatalError:
            mujoco.mj_resetData(self.model, self.data)
            return np.array([True])
        return np.array([True]) if any(self._warnings.tolist()) else None

    def is_edited(self) -> bool:
        """Return whether other code has written to a scaled field since the last task."""
        return any(
            not np.array_equal(scaling.read(self.model, name), value)
            for name, value in self._values.items()
        )

    def scale(self, rows: Array, factors: Sequence[Mapping[str, Any]]) -> None:
        """Scale fields of the model from their nominal values, and undo the earlier factors."""
        values = scaling.scaled(self._nominal, factors[0])
        scaling.check_may_differ(self._nominal, values)
        undo = {name: scaling.read(self._nominal, name) for name in self._values}
        if values or undo:
            self._scratch = self._scratch or mujoco.MjData(self.model)
            scaling.edit(self.model, values, undo, self._scratch)
        self._values = undo | values


class Many:
    """A batch of simulations that run on MuJoCo's own threads.

    Only the state, the controls and the named `fields` of `MjData` can be read, since MuJoCo must
    know them before the first step. With `with_forces`, each step ends with `mj_rnePostConstraint`,
    as a step of Gymnasium's envs does.
    """

    def __init__(
        self, model: Any, size: int, threads: int, fields: Iterable[str], with_forces: bool = False
    ) -> None:
        check_batch()
        self.model = model
        self._with_forces = with_forces
        keeps_data = with_forces or keeps_more(model)
        self._batch = libmujoco.Batch(model, size, threads, keeps_data)
        self._size = size
        self._scaled: set[str] = set()
        self._fields = {name: self._batch.bind(name) for name in (*STATE, "ctrl", *fields)}
        self._derived = self._fields.keys() - {*STATE, "ctrl", "time"}
        self._warnings = self._batch.warnings[:, _BAD, 1]  # how often
        self._cleared = self._batch.state[0].copy()
        self._before_step = self._batch.state.copy()
        self._has_more_defaults = bool(keeps_data or model.nmocap or model.neq or model.na)

    def field(self, name: str) -> Array:
        found: Array = self._fields[name]
        return found

    def model_field(self, name: str) -> Array:
        if self._scaled:
            with contextlib.suppress(ValueError):  # all simulations share it
                return self._batch.expand(name)
        shared = getattr(self.model, name)
        return np.broadcast_to(shared, (self._size, *shared.shape))

    def clear(self, rows: Array) -> None:
        if self._has_more_defaults or np.count_nonzero(self._warnings):
            self._batch.reset(rows)
        else:
            # This takes a twentieth of the time. It ignores a task's qpos0, but the caller sets
            # qpos anyway.
            self._batch.state[trees.index_of(rows)] = self._cleared

    def forward(self, rows: Array, with_forces: bool = False) -> None:
        if self._derived:
            self._batch.forward(rows)
        if with_forces and self._with_forces:
            self._batch.compute_forces(rows)

    def advance(self, rows: Array, controls: Array, substeps: int) -> None:
        """Step as `step` does, but raise if a simulation fails, and ignore one that diverges."""
        which = ... if len(rows) == self._size else trees.index_of(rows)
        self._fields["ctrl"][which] = controls
        self._before_step[which] = self._batch.state[which]
        self._batch.step(rows, substeps)
        if self._with_forces:
            self._batch.compute_forces(rows)

    def step(self, rows: Array, controls: Array, substeps: int) -> Array | None:
        failed: Any = None
        try:
            self.advance(rows, controls, substeps)
        except libmujoco.SimulationError as error:
            failed = np.isin(rows, error.rows)
            self.clear(rows[failed])
        counts = self._warnings[rows.item(0) : rows.item(-1) + 1].tobytes()
        if counts.count(0) < len(counts):  # a quicker test for any warning
            failed = self._warnings[rows].any(1) | (False if failed is None else failed)
        return failed  # type: ignore[no-any-return]

    def scale(self, rows: Array, factors: Sequence[Mapping[str, Any]]) -> None:
        self.edit(rows, [scaling.scaled(self.model, each) for each in factors])

    def edit(self, rows: Array, values: Sequence[Mapping[str, Any]]) -> None:
        """Set fields of each row's model. Fields of earlier edits become nominal again."""
        names = self._scaled.union(*values)
        if not names:
            return
        for each in values:
            scaling.check_may_differ(self.model, each)
            model_checks.check(self.model, each)
        arrays = {name: self._batch.expand(name) for name in names}  # which may refuse one
        self._scaled = names
        nominal = {name: scaling.read(self.model, name) for name in names}
        for name, array in arrays.items():
            array[rows] = [each.get(name, nominal[name]) for each in values]
        self._derive(rows)
        for row, each in zip(rows, values):
            for name, value in each.items():
                scaling.check_kept(name, arrays[name][row], value, nominal[name])

    @functools.cached_property
    def _rows_to_keep(self) -> dict[str, Array]:
        return scaling.rows_to_keep(copy.copy(self.model), mujoco.MjData(self.model))

    def _derive(self, rows: Array) -> None:
        """Run `mj_setConst`, and keep what `scaling.edit` keeps in a single simulation."""
        kept = {name: np.ix_(rows, mask) for name, mask in self._rows_to_keep.items()}
        saved = {name: self._batch.expand(name)[index] for name, index in kept.items()}
        self._batch.set_const(rows)
        for name, index in kept.items():
            self._batch.expand(name)[index] = saved[name]

    def copy_to(
        self, row: int, model: Any, data: Any, substeps: int, with_forces: bool = False
    ) -> None:
        """Make `data` what it would be if it had run the simulation of `row`.

        After a step, MuJoCo's derived fields are those from before the last substep. They cannot be
        computed from the final state, so the last step is taken again.
        """
        state = self._batch.state[row]
        has_stepped = state[0] > 0  # the time
        mujoco.mj_setState(
            model, data, self._before_step[row] if has_stepped else state, _WHOLE_STATE
        )
        if has_stepped:
            mujoco.mj_step(model, data, substeps)
        else:
            mujoco.mj_forward(model, data)
        if has_stepped and with_forces:
            mujoco.mj_rnePostConstraint(model, data)
        # A task may have changed the model since that step.
        mujoco.mj_setState(model, data, state, _WHOLE_STATE)
        for name in self._derived:
            setattr(data, name, self._fields[name][row])


Physics = One | Many


def get_states(physics: Physics, rows: Array) -> Array:
    """Return a row for each of `rows` with the state that `vecexec.states.get_mujoco` gives."""
    return np.concatenate([physics.field(name)[rows] for name in STATE], 1)


def set_states(physics: Physics, rows: Array, states: Array) -> None:
    cuts = np.cumsum([physics.model.nq, physics.model.nv])
    for name, values in zip(STATE, np.split(states, cuts, 1)):
        physics.field(name)[rows] = values
