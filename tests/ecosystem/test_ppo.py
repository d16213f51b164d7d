"""PPO, laid out as CleanRL has it, learns the same weights on a twin as on `SyncVectorEnv`."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.wrappers import vector

import vecexec

torch = pytest.importorskip("torch")


def train(envs, updates=3, steps=64):
    """It shuffles with `np.random` and explores with torch, so neither may move otherwise."""
    np.random.seed(1)
    torch.manual_seed(1)
    space, inputs = envs.single_action_space, envs.single_observation_space.shape[0]
    is_discrete = isinstance(space, gym.spaces.Discrete)
    outputs = 1 + (space.n if is_discrete else space.shape[0])
    net = torch.nn.Sequential(
        torch.nn.Linear(inputs, 32), torch.nn.Tanh(), torch.nn.Linear(32, outputs)
    )
    optimizer = torch.optim.Adam(net.parameters(), 3e-3)

    def heads(obs):
        out, kinds = net(obs), torch.distributions
        if is_discrete:
            return kinds.Categorical(logits=out[:, 1:]), out[:, 0]
        return kinds.Independent(kinds.Normal(out[:, 1:], 1.0), 1), out[:, 0]

    obs, episodes = torch.Tensor(envs.reset(seed=1)[0]), 0
    for _ in range(updates):
        rows, advantages = [], []
        with torch.no_grad():
            for _ in range(steps):
                policy, value = heads(obs)
                action = policy.sample()
                seen, reward, terminated, truncated, infos = envs.step(action.numpy())
                goes_on = torch.Tensor(~(terminated | truncated))
                rows.append(
                    (obs, action, policy.log_prob(action), value, torch.Tensor(reward), goes_on)
                )
                obs, episodes = torch.Tensor(seen), episodes + np.sum(infos.get("_episode", 0))
            advantage, following = 0, heads(obs)[1]
            for *_, value, reward, goes_on in reversed(rows):
                advantage = reward + 0.99 * goes_on * (following + 0.95 * advantage) - value
                advantages.insert(0, advantage)
                following = value
        seen, actions, old, values, _, _ = map(torch.cat, zip(*rows))
        gains = torch.cat(advantages)
        for some in np.split(np.random.permutation(len(gains)), 4):
            policy, value = heads(seen[some])
            ratio = (policy.log_prob(actions[some]) - old[some]).exp()
            surrogate = torch.min(ratio * gains[some], ratio.clamp(0.8, 1.2) * gains[some])
            optimizer.zero_grad()
            ((value - values[some] - gains[some]).square() - surrogate).mean().backward()
            optimizer.step()
    return torch.cat([each.flatten() for each in net.parameters()]), episodes


@pytest.mark.parametrize("env_id", ["CartPole-v1", "Hopper-v5"])
def test_ppo_reaches_the_same_weights(env_id, keep):
    def wrapped(envs):
        envs = vector.RecordEpisodeStatistics(keep(envs))
        if env_id == "CartPole-v1":
            return envs
        return vector.NormalizeReward(vector.NormalizeObservation(vector.ClipAction(envs)))

    ours = vecexec.Executor(env_id, num_envs=8, autoreset_mode="NextStep")
    weights, episodes = train(wrapped(ours))
    expected, expected_episodes = train(wrapped(gym.make_vec(env_id, 8, "sync")))
    assert torch.equal(weights, expected) and episodes == expected_episodes > 20
