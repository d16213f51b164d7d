"""Finding what would break the library's guarantees in a user's env."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Sequence
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space

from vecexec._engine import cloning, gym_compat
from vecexec._engine.engine import Engine
from vecexec._engine.factory import EnvFactory
from vecexec._engine.messages import DISABLED
from vecexec._engine.settings import Settings
from vecexec._random import generators
from vecexec._sync.watch import Watch
from vecexec._util import checks, pickling, trees
from vecexec._util.digest import Scan, task_checksum
from vecexec._util.trees import Array
from vecexec.errors import EnvError, VecExecError
from vecexec.protocols import TaskHook

__all__ = ["Finding", "check_env"]

_FIXES = {
    "rebuild": "Pass a factory that builds the env from scratch, holds no open file, lock or "
    "connection, and whose modules a fresh interpreter can import.",
    "error": "Mend the env, or pass tasks if it cannot run without one.",
    "seed": "In reset, call super().reset(seed=seed), and draw only from self.np_random "
    "or np.random.",
    "state": "In reset, restore everything that step changes, and keep it in self.",
    "task": "Make set_task replace all that reset and step read of a task, and do not draw a new "
    "task in reset.",
    "spaces": "Declare the shape, dtype and bounds that the env really returns.",
}
_PROCESS = (
    "It may depend on its process: on the order of a set of strings, on hash() of a string, or on "
    "a setting that the script has made in an installed package."
)
_REFUSALS = {"clone": "rebuild", "replaced": "task", "observation": "spaces"}  # by a word in them
_SEEDS = (11, 12, 13)


class Finding(NamedTuple):
    """A `problem` of one `kind`, and its `fix`."""

    kind: str  # "rebuild", "error", "seed", "state", "task" or "spaces"
    problem: str
    fix: str

    def __str__(self) -> str:
        return f"[{self.kind}] {self.problem}\n    Fix: {self.fix}"


def _finding(kind: str, problem: str) -> Finding:
    return Finding(kind, problem, _FIXES[kind])


class _Probe:
    """A new env, run through the engine with the same actions in every episode."""

    def __init__(self, factory: EnvFactory, steps: int, workers: int = 0) -> None:
        self.engine = Engine(factory, Settings(seed=0, workers=workers))
        self._steps = steps

    def set_task(self, task: Any) -> _Probe:
        if task is not None:
            data = pickling.freeze(task, "each of tasks")
            self.engine.update_workers([task])
            self.engine.edit([0], None, [data], [task_checksum(task, data)])
        return self

    @property
    def env(self) -> Any:
        return self.engine.local_envs()[0]

    def has(self, name: str) -> bool:
        return gym_compat.has_attribute(self.env, name)

    def episode(self, seed: int, meanwhile: Callable[[], Any] = int) -> list[Any]:
        """Each observation, with the reward that came with it. `meanwhile` follows the reset."""
        engine, space = self.engine, self.engine.description.spaces.action
        assert space is not None
        space.seed(seed)
        row = np.array([0])
        engine.reset(row, [seed], [None])
        meanwhile()
        trace = [(self._observation(engine.observe(row)), 0.0)]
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


def _dependence(new: Any, first: _Probe, task: Any, reference: list[Any]) -> Finding | None:
    """What else than task and seed the episodes depend on. `first` has given the `reference`."""

    def play_backwards() -> list[Any]:
        """An env that goes round a list might be back at its start after one more round."""
        return [first.episode(seed) for seed in reversed(_SEEDS)][::-1]

    second = new().set_task(task)
    if not trees.equal(reference, second.episodes()):
        problem = "Two new envs gave different episodes for one seed and the same actions."
        if cause := _shared_changes(first.env, lambda: new().set_task(task).episodes()):
            return _finding("state", f"{problem} {cause}")
        return _finding("seed", f"{problem} It uses the clock, or a generator that we cannot seed.")

    if not trees.equal(reference, play_backwards()):
        problem = (
            "An env that had run before gave other episodes than a new one, for the same seeds."
        )
        drawn_from = _own_draws(first.env, play_backwards)
        if names := [name for name in drawn_from if name != "self.np_random"]:
            return _finding(
                "seed", f"{problem} It draws from {names[0]}, which reset does not seed."
            )
        if "self.np_random" in drawn_from and not _seeds_own_generator(first):
            return _finding("seed", f"{problem} Its reset does not seed self.np_random.")
        return _finding("state", problem)

    if not trees.equal(reference, first.episodes(meanwhile=lambda: second.episode(0))):
        problem = "An env gave other episodes while another env ran in its process."
        cause = _shared_changes(first.env, lambda: second.episode(1))
        return _finding("state", f"{problem} {cause}".strip())
    return None


def _seeds_own_generator(probe: _Probe) -> bool:
    return bool(probe.engine.call([0], "np_random_seed")[0] == _SEEDS[0])


def _own_tasks(probe: _Probe) -> list[Any]:
    """Some from the env's `sample_tasks(n)`. Meta-World's has no `n`, and returns nothing."""
    if probe.has("get_all_task_idx") and not probe.has("set_task"):  # PEARL's take indices
        return list(probe.engine.call([0], "get_all_task_idx")[0])[:4]
    if not probe.has("sample_tasks"):
        return []
    takes_count = gym_compat.accepts(gym_compat.attribute(probe.env, "sample_tasks"), 4)
    return list(probe.engine.sample_tasks(0, 4)) if takes_count else []


def _may_go_astray(probe: _Probe, task: Any) -> bool:
    """Whether `task` could be an index for `reset_task`, although `set_task` comes first."""
    return isinstance(task, Integral) and probe.has("set_task") and probe.has("reset_task")


def _two_setters(probe: _Probe, task: Any, reference: list[Any]) -> Finding | None:
    """Whether an index went to `set_task`, and gave that `reference`, but is for `reset_task`."""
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
    """Whether `reset` takes another task than the one that was set. With `get_task`, it raises."""

    def reset() -> None:
        probe.engine.reset(np.array([0]), [_SEEDS[0]], [None])

    if probe.set_task(other).has("get_task"):
        return None
    names = " and ".join(_overwritten_task(probe.env, lambda: probe.set_task(task), reset))
    return _finding("task", f"reset replaces the task: it overwrites {names}.") if names else None


def _findings(new: Any, tasks: Sequence[Any] | None, has_hook: bool) -> Iterator[Finding]:
    first = new()
    description = first.engine.description
    if description.spaces.observation is None or description.spaces.action is None:
        yield _finding("spaces", "The env declares no spaces, so no actions can be tried on it.")
        return
    if tasks is None:
        tasks = _own_tasks(first)
    task = tasks[0] if tasks else None

    reference = first.set_task(task).episodes()
    seen = (observation for episode in reference for observation, _ in episode)
    for observation in seen:
        if _outside(description.spaces.observation, observation):
            space = description.spaces.observation
            yield _finding("spaces", f"The observation {observation!r} is not in {space}.")
            break

    dependence = _dependence(new, first, task, reference)
    repeatable = dependence is None
    if dependence is not None:
        yield dependence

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

    others = [other for other in tasks or () if not trees.equal(other, task)]
    if others and (replaced := _replaced_task(new(), task, others[0])):
        yield replaced
    elif others and repeatable:
        # Enough episodes for tasks that differ only in their odds.
        count = max(len(_SEEDS), 100 // len(reference[0]))
        before = first.episodes(count)
        if all(trees.equal(before, first.set_task(other).episodes(count)) for other in others):
            if not _may_be_sparse(first, before, others[-1]):
                yield _finding("task", f"{len(others) + 1} different tasks gave the same episodes.")
        elif not trees.equal(reference, first.set_task(task).episodes()):
            yield _finding("task", "A task gave other episodes after other tasks had been set.")


def _may_be_sparse(probe: _Probe, episodes: list[Any], task: Any) -> bool:
    """Whether the env holds its `task`, and random actions have just not found any reward."""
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
    """Run `env` here and in a worker, and return what is wrong with it: nothing, if all is well.

    Args:
        env, set_task: as for `Executor`.
        tasks: by default, some from the env's `sample_tasks(n)`, or PEARL's indices.
        steps: the most that an episode takes.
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
        found.extend(_findings(new, tasks, set_task is not None))
    except EnvError as error:
        kinds = (kind for word, kind in _REFUSALS.items() if word in _headline(error))
        kind = "error" if error.original_type else next(kinds, "error")
        found.append(_finding(kind, _headline(error)))
    finally:
        for probe in probes:
            probe.engine.close()
    return found


