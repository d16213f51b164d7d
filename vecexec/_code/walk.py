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
from importlib.machinery import SourceFileLoader
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec

from vecexec._code.names import Chain, names_in
from vecexec._code.packages import LIBRARIES, find_unimported, is_followed, package_of
from vecexec._util.gym_compat import is_env
from vecexec._util.trees import IMMUTABLE

NOTHING: Chain = ("",)  # it names an object, and uses no attribute of it

# Data may hold code, as a table of functions does. But it may also be a dataset, so the walk reads
# only so many items of a container, of a container in that, and of one in that.
_MOST_ITEMS = (200, 30, 10)
_MOST_INSTANCES = 10  # of one class. Any further ones count as containers.
_UNOPENED = len(_MOST_ITEMS)  # a depth
_CONTAINERS = (dict, list, tuple, set, frozenset, collections.deque)
_DYNAMIC = ("getattr", "vars", "globals", "__dict__")  # with these, code may use any name


class Walk:
    """All that the `roots` can reach, in a time that does not grow with the data that they hold.

    It reads the script, the user's own modules, and the whole package of each root and of each env
    that it meets. It stops at other packages. Where code only names `args.gravity`, the rest of
    `args` does not count.

    Attributes:
        reached: by id, the name of the variable under which each object was found, and the object.
        modules: the names of the modules from which the code uses or imports something.
        words, updated: those of `Names`, for all the code.
    """

    optional_methods = {"sample_tasks"}  # they are no part of an episode, unless code names them

    def __init__(self, *roots: Any) -> None:
        self.reached: dict[int, tuple[str, Any]] = {}
        self.modules: set[str] = set()
        self.words: set[str] = set()
        self.updated: dict[str, bool] = {}
        self._packages = set(map(_package_of_root, roots))
        self._queue: collections.deque[tuple[Any, str, Chain, int]] = collections.deque()
        self._queued: dict[tuple[int, Chain, int], Any] = {}
        self._instances: collections.Counter[type] = collections.Counter()
        self._unimported: set[str] = set()
        self._if_named: list[Mapping[str, Any]] = []  # members that count once a word names them
        for root in roots:
            self._add(root, "env")
        while self._queue:
            self._visit(*self._queue.popleft())
            if not self._queue:
                self._add_named()

    def values(self) -> list[Any]:
        return [value for _, value in self.reached.values()]

    def is_followed(self, code: Any) -> bool:
        """Of a class or a function."""
        if type(code) is types.FunctionType:
            return self._follows(code.__globals__)
        module = sys.modules.get(str(code.__module__))  # a class may have come without it
        return self._follows(getattr(module, "__dict__", None) or {"__name__": code.__module__})

    def _follows(self, namespace: Mapping[str, Any]) -> bool:
        module = str(namespace.get("__name__"))
        self.modules.add(module)
        return is_followed(module, namespace.get("__file__"), self._packages)

    def _add(self, value: Any, name: str, chain: Chain = (), depth: int = 0) -> None:
        """The code reads the attributes `chain` of `value`, or without any, all of it."""
        value = gymnasium.registry.get(value) if type(value) is str else value
        if type(value) not in IMMUTABLE and (key := (id(value), chain, depth)) not in self._queued:
            self._queued[key] = value
            self._queue.append((value, name, chain, depth))

    def _note_part(self, owner: Any, key: str, name: str) -> None:
        """For a subclass: the code names this part of a module's globals, a class or an object."""

    def _add_named(self) -> None:
        is_dynamic = not self.words.isdisjoint(_DYNAMIC)
        for members in self._if_named:
            for key, member in dict(members).items():
                is_data = not callable(member) and not isinstance(member, types.ModuleType)
                if key in self.words or (is_dynamic and is_data and not key.startswith("__")):
                    self._note_part(members, key, "")
                    self._add(member, key)

    def _visit(self, value: Any, name: str, chain: Chain, depth: int) -> None:
        if issubclass(type(value), types.ModuleType) and chain:
            self._visit_global(value, name, chain)
            return
        self.reached.setdefault(id(value), (name, value))
        if not (chain and self._visit_attribute(value, name, chain)):
            self._visit_whole(value, name, depth)

    def _visit_whole(self, value: Any, name: str, depth: int) -> None:
        kind = type(value)
        if issubclass(kind, types.ModuleType):
            self._if_named += [vars(value)] if self._follows(vars(value)) else []
        elif issubclass(kind, type):
            self._visit_class(value)
        elif kind is types.FunctionType:
            self._visit_function(value, name, depth)
        elif kind is types.MethodType:
            self._visit_method(value.__func__, value.__self__, name)
        elif kind is EnvSpec:
            self._visit_spec(value)
        else:
            self._add(kind, name)
            self._visit_object(value, name, depth)

    def _visit_global(self, module: types.ModuleType, name: str, chain: Chain) -> None:
        namespace, key = vars(module), chain[0]
        is_read, member = self._follows(namespace), namespace.get(key)
        self.modules.add(f"{module.__name__}.{key}")  # which it may import on first use
        is_library = package_of(module.__name__) in LIBRARIES
        if is_read or (type(member) in (bool, int, float) and not is_library):  # that is a setting
            self._note_part(namespace, key, "")
        self._add(member, f"{name}.{key}", chain[1:], 0 if is_read else _UNOPENED)

    def _visit_class(self, cls: type) -> None:
        if is_env(cls):
            self._packages.add(package_of(cls.__module__))
        for base in cls.__bases__:
            self._add(base, base.__name__)
        # In the order of their names, as a worker's copy of a class has them in another.
        for key, member in sorted(vars(cls).items()) if self.is_followed(cls) else ():
            if key in self.optional_methods:
                self._if_named.append({key: member})
            elif not key.startswith("__") or callable(member) or hasattr(member, "__func__"):
                self._add(member, f"{cls.__name__}.{key}")

    def _visit_function(self, function: types.FunctionType, name: str, depth: int) -> None:
        namespace, code = function.__globals__, function.__code__
        if not self._follows(namespace):  # it may be a decorator around the user's function
            for part in _parts(function, 0) if depth < _UNOPENED else ():
                self._add(part, name, depth=depth + 1)
            return
        names = names_in(code)
        self.words |= names.words
        self.updated |= names.updated
        self._if_named += [namespace] if "globals" in names.globals else []
        for variable, chains in names.globals.items():
            self._note_part(namespace, variable, "")
            for chain in chains:
                self._add(namespace.get(variable), variable, chain)
        for variable, cell in zip(code.co_freevars, function.__closure__ or ()):
            for chain in names.variables.get(variable) or [()]:
                with contextlib.suppress(ValueError):  # it has no value yet
                    self._add(cell.cell_contents, variable, chain)
        defaults = *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()
        for value in (*defaults, *vars(function).values(), *sorted(names.words)):  # or an env's id
            self._add(value, function.__name__)
        for imported in names.imports:
            self._visit_import(imported, namespace.get("__package__"), names.words)

    def _visit_import(self, name: str, package: str | None, words: set[str]) -> None:
        """An import within a function, which may take any of the function's `words` from there."""
        with contextlib.suppress(ImportError, SyntaxError):  # as the code itself will find
            full = importlib.util.resolve_name(name, package)
            parts = (f"{full}.{word}" for word in sorted(words) if word.isidentifier())
            for module in (package_of(full), full, *parts):
                self.modules.add(module)
                if module in sys.modules:
                    self._add(sys.modules[module], module)
                elif package_of(module) not in LIBRARIES and module not in self._unimported:
                    self._visit_unimported(module)

    def _visit_unimported(self, module: str) -> None:
        """To run it might open a window. So only its words count, and what it imports."""
        self._unimported.add(module)
        spec = find_unimported(module)
        if spec and isinstance(spec.loader, SourceFileLoader):
            namespace = {"__name__": module, "__file__": spec.origin}
            if self._follows(namespace) and (code := spec.loader.get_code(module)):
                names = names_in(code)
                self.words |= names.words
                for imported in names.imports:
                    self._visit_import(imported, spec.parent, names.words)

    def _visit_method(self, function: Any, instance: Any, name: str) -> None:
        """A trainer's method that builds an env uses some of the trainer, and not all."""
        self._add(function, name)
        chains: list[Chain] = [()]
        if type(function) is types.FunctionType and self.is_followed(function):
            code = function.__code__
            if code.co_argcount and "__class__" not in code.co_freevars:  # as `super()` has it
                chains = names_in(code).variables.get(code.co_varnames[0]) or [NOTHING]
        for chain in chains:
            self._add(instance, name, chain)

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
        key, is_class = chain[0], issubclass(type(instance), type)
        if issubclass(type(instance), _CONTAINERS) or key.startswith("__"):
            return False
        if chain == NOTHING:
            return True
        member = inspect.getattr_static(instance, key, None)
        function = member.fget if type(member) is property else member
        if type(function) is types.FunctionType:
            self._visit_method(function, instance, name)
        elif type(member) in (staticmethod, types.MemberDescriptorType):
            self._add(getattr(instance, key, None), f"{name}.{key}", chain[1:])
        elif hasattr(type(member), "__get__") or hasattr(type(instance), "__getattr__"):
            return False
        else:
            self._add(member, f"{name}.{key}", chain[1:])
        for owner in instance.__mro__ if is_class else (instance, *type(instance).__mro__):
            self._note_part(owner, key, name)
        return True

    def _visit_object(self, value: Any, name: str, depth: int) -> None:
        kind = type(value)
        if kind is types.BuiltinFunctionType:
            self.modules.add(str(value.__module__))
            if not issubclass(type(value.__self__), types.ModuleType):  # as for `random.random`
                self._add(value.__self__, name, depth=depth)
            return
        self._instances[kind] += 1
        if self._instances[kind] <= _MOST_INSTANCES and (is_env(kind) or self.is_followed(kind)):
            depth = -1  # its attributes count as variables
        for part in _parts(value, _MOST_ITEMS[max(depth, 0)]) if depth < _UNOPENED else ():
            self._add(part, name, depth=depth + 1)


def _parts(value: Any, most: int) -> list[Any]:
    """Some items of a container, or the attributes of any other object.

    Not through `__dict__`: once that is touched, CPython reads an env's attributes more slowly.
    """
    if issubclass(type(value), _CONTAINERS):
        items = dict.values(value) if issubclass(type(value), dict) else value
        return list(itertools.islice(items, most))
    if type(value) is types.FunctionType:
        cells = [part for cell in value.__closure__ or () for part in gc.get_referents(cell)]
        return [*cells, *vars(value).values()]
    parts = [part for part in gc.get_referents(value) if part is not type(value)]
    parts = [part for part in parts if type(part) is not dict or "__spec__" not in part]
    has_dict = len(parts) == 1 and type(parts[0]) is dict
    return _parts(parts[0], _MOST_ITEMS[0]) if has_dict else parts


def _package_of_root(root: Any) -> str:
    root = root.func if type(root) is functools.partial else root
    is_code = issubclass(type(root), type | types.FunctionType | types.MethodType)
    return package_of((root if is_code else type(root)).__module__)
