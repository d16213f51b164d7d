"""RL² with PPO on HalfCheetahDir: the cheetah learns from its rewards which way it should run.

python examples/rl2_cheetah.py [--seed 0] [--iterations 140]
"""

import argparse
import time

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import nn

import vecexec

ENV_ID = "vecexec/HalfCheetahDir-v1"
TASKS = [{"direction": -1.0}, {"direction": 1.0}]
ENVS, STEPS, EPISODES = 64, 200, 2  # a trial has two episodes
MEMORY, WIDTH = 32, 96
CHUNK = 10  # gradients flow back through so many steps
EPOCHS, MINIBATCHES, RATE, CLIP = 5, 8, 1.5e-3, 0.2
DISCOUNT, GAE_LAMBDA = 0.97, 0.9


def mlp(inputs, outputs):
    layers = [nn.Linear(inputs, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH), nn.Tanh()]
    return nn.Sequential(*layers, nn.Linear(WIDTH, outputs))


class Agent(nn.Module):
    def __init__(self, observations, actions):
        super().__init__()
        inputs = observations + actions + 2
        self.normalizer = vecexec.Normalizer()
        self.encoder = nn.Sequential(nn.Linear(inputs, MEMORY), nn.ReLU())
        self.memory = nn.GRU(MEMORY, MEMORY)
        self.actor = mlp(inputs + MEMORY, actions)
        self.critic = mlp(inputs + MEMORY, 1)
        self.actor[-1].weight.data *= 0.01
        self.log_std = nn.Parameter(torch.full((actions,), -0.5))

    def initial_state(self, n):
        return torch.zeros(n, MEMORY)

    def inputs(self, obs, prev_action, prev_reward, prev_done):
        scalars = np.stack([np.tanh(prev_reward), prev_done], -1)
        joined = np.concatenate([self.normalizer(obs), prev_action, scalars], -1)
        return torch.as_tensor(joined, dtype=torch.float32)

    def forward(self, inputs, state):
        """From inputs of (steps, rows, ...) to the heads' features, and the last state."""
        memories, last = self.memory(self.encoder(inputs), state[None])
        return torch.cat([inputs, memories], -1), last[0]

    def log_probs(self, features, actions):
        noise = (actions - self.actor(features)) / self.log_std.exp()
        return -(0.5 * noise.square() + self.log_std).sum(-1)


class Policy:
    def __init__(self, agent):
        self.agent = agent
        self.initial_state = agent.initial_state

    @torch.no_grad()
    def __call__(self, obs, ctx):
        agent = self.agent
        inputs = agent.inputs(obs, ctx.prev_action, ctx.prev_reward, ctx.prev_done)
        features, state = agent(inputs[None], ctx.state)
        actions = agent.actor(features[0]).numpy()
        if not ctx.eval:
            actions = actions + agent.log_std.exp().numpy() * ctx.normal(actions.shape[1])
        extras = {"inputs": inputs, "state": ctx.state, "next_state": state, "drawn": actions}
        return vecexec.Act(actions.clip(-1, 1), extras, state)


@torch.no_grad()
def batch_of(agent, rollout, scaler):
    """What PPO needs, as (CHUNK, chunks, ...). Trials start only where chunks do."""
    seen = {k: torch.as_tensor(v, dtype=torch.float32) for k, v in rollout.agent_infos.items()}
    features = torch.cat([seen["inputs"], seen["next_state"]], -1)
    values = agent.critic(features)[..., 0]
    ended = rollout.terminated[-1] | rollout.truncated[-1]
    last = rollout.last_observations, rollout.actions[-1], rollout.rewards[-1], ended
    last_features, _ = agent(agent.inputs(*last)[None], seen["next_state"][-1])
    next_values = torch.cat([values[1:], agent.critic(last_features)[..., 0]])
    scaler.update(rollout)
    rollout.rewards = scaler(rollout.rewards)
    advantages = rollout.advantages(values, next_values, DISCOUNT, GAE_LAMBDA)
    advantages = torch.as_tensor(advantages, dtype=torch.float32)
    batch = {
        **seen,
        "log_probs": agent.log_probs(features, seen["drawn"]),
        "targets": values + advantages,
        "advantages": (advantages - advantages.mean()) / advantages.std(),
    }
    return {name: torch.cat(tensor.split(CHUNK), 1) for name, tensor in batch.items()}


def learn(agent, optimizer, batch):
    for _ in range(EPOCHS):
        for chunks in torch.randperm(batch["inputs"].shape[1]).chunk(MINIBATCHES):
            part = {name: tensor[:, chunks] for name, tensor in batch.items()}
            features, _ = agent(part["inputs"], part["state"][0])
            ratios = (agent.log_probs(features, part["drawn"]) - part["log_probs"]).exp()
            gains = ratios * part["advantages"]
            clipped = ratios.clamp(1 - CLIP, 1 + CLIP) * part["advantages"]
            errors = agent.critic(features)[..., 0] - part["targets"]
            loss = errors.square().mean() - torch.minimum(gains, clipped).mean()
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(agent.parameters(), 1.0)
            optimizer.step()


def plot(curve, trials, file):
    figure = Figure(figsize=(9, 3.5), layout="constrained")
    left, right = figure.subplots(1, 2)
    left.plot(np.arange(1, len(curve) + 1) * ENVS * STEPS / 1e6, curve)
    left.set(xlabel="million steps", ylabel="return per episode, in training")
    for task, paths in zip(TASKS, trials.by_task().values()):
        speeds = paths.join_trials().padded()["env_infos"]["x_velocity"]
        right.plot(speeds.mean(0), label=f"direction {task['direction']:+.0f}")
    right.set(xlabel="step of the trial", ylabel="velocity")
    right.legend()
    figure.savefig(file)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--iterations", type=int, default=140)
    args = parser.parse_args()
    torch.manual_seed(args.seed)
    torch.set_num_threads(1)  # its idle threads would spin on the cores that MuJoCo needs

    env = vecexec.envs.batched(ENV_ID)
    settings = {"num_envs": ENVS, "trial_length": EPISODES, "tasks": TASKS, "seed": args.seed}
    curve, collecting, start = [], 0.0, time.perf_counter()
    with vecexec.Collector(env, vecexec.random_policy, **settings) as collector:
        agent = Agent(*collector.observation_space.shape, *collector.action_space.shape)
        collector.policy = Policy(agent)
        optimizer = torch.optim.Adam(agent.parameters(), RATE)
        scaler = vecexec.RewardScaler(DISCOUNT)
        for iteration in range(args.iterations):
            collecting -= time.perf_counter()
            rollout = collector.collect(STEPS)
            collecting += time.perf_counter()
            optimizer.param_groups[0]["lr"] = RATE * (1 - iteration / args.iterations)
            learn(agent, optimizer, batch_of(agent, rollout, scaler))
            agent.normalizer.update(rollout)
            curve.append(rollout.summary()["return_mean"])
            if iteration % 10 == 0:
                print(f"iteration {iteration}: return {curve[-1]:.0f}", flush=True)
    seconds = time.perf_counter() - start
    print(f"{seconds:.0f} s, {collecting / seconds:.0%} of them collecting")

    with vecexec.Sampler(env, Policy(agent), max_path_length=STEPS, num_envs=ENVS) as sampler:
        trials = sampler.sample(trials=32, trial_length=EPISODES, tasks=TASKS, seed=0, eval=True)
    plot(curve, trials, "rl2_cheetah.png")
    backward, forward = (paths.returns().mean() for paths in trials.by_task().values())
    print(f"return per episode: backward {backward:.0f}, forward {forward:.0f}")


if __name__ == "__main__":
    main()
