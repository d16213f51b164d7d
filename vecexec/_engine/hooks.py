"""The hooks through which users give single envs tasks and states."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from vecexec._data.flat_space import Unusable
from vecexec._engine import gym_compat
from vecexec._random import generators, seeding
from vecexec._util import checks
from vecexec.protocols import GetState, InitState, TaskHook

INIT_STATE = "init_state"  # the reset option that carries one
STATE = "vecexec.state"  # the info key under which a step's starting state travels

# (env, what would be called for it) -> what to call `reset` and `step` on
Adapter = Callable[[Any, Any], Any]


class Hooks(NamedTuple):
    set_task: TaskHook | None = None
    init_state: InitState | None = None
    get_state: GetState | None = None
    adapter: Adapter | None = None  # an executor's own

    def check(self, batched: bool, has_states: bool) -> None:
        """`has_states`: the batched env does what the hooks of `vecexec.states` do."""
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

    def give_task(self, env: Any, task: Any) -> Any:
        """Return the env to use from now on."""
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
        """What to call `reset` and `step` on. For most envs that is the env itself."""
        has_states = callable(self.init_state) or self.get_state is not None
        adapted = _WithStates(env, self) if has_states else gym_compat.adapt(env)
        return adapted if self.adapter is None else self.adapter(env, adapted)


def _task_setter(env: Any) -> Any:
    for name in ("set_task", "reset_task"):
        owner = gym_compat.owner(env, name)
        if owner is not None:
            return getattr(owner, name)
    raise AttributeError(
        f"{env} has no set_task or reset_task, nor has any env under it. Pass set_task=hook, where "
        "hook(env, task) applies a task: vecexec.tasks.set_attributes, for example."
    )


def sample_tasks(env: Any, key: int, *args: Any) -> Any:
    """`args` are the number of tasks, and a seed if the user gave one.

    What it draws follows from `key`, and leaves the streams of the env's episodes as they were.
    """
    method = gym_compat.attribute(env, "sample_tasks")
    if not gym_compat.accepts(method, *args):
        form = "sample_tasks(n)" if len(args) == 1 else "sample_tasks(n, seed), as a seed was given"
        raise TypeError(f"it must be callable as {form}, but is {inspect.signature(method)}")
    owner = gym_compat.owner(env, "sample_tasks")
    getattr(owner, "np_random", None)  # Gymnasium makes it on first use
    attributes = [getattr(layer, "__dict__", {}).values() for layer in gym_compat.layers(env)]
    held = filter(generators.is_generator, itertools.chain(*attributes))
    own = [each for each in held if not generators.process_wide_name(each)]
    keys = [(each, seeding.child(key, i)) for i, each in enumerate([*own, *generators.shared()])]
    return generators.Seeded().run(lambda: method(*args), key, keys)


class _WithStates:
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
        return self._init_state(self._env, state), info

    def step(self, action: Any) -> Any:
        if self._get_state is None:
            return self._adapted.step(action)
        state = np.array(self._get_state(self._env))
        *result, info = self._adapted.step(action)
        return *result, {**(info or {}), STATE: state}
