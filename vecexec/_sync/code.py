"""Which code is followed for the sake of workers."""

from __future__ import annotations

import re
import sys
import types
from collections.abc import Mapping
from typing import Any

from vecexec._code.packages import is_own_file
from vecexec._util.pickling import RESIDENT_CLASSES, SCRIPT

_LIBRARIES = {"vecexec", "gymnasium", "gym", "numpy", "torch"}  # also when run from a checkout
_FRAMEWORK = re.compile(r"(vecexec|gym(nasium)?\.(core|vector|wrappers))\b")

_env_modules: set[str] = set()  # the installed ones in which an env's class was found


def is_followed(namespace: Mapping[str, Any]) -> bool:
    """Whether these are the globals of the script, a module of the user's, or an env's module."""
    name, file = str(namespace.get("__name__")), namespace.get("__file__")
    if name == SCRIPT or name in _env_modules:
        return True
    is_library = name.partition(".")[0] in _LIBRARIES
    return not is_library and type(file) is str and is_own_file(file, name)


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
