"""Reads and validates logged transitions: a mapping with D4RL's keys, or a Minari dataset."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space

from sb3_dpg.common.actions import get_action_bounds
from sb3_dpg.common.observations import as_dict, find_invalid_row

_REQUIRED_KEYS = ("observations", "actions", "rewards", "next_observations", "terminals")
_BOUND_TOLERANCE = 1e-6
"""An action may exceed its bound by this fraction, as a float64 value does when the bound is rounded to float32."""


class Transitions(NamedTuple):
    """Transitions in the replay buffer's units. Every array has the same leading axes, and observations are by key."""

    observations: dict[Any, np.ndarray]
    next_observations: dict[Any, np.ndarray]
    actions: np.ndarray
    """Flattened, in [-1, 1]."""
    rewards: np.ndarray
    dones: np.ndarray
    """Whether the episode ends here, or the following row does not continue it."""
    timeouts: np.ndarray
    """Whether it ends without terminating, so that the value of the next observation counts."""

    def map_arrays(self, function: Callable[[np.ndarray], np.ndarray]) -> "Transitions":
        """Return the transitions with `function` applied to each array."""
        obs, next_obs = ({key: function(array) for key, array in arrays.items()} for arrays in self[:2])
        return Transitions(obs, next_obs, *map(function, self[2:]))  # type: ignore[arg-type]

    def select_segments(self, indices: np.ndarray) -> "Transitions":
        """Return the rows at `indices`, shape (length, n_segments), with each column truncated in its last row."""
        segments = self.map_arrays(lambda array: array[indices])
        segments.timeouts[-1] |= ~segments.dones[-1]
        segments.dones[-1] = True
        return segments


def _convert_minari_dataset(dataset: Any) -> dict[str, Any]:
    """Return a `minari.MinariDataset` under D4RL's keys. Its episodes hold one more observation than actions."""
    episodes = list(dataset.iterate_episodes())
    if not episodes:
        raise ValueError("dataset must have at least one transition, got a Minari dataset without episodes")

    def join_observations(rows: slice) -> Any:
        if isinstance(first := episodes[0].observations, dict):
            return {key: np.concatenate([episode.observations[key][rows] for episode in episodes]) for key in first}
        return np.concatenate([episode.observations[rows] for episode in episodes])

    fields = {"actions": "actions", "rewards": "rewards", "terminals": "terminations", "timeouts": "truncations"}
    arrays = {key: np.concatenate([getattr(episode, name) for episode in episodes]) for key, name in fields.items()}
    return arrays | {"observations": join_observations(np.s_[:-1]), "next_observations": join_observations(np.s_[1:])}


def _convert_to_array(name: str, values: Any) -> np.ndarray:
    """Return `values` as a numeric array, or raise a ValueError that names the first row that prevents it."""
    try:
        array = np.asarray(values)
    except ValueError:  # rows of different lengths
        array = np.fromiter(values, object)
    if array.ndim == 0:
        raise ValueError(f"{name} must be an array with one row per transition, got a {type(values).__name__}")
    if array.dtype.kind in "biuf":
        return array
    rows: list[np.ndarray] = []
    for index, value in enumerate(array):
        try:
            rows.append(np.asarray(value.tolist() if isinstance(value, np.ndarray | np.generic) else value, np.float64))
        except (TypeError, ValueError):
            raise ValueError(f"{name} must be numeric, got {value!r:.100} in row {index}") from None
        if rows[-1].shape != rows[0].shape:
            raise ValueError(f"{name} has shape {rows[-1].shape} in row {index}, and shape {rows[0].shape} in row 0")
    return np.array(rows)


def _read_array(name: str, values: Any, shape: tuple[int, ...], n_rows: int | None) -> np.ndarray:
    """Return `values` as a finite array of shape (n_rows, *shape). A single value per row may omit or add an axis."""
    array = _convert_to_array(name, values)
    if array.shape[1:] in ((), (1,)) and shape in ((), (1,)):
        array = array.reshape(len(array), *shape)
    if array.shape != (expected_shape := (len(array) if n_rows is None else n_rows, *shape)):
        raise ValueError(f"{name} must have shape {expected_shape}, with one row per reward, got shape {array.shape}")
    if invalid := find_invalid_row(array):
        raise ValueError(f"{name} is {invalid.reason} in row {invalid.row_index}")
    return array


