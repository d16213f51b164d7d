"""Writing or changing a file atomically, so that a failure leaves no damaged or temporary file."""

from __future__ import annotations

import contextlib
import functools
import io
import os
import shutil
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from vecexec._os.handlers import undisturbed


@contextlib.contextmanager
def replacing(target: Path) -> Iterator[IO[bytes]]:
    """Yield a stream whose bytes replace `target` if the block ends without an error.

    An existing file's permissions are kept. Where the file system allows it, the bytes go to a file
    without a name, which vanishes however the process ends. That file has a temporary name only for
    the instant before it is renamed.
    """
    draft = target.with_name(f".{target.name[:50]}.{os.urandom(4).hex()}.tmp")
    mode = target.stat().st_mode & 0o777 if target.exists() else 0o666
    unnamed = _open_unnamed(target.parent, mode)
    with contextlib.ExitStack() as stack:
        remove = stack.callback(functools.partial(draft.unlink, missing_ok=True))
        if unnamed is None:
            stack.enter_context(before_termination(remove))
        with unnamed or open(draft, "xb", opener=functools.partial(os.open, mode=mode)) as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
            if unnamed is not None:
                # Passing `src_dir_fd` makes Python call `linkat`, which follows the link in /proc.
                # Its value is ignored, because the path is absolute.
                os.link(f"/proc/self/fd/{stream.fileno()}", draft, src_dir_fd=stream.fileno())
        with contextlib.suppress(OSError):  # there is no old file, or no permissions to copy
            shutil.copymode(target, draft)
        draft.replace(target)


def _open_unnamed(folder: Path, mode: int) -> IO[bytes] | None:
    if hasattr(os, "O_TMPFILE") and os.path.isdir("/proc/self/fd"):
        with contextlib.suppress(OSError):  # NFS and Lustre do not support unnamed files
            return open(os.open(folder, os.O_TMPFILE | os.O_WRONLY, mode), "wb")
    return None


@contextlib.contextmanager
def before_termination(clear_up: Callable[[], None]) -> Iterator[None]:
    """Call `clear_up` before a SIGTERM or SIGHUP ends the process inside this block.

    A signal for which the user has a handler is left alone, and so are SIGUSR1 and SIGUSR2.
    Programs often give those two to `faulthandler`. `getsignal` does not show that handler, so we
    could not restore it.
    """

    def end(number: int, frame: object) -> None:
        clear_up()
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)

    with contextlib.ExitStack() as stack:
        if sys.platform != "win32" and threading.current_thread() is threading.main_thread():
            for number in (signal.SIGTERM, signal.SIGHUP):
                if signal.getsignal(number) is signal.SIG_DFL:
                    stack.callback(signal.signal, number, signal.SIG_DFL)
                    signal.signal(number, end)
        yield


class Amendment(io.FileIO):
    """A large file that is edited in place, but keeps its old content until `commit`.

    Bytes beyond the old end are written at once, since readers of the old content do not look
    there. Changes to the old bytes are kept in memory, page by page. Closing without a commit
    removes the new bytes again.
    """

    _PAGE = 4096

    def __init__(self, file: Path) -> None:
        self._lock = threading.Lock()  # makes `close` wait for a commit that is under way
        super().__init__(file, "r+")
        self._kept = self._old_size = file.stat().st_size
        self._pages: dict[int, bytearray] = {}  # the changed pages, by offset

    def _page(self, start: int) -> bytearray:
        if start in self._pages:
            return self._pages[start]
        self.seek(start)
        return bytearray(super().read(min(self._PAGE, self._old_size - start)))

    def _old_parts(self, position: int, size: int) -> Iterator[tuple[int, slice, slice]]:
        """Yield the pages of the old content that `size` bytes from `position` overlap.

        Each item has the page's offset, the overlap as a slice of the page, and the overlap as a
        slice of those bytes.
        """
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
        """Write the changed pages to the file.

        Ctrl-C cannot interrupt this. A kill can, but only during the instant that these writes
        take.
        """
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
