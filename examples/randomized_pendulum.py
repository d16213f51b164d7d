"""Domain randomization: evolve a swing-up policy on one pendulum, and another on random ones.

python examples/randomized_pendulum.py
"""

import argparse

import numpy as np
from matplotlib.figure import Figure

import vecexec

ENV = "vecexec/RandomPendulum-v0"
WEIGHTS, POPULATION, ELITE, GENERATIONS = 6, 40, 8, 25
GRID = np.linspace(0.5, 1.5, 6)


def policy(obs, ctx):
    """Linear in terms that can pump energy, and in two that act only near the top."""
    cos, sin, speed = obs[:, 0], obs[:, 1], obs[:, 2] / 4
    top = np.exp(4 * (cos - 1))
    terms = np.column_stack([sin, speed, speed * cos, speed**3, 4 * top * sin, 4 * top * speed])
    return 2 * np.tanh((terms * ctx.params).sum(1, keepdims=True))


def evolve(randomizer, seed):
    """The cross-entropy method. All candidates face the same domains and initial states."""
    rng = np.random.default_rng(seed)
    mean, spread = np.zeros(WEIGHTS), np.full(WEIGHTS, 3.0)
    with vecexec.ParameterExplorationSampler(
        ENV, policy, 1, 8, "auto", seed, randomizer=randomizer, num_envs=128, policy_in="workers"
    ) as sampler:
        for generation in range(GENERATIONS):
            population = mean + spread * rng.normal(size=(POPULATION, len(mean)))
            returns = sampler.sample(population).mean_returns
            elite = population[np.argsort(returns)[-ELITE:]]
            mean, spread = elite.mean(0), elite.std(0) + 1.0 * (1 - generation / GENERATIONS)
            if generation % 5 == 0:
                print(f"{generation:3}: {returns.mean():.0f}")
    return mean


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", default="randomized_pendulum.png")
    args = parser.parse_args()
    randomizers = {
        "untrained": None,
        "nominal": None,
        "randomized": lambda rng: {"mass": rng.uniform(0.5, 1.5), "length": rng.uniform(0.5, 1.5)},
    }
    domains = [{"mass": mass, "length": length} for mass in GRID for length in GRID]
    figure = Figure(figsize=(11, 3.5), layout="constrained")
    means = {}
    with vecexec.Sampler(ENV, policy, max_path_length=200, workers="auto") as sampler:
        for axes, (name, randomizer) in zip(figure.subplots(1, 3), randomizers.items()):
            params = np.zeros(WEIGHTS) if name == "untrained" else evolve(randomizer, args.seed)
            paths = sampler.sample(20, tasks=domains, params=params, seed=0, common_noise=True)
            returns = paths.returns().reshape(len(GRID), len(GRID), -1).mean(2)
            means[name] = returns.mean()
            image = axes.pcolormesh(GRID, GRID, returns, vmin=-1200, vmax=-100)
            axes.set(title=f"{name}: {means[name]:.0f}", xlabel="length", ylabel="mass")
    figure.colorbar(image, label="return")
    figure.savefig(args.out)
    print("over the grid:", ", ".join(f"{name} {mean:.0f}" for name, mean in means.items()))


if __name__ == "__main__":
    main()
