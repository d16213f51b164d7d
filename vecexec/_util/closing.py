"""The `with` statement for executors, samplers and pools."""

from __future__ import annotations

import abc
import sys
from typing import TypeVar

_C = TypeVar("_C", bound="Closeable")


def raise_failure(failure: Exception | None) -> None:
    """Raise an error from closing an env, unless another exception is being handled.

    The error has been logged already, and must not hide the one that is ending the run.
    """
    if failure is not None and sys.exc_info()[1] is None:
        raise failure


class Closeable(abc.ABC):
    @abc.abstractmethod
    def close(self) -> None:
        """Release everything that this object holds. It is safe to call this again."""

    def __enter__(self: _C) -> _C:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()
