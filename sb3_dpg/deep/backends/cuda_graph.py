"""The back end for built-in networks on a GPU: each update, from gathering the batch on, is one CUDA graph."""

import copy
import functools
import itertools
import math
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from sb3_dpg.deep.backends import capture, ensemble
from sb3_dpg.deep.backends.autograd import AutogradNetwork
from sb3_dpg.deep.backends.base import BackendConfig, NetworkDivergedError
from sb3_dpg.deep.backends.flat_adam import DivergenceFlag, FlatAdam
from sb3_dpg.deep.backends.torch import TorchBackend
from sb3_dpg.deep.optimizers import MAX_ABS_WEIGHT, is_fusable_adam
from sb3_dpg.deep.update import ActorCriticUpdate, Networks, UpdateInputs

_NETWORK_NAMES = ("actor", "critic")
_STAT_NAMES = ("critic_loss", "max_abs_reward", "actor_loss")
_MAX_GRAPHS = 8


def can_capture(policy: Any) -> bool:
    """Return whether `policy` has only built-in modules, untied float32 parameters and unmodified Adam optimizers."""
    params = [network.get_trained_parameters(policy.share_features_extractor) for network in policy.networks]
    all_params = [param for network_params in params for param in network_params]
    head_params = [param for network in policy.networks for head in network.heads for param in head.parameters()]
    if any(len(set(listed)) < len(listed) for listed in (all_params, head_params)) or set(all_params) != set(
        policy.parameters()
    ):
        return False
    for network, network_params in zip((policy.actor, policy.critic), params, strict=False):
        optimizer, groups = network.optimizer, network.optimizer.param_groups
        if not is_fusable_adam(optimizer, network_params) or len(groups) > 1 or groups[0]["foreach"]:
            return False
        if len({float(optimizer.state.get(param, {}).get("step", 0)) for param in network_params}) > 1:
            return False
    return all(param.dtype == torch.float32 for param in all_params) and all(
        map(capture.is_capturable, policy.networks)
    )


def _group_parameters(network: Any, share_features_extractor: bool, is_batched: bool) -> list[tuple[Any, ...]]:
    """Return the trained parameters, in memory order, in the groups that each form one tensor in the passes."""
    groups = list(zip(*(head.parameters() for head in network.heads), strict=True)) if is_batched else []
    grouped = set(itertools.chain(*groups))
    groups += [(param,) for param in network.get_trained_parameters(share_features_extractor) if param not in grouped]
    # Sizes with more factors of two come first, which aligns every group without padding.
    return sorted(groups, key=lambda group: -math.gcd(len(group) * group[0].numel(), 64))


def _alias_networks(policy: Any) -> tuple[Any, ...]:
    """Return copies of the policy's networks that share their memory.

    Autograd ties a parameter to the stream that first used it, so a user's own pass would break a capture of the
    originals.
    """
    shared = (*policy.buffers(), policy.actor.optimizer, policy.critic.optimizer)
    aliases = {id(param): torch.nn.Parameter(param.detach()) for param in policy.parameters()}
    return copy.deepcopy(policy.networks, {id(value): value for value in shared} | aliases)


class _CapturableNetwork(AutogradNetwork):
    """A network that never synchronizes with the host. Its passes run on `alias`, a copy on the same memory."""

    adam: FlatAdam
    lr: torch.Tensor

    def __init__(self, alias: Any, is_batched: bool, flag: DivergenceFlag, *args: Any) -> None:
        super().__init__(alias, None, *args)
        self._flag, self._index = flag, _NETWORK_NAMES.index(alias.name)
        self._batched_mlp = ensemble.make_batched_mlp(alias.heads) if is_batched else None
        # A batched parameter starts at the address of the first critic's, and replaces it here.
        leaves = (*alias.parameters(), *(self._batched_mlp.parameters() if self._batched_mlp else ()))
        leaves_by_address = {leaf.data_ptr(): leaf for leaf in leaves}
        groups = _group_parameters(alias, self._share_features_extractor, is_batched)
        self._leaves = [leaves_by_address[group[0].data_ptr()] for group in groups]

    def _run_heads(self, features: torch.Tensor, actions: torch.Tensor | None) -> torch.Tensor:
        if self._batched_mlp is None:
            return super()._run_heads(features, actions)
        return self._batched_mlp(features, actions).squeeze(2).T

    def check_bounded(self, values: Any, limit: Any) -> None:
        self._flag.check_norm(torch.linalg.vector_norm(values, math.inf), limit, self._index)

    @torch.no_grad()
    def backward_and_step(self, grad_output: Any, tau: float) -> None:
        gradients = torch.autograd.grad(self._outputs, self._leaves, grad_output)
        del self._outputs  # its autograd graph ties the leaves to the current stream, which would break a capture
        self.adam.step(gradients, self.lr, tau, self._flag, self._index)


