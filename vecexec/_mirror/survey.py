"""Finding the globals and class attributes that some objects' code names, however indirectly."""

from __future__ import annotations

import enum
import importlib.util
import sys
import types
from collections import deque
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from vecexec._mirror.entries import Entry, Identity, Key, Offer, Owner
from vecexec._mirror.items import is_small, items_of
from vecexec._mirror.scan import Scan, class_token, container_label, quick_digest
from vecexec._util import own_code
from vecexec._util.trees import IMMUTABLE

LARGE = 1 << 20  # bytes

_METHODS = (types.FunctionType, staticmethod, classmethod, property)

Large = dict[int, tuple[Any, Scan]]  # large values and their scans, by identity


_NOBODY = Owner("", True)


class _Search(NamedTuple):
    """Through one global."""

    label: str
    imported: bool
    by_item: bool
    containers: set[int]  # that have been met


def code_in(value: Any) -> list[Any]:
    """The classes, functions and modules that `value` holds."""
    if type(value) is list and {*IMMUTABLE, np.ndarray}.issuperset(map(type, value)):
        value = [each for each in value if type(each) is np.ndarray and each.dtype.hasobject]
    return Scan(value, contents=False).code


def generators_of(value: Any) -> list[Any]:
    """Those in `value`, and in the globals that its code names."""
    scan, survey = Scan(value, contents=False), Survey(contents=False)
    survey.add(scan.code)
    found = [*scan.generators, *(generator for _, generator in survey.generators)]
    return list({id(generator): generator for generator in found}.values())


