"""Carrying log records from workers to the caller's logging handlers.

A `Forwarder` in the worker sends each record. The caller queues it in `ARRIVED` until `hand_on`.
"""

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

NUMBER = 0  # a message with this number is a log record, and not a reply

# Pickled records that have arrived. Handlers are the user's code, so they run later, when we hold
# none of our locks.
ARRIVED: collections.deque[bytes | bytearray] = collections.deque()


def hand_on() -> None:
    """Pass the records that have arrived to the caller's handlers."""
    while ARRIVED:
        try:
            start, fields = pickle.loads(ARRIVED.popleft())
        except IndexError:  # another thread has taken the last record
            return
        record, logger = logging.makeLogRecord(fields), logging.getLogger(start)
        if start == record.name:
            logger.handle(record)
        elif logger.hasHandlers():
            logger.callHandlers(record)


class Levels(NamedTuple):
    """The caller's logging levels, which tell a worker which records to send."""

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
    """The logging handler of a worker. It sends each record to the caller."""

    def __init__(self, send: Callable[[bytes], None]) -> None:
        super().__init__()
        self._send = send
        self._pid = os.getpid()
        logging.lastResort = self

    def follow(self, old: Levels | None, new: Levels) -> None:
        """Apply the caller's `new` levels where they differ from its `old` ones.

        The worker's root logger gets this handler only if the caller's root logger has a handler.
        `logging.basicConfig` does nothing if there is one, and should behave the same in both.
        """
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
            text = self.format(record)  # this also fills in `record.message` and `record.exc_text`
        except Exception:
            self.handleError(record)
            return
        start = self._first_unserved_logger(record.name)
        if start is None:
            return
        fields = {k: v if type(v) in IMMUTABLE else repr(v) for k, v in vars(record).items()}
        fields |= {"msg": record.message, "args": None, "exc_info": None}
        if os.getpid() == self._pid:  # a fork of the worker must not write to the worker's pipe
            with contextlib.suppress(OSError):
                self._send(pickle.dumps((start, fields)))
                return
        print(text, file=sys.stderr)

    def _first_unserved_logger(self, name: str) -> str | None:
        """Return the name of the logger at which the caller should start to handle a record.

        A module that adds a handler when it is imported has added it both here and in the caller.
        To avoid printing the record twice, the caller starts above the highest logger that has its
        own handler here. If that is the root logger, the result is None and nothing is sent.
        """
        start: str | None = name
        logger: logging.Logger | None = logging.getLogger(name)
        while logger is not None:
            if any(type(h) not in (Forwarder, logging.NullHandler) for h in logger.handlers):
                start = logger.parent.name if logger.parent else None
            logger = logger.parent
        return start
