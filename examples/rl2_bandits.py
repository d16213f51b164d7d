"""RL² on 5-armed Bernoulli bandits: a GRU learns to explore and then exploit, in 10 pulls.

Random play earns 5.0, and the RL² paper reports 6.7.

python examples/rl2_bandits.py
"""

import argparse

import gymnasium
import numpy as np
import torch
from matplotlib.figure import Figure

import vecexec

ENV_ID = "vecexec/Bandit-v0"
ARMS, PULLS, HIDDEN, TASKS, ITERATIONS = 5, 10, 48, 128, 700


class Agent(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = torch.nn.GRU(2 * ARMS + 1, HIDDEN, batch_first=True)
        self.head = torch.nn.Linear(HIDDEN, ARMS + 1)

    def forward(self, inputs, state=None):
        """Logits, values and the new state, from inputs of (rows, steps, features)."""
        features, state = self.gru(inputs, state)
        outputs = self.head(features)
        return outputs[..., :ARMS], outputs[..., ARMS], state


class Policy:
    def __init__(self, agent):
        self.agent = agent

    def initial_state(self, n):
        return torch.zeros(n, HIDDEN)

    @torch.no_grad()
    def __call__(self, obs, ctx):
        pulled = np.eye(ARMS)[ctx.prev_action] * ctx.prev_done[:, None]
        won = ctx.prev_reward[:, None]
        inputs = np.column_stack([pulled * won, pulled * (1 - won), ctx.position / PULLS])
        inputs = torch.as_tensor(inputs, dtype=torch.float32)
        logits, _, state = self.agent(inputs[:, None], ctx.state[None])
        gumbel = -np.log(-np.log(ctx.uniform(ARMS)))
        return vecexec.Act((logits[:, 0].numpy() + gumbel).argmax(1), {"inputs": inputs}, state[0])


def update(agent, optimizer, trials, entropy_weight):
    """A few PPO steps on whole trials."""
    batch = trials.to_torch()
    old = None
    for _ in range(3):
        logits, values, _ = agent(batch["agent_infos"]["inputs"])
        distribution = torch.distributions.Categorical(logits=logits)
        log_probs = distribution.log_prob(batch["actions"])
        if old is None:
            old = log_probs.detach()
            # A trial ends with a terminated pull, so nothing is bootstrapped.
            found = trials.advantages(values.flatten(), np.zeros(len(trials)), 1.0, 0.3)
            advantages = torch.as_tensor(found, dtype=torch.float32).view_as(values)
            targets = values.detach() + advantages
        ratio = (log_probs - old).exp()
        gain = torch.min(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)
        loss = 0.5 * (values - targets).square() - gain - entropy_weight * distribution.entropy()
        optimizer.zero_grad()
        loss.mean().backward()
        optimizer.step()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", default="rl2_bandits.png")
    args = parser.parse_args()
    torch.manual_seed(args.seed)
    torch.set_num_threads(1)
    rng, family = np.random.default_rng(args.seed), gymnasium.make(ENV_ID).unwrapped
    agent, curve = Agent(), []
    optimizer = torch.optim.Adam(agent.parameters(), 3e-3)
    with vecexec.Sampler(
        ENV_ID, Policy(agent), max_path_length=1, num_envs=TASKS, seed=args.seed
    ) as sampler:
        for iteration in range(ITERATIONS):
            paths = sampler.sample(
                trials=1, trial_length=PULLS, tasks=family.sample_tasks(TASKS, rng)
            )
            trials = paths.join_trials()
            update(agent, optimizer, trials, 0.05 * (1 - iteration / ITERATIONS))
            curve.append(trials.returns().mean())
            if iteration % 100 == 0:
                print(f"{iteration:3}: {np.mean(curve[-50:]):.2f}")
        unseen = family.sample_tasks(5000, seed=12345)
        paths = sampler.sample(trials=1, trial_length=PULLS, tasks=unseen, seed=0)
    print(f"unseen tasks: {paths.join_trials().returns().mean():.2f}")
    figure = Figure(figsize=(9, 3.5), layout="constrained")
    left, right = figure.subplots(1, 2)
    left.plot(curve)
    left.set(xlabel="iteration", ylabel=f"reward in {PULLS} pulls")
    right.plot(range(1, PULLS + 1), paths.returns_by_position(), "o-")
    right.set(xlabel="pull", ylabel="mean reward on unseen tasks")
    figure.savefig(args.out)


if __name__ == "__main__":
    main()
