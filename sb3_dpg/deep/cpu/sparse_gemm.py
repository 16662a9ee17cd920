"""The three GEMMs of a linear layer, skipping the inputs that are zero: after a ReLU, half of them or more.

Each is blocked so that one panel of the dense operand stays in the L1 cache while the rows of the sparse operand
stream past it. Sparsity is found at run time, as one 64-bit mask per row and block.

`batch_size`, `in_features` and `out_features` must be at least `SIMD_WIDTH`. In the shapes below, a padded axis is
extended to a multiple of `SIMD_WIDTH`, as by `matmul.allocate_padded`.
"""

from typing import NamedTuple

import numpy as np

from sb3_dpg.deep.cpu.blocking import (
    Range,
    count_blocks,
    get_block_range,
    get_next_blocks,
    prefetch_rows,
    transpose_block,
)
from sb3_dpg.deep.cpu.gemm_intrinsics import (
    MAX_ACCUMULATORS,
    MAX_OPERAND_VECTORS,
    get_nonzero_mask,
    masked_axpy,
    masked_dot,
    prefetch,
    prefetch_for_write,
)
from sb3_dpg.jit.compilation import kernel
from sb3_dpg.jit.simd import SIMD_WIDTH, store, view_matrix, zero_vector
from sb3_dpg.jit.task_graph import Tile

_BLOCK_K = 64
"""The maximum number of rows in a panel: one per bit of a mask."""
_PANEL_WIDTH, _DOT_PANEL_WIDTH = SIMD_WIDTH * MAX_ACCUMULATORS, SIMD_WIDTH * MAX_OPERAND_VECTORS
_PREFETCH_DISTANCE = 3  # in rows


def get_workspace_size(batch_size: int, in_features: int) -> int:
    """Return the workspace that any kernel of this module needs."""
    return max(in_features, _BLOCK_K) * (_PANEL_WIDTH + batch_size + 2 * SIMD_WIDTH)


class ForwardOperands(NamedTuple):
    """The arguments of `forward`."""

    inputs: np.ndarray
    """Shape (batch_size, padded in_features)."""
    weight: np.ndarray
    """Shape (out_features, in_features)."""
    outputs: np.ndarray
    """Shape (batch_size, padded out_features). Its padding is overwritten with arbitrary values."""


class BackwardWeightOperands(NamedTuple):
    """The arguments of `backward_weight`."""

    inputs: np.ndarray
    """Shape (batch_size, padded in_features)."""
    grad_output: np.ndarray
    """Shape (batch_size, padded out_features)."""
    grad_weight: np.ndarray
    """Shape (out_features, in_features)."""


class BackwardInputOperands(NamedTuple):
    """The arguments of `backward_input`."""

    inputs: np.ndarray
    """Shape (batch_size, padded in_features)."""
    weight: np.ndarray
    """Shape (out_features, in_features)."""
    grad_output: np.ndarray
    """Shape (batch_size, padded out_features). Its padding must be zero."""
    grad_input: np.ndarray
    """Shape (batch_size, padded n_columns), for the leading `n_columns` input features."""


@kernel
def _prefetch_output_row(matrix: np.ndarray, row: int, columns: Range) -> None:
    for column in range(columns[0], columns[1], SIMD_WIDTH):
        prefetch_for_write((matrix, row, column))


@kernel
def _get_row_mask(matrix: np.ndarray, row: int, columns: Range) -> int:
    """Return the bit mask of the nonzero elements of `matrix[row, columns]`, which has at most 64."""
    mask, n_columns = 0, columns[1] - columns[0]
    for offset in range(0, n_columns, SIMD_WIDTH):
        mask |= get_nonzero_mask((matrix, row, columns[0] + offset)) << offset
        prefetch((matrix, row + _PREFETCH_DISTANCE, columns[0] + offset))
    return mask & ~(-2 << (n_columns - 1))  # the low `n_columns` bits; a shift by 64 is undefined


@kernel
def _multiply_panel(
    c: np.ndarray,
    n_range: Range,
    a: np.ndarray,
    rows: Range,
    k_range: Range,
    b: np.ndarray,
    b_origin: tuple[int, int],
    next_block: tuple[np.ndarray, Range, Range],
) -> None:
    """Compute `c[rows, n_range] += a[rows, k_range] @ panel` for a sparse `a`. The first block of k overwrites `c`.

    The panel is the submatrix of `b` that starts at the row and column `b_origin`.

    :param next_block: The matrix, rows and columns that the next panel comes from, which are prefetched gradually.
    """
    next_mask, n_vectors = _get_row_mask(a, rows[0], k_range), count_blocks(n_range, SIMD_WIDTH)
    panel = (b, b_origin[0], b_origin[1])
    next_matrix, (next_row, next_stop), next_columns = next_block
    rows_per_step = count_blocks((next_row, next_stop), rows[1] - rows[0])
    for row in range(rows[0], rows[1]):
        prefetch_rows(next_matrix, next_row, min(next_row + rows_per_step, next_stop), next_columns)
        next_row += rows_per_step
        # Computing the mask one row ahead hides its latency.
        mask, next_mask = next_mask, _get_row_mask(a, min(row + 1, rows[1] - 1), k_range)
        _prefetch_output_row(c, min(row + _PREFETCH_DISTANCE, rows[1] - 1), n_range)
        masked_axpy((c, row, n_range[0]), (a, row, k_range[0]), panel, mask, n_vectors, k_range[0] != 0)


