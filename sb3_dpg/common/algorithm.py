"""The base class of every algorithm: validated construction, the model's own generator and its replay buffer."""

import abc
import dataclasses
import warnings
from typing import Any, ClassVar

import numpy as np
import torch
from stable_baselines3.common.base_class import maybe_make_env
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.type_aliases import GymEnv, TrainFrequencyUnit
from stable_baselines3.her import HerReplayBuffer

from sb3_dpg.buffers.replay import DPGReplayBuffer, check_buffer_memory, truncate_last_trajectory
from sb3_dpg.common import validation
from sb3_dpg.common.actions import get_action_bounds
from sb3_dpg.common.checkpointing import SerializableAlgorithm, copy_containers
from sb3_dpg.common.export import reject_overrides
from sb3_dpg.common.hyperparams import Hyperparams
from sb3_dpg.common.noise import vectorize_noise
from sb3_dpg.common.observations import as_dict
from sb3_dpg.common.policy import ContinuousPolicy
from sb3_dpg.common.rng import fork_torch_rng
from sb3_dpg.common.step_collector import LearnContext
from sb3_dpg.serialization import archive
from sb3_dpg.serialization.replay_buffer import load_buffer, save_buffer


class BaseDPGAlgorithm(SerializableAlgorithm):
    """The base class of every algorithm.

    A subclass stores its arguments in `__init__` and validates them in `_check_arguments`, which `load` also calls.
    """

    family: ClassVar[str]
    """Either "online" or "deep". It is stored in replay buffer files."""
    hyperparams_class: ClassVar[type[Hyperparams]] = Hyperparams
    policy_class: Any

    def __init__(self, policy: Any, env: GymEnv | str | None, learning_rate: Any, **kwargs: Any) -> None:
        if env is not None:
            env = maybe_make_env(env, kwargs["verbose"])
            get_action_bounds(env.action_space)  # raises a clearer error than SB3's assertion
        for name in ("policy_kwargs", "replay_buffer_kwargs"):
            if not isinstance(kwargs.get(name), dict | None):
                raise validation.make_value_error(name, kwargs[name], "a dict or None")
            kwargs[name] = copy_containers(kwargs.get(name))
        self._replay_buffer = None
        super().__init__(policy, env, learning_rate, sde_support=False, support_multi_env=True, **kwargs)  # type: ignore[arg-type]

    @classmethod
    def resolve_policy_class(cls, policy: Any) -> Any:
        """Return the class for `policy`, which is a key of `policy_aliases` or a subclass of one of its values."""
        if isinstance(policy, str):
            return cls.policy_aliases[validation.check_choice("policy", policy, cls.policy_aliases)]
        if not (isinstance(policy, type) and issubclass(policy, tuple(cls.policy_aliases.values()))):
            base_names = dict.fromkeys(f"{base.__module__}.{base.__name__}" for base in cls.policy_aliases.values())
            requirement = f"one of {list(cls.policy_aliases)} or a subclass of {' or '.join(base_names)}"
            raise validation.make_value_error("policy", policy, requirement)
        return policy

    @abc.abstractmethod
    def _make_policy(self) -> ContinuousPolicy:
        """Return a newly initialized policy."""

    def get_hyperparams(self) -> Hyperparams:
        """Return the validated current value of every hyperparameter, with defaults resolved."""
        names = [field.name for field in dataclasses.fields(self.hyperparams_class)]
        return self.hyperparams_class(**{name: getattr(self, name) for name in names})

    def _check_arguments(self) -> None:
        """Validate the constructor arguments, against each other and against the env, and normalize their types."""
        vars(self).update(vars(self.get_hyperparams()))
        self._stats_window_size = validation.check_int("stats_window_size", self._stats_window_size)
        self.seed = None if self.seed is None else validation.check_int("seed", self.seed, 0)
        if self.train_freq.unit is TrainFrequencyUnit.EPISODE and self.n_envs > 1:
            raise ValueError(f"train_freq in episodes requires a single env, got n_envs={self.n_envs}")
        if self.action_noise is not None:
            self.action_noise = vectorize_noise(self.action_noise, self.n_envs, self.action_space.shape or ())
        normalizer = self._vec_normalize_env
        if self.buffer_size and normalizer is not None and normalizer.norm_obs:
            normalized_shapes, model_shapes = (
                [space.shape for space in as_dict(owner.observation_space).values()] for owner in (normalizer, self)
            )
            if normalized_shapes != model_shapes:
                raise ValueError(
                    "With a replay buffer, VecNormalize must wrap the wrappers that reshape observations: it sees "
                    f"shapes {normalized_shapes}, and the model sees {model_shapes}"
                )

    def _setup_model(self) -> None:
        if not hasattr(self, "observation_space"):
            raise ValueError("env is required to construct a model, got env=None")
        self._learn_context = LearnContext()
        self._state_arrays = {}
        self._check_arguments()
        validation.check_kwargs(self.policy_class, self.policy_kwargs, "policy_kwargs")
        self._setup_lr_schedule()
        self._rng = np.random.default_rng()
        self.set_random_seed(self.seed)
        if not hasattr(self, "_logger"):
            self._logger = Logger(None, [])
        with fork_torch_rng(self._rng):
            self.policy = self._make_policy().to(self.device)
        self.policy.set_training_mode(False)
        self._link_normalizer()

    def _setup_learn(self, *args: Any, **kwargs: Any) -> Any:
        self.policy.set_normalizer(self._vec_normalize_env)
        return super()._setup_learn(*args, **kwargs)

    def _finish_construction(self) -> None:
        """Set up a new model and create its replay buffer. `load` skips this, because inference needs no buffer."""
        self._setup_model()
        if self.buffer_size:
            self._check_buffer_memory()
            self.replay_buffer  # noqa: B018

    def export_policy(self) -> torch.nn.Module:
        """Return a copy of the deterministic policy as a CPU module, for `torch.export` or ONNX.

        It maps a batch of raw observations to the env's actions, and includes `VecNormalize` and `VecTransposeImage`.
        """
        reject_overrides(self, "predict")
        self._link_normalizer()
        return self.policy.exportable("raw").cpu()

    def set_random_seed(self, seed: int | None = None) -> None:
        """Seed the model's generator, its action space and its env. The global generators are not changed."""
        if seed is not None:
            # Gymnasium seeds the env's generator from the same number, and the two streams must differ.
            self._rng = np.random.default_rng([seed, 0x5B3])
            self.action_space.seed(seed)
            if self.env is not None:
                self.env.seed(seed)

    def set_env(self, env: GymEnv, force_reset: bool = True) -> None:
        """Replace the env with one that has the same spaces and `n_envs`.

        :param env: The new env. After `load`, a new `VecNormalize` in it receives the saved statistics.
        :param force_reset: Reset `env` at the next `learn` call.
        """
        super().set_env(env, force_reset)
        self._check_arguments()
        self._attach_env()

    @property  # type: ignore[override]
    def replay_buffer(self) -> Any:
        """The replay buffer, created on first access, or None if the model has no `buffer_size`."""
        if self._replay_buffer is None and self.buffer_size:
            buffer_class: Any = self.replay_buffer_class or DPGReplayBuffer
            buffer_kwargs = dict(self.replay_buffer_kwargs)
            if buffer_class is not DPGReplayBuffer:
                self._check_buffer_memory()
            if issubclass(buffer_class, HerReplayBuffer):
                buffer_kwargs["env"] = self.env
            self._replay_buffer = buffer_class(
                self.buffer_size,
                self.observation_space,
                self.action_space,
                device=self.device,
                n_envs=self.n_envs,
                optimize_memory_usage=self.optimize_memory_usage,
                **buffer_kwargs,
            )
        return self._replay_buffer

    @replay_buffer.setter
    def replay_buffer(self, buffer: Any) -> None:
        self._replay_buffer = buffer

    def _check_buffer_memory(self) -> None:
        check_buffer_memory(
            self.buffer_size,
            self.observation_space,
            action_dim=len(self.policy.action_bounds.low),
            share_all=self.optimize_memory_usage,
            share_images=self.replay_buffer_class is None,
        )

    def _get_buffer_type_tag(self) -> str:
        return f"replay buffer of the {self.family} family"

    def save_replay_buffer(self, path: archive.File) -> None:
        """Save the filled rows of the replay buffer atomically.

        :param path: A path, which gains ".pkl" if it has no suffix, or a binary file.
        """
        if self.replay_buffer is None:
            # The Zoo calls this before it saves VecNormalize, so an error here would lose those statistics.
            warnings.warn(f"{type(self).__name__} has buffer_size=None, and no replay buffer to save", stacklevel=2)
        else:
            save_buffer(self.replay_buffer, path, self._get_buffer_type_tag())

    def load_replay_buffer(
        self, path: archive.File, truncate_last_traj: bool = True, *, allow_pickle: bool = False
    ) -> None:
        """Replace the replay buffer with one from a file of any format version, or from SB3's `save_replay_buffer`.

        :param path: A path, with or without ".pkl", or a binary file.
        :param truncate_last_traj: Mark unfinished episodes as truncated, unless the model resumes exactly those.
        :param allow_pickle: Unpickle a buffer that has no data representation. The file can then run any code.
        """
        if not self.buffer_size:
            raise ValueError(f"load_replay_buffer requires a buffer_size, got buffer_size={self.buffer_size}")
        buffer = load_buffer(
            path, self._get_buffer_type_tag(), self.observation_space, self.action_space, self.n_envs, allow_pickle
        )
        buffer.device = self.device
        if isinstance(buffer, HerReplayBuffer):
            buffer.env = self.env
        if truncate_last_traj:
            truncate_last_trajectory(buffer, None if self._last_obs is None else self._last_original_obs)
        self.replay_buffer = buffer
