"""Stepping and resetting a batch of envs, and setting their tasks, wherever the envs run.

Every executor and sampler is built on an `Engine`. The engine splits its envs into *shards*, which
are blocks of envs in one process. An env's *row* is its index within the engine or the shard. The
*caller* is the user's own process. A *leaf* is one array of a nested space, such as one entry of a
`Dict`. An env's *streams* are its private copies of the global random generators, and a *key* is an
integer from which seeds are derived.

Read `engine.py`, `status.py`, `step.py`, `shard.py` and `single_envs.py` first.
"""
