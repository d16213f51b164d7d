"""What samplers and collectors share: the count of calls, checkpoints, and closing."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol, TypeVar

from vecexec._engine.messages import Description
from vecexec._random import seeding
from vecexec._util import checks
from vecexec._workers.supervisor import Supervisor

STATE_FORMAT = "vecexec.sampler"
STATE_VERSION = 1

_S = TypeVar("_S", bound="BaseSampler")


class Seeds:
    """A root seed and a count of calls, which together are all the state that a sampler has."""

    def __init__(self, root: int) -> None:
        self.root = root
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

    def load(self, state: Mapping[str, Any]) -> None:
        if not str(state.get("seed")).isdecimal():
            raise ValueError(f"state['seed'] must be digits, got {state.get('seed')!r}.")
        calls = checks.integer("state['calls']", state.get("calls"), 0)
        with self.lock:
            self.root = int(state["seed"])
            self.calls = calls

    def key(self, seed: int | None = None) -> int:
        """Of the next call, or of one that brings its own `seed`."""
        if seed is None:
            return seeding.branch(self.root, seeding.CALLS, self.calls)
        return seeding.branch(checks.integer("seed", seed, 0), seeding.FIXED_CALLS)


class Supervised(Protocol):
    @property
    def supervisor(self) -> Supervisor: ...

    @property
    def description(self) -> Description: ...

    @property
    def sample_tasks(self) -> Callable[..., Any]: ...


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
        """Go on from `state`, which `state_dict` has given, in this release or an earlier one."""
        checks.checkpoint(state, STATE_FORMAT, STATE_VERSION)
        self._seeds.load(state)

    @property
    def observation_space(self) -> Any:
        """Of a single env, as it was built."""
        return self._envs.description.observation_space

    @property
    def action_space(self) -> Any:
        """Of a single env, as it was built."""
        return self._envs.description.action_space

    def sample_tasks(self, n: int, seed: int | None = None) -> Any:
        """Ask the first env for `n` tasks. A `seed` is passed on, if there is one."""
        given = () if seed is None else (seed,)
        with self._seeds.lock:
            return self._envs.sample_tasks(checks.integer("n", n), *given)

    @property
    def worker_pids(self) -> list[int]:
        """The process ids of the workers that are up."""
        return self._envs.supervisor.worker_pids

    def close(self) -> None:
        """Close the envs, and the workers unless they belong to a pool that was passed in."""
        self._envs.supervisor.close()

    def __enter__(self: _S) -> _S:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()
