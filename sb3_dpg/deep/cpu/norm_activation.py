"""The epilogue of a linear layer's matmul: bias, normalization and activation, fused, forward and backward.

One formula serves every `NormType`, with 0 or 1 in the terms that do not apply::

    normalized = (x + linear_bias - sample_mean) * feature_inv_std * sample_inv_std
    outputs = activation(normalized * norm_weight + norm_bias)

In the shapes below, `width` is `n_features` padded to a multiple of `SIMD_WIDTH`. A tile has all columns with layer
norm or an activation other than ReLU, and all rows with batch norm.
"""

import enum
from typing import NamedTuple

import numpy as np

from sb3_dpg.common.activations import RELU, activation_backward, activation_forward
from sb3_dpg.deep.normalization import EPSILON, NormMode
from sb3_dpg.jit.compilation import kernel
from sb3_dpg.jit.simd import (
    SIMD_WIDTH,
    load,
    mask_tail,
    maximum,
    reduce_add,
    relu_backward,
    store,
    view_matrix,
    zero_vector,
)
from sb3_dpg.jit.task_graph import Tile

MAX_SECOND_MOMENT = 1e37
"""A variance or squared gradient above this is about to overflow float32, and is excluded from running averages."""

_SAMPLES_PER_BLOCK = 8
"""Enough rows for their square roots to be pipelined, and few enough for them to stay in the L1 cache."""

_f32 = np.float32


class NormType(enum.IntEnum):
    """The normalization between the bias and the activation."""

    NONE = 0
    BATCH = 1
    LAYER = 2


class Parameter(NamedTuple):
    """A per-feature parameter, as views of torch's memory."""

    data: np.ndarray
    """Shape (n_features,). If the layer has no such parameter, it holds a value that has no effect."""
    grad: np.ndarray
    """Shape (n_features,). Empty if no gradient is required."""


N_PARAMETERS = 3
_LINEAR_BIAS, _NORM_WEIGHT, _NORM_BIAS = range(N_PARAMETERS)
"""The rows of the arrays that hold a value for each `Parameter`."""


class Epilogue(NamedTuple):
    """The configuration and the arrays of one layer's epilogue."""

    norm_type: NormType
    mode: NormMode
    """The statistics that batch norm uses."""
    activation: int
    """A constant of `common.activations`."""
    n_features: int
    outputs: np.ndarray
    """Shape (batch_size, at least width). `forward` replaces the matmul's result with the activations."""
    normalized: np.ndarray
    """Shape (batch_size, width), saved for a norm's backward pass. Otherwise empty."""
    grad_output: np.ndarray
    """Shape (batch_size, width). `backward` replaces the gradient of the activations with that of the matmul."""
    linear_bias: Parameter
    """A layer with batch norm has no bias, and keeps the negated feature means here."""
    norm_weight: Parameter
    norm_bias: Parameter
    block_grads: np.ndarray
    """The parameters' gradients over each `SIMD_WIDTH` samples, shape (n_blocks, N_PARAMETERS, width).

    Tiles consist of whole blocks, so the order of summation does not depend on the tiles.
    """
    feature_inv_std: np.ndarray
    """Batch norm's 1 / sqrt(variance + EPSILON), shape (width,)."""
    running_mean: np.ndarray
    """A view of batch norm's buffer, as are the next two fields. Empty without batch norm."""
    running_var: np.ndarray
    num_batches_tracked: np.ndarray
    momentum: float
    is_frozen: bool
    """Whether batch norm uses its running statistics in every mode."""
    sample_mean: np.ndarray
    """Layer norm's statistics, shape (batch_size,), as is `sample_inv_std`."""
    sample_inv_std: np.ndarray


def get_workspace_size(layer: Epilogue) -> int:
    """Return the workspace that any kernel of this module needs."""
    return N_PARAMETERS * layer.outputs.shape[1]


@kernel
def _copy_columns(source: np.ndarray, destination: np.ndarray, tile: Tile) -> None:
    for column in range(np.uint64(tile.column_start), np.uint64(tile.column_stop)):
        destination[column] = source[column]


