"""Following code to the globals, attributes and objects that it uses."""

from __future__ import annotations

import collections
import dataclasses
import importlib.util
import inspect
import math
import sys
import types
from collections.abc import Iterable
from typing import Any

import gymnasium

from vecexec._sync import code, values
from vecexec._sync.code import Chain
from vecexec._sync.values import ABSENT, Style
from vecexec._util import pickling
from vecexec._util.digest import Scan
from vecexec._util.trees import IMMUTABLE

# How a worker finds its own version of a module's globals or of a class: a way, and a name.
Place = tuple[str, str]
IMPORTED, COPIED, IMPORTED_CLASS, COPIED_CLASS = "imported", "copied", "class", "copied class"


Root = tuple[str, Any]  # a name for messages, and a value to start from

_CONTAINERS = (dict, list, set, collections.deque)
_NOTHING: Chain = ("",)  # no object has that attribute


class TooMuch(Exception):
    pass


class EntryPoint(str):
    """As a root: "module:name", which counts once this process has imported the module."""


@dataclasses.dataclass(slots=True)
class Used:
    """One object. `content` is a dict of the parts that are used, a list of members, or None."""

    value: Any
    name: str
    style: Style
    content: Any
    is_whole: bool = False
    is_namespace: bool = False

    @property
    def is_constant(self) -> bool:
        return self.style is Style.OPAQUE and values.is_constant(self.value)


