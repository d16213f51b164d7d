"""How many cores and how much memory this process may use."""

from __future__ import annotations

import functools
import os
import sys

from vecexec._os.windows import kernel

assert sys.platform == "win32"


def cores() -> int:
    return kernel.affinity().bit_count() or os.cpu_count() or 1


cores_of_thread = cores
memory = functools.cache(kernel.physical_memory)
