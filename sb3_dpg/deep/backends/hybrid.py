"""The general back end: autograd and torch's optimizers, with CPU kernels wherever they apply."""

import functools
from collections.abc import Callable
from typing import Any, cast

import numpy as np
import torch

from sb3_dpg.buffers.sampling import ReplayBatch
from sb3_dpg.deep.backends.autograd import AutogradNetwork, NetworkInputs
from sb3_dpg.deep.backends.base import Backend, BackendConfig, NetworkDivergedError
from sb3_dpg.deep.cpu import eligibility
from sb3_dpg.deep.cpu.adam import Adam
from sb3_dpg.deep.cpu.cnn import FusedCnn, ImageConverter
from sb3_dpg.deep.cpu.eligibility import as_numpy, is_viewable
from sb3_dpg.deep.cpu.ensemble import FusedMlpEnsemble
from sb3_dpg.deep.cpu.matmul import MatmulDispatcher
from sb3_dpg.deep.cpu.preprocessing import FusedPreprocessor
from sb3_dpg.deep.cpu.stream import Stream
from sb3_dpg.deep.networks import Actor
from sb3_dpg.deep.normalization import NormMode
from sb3_dpg.deep.optimizers import is_fusable_adam
from sb3_dpg.deep.update import Networks
from sb3_dpg.jit.task_graph import TaskGraph

_STEPS_PER_FLUSH = 100
_FLUSH_THRESHOLD = 1e-30
_MIN_OPS_PER_THREAD = 12_000_000
"""Torch's own threads spin after each of its operations, so beside them only a large matmul gains from more."""


def _flush_optimizer_state(optimizer: torch.optim.Optimizer) -> None:
    """Zero near-denormal moments, which dead units decay into and which slow torch's worker threads."""
    for state in optimizer.state.values():
        if int(state.get("step", 1)) % _STEPS_PER_FLUSH:
            return
        for moment in state.values():
            if torch.is_tensor(moment) and moment.is_floating_point():
                moment.masked_fill_(moment.abs() < _FLUSH_THRESHOLD, 0)


class _NumpyNetwork(AutogradNetwork):
    """Takes and returns NumPy arrays, and steps with the fused Adam kernel if it applies."""

    def __init__(self, stream: Stream, *args: Any) -> None:
        super().__init__(*args)
        self._stream = stream
        self._adam: Adam | None = None
        self._static_gradients: dict[Any, torch.Tensor] = {}
        self._gradient_copies: dict[Any, Any] = {}

    def _to_tensor(self, array: np.ndarray | None) -> torch.Tensor | None:
        return None if array is None else torch.from_numpy(np.array(array, np.float32, order="C")).to(self._device)

    def forward(self, inputs: NetworkInputs, actions: Any, mode: NormMode) -> Any:
        return super().forward(inputs, self._to_tensor(actions), mode).numpy(force=True)

    def compute_q_and_dq_da(self, inputs: NetworkInputs, actions: Any) -> tuple[Any, Any]:
        q_values, dq_da = super().compute_q_and_dq_da(inputs, self._to_tensor(actions))
        return q_values.numpy(force=True), dq_da.numpy(force=True)

    def _backward(self, grad_output: Any) -> None:
        super()._backward(self._to_tensor(grad_output))

    def _step(self, tau: float) -> None:
        optimizer, params = self._network.optimizer, self._params
        has_dense_gradients = all(param.grad is not None and not param.grad.is_sparse for param in params)
        is_on_cpu = self._adam is not None or all(map(is_viewable, params + self._target_params))
        if not (is_fusable_adam(optimizer, params) and has_dense_gradients and is_on_cpu):
            super()._step(tau)
            if self._device.type == "cpu":
                _flush_optimizer_state(optimizer)
            return
        if self._adam is None:
            # The kernel is bound to fixed addresses, and autograd allocates new gradients in each pass.
            self._gradient_copies = {
                param: torch.empty(param.shape) for param in params if param not in self._static_gradients
            }
            gradients = {
                param: as_numpy(grad) for param, grad in (self._gradient_copies | self._static_gradients).items()
            }
            target_params = dict(zip(params, self._target_params, strict=True))
            self._adam = Adam(optimizer, gradients, target_params, self._config.weight_decay)
            final_nodes = self._adam.make_final_nodes(functools.partial(NetworkDivergedError, self._network.name))
            self._step_graph = TaskGraph(self._adam.make_update_nodes(params) + final_nodes)
        for param, gradient in self._gradient_copies.items():
            gradient.copy_(param.grad)
        self._adam.read_hyperparams()
        self._adam.tau[0] = tau
        self._stream.launch(self._step_graph)


