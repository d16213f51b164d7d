"""All shards of an engine: building them, changing their envs, and replacing lost ones."""

from __future__ import annotations

import itertools
import secrets
from collections.abc import Sequence
from typing import Any

from vecexec._data.flat_space import FlatSpace
from vecexec._engine import hooks
from vecexec._engine.envs import agree
from vecexec._engine.factory import EnvFactory
from vecexec._engine.journal import Journal
from vecexec._engine.messages import Description, Frozen, Report
from vecexec._engine.settings import Settings
from vecexec._engine.shard import Shard
from vecexec._engine.spaces import Spaces
from vecexec._engine.status import Status
from vecexec._engine.step import Partition
from vecexec._globals.sync import supervise
from vecexec._random import seeding
from vecexec._util import gym_compat, pickling, trees
from vecexec._util.trees import Array
from vecexec._workers.handles import Handle
from vecexec.errors import EnvError, VecExecError


class Shards:
    """The base of `Engine`, with all of its work except stepping and resetting.

    It holds the factory's envs, or only those in `part`. Row 0 is the first of them. Each of the
    user's calls runs inside `serving()`, and starts with `begin`. `generation` is the number of
    earlier engines that ran these envs.
    """

    description: Description
    observations: FlatSpace
    actions: FlatSpace
    all_rows: Array
    _spaces_as_built: Spaces

    def __init__(
        self,
        factory: EnvFactory,
        settings: Settings,
        *,
        part: range | None = None,
        generation: int = 0,
    ) -> None:
        self.factory = factory
        self.settings = settings
        self.indices = part or range(factory.size)
        self.size = len(self.indices)
        self.status = Status(self.size)
        # The spaces that tasks have changed, by row. This dict is replaced, never edited.
        self.spaces: dict[int, Spaces] = {}
        self.journal = Journal()
        self.failures: dict[int, EnvError] = {}  # skipped errors by row, until the loop takes them
        # Without a seed, we may draw from the user's `np.random` only if the envs need a number,
        # and the draws must not depend on the number of workers. So seeds that only workers need
        # come from the system's entropy.
        self._has_first_seeds = settings.seed is not None
        self._constructors_root = settings.root_if_needed()
        self._workers_root = secrets.randbits(128) if settings.seed is None else settings.seed
        self.supervisor, self.sync = supervise(
            factory.watch, self.size, settings.workers, settings.limits, self._set_up
        )
        self.serving = self.supervisor.serving
        self.shares = [handle.share for handle in self.supervisor.handles]
        self._generations = dict.fromkeys(self.supervisor.handles, generation)
        self.supervisor.on_close(self._release)
        self.supervisor.start()
        if self.description.constructors_draw:
            settings.root()
        if settings.restarts:
            self.status.remember_stepping_envs()

    def close(self) -> VecExecError | None:
        return self.supervisor.close()

    def _release(self) -> None:
        """Let go of the shared memory, and of the user's objects."""
        self.status.release()
        self.journal = Journal()
        vars(self).pop("_partition", None)

    # One of the user's calls

    def begin(self) -> None:
        self.status.begin()
        self.supervisor.begin(keep_calls=bool(self.status.steps))

    def begin_on(self, rows: Any, sent: Sequence[Any]) -> None:
        """Begin a call that needs `rows` to be idle, and that will send the values `sent`."""
        self.begin()
        self.status.check_idle(rows)
        self.update_workers(sent)

    def update_workers(self, sent: Sequence[Any] = (), is_step: bool = False) -> None:
        """Send the workers the user's edits of globals, and the globals that `sent` uses."""
        with self.status.moving(False):
            self.sync.update(sent, is_step)

    # Tasks, attributes and methods

    def edit(
        self,
        rows: list[int],
        name: str | None,
        values: Sequence[Frozen],
        seeds: Sequence[int | None],
    ) -> None:
        """Set an attribute, or the task if `name` is None, of `rows` (ascending and idle)."""
        with self.status.moving(name is None):
            if name is None:
                self.journal.doubtful.update(rows)
            parts = self._partition.split(rows)
            calls = []
            for part in parts:
                names = itertools.repeat(name)
                edits = zip(part.own_list(), names, values[part.span], seeds[part.span])
                calls.append(part.handle.call("edit", (list(edits),), plain=True))
            for part, report in zip(parts, self.supervisor.gather(calls)):
                self._note(part.handle, report)
            self.journal.record(rows, name, zip(values, seeds), failed=self.failures)

    def record_ends(self, rows: Array) -> None:
        """Tell the wrappers that count episodes that the sampler has ended those of `rows`."""
        with self.status.moving(False):
            parts = self._partition.split(rows)
            calls = [
                part.handle.call("record_ends", (part.own_list(),), plain=True) for part in parts
            ]
            self.supervisor.gather(calls)

    def _undo_failed_tasks(self, rows: Array) -> None:
        """Where setting a task has failed, restore the previous task before `rows` are reset."""
        if not self.journal.doubtful:
            return
        doubtful = sorted(self.journal.doubtful.intersection(rows.tolist()))
        tasks = list(filter(None, map(self.journal.recorded_task, doubtful)))
        if len(tasks) < len(doubtful):  # an env had no task before, and only a new env has none
            self._rebuild()
        elif doubtful:
            self.edit(doubtful, None, *zip(*tasks))

    def apply(self, rows: Sequence[int], doing: str, function: Any, *args: Any) -> list[Any]:
        """Return `function(env, *args)` for each of the ascending `rows`, as a whole user's call.

        The arguments and the results are copied.
        """
        request = pickling.freeze((function, args), f"each argument for {doing}")
        with self.serving():
            self.begin_on(rows, args)
            with self.status.moving(False):
                calls = [
                    part.handle.call("apply", (part.own_list(), doing, request), plain=True)
                    for part in self._partition.split(rows)
                ]
                return [each for results in self.supervisor.gather(calls) for each in results]

    def call(self, rows: Sequence[int], name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        return self.apply(rows, name, gym_compat.call, name, args, kwargs)

    def sample_tasks(self, key: int, *args: Any) -> Any:
        return self.apply([0], "sample_tasks", hooks.sample_tasks, key, *args)[0]

    def spaces_of(self, row: int) -> Spaces:
        return self.spaces.get(row) or self._spaces_as_built

    def local_envs(self) -> list[Any]:
        """Return the envs that are in this process."""
        self.supervisor.check_open()
        assert self.supervisor.local is not None
        shard: Shard = self.supervisor.local.target
        return shard.env_objects()

    def _note(self, handle: Handle, report: Report) -> None:
        share = handle.share
        if report.spaces:
            self.spaces = self.spaces | {share[row]: each for row, each in report.spaces.items()}
        if report.swapped:
            self.status.mark([share[row] for row in report.swapped], needs_reset=True)
        self.failures.update((share[row], error) for row, error in report.failures.items())

    # Seeds

    def _seed_first_resets(self) -> None:
        """If there is no seed, seed the envs' first resets with a number from `np.random`."""
        if not self._has_first_seeds:
            key = seeding.branch(self.settings.root_if_needed(), seeding.ENVS, 0)
            calls = [handle.call("offer_seeds", (key,)) for handle in self.supervisor.handles]
            if any(self.supervisor.gather(calls)):
                self.settings.root()
            self._has_first_seeds = True

    def rebuild_from(self, root: int) -> None:
        """Build all envs anew, with their constructors' random draws seeded from `root`."""
        self._constructors_root = self._workers_root = root
        self._rebuild()

    # Setting shards up, at first and after a loss

    def _rebuild(self) -> None:
        self.status.expire()
        self.begin()
        self.supervisor.rebuild()

    def _set_up(self, handles: list[Handle]) -> None:
        """Build the envs of `handles`, and restore what lost ones had. The supervisor calls it."""
        self.status.last_step = None
        # No step will report lost episodes, so all envs must reset.
        if not self.supervisor.restarted:
            self.status.mark(slice(None), needs_reset=True)
        descriptions = self.sync.build(handles, lambda: self._create_shards(handles))
        if not hasattr(self, "description"):
            self._take_description(agree(descriptions, self.factory.alike))
        self._call_each("attach", {handle: self._attachment(handle) for handle in handles})
        for handle in handles:
            self._edit_as_before(handle)
        if self.status.remembers and self.supervisor.limits.restarts:
            last = self.status.last_seen()
            spans = {handle: slice(handle.share.start, handle.share.stop) for handle in handles}
            self._call_each("take_over", {m: (trees.take(last, spans[m]),) for m in handles})
        for handle in handles:
            self._generations[handle] += 1
            self.journal.doubtful.difference_update(handle.share)

    def _take_description(self, description: Description) -> None:
        self.description, self._spaces_as_built = description, description.spaces
        self.observations, self.actions = self.factory.flat_spaces(description)
        self._partition = Partition(self.supervisor, self.observations, self.actions)
        self.all_rows = self._partition.all_rows
        self.status.results = self._partition.results

    def _call_each(self, method: str, args: dict[Handle, tuple[Any, ...]]) -> list[Any]:
        return self.supervisor.call_each(method, args, start_up=True)

    def _create_shards(self, handles: list[Handle]) -> list[Description]:
        key, args = seeding.branch(self._constructors_root, seeding.CONSTRUCTORS), {}
        for handle in handles:
            indices = self.indices[handle.share.start : handle.share.stop]
            path = seeding.PROCESSES, indices.start, self._generations[handle]
            args[handle] = self.factory, indices, key, seeding.branch(self._workers_root, *path)
        return self.supervisor.create_each(Shard, args)

    def _attachment(self, handle: Handle) -> tuple[Any, ...]:
        generation, key = self._generations[handle], None
        if self._has_first_seeds or generation > 0:
            key = seeding.branch(self._workers_root, seeding.ENVS, generation)
        return *self._partition.place_of(handle), self.observations, self.actions, key

    def _edit_as_before(self, handle: Handle) -> None:
        self.spaces = {row: each for row, each in self.spaces.items() if row not in handle.share}
        if edits := self.journal.edits(handle.share):
            (report,) = self._call_each("edit", {handle: (edits,)})
            # The lost env accepted this task, so do not skip it.
            for error in report.failures.values():
                raise error
            self._note(handle, report._replace(swapped=[]))
