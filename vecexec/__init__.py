"""Fast, reproducible experience collection for meta-reinforcement learning.

What docs/api.md lists is public. Every other module may change.
"""

import importlib
from typing import TYPE_CHECKING, Any

from vecexec import envs

if TYPE_CHECKING:
    from vecexec import states, tasks, testing
    from vecexec.adapters.batched import BatchedEnvPool, BatchedGymnasium
    from vecexec.adapters.promp import (
        MetaIterativeEnvExecutor,
        MetaParallelEnvExecutor,
        MetaSampler,
    )
    from vecexec.engine.recipe import Batched
    from vecexec.errors import (
        EnvError,
        PolicyError,
        StateError,
        VecExecError,
        WorkerDied,
        WorkerTimeout,
    )
    from vecexec.executor import Executor
    from vecexec.paths import Paths
    from vecexec.protocols import BatchedEnv
    from vecexec.sampling.batcher import Batcher
    from vecexec.sampling.context import Act, Context
    from vecexec.sampling.domains import ParallelRolloutSampler, ParameterExplorationSampler
    from vecexec.sampling.evaluation import (
        eval_domain_params,
        eval_domain_params_with_segmentwise_reset,
        eval_nominal_domain,
        eval_randomized_domain,
    )
    from vecexec.sampling.meta_evaluator import MetaEvaluator
    from vecexec.sampling.random_policy import random_policy
    from vecexec.sampling.sampler import Sampler
    from vecexec.workers.process import ProcessPool
    from vecexec.workers.ray import RayPool

__all__ = [
    "Act",
    "Batched",
    "BatchedEnv",
    "BatchedEnvPool",
    "BatchedGymnasium",
    "Batcher",
    "Context",
    "EnvError",
    "Executor",
    "MetaEvaluator",
    "MetaIterativeEnvExecutor",
    "MetaParallelEnvExecutor",
    "MetaSampler",
    "ParallelRolloutSampler",
    "ParameterExplorationSampler",
    "Paths",
    "PolicyError",
    "ProcessPool",
    "RayPool",
    "Sampler",
    "StateError",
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

# Names are imported on first use, which keeps `import vecexec` and each worker's start quick.
_HOMES = {
    "adapters.batched": "BatchedEnvPool BatchedGymnasium",
    "adapters.promp": "MetaIterativeEnvExecutor MetaParallelEnvExecutor MetaSampler",
    "engine.recipe": "Batched",
    "errors": "EnvError PolicyError StateError VecExecError WorkerDied WorkerTimeout",
    "executor": "Executor",
    "paths": "Paths",
    "protocols": "BatchedEnv",
    "sampling.batcher": "Batcher",
    "sampling.context": "Act Context",
    "sampling.domains": "ParallelRolloutSampler ParameterExplorationSampler",
    "sampling.meta_evaluator": "MetaEvaluator",
    "sampling.random_policy": "random_policy",
    "sampling.sampler": "Sampler",
    "workers.process": "ProcessPool",
    "workers.ray": "RayPool",
    "sampling.evaluation": "eval_domain_params eval_domain_params_with_segmentwise_reset "
    "eval_nominal_domain eval_randomized_domain",
}


def _load(name: str) -> Any:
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


if not TYPE_CHECKING:  # type checkers should still catch a misspelt name
    __getattr__ = _load
