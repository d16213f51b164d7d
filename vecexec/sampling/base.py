"""What all samplers share: envs, workers, the count of calls, and running a plan."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal, TypeVar

from vecexec import checks, seeding
from vecexec.engine.fleet import Fleet, warn
from vecexec.engine.recipe import Batched, Hooks, Recipe
from vecexec.errors import StateError
from vecexec.layout import Layout
from vecexec.paths import Paths
from vecexec.protocols import GetState, InitState, TaskHook
from vecexec.sampling.demand import Demand
from vecexec.sampling.farm import Farm
from vecexec.sampling.loop import Loop
from vecexec.sampling.plan import Plan
from vecexec.sampling.recording import Recording
from vecexec.workers import team

STATE_FORMAT = "vecexec.sampler"
STATE_VERSION = 1

_S = TypeVar("_S", bound="Seeded")


def default_num_envs(env: Any, workers: team.Workers) -> int:
    """The same up to 8 workers, so that a policy in the caller sees the same batches."""
    return max(32, 4 * team.count(workers)) * (16 if isinstance(env, Batched) else 1)


def make_recipe(env: Any, size: int, limit: int | None, hooks: Hooks, restarts: int) -> Recipe:
    if isinstance(env, list | tuple):
        raise TypeError(
            f"env must be one id, factory or instance, got a {type(env).__name__}: a sampler's "
            "envs are interchangeable. Let a set_task hook return the env that a task needs."
        )
    recipe = Recipe(env, checks.integer("num_envs", size), limit, hooks)
    if restarts and not recipe.seeds_rows:
        raise ValueError(
            f"restarts must be 0 with this batched env, got {restarts}: it takes no seed per "
            "episode, so lost episodes cannot run again."
        )
    return recipe


class Seeded:
    """A root seed and a count of calls, which together are all the state that a sampler has."""

    _team: Fleet | Farm

    def __init__(self, seed: int | None) -> None:
        self._root = seeding.root(seed)
        self._calls = 0
        self._lock = threading.RLock()

    @property
    def calls(self) -> int:
        """The number of successful calls, from which the next one is seeded. Writable."""
        return self._calls

    @calls.setter
    def calls(self, value: int) -> None:
        self._calls = checks.integer("calls", value, 0)

    @contextlib.contextmanager
    def _attempt(self) -> Iterator[None]:
        """Around one of the user's calls, which counts only if all of it succeeds."""
        with self._lock:
            calls = self._calls
            try:
                yield
            except BaseException:
                self._calls = calls
                raise

    def _key(self, seed: int | None = None) -> int:
        if seed is None:
            return seeding.branch(self._root, seeding.CALLS, self._calls)
        return seeding.branch(checks.integer("seed", seed, 0), seeding.FIXED_CALLS)

    def state_dict(self) -> dict[str, Any]:
        """JSON-able data from which a sampler on any layout goes on as this one would."""
        header = {"format": STATE_FORMAT, "version": STATE_VERSION}
        return {**header, "seed": str(self._root), "calls": self._calls}  # 128 bits: no JSON number

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if not isinstance(state, Mapping) or state.get("format") != STATE_FORMAT:
            raise ValueError(f"state must come from state_dict(), got {checks.shown(state)}.")
        if checks.integer("state['version']", state.get("version")) > STATE_VERSION:
            raise ValueError(
                f"state has format version {state['version']}, which is newer than this "
                f"release's {STATE_VERSION}. Upgrade vecexec."
            )
        if not str(state.get("seed")).isdecimal():
            raise ValueError(f"state['seed'] must be digits, got {state.get('seed')!r}.")
        calls = checks.integer("state['calls']", state.get("calls"), 0)
        with self._lock:
            self._root, self._calls = int(state["seed"]), calls

    @property
    def worker_pids(self) -> list[int]:
        return self._team.worker_pids

    def _layouts(self) -> tuple[Layout, Layout]:
        observations, actions, *_ = self._team.description
        return Layout(observations, cast=not self._team.recipe.native), Layout(actions)

    def close(self) -> None:
        """Close the envs, and the workers unless they belong to a pool that was passed in."""
        self._team.close()

    def __enter__(self: _S) -> _S:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()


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


class BaseSampler(Seeded):
    """Subclasses write a `Plan` and a `Demand`, and regroup the `Paths`."""

    def __init__(
        self,
        env: Any,
        *,
        max_path_length: int | None = None,
        num_envs: int | None = None,
        workers: team.Workers = 0,
        seed: int | None = None,
        set_task: TaskHook | None = None,
        timeout: float | None = None,
        restarts: int = 0,
        policy_in: Literal["caller", "workers"] = "caller",
        init_state: InitState | None = None,
        get_state: GetState | None = None,
    ) -> None:
        super().__init__(seed)
        if policy_in not in ("caller", "workers"):
            raise ValueError(f'policy_in must be "caller" or "workers", got {policy_in!r}.')
        self._farmed = policy_in == "workers" and team.count(workers) > 0
        self._hooks = Hooks(set_task, init_state, get_state)
        self._settings = workers, timeout, restarts
        self.num_envs = default_num_envs(env, workers) if num_envs is None else num_envs
        self.max_path_length = max_path_length
        self._build(env)

    def _build(self, env: Any) -> None:
        """Make new envs. The old ones are closed only once that has worked."""
        restarts = self._settings[2]
        recipe = make_recipe(env, self.num_envs, self.max_path_length, self._hooks, restarts)
        old = getattr(self, "_team", None)
        self._team = (Farm if self._farmed else Fleet)(recipe, self._root, *self._settings)
        self._runner = Loop(self._team) if isinstance(self._team, Fleet) else self._team
        self._env, self._has_tasks = env, False
        if old is None:
            warn(self._team.description)
        else:
            old.close()

    def _check(self, plan: Plan) -> None:
        self._team.check_open()
        if plan.tasks is None and self._has_tasks:
            raise StateError(
                "This sampler's envs hold tasks from an earlier call, so they are no longer as "
                "built. Pass tasks=, or make a new sampler."
            )
        recipe = self._team.recipe
        if plan.noise_ids is not None and not recipe.seeds_rows:
            raise ValueError("Common noise needs a seed per episode, which this batched env lacks.")
        if not recipe.resets_rows and (plan.trial_length > 1 or plan.ignore_done):
            raise ValueError(
                "This batched env resets its rows by itself, so it can neither run trials nor "
                "step past the end of an episode."
            )

    def _collect(
        self, plan: Plan, demand: Demand, seed: int | None = None, progress: bool = False
    ) -> Paths:
        """Run a plan, inside `_attempt`. That counts as a call unless it has its own `seed`."""
        self._check(plan)
        layouts = self._layouts()
        demand.check_size(plan, sum(layout.row_size for layout in layouts))
        plan.key = self._key(seed)
        recording, runner = Recording(), self._runner
        runner.start(plan)
        self._has_tasks |= plan.tasks is not None
        with _progress_bar(progress, plan, demand, recording) as update:
            for lanes in demand.rounds(plan, recording, self.num_envs, self.max_path_length):
                runner.run(lanes, recording, update)
        index = demand.select(plan, recording.index())
        paths = recording.paths(index, *layouts, plan.trial_length)
        self._calls += seed is None
        return paths
