"""The back end whose workers are threads of the caller. Requests and replies are not pickled."""

from __future__ import annotations

import collections
import contextlib
import queue
import threading
import weakref
from typing import Any

import numpy as np

from vecexec._util import checks
from vecexec._util.heartbeat import CANCELLED, EVERYTHING, HEARTBEAT
from vecexec._util.pickling import public
from vecexec._workers.server import Server
from vecexec._workers.transport import Pool, Transport
from vecexec._workers.worker import Worker, shut_down_all
from vecexec.errors import StateError, WorkerDied

_MOST_THREADS = 4096


class _Mail:
    """The replies of all threads of a pool. `bell` gets an item for each, to wake the caller."""

    def __init__(self) -> None:
        self.replies: collections.deque[tuple[Worker, int, Any]] = collections.deque()
        self.bell: queue.SimpleQueue[None] = queue.SimpleQueue()


class ThreadWorker(Worker):
    """A worker thread. It is a daemon, so a stuck thread does not keep the script from ending."""

    grace = 1.0
    can_be_interrupted = False
    giving_up = "left behind"

    def __init__(self, place: int, mail: _Mail) -> None:
        super().__init__()
        self._requests: queue.SimpleQueue[tuple[int, Any] | None] = queue.SimpleQueue()
        self.transmit = lambda number, message: self._requests.put((number, message))
        self._thread = threading.Thread(None, self._serve, f"vecexec-{place}", (mail,), daemon=True)
        self._thread.start()

    def _serve(self, mail: _Mail) -> None:
        """Answer requests until dismissed, and then close the hosted objects.

        A thread that the caller has stopped waiting for still closes its envs when their call ends.
        """
        HEARTBEAT.cells, HEARTBEAT.is_of_thread = self.cells, True
        with contextlib.closing(Server()) as server:
            for number, message in iter(self._requests.get, None):
                if self.cells[CANCELLED] != EVERYTHING:
                    mail.replies.append((self, number, server.serve(number, message)))
                    mail.bell.put(None)
                del message  # do not keep the user's params alive while idle

    def check(self) -> None:
        """Do nothing. The server catches every error, so a thread ends only when dismissed."""

    def interrupt(self) -> None:
        raise NotImplementedError("Nobody can interrupt a thread.")

    def stack(self) -> str:
        raise NotImplementedError("Only a timeout asks, and threads have none.")

    def dismiss(self) -> None:
        self._requests.put(None)

    def has_left(self) -> bool:
        return not self._thread.is_alive() or self._thread is threading.current_thread()

    def kill(self) -> None:
        self.cells[CANCELLED] = EVERYTHING
        self.dismiss()


class _Memory:
    """Ordinary memory with the interface of `_os.Region`. Threads need no shared memory."""

    def __init__(self, size: int) -> None:
        self.buffer = np.zeros(size, np.uint8).data

    def release(self) -> None:
        pass


def _end(workers: dict[int, Worker]) -> None:
    everyone = list(workers.values())
    try:
        shut_down_all(everyone)
    finally:
        for worker in everyone:
            worker.lose(WorkerDied("was closed with its pool."))
        workers.clear()


class ThreadTransport(Transport):
    is_in_caller = True

    def __init__(self, n: int) -> None:
        super().__init__("ThreadPool", n)
        if n > _MOST_THREADS:
            raise ValueError(f"n must be at most {_MOST_THREADS:,} threads, got {checks.shown(n)}.")
        self._mail = _Mail()
        self._finalizer = weakref.finalize(self, _end, self.workers)

    def launch(self, place: int) -> Worker:
        return ThreadWorker(place, self._mail)

    def check_free(self) -> None:
        super().check_free()
        if HEARTBEAT.is_of_thread and any(
            w.cells is HEARTBEAT.cells for w in self.workers.values()
        ):
            raise StateError(
                "A thread of this ThreadPool would wait for itself. Give a sampler that you call "
                "from a policy or an env workers=0, or a pool of its own."
            )

    def publish(self, request: tuple[Any, ...], is_plain: bool = False) -> Any:
        return request

    def share(self, size: int) -> Any:
        return _Memory(size)

    def pump(self, seconds: float) -> bool:
        """Deliver the replies. Each is removed only afterwards, so Ctrl-C cannot lose one."""
        replies, bell = self._mail.replies, self._mail.bell
        while not bell.empty():
            bell.get()
        if not replies:
            with contextlib.suppress(queue.Empty):
                bell.get(timeout=seconds)
        news = bool(replies)
        while replies:
            worker, number, reply = replies[0]
            worker.deliver(number, reply)
            replies.popleft()
        return news

    def shut_down(self) -> None:
        _end(self.workers)
        self._finalizer.detach()

    def disown(self) -> None:
        super().disown()
        self._finalizer.detach()


@public
class ThreadPool(Pool):
    """Threads of your own process, for envs and policies that mostly wait.

    Use it when episodes wait for a language model, a tool or a remote simulator. Pass the pool as
    `workers=`, with `policy_in="workers"`, and close it yourself, with `close()` or a `with` block.
    Several executors, samplers and collectors can share it.

    The threads share your globals, the policy and `params`, so none of those needs to be picklable.
    The policy is called from all threads at once. Envs that draw from `np.random`, `random` or
    torch take turns. A thread cannot be killed, so `timeout`, `start_timeout` and `restarts` are
    refused with this pool.

    Args:
        n: the number of threads, at most 4,096.
    """

    def __init__(self, n: int) -> None:
        super().__init__(ThreadTransport(n))
