"""Keeping the user's global variables in workers equal to those in the caller, the user's process.

Say that an env reads a global `BONUS`, and the script sets `BONUS = 2` between two steps. Envs in
the caller see that at once. This package makes envs in worker processes see it too. An *edit* is
such a change by the user. What envs themselves write, such as a counter or a cache, stays in their
own process.

Read the modules in this order:

- `sync.py` decides when to look for edits, and delivers them.
- `watch.py` finds the edits in the caller. `usage.py` tells it which objects the envs use.
- `tracked.py` does so for one object. `values.py` reads and writes the parts of any object.
- `mirror.py` repeats the edits in a worker. `set_up.py` handles flags that envs set themselves.
- `registry.py` keeps Gymnasium's registry of ids equal.
"""
