"""Runs several critics as one MLP of batched matmuls."""

import copy
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from sb3_dpg.deep.torch_layers import BatchNorm, Mlp


def can_batch(heads: list[Any]) -> bool:
    """Return whether `heads` are several `Mlp`s that differ in their parameters' values only."""
    signatures = {(repr(head), head.action_gain, head.action_layer) if type(head) is Mlp else None for head in heads}
    if len(heads) < 2 or len(signatures) > 1 or None in signatures or heads[0].action_layer != 0:
        return False
    layers = [layer for block in heads[0].blocks for layer in block if list(layer.parameters())]
    has_batch_norm = any(isinstance(module, BatchNorm) for module in heads[0].modules())
    return not has_batch_norm and all(
        type(layer) in (nn.Linear, nn.LayerNorm) and layer.bias is not None for layer in layers
    )


class _BatchedLayer(nn.Module):
    """Linear or LayerNorm `layers` on inputs (n_critics, batch_size, n), or (batch_size, n) for all alike."""

    def __init__(self, layers: list[Any]) -> None:
        super().__init__()
        self.eps = getattr(layers[0], "eps", None)
        self.weight, self.bias = (
            nn.Parameter(param.detach().as_strided((len(layers), *param.shape), (param.numel(), *param.stride())))
            for param in (layers[0].weight, layers[0].bias)
        )

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        if self.eps is None:
            return torch.baddbmm(self.bias[:, None], inputs.expand(len(self.weight), -1, -1), self.weight.mT)
        return torch.addcmul(
            self.bias[:, None], functional.layer_norm(inputs, inputs.shape[-1:], eps=self.eps), self.weight[:, None]
        )


def make_batched_mlp(heads: list[Any]) -> Mlp:
    """Return a view of `heads` with outputs (n_critics, batch_size, 1). Corresponding parameters must be adjacent."""
    replacements = {
        id(layers[0]): _BatchedLayer(list(layers))
        for layers in zip(*(head.modules() for head in heads), strict=True)
        if type(layers[0]) in (nn.Linear, nn.LayerNorm)
    }
    return copy.deepcopy(heads[0], replacements)
