"""A convolution followed by a ReLU, in channels-last layout, as GEMMs over chunks of its input patches (im2col).

A patch has `depth` = kernel_height * kernel_width * in_channels + 1 values, of which the last is 1, for the bias.
A tile's rows are groups of `group_size` samples. Each group has its own weight gradient, so that the order of
summation does not depend on the tiles.
"""

from typing import NamedTuple

import numpy as np

from sb3_dpg.deep.cpu import dense_gemm
from sb3_dpg.deep.cpu.blocking import Range
from sb3_dpg.jit.compilation import kernel
from sb3_dpg.jit.simd import SIMD_WIDTH, load, store, view_matrix
from sb3_dpg.jit.task_graph import Tile

_PATCHES_PER_CHUNK = 102
"""Few enough to stay in the L2 cache, and a multiple of `DENSE_TILE_ROWS`."""

_u64 = np.uint64  # unsigned indices avoid numba's negative-index check, which would prevent vectorization


class Convolution(NamedTuple):
    """The configuration and the arrays of one layer. Those of gradients are empty if they are not required."""

    stride: int
    out_width: int
    is_centered: bool
    """Whether each filter's mean is subtracted from it, as in `ZeroMeanConv2d`."""
    group_size: int
    weight: np.ndarray
    """Shape (out_channels, in_channels, kernel_height, kernel_width), as is `grad_weight`."""
    grad_weight: np.ndarray
    bias: np.ndarray
    grad_bias: np.ndarray
    packed_weight: np.ndarray
    """Shape (depth, out_channels)."""
    group_grads: np.ndarray
    """The gradient of `packed_weight` over each group, shape (n_groups, depth, out_channels)."""
    inputs: np.ndarray
    """Shape (batch_size, height, width * in_channels), as is `grad_input`."""
    grad_input: np.ndarray
    outputs: np.ndarray
    """Shape (batch_size, out_height * out_width, out_channels), as is `grad_output`."""
    grad_output: np.ndarray


def get_workspace_size(layer: Convolution) -> int:
    """Return the workspace that any kernel of this module needs."""
    return dense_gemm.WORKSPACE_SIZE + _PATCHES_PER_CHUNK * len(layer.packed_weight)


@kernel
def pack_weight(layer: Convolution, tile: Tile) -> None:
    """Write `packed_weight`, before `forward`."""
    out_channels, in_channels, height, width = layer.weight.shape
    filters = view_matrix(layer.weight[0, 0, 0], 0, out_channels * in_channels, height * width)
    for out_channel in range(out_channels):
        mean = np.float32(layer.weight[out_channel].sum() / layer.weight[0].size if layer.is_centered else 0)
        for channel in range(in_channels):
            for pixel, value in enumerate(filters[_u64(out_channel * in_channels + channel)]):
                layer.packed_weight[_u64(pixel * in_channels + channel), out_channel] = value - mean
        layer.packed_weight[-1, out_channel] = layer.bias[out_channel]


@kernel
def unpack_gradients(layer: Convolution, tile: Tile) -> None:
    """Write `grad_weight` and `grad_bias`, after `backward`."""
    out_channels, in_channels, height, width = layer.weight.shape
    group_grads = view_matrix(layer.group_grads[0, 0], 0, len(layer.group_grads), layer.packed_weight.size)
    for group in range(1, len(group_grads)):
        for index in range(group_grads.shape[1]):
            group_grads[0, index] += group_grads[_u64(group), index]
    totals = layer.group_grads[0]
    filters = view_matrix(layer.grad_weight[0, 0, 0], 0, out_channels * in_channels, height * width)
    for out_channel in range(out_channels):
        mean = np.float32(totals[:-1, out_channel].sum() / layer.weight[0].size if layer.is_centered else 0)
        for channel in range(in_channels):
            for pixel in range(height * width):
                grad = totals[_u64(pixel * in_channels + channel), out_channel]
                filters[_u64(out_channel * in_channels + channel), pixel] = grad - mean
        layer.grad_bias[out_channel] = totals[-1, out_channel]


