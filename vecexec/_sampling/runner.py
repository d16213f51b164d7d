"""Running the loops of a sampler or collector, either one in the caller or one per process."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import logging
import pkgutil
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from vecexec._engine.engine import Engine
from vecexec._engine.envs import agree, warn
from vecexec._engine.factory import Batched, EnvFactory, Twinned, count_listed
from vecexec._engine.messages import Description
from vecexec._engine.settings import Settings
from vecexec._globals.sync import supervise
from vecexec._globals.watch import look_at_large
from vecexec._random import seeding
from vecexec._sampling.episodes import Episodes
from vecexec._sampling.loop import Loop, Pause, Result, Watcher
from vecexec._sampling.plan import Chunk, Plan
from vecexec._util import checks, gym_compat
from vecexec._util.memory import Recycler
from vecexec._util.trees import Array
from vecexec._workers.handles import Call, Handle, LocalHandle
from vecexec._workers.transport import are_threads, count_processes
from vecexec.errors import EnvError

# Maps the start of an id's entry point to a function of the spec and the settings. The function
# returns a faster `env` argument that gives the same episodes, or None.
_FASTER = {
    "vecexec.envs.": "vecexec.envs.catalog:faster",
    "ale_py.env:AtariEnv": "vecexec.adapters.ale:faster",
}
# The entry points of envs that take only 0.5 ms to build.
_CHEAP = ("gymnasium.envs.classic_control.", "vecexec.envs.pendulum")


def _entry_point(env: Any) -> str:
    if isinstance(env, Twinned):
        return str(env.spec.entry_point)
    return str(gym_compat.find_spec(env).entry_point) if isinstance(env, str) else ""


def fastest_form(env: Any, settings: Settings) -> Any:
    entry_point = _entry_point(env) if isinstance(env, str) else ""
    for start, function in _FASTER.items():
        if entry_point.startswith(start):
            return pkgutil.resolve_name(function)(gym_compat.find_spec(env), settings) or env
    return env


def default_num_envs(env: Any, settings: Settings) -> int:
    """Return the number of envs for a sampler whose user has given none.

    It is the same for up to 8 workers, so that a policy in the caller sees the same batches. Envs
    that are cheap to build are many, so that a usual meta-batch runs all at once. A fixed batch
    would be padded to that size, so it gets many envs only if the user has chosen `Batched`.
    """
    if are_threads(settings.workers):  # one env per thread, so that each goes at its own pace
        return count_listed(env) or count_processes(settings.workers)
    few, fastest = max(32, 4 * count_processes(settings.workers)), fastest_form(env, settings)
    if settings.fixed_batch:
        return count_listed(env) or few * (16 if isinstance(env, Batched) else 1)
    if isinstance(fastest, Batched):
        return max(fastest.usual_size, 16 * few)
    return count_listed(env) or max(few, 400 * _entry_point(env).startswith(_CHEAP))


class Seeds:
    """A root seed and two counts, from which all of a sampler's seeds are derived.

    Attributes:
        calls: how many calls have succeeded.
        task_draws: how often `sample_tasks` was called since the last of those.
    """

    def __init__(self, root: int) -> None:
        self.root = root
        self.calls = self.task_draws = 0
        self.lock = threading.RLock()

    @contextlib.contextmanager
    def attempt(self) -> Iterator[None]:
        """Wrap one of the user's calls, and restore the counts if it fails."""
        with self.lock:
            counts = self.calls, self.task_draws
            try:
                yield
            except BaseException:
                self.calls, self.task_draws = counts
                raise

    def count_call(self) -> None:
        self.calls, self.task_draws = self.calls + 1, 0

    def key(self, seed: int | None = None) -> int:
        """Return the key of the next call, or of a call that has its own `seed`."""
        if seed is None:
            return seeding.branch(self.root, seeding.CALLS, self.calls)
        return seeding.branch(checks.integer("seed", seed, 0), seeding.FIXED_CALLS)

    def task_key(self) -> int:
        return seeding.branch(self.root, seeding.TASKS, self.calls, self.task_draws)


def _make_loop(factory: EnvFactory, settings: Settings, part: range, generation: int) -> Loop:
    return Loop(Engine(factory, settings, part=part, generation=generation), settings)


