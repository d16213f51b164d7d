"""Functions that evaluate a policy across domains, with the names that they have in Pyrado.

Each one builds envs, runs them once and closes them. The policy sees `ctx.eval` as true.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from vecexec._internal import (
    INIT_STATE,
    Context,
    Plan,
    Policy,
    Quota,
    Settings,
    TaskTable,
    Workers,
    default_num_envs,
    policies,
    port_runner,
    sample_paths,
    task_maps,
)
from vecexec._util import checks, trees
from vecexec._util.pickling import public
from vecexec.paths import Paths
from vecexec.ports.pyrado import Randomizer, check_states, draw_domains
from vecexec.protocols import InitState


def _run(
    pool: Workers,
    env: Any,
    plan: Plan,
    table: TaskTable | None,
    states: list[Any] | None,
    settings: dict[str, Any],
) -> Paths:
    """Run one episode for each task, which starts from that task's entry of `states`."""
    quota = Quota()
    if states is not None:
        check_states(states, settings.get("init_state"))
        quota.options = lambda task, _: {INIT_STATE: states[task]}
    if not isinstance(env, list | tuple) and "num_envs" not in settings:
        most = default_num_envs(env, Settings(workers=pool, **settings))
        settings["num_envs"] = min(plan.num_tasks if table is None else len(table), most)
    runner = port_runner(env, workers=pool, **settings)
    with contextlib.closing(runner.supervisor):
        return sample_paths(runner, plan._replace(eval=True), quota, table)


@public
def eval_domain_params(
    pool: Workers,
    env: Any,
    policy: Policy,
    params: Sequence[Any],
    init_state: Any = None,
    *,
    init_state_hook: InitState | None = None,
    **settings: Any,
) -> Paths:
    """Run one episode in each of the given domains.

    Like the other `eval_*` functions, this one builds the envs and closes them again, and the
    policy sees `ctx.eval` as true.

    Args:
        pool: Where the envs run, as `workers` says for `Sampler`. Pass a `ProcessPool` to keep the
            workers between calls.
        env, policy: As for `Sampler`.
        params: The domains, which are tasks.
        init_state: The state from which every episode starts. With None, an episode starts where
            `reset` leaves the env.
        init_state_hook: A function `hook(env, state)` that applies `init_state` and returns the
            observation, or "options" if the env takes `reset(options={"init_state": state})`.
        **settings: Further arguments of `Sampler`, except `on_error`.

    Returns:
        `Paths` with one path for each domain, in their order.
    """
    plan, table = Plan(policies((policy, None))), TaskTable.of_list(params, "params")
    if init_state is not None and (init_state_hook is None or callable(init_state)):
        raise ValueError(
            "eval_domain_params takes the state as init_state and the hook that applies it as "
            f"init_state_hook, got {checks.shown(init_state)} and {init_state_hook!r}."
        )
    states = None if init_state is None else [init_state] * len(table)
    return _run(pool, env, plan, table, states, {**settings, "init_state": init_state_hook})


@public
def eval_nominal_domain(
    pool: Workers, env: Any, policy: Policy, init_states: Sequence[Any], **settings: Any
) -> Paths:
    """Run one episode from each initial state, in the env as it is built.

    Args:
        pool, env, policy: As for `eval_domain_params`.
        init_states: The states to start from.
        **settings: As for `ParallelRolloutSampler`. They must include the hook `init_state`.

    Returns:
        `Paths` with one path for each state, in their order.
    """
    states = checks.sequence("init_states", init_states)
    plan = Plan(policies((policy, None)), num_tasks=len(states))
    paths = _run(pool, env, plan, None, states, settings)
    paths.init_state_ids, paths.task_ids = paths.task_ids, np.zeros_like(paths.task_ids)
    return paths


@public
def eval_randomized_domain(
    pool: Workers,
    env: Any,
    randomizer: Randomizer,
    policy: Policy,
    init_states: Sequence[Any],
    **settings: Any,
) -> Paths:
    """Run one episode from each initial state, each in a newly drawn domain.

    Args:
        pool, env, policy: As for `eval_domain_params`.
        randomizer: A function `randomizer(rng)` that returns one domain, which is a task.
        init_states: The states to start from.
        **settings: As for `ParallelRolloutSampler`. They must include the hook `init_state`.

    Returns:
        `Paths` with one path for each state, in their order. Their `tasks` are the domains.
    """
    checks.function("randomizer", randomizer, "randomizer(rng)")
    states = check_states(init_states, settings.get("init_state"))
    domains = draw_domains(randomizer, Settings(seed=settings.get("seed")).root(), len(states))
    table = TaskTable(domains, "the randomizer's domains")
    paths = _run(pool, env, Plan(policies((policy, None))), table, states, settings)
    paths.init_state_ids = paths.task_ids.copy()
    return paths


