"""A portable GEMM. Unlike BLAS, it can be called on one tile, and it rounds the same whatever the tiles."""

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from sb3_dpg.deep.cpu.blocking import Range, count_blocks, get_block_range, prefetch_rows, transpose_block
from sb3_dpg.deep.cpu.gemm_intrinsics import DENSE_TILE_ROWS, DENSE_TILE_VECTORS, multiply_dense_tile
from sb3_dpg.jit.compilation import kernel
from sb3_dpg.jit.simd import SIMD_WIDTH, load, reduce_add, store, view_matrix, zero_vector
from sb3_dpg.jit.task_graph import Tile

_PANEL_WIDTH = SIMD_WIDTH * DENSE_TILE_VECTORS
_BLOCK_K = 5120 // _PANEL_WIDTH  # 20 kB, to stay in the L1 cache
_BLOCK_M = 288  # the block of `a` then stays in the L2 cache

WORKSPACE_SIZE = (_BLOCK_K + _BLOCK_M) * _PANEL_WIDTH


class Operands(NamedTuple):
    """The arguments of `c = a @ b`. A matrix's second dimension is its row stride, as BLAS's leading dimension."""

    a: np.ndarray
    b: np.ndarray
    c: np.ndarray
    depth: int
    """The number of products in each sum."""
    is_a_transposed: bool
    """Whether `a` holds the transpose of the operand, and likewise for `b`."""
    is_b_transposed: bool


Product = tuple[np.ndarray, np.ndarray, np.ndarray, int, bool, bool]
"""The fields of `Operands`, in a tuple that a kernel can build."""


def make_operands(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> Operands:
    """Return the operands of `c = a @ b`, each a block of a row-major matrix. `a` and `b` may be transposed."""

    def widen_rows(matrix: np.ndarray) -> np.ndarray:
        return as_strided(matrix, (len(matrix), max(matrix.strides[0] // matrix.itemsize, matrix.shape[1])))

    is_a_transposed, is_b_transposed = (matrix.strides[1] != matrix.itemsize for matrix in (a, b))
    depth = a.shape[1]
    a, b, c = map(widen_rows, (a.T if is_a_transposed else a, b.T if is_b_transposed else b, c))
    return Operands(a, b, c, depth, is_a_transposed, is_b_transposed)


@kernel
def _copy_block(source: np.ndarray, rows: Range, columns: Range, destination: np.ndarray) -> None:
    """Write `source[rows, columns]` to the start of `destination`."""
    n_columns = columns[1] - columns[0]
    n_vectorized = n_columns - n_columns % SIMD_WIDTH
    for row in range(rows[0], rows[1]):
        source_row, destination_row = source[np.uint64(row)], destination[np.uint64(row - rows[0])]
        for column in range(0, n_vectorized, SIMD_WIDTH):
            store(destination_row, column, load(source_row, columns[0] + column))
        for column in range(n_vectorized, n_columns):
            destination_row[np.uint64(column)] = source_row[np.uint64(columns[0] + column)]


@kernel
def _multiply_panels(
    product: Product, rows: Range, columns: Range, column_stop: int, accumulate: bool, workspace: np.ndarray
) -> None:
    """Compute `c[rows, columns]`, which is at most `_BLOCK_M` by `_PANEL_WIDTH`, and prefetch up to `column_stop`."""
    a, b, c, depth, is_a_transposed, is_b_transposed = product
    panel, all_k = view_matrix(workspace, 0, _BLOCK_K, _PANEL_WIDTH), (0, depth)
    n_rows, n_columns, n_vectors = rows[1] - rows[0], columns[1] - columns[0], count_blocks(columns, SIMD_WIDTH)
    destination = block = view_matrix(c[rows[0]], columns[0], n_rows, c.shape[1])
    if n_columns % SIMD_WIDTH:  # the micro-kernel writes whole vectors
        block = view_matrix(workspace, panel.size, n_rows, _PANEL_WIDTH)
        _copy_block(destination, (0, n_rows * accumulate), (0, n_columns), block)
    for block_index in range(count_blocks(all_k, _BLOCK_K)):
        k, k_stop = k_range = get_block_range(block_index, all_k, _BLOCK_K)
        next_rows, next_columns = k_range, (columns[1], min(columns[1] + _PANEL_WIDTH, column_stop))
        if is_b_transposed:
            transpose_block(b, columns, k_range, panel, 0, 0)
            next_rows, next_columns = next_columns, next_rows
        else:
            _copy_block(b, k_range, columns, panel)
        next_row, rows_per_step = next_rows[0], count_blocks(next_rows, count_blocks(rows, DENSE_TILE_ROWS))
        for row in range(0, n_rows, DENSE_TILE_ROWS):
            prefetch_rows(b, next_row, min(next_row + rows_per_step, next_rows[1]), next_columns)
            next_row += rows_per_step
            a_tile = (a, k, rows[0] + row) if is_a_transposed else (a, rows[0] + row, k)
            c_tile, adds = (block, row, 0), accumulate or k > 0
            multiply_dense_tile(
                c_tile, a_tile, (panel, 0, 0), n_rows - row, n_vectors, k_stop - k, is_a_transposed, adds
            )
    if n_columns % SIMD_WIDTH:
        _copy_block(block, (0, n_rows), (0, n_columns), destination)


@kernel
def multiply_block(product: Product, rows: Range, columns: Range, accumulate: bool, workspace: np.ndarray) -> None:
    """Write `(a @ b)[rows, columns]` to `c`, or add it if `accumulate`."""
    for block_index in range(count_blocks(rows, _BLOCK_M)):
        block_rows = get_block_range(block_index, rows, _BLOCK_M)
        for column in range(columns[0], columns[1], _PANEL_WIDTH):
            panel_columns = (column, min(column + _PANEL_WIDTH, columns[1]))
            _multiply_panels(product, block_rows, panel_columns, columns[1], accumulate, workspace)


@kernel
def multiply(operands: Operands, tile: Tile) -> None:
    """Compute a tile of `c = a @ b`."""
    product = (operands.a, operands.b, operands.c, operands.depth, operands.is_a_transposed, operands.is_b_transposed)
    multiply_block(
        product, (tile.row_start, tile.row_stop), (tile.column_start, tile.column_stop), False, tile.workspace
    )


@kernel
def multiply_by_dot_products(operands: Operands, tile: Tile) -> None:
    """Like `multiply`, and faster for few rows or few columns. It requires that `b` alone is transposed."""
    n_vectorized = operands.depth - operands.depth % SIMD_WIDTH
    for column in range(tile.column_start, tile.column_stop):
        b_row = operands.b[np.uint64(column)]
        for row in range(tile.row_start, tile.row_stop):
            a_row, sums, tail_sum = operands.a[np.uint64(row)], zero_vector(), np.float32(0)
            for k in range(0, n_vectorized, SIMD_WIDTH):
                sums += load(a_row, k) * load(b_row, k)
            for k in range(n_vectorized, operands.depth):
                tail_sum += a_row[np.uint64(k)] * b_row[np.uint64(k)]
            operands.c[np.uint64(row), np.uint64(column)] = reduce_add(sums) + tail_sum
