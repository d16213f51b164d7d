"""Running a sampler's call: deciding how many episodes it needs, and cutting them into jobs.

Start with `sample_paths`. A *round* is one set of jobs. A call that asks for a number of steps may
need several rounds, because nobody knows beforehand how long the episodes are.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from vecexec._data import task_maps
from vecexec._random import seeding
from vecexec._random.sources import Seeded
from vecexec._sampling.episodes import Episodes
from vecexec._sampling.loop import Result, Watcher
from vecexec._sampling.path_buffer import Index, PathBuffer, trial_of
from vecexec._sampling.plan import MOST_FAILURES, Chunk, Job, Plan, freeze_options
from vecexec._sampling.runner import Runner
from vecexec._sampling.tasks import Task, TaskTable
from vecexec._util import checks, pickling
from vecexec._util.pickling import LazyPickle
from vecexec._util.trees import Array
from vecexec.errors import EnvError, StateError
from vecexec.paths import Paths

# A round runs at most this many times the episodes seen so far, which bounds a wrong estimate.
_GROWTH = 4


@dataclasses.dataclass
class Quota:
    """How much a call must return: at least `units` units, and enough units for `min_steps`.

    A unit is one trial of one task. With `pooled`, it is that many episodes of every task.
    """

    units: int | list[int] = 1  # for all tasks, or for each
    min_steps: int = 0
    pooled: int = 0
    # The reset options: a pickle, or a function of the task and the episode.
    options: Callable[[int, int], Any] | bytes | None = None

    def _units(self, group: int) -> int:
        return self.units[group] if isinstance(self.units, list) else self.units

    def _episodes_per_unit(self, plan: Plan) -> int:
        return self.pooled * plan.num_tasks or plan.trial_length

    def total(self, plan: Plan) -> tuple[int, int]:
        """Return the least numbers of episodes and steps that the call will return."""
        groups = 1 if self.pooled else plan.num_tasks
        units = sum(self.units) if isinstance(self.units, list) else self.units * groups
        episodes = units * self._episodes_per_unit(plan)
        return episodes, max(episodes, self.min_steps * groups)

    def _unit_steps(
        self, plan: Plan, index: Index, failures: list[EnvError]
    ) -> list[tuple[Any, Array, Array]]:
        """Return for each task, or for the pool, its span of `index`, its units and their steps.

        The units are given by path, and the steps by unit. A unit that has failed has no steps.
        """
        cuts = [0, len(index.tasks)]
        if not self.pooled:
            cuts = np.searchsorted(index.tasks, np.arange(plan.num_tasks + 1)).tolist()
        units = index.episodes // (self.pooled or plan.trial_length)
        tried = [0] * (len(cuts) - 1)
        for task, unit in (trial_of(each, plan.trial_length) for each in failures):
            tried[task] = max(tried[task], unit + 1)
        spans = zip(map(slice, cuts, cuts[1:]), tried)
        return [(s, units[s], np.bincount(units[s], index.lengths[s], n)) for s, n in spans]

    def rounds(
        self, plan: Plan, tasks: list[Task], buffer: PathBuffer, envs: int, limit: int | None
    ) -> Iterator[list[Job]]:
        """Yield the jobs of each round, until `buffer` has enough."""
        longest = math.inf if limit is None else limit * self._episodes_per_unit(plan)
        least = math.ceil(self.min_steps / longest)
        needs = {
            group: (range(max(self._units(group), least)), self.min_steps)
            for group in range(1 if self.pooled else plan.num_tasks)
        }
        options = Seeded(self.options) if callable(self.options) else self.options
        while needs:
            yield self._jobs(plan, tasks, needs, envs, options)
            needs = {}
            if not self.min_steps:
                return
            found = self._unit_steps(plan, buffer.index(plan.trial_length), buffer.failures)
            for group, (_, _, steps) in enumerate(found):
                missing = self.min_steps - int(steps.sum())
                if missing > 0 and _given_up_after(steps) > len(steps):
                    estimate = _GROWTH * len(steps)
                    if steps.any():
                        estimate = min(math.ceil(missing / steps.mean()), estimate)
                    needs[group] = range(len(steps), len(steps) + estimate), missing

    def _jobs(
        self,
        plan: Plan,
        tasks: list[Task],
        needs: dict[int, tuple[range, int]],
        envs: int,
        options: Seeded | bytes | None,
    ) -> list[Job]:
        if self.pooled:
            units = needs[0][0]
            episodes = range(units.start * self.pooled, units.stop * self.pooled)
            needs = dict.fromkeys(range(plan.num_tasks), (episodes, 0))
        width = max(1, envs // len(needs))
        streams = plan.noise_ids or range(plan.num_tasks)
        # If a task has only one job, that job can count the steps and stop by itself.
        is_open = width == 1 and not callable(options)
        jobs = []
        for k, (trials, missing) in needs.items():
            for first in range(min(width, len(trials))):
                some = trials[first::width]
                its_own: Any = options
                if callable(options):
                    key = seeding.child(plan.key, streams[k])
                    its_own = _frozen_options(options, key, k, some, plan)
                jobs.append(Job(tasks[k], some, streams[k], missing * is_open, its_own))
        return jobs

    def select(self, plan: Plan, buffer: PathBuffer) -> tuple[Index, list[EnvError]]:
        """Return the paths and failures, without the units that ran beyond the need.

        Units are kept by their number and not by when they ended, so short ones are not favoured.
        """
        index = buffer.index(plan.trial_length)
        failures = sorted(buffer.failures, key=lambda each: trial_of(each, plan.trial_length))
        if not self.min_steps:
            return index, failures
        keep, counts = np.zeros(len(index.ids), bool), []
        for group, (span, units, steps) in enumerate(self._unit_steps(plan, index, failures)):
            enough = int(np.searchsorted(steps.cumsum(), self.min_steps)) + 1
            counts.append(max(min(enough, _given_up_after(steps)), self._units(group)))
            keep[span] = units < counts[-1]
        places = (trial_of(each, plan.trial_length) for each in failures)
        needed = [each for each, (task, unit) in zip(failures, places) if unit < counts[task]]
        return index.where(keep), needed


def _given_up_after(steps: Array) -> int:
    """Count the units up to MOST_FAILURES failures in a row, or return more than all if none."""
    start = (steps == 0).tobytes().find(b"\1" * MOST_FAILURES)
    return len(steps) + 1 if start < 0 else start + MOST_FAILURES


def _frozen_options(
    options: Seeded, job_key: int, task: int, trials: range, plan: Plan
) -> dict[int, bytes | None]:
    """Return each episode's pickled options. The function's draws follow the episode's seed."""
    frozen, length = {}, plan.trial_length
    for episode in (trial * length + position for trial in trials for position in range(length)):
        first = episode - episode % plan.seed_span
        key = seeding.child(seeding.child(job_key, first), seeding.OPTIONS)
        frozen[episode] = freeze_options(options(key, task, episode), "reset_options(...)")
    return frozen


