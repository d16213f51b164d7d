"""The back end whose workers are Ray actors.

This is the caller's side. `ray_actor.py` runs in each actor, and `ray_connection.py` connects to
Ray.
"""

from __future__ import annotations

import os
import time
import weakref
from collections.abc import Iterable
from typing import Any

from vecexec._util import checks, pickling
from vecexec._util.heartbeat import EVERYTHING
from vecexec._util.machine import thread_limits
from vecexec._util.pickling import public
from vecexec._workers import logs, ray_connection
from vecexec._workers.ray_actor import PERIOD, Actor, Mailbox, Orders, Pulse
from vecexec._workers.transport import Pool, Transport
from vecexec._workers.worker import Request, Worker, shut_down_all
from vecexec.errors import WorkerDied


class RayWorker(Worker):
    lag = 3 * PERIOD

    def __init__(self, ray: Any, options: dict[str, Any], cores: int, start_timeout: float) -> None:
        super().__init__()
        self._ray = ray
        self._mailbox = Mailbox()
        self._orders = Orders()
        self._next_listen = 0.0
        self._actor = ray.remote(Actor).options(**options).remote(self._mailbox, cores)
        self._greeting = self._actor.pid.remote()
        self._farewell: Any = None
        self.replies: dict[Any, int] = {}
        self.transmit = self._transmit
        self._deadline = time.monotonic() + start_timeout
        wanted = {key: value for key, value in options.items() if key != "runtime_env"}
        self._unplaced = f"was not started within {start_timeout:g} s. It asks Ray for {wanted}"

    def fetch(self, ref: Any) -> Any:
        try:
            return self._ray.get(ref)
        except self._ray.exceptions.RayError as error:
            self.lose(WorkerDied(f"was lost by Ray: {error}"))

    def _is_ready(self, ref: Any) -> bool:
        return bool(self._ray.wait([ref], timeout=0)[0])

    def _transmit(self, number: int, message: Any) -> None:
        self.replies[self._actor.serve.remote(number, message)] = number

    def _order(self, **changes: Any) -> None:
        orders = self._orders._replace(**changes)
        if orders != self._orders and self.fault is None and self._ray.is_initialized():
            self._mailbox.put(orders)
            self._orders = orders

    def check(self) -> None:
        """Check on an actor that is starting. Once it is up, Ray's replies report its death."""
        if self.pid is not None:
            return
        if self._is_ready(self._greeting):
            self.pid = self.fetch(self._greeting)
        elif time.monotonic() > self._deadline:
            free = self._ray.available_resources()
            self.lose(WorkerDied(f"{self._unplaced}, and the cluster has {free} free."))

    def listen(self) -> None:
        if time.monotonic() >= self._next_listen:
            self._next_listen = time.monotonic() + PERIOD
            if pulse := self._mailbox.get(Pulse):
                self.cells = memoryview(pulse.cells).cast("q")

    def cancel(self, number: int) -> None:
        if self._orders.cancelled != EVERYTHING:
            self._order(cancelled=number)

    def interrupt(self) -> None:
        self._order(interrupts=self._orders.interrupts + 1)

    def stack(self) -> str:
        self._order(wants_stack=True)
        for _ in range(10):
            time.sleep(PERIOD)
            pulse: Pulse | None = self._mailbox.get(Pulse)
            if pulse and pulse.stack:
                return pulse.stack
        return "The actor did not report its stack."

    def dismiss(self) -> None:
        self.pending.clear()
        if self._farewell is None:
            self._farewell = self._actor.close.remote()

    def has_left(self) -> bool:
        if self.pid is None:  # Ray never started the actor
            return True
        if not self._is_ready(self._farewell):
            return False
        logs.ARRIVED.extend(self.fetch(self._farewell) or ())
        return True

    def kill(self) -> None:
        self.replies.clear()
        if self._ray.is_initialized():
            self._ray.kill(self._actor)
            self._mailbox.remove()


def _end(ray: Any, workers: dict[int, Any], pool_id: int, pid: int) -> None:
    if os.getpid() != pid:
        return
    everyone = list(workers.values())
    try:
        if ray.is_initialized():
            shut_down_all(everyone)
    finally:
        for worker in everyone:
            worker.lose(WorkerDied("was closed with its pool."))
        workers.clear()
        ray_connection.leave(ray, pool_id)


