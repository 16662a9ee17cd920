"""The torch modules that the networks are built from."""

from collections.abc import Sequence
from typing import Any

import torch
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn
from torch.nn import functional

from sb3_dpg.deep.normalization import EPSILON, MOMENTUM

STATELESS_ACTIVATIONS = (
    *(nn.ReLU, nn.Tanh, nn.Sigmoid, nn.ELU),
    *(nn.SiLU, nn.GELU, nn.Mish, nn.LeakyReLU, nn.Softplus, nn.SELU, nn.CELU, nn.ReLU6, nn.Hardswish),
)
"""Torch's elementwise activations without parameters or randomness."""


class BatchNorm(nn.Module):
    """Like `nn.BatchNorm1d`, but the first 1 / `momentum` batches have equal weights and all state is float32.

    In training mode, the running statistics change only if `update_running_stats` is set. With `is_frozen`, the module
    always behaves as in evaluation mode.
    """

    running_mean: torch.Tensor
    running_var: torch.Tensor
    num_batches_tracked: torch.Tensor
    is_frozen = False
    recorded_stats: list[torch.Tensor] | None = None
    """A variance and a mean that replace the running ones in evaluation mode. An empty list receives the batch's."""
    momentum = MOMENTUM  # pickled modules of formats 1 and 2 lack the attribute

    def __init__(self, num_features: int, affine: bool = True, momentum: float = MOMENTUM) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(num_features)) if affine else None
        self.bias = nn.Parameter(torch.zeros(num_features)) if affine else None
        self.register_buffer("running_mean", torch.zeros(num_features))
        self.register_buffer("running_var", torch.ones(num_features))
        self.register_buffer("num_batches_tracked", torch.zeros(1))
        self.momentum, self.update_running_stats = momentum, True

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        """Normalize `inputs` of shape (batch_size, num_features)."""
        if self.is_frozen or not self.training:
            variance, mean = self.running_var, self.running_mean
            if self.recorded_stats is not None and not self.is_frozen:
                self.recorded_stats[:] = self.recorded_stats or torch.var_mean(inputs.float(), 0, correction=0)
                variance, mean = self.recorded_stats
                max_deviation = ((len(inputs) - 1) * (variance + EPSILON)).sqrt()
                inputs = inputs.clamp(mean - max_deviation, mean + max_deviation)
            return functional.batch_norm(inputs, mean, variance, self.weight, self.bias, eps=EPSILON)
        if not self.update_running_stats:
            return functional.batch_norm(inputs, None, None, self.weight, self.bias, True, eps=EPSILON)
        mean, variance = torch.zeros_like(self.running_mean), torch.zeros_like(self.running_var)
        outputs = functional.batch_norm(inputs, mean, variance, self.weight, self.bias, True, 1.0, EPSILON)
        momentum = self.num_batches_tracked.add_(1).reciprocal().clamp(self.momentum, 1)
        is_finite = variance < torch.inf
        for running_value, batch_value in ((self.running_mean, mean), (self.running_var, variance)):
            running_value.lerp_(batch_value.where(is_finite, running_value), momentum)
        return outputs


class RewardScaler(nn.Module):
    """The factor `scale` by which the update multiplies rewards. Calling it converts Q-values to the env's units."""

    scale: torch.Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("scale", torch.ones(1))

    def forward(self, q_values: torch.Tensor) -> torch.Tensor:
        return q_values / self.scale

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        state_dict.setdefault(prefix + "scale", self.scale)  # formats 1 and 2 lack it
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


