"""Every system call. The rest of the library uses the names below, which a port must provide."""

from vecexec._os.limits import cores, memory
from vecexec._os.pipes import Channel, Poller
from vecexec._os.process import Process, after_fork, search_path, signal_name, start_as_worker
from vecexec._os.shared_memory import Arena, Region

__all__ = [
    "Arena",
    "Channel",
    "Poller",
    "Process",
    "Region",
    "after_fork",
    "cores",
    "memory",
    "search_path",
    "signal_name",
    "start_as_worker",
]
