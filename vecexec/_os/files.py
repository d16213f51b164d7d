"""Writing and amending a file whole or not at all, and leaving nothing else behind."""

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
    """A stream whose bytes become `target` if the block ends well. An old file's mode is kept.

    Where the file system can, they go to a file without a name, which vanishes with the process
    whatever ends that. It gets a name only for the instant before it is renamed.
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
                # Any `src_dir_fd` makes this `linkat`, which follows the link. It is not looked at.
                os.link(f"/proc/self/fd/{stream.fileno()}", draft, src_dir_fd=stream.fileno())
        with contextlib.suppress(OSError):  # there is no old file, or there are no modes
            shutil.copymode(target, draft)
        draft.replace(target)


def _open_unnamed(folder: Path, mode: int) -> IO[bytes] | None:
    if hasattr(os, "O_TMPFILE") and os.path.isdir("/proc/self/fd"):
        with contextlib.suppress(OSError):  # NFS and Lustre have no such files
            return open(os.open(folder, os.O_TMPFILE | os.O_WRONLY, mode), "wb")
    return None


@contextlib.contextmanager
def before_termination(clear_up: Callable[[], None]) -> Iterator[None]:
    """A TERM or HUP that nobody traps still ends the process, but calls `clear_up` first.

    USR1 and USR2 are left alone. Programs give them to `faulthandler`, which `getsignal` does not
    show, so we would take that handler away for good.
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
