"""Calling the user's policies for a loop, and checking what they return."""

from __future__ import annotations

import functools
import inspect
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from vecexec._code.walk import Walk
from vecexec._data import infos
from vecexec._data.flat_space import Unusable, first_nan
from vecexec._data.infos import Infos
from vecexec._data.records import BatchPacker
from vecexec._engine.engine import Engine
from vecexec._engine.spaces import outline
from vecexec._random import seeding
from vecexec._random.sources import distinct, sources_of, space_generators
from vecexec._random.streams import Source, Streams, turn
from vecexec._sampling.context import Act, Batch, Context
from vecexec._sampling.episodes import Episodes
from vecexec._sampling.plan import Plan
from vecexec._sampling.policy_state import Regrouping, State, checked_initial
from vecexec._sampling.rewinding import Rewinder
from vecexec._util import checks, generators, trees
from vecexec._util.digest import Scan
from vecexec._util.heartbeat import HEARTBEAT
from vecexec._util.trees import Array
from vecexec.errors import USER_ERRORS, PolicyError

_IN_TURN = (
    "The policy and the envs both use np.random, random or torch, so on a ThreadPool only one of "
    "their calls runs at a time. Give the policy a generator of its own, or use ctx.uniform."
)


def blame(doing: str, error: BaseException) -> PolicyError:
    if isinstance(error, Unusable):
        return PolicyError(f"The policy returned something unusable: {error}.")
    return PolicyError(f"The policy failed in {doing}").caused_by(error)


def initial_state(policy: Any, rows: int) -> Any:
    """Return the result of the policy's `initial_state`, or None if it has no such method."""
    try:
        make = getattr(policy, "initial_state", None)
        state = checked_initial(make, rows) if make else None
    except USER_ERRORS as error:
        raise blame("initial_state", error) from error
    return state


class _InTurn:
    """Wraps a policy so that it runs only while no env's thread holds the global generators."""

    def __init__(self, policy: Any) -> None:
        self._policy = policy
        if getattr(policy, "initial_state", None):
            self.initial_state = functools.partial(self._call, policy.initial_state)

    def __call__(self, obs: Any, ctx: Context) -> Any:
        return self._call(self._policy, obs, ctx)

    @staticmethod
    def _call(function: Any, *args: Any) -> Any:
        with turn():
            return function(*args)


