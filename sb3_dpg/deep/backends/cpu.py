"""The back end for built-in networks on a CPU: kernels on views of torch's weights and Adam state."""

import functools
from typing import Any

import numpy as np
import torch

from sb3_dpg.buffers.sampling import ReplayBatch
from sb3_dpg.deep.backends.base import Backend, BackendConfig, NetworkDivergedError
from sb3_dpg.deep.backends.cpu_graph import UpdateGraphs
from sb3_dpg.deep.cpu.adam import Adam
from sb3_dpg.deep.cpu.ensemble import FusedMlpEnsemble
from sb3_dpg.deep.cpu.matmul import MatmulDispatcher
from sb3_dpg.deep.cpu.preprocessing import FusedPreprocessor
from sb3_dpg.deep.cpu.stream import Stream
from sb3_dpg.deep.networks import Actor, Critic
from sb3_dpg.deep.update import ActorCriticUpdate, Networks, UpdateInputs
from sb3_dpg.jit.task_graph import TaskGraph


class _FusedNetwork:
    """Implements `update.Network` on a stream."""

    def __init__(
        self, network: Actor | Critic, target: Actor | Critic | None, config: BackendConfig, stream: Stream
    ) -> None:
        matmul = MatmulDispatcher(config.bfloat16)
        self._heads = FusedMlpEnsemble(network.heads, config.batch_size, matmul, target is not None, stream)
        self._stream, self._make_error = stream, functools.partial(NetworkDivergedError, network.name)
        self.forward = self._heads.forward
        self.compute_q_and_dq_da = functools.partial(self._heads.compute_q_and_dq_da, mode=config.dq_da_mode)
        if target is not None:
            target_params = dict(zip(network.parameters(), target.parameters(), strict=True))
            for param, gradient in self._heads.gradients.items():
                param.grad = torch.from_numpy(gradient)  # for callbacks that log it
            self.adam = Adam(network.optimizer, self._heads.gradients, target_params, config.weight_decay)
            self._finish_step = TaskGraph(self.adam.make_final_nodes(self._make_error))

    def check_bounded(self, values: Any, limit: Any) -> None:
        self._stream.check_bounded(values, limit, self._make_error)

    def backward_and_step(self, grad_output: Any, tau: Any) -> None:
        self.adam.read_hyperparams()
        self._stream.write(self.adam.tau, tau)
        self._heads.backward(grad_output, self.adam.make_update_nodes)
        self._stream.launch(self._finish_step)


class CpuBackend(Backend):
    """Runs every operation in kernels. It needs flat observations, fusable MLPs and Adam or AdamW.

    An update with a user's code makes one compiled call per network operation. Any other is one call in all.
    """

    uses_torch_rng = False

    def __init__(self, policy: Any, config: BackendConfig) -> None:
        super().__init__(policy, config)
        self._stream = Stream()
        self._preprocessors = [
            FusedPreprocessor(policy.flattener, policy.actor.preprocessor, config.batch_size) for _ in range(2)
        ]
        networks: list[Any] = [
            _FusedNetwork(network, target, config, self._stream) for network, target in policy.get_network_pairs()
        ]
        self.networks, self._adams = Networks(*networks), [network.adam for network in networks[:2]]
        self._graphs = UpdateGraphs(policy, self.networks, self._preprocessors, self._stream)

    def run_update(self, update: ActorCriticUpdate, inputs: UpdateInputs) -> dict[str, float]:
        if (graph := self._graphs.get_graph(update, inputs)) is None:
            return super().run_update(update, inputs)
        for adam in self._adams:
            adam.read_hyperparams()
        return graph.replay(update.config, inputs)

    def prepare_inputs(self, batch: ReplayBatch) -> tuple[np.ndarray, np.ndarray]:
        for preprocessor, obs in zip(self._preprocessors, (batch.observations, batch.next_observations), strict=True):
            preprocessor.write_inputs(obs, self.config.batch_size)
            self._stream.launch(preprocessor.graph)
        return self._preprocessors[0].features, self._preprocessors[1].features
