"""Division of a matrix into cache blocks, and their transposition, for the GEMMs."""

import numpy as np

from sb3_dpg.deep.cpu.gemm_intrinsics import prefetch, transpose_tile
from sb3_dpg.jit.compilation import kernel
from sb3_dpg.jit.simd import SIMD_WIDTH

Range = tuple[int, int]
"""The indices `start <= index < stop`."""


@kernel
def count_blocks(indices: Range, max_block_size: int) -> int:
    """Return the fewest blocks of at most `max_block_size` that cover `indices`."""
    return -((indices[0] - indices[1]) // max_block_size)


@kernel
def get_block_range(block_index: int, indices: Range, max_block_size: int) -> Range:
    """Return one of the `count_blocks` balanced blocks. Each starts a multiple of `SIMD_WIDTH` after `indices` does."""
    n_vectors, n_blocks = count_blocks(indices, SIMD_WIDTH), count_blocks(indices, max_block_size)
    start = indices[0] + SIMD_WIDTH * (block_index * n_vectors // n_blocks)
    return start, min(indices[0] + SIMD_WIDTH * ((block_index + 1) * n_vectors // n_blocks), indices[1])


@kernel
def get_next_blocks(
    outer_index: int, outer: Range, outer_size: int, inner_index: int, inner: Range, inner_size: int
) -> tuple[Range, Range]:
    """Return the `get_block_range`s of the next iteration of two nested loops. After the last, the outer is empty."""
    is_last = inner_index + 1 == count_blocks(inner, inner_size)
    start, stop = get_block_range(outer_index + is_last, outer, outer_size)
    return (start, max(start, stop)), get_block_range(0 if is_last else inner_index + 1, inner, inner_size)


@kernel
def prefetch_rows(matrix: np.ndarray, start: int, stop: int, columns: Range) -> None:
    """Prefetch `matrix[start:stop, columns]`, which may lie outside the matrix."""
    for row in range(start, stop):
        for column in range(columns[0], columns[1], SIMD_WIDTH):
            prefetch((matrix, row, column))


@kernel
def transpose_block(
    source: np.ndarray, rows: Range, columns: Range, destination: np.ndarray, first_row: int, first_column: int
) -> None:
    """Write `source[rows, columns].T` to `destination[first_row:, first_column:]`."""
    row_offset, column_offset = first_row - columns[0], first_column - rows[0]
    if min(rows[1] - rows[0], columns[1] - columns[0]) < SIMD_WIDTH:
        for row in range(rows[0], rows[1]):
            for column in range(columns[0], columns[1]):
                destination[row_offset + column, column_offset + row] = source[row, column]
        return
    # The last tile of each axis overlaps its predecessor, so that no tile is partial.
    for row in range(rows[0], rows[1], SIMD_WIDTH):
        row = min(row, rows[1] - SIMD_WIDTH)
        for column in range(columns[0], columns[1], SIMD_WIDTH):
            column = min(column, columns[1] - SIMD_WIDTH)
            transpose_tile((source, row, column), (destination, row_offset + column, column_offset + row))
