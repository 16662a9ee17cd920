"""The cost of the 2014 paper's two bandit algorithms against the standard deviation of their noise."""

import itertools
import json
from pathlib import Path

import gymnasium as gym
import numpy as np

from sb3_dpg import DivergenceError
from sb3_dpg.benchmark import plots, styles
from sb3_dpg.benchmark.tuning import FIRST_TUNING_SEED
from sb3_dpg.envs.bandit import MAX_ABS_ACTION
from sb3_dpg.serialization import archive
from sb3_dpg.zoo.catalog import ALGORITHMS

FILE_NAME = "noise_sweep.json"
ALGOS = ("copdac_b", "stochastic_ac_b")
NOISE_STDS = np.geomspace(1e-4, 1, 9).tolist()
LEARNING_RATES = np.geomspace(1e-5, 0.02, 12).tolist()
N_STEPS, N_TUNING_SEEDS, N_SEEDS = 10_000, 2, 5

_PAPER_RULE = {"normalize_steps": False, "scale_td_error": False, "respect_bounds": False}
METHOD = (
    f"The paper's rule for {N_STEPS:,} steps, as geometric means and ranges of {N_SEEDS} runs. At each deviation, each "
    f"algorithm has the best of {len(LEARNING_RATES)} learning rates on {N_TUNING_SEEDS} other seeds. The stochastic "
    "policy's deviation is its initial one, and its expected cost includes the noise that it ends with."
)


def measure_costs(env_id: str, algo: str, noise_std: float, learning_rate: float, seed: int) -> tuple[float, float]:
    """Train one run, and return the exact cost of its mean action and the expected cost of its policy before clipping.

    A diverged run has infinite costs.
    """
    env = gym.make(env_id)
    algorithm: type = ALGORITHMS[algo].algorithm
    model = algorithm("LinearPolicy", env, learning_rate, noise_std=noise_std, seed=seed, **_PAPER_RULE)
    try:
        model.learn(N_STEPS)
    except DivergenceError:
        return np.inf, np.inf
    observation, _ = env.reset()
    cost = -float(env.step(model.predict(observation, deterministic=True)[0])[1])
    if not model.policy.log_std_name:
        return cost, cost
    std = MAX_ABS_ACTION * noise_std * np.exp(model.policy.outputs(model.policy.log_std_name, observation).item())
    return cost, cost + float(std**2 * env.get_wrapper_attr("compiled_spec").dynamics.cost_matrix.trace())


def measure_point(env_id: str, algo: str, noise_std: float) -> dict[str, object]:
    """Tune the learning rate at `noise_std`, and return it with the two costs of each reported seed."""

    def compute_tuning_cost(learning_rate: float) -> float:
        seeds = range(FIRST_TUNING_SEED, FIRST_TUNING_SEED + N_TUNING_SEEDS)
        return float(np.prod([measure_costs(env_id, algo, noise_std, learning_rate, seed)[0] for seed in seeds]))

    learning_rate = min(LEARNING_RATES, key=compute_tuning_cost)
    costs = [measure_costs(env_id, algo, noise_std, learning_rate, seed) for seed in range(N_SEEDS)]
    return {"env": env_id, "algo": algo, "noise_std": noise_std, "learning_rate": learning_rate, "costs": costs}


def read_points(directory: Path) -> list[dict]:
    """Return the stored results of `measure_point`."""
    path = directory / FILE_NAME
    return json.loads(path.read_bytes()) if path.exists() else []


def measure_sweep(env_ids: list[str], directory: Path) -> None:
    """Measure the points of `env_ids` that `directory` lacks, and store each as soon as it is known."""
    points = read_points(directory)
    measured = {(point["env"], point["algo"], point["noise_std"]) for point in points}
    for key in itertools.product(env_ids, ALGOS, NOISE_STDS):
        if key not in measured:
            points.append(measure_point(*key))
            with archive.atomic_write(directory / FILE_NAME) as file:
                file.write(json.dumps(points).encode() + b"\n")


def plot_sweep(points: list[dict], path: Path) -> None:
    """Plot the costs of `points` against their noise in the env's units, in one subplot per env."""
    env_ids = list(dict.fromkeys(point["env"] for point in points))
    figure, axes = plots.create_subplots(len(env_ids))
    for (ax, env_id), algo in itertools.product(zip(axes, env_ids, strict=True), ALGOS):
        if not (selected := [point for point in points if (point["env"], point["algo"]) == (env_id, algo)]):
            continue
        stds, color = [MAX_ABS_ACTION * point["noise_std"] for point in selected], styles.ALGO_COLORS[algo]
        costs = np.array([point["costs"] for point in selected])  # shape (n_stds, n_seeds, 2)
        mean_action_costs, expected_costs = np.exp(np.log(costs).mean(axis=1)).T
        ax.plot(stds, mean_action_costs, "o-", color=color, markersize=3, label=f"{algo}, mean action")
        ax.fill_between(stds, costs[..., 0].min(axis=1), costs[..., 0].max(axis=1), color=color, alpha=0.12, lw=0)
        if (expected_costs != mean_action_costs).any():
            ax.plot(stds, expected_costs, ":", color=color, label=f"{algo}, expected cost")
        ax.set(title=env_id, xlabel="standard deviation of the noise", ylabel="cost", xscale="log", yscale="log")
    plots.save_figure(figure, path)
