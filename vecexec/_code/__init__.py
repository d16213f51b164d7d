"""Finding out, without running it, which objects the user's code uses.

`names.py` reads the names in one function's bytecode, `walk.py` follows them from object to object,
and `packages.py` says where to stop. `_random` uses this to learn which generators an env draws
from, and `_globals` to learn which variables workers need.
"""
