"""The `save`, `load` and `set_parameters` methods of every algorithm."""

import abc
import collections
import inspect
from collections.abc import Iterable
from typing import Any, ClassVar, Self

import numpy as np
import torch
from stable_baselines3.common.save_util import recursive_getattr
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.utils import check_for_correct_spaces, get_device, get_system_info
from stable_baselines3.her import HerReplayBuffer

from sb3_dpg.common import validation
from sb3_dpg.common.errors import check_memory
from sb3_dpg.common.hyperparams import Hyperparams
from sb3_dpg.common.observations import as_dict
from sb3_dpg.common.policy import ContinuousPolicy
from sb3_dpg.common.rollout import RolloutCollector
from sb3_dpg.common.step_collector import LearnContext
from sb3_dpg.serialization import archive
from sb3_dpg.serialization.checkpoint import open_checkpoint, save_checkpoint
from sb3_dpg.serialization.contents import Checkpoint
from sb3_dpg.serialization.vec_normalize import VecNormalizeStats

MAX_STORED_N_ENVS = 2**16

_CONFIG_ATTRIBUTES = (
    "policy_class",
    "default_policy_kwargs",
    "observation_space",
    "action_space",
    "n_envs",
    "replay_buffer_class",
    "replay_buffer_kwargs",
    "seed",
    "verbose",
    "tensorboard_log",
    "_stats_window_size",
    "use_sde",
    "use_sde_at_warmup",
    "sde_sample_freq",
)
_STATE_ATTRIBUTES = (
    "num_timesteps",
    "start_time",
    "ep_info_buffer",
    "ep_success_buffer",
    "_total_timesteps",
    "_num_timesteps_at_start",
    "_current_progress_remaining",
    "_episode_num",
    "_n_updates",
    "_last_obs",
    "_last_original_obs",
    "_last_episode_starts",
    "_last_monitor_counters",
    "_skip_warmup",
    "_rollout_steps",
    "_rollout_episodes",
    "_initial_checksums",
)
_BUFFER_ARGUMENTS = ("buffer_size", "optimize_memory_usage", "replay_buffer_class", "replay_buffer_kwargs")
_PER_ENV_PREFIX = "episode/"
_DEVICE_SPECIFIC_OPTIONS = ("fused", "capturable", "foreach")


def copy_containers(value: Any) -> Any:
    """Return a copy of nested dicts, lists and tensors that shares every other object with `value`."""
    if type(value) is torch.Tensor:
        return value.clone()
    if type(value) is dict:
        return {key: copy_containers(item) for key, item in value.items()}
    return [copy_containers(item) for item in value] if type(value) is list else value


