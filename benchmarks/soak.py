"""Collect under random faults, and compare each call with an undisturbed one. POSIX only.

python benchmarks/soak.py --seconds 600 --min-faults 200
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import functools
import gc
import logging
import os
import random
import signal
import threading
import time
from typing import Any

import numpy as np
import psutil

import vecexec

ENV = "vecexec/RandomPendulum-v0"
TASKS = [{"mass": mass} for mass in (0.6, 1.0, 1.4)]
DISTINCT_CALLS = 5
MEMORY_SLACK = 8 * 2**20  # what the allocator may keep
LIMITS = {"timeout": 0.3, "restarts": 1000, "close_timeout": 0.3}

LOSSES = ["kill", "hang"]
CLOSES = ["close from a thread", "close from a handler"]
FAULTS = [*LOSSES, *CLOSES, "Ctrl-C", "trapped signal"]
TRAPPED = [signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2]


def policy(obs: Any, ctx: vecexec.Context) -> vecexec.Act:
    state = obs[:, :1] + (0 if ctx.state is None else 0.9 * ctx.state)
    return vecexec.Act(np.tanh(state) + ctx.normal(1), {"t": ctx.t, "trial": ctx.trial}, state)


def digest(data: Any) -> bytes:
    arrays = data.observations, data.actions, data.rewards, data.next_observations
    return b"".join(array.tobytes() for array in (*arrays, data.agent_infos["t"], data.task_ids))


class Sampling:
    """`play(call)` gives bytes that follow from `call` alone, or None to be asked again."""

    def __init__(self, **settings: Any) -> None:
        self.settings = settings
        self.it = self.make()

    def make(self) -> Any:
        return vecexec.Sampler(ENV, policy, max_path_length=40, num_envs=6, seed=0, **self.settings)

    def play(self, call: int) -> bytes | None:
        self.it.calls = call
        return digest(self.it.sample(trials=8, trial_length=2, tasks=TASKS))


class Collecting(Sampling):
    """A lost env begins a new trial, so each trial is compared as far as it has run."""

    def make(self) -> Any:
        trials = {"max_path_length": 40, "trial_length": 2, "tasks": TASKS}
        collector = vecexec.Collector(ENV, policy, num_envs=6, seed=0, **trials, **self.settings)
        self.start = collector.state_dict()
        return collector

    def play(self, call: int) -> bytes | None:
        self.it.load_state_dict({**self.start, "trials": [call] * 6})
        found, expected = trials_in([self.it.collect(70) for _ in range(4)]), undisturbed_trials()
        return bytes(not expected[trial].startswith(steps) for trial, steps in found.items()).strip(
            b"\0"
        )


def trials_in(rollouts: list[vecexec.Rollout]) -> dict[tuple[int, int], bytes]:
    """The steps of each env's trials, by their numbers."""
    trials: dict[tuple[int, int], bytes] = collections.defaultdict(bytes)
    for r in rollouts:
        fields = r.rewards, r.task_ids, r.trial_starts, r.prev_rewards, r.agent_infos["t"]
        steps = np.dstack([r.observations, r.actions, r.next_observations, *fields])
        for env, numbers in enumerate(r.agent_infos["trial"].T):
            for number in np.unique(numbers).tolist():
                trials[env, number] += steps[numbers == number, env].tobytes()
    return trials


@functools.cache
def undisturbed_trials() -> dict[tuple[int, int], bytes]:
    return trials_in([Collecting().it.collect(2400)])


class Sending(Sampling):
    def make(self) -> Any:
        return vecexec.Executor(ENV, 6, 1, 40, **self.settings)

    def play(self, call: int) -> bytes | None:
        obs, _ = self.it.reset(seed=call)
        ids, traces = np.arange(6), [[] for _ in range(6)]
        while min(map(len, traces)) < 200:
            self.it.send(obs[:, :1], ids)
            obs, _, _, _, infos = self.it.recv(1)
            if "restarted" in infos:  # an executor reports lost episodes, and does not repeat them
                return None
            ids = infos["env_id"]
            for env, row in zip(ids, obs):
                traces[env].append(row)
        return np.array([trace[:200] for trace in traces]).tobytes()


