"""What samplers and collectors share: the count of calls, checkpoints, and closing."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from vecexec._engine.fixed_settings import FixedSettings
from vecexec._engine.settings import Settings
from vecexec._sampling.runner import Runner, default_num_envs
from vecexec._util import checks
from vecexec._util.closing import Closeable, raise_failure

STATE_FORMAT = "vecexec.sampler"
STATE_VERSION = 1


def sampler_runner(env: Any, settings: Settings, num_envs: int | None) -> Runner:
    size = default_num_envs(env, settings) if num_envs is None else num_envs
    return Runner.of(env, size, settings)


def port_runner(env: Any, *, num_envs: int | None = None, **keywords: Any) -> Runner:
    """From a `Sampler`'s keyword arguments."""
    for name in keywords.keys() & {"on_error", "shares_policy"}:
        raise TypeError(f"This class takes no {name}. Use vecexec.Sampler or vecexec.Collector.")
    return sampler_runner(env, Settings(**keywords), num_envs)


class BaseSampler(FixedSettings, Closeable):
    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._seeds = runner.seeds
        self._fix_settings()

    @property
    def num_envs(self) -> int:
        """How many episodes run at once."""
        return self._runner.factory.size

    @property
    def max_path_length(self) -> int | None:
        """The steps after which an episode is truncated, or None."""
        return self._runner.factory.limit

    @property
    def calls(self) -> int:
        """The number of successful calls, from which the next one is seeded. Writable."""
        return self._seeds.calls

    @calls.setter
    def calls(self, value: int) -> None:
        self._seeds.calls, self._seeds.task_draws = checks.integer("calls", value, 0), 0

    def state_dict(self) -> dict[str, Any]:
        """JSON-able data from which a sampler on any layout goes on as this one would."""
        header = {"format": STATE_FORMAT, "version": STATE_VERSION}
        seed = str(self._seeds.root)  # 128 bits are no JSON number
        draws = {"task_draws": self._seeds.task_draws} if self._seeds.task_draws else {}
        return {**header, "seed": seed, "calls": self._seeds.calls, **draws}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from `state`, which `state_dict` has given, in this release or an earlier one."""
        checks.checkpoint(state, STATE_FORMAT, STATE_VERSION)
        self._load_seeds(state)

    def _load_seeds(self, state: Mapping[str, Any]) -> None:
        if not str(state.get("seed")).isdecimal():
            raise ValueError(f"state['seed'] must be digits, got {state.get('seed')!r}.")
        calls = checks.integer("state['calls']", state.get("calls"), 0)
        draws = checks.integer("state['task_draws']", state.get("task_draws", 0), 0)
        seeds = self._seeds
        with seeds.lock:
            self._runner.reseed(int(state["seed"]))
            seeds.calls, seeds.task_draws = calls, draws

    @property
    def observation_space(self) -> Any:
        """Of a single env, as it was built."""
        return self._runner.description.spaces.observation

    @property
    def action_space(self) -> Any:
        """Of a single env, as it was built."""
        return self._runner.description.spaces.action

    def sample_tasks(self, n: int, seed: int | None = None) -> Any:
        """Ask the first env for `n` tasks. A `seed` is passed on, if there is one."""
        given = () if seed is None else (seed,)
        with self._seeds.lock:
            return self._runner.sample_tasks(checks.integer("n", n), *given)

    @property
    def worker_pids(self) -> list[int]:
        """The process ids of the workers that are up."""
        return self._runner.supervisor.worker_pids

    def close(self) -> None:
        """Close the envs, and the workers unless they belong to a pool that was passed in."""
        raise_failure(self._runner.supervisor.close())
