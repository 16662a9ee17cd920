"""The default replay buffer: SB3's interface over lazily allocated storage, with n-step returns."""

import functools
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.buffers import BaseBuffer, ReplayBuffer
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples
from stable_baselines3.common.vec_env import VecNormalize

from sb3_dpg.buffers.dataset import Transitions
from sb3_dpg.buffers.sampling import ReplayBatch, SampleIndices, compute_n_step_indices, sample_flat_indices
from sb3_dpg.buffers.storage import HostStorage, take_transitions
from sb3_dpg.common.errors import check_memory
from sb3_dpg.common.observations import as_dict, find_invalid_row, from_dict


def _expose_array(name: str) -> Any:
    """Return a property that gives one of the storage's arrays SB3's attribute name."""

    def get_array(buffer: "DPGReplayBuffer") -> Any:
        buffer.storage.is_exposed = True
        array = getattr(buffer.storage, name)
        return from_dict(array) if isinstance(array, dict) else array

    def set_array(buffer: "DPGReplayBuffer", array: Any) -> None:
        buffer.storage.is_exposed = True
        if name in ("dones", "timeouts"):
            array = np.ascontiguousarray(array, np.float32)
        setattr(buffer.storage, name, as_dict(array) if isinstance(getattr(buffer.storage, name), dict) else array)

    return property(get_array, set_array)