@kernel
def forward(operands: ForwardOperands, tile: Tile) -> None:
    """Compute a tile of `outputs = inputs @ weight.T`."""
    samples, columns = (tile.row_start, tile.row_stop), (tile.column_start, tile.column_stop)
    all_inputs = (0, operands.weight.shape[1])
    for panel_index in range(count_blocks(columns, _PANEL_WIDTH)):
        out_range = get_block_range(panel_index, columns, _PANEL_WIDTH)
        panel = view_matrix(tile.workspace, 0, _BLOCK_K, SIMD_WIDTH * count_blocks(out_range, SIMD_WIDTH))
        for block_index in range(count_blocks(all_inputs, _BLOCK_K)):
            in_range = get_block_range(block_index, all_inputs, _BLOCK_K)
            transpose_block(operands.weight, out_range, in_range, panel, 0, 0)
            next_out, next_in = get_next_blocks(panel_index, columns, _PANEL_WIDTH, block_index, all_inputs, _BLOCK_K)
            next_block = (operands.weight, next_out, next_in)
            _multiply_panel(operands.outputs, out_range, operands.inputs, samples, in_range, panel, (0, 0), next_block)


@kernel
def backward_weight(operands: BackwardWeightOperands, tile: Tile) -> None:
    """Compute the tile's rows of `grad_weight = grad_output.T @ inputs`, by transposing `inputs.T @ grad_output`."""
    grad_output, rows = operands.grad_output, (tile.row_start, tile.row_stop)
    all_inputs, all_samples = (0, tile.column_stop), (0, len(grad_output))
    inputs = view_matrix(tile.workspace, 0, tile.column_stop, SIMD_WIDTH * (count_blocks(all_samples, SIMD_WIDTH) | 1))
    transpose_block(operands.inputs, all_samples, all_inputs, inputs, 0, 0)
    for panel_index in range(count_blocks(rows, _PANEL_WIDTH)):
        out_range = get_block_range(panel_index, rows, _PANEL_WIDTH)
        columns = (0, out_range[1] - out_range[0])
        grad_panel = view_matrix(
            tile.workspace, inputs.size, len(inputs), SIMD_WIDTH * count_blocks(out_range, SIMD_WIDTH)
        )
        for block_index in range(count_blocks(all_samples, _BLOCK_K)):
            samples = get_block_range(block_index, all_samples, _BLOCK_K)
            next_out, next_samples = get_next_blocks(
                panel_index, rows, _PANEL_WIDTH, block_index, all_samples, _BLOCK_K
            )
            origin, next_block = (samples[0], out_range[0]), (grad_output, next_samples, next_out)
            _multiply_panel(grad_panel, columns, inputs, all_inputs, samples, grad_output, origin, next_block)
        transpose_block(grad_panel, all_inputs, columns, operands.grad_weight, out_range[0], 0)


@kernel
def backward_input(operands: BackwardInputOperands, tile: Tile) -> None:
    """Compute a tile of `grad_input = grad_output @ weight` where `inputs` is nonzero. Other elements are unchanged."""
    inputs, grad_output, grad_input = operands.inputs, operands.grad_output, operands.grad_input
    columns, all_outputs = (tile.column_start, tile.column_stop), (0, len(operands.weight))
    for panel_index in range(count_blocks(all_outputs, _DOT_PANEL_WIDTH)):
        out_range = get_block_range(panel_index, all_outputs, _DOT_PANEL_WIDTH)
        n_vectors = count_blocks(out_range, SIMD_WIDTH)
        height = min(_BLOCK_K * MAX_ACCUMULATORS // n_vectors // SIMD_WIDTH * SIMD_WIDTH, _BLOCK_K)
        panel = view_matrix(tile.workspace, 0, height, SIMD_WIDTH * n_vectors)
        for row in range(height):  # a stale infinity times the zero padding of `grad_output` would give NaN
            store(panel[row], SIMD_WIDTH * (n_vectors - 1), zero_vector())
        for block_index in range(count_blocks(columns, height)):
            in_range = get_block_range(block_index, columns, height)
            transpose_block(operands.weight, out_range, in_range, panel, 0, 0)
            next_mask = _get_row_mask(inputs, tile.row_start, in_range)
            for row in range(tile.row_start, tile.row_stop):
                mask, next_mask = next_mask, _get_row_mask(inputs, min(row + 1, tile.row_stop - 1), in_range)
                _prefetch_output_row(grad_input, min(row + _PREFETCH_DISTANCE, tile.row_stop - 1), in_range)
                prefetch_rows(grad_output, row + 1, row + 2, out_range)
                y, x = (grad_input, row, in_range[0]), (grad_output, row, out_range[0])
                masked_dot(y, x, (panel, 0, 0), mask, n_vectors, panel_index != 0)
