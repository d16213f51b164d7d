"""Starting, signalling and reaping a worker process, and what that process does first."""

from __future__ import annotations

import contextlib
import faulthandler
import fcntl
import os
import select
import signal
import socket
import subprocess
import sys
import sysconfig
import threading
from collections.abc import Callable, Mapping
from multiprocessing import spawn

from vecexec._os import kinship

# Its arguments are five numbers and the search path. It imports nothing before it has that, as
# `-c` would look in the working folder first.
_BOOT = (
    "import sys; numbers, sys.path[:] = sys.argv[1:6], sys.argv[6:]; import os; os.setpgid(0, 0); "
    "from vecexec._workers.child import main; main(*map(int, numbers))"
)


def search_path() -> list[str]:
    return [os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)]


def launch_command() -> tuple[list[str], list[str]]:
    """The interpreter with our own flags, such as `-O`, and the search path to start with.

    The standard library comes first in that, since the caller may have imported its parts before
    it moved to a folder with a `types.py`.
    """
    flags: list[str] = vars(subprocess)["_args_from_interpreter_flags"]()
    executable = os.fsdecode(spawn.get_executable())
    return [executable, *flags], [sysconfig.get_path("stdlib"), *search_path()]


def signal_name(number: int) -> str:
    return next((each.name for each in signal.Signals if each == number), f"signal {number}")


def after_fork(function: Callable[[], None]) -> None:
    """Have `function` called in each child that this process forks."""
    os.register_at_fork(after_in_child=function)


class Process:
    """A fresh interpreter in a process group of its own, out of reach of the terminal's Ctrl-C.

    Not a session: Linux schedules those apart, and `sched_yield` then stops helping.

    It has a pipe each way, and a lifeline: a socket whose closing kills it.
    """

    def __init__(
        self,
        arena: int,
        index: int,
        environment: Mapping[str, str],
        command: tuple[list[str], list[str]],
    ) -> None:
        interpreter, path = command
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
                [*interpreter, "-c", _BOOT, *map(str, [*inherited, index]), *path],
                stdin=subprocess.DEVNULL,
                pass_fds=inherited,
                env=environment,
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

    def terminate(self) -> None:
        self._signal(signal.SIGTERM)

    def kill(self) -> None:
        self._signal(signal.SIGKILL)

    def _signal(self, number: int) -> None:
        """Signal the worker and whatever it has started."""
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, number)
        if self.exit_code() is None:  # it may not have its group yet
            os.kill(self.pid, number)

    def hang_up(self) -> None:
        """Close the pipe to the worker, which asks it to close its objects and exit."""
        if self.writer in self._pipes:
            os.close(self._pipes.pop())

    def release(self) -> None:
        while self._pipes:
            os.close(self._pipes.pop())
        self._lifeline.close()

    def disown(self) -> None:
        """In a fork of the caller, let go without touching the process."""
        self._popen.returncode = 0
        self.release()


def start_as_worker(requests: int, replies: int, lifeline: int, arena: int, index: int) -> None:
    """The other half of `Process`: deal with signals, and with the descriptors that it passed."""
    signal.signal(signal.SIGINT, lambda *_: None)  # SIG_IGN would pass on to an env's children
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGINT})
    for descriptor in (requests, replies, lifeline, arena):
        os.set_inheritable(descriptor, False)
    os.set_blocking(requests, False)
    _die_with_caller(lifeline)
    kinship.pose_as_child(index, lifeline)
    with contextlib.suppress(RuntimeError):  # no stderr
        faulthandler.enable()
    faulthandler.register(signal.SIGUSR1, lifeline)


def _die_with_caller(lifeline: int) -> None:
    """End this process group when the caller's end of `lifeline` closes."""
    if hasattr(fcntl, "F_SETSIG"):  # the kernel sends the signal, so no GIL is needed
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
        return

    def watch() -> None:
        with contextlib.suppress(OSError):
            os.read(lifeline, 1)
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()