class DPGReplayBuffer(ReplayBuffer):
    """A replay buffer for Box and Dict observations that takes the arguments of SB3's `ReplayBuffer`.

    :param optimize_memory_usage: Store every observation once, as images always are.
    """

    observations = _expose_array("observations")
    next_observations = _expose_array("next_observations")
    actions = _expose_array("actions")
    rewards = _expose_array("rewards")
    dones = _expose_array("dones")
    timeouts = _expose_array("timeouts")

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        device: torch.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
    ) -> None:
        BaseBuffer.__init__(self, max(buffer_size // n_envs, 1), observation_space, action_space, device, n_envs)
        self.optimize_memory_usage = optimize_memory_usage
        self.handle_timeout_termination = handle_timeout_termination

    @functools.cached_property
    def storage(self) -> HostStorage:
        """The arrays, allocated on first access."""
        arguments = (self.observation_space, self.action_dim, self.optimize_memory_usage)
        check_buffer_memory(self.buffer_size * self.n_envs, *arguments, True)
        return HostStorage(self.buffer_size, self.n_envs, *arguments)

    def add(
        self,
        obs: Any,
        next_obs: Any,
        action: np.ndarray,
        reward: np.ndarray,
        done: np.ndarray,
        infos: list[dict[str, Any]],
    ) -> None:
        """Store one vector step, after checking that its values are finite."""
        values = {"observation": obs, "next observation": next_obs, "action": action, "reward": reward}
        for name, value in values.items():
            for array in as_dict(value).values():
                if invalid := find_invalid_row(np.atleast_1d(array)):
                    raise ValueError(f"The {name} passed to the replay buffer is {invalid[1]}")
        self.add_unchecked(obs, next_obs, action, reward, done, infos)

    def extend(  # type: ignore[override]
        self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, infos: Any = None
    ) -> None:
        """Call `add` for each index of the arguments' first axis.

        :param obs: For a Dict space, a sequence of dicts or a dict of arrays, as is `next_obs`.
        :param infos: One list of dicts per vector step. With None, no episode is marked as truncated.
        """
        obs, next_obs = (
            [dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True)]
            if isinstance(batch, dict)
            else batch
            for batch in (obs, next_obs)
        )
        super().extend(obs, next_obs, action, reward, done, [[{}] * self.n_envs] * len(obs) if infos is None else infos)

    def add_unchecked(
        self,
        obs: Any,
        next_obs: Any,
        action: np.ndarray,
        reward: np.ndarray,
        done: np.ndarray,
        infos: list[dict[str, Any]],
    ) -> None:
        """Store one vector step whose values are known to be finite."""
        timeouts = self.handle_timeout_termination and [info.get("TimeLimit.truncated", False) for info in infos]
        self.storage.write_row(self.pos, obs, next_obs, action, reward, done, timeouts)
        self.full = self.full or self.pos + 1 == self.buffer_size
        self.pos = (self.pos + 1) % self.buffer_size

    def add_rows(self, rows: Transitions) -> None:
        """Store up to `buffer_size` vector steps at once. Their values must be finite."""
        n_rows = len(rows.rewards)
        rows = rows._replace(timeouts=rows.timeouts & self.handle_timeout_termination)
        self.storage.write_rows((self.pos + np.arange(n_rows)) % self.buffer_size, rows)
        self.full = self.full or self.pos + n_rows >= self.buffer_size
        self.pos = (self.pos + n_rows) % self.buffer_size

    def has_termination(self, rows: int | slice) -> bool:
        """Return whether an episode terminated, and was not only truncated, in `rows`."""
        return bool((self.storage.dones[rows] > self.storage.timeouts[rows]).any())

    def sample_indices(
        self,
        rng: np.random.Generator,
        batch_size: int,
        gamma: float,
        n_steps: int = 1,
        recency: float = 1.0,
        n_step_fraction: float = 1.0,
    ) -> SampleIndices:
        """Choose `batch_size` transitions. See `sample_flat_indices` for `recency`.

        Those in the newest `n_step_fraction` of the buffer have up to `n_steps` steps, and the others one.
        """
        if self.size() == 0:
            raise ValueError("The replay buffer is empty: collect or load transitions before training")
        last_pos = (self.pos - 1) % self.buffer_size
        first_indices = sample_flat_indices(rng, batch_size, self.size(), self.n_envs, last_pos, recency)
        storage = self.storage
        if storage.is_exposed and n_steps > 1:
            chains = first_indices + self.n_envs * np.arange(n_steps - 1)[:, None]
            storage.update_links(chains.ravel() % storage.links.size)
        return compute_n_step_indices(
            first_indices,
            storage.dones,
            storage.timeouts,
            storage.links,
            last_pos,
            gamma,
            n_steps,
            n_step_fraction * self.size(),
        )

    def gather_batch(self, indices: SampleIndices, normalizer: VecNormalize | None = None) -> ReplayBatch:
        """Return the transitions at `indices` as NumPy arrays, normalized by `normalizer` if given."""
        storage, flat_indices = self.storage, indices.flat_indices
        return ReplayBatch(
            observations=self._gather_observations(storage.observations, flat_indices[0], normalizer),
            actions=take_transitions(storage.actions, flat_indices[0]),
            rewards=indices.sum_rewards(self._normalize_reward(storage.rewards.take(flat_indices), normalizer)),
            next_observations=self._gather_observations(storage.next_observations, flat_indices[-1], normalizer),
            discounts=indices.discounts,
        )

    def _gather_observations(
        self, arrays: dict[Any, Any], flat_indices: np.ndarray, normalizer: VecNormalize | None
    ) -> Any:
        observations = {key: take_transitions(array, flat_indices) for key, array in arrays.items()}
        return self._normalize_obs(from_dict(observations), normalizer)

    def sample_batch(
        self,
        rng: np.random.Generator,
        batch_size: int,
        gamma: float,
        n_steps: int = 1,
        normalizer: VecNormalize | None = None,
        recency: float = 1.0,
    ) -> ReplayBatch:
        """Return `gather_batch` of `sample_indices`."""
        return self.gather_batch(self.sample_indices(rng, batch_size, gamma, n_steps, recency), normalizer)

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> Any:
        """Sample one-step transitions in SB3's format, seeded by the global generator as in SB3."""
        batch = self.sample_batch(np.random.default_rng(np.random.randint(2**31)), batch_size, 1.0, 1, env)
        obs, next_obs = (
            {key: self.to_torch(array) for key, array in as_dict(observations).items()}
            for observations in (batch.observations, batch.next_observations)
        )
        samples_class: Any = ReplayBufferSamples if None in obs else DictReplayBufferSamples
        return samples_class(
            observations=from_dict(obs),
            actions=self.to_torch(batch.actions),
            next_observations=from_dict(next_obs),
            dones=self.to_torch(1 - batch.discounts[:, None]),
            rewards=self.to_torch(batch.rewards[:, None]),
        )


def check_buffer_memory(
    n_transitions: int, observation_space: spaces.Space, action_dim: int, share_all: bool, share_images: bool
) -> None:
    """Raise a ValueError if a buffer of `n_transitions` would exceed the available memory.

    :param share_all: Whether every observation is stored once, rather than also as a next observation.
    :param share_images: Whether images are.
    """
    bytes_per_transition = 4 * (action_dim + 3)  # reward, done and timeout
    for space in as_dict(observation_space).values():
        n_copies = 1 if share_all or (share_images and is_image_space(space)) else 2
        bytes_per_transition += n_copies * int(np.prod(space.shape)) * space.dtype.itemsize
    description = f"A replay buffer of {n_transitions:,} transitions"
    check_memory(description, n_transitions * bytes_per_transition, "Lower buffer_size.")


def truncate_last_trajectory(buffer: ReplayBuffer, current_obs: Any = None) -> None:
    """Mark the unfinished episodes in the newest row of any buffer as truncated.

    :param current_obs: The envs' raw observations. If the newest row leads to exactly these, nothing is marked.
    """
    if buffer.size() == 0:
        return
    arrays: Any = buffer.storage if isinstance(buffer, DPGReplayBuffer) else buffer
    last_pos, env_indices = (buffer.pos - 1) % buffer.buffer_size, np.arange(buffer.n_envs)
    is_unfinished, has_next_observations = arrays.dones[last_pos] == 0, hasattr(arrays, "next_observations")
    if current_obs is not None and has_next_observations:
        index = (np.full_like(env_indices, last_pos), env_indices)
        if all(
            np.array_equal(array[index][is_unfinished].ravel(), as_dict(current_obs)[key][is_unfinished].ravel())
            for key, array in as_dict(arrays.next_observations).items()
        ):
            return
    if hasattr(buffer, "truncate_last_trajectory"):
        buffer.truncate_last_trajectory()
    elif has_next_observations:
        arrays.dones[last_pos, is_unfinished] = arrays.timeouts[last_pos, is_unfinished] = 1
    else:  # SB3's optimize_memory_usage layout is about to overwrite these next observations
        arrays.dones[last_pos, is_unfinished] = 1


def _ends_with_rows(buffer: ReplayBuffer, rows: Transitions) -> bool:
    """Return whether the newest rows of any buffer have the observations, actions and rewards of `rows`."""
    if buffer.size() < len(rows.rewards):
        return False
    arrays: Any = buffer.storage if isinstance(buffer, DPGReplayBuffer) else buffer
    positions = np.arange(buffer.pos - len(rows.rewards), buffer.pos)
    pairs = [(arrays.rewards, rows.rewards), (arrays.actions, rows.actions)]
    pairs += [(array, rows.observations[key]) for key, array in as_dict(arrays.observations).items()]
    return all(np.array_equal(stored[positions].ravel(), values.ravel()) for stored, values in pairs)


def append_dataset(buffer: ReplayBuffer, transitions: Transitions) -> None:
    """Add `transitions` to any buffer, in one run of consecutive rows per env, unless it already ends with them.

    If their number is not a multiple of `n_envs`, the first few are repeated.
    """
    n_transitions, n_envs = len(transitions.rewards), buffer.n_envs
    n_rows = -(-n_transitions // n_envs)
    if n_rows > buffer.buffer_size:
        raise ValueError(
            f"dataset has {n_transitions:,} transitions, so buffer_size must be >= {n_rows * n_envs}, "
            f"got buffer_size={buffer.buffer_size * n_envs}"
        )
    rows = transitions.select_segments(np.arange(n_envs * n_rows).reshape(n_envs, n_rows).T % n_transitions)
    if _ends_with_rows(buffer, rows):
        return
    truncate_last_trajectory(buffer)
    if type(buffer) is DPGReplayBuffer:
        buffer.add_rows(rows)
        return
    for index in range(n_rows):
        obs, next_obs = (from_dict({key: array[index] for key, array in arrays.items()}) for arrays in rows[:2])
        infos = [{"TimeLimit.truncated": is_timeout} for is_timeout in rows.timeouts[index].tolist()]
        buffer.add(obs, next_obs, rows.actions[index], rows.rewards[index], rows.dones[index], infos)
