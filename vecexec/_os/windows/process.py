"""Starting and ending a worker process on Windows, and the worker's first steps."""

from __future__ import annotations

import _winapi
import atexit
import contextlib
import faulthandler
import os
import pickle
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping

from vecexec._os import handlers, mp_compat
from vecexec._os.windows import signals
from vecexec._os.windows.kernel import Job
from vecexec._os.windows.pipes import End
from vecexec._os.windows.shared_memory import Arena

assert sys.platform == "win32"

_STACK, _INTERRUPT = b"s", b"i"  # the caller's two requests on the lifeline socket


def after_fork(function: Callable[[], None]) -> None:
    """Do nothing, since Windows has no fork."""


def _connection(ours: contextlib.ExitStack, theirs: contextlib.ExitStack) -> tuple[End, End]:
    near, far = socket.socketpair()
    ours.enter_context(near)
    theirs.enter_context(far)
    for end in (near, far):
        end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    return near, far


class Process:
    """A fresh interpreter in its own process group, which the console's Ctrl-C does not reach.

    The worker and all programs that it starts belong to a `Job`, so they end with the caller. The
    *lifeline* is an extra socket, on which the caller asks for the stack or for an interrupt.
    """

    def __init__(
        self,
        arena: Arena,
        note: str,
        environment: Mapping[str, str],
        command: mp_compat.Command,
    ) -> None:
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:
            self.writer, requests = _connection(ours, theirs)
            self.reader, replies = _connection(ours, theirs)
            self._lifeline, far_end = _connection(ours, theirs)
            for end in (self.reader, self.writer):
                end.setblocking(False)
            self._job = Job()
            ours.callback(self._job.close)
            line = command.line([], note, first="pass")
            if line[0] == sys.executable and sys.prefix != sys.base_prefix:
                # A virtual environment's python.exe is a launcher that would start the real
                # interpreter as its child. Start the real one directly.
                environment = {**environment, "__PYVENV_LAUNCHER__": sys.executable}
                line[0] = vars(sys)["_base_executable"]
            self._popen = subprocess.Popen(
                line,
                stdin=subprocess.PIPE,
                env=environment,
                creationflags=subprocess.CREATE_NEW_PROCESS_GROUP,
            )
            self.pid = self._popen.pid
            self._job.add(self.pid)  # this precedes the first request, so no env exists yet
            # Inheriting sockets is unreliable, so they are copied into the running process.
            assert self._popen.stdin is not None
            with self._popen.stdin as stdin:
                pickle.dump([end.share(self.pid) for end in (requests, replies, far_end)], stdin)
            ours.pop_all()

    def exit_code(self, seconds: float = 0.0) -> int | None:
        """Wait up to `seconds` for the exit code, and return None if the process still runs."""
        deadline = time.monotonic() + seconds
        while self._popen.poll() is None and time.monotonic() < deadline:
            time.sleep(0.002)
        return self._popen.returncode

    def stopped(self) -> bool:
        return False

    def stack(self) -> str:
        self._say(_STACK)
        return mp_compat.read_report(self._lifeline) or "It is in C code that holds the GIL."

    def interrupt(self) -> None:
        """Make the worker run the handler that it gave to `on_interrupt`."""
        self._say(_INTERRUPT)

    def _say(self, word: bytes) -> None:
        with contextlib.suppress(OSError):
            self._lifeline.send(word)

    def terminate_descendants(self) -> None:
        """Do nothing, since Windows has no SIGTERM. The programs get a moment to end unasked."""

    def has_descendants(self) -> bool:
        return self._job.count() > 0

    def kill(self) -> None:
        """Kill the worker and the programs that it has started."""
        self._job.terminate()

    def release(self) -> None:
        for held in (self.writer, self.reader, self._lifeline, self._job):
            held.close()
        if self._popen.returncode is not None:
            vars(self._popen)["_handle"].Close()

    disown = release


def start_as_worker(inherited: list[int], index: int) -> tuple[End, End]:
    """Set up a new worker from the inside. Return its sockets for requests and for replies."""
    ends = [socket.fromshare(data) for data in pickle.load(sys.stdin.buffer)]
    requests, replies, lifeline = ends
    for end in ends:
        end.set_inheritable(False)
        end.setblocking(end is not requests)
    atexit.register(replies.close)  # otherwise Windows drops what the caller has not read yet
    atexit.register(requests.close)
    caller = _winapi.OpenProcess(_winapi.SYNCHRONIZE, False, os.getppid())
    mp_compat.pose_as_child(index, caller)
    with contextlib.suppress(RuntimeError):  # raised if there is no stderr
        faulthandler.enable()
    signals.leave_to_trainer()
    threading.Thread(target=_listen, args=(lifeline,), daemon=True).start()
    return requests, replies


def _listen(lifeline: socket.socket) -> None:
    with contextlib.suppress(OSError):
        while word := lifeline.recv(1):
            if word == _INTERRUPT:
                signals.interrupt_main()
            else:
                lifeline.sendall(handlers.main_stack().encode())
