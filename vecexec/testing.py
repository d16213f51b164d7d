"""Checking your own env for faults that would make its data wrong or unrepeatable.

Call `check_env` in your tests, or run `vecexec check ENV`.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Sequence
from numbers import Integral
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium import Space

from vecexec._code.walk import Walk
from vecexec._engine import cloning
from vecexec._engine.engine import Engine
from vecexec._engine.factory import EnvFactory
from vecexec._engine.messages import DISABLED
from vecexec._engine.settings import Settings
from vecexec._globals.values import part_name
from vecexec._globals.watch import Watch
from vecexec._random.streams import Source, Streams, process_wide
from vecexec._sampling.tasks import task_seed
from vecexec._util import checks, generators, gym_compat, pickling, trees
from vecexec._util.digest import Scan, digest
from vecexec._util.trees import Array
from vecexec.errors import EnvError, VecExecError
from vecexec.protocols import TaskHook

__all__ = ["Finding", "check_env"]

_FIXES = {
    "rebuild": "Pass a factory that builds the env from scratch, holds no open file, lock or "
    "connection, and whose modules a fresh interpreter can import.",
    "error": "Mend the env, or pass tasks if it cannot run without one.",
    "seed": "In reset, call super().reset(seed=seed), and draw from self.np_random.",
    "constructor": "Draw in reset, or pass what varies as tasks. To give all envs one draw, pass "
    "an instance, or use a generator with a fixed seed, such as np.random.default_rng(0).",
    "state": "In reset, restore everything that step changes, and keep it in self.",
    "task": "Make set_task replace all that reset and step read of a task, and do not draw a new "
    "task in reset.",
    "spaces": "Declare the shape, dtype and bounds that the env really returns.",
}
_WRAP = "Wrap it in your factory, as in `lambda: vecexec.OwnGenerators(MyEnv())`."
_NAME = "Give its class the attribute `draws_from = {}`."  # for an env that cannot be wrapped
_LIBRARIES = {"np.random": Source.NUMPY, "random": Source.RANDOM, "torch": Source.TORCH}
_PROCESS = (
    "It may depend on its process: on the order of a set of strings, on hash() of a string, or on "
    "a setting that the script has made in an installed package."
)
# If the engine refuses an env, a word in the error's first line tells the kind of finding.
_REFUSALS = {"clone": "rebuild", "replaced": "task", "observation": "spaces"}
_ONLY_RESETS = (
    "The env declares no action_space, so check_env tested only its resets. It has not tested "
    "step: whether that raises, follows the seed and the task, or leaves state behind. To test "
    "that too, give the env an action_space whose sample() returns valid actions."
)
_SEEDS = (11, 12, 13)


class Finding(NamedTuple):
    """One problem that `check_env` has found. Printing it shows the problem and the fix."""

    kind: str  #: One of "rebuild", "error", "seed", "constructor", "state", "task" and "spaces".
    problem: str  #: What is wrong with the env.
    fix: str  #: What to change.

    def __str__(self) -> str:
        return f"[{self.kind}] {self.problem}\n    Fix: {self.fix}"


def _finding(kind: str, problem: str) -> Finding:
    return Finding(kind, problem, _FIXES[kind])


class _Probe:
    """One new env in an engine of its own. Its random actions follow from each episode's seed.

    If the env has no action space, there are no actions to try, and an episode is only its reset.
    """

    def __init__(self, factory: EnvFactory, steps: int, workers: int = 0, seed: int = 0) -> None:
        self.engine = Engine(factory, Settings(seed=seed, workers=workers))
        self._steps = steps

    def set_task(self, task: Any) -> _Probe:
        if task is not None:
            data = pickling.freeze(task, "each of tasks")
            self.engine.update_workers([task])
            self.engine.edit([0], None, [data], [task_seed(0, task)])
        return self

    @property
    def env(self) -> Any:
        return self.engine.local_envs()[0]

    def has(self, name: str) -> bool:
        return gym_compat.has_attribute(self.env, name)

    def episode(self, seed: int, meanwhile: Callable[[], Any] = int) -> list[Any]:
        """Return an episode's (observation, reward) pairs. `meanwhile` runs after the reset."""
        engine, space = self.engine, self.engine.description.spaces.action
        if space is not None:
            space.seed(seed)
        row = np.array([0])
        engine.reset(row, [seed], [None])
        meanwhile()
        trace = [(self._observation(engine.observe(row)), 0.0)]
        if space is None:
            return trace
        for _ in range(self._steps):
            actions = engine.actions.split_actions(engine.actions.join([space.sample()]), 1)
            engine.send(actions, DISABLED)
            step = engine.receive()
            trace.append((self._observation(step.observations), float(step.rewards[0])))
            if len(step.ended):
                break
        return trace

    def _observation(self, arrays: list[Array]) -> Any:
        return next(iter(self.engine.observations.rows(arrays)))

    def episodes(self, count: int = len(_SEEDS), meanwhile: Callable[[], Any] = int) -> list[Any]:
        return [self.episode(seed, meanwhile) for seed in range(_SEEDS[0], _SEEDS[0] + count)]


