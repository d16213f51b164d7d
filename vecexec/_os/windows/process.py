"""Starting and ending a worker process, and what that process does first."""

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

_STACK, _INTERRUPT = b"s", b"i"  # what the caller may say on the lifeline


def after_fork(function: Callable[[], None]) -> None:
    """Windows has no fork."""


def _connection(ours: contextlib.ExitStack, theirs: contextlib.ExitStack) -> tuple[End, End]:
    near, far = socket.socketpair()
    ours.enter_context(near)
    theirs.enter_context(far)
    for end in (near, far):
        end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    return near, far


class Process:
    """A fresh interpreter in a process group of its own, out of reach of the console's Ctrl-C.

    It is in a job, with all that it starts. Windows ends those when our handle of the job closes.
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
                # A virtual environment's python.exe would start the real one as its child.
                environment = {**environment, "__PYVENV_LAUNCHER__": sys.executable}
                line[0] = vars(sys)["_base_executable"]
            self._popen = subprocess.Popen(
                line,
                stdin=subprocess.PIPE,
                env=environment,
                creationflags=subprocess.CREATE_NEW_PROCESS_GROUP,
            )
            self.pid = self._popen.pid
            self._job.add(self.pid)  # before its first request, so before any env exists
            # Sockets cannot be relied on to be inherited. They are copied into a process that runs.
            assert self._popen.stdin is not None
            with self._popen.stdin as stdin:
                pickle.dump([end.share(self.pid) for end in (requests, replies, far_end)], stdin)
            ours.pop_all()

    def exit_code(self, seconds: float = 0.0) -> int | None:
        """None if it still runs after `seconds`."""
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
        """Have it run the handler of `on_interrupt`."""
        self._say(_INTERRUPT)

    def _say(self, word: bytes) -> None:
        with contextlib.suppress(OSError):
            self._lifeline.send(word)

    def terminate_descendants(self) -> None:
        """Windows has no way to ask. They get a moment to end by themselves."""

    def has_descendants(self) -> bool:
        return self._job.count() > 0

    def kill(self) -> None:
        """The worker, and whatever it has started."""
        self._job.terminate()

    def release(self) -> None:
        for held in (self.writer, self.reader, self._lifeline, self._job):
            held.close()
        if self._popen.returncode is not None:
            vars(self._popen)["_handle"].Close()

    disown = release


def start_as_worker(inherited: list[int], index: int) -> tuple[End, End]:
    """The other half of `Process`. Return the ends for requests and for replies."""
    ends = [socket.fromshare(data) for data in pickle.load(sys.stdin.buffer)]
    requests, replies, lifeline = ends
    for end in ends:
        end.set_inheritable(False)
        end.setblocking(end is not requests)
    atexit.register(replies.close)  # or Windows drops what the caller has not yet read
    atexit.register(requests.close)
    caller = _winapi.OpenProcess(_winapi.SYNCHRONIZE, False, os.getppid())
    mp_compat.pose_as_child(index, caller)
    with contextlib.suppress(RuntimeError):  # no stderr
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