class Runner:
    """Owns the loops. A call runs in `serving()`, and uses `start` and `run`, or `submit`.

    With the policy in the caller there is one loop, whose `engine` may have workers. With the
    policy in workers, each process has a loop, whose envs are all in that process.

    Attributes:
        shares: the envs of each loop. A loop's number is its index in this list.
        pauses: where each loop stands, if its trials outlast a call. Whoever runs such trials keeps
            this up to date. A lost worker's successor continues from it with new trials.
        memory: recycles the large arrays of results.
        has_tasks: whether some env may have been given a task.
        failures: the errors that the last call has skipped.
    """

    description: Description

    def __init__(self, factory: EnvFactory, settings: Settings, engine: Engine | None = None):
        self.factory, self.settings, self.seeds = factory, settings, Seeds(settings.root())
        self.pauses: list[Pause] | None = None
        self.memory = Recycler()
        self.has_tasks = False
        self.failures: list[EnvError] = []
        self.is_spread = settings.policy_in == "workers" and count_processes(settings.workers) > 0
        self._plan: Plan | None = None  # set once every loop has it
        self._calls: list[Call] = []  # submitted, and not yet waited for
        self._generation = 0
        self._engine = None if self.is_spread else engine or Engine(factory, settings)
        if self._engine is None:
            self.supervisor, self.sync = supervise(
                factory.watch, factory.size, settings.workers, settings.limits, self._set_up
            )
            self._loops = self.supervisor.handles
            self.supervisor.start()
        else:
            self.supervisor, self.sync = self._engine.supervisor, self._engine.sync
            self.description = self._engine.description
            self._loops = [LocalHandle(range(factory.size), Loop(self._engine, settings))]
        self.serving = self.supervisor.serving
        self.shares = [loop.share for loop in self._loops]
        self.spaces = factory.flat_spaces(self.description)
        self.supervisor.on_close(self._release)

    @staticmethod
    def of(env: Any, num_envs: int | None, settings: Settings) -> Runner:
        """Check a user's arguments, and make a runner from them."""
        size = checks.integer("num_envs", count_listed(env) if num_envs is None else num_envs)
        env = fastest_form(env, settings)
        factory = EnvFactory(env, size, settings, alike=True)
        if not factory.capabilities.seeds_rows and settings.restarts:
            raise ValueError(
                f"restarts must be 0 with this batched env, got {settings.restarts}: it takes no "
                "seed per episode, so lost episodes cannot run again."
            )
        is_lockstep = settings.schedule == "lockstep" or settings.policy_in == "workers"
        if not factory.capabilities.seeds_rows and not is_lockstep:
            raise ValueError(
                f'schedule must be "lockstep" for this batched env, got {settings.schedule!r}.'
            )
        runner = Runner(factory, settings)
        warn(runner.description)
        return runner

    def _release(self) -> None:
        self._plan = self.pauses = None
        self._calls, self.memory = [], Recycler()

    def is_local(self, number: int) -> bool:
        return isinstance(self._loops[number], LocalHandle)

    # One of the user's calls

    def begin(self) -> None:
        """Begin a user's call, and repair whatever the last call left broken."""
        if self._engine is None:
            self.supervisor.begin(keep_calls=bool(self._calls))
        else:
            self._engine.begin()

    def sample_tasks(self, *args: Any) -> Any:
        with self.serving():
            self.begin()
            self.sync.update()
            call = self._loops[0].call("sample_tasks", (self.seeds.task_key(), *args))
            (tasks,) = self.supervisor.gather([call])
        self.seeds.task_draws += len(args) == 1
        return tasks

    def prepare(self, plan: Plan) -> Plan:
        """Return the plan with a copy of the policy if workers need one, and track its globals."""
        if self.settings.policy_in == "caller" or self.settings.shares_policy:
            return plan
        self.sync.follow_policy(plan.policies.open())
        return plan._replace(policies=plan.policies.sealed())

    def _update_workers(self, sent: Sequence[Any] = ()) -> None:
        self._plan, self._calls = None, []
        self.begin()
        self.sync.update(sent)

    def start(self, plan: Plan, sent: Sequence[Any] = ()) -> None:
        """Give every loop the plan. They go on with their episodes if there are `pauses`.

        `sent` are the tasks and options that the chunks will bring.
        """
        self._update_workers(sent)
        self.supervisor.broadcast(self._loops, "start", plan, self.pauses is not None)
        self._plan = plan

    def run(
        self,
        next_chunk: Callable[[int], Chunk | None],
        take: Callable[[int, Result], None],
        watch: Watcher | None = None,
    ) -> None:
        """Give each loop chunks until there is none for it, and `take` the results as they come.

        `watch` is called after each step of a loop in this process.
        """
        supervisor = self.supervisor
        busy: dict[Call, int] = {}

        def feed(number: int) -> None:
            if chunk := next_chunk(number):
                busy[self._loops[number].call("run", (chunk,))] = number

        def serve(block: bool) -> None:
            done = supervisor.poll(list(busy), block)
            while done:  # keep no call in a variable, since it holds a second copy of its buffer
                number = busy.pop(done[0])
                take(number, supervisor.gather([done.pop(0)])[0])
                feed(number)

        def between_steps(episodes: Episodes, buffer: Any) -> None:
            serve(block=False)
            if watch is not None:
                watch(episodes, buffer)

        first = self._loops[0]
        local = first.target if isinstance(first, LocalHandle) else None
        classes = self.description.classes if self.supervisor.local else ()
        look_at_large(classes)
        try:
            chunk = local and next_chunk(0)
            for number in range(bool(local), len(self._loops)):
                feed(number)
            while local and chunk:
                take(0, local.run(chunk, between_steps if busy else watch))
                chunk = next_chunk(0)
            while busy:
                serve(block=True)
        finally:
            if self.is_spread:
                supervisor.abandon()
        look_at_large(classes, after_envs=True)

    def submit(self, plan: Plan, chunks: Sequence[Chunk]) -> None:
        """Send each loop the plan and a chunk, without waiting. All loops must be in workers."""
        self._update_workers()
        calls: list[Call] = []
        for loop, chunk in zip(self._loops, chunks):
            calls += loop.call("start", (plan, True), start_up=True), loop.call("run", (chunk,))
        self._calls = calls
        self.supervisor.flush()

    def is_done(self) -> bool:
        return len(self.supervisor.poll(self._calls, block=False)) == len(self._calls)

    def wait(self) -> list[Result]:
        """Wait for the chunks that were submitted, and return their results."""
        calls, self._calls = self._calls, []
        return self.supervisor.gather(calls)[1::2]

    def report(self, failures: list[EnvError]) -> None:
        """Keep and log a call's skipped `failures`. Their order must not depend on the workers."""
        self.failures = failures
        if failures:
            first = failures[0]
            message = (
                f"Skipped {len(failures)} trial(s) that failed. They are listed in .failures. The "
                f"first was task {first.task}, episode {first.episode}, in {first.doing}: "
                f"{first.original_type}: {first.original_message}"
            )
            ((env, count),) = collections.Counter(e.env_index for e in failures).most_common(1)
            if count == len(failures) > 3 and self.factory.size > 1:
                message += f"\nAll were in env {env}, which may itself be broken."
            logging.getLogger("vecexec").warning("%s", message)

    def reseed(self, root: int) -> None:
        """Take a checkpoint's root seed. Rebuild the envs if their constructors draw from it."""
        is_new = root != self.settings.root()
        if is_new and self.description.constructors_draw and not self.supervisor.closed:
            with self.serving():
                self._plan, self._calls, self.pauses = None, [], None
                self.settings = dataclasses.replace(self.settings, seed=root)
                if self._engine is None:
                    self.begin()
                    self.supervisor.rebuild()
                else:
                    self._engine.rebuild_from(root)
        self.seeds.root = root

    # Trials that outlast a call

    def before_trials(self, trial_length: int, trials: Array) -> list[Pause]:
        """Return pauses in which all envs are free, and their next trials have these numbers."""
        pauses = []
        for share in self.shares:
            episodes = Episodes(len(share), trial_length, *self.spaces)
            episodes.episode[:] = trials[share.start : share.stop] * trial_length - 1
            pauses.append(Pause(episodes, [], []))
        return pauses

    def restore(self, pauses: list[Pause], sent: Sequence[Any] = ()) -> None:
        """Have every loop go on from its pause. `sent` is as for `start`."""
        self.pauses = None
        self._update_workers(sent)
        self._restore(self._loops, pauses)
        self.pauses = pauses

    def _restore(self, loops: list[Handle], pauses: list[Pause]) -> None:
        its_own = dict(zip(self._loops, pauses))
        arguments = {loop: (its_own[loop]._replace(states=[]),) for loop in loops}
        self.supervisor.call_each("restore", arguments)

    def _set_up(self, loops: list[Handle]) -> None:
        """Build the loops, at first and after a worker is lost. The supervisor calls this."""
        descriptions = self.sync.build(loops, lambda: self._create(loops))
        self._generation += 1
        if not hasattr(self, "description"):
            self.description = agree(descriptions, self.factory.alike)
        if self.pauses is not None:
            self._restore(loops, self.pauses)
        if self._plan is not None:
            self.supervisor.broadcast(loops, "start", self._plan, self.pauses is not None)

    def _create(self, loops: list[Handle]) -> list[Description]:
        ours = self.settings
        same: Any = {"fixed_batch": ours.fixed_batch, "shares_policy": ours.shares_policy}
        settings = Settings(seed=ours.root(), policy_in="workers", **same)
        args = {loop: (self.factory, settings, loop.share, self._generation) for loop in loops}
        return self.supervisor.create_each(_make_loop, args)