def usage(subjects: list[Sampling]) -> dict[str, int]:
    for subject in subjects:  # so that all workers are up
        while subject.play(0) is None:
            pass
    gc.collect()
    me = psutil.Process()
    return {
        "memory": me.memory_info().rss,
        "descriptors": me.num_fds(),
        "processes": len(me.children()),
    }


def strike(it: Any, fault: str, rng: random.Random) -> None:
    pids = it.worker_pids
    with contextlib.suppress(ProcessLookupError):
        if fault == "Ctrl-C":
            os.kill(os.getpid(), signal.SIGINT)
        elif fault == "close from a thread":
            it.close()
        elif fault == "close from a handler":
            os.kill(os.getpid(), signal.SIGQUIT)
        elif fault == "trapped signal":
            number = rng.choice(TRAPPED)
            for pid in (os.getpid(), *pids):
                os.kill(pid, number)
        elif pids:
            os.kill(rng.choice(pids), signal.SIGKILL if fault == "kill" else signal.SIGSTOP)


def disturbed(subject: Sampling, call: int, faults: list[str], rng: random.Random) -> bytes | None:
    """One call's data, or None if it was cut short."""
    it = subject.it
    signal.signal(signal.SIGQUIT, lambda *_: it.close())
    timers = [
        threading.Timer(rng.uniform(0.002, 0.06) + 0.2 * i, strike, (it, fault, rng))
        for i, fault in enumerate(faults)
    ]
    result = None
    try:
        for timer in timers:
            timer.start()
        result = subject.play(call)
        time.sleep(10 if "Ctrl-C" in faults else 0)
    except KeyboardInterrupt:
        if "Ctrl-C" not in faults:
            raise
    except vecexec.StateError:
        if faults[-1] not in CLOSES:
            raise
    for timer in timers:
        timer.join()
    if faults[-1] in CLOSES:
        subject.it = subject.make()
    return result


def make_subjects(pool: vecexec.ProcessPool) -> list[Sampling]:
    subjects: list[Sampling] = []
    for workers in (2, pool):
        subjects.append(Sending(workers=workers, **LIMITS))
        for kind in (Sampling, Collecting):
            for place in ("caller", "workers"):
                subjects.append(kind(workers=workers, policy_in=place, **LIMITS))
    return subjects


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--min-faults", type=int, default=0)
    args = parser.parse_args()
    logging.getLogger("vecexec").setLevel(logging.ERROR)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    for number in TRAPPED:
        signal.signal(number, lambda *_: None)
    rng = random.Random(args.seed)
    expected = {
        kind: list(map(kind().play, range(DISTINCT_CALLS)))
        for kind in (Sampling, Collecting, Sending)
    }
    survived: collections.Counter[str] = collections.Counter()
    calls = differing = 0
    with vecexec.ProcessPool(2) as pool:
        subjects = make_subjects(pool)
        before = usage(subjects)
        deadline = time.monotonic() + args.seconds
        while time.monotonic() < deadline or survived.total() < args.min_faults:
            subject, call = rng.choice(subjects), rng.randrange(DISTINCT_CALLS)
            # A second fault strikes while the first is being mended.
            faults = [*rng.choices(LOSSES, k=rng.randrange(2)), rng.choice(FAULTS)]
            result = disturbed(subject, call, faults, rng)
            while result is None:
                result = subject.play(call)
            calls += 1
            differing += result != expected[type(subject)][call]
            survived.update(faults)
        growth = {name: value - before[name] for name, value in usage(subjects).items()}
        for subject in subjects:
            subject.it.close()
    left = len(psutil.Process().children())
    print(f"faults survived: {survived.total()} {dict(survived)}")
    print(f"calls whose data differ: {differing} of {calls}")
    print(
        f"growth: memory {growth['memory'] / 2**20:+.1f} MiB, "
        f"descriptors {growth['descriptors']:+}, processes {growth['processes']:+}, {left} left"
    )
    grew = growth["memory"] > MEMORY_SLACK or growth["descriptors"] > 0 or growth["processes"] > 0
    return int(bool(differing or grew or left))


if __name__ == "__main__":
    raise SystemExit(main())
