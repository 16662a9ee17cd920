"""Transitions in host memory, in SB3's layout: every array has the leading shape (buffer_size, n_envs)."""

import collections
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import get_obs_shape, is_image_space

from sb3_dpg.buffers.dataset import Transitions
from sb3_dpg.common.observations import as_dict

_TRANSITIONS_PER_CHUNK = 4096
_MAX_RECENT_POSITIONS = 4096


class SharedNextObservations:
    """Next observations that are read from the following row of `observations`.

    `boundary_observations` holds, by flat index, those that differ from it: at episode ends and in the newest row.
    """

    def __init__(self, observations: np.ndarray) -> None:
        self.observations = observations
        self.boundary_observations: dict[int, np.ndarray] = {}

    def __setitem__(self, pos: int, next_observations: np.ndarray) -> None:
        """Store one row. `observations[pos]` must have been written first."""
        buffer_size, n_envs = self.observations.shape[:2]
        for env_index, observation in enumerate(next_observations):
            previous_index = (pos - 1) % buffer_size * n_envs + env_index
            previous = self.boundary_observations.get(previous_index)
            if previous is not None and np.array_equal(previous, self.observations[pos, env_index]):
                del self.boundary_observations[previous_index]
            self.boundary_observations[pos * n_envs + env_index] = np.array(observation, self.observations.dtype)

    def __getitem__(self, index: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
        positions, env_indices = index
        return take_transitions(self, positions * self.observations.shape[1] + env_indices)

    def get_next_indices(self, flat_indices: np.ndarray) -> tuple[np.ndarray, dict[int, np.ndarray]]:
        """Return the flat indices of the following rows, and the boundary observations by index in the batch."""
        (buffer_size, n_envs), boundaries = self.observations.shape[:2], self.boundary_observations
        overrides = {
            sample: boundaries[index] for sample, index in enumerate(flat_indices.tolist()) if index in boundaries
        }
        return (flat_indices + n_envs) % (buffer_size * n_envs), overrides


def merge_env_axis(array: np.ndarray) -> np.ndarray:
    """Return a view of shape (n_rows * n_envs, ...), which flat indices address."""
    return array.reshape(array.shape[0] * array.shape[1], *array.shape[2:])


def take_transitions(array: np.ndarray | SharedNextObservations, flat_indices: np.ndarray) -> np.ndarray:
    """Return a copy of the entries at `flat_indices`."""
    if not isinstance(array, SharedNextObservations):
        return merge_env_axis(array).take(flat_indices, 0)
    next_indices, overrides = array.get_next_indices(flat_indices)
    observations = take_transitions(array.observations, next_indices)
    for sample, observation in overrides.items():
        observations[sample] = observation
    return observations


class HostStorage:
    """The arrays of a replay buffer. Observations are dicts by key, with the key None unless the space is a Dict.

    :param share_next_observations: Store every observation once, as images always are.
    """

    def __init__(
        self,
        buffer_size: int,
        n_envs: int,
        observation_space: spaces.Space,
        action_dim: int,
        share_next_observations: bool,
    ) -> None:
        self.observations: dict[Any, np.ndarray] = {}
        self.next_observations: dict[Any, Any] = {}
        for key, space in as_dict(observation_space).items():
            shape: Any = (buffer_size, n_envs, *get_obs_shape(space))
            self.observations[key] = np.zeros(shape, space.dtype)
            if share_next_observations or is_image_space(space):
                self.next_observations[key] = SharedNextObservations(self.observations[key])
            else:
                self.next_observations[key] = np.zeros(shape, space.dtype)
        self.actions = np.zeros((buffer_size, n_envs, action_dim), np.float32)
        self.rewards, self.dones, self.timeouts = (np.zeros((buffer_size, n_envs), np.float32) for _ in range(3))
        self.n_writes = 0
        self.recent_positions: collections.deque[int] = collections.deque(maxlen=_MAX_RECENT_POSITIONS)
        """The positions of the latest of those writes, from which a copy on a device stays up to date."""
        self.links = np.zeros((buffer_size, n_envs), bool)
        """Whether a transition's next observation is the following row's observation."""
        self.is_exposed = False
        """Whether a user has had access to the arrays, and so may edit them at any time."""

    def update_links(self, flat_indices: np.ndarray) -> None:
        """Recompute `links` at `flat_indices` from the observations."""
        for start in range(0, len(flat_indices), _TRANSITIONS_PER_CHUNK):
            indices = flat_indices[start : start + _TRANSITIONS_PER_CHUNK]
            next_indices, links = (indices + self.links.shape[1]) % self.links.size, np.ones(len(indices), bool)
            for key, next_observations in self.next_observations.items():
                if isinstance(next_observations, SharedNextObservations):
                    links &= [index not in next_observations.boundary_observations for index in indices.tolist()]
                else:
                    next_rows = take_transitions(self.observations[key], next_indices)
                    links &= (
                        (take_transitions(next_observations, indices) == next_rows).reshape(len(indices), -1).all(1)
                    )
            self.links.put(indices, links)

    def _link_row(self, pos: int) -> None:
        """Update `links` for the row before `pos`. Comparing whole rows first keeps the usual case fast."""
        self.links[pos - 1], self.links[pos] = True, False
        for key, next_observations in self.next_observations.items():
            is_shared = isinstance(next_observations, SharedNextObservations)
            if is_shared or next_observations[pos - 1].tobytes() != self.observations[key][pos].tobytes():
                buffer_size, n_envs = self.links.shape
                self.update_links((pos - 1) % buffer_size * n_envs + np.arange(n_envs))
                return

    def write_rows(self, positions: np.ndarray, rows: Transitions) -> None:
        """Store vector steps at consecutive, distinct `positions`. Arrays have the leading shape (n_rows, n_envs)."""
        for key, array in self.observations.items():
            shape, next_array = (len(positions), *array.shape[1:]), self.next_observations[key]
            array[positions] = rows.observations[key].reshape(shape)
            if isinstance(next_array, SharedNextObservations):
                for pos, row in zip(positions.tolist(), rows.next_observations[key].reshape(shape), strict=True):
                    next_array[pos] = row
            else:
                next_array[positions] = rows.next_observations[key].reshape(shape)
        for name in ("actions", "rewards", "dones", "timeouts"):
            getattr(self, name)[positions] = getattr(rows, name)
        n_envs = self.links.shape[1]
        self.update_links(((positions[0] - 1) * n_envs + np.arange(len(positions) * n_envs)) % self.links.size)
        self.links[positions[-1]] = False
        self.n_writes += len(positions)
        self.recent_positions.extend(positions[-_MAX_RECENT_POSITIONS:].tolist())

    def write_row(
        self, pos: int, obs: Any, next_obs: Any, actions: Any, rewards: Any, dones: Any, timeouts: Any
    ) -> None:
        """Store one vector step at `pos`. Each argument has one entry per env."""
        for key, array in self.observations.items():
            array[pos] = np.asarray(as_dict(obs)[key]).reshape(array.shape[1:])
            self.next_observations[key][pos] = np.asarray(as_dict(next_obs)[key]).reshape(array.shape[1:])
        self.actions[pos] = np.asarray(actions).reshape(self.actions.shape[1:])
        self.rewards[pos], self.dones[pos], self.timeouts[pos] = rewards, dones, timeouts
        self._link_row(pos)
        self.n_writes += 1
        self.recent_positions.append(pos)
