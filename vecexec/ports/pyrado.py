"""Samplers for domain randomization, with the names that they have in Pyrado.

A *domain* is one set of domain parameters, such as masses. vecexec treats it as a task.
"""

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
    """Return the initial `states` as a list, or raise if there is no `hook` to apply them."""
    if hook is None:
        raise ValueError(
            "Initial states need the init_state= argument, got None: a hook(env, state) such as "
            'vecexec.states.set_classic, or "options" if the env takes reset(options='
            '{"init_state": state}). Stock envs would ignore that option in silence.'
        )
    return checks.sequence("init_states", states, length, "rollout in a domain")


def draw_domains(randomizer: Randomizer, key: int, count: int) -> list[Any]:
    """Draw `count` domains, each with random numbers that follow from `key` and its index."""
    keys = (seeding.branch(key, seeding.DOMAINS, index) for index in range(count))
    seeded = Seeded(randomizer)
    return [seeded(each, np.random.default_rng(each)) for each in keys]


@public
class ParallelRolloutSampler(BaseSampler):
    """Runs a policy for every pair of a domain and an initial state.

    A domain is a task, such as a dict of masses. A call repeats the whole set of pairs until it has
    `min_rollouts` episodes and `min_steps` steps in total.

    Example:
        >>> with vecexec.ParallelRolloutSampler(
        ...     "Pendulum-v1",
        ...     vecexec.random_policy,
        ...     num_workers=0,
        ...     min_rollouts=4,
        ...     max_path_length=10,
        ...     set_task=vecexec.tasks.set_attributes,
        ... ) as sampler:
        ...     paths = sampler.sample(domain_params=[{"m": 1.0}, {"m": 1.3}])
        >>> paths.task_ids.tolist()
        [0, 0, 1, 1]

    Args:
        env, policy, seed: As for `Sampler`.
        num_workers: Where the envs run, as `workers` says for `Sampler`.
        min_rollouts: The least number of episodes of one call, over all domains.
        min_steps: The least number of steps of one call, over all domains. Pass this,
            `min_rollouts` or both.
        show_progress_bar: Whether each call shows a progress bar.
        bernoulli_reset: The probability that an episode is truncated after any one step.
        **settings: Further arguments of `Sampler`, except `on_error`. To start from given states,
            also pass `init_state`. That is a function `init_state(env, state)`, which runs after
            `reset` and returns the observation, or "options" if the env takes
            `reset(options={"init_state": state})`.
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
        """Replace the env, the policy or both. `calls` keeps its count.

        Args:
            env: The new env, or None to keep the old one.
            policy: The new policy, or None to keep the old one.
        """
        with self._seeds.lock:
            self._runner.supervisor.check_open()
            if policy is not None:
                checks.function("policy", policy, "policy(obs, ctx)")
            if env is not None:
                self._rebuild(env)
            self.policy = self.policy if policy is None else policy

    def _rebuild(self, env: Any) -> None:
        """Replace the envs. The old ones are closed only once the new ones have been built."""
        old = self._runner
        old.supervisor.check_open()
        new = Runner.of(
            env, self.num_envs, dataclasses.replace(old.settings, seed=self._seeds.root)
        )
        new.seeds, self._runner, self._env = self._seeds, new, env
        if old.supervisor.closed:  # The user closed the sampler while the new envs were built.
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
        """Run the policy in each domain from each initial state, and return the episodes.

        Args:
            init_states: The states to start from, which the `init_state` hook applies. With None,
                an episode starts where `reset` leaves the env.
            domain_params: The domains, which are tasks. With None, the env runs as it was built.
            eval: A flag that the policy reads as `ctx.eval`.
            params: Any object, which the policy reads as `ctx.params`.

        Returns:
            `Paths` whose `task_ids` index `domain_params`, and whose `init_state_ids` index
            `init_states`.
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
            if domain_params is None and self._runner.has_tasks:  # Only new envs are nominal.
                self._rebuild(self._env)
            paths = sample_paths(self._runner, plan, quota, table, progress=self.show_progress_bar)
            if init_states is not None:
                paths.init_state_ids = paths.episode_ids % quota.pooled
            return paths


@dataclasses.dataclass(frozen=True, eq=False)
class ParameterSample:
    """The result for one parameter vector.

    Attributes:
        params: The vector.
        rollouts: Its episodes. Their `task_ids` index `ParameterSamples.domains`.
        mean_return: The mean undiscounted return of those episodes.
    """

    params: Any
    rollouts: Paths
    mean_return: float


@dataclasses.dataclass(frozen=True, eq=False)
class ParameterSamples(Sequence[ParameterSample]):
    """A sequence with one `ParameterSample` for each parameter vector.

    Attributes:
        domains: The domains that the randomizer drew, or None if there is no randomizer.
    """

    samples: list[ParameterSample]
    domains: list[Any] | None

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: Any) -> Any:
        return self.samples[index]

    @property
    def mean_returns(self) -> Array:
        """The mean return of each vector, of shape `(vectors,)`."""
        return np.array([sample.mean_return for sample in self.samples])


@public
class ParameterExplorationSampler(BaseSampler):
    """Compares parameter vectors of a policy on the same domains, initial states and noise.

    Use it for evolution strategies and other searches in parameter space. Each call draws new
    domains and new noise, which all vectors of that call share.

    Example:
        >>> def linear(obs, ctx):
        ...     return (obs @ ctx.params > 0).astype(int)
        >>> with vecexec.ParameterExplorationSampler("CartPole-v1", linear, 4, 1, 0) as sampler:
        ...     result = sampler.sample([[0, 0, 1, 1], [0, 0, -1, -1]])
        >>> int(result.mean_returns.argmax())
        0

    Args:
        env, seed: As for `Sampler`.
        policy: A function `policy(obs, ctx)`. Each of its calls serves one vector, which it reads
            as `ctx.params`.
        num_init_states_per_domain: The number of episodes that each vector runs in each domain.
        num_domains: The number of domains in one call.
        num_workers: Where the envs run, as `workers` says for `Sampler`.
        randomizer: A function `randomizer(rng)` that returns one domain, which is a task. With
            None, the env runs as it was built.
        **settings: As for `ParallelRolloutSampler`.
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
        """The number of episodes that each vector runs in one call."""
        return self.num_init_states_per_domain * self.num_domains

    def sample(
        self, param_sets: Sequence[Any] | Array, init_states: Sequence[Any] | None = None
    ) -> ParameterSamples:
        """Run the policy with each parameter vector.

        Args:
            param_sets: The vectors, as a sequence or as an array with one row for each.
            init_states: `num_init_states_per_domain` states to start from in every domain, which
                the `init_state` hook applies. With None, an episode starts where `reset` leaves the
                env.

        Returns:
            A sequence with one entry for each vector. An entry has the vector as `params`, its
            `Paths` as `rollouts`, and their `mean_return`. The sequence itself has the array
            `mean_returns`, and the list `domains`, which the paths' `task_ids` index.
        """
        vectors = checks.sequence("param_sets", param_sets)
        quota = Quota(self.num_init_states_per_domain)
        if init_states is not None:
            states = check_states(
                init_states, self._runner.settings.init_state, self.num_init_states_per_domain
            )
            quota.options = lambda _, episode: {INIT_STATE: states[episode]}
        # Each pair of a vector and a domain runs as a task of its own.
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
