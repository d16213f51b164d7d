"""The hooks through which users give single envs tasks and states."""

from __future__ import annotations

import inspect
import reprlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from vecexec._data.flat_space import Unusable
from vecexec._engine.spaces import Refusal
from vecexec._random import seeding
from vecexec._random.sources import Seeded
from vecexec._util import checks, generators, gym_compat, trees
from vecexec._util.digest import task_checksum
from vecexec.protocols import GetState, InitState, TaskHook

INIT_STATE = "init_state"  # the reset option that holds the state to start from
STATE = "vecexec.state"  # the info key under which a step's starting state travels
_UNKNOWN = object()


class Hooks(NamedTuple):
    set_task: TaskHook | None = None
    init_state: InitState | None = None
    get_state: GetState | None = None

    def check(self, batched: bool, has_states: bool) -> None:
        """Raise if a hook is not a function, or cannot be used with this kind of env.

        `has_states` says that the batched env itself does what the hooks of `vecexec.states` do.
        """
        forms = ("set_task(env, task)", 'init_state(env, state), or "options"', "get_state(env)")
        for name, hook, form in zip(self._fields, self, forms):
            if hook is None or (name == "init_state" and hook == "options"):
                continue
            checks.function(name, hook, form)
            if has_states and name != "set_task":
                if not getattr(hook, "fits_twins", False):
                    raise ValueError(
                        f"{name} must be a hook from vecexec.states for a batched twin, got "
                        f"{checks.shown(hook)}. Pass the env's id to run your own."
                    )
            elif batched:
                raise ValueError(
                    f"{name} is a hook for single envs, but env is Batched. A batched env takes "
                    "tasks in its set_tasks(rows, tasks), and states in its reset options."
                )

    def give_task(self, env: Any, task: Any, bits: np.random.BitGenerator) -> Any:
        """Set the env's task, and return the env to use from now on.

        During the call, the env's `np_random` draws from `bits`. Otherwise what `set_task` draws
        would depend on the episodes that the env has run before.
        """
        *_, inner = gym_compat.layers(env)
        name = "_np_random" if hasattr(inner, "_np_random") else "np_random"
        own = getattr(inner, name, False)
        if own is not None and not generators.is_generator(own):
            return self._give_task(env, task)
        is_legacy = isinstance(own, np.random.RandomState)
        lent = np.random.RandomState(bits) if is_legacy else np.random.Generator(bits)
        setattr(inner, name, lent)
        try:
            return self._give_task(env, task)
        finally:
            if getattr(inner, name) is lent:
                setattr(inner, name, own)

    def _give_task(self, env: Any, task: Any) -> Any:
        if self.set_task is None:
            _task_setter(env)(task)
            return env
        other = self.set_task(env, task)
        if other is not None and not gym_compat.is_env(other):
            raise Unusable(
                f"the hook must return None, or another env to use, got {checks.shown(other)}. "
                "If it only changes the env, have it return None"
            )
        return env if other is None else other

    def adapt(self, env: Any) -> Any:
        """Return the object to call `reset` and `step` on, which is usually the env itself."""
        has_states = callable(self.init_state) or self.get_state is not None
        return _WithStates(env, self) if has_states else gym_compat.adapt(env)


def _task_setter(env: Any) -> Any:
    owner, name = gym_compat.find(env, "set_task", "reset_task")
    if owner is not None:
        return getattr(owner, name)
    raise AttributeError(
        f"{env} has no set_task or reset_task, nor has any env under it. Pass set_task=hook, where "
        "hook(env, task) applies a task: vecexec.tasks.set_attributes, for example."
    )


def sample_tasks(env: Any, key: int, *args: Any) -> Any:
    """Call the env's `sample_tasks`. `args` are the number of tasks, and the user's seed if any.

    Its random draws are seeded from `key`, and do not advance the streams of the env's episodes.
    """
    method = gym_compat.attribute(env, "sample_tasks")
    if not gym_compat.accepts(method, *args):
        form = "sample_tasks(n)" if len(args) == 1 else "sample_tasks(n, seed), as a seed was given"
        raise TypeError(f"it must be callable as {form}, but is {inspect.signature(method)}")
    return draw_tasks(method, key, *args)


def draw_tasks(function: Callable[..., Any], key: int, *args: Any) -> Any:
    """Call a function that draws tasks, with its random draws seeded from `key`.

    If it has a parameter `seed=None` and uses no generator that we could seed, it gets a `seed`.
    """
    seeded = Seeded(function)
    lacks_seed = len(args) == 1 and gym_compat.default_of(function, "seed") is None
    if lacks_seed and not seeded.has_generators:
        return function(*args, seed=seeding.env_seed(key))
    return seeded(key, *args)


class TaskGuard:
    """Raises if an env replaces its task by itself, since its data would get the wrong task.

    It can tell only for an env that has `get_task` or `sample_tasks_on_reset`.
    """

    def __init__(self, env: Any) -> None:
        self._get_task = getattr(gym_compat.owner(env, "get_task"), "get_task", None)
        self._drawer = gym_compat.owner(env, "sample_tasks_on_reset")
        self._hold(self._read())

    def _read(self) -> Any:
        try:
            return self._get_task() if self._get_task else _UNKNOWN
        except Exception:  # it has no task yet, or the method is a base class's placeholder
            return _UNKNOWN

    def _hold(self, task: Any) -> None:
        self._key = task if task is _UNKNOWN else task_checksum(task)

    def forget(self) -> None:
        self._key = _UNKNOWN

    def note(self, given: Any) -> None:
        """Remember the env's task after `set_task`. Some envs show it only after the next reset."""
        before = self._key
        self._hold(self._read())
        if before is not _UNKNOWN and self._key == before != task_checksum(given):
            self.forget()

    def check(self) -> None:
        """Raise if the task is no longer the one that was set. Call this after each reset."""
        if self._drawer is not None and self._drawer.sample_tasks_on_reset:
            raise Refusal(
                f"has replaced its task in reset. Remove its {type(self._drawer).__name__}."
            )
        if self._key is _UNKNOWN:
            self._hold(self._read())
        elif task_checksum(found := self._read()) != self._key:
            raise Refusal(
                f"has replaced its task in reset or step: get_task() gives {reprlib.repr(found)}. "
                "Remove the wrapper, or the code, that draws tasks."
            )


class _WithStates:
    """Runs the hook `init_state` after a reset, and `get_state` before each step."""

    def __init__(self, env: Any, hooks: Hooks) -> None:
        self._env = env
        self._adapted = gym_compat.adapt(env)
        self._init_state = hooks.init_state
        self._get_state = hooks.get_state

    def reset(self, seed: int | None = None, options: Any = None) -> Any:
        if not options or INIT_STATE not in options or not callable(self._init_state):
            return self._adapted.reset(seed=seed, options=options)
        state = options.pop(INIT_STATE)
        _, info = self._adapted.reset(seed=seed, options=options or None)
        info = trees.snapshot(info)  # it may hold arrays of the env, which the hook changes
        return self._init_state(self._env, state), info

    def step(self, action: Any) -> Any:
        if self._get_state is None:
            return self._adapted.step(action)
        state = np.array(self._get_state(self._env))
        *result, info = self._adapted.step(action)
        return *result, {**(info or {}), STATE: state}
