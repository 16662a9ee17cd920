"""The base classes of policies and networks: validated `predict`, action scaling, saving and loading."""

import abc
import copy
import dataclasses
from typing import Any, ClassVar, Literal, Self

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.utils import get_device
from stable_baselines3.common.vec_env import VecNormalize

from sb3_dpg.common import activations, buffer_vector, validation
from sb3_dpg.common.actions import get_action_bounds, unscale_actions
from sb3_dpg.common.errors import DivergenceError
from sb3_dpg.common.export import ExportedPolicy, ObservationAdapter, PredictAdapter, reject_overrides
from sb3_dpg.common.observations import Flattener, as_dict, find_invalid_row
from sb3_dpg.common.overrides import is_overridden
from sb3_dpg.common.rng import fork_torch_rng
from sb3_dpg.common.running_stats import COUNT, MAX_ABS_Z_SCORE, MEAN, VARIANCE
from sb3_dpg.jit.compilation import bind_kernel
from sb3_dpg.serialization import archive
from sb3_dpg.serialization.checkpoint import read_module, save_module
from sb3_dpg.serialization.contents import ModuleContents
from sb3_dpg.serialization.migrations import migrate_state_dict
from sb3_dpg.serialization.vec_normalize import VecNormalizeStats

ACTIVATIONS: dict[Any, int] = {
    torch.nn.ReLU: activations.RELU,
    torch.nn.Tanh: activations.TANH,
    torch.nn.Sigmoid: activations.SIGMOID,
    torch.nn.ELU: activations.ELU,
}
"""The kernel code of each torch activation class that kernels implement."""


def standardize_tensor(running_stats: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """Return `standardize_value` of `values`, shape (batch_size, n), under `running_stats`, shape (3, n)."""
    inv_std = torch.where(running_stats[VARIANCE] > 0, running_stats[VARIANCE].rsqrt(), 0.0)
    centered = values - running_stats[MEAN]
    return torch.where(
        running_stats[COUNT] == 0, centered, (centered * inv_std).clamp(-MAX_ABS_Z_SCORE, MAX_ABS_Z_SCORE)
    )


class SerializableModule(torch.nn.Module):
    """A mixin that gives an SB3 `BaseModel` atomic, pickle-free files. It must precede that class in the bases."""

    type_tag: ClassVar[str]
    """Identifies the class in saved files. It must never change."""
    _get_constructor_parameters: Any

    def __getstate__(self) -> dict[str, Any]:
        # Bound kernels point into this module's memory, so a copy must bind its own.
        return super().__getstate__() | {"_kernel_cache": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"_kernel_cache": {}})

    def save(self, path: archive.File) -> None:
        """Save the constructor arguments and the state dict to a path or a binary file."""
        save_module(path, self._get_type_tags()[0], self._get_contents())

    def _get_contents(self) -> ModuleContents:
        return ModuleContents(constructor_kwargs=self._get_constructor_parameters(), state_dict=self.state_dict())

    def _load_contents(self, contents: ModuleContents) -> None:
        self.load_state_dict(contents.state_dict)

    @classmethod
    def load(cls, path: archive.File, device: torch.device | str = "auto", *, allow_pickle: bool = False) -> Self:
        """Create a module in evaluation mode from a file of any format version.

        :param path: A path or a binary file.
        :param allow_pickle: Unpickle arguments that have no data representation. The file can then run any code.
        """
        contents = read_module(path, cls._get_type_tags(), allow_pickle)
        with fork_torch_rng(np.random.default_rng(0)):
            module = cls(**contents.constructor_kwargs)
        module._load_contents(contents)
        return module.to(get_device(device)).eval()

    @classmethod
    def _get_type_tags(cls) -> list[str]:
        """Return the tags of the files that this class can load. It writes the first."""
        return [vars(base)["type_tag"] for base in cls.__mro__ if "type_tag" in vars(base)]

    def _find_aliases(self, prefix: str) -> dict[str, str]:
        """Return a map from each further state dict key of a shared tensor to its first key."""
        tensors = [*self.named_parameters(remove_duplicate=False), *self.named_buffers(remove_duplicate=False)]
        first_names = {id(tensor): name for name, tensor in reversed(tensors)}
        return {prefix + name: prefix + first for name, tensor in tensors if (first := first_names[id(tensor)]) != name}

    def state_dict(self, *args: Any, prefix: str = "", keep_vars: bool = False, **kwargs: Any) -> Any:  # type: ignore[override]
        """Return torch's state dict, with copies at the further keys of a shared tensor, as safetensors requires."""
        state_dict = super().state_dict(*args, prefix=prefix, keep_vars=keep_vars, **kwargs)
        if not keep_vars:
            for key in self._find_aliases(prefix).keys() & state_dict.keys():
                state_dict[key] = state_dict[key].clone()
        return state_dict

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        # Torch calls this before it splits `state_dict` among the submodules.
        migrate_state_dict(self, state_dict, prefix)
        for key, first_key in self._find_aliases(prefix).items():
            if first_key in state_dict:
                state_dict[key] = state_dict[first_key]
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def parameters_to_vector(self) -> np.ndarray:
        """Return the flat parameters as in SB3, followed by an encoding of the buffers, such as running statistics."""
        parameters = torch.nn.utils.parameters_to_vector(self.parameters()).numpy(force=True)
        return np.concatenate([parameters, buffer_vector.encode_buffers(list(self.buffers()))])

    def load_from_vector(self, vector: np.ndarray) -> None:
        """Copy a flat `vector` into the parameters in place, as kernels and optimizers refer to their storage.

        :param vector: The parameters, or a result of `parameters_to_vector`. The buffers are loaded only if their
            encoding is unchanged, so noise or arithmetic on the vector affects the parameters alone.
        """
        parameters, buffers, values = list(self.parameters()), list(self.buffers()), torch.as_tensor(vector)
        sizes = [parameter.numel() for parameter in parameters]
        lengths = sum(sizes), sum(sizes) + buffer_vector.get_encoded_length(buffers)
        if values.ndim != 1 or len(values) not in lengths:
            raise ValueError(f"vector must have shape ({lengths[0]},) or ({lengths[1]},), got {tuple(values.shape)}")
        with torch.no_grad():
            for parameter, chunk in zip(parameters, values[: sum(sizes)].split(sizes), strict=True):
                parameter.copy_(chunk.view_as(parameter))
        buffer_vector.restore_buffers(buffers, values[sum(sizes) :].double().numpy(force=True))


