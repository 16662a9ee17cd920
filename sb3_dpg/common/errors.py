"""Numerical limits, the divergence error and the memory check."""

import numpy as np

from sb3_dpg.common.memory import get_available_bytes

MAX_ABS_INPUT = 1e15
"""Maximum magnitude of an observation, a reward or an action bound, so that its square fits in float32."""

MAX_TD_ERROR_RATIO = 1e8
"""The critic has diverged once |TD error| > MAX_TD_ERROR_RATIO * max(1, max |reward|)."""

TD_ERROR_CLIP = 3.0
"""Under a behavior constraint, TD errors are clipped to this times their mean magnitude times (1 + 1 / bc_coefficient).

Rare jumps, such as set point changes, would otherwise hide the effect of a dataset's small action noise on Q.
"""


def is_bounded_by(values: np.ndarray, limit: float) -> bool:
    """Return whether |value| <= limit for every element of `values`. NaN gives False."""
    # The squared L2 norm is a sufficient test, and several times faster than the maximum.
    return float(np.vdot(values, values)) <= limit * limit or float(np.abs(values).max()) <= limit


class DivergenceError(ValueError):
    """Error raised when training diverges. The weights remain finite; the message names the learning rate to lower."""


def make_divergence_error(network_name: str, step: int, *lr_names: str) -> DivergenceError:
    """Return the error for a diverged network.

    :param network_name: "actor" or "critic".
    :param step: The model's `num_timesteps`.
    :param lr_names: Names of the learning rate parameters that may be too high.
    """
    return DivergenceError(f"The {network_name} diverged at step {step}. Lower {' or '.join(lr_names)}.")


def check_memory(description: str, n_bytes: float, hint: str) -> None:
    """Raise ValueError if an allocation of `n_bytes` would exceed the available memory.

    :param description: The subject of the message, e.g. "A replay buffer of 1,000 transitions".
    :param hint: A sentence that names the parameter to change.
    """
    available_bytes = get_available_bytes()
    if n_bytes > available_bytes:
        raise ValueError(
            f"{description} would require {n_bytes / 1e9:,.1f} GB of memory, "
            f"but only {available_bytes / 1e9:.1f} GB is available. {hint}"
        )
