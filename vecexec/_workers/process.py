"""Workers that are subprocesses behind pipes."""

from __future__ import annotations

import contextlib
import time
import weakref
from collections.abc import Mapping
from typing import Any

from vecexec import _os
from vecexec._util import checks, heartbeat, machine
from vecexec._util.pickling import public
from vecexec._workers import child
from vecexec._workers.transport import Pool, Transport
from vecexec._workers.worker import Request, Worker, shut_down_all
from vecexec.errors import WorkerDied

_INTERPRETER_SIZE = 40 << 20
# Seconds between asking what envs have left running to end, and killing it.
_DESCENDANTS_GRACE = 1.0


def _death(code: int) -> WorkerDied:
    if code >= 0:
        fault = WorkerDied(f"exited with code {code}.")
    else:
        name = _os.signal_name(-code)
        hint = " The system may have run out of memory." if name == "SIGKILL" else ""
        fault = WorkerDied(f"was killed by {name}.{hint}")
        fault.signal = name
    fault.exit_code = code
    return fault


class _Switchboard:
    """Which pipes of a pool are polled, and whose they are."""

    def __init__(self, backlog: set[Worker]) -> None:
        self.poller = _os.Poller()
        self.owners: dict[int, ProcessWorker] = {}
        self.backlog = backlog

    def unplug(self, descriptor: int, worker: ProcessWorker) -> None:
        if self.owners.get(descriptor) is worker:  # a newer worker may have that number now
            self.poller.forget(descriptor)
            del self.owners[descriptor]


class ProcessWorker(Worker):
    def __init__(self, process: _os.Process, cells: memoryview, board: _Switchboard) -> None:
        super().__init__()
        self.process = process
        self.pid = process.pid
        self.channel = _os.Channel(process.reader, process.writer, stuck=self.flush)
        self.transmit = self.channel.send
        self.cells = cells
        self._board = board
        board.owners[self.channel.reader] = self
        board.poller.watch_reader(self.channel.reader)

    def flush(self) -> None:
        """Write what the pipe takes, and have it polled for as long as there is more."""
        channel, board = self.channel, self._board
        try:
            if self.fault is None:
                channel.flush()
        except ConnectionError:
            self.hung_up()
        if channel.outbox and self.fault is None:
            board.backlog.add(self)
            board.owners[channel.writer] = self
            board.poller.watch_writer(channel.writer)
        else:
            board.unplug(channel.writer, self)
            board.backlog.discard(self)

    def hung_up(self) -> None:
        code = self.process.exit_code(0.5)
        self.lose(WorkerDied("closed its pipe and was killed.") if code is None else _death(code))

    def check(self) -> None:
        # The pipe alone proves nothing: a child of the worker may hold it open.
        code = self.process.exit_code()
        if code is not None:
            self.lose(_death(code))
        else:  # finish what Ctrl-C may have cut short
            self.channel.parse(self.deliver)
            self.flush()

    def interrupt(self) -> None:
        self.process.interrupt()

    def stopped(self) -> bool:
        return self.process.stopped()

    def stack(self) -> str:
        return self.process.stack()

    def dismiss(self) -> None:
        self.pending.clear()  # so that no reply is delivered, as it may be cut short
        self._board.unplug(self.channel.writer, self)
        self.channel.hang_up()

    def has_left(self) -> bool:
        code = self.process.exit_code()
        while self.channel.read():  # its last log records
            self.channel.parse(self.deliver)
        if code:
            self.lose(_death(code))
        return code is not None

    def kill(self) -> None:
        if self._board.owners.get(self.channel.reader) is self:
            self.process.kill()
        self._board.backlog.discard(self)
        self._board.unplug(self.channel.writer, self)
        self._board.unplug(self.channel.reader, self)
        self.process.exit_code(1.0)
        self.process.release()
        self.channel.outbox.clear()
        self.cells = memoryview(bytearray(self.cells)).cast("q")  # lets go of the shared memory