def _outside(space: Space[Any], observation: Any) -> bool:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return not space.contains(observation)


def _unseen_draws(new: Any, task: Any, has_own_tasks: bool) -> Finding | None:
    """Report an env that draws from the process-wide generators, without streams of its own."""

    def checksums() -> dict[str, int]:
        return {name: generators.checksum(*process_wide(of)) for name, of in _LIBRARIES.items()}

    before = checksums()
    probe = new()
    if has_own_tasks:
        _own_tasks(probe)
    probe.set_task(task).episodes()
    names = [name for name, checksum in checksums().items() if checksum != before[name]]
    if not names:
        return None
    problem = f"It draws from {' and '.join(names)} through another package, which no seed reaches."
    is_gymnasium = isinstance(probe.env, gymnasium.Env)
    return Finding("seed", problem, _WRAP if is_gymnasium else _NAME.format(", ".join(names)))


def _unseeded_generator(probe: _Probe) -> Finding | None:
    """Report a generator that the episodes draw from, but that `reset` does not seed."""
    found = _generators(probe)

    def after_episodes() -> dict[str, int]:
        probe.episodes()
        return {name: generators.checksum(each) for name, each in found.items()}

    first, second = after_episodes(), after_episodes()
    names = [name for name in found if first[name] != second[name]]
    problem = f"It draws from {' and '.join(names)}, which reset does not seed."
    return _finding("seed", problem) if names else None


def _drawing_constructor(new: Any, task: Any, reference: list[Any]) -> Finding | None:
    """Report an env whose episodes change with the random numbers that its constructor gets."""
    others = (new(seed=seed).set_task(task).episodes() for seed in range(1, 6))
    if all(trees.equal(reference, other) for other in others):
        return None
    return _finding(
        "constructor",
        "Its constructor or factory draws random numbers that change its episodes. Each env gets "
        "other numbers, so a sampler's paths depend on num_envs and on which env runs them.",
    )


def _dependence(new: Any, first: _Probe, task: Any, reference: list[Any]) -> Finding | None:
    """Report what the episodes depend on besides their task and seed, if anything.

    `new()` makes a new probe. `reference` has the episodes that the probe `first` gave for `task`.
    """
    if finding := _unseeded_generator(first):
        return finding

    # Replay the seeds backwards, since an env that cycles through a list might repeat forwards.
    repeats = trees.equal(reference, [first.episode(seed) for seed in reversed(_SEEDS)][::-1])
    second = new().set_task(task)
    if not trees.equal(reference, second.episodes()):
        problem = "Two new envs gave different episodes for one seed and the same actions."
        unseeded = "the clock, or a generator that was made without a seed or is in a global"
        if cause := _shared_changes(first.env, lambda: new().set_task(task).episodes()):
            return _finding("state", f"{problem} {cause}")
        if not repeats:
            return _finding("seed", f"{problem} They use {unseeded}.")
        if not trees.equal(reference, first.set_task(task).episodes()):
            return _finding("seed", f"{problem} Their set_task uses {unseeded}.")
        return _finding("constructor", f"{problem} Their constructor uses {unseeded}.")

    if not repeats:
        problem = (
            "An env that had run before gave other episodes than a new one, for the same seeds."
        )
        return _finding("state", problem)

    if not trees.equal(reference, first.episodes(meanwhile=lambda: second.episode(0))):
        problem = "An env gave other episodes while another env ran in its process."
        cause = _shared_changes(first.env, lambda: second.episode(1))
        return _finding("state", f"{problem} {cause}".strip())
    is_drawing = first.engine.description.constructors_draw
    return _drawing_constructor(new, task, reference) if is_drawing else None


