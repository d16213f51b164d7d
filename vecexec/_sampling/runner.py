"""`Runner`: a sampler's envs and workers, on which it runs plans."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, Literal

from vecexec._data import task_maps
from vecexec._engine.engine import Engine
from vecexec._engine.envs import warn
from vecexec._engine.hooks import Hooks
from vecexec._engine.source import Batched, Source, count_listed
from vecexec._engine.upkeep import Upkeep
from vecexec._sampling.demand import Demand
from vecexec._sampling.distributed import DistributedLoop
from vecexec._sampling.face import BaseSampler, Seeds
from vecexec._sampling.loop import Loop
from vecexec._sampling.plan import Plan
from vecexec._sampling.recording import Recording
from vecexec._sampling.schedule import SCHEDULES, Schedule
from vecexec._util import checks, pickling
from vecexec._workers.limits import Limits
from vecexec._workers.pool import Workers, count_processes
from vecexec._workers.supervisor import Supervisor
from vecexec.errors import StateError
from vecexec.paths import Paths
from vecexec.protocols import GetState, InitState, TaskHook


def default_num_envs(env: Any, workers: Workers) -> int:
    """The same up to 8 workers, so that a policy in the caller sees the same batches."""
    singles = max(32, 4 * count_processes(workers))
    return count_listed(env) or singles * (16 if isinstance(env, Batched) else 1)


def make_source(
    env: Any, size: int | None, limit: int | None, hooks: Hooks, restarts: int
) -> Source:
    size = count_listed(env) if size is None else size
    source = Source(env, checks.integer("num_envs", size), limit, hooks, alike=True)
    if restarts and not source.abilities.seeds_rows:
        raise ValueError(
            f"restarts must be 0 with this batched env, got {restarts}: it takes no seed per "
            "episode, so lost episodes cannot run again."
        )
    return source


@contextlib.contextmanager
def _progress_bar(
    show: bool, plan: Plan, demand: Demand, recording: Recording
) -> Iterator[Callable[[], None]]:
    if not show:
        yield lambda: None
        return
    from tqdm.auto import tqdm

    by_steps = bool(demand.min_steps)
    total = demand.total(plan)[by_steps]
    with tqdm(total=total, unit="step" if by_steps else "episode", desc="Sampling") as bar:

        def update() -> None:
            bar.update(min(recording.counts[by_steps], total) - bar.n)

        yield update


class Placement:
    """Where a policy runs, and on which batches."""

    def __init__(self, workers: Workers, policy_in: str, schedule: str, fixed_batch: bool) -> None:
        if policy_in not in ("caller", "workers"):
            raise ValueError(f'policy_in must be "caller" or "workers", got {policy_in!r}.')
        if schedule not in tuple(SCHEDULES):
            raise ValueError(f"schedule must be one of {list(SCHEDULES)}, got {schedule!r}.")
        self._in_workers = policy_in == "workers"
        self.distributed = count_processes(workers) > 0 and self._in_workers
        self.schedule = "lockstep" if self._in_workers else schedule  # there, nobody waits
        self._fixed_batch = checks.flag("fixed_batch", fixed_batch)
        self._warned = False

    def complete(self, plan: Plan, upkeep: Upkeep, supervisor: Supervisor, tasks: Any) -> Plan:
        """Note what the call's objects name now, and put a copy of the policy into the plan."""
        if tasks is not None or supervisor.remote:
            upkeep.look(tasks, plan.actors.open() if self._in_workers else None)
        plan = plan.but(
            edition=upkeep.edition,
            in_workers=self._in_workers,
            schedule=self.schedule,
            fixed_batch=self._fixed_batch,
        )
        try:
            return plan.but(actors=plan.actors.sealed()) if self._in_workers else plan
        except TypeError as error:
            if supervisor.remote:
                raise
            if not self._warned:
                self._warned = True
                checks.warn(
                    f"{error}. Without subprocesses, the policy itself runs in place of a copy. "
                    'Pass policy_in="caller" instead.'
                )
            return plan