def _end(workers: dict[int, Any], arena: _os.Arena) -> None:
    everyone: list[ProcessWorker] = list(workers.values())
    try:
        shut_down_all(everyone)
        processes = [worker.process for worker in everyone if worker.fault is None]
        for process in processes:
            process.terminate_descendants()
        deadline = time.monotonic() + _DESCENDANTS_GRACE
        while any(each.has_descendants() for each in processes) and time.monotonic() < deadline:
            time.sleep(0.002)
    finally:
        for worker in everyone:
            worker.lose(WorkerDied("was closed with its pool."))
        workers.clear()
        arena.close()


class ProcessTransport(Transport):
    def __init__(self, n: int, env: Mapping[str, str] | None = None) -> None:
        super().__init__("ProcessPool", n)
        checks.fits(f"{n:,} workers", n * _INTERPRETER_SIZE)
        checks.options("env", env)
        self._env = dict(env or {})
        if not all(isinstance(text, str) for item in self._env.items() for text in item):
            raise TypeError(f"env must map strings to strings, got {env}.")
        self._origin = self.environment(), _os.launch_command()  # for replacements too
        self._arena = _os.Arena()
        self._heartbeats = self._arena.allocate(n * heartbeat.SIZE)
        self._board = _Switchboard(self.backlog)
        self._finalizer = weakref.finalize(self, _end, self.workers, self._arena)

    def worker(self, place: int) -> Worker:
        """Whenever Ctrl-C strikes, a process that was started is among `workers`."""
        self.check_free()
        return _os.undisturbed(super().worker, place)

    def launch(self, place: int) -> Worker:
        if place in self.workers:
            self.workers[place].kill()  # Ctrl-C may have cut that short
        cells = child.cells_at(place, self._heartbeats)
        cells[:] = heartbeat.private_cells()
        note = child.note_for(place, self._heartbeats)
        return ProcessWorker(_os.Process(self._arena, note, *self._origin), cells, self._board)

    def environment(self) -> dict[str, str]:
        callers = _os.environment()
        variables = callers | machine.unbound(callers) | self._env
        return variables | machine.thread_limits(variables)

    def fetch(self, request: Request) -> None:
        worker: Any = request.worker
        with self.lock:
            if request.reply is None and worker.fault is None and not self.closed:
                channel = worker.channel
                if channel.read() or (not self.backlog and self._board.poller.spin(channel.read)):
                    channel.parse(worker.deliver)

    def pump(self, seconds: float) -> bool:
        board = self._board
        events = board.poller.wait(seconds)
        news = bool(events)
        while events:
            midway = False  # through a long reply, whose rest is about to come
            for descriptor, _ in events:
                worker = board.owners.get(descriptor)
                if worker is None:
                    continue
                channel = worker.channel
                if worker.fault is not None:
                    worker.kill()
                elif descriptor == channel.writer:
                    worker.flush()
                elif channel.read():
                    channel.parse(worker.deliver)
                    midway = midway or bool(channel.inbox)
                elif channel.ended:
                    worker.hung_up()
            if not midway:
                break
            events = board.poller.wait(0.002)
        return news

    def share(self, size: int) -> _os.Region | None:
        with self.lock, contextlib.suppress(OSError):  # the pipes work alone too
            self.check_open()
            return self._arena.allocate(size)
        return None

    def shut_down(self) -> None:
        if self._finalizer.alive:
            try:
                _end(self.workers, self._arena)
            finally:
                vars(self).pop("_heartbeats", None)
            self._finalizer.detach()

    def disown(self) -> None:
        """A fork that kept the lifelines would keep the workers alive after the caller's death."""
        super().disown()
        self._finalizer.detach()
        for worker in self.workers.values():
            if isinstance(worker, ProcessWorker):
                worker.process.disown()


@public
class ProcessPool(Pool):
    """`n` subprocesses. `env` adds to their environment variables."""

    def __init__(self, n: int, env: Mapping[str, str] | None = None) -> None:
        super().__init__(ProcessTransport(n, env))
        try:
            for place in range(n):
                self._transport.worker(place)
        except BaseException:
            self.close()
            raise
