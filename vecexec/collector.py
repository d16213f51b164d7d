"""`Collector`: a fixed number of steps per call, from envs that run one trial after another."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import numpy as np

from vecexec._engine.envs import warn
from vecexec._engine.settings import Schedule, Settings
from vecexec._random import seeding
from vecexec._sampling.assembly import Assembly, Tally, summarize
from vecexec._sampling.base_sampler import BaseSampler, Seeds
from vecexec._sampling.context import Policy
from vecexec._sampling.crew import ManyLoops, OneLoop
from vecexec._sampling.ledger import Ledger
from vecexec._sampling.plan import Plan, actors
from vecexec._sampling.policies import fresh_state
from vecexec._sampling.runner import Placement, make_factory
from vecexec._sampling.supply import TaskNumbers
from vecexec._sampling.trials import NO_TASK, Supply, TaskBook
from vecexec._util import checks, trees
from vecexec._util.pickling import public
from vecexec._util.trees import Array
from vecexec._workers.transport import Workers
from vecexec.protocols import GetState, TaskHook
from vecexec.rollout import Rollout

STATE_FORMAT = "vecexec.collector"
STATE_VERSION = 2

# With the policy in workers, a large rollout comes in several runs, as each is held thrice.
_RUNS, _LEAST_RUN = 16, 1 << 18  # at most so many, each of at least so many bytes


def _detached(leaf: Any) -> Any:
    return leaf.detach() if hasattr(leaf, "detach") else leaf


@public
class Collector(BaseSampler):
    """Runs `policy(obs, ctx)` in `num_envs` envs, each of which goes from trial to trial.

    Trial `j` of env `i` follows from `(seed, i, j)`. So for unchanged weights, the data depends
    neither on `workers`, `policy_in` and `schedule`, nor on how the steps are cut into calls.

    Args:
        num_envs: the width of a rollout. A list of factories says it too.
        trial_length: the episodes of a trial, across which the policy keeps its state.
        tasks: each trial's task is drawn uniformly from this sequence, or is `tasks(rng)`. It is
            drawn in the call that holds the trial's first step. Assign to `tasks` to change them.
        env, policy, max_path_length, workers, seed, set_task, timeout, restarts, start_timeout,
        close_timeout, policy_in, get_state, schedule, fixed_batch: as for `Sampler`.
    """

    def __init__(
        self,
        env: Any,
        policy: Policy,
        *,
        num_envs: int | None = None,
        max_path_length: int | None = None,
        trial_length: int = 1,
        tasks: Sequence[Any] | Array | Callable[[np.random.Generator], Any] | None = None,
        workers: Workers = 0,
        seed: int | None = None,
        set_task: TaskHook | None = None,
        timeout: float | None = None,
        restarts: int = 0,
        start_timeout: float | None = None,
        close_timeout: float | None = None,
        policy_in: Literal["caller", "workers"] = "caller",
        get_state: GetState | None = None,
        schedule: Schedule = "lockstep",
        fixed_batch: bool = False,
    ) -> None:
        checks.function("policy", policy, "policy(obs, ctx)")
        self.policy = policy
        self._trial_length = checks.integer("trial_length", trial_length)
        settings = Settings(
            max_path_length=max_path_length,
            workers=workers,
            seed=seed,
            set_task=set_task,
            timeout=timeout,
            restarts=restarts,
            start_timeout=start_timeout,
            close_timeout=close_timeout,
            policy_in=policy_in,
            get_state=get_state,
            schedule=schedule,
            fixed_batch=fixed_batch,
        )
        self._seeds = Seeds(settings.root)
        self._numbers = TaskNumbers()
        self._tasks = None
        self.tasks = tasks
        factory = make_factory(env, num_envs, settings)
        if not factory.capabilities.seeds_rows:
            raise ValueError(
                "env must take a seed for each episode, which this batched env does not. "
                "Step it with an Executor."
            )
        self._placement = Placement(settings)
        self._factory = factory
        self._go_to(np.zeros(factory.size, np.int64))
        kind = ManyLoops if self._placement.distributed else OneLoop
        self._crew: OneLoop | ManyLoops = kind(factory, settings)
        super().__init__(self._seeds, self._crew)
        warn(self._crew.description)

    def _go_to(self, trials: Array) -> None:
        self._ledger = Ledger.before(trials)
        self._tally = Tally.of_nothing(len(trials))
        self._is_there = False  # whether the envs stand where the ledger says
        self._had_tasks = False  # in the last call

    @property
    def num_envs(self) -> int:
        """The width of a rollout."""
        return self._factory.size

    @property
    def max_path_length(self) -> int | None:
        """The steps after which an episode is truncated, or None."""
        return self._factory.limit

    @property
    def trial_length(self) -> int:
        """The episodes in a trial."""
        return self._trial_length

    @property
    def tasks(self) -> Any:
        """A sequence, a function of a NumPy generator, or None. For trials yet to start."""
        return self._tasks

    @tasks.setter
    def tasks(self, tasks: Any) -> None:
        if tasks is None and self._numbers.has_had_tasks:
            raise ValueError(
                "tasks must be a sequence or a function once envs have had some, got None."
            )
        if tasks is not None and not callable(tasks):
            checks.sequence("tasks", tasks)
        self._tasks = tasks

    def collect(self, steps: int, *, params: Any = None) -> Rollout:
        """Return the next (steps, num_envs) steps. `params` become `ctx.params`.

        A call that fails has had no effect, and the next one starts from the same place.
        """
        steps = checks.integer("steps", steps)
        with self._seeds.attempt():
            with self._crew.supervisor.serving():
                rollout, ledger, tally, numbers = self._collect(steps, params)
            self._ledger, self._tally, self._numbers = ledger, tally, numbers
            self._had_tasks = self._tasks is not None
            self._is_there = True
            self._seeds.calls += 1
            return rollout

    def _collect(self, steps: int, params: Any) -> tuple[Rollout, Ledger, Tally, TaskNumbers]:
        """Return the rollout, and what the collector is to hold afterwards."""
        crew = self._crew
        observations, actions = crew.description.flat_spaces()
        size = steps * self.num_envs * (observations.row_size + actions.row_size + 20)
        checks.fits(f"{steps:,} steps of {self.num_envs:,} envs", size)
        numbers, supply = self._numbers.next(self._tasks)
        plan = Plan(
            actors=actors((self.policy, params)),
            key=seeding.branch(self._seeds.root, seeding.TRIALS),
            trial_length=self.trial_length,
        )
        plan = self._placement.complete(plan, crew.sync, crew.supervisor, [self._tasks])
        is_there = self._is_there and self._had_tasks == (self._tasks is not None)
        self._is_there = False
        crew.begin()

        runs = min(_RUNS, math.ceil(size / _LEAST_RUN)) if self._placement.distributed else 1
        assembly = Assembly(steps, self.num_envs, observations)
        ledger, pickles = self._run(assembly, plan, supply, steps, runs, is_there)
        crew.sync.after_call()
        rollout, tally = self._rollout(assembly.fields(actions), ledger, pickles)
        return rollout, ledger, tally, numbers

    def _run(
        self, assembly: Assembly, plan: Plan, supply: Supply, steps: int, runs: int, is_there: bool
    ) -> tuple[Ledger, dict[int, bytes]]:
        """Fill the assembly. Return where the envs then stand, and all tasks that may have run."""
        ledger = self._ledger
        pickles = {NO_TASK: b"", **ledger.pickles, **dict(zip(supply.ids, supply.pickles))}
        length = math.ceil(steps / runs)
        for first in range(0, steps, length):
            count = min(length, steps - first)
            plan = plan.but(slice=self._seeds.calls * _RUNS + first // length)
            states = []
            for share, piece in self._crew.collect(plan, supply, count, ledger, is_there):
                assembly.add(first, share, piece.grid)
                pickles |= piece.pickles
                states += [(slots + share.start, state) for slots, state in piece.states]
            del piece
            ledger = ledger.after(assembly.steps(first, first + count), pickles, states)
            is_there = True
        return ledger, pickles

    def _rollout(
        self, fields: dict[str, Any], after: Ledger, pickles: dict[int, bytes]
    ) -> tuple[Rollout, Tally]:
        before, actions = self._ledger, self._crew.description.flat_spaces()[1]
        starts = fields["trial_starts"]
        ran = {*fields["task_ids"][0].tolist(), *fields["task_ids"][starts].tolist()}
        book = TaskBook(pickles)
        previous = actions.zeros(self.num_envs)
        for array, recent in zip(previous, before.history[-1] if before.history else ()):
            array[...] = recent[-1] if actions.declared else None
        carried = trees.apply(lambda sums: np.where(starts[0], 0.0, sums), self._tally)
        summary, tally = summarize(fields, carried)
        fresh = fresh_state(self.policy, self.num_envs)
        initial_state = before.initial_state(fresh, like=after.states)
        rollout = Rollout(
            **fields,
            tasks={task_id: book[task_id] for task_id in sorted(ran)},
            initial_state=trees.apply(_detached, initial_state),
            _before=(
                actions.tree(previous) if actions.declared else None,
                before.rewards,
                before.done,
            ),
            _summary=summary,
        )
        return rollout, tally

    def sample_tasks(self, n: int, seed: int | None = None) -> Any:
        """Ask the first env for `n` tasks. A `seed` is passed on, if there is one."""
        with self._seeds.lock:
            self._is_there = False  # that env may draw from the streams of its episode
            return super().sample_tasks(n, seed)

    def state_dict(self) -> dict[str, Any]:
        """JSON-able data, from which a collector on any layout starts the running trials again."""
        with self._seeds.lock:
            return {
                **super().state_dict(),
                "format": STATE_FORMAT,
                "version": STATE_VERSION,
                "trials": self._ledger.trials.tolist(),
                "tasks": self._numbers.state(),
            }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from `state`, which `state_dict` has given for the same `num_envs` and `tasks`."""
        checks.checkpoint(state, STATE_FORMAT, STATE_VERSION)
        given = checks.sequence("state['trials']", state.get("trials"), self.num_envs)
        trials = [checks.integer("each of state['trials']", each, 0) for each in given]
        numbers = self._numbers.loaded(state.get("tasks"), state["version"], self._tasks)
        with self._seeds.lock:
            self._seeds.load(state)
            self._numbers = numbers
            self._go_to(np.array(trials, np.int64))

    def close(self) -> None:
        """Close the envs and the collector's own workers. `state_dict` still works."""
        super().close()
        self._go_to(self._ledger.trials)
