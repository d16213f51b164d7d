"""Hosting Python objects in subprocesses, threads or Ray actors, and calling their methods.

This package does not depend on what the hosted objects are. In practice, each one holds some envs.
These words are used throughout:

- The *caller* is the user's own process, and a *worker* is a process or thread that works for it.
- A worker's *place* is its index in its pool. A replacement takes the place of a *lost* worker,
  which is one that died or was killed.
- A *client* is one executor, sampler or collector that uses a pool. Several may share the pool.
- A *share* is the range of env indices that one client keeps in one worker, or in the caller.

A client has a `Supervisor` (`supervisor.py`), with a handle (`handles.py`) for each share. A handle
sends requests through the pool's `Transport` (`transport.py`) to a `Worker` (`worker.py`), and a
`Server` (`server.py`) answers them at the other end. `process.py`, `threads.py` and `ray.py` are
the three back ends.
"""
