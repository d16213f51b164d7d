"""Giving a worker the settings of the caller's interpreter that an env can notice.

The caller takes an `InterpreterState`, `_globals/sync.py` sends it, and the worker's `Follower`
applies it.
"""

from __future__ import annotations

import os
import sys
import warnings
from typing import Any, NamedTuple

from vecexec import _os
from vecexec._workers.logs import Forwarder, Levels


class InterpreterState(NamedTuple):
    path: list[str]
    argv: list[str]
    levels: Levels
    warning_filters: list[Any]
    recursion_limit: int
    torch_dtype: str
    jax_x64: bool | None
    authentication_key: bytes
    # These two are None unless the workers run on the caller's machine.
    folder: str | None
    environment: dict[str, str] | None

    @staticmethod
    def here(environment: dict[str, str] | None) -> InterpreterState:
        """Return this process's settings.

        `environment` has the workers' environment variables. It is None for Ray actors, which keep
        their own.
        """
        torch, jax = sys.modules.get("torch"), sys.modules.get("jax")
        filters: Any = warnings.filters
        return InterpreterState(
            path=_os.search_path(),
            argv=list(sys.argv),
            levels=Levels.here(),
            # A filter for any other category would make the worker import that category's module.
            warning_filters=[each for each in filters if each[2].__module__ == "builtins"],
            recursion_limit=sys.getrecursionlimit(),
            torch_dtype=str(torch.get_default_dtype()) if torch else _USUAL_DTYPE,
            jax_x64=jax.config.jax_enable_x64 if jax else None,
            authentication_key=_os.authentication_key(),
            folder=None if environment is None else _os.working_folder(),
            environment=environment,
        )


_USUAL_DTYPE = "torch.float32"


class Follower:
    """Applies the caller's settings in a worker.

    A setting is applied only when the caller has changed it, so a value that an env has set stays.
    """

    def __init__(self, forwarder: Forwarder) -> None:
        self._forwarder = forwarder
        self._last: dict[str, Any] = {
            "environment": dict(os.environ),
            "torch_dtype": _USUAL_DTYPE,
            "warning_filters": [],
        }

    def follow(self, new: InterpreterState) -> None:
        last, self._last = self._last, new._asdict()
        changed = {name for name, value in self._last.items() if value != last.get(name)}
        if "path" in changed:
            is_local = new.environment is not None  # other machines have their own packages
            entries = [*new.path, *sys.path] if is_local else [*sys.path, *new.path]
            sys.path[:] = dict.fromkeys(entries)
        if "argv" in changed:
            sys.argv[:] = new.argv
        if "levels" in changed:
            self._forwarder.follow(last.get("levels"), new.levels)
        if "warning_filters" in changed:
            _filter_warnings(last["warning_filters"], new.warning_filters)
        if "recursion_limit" in changed:
            sys.setrecursionlimit(max(new.recursion_limit, sys.getrecursionlimit()))
        if "authentication_key" in changed:
            _os.use_authentication_key(new.authentication_key)
        if "folder" in changed and new.folder is not None:
            _os.change_folder(new.folder)
        if "environment" in changed and new.environment is not None:
            _os.change_environment(last["environment"], new.environment)
        if "jax_x64" in changed and new.jax_x64 is not None:
            os.environ["JAX_ENABLE_X64"] = str(int(new.jax_x64))
            if "jax" in sys.modules:
                sys.modules["jax"].config.update("jax_enable_x64", new.jax_x64)
        if "torch_dtype" in changed:
            import torch

            torch.set_default_dtype(getattr(torch, new.torch_dtype.removeprefix("torch.")))


def _filter_warnings(old: list[Any], new: list[Any]) -> None:
    """Replace the caller's `old` warning filters by its `new` ones, and keep the worker's own.

    A filter that would raise an error only shows the warning here, so that the env keeps running.
    """

    def lenient(filters: list[Any]) -> list[Any]:
        return [("default", *each[1:]) if each[0] == "error" else each for each in filters]

    theirs = lenient([*old, *new])
    filters: Any = warnings.filters
    ours = [each for each in filters if each not in theirs]
    warnings.resetwarnings()
    filters[:] = [*lenient(new), *ours]
