"""Task graph nodes for NumPy's elementwise operations, on arrays of at most two dimensions with any strides."""

from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from sb3_dpg.common.activations import compute_tanh
from sb3_dpg.jit.compilation import kernel
from sb3_dpg.jit.task_graph import KernelNode, Partition, Tile

_ADD, _MULTIPLY, _SUBTRACT, _DIVIDE, _MAXIMUM, _MINIMUM, _ABSOLUTE, _TANH, _EQUAL, _POWER = range(10)
_UFUNCS = [np.add, np.multiply, np.subtract, np.divide, np.maximum, np.minimum, np.abs, np.tanh, np.equal, np.power]
"""In the order of the opcodes."""


class _StridedMatrix(NamedTuple):
    """The element (row, column) is `data[row * row_stride + column * column_stride]`."""

    data: np.ndarray
    row_stride: int
    column_stride: int


class _Operands(NamedTuple):
    opcode: int
    first: _StridedMatrix
    second: _StridedMatrix
    outputs: _StridedMatrix


class _CopyOperands(NamedTuple):
    source: _StridedMatrix
    destination: _StridedMatrix
    factor: float


def _as_matrices(*arrays: np.ndarray) -> list[np.ndarray]:
    return [np.atleast_2d(array) for array in np.broadcast_arrays(*arrays)]


def _make_strided(matrix: np.ndarray) -> _StridedMatrix:
    row_stride, column_stride = strides = [stride // matrix.itemsize for stride in matrix.strides]
    size = 1 + sum(stride * (length - 1) for stride, length in zip(strides, matrix.shape, strict=True))
    return _StridedMatrix(
        as_strided(matrix, (size if matrix.size else 0,), (matrix.itemsize,)), row_stride, column_stride
    )


@kernel
def _get_index(matrix: _StridedMatrix, row: int, column: int) -> np.uint64:
    return np.uint64(row * matrix.row_stride + column * matrix.column_stride)


@kernel
def _apply_opcode(opcode: int, first: float, second: float) -> float:
    if opcode == _ADD:
        return first + second
    if opcode == _MULTIPLY:
        return first * second
    if opcode == _SUBTRACT:
        return first - second
    if opcode == _DIVIDE:
        return first / second
    if opcode == _MAXIMUM:
        return first if first > second or first != first else second
    if opcode == _MINIMUM:
        return first if first < second or first != first else second
    if opcode == _ABSOLUTE:
        return abs(first)
    if opcode == _TANH:
        return np.float64(compute_tanh(np.float32(first)))
    if opcode == _EQUAL:
        return np.float64(first == second)
    return first**second


@kernel
def _apply_ufunc(operands: _Operands, tile: Tile) -> None:
    first, second, outputs = operands.first, operands.second, operands.outputs
    for row in range(tile.row_stop):
        for column in range(tile.column_stop):
            outputs.data[_get_index(outputs, row, column)] = _apply_opcode(
                operands.opcode,
                first.data[_get_index(first, row, column)],
                second.data[_get_index(second, row, column)],
            )


def make_ufunc_node(ufunc: Any, inputs: list[np.ndarray], outputs: np.ndarray) -> KernelNode:
    """Return the node of `ufunc(*inputs, out=outputs)`, for float64 arrays. A comparison gives 0 or 1.

    `outputs` is broadcast too, so that it can accumulate a reduction as one of the `inputs`.
    """
    matrices = _as_matrices(inputs[0], inputs[-1], outputs)
    if matrices[0].shape[0] > matrices[0].shape[1]:  # make the inner loop the longer one
        matrices = [matrix.T for matrix in matrices]
    return KernelNode(_apply_ufunc, _Operands(_UFUNCS.index(ufunc), *map(_make_strided, matrices)), matrices[0].shape)


@kernel
def _copy(operands: _CopyOperands, tile: Tile) -> None:
    source, destination = operands.source, operands.destination
    factor = source.data.dtype.type(operands.factor)
    for row in range(tile.row_start, tile.row_stop):
        for column in range(tile.column_stop):
            destination.data[_get_index(destination, row, column)] = (
                factor * source.data[_get_index(source, row, column)]
            )


def make_copy_node(
    destination: np.ndarray, source: np.ndarray, partition: Partition | None = None, factor: float = 1.0
) -> KernelNode:
    """Return the node of `destination[...] = factor * source`, for float arrays. `partition` may divide the rows."""
    matrices = _as_matrices(source, destination)
    operands = _CopyOperands(_make_strided(matrices[0]), _make_strided(matrices[1]), float(factor))
    return KernelNode(_copy, operands, matrices[0].shape, partition, cost=10 * destination.size)
