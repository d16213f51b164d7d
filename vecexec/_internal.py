"""The private names of the core that `ports/` and `adapters/` may use.

Those two packages import only from here, from `_util` and from the public modules. To add an
executor, subclass `BaseExecutor`. To add a sampler, describe each call in a `Plan` and let a
`Runner` collect it. To adapt another library's batched envs, subclass `Batched`.
"""

from vecexec._code.walk import Walk
from vecexec._data import task_maps
from vecexec._data.flat_space import Unusable
from vecexec._data.infos import InfoPacker, as_table
from vecexec._engine.base_executor import BaseExecutor
from vecexec._engine.factory import Batched, Capabilities
from vecexec._engine.fixed_settings import FixedSettings
from vecexec._engine.hooks import INIT_STATE, draw_tasks, sample_tasks
from vecexec._engine.settings import Settings
from vecexec._random import seeding
from vecexec._random.sources import Seeded
from vecexec._sampling.base_sampler import BaseSampler, port_runner
from vecexec._sampling.context import Act, Context, Policy
from vecexec._sampling.path_buffer import PathBuffer
from vecexec._sampling.plan import ENDLESS, Chunk, Job, Plan, freeze_options, policies
from vecexec._sampling.quota import Quota, run_jobs, sample_paths
from vecexec._sampling.runner import Runner, default_num_envs
from vecexec._sampling.tasks import Task, TaskTable
from vecexec._workers.transport import Workers, count_processes
from vecexec._workers.worker import Limits
