"""The memory of a Python object."""

from __future__ import annotations

import ctypes


def fields_of(thing: object, kind: type) -> memoryview:
    """The bytes of the C fields that `thing` has as a `kind`. It must outlive the view."""
    header = object.__basicsize__
    fields = (ctypes.c_char * (kind.__basicsize__ - header)).from_address(id(thing) + header)
    return memoryview(fields).cast("B")
