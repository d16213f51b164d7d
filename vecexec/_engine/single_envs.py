"""The back end of a shard whose envs are ordinary ones, which a Python loop steps one by one."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from vecexec._code.walk import Walk
from vecexec._data.flat_space import FlatSpace, Unusable
from vecexec._data.infos import DictPacker, InfoPacker, Infos
from vecexec._engine import episode_statistics
from vecexec._engine.buffers import Results
from vecexec._engine.envs import Envs, Rows, Seeds, note_if_different
from vecexec._engine.hooks import TaskGuard
from vecexec._engine.messages import Description, Edit, Frozen, thaw
from vecexec._engine.phases import Phased, has_phases, run_phases
from vecexec._engine.spaces import Spaces
from vecexec._globals import registry
from vecexec._random import seeding, wrapper
from vecexec._random.sources import sources_of
from vecexec._random.streams import Source, Streams, process_wide
from vecexec._util import checks, generators, gym_compat, trees
from vecexec._util.codegen import FunctionWriter
from vecexec._util.heartbeat import BEATS, HEARTBEAT, in_worker
from vecexec._util.trees import Array
from vecexec.errors import USER_ERRORS, DrawnTask, EnvError

_ALL = slice(None)
_METHODS = ("reset", "step", "set_task", "reset_task", "close")


class _Slot:
    """What the step and reset loops need to know about one env."""

    __slots__ = ("env", "guard", "row", "view")

    def __init__(self, row: int, env: Any, view: Any) -> None:
        self.row = row
        self.env = env  # adapted, so that it has Gymnasium's `reset` and `step`
        self.view = view  # its row of the observations, or None if it needs the general writer
        self.guard: TaskGuard | None = None  # set once the env has a task


class SingleEnvs(Envs):
    def step(
        self, rows: Array | None, actions: list[Array], raw_infos: bool
    ) -> tuple[Infos | None, Rows]:
        # This is the hottest loop of the library, so it uses local names and inlines its work.
        chosen = self._all if rows is None else rows.tolist()
        slots = self._slots if rows is None else map(self._slots.__getitem__, chosen)
        each_action: Any = actions[0] if self._simple_actions else self.actions.rows(actions)
        if self._phased:
            each_action = list(each_action)  # so that `step` gets the same objects
            run_phases(self._phased, chosen, each_action, self.blame)
        packer = self._dict_packer if raw_infos else self._step_packer
        rewards, pack = self._rewards, packer.pack
        heartbeat, ticks, watched = HEARTBEAT.cells, HEARTBEAT.ticks, self._in_worker
        ended, infos = [], {}
        for slot, action in zip(slots, each_action):
            try:
                if watched:
                    heartbeat[BEATS] = next(ticks)
                row = slot.row
                observation, reward, terminated, truncated, info = slot.env.step(action)
                try:
                    if slot.view is None:
                        self._write(row, observation)
                    else:
                        slot.view[_ALL] = observation
                    rewards[row] = reward
                except Exception:
                    self._convert(slot, observation)
                    rewards[row] = as_reward(reward)
                if terminated or truncated:
                    self._terminated[row] = terminated
                    self._truncated[row] = truncated
                    self._done[row] = True
                    ended.append(row)
                if info:
                    infos[row] = pack(info)
            except USER_ERRORS as error:
                self.fail(slot.row, self.blame(slot.row, "step", error, self._hint(actions, error)))
        return packer.finish(infos, chosen) if infos else None, ended

    def _hint(self, actions: list[Array], error: BaseException) -> str:
        """Return a hint if an `assert space.contains(action)` may have failed on the dtype."""
        for leaf, array in zip(self.actions.leaves, actions):
            if isinstance(error, AssertionError) and not np.can_cast(array.dtype, leaf.dtype):
                return f", on an action of {array.dtype} where its space has {leaf.dtype}"
        return ""

    def reset(self, rows: Rows, seeds: Seeds, options: Sequence[Any]) -> Infos | None:
        infos = {}
        rows = rows if isinstance(rows, list) else rows.tolist()
        seeds = seeds.tolist() if isinstance(seeds, np.ndarray) else seeds
        for row, seed, given in zip(rows, seeds, options):
            try:
                if self._in_worker:
                    HEARTBEAT.cells[BEATS] = next(HEARTBEAT.ticks)
                slot = self._slots[row]
                result = slot.env.reset(seed=seed, options=given)
                if not isinstance(result, tuple) or len(result) != 2:
                    raise Unusable(f"expected (observation, info), got {checks.shown(result)}")
                observation, info = result
                try:
                    if slot.view is None:
                        self._write(row, observation)
                    else:
                        slot.view[_ALL] = observation
                except Exception:
                    self._convert(slot, observation)
                if info:
                    infos[row] = self._reset_packer.pack(info)
                if slot.guard is not None:
                    slot.guard.check()
            except USER_ERRORS as error:
                self.fail(row, self.blame(row, "reset", error))
        if self._new_tasks:  # some envs apply a task only in their next reset
            for row in sorted(self._new_tasks.intersection(rows) - self.failures.keys()):
                self._note_spaces(row)
                self._new_tasks.remove(row)
        return self._reset_packer.finish(infos, rows) if infos else None

    def _convert(self, slot: _Slot, observation: Any) -> None:
        """Store the observation with the general writer, which this env uses from now on."""
        slot.view = None
        self._write(slot.row, observation)

    def build(self, key: int) -> Description:
        self._outlines: list[Any] = []
        self._new_tasks: set[int] = set()  # rows that have not been reset under their task yet
        self._task_streams = Streams(Source.NOTHING)  # for `set_task`, in any env
        self._owners: dict[int, int] = {}  # rows, by the id of their innermost env
        warnings = []
        spaces_from: dict[int, Spaces] = {}
        for row, index in enumerate(self.share):
            self.construct(row, key, functools.partial(self._make, row))
            with self.calling(row, "describing itself"):
                env = self.envs[row]
                if Source.SPACES in self.streams[row].sources:
                    wrapper.unshare_spaces(env)
                spaces = Spaces.of(env)
                self._outlines.append(spaces.outlines())
                note_if_different(spaces_from, index, spaces)
                warnings += self.limit_warnings(gym_compat.time_limit(env))
            if row == 0:  # before the others are built
                Results.check_size(FlatSpace(spaces.observation), self.factory.size)
        first, self._hooks = self.envs[0], self.factory.hooks()
        with self.calling(0, "describing itself"):
            metadata = dict(getattr(first, "metadata", None) or {})
            metadata, mode = trees.snapshot((metadata, getattr(first, "render_mode", None)))
            spaces_from = trees.snapshot(spaces_from)
        return Description(metadata, mode, warnings, spaces_from)

    def _make(self, row: int) -> Any:
        env = registry.build(self.factory.maker(self.share[row]))
        self._claim(row, env)
        return env

    def _claim(self, row: int, env: Any) -> None:
        """Check that `env` is an env, and that no other row has the same object."""
        if not gym_compat.is_env(env):
            raise Unusable(f"expected an env with reset and step, got {checks.shown(env)}")
        if hasattr(type(env), "max_num_agents"):
            raise Unusable(
                f"expected one agent and one reward, got PettingZoo's {checks.shown(env)}"
            )
        for layer, name in itertools.product(gym_compat.layers(env), _METHODS):
            checks.synchronous(f"The env's {name}", getattr(type(layer), name, None))
        *_, inner = gym_compat.layers(env)
        other = self._owners.get(id(inner), row)
        if other != row and any(inner is layer for layer in gym_compat.layers(self.envs[other])):
            raise Unusable(
                f"it is the same object as env {self.share[other]}. Each call must make a new env"
            )
        self._owners[id(inner)] = row

    def attach(self, results: Results, observations: FlatSpace, actions: FlatSpace) -> None:
        super().attach(results, observations, actions)
        # Writing one number is several times faster through a memoryview than an array.
        self._rewards: Any = results.rewards.data
        self._terminated: Any = results.terminated.data
        self._truncated: Any = results.truncated.data
        self._done: Any = results.done.data
        self._write = observation_writer(observations, results.observations)
        self._simple_actions = actions.simple
        self._in_worker = in_worker()
        self._all = list(range(len(self.envs)))
        self._phased: Phased = {}
        self._slots = [
            _Slot(row, self._adapt(row, env), flat_view(observations, results.observations, row))
            for row, env in enumerate(self.envs)
        ]
        self._step_packer = InfoPacker()
        self._reset_packer = InfoPacker()
        self._dict_packer = DictPacker()

    def close(self) -> EnvError | None:
        for slot in getattr(self, "_slots", ()):
            slot.env = None  # a loop that a signal handler has interrupted must not go on
            self._phased.pop(slot.row, None)
        return super().close()

    def edit(self, edits: Sequence[Edit]) -> list[int]:
        swapped = []
        for row, name, data, seed in edits:
            if name is not None:
                self._set_attribute(row, name, data)
                continue
            try:
                if self._set_task(row, data, seed):
                    swapped.append(row)
            except EnvError as error:
                self.fail(row, error)
        return swapped

    def offer_seed(self, row: int, seed: int) -> bool:
        """Use `seed`, but leave an `np_random` that the env's factory has seeded as it is."""
        env, streams = self.envs[row], self.streams[row]
        if gym_compat.lacks_generator(env):
            self.first_seeds[row] = seed
        elif streams.sources:  # their constructors may all have called `np.random.seed(0)`
            wrapper.seed_episode(env, streams, seed)
        else:
            return False
        return True

    def allow_new_tasks(self, rows: Iterable[int]) -> None:
        for row in rows:
            if guard := self._slots[row].guard:
                guard.forget()

    def record_ends(self, rows: list[int]) -> None:
        for row in rows if self.envs else ():  # there are none while a twin stands in for them
            with self.calling(row, "recording an episode"):
                episode_statistics.record_end(self.envs[row])

    def _set_attribute(self, row: int, name: str, data: Frozen) -> None:
        self.allow_new_tasks([row])
        with self.calling(row, f"setting {name}"):
            value = thaw(data)
            self._follow(row, value)
            self.streams[row].call(gym_compat.set_attribute, self.envs[row], name, value)
            self._use(row, self.envs[row])

    def _follow(self, row: int, value: Any) -> None:
        """Give the row streams for any generators that code in a task or an attribute uses."""
        if not _is_plain(value) and (new := sources_of(Walk(value)) & ~self.streams[row].sources):
            self._draws_from(row, new)

    def _draws_from(self, row: int, sources: Source) -> None:
        self.add_sources(row, sources)
        if Source.SPACES in self.streams[row].sources:
            wrapper.unshare_spaces(self.envs[row])
        self._use(row, self.envs[row])

    def _set_task(self, row: int, data: Frozen, seed: int | None) -> bool:
        """Set the row's task. Return whether the hook has replaced its env."""
        old, slot = self.envs[row], self._slots[row]
        with self.calling(row, "set_task"):
            task, guard, slot.guard = thaw(data), slot.guard or TaskGuard(old), None
            self._follow(row, task)
            env, has_drawn = self._give_task(row, task, seed)
            if env is not old:
                known = self.streams[row].sources
                self._swap(row, env, seeding.child(seed or 0, self.share[row]))
                # If the new env needs more streams, the hook built it without them. Run it again.
                if self.streams[row].sources != known:
                    return self._set_task(row, data, seed) or True
                guard = TaskGuard(env)
            elif self._hooks.set_task is not None:
                self._use(row, env)
            guard.note(task)
        if has_drawn:
            raise DrawnTask(
                "has drawn a task of its own for the task None, so its paths would not say which "
                "ran. Draw the tasks yourself, and pass those as tasks.",
                self.share[row],
            )
        slot.guard = guard
        self._note_spaces(row)
        self._new_tasks.add(row)
        return env is not old

    def _give_task(self, row: int, task: Any, seed: int | None) -> tuple[Any, bool]:
        """Set the task. Return the env to use, and whether it drew numbers without a `seed`."""
        env, streams, sources = self.envs[row], self._task_streams, self.streams[row].sources
        if streams.sources is not sources:
            streams.use(sources)
        bits, spaces = streams.bit_generator(), wrapper.sampled_spaces(env, sources)
        watched = [bits, *spaces, *process_wide(sources)] if seed is None else []

        def give() -> tuple[Any, bool]:
            before = generators.checksum(*watched)
            new = registry.call(self._hooks.give_task, env, task, bits)
            return new, generators.checksum(*watched) != before

        return streams.call_seeded(seed or 0, spaces, give)

    def _swap(self, row: int, env: Any, key: int) -> None:
        usable = False
        try:
            self._claim(row, env)
            Spaces.of(env).check_fit(self.observations, self.actions)
            usable = True
        finally:  # the hook may have closed the old env, so we cannot fall back on that
            env = env if usable else self.streams[row].call(self._make, row)
            self.envs[row] = env
            self._draws_from(row, self.builder.study(env))
            self.first_seeds[row] = seeding.env_seed(key)

    def _note_spaces(self, row: int) -> None:
        try:
            found = Spaces.of(self.envs[row])
            outlines = found.outlines()
            if outlines != self._outlines[row]:
                found.check_fit(self.observations, self.actions)
                self.new_spaces[row] = trees.snapshot(found)
                self._outlines[row] = outlines
        except USER_ERRORS as error:
            raise self.blame(row, "describing itself", error) from error

    def _use(self, row: int, env: Any) -> None:
        """Make `env` the row's env. Call this also after changing an env, to adapt it anew."""
        self.envs[row] = env
        self._slots[row].env = self._adapt(row, env)

    def _adapt(self, row: int, env: Any) -> Any:
        streams, steps, limit = self.streams[row], self.results.steps, self.factory.limit
        # The hook `get_state` must see the env before any part of its step.
        if has_phases(env, streams) and self._hooks.get_state is None and not self.factory.skips:
            self._phased[row] = env, streams
        else:
            self._phased.pop(row, None)
        # Skip `OwnGenerators`: the row's streams do the same, and save the user's generators only
        # once for all rows.
        adapted = self._hooks.adapt(env.env if type(env) is wrapper.OwnGenerators else env)
        if streams.sources:
            adapted = wrapper.WithStreams(env, adapted, streams)
        if limit is None:
            return adapted
        return episode_statistics.adapt(env, adapted, lambda: steps.item(row) + 1 >= limit)


