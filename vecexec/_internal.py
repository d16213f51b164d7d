"""All that `ports/` and `adapters/` may use of the core, besides public names and `_util`.

An executor subclasses `BaseExecutor`. A sampler has a `Runner` collect its `Plan`s. An adapter for
another library's batched envs subclasses `ForeignBatched`.
"""

from vecexec._data import task_maps
from vecexec._data.flat_space import Unusable
from vecexec._data.infos import InfoPacker, as_table
from vecexec._engine import gym_compat
from vecexec._engine.base_executor import BaseExecutor
from vecexec._engine.envs import warn
from vecexec._engine.factory import Capabilities, ForeignBatched
from vecexec._engine.hooks import INIT_STATE, Adapter
from vecexec._engine.settings import Settings
from vecexec._random import seeding
from vecexec._sampling.background import Background
from vecexec._sampling.base_sampler import BaseSampler, Seeds
from vecexec._sampling.context import Act, Context, Policy
from vecexec._sampling.demand import Demand
from vecexec._sampling.loop import Loop
from vecexec._sampling.plan import Lane, Plan, Tasks, actors, freeze_options
from vecexec._sampling.runner import Runner, RunnerSampler, default_num_envs, make_factory
from vecexec._sync import registry
from vecexec._sync.usage import generators_of
from vecexec._workers.transport import Workers, count_processes
from vecexec._workers.worker import Limits

__all__ = [
    "INIT_STATE",
    "Act",
    "Adapter",
    "Background",
    "BaseExecutor",
    "BaseSampler",
    "Capabilities",
    "Context",
    "Demand",
    "ForeignBatched",
    "InfoPacker",
    "Lane",
    "Limits",
    "Loop",
    "Plan",
    "Policy",
    "Runner",
    "RunnerSampler",
    "Seeds",
    "Settings",
    "Tasks",
    "Unusable",
    "Workers",
    "actors",
    "as_table",
    "count_processes",
    "default_num_envs",
    "freeze_options",
    "generators_of",
    "gym_compat",
    "make_factory",
    "registry",
    "seeding",
    "task_maps",
    "warn",
]
