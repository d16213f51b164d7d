"""Fast, reproducible experience collection for meta-reinforcement learning.

What docs/api.md lists is public. Every other module may change.
"""

from vecexec import envs, states, tasks, testing
from vecexec.adapters.batched import BatchedEnvPool, BatchedGymnasium
from vecexec.adapters.promp import MetaIterativeEnvExecutor, MetaParallelEnvExecutor, MetaSampler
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
