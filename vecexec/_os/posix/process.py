"""Starting, signalling and reaping a worker process on POSIX, and the worker's first steps."""

from __future__ import annotations

import contextlib
import faulthandler
import fcntl
import io
import os
import select
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Mapping

from vecexec._os import mp_compat
from vecexec._os.posix import limits, signals
from vecexec._os.posix.pipes import End, reserve_standard_streams
from vecexec._os.posix.shared_memory import Arena

assert sys.platform != "win32"

# A worker's first statement moves it to its own process group. It ignores SIGTTOU, because under
# `stty tostop` the terminal would stop a background group as soon as it prints.
_FIRST = "import os, signal; signal.signal(signal.SIGTTOU, signal.SIG_IGN); os.setpgid(0, 0)"


def after_fork(function: Callable[[], None]) -> None:
    """Have `function` called in each child that this process forks."""
    os.register_at_fork(after_in_child=function)


def _pipe() -> tuple[End, End]:
    reader, writer = os.pipe()
    with contextlib.suppress(AttributeError, OSError):
        fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, 1 << 18)
    return io.FileIO(reader, "r"), io.FileIO(writer, "w")


class Process:
    """A fresh interpreter in its own process group, which the terminal's Ctrl-C does not reach.

    It does not get its own session, because Linux schedules sessions separately, and `sched_yield`
    then no longer helps a spinning `Poller`.

    It has a pipe in each direction and a *lifeline*: a socket that kills the worker when the
    caller's end closes. Create it inside `undisturbed`, because the constructor changes the signal
    mask and the affinity of its thread.
    """

    def __init__(
        self,
        arena: Arena,
        note: str,
        environment: Mapping[str, str],
        command: mp_compat.Command,
    ) -> None:
        reserve_standard_streams()
        signal.pthread_sigmask(signal.SIG_BLOCK, signals.HELD)
        limits.unbind_thread()
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:
            requests, self.writer = _pipe()
            theirs.enter_context(requests)
            ours.enter_context(self.writer)
            self.reader, replies = _pipe()
            theirs.enter_context(replies)
            ours.enter_context(self.reader)
            self._lifeline, far_end = socket.socketpair()
            theirs.enter_context(far_end)
            ours.enter_context(self._lifeline)
            for pipe in (self.reader, self.writer):
                os.set_blocking(pipe.fileno(), False)
            inherited = [requests.fileno(), replies.fileno(), far_end.fileno(), arena.descriptor]
            self._popen = subprocess.Popen(
                command.line(inherited, note, first=_FIRST),
                stdin=subprocess.DEVNULL,
                pass_fds=inherited,
                env=environment,
            )
            self.pid = self._popen.pid
            ours.pop_all()

    def exit_code(self, seconds: float = 0.0) -> int | None:
        """Wait up to `seconds` for the exit code, and return None if the process still runs.

        The code is negative if a signal killed the process.
        """
        # Popen's lock stays locked if Ctrl-C strikes inside its poll(), so we call waitpid here.
        popen = self._popen
        while popen.returncode is None:
            try:
                pid, status = os.waitpid(self.pid, os.WNOHANG)
            except ChildProcessError:  # other code has reaped the process, so its status is unknown
                pid, status = self.pid, 0 if self.writer.closed else 255 << 8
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
        """Return the worker's stack trace. `faulthandler` reports it even if C code has the GIL."""
        if self.stopped():
            return "The process was stopped by a signal."
        self._signal(signals.STACK)
        return mp_compat.read_report(self._lifeline)

    def interrupt(self) -> None:
        """Make the worker run the handler that it gave to `on_interrupt`."""
        self._signal(signals.INTERRUPT)

    def terminate_descendants(self) -> None:
        """Send SIGTERM to the programs that the worker started and left running when it exited."""
        self._signal_group(signal.SIGTERM)

    def has_descendants(self) -> bool:
        return self._signal_group(0)

    def kill(self) -> None:
        """Kill the worker and the programs that it has started."""
        self._signal_group(signal.SIGKILL)
        self._signal(signal.SIGKILL)  # a new worker may not have its own group yet

    def _signal(self, number: int) -> None:
        if self.exit_code() is None:
            os.kill(self.pid, number)

    def _signal_group(self, number: int) -> bool:
        """Send a signal to the worker's process group. Return whether the group has any process."""
        try:
            os.killpg(self.pid, number)
        except (ProcessLookupError, PermissionError):
            return False
        return True

    def release(self) -> None:
        for end in (self.writer, self.reader, self._lifeline):
            end.close()

    def disown(self) -> None:
        """Close our descriptors in a fork of the caller, without touching the worker."""
        self._popen.returncode = 0
        self.release()


def start_as_worker(inherited: list[int], index: int) -> tuple[End, End]:
    """Set up a new worker from the inside. Return its pipe ends for requests and for replies."""
    requests, replies, lifeline, _ = inherited
    reserve_standard_streams()
    for descriptor in inherited:
        os.set_inheritable(descriptor, False)
    os.set_blocking(requests, False)
    _die_with_caller(lifeline)
    mp_compat.pose_as_child(index, lifeline)
    with contextlib.suppress(RuntimeError):  # raised if there is no stderr
        faulthandler.enable()
    faulthandler.register(signals.STACK, lifeline)
    signals.leave_to_trainer()
    return io.FileIO(requests, "r", closefd=False), io.FileIO(replies, "w", closefd=False)


def _die_with_caller(lifeline: int) -> None:
    """Arrange for this process group to be killed when the caller's end of `lifeline` closes.

    A thread could not do that while an env is stuck in C code that holds the GIL. On Linux, the
    kernel sends the signal itself. Elsewhere, a shell in its own process group waits and sends it.
    """
    if hasattr(fcntl, "F_SETSIG"):
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
        return
    script = f"trap '' TERM INT HUP USR1 USR2; read _; kill -s KILL -- -{os.getpid()}"
    quiet = [(os.POSIX_SPAWN_OPEN, stream, os.devnull, os.O_WRONLY, 0) for stream in (1, 2)]
    actions = [(os.POSIX_SPAWN_DUP2, lifeline, 0), *quiet]
    os.posix_spawn("/bin/sh", ["sh", "-c", script], {}, file_actions=actions, setpgroup=0)
