"""An actor or a critic run by torch's autograd and optimizers, on any device and with any modules."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from sb3_dpg.compat.torch import foreach_lerp_
from sb3_dpg.deep.backends.base import BackendConfig, NetworkDivergedError
from sb3_dpg.deep.networks import Actor, Critic
from sb3_dpg.deep.normalization import NormMode
from sb3_dpg.deep.optimizers import MAX_ABS_WEIGHT, enable_fused_step
from sb3_dpg.deep.torch_layers import BatchNorm


class NetworkInputs(NamedTuple):
    """Preprocessed observations, and each extractor's detached output for them."""

    observations: Any
    features: dict[torch.nn.Module, torch.Tensor]


class AutogradNetwork:
    """Implements `update.Network` for tensors. Its divergence checks synchronize with the device.

    :param target: The target network, or None if `network` is not trained.
    :param share_features_extractor: Whether the actor uses the critic's extractor, without training it.
    """

    def __init__(
        self,
        network: Actor | Critic,
        target: Actor | Critic | None,
        config: BackendConfig,
        share_features_extractor: bool,
    ) -> None:
        self._network, self._modules, self._device = network, list(network.modules()), network.device
        self._config, self._share_features_extractor = config, share_features_extractor
        self._recorded_stats: dict[BatchNorm, list[torch.Tensor]] = {}
        if target is not None:
            self._params, self._target_params = (
                module.get_trained_parameters(share_features_extractor) for module in (network, target)
            )
            enable_fused_step(network.optimizer)

    @contextlib.contextmanager
    def _use_mode(self, mode: NormMode) -> Iterator[None]:
        """Set the modules to `mode`, and to evaluation mode on exit. `Module.train` is too slow for every pass."""
        if mode == NormMode.RECORD_STATS:
            self._recorded_stats.clear()
        for module in self._modules:
            vars(module)["training"] = mode in (NormMode.BATCH_STATS, NormMode.TRAIN)
            if isinstance(module, BatchNorm):
                vars(module)["update_running_stats"] = mode == NormMode.TRAIN
                if mode in (NormMode.RECORD_STATS, NormMode.RECORDED_STATS):
                    vars(module)["recorded_stats"] = self._recorded_stats.setdefault(module, [])
        autocast = (
            torch.autocast(self._device.type, torch.bfloat16, cache_enabled=False) if self._config.bfloat16 else None
        )
        try:
            with autocast or contextlib.nullcontext():
                yield
        finally:
            for module in self._modules:
                vars(module)["training"] = False
                vars(module).pop("recorded_stats", None)

    def _extract_features(self, inputs: NetworkInputs, requires_grad: bool) -> torch.Tensor:
        """Return the features of `inputs`. A shared extractor runs once per batch."""
        extractor = self._network.features_extractor
        trains_extractor = requires_grad and isinstance(self._network, Critic)
        if self._share_features_extractor and extractor in inputs.features and not trains_extractor:
            return inputs.features[extractor]
        with torch.set_grad_enabled(requires_grad):
            features = extractor(inputs.observations)
        inputs.features[extractor] = features.detach()
        return features

    def _run_heads(self, features: torch.Tensor, actions: torch.Tensor | None) -> torch.Tensor:
        outputs = [head(features, actions) for head in self._network.heads]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, 1)

    def forward(self, inputs: NetworkInputs, actions: Any, mode: NormMode) -> Any:
        requires_grad = mode == NormMode.TRAIN
        with self._use_mode(mode), torch.set_grad_enabled(requires_grad):
            self._outputs = self._run_heads(self._extract_features(inputs, requires_grad), actions).float()
        return self._outputs.detach()

    def compute_q_and_dq_da(self, inputs: NetworkInputs, actions: Any) -> tuple[Any, Any]:
        actions = actions.detach().requires_grad_()
        with self._use_mode(self._config.dq_da_mode), torch.enable_grad():
            q_values = self._network.heads[0](self._extract_features(inputs, False), actions).float()
        return q_values.detach(), torch.autograd.grad(q_values, actions, torch.ones_like(q_values))[0]

    def check_bounded(self, values: Any, limit: Any) -> None:
        if not abs(values).max() <= limit:
            raise NetworkDivergedError(self._network.name)

    @torch.no_grad()
    def backward_and_step(self, grad_output: Any, tau: float) -> None:
        for param in self._params:
            param.grad = None
        self._backward(grad_output)
        self._step(tau)

    def _backward(self, grad_output: Any) -> None:
        if self._outputs.requires_grad:
            self._outputs.backward(grad_output)

    def _step(self, tau: float) -> None:
        optimizer, (coefficients, is_decoupled) = self._network.optimizer, self._config.weight_decay
        gradients = {param: param.grad for param in self._params if param.grad is not None}
        for param in () if is_decoupled else gradients.keys() & coefficients.keys():
            gradients[param].add_(param, alpha=coefficients[param])
        grad_norm = float(torch.nn.utils.get_total_norm(gradients.values()))
        if not (grad_norm <= MAX_ABS_WEIGHT**2 and optimizer.param_groups[0]["lr"] <= MAX_ABS_WEIGHT):
            raise NetworkDivergedError(self._network.name)
        for group in optimizer.param_groups if is_decoupled else ():
            for param in group["params"]:
                if param.grad is not None and param in coefficients:
                    param.mul_(1 - group["lr"] * coefficients[param])
        optimizer.step()
        if tau > 0:
            foreach_lerp_(self._target_params, self._params, tau)
