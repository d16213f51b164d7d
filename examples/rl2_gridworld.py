"""RL² with PPO on Gridworld: search for the hidden goal once, and then go straight to it.

python examples/rl2_gridworld.py [--seed 0] [--iterations 300]
"""

import argparse
import time

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import nn

import vecexec

ENV_ID = "vecexec/Gridworld-v0"
TASKS = vecexec.envs.split(ENV_ID)[0]
SIZE, ACTIONS, STEPS, EPISODES = 5, 5, 15, 4
CELLS = SIZE * SIZE
ENVS, MEMORY = 256, 96
EPOCHS, MINIBATCHES, RATE, CLIP, ENTROPY = 2, 4, 3e-3, 0.2, 0.08
DISCOUNT, GAE_LAMBDA = 0.97, 0.9


def cells(positions):
    return (positions[:, 0] * SIZE + positions[:, 1]).astype(int)


def last_outcome(obs, ctx):
    """The cell that the last step reached, also if it ended an episode, and whether it paid."""
    reached = np.where(ctx.prev_done, cells(ctx.final_observation), cells(obs))
    return np.eye(CELLS, dtype=bool)[reached], ctx.prev_reward[:, None] > 0


class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(2 * CELLS + ACTIONS + 1, 48), nn.ReLU())
        self.memory = nn.GRU(48, MEMORY)
        self.heads = nn.Sequential(
            nn.Linear(48 + MEMORY, 96), nn.ReLU(), nn.Linear(96, ACTIONS + 1)
        )
        nn.init.normal_(self.encoder[0].weight, std=0.5)

    def forward(self, inputs, state):
        """From inputs of (steps, rows, ...) to log-probabilities, values and the last state."""
        encoded = self.encoder(inputs)
        memories, last = self.memory(encoded, state[None])
        outputs = self.heads(torch.cat([encoded, memories], -1))
        return outputs[..., 1:].log_softmax(-1), outputs[..., 0], last[0]


class Policy:
    def __init__(self, agent):
        self.agent = agent

    def initial_state(self, n):
        return torch.zeros(n, MEMORY)

    @torch.no_grad()
    def __call__(self, obs, ctx):
        reached, paid = last_outcome(obs, ctx)
        here, acted = np.eye(CELLS)[cells(obs)], np.eye(ACTIONS)[ctx.prev_action]
        inputs = np.column_stack([here, reached & paid, acted, ctx.prev_done]).astype(np.float32)
        log_probs, values, state = self.agent(torch.as_tensor(inputs)[None], ctx.state)
        gumbel = 0 if ctx.eval else -np.log(-np.log(ctx.uniform(ACTIONS)))
        actions = (log_probs[0].numpy() + gumbel).argmax(1)
        extras = {"inputs": inputs, "log_probs": log_probs[0], "values": values[0]}
        return vecexec.Act(actions, extras, state)


def towards(goals, obs):
    """The actions are stay, up, right, down and left."""
    dx, dy = (goals - obs).T
    return np.select([dy > 0, dx > 0, dy < 0, dx < 0], [1, 2, 3, 4], 0)


def oracle(obs, ctx):
    return towards(np.array([ctx.tasks[k]["goal"] for k in ctx.task]), obs)


class PosteriorSampling:
    """Walks to a cell that may still be the goal, and draws another once that is ruled out."""

    def initial_state(self, n):
        possible = np.zeros((n, CELLS), bool)
        possible[:, cells(np.array([task["goal"] for task in TASKS]))] = True
        return possible, np.zeros(n, int)

    def __call__(self, obs, ctx):
        possible, target = ctx.state
        reached, paid = last_outcome(obs, ctx)
        possible = np.where(paid, reached, possible & ~reached)
        drawn = (possible * (1 + ctx.uniform(CELLS))).argmax(1)
        target = np.where(possible[np.arange(len(obs)), target], target, drawn)
        actions = towards(np.column_stack(np.divmod(target, SIZE)), obs)
        return vecexec.Act(actions, state=(possible, target))


