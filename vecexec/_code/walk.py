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

NOTHING: Chain = ("",)  # the chain of code that names an object but uses none of its attributes

# Data may hold code, as a table of functions does, but it may also be a large dataset. So the walk
# reads only this many items of a container at each level of nesting, and nothing below.
_MOST_ITEMS = (200, 30, 10)
_MOST_INSTANCES = 10  # of each class; further ones are read with the limits for containers
_UNOPENED = len(_MOST_ITEMS)  # the depth at which an object's parts are no longer read
_CONTAINERS = (dict, list, tuple, set, frozenset, collections.deque)
_DYNAMIC = ("getattr", "vars", "globals", "__dict__")  # code with these words may use any name


class Walk:
    """Finds all objects that the code in `roots` can reach. The constructor does the work.

    The walk reads the script, the user's own modules, and the whole package of each root and of
    each env that it meets. Such code is *followed*. The walk stops at other packages. If code names
    only `args.gravity`, the rest of `args` is not reached. Only the first items of a container are
    read, so the time does not grow with the amount of data.

    Attributes:
        reached: for each object's id, the name of the variable where it was found, and the object.
        modules: the names of the modules from which the code uses or imports something.
        words: every name, attribute and string constant in the code.
        updated: the variables that the code both reads and assigns, as in `Names`.
    """

    # These methods do not run in an episode, so they are read only if other code names them.
    optional_methods = {"sample_tasks"}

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
        self._if_named: list[Mapping[str, Any]] = []  # their members count once the code names them
        for root in roots:
            self._add(root, "env")
        while self._queue:
            self._visit(*self._queue.popleft())
            if not self._queue:
                self._add_named()

    def values(self) -> list[Any]:
        return [value for _, value in self.reached.values()]

    def is_followed(self, code: Any) -> bool:
        """Return whether the walk reads the code of this class or function."""
        if type(code) is types.FunctionType:
            return self._follows(code.__globals__)
        # A class that was pickled by value may come from a module that is not imported here.
        module = sys.modules.get(str(code.__module__))
        return self._follows(getattr(module, "__dict__", None) or {"__name__": code.__module__})

    def _follows(self, namespace: Mapping[str, Any]) -> bool:
        module = str(namespace.get("__name__"))
        self.modules.add(module)
        return is_followed(module, namespace.get("__file__"), self._packages)

    def _add(self, value: Any, name: str, chain: Chain = (), depth: int = 0) -> None:
        """Queue a value. The code reads its attributes `chain`, or all of it if that is empty."""
        value = gymnasium.registry.get(value) if type(value) is str else value
        if type(value) not in IMMUTABLE and (key := (id(value), chain, depth)) not in self._queued:
            self._queued[key] = value
            self._queue.append((value, name, chain, depth))

    def _note_part(self, owner: Any, key: str, name: str) -> None:
        """Tell a subclass that the code names the part `key` of a namespace, class or object."""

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
        self.modules.add(f"{module.__name__}.{key}")  # it may be a submodule that loads lazily
        is_library = package_of(module.__name__) in LIBRARIES
        # A number in another package may be a setting that the user changes, so it counts too.
        if is_read or (type(member) in (bool, int, float) and not is_library):
            self._note_part(namespace, key, "")
        self._add(member, f"{name}.{key}", chain[1:], 0 if is_read else _UNOPENED)

    def _visit_class(self, cls: type) -> None:
        if is_env(cls):
            self._packages.add(package_of(cls.__module__))
        for base in cls.__bases__:
            self._add(base, base.__name__)
        # Sort the members, because a worker's copy of the class has them in a different order.
        for key, member in sorted(vars(cls).items()) if self.is_followed(cls) else ():
            if key in self.optional_methods:
                self._if_named.append({key: member})
            elif not key.startswith("__") or callable(member) or hasattr(member, "__func__"):
                self._add(member, f"{cls.__name__}.{key}")

    def _visit_function(self, function: types.FunctionType, name: str, depth: int) -> None:
        namespace, code = function.__globals__, function.__code__
        # A library's function may be a decorator around the user's, so look at what it holds.
        if not self._follows(namespace):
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
                with contextlib.suppress(ValueError):  # the cell is still empty
                    self._add(cell.cell_contents, variable, chain)
        defaults = *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()
        # Any word may be the id of a registered env, which `_add` looks up.
        for value in (*defaults, *vars(function).values(), *sorted(names.words)):
            self._add(value, function.__name__)
        for imported in names.imports:
            self._visit_import(imported, namespace.get("__package__"), names.words)

    def _visit_import(self, name: str, package: str | None, words: set[str]) -> None:
        """Follow an import inside a function. Any of the function's `words` may be imported."""
        with contextlib.suppress(ImportError, SyntaxError):  # the code will meet the error too
            full = importlib.util.resolve_name(name, package)
            parts = (f"{full}.{word}" for word in sorted(words) if word.isidentifier())
            for module in (package_of(full), full, *parts):
                self.modules.add(module)
                if module in sys.modules:
                    self._add(sys.modules[module], module)
                elif package_of(module) not in LIBRARIES and module not in self._unimported:
                    self._visit_unimported(module)

    def _visit_unimported(self, module: str) -> None:
        """Collect the words and imports of a module that is not imported yet.

        The module is read but not run, since importing it might have effects, such as opening a
        window.
        """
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
        """Follow a method, and only those attributes of `instance` that the method uses.

        For example, a factory that is a method of a trainer does not reach the whole trainer.
        """
        self._add(function, name)
        chains: list[Chain] = [()]
        if type(function) is types.FunctionType and self.is_followed(function):
            code = function.__code__
            # A method that calls `super()` has `__class__`, and may use any attribute.
            if code.co_argcount and "__class__" not in code.co_freevars:
                chains = names_in(code).variables.get(code.co_varnames[0]) or [NOTHING]
        for chain in chains:
            self._add(instance, name, chain)

    def _visit_spec(self, spec: EnvSpec) -> None:
        """Follow an env id's keywords, and its entry point if this process has imported that."""
        creator: Any = spec.entry_point
        if isinstance(creator, str):
            module, _, attribute = creator.partition(":")
            self._packages.add(package_of(module))
            creator = getattr(sys.modules.get(module), attribute, None)
        self._add(creator, spec.id)
        self._add(spec.kwargs, spec.id)

    def _visit_attribute(self, instance: Any, name: str, chain: Chain) -> bool:
        """Follow a chain of attributes. Return False if the whole object must be read instead."""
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
            # A built-in method, such as `random.random`, leads to the object that it is bound to.
            if not issubclass(type(value.__self__), types.ModuleType):
                self._add(value.__self__, name, depth=depth)
            return
        self._instances[kind] += 1
        if self._instances[kind] <= _MOST_INSTANCES and (is_env(kind) or self.is_followed(kind)):
            depth = -1  # each attribute is read as fully as a variable is
        for part in _parts(value, _MOST_ITEMS[max(depth, 0)]) if depth < _UNOPENED else ():
            self._add(part, name, depth=depth + 1)


def _parts(value: Any, most: int) -> list[Any]:
    """Return up to `most` items of a container, or the attributes of any other object.

    Attributes come from the garbage collector. Touching an object's `__dict__` would make CPython
    read its attributes more slowly from then on, which would slow down the user's env.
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
