"""Copies SB3's standard buffers, and samples from those that offer only its `sample` method, such as HER's."""

from typing import Any

import numpy as np
from stable_baselines3.common.buffers import DictReplayBuffer, NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.vec_env import VecNormalize

from sb3_dpg.buffers.dataset import Transitions
from sb3_dpg.buffers.replay import DPGReplayBuffer
from sb3_dpg.buffers.sampling import ReplayBatch
from sb3_dpg.common.observations import as_dict, find_invalid_row, from_dict
from sb3_dpg.common.rng import fork_numpy_rng

STANDARD_BUFFER_CLASSES = (ReplayBuffer, DictReplayBuffer, NStepReplayBuffer)
"""SB3's buffers that hold only what a `DPGReplayBuffer` does."""
_ROWS_PER_CHUNK = 4096


def copy_sb3_buffer(source: Any, destination: DPGReplayBuffer) -> None:
    """Add the transitions of one of `STANDARD_BUFFER_CLASSES` to `destination`, oldest first."""
    n_rows = source.size()
    if source.optimize_memory_usage and source.full:  # the oldest observation has been overwritten
        n_rows -= 1
    observations = as_dict(source.observations)
    all_positions = np.arange(source.pos - min(n_rows, destination.buffer_size), source.pos) % len(source.rewards)
    for start in range(0, len(all_positions), _ROWS_PER_CHUNK):
        positions = all_positions[start : start + _ROWS_PER_CHUNK]
        if source.optimize_memory_usage:
            next_obs = {key: array[(positions + 1) % len(array)] for key, array in observations.items()}
        else:
            next_obs = {key: array[positions] for key, array in as_dict(source.next_observations).items()}
        obs = {key: array[positions] for key, array in observations.items()}
        actions, rewards = source.actions[positions], source.rewards[positions]
        values = {"observation": obs, "next observation": next_obs, "action": actions, "reward": rewards}
        for name, value in values.items():
            for invalid in filter(None, map(find_invalid_row, as_dict(value).values())):
                raise ValueError(f"The {name} in row {positions[invalid[0]]} of SB3's replay buffer is {invalid[1]}")
        flags = source.dones[positions] != 0, source.timeouts[positions] != 0
        destination.add_rows(Transitions(obs, next_obs, actions, rewards, *flags))


def sample_sb3_buffer(
    buffer: Any, rng: np.random.Generator, batch_size: int, gamma: float, normalizer: VecNormalize | None
) -> ReplayBatch:
    """Call `buffer.sample` with `rng` as the global generator, and return its samples as NumPy arrays."""
    with fork_numpy_rng(rng):
        samples = buffer.sample(batch_size, env=normalizer)
    obs, next_obs = (
        {key: tensor.numpy(force=True) for key, tensor in as_dict(observations).items()}
        for observations in (samples.observations, samples.next_observations)
    )
    discounts = (1 - samples.dones) * (gamma if getattr(samples, "discounts", None) is None else samples.discounts)
    actions, rewards, discounts = (
        tensor.float().numpy(force=True) for tensor in (samples.actions, samples.rewards, discounts)
    )
    for name, array in [("reward", rewards), *(("observation", array) for array in obs.values())]:
        if array.dtype.kind == "f" and not np.isfinite(array).all():
            raise ValueError(f"{type(buffer).__name__}.sample returned a {name} that is not finite")
    return ReplayBatch(from_dict(obs), actions, rewards.ravel(), from_dict(next_obs), discounts.ravel())