@kernel
def _zero_padding(row: np.ndarray, stop: int) -> None:
    """Zero the elements of `row` from `stop` to the next multiple of `SIMD_WIDTH`."""
    if stop % SIMD_WIDTH:
        start = stop - stop % SIMD_WIDTH
        store(row, start, mask_tail(load(row, start), stop % SIMD_WIDTH))


@kernel
def _pad_parameter(param: Parameter, padded: np.ndarray, tile: Tile) -> None:
    """Copy the tile's columns to `padded`, which SIMD loops can read past its last feature."""
    _copy_columns(param.data, padded, tile)
    _zero_padding(padded, tile.column_stop)


@kernel
def _compute_batch_moments(layer: Epilogue, means: np.ndarray, variances: np.ndarray, tile: Tile) -> None:
    """Write each feature's mean and biased variance over the batch to `means` and `variances`, shape (width,)."""
    inv_batch_size = _f32(1 / len(layer.outputs))
    for column in range(tile.column_start, tile.column_stop, SIMD_WIDTH):
        # Shifting by the first sample avoids cancellation, and is exact for a constant feature.
        shift, mean, sum_sq = load(layer.outputs[0], column), zero_vector(), zero_vector()
        for sample in range(1, len(layer.outputs)):
            delta = load(layer.outputs[sample], column) - shift
            mean += delta
            sum_sq += delta * delta
        mean *= inv_batch_size
        variance = sum_sq * inv_batch_size - mean * mean
        store(means, column, shift + mean)
        store(variances, column, maximum(variance, _f32(0)))


@kernel
def count_batch(layer: Epilogue, tile: Tile) -> None:
    """Increment `num_batches_tracked`, before a `compute_batch_norm_stats` that updates the running statistics."""
    layer.num_batches_tracked[0] += 1


@kernel
def compute_batch_norm_stats(layer: Epilogue, tile: Tile) -> None:
    """Set `linear_bias` to -mean and `feature_inv_std`, and in TRAIN mode update the running statistics."""
    stats, batch_size = view_matrix(tile.workspace, 0, 2, layer.outputs.shape[1]), len(layer.outputs)
    means, variances, columns = stats[0], stats[1], range(np.uint64(tile.column_start), np.uint64(tile.column_stop))
    if layer.is_frozen or layer.mode == NormMode.EVAL:
        means, variances = layer.running_mean, layer.running_var
    else:
        _compute_batch_moments(layer, means, variances, tile)
    if layer.mode == NormMode.TRAIN and not layer.is_frozen:
        momentum = _f32(max(1 / layer.num_batches_tracked[0], layer.momentum))
        bessel_factor = _f32(batch_size / (batch_size - 1))
        for column in columns:
            if variances[column] < _f32(MAX_SECOND_MOMENT):
                layer.running_mean[column] += momentum * (means[column] - layer.running_mean[column])
                layer.running_var[column] += momentum * (variances[column] * bessel_factor - layer.running_var[column])
    for column in columns:
        layer.linear_bias.data[column] = -means[column]
        layer.feature_inv_std[column] = _f32(1) / np.sqrt(variances[column] + _f32(EPSILON))


@kernel
def clip_to_recorded_range(layer: Epilogue, tile: Tile) -> None:
    """Replace `compute_batch_norm_stats` in the mode `RECORDED_STATS`: keep its last results, and clip to them."""
    if layer.is_frozen:
        return
    max_normalized = _f32(np.sqrt(len(layer.outputs) - 1))
    for sample in range(len(layer.outputs)):
        row = layer.outputs[sample]
        for column in range(np.uint64(tile.column_start), np.uint64(tile.column_stop)):
            mean, max_deviation = -layer.linear_bias.data[column], max_normalized / layer.feature_inv_std[column]
            row[column] = min(max(row[column], mean - max_deviation), mean + max_deviation)


