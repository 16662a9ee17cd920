"""Detects edits to torch modules that invalidate the kernels and CUDA graphs built on their memory."""

import itertools
import operator
from typing import Any

import torch
from torch import nn

from sb3_dpg.compat.torch import get_member_registries, get_module_hooks, get_optimizer_hooks, get_tensor_hooks

_get_requires_grad = operator.attrgetter("requires_grad")


def has_hooks(root: nn.Module) -> bool:
    """Return whether any module or parameter under `root` has a hook, or an assigned `forward`."""
    has_module_hooks = any(get_module_hooks(root)) or any("forward" in vars(module) for module in root.modules())
    return has_module_hooks or any(any(get_tensor_hooks(param)) for param in root.parameters())


class ModuleGuard:
    """A snapshot of the identity of a module's tensors, submodules, hooks and optimizers.

    In-place edits of tensor values do not count as changes.

    :param root: The module to guard.
    :param optimizer_owners: Modules whose `optimizer` attribute is guarded too, with its groups and state tensors.
    """

    def __init__(self, root: nn.Module, optimizer_owners: tuple[Any, ...] = ()) -> None:
        self._optimizer_owners = optimizer_owners
        self._registries = [registry.values() for registry in get_member_registries(root)]
        self._hooks = get_module_hooks(root)
        self._hooks += [hooks for owner in optimizer_owners for hooks in get_optimizer_hooks(owner.optimizer)]
        self._attributes = [*map(vars, root.modules())]
        self._tensors = [*root.parameters(), *root.buffers()]
        self._members = self._list_members()  # keeps them alive, so that a replacement cannot reuse an id
        self._fingerprint = self._compute_fingerprint()

    def has_changed(self) -> bool:
        """Return whether anything has been replaced, moved, frozen or hooked since construction."""
        return self._fingerprint != self._compute_fingerprint()

    def _list_members(self) -> list[Any]:
        members = [*itertools.chain(*self._registries)]
        for owner in self._optimizer_owners:
            optimizer = owner.optimizer
            members += optimizer, vars(optimizer).get("step"), *optimizer.param_groups
            members += itertools.chain(*map(dict.values, optimizer.state.values()))
        return members

    def _compute_fingerprint(self) -> list[Any]:
        return [
            *map(id, self._list_members()),
            *map(torch.Tensor.data_ptr, self._tensors),
            *map(_get_requires_grad, self._tensors),
            sum(map(len, self._hooks)),
            *map(operator.contains, self._attributes, itertools.repeat("forward")),
            sum(map(any, map(get_tensor_hooks, self._tensors))),
        ]