class SerializableAlgorithm(RolloutCollector):
    """An algorithm that can be saved and loaded. `docs/files.md` describes the file."""

    _transient_attributes: ClassVar[tuple[str, ...]]
    """Attributes that point into this model's memory. They are rebuilt on demand, and never saved or copied."""
    _state_arrays: dict[str, np.ndarray]
    _replay_buffer: Any
    _loaded_vec_normalize: tuple[VecNormalizeStats, int] | None = None
    """The statistics from the file, and the value of `_n_updates` that they belong to."""
    _fixed_arguments: ClassVar[tuple[str, ...]] = ("policy_kwargs",)
    """Constructor arguments that the stored weights depend on. `load` accepts only their stored values."""
    policy: ContinuousPolicy

    @classmethod
    @abc.abstractmethod
    def resolve_policy_class(cls, policy: Any) -> Any:
        """Return the class for the constructor argument `policy`."""

    def _check_explicit_args(self, args: dict[str, Any]) -> None:
        """Raise a ValueError if one of `args`, passed to the constructor or to `load`, has no effect on this model."""

    @abc.abstractmethod
    def get_hyperparams(self) -> Hyperparams:
        """Return the hyperparameters that `save` stores."""

    def get_state_arrays(self) -> dict[str, np.ndarray]:
        """Return the live arrays that an exact resume needs besides the policy and the optimizers, by name."""
        return self._state_arrays

    def _keep(self, name: str, *shape: int, dtype: Any = np.float32) -> np.ndarray:
        """Return the state array `name`, which is saved with the model. A new or resized one is zero-initialized."""
        if name not in self._state_arrays or self._state_arrays[name].shape != shape:
            n_bytes = float(np.prod(shape)) * np.dtype(dtype).itemsize
            check_memory(f"The array {name!r}", n_bytes, "Use fewer features or envs.")
            self._state_arrays[name] = np.zeros(shape, dtype)
        return self._state_arrays[name]

    def _per_env(self, name: str, *shape: int, dtype: type = np.float32) -> np.ndarray:
        """Return a state array of shape (n_envs, *shape) that is zero-initialized and saved as "episode/<name>"."""
        return self._keep(_PER_ENV_PREFIX + name, self.n_envs, *shape, dtype=dtype)

    def get_vec_normalize_stats(self) -> VecNormalizeStats | None:
        """Return the `VecNormalize` statistics that the policy's inputs are scaled with, or None if there are none.

        They come from the model's env. If that has no `VecNormalize`, a loaded model returns those from its file until
        its next update.
        """
        if self._vec_normalize_env is not None:
            return VecNormalizeStats.from_env(self._vec_normalize_env)
        return self._get_loaded_vec_normalize_stats()

    def _get_loaded_vec_normalize_stats(self) -> VecNormalizeStats | None:
        stats, n_updates = self._loaded_vec_normalize or (None, None)
        return stats if n_updates == self._n_updates else None

    def _link_normalizer(self) -> None:
        """Give the policy the source of `get_vec_normalize_stats`."""
        self.policy.set_normalizer(self._vec_normalize_env or self._get_loaded_vec_normalize_stats())

    def _attach_env(self) -> None:
        """Connect a loaded HER buffer, loaded `VecNormalize` statistics and the policy to `self.env`."""
        self._link_normalizer()
        if isinstance(self._replay_buffer, HerReplayBuffer):
            self._replay_buffer.env = self.env
        if self.env is not None and (stats := self._get_loaded_vec_normalize_stats()):
            stats.restore(self._vec_normalize_env)

    def _excluded_save_params(self) -> list[str]:
        return [
            *super()._excluded_save_params(),
            "lr_schedule",
            "_replay_buffer",
            "_rng",
            "_learn_context",
            "_state_arrays",
            "_loaded_vec_normalize",
            *self._transient_attributes,
        ]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | dict.fromkeys(self._transient_attributes) | {"_learn_context": LearnContext()}

    @classmethod
    def _get_type_tags(cls) -> list[str]:
        """Return the tag of the nearest sb3_dpg class, so that a user's subclass shares files with its base."""
        return [next(f"{base.__name__} model" for base in cls.__mro__ if base.__module__.startswith("sb3_dpg."))]

    def save(
        self, path: archive.File, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None
    ) -> None:
        """Save the model atomically, with the statistics of its `VecNormalize`.

        :param path: A path, which gains ".zip" if it has no suffix, or a binary file.
        :param exclude: Attributes to omit, besides those of `_excluded_save_params`.
        :param include: Attributes to save although they are excluded, such as "replay_buffer".
        """
        state_dict_names, torch_variable_names = self._get_torch_save_params()
        included = {"_replay_buffer" if name == "replay_buffer" else name for name in include or ()}
        excluded = {*(exclude or ()), *self._excluded_save_params()} - included
        excluded |= {name.partition(".")[0] for name in (*state_dict_names, *torch_variable_names)}
        remaining = vars(self) | (hyperparams := vars(self.get_hyperparams()))

        def take_attributes(names: Iterable[str]) -> dict[str, Any]:
            return {name: remaining.pop(name) for name in list(names) if name in remaining and name not in excluded}

        save_checkpoint(
            path,
            self._get_type_tags()[0],
            model_class=type(self),
            attributes={
                "hyperparams": take_attributes(hyperparams),
                "config": take_attributes(_CONFIG_ATTRIBUTES),
                "state": take_attributes(_STATE_ATTRIBUTES),
                "extra_attributes": take_attributes(remaining),  # those that a subclass or the user added
            },
            parameters=self.get_parameters(),
            torch_variables={name: recursive_getattr(self, name) for name in torch_variable_names},
            rng=self._rng,
            state_arrays=self.get_state_arrays(),
            vec_normalize_stats=self.get_vec_normalize_stats(),
            device=self.device,
        )

    @classmethod
    def load(  # type: ignore[override]
        cls,
        path: archive.File,
        env: GymEnv | None = None,
        device: torch.device | str = "auto",
        custom_objects: dict[str, Any] | None = None,
        print_system_info: bool = False,
        force_reset: bool = True,
        *,
        allow_pickle: bool = False,
        **kwargs: Any,
    ) -> Self:
        """Create a model from a file of any format version.

        :param path: A path, with or without ".zip", or a binary file.
        :param env: The env to train on. A new `VecNormalize` in it receives the saved statistics.
        :param custom_objects: Replacements for stored attributes, which are then not read.
        :param print_system_info: Print the current and the saved library versions.
        :param force_reset: Reset `env` at the next `learn` call. Pass False to resume in mid-episode.
        :param allow_pickle: Unpickle attributes that have no data representation. The file can then run any code.
        :param kwargs: Constructor arguments that override the stored ones. `seed` reseeds the model's generator,
            which otherwise resumes from its saved state. An override that has no effect raises a ValueError.
        """
        bases: list[Any] = [base for base in cls.__mro__ if not base.__module__.startswith("stable_baselines3")]
        parameter_names = {name for base in bases for name in inspect.signature(base.__init__).parameters}
        parameter_names -= {"self", "args", "kwargs", "_init_setup_model"}
        validation.reject_inapplicable_args(
            f"to {cls.__name__}", **{name: name not in parameter_names for name in kwargs}
        )
        if not isinstance(custom_objects, dict | None):
            raise validation.make_value_error("custom_objects", custom_objects, "a dict or None")
        custom_objects, kwargs = custom_objects or {}, copy_containers(kwargs)
        with open_checkpoint(path, cls, cls._get_type_tags(), get_device(device), allow_pickle) as checkpoint:
            if print_system_info:
                print("== CURRENT SYSTEM INFO ==")
                get_system_info()
                print(f"== SAVED MODEL SYSTEM INFO ==\n{checkpoint.system_info}")
            attributes = cls._read_attributes(checkpoint, custom_objects, kwargs)
            if missing_names := {"policy_class", "observation_space", "action_space"} - attributes.keys():
                raise ValueError(f"{path} is incomplete: it lacks the attributes {sorted(missing_names)}")
            if env is not None:
                env = cls._wrap_env(env, attributes.get("verbose", 0))
                check_for_correct_spaces(env, attributes["observation_space"], attributes["action_space"])
                attributes["n_envs"] = env.num_envs
                if force_reset:
                    attributes["_last_obs"] = None
            else:
                env = attributes.get("env")
                attributes["n_envs"] = validation.check_int("n_envs", attributes.get("n_envs", 1), 1, MAX_STORED_N_ENVS)
            model = cls(policy=attributes["policy_class"], env=env, device=device, _init_setup_model=False)  # type: ignore[call-arg, arg-type]
            vars(model).update(attributes)
            model._check_explicit_args(kwargs)
            model._setup_model()
            model.set_parameters(model._read_parameters(checkpoint), exact_match=True, device=device)
            model._restore_torch_variables(checkpoint)
            model._restore_state_arrays(checkpoint, is_reconfigured=bool(custom_objects or kwargs))
            stats = checkpoint.read_vec_normalize_stats()
        if kwargs.get("seed") is None:
            model._rng.bit_generator.state = checkpoint.rng.bit_generator.state
        if model._last_obs is not None and any(len(obs) != model.n_envs for obs in as_dict(model._last_obs).values()):
            model._last_obs = None
        for name in ("ep_info_buffer", "ep_success_buffer"):
            if "stats_window_size" in kwargs and (window := getattr(model, name)) is not None:
                setattr(model, name, collections.deque(window, model._stats_window_size))
        if model._replay_buffer is not None:
            model._replay_buffer.device = model.device
        model._restore_vec_normalize_stats(stats)
        return model

    @classmethod
    def _read_attributes(
        cls, checkpoint: Checkpoint, custom_objects: dict[str, Any], overrides: dict[str, Any]
    ) -> dict[str, Any]:
        """Return the stored attributes with the caller's replacements. A replaced attribute is never decoded."""
        overrides, fixed_values = dict(overrides), {}
        if "stats_window_size" in overrides:
            overrides["_stats_window_size"] = overrides.pop("stats_window_size")
        if "policy" in overrides:
            fixed_values["policy_class"] = cls.resolve_policy_class(overrides.pop("policy"))
        fixed_values |= {name: overrides.pop(name) for name in cls._fixed_arguments if name in overrides}
        if "_replay_buffer" in checkpoint.attributes:  # saved with include=["replay_buffer"]
            fixed_values |= {name: overrides.pop(name) for name in _BUFFER_ARGUMENTS if name in overrides}
        attributes = {
            name: custom_objects[name] if name in custom_objects else load()
            for name, load in checkpoint.attributes.items()
            if name not in overrides and name != "lr_schedule"  # `_setup_model` rebuilds the latter
        }
        for name, value in fixed_values.items():
            if value != attributes.setdefault(name, value):
                raise validation.make_value_error(name, value, f"equal to the stored {attributes[name]!r}")
        return attributes | overrides

    def _read_parameters(self, checkpoint: Checkpoint) -> dict[str, Any]:
        """Return the stored state dicts. On another type of device, optimizers keep their own implementation flags."""
        parameters = {name: load() for name, load in checkpoint.parameters.items()}
        if checkpoint.device_type not in (None, self.device.type):
            for name, state_dict in parameters.items():
                if isinstance(optimizer := recursive_getattr(self, name, None), torch.optim.Optimizer):
                    options = {
                        key: optimizer.defaults[key] for key in _DEVICE_SPECIFIC_OPTIONS if key in optimizer.defaults
                    }
                    for group in state_dict["param_groups"]:
                        group.update(options)
                        if isinstance(group.get("lr"), torch.Tensor):
                            group["lr"] = group["lr"].item()
        return parameters

    def _restore_vec_normalize_stats(self, stats: VecNormalizeStats | None) -> None:
        self._loaded_vec_normalize = None if stats is None else (stats, self._n_updates)
        self._attach_env()

    def _restore_torch_variables(self, checkpoint: Checkpoint) -> None:
        expected_names = self._get_torch_save_params()[1]
        for name, load in checkpoint.torch_variables.items():
            if (tensor := load()) is None:
                continue
            if name not in expected_names:
                raise ValueError(f"The file holds the torch variable {name!r}, expected one of {expected_names}")
            # Assigning to `data` keeps the identity that optimizers refer to.
            variable = recursive_getattr(self, name)
            variable.data = tensor.data.to(variable.device)

    def _restore_state_arrays(self, checkpoint: Checkpoint, is_reconfigured: bool) -> None:
        """Read every state array. One is left at zero only if a new `n_envs` or an override changed its shape."""
        live_arrays = self.get_state_arrays()
        for name, live_array in live_arrays.items():
            array = checkpoint.read_state_array(name)
            is_resized_per_env = name.startswith(_PER_ENV_PREFIX) and array.shape[1:] == live_array.shape[1:]
            if array.shape == live_array.shape:
                live_array[...] = array  # fields are matched by position, so they can be renamed
            elif not (is_reconfigured or is_resized_per_env):
                raise ValueError(f"The stored array {name!r} has shape {array.shape}, expected {live_array.shape}")
        for name in checkpoint.state_array_names:
            if name not in live_arrays:  # a subclass may call `_keep` only once it learns
                self._state_arrays[name] = checkpoint.read_state_array(name)

    def set_parameters(
        self,
        load_path_or_dict: Any,
        exact_match: bool = True,
        device: torch.device | str = "auto",
        *,
        allow_pickle: bool = False,
    ) -> None:
        """Load weights and optimizer state in place.

        :param load_path_or_dict: A model file, or a dict of state dicts as from `get_parameters`. A new
            `VecNormalize` in the model's env receives the statistics of a file.
        :param exact_match: Require every state dict and every key.
        :param allow_pickle: Unpickle state dicts that hold custom objects. The file can then run any code.
        """
        parameters = load_path_or_dict
        if not isinstance(parameters, dict):
            with open_checkpoint(parameters, None, self._get_type_tags(), self.device, allow_pickle) as checkpoint:
                parameters, stats = self._read_parameters(checkpoint), checkpoint.read_vec_normalize_stats()
        policy_state = parameters.get("policy", {})
        for name, _ in self.policy.named_parameters():
            if not torch.as_tensor(policy_state.get(name, 0.0)).sum(dtype=torch.float64).isfinite():
                raise ValueError(f"The parameter {name!r} is not finite")
        # A torch optimizer would share its state with the model that the state dict came from.
        copies = {name: copy_containers(state) for name, state in parameters.items() if name != "policy"}
        super().set_parameters(parameters | copies, exact_match, device)
        if not isinstance(load_path_or_dict, dict):
            self._restore_vec_normalize_stats(stats)
