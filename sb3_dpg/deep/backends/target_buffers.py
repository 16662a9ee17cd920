"""The update of the target networks' buffers, which is the same in every back end."""

from typing import Any

import torch

from sb3_dpg.compat.torch import foreach_copy_, foreach_lerp_


class TargetBuffers:
    """The buffers of a policy's target networks, except those that they share with the trained networks."""

    def __init__(self, policy: Any) -> None:
        self._targets: list[torch.Tensor] = []
        self._sources: list[torch.Tensor] = []
        self._target_stats: list[torch.Tensor] = []
        self._source_stats: list[torch.Tensor] = []
        for network, target_network in ((policy.actor, policy.actor_target), (policy.critic, policy.critic_target)):
            for (name, source), target in zip(network.named_buffers(), target_network.buffers(), strict=True):
                if target is not source:
                    is_statistic = name.endswith((".running_mean", ".running_var"))
                    (self._target_stats if is_statistic else self._targets).append(target)
                    (self._source_stats if is_statistic else self._sources).append(source)

    def list_pairs(self) -> list[tuple[torch.Tensor, torch.Tensor, bool]]:
        """Return each target buffer with its source, and with whether it is one of batch norm's running statistics."""
        copied = [(*pair, False) for pair in zip(self._targets, self._sources, strict=True)]
        return copied + [(*pair, True) for pair in zip(self._target_stats, self._source_stats, strict=True)]

    def update(self, tau: float) -> None:
        """Polyak-update batch norm's running statistics with the coefficient `tau`, and copy all other buffers."""
        if self._targets:
            foreach_copy_(self._targets, self._sources)
        if self._target_stats:
            foreach_lerp_(self._target_stats, self._source_stats, tau)
