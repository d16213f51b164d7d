"""PEARL on SparsePoint: guess the goal, walk there, and keep the guess once it has paid.

python examples/pearl_point.py [--seed 0] [--iterations 90]

As in the paper, the critics learn from the dense reward, and the encoder sees the sparse one.
"""

import argparse
import copy
import time

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import nn

import vecexec

ENV_ID = "vecexec/SparsePoint-v0"
TRAIN_TASKS, TEST_TASKS = vecexec.envs.split(ENV_ID)
STEPS, REACH = 20, 0.1  # of an episode, and of an action
LATENT, WIDTH = 2, 64
PRIOR_EPISODES, POSTERIOR_EPISODES, EXPLORATIONS = 6, 2, 10
UPDATES, TASKS_PER_UPDATE, ROWS, CONTEXT = 200, 24, 24, 64
RATE, DISCOUNT, TEMPERATURE, KL_WEIGHT = 2e-3, 0.9, 0.02, 2e-3


def mlp(inputs, outputs):
    layers = [nn.Linear(inputs, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(WIDTH, outputs))


def transitions(paths, tasks):
    """(tasks, steps, 8): observation, action, next observation, sparse and dense reward."""
    rewards = paths.rewards, paths.env_infos["dense_reward"]
    columns = paths.observations, paths.actions / REACH, paths.next_observations, *rewards
    return torch.as_tensor(np.column_stack(columns), dtype=torch.float32).reshape(tasks, -1, 8)


def some(data, tasks, rows):
    return data[tasks[:, None], torch.randint(data.shape[1], (len(tasks), rows))]


class Policy:
    """Draws a latent from its task's belief at the start of each episode, and acts on it."""

    def __init__(self, actor, means, deviations):
        self.actor, self.means, self.deviations = actor, means.numpy(), deviations.numpy()

    def initial_state(self, n):
        return np.zeros((n, LATENT))

    @torch.no_grad()
    def __call__(self, obs, ctx):
        task = ctx.task % len(self.means)  # one belief may serve all tasks
        drawn = self.means[task] + self.deviations[task] * ctx.normal(LATENT)
        latents = np.where(ctx.t[:, None] == 0, drawn, ctx.state)
        inputs = torch.as_tensor(np.column_stack([obs, latents]), dtype=torch.float32)
        means, log_stds = np.split(self.actor(inputs).numpy(), 2, 1)
        noise = 0 if ctx.eval else np.exp(log_stds.clip(-5, 1)) * ctx.normal(2)
        return vecexec.Act(REACH * np.tanh(means + noise), state=latents)


class Pearl:
    def __init__(self):
        self.encoder = mlp(3, 2 * LATENT)
        self.actor = mlp(2 + LATENT, 4)
        self.critics = nn.ModuleList(mlp(4 + LATENT, 1) for _ in range(2))
        self.targets = copy.deepcopy(self.critics)
        learners = nn.ModuleList([self.encoder, self.actor, self.critics])
        self.optimizer = torch.optim.Adam(learners.parameters(), RATE, fused=True)

    def belief(self, context):
        """The product of the prior and a Gaussian for each transition."""
        means, raw = self.encoder(context[..., 4:7]).chunk(2, -1)
        precisions = nn.functional.softplus(raw - 3)
        total = 1 + precisions.sum(1)
        return (precisions * means).sum(1) / total, total.rsqrt()

    def get_exploration_policy(self):
        return Policy(self.actor, torch.zeros(1, LATENT), torch.ones(1, LATENT))

    @torch.no_grad()
    def adapt_policy(self, policy, paths):
        context = transitions(paths, len(set(paths.task_ids)))
        return Policy(policy.actor, *self.belief(context))

    def act(self, obs, latents):
        means, log_stds = self.actor(torch.cat([obs, latents], -1)).chunk(2, -1)
        log_stds, noise = log_stds.clamp(-5, 1), torch.randn_like(means)
        actions = torch.tanh(means + log_stds.exp() * noise)
        log_probs = -0.5 * noise.square() - log_stds - torch.log(1 + 1e-6 - actions.square())
        return actions, log_probs.sum(-1, keepdim=True)

    def soft_value(self, critics, obs, latents):
        actions, log_probs = self.act(obs, latents)
        inputs = torch.cat([obs, actions, latents], -1)
        return torch.minimum(*(critic(inputs) for critic in critics)) - TEMPERATURE * log_probs

    def update(self, batch, context):
        """One step of SAC, whose critics also train the encoder."""
        obs, actions, next_obs, _, dense = batch.split([2, 2, 2, 1, 1], -1)
        means, deviations = (each[:, None] for each in self.belief(context))
        latents = means + deviations * torch.randn(*obs.shape[:2], LATENT)
        with torch.no_grad():
            wanted = dense + DISCOUNT * self.soft_value(self.targets, next_obs, latents)
        inputs = torch.cat([obs, actions, latents], -1)
        errors = sum((critic(inputs) - wanted).square().mean() for critic in self.critics)
        divergence = (
            (0.5 * (means.square() + deviations.square()) - deviations.log()).sum(-1).mean()
        )
        self.optimizer.zero_grad()
        (errors + KL_WEIGHT * divergence).backward()
        value = self.soft_value(self.critics, obs, latents.detach()).mean()
        (-value).backward(inputs=list(self.actor.parameters()))
        self.optimizer.step()
        with torch.no_grad():
            for target, weights in zip(self.targets.parameters(), self.critics.parameters()):
                target.lerp_(weights, 0.02)


def collect(sampler, pearl):
    """Episodes under the prior, and then under what those have shown."""
    sampler.policy = pearl.get_exploration_policy()
    before = sampler.sample(PRIOR_EPISODES, tasks=TRAIN_TASKS)
    sampler.policy = pearl.adapt_policy(sampler.policy, before)
    after = sampler.sample(POSTERIOR_EPISODES, tasks=TRAIN_TASKS)
    recent = torch.cat([transitions(paths, len(TRAIN_TASKS)) for paths in (before, after)], 1)
    return recent, after.returns().mean()


def evaluate(env, pearl):
    """The return on the test tasks after each number of episodes."""
    with vecexec.MetaEvaluator(
        env,
        sample_tasks=lambda n: 5 * TEST_TASKS,
        n_test_tasks=5 * len(TEST_TASKS),
        n_exploration_eps=EXPLORATIONS,
        n_test_episodes=1,
        max_path_length=STEPS,
        protocol="sequential",
    ) as evaluator:
        figures = evaluator.evaluate(pearl, seed=0)
    return [figures[f"MetaTest/Average/ReturnAtPosition/{i}"] for i in range(EXPLORATIONS + 1)]


def plot(curve, by_position, file):
    figure = Figure(figsize=(9, 3.5), layout="constrained")
    left, right = figure.subplots(1, 2)
    left.plot(curve)
    left.set(xlabel="iteration", ylabel="return after adaptation, in training")
    right.plot(by_position, "o-")
    right.set(xlabel="episodes seen", ylabel="return on the test tasks")
    figure.savefig(file)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--iterations", type=int, default=90)
    args = parser.parse_args()
    torch.manual_seed(args.seed)
    torch.set_num_threads(1)

    env, pearl = vecexec.envs.batched(ENV_ID), Pearl()
    history, curve, collecting, start = [], [], 0.0, time.perf_counter()
    policy = pearl.get_exploration_policy()
    with vecexec.Sampler(env, policy, max_path_length=STEPS, seed=args.seed) as sampler:
        for iteration in range(args.iterations):
            collecting -= time.perf_counter()
            recent, adapted_return = collect(sampler, pearl)
            collecting += time.perf_counter()
            history.append(recent)
            replay = torch.cat(history, 1)
            left = 1 - iteration / args.iterations
            pearl.optimizer.param_groups[0]["lr"] = RATE * min(1, 2 * left)
            for _ in range(UPDATES):
                tasks = torch.randint(len(TRAIN_TASKS), (TASKS_PER_UPDATE,))
                pearl.update(some(replay, tasks, ROWS), some(recent, tasks, CONTEXT))
            curve.append(adapted_return)
            if iteration % 5 == 0:
                print(f"iteration {iteration}: return {adapted_return:.1f}", flush=True)
    seconds = time.perf_counter() - start
    print(f"{seconds:.0f} s, {collecting / seconds:.0%} of them collecting")

    by_position = evaluate(env, pearl)
    plot(curve, by_position, "pearl_point.png")
    print(f"return on unseen goals: first {by_position[0]:.1f}, adapted {by_position[-1]:.1f}")


if __name__ == "__main__":
    main()
