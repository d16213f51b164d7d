"""Following code, by the names in it, to the functions, classes and objects that it uses."""

from __future__ import annotations

import collections
import contextlib
import functools
import gc
import importlib.util
import inspect
import itertools
import sys
import types
from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec

from vecexec._code.names import Chain, names_in
from vecexec._code.packages import is_followed, package_of
from vecexec._util.gym_compat import is_env
from vecexec._util.trees import IMMUTABLE

# Data may hold code, as a table of functions does. But it may also be a dataset, so the walk reads
# only so many items of a container, of a container in that, and of one in that.
_MOST_ITEMS = (200, 30, 10)
_MOST_INSTANCES = 10  # of one class. Any further ones count as containers.
_UNOPENED = len(_MOST_ITEMS)  # a depth
PART = "[...]"  # ends the name of an object that the code does not name, but its container
_CONTAINERS = (dict, list, tuple, set, frozenset, collections.deque)


class Walk:
    """All that the `roots` can reach, in a time that does not grow with the data that they hold.

    It reads the script, the user's own modules, and the whole package of each root and of each env
    that it meets. It stops at other packages. Where code only names `args.gravity`, the rest of
    `args` does not count.

    Attributes:
        reached: by id, the name of the variable under which each object was found, and the object.
        modules: the names of the modules from which the code uses or imports something.
        words: every name, attribute and constant string in the code.
    """

    def __init__(self, *roots: Any) -> None:
        self.reached: dict[int, tuple[str, Any]] = {}
        self.modules: set[str] = set()
        self.words: set[str] = set()
        self._packages = set(map(_package_of_root, roots))
        self._queue: collections.deque[tuple[Any, str, Chain, int]] = collections.deque()
        self._queued: dict[tuple[int, Chain, int], Any] = {}
        self._instances: collections.Counter[type] = collections.Counter()
        self._if_named: list[Mapping[str, Any]] = []  # members that count once a word names them
        for root in roots:
            self._add(root, "")
        while self._queue:
            self._visit(*self._queue.popleft())
            if not self._queue:
                self._add_named()

    def values(self) -> list[Any]:
        return [value for _, value in self.reached.values()]

    def _add(self, value: Any, name: str, chain: Chain = (), depth: int = 0) -> None:
        """The code reads the attributes `chain` of `value`, or without any, all of it."""
        if type(value) is str:
            value = gymnasium.registry.get(value)
        key = id(value), chain, depth
        is_data = type(value) in IMMUTABLE or type(value) is np.ndarray
        if not is_data and key not in self._queued:
            self._queued[key] = value
            self._queue.append((value, name, chain, depth))

    def _add_named(self) -> None:
        for members in self._if_named:
            for word in sorted(self.words.intersection(members)):
                self._add(members[word], word)

    def _follows(self, namespace: Mapping[str, Any]) -> bool:
        module = str(namespace.get("__name__"))
        self.modules.add(module)
        return is_followed(module, namespace.get("__file__"), self._packages)

    def _visit(self, value: Any, name: str, chain: Chain, depth: int) -> None:
        kind = type(value)
        if issubclass(kind, types.ModuleType):
            self._visit_module(value, name, chain)
            return
        self.reached.setdefault(id(value), (name, value))
        if issubclass(kind, type):
            self._visit_class(value)
        elif kind is types.FunctionType:
            self._visit_function(value, name, depth)
        elif kind is types.MethodType:
            self._visit_method(value.__func__, value.__self__, name)
        elif kind is EnvSpec:
            self._visit_spec(value)
        elif not (chain and self._visit_attribute(value, name, chain)):
            self._visit_object(value, name, depth)

    def _visit_module(self, module: types.ModuleType, name: str, chain: Chain) -> None:
        namespace = vars(module)
        is_read = self._follows(namespace)
        if chain:
            self.modules.add(f"{module.__name__}.{chain[0]}")  # which it may import on first use
            depth = 0 if is_read else _UNOPENED
            self._add(namespace.get(chain[0]), f"{name}.{chain[0]}", chain[1:], depth)
            return
        self.reached.setdefault(id(module), (name, module))
        if is_read:
            self._if_named.append(namespace)

    def _visit_class(self, cls: type) -> None:
        for base in cls.__mro__[:-1]:
            if is_env(base):
                self._packages.add(package_of(base.__module__))
            if self._follows(_namespace_of(base)):
                members = dict(vars(base))
                if "sample_tasks" in members:  # it is no part of an episode
                    self._if_named.append({"sample_tasks": members.pop("sample_tasks")})
                for key, member in sorted(members.items()):  # a worker has them in another order
                    self._add(member, f"{base.__name__}.{key}")

    def _visit_function(self, function: types.FunctionType, name: str, depth: int) -> None:
        namespace, code = function.__globals__, function.__code__
        cells = dict(zip(code.co_freevars, function.__closure__ or ()))
        if not self._follows(namespace):  # it may be a decorator around the user's function
            for cell in cells.values() if depth < _UNOPENED else ():
                self._add(cell, name, depth=depth + 1)
            return
        names = names_in(code)
        self.words |= names.words
        for variable, chains in names.globals.items():
            for chain in chains:
                self._add(namespace.get(variable), variable, chain)
        for variable, cell in cells.items():
            for chain in names.variables.get(variable) or [()]:
                with contextlib.suppress(ValueError):  # it has no value yet
                    self._add(cell.cell_contents, variable, chain)
        defaults = *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()
        for value in (*defaults, *vars(function).values()):
            self._add(value, function.__name__)
        for word in sorted(names.words):
            self._add(word, word)  # it may be an env's id
        for imported in names.imports:
            self._visit_import(imported, namespace.get("__package__"), names.words)

    def _visit_import(self, name: str, package: str | None, words: set[str]) -> None:
        """An import within a function, which may take any of the function's `words` from there."""
        with contextlib.suppress(ImportError):  # as the code itself will find
            full = importlib.util.resolve_name(name, package)
            for module in (package_of(full), full, *(f"{full}.{word}" for word in sorted(words))):
                self.modules.add(module)
                self._add(sys.modules.get(module), module)

    def _visit_method(self, function: Any, instance: Any, name: str) -> None:
        """A trainer's method that builds an env uses some of the trainer, and not all."""
        self._add(function, name)
        chains: list[Chain] = [()]
        if type(function) is types.FunctionType and self._follows(function.__globals__):
            code = function.__code__
            if code.co_argcount and "__class__" not in code.co_freevars:  # as `super()` has it
                chains = names_in(code).variables.get(code.co_varnames[0], [])
        for chain in chains:
            self._add(instance, name or "self", chain)

    def _visit_spec(self, spec: EnvSpec) -> None:
        """Its entry point counts once this process has imported it."""
        creator: Any = spec.entry_point
        if isinstance(creator, str):
            module, _, attribute = creator.partition(":")
            self._packages.add(package_of(module))
            creator = getattr(sys.modules.get(module), attribute, None)
        self._add(creator, spec.id)
        self._add(spec.kwargs, spec.id)

    def _visit_attribute(self, instance: Any, name: str, chain: Chain) -> bool:
        """Return False if there is no telling which parts of the object that needs."""
        member = inspect.getattr_static(instance, chain[0], None)
        if type(member) is types.FunctionType:
            self._visit_method(member, instance, name)
        elif member is None or hasattr(type(member), "__get__"):
            return False
        else:
            self._add(member, f"{name}.{chain[0]}", chain[1:])
        return True

    def _visit_object(self, value: Any, name: str, depth: int) -> None:
        kind = type(value)
        self._add(kind, name)
        if kind is types.BuiltinFunctionType:
            self.modules.add(str(value.__module__))
            if not issubclass(type(value.__self__), types.ModuleType):  # as for `random.random`
                self._add(value.__self__, name, depth=depth)
        self._instances[kind] += 1
        is_own = is_env(kind) or self._follows(_namespace_of(kind))
        if is_own and self._instances[kind] <= _MOST_INSTANCES:
            depth = -1  # its attributes count as variables
        if depth < _UNOPENED:
            for part in _parts(value, _MOST_ITEMS[max(depth, 0)]):
                self._add(part, name.removesuffix(PART) + PART, depth=depth + 1)


def _parts(value: Any, most: int) -> list[Any]:
    """Some items of a container, or the attributes of any other object.

    Not through `__dict__`: once that is touched, CPython reads an env's attributes more slowly.
    """
    if issubclass(type(value), _CONTAINERS):
        items = dict.values(value) if issubclass(type(value), dict) else value
        return list(itertools.islice(items, most))
    parts = gc.get_referents(value)
    parts = [part for part in parts if part is not type(value) and not _is_module_globals(part)]
    has_dict = len(parts) == 1 and type(parts[0]) is dict
    return _parts(parts[0], _MOST_ITEMS[0]) if has_dict else parts


def _is_module_globals(value: Any) -> bool:
    return type(value) is dict and "__spec__" in value


def _namespace_of(cls: type) -> Mapping[str, Any]:
    """The globals of its module, or only the name if the class has come without that."""
    module = sys.modules.get(str(cls.__module__))
    return getattr(module, "__dict__", None) or {"__name__": cls.__module__}


def _package_of_root(root: Any) -> str:
    root = root.func if type(root) is functools.partial else root
    is_code = issubclass(type(root), type | types.FunctionType | types.MethodType)
    return package_of((root if is_code else type(root)).__module__)
