"""Collecting slices of episodes in the background, named as in rlstructures."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from typing import Any

from vecexec._internal import (
    Background,
    BaseSampler,
    Plan,
    Policy,
    Seeds,
    Settings,
    Tasks,
    Workers,
    actors,
    count_processes,
    freeze_options,
    make_factory,
    task_maps,
    warn,
)
from vecexec._util import checks, trees
from vecexec._util.pickling import public
from vecexec.errors import StateError
from vecexec.paths import Paths
from vecexec.protocols import GetState, TaskHook


@public
class Batcher(BaseSampler):
    """Runs `policy` in subprocesses, a slice at a time, while the caller does other work.

    A slice is `Paths` whose `task_ids` are env indices. A path that is neither terminated nor
    truncated goes on in the next slice, as does the policy's state.

    Args:
        n_timesteps: the steps of each env in a slice.
        num_envs: a list of factories says it too.
        workers: as for `Sampler`, but not 0. "auto" leaves one core to the caller.
        autoreset: whether new episodes follow finished ones.
        params: `ctx.params`, until `update`.
        policy_in: only "workers".
        env, max_path_length, seed, set_task, timeout, restarts, start_timeout, close_timeout,
        get_state: as for `Sampler`.
    """

    def __init__(
        self,
        env: Any,
        policy: Policy,
        n_timesteps: int,
        *,
        num_envs: int | None = None,
        workers: Workers = "auto",
        autoreset: bool = False,
        max_path_length: int | None = None,
        params: Any = None,
        seed: int | None = None,
        set_task: TaskHook | None = None,
        timeout: float | None = None,
        restarts: int = 0,
        start_timeout: float | None = None,
        close_timeout: float | None = None,
        policy_in: str = "workers",
        get_state: GetState | None = None,
    ) -> None:
        self.n_timesteps = checks.integer("n_timesteps", n_timesteps)
        if count_processes(workers) == 0 or policy_in != "workers":
            raise ValueError(
                "A Batcher collects in subprocesses, so it needs workers of at least 1 and "
                f'policy_in="workers", got {workers!r} and {policy_in!r}.'
            )
        workers = max(1, count_processes("auto") - 1) if workers == "auto" else workers
        settings = Settings(
            max_path_length=max_path_length,
            workers=workers,
            seed=seed,
            set_task=set_task,
            timeout=timeout,
            restarts=restarts,
            start_timeout=start_timeout,
            close_timeout=close_timeout,
            get_state=get_state,
        )
        self._seeds = Seeds(settings.root)
        factory = make_factory(env, num_envs, settings)
        if autoreset and not factory.capabilities.resets_rows:
            raise ValueError("autoreset must be False, as this batched env resets only as a whole.")
        self.policy = policy
        actors((policy, params)).sealed()  # which fails before any worker is started
        self._autoreset = autoreset
        self._due = "reset"  # the method to call next
        self._tasks: Tasks | None = None
        self._loops = Background(factory, settings)
        self._serving = self._loops.supervisor.serving
        self._loops.supervisor.on_close(self._release)
        self._changes = factory.change_detector(self._loops.description.classes)
        super().__init__(self._seeds, self._loops)
        steps = (
            self.n_timesteps if autoreset else min(self.n_timesteps, factory.limit or sys.maxsize)
        )
        step_size = sum(space.row_size for space in self._loops.description.flat_spaces()) + 12
        try:
            checks.fits(
                f"n_timesteps={steps:,} of {factory.size:,} envs", steps * factory.size * step_size
            )
            self.update(params)
        except ValueError:
            self.close()
            raise
        warn(self._loops.description)

    def _release(self) -> None:
        self._tasks = None
        self._actors = actors()

    def n_elems(self) -> int:
        """The number of envs."""
        return self._loops.factory.size

    def update(self, params: Any) -> None:
        """From the next `execute` on, run `self.policy` as it is now, with these `ctx.params`."""
        sealed = actors((self.policy, params)).sealed()
        with self._serving():
            self._loops.sync.look_at_policy((self.policy, params), for_later=True)
            self._actors = sealed

    def _batch(self, name: str, entries: Any) -> Any:
        """One row per env, from a list of entries or a dict of such lists."""
        if isinstance(entries, Mapping):
            return {key: self._batch(f"{name}[{key!r}]", value) for key, value in entries.items()}
        return trees.stack(trees.snapshot(checks.sequence(name, entries, self.n_elems())))

    def _expect(self, method: str) -> None:
        if self._due != method:
            raise StateError(f"Call {self._due}() before {method}().")

    def reset(
        self, agent_info: Any = None, env_info: Any = None, *, tasks: Sequence[Any] | None = None
    ) -> None:
        """Start an episode in every env. Each argument has one entry per env.

        `agent_info` becomes `ctx.agent_info`. `env_info` holds reset options. Envs keep their
        tasks until others are given.
        """
        size = self.n_elems()
        batch = None if agent_info is None else self._batch("agent_info", agent_info)
        if isinstance(env_info, Mapping):
            columns = self._batch("env_info", env_info)
            env_info = [trees.take(columns, i) for i in range(size)]
        entries = [None] * size if env_info is None else checks.sequence("env_info", env_info, size)
        options = [freeze_options(entry, "each entry of env_info") for entry in entries]
        given = None if tasks is None else Tasks(checks.sequence("tasks", tasks, size))
        with self._seeds.attempt(), self._serving():
            self._due = "reset"
            self._tasks = given or self._tasks
            self._loops.sync.look([self._tasks and self._tasks.objects, entries])
            plan = Plan(
                actors=self._actors,
                num_tasks=size,
                key=self._seeds.key(),
                tasks=self._tasks,
                agent_info=batch,
                in_workers=True,
                edition=self._changes.edition(self._tasks and self._tasks.objects),
            )
            self._loops.open(plan, options, self.n_timesteps, sys.maxsize if self._autoreset else 1)
            self._agent_info = batch
            self._seeds.calls += 1
            self._due = "execute"

    def execute(self, agent_info: Any = None) -> None:
        """Start the next slice and return. A new `agent_info` holds from here on."""
        batch = None if agent_info is None else self._batch("agent_info", agent_info)
        with self._serving():
            self._expect("execute")
            if not self._loops.running:
                raise StateError("All episodes have ended. Call reset() before execute().")
            self._due = "reset"
            self._agent_info = self._agent_info if batch is None else batch
            fields = {"actors": self._actors, "agent_info": self._agent_info}
            self._loops.execute(fields)
            self._due = "get"

    def get(self, blocking: bool = True) -> tuple[Paths, int] | tuple[None, None]:
        """The slice and the number of envs still running. If not `blocking`, maybe two `None`."""
        with self._serving():
            self._expect("get")
            self._due = "reset"
            if not blocking and not self._loops.ready():
                self._due = "get"
                return None, None
            recording = self._loops.collect()
            paths = recording.paths(recording.index(), 1)
            self._loops.delivered(paths)
            if self._tasks is not None:  # whose objects the user may have changed since `reset`
                tasks = task_maps.thaw(dict(enumerate(self._tasks.pickles)))
                paths.tasks = task_maps.narrowed(tasks, paths.task_ids)
            self._due = "execute"
            return paths, self._loops.running
