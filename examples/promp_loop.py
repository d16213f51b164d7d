"""A training loop written for ProMP's sampler, with an old-gym env. Only the import has changed.

The learner is first-order MAML, in NumPy, with a linear Gaussian policy.

python examples/promp_loop.py
"""

import argparse

import numpy as np
from matplotlib.figure import Figure

# Was: from meta_policy_search.samplers.meta_sampler import MetaSampler
from vecexec import MetaSampler

TASKS, ROLLOUTS, STEPS, STD = 20, 20, 15, 0.5


class PointEnv:
    goal = np.zeros(2)

    def sample_tasks(self, n):
        return list(np.random.uniform(-0.5, 0.5, (n, 2)))

    def set_task(self, task):
        self.goal = task

    def reset(self):
        self.state = np.random.uniform(-0.05, 0.05, 2)
        return self.state

    def step(self, action):
        self.state += 0.1 * np.clip(action, -1, 1)
        return self.state, -np.linalg.norm(self.state - self.goal), 0, {}


def features(obs):
    return np.column_stack([obs, np.ones(len(obs))])


class Policy:
    def __init__(self):
        self.weights = np.zeros((TASKS, 3, 2))

    def reset(self, dones=None):
        pass

    def get_actions(self, observations):
        means = [features(obs) @ weights for obs, weights in zip(observations, self.weights)]
        actions = [mean + STD * np.random.normal(size=mean.shape) for mean in means]
        return actions, [[{"mean": row} for row in mean] for mean in means]


def gradient(paths):
    returns = np.array([np.cumsum(path["rewards"][::-1])[::-1] for path in paths])
    advantages = returns - returns.mean(0)
    terms = [
        features(path["observations"]).T
        @ ((path["actions"] - path["agent_infos"]["mean"]) * weight[:, None])
        for path, weight in zip(paths, advantages / advantages.std())
    ]
    return np.mean(terms, 0) / (STEPS * STD**2)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", default="promp_loop.png")
    args = parser.parse_args()
    np.random.seed(args.seed)
    policy, shared, curve = Policy(), np.zeros((3, 2)), []
    sampler = MetaSampler(PointEnv(), policy, ROLLOUTS, TASKS, STEPS, parallel=True)
    for _ in range(100):
        sampler.update_tasks()
        policy.weights[:] = shared
        curve.append([])
        for _ in range(2):  # before and after adaptation
            paths = sampler.obtain_samples()
            gradients = np.array([gradient(some) for some in paths.values()])
            policy.weights += 2.0 * gradients
            curve[-1].append(np.mean([p["rewards"].sum() for some in paths.values() for p in some]))
        shared += 1.0 * gradients.mean(0)
    (_, first), (before, after) = np.mean(curve[:3], 0), np.mean(curve[-10:], 0)
    print(f"adapted at first {first:.2f}; in the end: before {before:.2f}, after {after:.2f}")
    figure = Figure(figsize=(5, 3.5), layout="constrained")
    axes = figure.subplots()
    axes.plot(curve, label=["before adaptation", "after"])
    axes.set(xlabel="meta-iteration", ylabel="return")
    axes.legend()
    figure.savefig(args.out)


if __name__ == "__main__":
    main()