class _FusedHeadsNetwork(_NumpyNetwork):
    """Runs the dense layers in kernels, between a torch extractor and the optimizer."""

    def __init__(self, heads: FusedMlpEnsemble, *args: Any) -> None:
        super().__init__(*args)
        self._heads = heads
        self._static_gradients = {param: torch.from_numpy(array) for param, array in heads.gradients.items()}

    def _compute_features(self, inputs: NetworkInputs, mode: NormMode) -> np.ndarray:
        with self._use_mode(mode):
            self._features = self._extract_features(inputs, mode == NormMode.TRAIN)
        return self._features.detach().float().numpy()

    def forward(self, inputs: NetworkInputs, actions: Any, mode: NormMode) -> Any:
        return self._heads.forward(self._compute_features(inputs, mode), actions, mode)

    def compute_q_and_dq_da(self, inputs: NetworkInputs, actions: Any) -> tuple[Any, Any]:
        mode = self._config.dq_da_mode
        return self._heads.compute_q_and_dq_da(self._compute_features(inputs, mode), actions, mode)

    def _backward(self, grad_output: Any) -> None:
        self._heads.backward(grad_output)
        for param, gradient in self._static_gradients.items():
            param.grad = gradient if param.requires_grad else None
        self._backward_extractor()

    def _backward_extractor(self) -> None:
        if self._features.requires_grad:
            self._features.backward(torch.tensor(self._heads.backward_input(), dtype=self._features.dtype))


class _FusedCnnNetwork(_FusedHeadsNetwork):
    """Runs the convolutions in kernels too. Its observations are the outputs of an `ImageConverter`."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        network: Any = self._network
        is_shared_copy = self._share_features_extractor and isinstance(network, Actor)
        self._trains_extractor = bool(self._heads.gradients) and not is_shared_copy
        shape = (self._config.batch_size, *network.observation_space.shape)
        self._cnn = FusedCnn(network.features_extractor, shape, self._trains_extractor, self._stream)
        if self._trains_extractor:
            self._static_gradients |= {param: torch.from_numpy(array) for param, array in self._cnn.gradients.items()}

    def _compute_features(self, inputs: NetworkInputs, mode: NormMode) -> np.ndarray:
        extractor, features = self._network.features_extractor, cast(dict[Any, np.ndarray], inputs.features)
        needs_own_pass = not self._share_features_extractor or (self._trains_extractor and mode == NormMode.TRAIN)
        if needs_own_pass or extractor not in features:
            features[extractor] = self._cnn.forward(inputs.observations)
        return features[extractor]

    def _backward_extractor(self) -> None:
        if self._trains_extractor:
            self._cnn.backward(self._heads.backward_input())


class HybridBackend(Backend):
    """Supports any module, optimizer and device."""

    def __init__(self, policy: Any, config: BackendConfig) -> None:
        super().__init__(policy, config)
        has_fusable_mlps, networks = eligibility.has_fusable_mlps(policy), []
        self._has_fused_cnn = (
            has_fusable_mlps and not config.bfloat16 and all(map(eligibility.can_fuse_cnn, policy.networks))
        )
        max_matmul_ops = config.batch_size * max(param.numel() for param in policy.critic.parameters())
        stream = Stream() if self._has_fused_cnn else Stream(max(max_matmul_ops // _MIN_OPS_PER_THREAD, 1))
        matmul = MatmulDispatcher(config.bfloat16)
        for network, target in policy.get_network_pairs():
            args = (stream, network, target, config, policy.share_features_extractor)
            if has_fusable_mlps:
                heads = FusedMlpEnsemble(network.heads, config.batch_size, matmul, target is not None, stream)
            fused_class = _FusedCnnNetwork if self._has_fused_cnn else _FusedHeadsNetwork
            networks.append(fused_class(heads, *args) if has_fusable_mlps else _NumpyNetwork(*args))
        self.networks = Networks(*networks)
        self._preprocess_obs, self._preprocess_next_obs = (self._make_preprocessor(stream) for _ in range(2))

    def prepare_inputs(self, batch: ReplayBatch) -> tuple[NetworkInputs, NetworkInputs]:
        obs, next_obs = self._preprocess_obs(batch.observations), self._preprocess_next_obs(batch.next_observations)
        return NetworkInputs(obs, {}), NetworkInputs(next_obs, {})

    def _make_preprocessor(self, stream: Stream) -> Callable[[Any], Any]:
        """Return the policy's preprocessor for NumPy batches, in one kernel where that applies."""
        actor, batch_size = self.policy.actor, self.config.batch_size
        shape = (batch_size, *(actor.observation_space.shape or ()))
        if eligibility.can_convert_images(actor):
            convert = ImageConverter(shape, stream)
            return convert if self._has_fused_cnn else lambda obs: torch.from_numpy(convert(obs)).permute(0, 3, 1, 2)
        if not eligibility.can_standardize_vectors(actor):
            return lambda obs: actor.preprocessor(actor.preprocessor.as_tensors(obs))
        fused = FusedPreprocessor(actor.flattener, actor.preprocessor, batch_size)

        def standardize(obs: np.ndarray) -> torch.Tensor:
            fused.write_inputs(obs, batch_size)
            stream.launch(fused.graph)
            return torch.from_numpy(fused.features)

        return standardize
