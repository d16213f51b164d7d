"""Samplers for domain randomization, named as in Pyrado. Domain parameters are tasks."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from vecexec._internal import (
    INIT_STATE,
    BaseSampler,
    Plan,
    Policy,
    Quota,
    Runner,
    Seeded,
    TaskTable,
    Workers,
    policies,
    port_runner,
    sample_paths,
    seeding,
)
from vecexec._util import checks
from vecexec._util.pickling import public
from vecexec._util.trees import Array
from vecexec.paths import Paths

Randomizer = Callable[[np.random.Generator], Any]


def check_states(states: Any, hook: Any, length: int | None = None) -> list[Any]:
    if hook is None:
        raise ValueError(
            "Initial states need the init_state= argument, got None: a hook(env, state) such as "
            'vecexec.states.set_classic, or "options" if the env takes reset(options='
            '{"init_state": state}). Stock envs would ignore that option in silence.'
        )
    return checks.sequence("init_states", states, length, "rollout in a domain")


def draw_domains(randomizer: Randomizer, key: int, count: int) -> list[Any]:
    keys = (seeding.branch(key, seeding.DOMAINS, index) for index in range(count))
    seeded = Seeded(randomizer)
    return [seeded(each, np.random.default_rng(each)) for each in keys]


@public
class ParallelRolloutSampler(BaseSampler):
    """Runs every pair of domain and initial state, repeated until both totals are reached.

    Args:
        num_workers: `Sampler`'s `workers`.
        min_rollouts, min_steps: the totals of one call. One of them may be None.
        show_progress_bar: during each call.
        bernoulli_reset: the probability that an episode is truncated after a step.
        env, policy, seed, settings: as for `Sampler`. `init_state=hook` applies initial states.
    """

    def __init__(
        self,
        env: Any,
        policy: Policy,
        num_workers: Workers,
        *,
        min_rollouts: int | None = None,
        min_steps: int | None = None,
        show_progress_bar: bool = False,
        seed: int | None = None,
        bernoulli_reset: float | None = None,
        **settings: Any,
    ) -> None:
        self.min_rollouts = checks.optional_integer("min_rollouts", min_rollouts)
        self.min_steps = checks.optional_integer("min_steps", min_steps)
        if min_rollouts is None and min_steps is None:
            raise ValueError("ParallelRolloutSampler needs min_rollouts or min_steps, got neither.")
        self._end_probability = checks.number("bernoulli_reset", bernoulli_reset or 0, 0, 1)
        checks.function("policy", policy, "policy(obs, ctx)")
        self.policy = policy
        self.show_progress_bar = show_progress_bar
        self._env = env
        super().__init__(port_runner(env, workers=num_workers, seed=seed, **settings))

    def reinit(self, env: Any = None, policy: Policy | None = None) -> None:
        """Go on with another env or policy. The count of calls goes on too."""
        with self._seeds.lock:
            self._runner.supervisor.check_open()
            if policy is not None:
                checks.function("policy", policy, "policy(obs, ctx)")
            if env is not None:
                self._rebuild(env)
            self.policy = self.policy if policy is None else policy

    def _rebuild(self, env: Any) -> None:
        """The old envs are closed only once the new ones have been made."""
        old = self._runner
        old.supervisor.check_open()
        new = Runner.of(
            env, self.num_envs, dataclasses.replace(old.settings, seed=self._seeds.root)
        )
        new.seeds, self._runner, self._env = self._seeds, new, env
        if old.supervisor.closed:  # meanwhile
            self.close()
        old.supervisor.close()

    def sample(
        self,
        init_states: Sequence[Any] | None = None,
        domain_params: Sequence[Any] | None = None,
        eval: bool = False,
        *,
        params: Any = None,
    ) -> Paths:
        """Return paths whose `init_state_ids` and `task_ids` index the two lists.

        Args:
            init_states: for the `init_state` hook. None: as `reset` leaves the env.
            domain_params: tasks. None: the env as it was built.
            eval, params: handed to the policy as `ctx.eval` and `ctx.params`.
        """
        plan = Plan(
            policies((self.policy, params)), eval=eval, end_probability=self._end_probability
        )
        table = None if domain_params is None else TaskTable.of_list(domain_params, "domain_params")
        quota = Quota(min_steps=self.min_steps or 0, pooled=1)
        if init_states is not None:
            states = check_states(init_states, self._runner.settings.init_state)
            quota.pooled = len(states)
            quota.options = lambda _, episode: {INIT_STATE: states[episode % len(states)]}
        quota.units = math.ceil((self.min_rollouts or 1) / (len(table or [None]) * quota.pooled))
        with self._seeds.attempt():
            if domain_params is None and self._runner.has_tasks:  # back to the nominal domain
                self._rebuild(self._env)
            paths = sample_paths(self._runner, plan, quota, table, progress=self.show_progress_bar)
            if init_states is not None:
                paths.init_state_ids = paths.episode_ids % quota.pooled
            return paths


@dataclasses.dataclass(frozen=True, eq=False)
class ParameterSample:
    params: Any
    rollouts: Paths  # `task_ids` index the result's `domains`
    mean_return: float


@dataclasses.dataclass(frozen=True, eq=False)
class ParameterSamples(Sequence[ParameterSample]):
    """A sequence with one `ParameterSample` per parameter vector."""

    samples: list[ParameterSample]
    domains: list[Any] | None

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: Any) -> Any:
        return self.samples[index]

    @property
    def mean_returns(self) -> Array:
        return np.array([sample.mean_return for sample in self.samples])


@public
class ParameterExplorationSampler(BaseSampler):
    """Compares parameter vectors on the same domains, initial states and noise.

    Args:
        policy: it sees one vector at a time, as `ctx.params`.
        num_init_states_per_domain, num_domains: each vector runs their product of episodes.
        num_workers: `Sampler`'s `workers`.
        randomizer: `randomizer(rng)` returns a domain, which is a task.
        env, seed, settings: as for `Sampler`. `init_state=hook` applies initial states.
    """

    def __init__(
        self,
        env: Any,
        policy: Policy,
        num_init_states_per_domain: int,
        num_domains: int,
        num_workers: Workers,
        seed: int | None = None,
        *,
        randomizer: Randomizer | None = None,
        **settings: Any,
    ) -> None:
        self.num_init_states_per_domain = checks.integer(
            "num_init_states_per_domain", num_init_states_per_domain
        )
        self.num_domains = checks.integer("num_domains", num_domains)
        checks.function("policy", policy, "policy(obs, ctx)")
        if randomizer is not None:
            checks.function("randomizer", randomizer, "randomizer(rng)")
        self.policy = policy
        self._randomizer = randomizer
        super().__init__(port_runner(env, workers=num_workers, seed=seed, **settings))

    @property
    def num_rollouts_per_param(self) -> int:
        """The episodes that each vector runs."""
        return self.num_init_states_per_domain * self.num_domains

    def sample(
        self, param_sets: Sequence[Any] | Array, init_states: Sequence[Any] | None = None
    ) -> ParameterSamples:
        """Return a sequence with each vector's `params`, `rollouts` and `mean_return`.

        Args:
            param_sets: (vectors, ...)
            init_states: `num_init_states_per_domain` of them, used in every domain.
        """
        vectors = checks.sequence("param_sets", param_sets)
        quota = Quota(self.num_init_states_per_domain)
        if init_states is not None:
            states = check_states(
                init_states, self._runner.settings.init_state, self.num_init_states_per_domain
            )
            quota.options = lambda _, episode: {INIT_STATE: states[episode]}
        # One task per pair of vector and domain.
        pairs = range(len(vectors) * self.num_domains)
        plan = Plan(
            policies(*((self.policy, vector) for vector in vectors)),
            num_tasks=len(pairs),
            policy_ids=[pair // self.num_domains for pair in pairs],
            noise_ids=[pair % self.num_domains for pair in pairs],
        )
        with self._seeds.attempt():
            domains = table = None
            if self._randomizer is not None:
                domains = draw_domains(self._randomizer, self._seeds.key(), self.num_domains)
                table = TaskTable(domains * len(vectors), "the randomizer's domains")
            paths = sample_paths(self._runner, plan, quota, table)
            paths.task_ids %= self.num_domains
            if init_states is not None:
                paths.init_state_ids = paths.episode_ids.copy()
            each = self.num_rollouts_per_param
            rollouts = [paths[start : start + each] for start in range(0, len(paths), each)]
            means = [float(some.returns().mean()) for some in rollouts]
            return ParameterSamples(list(map(ParameterSample, vectors, rollouts, means)), domains)