def sample_paths(
    runner: Runner,
    plan: Plan,
    quota: Quota,
    table: TaskTable | None = None,
    seed: int | None = None,
    progress: bool = False,
) -> Paths:
    """Run a sampler's call and return its paths. Call this inside `runner.seeds.attempt()`.

    The call advances the sampler's seeds, unless it has a `seed` of its own.
    """
    with runner.serving():
        runner.failures = []
        num_tasks = plan.num_tasks if table is None else len(table)
        plan = plan._replace(key=runner.seeds.key(seed), num_tasks=num_tasks)
        _check(runner, plan, quota, table)
        sent: list[Any] = []
        if table is None:
            tasks = [Task(k, k) for k in range(plan.num_tasks)]
        else:
            tasks = table.each(runner.seeds.root, runner.factory.batched)
            if runner.supervisor.remote:
                sent = table.with_code()
            listed = LazyPickle[Sequence[Any]](table.listed, "tasks")
            plan = plan._replace(tasks=listed)
        if isinstance(quota.options, bytes) and runner.supervisor.remote:
            sent = [*sent, pickling.loads(quota.options)]
        runner.start(runner.prepare(plan), sent)
        runner.has_tasks |= table is not None
        buffer, factory = PathBuffer(*runner.spaces), runner.factory
        with _progress_bar(progress, plan, quota, buffer, factory.limit) as watch:
            for jobs in quota.rounds(plan, tasks, buffer, factory.size, factory.limit):
                run_jobs(runner, jobs, buffer, watch)
        index, failures = quota.select(plan, buffer)
        if not len(index.ids):
            runner.failures = failures
            failures[0].advice = f"\nAll {len(failures):,} trials have failed. See .failures."
            raise failures[0]
        runner.report(failures)
        paths = buffer.paths(index, plan.trial_length)
        paths.tasks = None if table is None else task_maps.numbered(table.listed)
        if not factory.capabilities.seeds_rows:
            paths.seeds.fill(-1)
    if seed is None:
        runner.seeds.count_call()
    return paths


def _check(runner: Runner, plan: Plan, quota: Quota, table: TaskTable | None) -> None:
    if table is None and runner.has_tasks:
        raise StateError(
            "This sampler's envs hold tasks from an earlier call, so they are no longer as "
            "built. Pass tasks=, or make a new sampler."
        )
    runner.description.check_tasks(() if table is None else table.listed)
    seeds_rows, resets_rows = runner.factory.capabilities
    if plan.noise_ids is not None and not seeds_rows:
        raise ValueError("Common noise needs a seed per episode, which this batched env lacks.")
    if plan.seed_span > 1 and not seeds_rows:
        raise ValueError("seed_per needs a seed per episode, which this batched env lacks.")
    if not resets_rows and (plan.trial_length > 1 or plan.ignore_done):
        raise ValueError(
            "This batched env resets its rows by itself, so it can neither run trials nor "
            "step past the end of an episode."
        )
    episodes, steps = quota.total(plan)
    step_size = sum(space.row_size for space in runner.spaces)
    size = episodes * (step_size + 64) + steps * (step_size + 8)
    checks.fits(f"{episodes:,} episodes with at least {steps:,} steps", size)


