"""The online algorithms' linear and neural policies."""

from collections.abc import Sequence
from typing import Any

from gymnasium import spaces
from numpy.typing import ArrayLike
from torch import nn

from sb3_dpg.common import validation
from sb3_dpg.common.policy import ACTIVATIONS
from sb3_dpg.online.base_policy import OnlinePolicy
from sb3_dpg.online.features import build_feature_map
from sb3_dpg.online.network import WEIGHT_OFFSET

_ACTIVATION_CODES: dict[Any, int] = {cls.__name__.lower(): code for cls, code in ACTIVATIONS.items()} | ACTIVATIONS
_LAYER_NORM_INIT_SCALE = 0.2  # a layer norm ignores the scale, and small weights let the features change quickly


class LinearPolicy(OnlinePolicy):
    """An actor and a critic that are linear in a feature map. See `OnlinePolicy` for the other parameters.

    :param features: "tiles", "rbf", "fourier" or "raw".
    :param features_kwargs: Keyword arguments of that feature map.
    :param vf_features: The critic's feature map; defaults to `features`.
    :param vf_features_kwargs: Keyword arguments of the critic's feature map. If this and `vf_features` are both None,
        the critic shares the actor's features.
    """

    type_tag = "online LinearPolicy"

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Box,
        weight_names: Sequence[str] = (),
        initial_std: float = 1.0,
        *,
        features: str = "tiles",
        features_kwargs: dict[str, Any] | None = None,
        vf_features: str | None = None,
        vf_features_kwargs: dict[str, Any] | None = None,
        observation_scaling: str = "auto",
        observation_bounds: ArrayLike | None = None,
    ) -> None:
        super().__init__(
            observation_space, action_space, weight_names, initial_std, observation_scaling, observation_bounds
        )
        self._subclass_kwargs = {
            "features": features,
            "features_kwargs": features_kwargs,
            "vf_features": vf_features,
            "vf_features_kwargs": vf_features_kwargs,
        }
        actor_features = critic_features = build_feature_map(features, features_kwargs, self.flattener.categorical)
        if vf_features or vf_features_kwargs:
            critic_features = build_feature_map(vf_features or features, vf_features_kwargs, self.flattener.categorical)
        self._build_networks(actor_features, critic_features)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return super()._get_constructor_parameters() | {"observation_bounds": self.observation_bounds}


class MlpPolicy(OnlinePolicy):
    """An actor and a critic that are multilayer perceptrons. See `OnlinePolicy` for the other parameters.

    :param net_arch: Hidden layer sizes: one list for both networks, or dict(pi=[...], vf=[...]). Defaults to [128], or
        to [128, 128] with `layer_norm`.
    :param activation_fn: torch's ReLU, Tanh, Sigmoid or ELU class, or its name in lower case. Defaults to Tanh, or to
        ReLU with `layer_norm`.
    :param layer_norm: Standardize each hidden layer before its activation. An algorithm's `preconditioned` sets it.
    :param input_gain: Multiplies the first layer's initial weights. Defaults to max(8 / (n_inputs + 1), 0.6), as
        low-dimensional inputs need steeper activations, or to 2 with `layer_norm`.
    """

    type_tag = "online MlpPolicy"

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Box,
        weight_names: Sequence[str] = (),
        initial_std: float = 1.0,
        *,
        net_arch: list[int] | dict[str, list[int]] | None = None,
        activation_fn: type[nn.Module] | str | None = None,
        layer_norm: bool = False,
        input_gain: float | None = None,
        observation_scaling: str = "auto",
    ) -> None:
        super().__init__(observation_space, action_space, weight_names, initial_std, observation_scaling, None)
        self._subclass_kwargs = {
            "net_arch": net_arch,
            "activation_fn": activation_fn,
            "input_gain": input_gain,
            "layer_norm": layer_norm,
        }
        layer_norm = validation.check_bool("layer_norm", layer_norm)
        if net_arch is None:
            net_arch = [128, 128] if layer_norm else [128]
        if activation_fn is None:
            activation_fn = "relu" if layer_norm else "tanh"
        if isinstance(net_arch, dict) and set(net_arch) == {"pi", "vf"}:
            net_arch = {"pi": net_arch["pi"], "qf": net_arch["vf"]}
        actor_arch, critic_arch = validation.parse_net_arch(net_arch)
        activation = _ACTIVATION_CODES[validation.check_choice("activation_fn", activation_fn, _ACTIVATION_CODES)]
        features = build_feature_map("raw", None, self.flattener.categorical)
        if input_gain is None:
            input_gain = 2.0 if layer_norm else max(8 / features.size, 0.6)
        input_gain = validation.check_float("input_gain", input_gain, 0, 100, open_low=True)
        self._build_networks(features, features, actor_arch, critic_arch, activation, layer_norm)
        for name, layout in self.layouts.items():
            self.weights[name][: layout[1, WEIGHT_OFFSET]] *= input_gain
            if layer_norm:
                self.weights[name][:] *= _LAYER_NORM_INIT_SCALE
