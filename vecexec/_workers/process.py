"""The back end whose workers are subprocesses, which the caller reaches through pipes.

`child.py` is the program that they run, and `_os` makes the system calls.
"""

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
# Seconds that the programs which envs have left running get between SIGTERM and being killed.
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
    """Knows which pipes of a pool are being polled, and which worker each one belongs to."""

    def __init__(self, backlog: set[Worker]) -> None:
        self.poller = _os.Poller()
        self.owners: dict[int, ProcessWorker] = {}
        self.backlog = backlog

    def unplug(self, descriptor: int, worker: ProcessWorker) -> None:
        if self.owners.get(descriptor) is worker:  # a newer worker may have reused the descriptor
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
        """Write as much as the pipe accepts, and keep polling it while more is waiting."""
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
        # An open pipe does not prove that the worker lives, since its child may hold the pipe open.
        code = self.process.exit_code()
        if code is not None:
            self.lose(_death(code))
        else:  # finish any reading or writing that Ctrl-C has interrupted
            self.channel.parse(self.deliver)
            self.flush()

    def interrupt(self) -> None:
        self.process.interrupt()

    def stopped(self) -> bool:
        return self.process.stopped()

    def stack(self) -> str:
        return self.process.stack()

    def dismiss(self) -> None:
        self.pending.clear()  # deliver no more replies, because the work may end early
        self._board.unplug(self.channel.writer, self)
        self.channel.hang_up()

    def has_left(self) -> bool:
        code = self.process.exit_code()
        while self.channel.read():  # read the worker's last log records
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
        # Drop our view of the shared memory.
        self.cells = memoryview(bytearray(self.cells)).cast("q")


def _end(workers: dict[int, Any], arena: _os.Arena) -> None:
    """Shut down all workers of a pool, and then the programs that their envs have left running."""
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
        self._origin = self.environment(), _os.launch_command()  # replacements start alike
        self._arena = _os.Arena()
        self._heartbeats = self._arena.allocate(n * heartbeat.SIZE)
        self._board = _Switchboard(self.backlog)
        self._finalizer = weakref.finalize(self, _end, self.workers, self._arena)

    def worker(self, place: int) -> Worker:
        """Return a living worker. Ctrl-C cannot come between starting one and recording it."""
        self.check_free()
        return _os.undisturbed(super().worker, place)

    def launch(self, place: int) -> Worker:
        if place in self.workers:
            self.workers[place].kill()  # Ctrl-C may have interrupted the first kill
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
            midway = False  # whether part of a long reply has come, and the rest is about to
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
        with self.lock, contextlib.suppress(OSError):  # messages can replace shared memory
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
        """Close a forked child's copies of the pipes and lifelines.

        A worker is killed when the caller's end of its lifeline closes. A copy that stayed open in
        the child would keep the worker alive after the caller's death.
        """
        super().disown()
        self._finalizer.detach()
        for worker in self.workers.values():
            if isinstance(worker, ProcessWorker):
                worker.process.disown()


@public
class ProcessPool(Pool):
    """Worker subprocesses that you keep, and can share among executors, samplers and collectors.

    Pass the pool as `workers=`. Closing a sampler leaves the pool running, so close the pool
    yourself, with `close()` or a `with` block. Each worker is a fresh interpreter that does not run
    your script, so the script needs no `__main__` guard. A worker has one compute thread, unless
    you set `OMP_NUM_THREADS` or one of its relatives.

    Args:
        n: the number of subprocesses. They start when the pool is made.
        env: environment variables for the workers, such as `{"CUDA_VISIBLE_DEVICES": ""}`. They are
            added to those of your own process, and override them.
    """

    def __init__(self, n: int, env: Mapping[str, str] | None = None) -> None:
        super().__init__(ProcessTransport(n, env))
        try:
            for place in range(n):
                self._transport.worker(place)
        except BaseException:
            self.close()
            raise