class CudaGraphBackend(TorchBackend):
    """Runs an update eagerly the first time that its options occur, and replays a CUDA graph of it from then on."""

    uses_torch_rng = False
    is_asynchronous = True

    def __init__(self, policy: Any, config: BackendConfig) -> None:
        self._flag = DivergenceFlag(policy.device)
        self._max_abs_reward = torch.ones((), device=policy.device)
        self._graphs: dict[Any, Callable[[], None] | None] = {}
        self._host_results = capture.copy_to_pinned_memory(np.full(2 + len(_STAT_NAMES), math.nan, np.float32))
        super().__init__(policy, config)

    def _build_networks(self) -> Networks:
        policy, share = self.policy, self.policy.share_features_extractor
        pairs, adams = policy.get_network_pairs()[:2], []
        are_batched = [all(ensemble.can_batch(network.heads) for network in pair) for pair in pairs]
        for pair, is_batched in zip(pairs, are_batched, strict=True):
            params, target_params = (
                [*itertools.chain(*_group_parameters(network, share, is_batched))] for network in pair
            )
            adams.append(FlatAdam(pair[0].optimizer, params, target_params, self.config.weight_decay))
        actor, critic, *targets = (
            _CapturableNetwork(alias, is_batched, self._flag, self.config, share)
            for alias, is_batched in zip(_alias_networks(policy), 2 * are_batched, strict=True)
        )
        (actor.adam, critic.adam), self._trained_networks = adams, (actor, critic)
        return Networks(actor, critic, *targets)

    def is_applicable(self) -> bool:
        return all(network.adam.has_equal_steps() for network in self._trained_networks)

    def _on_storage_replaced(self) -> None:
        self._graphs.clear()

    def run_update(self, update: ActorCriticUpdate, inputs: UpdateInputs) -> dict[str, float]:
        lrs = [network.adam.group["lr"] for network in self._trained_networks]
        if max(lrs) > MAX_ABS_WEIGHT:
            raise NetworkDivergedError(_NETWORK_NAMES[lrs.index(max(lrs))])
        staging_buffer = self._upload((inputs, np.array(lrs, np.float32)))
        adam_options = tuple(network.adam.get_options() for network in self._trained_networks)
        # The eager run initializes cuBLAS and cuDNN for its own thread only.
        key = (staging_buffer, update.config, adam_options, threading.get_ident())
        run = functools.partial(self._run_on_device, update, *staging_buffer.tensors)
        # A subclass of the update may depend on Python state.
        is_repeated = key in self._graphs and type(update) is ActorCriticUpdate
        replay = self._graphs.pop(key, None)
        if is_repeated and replay is None:
            replay = capture.capture_graph(run, self._device)
        self._graphs[key] = replay
        if len(self._graphs) > _MAX_GRAPHS:
            del self._graphs[next(iter(self._graphs))]  # the least recently used
        (replay or run)()
        return self._read_stats()

    def _run_on_device(self, update: ActorCriticUpdate, inputs: UpdateInputs, lrs: torch.Tensor) -> None:
        for network, lr in zip(self._trained_networks, lrs, strict=True):
            network.lr = lr
        # The host reads only some updates' results, so its maximum can miss a batch.
        inputs = inputs._replace(max_abs_reward=inputs.max_abs_reward.maximum(self._max_abs_reward))
        with torch.autograd.set_multithreading_enabled(False):
            stats = update(self._resolve_batch(inputs))
        self._max_abs_reward.copy_(stats["max_abs_reward"])
        values = [
            self._flag.is_set,
            self._flag.network_index,
            *(stats[name].float() for name in _STAT_NAMES if name in stats),
        ]
        self._host_results[: len(values)].copy_(torch.stack(values), non_blocking=True)

    def wait_for_updates(self) -> dict[str, float]:
        self._synchronize()
        return self._read_stats()

    def _read_stats(self) -> dict[str, float]:
        has_diverged, _, *values = self._host_results.tolist()
        if has_diverged == 1:
            self._synchronize()
            network_name = _NETWORK_NAMES[int(self._host_results[1])]
            self._flag.is_set.zero_()
            self._host_results.fill_(math.nan)
            raise NetworkDivergedError(network_name)
        return {name: value for name, value in zip(_STAT_NAMES, values, strict=True) if not math.isnan(value)}

    def _synchronize(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.current_stream(self._device).synchronize()
