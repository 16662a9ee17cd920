"""Running mean and variance, for standardizing inputs.

`running_stats` is a float64 array of shape (3, n_features) whose rows are indexed by COUNT, MEAN and VARIANCE.
A column whose count is 0 is neither scaled nor clipped. A negative count marks a column that is exempt from freezing.
"""

import functools
from collections.abc import Callable

import numpy as np

from sb3_dpg.jit.compilation import bind_kernel, kernel

COUNT, MEAN, VARIANCE = range(3)
MAX_ABS_Z_SCORE = 10.0
"""Standardized values are clipped to this number of standard deviations."""

MAX_RECENT_COUNT = 100_000


@kernel
def update_running_stats(running_stats: np.ndarray, samples: np.ndarray) -> None:
    """Add `samples`, shape (batch_size, n_features), to `running_stats` with Welford's algorithm."""
    for row in range(len(samples)):
        for column in range(running_stats.shape[1]):
            running_stats[COUNT, column] += 1
            weight = 1 / running_stats[COUNT, column]
            delta = samples[row, column] - running_stats[MEAN, column]
            running_stats[MEAN, column] += weight * delta
            running_stats[VARIANCE, column] = (1 - weight) * (running_stats[VARIANCE, column] + weight * delta * delta)


@kernel
def try_update_recent_stats(
    running_stats: np.ndarray, previous: np.ndarray, samples: np.ndarray, is_frozen: bool
) -> bool:
    """See `update_recent_stats`. `previous` is workspace like `running_stats`. Return whether `samples` is finite."""
    is_finite = True
    for value in samples.flat:
        is_finite &= abs(value) < np.inf
    if not is_finite:
        return False
    for column in range(running_stats.shape[1]):
        for row in range(3):
            previous[row, column] = running_stats[row, column]
        running_stats[COUNT, column] = abs(previous[COUNT, column])
        if is_frozen and previous[VARIANCE, column] == 0:
            running_stats[COUNT, column] = running_stats[MEAN, column] = 0.0
    update_running_stats(running_stats, samples)
    for column in range(running_stats.shape[1]):
        count = min(running_stats[COUNT, column], MAX_RECENT_COUNT)
        running_stats[COUNT, column] = -count if is_frozen else count
        if is_frozen and previous[VARIANCE, column] != 0 and previous[COUNT, column] > 0:
            for row in range(3):
                running_stats[row, column] = previous[row, column]
    return True


def make_non_finite_batch_error() -> ValueError:
    """Return the error for a `try_update_recent_stats` that returned False."""
    return ValueError("The sampled batch contains a non-finite observation or reward")


@functools.cache
def _bind_update_kernel() -> Callable[..., bool]:
    stats = np.zeros((3, 1))
    return bind_kernel(try_update_recent_stats, example_args=(stats, stats, np.zeros((1, 1)), False))


def update_recent_stats(running_stats: np.ndarray, samples: np.ndarray, is_frozen: bool = False) -> None:
    """Call `update_running_stats` from Python, then cap the count so that old samples decay exponentially.

    :param samples: Finite values, shape (batch_size, ...) with n_features elements per sample.
    :param is_frozen: Update only the columns that have had zero variance while frozen. Zero variance gives no scale
        worth keeping, so such a column restarts from the batch.
    """
    flat_samples = np.ascontiguousarray(samples, np.float64).reshape(len(samples), running_stats.shape[1])
    if not _bind_update_kernel()(running_stats, np.empty_like(running_stats), flat_samples, is_frozen):
        raise make_non_finite_batch_error()


@kernel
def get_standardization(running_stats: np.ndarray, column: int) -> tuple[float, float, float]:
    """Return the mean, 1 / std and the clipping limit of one feature. A feature with zero variance maps to 0."""
    mean, variance = running_stats[MEAN, column], running_stats[VARIANCE, column]
    if running_stats[COUNT, column] == 0:
        return mean, 1.0, np.inf
    return mean, 1 / np.sqrt(variance) if variance > 0 else 0.0, MAX_ABS_Z_SCORE


@kernel
def standardize_value(running_stats: np.ndarray, column: int, value: float) -> float:
    """Return (value - mean) / std for the feature `column`, clipped to [-MAX_ABS_Z_SCORE, MAX_ABS_Z_SCORE]."""
    mean, inv_std, limit = get_standardization(running_stats, column)
    return min(max((value - mean) * inv_std, -limit), limit)
