"""Writing a file whole or not at all, and leaving nothing else behind."""

from __future__ import annotations

import contextlib
import functools
import os
import shutil
import signal
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import IO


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
        stack.callback(draft.unlink, missing_ok=True)
        if unnamed is None:
            stack.enter_context(_removed_if_ended(draft))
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
def _removed_if_ended(draft: Path) -> Iterator[None]:
    """A TERM or HUP that nobody traps still ends the process, but removes `draft` first.

    USR1 and USR2 are left alone. Programs give them to `faulthandler`, which `getsignal` does not
    show, so we would take that handler away for good.
    """

    def end(number: int, frame: object) -> None:
        draft.unlink(missing_ok=True)
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)

    with contextlib.ExitStack() as stack:
        if sys.platform != "win32" and threading.current_thread() is threading.main_thread():
            for number in (signal.SIGTERM, signal.SIGHUP):
                if signal.getsignal(number) is signal.SIG_DFL:
                    stack.callback(signal.signal, number, signal.SIG_DFL)
                    signal.signal(number, end)
        yield
