"""Chooses the transitions of a minibatch and extends each to n steps. It never reads an observation."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from sb3_dpg.jit.compilation import compile_kernel, kernel


class ReplayBatch(NamedTuple):
    """A minibatch, as NumPy arrays or as tensors. Observations of a Dict space are dicts of them."""

    observations: Any
    actions: Any
    """Shape (batch_size, action_dim), in [-1, 1]."""
    rewards: Any
    """Discounted sums of up to `n_steps` rewards, shape (batch_size,)."""
    next_observations: Any
    discounts: Any
    """The factor on the next observation's value, shape (batch_size,). It is 0 where the episode terminated."""


class SampleIndices(NamedTuple):
    """The location of a minibatch in the storage. A flat index is `pos * n_envs + env_index`."""

    flat_indices: Any
    """Each step's transition, shape (n_steps, batch_size). The last one repeats if fewer steps follow."""
    reward_weights: Any
    """The discount on each step's reward, or 0 for a repeated one, shape (n_steps, batch_size)."""
    discounts: Any
    """As in `ReplayBatch`."""

    def sum_rewards(self, rewards: Any) -> Any:
        """Return the n-step sums, shape (batch_size,), of the `rewards` at `flat_indices`."""
        return rewards[0] if len(rewards) == 1 else (rewards * self.reward_weights).sum(0)


def sample_flat_indices(
    rng: np.random.Generator, batch_size: int, n_rows: int, n_envs: int, last_pos: int, recency: float
) -> np.ndarray:
    """Sample `batch_size` flat indices from `n_rows` filled rows, of which `last_pos` is the newest.

    A transition's age is floor(n_rows * u ** recency) with u ~ U[0, 1), so recency=1 is uniform sampling.
    """
    if recency == 1:
        return rng.integers(n_rows * n_envs, size=batch_size)
    age_samples, env_samples = rng.random((2, batch_size))
    positions = (last_pos - (n_rows * age_samples**recency).astype(np.int64)) % n_rows
    return positions * n_envs + (n_envs * env_samples).astype(np.int64)


@kernel
def _extend_to_n_steps(
    dones: np.ndarray,
    timeouts: np.ndarray,
    links: np.ndarray,
    last_pos: int,
    max_age: float,
    gamma: float,
    flat_indices: np.ndarray,
    weights: np.ndarray,
) -> None:
    n_steps, n_envs = len(flat_indices), dones.shape[1]
    for sample in range(flat_indices.shape[1]):
        (pos, env_index), discount, continues = divmod(flat_indices[0, sample], n_envs), 1.0, True
        max_steps = n_steps if (last_pos - pos) % len(dones) < max_age else 1
        for step in range(n_steps):
            flat_indices[step, sample] = pos * n_envs + env_index
            weights[step, sample] = discount if continues else 0.0
            if continues:
                discount *= gamma
                continues = dones[pos, env_index] == 0 and pos != last_pos and step + 1 < max_steps
                continues = continues and links[pos, env_index]
            if continues:
                pos = pos + 1 if pos + 1 < len(dones) else 0
        terminated = dones[pos, env_index] != 0 and timeouts[pos, env_index] == 0
        weights[n_steps, sample] = 0.0 if terminated else discount


@functools.cache
def _compile_n_step_kernel() -> Callable[..., None]:
    matrix = np.zeros((1, 1), np.float32)
    return compile_kernel(
        _extend_to_n_steps, matrix, matrix, np.zeros((1, 1), bool), 0, 0.0, 0.0, np.zeros((1, 1), np.int64), matrix
    )


def compute_n_step_indices(
    first_indices: np.ndarray,
    dones: np.ndarray,
    timeouts: np.ndarray,
    links: np.ndarray,
    last_pos: int,
    gamma: float,
    n_steps: int,
    max_age: float,
) -> SampleIndices:
    """Follow each of `first_indices` for `n_steps`, stopping at the end of its episode or at the row `last_pos`.

    :param dones: Float32 flags of shape (buffer_size, n_envs), as is `timeouts`.
    :param links: Whether each transition's next observation is the following row's. A chain also stops where not.
    :param max_age: A transition that is this many rows before `last_pos`, or more, is not extended.
    """
    flat_indices = np.empty((n_steps, len(first_indices)), np.int64)
    weights = np.empty((n_steps + 1, len(first_indices)), np.float32)
    flat_indices[0] = first_indices
    _compile_n_step_kernel()(dones, timeouts, links, last_pos, float(max_age), float(gamma), flat_indices, weights)
    return SampleIndices(flat_indices, weights[:-1], weights[-1])