def _replay(obs: Any, ctx: Context) -> Any:
    """Act as a policy that repeats the recorded actions of each row's segment."""
    actions, offsets = ctx.params
    return trees.take(actions, offsets[ctx.task] + ctx.t)


def _segment(segment: Any, name: str) -> tuple[Any, Any, int]:
    """Check a recorded segment, and return its first state, its actions and its length."""
    if isinstance(segment, Paths) and len(segment) == 1:
        segment = segment[0]
    if not isinstance(segment, Mapping) or not {"states", "actions"} <= segment.keys():
        raise ValueError(
            f"{name} must be one path with states and actions, got {checks.shown(segment)}. "
            "Record it with get_state=hook."
        )
    actions, lengths = segment["actions"], set()
    actions = np.asarray(actions) if isinstance(actions, list) else actions
    trees.apply(lambda leaf: lengths.add(len(leaf)), actions)
    if len(lengths) != 1 or 0 in lengths:
        raise ValueError(f"{name} must have at least one step, got {sorted(lengths)} actions.")
    return segment["states"][0], actions, lengths.pop()


@public
def eval_domain_params_with_segmentwise_reset(
    pool: Workers,
    env_sim: Any,
    policy: Policy | None,
    segments_real_all: Sequence[Any],
    domain_params_ml_all: Sequence[Sequence[Any]],
    stop_on_done: bool,
    use_rec: bool,
    **settings: Any,
) -> list[list[Paths]]:
    """Replay recorded segments in candidate domains, to see which domain fits the recording.

    Each segment runs from its first state for its own number of steps. All domains of a segment get
    the same noise.

    Args:
        pool: As for `eval_domain_params`.
        env_sim: The simulated env, in any form that `Sampler` takes.
        policy: A function `policy(obs, ctx)`. It may be None if `use_rec` is true.
        segments_real_all: For each recorded rollout, a sequence of its segments. A segment is one
            path with `states` and `actions`.
        domain_params_ml_all: For each recorded rollout, a sequence of its candidate domains.
        stop_on_done: Whether a replay stops when the env ends the episode. If false, it steps on.
        use_rec: Whether to take the recorded actions instead of the policy's.
        **settings: As for `ParallelRolloutSampler`. They must include the hook `init_state`.

    Returns:
        Nested lists, in which `result[rollout][segment]` is `Paths` with one path for each domain.
    """
    rollouts = checks.sequence("segments_real_all", segments_real_all)
    name = "domain_params_ml_all"
    lists = checks.sequence(name, domain_params_ml_all, len(rollouts), "rollout")
    candidates = [checks.sequence(f"{name}[{r}]", each) for r, each in enumerate(lists)]
    segments = [
        [
            _segment(segment, f"segments_real_all[{r}][{s}]")
            for s, segment in enumerate(checks.sequence(f"segments_real_all[{r}]", rollout))
        ]
        for r, rollout in enumerate(rollouts)
    ]
    firsts, actions, lengths = zip(*itertools.chain.from_iterable(segments))
    widths = [len(domains) for domains, each in zip(candidates, segments) for _ in each]
    source = np.repeat(np.arange(len(widths)), widths)  # The index of each task's segment.
    actor: tuple[Any, Any] = policy, None
    if use_rec:
        recorded = trees.concatenate(*actions)
        actor = _replay, (recorded, (np.cumsum(lengths) - lengths)[source])
    tasks = [d for domains, each in zip(candidates, segments) for d in domains * len(each)]
    plan = Plan(
        policies(actor),
        ignore_done=not stop_on_done,
        lengths=np.take(lengths, source),
        noise_ids=source.tolist(),  # Domains are compared, so they face the same noise.
    )
    paths = _run(pool, env_sim, plan, TaskTable(tasks, name), [firsts[i] for i in source], settings)
    paths.task_ids = np.concatenate([np.arange(width, dtype=np.int64) for width in widths])
    ends = itertools.pairwise([0, *itertools.accumulate(widths)])
    results = [[paths[slice(*next(ends))] for _ in each] for each in segments]
    for domains, parts in zip(candidates, results):
        for part in parts:
            part.tasks = task_maps.numbered(domains)
    return results
