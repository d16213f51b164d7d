"""An *entry*: one global, class attribute, or item within one, as the caller has it now."""

from __future__ import annotations

import contextlib
import functools
import io
import itertools
import types
import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple

from vecexec._util import own_code, pickling
from vecexec._util.trees import IMMUTABLE


class Owner(NamedTuple):
    """A module, or a class in it. `copied` if a worker gets its code by value, not by import."""

    module: str
    copied: bool
    cls: str = ""  # its qualified name, or its token if it is copied


Key = tuple[Owner, tuple[Any, ...]]  # the name in the owner, and then the keys of items


class Offer(NamedTuple):
    """What a worker is told of an entry, from which it sees whether it wants the value."""

    digest: str  # of a container with `items`, only its type
    identity: int  # the number of the object, or 0 where `is` means nothing
    items: tuple[Any, ...] | None  # its keys, if each item has an entry of its own
    firm: bool = False  # a policy names it, so it replaces whatever the worker has made of it
    grows: bool = False  # envs add items to it, which are each process's own


class Identity:
    """A number for an object. Unlike its `id`, that never passes on to another."""

    _numbers = itertools.count(1)
    _living: weakref.WeakValueDictionary[int, Identity] = weakref.WeakValueDictionary()
    # Workers remember their modules' values from one user to the next, and so must we.
    _of_modules: dict[Key, Identity] = {}

    def __init__(self, value: Any) -> None:
        self.value = value
        self.number = next(self._numbers)

    @staticmethod
    def applies(value: Any) -> bool:
        return type(value) not in IMMUTABLE and not isinstance(value, type | types.ModuleType)

    @classmethod
    def of(cls, key: Key, value: Any) -> Identity | None:
        if not cls.applies(value):
            return None
        identity = cls._living.get(id(value)) or cls._living.setdefault(id(value), cls(value))
        if not key[0].copied:
            cls._of_modules[key] = identity
        return identity


class _EntryPickler(pickling.Pickler):
    """Other globals within the value go as their keys, so that `is` holds in the worker too."""

    def __init__(self, file: Any, entry: Entry, keys: Mapping[int, Key]) -> None:
        super().__init__(file)
        self._entry = entry
        self._keys = keys

    def persistent_id(self, value: Any) -> Any:
        is_other = value is not self._entry.value and type(value) is not types.FunctionType
        return self._keys.get(id(value)) if is_other else None

    def choose_globals(self, function: Any, home: str, named: dict[str, Any]) -> None:
        """Those of an imported module have entries of their own."""
        if self._entry.key[0].copied or own_code.is_never_imported(home):
            super().choose_globals(function, home, named)
        else:
            named.clear()


class Entry:
    """`keys` are those of the survey's globals, by the `id` of their values."""

    def __init__(
        self, key: Key, value: Any, identity: Identity | None, offer: Offer, keys: Mapping[int, Key]
    ) -> None:
        self.key = key
        self.value = value
        self.identity = identity
        self.offer = offer
        self._keys = keys

    def freeze(self) -> None:
        """Have `data` be the value as it is now. Copied code brings its globals along anyway."""
        if not self.key[0].copied and self.key[1]:
            _ = self.data

    @functools.cached_property
    def data(self) -> bytes | None:
        """The value as it is when this is first read. None if it cannot be pickled."""
        value = self.value if self.key[0].copied else _by_value(self.value)
        file = io.BytesIO()
        with contextlib.suppress(Exception):
            _EntryPickler(file, self, self._keys).dump(value)
            return file.getvalue()
        return None


def _by_value(value: Any) -> Any:
    """By its name, a worker would get the very function that is out of date."""
    if type(value) is not types.FunctionType or not own_code.home(value):
        return value
    twin = types.FunctionType(
        value.__code__, value.__globals__, value.__name__, value.__defaults__, value.__closure__
    )
    twin.__qualname__, twin.__kwdefaults__ = value.__qualname__, value.__kwdefaults__
    vars(twin).update(vars(value))
    return twin
