"""Telling the user's own code from installed packages, and reading which names it uses."""

from __future__ import annotations

import dis
import functools
import itertools
import os
import sys
import sysconfig
import types
from collections.abc import Mapping
from typing import Any, NamedTuple

import cloudpickle

SCRIPT = "__main__"

_LIBRARIES = {"vecexec", "gymnasium", "gym", "numpy", "torch"}  # also when run from a checkout
_PACKAGE_FOLDERS = {"site-packages", "dist-packages"}


@functools.cache
def standard_library() -> str:
    return os.path.join(sysconfig.get_path("stdlib"), "")


@functools.lru_cache(4096)
def _is_own_file(file: str) -> bool:
    installed = not _PACKAGE_FOLDERS.isdisjoint(file.replace("\\", "/").split("/"))
    return file.endswith(".py") and not installed and not file.startswith(standard_library())


def is_own(namespace: Mapping[str, Any]) -> bool:
    """Whether these are the globals of the script or of one of the user's modules, or a copy."""
    name, file = str(namespace.get("__name__")), namespace.get("__file__")
    if name == SCRIPT:
        return True
    return name.partition(".")[0] not in _LIBRARIES and type(file) is str and _is_own_file(file)


def is_own_module(name: str) -> bool:
    module = sys.modules.get(name)
    return type(module) is types.ModuleType and is_own(vars(module))


def home(function: types.FunctionType) -> str | None:
    """The name of the user's module whose very globals the function has."""
    name = str(function.__globals__.get("__name__"))
    if is_own_module(name) and vars(sys.modules[name]) is function.__globals__:
        return name
    return None


def is_never_imported(module: str) -> bool:
    """Whether all that the module defines travels by value."""
    by_value = cloudpickle.list_registry_pickle_by_value()
    return module == SCRIPT or any(f"{module}.".startswith(f"{name}.") for name in by_value)


def is_importable(thing: Any) -> bool:
    """Whether a worker gets this class or function by its name."""
    module = str(thing.__module__)
    found = sys.modules.get(module)
    for name in thing.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is thing and not is_never_imported(module)


def globals_in_defaults(function: types.FunctionType) -> dict[str, Any]:
    defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    constants = (str, bytes, int, float, tuple, type(None))
    wanted = {
        id(each) for each in defaults if not isinstance(each, constants) and not callable(each)
    }
    found = list(function.__globals__.items()) if wanted else []
    return {name: value for name, value in found if id(value) in wanted}


class Names(NamedTuple):
    """What a function and those inside it mention."""

    globals: tuple[str, ...]
    words: frozenset[str]  # every name, attribute and short string
    imports: tuple[str, ...]
    # What it both tests and assigns, as in `if not ready: set_up(); ready = True`.
    guards: frozenset[str]
    grown: frozenset[str]  # what it adds to, as in `WORLDS.append(self)` or `CACHE[name] = ...`


@functools.lru_cache(4096)
def names_in(code: types.CodeType) -> Names:
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    loaded = [step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")]
    words = {*code.co_names, *(text for text in code.co_consts if type(text) is str)}
    imports = _imports(steps)
    guards = _tested(steps) & _assigned(steps)
    grown = _grown(steps)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            inner = names_in(constant)
            loaded += inner.globals
            words |= inner.words
            imports += inner.imports
            guards |= inner.guards
            grown |= inner.grown
    ordered = tuple(dict.fromkeys(loaded))
    return Names(ordered, frozenset(words), tuple(imports), frozenset(guards), frozenset(grown))


def _imports(steps: list[dis.Instruction]) -> list[str]:
    """A relative one starts with its dots. They are the constant two steps before."""
    return [
        "." * level.argval + step.argval
        for level, step in zip(steps, steps[2:])
        if step.opname == "IMPORT_NAME"
    ]


def _tested(steps: list[dis.Instruction]) -> set[str]:
    """The globals and attributes whose truth is asked for, or that are compared with None."""
    tested = set()
    for step, following in itertools.pairwise(steps):
        is_none = following.opname == "LOAD_CONST" and following.argval is None
        is_test = is_none or following.opname == "TO_BOOL" or "_IF_" in following.opname
        if is_test and step.opname in ("LOAD_GLOBAL", "LOAD_ATTR"):
            tested.add(step.argval)
    return tested


def _is_shared(step: dis.Instruction) -> bool:
    """Whether it gives a class or a module, as far as one instruction can tell."""
    is_name = step.opname in ("LOAD_GLOBAL", "LOAD_DEREF") and step.argval != "self"
    return is_name or step.argval in ("cls", "__class__") or step.opname.startswith("CALL")


def _assigned(steps: list[dis.Instruction]) -> set[str]:
    """The globals that are assigned, and the attributes of classes and modules."""
    return {
        step.argval
        for before, step in itertools.pairwise(steps)
        if step.opname == "STORE_GLOBAL" or (step.opname == "STORE_ATTR" and _is_shared(before))
    }


def _grown(steps: list[dis.Instruction]) -> set[str]:
    stores_items = any(step.opname == "STORE_SUBSCR" for step in steps)
    grown = set()
    for before, step, following, last in zip([steps[0], *steps], steps, steps[1:], steps[2:]):
        if step.opname == "LOAD_GLOBAL" or (step.opname == "LOAD_ATTR" and _is_shared(before)):
            is_method = following.opname in ("LOAD_METHOD", "LOAD_ATTR")
            is_cache = following.opname == "CONTAINS_OP" or (
                is_method and following.argval == "get"
            )
            takes_any_key = last.opname == "STORE_SUBSCR" and "LOAD_FAST" in following.opname
            adds = is_method and following.argval in ("append", "add", "setdefault")
            if adds or takes_any_key or (is_cache and stores_items):
                grown.add(step.argval)
    return grown