@kernel
def _compute_layer_norm_stats(layer: Epilogue, linear_bias: np.ndarray, sample: int) -> None:
    """Set `sample_mean[sample]` and `sample_inv_std[sample]`."""
    row, sums, sums_sq = layer.outputs[sample], zero_vector(), zero_vector()
    _zero_padding(row, layer.n_features)
    for column in range(0, layer.n_features, SIMD_WIDTH):
        value = load(row, column) + load(linear_bias, column)
        sums += value
        sums_sq += value * value
    mean = layer.sample_mean[sample] = reduce_add(sums) / _f32(layer.n_features)
    variance = abs(reduce_add(sums_sq) / _f32(layer.n_features) - mean * mean)
    layer.sample_inv_std[sample] = _f32(1) / np.sqrt(variance + _f32(EPSILON))


@kernel
def forward(layer: Epilogue, tile: Tile) -> None:
    """Apply the bias, the norm and a ReLU, if that is the activation, to `layer.outputs` in place."""
    padded, feature_inv_std = (
        view_matrix(tile.workspace, 0, N_PARAMETERS, layer.outputs.shape[1]),
        layer.feature_inv_std,
    )
    linear_bias, norm_weight, norm_bias = padded[_LINEAR_BIAS], padded[_NORM_WEIGHT], padded[_NORM_BIAS]
    _pad_parameter(layer.linear_bias, linear_bias, tile)
    _pad_parameter(layer.norm_weight, norm_weight, tile)
    _pad_parameter(layer.norm_bias, norm_bias, tile)
    lower_bound, saves_normalized = _f32(0 if layer.activation == RELU else -np.inf), len(layer.normalized) > 0
    for start in range(tile.row_start, tile.row_stop, _SAMPLES_PER_BLOCK):
        samples = range(np.uint64(start), np.uint64(min(start + _SAMPLES_PER_BLOCK, tile.row_stop)))
        if layer.norm_type == NormType.LAYER:
            for sample in samples:
                _compute_layer_norm_stats(layer, linear_bias, sample)
        for sample in samples:
            row, mean, inv_std = layer.outputs[sample], layer.sample_mean[sample], layer.sample_inv_std[sample]
            normalized = layer.normalized[sample] if saves_normalized else row
            for column in range(tile.column_start, tile.column_stop, SIMD_WIDTH):
                centered = load(row, column) + load(linear_bias, column) - mean
                value = centered * (load(feature_inv_std, column) * inv_std)
                if saves_normalized:
                    store(normalized, column, value)
                store(row, column, maximum(value * load(norm_weight, column) + load(norm_bias, column), lower_bound))


@kernel
def forward_activation(layer: Epilogue, tile: Tile) -> None:
    """Apply an activation other than ReLU, after `forward`."""
    for sample in range(tile.row_start, tile.row_stop):
        activation_forward(layer.activation, layer.outputs[sample][: layer.n_features])


@kernel
def backward_activation(layer: Epilogue, tile: Tile) -> None:
    """Backpropagate through `forward_activation`, before `backward`."""
    for sample in range(tile.row_start, tile.row_stop):
        activation_backward(layer.activation, layer.outputs[sample], layer.grad_output[sample][: layer.n_features])


