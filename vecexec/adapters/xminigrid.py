"""Run XLand-MiniGrid's envs as batched envs. A task is a rule set."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from xminigrid import wrappers
from xminigrid.environment import Environment
from xminigrid.types import RuleSet

from vecexec._internal import Batched
from vecexec._util import checks
from vecexec.adapters.jax_rows import JaxEnv

__all__ = ["batched"]


class _XLand(JaxEnv):
    def __init__(self, env: Any, params: Any) -> None:
        super().__init__(env, params)
        self.action_space = spaces.Discrete(env.num_actions(params))
        self.max_episode_steps = params.max_steps
        default = getattr(type(params), "ruleset", None)
        self._has_default_rules = default is not None and params.ruleset is default

    def observation_space(self) -> Space[Any]:
        """If the rules are observed and `params` has none, only the tasks will say how many."""
        space, rules = super().observation_space(), "rule_encoding"
        if not isinstance(space, spaces.Dict) or rules not in space.spaces:
            return space
        if self._has_default_rules:
            rule = spaces.Box(0, 255, self.params.ruleset.rules.shape[1:], np.uint8)
            space[rules] = spaces.Sequence(rule, stack=True)
        return space

    def with_task(self, task: Any) -> Any:
        if isinstance(task, Mapping) and task.keys() == {"goal", "rules", "init_tiles"}:
            task = RuleSet(**task)  # saved paths give a rule set back as a dict
        if not isinstance(task, RuleSet):
            raise TypeError(f"task must be a RuleSet, got {checks.shown(task)}.")
        if not hasattr(self.params, "ruleset"):
            raise TypeError(f"Only XLand's envs take tasks, got {type(self.env).__name__}.")
        return self.params.replace(ruleset=task)

    def reset(self, params: Any, key: Any) -> tuple[Any, Any]:
        timestep = self.env.reset(params, key)
        return timestep, timestep.observation

    def step(self, params: Any, state: Any, action: Any) -> tuple[Any, tuple[Any, ...]]:
        timestep = self.env.step(params, state, action)
        terminated = timestep.last() & (timestep.discount == 0)
        truncated = timestep.last() & ~terminated
        return timestep, (timestep.observation, timestep.reward, terminated, truncated, {})


def batched(env: Any, params: Any) -> Batched:
    """Turn an XLand-MiniGrid env into a batched env for a sampler, a collector or an executor.

    For example, `batched(*xminigrid.make("XLand-MiniGrid-R1-9x9"))` takes tasks such as
    `benchmark.get_ruleset(0)`. A task is a `RuleSet`, and it holds from the next reset. All tasks
    must have the same shapes, as those of one benchmark do.

    An episode with the seed `s` starts from `env.reset(params, jax.random.key(s))`.

    Args:
        env: The env that `xminigrid.make` returns. It may have wrappers, except those that reset
            it automatically.
        params: The params that `xminigrid.make` returns, or a changed copy of them. With
            `RulesAndGoalsObservationWrapper`, the observation "rule_encoding" is a sequence with an
            array for each env, since only the tasks say how many rules there are. To get one array,
            which is faster, pass `params.replace(ruleset=task)` for any one of your tasks.

    Returns:
        An object to pass as `env` to `Sampler`, `Collector` or `Executor`.

    Raises:
        TypeError: If `env` resets automatically, or is not an XLand-MiniGrid env.
        ValueError: If JAX is set to use another kind of random key than its default.
    """
    if not isinstance(env, Environment):
        raise TypeError(f"env must come from xminigrid.make, got {checks.shown(env)}.")
    layer = env
    while isinstance(layer, wrappers.Wrapper):
        if isinstance(layer, wrappers.GymAutoResetWrapper | wrappers.DmEnvAutoResetWrapper):
            raise TypeError(f"env must leave resets to us, got one in {type(layer).__name__}.")
        layer = vars(layer)["_env"]
    return _XLand(env, params)
