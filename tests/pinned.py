"""Runs whose results were released, and so must never change.

The other tests compare layouts with each other, which a change that moves all of them alike would
pass. `data/pinned.json` has a digest of each run here, from the release that first offered it.
`python tests/pinned.py` adds those that it lacks, and changes none.

The envs only add and multiply, and round their normal numbers, so every processor agrees.
"""

import dataclasses
import functools
import hashlib
import json
import random
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces

import vecexec

FILE = Path(__file__).parent / "data" / "pinned.json"
MODES = ["SameStep", "NextStep", "Disabled"]
TASKS = [0.5, {"goal": (1, 2), "name": "far"}, "near", 7]
RUNS = {}


def coarse(x):
    return np.floor(x * 64) / 64


class Dice(gym.Env):
    """Draws from its own generator. Its infos have every regular kind of value, and rare keys."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float64)
    action_space = spaces.Box(-1, 1, (2,), np.float32)

    def __init__(self):
        self.bias = 0.0

    def set_task(self, task):
        self.bias = len(repr(task)) / 8

    def draw(self):
        return self.np_random.random()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x = np.array([0, self.bias]) + (options or {}).get("shift", 0)
        self.x[0] += self.draw()
        return self.x.copy(), {"start": self.x[0]}

    def step(self, action):
        self.x = self.x / 2 + action + self.draw()
        info = {
            "x": self.x[0],
            "width": action.dtype.itemsize,
            "side": "left" if self.x[0] < 1 else "right",
            "deep": {"at": self.x.astype(np.float32), "up": bool(self.x[1] > 1)},
        }
        if self.x[1] > 2:
            info["rare"] = 1
        return self.x.copy(), self.x[0] + self.bias, self.draw() < 0.2, False, info


class GlobalDice(Dice):
    """Draws from `np.random`, also in `set_task`."""

    def set_task(self, task):
        self.bias = np.random.random()

    def draw(self):
        return np.random.random() + coarse(np.random.normal()) / 16


class LateDice(Dice):
    """Leaves `np.random` alone until it is far out, so only some envs and steps use it."""

    def draw(self):
        return np.random.random() if self.x[0] > 1.5 else self.np_random.random()


class StandardDice(Dice):
    """Draws from `random`, also in `set_task`."""

    def set_task(self, task):
        self.bias = random.random()

    def draw(self):
        return random.random()


class BuiltDice(Dice):
    """Draws in its constructor."""

    def __init__(self):
        self.bias = np.random.random()


class OldDice:
    """As ProMP's envs are: the old API, no spaces, and `np.random`."""

    goal = 0.0

    def sample_tasks(self, n):
        return np.random.random(n).tolist()

    def set_task(self, task):
        self.goal = task + np.random.random()

    def reset(self):
        self.x = np.random.random(2)
        return self.x

    def step(self, action):
        self.x += action
        return self.x, self.x[0] - self.goal, np.random.random() < 0.2, {"x": float(self.x[0])}


class BatchedDice:
    """One `np.random` stream for all rows, so it shows how calls are cut."""

    single_observation_space = Dice.observation_space
    single_action_space = Dice.action_space

    def __init__(self, n):
        self.x, self.bias = np.zeros((n, 2)), np.zeros(n)

    def set_tasks(self, rows, tasks):
        self.bias[rows] = [len(repr(task)) for task in tasks]

    def reset(self, rows, seeds, options):
        self.x[rows] = np.random.random((len(rows), 2))
        return self.x[rows], {"seed": np.array([-1 if s is None else s for s in seeds], np.int64)}

    def step(self, rows, actions):
        self.x[rows] += actions
        ends = np.random.random(len(rows)) < 0.2
        return self.x[rows], self.bias[rows], ends, ends & False, {"x": self.x[rows, 0]}


def policy(obs, ctx):
    state = obs[:, 0] + (0 if ctx.state is None else ctx.state / 2)
    actions = ctx.uniform(2) - coarse(ctx.normal(2)) / 4 + ctx.prev_action / 4
    extras = {
        "t": ctx.t,
        "reward": ctx.prev_reward,
        "done": ctx.prev_done,
        "final": ctx.final_observation,
        "state": state,
    }
    return vecexec.Act(actions, extras, state)


def batch_policy(obs, ctx):
    """Depends on which episodes share a call, and on the caller's own generator."""
    rows = np.full(len(obs), len(obs), np.int64)
    extras = {"rows": rows, "x": ctx.info.get("x", np.zeros(len(obs)))}
    return vecexec.Act(coarse(np.random.normal(size=(len(obs), 3)))[:, :2], extras)