@kernel
def backward(layer: Epilogue, tile: Tile) -> None:
    """Backpropagate `layer.grad_output` through `forward` in place, except for batch norm, and write `block_grads`."""
    n_features, norm_weight = layer.n_features, tile.workspace
    columns = range(tile.column_start, tile.column_stop, SIMD_WIDTH)
    _pad_parameter(layer.norm_weight, norm_weight, tile)
    for sample in range(np.uint64(tile.row_start), np.uint64(tile.row_stop)):
        grads, outputs = layer.grad_output[sample], layer.outputs[sample]
        normalized = outputs if layer.norm_type == NormType.NONE else layer.normalized[sample]
        block = layer.block_grads[sample // np.uint64(SIMD_WIDTH)]
        grad_linear_bias, grad_norm_weight, grad_norm_bias = block[_LINEAR_BIAS], block[_NORM_WEIGHT], block[_NORM_BIAS]
        if sample % np.uint64(SIMD_WIDTH) == 0:
            for column in columns:
                for block_grad in (grad_linear_bias, grad_norm_weight, grad_norm_bias):
                    store(block_grad, column, zero_vector())
        # One pass for ReLU, the parameters' gradients and layer norm's two reductions.
        grad_sums, dot_sums = zero_vector(), zero_vector()
        for column in columns:
            grad = load(grads, column)
            if layer.activation == RELU:
                grad = relu_backward(load(outputs, column), grad)
                store(grads, column, grad)
            if layer.norm_type == NormType.NONE:
                store(grad_linear_bias, column, load(grad_linear_bias, column) + grad)
                continue
            product = grad * load(normalized, column)
            store(grad_norm_bias, column, load(grad_norm_bias, column) + grad)
            store(grad_norm_weight, column, load(grad_norm_weight, column) + product)
            grad_sums += grad * load(norm_weight, column)
            dot_sums += product * load(norm_weight, column)
        if layer.norm_type == NormType.LAYER:
            # With g = grad * norm_weight: grad_input = (g - mean(g) - normalized * mean(g * normalized)) * inv_std
            grad_mean, dot_mean = reduce_add(grad_sums) / _f32(n_features), reduce_add(dot_sums) / _f32(n_features)
            inv_std = layer.sample_inv_std[sample]
            for column in columns:
                centered = load(grads, column) * load(norm_weight, column) - grad_mean
                grad = (centered - load(normalized, column) * dot_mean) * inv_std
                store(grads, column, grad)
                store(grad_linear_bias, column, load(grad_linear_bias, column) + grad)
            _zero_padding(grads, n_features)


@kernel
def _sum_block_grads(layer: Epilogue, start: int, stop: int, totals: np.ndarray) -> None:
    """Write the features `start` to `stop` of the parameters' gradients, and of `totals` (N_PARAMETERS, width)."""
    for index in range(N_PARAMETERS):
        total_row = totals[index]
        for column in range(start, stop, SIMD_WIDTH):
            total = zero_vector()
            for block in range(len(layer.block_grads)):
                total += load(layer.block_grads[block, index], column)
            store(total_row, column, total)
        grad = (layer.linear_bias.grad, layer.norm_weight.grad, layer.norm_bias.grad)[index]
        for column in range(np.uint64(start), np.uint64(min(stop, len(grad)))):
            grad[column] = total_row[column]


@kernel
def sum_gradients(layer: Epilogue, tile: Tile) -> None:
    """Write the parameters' gradients, after `backward`. The tile's rows are features."""
    totals = view_matrix(tile.workspace, 0, N_PARAMETERS, layer.outputs.shape[1])
    _sum_block_grads(layer, tile.row_start, tile.row_stop, totals)


@kernel
def backward_batch_norm(layer: Epilogue, tile: Tile) -> None:
    """Write the parameters' gradients, and backpropagate through batch norm in place, after `backward`.

    The last `forward` must have used the batch's statistics, unless they are frozen.
    """
    totals, batch_size = view_matrix(tile.workspace, 0, N_PARAMETERS, layer.outputs.shape[1]), len(layer.outputs)
    _sum_block_grads(layer, tile.column_start, tile.column_stop, totals)
    grad_weight, grad_bias, weight = (
        totals[_NORM_WEIGHT],
        totals[_NORM_BIAS],
        totals[_LINEAR_BIAS],
    )  # the last is unused
    _pad_parameter(layer.norm_weight, weight, tile)
    sample_weight = _f32(0 if layer.is_frozen else 1 / batch_size)  # the weight of one sample in the statistics
    for sample in range(batch_size):
        grads, normalized = layer.grad_output[sample], layer.normalized[sample]
        for column in range(tile.column_start, tile.column_stop, SIMD_WIDTH):
            projection = load(grad_bias, column) + load(normalized, column) * load(grad_weight, column)
            grad = load(grads, column) - projection * sample_weight
            store(grads, column, grad * load(weight, column) * load(layer.feature_inv_std, column))
        _zero_padding(grads, tile.column_stop)
