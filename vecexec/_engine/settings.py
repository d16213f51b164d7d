"""The keyword arguments of executors, samplers and collectors, checked once at the entrance."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal, get_args

from vecexec._random import seeding
from vecexec._util import checks
from vecexec._workers.transport import Workers, are_threads, count_processes
from vecexec._workers.worker import Limits
from vecexec.protocols import GetState, InitState, TaskHook

PolicyIn = Literal["caller", "workers"]
OnError = Literal["raise", "skip"]
Schedule = Literal["lockstep", "alternate", "first_ready"]


@dataclasses.dataclass(kw_only=True)
class Settings:
    """The fields are the public arguments of the same names.

    Attributes:
        limits: the three timeouts and `restarts`, checked.
        on_error: None for the classes that lack this argument. They always raise.
        shares_policy: whether workers use the user's own policy object, as threads do.
    """

    max_path_length: int | None = None
    workers: Workers = 0
    seed: int | None = None
    set_task: TaskHook | None = None
    init_state: InitState | None = None
    get_state: GetState | None = None
    timeout: float | None = None
    restarts: int = 0
    start_timeout: float | None = None
    close_timeout: float | None = None
    policy_in: PolicyIn = "caller"
    schedule: Schedule = "lockstep"
    fixed_batch: bool = False
    on_error: OnError | None = None
    shares_policy: bool = False

    def __post_init__(self) -> None:
        self.max_path_length = checks.optional_integer("max_path_length", self.max_path_length)
        self.fixed_batch = checks.flag("fixed_batch", self.fixed_batch)
        self.seed = checks.optional_integer("seed", self.seed, 0)
        limits = Limits(self.timeout, self.restarts, self.start_timeout, self.close_timeout)
        self.limits = limits.checked()
        if self.policy_in not in get_args(PolicyIn):
            raise ValueError(f'policy_in must be "caller" or "workers", got {self.policy_in!r}.')
        if self.schedule not in get_args(Schedule):
            raise ValueError(
                f"schedule must be one of {list(get_args(Schedule))}, got {self.schedule!r}."
            )
        self.shares_policy |= are_threads(self.workers)
        if are_threads(self.workers) and self.limits.need_subprocesses:
            raise ValueError(
                "timeout, start_timeout and restarts need subprocesses, got a ThreadPool: a thread "
                "can be neither interrupted nor replaced. Give the calls that may hang a time "
                'limit of their own, and pass on_error="skip" to go on after one.'
            )
        if count_processes(self.workers) == 0 and self.limits.need_subprocesses:
            raise ValueError(
                "timeout and restarts need subprocesses, as does start_timeout, got workers=0: an "
                "env in the calling process can be neither interrupted nor replaced. Pass "
                'workers=1 or "auto".'
            )

    def root(self) -> int:
        """Return the root of all seeds. For `seed=None`, it is drawn once from `np.random`."""
        if self.seed is None:
            self.seed = seeding.take_root()
        return self.seed

    def root_if_needed(self) -> int:
        """Return what `root` would, without advancing `np.random`. If you use it, call `root`."""
        return seeding.peek_root() if self.seed is None else self.seed

    @staticmethod
    def of(arguments: Mapping[str, Any]) -> Settings:
        """Pick the settings out of a constructor's `locals()`."""
        if "on_error" in arguments:
            checks.choice("on_error", arguments["on_error"], get_args(OnError))
        names = arguments.keys() & {field.name for field in dataclasses.fields(Settings)}
        return Settings(**{name: arguments[name] for name in names})