class Runner:
    """A face writes a `Plan` and a `Demand`, has them collected here, and regroups the `Paths`."""

    def __init__(
        self,
        env: Any,
        *,
        max_path_length: int | None = None,
        num_envs: int | None = None,
        workers: Workers = 0,
        seed: int | None = None,
        set_task: TaskHook | None = None,
        timeout: float | None = None,
        restarts: int = 0,
        start_timeout: float | None = None,
        close_timeout: float | None = None,
        policy_in: Literal["caller", "workers"] = "caller",
        init_state: InitState | None = None,
        get_state: GetState | None = None,
        schedule: Schedule = "lockstep",
        fixed_batch: bool = False,
    ) -> None:
        self.seeds = Seeds(seed)
        self._placement = Placement(workers, policy_in, schedule, fixed_batch)
        self.hooks = Hooks(set_task, init_state, get_state)
        self._settings = workers, Limits(timeout, restarts, start_timeout, close_timeout)
        self.num_envs = default_num_envs(env, workers) if num_envs is None else num_envs
        self.max_path_length = max_path_length
        self._build(env)
        warn(self.description)

    def _build(self, env: Any) -> None:
        restarts = self._settings[1].restarts
        source = make_source(env, self.num_envs, self.max_path_length, self.hooks, restarts)
        self._loop: Loop | DistributedLoop
        schedule = self._placement.schedule
        if schedule != "lockstep" and not source.abilities.seeds_rows:
            raise ValueError(f'schedule must be "lockstep" for this batched env, got {schedule!r}.')
        if self._placement.distributed:
            self._loop = DistributedLoop(source, self.seeds.root, *self._settings)
            self._owner: Engine | DistributedLoop = self._loop
        else:
            self._loop = Loop(Engine(source, self.seeds.root, *self._settings))
            self._owner = self._loop.engine
        self.supervisor, self.description = self._owner.supervisor, self._owner.description
        self.sample_tasks = self._loop.sample_tasks
        self._env = env
        self._source = source
        self.has_tasks = False

    def rebuild(self, env: Any = None) -> None:
        """Make new envs, by default like the old. Those are closed only once that has worked."""
        old = self.supervisor
        old.check_open()
        self._build(self._env if env is None else env)
        if old.closed:  # meanwhile
            self.supervisor.close()
        old.close()

    def _check(self, plan: Plan) -> None:
        if plan.tasks is None and self.has_tasks:
            raise StateError(
                "This sampler's envs hold tasks from an earlier call, so they are no longer as "
                "built. Pass tasks=, or make a new sampler."
            )
        source = self._source
        if plan.noise_ids is not None and not source.abilities.seeds_rows:
            raise ValueError("Common noise needs a seed per episode, which this batched env lacks.")
        if not source.abilities.resets_rows and (plan.trial_length > 1 or plan.ignore_done):
            raise ValueError(
                "This batched env resets its rows by itself, so it can neither run trials nor "
                "step past the end of an episode."
            )

    def collect(
        self, plan: Plan, demand: Demand, seed: int | None = None, progress: bool = False
    ) -> Paths:
        """Run a plan, inside `seeds.attempt`. It counts as a call unless it has its own `seed`."""
        with self.supervisor.serving():
            paths = self._collect(plan, demand, seed, progress)
        self.seeds.calls += seed is None
        return paths

    def _collect(self, plan: Plan, demand: Demand, seed: int | None, progress: bool) -> Paths:
        self._check(plan)
        observations, actions = self.description.layouts()
        demand.check_size(plan, observations.row_size + actions.row_size)
        tasks = None if plan.tasks is None else plan.tasks.objects
        if isinstance(demand.options, bytes) and self.supervisor.remote:
            tasks = [*(tasks or ()), pickling.loads(demand.options)]
        plan = plan.but(key=self.seeds.key(seed))
        plan = self._placement.complete(plan, self._owner.upkeep, self.supervisor, tasks)
        recording = Recording(observations, actions)
        self._loop.start(plan)
        self.has_tasks |= plan.tasks is not None
        with _progress_bar(progress, plan, demand, recording) as update:
            for lanes in demand.rounds(plan, recording, self.num_envs, self.max_path_length):
                self._loop.run(lanes, recording, update)
        if plan.tasks is not None:
            self._owner.upkeep.overlook()
        index = demand.select(plan, recording.index())
        paths = recording.paths(index, plan.trial_length)
        paths.tasks = None if plan.tasks is None else task_maps.numbered(plan.tasks.objects)
        return paths


class RunnerSampler(BaseSampler):
    """Base of the faces that have a `Runner`."""

    def __init__(self, runner: Runner) -> None:
        super().__init__(runner.seeds, runner)
        self.num_envs = runner.num_envs
        self.max_path_length = runner.max_path_length