class Mlp(nn.Module):
    """Dense layers, each hidden one followed by an optional norm and an activation.

    :param sizes: The number of input features, then each layer's width.
    :param norm: "layer" normalizes every hidden layer. "batch" normalizes the input, without an affine map, and the
        hidden layers before the action joins, which then need no bias.
    :param last_layer_bound: Initialize the output layer uniformly within this bound.
    :param action_dim: The size of a critic's action input.
    :param action_layer: The index of the layer whose input the action is appended to.
    :param balance_action: Scale the action by `action_gain`, between 1 and 5, according to that layer's input size.
    :param batch_norm_momentum: See `BatchNorm`.
    """

    def __init__(
        self,
        sizes: Sequence[int],
        activation_fn: type[nn.Module],
        norm: str | None,
        last_layer_bound: float | None,
        action_dim: int = 0,
        action_layer: int = 0,
        balance_action: bool = False,
        batch_norm_momentum: float = MOMENTUM,
    ) -> None:
        super().__init__()
        n_hidden = len(sizes) - 2
        self.action_dim = action_dim
        self.action_layer = max(min(action_layer, n_hidden - 1), 0) if action_dim else -1
        self.action_gain = 1.0
        if balance_action:
            self.action_gain = min(max((2 * sizes[self.action_layer] / action_dim) ** 0.5, 1.0), 5.0)
        self.input_norm = BatchNorm(sizes[0], affine=False, momentum=batch_norm_momentum) if norm == "batch" else None
        self.blocks = nn.ModuleList()
        for index in range(n_hidden + 1):
            in_features, out_features = sizes[index] + action_dim * (index == self.action_layer), sizes[index + 1]
            has_batch_norm = norm == "batch" and index < (self.action_layer if action_dim else n_hidden)
            linear = nn.Linear(in_features, out_features, bias=not has_batch_norm)  # U(+-1 / sqrt(fan_in))
            block = nn.Sequential(linear)
            if index < n_hidden:
                if has_batch_norm:
                    block.append(BatchNorm(out_features, momentum=batch_norm_momentum))
                elif norm == "layer":
                    block.append(nn.LayerNorm(out_features, EPSILON))
                block.append(activation_fn())
            self.blocks.append(block)
        if last_layer_bound:
            for param in linear.parameters():
                nn.init.uniform_(param, -last_layer_bound, last_layer_bound)

    def forward(self, inputs: torch.Tensor, actions: torch.Tensor | None = None) -> torch.Tensor:
        """Map `inputs` (batch_size, sizes[0]) and a critic's `actions` to the shape (batch_size, sizes[-1])."""
        if self.input_norm is not None:
            inputs = self.input_norm(inputs)
        for index, block in enumerate(self.blocks):
            if actions is not None and index == self.action_layer:
                inputs = torch.cat([inputs, actions if self.action_gain == 1 else self.action_gain * actions], -1)
            inputs = block(inputs)
        return inputs


class ZeroMeanConv2d(nn.Conv2d):
    """A convolution whose filters sum to zero, so that a bright background cannot saturate its ReLUs."""

    def forward(self, images: torch.Tensor) -> torch.Tensor:  # type: ignore[override]
        weight = self.weight - self.weight.mean((1, 2, 3), keepdim=True)
        return functional.conv2d(images, weight, self.bias, self.stride, self.padding, self.dilation, self.groups)


class DdpgCNN(BaseFeaturesExtractor):
    """Three convolutions of 32 filters without pooling, with about as many weights as in Lillicrap et al. 2016.

    :param features_dim: Append a dense layer of this width, as SB3's `NatureCNN` does.
    """

    def __init__(self, observation_space: spaces.Space, features_dim: int | None = None) -> None:
        shape = observation_space.shape or ()
        if len(shape) != 3 or min(shape[1:]) < 25:
            raise ValueError(
                f"CnnPolicy requires channel-first images of at least 25 x 25 pixels, got {observation_space}"
            )
        layers = nn.Sequential()
        for convolution in (ZeroMeanConv2d(shape[0], 32, 7, 3), nn.Conv2d(32, 32, 3, 2), nn.Conv2d(32, 32, 3)):
            layers.extend([convolution, nn.ReLU(inplace=True)])
        layers.append(nn.Flatten())
        if features_dim is not None:
            layers.extend([nn.Linear(layers(torch.zeros(1, *shape)).shape[1], features_dim), nn.ReLU()])
        super().__init__(observation_space, layers(torch.zeros(1, *shape)).shape[1])
        self.cnn = layers

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        """Map `images` (batch_size, C, H, W) to features (batch_size, features_dim)."""
        return self.cnn(images)
