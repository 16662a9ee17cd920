"""The back end of `AutogradUpdate`: the policy's own torch modules, whose outputs keep their autograd graphs."""

from typing import Any

import torch

from sb3_dpg.buffers.sampling import ReplayBatch
from sb3_dpg.deep.backends.autograd import AutogradNetwork
from sb3_dpg.deep.backends.base import Backend, BackendConfig
from sb3_dpg.deep.normalization import NormMode
from sb3_dpg.deep.update import Networks


class DifferentiableNetwork(AutogradNetwork):
    """A network whose `backward_and_step` takes a scalar loss in place of `grad_output`."""

    def evaluate(self, observations: Any, actions: torch.Tensor | None, mode: NormMode) -> torch.Tensor:
        """Return the logits or the Q-values for tensors of raw `observations`."""
        with self._use_mode(mode):
            return self._run_heads(self._network.extract_features(observations), actions).float()

    def forward(self, inputs: Any, actions: Any, mode: NormMode) -> Any:
        return self.evaluate(inputs, actions, mode).detach()

    def _backward(self, loss: torch.Tensor) -> None:
        if params := [param for param in self._params if param.requires_grad]:
            loss.backward(inputs=params)


class DifferentiableBackend(Backend):
    """Samples and scales each batch on the host, and runs every network pass in torch, on any device."""

    def __init__(self, policy: Any, config: BackendConfig) -> None:
        super().__init__(policy, config)
        share, pairs = policy.share_features_extractor, policy.get_network_pairs()
        self.networks = Networks(*(DifferentiableNetwork(network, target, config, share) for network, target in pairs))

    def convert_batch(self, batch: ReplayBatch) -> ReplayBatch:
        """Return `batch` as tensors on the policy's device."""
        as_tensors = self.policy.actor.preprocessor.as_tensors
        obs, actions, rewards, next_obs, discounts = map(as_tensors, batch)
        return ReplayBatch(obs, actions.float(), rewards.float(), next_obs, discounts.float())

    def prepare_inputs(self, batch: ReplayBatch) -> tuple[Any, Any]:
        return batch.observations, batch.next_observations
