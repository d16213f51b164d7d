"""Writing functions at run time, each specialized for one structure of nested data.

Checking and storing a nested observation or info takes a loop over its leaves, for every env in
every step. With a cheap env, that loop costs more than the env does, mostly as overhead. A function
with one line per leaf takes half the time. So we build such functions as text, as `dataclasses`
does. No data of the user's goes into that text: keys, types and arrays are passed in through
`FunctionWriter.value`.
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
        """Return a name by which the function's lines can refer to `value`."""
        name = f"given{len(self._values)}"
        self._values[name] = value
        return name

    def line(self, text: str) -> None:
        self._lines.append(f"    {text}")

    def finish(self) -> Callable[..., Any]:
        namespace = dict(self._values)
        exec(compile("\n".join(self._lines), f"<vecexec: {self._name}>", "exec"), namespace)
        # Popping the function avoids a reference cycle, which would keep the values alive.
        function: Callable[..., Any] = namespace.pop(self._name)
        return function
