"""The deep family's policies: an actor, a critic and a target of each."""

import copy
import inspect
import itertools
import threading
from typing import Any, ClassVar

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, CombinedExtractor, FlattenExtractor
from stable_baselines3.common.type_aliases import PyTorchObs, Schedule
from stable_baselines3.td3 import policies as sb3_policies
from torch import nn

from sb3_dpg.common import validation
from sb3_dpg.common.errors import check_memory
from sb3_dpg.common.observations import as_dict, widen_discrete_dtypes
from sb3_dpg.common.policy import ContinuousPolicy
from sb3_dpg.compat.torch import make_optimizer
from sb3_dpg.deep.inference import Predictor, make_predictor
from sb3_dpg.deep.networks import Actor, Critic
from sb3_dpg.deep.normalization import MOMENTUM, compute_reward_scale
from sb3_dpg.deep.preprocessing import ObservationPreprocessor
from sb3_dpg.deep.torch_layers import DdpgCNN
from sb3_dpg.serialization.migrations import migrate_state_dict

_BUILTIN_EXTRACTORS = (FlattenExtractor, CombinedExtractor, DdpgCNN)
_BYTES_PER_WEIGHT = 20  # the weight, its gradient, its target and Adam's two moments


class MlpPolicy(ContinuousPolicy):
    """An actor, a critic and their targets. It takes the `policy_kwargs` of SB3's TD3, and those below.

    Each algorithm supplies its own defaults.

    :param share_features_extractor: Use one extractor for both networks. The critic's loss trains it.
    :param norm: "batch", "layer" or None.
    :param batch_norm_momentum: A batch's weight in batch norm's running statistics.
    :param action_layer: The index of the critic's dense layer whose input the action is appended to.
    :param balance_action: Scale the critic's action input by up to 5, so that many observations do not dominate it.
    :param last_layer_bound: Initialize the output layers uniformly within this bound. None keeps torch's default.
    :param normalize_observations: Standardize Box observations. None does so unless the extractor is a custom one.
    """

    type_tag = "deep MlpPolicy"
    is_traceable = True

    default_extractor: ClassVar[type[BaseFeaturesExtractor]] = FlattenExtractor
    reward_size: float | None = 1.0
    """The algorithm's `reward_size`, for loading state dicts of formats 1 and 2, which lack the reward scale."""
    reward_stats: torch.Tensor
    stats_buffer_size: torch.Tensor
    """The number of transitions in the largest buffer that the policy has been trained on."""

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Box,
        lr_schedule: Schedule | None = None,
        *,
        net_arch: Any = (400, 300),
        activation_fn: type[nn.Module] = nn.ReLU,
        features_extractor_class: type[BaseFeaturesExtractor] | None = None,
        features_extractor_kwargs: dict[str, Any] | None = None,
        normalize_images: bool = True,
        optimizer_class: Any = torch.optim.Adam,
        optimizer_kwargs: dict[str, Any] | None = None,
        n_critics: int = 1,
        share_features_extractor: bool = False,
        norm: str | None = None,
        batch_norm_momentum: float = MOMENTUM,
        action_layer: int = 0,
        balance_action: bool = False,
        last_layer_bound: float | None = None,
        normalize_observations: bool | None = False,
    ) -> None:
        extractor_class = features_extractor_class or self.default_extractor
        super().__init__(
            observation_space,
            action_space,
            features_extractor_class=extractor_class,
            features_extractor_kwargs=dict(features_extractor_kwargs or {}),
            normalize_images=validation.check_bool("normalize_images", normalize_images),
            optimizer_class=optimizer_class,
            optimizer_kwargs=optimizer_kwargs,
        )
        if not callable(activation_fn) or isinstance(activation_fn, nn.Module):
            raise validation.make_value_error("activation_fn", activation_fn, "a torch module class such as nn.ReLU")
        if normalize_observations is None:
            normalize_observations = extractor_class in _BUILTIN_EXTRACTORS
        if last_layer_bound is not None:
            last_layer_bound = validation.check_float("last_layer_bound", last_layer_bound, open_low=True)
        self.net_arch, self.activation_fn, self.last_layer_bound = net_arch, activation_fn, last_layer_bound
        self.n_critics = validation.check_int("n_critics", n_critics)
        self.share_features_extractor = validation.check_bool("share_features_extractor", share_features_extractor)
        self.norm = validation.check_choice("norm", norm, ("batch", "layer", None))
        self.batch_norm_momentum = validation.check_float("batch_norm_momentum", batch_norm_momentum, 0, 1)
        self.action_layer = validation.check_int("action_layer", action_layer, 0)
        self.balance_action = validation.check_bool("balance_action", balance_action)
        self.normalize_observations = validation.check_bool("normalize_observations", normalize_observations)

        self._build_networks()
        self.register_buffer("reward_stats", torch.zeros(3, 1, dtype=torch.float64))
        self.register_buffer("stats_buffer_size", torch.zeros(1, dtype=torch.float64))
        lr = lr_schedule(1) if lr_schedule else 0.0
        for network in (self.actor, self.critic):
            params = network.get_trained_parameters(share_features_extractor)
            network.optimizer = make_optimizer(optimizer_class, params, lr=lr, **self.optimizer_kwargs)

    def make_features_extractor(self) -> BaseFeaturesExtractor:
        """Return a new instance of `features_extractor_class` for the observation space."""
        space = widen_discrete_dtypes(self.observation_space)
        return self.features_extractor_class(space, **self.features_extractor_kwargs)

    def _build_networks(self) -> None:
        actor_widths, critic_widths = validation.parse_net_arch(self.net_arch)
        extractor = self.make_features_extractor()
        n_weights = sum(
            count * in_features * out_features
            for widths, count in ((actor_widths, 1), (critic_widths, self.n_critics))
            for in_features, out_features in itertools.pairwise([extractor.features_dim, *widths, 1])
        )
        check_memory("The networks", _BYTES_PER_WEIGHT * n_weights, "Use a smaller net_arch or n_critics.")
        preprocessor = ObservationPreprocessor(
            self.observation_space,
            self.normalize_images,
            standardizes=self.normalize_observations or self._needs_centering(),
            channels_last=self.features_extractor_class is DdpgCNN,
        )
        shared_kwargs = {
            "observation_space": self.observation_space,
            "action_space": self.action_space,
            "preprocessor": preprocessor,
            "activation_fn": self.activation_fn,
            "norm": self.norm,
            "batch_norm_momentum": self.batch_norm_momentum,
            "last_layer_bound": self.last_layer_bound,
        }
        self.actor = Actor(features_extractor=extractor, net_arch=actor_widths, **shared_kwargs)
        self.critic = Critic(
            features_extractor=extractor if self.share_features_extractor else self.make_features_extractor(),
            net_arch=critic_widths,
            n_critics=self.n_critics,
            action_layer=self.action_layer,
            balance_action=self.balance_action,
            **shared_kwargs,
        )
        shared_modules = {id(module): module for module in (preprocessor, self.critic.reward_scaler)}
        self.actor_target, self.critic_target = copy.deepcopy((self.actor, self.critic), shared_modules)

    def _needs_centering(self) -> bool:
        """Return whether the input batch norm receives observations that a cast to float32 can round."""
        dtypes = [space.dtype for space in as_dict(self.observation_space).values() if isinstance(space, spaces.Box)]
        is_lossy = not all(np.can_cast(dtype, np.float32) for dtype in dtypes)
        return is_lossy and self.norm == "batch" and self.features_extractor_class in _BUILTIN_EXTRACTORS

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        migrate_state_dict(self, state_dict, prefix)
        if torch.is_tensor(reward_stats := state_dict.get(prefix + "reward_stats")):
            scale = compute_reward_scale(reward_stats, self.reward_size) if self.reward_size else torch.ones(1)
            state_dict.setdefault(prefix + "critic.reward_scaler.scale", scale.float().reshape(1))
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    @property
    def networks(self) -> tuple[Any, ...]:
        """The actor, the critic and their targets."""
        return self.actor, self.critic, self.actor_target, self.critic_target

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        """Keep `stats_buffer_size` on the CPU, where every update reads it without waiting for a GPU."""
        stats_buffer_size = self.stats_buffer_size
        super()._apply(*args, **kwargs)
        self.stats_buffer_size = stats_buffer_size
        return self

    def get_network_pairs(self) -> list[tuple[Any, Any]]:
        """Return each of `networks` with its target, or with None if it is a target."""
        return list(zip(self.networks, (self.actor_target, self.critic_target, None, None), strict=True))

    def get_predictor(self) -> Predictor:
        """Return the calling thread's predictor for the current actor."""
        cache = self._kernel_cache.get("predictors") or self._kernel_cache.setdefault("predictors", threading.local())
        predictor = getattr(cache, "predictor", None)
        if predictor is None or predictor.actor is not self.actor or predictor.guard.has_changed():
            predictor = cache.predictor = make_predictor(self.actor)
        return predictor

    def _get_constructor_parameters(self) -> dict[str, Any]:
        names = ["observation_space", "action_space", *inspect.getfullargspec(MlpPolicy).kwonlyargs]
        return {name: getattr(self, name) for name in names}

    def forward(self, observation: PyTorchObs, deterministic: bool = False) -> torch.Tensor:
        """Return actions in [-1, 1], shape (batch_size, action_dim)."""
        return self.actor(observation)

    def _predict(self, observation: PyTorchObs, deterministic: bool = False) -> torch.Tensor:
        return self.actor(observation)

    def predict_scaled_actions(self, batch: Any, n_rows: int, deterministic: bool = True) -> np.ndarray:
        return self.get_predictor().predict(batch, n_rows) if n_rows else self.actor.predict_scaled_actions(batch, 0)

    def _build_torch_actor(self) -> nn.Module:
        return self.actor


class CnnPolicy(MlpPolicy):
    """The policy for images, which it reads through `DdpgCNN`."""

    type_tag = "deep CnnPolicy"

    default_extractor = DdpgCNN


class MultiInputPolicy(MlpPolicy):
    """The policy for Dict observations, which it reads through SB3's `CombinedExtractor`."""

    type_tag = "deep MultiInputPolicy"

    default_extractor = CombinedExtractor


SB3_POLICY_MAP: dict[Any, Any] = {
    sb3_policies.MlpPolicy: MlpPolicy,
    sb3_policies.CnnPolicy: CnnPolicy,
    sb3_policies.MultiInputPolicy: MultiInputPolicy,
}
