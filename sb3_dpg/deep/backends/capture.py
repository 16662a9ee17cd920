"""Captures a function as a CUDA graph in which independent operations run concurrently.

The update's kernels are too small to fill a GPU, so its time is that of its longest chain of dependent ones.
"""

import collections
import contextlib
import functools
import gc
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

from sb3_dpg.common.guard import has_hooks
from sb3_dpg.common.overrides import LIBRARY_PREFIXES
from sb3_dpg.compat.torch import TorchDispatchMode, get_mutated_arguments
from sb3_dpg.deep.backends.staging import list_leaves
from sb3_dpg.deep.torch_layers import STATELESS_ACTIVATIONS

N_STREAMS = 6
_PINNED_OFFSET = 512
_CAPTURABLE_MODULES = {
    nn.Sequential,
    nn.ModuleList,
    nn.ModuleDict,
    nn.Linear,
    nn.Conv2d,
    nn.Flatten,
    nn.Unflatten,
    nn.LayerNorm,
    *STATELESS_ACTIVATIONS,
}
_CAPTURE_LOCK = threading.Lock()


def supports_graphs(device: torch.device) -> bool:
    """Return whether `capture_graph` works on `device`."""
    return device.type == "cuda"


def is_capturable(network: nn.Module) -> bool:
    """Return whether `network` runs none of a user's Python code, which a replay would skip."""
    other_classes = {type(module) for module in network.modules()} - _CAPTURABLE_MODULES
    is_builtin = all(cls.__module__.startswith(LIBRARY_PREFIXES) for cls in other_classes)
    return is_builtin and not has_hooks(network)


def copy_to_pinned_memory(array: np.ndarray) -> torch.Tensor:
    """Return a copy of `array` that a graph can read and write.

    Torch tracks the streams that use the start of a pinned block, and records events on them when it is freed. That
    would corrupt another thread's capture on the same streams, so the copy starts at an offset.
    """
    block = torch.empty(_PINNED_OFFSET + array.nbytes, dtype=torch.uint8, pin_memory=torch.cuda.is_available())
    view = block.numpy()[_PINNED_OFFSET:].view(array.dtype).reshape(array.shape)
    view[...] = array
    return torch.from_numpy(view)


def _list_storages(tree: Any) -> list[int]:
    return [leaf.untyped_storage().data_ptr() for leaf in list_leaves(tree) if torch.is_tensor(leaf) and leaf.numel()]


class DependencyTracker(TorchDispatchMode):
    """Finds the earlier operations that each torch operation must wait for, from the storages that it accesses."""

    def __init__(self) -> None:
        super().__init__()
        self._last_writers: dict[int, int] = {}
        self._readers: dict[int, list[int]] = collections.defaultdict(list)
        self._results: list[Any] = []  # kept alive, so that no memory is reused by a concurrent operation

    def run_operation(self, operation: Callable[[], Any], dependencies: set[int]) -> Any:
        """Call `operation`, which must follow those at the indices `dependencies`, and return its result."""
        raise NotImplementedError

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if operator.is_view:
            return operator(*args, **kwargs)
        reads, writes = _list_storages((args, kwargs)), _list_storages(get_mutated_arguments(operator, args, kwargs))
        dependencies = {self._last_writers[storage] for storage in reads if storage in self._last_writers}
        dependencies.update(reader for storage in writes for reader in self._readers[storage])
        result = self.run_operation(functools.partial(operator, *args, **kwargs), dependencies)
        index = len(self._results)
        self._results.append((result, args, kwargs))
        for storage in reads:
            self._readers[storage].append(index)
        for storage in writes + _list_storages([result]):
            self._last_writers[storage] = index
            self._readers[storage].clear()
        return result


class _StreamScheduler(DependencyTracker):
    """Spreads operations over `streams`. In a capture, their events become the edges of the graph."""

    def __init__(self, streams: list[torch.cuda.Stream]) -> None:
        super().__init__()
        self._streams = streams
        self._events: list[torch.cuda.Event] = []
        # Sets of operations are bit masks. Each of these includes the operation itself.
        self._ancestors: list[int] = []
        self._stream_ancestors = [0] * len(streams)

    def run_operation(self, operation: Callable[[], Any], dependencies: set[int]) -> Any:
        required = functools.reduce(int.__or__, (self._ancestors[index] for index in dependencies), 0)
        # A stream adds no false dependency if all of its work is required. Failing that, take the longest idle.
        masks = self._stream_ancestors
        stream_index = masks.index(max((mask for mask in masks if not mask & ~required), default=min(masks)))
        stream = self._streams[stream_index]
        for index in sorted(dependencies, reverse=True):
            if not masks[stream_index] >> index & 1:
                stream.wait_event(self._events[index])
                masks[stream_index] |= self._ancestors[index]
        with torch.cuda.stream(stream):
            result = operation()
        masks[stream_index] |= 1 << len(self._events)
        self._ancestors.append(masks[stream_index])
        self._events.append(stream.record_event())
        return result


@functools.cache
def _get_streams(device: torch.device, count: int) -> list[torch.cuda.Stream]:
    """Return the streams that all captures share, since cuBLAS allocates a workspace for each stream."""
    return [torch.cuda.Stream(device) for _ in range(count)]


@contextlib.contextmanager
def _disable_gc() -> Iterator[None]:
    """Disable garbage collection until exit: freeing an old graph would invalidate a capture in progress."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def capture_graph(function: Callable[[], Any], device: torch.device) -> Callable[[], None]:
    """Record the device operations of `function`, without running them, and return a function that queues them.

    `function` must have run once in this thread, so that the libraries it uses are initialized.
    """
    # Freeing a graph can free the cuBLAS workspace of its origin stream, so no operation runs on that stream.
    graph, (origin, *streams) = torch.cuda.CUDAGraph(), _get_streams(device, 1 + N_STREAMS)
    scheduler = _StreamScheduler(streams)
    with _CAPTURE_LOCK, _disable_gc(), torch.cuda.device(device), torch.cuda.stream(origin):
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            for stream in streams:
                stream.wait_stream(origin)
            with scheduler:
                function()
        finally:
            for stream in streams:
                origin.wait_stream(stream)
            graph.capture_end()
    return graph.replay
