"""Logs and evaluates a controller, which is any function from an observation to an action."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

Controller = Callable[[np.ndarray], np.ndarray]
_DATASET_KEYS = ("observations", "actions", "rewards", "next_observations", "terminals", "timeouts")
_FIRST_EVALUATION_SEED = 10_000


def _stack_rows(rows: Any) -> Any:
    if isinstance(rows[0], dict):
        return {key: np.array([row[key] for row in rows]) for key in rows[0]}
    return np.array(rows)


def collect_dataset(
    env: gym.Env, controller: Controller, n_transitions: int, noise_std: float, seed: int
) -> dict[str, Any]:
    """Return transitions under D4RL's keys. `noise_std` is in normalized action units ([-1, 1])."""
    space: Any = env.action_space
    rng, rows, observation = np.random.default_rng([seed, 1]), [], env.reset(seed=seed)[0]
    for noise in rng.normal(0, noise_std * (space.high - space.low) / 2, (n_transitions, *space.shape)):
        action = (controller(observation).clip(space.low, space.high) + noise).clip(space.low, space.high)
        next_observation, reward, terminated, truncated, _ = env.step(action := action.astype(space.dtype))
        rows.append((observation, action, reward, next_observation, terminated, truncated))
        observation = env.reset()[0] if terminated or truncated else next_observation
    return dict(zip(_DATASET_KEYS, map(_stack_rows, zip(*rows, strict=True)), strict=True))


def compute_mean_return(env: gym.Env, controller: Controller, n_episodes: int) -> float:
    """Return the mean return without action noise. Every call uses the same episode seeds."""
    space: Any = env.action_space
    total_reward = 0.0
    for episode in range(n_episodes):
        observation, is_done = env.reset(seed=_FIRST_EVALUATION_SEED + episode)[0], False
        while not is_done:
            action = controller(observation).clip(space.low, space.high)
            observation, reward, terminated, truncated, _ = env.step(action)
            total_reward, is_done = total_reward + float(reward), terminated or truncated
    return total_reward / n_episodes