class RayTransport(Transport):
    def __init__(
        self, n: int, address: str | None, start_timeout: float, options: dict[str, Any]
    ) -> None:
        super().__init__("RayPool", n)
        self._start_timeout = checks.number("start_timeout", start_timeout)
        options = {"num_cpus": 1, **options}
        self._cores = max(1, int(checks.number("num_cpus", options["num_cpus"] or 0)))
        self._ray = ray = ray_connection.import_ray()
        self._ending = ray, self.workers, id(self), os.getpid()
        self._finalizer = weakref.finalize(self, _end, *self._ending)
        try:
            self._options = ray_connection.join(ray, id(self), address, n * self._cores, options)
            runtime_env = self._options["runtime_env"]
            given = dict(runtime_env.get("env_vars") or {})
            runtime_env["env_vars"] = thread_limits({**os.environ, **given}, self._cores) | given
            for worker in [self.worker(place) for place in range(n)]:
                while worker.pid is None and worker.fault is None:
                    time.sleep(0.01)
                    worker.check()
                if worker.fault is not None:
                    raise ValueError(f"RayPool({n}) cannot be placed. {worker.fault}")
        except BaseException:
            self.close()
            raise

    def check_open(self) -> None:
        # Without this check, our next call of Ray would silently start a new one.
        if not self.closed and not self._ray.is_initialized():
            self.closed = "has lost its Ray, which was shut down"
        super().check_open()

    def send(self, requests: Iterable[Request]) -> None:
        self.check_open()
        super().send(requests)

    def launch(self, place: int) -> Worker:
        return RayWorker(self._ray, self._options, self._cores, self._start_timeout)

    def publish(self, request: tuple[Any, ...], is_plain: bool = False) -> Any:
        if is_plain:
            return super().publish(request, is_plain)
        self.check_open()
        return self._ray.put(pickling.dumps(request))

    def pump(self, seconds: float) -> bool:
        self.check_open()
        workers: Any = self.workers.values()
        owners = {ref: worker for worker in workers for ref in worker.replies}
        ready = self._ray.wait(list(owners), timeout=seconds)[0] if owners else []
        for ref in ready:
            worker = owners[ref]
            # An actor answers in order, but Ray may deliver a small reply before an earlier, large
            # one. So fetch all the earlier replies first.
            while ref in worker.replies:
                first, number = next(iter(worker.replies.items()))
                if (answer := worker.fetch(first)) is not None:
                    *logged, reply = answer if type(answer) is list else [answer]
                    logs.ARRIVED.extend(logged)
                    worker.deliver(number, reply)
                    worker.check()
                worker.replies.pop(first, None)
        return bool(ready)

    def shut_down(self) -> None:
        if self._finalizer.alive:
            _end(*self._ending)
            self._finalizer.detach()


@public
class RayPool(Pool):
    """Ray actors that you keep, and can share among executors, samplers and collectors.

    Pass the pool as `workers=`, and close it yourself, with `close()` or a `with` block. Use
    `policy_in="workers"` with it, because a round trip to an actor takes milliseconds. The pool
    needs vecexec's `ray` extra, and does not run on Windows. Every node needs vecexec and your
    modules.

    Args:
        n: the number of actors. The constructor waits until all of them are up.
        address: `"host:port"` of a cluster's head, or `"auto"`, to connect to that cluster.
            `ray://` addresses are refused. With None, the pool joins the Ray that this process is
            connected to. If there is none, it starts a private one on this machine, which ends when
            its last pool closes.
        start_timeout: the seconds that Ray may take to start an actor. After that, the constructor
            raises `ValueError`, and a late replacement for a lost actor counts as `WorkerDied`.
        **options: Ray's own options for each actor, such as `num_cpus` (1 by default), `resources`,
            `runtime_env` and `scheduling_strategy`. An actor gets one compute thread for each CPU.
    """

    def __init__(
        self, n: int, address: str | None = None, *, start_timeout: float = 60.0, **options: Any
    ) -> None:
        super().__init__(RayTransport(n, address, start_timeout, options))
