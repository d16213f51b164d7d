"""Finding the objects that a `Watch` must track: all that the envs' code uses."""

from __future__ import annotations

import sys
import types
from collections.abc import Mapping, Sequence
from typing import Any

from vecexec._code.names import Chain
from vecexec._code.packages import package_of
from vecexec._code.walk import NOTHING, Walk
from vecexec._globals import values
from vecexec._globals.tracked import Tracked
from vecexec._util import pickling


class Usage(Walk):
    """A `Walk` that reads all data, without limits, and makes a `Tracked` for each object.

    It reuses the `Tracked` objects of the previous walk, `before`. It thus follows each object's
    parts as the user gave them, and not what envs have put there since.

    Attributes:
        tracked: the `Tracked` of each object, by the object's id.
        namespaces: the globals of each module, by the name under which a worker finds them.
        classes: the classes that travel by value, by the token under which a worker finds them.
    """

    optional_methods = set()

    def __init__(self, roots: Sequence[Any], before: dict[int, Tracked]) -> None:
        self.tracked: dict[int, Tracked] = {}
        self.namespaces: dict[str, Any] = {}
        self.classes: dict[str, type] = {}
        self._before = before
        # Maps the id of each nested object to the id of the variable's value that contains it.
        self._variables: dict[int, int] = {}
        super().__init__(*roots)
        self._sizes = self._count_names()

    def _count_names(self) -> list[int]:
        return [len(sys.modules), *map(len, self._if_named)]

    def is_outdated(self) -> bool:
        """Return whether the code may reach more now, because a module or a name was added."""
        return self._count_names() != self._sizes

    def variable_of(self, tracked: Tracked) -> int:
        return self._variables.get(id(tracked.value), id(tracked.value))

    def _follows(self, namespace: Mapping[str, Any]) -> bool:
        return package_of(namespace.get("__name__")) != "vecexec" and super()._follows(namespace)

    def _track(self, value: Any, name: str) -> Tracked:
        if id(value) not in self.tracked:
            is_opaque = values.is_opaque(value, self.is_followed)
            old = self._before.get(id(value))
            name = value.__qualname__ if issubclass(type(value), type) else name
            is_kept = old is not None and old.is_opaque == is_opaque
            self.tracked[id(value)] = old if old and is_kept else Tracked(value, name, is_opaque)
            if not is_opaque and issubclass(type(value), type | types.FunctionType):
                self._locate(value)
            self._add_parts(self.tracked[id(value)])
        return self.tracked[id(value)]

    def _locate(self, code: Any) -> None:
        if pickling.is_importable(code):
            path = *code.__qualname__.split("."), *NOTHING
            self._add(sys.modules[code.__module__], code.__module__, path)
        elif isinstance(code, type):
            self.classes[pickling.class_token(code)] = code

    def _add_parts(self, tracked: Tracked, *keys: str) -> None:
        """Queue the parts `keys` of an object, or all of its tracked parts.

        A part of data is used whole. For a variable, `Walk` decides from the code how much is used.
        """
        value, is_data = tracked.value, tracked.is_data
        for key in keys or tracked.given:
            part = tracked.given[key]
            if key == "__globals__":
                self._track_namespace(part)
            elif not values.is_atom(part) or is_data:
                name = values.part_name(tracked.name, value, key)
                self._add(part, name, () if is_data else NOTHING)
                if is_data:
                    self._variables.setdefault(id(part), self.variable_of(tracked))
        for code in tracked.code if not isinstance(value, types.ModuleType) else ():
            self._add(code, tracked.name)

    def _track_namespace(self, namespace: dict[str, Any]) -> Tracked:
        name = str(namespace.get("__name__"))
        if pickling.is_module(namespace):
            self.namespaces[name] = namespace
        tracked = self._track(namespace, name)
        tracked.is_namespace = True
        return tracked

    def _note_part(self, owner: Any, key: str, name: str) -> None:
        tracked = self._track_namespace(owner) if type(owner) is dict else self._track(owner, name)
        if key and not key.startswith("__") and tracked.use(key):
            self._add_parts(tracked, key)

    def _visit(self, value: Any, name: str, chain: Chain, depth: int) -> None:
        if depth and not callable(value) and not isinstance(value, types.ModuleType):
            return  # this is another package's data, such as `os.environ`
        parts = values.group_parts(value)
        if parts is None:
            is_opaque = self._track(value, name).is_opaque
            keeps_chain = not is_opaque or isinstance(value, types.ModuleType)
            super()._visit(value, name, chain if keeps_chain else (), 0)
        elif type(value) is types.MethodType:
            self._add(type(value), name)
            self._visit_method(value.__func__, value.__self__, name)
        # Skip a long tuple of atoms. A short one may hold the ids of envs.
        elif len(parts) < 100 or not values.is_atom(value):
            for part in (type(value), *parts):
                self._variables.setdefault(id(part), self._variables.get(id(value), id(value)))
                self._add(part, name)

    def _visit_whole(self, value: Any, name: str, depth: int) -> None:
        tracked = self.tracked[id(value)]
        super()._visit_whole(value, name, depth)
        if tracked.use_all():
            self._add_parts(tracked)

    def _visit_object(self, value: Any, name: str, depth: int) -> None:
        """Do nothing. `_add_parts` queues an object's parts instead, without `Walk`'s limits."""
