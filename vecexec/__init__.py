"""Fast, reproducible experience collection for meta-reinforcement learning.

Three classes run your envs. `Sampler` returns whole episodes of each task, `Collector` returns a
fixed number of steps of each env, and `Executor` is a Gymnasium vector env that you step yourself.

The names that docs/api.md lists are public. Every other module may change.
"""

import importlib
from typing import TYPE_CHECKING, Any

from vecexec import envs

if TYPE_CHECKING:
    from vecexec import states, tasks, testing
    from vecexec._engine.factory import Batched
    from vecexec._random.wrapper import OwnGenerators
    from vecexec._sampling.context import Act, Context
    from vecexec._sampling.random_policy import random_policy
    from vecexec._workers.process import ProcessPool
    from vecexec._workers.ray import RayPool
    from vecexec._workers.threads import ThreadPool
    from vecexec.adapters.batched import BatchedEnvPool, BatchedGymnasium
    from vecexec.collector import Collector
    from vecexec.errors import (
        EnvError,
        PolicyError,
        StateError,
        VecExecError,
        WorkerDied,
        WorkerTimeout,
    )
    from vecexec.executor import Executor
    from vecexec.normalizer import Normalizer, RewardScaler
    from vecexec.paths import Paths
    from vecexec.ports.garage import MetaEvaluator
    from vecexec.ports.promp import (
        MetaIterativeEnvExecutor,
        MetaParallelEnvExecutor,
        MetaSampler,
    )
    from vecexec.ports.pyrado import ParallelRolloutSampler, ParameterExplorationSampler
    from vecexec.ports.pyrado_evaluation import (
        eval_domain_params,
        eval_domain_params_with_segmentwise_reset,
        eval_nominal_domain,
        eval_randomized_domain,
    )
    from vecexec.ports.rlstructures import Batcher
    from vecexec.protocols import BatchedEnv
    from vecexec.rollout import Rollout
    from vecexec.sampler import Sampler

__all__ = [
    "Act",
    "Batched",
    "BatchedEnv",
    "BatchedEnvPool",
    "BatchedGymnasium",
    "Batcher",
    "Collector",
    "Context",
    "EnvError",
    "Executor",
    "MetaEvaluator",
    "MetaIterativeEnvExecutor",
    "MetaParallelEnvExecutor",
    "MetaSampler",
    "Normalizer",
    "OwnGenerators",
    "ParallelRolloutSampler",
    "ParameterExplorationSampler",
    "Paths",
    "PolicyError",
    "ProcessPool",
    "RayPool",
    "RewardScaler",
    "Rollout",
    "Sampler",
    "StateError",
    "ThreadPool",
    "VecExecError",
    "WorkerDied",
    "WorkerTimeout",
    "envs",
    "eval_domain_params",
    "eval_domain_params_with_segmentwise_reset",
    "eval_nominal_domain",
    "eval_randomized_domain",
    "random_policy",
    "states",
    "tasks",
    "testing",
]

# The module that defines each public name. A name is imported when it is first used, which keeps
# `import vecexec` and each worker's start quick.
_HOMES = {
    "adapters.batched": "BatchedEnvPool BatchedGymnasium",
    "ports.promp": "MetaIterativeEnvExecutor MetaParallelEnvExecutor MetaSampler",
    "_engine.factory": "Batched",
    "errors": "EnvError PolicyError StateError VecExecError WorkerDied WorkerTimeout",
    "collector": "Collector",
    "rollout": "Rollout",
    "normalizer": "Normalizer RewardScaler",
    "executor": "Executor",
    "_random.wrapper": "OwnGenerators",
    "paths": "Paths",
    "protocols": "BatchedEnv",
    "ports.rlstructures": "Batcher",
    "_sampling.context": "Act Context",
    "ports.pyrado": "ParallelRolloutSampler ParameterExplorationSampler",
    "ports.garage": "MetaEvaluator",
    "_sampling.random_policy": "random_policy",
    "sampler": "Sampler",
    "_workers.process": "ProcessPool",
    "_workers.threads": "ThreadPool",
    "_workers.ray": "RayPool",
    "ports.pyrado_evaluation": "eval_domain_params eval_domain_params_with_segmentwise_reset "
    "eval_nominal_domain eval_randomized_domain",
}


def _load(name: str) -> Any:
    """Import and return the public class, function or submodule that has this name."""
    if name not in __all__:
        raise AttributeError(f"module 'vecexec' has no attribute {name!r}")
    for home, names in _HOMES.items():
        if name in names.split():
            return globals().setdefault(
                name, getattr(importlib.import_module(f"vecexec.{home}"), name)
            )
    return importlib.import_module(f"vecexec.{name}")


def __dir__() -> list[str]:
    return __all__


if not TYPE_CHECKING:  # Type checkers must not see this, or they would accept a misspelt name.
    __getattr__ = _load