@contextlib.contextmanager
def _progress_bar(
    show: bool, plan: Plan, quota: Quota, finished: PathBuffer, limit: int | None
) -> Iterator[Watcher | None]:
    """Yield a watcher that draws the bar. A running episode counts as its share of `limit`."""
    if not show:
        yield None
        return
    from tqdm.auto import tqdm

    total = quota.total(plan)[bool(quota.min_steps)]
    unit = "steps" if quota.min_steps else "episodes"
    form = "Sampling: {percentage:3.0f}%|{bar}| {n:.0f}/{total} {unit} [{elapsed}{postfix}]"
    with tqdm(total=total, unit=unit, bar_format=form, miniters=0) as bar:

        def watch(episodes: Episodes | None, running: PathBuffer | None) -> None:
            buffers = [finished] if running is None else [finished, running]
            steps, done = sum(b.steps for b in buffers), float(sum(b.episodes for b in buffers))
            if episodes is not None and limit is not None:
                done += episodes.t[episodes.running].sum() / limit
            bar.set_postfix_str("" if quota.min_steps else f"{steps:,} steps", refresh=False)
            bar.update(max(min(steps if quota.min_steps else done, total) - bar.n, 0))

        yield watch


def run_jobs(
    runner: Runner, jobs: list[Job], buffer: PathBuffer, watch: Watcher | None = None
) -> None:
    """Deal the jobs to the loops, and add their paths to `buffer`."""
    loops, factory = len(runner.shares), runner.factory
    groups = [[jobs]]
    if runner.is_spread:
        groups = _cut(jobs, loops, len(runner.shares[0]), factory.batched)
    dealers = [_Dealer(groups)] * loops
    # Such an env's episodes depend on where they run, so each group has a fixed loop.
    if not factory.capabilities.seeds_rows:
        dealers = [_Dealer(groups[number::loops]) for number in range(loops)]

    def take(number: int, result: Result) -> None:
        buffer.extend(result.buffer)
        if watch is not None:
            watch(None, None)

    runner.run(lambda number: dealers[number].next(number), take, watch)


def _cut(jobs: list[Job], loops: int, envs: int, batched: bool) -> list[list[list[Job]]]:
    """Cut jobs into groups that fit one loop's envs, and each group into chunks of its trials.

    The cut never depends on timing, so a policy sees the same batches in every run.
    """
    trials = sum(len(job.trials) for job in jobs)
    tasks = len({job.task.index for job in jobs})
    has_few_tasks, has_jobs_for_all = tasks < 8 * loops, len(jobs) >= tasks * loops
    striped = has_few_tasks and has_jobs_for_all
    # Small groups balance the load, and large ones spread the cost of a policy call.
    wanted = envs if batched else max(math.ceil(trials / (4 * loops)), 8 if striped else 1)
    width = min(envs, wanted, math.ceil(len(jobs) / loops))
    # With few tasks, one slow task would keep one loop busy alone, so spread its jobs over all.
    span = width * (loops if striped else 1)
    blocks = [jobs[start : start + span] for start in range(0, len(jobs), span)]
    groups = [block[i :: span // width] for block in blocks for i in range(span // width)]
    depth = math.ceil(trials / (8 * loops * width))
    return [_waves(group, depth) for group in groups if group]


def _waves(group: list[Job], depth: int) -> list[list[Job]]:
    """Cut a group into chunks that have up to `depth` trials of each job."""
    if any(job.min_steps for job in group):
        return [group]
    longest = max(len(job.trials) for job in group)
    return [
        [job._replace(trials=some) for job in group if (some := job.trials[i : i + depth])]
        for i in range(0, longest, depth)
    ]


class _Dealer:
    """Hands out chunks. A loop finishes its group first, since its envs hold those tasks.

    It then takes an untouched group, or else helps with the one that has the most chunks left.
    """

    def __init__(self, groups: list[list[list[Job]]]) -> None:
        self._untouched = collections.deque(groups)
        self._current: dict[int, list[list[Job]]] = {}

    def next(self, loop: int) -> Chunk | None:
        if not self._current.get(loop):
            others = max(self._current.values(), key=len, default=[])
            self._current[loop] = self._untouched.popleft() if self._untouched else others
        if not self._current[loop]:
            return None
        jobs = self._current[loop].pop(0)
        # This stream is unique, since no two chunks begin with the same task and trial.
        return Chunk(jobs, (0, jobs[0].task.index, jobs[0].trials.start))