@kernel
def _gather_patches(layer: Convolution, image: np.ndarray, positions: Range, patches: np.ndarray) -> None:
    _, in_channels, height, width = layer.weight.shape
    run_length = width * in_channels
    for index in range(positions[1] - positions[0]):
        y, x = divmod(positions[0] + index, layer.out_width)
        patch, start = patches[index], x * layer.stride * in_channels
        for dy in range(height):
            image_row = image[_u64(y * layer.stride + dy)]
            if run_length < SIMD_WIDTH:
                for offset in range(run_length):
                    patch[_u64(dy * run_length + offset)] = image_row[_u64(start + offset)]
                continue
            for offset in range(0, run_length, SIMD_WIDTH):
                offset = min(offset, run_length - SIMD_WIDTH)  # the last vector overlaps its predecessor
                store(patch, dy * run_length + offset, load(image_row, start + offset))
        patch[-1] = 1


@kernel
def _scatter_patches(layer: Convolution, image: np.ndarray, positions: Range, patches: np.ndarray) -> None:
    """Add `patches` to `image`, at the elements from which `_gather_patches` reads."""
    _, in_channels, height, width = layer.weight.shape
    run_length = width * in_channels
    for index in range(positions[1] - positions[0]):
        y, x = divmod(positions[0] + index, layer.out_width)
        patch, start = patches[index], x * layer.stride * in_channels
        for dy in range(height):
            image_row = image[_u64(y * layer.stride + dy)]
            for offset in range(run_length):
                image_row[_u64(start + offset)] += patch[_u64(dy * run_length + offset)]


@kernel
def forward(layer: Convolution, tile: Tile) -> None:
    """Write `outputs`."""
    (depth, out_channels), (batch_size, n_positions, _) = layer.packed_weight.shape, layer.outputs.shape
    patches = view_matrix(tile.workspace, dense_gemm.WORKSPACE_SIZE, _PATCHES_PER_CHUNK, depth)
    for sample in range(tile.row_start * layer.group_size, min(tile.row_stop * layer.group_size, batch_size)):
        for start in range(0, n_positions, _PATCHES_PER_CHUNK):
            n_patches = min(_PATCHES_PER_CHUNK, n_positions - start)
            outputs = view_matrix(layer.outputs[sample, start], 0, n_patches, out_channels)
            _gather_patches(layer, layer.inputs[sample], (start, start + n_patches), patches)
            product = (patches, layer.packed_weight, outputs, depth, False, False)
            dense_gemm.multiply_block(product, (0, n_patches), (0, out_channels), False, tile.workspace)
            values = view_matrix(outputs[0], 0, 1, outputs.size)[0]
            for index in range(len(values)):
                values[index] = np.float32(0) if values[index] < 0 else values[index]


@kernel
def backward(layer: Convolution, tile: Tile) -> None:
    """Backpropagate `grad_output`, which is overwritten, to `group_grads` and to `grad_input`."""
    (depth, out_channels), (batch_size, n_positions, _) = layer.packed_weight.shape, layer.outputs.shape
    patches = view_matrix(tile.workspace, dense_gemm.WORKSPACE_SIZE, _PATCHES_PER_CHUNK, depth)
    for sample in range(tile.row_start * layer.group_size, min(tile.row_stop * layer.group_size, batch_size)):
        size = n_positions * out_channels
        outputs = view_matrix(layer.outputs[sample, 0], 0, 1, size)[0]
        grads = view_matrix(layer.grad_output[sample, 0], 0, 1, size)[0]
        for index in range(size):
            grads[index] = np.float32(0) if outputs[index] <= 0 else grads[index]
        if len(layer.grad_input):
            layer.grad_input[sample].fill(0)
        for start in range(0, n_positions, _PATCHES_PER_CHUNK):
            n_patches = min(_PATCHES_PER_CHUNK, n_positions - start)
            positions = (start, start + n_patches)
            grad_output = view_matrix(grads, start * out_channels, n_patches, out_channels)
            _gather_patches(layer, layer.inputs[sample], positions, patches)
            product = (patches, grad_output, layer.group_grads[sample // layer.group_size], n_patches, True, False)
            accumulate = start > 0 or sample % layer.group_size > 0
            dense_gemm.multiply_block(product, (0, depth), (0, out_channels), accumulate, tile.workspace)
            if len(layer.grad_input):
                product = (grad_output, layer.packed_weight, patches, out_channels, False, True)
                dense_gemm.multiply_block(product, (0, n_patches), (0, depth - 1), False, tile.workspace)
                _scatter_patches(layer, layer.grad_input[sample], positions, patches)