def _is_plain(value: Any) -> bool:
    """Return whether `value` clearly holds no code and no env id, as is true of most tasks."""
    parts = value.values() if type(value) is dict else [value]
    texts = (part for part in parts if not trees.is_numeric(part) and part is not None)
    return all(type(text) is str and not registry.is_id(text) for text in texts)


def as_reward(reward: Any) -> float:
    array = trees.to_numpy(reward)
    if array.size != 1 or array.dtype.kind not in "biuf":
        raise Unusable(f"the reward must be one number, got {checks.shown(reward)}")
    return float(array.item())


def flat_view(space: FlatSpace, arrays: list[Array], row: int) -> memoryview | None:
    """Return a view of the row's observation if the space is one vector, and otherwise None.

    `view[:] = observation` is the fastest way to store it, and checks shape and dtype in C. It
    raises for anything that needs converting, which an `observation_writer` then handles.
    """
    is_flat = space.simple and len(space.leaves[0].row_shape) == 1
    return arrays[0][row].data if is_flat else None


def observation_writer(space: FlatSpace, arrays: list[Array]) -> Callable[[int, Any], None]:
    """Generate a function `write(row, observation)` that checks and stores any observation.

    For a leaf "at" that holds two floats, its code is:

    try: value = observation["at"]
    except (LookupError, TypeError): leaf.find(observation, "the observation")  # which explains
    if type(value) is not ndarray or value.shape != (2,) or value.dtype.kind not in "biuf":
        value = leaf.observed(value)
    array[row] = value
    """
    code = FunctionWriter("write", "row, observation")
    for leaf, array in zip(space.leaves, arrays):
        name = code.value(leaf)
        indices = "".join(f"[{code.value(part)}]" for part in leaf.path)
        code.line(f"try: value = observation{indices}")
        code.line(f"except (LookupError, TypeError): {name}.find(observation, 'the observation')")
        if leaf.dtype.hasobject:
            unfit = "True"
        elif leaf.shape:
            ndarray, shape = code.value(np.ndarray), code.value(leaf.shape)
            unfit = f"type(value) is not {ndarray} or value.shape != {shape}"
            if leaf.dtype.kind == "f":  # a float array accepts numbers of any dtype
                unfit += " or value.dtype.kind not in 'biuf'"
            else:
                unfit += f" or value.dtype != {code.value(leaf.dtype)}"
        else:
            exact = (leaf.dtype.type, int) if leaf.dtype == np.int64 else (leaf.dtype.type,)
            unfit = f"type(value) not in {code.value(exact)}"
        code.line(f"if {unfit}: value = {name}.observed(value)")
        code.line(f"{code.value(array)}[row] = value")
    return code.finish()