class Survey:
    """It follows the user's own code only, and stops at installed packages.

    Attributes:
        entries: a container comes before its items.
        generators: each after the name of the global that holds it.
        obstacles: the globals of modules that cannot be copied, each with the reason.
        words: all names and short strings in the code.
        large: for the next survey.
    """

    def __init__(self, contents: bool = True) -> None:
        self.entries: dict[Key, Entry] = {}
        self.generators: list[tuple[str, Any]] = []
        self.obstacles: dict[str, str] = {}
        self.words: set[str] = set()
        self.large: Large = {}
        self._contents = contents
        self._guards: set[str] = set()
        self._grown: set[str] = set()
        self._keys: dict[int, Key] = {}  # of globals, by the id of their values
        self._modules: dict[str, None] = {}  # whose attributes the code may read

    def add(self, code: Iterable[Any], firm: bool = False, earlier: Large | None = None) -> None:
        """Follow classes, functions and modules. Values in `earlier` are not read again."""
        self._firm = firm
        self._earlier = earlier or {}
        self._followed: set[tuple[int, bool]] = set()
        self._named: set[tuple[Any, str]] = set()
        self._modules = {}
        self._waiting = [(thing, False) for thing in code]
        while self._waiting:
            thing, imported = self._waiting.pop()
            if (id(thing), imported) not in self._followed:
                self._followed.add((id(thing), imported))
                self._follow(thing, imported)
            if not self._waiting:
                self._read_modules()
        self._leave_to_each_process()

    def _follow(self, thing: Any, imported: bool) -> None:
        """`imported`: the worker has its own `thing` from an import, even if that has no name."""
        if isinstance(thing, type):
            for base in thing.__mro__[:-1]:
                if own_code.is_own_module(base.__module__):
                    self._follow_class(base, imported)
        elif isinstance(thing, types.FunctionType) and own_code.is_own(thing.__globals__):
            self._follow_function(thing, imported)
        elif isinstance(thing, types.ModuleType):
            self._modules[thing.__name__] = None

    def _follow_class(self, cls: type, imported: bool) -> None:
        module = cls.__module__
        owner: Owner | None = None
        if own_code.is_importable(cls):
            owner, imported = Owner(module, False, cls.__qualname__), True
        elif not imported or own_code.is_never_imported(module):
            owner, imported = Owner(module, True, class_token(cls)), False
        if owner is not None:  # from which a worker sees what has been deleted
            offer = Offer("", 0, tuple(name for name in vars(cls) if name != "__slotnames__"))
            self.entries[owner, ()] = Entry((owner, ()), None, None, offer, {})
        for name, value in list(vars(cls).items()):
            is_special = name == "_abc_impl" or (name.startswith("_") and name.endswith("_"))
            is_member = isinstance(value, enum.Enum) and type(value) is cls
            if isinstance(value, _METHODS):
                self._name(owner, cls.__qualname__, name, value, imported)
            elif hasattr(type(value), "__get__"):  # some other descriptor
                self._waiting += [(thing, imported) for thing in code_in(value)]
            elif not is_special and not is_member:
                self._name(owner, cls.__qualname__, name, value, imported)

    def _follow_function(self, function: types.FunctionType, imported: bool) -> None:
        namespace, home = function.__globals__, own_code.home(function)
        module = str(namespace.get("__name__"))
        has_name = own_code.is_importable(function)
        imported = (imported or has_name) and not own_code.is_never_imported(module)
        owner = None if home is None else Owner(home, not imported)
        names = own_code.names_in(function.__code__)
        self.words |= names.words
        self._guards |= names.guards
        self._grown |= names.grown
        if home and not imported and "<" not in function.__qualname__:
            self._waiting.append((function, True))  # from before a reload, and still in use
        own_name = [function.__qualname__] if has_name else []
        for name in (*names.globals, *own_code.globals_in_defaults(function), *own_name):
            if name in namespace and not name.startswith("__"):
                self._name(owner, module, name, namespace[name], imported)
        for name in names.imports:
            if not name.startswith(".") or namespace.get("__package__"):
                full = importlib.util.resolve_name(name, namespace.get("__package__"))
                self._modules.update(dict.fromkeys((full, full.partition(".")[0])))

    def _read_modules(self) -> None:
        """Any word of the code may be an attribute of any module that it has."""
        is_dynamic = not self.words.isdisjoint(("getattr", "vars"))
        for module in list(self._modules):
            namespace = getattr(sys.modules.get(module), "__dict__", {})
            is_package = "__path__" in namespace and not namespace.get("__file__")
            if not own_code.is_own_module(module) and not is_package:
                continue
            owner = Owner(module, own_code.is_never_imported(module))
            for name, value in list(namespace.items()):
                is_read = name in self.words or (is_dynamic and type(value) in IMMUTABLE)
                if is_read and not name.startswith("__"):
                    self._name(owner, module, name, value, not owner.copied)

    def _name(self, owner: Owner | None, place: str, name: str, value: Any, imported: bool) -> None:
        """Without an `owner`, the value is only searched."""
        once = owner or id(value), name
        if once in self._named:
            return
        self._named.add(once)
        label = f"{place}.{name}"
        # Of two names for one object, the first is the likelier to have it in the worker too.
        if owner is not None and not owner.cls and not owner.copied and Identity.applies(value):
            namespace = list(vars(sys.modules[owner.module]).items())
            first = next((other for other, each in namespace if each is value), name)
            self._name(owner, place, first, value, imported)
        searched = _Search(label, imported, is_small(value), set())
        entries, obstacle = self._entries((owner or _NOBODY, (name,)), value, searched)
        if owner is None:
            return
        self.entries |= entries
        if entries and Identity.applies(value):
            self._keys.setdefault(id(value), (owner, (name,)))
        if obstacle and not owner.copied:
            self.obstacles[label] = obstacle

    def _entries(self, key: Key, value: Any, search: _Search) -> tuple[dict[Key, Entry], str]:
        """Those of a value and its items, and what keeps some of it from being copied."""
        items = items_of(value) if search.by_item else None
        inner: dict[Key, Entry] = {}
        obstacle = ""
        if items is None:
            digest, obstacle = self._digest(value, search.label, search.imported)
        else:
            digest = container_label(value)
            self._waiting.append((type(value), search.imported))
            is_new = id(value) not in search.containers
            search.containers.add(id(value))
            for name, item in items.items() if is_new else ():
                found, problem = self._entries((key[0], (*key[1], name)), item, search)
                inner |= found
                obstacle = obstacle or problem
        # A dict's other items are copied. Part of an object might make no sense without the rest.
        if obstacle and (items is None or not isinstance(value, dict)):
            return {}, obstacle
        identity = Identity.of(key, value)
        number = identity.number if identity else 0
        offer = Offer(digest, number, None if items is None else tuple(items), self._firm)
        return {key: Entry(key, value, identity, offer, self._keys), **inner}, obstacle

    def _digest(self, value: Any, label: str, imported: bool) -> tuple[str, str]:
        if (digest := quick_digest(value)) is not None:
            if type(value) not in IMMUTABLE:
                self._waiting.append((value, imported))
            return digest, ""
        known = self._earlier.get(id(value))
        scan = Scan(value, self._contents) if known is None else known[1]
        if scan.size > LARGE:
            self.large[id(value)] = value, scan
        self._waiting += [(thing, imported) for thing in scan.code]
        self.generators += [(label, generator) for generator in scan.generators]
        return scan.digest, scan.obstacle

    def _leave_to_each_process(self) -> None:
        """A flag that says "this process is set up", and the lists and caches that envs fill."""
        left: set[Key] = set()
        for key, entry in list(self.entries.items()):
            name = key[1][0] if key[1] else None
            is_flag = name in self._guards and type(entry.value) in (bool, int)
            grows = name in self._grown and not entry.offer.firm
            if len(key[1]) > 1:
                if (key[0], (name,)) in left:
                    del self.entries[key]
            elif grows and isinstance(entry.value, dict) and entry.offer.items is not None:
                entry.offer = entry.offer._replace(grows=True)
            elif is_flag or (grows and isinstance(entry.value, dict | list | set | deque)):
                left.add(key)
                del self.entries[key]
                if self._keys.get(id(entry.value)) == key:
                    del self._keys[id(entry.value)]
        for label in list(self.obstacles):
            if label.rpartition(".")[2] in self._guards | self._grown:
                del self.obstacles[label]
