"""Wide, temporally correlated exploration noise, for as long as the rewards say nothing about the state."""

import math

import numpy as np

from sb3_dpg.buffers.replay import DPGReplayBuffer

WINDOW_SIZE = 500
"""The number of consecutive transitions that are tested together."""
N_REQUIRED_WINDOWS = 10
"""After this many informative windows, the critic has enough examples of the reward to lead the actor there."""
AR_COEFFICIENTS = np.array([0, 0.75, 0.94, 0.98])[:, None]
"""The sum of these AR(1) processes is about pink, so it suits a wide range of time steps."""

_TOLERANCE = 1e-5  # relative, above the rounding errors of float32


def is_informative(actions: np.ndarray, rewards: np.ndarray) -> bool:
    """Return whether `rewards`, shape (n,), are more than a constant plus a cost of each component of `actions`."""
    actions = actions.astype(np.float64)
    features = np.column_stack([np.ones(len(actions)), actions, actions**2, abs(actions)])
    if 2 * features.shape[1] > len(features):  # too few rows to test the fit
        return bool(np.ptp(rewards))
    residuals = rewards - features @ np.linalg.lstsq(features, rewards, rcond=None)[0]
    return bool(abs(residuals).max() > _TOLERANCE * abs(rewards).max())


def update_window_counts(counts: np.ndarray, buffer: DPGReplayBuffer) -> None:
    """If `buffer` has just completed a window, count it in `counts`: at index 1 if it is informative, else at 0."""
    n_rows = math.ceil(WINDOW_SIZE / buffer.n_envs)
    if counts[1] >= N_REQUIRED_WINDOWS or buffer.pos == 0 or buffer.pos % n_rows:
        return
    storage, rows = buffer.storage, slice(buffer.pos - n_rows, buffer.pos)
    actions, rewards = storage.actions[rows].reshape(n_rows * buffer.n_envs, -1), storage.rewards[rows].ravel()
    counts[int(buffer.has_termination(rows) or is_informative(actions, rewards))] += 1


def is_reward_sparse(counts: np.ndarray) -> bool:
    """Return whether the `counts` of `update_window_counts` call for wide exploration."""
    return bool(counts[0] > 0 and counts[1] < N_REQUIRED_WINDOWS)


def advance_pink_noise(processes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Advance `processes`, shape (n_envs, len(AR_COEFFICIENTS), action_dim), and return their sum with variance 1."""
    processes *= AR_COEFFICIENTS
    processes += np.sqrt(1 - AR_COEFFICIENTS**2) * rng.standard_normal(processes.shape)
    return processes.sum(1) / math.sqrt(len(AR_COEFFICIENTS))
