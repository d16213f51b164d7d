"""The `with` statement for executors, samplers and pools."""

from __future__ import annotations

import abc
from typing import TypeVar

_C = TypeVar("_C", bound="Closeable")


class Closeable(abc.ABC):
    @abc.abstractmethod
    def close(self) -> None:
        """Give back all that it holds. It may be called again."""

    def __enter__(self: _C) -> _C:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()
