"""Finding the globals and class attributes that some objects' code names, however indirectly."""

from __future__ import annotations

import enum
import importlib.util
import sys
import types
from collections.abc import Iterable
from typing import Any

import numpy as np

from vecexec._base import own_code
from vecexec._base.trees import IMMUTABLE
from vecexec._mirror.entries import Entry, Key, Offer, Owner, is_tree, items_of
from vecexec._mirror.scan import Scan, class_label, class_token, quick_digest

LARGE = 1 << 20  # bytes

_METHODS = (types.FunctionType, staticmethod, classmethod, property)

Large = dict[int, tuple[Any, Scan]]  # large values and their scans, by identity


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
        self._leave_out_guards()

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
        for name in (*names.globals, *[function.__qualname__] * has_name):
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
        entries, obstacle = self._entries(owner, (name,), value, label, imported)
        for key, entry in entries.items():
            self.entries[key] = entry
        if obstacle and owner is not None and not owner.copied:
            self.obstacles[label] = obstacle

    def _entries(
        self, owner: Owner | None, path: tuple[Any, ...], value: Any, label: str, imported: bool
    ) -> tuple[dict[Key, Entry], str]:
        """Those of a value and its items, and what keeps some of it from being copied."""
        items = items_of(value) if len(path) > 1 or is_tree(value) else None
        inner: dict[Key, Entry] = {}
        obstacle = ""
        if items is None:
            digest, obstacle = self._digest(value, label, imported)
            identity = 0 if type(value) in IMMUTABLE else id(value)
        else:
            self._waiting.append((type(value), imported))
            for key, item in list(items.items()):
                found, problem = self._entries(owner, (*path, key), item, label, imported)
                inner |= found
                obstacle = obstacle or problem
            digest, identity = class_label(type(value)), 0 if obstacle else id(value)
        # A dict's other items are copied. Part of an object might make no sense without the rest.
        if owner is None or (obstacle and items is not value):
            return {}, obstacle
        offer = Offer(digest, identity, None if items is None else tuple(items), self._firm)
        return {(owner, path): Entry(owner, value, offer), **inner}, obstacle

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

    def _leave_out_guards(self) -> None:
        """A flag or a handle that says "this process is set up" is each process's own."""
        for key, entry in list(self.entries.items()):
            if key[1][-1] in self._guards and type(entry.value) in (bool, int):
                del self.entries[key]
        for label in list(self.obstacles):
            if label.rpartition(".")[2] in self._guards:
                del self.obstacles[label]
