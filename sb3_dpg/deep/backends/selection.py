"""Chooses the back end that trains a policy, and decides when to rebuild it."""

from typing import Any

import torch

from sb3_dpg.common.errors import check_memory
from sb3_dpg.common.guard import ModuleGuard
from sb3_dpg.deep.backends import capture
from sb3_dpg.deep.backends.base import Backend, BackendConfig
from sb3_dpg.deep.backends.cpu import CpuBackend
from sb3_dpg.deep.backends.cuda_graph import CudaGraphBackend, can_capture
from sb3_dpg.deep.backends.hybrid import HybridBackend
from sb3_dpg.deep.backends.torch import TorchBackend
from sb3_dpg.deep.cpu import eligibility
from sb3_dpg.deep.cpu.config import has_bfloat16
from sb3_dpg.deep.optimizers import ADAM_CLASSES

# The batch size times the number of weights at which the `speed gpu` benchmark finds both devices equally fast.
_MAX_CPU_OPS_IF_CAPTURED, _MAX_CPU_OPS_IF_EAGER = 3_000_000, 50_000_000


def select_backend(policy: Any) -> type[Backend]:
    """Return the fastest back end that computes exactly what `policy`'s modules and optimizers would."""
    if capture.supports_graphs(policy.device) and can_capture(policy):
        return CudaGraphBackend
    if policy.device.type == "cpu":
        return CpuBackend if eligibility.can_fuse_policy(policy) else HybridBackend
    return TorchBackend


def is_faster_on_cpu(policy: Any, batch_size: int) -> bool:
    """Return whether an update of `policy` would take less time on the CPU than a GPU's fixed overhead."""
    params = [*policy.actor.parameters(), *policy.critic.parameters()]
    if any(param.ndim > 2 for param in params):  # a convolution's cost does not follow from its size
        return False
    max_ops = _MAX_CPU_OPS_IF_CAPTURED if can_capture(policy) else _MAX_CPU_OPS_IF_EAGER
    return batch_size * sum(param.numel() for param in params) <= max_ops


def check_trainable(policy: Any, batch_size: int, bfloat16: bool, n_steps: int) -> None:
    """Raise a ValueError if `policy` cannot be trained with these arguments on its device."""
    if policy.actor.heads[0].input_norm is not None and batch_size < 2:
        raise ValueError(f"batch_size must be >= 2 when norm='batch', got batch_size={batch_size}")
    if bfloat16 and not has_bfloat16(policy.device):
        raise ValueError(
            f"bfloat16=True requires hardware bfloat16 matmul support, which device {policy.device.type!r} lacks; "
            "set bfloat16=False"
        )
    n_activations = policy.flattener.size + sum(len(param) for param in policy.parameters() if param.ndim == 2)
    n_bytes = 12 * batch_size * (n_activations + n_steps)
    check_memory(f"A batch of {batch_size:,}", n_bytes, "Lower batch_size or n_steps.")


class BackendCache:
    """A back end, and the conditions under which it was built."""

    def __init__(self, policy: Any, config: BackendConfig) -> None:
        backend_class = config.backend_class or select_backend(policy)
        self.backend, self._n_threads = backend_class(policy, config), torch.get_num_threads()
        # Any other optimizer runs its own step, and may replace its state in each one.
        networks = (policy.actor, policy.critic)
        self._guard = ModuleGuard(
            policy, tuple(network for network in networks if type(network.optimizer) in ADAM_CLASSES)
        )

    def is_valid(self, policy: Any, batch_size: int, bfloat16: bool) -> bool:
        """Return whether the back end still views the memory of `policy`. This is fast enough for every update."""
        config = self.backend.config
        is_same = self.backend.policy is policy and (config.batch_size, config.bfloat16) == (batch_size, bfloat16)
        return is_same and not self._guard.has_changed() and self.backend.is_applicable()

    def matches_selection(self, policy: Any, config: BackendConfig) -> bool:
        """Return whether the same back end would be built now. This is too slow for every update."""
        cached = (type(self.backend), self.backend.config, self._n_threads)
        return cached == (config.backend_class or select_backend(policy), config, torch.get_num_threads())