def _own_tasks(probe: _Probe) -> list[Any]:
    """Return up to four tasks from the env itself, or none if it offers no way to get them.

    Meta-World's `sample_tasks` is of no use here, as it takes no `n` and returns nothing.
    """
    if probe.has("get_all_task_idx") and not probe.has("set_task"):  # PEARL's tasks are indices
        return list(probe.engine.call([0], "get_all_task_idx")[0])[:4]
    if not probe.has("sample_tasks"):
        return []
    takes_count = gym_compat.accepts(gym_compat.attribute(probe.env, "sample_tasks"), 4)
    return list(probe.engine.sample_tasks(0, 4)) if takes_count else []


def _may_go_astray(probe: _Probe, task: Any) -> bool:
    """Return whether `task` may be an index meant for `reset_task`, while `set_task` gets it."""
    return isinstance(task, Integral) and probe.has("set_task") and probe.has("reset_task")


def _two_setters(probe: _Probe, task: Any, reference: list[Any]) -> Finding | None:
    """Report an env whose `reset_task(task)` gives other episodes than its `set_task(task)`."""
    try:
        probe.engine.call([0], "reset_task", task)
        if trees.equal(reference, probe.episodes()):
            return None
    except EnvError:
        return None
    problem = f"set_task({task}), which is what gets called, differs from reset_task({task})."
    fix = "If tasks are meant for reset_task, pass a hook that calls it: set_task=hook."
    return Finding("task", problem, fix)


def _replaced_task(probe: _Probe, task: Any, other: Any) -> Finding | None:
    """Report an env whose `reset` replaces the task that was set.

    An env with `get_task` needs no check here, because the engine raises for it.
    """

    def reset() -> None:
        probe.engine.reset(np.array([0]), [_SEEDS[0]], [None])

    if probe.set_task(other).has("get_task"):
        return None
    names = " and ".join(_overwritten_task(probe.env, lambda: probe.set_task(task), reset))
    return _finding("task", f"reset replaces the task: it overwrites {names}.") if names else None


