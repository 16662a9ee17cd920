"""A copy of a replay buffer's observations, actions and rewards in a GPU's memory."""

import itertools
from typing import Any, NamedTuple

import numpy as np
import torch

from sb3_dpg.buffers.replay import DPGReplayBuffer
from sb3_dpg.buffers.sampling import ReplayBatch, SampleIndices
from sb3_dpg.buffers.storage import HostStorage, SharedNextObservations, merge_env_axis
from sb3_dpg.common.observations import from_dict

_MAX_STAGED_BYTES = 2**18
_BYTES_PER_COPY = 2**26


class DeviceSample(NamedTuple):
    """All that the device needs to build a minibatch. Its shapes are static, so a CUDA graph can read it."""

    indices: SampleIndices
    next_indices: dict[Any, Any]
    """By observation key, the flat indices of next observations that are stored among the observations."""
    new_indices: Any
    new_transitions: dict[Any, Any]
    """The most recently written transitions, to be stored at the flat indices `new_indices`."""


def _get_mirrored_arrays(storage: HostStorage) -> dict[Any, np.ndarray]:
    arrays: dict[Any, np.ndarray] = {"actions": storage.actions, "rewards": storage.rewards}
    for key, observations in storage.observations.items():
        arrays["observations", key] = observations
        if not isinstance(storage.next_observations[key], SharedNextObservations):
            arrays["next_observations", key] = storage.next_observations[key]
    return {name: merge_env_axis(array) for name, array in arrays.items()}


def can_mirror(storage: HostStorage, device: torch.device) -> bool:
    """Return whether a copy of `storage` would take at most half of the free memory on `device`."""
    arrays = _get_mirrored_arrays(storage).values()
    # Torch cannot index the wider unsigned types.
    if device.type != "cuda" or any(array.dtype.kind == "u" and array.itemsize > 1 for array in arrays):
        return False
    free_bytes = (
        torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    )
    return sum(array.nbytes for array in arrays) <= free_bytes / 2


class DeviceStorage:
    """Follows the rows that `buffer` writes. The host's arrays remain the ones that are saved and that users see."""

    def __init__(self, buffer: DPGReplayBuffer, batch_size: int, device: torch.device) -> None:
        self._buffer, self._host, self._device = buffer, buffer.storage, device
        self._arrays = _get_mirrored_arrays(self._host)
        self._n_transitions = buffer.buffer_size * buffer.n_envs
        # The extra rows receive the boundary observations of one batch.
        self._tensors = {
            name: torch.zeros(
                (self._n_transitions + batch_size, *array.shape[1:]),
                dtype=torch.from_numpy(array[:0]).dtype,
                device=device,
            )
            for name, array in self._arrays.items()
        }
        self._bytes_per_row = buffer.n_envs * sum(array[:1].nbytes for array in self._arrays.values())
        self._n_staged_rows, self._n_synced_writes = 1, self._host.n_writes
        self._copy_rows(np.arange(buffer.size()))

    def _to_flat_indices(self, positions: Any) -> np.ndarray:
        n_envs = self._buffer.n_envs
        return np.add.outer(np.multiply(positions, n_envs), np.arange(n_envs)).ravel()

    def _copy_rows(self, positions: np.ndarray) -> None:
        for chunk in np.array_split(positions, len(positions) * self._bytes_per_row // _BYTES_PER_COPY + 1):
            flat_indices = self._to_flat_indices(chunk)
            device_indices = torch.as_tensor(flat_indices, device=self._device)
            for name, array in self._arrays.items():
                self._tensors[name].index_copy_(
                    0, device_indices, torch.as_tensor(array[flat_indices], device=self._device)
                )

    def _get_positions_to_stage(self) -> list[int]:
        """Return the newest positions, padded to a stable count. Any other unsynced rows are copied at once."""
        recent_positions, n_unsynced = self._host.recent_positions, self._host.n_writes - self._n_synced_writes
        self._n_synced_writes = self._host.n_writes
        if n_unsynced > len(recent_positions):
            self._copy_rows(np.arange(self._buffer.size()))
        elif n_unsynced > self._n_staged_rows:
            if n_unsynced * self._bytes_per_row <= _MAX_STAGED_BYTES:
                self._n_staged_rows = 1 << (n_unsynced - 1).bit_length()
            else:
                self._copy_rows(np.array(recent_positions)[-n_unsynced:])
        return list(
            itertools.islice(itertools.chain(reversed(recent_positions), itertools.repeat(0)), self._n_staged_rows)
        )

    def prepare_sample(self, indices: SampleIndices) -> DeviceSample:
        """Return, as NumPy arrays, what `gather_batch` needs for the transitions at `indices`."""
        next_indices = {}
        for key, next_observations in self._host.next_observations.items():
            if isinstance(next_observations, SharedNextObservations):
                next_indices[key], overrides = next_observations.get_next_indices(indices.flat_indices[-1])
                if overrides:
                    rows = slice(self._n_transitions, self._n_transitions + len(overrides))
                    next_indices[key][list(overrides)] = range(rows.start, rows.stop)
                    destination = self._tensors["observations", key][rows]
                    source = torch.empty(destination.shape, dtype=destination.dtype, pin_memory=destination.is_cuda)
                    np.stack(list(overrides.values()), out=source.numpy())
                    destination.copy_(source, non_blocking=True)
        new_indices = self._to_flat_indices(self._get_positions_to_stage())
        new_transitions = {name: array.take(new_indices, 0) for name, array in self._arrays.items()}
        return DeviceSample(indices, next_indices, new_indices, new_transitions)

    def gather_batch(self, sample: DeviceSample) -> ReplayBatch:
        """Store the new transitions and return the minibatch, from a `sample` whose arrays are on the device."""
        tensors, flat_indices = self._tensors, sample.indices.flat_indices
        for name, values in sample.new_transitions.items():
            tensors[name].index_copy_(0, sample.new_indices, values)
        obs, next_obs = {}, {}
        for key in self._host.observations:
            obs[key] = tensors["observations", key].index_select(0, flat_indices[0])
            if key in sample.next_indices:
                next_obs[key] = tensors["observations", key].index_select(0, sample.next_indices[key])
            else:
                next_obs[key] = tensors["next_observations", key].index_select(0, flat_indices[-1])
        return ReplayBatch(
            observations=from_dict(obs),
            actions=tensors["actions"].index_select(0, flat_indices[0]),
            rewards=sample.indices.sum_rewards(tensors["rewards"].take(flat_indices)),
            next_observations=from_dict(next_obs),
            discounts=sample.indices.discounts,
        )