class Usage:
    """All that some `roots` can reach. It raises `TooMuch` past `limit` parts.

    It follows the user's code and that of envs' own modules, and stops at other packages. Where
    code only reads `args.gravity`, the rest of `args` does not count.

    Attributes:
        objects: by their ids, in the order in which they were found.
        places: the globals and classes among them that a worker can find by itself.
        generators: each after the name of the variable that holds it.
        words, set_up: those of `code.Names`, for all the code.
    """

    def __init__(self, roots: Iterable[Root], limit: float = math.inf) -> None:
        self._parts_left = limit
        self.objects: dict[int, Used] = {}
        self.places: dict[Place, Any] = {}
        self.generators: list[tuple[str, Any]] = []
        self.words: set[str] = set()
        self.set_up: set[tuple[str, Any]] = set()
        self._unimported: set[str] = set()  # modules that the code would import
        self._passed_modules: dict[str, types.ModuleType] = {}  # used other than as `module.name`
        self._queue: collections.deque[tuple[Any, Chain, str]] = collections.deque()
        self._done: dict[tuple[int, Chain], Any] = {}
        for name, value in roots:
            self._add(value, name)
        while self._queue:
            value, chain, name = self._queue.popleft()
            if (id(value), chain) not in self._done:
                self._done[id(value), chain] = value
                self._visit(value, chain, name)
            if not self._queue:
                self._read_passed_modules()
        self._module_sizes = self._count_attributes()

    def _count_attributes(self) -> list[int]:
        return [len(vars(module)) for module in self._passed_modules.values()]

    def is_outdated(self) -> bool:
        """Whether the code could reach more now, through a new module or a new name in one."""
        has_imported = any(module in sys.modules for module in self._unimported)
        return has_imported or self._count_attributes() != self._module_sizes

    def _add(self, value: Any, name: str, chain: Chain = ()) -> None:
        if type(value) is EntryPoint:
            self._add_entry_point(value)
        elif type(value) is str and value in gymnasium.registry:
            self._add_entry_point(gymnasium.registry[value].entry_point)
        elif not values.is_atom(value) and (id(value), chain) not in self._done:
            self._queue.append((value, chain, name))

    def _add_entry_point(self, creator: Any) -> None:
        if not isinstance(creator, str):
            self._add(creator, "an entry point")
            return
        module, _, name = creator.partition(":")
        if module in sys.modules:
            self._add(getattr(sys.modules[module], name, None), creator)
        else:
            self._unimported.add(module)

    def _add_part(self, used: Used, key: Any, chain: Chain = ()) -> Any:
        if key not in used.content:
            self._parts_left -= 1
            used.content[key] = values.reader(used.value, key)()
        self._add(used.content[key], values.part_name(used.name, used.value, key), chain)
        return used.content[key]

    def _used(self, value: Any, name: str, style: Style = Style.KEYED) -> Used:
        if id(value) not in self.objects:
            self.objects[id(value)] = Used(value, name, style, {} if style is Style.KEYED else None)
        return self.objects[id(value)]

    def _visit(self, value: Any, chain: Chain, name: str) -> None:
        if (parts := values.group_parts(value)) is not None:
            self._visit_group(value, parts, name)
            return
        known = self.objects.get(id(value))
        style = known.style if known else values.style_of(value)
        is_class = issubclass(type(value), type)
        used = self._used(value, value.__qualname__ if is_class else name, style)
        if used.is_whole or used.is_namespace:
            return
        if is_class:
            self._visit_class(value, chain)
        elif issubclass(type(value), types.ModuleType):
            self._visit_module(value, chain)
        elif style is Style.OPAQUE:
            self._visit_opaque(used)
        elif type(value) is types.FunctionType and code.is_followed(value.__globals__):
            self._visit_function(used)
        elif not (chain and values.is_record(type(value)) and self._visit_attribute(used, chain)):
            self._visit_whole(used)

    def _visit_group(self, value: Any, parts: Iterable[Any], name: str) -> None:
        if type(value) is types.MethodType:
            self._add(type(value), name)
            self._add_method(value.__func__, value.__self__, name)
            return
        for part in parts:
            self._add(part, name)

    def _visit_whole(self, used: Used) -> None:
        used.is_whole = True
        self._parts_left -= len(used.value) if isinstance(used.value, _CONTAINERS) else 0
        if self._parts_left < 0:
            raise TooMuch
        if used.style is Style.KEYED:
            for key in values.keys(used.value):
                self._add_part(used, key)
        else:
            used.content = values.members(used.value)
            if len(used.content) < 100 or not IMMUTABLE.issuperset(map(type, used.content)):
                for index, member in enumerate(used.content):
                    self._add(member, f"{used.name}[{index}]")
        if not isinstance(used.value, type):
            self._add_class_of(used.value)

    def _add_class_of(self, value: Any, chain: Chain = ()) -> None:
        if type(value).__module__ != "builtins":
            self._add(type(value), "", chain)

    def _visit_opaque(self, used: Used) -> None:
        used.is_whole = True
        scan = Scan(used.value, contents=False)
        self.generators += [(used.name, generator) for generator in scan.generators]
        for found in scan.code:
            self._add(found, used.name)

    def _visit_attribute(self, used: Used, chain: Chain) -> bool:
        """Return False if there is no telling which parts of the object that needs."""
        if chain[0].startswith("__"):
            return False
        self._add_class_of(used.value, chain[:1])
        if self._add_part(used, chain[0], chain[1:]) is not ABSENT:
            return True
        member = inspect.getattr_static(type(used.value), chain[0], ABSENT)
        if type(member) in (types.FunctionType, property):
            self._add_method(getattr(member, "fget", member), used.value, used.name)
            return True
        return not hasattr(type(member), "__get__") and not hasattr(type(used.value), "__getattr__")

    def _add_method(self, function: Any, instance: Any, name: str) -> None:
        """A trainer's method that builds an env uses some of the trainer, and not all."""
        self._add(function, getattr(function, "__qualname__", name))
        chains: Iterable[Chain] = [()]
        body = function.__code__ if type(function) is types.FunctionType else None
        if body and body.co_argcount and "__class__" not in body.co_freevars:
            chains = code.names_in(body).variables.get(body.co_varnames[0]) or [_NOTHING]
        for chain in chains:
            self._add(instance, name, chain)

    def _visit_class(self, cls: type, chain: Chain) -> None:
        member = inspect.getattr_static(cls, chain[0], ABSENT) if chain else None
        is_whole = not chain or type(member) is classmethod or type(cls) is not type
        for base in filter(code.is_followed_class, cls.__mro__[:-1]):
            used = self._used(base, base.__qualname__)
            if pickling.is_importable(base):
                self._globals(base.__module__, imported=True)
                self.places[IMPORTED_CLASS, f"{base.__module__}:{base.__qualname__}"] = base
            else:
                self.places[COPIED_CLASS, values.class_token(base)] = base
            if used.style is Style.OPAQUE or used.is_whole:
                continue
            if is_whole or chain[0].startswith("__"):
                self._visit_whole(used)
            elif not isinstance(member, types.MemberDescriptorType):
                self._add_part(used, chain[0], chain[1:])

    def _visit_function(self, used: Used) -> None:
        function, names = used.value, code.names_in(used.value.__code__)
        used.is_whole = True
        self.words |= names.words
        self.set_up |= names.set_up
        for key in values.keys(function):
            variable = function.__code__.co_freevars[key] if type(key) is int else None
            for chain in names.variables.get(variable or "") or [()]:
                self._add_part(used, key, chain)
        home = pickling.home(function)
        is_importable = pickling.is_importable(function)
        namespace = self._globals(home, is_importable) if home else None
        if namespace and is_importable and "." not in function.__qualname__:
            self._add_part(namespace, function.__qualname__)
        for name, chains in names.globals.items():
            is_builtin = name not in function.__globals__ and name in function.__builtins__
            for chain in () if is_builtin or name.startswith("__") else chains:
                self._add_part(namespace or used, name if namespace else (name,), chain)
        for word in sorted(names.words & gymnasium.registry.keys()):
            self._add(word, word)
        own_module = [home] if home and "globals" in names.globals else []
        for module in [*names.imports, *own_module]:
            self._add_import(module, function.__globals__.get("__package__"))

    def _add_import(self, name: str, package: str | None) -> None:
        if name.startswith(".") and not package:
            return
        full = importlib.util.resolve_name(name, package)
        for module in (full, full.partition(".")[0]):
            if module in sys.modules:
                self._add(sys.modules[module], module)
            else:
                self._unimported.add(module)

    def _globals(self, module: str, imported: bool) -> Used:
        namespace = vars(sys.modules[module])
        imported = imported and not pickling.is_never_imported(module)
        self.places[IMPORTED if imported else COPIED, module] = namespace
        used = self._used(namespace, module)
        used.is_namespace = True
        return used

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
            self._add_part(self._globals(name, imported=True), chain[0], chain[1:])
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


def identity(root: Root) -> Any:
    """A lambda that is made anew for each call is the same code."""
    _, value = root
    if isinstance(value, str):
        return value
    return id(value.__code__) if type(value) is types.FunctionType else id(value)


def generators_of(value: Any) -> list[Any]:
    """Those in `value`, and in the globals that its code uses."""
    scan = Scan(value, contents=False)
    usage = Usage(("", each) for each in scan.code)
    found = [*scan.generators, *(generator for _, generator in usage.generators)]
    return list({id(generator): generator for generator in found}.values())
