"""MAML on 2-D point navigation: one gradient step adapts the policy to a goal that it cannot see.

python examples/maml_point.py [--workers auto]
"""

import argparse

import numpy as np
import torch
from matplotlib.figure import Figure

import vecexec

TASKS, EPISODES, STEPS = 20, 20, 15
INNER_RATE, STD, DISCOUNT = 0.3, 0.5, 0.95


def mean_actions(weights, obs):
    """`weights` are (tasks, ...) and `obs` is (tasks, rows, 2)."""
    w1, b1, w2, b2 = weights
    return torch.tanh(2 * obs @ w1 + b1) @ w2 + b2


def policy(obs, ctx):
    with torch.no_grad():
        weights = [each[ctx.task] for each in ctx.params]
        means = mean_actions(weights, torch.as_tensor(obs, dtype=torch.float32)[:, None])[:, 0]
    return 0.1 * (means.numpy() + STD * ctx.normal(2))


def surrogate(weights, paths):
    """Each task's policy-gradient objective. The baseline is the mean over its episodes."""
    returns = paths.returns_to_go(DISCOUNT).reshape(-1, EPISODES, STEPS)
    advantages = returns - returns.mean(1, keepdims=True)
    advantages /= advantages.std((1, 2), keepdims=True)
    obs, actions, advantages = (
        torch.as_tensor(array, dtype=torch.float32).reshape(len(returns), EPISODES * STEPS, -1)
        for array in (paths.observations, 10 * paths.actions, advantages)
    )
    log_probs = -0.5 * ((actions - mean_actions(weights, obs)) / STD).square().sum(2, keepdim=True)
    return (log_probs * advantages).mean((1, 2))


def adapt(sampler, shared, goals):
    """Sample, take one step per task, and sample again. The step stays differentiable."""

    def sample(weights):
        return sampler.sample(EPISODES, tasks=goals, params=[each.detach() for each in weights])

    weights = [each.expand(len(goals), *each.shape) for each in shared]
    before = sample(weights)
    gradients = torch.autograd.grad(surrogate(weights, before).sum(), weights, create_graph=True)
    adapted = [each + INNER_RATE * gradient for each, gradient in zip(weights, gradients)]
    return before, sample(adapted), adapted


def plot(curve, goals, before, after, file):
    figure = Figure(figsize=(11, 3.5), layout="constrained")
    left, *planes = figure.subplots(1, 3)
    left.plot(curve, label=["before adaptation", "after one gradient step"])
    left.set(xlabel="meta-iteration", ylabel="return")
    left.legend()
    for axes, paths, title in zip(planes, (before, after), ("before", "after")):
        for task, goal in enumerate(goals):
            for path in paths.by_task()[task][:8]:
                axes.plot(*path["observations"].T, color=f"C{task}", alpha=0.5, linewidth=1)
            axes.plot(*goal, "*", color=f"C{task}", markersize=16, markeredgecolor="black")
        axes.set(title=f"new goals, {title}", xlim=(-0.7, 0.7), ylim=(-0.7, 0.7), aspect="equal")
    figure.savefig(file, dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--workers", type=lambda text: text if text == "auto" else int(text), default=0
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", default="maml_point.png")
    args = parser.parse_args()
    torch.manual_seed(args.seed)
    torch.set_num_threads(1)
    rng, family = np.random.default_rng(args.seed), vecexec.envs.PointNavigation()
    shared = [torch.randn(2, 32), torch.zeros(1, 32), torch.zeros(32, 2), torch.zeros(1, 2)]
    optimizer = torch.optim.Adam([each.requires_grad_() for each in shared], 0.01)
    curve = []
    with vecexec.Sampler(
        "vecexec/PointNavigation-v0",
        policy,
        max_path_length=STEPS,
        num_envs=TASKS * EPISODES,
        workers=args.workers,
        policy_in="workers",
        seed=args.seed,
    ) as sampler:
        for iteration in range(300):
            before, after, adapted = adapt(sampler, shared, family.sample_tasks(TASKS, rng))
            optimizer.zero_grad()
            (-surrogate(adapted, after).mean()).backward()
            optimizer.step()
            curve.append([before.returns().mean(), after.returns().mean()])
            if iteration % 50 == 0:
                print(f"{iteration:3}: before {curve[-1][0]:.2f}, after {curve[-1][1]:.2f}")
        before, after, _ = adapt(sampler, shared, family.sample_tasks(200, seed=12345))
        means = before.returns().mean(), after.returns().mean()
        print("unseen goals: before {:.2f}, after {:.2f}".format(*means))
        goals = [[0.4, 0.3], [-0.3, 0.4], [-0.4, -0.3], [0.3, -0.4]]
        plot(curve, goals, *adapt(sampler, shared, goals)[:2], args.out)


if __name__ == "__main__":
    main()
