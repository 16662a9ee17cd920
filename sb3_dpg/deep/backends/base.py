"""The base class of the back ends, and the interface that `DeepLearner` calls."""

from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from stable_baselines3.common.vec_env import VecNormalize

from sb3_dpg.buffers.replay import DPGReplayBuffer
from sb3_dpg.buffers.sampling import SampleIndices
from sb3_dpg.common.running_stats import update_recent_stats
from sb3_dpg.deep.backends.target_buffers import TargetBuffers
from sb3_dpg.deep.cpu import kernels
from sb3_dpg.deep.cpu.config import flush_denormals
from sb3_dpg.deep.normalization import NormMode
from sb3_dpg.deep.optimizers import WeightDecay
from sb3_dpg.deep.update import ActorCriticUpdate, Operations, UpdateInputs
from sb3_dpg.jit.compilation import compile_kernel


class NetworkDivergedError(Exception):
    """The network `args[0]`, "actor" or "critic", has diverged. Its weights are still finite."""


class BackendConfig(NamedTuple):
    """The options that a back end is built for."""

    batch_size: int
    bfloat16: bool
    weight_decay: WeightDecay
    dq_da_mode: NormMode
    """The critic's mode in `compute_q_and_dq_da`."""
    backend_class: type | None = None
    """The back end that the update requires, or None for any."""


class Backend(Operations):
    """Implements `update.Operations` for NumPy arrays, on the memory of one policy.

    A subclass supplies `networks` and `prepare_inputs`. It is rebuilt when `ModuleGuard` sees a change.
    """

    xp = np
    uses_torch_rng: ClassVar[bool] = True
    """Whether it can run a user's module, which may draw from torch's global generator as dropout does."""
    is_asynchronous: ClassVar[bool] = False
    """Whether `run_update` returns before the update has finished, with the results of an earlier one."""

    def __init__(self, policy: Any, config: BackendConfig) -> None:
        self.policy, self.config = policy, config
        self._target_buffers = TargetBuffers(policy)

    def run_update(self, update: ActorCriticUpdate, inputs: UpdateInputs) -> dict[str, float]:
        """Run one update, and return its results."""
        with flush_denormals(), np.errstate(all="ignore"):
            return {name: float(value) for name, value in update(inputs).items()}

    def wait_for_updates(self) -> dict[str, float]:
        """Return the last results of an asynchronous back end's updates, or raise their `NetworkDivergedError`."""
        return {}

    def is_applicable(self) -> bool:
        """Return whether the back end's assumptions about values, which `ModuleGuard` does not see, still hold."""
        return True

    def gather_batch(self, buffer: DPGReplayBuffer, indices: SampleIndices, normalizer: VecNormalize | None) -> Any:
        """Return the `batch` of the `UpdateInputs` that `run_update` takes."""
        return buffer.gather_batch(indices, normalizer)

    def to_scalar(self, value: Any) -> float:
        return float(value)

    def as_array(self, tensor: torch.Tensor) -> np.ndarray:
        return tensor.numpy(force=True)

    def fill_buffer(self, tensor: torch.Tensor, value: Any) -> None:
        tensor.fill_(value)

    def update_running_stats(self, running_stats: torch.Tensor, columns: list[np.ndarray], is_frozen: bool) -> None:
        host_stats = running_stats.cpu()
        update_recent_stats(host_stats.numpy(), np.concatenate(columns, axis=1, dtype=np.float64), is_frozen)
        if host_stats is not running_stats:
            running_stats.copy_(host_stats)

    def shift_images(self, images: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        arguments = (images, offsets, np.empty(images.shape, images.dtype))
        compile_kernel(kernels.shift_images, *arguments)(*arguments)
        return arguments[-1]

    def update_target_buffers(self, tau: float) -> None:
        self._target_buffers.update(tau)
