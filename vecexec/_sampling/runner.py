"""`Runner`: a sampler's envs and workers, on which it runs plans."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from vecexec._data import task_maps
from vecexec._engine.engine import Engine
from vecexec._engine.envs import warn
from vecexec._engine.factory import Batched, EnvFactory, count_listed
from vecexec._engine.settings import Settings
from vecexec._sampling.base_sampler import BaseSampler, Seeds
from vecexec._sampling.demand import Demand
from vecexec._sampling.distributed import DistributedLoop
from vecexec._sampling.loop import Loop
from vecexec._sampling.plan import Plan
from vecexec._sampling.recording import Recording
from vecexec._sync.sync import GlobalsSync
from vecexec._util import checks, pickling
from vecexec._workers.supervisor import Supervisor
from vecexec._workers.transport import Workers, count_processes
from vecexec.errors import StateError
from vecexec.paths import Paths


def default_num_envs(env: Any, workers: Workers) -> int:
    """The same up to 8 workers, so that a policy in the caller sees the same batches."""
    singles = max(32, 4 * count_processes(workers))
    return count_listed(env) or singles * (16 if isinstance(env, Batched) else 1)


def make_factory(env: Any, size: int | None, settings: Settings) -> EnvFactory:
    size = count_listed(env) if size is None else size
    factory = EnvFactory(env, checks.integer("num_envs", size), settings, alike=True)
    if (restarts := settings.restarts) and not factory.capabilities.seeds_rows:
        raise ValueError(
            f"restarts must be 0 with this batched env, got {restarts}: it takes no seed per "
            "episode, so lost episodes cannot run again."
        )
    return factory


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

    def __init__(self, settings: Settings) -> None:
        self._in_workers = settings.policy_in == "workers"
        self.distributed = count_processes(settings.workers) > 0 and self._in_workers
        self.schedule = "lockstep" if self._in_workers else settings.schedule  # there, nobody waits
        self._fixed_batch = settings.fixed_batch
        self._warned = False

    def complete(
        self, plan: Plan, sync: GlobalsSync, supervisor: Supervisor, tasks: Sequence[Any]
    ) -> Plan:
        """Note what the call's objects use now, and put a copy of the policy into the plan."""
        sync.look(tasks)
        if self._in_workers:
            sync.look_at_policy(plan.actors.open())
        plan = plan.but(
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
    """A sampler has its `Plan` and `Demand` collected here, and regroups the `Paths`."""

    def __init__(self, env: Any, num_envs: int | None, settings: Settings) -> None:
        self.settings = settings
        self.seeds = Seeds(settings.root)
        self._placement = Placement(settings)
        self.num_envs = default_num_envs(env, settings.workers) if num_envs is None else num_envs
        self._build(env)
        warn(self.description)

    @staticmethod
    def of(env: Any, *, num_envs: int | None = None, **keywords: Any) -> Runner:
        """From a `Sampler`'s keyword arguments."""
        return Runner(env, num_envs, Settings(**keywords))

    def _build(self, env: Any) -> None:
        settings = dataclasses.replace(self.settings, seed=self.seeds.root)
        factory = make_factory(env, self.num_envs, settings)
        self._loop: Loop | DistributedLoop
        schedule = self._placement.schedule
        if schedule != "lockstep" and not factory.capabilities.seeds_rows:
            raise ValueError(f'schedule must be "lockstep" for this batched env, got {schedule!r}.')
        if self._placement.distributed:
            self._loop = DistributedLoop(factory, settings)
            self._owner: Engine | DistributedLoop = self._loop
        else:
            self._loop = Loop(Engine(factory, settings))
            self._owner = self._loop.engine
        self.supervisor, self.description = self._owner.supervisor, self._owner.description
        self.sample_tasks = self._loop.sample_tasks
        self._env = env
        self._factory = factory
        self._changes = factory.change_detector(self.description.classes)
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
        factory = self._factory
        if plan.noise_ids is not None and not factory.capabilities.seeds_rows:
            raise ValueError("Common noise needs a seed per episode, which this batched env lacks.")
        if not factory.capabilities.resets_rows and (plan.trial_length > 1 or plan.ignore_done):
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
        observations, actions = self.description.flat_spaces()
        demand.check_size(plan, observations.row_size + actions.row_size)
        tasks = () if plan.tasks is None else plan.tasks.objects
        if isinstance(demand.options, bytes) and self.supervisor.remote:
            tasks = [*tasks, pickling.loads(demand.options)]
        edition = 0 if plan.tasks is None else self._changes.edition(plan.tasks.objects)
        plan = plan.but(key=self.seeds.key(seed), edition=edition)
        plan = self._placement.complete(plan, self._owner.sync, self.supervisor, tasks)
        recording = Recording(observations, actions)
        self._loop.start(plan)
        self.has_tasks |= plan.tasks is not None
        with _progress_bar(progress, plan, demand, recording) as update:
            for lanes in demand.rounds(plan, recording, self.num_envs, self._factory.limit):
                self._loop.run(lanes, recording, update)
        self._owner.sync.after_call()
        self._changes.overlook()
        index = demand.select(plan, recording.index())
        paths = recording.paths(index, plan.trial_length)
        paths.tasks = None if plan.tasks is None else task_maps.numbered(plan.tasks.objects)
        return paths


class RunnerSampler(BaseSampler):
    """Base of the samplers that have a `Runner`."""

    def __init__(self, runner: Runner) -> None:
        super().__init__(runner.seeds, runner)
        self.num_envs = runner.num_envs
        self.max_path_length = runner.settings.max_path_length
