"""Adding to a file that is too large to copy, whole or not at all."""

from __future__ import annotations

import io
import os
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vecexec._os.handlers import undisturbed


class Amendment(io.FileIO):
    """A large file, changed so that it stays as it was until `commit`.

    New bytes go past its end at once, where its readers do not look. Changes to its old bytes wait
    in memory, in pages. Closing without a commit cuts the new bytes off again.
    """

    _PAGE = 4096

    def __init__(self, file: Path) -> None:
        self._lock = threading.Lock()  # so that `close` waits for a commit
        super().__init__(file, "r+")
        self._kept = self._old_size = file.stat().st_size
        self._pages: dict[int, bytearray] = {}  # by their offsets

    def _page(self, start: int) -> bytearray:
        if start in self._pages:
            return self._pages[start]
        self.seek(start)
        return bytearray(super().read(min(self._PAGE, self._old_size - start)))

    def _old_parts(self, position: int, size: int) -> Iterator[tuple[int, slice, slice]]:
        """For each page that a span touches: its offset, and the overlap as seen from each."""
        stop = min(position + size, self._old_size)
        for start in range(position - position % self._PAGE, stop, self._PAGE):
            low, high = max(position, start), min(stop, start + self._PAGE)
            if low < high:
                yield (
                    start,
                    slice(low - start, high - start),
                    slice(low - position, high - position),
                )

    def readinto(self, buffer: Any) -> int:
        position, view = self.tell(), memoryview(buffer).cast("B")
        count = super().readinto(view)
        for start, in_page, in_view in self._old_parts(position, count):
            if start in self._pages:
                view[in_view] = self._pages[start][in_page]
        return count

    def write(self, data: Any) -> int:
        position, view = self.tell(), memoryview(data).cast("B")
        done = 0
        for start, in_page, in_view in self._old_parts(position, len(view)):
            page = self._pages[start] = self._page(start)
            page[in_page] = view[in_view]
            done = in_view.stop
        self.seek(position + done)
        while done < len(view):
            done += super().write(view[done:])
        return done

    def truncate(self, size: int | None = None) -> int:
        return super().truncate(max(self.tell() if size is None else size, self._old_size))

    def commit(self) -> None:
        """Ctrl-C cannot cut this short. A kill can, but only in the instant of a few writes."""
        os.fsync(self.fileno())
        undisturbed(self._write_pages)

    def _write_pages(self) -> None:
        with self._lock:
            if not self.closed:
                self._kept = self.seek(0, os.SEEK_END)
                for start, page in self._pages.items():
                    self.seek(start)
                    super().write(page)
                os.fsync(self.fileno())

    def close(self) -> None:
        with self._lock:
            if not self.closed:
                super().truncate(self._kept)
            super().close()
