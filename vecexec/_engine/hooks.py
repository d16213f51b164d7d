"""The hooks through which users give single envs tasks and states."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from vecexec._base import checks
from vecexec._engine import gym_compat
from vecexec.protocols import GetState, InitState, TaskHook

INIT_STATE = "init_state"  # the reset option that carries one
STATE = "vecexec.state"  # the info key under which a step's starting state travels


class Hooks(NamedTuple):
    set_task: TaskHook | None = None
    init_state: InitState | None = None
    get_state: GetState | None = None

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
        if self.set_task is not None:
            other = self.set_task(env, task)
            return env if other is None else other
        owner = gym_compat.owner(env, "set_task")
        if owner is None:
            raise AttributeError(
                f"{env} has no set_task, nor has any env under it. Pass set_task=hook, where "
                "hook(env, task) applies a task: vecexec.tasks.set_attributes, for example."
            )
        owner.set_task(task)
        return env

    def adapt(self, env: Any) -> Any:
        """What to call `reset` and `step` on. For most envs that is the env itself."""
        if callable(self.init_state) or self.get_state is not None:
            return _WithStates(env, self)
        return gym_compat.adapt(env)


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