def _findings(new: Any, tasks: Sequence[Any] | None, has_hook: bool) -> Iterator[Finding]:
    first = new()
    spaces = first.engine.description.spaces
    has_own_tasks = tasks is None
    tasks = _own_tasks(first) if tasks is None else tasks
    task = tasks[0] if tasks else None

    reference = first.set_task(task).episodes()
    seen = (observation for episode in reference for observation, _ in episode)
    for observation in seen:
        if (space := spaces.observation) is not None and _outside(space, observation):
            yield _finding("spaces", f"The observation {observation!r} is not in {space}.")
            break

    dependence = _unseen_draws(new, task, has_own_tasks) or _dependence(new, first, task, reference)
    repeatable = dependence is None
    if dependence is not None:
        yield dependence
    elif has_own_tasks and digest(_own_tasks(new())) != digest(tasks):
        problem = "sample_tasks gave two new envs different tasks for one seed."
        yield Finding("seed", problem, "In sample_tasks, draw from self.np_random or np.random.")

    try:
        remote = new(workers=1).set_task(task).episodes()
    except (VecExecError, TypeError, ValueError) as error:
        yield _finding("rebuild", f"The env does not work in a worker: {_headline(error)}")
    else:
        if repeatable and not trees.equal(reference, remote):
            yield _finding(
                "rebuild", f"In a worker the env gives other episodes than here. {_PROCESS}"
            )

    is_in_doubt = repeatable and not has_hook and _may_go_astray(first, task)
    if is_in_doubt and (doubt := _two_setters(new(), task, reference)):
        yield doubt

    others = [other for other in tasks if not trees.equal(other, task)]
    if others and (replaced := _replaced_task(new(), task, others[0])):
        yield replaced
    elif others and repeatable:
        # Play enough episodes to tell apart tasks that differ only in their probabilities.
        count = max(len(_SEEDS), 100 // len(reference[0]))
        before = first.episodes(count)
        is_same = (trees.equal(before, first.set_task(other).episodes(count)) for other in others)
        if all(is_same) and spaces.action is not None:  # resets alone need not show the task
            if not _may_be_sparse(first, before, others[-1]):
                yield _finding("task", f"{len(others) + 1} different tasks gave the same episodes.")
        elif not trees.equal(reference, first.set_task(task).episodes()):
            yield _finding("task", "A task gave other episodes after other tasks had been set.")


def _may_be_sparse(probe: _Probe, episodes: list[Any], task: Any) -> bool:
    """Return whether the env has kept `task`, and random actions just never found a reward."""
    rewards = {reward for episode in episodes for _, reward in episode[1:]}
    return (
        len(rewards) == 1
        and probe.has("get_task")
        and trees.equal(probe.engine.call([0], "get_task")[0], task)
    )


def _headline(error: Exception) -> str:
    return str(error).split("\n")[0]


def check_env(
    env: Any,
    *,
    tasks: Sequence[Any] | None = None,
    set_task: TaskHook | None = None,
    steps: int = 50,
) -> list[Finding]:
    """Run an env in this process and in a worker, and return what is wrong with it.

    The check plays a few short episodes of random actions. It can therefore miss a task that only
    changes a reward far from the start, or a random draw that comes after `steps`. If the env has
    no `action_space`, only its resets are tested, and a warning says so.

    Args:
        env: a Gymnasium id, a factory, an instance to clone, or a `Batched`, as for `Executor`.
        tasks: the tasks to test with. By default, the env supplies a few, through its
            `sample_tasks(n)` or, as in PEARL, its `get_all_task_idx()`.
        set_task: a function `hook(env, task)` to call in place of the env's own `set_task`.
        steps: the largest number of steps to play in each episode.

    Returns:
        A list with a `Finding` for each problem. It is empty if the check found none.
    """
    steps = checks.integer("steps", steps)
    tasks = None if tasks is None else checks.sequence("tasks", tasks)
    probes: list[_Probe] = []
    found: list[Finding] = []

    def new(**kwargs: int) -> _Probe:
        probes.append(_Probe(factory, steps, **kwargs))
        return probes[-1]

    try:
        factory = EnvFactory(env, 1, Settings(set_task=set_task))
    except TypeError as error:
        if not hasattr(env, "step"):
            raise
        return [_finding("rebuild", str(error))]
    try:
        # Run the checks on separate streams, so that the env cannot move the user's generators.
        Streams(Source.ALL).call(found.extend, _findings(new, tasks, set_task is not None))
    except EnvError as error:
        kinds = (kind for word, kind in _REFUSALS.items() if word in _headline(error))
        kind = "error" if error.original_type else next(kinds, "error")
        found.append(_finding(kind, _headline(error)))
    finally:
        for probe in probes:
            probe.engine.close()
    if probes and probes[0].engine.description.spaces.action is None:
        checks.warn(_ONLY_RESETS)
    return found


# Finding out why episodes depend on more than their task and seed


def _generators(probe: _Probe) -> dict[str, Any]:
    """Return the generators in the env's attributes and in the variables that its code names."""
    layers = list(gym_compat.layers(probe.env))
    held = {
        "self.np_random" if name == "_np_random" else f"self.{name}": generator
        for layer in layers
        for name, value in getattr(layer, "__dict__", {}).items()
        if not hasattr(value, "step")
        for generator in Scan(value, contents=False).generators[:1]
    }
    named = Walk(*map(type, layers)).reached.values()
    return {name: value for name, value in named if generators.is_private(value)} | held


def _shared_changes(env: Any, work: Callable[[], Any]) -> str:
    """Return a sentence that names the env's shared variables which `work` changes, or else ""."""
    watch = Watch(code=map(type, gym_compat.layers(env)))
    work()
    watch.look()
    edited = (each for each in watch.snapshot().tracked.values() if each.stamps)
    names = [part_name(each.name, each.value, next(iter(each.stamps))) for each in edited]
    return f"It changes {' and '.join(names)}, which all envs of a process share." if names else ""


def _fingerprints(env: Any) -> dict[str, str]:
    layers = [type(layer).__name__ for layer in gym_compat.layers(env)]
    found = cloning.attributes(env).items()
    return {f"{layers[depth]}.{name}": cloning.fingerprint(value) for (depth, name), value in found}


def _overwritten_task(env: Any, set_task: Callable[[], Any], reset: Callable[[], Any]) -> list[str]:
    """Return the attributes that `set_task` changes, if `reset` keeps none of their new values."""
    before = _fingerprints(env)
    set_task()
    written = {name: new for name, new in _fingerprints(env).items() if new != before.get(name)}
    reset()
    after = _fingerprints(env)
    changed = [now for name, now in after.items() if now != before.get(name)]
    return [] if any(each in changed for each in written.values()) else list(written)