# Naming why episodes depend on more than task and seed


def _own_draws(env: Any, work: Callable[[], Any]) -> list[str]:
    """The env's attributes that hold a generator from which `work` draws."""
    found = {
        "self.np_random" if name == "_np_random" else f"self.{name}": generator
        for layer in gym_compat.layers(env)
        for name, value in getattr(layer, "__dict__", {}).items()
        if not hasattr(value, "step")
        for generator in Scan(value, contents=False).generators[:1]
    }
    before = {name: generators.checksum(generator) for name, generator in found.items()}
    work()
    return [name for name in found if generators.checksum(found[name]) != before[name]]


def _shared_changes(env: Any, work: Callable[[], Any]) -> str:
    """A sentence, or "" if `work` changes no global or class attribute that the env names."""
    watch = Watch([type(layer) for layer in gym_compat.layers(env)])
    work()
    names = watch.look(by_user=True)
    return f"It changes {' and '.join(names)}, which all envs of a process share." if names else ""


def _fingerprints(env: Any) -> dict[str, str]:
    layers = [type(layer).__name__ for layer in gym_compat.layers(env)]
    found = cloning.attributes(env).items()
    return {f"{layers[depth]}.{name}": cloning.fingerprint(value) for (depth, name), value in found}


def _overwritten_task(env: Any, set_task: Callable[[], Any], reset: Callable[[], Any]) -> list[str]:
    """The attributes that `set_task` changes, if `reset` leaves nothing of any of them."""
    before = _fingerprints(env)
    set_task()
    written = {name: new for name, new in _fingerprints(env).items() if new != before.get(name)}
    reset()
    after = _fingerprints(env)
    changed = [digest for name, digest in after.items() if digest != before.get(name)]
    return [] if any(digest in changed for digest in written.values()) else list(written)
