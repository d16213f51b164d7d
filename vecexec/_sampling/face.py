"""What the faces that sample share: the count of calls, checkpoints, and closing."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator, Mapping
from typing import Any, Protocol, TypeVar

from vecexec._base import checks, seeding
from vecexec._workers.supervisor import Supervisor

STATE_FORMAT = "vecexec.sampler"
STATE_VERSION = 1

_S = TypeVar("_S", bound="BaseSampler")


class Seeds:
    """A root seed and a count of calls, which together are all the state that a sampler has."""

    def __init__(self, seed: int | None) -> None:
        self.root = seeding.root(seed)
        self.calls = 0
        self.lock = threading.RLock()

    @contextlib.contextmanager
    def attempt(self) -> Iterator[None]:
        """Around one of the user's calls, which counts only if all of it succeeds."""
        with self.lock:
            calls = self.calls
            try:
                yield
            except BaseException:
                self.calls = calls
                raise

    def key(self, seed: int | None = None) -> int:
        """Of the next call, or of one that brings its own `seed`."""
        if seed is None:
            return seeding.branch(self.root, seeding.CALLS, self.calls)
        return seeding.branch(checks.integer("seed", seed, 0), seeding.FIXED_CALLS)


class Supervised(Protocol):
    @property
    def supervisor(self) -> Supervisor: ...


class BaseSampler:
    """`envs` is whatever holds the sampler's envs."""

    def __init__(self, seeds: Seeds, envs: Supervised) -> None:
        self._seeds = seeds
        self._envs = envs

    @property
    def calls(self) -> int:
        """The number of successful calls, from which the next one is seeded. Writable."""
        return self._seeds.calls

    @calls.setter
    def calls(self, value: int) -> None:
        self._seeds.calls = checks.integer("calls", value, 0)

    def state_dict(self) -> dict[str, Any]:
        """JSON-able data from which a sampler on any layout goes on as this one would."""
        header = {"format": STATE_FORMAT, "version": STATE_VERSION}
        seed = str(self._seeds.root)  # 128 bits are no JSON number
        return {**header, "seed": seed, "calls": self._seeds.calls}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if not isinstance(state, Mapping) or state.get("format") != STATE_FORMAT:
            raise ValueError(f"state must come from state_dict(), got {checks.shown(state)}.")
        if checks.integer("state['version']", state.get("version")) > STATE_VERSION:
            raise ValueError(
                f"state has format version {state['version']}, which is newer than this "
                f"release's {STATE_VERSION}. Upgrade vecexec."
            )
        if not str(state.get("seed")).isdecimal():
            raise ValueError(f"state['seed'] must be digits, got {state.get('seed')!r}.")
        calls = checks.integer("state['calls']", state.get("calls"), 0)
        with self._seeds.lock:
            self._seeds.root = int(state["seed"])
            self._seeds.calls = calls

    @property
    def worker_pids(self) -> list[int]:
        return self._envs.supervisor.worker_pids

    def close(self) -> None:
        """Close the envs, and the workers unless they belong to a pool that was passed in."""
        self._envs.supervisor.close()

    def __enter__(self: _S) -> _S:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()
