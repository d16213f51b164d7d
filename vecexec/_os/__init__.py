"""Every system call. The rest of the library uses the names below, which a port must provide."""

from vecexec._os.kinship import (
    authentication_key,
    change_environment,
    change_folder,
    environment,
    reduce_for_worker,
    spare_others_shared_memory,
    use_authentication_key,
    working_folder,
)
from vecexec._os.limits import cores, memory
from vecexec._os.pipes import Channel, Poller
from vecexec._os.process import (
    Process,
    after_fork,
    launch_command,
    search_path,
    signal_name,
    start_as_worker,
)
from vecexec._os.shared_memory import Arena, Region

__all__ = [
    "Arena",
    "Channel",
    "Poller",
    "Process",
    "Region",
    "after_fork",
    "authentication_key",
    "change_environment",
    "change_folder",
    "cores",
    "environment",
    "launch_command",
    "memory",
    "reduce_for_worker",
    "search_path",
    "signal_name",
    "spare_others_shared_memory",
    "start_as_worker",
    "use_authentication_key",
    "working_folder",
]