class PolicyCaller:
    """Splits the acting envs into one `Batch` per call of a policy, and keeps their states.

    With `fixed_size`, each call is padded to that many rows.
    """

    def __init__(self, engine: Engine, episodes: Episodes, fixed_size: int | None) -> None:
        self._engine = engine
        self._episodes = episodes
        self._fixed_size = fixed_size
        self._packer = BatchPacker(by_row=True)  # for extras
        self._acting: Array | None = None  # the envs for which `_batches` were made
        self._batches: list[Batch] = []
        self._waiting: list[State] = []  # the states of the other envs
        self._to_env_order: Array | None = None  # sorts the batches' rows by env, if they need it
        self._last: State | None = None  # the state of the last call

    def take(self, plan: Plan, has_threads: bool) -> None:
        """Call the policies of this plan from now on.

        With `has_threads`, an env's streams may stand in for the global generators just when a
        policy draws. So a policy that uses the same generators must wait for its turn.
        """
        try:
            self._policies = plan.policies.open()
        except USER_ERRORS as error:
            raise blame("being unpickled", error) from error
        self._plan = plan
        self._rewinder = Rewinder(self._episodes, plan.first_test) if plan.first_test else None
        of_envs = self._engine.description.sources & ~Source.SPACES
        if (
            has_threads
            and of_envs
            and of_envs & sources_of(Walk(*itertools.chain(*self._policies)))
        ):
            checks.warn(_IN_TURN)
            self._policies = [(_InTurn(policy), params) for policy, params in self._policies]
        for batch in self._batches:
            batch.follow(plan)

    def outdate(self) -> None:
        """Make the next `act` regroup the envs. Call this when trials have started."""
        self._acting = None

    def states(self) -> list[State]:
        """Return the states of all envs that have one, without copying them."""
        states = [*(batch.state for batch in self._batches), *self._waiting]
        return [state for state in states if state.tree is not None]

    def act(self, envs: Array, observations: list[Array]) -> tuple[list[Array], Infos | None]:
        """Return actions and extras for the ascending `envs`. A policy may edit `observations`."""
        if envs is not self._acting:
            self._regroup(envs)
        if len(self._batches) == 1:
            actions, extras = self._call(self._batches[0], observations)
        else:
            actions, extras = self._call_each(observations)
        order = self._to_env_order
        if order is None:
            return actions, extras
        return [a.take(order, 0) for a in actions], extras and extras.table().take(order)

    def _call_each(self, observations: list[Array]) -> tuple[list[Array], Infos | None]:
        each_actions, each_extras = [], []
        for batch in self._batches:
            actions, extras = self._call(batch, observations)
            # Copy the actions, since the policy's next call may overwrite its arrays.
            each_actions.append([array.copy() for array in actions])
            each_extras.append(extras or infos.as_table(None, batch.count))
        return list(map(np.concatenate, zip(*each_actions))), infos.concatenate(each_extras)

    def _call(self, batch: Batch, observations: list[Array]) -> tuple[list[Array], Infos | None]:
        engine, size, count = self._engine, len(batch.envs), batch.count
        if batch.state is not self._last:
            if self._last is not None:
                self._last.make_ours()  # the policy may overwrite those arrays in this call
            self._last = batch.state
        if batch.positions is not None:
            observations = [array.take(batch.positions, 0) for array in observations]
        if not engine.observations.numeric:
            observations = trees.unshared(observations)
        policy, params = self._policies[batch.policy]
        extras = None
        try:
            result = policy(
                engine.observations.batch(observations), Context(batch, observations, params)
            )
            if isinstance(result, Act):
                if result.state is not None:
                    batch.state.replace(result.state, size)
                if result.extras is not None:
                    extras = _tabulate(self._packer, result.extras, size)
                result = result.actions
            if type(result) is not np.ndarray and inspect.iscoroutine(result):
                result.close()
                raise Unusable(f"expected actions, got a coroutine. {checks.FROM_A_THREAD}")
            actions = engine.actions.split_actions(result, size)
            if size > count:
                actions = [array[:count] for array in actions]
            if (row := first_nan(actions)) is not None:
                raise Unusable(f"actions must be numbers, got NaN in row {row}")
        except USER_ERRORS as error:
            raise blame("its call", error) from error
        HEARTBEAT.beat()
        if size == count:
            return actions, extras
        return actions, extras and extras.table().take(np.arange(count))

    def _regroup(self, acting: Array) -> None:
        groups, old = self._groups(acting), self.states()
        if self._rewinder is not None:
            old = self._rewinder.rewind(acting, old)
        states = [(policy, State(envs, None)) for policy, envs in groups]
        if old or any(hasattr(self._policies[policy][0], "initial_state") for policy, _ in groups):
            states = self._carry_states(old, acting, groups)
        self._batches = [
            Batch(self._engine, self._episodes, self._plan, acting, each, policy, self._fixed_size)
            for policy, each in states
        ]
        # If states of different forms have split a group, regroup again at the next step.
        self._acting = acting if len(states) == len(groups) else None
        self._last = self._last if self._last in self.states() else None
        order = np.concatenate([state.envs for _, state in states])
        self._to_env_order = None if order.tobytes() == acting.tobytes() else order.argsort()

    def _groups(self, acting: Array) -> list[tuple[int, Array]]:
        """Return a (policy number, envs) pair for each call, with the envs in row order."""
        plan, envs = self._plan, acting
        if not plan.is_rollout:
            envs = acting[self._episodes.rank[acting].argsort(kind="stable")]
        if plan.policy_ids is None and not self._engine.spaces:
            return [(0, envs)]
        groups: dict[tuple[int, Any], list[int]] = {}
        for env, task in zip(envs.tolist(), self._episodes.task[envs].tolist()):
            space = outline(self._engine.spaces_of(env).action) if self._engine.spaces else None
            groups.setdefault((plan.policy_ids[task] if plan.policy_ids else 0, space), []).append(
                env
            )
        return [(policy, np.array(some, np.intp)) for (policy, _), some in groups.items()]

    def _carry_states(
        self, old: list[State], acting: Array, groups: list[tuple[int, Array]]
    ) -> list[tuple[int, State]]:
        is_in_trial = self._episodes.trial_steps() > 0
        is_in_trial[self._engine.status.stepping()] = True
        is_acting = np.zeros(len(is_in_trial), bool)
        is_acting[acting] = True
        regrouping = Regrouping(old, ~is_in_trial)
        self._waiting = list(regrouping.waiting(is_acting, is_in_trial))
        states: list[tuple[int, State]] = []
        for policy, envs in groups:
            initial = functools.partial(initial_state, self._policies[policy][0])
            states += zip(
                itertools.repeat(policy), regrouping.for_call(envs, initial, self._fixed_size)
            )
        return states


def _tabulate(packer: BatchPacker, extras: Any, size: int) -> Infos | None:
    if not isinstance(extras, Mapping):
        raise Unusable(f"extras must be a dict of arrays, got {checks.shown(extras)}")
    try:
        return packer.pack(extras, size) if extras else None
    except ValueError as error:
        raise Unusable(f"in extras, {error}") from error


class CopysGenerators:
    """Seeds the random generators that a worker's copy of the policy uses besides its `ctx`.

    Every copy starts in the same state, and would give the same noise in each worker and call. So
    each run gets streams of its own, and reseeds the generators that the policy holds.
    """

    def __init__(self) -> None:
        self._streams = Streams(Source.NOTHING)
        self._is_checked = False

    def follow(self, plan: Plan, action_space: Any) -> None:
        self._roots = plan.policies.open(), action_space
        sources, self._own = self._look()
        self._streams.use(sources)

    def _look(self) -> tuple[Source, list[Any]]:
        policies, action_space = self._roots
        scan = Scan(policies, contents=False)  # this costs less than the unpickling before it
        walk = Walk(*(policy for policy, _ in policies), *scan.code, policies, action_space)
        sources = sources_of(walk)
        own = [*scan.generators, *filter(generators.is_private, walk.values())]
        own += space_generators(walk.values() if Source.SPACES in sources else ())
        return sources, distinct(own)

    def run(self, plan: Plan, stream: tuple[int, ...], function: Callable[[], None]) -> None:
        key = functools.reduce(seeding.child, (seeding.POLICIES, *stream), plan.key)
        self._streams.call_seeded(key, self._own, function)
        if not self._is_checked and len(self._look()[1]) > len(self._own):
            raise PolicyError(
                "The policy has made a random generator while it ran, so each copy of it may give "
                "the same noise. Make the generator beforehand, or use ctx.normal."
            )
        self._is_checked = True
