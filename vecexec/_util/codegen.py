"""Functions that are written at run time, for one form of nested data.

Checking and storing a nested observation or info takes a loop over its leaves, for every env in
every step. With a cheap env, that loop costs more than the env does, and most of it goes to the
looping. A function with one line per leaf takes half the time. Like `dataclasses`, we write such
functions as text. Nothing of the user's is in that text: keys, types and arrays come as `values`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


class FunctionWriter:
    def __init__(self, name: str, parameters: str) -> None:
        self._name = name
        self._lines = [f"def {name}({parameters}):"]
        self._values: dict[str, Any] = {}

    def value(self, value: Any) -> str:
        """A name by which the function can refer to `value`."""
        name = f"given{len(self._values)}"
        self._values[name] = value
        return name

    def line(self, text: str) -> None:
        self._lines.append(f"    {text}")

    def finish(self) -> Callable[..., Any]:
        namespace = dict(self._values)
        exec(compile("\n".join(self._lines), f"<vecexec: {self._name}>", "exec"), namespace)
        function: Callable[..., Any] = namespace.pop(self._name)  # no cycle keeps the values
        return function
