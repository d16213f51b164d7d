"""RL² with PPO on Meta-World: the arm learns from its rewards where the hidden goal is.

python examples/rl2_metaworld.py [--seed 0] [--iterations 150] [--ml10]
"""

import argparse
import time

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import nn

import vecexec
from vecexec.adapters import metaworld

ENVS, STEPS, EPISODES = 40, 100, 2  # Meta-World's papers run 500 steps, and 10 episodes a trial
SEEN = 18  # of the 39 observed numbers: 4 of the hand, then 14 of the objects
INPUTS, MEMORY, WIDTH = SEEN + 4 + 3, 64, 96
CHUNK = 20  # gradients flow back through so many steps
EPOCHS, MINIBATCHES, RATE, CLIP = 5, 4, 1.5e-3, 0.2
DISCOUNT, GAE_LAMBDA = 0.95, 0.9


def mlp(outputs):
    hidden = [nn.Linear(INPUTS + MEMORY, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH), nn.Tanh()]
    return nn.Sequential(*hidden, nn.Linear(WIDTH, outputs))


class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.normalizer = vecexec.Normalizer()
        self.memory = nn.GRU(INPUTS, MEMORY)
        self.actor, self.critic = mlp(4), mlp(1)
        self.actor[-1].weight.data *= 0.01
        self.log_std = nn.Parameter(torch.full((4,), -0.7))

    def forward(self, inputs, memory):
        """From inputs of (steps, rows, ...) to action means, values and the last memory."""
        memories, last = self.memory(inputs, memory[None])
        features = torch.cat([inputs, memories], -1)
        return self.actor(features), self.critic(features)[..., 0], last[0]

    def log_probs(self, means, actions):
        return -(0.5 * ((actions - means) / self.log_std.exp()).square() + self.log_std).sum(-1)


class Policy:
    """Its state also has the reward before the last, since it is the change that shows the way."""

    def __init__(self, agent, sees_objects):
        self.agent = agent
        self.mask = (np.arange(SEEN) < 4) | sees_objects

    def initial_state(self, n):
        return torch.zeros(n, MEMORY), np.zeros(n)

    @torch.no_grad()
    def __call__(self, obs, ctx):
        agent, (memory, earlier), reward = self.agent, ctx.state, ctx.prev_reward
        change = np.tanh(5 * (reward - earlier)) * (ctx.t > 1)
        seen = agent.normalizer(obs)[:, :SEEN] * self.mask
        inputs = np.column_stack([seen, ctx.prev_action, reward / 5, change, ctx.prev_done])
        inputs = torch.as_tensor(inputs, dtype=torch.float32)
        means, values, after = agent(inputs[None], memory)
        noise = torch.as_tensor(ctx.normal(4), dtype=torch.float32)  # in tests too: it explores
        drawn = means[0] + agent.log_std.exp() * noise
        extras = {"inputs": inputs, "memory": memory, "drawn": drawn, "values": values[0]}
        extras["log_probs"] = agent.log_probs(means[0], drawn)
        return vecexec.Act(drawn.clamp(-1, 1), extras, (after, reward))

    def get_exploration_policy(self):
        return self


def batch_of(rollout):
    """What PPO needs, as (CHUNK, chunks, ...). A rollout is one whole trial of each env."""
    values = rollout.agent_infos["values"]
    advantages = rollout.advantages(values, values[-1], DISCOUNT, GAE_LAMBDA)
    batch = {**rollout.agent_infos, "targets": values + advantages}
    batch["advantages"] = (advantages - advantages.mean()) / advantages.std()
    tensors = {name: torch.as_tensor(each, dtype=torch.float32) for name, each in batch.items()}
    return {name: torch.cat(tensor.split(CHUNK), 1) for name, tensor in tensors.items()}


def learn(agent, optimizer, batch):
    for _ in range(EPOCHS):
        for chunks in torch.randperm(batch["inputs"].shape[1]).chunk(MINIBATCHES):
            part = {name: tensor[:, chunks] for name, tensor in batch.items()}
            means, values, _ = agent(part["inputs"], part["memory"][0])
            ratios = (agent.log_probs(means, part["drawn"]) - part["log_probs"]).exp()
            clipped = ratios.clamp(1 - CLIP, 1 + CLIP)
            gains = torch.minimum(ratios * part["advantages"], clipped * part["advantages"])
            optimizer.zero_grad()
            ((values - part["targets"]).square().mean() - gains.mean()).backward()
            nn.utils.clip_grad_norm_(agent.parameters(), 1.0)
            optimizer.step()


def success_by_episode(policy, tasks):
    with vecexec.MetaEvaluator(
        metaworld.make,
        sample_tasks=lambda n: tasks,
        n_test_tasks=len(tasks),
        n_exploration_eps=EPISODES - 1,
        n_test_episodes=1,
        max_path_length=STEPS,
        protocol="recurrent",
        workers="auto",
    ) as evaluator:
        figures = evaluator.evaluate(policy, seed=0)
    return [figures[f"MetaTest/Average/SuccessAtPosition/{k}"] for k in range(EPISODES)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--iterations", type=int, default=150)
    parser.add_argument("--ml10", action="store_true", help="ten classes, and five to test on")
    args = parser.parse_args()
    torch.manual_seed(args.seed)
    torch.set_num_threads(1)

    name, env_name = ("ML10", None) if args.ml10 else ("ML1", "reach-v3")
    suite = metaworld.benchmark(name, env_name=env_name, seed=args.seed)
    classes = [[t for t in suite.train_tasks if t.env_name == each] for each in suite.train_classes]
    agent, scaler = Agent(), vecexec.RewardScaler(DISCOUNT)
    # In reach, the puck is of no use, but would tell the agent which of its 50 goals it is in.
    policy = Policy(agent, sees_objects=args.ml10)
    optimizer = torch.optim.Adam(agent.parameters(), RATE)
    curve, collecting, start = [], 0.0, time.perf_counter()
    with vecexec.Collector(
        metaworld.make,
        policy,
        num_envs=ENVS,
        max_path_length=STEPS,
        trial_length=EPISODES,
        tasks=vecexec.tasks.per_env(classes),
        workers="auto",
        seed=args.seed,
    ) as collector:
        for iteration in range(args.iterations):
            collecting -= time.perf_counter()
            rollout = collector.collect(EPISODES * STEPS)
            collecting += time.perf_counter()
            scaler.update(rollout)
            rollout.rewards = scaler(rollout.rewards)
            optimizer.param_groups[0]["lr"] = RATE * (1 - iteration / args.iterations)
            learn(agent, optimizer, batch_of(rollout))
            agent.normalizer.update(rollout)
            curve.append(rollout.summary()["success_rate"])
            if iteration % 10 == 0:
                print(f"iteration {iteration}: success rate {curve[-1]:.2f}", flush=True)
    seconds = time.perf_counter() - start
    print(f"{seconds:.0f} s, {collecting / seconds:.0%} of them collecting")

    figure = Figure(figsize=(5, 3.5), layout="constrained")
    axes = figure.subplots()
    axes.plot(np.arange(1, len(curve) + 1) * ENVS * EPISODES * STEPS / 1e6, curve)
    axes.set(xlabel="million steps", ylabel="success rate in training", title=name)
    figure.savefig("rl2_metaworld.png")
    first, last = success_by_episode(policy, suite.test_tasks)
    print(f"success on held-back tasks: {first:.2f} in the first episode, {last:.2f} in the last")


if __name__ == "__main__":
    main()
