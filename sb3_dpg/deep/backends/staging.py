"""Moves nested tuples and dicts of NumPy arrays to a device in one transfer."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

_ALIGNMENT = 512  # as for a fresh allocation: cuBLAS selects its kernels, and so its rounding, by alignment
_MAX_PINNED_BYTES = 2**26
_MAX_SLOTS = 64
_CONTAINER_TYPES = (tuple, list, dict)


def list_leaves(tree: Any) -> list[Any]:
    """Return the arrays in a nest of tuples, lists and dicts, skipping None."""
    leaves = []
    for child in tree.values() if isinstance(tree, dict) else tree:
        if isinstance(child, _CONTAINER_TYPES):
            leaves += list_leaves(child)
        elif child is not None:
            leaves.append(child)
    return leaves


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """Return the same nest with `function` applied to each array, in the order of `list_leaves`."""
    if isinstance(tree, dict):
        return {key: map_leaves(function, child) for key, child in tree.items()}
    if isinstance(tree, tuple):
        return tuple.__new__(type(tree), [map_leaves(function, child) for child in tree])
    return None if tree is None else function(tree)


class StagingBuffer:
    """Device tensors at fixed addresses, filled from a ring of pinned blocks so that the host can run ahead.

    :param example: Arrays with the nesting, shapes and dtypes of those that `upload` will take.
    """

    def __init__(self, example: Any, device: torch.device) -> None:
        self._templates = [
            torch.from_numpy(np.empty(array.shape, array.dtype)).to("meta") for array in list_leaves(example)
        ]
        sizes = (-(-template.nbytes // _ALIGNMENT) * _ALIGNMENT for template in self._templates)
        self._offsets = [0, *itertools.accumulate(sizes)]
        self._device_block = torch.empty(self._offsets[-1], dtype=torch.uint8, device=device)
        self._is_cuda = device.type == "cuda"
        self._slots: list[tuple[torch.Tensor, list[np.ndarray], Any]] = []
        self._n_slots = min(max(_MAX_PINNED_BYTES // self._offsets[-1], 2), _MAX_SLOTS)
        self._n_uploads = 0
        tensors = iter(self._split(self._device_block))
        self.tensors = map_leaves(lambda _: next(tensors), example)

    def _split(self, block: torch.Tensor) -> list[torch.Tensor]:
        return [
            block[offset : offset + template.nbytes].view(template.dtype).view(template.shape)
            for offset, template in zip(self._offsets, self._templates, strict=False)
        ]

    def upload(self, arrays: list[np.ndarray]) -> None:
        """Queue a copy of `arrays`, the leaves of a nest like the example, into `tensors`."""
        if len(self._slots) < self._n_slots:
            block = torch.empty(self._offsets[-1], dtype=torch.uint8, pin_memory=self._is_cuda)
            self._slots.append(
                (block, [view.numpy() for view in self._split(block)], self._is_cuda and torch.cuda.Event())
            )
        block, views, copy_finished = self._slots[self._n_uploads % self._n_slots]
        self._n_uploads += 1
        if self._is_cuda:
            copy_finished.synchronize()
        for view, array in zip(views, arrays, strict=True):
            view[...] = array
        self._device_block.copy_(block, non_blocking=self._is_cuda)
        if self._is_cuda:
            copy_finished.record(torch.cuda.current_stream(self._device_block.device))
