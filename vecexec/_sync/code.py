"""Which code is the user's, and which names a function uses."""

from __future__ import annotations

import collections
import dis
import functools
import itertools
import os
import sys
import sysconfig
import types
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from vecexec._util.pickling import SCRIPT

_LIBRARIES = {"vecexec", "gymnasium", "gym", "numpy", "torch"}  # also when run from a checkout
_PACKAGE_FOLDERS = {"site-packages", "dist-packages"}
_FRAMEWORK = ("vecexec", "gymnasium.core", "gymnasium.vector", "gymnasium.wrappers")
_FRAMEWORK += ("gym.core", "gym.vector", "gym.wrappers")  # type: ignore[assignment]

_env_modules: set[str] = set()  # the installed ones in which an env's class was found


@functools.lru_cache(4096)
def _is_own_file(file: str, module: str) -> bool:
    path = Path(file)
    is_standard = file.startswith(os.path.join(sysconfig.get_path("stdlib"), ""))
    if path.suffix != ".py" or is_standard or not _PACKAGE_FOLDERS.isdisjoint(path.parts):
        return False
    depth = module.count(".") + (path.stem == "__init__")
    return depth >= len(path.parents) or path.parts[-depth - 1] not in _installed(
        path.parents[depth]
    )


@functools.cache
def _installed(folder: Path) -> set[str]:
    """The files and packages that pip has put into a folder, as with `--target`."""
    records = (file.read_text(encoding="utf-8") for file in folder.glob("*.dist-info/RECORD"))
    return {line.split(",")[0].split("/")[0] for text in records for line in text.splitlines()}


def is_followed(namespace: Mapping[str, Any]) -> bool:
    """Whether these are the globals of the script, a module of the user's, or an env's module."""
    name, file = str(namespace.get("__name__")), namespace.get("__file__")
    if name == SCRIPT or name in _env_modules:
        return True
    is_library = name.partition(".")[0] in _LIBRARIES
    return not is_library and type(file) is str and _is_own_file(file, name)


def is_followed_class(cls: type) -> bool:
    """An env's class makes its module a followed one, wherever that is installed."""
    module = str(cls.__module__)
    namespace = getattr(sys.modules.get(module), "__dict__", {})
    is_env = hasattr(cls, "step") and hasattr(cls, "reset")
    is_framework = any(f"{module}.".startswith(f"{name}.") for name in _FRAMEWORK)
    if is_env and not is_framework and str(namespace.get("__file__")).endswith(".py"):
        _env_modules.add(module)
    return is_followed(namespace)


Chain = tuple[str, ...]  # attributes that are read one from the other


class Names(NamedTuple):
    """What a function and those inside it use. `config.env.mass` has the chain (env, mass)."""

    globals: dict[str, list[Chain]]
    variables: dict[str, list[Chain]]  # its own, and those of its closure
    words: set[str]  # every name, attribute and constant string
    imports: list[str]  # a relative one starts with its dots
    # What it reads and also assigns, as in `if not ready: set_up(); ready = True`: a global or an
    # attribute, but none of `self`. Each comes with the last constant before the assignment.
    set_up: set[tuple[str, Any]]


@functools.lru_cache(4096)
def names_in(code: types.CodeType) -> Names:
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    words = {*code.co_names, *(text for text in code.co_consts if type(text) is str)}
    imports = [
        "." * level.argval + step.argval
        for level, step in zip(steps, steps[2:])
        if step.opname == "IMPORT_NAME"
    ]
    names = Names(*_chains(steps, code), words, imports, _read_and_assigned(steps))
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            found = names_in(inner)
            for name, chains in found.globals.items():
                names.globals[name] += chains
            for name in inner.co_freevars:
                names.variables[name] += found.variables.get(name, [()])
            names.words.update(found.words)
            names.imports.extend(found.imports)
            names.set_up.update(found.set_up)
    return names


def _is_attribute(step: dis.Instruction) -> bool:
    return step.opname in ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR")


def _chains(steps: list[dis.Instruction], code: types.CodeType) -> tuple[Any, Any]:
    """Those of the globals, and those of the variables."""
    of_globals, of_variables = collections.defaultdict(list), collections.defaultdict(list)
    cells = {*code.co_cellvars, *code.co_freevars}
    for index, step in enumerate(steps):
        following = itertools.takewhile(_is_attribute, steps[index + 1 : index + 9])
        chain = tuple(each.argval for each in following)
        if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            of_globals[step.argval].append(chain)
        elif step.opname.startswith("LOAD") and step.opname.endswith("DEREF"):
            of_variables[step.argval].append(chain)
        elif "LOAD_FAST" in step.opname:  # it may load two. A cell it only passes to a closure.
            *others, last = step.argval if type(step.argval) is tuple else [step.argval]
            for name, its_chain in [*((other, ()) for other in others), (last, chain)]:
                if name not in cells:
                    of_variables[name].append(its_chain)
    return of_globals, of_variables


def _read_and_assigned(steps: list[dis.Instruction]) -> set[tuple[str, Any]]:
    read = {step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_ATTR")}
    found, constant = set(), None
    for before, step in itertools.pairwise(steps):
        if before.opname == "LOAD_CONST":
            constant = before.argval if type(before.argval) is bool else None
        loaded = before.argval[-1:] if type(before.argval) is tuple else (before.argval,)
        is_shared_attribute = step.opname == "STORE_ATTR" and loaded != ("self",)
        if (step.opname == "STORE_GLOBAL" or is_shared_attribute) and step.argval in read:
            found.add((step.argval, constant))
    return found
