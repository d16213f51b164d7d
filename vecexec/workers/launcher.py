"""Starting, signalling and reaping a worker process on POSIX."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import select
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping

_BOOT = (
    "import os; os.setpgid(0, 0); import json, sys; "
    "sys.path[:], args = json.loads(sys.argv.pop()); "
    "from vecexec.workers.child import main; main(*args)"
)
_THREAD_LIMITS = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
)


def search_path() -> list[str]:
    return [os.path.abspath(entry) for entry in sys.path]


def thread_limits(environment: Mapping[str, str]) -> dict[str, str]:
    """One compute thread per worker, unless the user has said otherwise."""
    default = environment.get("OMP_NUM_THREADS", "1")
    return {name: environment.get(name, default) for name in _THREAD_LIMITS}


class Process:
    """A fresh interpreter in a process group of its own, out of reach of the terminal's Ctrl-C.

    Not a session: Linux schedules those apart, and `sched_yield` then stops helping.

    It has a pipe each way, and a lifeline: a socket whose closing kills it.
    """

    def __init__(self, arena: int, pulse: int, env: Mapping[str, str]) -> None:
        environment = {**os.environ, **env}
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:
            requests, self.writer = os.pipe()
            theirs.callback(os.close, requests)
            ours.callback(os.close, self.writer)
            self.reader, replies = os.pipe()
            theirs.callback(os.close, replies)
            ours.callback(os.close, self.reader)
            self._lifeline, far_end = socket.socketpair()
            theirs.enter_context(far_end)
            ours.enter_context(self._lifeline)
            for pipe in (self.reader, self.writer):
                os.set_blocking(pipe, False)
                with contextlib.suppress(AttributeError, OSError):
                    fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, 1 << 18)
            inherited = [requests, replies, far_end.fileno(), arena]
            # The worker inherits this mask, so no Ctrl-C strikes it before it has left our group.
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, ())
            theirs.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
            signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
            self._popen = subprocess.Popen(
                [sys.executable, "-c", _BOOT, json.dumps([search_path(), [*inherited, pulse]])],
                stdin=subprocess.DEVNULL,
                pass_fds=inherited,
                env={**environment, **thread_limits(environment)},
            )
            self._pipes = [self.reader, self.writer]
            self.pid = self._popen.pid
            ours.pop_all()

    def exit_code(self, seconds: float = 0.0) -> int | None:
        """None if it still runs after `seconds`. Negative for a signal."""
        # Popen's lock stays taken if Ctrl-C strikes inside poll(), so we reap by ourselves.
        popen = self._popen
        while popen.returncode is None:
            try:
                pid, status = os.waitpid(self.pid, os.WNOHANG)
            except ChildProcessError:  # reaped by someone else
                pid, status = self.pid, 255 << 8
            if pid:
                popen.returncode = os.waitstatus_to_exitcode(status)
            elif seconds <= 0:
                break
            else:
                select.select([], [], [], 0.002)
                seconds -= 0.002
        return popen.returncode

    def stopped(self) -> bool:
        with contextlib.suppress(AttributeError, ChildProcessError):
            return os.waitid(os.P_PID, self.pid, os.WSTOPPED | os.WNOHANG | os.WNOWAIT) is not None
        return False

    def stack(self) -> str:
        """Have `faulthandler` report, which works even while C code holds the GIL."""
        if self.stopped():
            return "The process was stopped by a signal."
        os.kill(self.pid, signal.SIGUSR1)
        report = b""
        self._lifeline.settimeout(0.5)
        with contextlib.suppress(OSError):
            while data := self._lifeline.recv(1 << 16):
                report += data
                self._lifeline.settimeout(0.02)
        return report.decode(errors="replace")

    def signal(self, number: int) -> None:
        """Signal the worker and whatever it has started."""
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, number)
        if self.exit_code() is None:  # it may not have its group yet
            os.kill(self.pid, number)

    def hang_up(self) -> None:
        """Close the pipes, which asks the worker to close its objects and exit."""
        while self._pipes:
            os.close(self._pipes.pop())

    def release(self) -> None:
        self.hang_up()
        self._lifeline.close()

    def disown(self) -> None:
        """In a fork of the caller, let go without touching the process."""
        self._popen.returncode = 0
        self.release()