def pin(*cases, anywhere=True):
    """Register `run(workers, *case)`. `anywhere`: its result is the same for any `workers`."""

    def register(run):
        for case in cases or [()]:
            words = [getattr(word, "__name__", str(word)) for word in case]
            RUNS[" ".join([run.__name__, *words])] = run, case, anywhere

    return register


class Seven:
    """To the envs it is the task 7, which is refused beside constructors that draw."""

    def __repr__(self):
        return "7"


NO_INTEGERS = [*TASKS[:3], Seven()]


def _step_through(env, mode, workers):
    rng = np.random.RandomState(0)
    with vecexec.Executor(env, 4, 2, 5, workers=workers, seed=3, autoreset_mode=mode) as ex:
        yield ex.reset()
        for i in range(24):
            if i == 4:
                ex.set_tasks(NO_INTEGERS if env is BuiltDice else TASKS)
            if i == 10:
                yield ex.reset(seed=5, options={"reset_mask": np.arange(8) % 3 == 0, "shift": 1})
            if i == 17:
                yield ex.reset(seed=9)
            result = ex.step(rng.random_sample((8, 2)).astype([np.float32, np.float64][i % 2]))
            yield result, ex.timesteps
            if mode == "Disabled":
                yield ex.reset(options={"reset_mask": result[2] | result[3]})


@pin(*((env, mode) for env in (Dice, GlobalDice, LateDice, BuiltDice) for mode in MODES))
def executor(workers, env, mode):
    return list(_step_through(env, mode, workers))


@pin(*((mode,) for mode in MODES), anywhere=False)
def batched_executor(workers, mode):
    return list(_step_through(vecexec.Batched(BatchedDice), mode, workers))


@pin()
def clones(workers):
    env = Dice()
    env.reset(seed=0)
    env.own = np.random.RandomState(0)
    with vecexec.Executor(env, 3, workers=workers, seed=1) as ex:
        return ex.reset(), [own.random_sample() for own in ex.get_attr("own")]


REQUESTS = [
    {"episodes": 5},
    {"min_steps": 40},
    {"episodes": 3, "min_steps": 9, "reset_options": lambda k, j: {"shift": k + j}},
    {"trials": 3, "trial_length": 3, "reset_options": {"shift": 2}},
    {"min_steps": 30, "trial_length": 2, "common_noise": True},
    {"episodes": 2, "seed": 11},
]


@pin(
    *(
        (env, place)
        for env in (Dice, GlobalDice, LateDice, StandardDice)
        for place in ("caller", "workers")
    )
)
def sampler(workers, env, policy_in):
    settings = {"max_path_length": 6, "num_envs": 6, "seed": 1, "policy_in": policy_in}
    with vecexec.Sampler(env, policy, workers=workers, **settings) as it:
        return [it.sample(tasks=TASKS, **request) for request in REQUESTS], it.state_dict()


@pin((3,), (4,), (9,), anywhere=False)
def batches(workers, num_envs):
    """What a policy that mixes rows sees, and an env that does."""
    np.random.seed(0)
    results = []
    for env in (BuiltDice, vecexec.Batched(BatchedDice)):
        settings = {"max_path_length": 6, "num_envs": num_envs, "seed": 1}
        with vecexec.Sampler(env, batch_policy, workers=workers, **settings) as it:
            results.append(it.sample(7))
            results += [it.sample(tasks=NO_INTEGERS, **request) for request in REQUESTS]
    return results


def _rollout_fields(rollout):
    names = [name for name in vars(rollout) if not name.startswith(("_", "prev_dones"))]
    return {name: getattr(rollout, name) for name in names}, rollout.next_observations


@pin(("caller",), ("workers",))
def collector(workers, policy_in):
    settings = {"num_envs": 4, "max_path_length": 4, "trial_length": 2, "policy_in": policy_in}
    each_env = vecexec.tasks.per_env([TASKS[:2], lambda rng: int(rng.integers(1000))])
    with vecexec.Collector(Dice, policy, tasks=TASKS, workers=workers, seed=5, **settings) as it:
        rollouts = [it.collect(9)]
        it.task_weights = [0, 1, 2, 3]
        rollouts.append(it.collect(20))
        it.task_weights, it.tasks = None, each_env
        rollouts.append(it.collect(20))
    return list(map(_rollout_fields, rollouts))


@pin()
def executor_with_trials(workers):
    with vecexec.Executor(GlobalDice, 3, 1, 4, tasks=TASKS, trial_length=2, workers=workers) as ex:
        return ex.reset(seed=1), [ex.step(np.zeros((3, 2))) for _ in range(20)]


def _put(env, state):
    env.x = np.array(state, float)
    return env.x.copy()