def learn(agent, optimizer, rollout, entropy_weight):
    """Each column of the rollout is one whole trial, after which nothing more is earned."""
    values = rollout.agent_infos["values"]
    advantages = rollout.advantages(values, np.zeros_like(values), DISCOUNT, GAE_LAMBDA)
    advantages = torch.as_tensor(advantages, dtype=torch.float32)
    batch = rollout.to_torch()
    seen, actions = batch["agent_infos"], batch["actions"][..., None]
    targets = seen["values"] + advantages
    advantages = (advantages - advantages.mean()) / advantages.std()
    for _ in range(EPOCHS):
        for envs in torch.randperm(ENVS).chunk(MINIBATCHES):
            log_probs, values, _ = agent(seen["inputs"][:, envs], batch["initial_state"][envs])
            changes = log_probs - seen["log_probs"][:, envs]
            ratios = changes.gather(2, actions[:, envs])[..., 0].exp()
            clipped = ratios.clamp(1 - CLIP, 1 + CLIP)
            gains = torch.minimum(ratios * advantages[:, envs], clipped * advantages[:, envs])
            entropy = -(log_probs.exp() * log_probs).sum(2)
            errors = values - targets[:, envs]
            loss = (0.5 * errors.square() - gains - entropy_weight * entropy).mean()
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(agent.parameters(), 0.5)
            optimizer.step()


def returns_of(env, policy):
    """(trials, episodes), on seeds that training never has."""
    with vecexec.Sampler(env, policy, max_path_length=STEPS) as sampler:
        paths = sampler.sample(trials=20, trial_length=EPISODES, tasks=TASKS, seed=0, eval=True)
    return paths.returns().reshape(-1, EPISODES)


def plot(curve, returns, file):
    figure = Figure(figsize=(9, 3.5), layout="constrained")
    left, right = figure.subplots(1, 2)
    left.plot(np.arange(1, len(curve) + 1) * ENVS * STEPS * EPISODES / 1e6, curve)
    left.set(xlabel="million steps", ylabel="return per trial, in training")
    for name, each in returns.items():
        right.plot(range(1, EPISODES + 1), each.mean(0), "o-", label=name)
    right.set(xlabel="episode", ylabel="return", xticks=range(1, EPISODES + 1))
    right.legend()
    figure.savefig(file)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--iterations", type=int, default=300)
    args = parser.parse_args()
    torch.manual_seed(args.seed)
    torch.set_num_threads(1)

    env, agent = vecexec.envs.batched(ENV_ID), Agent()
    optimizer = torch.optim.Adam(agent.parameters(), RATE)
    scaler = vecexec.RewardScaler(DISCOUNT)
    settings = {"num_envs": ENVS, "trial_length": EPISODES, "tasks": TASKS, "seed": args.seed}
    curve, collecting, start = [], 0.0, time.perf_counter()
    with vecexec.Collector(env, Policy(agent), **settings) as collector:
        for iteration in range(args.iterations):
            collecting -= time.perf_counter()
            rollout = collector.collect(EPISODES * STEPS)
            collecting += time.perf_counter()
            scaler.update(rollout)
            rollout.rewards = scaler(rollout.rewards)
            left = 1 - iteration / args.iterations
            optimizer.param_groups[0]["lr"] = RATE * min(1, 2 * left)
            learn(agent, optimizer, rollout, ENTROPY * left)
            curve.append(rollout.summary()["trial_return_mean"])
            if iteration % 25 == 0:
                print(f"iteration {iteration}: return per trial {curve[-1]:.1f}", flush=True)
    seconds = time.perf_counter() - start
    print(f"{seconds:.0f} s, {collecting / seconds:.0%} of them collecting")

    policies = {"RL²": Policy(agent), "posterior sampling": PosteriorSampling(), "oracle": oracle}
    returns = {name: returns_of(env, policy) for name, policy in policies.items()}
    plot(curve, returns, "rl2_gridworld.png")
    for name, each in returns.items():
        print(f"{name}: return by episode {each.mean(0).round(2)}")
    is_straight = np.isclose(returns["RL²"], returns["oracle"])[:, 2:].all(1)
    print(f"share of trials that go straight from the third episode on: {is_straight.mean():.2f}")


if __name__ == "__main__":
    main()
