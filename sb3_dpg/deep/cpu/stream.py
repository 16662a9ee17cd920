"""Runs the CPU back end's operations at once, or captures them into one task graph, as a CUDA stream does."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from sb3_dpg.common.errors import is_bounded_by
from sb3_dpg.deep.cpu.config import THREAD_POOL, get_max_threads
from sb3_dpg.deep.cpu.elementwise import make_copy_node, make_ufunc_node
from sb3_dpg.jit.compilation import kernel
from sb3_dpg.jit.task_graph import KernelNode, Node, TaskGraph, Tile
from sb3_dpg.jit.thread_pool import MAX_THREADS


class CapturedArray(np.lib.mixins.NDArrayOperatorsMixin):
    """A float64 array whose values exist only when a graph runs. Each operation on it appends a node to `nodes`.

    It has the part of NumPy's interface that `ActorCriticUpdate` uses.
    """

    def __init__(self, memory: np.ndarray, nodes: list[Node]) -> None:
        self.memory, self.shape, self._nodes = memory, memory.shape, nodes

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        if method != "__call__" or kwargs:
            return NotImplemented
        arrays = [get_memory(value) for value in inputs]
        outputs = np.zeros(np.broadcast_shapes(*(array.shape for array in arrays)))
        self._nodes.append(make_ufunc_node(ufunc, arrays, outputs))
        return CapturedArray(outputs, self._nodes)

    def __bool__(self) -> bool:
        raise TypeError("The value of a CapturedArray cannot be read during capture")

    def __neg__(self) -> Any:
        return -1 * self

    def __len__(self) -> int:
        return len(self.memory)

    def __getitem__(self, index: Any) -> "CapturedArray":
        return self._wrap_view(self.memory[(*np.index_exp[index], ...)])  # the ellipsis keeps one element a view

    @property
    def T(self) -> "CapturedArray":
        return self._wrap_view(self.memory.T)

    def reshape(self, *shape: int) -> "CapturedArray":
        return self._wrap_view(self.memory.reshape(shape))

    def clip(self: Any, low: Any, high: Any) -> Any:
        return np.minimum(self if low is None else np.maximum(self, low), high)

    def sum(self) -> "CapturedArray":
        return self._reduce(np.add, 0.0)

    def max(self) -> "CapturedArray":
        return self._reduce(np.maximum, -math.inf)

    def mean(self) -> Any:
        return self.sum() / self.memory.size

    def _reduce(self, ufunc: np.ufunc, identity: float) -> "CapturedArray":
        result = np.zeros(())
        self._nodes += make_copy_node(result, np.array(identity)), make_ufunc_node(ufunc, [result, self.memory], result)
        return CapturedArray(result, self._nodes)

    def _wrap_view(self, view: np.ndarray) -> "CapturedArray":
        if view.size and not np.may_share_memory(view, self.memory):
            raise TypeError(f"A CapturedArray supports only views, got a copy of shape {view.shape}")
        return CapturedArray(view, self._nodes)


def get_memory(value: Any) -> np.ndarray:
    """Return the memory of a `CapturedArray`, or a constant as a float64 array."""
    return value.memory if isinstance(value, CapturedArray) else np.array(value, np.float64)


class _Bounds(NamedTuple):
    values: np.ndarray
    limit: np.ndarray


@kernel
def _check_bounds(bounds: _Bounds, tile: Tile) -> None:
    for value in bounds.values:
        if not abs(value) <= bounds.limit[0]:
            raise ArithmeticError


class Stream:
    """Runs task graphs on the thread pool, and moves values in and out of their fixed arrays.

    :param max_threads: A limit in addition to that of `get_max_threads`.
    """

    def __init__(self, max_threads: int = MAX_THREADS) -> None:
        self._max_threads = min(get_max_threads(), max_threads)
        self._captured_nodes: list[Node] | None = None

    @contextlib.contextmanager
    def capture(self) -> Iterator[list[Node]]:
        """Append the operations in this context to the yielded list, and run none of them."""
        self._captured_nodes = []
        try:
            yield self._captured_nodes
        finally:
            self._captured_nodes = None

    def launch(self, graph: TaskGraph) -> None:
        """Run `graph`."""
        if self._captured_nodes is None:
            graph.run(THREAD_POOL, min(self._max_threads, torch.get_num_threads()))
        else:
            self._captured_nodes += graph.nodes

    def write(self, destination: np.ndarray, values: Any) -> None:
        """Copy `values` to `destination`."""
        if self._captured_nodes is None:
            destination[...] = values
        else:
            self._captured_nodes.append(make_copy_node(destination, get_memory(values)))

    def stage(self, values: np.ndarray, buffer: np.ndarray) -> np.ndarray:
        """Return a fixed array that holds `values`: `buffer`, or during capture `values` itself, which is fixed."""
        if self._captured_nodes is not None:
            return values
        buffer[...] = values
        return buffer

    def read(self, source: np.ndarray) -> Any:
        """Return the values of `source`, which remain valid at least until the next write to it."""
        if self._captured_nodes is None:
            return source
        memory = np.zeros(source.shape)
        self._captured_nodes.append(make_copy_node(memory, source))
        return CapturedArray(memory, self._captured_nodes)

    def check_bounded(self, values: Any, limit: Any, make_error: Callable[[], Exception]) -> None:
        """Raise `make_error()` unless all `values` are within the scalar `limit`."""
        if self._captured_nodes is not None:
            bounds = _Bounds(values.reshape(-1).memory, get_memory(limit).reshape(1))
            self._captured_nodes.append(KernelNode(_check_bounds, bounds, make_error=make_error))
        elif not is_bounded_by(values, float(limit)):
            raise make_error()