class ContinuousPolicy(SerializableModule, BasePolicy):  # type: ignore[misc]
    """A policy that computes scaled actions in [-1, 1] and returns them in the bounds of its Box action space."""

    is_traceable: ClassVar[bool] = False
    """Whether `_predict` uses torch operations only, so that an override of it can be exported."""
    action_space: spaces.Box
    _normalizer: VecNormalize | VecNormalizeStats | None = None

    def __init__(self, observation_space: spaces.Space, action_space: spaces.Box, **kwargs: Any) -> None:
        super().__init__(observation_space, action_space, squash_output=True, **kwargs)
        self.action_bounds = get_action_bounds(action_space)
        self.flattener = Flattener(observation_space)
        self._kernel_cache: dict[Any, Any] = {}

    @abc.abstractmethod
    def predict_scaled_actions(self, batch: Any, n_rows: int, deterministic: bool = True) -> np.ndarray:
        """Return scaled actions of shape (n_rows, action_dim) for a `batch` from `Flattener.as_batch`."""

    @abc.abstractmethod
    def _build_torch_actor(self) -> torch.nn.Module:
        """Return a module that computes the deterministic `predict_scaled_actions` with torch operations only."""

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_normalizer": self.get_vec_normalize_stats()}

    def set_normalizer(self, normalizer: VecNormalize | VecNormalizeStats | None) -> None:
        """Record the observation `normalizer` of this policy and of its actors, for `exportable` and `save`."""
        for module in self.modules():
            if isinstance(module, ContinuousPolicy):
                module._normalizer = normalizer

    def get_vec_normalize_stats(self) -> VecNormalizeStats | None:
        """Return the current statistics of the `VecNormalize` that this policy is trained under, if there is one."""
        normalizer = self._normalizer
        return VecNormalizeStats.from_env(normalizer) if isinstance(normalizer, VecNormalize) else normalizer

    def _get_contents(self) -> ModuleContents:
        return dataclasses.replace(super()._get_contents(), vec_normalize_stats=self.get_vec_normalize_stats())

    def _load_contents(self, contents: ModuleContents) -> None:
        super()._load_contents(contents)
        self.set_normalizer(contents.vec_normalize_stats)

    def exportable(self, observations: Literal["raw", "normalized"] | None = None) -> torch.nn.Module:
        """Return a module that maps a batch of observations to the env's actions, for `torch.export` or ONNX.

        :param observations: What the module takes; required if a `VecNormalize` normalizes this policy's observations.
            With "raw" it is an independent copy that includes that normalization. With "normalized" it takes what
            `predict` takes.
        """
        validation.check_choice("observations", observations, ("raw", "normalized", None))
        stats = self.get_vec_normalize_stats()
        if observations is None and stats is not None and stats.norm_obs:
            raise ValueError(
                "This policy was trained under VecNormalize, so exportable() requires observations='raw' (the env's "
                "own, as in model.export_policy()) or observations='normalized' (the output of VecNormalize)"
            )
        reject_overrides(self, "predict")
        if not self.is_traceable:
            reject_overrides(self, "_predict")
        actor = PredictAdapter(self) if is_overridden(self, "_predict") else self._build_torch_actor()
        if observations == "raw":
            actor = copy.deepcopy(actor).requires_grad_(False)
        adapter = ObservationAdapter(self.observation_space, stats if observations == "raw" else None)
        return ExportedPolicy(adapter, actor, self.action_space).to(self.device).eval()

    def predict(
        self, observation: Any, state: Any = None, episode_start: np.ndarray | None = None, deterministic: bool = False
    ) -> tuple[np.ndarray, Any]:
        """Return actions in the action space, and `state` unchanged.

        :param observation: One observation or a batch. Its values must be finite.
        :param deterministic: Return the mean action of a stochastic policy.
        """
        batch, n_rows, is_batch = self.flattener.as_batch(observation)
        for rows in as_dict(batch).values():
            if invalid := find_invalid_row(rows):
                raise ValueError(f"Observation {invalid[0]} passed to predict is {invalid[1]}")
        if is_overridden(self, "_predict"):
            with torch.no_grad():
                scaled = self._predict(self.obs_to_tensor(batch)[0], deterministic=deterministic).numpy(force=True)
        else:
            scaled = self.predict_scaled_actions(batch, n_rows, deterministic)
        actions = self.unscale_actions(scaled)
        return (actions if is_batch else actions[0]), state

    def unscale_actions(self, scaled: np.ndarray) -> np.ndarray:
        """Map `scaled`, shape (n, action_dim), to clipped actions of shape (n, *shape) in the space's dtype."""
        rows = scaled.astype(np.float64, order="C").reshape(len(scaled), len(self.action_bounds.low))
        if "unscale_actions" not in self._kernel_cache:
            self._kernel_cache["unscale_actions"] = bind_kernel(
                unscale_actions, self.action_bounds, example_args=(rows, rows)
            )
        if not self._kernel_cache["unscale_actions"](rows, rows):
            raise DivergenceError("The actor diverged: its output is not finite. Lower learning_rate.")
        return rows.astype(self.action_space.dtype).reshape(len(rows), *self.action_space.shape)

    def unscale_action(self, scaled_action: np.ndarray) -> np.ndarray:
        """Map actions from [-1, 1] to the action space, keeping their shape."""
        return self.unscale_actions(np.reshape(scaled_action, (-1, len(self.action_bounds.low)))).reshape(
            np.shape(scaled_action)
        )

    def scale_action(self, action: np.ndarray) -> np.ndarray:
        """Map actions from the action space to [-1, 1]. A dimension of zero width maps to 0."""
        low, high = self.action_space.low, self.action_space.high
        return (2 * action - low - high) / np.where(high > low, high - low, 1)
