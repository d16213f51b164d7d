"""A block of ordinary envs, stepped by a Python loop."""

from __future__ import annotations

import operator
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from vecexec import checks, seeding, trees
from vecexec.engine import compat, tripwire
from vecexec.engine.block import Block, Description, Edit, check_shapes, shapes
from vecexec.engine.board import Board
from vecexec.engine.cloning import Cloner
from vecexec.engine.recipe import Hooks
from vecexec.errors import USER_ERRORS
from vecexec.layout import Layout, Leaf, Unusable
from vecexec.table import Columns, Table
from vecexec.trees import IMMUTABLE, Array
from vecexec.wire import loads
from vecexec.workers.host import BEATS, PULSE

INIT_STATE = "init_state"  # the reset option that carries one
STATE = "vecexec.state"  # the info key under which a step's starting state travels


def _spaces(env: Any) -> tuple[Any, Any]:
    names = ("observation_space", "action_space")
    observations, actions = (compat.space(getattr(env, name, None)) for name in names)
    return observations, actions


def _bind(env: Any, hooks: Hooks) -> tuple[compat.Reset, compat.Step]:
    reset, step = compat.bind(env)
    init_state, get_state = hooks.init_state, hooks.get_state

    def reset_to_state(seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        if not options or INIT_STATE not in options or not callable(init_state):
            return reset(seed=seed, options=options)
        state = options.pop(INIT_STATE)
        _, info = reset(seed=seed, options=options or None)
        return init_state(env, state), info

    def step_from_state(action: Any) -> Any:
        assert get_state is not None
        state = np.array(get_state(env))
        *result, info = step(action)
        return *result, {**(info or {}), STATE: state}

    return reset_to_state if init_state else reset, step_from_state if get_state else step


def _copy_info(info: Any) -> dict[Any, Any]:
    if type(info) is not dict and not isinstance(info, Mapping):
        raise Unusable(f"the info must be a dict, got {checks.shown(info)}")
    copied = {**info}
    try:
        for key, value in info.items():
            if type(value) not in IMMUTABLE:
                copied[key] = trees.snapshot(value)
    except Exception as error:
        raise Unusable(f"info[{key!r}] cannot be pickled ({error})") from error
    return copied


def _scalar(reward: Any) -> float:
    array = trees.to_numpy(reward)
    if array.size != 1 or array.dtype.kind not in "biuf":
        raise Unusable(f"the reward must be one number, got {checks.shown(reward)}")
    return float(array.item())


class _Row:
    """Stores an observation of any kind with `row[:] = value`, as a memoryview does flat ones."""

    def __init__(self, layout: Layout, board: Board, row: int) -> None:
        self._row = row
        self._targets = [
            (leaf, array, leaf.path, np.dtype(leaf.dtype.str), leaf.row_shape, _exact_types(leaf))
            for leaf, array in zip(layout.leaves, board.observations)
        ]

    def __setitem__(self, _: slice, observation: Any) -> None:
        row = self._row
        for leaf, array, path, dtype, shape, exact in self._targets:
            value = observation
            try:
                for name in path:
                    value = value[name]
            except (LookupError, TypeError):
                leaf.find(observation, "the observation")  # raises, with the explanation
            if type(value) not in exact or (
                shape and (value.shape != shape or value.dtype is not dtype)
            ):
                value = leaf.observed(value)
            array[row] = value


def _exact_types(leaf: Leaf) -> tuple[type, ...]:
    """The types that may need no converting."""
    if leaf.dtype.hasobject:
        return ()
    if leaf.shape:
        return (np.ndarray,)
    return (leaf.dtype.type, int) if leaf.dtype == np.int64 else (leaf.dtype.type,)


class Singles(Block):
    def build(self, key: int) -> Description:
        self._shapes: list[Any] = []
        self._owners: dict[int, int] = {}
        warnings = []
        for row, index in enumerate(self.share):
            self.new_stream(seeding.child(key, index))
            with self.calling(row, "its factory"):
                self._hooks = self.recipe.hooks.open()
                maker, env = self.recipe.maker(index), self._make(row)
                self.envs.append(env)
                self._shapes.append(shapes(*_spaces(env)))
                warnings += self.limit_warnings(compat.time_limit(env))
                if isinstance(maker, Cloner) and (row == 0 or maker is not self.recipe.maker(0)):
                    warnings += maker.complaints(env)
            if row == 0:
                size = Board.size(Layout(_spaces(env)[0]), self.recipe.size)
                checks.fits(f"The observations of {self.recipe.size:,} envs", size)
        first = self.envs[0]
        with self.calling(0, "describing itself"):
            metadata = dict(getattr(first, "metadata", None) or {})
            facts = trees.snapshot((*_spaces(first), metadata, getattr(first, "render_mode", None)))
        return Description._make((*facts, self._shapes, warnings))

    def _make(self, row: int) -> Any:
        env = self.recipe.registrations.build(self.recipe.maker(self.share[row]))
        self._claim(row, env)
        return env

    def _claim(self, row: int, env: Any) -> None:
        if not (hasattr(env, "step") and hasattr(env, "reset")):
            raise Unusable(f"expected an env with reset and step, got {checks.shown(env)}")
        other = self._owners.get(id(inner := list(compat.layers(env))[-1]), row)
        if other != row and any(inner is layer for layer in compat.layers(self.envs[other])):
            raise Unusable(
                f"it is the same object as env {self.share[other]}. Each call must make a new env"
            )
        self._owners[id(inner)] = row

    def attach(self, board: Board, observations: Layout, actions: Layout) -> None:
        super().attach(board, observations, actions)
        self._rewards: Any = memoryview(board.rewards.data)
        self._tripwire = tripwire.Tripwire() if tripwire.works() else None
        self._progress: tuple[list[Any], Any] = [], None  # the slots to step, and those ahead
        # Per env: its row, the stream to install if any, its step, and where its observation goes.
        self._slots: list[Any] = [None] * len(self.envs)
        self._resets: list[Any] = [None] * len(self.envs)
        for row in range(len(self.envs)):
            self._wire(row)

    def _wire(self, row: int, flat: bool = True) -> None:
        leaves = self.observations.leaves
        out: Any
        if flat and self.observations.simple and len(leaves[0].row_shape) == 1:
            out = self.board.observations[0][row].data  # checks shape and dtype in C
        else:
            out = _Row(self.observations, self.board, row)
        if self.share[row] > 0:  # the first env keeps Gymnasium's warnings
            compat.bypass_checks(self.envs[row])
        self._resets[row], step = _bind(self.envs[row], self._hooks)
        self._slots[row] = [row, None if self._tripwire else self.streams[row], step, out]

    def _store(self, row: int, observation: Any) -> None:
        """The slow way, for values that need converting."""
        if not isinstance(self._slots[row][3], _Row):
            self._wire(row, flat=False)
        self._slots[row][3][:] = observation

    def edit(self, edits: Sequence[Edit], reseed: bool) -> list[int]:
        swapped = []
        for row, name, data in edits:
            with self.calling(row, "set_task" if name is None else f"setting {name}"):
                if reseed:
                    seeding.reseed_global(zlib.crc32(data))
                env, value = self.envs[row], loads(data)
                if name is not None:
                    compat.set_attribute(env, name, value)
                other = self._set_task(env, value) if name is None else None
                if other is None or other is env:
                    if name is not None or self._hooks.set_task is not None:
                        self._wire(row)  # it may have another `step` now
                    continue
                usable = None
                try:
                    self._claim(row, other)
                    found = shapes(*_spaces(other))
                    usable = other if found == self._shapes[row] else None
                finally:  # the hook may have closed the old env, so we cannot fall back on that
                    self.envs[row] = self._make(row) if usable is None else usable
                    self._wire(row)
                    self.first_seeds[row] = int(np.random.randint(2**32, dtype=np.uint32))
            check_shapes(found, self._shapes[row], self.share[row], "the env that it replaces")
            swapped.append(row)
        return swapped

    def _set_task(self, env: Any, task: Any) -> Any:
        if self._hooks.set_task is not None:
            return self._hooks.set_task(env, task)
        owner = compat.owner(env, "set_task")
        if owner is None:
            raise AttributeError(
                f"{env} has no set_task, nor has any env under it. Pass set_task=hook, where "
                "hook(env, task) applies a task: vecexec.tasks.set_attributes, for example."
            )
        owner.set_task(task)
        return None

    def _table(self, rows: Sequence[int], infos: dict[int, Any], raw: bool) -> Columns:
        each = list(infos.values()) if len(infos) == len(rows) else [infos.get(i, {}) for i in rows]
        return (Table.opaque(each) if raw else Table.of_rows(each)).columns

    def reset(self, rows: list[int], seeds: Sequence[Any], options: Sequence[Any]) -> Columns:
        infos, row, cells = {}, 0, PULSE.cells
        callers = seeding.installed()
        try:
            for row, seed, given, cells[BEATS] in zip(rows, seeds, options, PULSE.counter):
                seeding.install(self.streams[row])
                if seed is not None:
                    seeding.reseed_global(seed)
                result = self._resets[row](seed=seed, options=given)
                if not isinstance(result, tuple) or len(result) != 2:
                    raise Unusable(f"expected (observation, info), got {checks.shown(result)}")
                try:
                    self._slots[row][3][:] = result[0]
                except Exception:
                    self._store(row, result[0])
                if result[1]:
                    infos[row] = _copy_info(result[1])
        except USER_ERRORS as error:
            raise self.blame(row, "reset", error) from error
        finally:
            seeding.install(callers)
        return self._table(rows, infos, False) if infos else {}

    def _trip(self) -> None:
        """The env that is stepping uses `np.random`. From now on, install every env's stream."""
        slots, ahead = self._progress
        seeding.install(self.streams[slots[-1 - operator.length_hint(ahead)][0]])
        self._tripwire = None
        for slot, stream in zip(self._slots, self.streams):
            slot[1] = stream

    def step(
        self, rows: Array | None, actions: list[Array], raw_infos: bool
    ) -> tuple[Columns, list[int]]:
        # The hot loop of the library: every name is local, and rare cases cost a branch.
        slots = self._slots if rows is None else [self._slots[row] for row in rows.tolist()]
        install, cells, rewards, wire = seeding.install, PULSE.cells, self._rewards, self._tripwire
        infos, ended, row, ahead = {}, [], 0, iter(slots)
        each = actions[0] if self.actions.simple else self.actions.rows(actions)
        callers = seeding.installed()
        try:
            if wire is not None:
                self._progress = slots, ahead
                install(wire.stand_in)
                wire.on_trip = self._trip
            for (row, stream, step, out), action, cells[0] in zip(ahead, each, PULSE.counter):
                if stream is not None:
                    install(stream)
                observation, reward, terminated, truncated, info = step(action)
                try:
                    out[:] = observation
                    rewards[row] = reward
                except Exception:
                    self._store(row, observation)
                    rewards[row] = _scalar(reward)
                if terminated or truncated:
                    self.board.terminated[row] = bool(terminated)
                    self.board.truncated[row] = bool(truncated)
                    ended.append(row)
                if info:
                    infos[row] = {**info}
                    for value in info.values():
                        if type(value) not in IMMUTABLE:
                            infos[row] = _copy_info(info)
                            break
        except USER_ERRORS as error:
            raise self.blame(row, "step", error) from error
        finally:
            if wire is not None:
                wire.on_trip = None
            install(callers)
        if not infos:
            return {}, ended
        return self._table(
            range(len(slots)) if rows is None else rows.tolist(), infos, raw_infos
        ), ended
