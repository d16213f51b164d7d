"""The `with` statement for executors, samplers and pools."""

from __future__ import annotations

import abc
import sys
from typing import TypeVar

_C = TypeVar("_C", bound="Closeable")


def raise_failure(failure: Exception | None) -> None:
    """Of closing. It has been logged, and must not hide an error that is ending the run."""
    if failure is not None and sys.exc_info()[1] is None:
        raise failure


class Closeable(abc.ABC):
    @abc.abstractmethod
    def close(self) -> None:
        """Give back all that it holds. It may be called again."""

    def __enter__(self: _C) -> _C:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()
