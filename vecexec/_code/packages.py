"""Which code is the user's own, and which belongs to some library."""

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

# These are libraries even if they run from a checkout, or have a class that looks like an env.
LIBRARIES = {"vecexec", "gymnasium", "gym", "numpy", "scipy", "torch", "jax", "jaxlib"}
LIBRARIES |= sys.stdlib_module_names
# But some of them ship envs, which are read as any other env is.
_ENVS_OF_LIBRARIES = ("vecexec.envs.", "vecexec.adapters.", "gymnasium.envs.", "gym.envs.")


def package_of(module: object) -> str:
    return str(module).partition(".")[0]


def find_unimported(module: str) -> ModuleSpec | None:
    """Where a module is, without running it or the packages that it lies in."""
    parent, _, _ = module.rpartition(".")
    if not parent:
        return importlib.util.find_spec(module)
    folders = getattr(sys.modules.get(parent), "__path__", None)
    if parent not in sys.modules and (spec := find_unimported(parent)):
        folders = spec.submodule_search_locations
    return PathFinder.find_spec(module, folders) if folders else None


def is_followed(module: str, file: object, packages: Container[str]) -> bool:
    """Whether a module is the script, one of the user's own, or a part of one of these `packages`.

    `file` is the module's `__file__`, if it has one.
    """
    if package_of(module) in LIBRARIES:
        return module.startswith(_ENVS_OF_LIBRARIES) and not module.endswith(".registration")
    if module == "__main__" or type(file) is not str:
        return True
    return file.endswith(".py") and (package_of(module) in packages or _is_own_file(file, module))


@functools.lru_cache(4096)
def _is_own_file(file: str, module: str) -> bool:
    """Whether it neither came with Python nor was installed by pip."""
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
    """The files and packages that pip has put into a folder, as with `--target`."""
    records = (file.read_text(encoding="utf-8") for file in folder.glob("*.dist-info/RECORD"))
    return {line.split(",")[0].split("/")[0] for text in records for line in text.splitlines()}
