"""Noticing that the user has patched the code of which a twin is the equal."""

from __future__ import annotations

import contextlib
import functools
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any

from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker, TimeLimit

from vecexec._engine.stand_in import CannotServe

_WRAPPERS = (TimeLimit, OrderEnforcing, PassiveEnvChecker)


class Originals:
    """An env's class, its module, its bases and the standard wrappers.

    At first, each must have the functions of its source file and no further members. From then on,
    none may change at all.
    """

    def __init__(self, cls: type) -> None:
        bases = dict.fromkeys(base for each in (cls, *_WRAPPERS) for base in each.__mro__)
        ours = [base for base in bases if base.__module__.startswith(("gymnasium.", "vecexec."))]
        self._owners: list[Any] = [*ours, sys.modules[cls.__module__]]
        for owner in self._owners:
            if not _is_as_written(owner):
                raise CannotServe(f"{owner.__name__} has been patched")
        self._members = list(map(vars, self._owners))
        self._as_found = list(map(dict, self._members))

    def check(self) -> None:
        """Before each step and reset. Comparing dicts of the same objects is quick."""
        try:
            if self._members == self._as_found:
                return
        except ValueError:  # an array has taken the place of something
            pass
        for owner, as_found in zip(self._owners, self._as_found):
            if _identities(vars(owner)) != _identities(as_found):
                raise CannotServe(f"{owner.__name__} has been patched")
        self._as_found = list(map(dict, self._members))

    def as_before(self) -> contextlib.AbstractContextManager[None]:
        """Around building the single envs."""
        return contextlib.nullcontext()


class OfRobots(Originals):
    """Also notices what MuJoCo's threads cannot bear."""

    def __init__(self, cls: type) -> None:
        from vecexec._util import libmujoco

        super().__init__(cls)
        self._library, self._forks = libmujoco, libmujoco.forks

    def check(self) -> None:
        if any(self._library.CALLBACKS):
            raise CannotServe("MuJoCo has a callback")
        if self._library.forks != self._forks:
            raise CannotServe("this process is a fork")
        super().check()

    def as_before(self) -> contextlib.AbstractContextManager[None]:
        """Under a Python callback, MuJoCo would not even compile a model."""
        return self._library.without_callbacks()


def _identities(members: Mapping[str, Any]) -> dict[str, int]:
    """Without what Python itself keeps there, as when an instance is pickled."""
    return {
        name: id(value)
        for name, value in members.items()
        if not name.startswith("__") or isinstance(value, types.FunctionType)
    }


@functools.cache
def _source(module: str) -> Any:
    """Its code, which is not run."""
    loader: Any = sys.modules[module].__loader__
    return loader.get_code(module)


def _definitions(body: types.CodeType) -> Iterator[types.CodeType]:
    codes = (each for each in body.co_consts if isinstance(each, types.CodeType))
    return (code for code in codes if code.co_name in body.co_names)


def _is_as_written(owner: Any) -> bool:
    members, is_class = vars(owner), isinstance(owner, type)
    body = _source(owner.__module__ if is_class else owner.__name__)
    if is_class:
        (body,) = (code for code in _definitions(body) if code.co_name == owner.__name__)
        if any(name not in body.co_names for name in members if not name.startswith("__")):
            return False
    written = list(_definitions(body))
    for name in {code.co_name for code in written if not code.co_name.startswith("__annotate")}:
        member = members.get(name)
        function = getattr(member, "fget", getattr(member, "__func__", member))
        if not isinstance(member, type) and getattr(function, "__code__", None) not in written:
            return False
    return True
