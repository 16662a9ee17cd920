"""Elementwise kernels of the deep family, which LLVM vectorizes without `jit.simd`."""

from typing import NamedTuple

import numpy as np

from sb3_dpg.common.running_stats import get_standardization
from sb3_dpg.jit.compilation import kernel
from sb3_dpg.jit.task_graph import Tile


class StandardizeOperands(NamedTuple):
    """The arguments of `standardize`."""

    running_stats: np.ndarray
    stats_columns: np.ndarray
    """Each feature's column in `running_stats`, or -1 to leave it unchanged. Shape (n_features,)."""
    coefficients: np.ndarray
    """Workspace of shape (3, n_features)."""
    inputs: np.ndarray
    """Float64, shape (batch_size, n_features)."""
    outputs: np.ndarray
    """Float32, of the same shape."""


@kernel
def standardize(operands: StandardizeOperands, tile: Tile) -> None:
    """Write the standardized and clipped `inputs` to `outputs`."""
    means, inv_stds, limits = operands.coefficients[0], operands.coefficients[1], operands.coefficients[2]
    for feature in range(len(operands.stats_columns)):
        column = operands.stats_columns[feature]
        standardization = get_standardization(operands.running_stats, column) if column >= 0 else (0.0, 1.0, np.inf)
        means[feature], inv_stds[feature], limits[feature] = standardization
    for sample in range(len(operands.inputs)):
        input_row, output_row = operands.inputs[sample], operands.outputs[sample]
        for feature in range(len(input_row)):
            value = (input_row[feature] - means[feature]) * inv_stds[feature]
            output_row[feature] = min(max(value, -limits[feature]), limits[feature])


class ImageOperands(NamedTuple):
    """The arguments of `convert_images`."""

    images: np.ndarray
    """Uint8, shape (batch_size, C, H * W)."""
    outputs: np.ndarray
    """Float32, shape (batch_size, H * W, C)."""


@kernel
def convert_images(operands: ImageOperands, tile: Tile) -> None:
    """Write the tile's `images` to `outputs`, scaled to [0, 1]."""
    for sample in range(tile.row_start, tile.row_stop):
        image, output = operands.images[sample], operands.outputs[sample]
        for pixel in range(len(output)):
            for channel in range(len(image)):
                output[pixel, channel] = np.float32(image[channel, pixel]) * np.float32(1 / 255)


@kernel
def shift_images(images: np.ndarray, offsets: np.ndarray, outputs: np.ndarray) -> None:
    """Compute `outputs[n, c, y, x] = images[n, c, y + dy, x + dx]`, with the indices clamped to the image.

    :param images: Shape (batch_size, C, H, W), as is `outputs`.
    :param offsets: Each image's dy and dx, shape (2, batch_size).
    """
    batch_size, n_channels, height, width = images.shape
    for sample in range(batch_size):
        dy, dx = offsets[0, sample], min(max(offsets[1, sample], -width), width)
        start, stop = max(-dx, 0), min(width - dx, width)
        for channel in range(n_channels):
            for y in range(height):
                source_row = images[sample, channel, min(max(y + dy, 0), height - 1)]
                output_row = outputs[sample, channel, y]
                output_row[:start], output_row[stop:] = source_row[0], source_row[width - 1]
                # Unsigned indices avoid numba's negative-index check, which would prevent a block copy.
                for x in range(np.uint64(stop - start)):
                    output_row[np.uint64(start) + x] = source_row[np.uint64(start + dx) + x]
