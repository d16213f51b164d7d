"""The errors, which look the same whichever process they come from."""

from __future__ import annotations

import contextlib
import traceback
from typing import Any, TypeVar

from vecexec import _os
from vecexec._util import pickling
from vecexec._util.heartbeat import in_worker
from vecexec._util.pickling import public

# What user code may raise. An env that calls sys.exit must not end the training run.
USER_ERRORS = (Exception, SystemExit)

_E = TypeVar("_E", bound="_UserCodeError")


@public
class VecExecError(Exception):
    """Base of every error but the `ValueError` and `TypeError` for a bad argument."""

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
        with contextlib.suppress(Exception):  # the text of the original is in the fields
            error.__cause__ = pickling.loads(cause)
    return error


@public
class StateError(VecExecError):
    """A call came at the wrong time. The message says what to call first."""


class NotReady(VecExecError, TimeoutError, _os.WaitTimeout):
    """The `timeout` of a wait has passed. The work goes on, and can be waited for again."""


class _UserCodeError(VecExecError):
    original_type: str = ""
    original_message: str = ""
    original_traceback: str = ""

    def caused_by(self: _E, original: BaseException) -> _E:
        """What the trainer's signal handler raises is nobody's fault, and is raised as it is."""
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
    """A policy raised, or returned something unusable."""


@public
class EnvError(_UserCodeError):
    """An env, a factory or a hook raised, or an env returned something unusable.

    `task`, `episode` and `seed` are set in a sampler, and are enough to run the episode again.
    """

    task: int | None = None
    episode: int | None = None
    seed: int | None = None
    doing: str = ""  # the env's method, for the sampler
    advice: str = ""  # for the end of the message

    def __init__(self, message: str, env_index: int = 0) -> None:
        super().__init__(message)
        self.env_index = env_index

    @property
    def can_be_skipped(self) -> bool:
        """Whether it is an exception from an env's `set_task`, `reset` or `step`."""
        return bool(self.original_type) and self.doing in ("set_task", "reset", "step")

    def __str__(self) -> str:
        where = f"env {self.env_index}"
        if self.task is not None:
            where += f" (task {self.task}, episode {self.episode}, seed {self.seed})"
        return f"{where} {super().__str__()}{self.advice}"


class DrawnTask(EnvError, ValueError):
    """It is the argument `tasks` that is wrong, but only the env could show that."""


class WorkerLost(VecExecError):
    """What `restarts` recovers from. `env_indices` are the envs that the worker held."""

    env_indices: tuple[int, ...] = ()

    def __str__(self) -> str:
        held = self.env_indices
        envs = f" with envs {held[0]} to {held[-1]}" if held else ""
        return f"The worker{envs} {self.args[0]}"


@public
class WorkerDied(WorkerLost):
    """A worker exited, with `exit_code` or through the signal named `signal`."""

    exit_code: int | None = None
    signal: str | None = None


@public
class WorkerTimeout(WorkerLost, TimeoutError):
    """A busy worker finished no env or policy call in time. `stack` is where it was."""

    stack: str = ""
