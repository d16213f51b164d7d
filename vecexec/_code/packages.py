"""Telling the user's own code, which a `Walk` reads, from libraries, where it stops."""

from __future__ import annotations

import functools
import importlib.util
import os
import sys
import sysconfig
from collections.abc import Container
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

_PACKAGE_FOLDERS = {"site-packages", "dist-packages"}

# These count as libraries even if they run from a checkout, or have a class that looks like an env.
LIBRARIES = {"vecexec", "gymnasium", "gym", "numpy", "scipy", "torch", "jax", "jaxlib"}
LIBRARIES |= {"pandas", "polars", "pyarrow", "xarray"}  # a task may be a row of one of their tables
LIBRARIES |= sys.stdlib_module_names
# Some of those libraries ship envs, whose modules are read like those of any other env.
_ENVS_OF_LIBRARIES = ("vecexec.envs.", "vecexec.adapters.", "gymnasium.envs.", "gym.envs.")


def package_of(module: object) -> str:
    return str(module).partition(".")[0]


def find_unimported(module: str) -> ModuleSpec | None:
    """Return a module's spec, without importing the module or its parent packages."""
    parent, _, _ = module.rpartition(".")
    if not parent:
        return importlib.util.find_spec(module)
    folders = getattr(sys.modules.get(parent), "__path__", None)
    if parent not in sys.modules and (spec := find_unimported(parent)):
        folders = spec.submodule_search_locations
    return PathFinder.find_spec(module, folders) if folders else None


def is_followed(module: str, file: object, packages: Container[str]) -> bool:
    """Return whether a walk should read a module's code.

    It reads the script, the user's own modules, the modules of `packages`, and the envs that
    libraries ship. `file` is the module's `__file__`, if it has one.
    """
    if package_of(module) in LIBRARIES:
        return module.startswith(_ENVS_OF_LIBRARIES) and not module.endswith(".registration")
    if module == "__main__" or type(file) is not str:
        return True
    return file.endswith(".py") and (package_of(module) in packages or _is_own_file(file, module))


@functools.lru_cache(4096)
def _is_own_file(file: str, module: str) -> bool:
    """Return whether a module's file neither came with Python nor was installed by pip."""
    path = Path(file)
    is_standard = file.startswith(os.path.join(sysconfig.get_path("stdlib"), ""))
    if is_standard or not _PACKAGE_FOLDERS.isdisjoint(path.parts):
        return False
    depth = module.count(".") + (path.stem == "__init__")
    if depth >= len(path.parents):
        return True
    return path.parts[-depth - 1] not in _installed(path.parents[depth])


@functools.cache
def _installed(folder: Path) -> set[str]:
    """Return the files and packages that pip has installed into a folder, as with `--target`."""
    records = (file.read_text(encoding="utf-8") for file in folder.glob("*.dist-info/RECORD"))
    return {line.split(",")[0].split("/")[0] for text in records for line in text.splitlines()}
