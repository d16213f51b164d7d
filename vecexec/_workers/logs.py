"""Log records of workers, on their way to the caller's handlers."""

from __future__ import annotations

import collections
import contextlib
import logging
import os
import pickle
import sys
from collections.abc import Callable
from typing import NamedTuple

from vecexec._util.trees import IMMUTABLE

NUMBER = 0  # of a message that is a record, and no reply

# Those that have come. Handlers are the user's code, so they run later, outside our locks.
ARRIVED: collections.deque[bytes | bytearray] = collections.deque()


def hand_on() -> None:
    """Give the records that have come to the caller's handlers."""
    while ARRIVED:
        try:
            start, fields = pickle.loads(ARRIVED.popleft())
        except IndexError:  # another thread has taken it
            return
        record, logger = logging.makeLogRecord(fields), logging.getLogger(start)
        if start == record.name:
            logger.handle(record)
        elif logger.hasHandlers():
            logger.callHandlers(record)


class Levels(NamedTuple):
    """Which records the caller wants."""

    by_logger: dict[str, int]
    disabled: int
    root_has_handlers: bool

    @staticmethod
    def here() -> Levels:
        loggers = list(logging.root.manager.loggerDict.items())
        levels = {name: level for name, each in loggers if (level := getattr(each, "level", 0))}
        levels[""] = logging.root.level
        return Levels(levels, logging.root.manager.disable, bool(logging.root.handlers))


class Forwarder(logging.Handler):
    """In a worker, it stands for the caller's handlers."""

    def __init__(self, send: Callable[[bytes], None]) -> None:
        super().__init__()
        self._send = send
        self._pid = os.getpid()
        logging.lastResort = self

    def follow(self, old: Levels | None, new: Levels) -> None:
        """Our root gets a handler only if the caller's has one, as `basicConfig` looks at that."""
        before = {} if old is None else old.by_logger
        for name in before.keys() | new.by_logger.keys():
            if before.get(name) != new.by_logger.get(name):
                logging.getLogger(name).setLevel(new.by_logger.get(name, logging.NOTSET))
        logging.disable(new.disabled)
        if new.root_has_handlers:
            logging.root.addHandler(self)
        else:
            logging.root.removeHandler(self)

    def emit(self, record: logging.LogRecord) -> None:
        try:
            text = self.format(record)  # which also fills in `message` and `exc_text`
        except Exception:
            self.handleError(record)
            return
        start = self._first_unserved_logger(record.name)
        if start is None:
            return
        fields = {k: v if type(v) in IMMUTABLE else repr(v) for k, v in vars(record).items()}
        fields |= {"msg": record.message, "args": None, "exc_info": None}
        if os.getpid() == self._pid:  # and not in a fork of the worker
            with contextlib.suppress(OSError):
                self._send(pickle.dumps((start, fields)))
                return
        print(text, file=sys.stderr)

    def _first_unserved_logger(self, name: str) -> str | None:
        """A module that adds a handler when it is imported has done so in the caller too."""
        start: str | None = name
        logger: logging.Logger | None = logging.getLogger(name)
        while logger is not None:
            if any(type(h) not in (Forwarder, logging.NullHandler) for h in logger.handlers):
                start = logger.parent.name if logger.parent else None
            logger = logger.parent
        return start
