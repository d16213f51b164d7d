"""In-context RL on DarkRoom: a transformer learns to search, and then to return to what it found.

It is trained with PPO on whole trials, and acts one step at a time with a key-value cache.

python examples/in_context_darkroom.py [--seed 0] [--iterations 1200]
"""

import argparse
import time

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import nn
from torch.nn.functional import scaled_dot_product_attention as attend

import vecexec

ENV_ID = "vecexec/DarkRoom-v0"
TRAIN, TEST = vecexec.envs.split(ENV_ID)
SIZE, ACTIONS, STEPS, EPISODES = 9, 5, 20, 5
WINDOW, INPUTS = STEPS * EPISODES, 4 * SIZE + 1
ENVS, LAYERS, HEADS, WIDTH = 128, 2, 2, 48
MINIBATCHES, RATE, CLIP, ENTROPY = 8, 2e-3, 0.2, 0.04
DISCOUNT, GAE_LAMBDA = 0.98, 0.9


def tokens(obs, ctx):
    """Where the agent is, and where the last step was paid, also if it ended an episode."""

    def place(cells):
        return np.hstack([np.eye(SIZE)[part] for part in np.divmod(cells, SIZE)])

    reached, paid = np.where(ctx.prev_done, ctx.final_observation, obs), ctx.prev_reward[:, None]
    return np.hstack([place(obs), place(reached) * paid, paid]).astype(np.float32)


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.join = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 2 * WIDTH), nn.ReLU(), nn.Linear(2 * WIDTH, WIDTH)
        )

    def forward(self, x, times, cache):
        query, key, value = self.project(x).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        if cache is None:
            found = attend(query, key, value, is_causal=True)
        else:
            rows, now, seen = torch.arange(len(x)), times[:, 0], int(times.max()) + 1
            cache[rows, 0, :, now], cache[rows, 1, :, now] = key[:, :, 0], value[:, :, 0]
            is_past = (torch.arange(seen) <= times)[:, None, None]
            found = attend(query, cache[:, 0, :, :seen], cache[:, 1, :, :seen], is_past)
        x = x + self.join(found.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Linear(INPUTS, WIDTH)
        self.step, self.episode = nn.Embedding(STEPS, WIDTH), nn.Embedding(EPISODES, WIDTH)
        self.layers = nn.ModuleList(Layer() for _ in range(LAYERS))
        self.heads = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, ACTIONS + 1))
        for table in (self.embed, self.step, self.episode):
            nn.init.normal_(table.weight, std=0.3)
        nn.init.normal_(self.heads[1].weight, std=0.01)

    def forward(self, inputs, times, cache=None):
        """From (rows, steps, ...) to log-probabilities and values. With a cache, of one step."""
        x = self.embed(inputs) + self.step(times % STEPS) + self.episode(times // STEPS)
        for i, layer in enumerate(self.layers):
            x = layer(x, times, None if cache is None else cache[:, i])
        outputs = self.heads(x)
        return outputs[..., 1:].log_softmax(-1), outputs[..., 0]


class Policy:
    """Its state is the cache, which it edits in place. A new trial gets an empty row."""

    def __init__(self, agent):
        self.agent = agent

    def initial_state(self, n):
        return torch.zeros(n, LAYERS, 2, HEADS, WINDOW, WIDTH // HEADS)

    @torch.no_grad()
    def __call__(self, obs, ctx):
        inputs, times = tokens(obs, ctx), torch.as_tensor(ctx.position * STEPS + ctx.t)
        log_probs, values = self.agent(torch.as_tensor(inputs)[:, None], times[:, None], ctx.state)
        actions = (log_probs[:, 0].numpy() - np.log(-np.log(ctx.uniform(ACTIONS)))).argmax(1)
        extras = {"inputs": inputs, "log_probs": log_probs[:, 0], "values": values[:, 0]}
        return vecexec.Act(actions, extras, ctx.state)


def oracle(obs, ctx):
    """The actions are stay, up, right, down and left."""
    goals = np.array([ctx.tasks[k]["goal"] for k in ctx.task])
    down, right = goals.T - np.divmod(obs, SIZE)
    return np.select([down < 0, right > 0, down > 0, right < 0], [1, 2, 3, 4], 0)


def learn(agent, optimizer, rollout, entropy_weight):
    """Each column of the rollout is one whole trial, after which nothing more is earned."""
    seen = rollout.agent_infos
    advantages = rollout.advantages(seen["values"], np.zeros(ENVS), DISCOUNT, GAE_LAMBDA)
    targets = seen["values"] + advantages
    advantages = (advantages - advantages.mean()) / advantages.std()
    columns = seen["inputs"], seen["log_probs"], rollout.actions, advantages, targets
    trials = [torch.as_tensor(column).transpose(0, 1) for column in columns]
    for envs in torch.randperm(ENVS).chunk(MINIBATCHES):
        inputs, old_log_probs, actions, advantages, targets = (each[envs] for each in trials)
        log_probs, values = agent(inputs, torch.arange(WINDOW))
        ratios = (log_probs - old_log_probs).gather(2, actions[..., None])[..., 0].exp()
        clipped = ratios.clamp(1 - CLIP, 1 + CLIP)
        gains = torch.minimum(ratios * advantages, clipped * advantages)
        entropy = -(log_probs.exp() * log_probs).sum(2)
        loss = (0.5 * (values - targets).square() - gains - entropy_weight * entropy).mean()
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(agent.parameters(), 0.5)
        optimizer.step()


def returns_of(policy, tasks):
    """The mean return of a trial's first episode, of its second, and so on."""
    with vecexec.Sampler(ENV_ID, policy, max_path_length=STEPS) as sampler:
        paths = sampler.sample(trials=15, trial_length=EPISODES, tasks=tasks, seed=0)
    return paths.returns().reshape(-1, EPISODES).mean(0)


def plot(curve, returns, file):
    figure = Figure(figsize=(9, 3.5), layout="constrained")
    left, right = figure.subplots(1, 2)
    left.plot(np.arange(1, len(curve) + 1) * ENVS * WINDOW / 1e6, curve)
    left.set(xlabel="million steps", ylabel="return per trial, in training")
    for name, each in returns.items():
        right.plot(range(1, EPISODES + 1), each, "o-", label=name)
    right.set(xlabel="episode", ylabel="return", xticks=range(1, EPISODES + 1))
    right.legend()
    figure.savefig(file)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--iterations", type=int, default=1200)
    args = parser.parse_args()
    torch.manual_seed(args.seed)
    torch.set_num_threads(1)

    agent, scaler = Agent(), vecexec.RewardScaler(DISCOUNT)
    optimizer = torch.optim.Adam(agent.parameters(), RATE)
    settings = {"num_envs": ENVS, "trial_length": EPISODES, "tasks": TRAIN, "seed": args.seed}
    curve, collecting, start = [], 0.0, time.perf_counter()
    with vecexec.Collector(ENV_ID, Policy(agent), **settings) as collector:
        for iteration in range(args.iterations):
            collecting -= time.perf_counter()
            rollout = collector.collect(WINDOW)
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

    returns = {
        "training goals": returns_of(Policy(agent), TRAIN),
        "held-back goals": returns_of(Policy(agent), TEST),
        "oracle, held-back goals": returns_of(oracle, TEST),
    }
    plot(curve, returns, "in_context_darkroom.png")
    for name, each in returns.items():
        print(f"{name}: return by episode {each.round(1)}")
    first, *_, last = returns["held-back goals"]
    print(f"on held-back goals, the first episode earns {first:.1f} and the last {last:.1f}")


if __name__ == "__main__":
    main()
