"""What samplers and collectors share, which is the count of calls, checkpoints and closing."""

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
    """Build a sampler's runner, with the default number of envs if `num_envs` is None."""
    size = default_num_envs(env, settings) if num_envs is None else num_envs
    return Runner.of(env, size, settings)


def port_runner(env: Any, *, num_envs: int | None = None, **keywords: Any) -> Runner:
    """Build the runner of a class in `ports/` from keyword arguments like those of `Sampler`."""
    for name in keywords.keys() & {"on_error", "shares_policy"}:
        raise TypeError(f"This class takes no {name}. Use vecexec.Sampler or vecexec.Collector.")
    return sampler_runner(env, Settings(**keywords), num_envs)


class BaseSampler(FixedSettings, Closeable):
    """The base class of samplers and collectors, which owns a `Runner` and its seeds."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._seeds = runner.seeds
        self._fix_settings()

    @property
    def num_envs(self) -> int:
        """The number of envs, which is how many episodes can run at once."""
        return self._runner.factory.size

    @property
    def max_path_length(self) -> int | None:
        """The number of steps after which an episode is truncated, or None."""
        return self._runner.factory.limit

    @property
    def calls(self) -> int:
        """The number of calls that have collected data, without those that brought a `seed`.

        A sampler derives the seeds of its next call from this number, so you can assign an earlier
        one to repeat a call. A `Collector` seeds its trials by their own numbers instead.
        """
        return self._seeds.calls

    @calls.setter
    def calls(self, value: int) -> None:
        self._seeds.calls, self._seeds.task_draws = checks.integer("calls", value, 0), 0

    def state_dict(self) -> dict[str, Any]:
        """Return a checkpoint, which holds the seed and the count of calls as plain JSON data.

        A sampler that loads it goes on with the seeds that this one would use, on any workers. The
        policy and its weights are not part of it.
        """
        header = {"format": STATE_FORMAT, "version": STATE_VERSION}
        seed = str(self._seeds.root)  # Many JSON readers would round a number of 128 bits.
        draws = {"task_draws": self._seeds.task_draws} if self._seeds.task_draws else {}
        return {**header, "seed": seed, "calls": self._seeds.calls, **draws}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resume from a checkpoint.

        Args:
            state: The result of `state_dict`, from this release or an earlier one.
        """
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
        """The observation space of a single env, before any task has changed it."""
        return self._runner.description.spaces.observation

    @property
    def action_space(self) -> Any:
        """The action space of a single env, before any task has changed it."""
        return self._runner.description.spaces.action

    def sample_tasks(self, n: int, seed: int | None = None) -> Any:
        """Return tasks from the first env's `sample_tasks` method.

        Args:
            n: The number of tasks.
            seed: A seed to pass on to that method, which must then accept one.
        """
        given = () if seed is None else (seed,)
        with self._seeds.lock:
            return self._runner.sample_tasks(checks.integer("n", n), *given)

    @property
    def worker_pids(self) -> list[int]:
        """The process ids of the workers that are running."""
        return self._runner.supervisor.worker_pids

    def close(self) -> None:
        """Close the envs, and end the workers unless they belong to a pool that you passed in."""
        raise_failure(self._runner.supervisor.close())
