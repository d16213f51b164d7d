"""Following code to the globals, attributes and objects that it uses."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import importlib.util
import inspect
import math
import sys
import types
from collections.abc import Iterable
from typing import Any

import gymnasium

from vecexec._code.names import Chain, names_in
from vecexec._sync import code, values
from vecexec._sync.values import ABSENT
from vecexec._util import pickling
from vecexec._util.digest import Scan

Root = tuple[str, Any]  # a name for messages, and a value to start from

_NOTHING: Chain = ("",)  # no object has that attribute


class TooMuch(Exception):
    pass


class EntryPoint(str):
    """As a root: "module:name", which counts once this process has imported the module."""


@dataclasses.dataclass(slots=True)
class Used:
    """One object. Code uses all of it, or only the parts under `keys`."""

    value: Any
    name: str
    is_opaque: bool = False
    is_whole: bool = False
    is_namespace: bool = False  # a module's globals, which are never used whole
    keys: dict[Any, None] = dataclasses.field(default_factory=dict)

    @property
    def is_constant(self) -> bool:
        return self.is_opaque and values.is_constant(self.value)


class Usage:
    """All that some `roots` can reach. It raises `TooMuch` past `limit` parts.

    It follows the user's code and that of envs' own modules, and stops at other packages. Where
    code only reads `args.gravity`, the rest of `args` does not count.

    Attributes:
        objects: by their ids, in the order in which they were found.
        modules, classes: those among them that a worker can find by a name, and by a token.
        imported: the modules that a worker must import. Of the others it may have copies.
        words, set_up: those of `code.Names`, for all the code.
    """

    def __init__(self, roots: Iterable[Root], limit: float = math.inf) -> None:
        self.objects: dict[int, Used] = {}
        self.modules: dict[str, dict[str, Any]] = {}
        self.classes: dict[str, type] = {}
        self.imported: dict[str, None] = {}
        self.words: set[str] = set()
        self.set_up: set[tuple[str, Any]] = set()
        self._parts_left = limit
        self._passed_modules: dict[str, types.ModuleType] = {}  # used other than as `module.name`
        self._queue: collections.deque[tuple[Any, str, Chain]] = collections.deque()
        self._added: dict[tuple[int, Chain], Any] = {}
        for name, value in roots:
            self._add(value, name)
        while self._queue:
            self._visit(*self._queue.popleft())
            if not self._queue:
                self._read_passed_modules()
        self._sizes = self._count_names()

    def _count_names(self) -> list[int]:
        return [len(sys.modules), *(len(vars(each)) for each in self._passed_modules.values())]

    def is_outdated(self) -> bool:
        """Whether the code could reach more now, through a new module or a new name in one."""
        return self._count_names() != self._sizes

    def _add(self, value: Any, name: str, chain: Chain = ()) -> None:
        """The code reads the attributes `chain` of `value`, or without any, all of it."""
        if type(value) is str and value in gymnasium.registry:
            creator = gymnasium.registry[value].entry_point
            value, name = EntryPoint(creator) if isinstance(creator, str) else creator, value
            chain = ()
        if type(value) is EntryPoint:
            module, _, attribute = value.partition(":")
            value = getattr(sys.modules.get(module), attribute, None)
        if not values.is_atom(value) and (id(value), chain) not in self._added:
            self._added[id(value), chain] = value
            self._queue.append((value, name, chain))

    def _add_part(self, used: Used, key: Any, chain: Chain = ()) -> Any:
        used.keys[key] = None
        part = values.reader(used.value, key)()
        self._add(part, values.part_name(used.name, used.value, key), chain)
        return part

    def _visit(self, value: Any, name: str, chain: Chain) -> None:
        if (parts := values.group_parts(value)) is not None:
            self._add(type(value), name)
            if type(value) is types.MethodType:
                self._add_method(value.__func__, value.__self__, name)
            else:
                for index, part in enumerate(parts):
                    self._add(part, f"{name}[{index}]" if type(value) is tuple else name)
            return
        used = self._used(value, name)
        if used.is_whole or used.is_namespace:
            return
        if issubclass(type(value), type):
            self._visit_class(value, chain)
        elif issubclass(type(value), types.ModuleType):
            self._visit_module(value, chain)
        elif used.is_opaque:
            self._visit_opaque(used)
        elif code.is_followed_function(value):
            self._visit_function(used)
        elif not (chain and values.is_record(type(value)) and self._visit_attribute(used, chain)):
            self._visit_whole(used)
            self._add(type(value), name)

    def _used(self, value: Any, name: str) -> Used:
        if id(value) not in self.objects:
            name = value.__qualname__ if issubclass(type(value), type) else name
            self.objects[id(value)] = Used(value, name, values.is_opaque(value))
        return self.objects[id(value)]

    def _visit_whole(self, used: Used) -> None:
        used.is_whole = True
        is_container = isinstance(used.value, (dict, *values.COLLECTIONS))
        self._parts_left -= len(used.value) if is_container else 0
        if self._parts_left < 0:
            raise TooMuch
        for key, part in values.parts(used.value).items():
            self._parts_left -= not is_container
            self._add(part, values.part_name(used.name, used.value, key))
            if key is values.MEMBERS and len(part) < 100:  # a list of env ids is an atom
                self._visit(part, used.name, ())

    def _visit_opaque(self, used: Used) -> None:
        used.is_whole = True
        scan = Scan(used.value, contents=False)
        for found in scan.code:
            self._add(found, used.name)

    def _visit_attribute(self, used: Used, chain: Chain) -> bool:
        """Return False if there is no telling which parts of the object that needs."""
        cls = type(used.value)
        if chain[0].startswith("__"):
            return False
        self._add(cls, used.name, chain[:1])
        if self._add_part(used, chain[0], chain[1:]) is not ABSENT:
            return True
        member = inspect.getattr_static(cls, chain[0], ABSENT)
        if type(member) in (types.FunctionType, property):
            self._add_method(getattr(member, "fget", member), used.value, used.name)
            return True
        return not hasattr(type(member), "__get__") and not hasattr(cls, "__getattr__")

    def _add_method(self, function: Any, instance: Any, name: str) -> None:
        """A trainer's method that builds an env uses some of the trainer, and not all."""
        self._add(function, getattr(function, "__qualname__", name))
        chains: Iterable[Chain] = [()]
        body = function.__code__ if type(function) is types.FunctionType else None
        if body and body.co_argcount and "__class__" not in body.co_freevars:
            chains = names_in(body).variables.get(body.co_varnames[0]) or [_NOTHING]
        for chain in chains:
            self._add(instance, name, chain)

    def _visit_class(self, cls: type, chain: Chain) -> None:
        member = inspect.getattr_static(cls, chain[0], ABSENT) if chain else None
        is_whole = not chain or chain[0].endswith("_") or type(member) is classmethod
        for base in filter(code.is_followed_class, cls.__mro__[:-1]):
            used = self._used(base, "")
            if not self._add_by_name(base):
                self.classes[pickling.class_token(base)] = base
            if used.is_opaque or used.is_whole or chain == _NOTHING:
                continue
            if is_whole or type(cls) is not type:
                self._visit_whole(used)
            elif not isinstance(member, types.MemberDescriptorType):
                self._add_part(used, chain[0], chain[1:])

    def _add_by_name(self, thing: Any) -> bool:
        """Have a worker import this class or function, if it can."""
        if is_importable := pickling.is_importable(thing):
            module = sys.modules[thing.__module__]
            self._visit_module(module, (*thing.__qualname__.split("."), *_NOTHING))
        return is_importable

    def _visit_function(self, used: Used) -> None:
        function, names = used.value, names_in(used.value.__code__)
        used.is_whole = True
        self.words |= names.words
        self.set_up |= names.set_up
        self._add_by_name(function)
        namespace = self._namespace(function.__globals__)
        if home := pickling.home(function):
            self.modules[home] = function.__globals__
        for key in values.parts(function):
            variable = function.__code__.co_freevars[key] if type(key) is int else ""
            for chain in names.variables.get(variable) or [()]:
                self._add_part(used, key, chain)
        for name, chains in names.globals.items():
            is_builtin = name not in function.__globals__ and name in function.__builtins__
            for chain in () if is_builtin or name.startswith("__") else chains:
                self._add_part(namespace, name, chain)
        for word in sorted(names.words & gymnasium.registry.keys()):
            self._add(word, word)
        package = function.__globals__.get("__package__")
        own = [namespace.name] if "globals" in names.globals else []  # it may use any name of it
        for name in [*names.imports, *own]:
            with contextlib.suppress(ImportError):  # as the code itself will find
                full = importlib.util.resolve_name(name, package) if package else name
                for module in (full, full.partition(".")[0]):
                    self._add(sys.modules.get(module), module)

    def _namespace(self, namespace: dict[str, Any]) -> Used:
        used = Used(namespace, str(namespace.get("__name__")), is_namespace=True)
        return self.objects.setdefault(id(namespace), used)

    def _visit_module(self, module: types.ModuleType, chain: Chain) -> None:
        name, namespace = module.__name__, vars(module)
        if sys.modules.get(name) is not module or name.partition(".")[0] in sys.stdlib_module_names:
            return
        is_followed = code.is_followed(namespace)
        if not chain or chain[0] == "__dict__":
            if is_followed or ("__path__" in namespace and not namespace.get("__file__")):
                self._passed_modules[name] = module
            return
        member = namespace.get(chain[0], ABSENT)
        # Of other packages, only a setting that is a number counts, and the class of an env.
        if not chain[0].startswith("__") and (is_followed or type(member) in (bool, int, float)):
            self.modules[name] = namespace
            if not pickling.is_never_imported(name):
                self.imported[name] = None
            self._add_part(self._namespace(namespace), chain[0], chain[1:])
        elif issubclass(type(member), type | types.ModuleType):
            self._add(member, f"{name}.{chain[0]}", chain[1:])

    def _read_passed_modules(self) -> None:
        """Any word of the code may be an attribute of those, and with `getattr` any name may."""
        is_dynamic = not self.words.isdisjoint(("getattr", "vars", "globals", "__dict__"))
        for name, module in self._passed_modules.items():
            for key, member in list(vars(module).items()):
                is_data = not callable(member) and not isinstance(member, types.ModuleType)
                if key in self.words or (is_dynamic and is_data):
                    self._add(module, name, (key,))


def code_in(value: Any) -> list[Root]:
    """As roots: the classes, functions and modules that a value holds, and the ids of envs."""
    scan = Scan(value, contents=False)
    ids = sorted(scan.texts & gymnasium.registry.keys())
    return [(getattr(each, "__qualname__", ""), each) for each in (*scan.code, *ids)]


def distinct(roots: Iterable[Root]) -> dict[Any, Root]:
    """A lambda that is made anew for each call is the same code."""

    def identity(value: Any) -> Any:
        if type(value) is types.FunctionType:
            return id(value.__code__)
        return value if isinstance(value, str) else id(value)

    return {identity(value): (name, value) for name, value in roots}
