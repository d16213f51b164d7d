"""Which code is the user's, and which names a function uses."""

from __future__ import annotations

import collections
import dis
import functools
import itertools
import os
import re
import sys
import sysconfig
import types
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from vecexec._util.pickling import RESIDENT_CLASSES, SCRIPT

_LIBRARIES = {"vecexec", "gymnasium", "gym", "numpy", "torch"}  # also when run from a checkout
_PACKAGE_FOLDERS = {"site-packages", "dist-packages"}
_FRAMEWORK = re.compile(r"(vecexec|gym(nasium)?\.(core|vector|wrappers))\b")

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


def is_followed_function(value: Any) -> bool:
    return type(value) is types.FunctionType and is_followed(value.__globals__)


def is_followed_class(cls: type) -> bool:
    """An env's class makes its module a followed one, wherever that is installed."""
    module = str(cls.__module__)
    namespace = getattr(sys.modules.get(module), "__dict__", {})
    is_env = hasattr(cls, "step") and hasattr(cls, "reset") and not _FRAMEWORK.match(module)
    if is_env and str(namespace.get("__file__")).endswith(".py"):
        _env_modules.add(module)
    return is_followed(namespace) or (not namespace and cls in RESIDENT_CLASSES)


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
def names_in(function: types.CodeType) -> Names:
    names = Names(collections.defaultdict(list), collections.defaultdict(list), set(), [], set())
    for code in _with_inner(function):
        steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        names.words.update(code.co_names, (text for text in code.co_consts if type(text) is str))
        names.set_up.update(_read_and_assigned(steps))
        for index, step in enumerate(steps):
            following = itertools.takewhile(_is_attribute, steps[index + 1 : index + 9])
            chain = tuple(each.argval for each in following)
            if step.opname == "IMPORT_NAME":
                names.imports.append("." * steps[index - 2].argval + step.argval)
            elif step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                names.globals[step.argval].append(chain)
            elif re.match("LOAD.*DEREF", step.opname):
                names.variables[step.argval].append(chain)
            elif "LOAD_FAST" in step.opname:  # it may load two. A cell it only passes to a closure.
                for name, its_chain in zip(reversed(_operands(step)), (chain, ())):
                    if name not in code.co_cellvars + code.co_freevars:
                        names.variables[name].append(its_chain)
    return names


def _with_inner(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _with_inner(constant)


def _is_attribute(step: dis.Instruction) -> bool:
    return step.opname in ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR")


def _operands(step: dis.Instruction) -> tuple[Any, ...]:
    return step.argval if type(step.argval) is tuple else (step.argval,)


def _read_and_assigned(steps: list[dis.Instruction]) -> Iterator[tuple[str, Any]]:
    read = {step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_ATTR")}
    constant = None
    for before, step in itertools.pairwise(steps):
        if before.opname == "LOAD_CONST":
            constant = before.argval if type(before.argval) is bool else None
        is_shared_attribute = step.opname == "STORE_ATTR" and _operands(before)[-1:] != ("self",)
        if (step.opname == "STORE_GLOBAL" or is_shared_attribute) and step.argval in read:
            yield step.argval, constant
