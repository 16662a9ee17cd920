"""Decides when the CPU kernels compute exactly what torch modules would."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor
from torch import nn

from sb3_dpg.common.guard import has_hooks
from sb3_dpg.common.overrides import is_overridden
from sb3_dpg.deep.networks import Actor, Critic
from sb3_dpg.deep.normalization import EPSILON
from sb3_dpg.deep.optimizers import is_fusable_adam
from sb3_dpg.deep.preprocessing import ObservationPreprocessor, get_image_keys
from sb3_dpg.deep.torch_layers import STATELESS_ACTIVATIONS, BatchNorm, DdpgCNN, Mlp, ZeroMeanConv2d

_EMPTY = np.zeros(0, np.float32)
_FUSABLE_BLOCKS = {(nn.Linear,)} | {
    (nn.Linear, *norm, activation)
    for norm in ((), (BatchNorm,), (nn.LayerNorm,))
    for activation in STATELESS_ACTIVATIONS
}


def as_numpy(tensor: torch.Tensor | None) -> np.ndarray:
    """Return a view of a CPU tensor, or an empty array for None."""
    return _EMPTY if tensor is None else tensor.detach().numpy()


def is_viewable(tensor: torch.Tensor) -> bool:
    """Return whether kernels can work on `tensor`'s memory."""
    return tensor.is_cpu and tensor.dtype == torch.float32 and tensor.is_contiguous()


def _can_fuse_block(block: Any) -> bool:
    if type(block) is not nn.Sequential or tuple(map(type, block)) not in _FUSABLE_BLOCKS:
        return False
    return not any(
        (type(layer) is nn.ELU and layer.alpha != 1.0)
        or (type(layer) is nn.LayerNorm and layer.eps != EPSILON)
        or (type(layer) is BatchNorm and block[0].bias is not None)
        for layer in block
    )


def _can_fuse_mlp(mlp: nn.Module) -> bool:
    return (
        type(mlp) is Mlp
        and not has_hooks(mlp)
        and all(map(is_viewable, mlp.parameters()))
        and (mlp.input_norm is None or type(mlp.input_norm) is BatchNorm)
        and all(map(_can_fuse_block, mlp.blocks))
    )


def _has_flattening_extractor(network: Any) -> bool:
    return (
        type(network.features_extractor) in (FlattenExtractor, CombinedExtractor)
        and not get_image_keys(network.observation_space)
        and not list(network.features_extractor.parameters())
    )


def _can_fuse_convolution(module: Any) -> bool:
    return (
        type(module) in (nn.Conv2d, ZeroMeanConv2d)
        and (module.padding, module.dilation, module.groups) == ((0, 0), (1, 1), 1)
        and module.stride[0] == module.stride[1]
        and module.bias is not None
    )


def _has_default_preprocessor(network: Any) -> bool:
    preprocessor = network.preprocessor
    is_default = type(preprocessor) is ObservationPreprocessor and not has_hooks(preprocessor)
    return is_default and network.device.type == "cpu"


def can_standardize_vectors(network: Any) -> bool:
    """Return whether `FusedPreprocessor` computes the preprocessor of `network`, whatever its extractor."""
    space = network.observation_space
    return _has_default_preprocessor(network) and isinstance(space, spaces.Box) and len(space.shape) == 1


def can_convert_images(network: Any) -> bool:
    """Return whether `ImageConverter` computes the preprocessor of `network`."""
    preprocessor = network.preprocessor
    is_converted = _has_default_preprocessor(network) and preprocessor.channels_last and preprocessor.normalize_images
    return is_converted and is_image_space(network.observation_space)


def can_fuse_cnn(network: Any) -> bool:
    """Return whether kernels can run the preprocessor and the convolutional extractor of `network`."""
    extractor = network.features_extractor
    if type(extractor) is not DdpgCNN or type(extractor.cnn) is not nn.Sequential or has_hooks(extractor):
        return False
    *layers, last_layer = extractor.cnn
    return (
        can_convert_images(network)
        and not is_overridden(extractor, "forward")
        and type(last_layer) is nn.Flatten
        and all(map(_can_fuse_convolution, layers[::2]))
        and [*map(type, layers[1::2])] == [nn.ReLU] * len(layers[::2])
        and len(params := list(extractor.parameters())) == len(layers)  # none is tied
        and all(map(is_viewable, params))
    )


def can_fuse_network(network: Any, allows_cnn: bool = False) -> bool:
    """Return whether kernels can run all of an actor or a critic, from its raw observations."""
    if type(network) is Actor and (type(network.mu), *map(type, network.mu.children())) != (
        nn.Sequential,
        Mlp,
        nn.Tanh,
    ):
        return False
    return (
        type(network) in (Actor, Critic)
        and type(network.preprocessor) is ObservationPreprocessor
        and (_has_flattening_extractor(network) or (allows_cnn and can_fuse_cnn(network)))
        and not has_hooks(network)
        and all(map(_can_fuse_mlp, network.heads))
    )


def has_fusable_mlps(policy: Any) -> bool:
    """Return whether kernels can train the dense layers of all of a policy's networks."""
    heads = [head for network in policy.networks for head in network.heads]
    # Kernels overwrite each layer's gradient, where autograd accumulates those of tied parameters.
    param_ids = [id(param) for head in heads for _, param in head.named_parameters(remove_duplicate=False)]
    return all(map(_can_fuse_mlp, heads)) and len(set(param_ids)) == len(param_ids)


def can_fuse_policy(policy: Any) -> bool:
    """Return whether kernels can run a policy's entire update, including its optimizers."""
    return (
        has_fusable_mlps(policy)
        and all(map(can_fuse_network, policy.networks))
        and all(
            is_fusable_adam(network.optimizer, list(network.parameters())) for network in (policy.actor, policy.critic)
        )
    )
