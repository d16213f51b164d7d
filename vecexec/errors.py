"""The library's errors. Each looks the same whether it arose in a worker or in the caller."""

from __future__ import annotations

import contextlib
import traceback
from typing import Any, TypeVar

from vecexec import _os
from vecexec._util import pickling
from vecexec._util.heartbeat import in_worker
from vecexec._util.pickling import public

# What we catch from the user's code. An env that calls sys.exit must not end the training run.
USER_ERRORS = (Exception, SystemExit)

_E = TypeVar("_E", bound="_UserCodeError")


@public
class VecExecError(Exception):
    """The base class of vecexec's errors.

    A bad argument raises a plain `ValueError` or `TypeError` instead.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        cause = None
        with contextlib.suppress(Exception):
            cause = pickling.dumps(self.__cause__)
        return _rebuild, (type(self), self.args, self.__dict__, cause)


def _rebuild(
    cls: type[VecExecError], args: tuple[Any, ...], fields: dict[str, Any], cause: bytes | None
) -> VecExecError:
    error = cls(*args)
    error.__dict__.update(fields)
    if cause is not None:
        with contextlib.suppress(Exception):  # the fields still have the original's text
            error.__cause__ = pickling.loads(cause)
    return error


@public
class StateError(VecExecError):
    """A call came at the wrong time, such as after `close`. The message says what to call first."""


class NotReady(VecExecError, TimeoutError, _os.WaitTimeout):
    """The `timeout` of a wait has passed. The work goes on, and can be waited for again."""


class _UserCodeError(VecExecError):
    original_type: str = ""
    original_message: str = ""
    original_traceback: str = ""

    def caused_by(self: _E, original: BaseException) -> _E:
        """Record `original` as the cause of this error, and return this error.

        If the user's signal handler raised `original`, no env or policy is at fault, and `original`
        is raised unchanged.
        """
        if not in_worker() and _os.raised_by_handler(original):
            raise original
        self.original_type = type(original).__name__
        self.original_traceback = "".join(traceback.format_exception(original))
        with contextlib.suppress(Exception):
            self.original_message = str(original)
        self.__cause__ = original
        return self

    def __str__(self) -> str:
        text = str(self.args[0])
        if self.original_type:
            text += f": {self.original_type}: {self.original_message}\n\n{self.original_traceback}"
        return text


@public
class PolicyError(_UserCodeError):
    """A policy raised an exception, or returned something unusable.

    The policy's exception is the `__cause__`, unless it arose in a worker and cannot be pickled. If
    there was no exception, the attributes are empty.

    Attributes:
        original_type: the name of that exception's class.
        original_message: its message.
        original_traceback: its traceback, as text.
    """


@public
class EnvError(_UserCodeError):
    """An env, a factory or a hook raised an exception or exited, or returned something unusable.

    The original exception is the `__cause__`, unless it arose in a worker and cannot be pickled. A
    sampler or collector sets `task`, `episode` and `seed`, which identify the episode. In a
    sampler, `task` is an index into `tasks`, and in a collector it is the task's id.

    Args:
        message: what went wrong.
        env_index: the index of the env that failed. It is also an attribute.

    Attributes:
        task: the number of the episode's task, or None.
        episode: the number of the episode, or None.
        seed: the seed with which the episode was reset, or None.
        original_type: the name of the original exception's class, or "" if there was none.
        original_message: the original exception's message.
        original_traceback: its traceback, as text.
    """

    task: int | None = None
    episode: int | None = None
    seed: int | None = None
    doing: str = ""  # the name of the env's method that failed
    advice: str = ""  # text that is appended to the message

    def __init__(self, message: str, env_index: int = 0) -> None:
        super().__init__(message)
        self.env_index = env_index

    @property
    def can_be_skipped(self) -> bool:
        """Whether `on_error="skip"` applies: the env raised in `set_task`, `reset` or `step`."""
        return bool(self.original_type) and self.doing in ("set_task", "reset", "step")

    def __str__(self) -> str:
        where = f"env {self.env_index}"
        if self.task is not None:
            where += f" (task {self.task}, episode {self.episode}, seed {self.seed})"
        return f"{where} {super().__str__()}{self.advice}"


class DrawnTask(EnvError, ValueError):
    """An error in the argument `tasks`, which only became visible in the env."""


class WorkerLost(VecExecError):
    """A worker is gone, which `restarts` can repair. `env_indices` are the envs that it held."""

    env_indices: tuple[int, ...] = ()

    def __str__(self) -> str:
        held = self.env_indices
        envs = f" with envs {held[0]} to {held[-1]}" if held else ""
        return f"The worker{envs} {self.args[0]}"


@public
class WorkerDied(WorkerLost):
    """A worker exited or was killed. After a crash, its stack trace is on stderr.

    With `restarts`, vecexec replaces the worker instead of raising this, while restarts are left.

    Attributes:
        env_indices: the indices of the envs that the worker held.
        exit_code: the process's exit code, which is negative if a signal killed it. It is None if
            it is not known, as on Ray.
        signal: the name of that signal, such as `"SIGKILL"`, or None.
    """

    exit_code: int | None = None
    signal: str | None = None


@public
class WorkerTimeout(WorkerLost, TimeoutError):
    """A worker exceeded `timeout` or `start_timeout`, and was killed. It is a `TimeoutError` too.

    With `restarts`, vecexec replaces the worker instead of raising this, while restarts are left.

    Attributes:
        env_indices: the indices of the envs that the worker held.
        stack: the worker's stack trace at that moment, as text.
    """

    stack: str = ""
