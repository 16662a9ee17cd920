"""Normalization constants and formulas, shared by the torch modules and the CPU kernels."""

import enum
from typing import Any

from sb3_dpg.common.running_stats import MEAN, VARIANCE

EPSILON = 1e-5
MOMENTUM = 0.01
"""A batch's default weight in the running statistics. The first 1 / momentum batches have equal weights."""


class NormMode(enum.IntEnum):
    """The statistics that batch norm uses in a forward pass."""

    EVAL = 0
    """The running statistics."""
    BATCH_STATS = 1
    """The batch's statistics."""
    TRAIN = 2
    """The batch's statistics, which also update the running ones. Only this mode allows a backward pass."""
    RECORD_STATS = 3
    """The batch's statistics, which are kept for the network's next pass. The outputs are undefined."""
    RECORDED_STATS = 4
    """The statistics of the network's previous pass, which was in the mode `RECORD_STATS`.

    Normalized values are clipped to +-sqrt(batch_size - 1), the range that a batch's own statistics give. A sparse
    feature that was constant in the recorded batch would otherwise be multiplied by 1 / sqrt(EPSILON).
    """


def compute_reward_scale(reward_stats: Any, reward_size: float) -> Any:
    """Return the scalar factor that brings the rewards' root mean square to `reward_size`, or 1 if all are zero.

    :param reward_stats: Running statistics of shape (3, 1), as an array or a tensor.
    """
    rms = (reward_stats[MEAN, 0] ** 2 + reward_stats[VARIANCE, 0]) ** 0.5
    return reward_size / (rms + (rms == 0) * reward_size + 1e-30)