def _check_rows(name: str, array: np.ndarray, is_valid: np.ndarray, requirement: str) -> None:
    if not is_valid.all():
        row = int(np.argmin(is_valid.reshape(len(array), -1).all(1)))
        raise ValueError(f"{name} must be {requirement}, got {np.array2string(array[row], threshold=50)} in row {row}")


def _read_observation_array(name: str, values: Any, space: spaces.Space, n_rows: int) -> np.ndarray:
    array, shape = _convert_to_array(name, values), space.shape or ()
    if is_image_space(space) and array.shape[1:] == (*shape[1:], shape[0]) != shape:  # as in VecTransposeImage
        array = array.transpose(0, 3, 1, 2)
    array = _read_array(name, array, shape, n_rows)
    with np.errstate(all="ignore"):
        converted = array.astype(space.dtype, copy=False)
    if converted is not array:
        is_exact = np.isfinite(converted) if converted.dtype.kind == "f" else converted == array
        _check_rows(name, array, is_exact, f"representable as {space.dtype}")
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        counts = space.n if isinstance(space, spaces.Discrete) else space.nvec
        _check_rows(name, array, (array >= space.start) & (array - space.start < counts), f"in {space}")
    return converted


def _read_observations(name: str, values: Any, space: spaces.Space, n_rows: int) -> dict[Any, np.ndarray]:
    if not isinstance(space, spaces.Dict):
        return {None: _read_observation_array(name, values, space, n_rows)}
    if not isinstance(values, Mapping) or not space.keys() <= values.keys():
        actual = f"the keys {list(values)}" if isinstance(values, Mapping) else f"a {type(values).__name__}"
        raise ValueError(f"{name} must be a dict of arrays with the keys {list(space.keys())}, got {actual}")
    return {
        key: _read_observation_array(f"{name}[{key!r}]", values[key], subspace, n_rows)
        for key, subspace in as_dict(space).items()
    }


def _read_actions(values: Any, space: spaces.Space, n_rows: int) -> np.ndarray:
    name, (low, high) = "dataset['actions']", get_action_bounds(space)
    actions = _read_array(name, values, space.shape or (), n_rows).reshape(n_rows, -1)
    tolerance = _BOUND_TOLERANCE * np.maximum(abs(low), abs(high))
    is_inside = (actions >= low - tolerance) & (actions <= high + tolerance)
    _check_rows(name, actions, is_inside, f"within the action space {space}")
    return ((2.0 * actions - (low + high)) / np.where(high > low, high - low, np.inf)).clip(-1, 1).astype(np.float32)


def _read_flags(name: str, values: Any, n_rows: int) -> np.ndarray:
    flags = _read_array(name, values, (), n_rows)
    _check_rows(name, flags, (flags == 0) | (flags == 1), "0 or 1")
    return flags.astype(bool)


def read_dataset(dataset: Any, observation_space: spaces.Space, action_space: spaces.Space) -> Transitions:
    """Return the validated transitions of `dataset`, which is not modified. `docs/pretraining.md` describes it.

    :raises ValueError: With the key and the row of the first invalid value.
    """
    if hasattr(dataset, "iterate_episodes"):
        dataset = _convert_minari_dataset(dataset)
    if not isinstance(dataset, Mapping):
        raise ValueError(f"dataset must be a mapping of arrays or a Minari dataset, got a {type(dataset).__name__}")
    if missing_keys := [key for key in _REQUIRED_KEYS if key not in dataset]:
        raise ValueError(f"dataset lacks the keys {missing_keys}; it has {list(dataset)}")
    rewards = _read_array("dataset['rewards']", dataset["rewards"], (), None).astype(np.float32)
    if not (n_rows := len(rewards)):
        raise ValueError("dataset must have at least one transition, got dataset['rewards'] of length 0")
    obs, next_obs = (
        _read_observations(f"dataset[{key!r}]", dataset[key], observation_space, n_rows)
        for key in ("observations", "next_observations")
    )
    actions = _read_actions(dataset["actions"], action_space, n_rows)
    terminals = _read_flags("dataset['terminals']", dataset["terminals"], n_rows)
    dones = terminals | _read_flags("dataset['timeouts']", dataset.get("timeouts", terminals), n_rows)
    dones[-1] = True
    for key, array in obs.items():
        dones[:-1] |= (next_obs[key][:-1] != array[1:]).any(axis=tuple(range(1, array.ndim)))
    return Transitions(obs, next_obs, actions, rewards, dones, dones & ~terminals)
