"""Selects the implementation of each matmul of a linear layer: a dense or a sparse GEMM, bfloat16 or BLAS."""

import functools
import math
import platform
from typing import Any, NamedTuple

import numpy as np
import torch

from sb3_dpg.deep.cpu import dense_gemm, sparse_gemm
from sb3_dpg.deep.cpu.gemm_intrinsics import CPU_FEATURES
from sb3_dpg.jit.simd import SIMD_WIDTH, allocate_aligned
from sb3_dpg.jit.task_graph import KernelNode, Node, Partition

BY_SAMPLE = Partition(0, "samples")
BY_PARAMETER_ROW = Partition(0, "parameter rows")
"""For a layer's output features in its parameters, their gradients and their optimizer state."""

# Measured break-even points, in multiplications per matmul.
_MIN_SPARSE_OPS = 2**18
_MIN_LIBRARY_OPS = 2**21
_MIN_BFLOAT16_OVER_SPARSE_OPS = 2**24

_MIN_LIBRARY_DIM = 32
_MAX_DOT_PRODUCT_DIM = 4
_HAS_MATRIX_COPROCESSOR = (platform.system(), platform.machine()) == ("Darwin", "arm64")
"""Only Apple's BLAS can use it."""


def allocate_padded(n_rows: int, n_columns: int) -> np.ndarray:
    """Return aligned float32 zeros of shape (n_rows, at least n_columns).

    Each row is an odd number of SIMD vectors, so that a column maps to all cache sets and causes no conflict misses.
    """
    return allocate_aligned(n_rows, SIMD_WIDTH * (math.ceil(n_columns / SIMD_WIDTH) | 1))


class LinearOperands(NamedTuple):
    """The arrays of a linear layer that all three of its matmuls share."""

    inputs: np.ndarray
    """`allocate_padded(batch_size, in_features)`."""
    weight: np.ndarray
    """Shape (out_features, in_features)."""
    follows_relu: bool
    """Whether `inputs` comes from a ReLU, and is therefore sparse."""


class MatmulDispatcher:
    """A factory of task graph nodes for matmuls. Its choices depend on the shapes, and not on the number of threads.

    All arrays with one row per sample must come from `allocate_padded`.

    :param bfloat16: Compute large dense matmuls in bfloat16.
    """

    def __init__(self, bfloat16: bool = False) -> None:
        self._bfloat16 = bfloat16

    def make_forward(self, linear: LinearOperands, outputs: np.ndarray, partition: Partition) -> Node:
        """Return the node of `outputs = inputs @ weight.T`, shape (batch_size, out_features)."""
        inputs, weight = linear.inputs, linear.weight
        batch_size, (out_features, in_features) = len(inputs), weight.shape
        shape = (batch_size, out_features)
        if self._is_sparse(linear):
            operands = sparse_gemm.ForwardOperands(inputs=inputs, weight=weight, outputs=outputs)
            return _make_sparse_node(linear, sparse_gemm.forward, operands, shape, partition)
        return self._make_dense(inputs[:, :in_features], weight.T, outputs[:, :out_features], partition)

    def make_backward_weight(self, linear: LinearOperands, grad_output: np.ndarray, grad_weight: np.ndarray) -> Node:
        """Return the node of `grad_weight = grad_output.T @ inputs`, shape (out_features, in_features)."""
        inputs, (out_features, in_features) = linear.inputs, linear.weight.shape
        if self._is_sparse(linear):
            operands = sparse_gemm.BackwardWeightOperands(inputs, grad_output, grad_weight)
            return _make_sparse_node(linear, sparse_gemm.backward_weight, operands, grad_weight.shape, BY_PARAMETER_ROW)
        return self._make_dense(grad_output[:, :out_features].T, inputs[:, :in_features], grad_weight, BY_PARAMETER_ROW)

    def make_backward_input(
        self,
        linear: LinearOperands,
        grad_output: np.ndarray,
        grad_input: np.ndarray,
        columns: slice,
        partition: Partition,
    ) -> Node:
        """Return the node of `grad_input = grad_output @ weight[:, columns]`, shape (batch_size, n_columns).

        After a ReLU it may skip the elements whose input is 0, which the ReLU's backward pass then zeroes.

        :param grad_output: Shape (batch_size, out_features), with zeros in its padding.
        :param columns: The input features whose gradient is computed.
        """
        out_features, shape = len(linear.weight), (len(grad_output), columns.stop - columns.start)
        # With only 16 registers, the dot products are too short to beat the dense GEMM.
        if "avx512f" in CPU_FEATURES and columns.start == 0 and self._is_sparse(linear):
            operands = sparse_gemm.BackwardInputOperands(linear.inputs, linear.weight, grad_output, grad_input)
            return _make_sparse_node(linear, sparse_gemm.backward_input, operands, shape, partition)
        grad_output, grad_input = grad_output[:, :out_features], grad_input[:, : shape[1]]
        return self._make_dense(grad_output, linear.weight[:, columns], grad_input, partition)

    def _is_sparse(self, linear: LinearOperands) -> bool:
        """Return whether to use the sparse GEMM, which is tuned for x86."""
        dims = (len(linear.inputs), *linear.weight.shape)
        max_ops = _MIN_BFLOAT16_OVER_SPARSE_OPS if self._bfloat16 else math.inf
        is_in_range = min(dims) >= SIMD_WIDTH and _MIN_SPARSE_OPS <= math.prod(dims) < max_ops
        return linear.follows_relu and is_in_range and {"avx2", "fma"} <= CPU_FEATURES

    def _make_dense(self, a: np.ndarray, b: np.ndarray, c: np.ndarray, partition: Partition) -> Node:
        """Return the node of `c = a @ b`."""
        dims = (*a.shape, c.shape[1])
        if min(dims) >= _MIN_LIBRARY_DIM and math.prod(dims) >= _MIN_LIBRARY_OPS:
            if self._bfloat16:
                a_fp32, b_fp32, c_fp32 = tensors = [torch.from_numpy(array) for array in (a, b, c)]
                a_bf16, b_bf16, c_bf16 = (torch.empty_like(tensor, dtype=torch.bfloat16) for tensor in tensors)
                return lambda: c_fp32.copy_(torch.mm(a_bf16.copy_(a_fp32), b_bf16.copy_(b_fp32), out=c_bf16))
            if _HAS_MATRIX_COPROCESSOR:
                return functools.partial(np.matmul, a, b, c)
        operands = dense_gemm.make_operands(a, b, c)
        uses_dot_products = operands.is_b_transposed and min(c.shape) <= _MAX_DOT_PRODUCT_DIM
        kernel = dense_gemm.multiply_by_dot_products if uses_dot_products else dense_gemm.multiply
        cost = math.prod(max(dim, SIMD_WIDTH) for dim in dims)
        return KernelNode(kernel, operands, c.shape, partition, cost, dense_gemm.WORKSPACE_SIZE)


def _make_sparse_node(
    linear: LinearOperands, kernel: Any, operands: tuple[Any, ...], shape: tuple[int, int], partition: Partition
) -> KernelNode:
    cost, workspace_size = (
        len(linear.inputs) * linear.weight.size,
        sparse_gemm.get_workspace_size(*linear.inputs.shape),
    )
    return KernelNode(kernel, operands, shape, partition, cost, workspace_size)
