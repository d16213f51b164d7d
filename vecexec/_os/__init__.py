"""All system calls of the library. Other packages use only the names that are imported below.

`posix/` and `windows/` offer the same modules and names, each for its own system. The modules
beside them hold the code that both systems share. The *caller* is the user's own process, and a
*worker* is a subprocess that it has started.
"""

import sys

from vecexec._os.files import Amendment, before_termination, replacing
from vecexec._os.handlers import (
    Overdue,
    before_exit,
    keeping_sigterm,
    main_stack,
    raised_by_handler,
    signal_name,
    undisturbed,
)
from vecexec._os.mp_compat import (
    WaitTimeout,
    authentication_key,
    change_environment,
    change_folder,
    environment,
    launch_command,
    reduce_for_worker,
    search_path,
    spare_others_shared_memory,
    use_authentication_key,
    working_folder,
)
from vecexec._os.network import same_host
from vecexec._os.pipes import Channel, Poller

if sys.platform == "win32":
    from vecexec._os.windows.limits import cores, cores_of_thread, memory
    from vecexec._os.windows.process import Process, after_fork, start_as_worker
    from vecexec._os.windows.shared_memory import Arena, Region
    from vecexec._os.windows.signals import interrupt_main, leave_to_trainer, on_interrupt
else:
    from vecexec._os.posix.limits import cores, cores_of_thread, memory
    from vecexec._os.posix.process import Process, after_fork, start_as_worker
    from vecexec._os.posix.shared_memory import Arena, Region
    from vecexec._os.posix.signals import interrupt_main, leave_to_trainer, on_interrupt