def _get(env):
    return env.x


@pin()
def pyrado(workers):
    settings = {"max_path_length": 6, "seed": 2, "init_state": _put}
    states = [[0, 1], [2, 0], [1, 1]]
    with vecexec.ParallelRolloutSampler(
        GlobalDice, policy, workers, min_steps=60, bernoulli_reset=0.2, get_state=_get, **settings
    ) as it:
        rollouts = [it.sample(), it.sample(states, TASKS), it.sample()]
    with vecexec.ParameterExplorationSampler(
        Dice, policy, 3, 2, workers, randomizer=lambda rng: rng.random(), **settings
    ) as it:
        explored = it.sample([1, 2], states)
    segments = [[rollouts[1][0], rollouts[1][1]]]
    replay = vecexec.eval_domain_params_with_segmentwise_reset
    return (
        rollouts,
        explored,
        vecexec.eval_nominal_domain(workers, Dice, policy, states, **settings),
        vecexec.eval_randomized_domain(
            workers, Dice, lambda rng: rng.random(), policy, states, **settings
        ),
        [replay(workers, Dice, None, segments, [TASKS], stop, True, **settings) for stop in (0, 1)],
    )


class Algorithm:
    def get_exploration_policy(self):
        return policy

    def adapt_policy(self, explorer, paths):
        return functools.partial(_shifted, paths.rewards[0])


def _shifted(shift, obs, ctx):
    return ctx.uniform(2) * shift


@pin()
def meta_evaluator(workers):
    with vecexec.MetaEvaluator(
        Dice,
        sample_tasks=lambda n: TASKS,
        n_test_tasks=4,
        n_exploration_eps=2,
        n_test_episodes=3,
        max_path_length=5,
        workers=workers,
        seed=0,
    ) as it:
        return {name: round(value, 6) for name, value in it.evaluate(Algorithm()).items()}


@pin((False,), (True,))
def batcher(workers, autoreset):
    settings = {"num_envs": 4, "max_path_length": 7, "seed": 4, "autoreset": autoreset}
    slices = []
    with vecexec.Batcher(GlobalDice, policy, 3, workers=workers or 1, **settings) as it:
        for _ in range(2):
            it.reset(env_info={"shift": [0, 1, 2, 3]}, tasks=TASKS)
            for _ in range(6):
                it.execute()
                slices.append(it.get())
                if not slices[-1][1]:
                    break
    return slices


class ProMPPolicy:
    def get_actions(self, obs):
        infos = [[{"first": row[0]} for row in each] for each in obs]
        return [coarse(np.random.normal(size=each.shape)) for each in obs], infos


@pin()
def promp_executors(workers):
    np.random.seed(0)
    results = []
    for make in (
        vecexec.MetaIterativeEnvExecutor,
        functools.partial(vecexec.MetaParallelEnvExecutor, workers=workers),
    ):
        with make(OldDice(), 2, 3, 4) as ex:
            ex.set_tasks([0.25, 0.5])
            results.append(ex.reset())
            for _ in range(9):
                step = ex.step(list(coarse(np.random.normal(size=(6, 3)))[:, :2]))
                results.append((step, ex.final_observations, ex.truncated))
    return results


@pin()
def promp_sampler(workers):
    np.random.seed(0)
    settings = {"envs_per_task": 2, "parallel": True, "workers": workers}
    results = []
    with vecexec.MetaSampler(OldDice(), ProMPPolicy(), 5, 3, 6, **settings) as it:
        for _ in range(2):
            it.update_tasks()
            results += [it.obtain_samples(), it.vec_env.reset()]
    return results


def _canonical(value):
    """Nested lists of text that tell apart whatever differs in type, dtype, shape or one bit."""
    if dataclasses.is_dataclass(value):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return _canonical({name: field for name, field in fields.items() if field is not None})
    if isinstance(value, dict):
        return sorted([str(key), _canonical(item)] for key, item in value.items())
    if isinstance(value, np.ndarray | np.generic):
        return [value.dtype.name, str(value.shape), _canonical(value.tolist())]
    if isinstance(value, list | tuple):
        return [type(value).__name__, *map(_canonical, value)]
    return repr(value)


def digest(name, workers=0):
    run, case, _ = RUNS[name]
    return hashlib.sha256(json.dumps(_canonical(run(workers, *case))).encode()).hexdigest()[:24]


if __name__ == "__main__":
    pins = json.loads(FILE.read_text()) if FILE.exists() else {}
    pins |= {name: digest(name) for name in RUNS if name not in pins}
    FILE.write_text(json.dumps(pins, indent=2) + "\n")
